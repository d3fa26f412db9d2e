"""A pytest plugin under which aws-neuron/nki-library's simulation tests run unmodified on opentrn.

It supplies the modules that the library's harness imports and that are not published: the vendor's CPU simulator (here
`opentrn.nki`), and two of the harness's own. `docs/figures.md` has the command.
"""

import dataclasses
import json
import os
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType

import neuron_dtypes  # noqa: F401  It teaches NumPy the names of the packed types.
import nki
import opentrn
import pytest

REMOTE_OPTIONS = "target_host target_host_file sqs_queue_url artifact_upload_s3_bucket test_output_s3_bucket".split()


def unavailable(*_args, **_kwargs):
    raise NotImplementedError("this part of the harness is not published, and simulation does not use it")


def provide(name, **contents):
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(contents, __path__=[])
    return sys.modules[name]


def cpu_simulate(kernel):
    os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"] = os.environ["NKI_NC_VERSION"]
    return nki.simulate(kernel)


def simulate_every_rank(one_rank):
    """The harness validates each rank's outputs, but can make them only on a chip."""

    def simulate(self, case):
        from test.utils.simulation_setup import run_simulator_inference

        def run(rank):
            inputs = case.kernel_input.for_rank(rank) if hasattr(case.kernel_input, "for_rank") else case.kernel_input
            return run_simulator_inference(dataclasses.replace(case, kernel_input=inputs))

        if case.inference_args.collective_ranks == 1:
            return one_rank(self, case)
        folder = self._dump_output_tensors({})
        for rank, outputs in enumerate(opentrn.on_ranks(case.inference_args.collective_ranks, run)):
            self.__dump_tensors__(os.path.join(folder, f"output_worker_{rank}"), outputs, lambda name: name)
        return folder

    return simulate


def install():
    nki.cpu_simulate = cpu_simulate
    provide("nki_cpu_simulator", nki=nki)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "nki":
            sys.modules[f"nki_cpu_simulator.{name}"] = module
    for name in ("builtin", "tensor"):
        setattr(nki, name, provide(f"nki_cpu_simulator.nki.{name}"))
    nki.language.dtypes = sys.modules["nki_cpu_simulator.nki.language.dtypes"] = nki.dtype

    provide("test.utils.scripts")
    provide("test.utils.scripts.remote_lock_scripts", LockResult=unavailable, LockStatus=unavailable)
    provide("test.utils.perf_analysis_private", analyze_trace=unavailable)


install()


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="keep each case's result here, and leave out those that have passed")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("test_mode") != "simulation" or any(map(config.getoption, REMOTE_OPTIONS)):
        raise pytest.UsageError("this plugin is for --test-mode simulation, with no host, bucket or queue")
    os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"] = config.getoption("platform_target")
    os.environ.pop("OPENTRN_TARGET", None)
    os.environ.setdefault("OPENTRN_CACHE", "off")
    # Some parameters are drawn at random. This is the seed that the harness gives its own parallel workers.
    os.environ.setdefault("NEURON_PYTHONHASHSEED", "0")
    orchestrator = sys.modules["test.utils.test_orchestrator"].Orchestrator
    orchestrator._run_simulator_inference = simulate_every_rank(orchestrator._run_simulator_inference)
    # The harness reads this after a simulation, but sets it only when it compiles for a chip.
    orchestrator._compiled_kernel = None
    if config.getoption("results"):
        config.pluginmanager.register(Results(config.getoption("results")))


class Results:
    """One JSON line for each case that has run. The last line of a case counts."""

    def __init__(self, path):
        self.path = path

    def read(self):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return {record["case"]: record for record in map(json.loads, lines)}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        passed = {case for case, record in self.read().items() if record["outcome"] == "passed"}
        items[:] = [item for item in items if item.nodeid not in passed]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            outcome = "xfailed" if hasattr(report, "wasxfail") and report.skipped else report.outcome
            cause = crash.message[:1500] if crash else report.longrepr[2] if outcome == "skipped" else ""
            record = {"case": report.nodeid, "outcome": outcome, "seconds": round(report.duration, 2), "cause": cause}
            with self.path.open("a") as file:
                print(json.dumps(record), file=file)

    def pytest_terminal_summary(self, terminalreporter):
        outcomes = Counter(record["outcome"] for record in self.read().values())
        terminalreporter.write_line(f"{self.path}: {dict(outcomes)}")
