"""The back end `neuron` of `torch.distributed`, against one process on the CPU. The jobs are in `torch_jobs.py`."""

import os
import re
import subprocess
import sys

import pytest
from harness import ROOT

pytest.importorskip("torch")

PASSING = ["reductions", "movements", "both_devices_by_default_and_a_second_job", "data_parallel", "compiled", "mesh"]
PASSING += ["subgroups_under_another_back_end", "kernel", "simulated_kernel_under_gloo", "leaving_at_once"]
# What rank 0 must say.
FAILING = {
    "other_sizes": r"disagree\s+rank 0: all_reduce \(SUM\) of 3 float32.*torch_jobs.py:\d+\s+rank 1: .* of 4",
    "other_roots": r"rank 0: broadcast of 3 float32 from rank 0.*rank 1: broadcast of 3 float32 from rank 1",
    "other_splits": r"rank 0 sends 1 elements to rank 0, which expects 2",
    "cycle": r"deadlock.*waits for rank 1.*waits for rank 2.*waits for rank 0",
    "killed": r"rank 1 has gone away",
    "raising": r"rank 1 failed: AssertionError: a fault of the user's",
    "late": r"rank 1 did not arrive within 2s",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OPENTRN_THREADS": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "tests/helpers/torch_jobs.py", folder, *PASSING, *FAILING]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)
    return lambda job: [path.read_text() for path in sorted(folder.glob(f"{job}.*"))]


@pytest.mark.parametrize("job", PASSING)
def test_a_job_gives_the_results_of_one_process(outcomes, job):
    assert set(outcomes(job)) == {""}, "\n".join(outcomes(job))


@pytest.mark.parametrize("job", FAILING)
def test_a_mistake_is_named(outcomes, job):
    assert re.search(FAILING[job], outcomes(job)[0], re.DOTALL), outcomes(job)[0]
