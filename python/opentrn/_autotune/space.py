"""Which variants of a kernel there are, and which of them are worth timing.

A point of a space is one position on each of its axes. A space that fits the budget is tried whole. A larger one is
sampled, and then searched outwards from the fastest points so far, one axis at a time. No point is tried twice.
"""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf, prod
from typing import Any

from .._errors import InputError

Point = tuple[int, ...]
# Well above any list that is written by hand. An endless iterator ends here.
MOST_VALUES = 100_000


class Space:
    def __init__(self, given: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]) -> None:
        # Each position on an axis is the keyword arguments that it stands for.
        self._axes: list[list[Mapping[str, Any]]]
        if isinstance(given, Mapping):
            self._axes = [[{name: value} for value in _listed(given[name], f"`{name}`")] for name in given]
        else:
            self._axes = [_listed(given, "the space")]
        if not all(isinstance(position, Mapping) for axis in self._axes for position in axis):
            raise InputError("the space must be a dict of each parameter's values, or a list of dicts of parameters")
        self.size = prod(map(len, self._axes))
        self.names = list(dict.fromkeys(name for axis in self._axes for position in axis for name in position))

    def parameters(self, point: Point) -> dict[str, Any]:
        return {name: value for axis, n in zip(self._axes, point, strict=True) for name, value in axis[n].items()}

    def search(self, measure: Callable[[Point], float], budget: int, seed: int) -> dict[Point, float]:
        """The time of each point that was tried. `measure` gives infinity for one that does not compile."""
        times: dict[Point, float] = {}

        def visit(points: Iterable[Point], most: int) -> None:
            new = (point for point in points if point not in times)
            for point in itertools.islice(new, min(most, budget - len(times))):
                times[point] = measure(point)

        if self.size <= budget:
            visit(itertools.product(*(range(len(axis)) for axis in self._axes)), budget)
            return times
        generator = random.Random(seed)
        # A guess: a third finds where the kernel compiles, and leaves most of the budget to close in.
        sample = max(budget // 3, 1)
        expanded: set[Point] = set()
        visit(self._drawn(generator), sample)
        while len(times) < budget:
            start = min(times.keys() - expanded, key=lambda point: (times[point], point), default=None)
            if start is None or times[start] == inf:
                visit(self._drawn(generator), sample)
            else:
                expanded.add(start)
                visit(self._neighbours(start), sample)
        return times

    def _drawn(self, generator: random.Random) -> Iterator[Point]:
        while True:
            yield tuple(generator.randrange(len(axis)) for axis in self._axes)

    def _neighbours(self, point: Point) -> list[Point]:
        """Those that differ on one axis, the nearest first."""
        moves = [(abs(to - point[n]), n, to) for n, axis in enumerate(self._axes) for to in range(len(axis))]
        return [(*point[:n], to, *point[n + 1 :]) for _, n, to in sorted(moves)]


def _listed(values: Any, subject: str) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"{subject} needs a list of values to try, not {values!r}")
    listed = list(itertools.islice(values, MOST_VALUES + 1))
    if not 0 < len(listed) <= MOST_VALUES:
        raise InputError(f"{subject} must have from 1 to {MOST_VALUES} values to try")
    return listed
