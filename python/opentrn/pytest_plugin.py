"""Budgets of modelled time for tests: a marker for a whole test, and a fixture for a part of one."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from numbers import Real
from typing import Any

import pytest

from ._times import Times, modelled_time

# The name under which a test's report carries each time and its budget, also from a worker of pytest-xdist.
_PROPERTY = "modelled_us"
_MOST_LISTED = 5


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "time_budget(us): fail if what the test runs takes longer on the modelled chip")


@contextlib.contextmanager
def _within(item: pytest.Item, *given: Any, us: Any = None) -> Iterator[Times]:
    __tracebackhide__ = True
    if given or isinstance(us, bool) or not isinstance(us, Real) or not 0 < float(us) < math.inf:
        pytest.fail("time_budget takes a positive number of microseconds, by name: time_budget(us=50)", pytrace=False)
    budget = float(us)
    with modelled_time() as times:
        yield times
    if not times:
        pytest.fail("time_budget: nothing ran on the emulated chip, so there is no time to hold to it", pytrace=False)
    taken = times.total_ns / 1000
    item.user_properties.append((_PROPERTY, (taken, budget)))
    if taken > budget:
        slowest = sorted(times, key=lambda execution: -execution["total_ns"])[:_MOST_LISTED]
        rows = "".join(f"\n{execution['total_ns'] / 1000:12.2f} us  {execution['program']}" for execution in slowest)
        summary = f"the modelled time is {taken:.2f} us, over the budget of {budget:g} us"
        pytest.fail(f"{summary}. Of {len(times)} executions, the slowest are:{rows}", pytrace=False)


@pytest.fixture
def time_budget(request: pytest.FixtureRequest) -> Callable[..., contextlib.AbstractContextManager[Times]]:
    """`with time_budget(us=50):` fails the test if what runs inside takes longer on the modelled chip."""
    return lambda *given, **named: _within(request.node, *given, **named)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    marker = item.get_closest_marker("time_budget")
    with contextlib.nullcontext() if marker is None else _within(item, *marker.args, **marker.kwargs):
        return (yield)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ()))
    rows = [
        f"{value[0]:12.2f} of {value[1]:g} us  {report.nodeid}"
        for report in reports
        if report.when == "call"
        for name, value in report.user_properties
        if name == _PROPERTY
    ]
    if rows:
        terminalreporter.section("modelled times")
        terminalreporter.write_line("\n".join(rows))
