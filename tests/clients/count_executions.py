"""A pytest plugin that counts the tests of a client's suite which really execute a program through libnrt.

PYTHONPATH=tests/clients opentrn exec -- pytest -p count_executions SUITE

Some suites only compile where they find no device, and still pass.
"""

import os
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

_executed: set[str] = set()
_reports = tempfile.NamedTemporaryFile(prefix="opentrn-reports-")
os.environ["OPENTRN_REPORT"] = _reports.name


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    os.truncate(_reports.name, 0)
    yield
    if '"libnrt":' in Path(_reports.name).read_text():
        _executed.add(item.nodeid)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    passed = {report.nodeid for report in terminalreporter.stats.get("passed", [])}
    terminalreporter.write_line(f"{len(passed & _executed)} of the {len(passed)} tests that passed executed a program")
