"""Timing a piece of work, be it a call or a whole process."""

import resource
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

Result = TypeVar("Result")

REPEATS = 3
# A short call is repeated further, up to either of these, since one interruption is much of its time.
MOST_REPEATS = 20
ENOUGH_SECONDS = 0.5


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """Of all threads, and of the processes that the work waited for."""


def cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(work: Callable[..., Result], *arguments: object) -> tuple[Result, Cost]:
    cpu_before = cpu_seconds()
    before = time.perf_counter()
    result = work(*arguments)
    return result, Cost(time.perf_counter() - before, cpu_seconds() - cpu_before)


def least(work: Callable[..., object], *arguments: object) -> Cost:
    """The least of several runs, by each clock."""
    costs: list[Cost] = []
    while len(costs) < REPEATS or (len(costs) < MOST_REPEATS and sum(cost.seconds for cost in costs) < ENOUGH_SECONDS):
        costs.append(timed(work, *arguments)[1])
    return Cost(min(cost.seconds for cost in costs), min(cost.cpu_seconds for cost in costs))


def warm(work: Callable[..., object], *arguments: object) -> Cost:
    """Leaves out a first run, which may compile or fill a cache."""
    work(*arguments)
    return least(work, *arguments)
