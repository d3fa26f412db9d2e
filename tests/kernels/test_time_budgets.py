"""`modelled_time` against `profile`, and the pytest plugin as a user's suite meets it."""

import json
import os
import subprocess
import sys

import nki
import nki.language as nl
import numpy as np
import opentrn
import pytest
from harness import COMMAND, EXAMPLES
from harness import opentrn as command
from nki_bench import hbm, to_hbm
from sample_kernels import ONES, on_tile

SUITE = """
import nki.language as nl, pytest
from sample_kernels import ONES, on_tile
kernel = on_tile(nl.exp)
US = kernel.profile(ONES).total_ns / 1000

@pytest.mark.time_budget(us=1.01 * US)
def test_within(): kernel(ONES)

@pytest.mark.time_budget(us=1.99 * US)
def test_over(): kernel(ONES), kernel(ONES)

@pytest.mark.time_budget(us=1e9)
def test_idle(): pass

@pytest.mark.time_budget(5)
def test_no_unit(): kernel(ONES)

def test_part(time_budget):
    kernel(ONES)
    with time_budget(us=1.01 * US): kernel(ONES)

def test_part_over(time_budget):
    with time_budget(us=0.99 * US): kernel(ONES)
"""


def test_a_suite_passes_and_fails_by_its_budgets(tmp_path):
    (tmp_path / "test_user.py").write_text(SUITE)
    printed = command(
        "exec", "--", sys.executable, "-m", "pytest", "-rA", "--strict-markers", tmp_path, status=1
    ).stdout
    for outcome, names in {"PASSED": "within part", "FAILED": "over idle no_unit part_over"}.items():
        lines = [line for line in printed.splitlines() if line.startswith(outcome)]
        assert {line.split("::test_")[1].split()[0] for line in lines} == set(names.split())
    assert all(text in printed for text in ["over the budget", "nothing ran", "by name", "modelled times"])


def test_blocks_nest_and_count_children_but_no_poison():
    @nki.jit
    def partly(x):
        y = hbm(128, 4096)
        tile = nl.ndarray((128, 4096), nl.float32)
        nl.store(y[:, :4], nl.load(x))
        tile[:, :4] = nl.load(y[:, :4])
        return to_hbm(tile[:, :4])

    model = opentrn.load(EXAMPLES / "vector_add.tasm")
    with opentrn.modelled_time() as outer:
        with opentrn.modelled_time() as inner:
            partly(ONES)
        model.run([np.zeros(spec.shape, spec.dtype) for spec in model.inputs])
        command("run", EXAMPLES / "vector_add.tasm", "--random-inputs")
    assert inner.total_ns == pytest.approx(partly.profile(ONES).total_ns, abs=1)
    assert outer.total_ns == pytest.approx(inner.total_ns + 2 * model.profile().total_ns, abs=2)


def test_ranks_run_side_by_side():
    kernel = nki.jit(lambda x: to_hbm(nl.load(x)))
    with opentrn.modelled_time() as times:
        opentrn.on_ranks(3, lambda _: kernel(ONES))
    assert len(times) == 3 and times.total_ns == pytest.approx(kernel.profile(ONES).total_ns, abs=1)


def test_a_change_of_folder_loses_no_time(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENTRN_TIMES", "times.jsonl")
    with opentrn.modelled_time() as times:
        monkeypatch.chdir("elsewhere")
        on_tile(nl.exp)(ONES)
    assert len(times) == 1 and os.environ["OPENTRN_TIMES"] == "times.jsonl"


def test_a_child_that_outlives_its_block_counts_in_the_next():
    run = [*COMMAND, "run", EXAMPLES / "vector_add.tasm", "--random-inputs"]
    with opentrn.modelled_time():
        child = subprocess.Popen(["sh", "-c", 'read _; exec "$@"', "sh", *run], stdin=subprocess.PIPE)
    with opentrn.modelled_time() as times:
        child.communicate(b"\n")
    assert child.returncode == 0 and len(times) == 1


def test_each_call_of_a_kernel_has_a_report(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENTRN_REPORT", str(tmp_path / "reports"))
    kernel = on_tile(nl.exp)
    with opentrn.reports() as reports:
        kernel(kernel(ONES))
        kernel.profile(ONES)
    assert [report["instructions"] > 0 for report in reports] == [True, True]
    assert [*map(json.loads, (tmp_path / "reports").read_text().splitlines())] == reports
