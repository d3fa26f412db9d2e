"""The pytest plugin by which `benchmarks/kernel_times.py` profiles the cases of nki-library that record a time."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import opentrn.nki as nki
import pytest

SETTINGS = json.loads(os.environ["LIBRARY_TIMES"])
# Longer cases have hundreds of thousands of instructions.
LONGEST_US = 1000


def recorded_us(item: pytest.Item) -> float:
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    recorded = parameters.get("tpbSgCyclesSum")
    # Of a pair, the first is for trn2.
    recorded = recorded[0] if isinstance(recorded, tuple) else recorded
    return float(recorded or 0) / 1e6


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if 0 < recorded_us(item) <= LONGEST_US][:: SETTINGS["every"]]


@pytest.fixture(autouse=True)
def profile_in_place_of_the_run(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    def profile(_orchestrator: object, case: Any) -> None:
        inputs = {name.removesuffix(".must_alias_input"): value for name, value in case.kernel_input.items()}
        cores = case.compiler_input.logical_nc_config
        compiled = nki.jit(case.kernel_func)[cores].compile(**inputs)
        chip_us = recorded_us(request.node)
        point = {"group": request.node.originalname, "name": f"on {cores}", "chip_us": chip_us}
        if SETTINGS["keep"]:
            compiled.save(Path(SETTINGS["keep"], re.sub(r"\W", "_", f"{point['group']} {chip_us:.1f}") + ".neff"))
        with open(SETTINGS["results"], "a") as results:
            print(json.dumps({**point, "modelled_us": compiled.profile().total_ns / 1000}), file=results)
        pytest.skip("profiled")

    orchestrator = sys.modules["test.utils.test_orchestrator"].Orchestrator
    monkeypatch.setattr(orchestrator, "_run_simulator_inference", profile)
