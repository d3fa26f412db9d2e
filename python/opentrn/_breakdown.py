"""A PyTorch model's modelled time, by module and by line of source. `_torch/profiling.py` collects it."""

import contextlib
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ._errors import UnsupportedError
from ._profile_html import duration
from ._times import finish_pending, modelled_time

if TYPE_CHECKING:
    from ._torch.profiling import Observer

# The name of an outermost module, and then the name that each module has in the one before.
ModulePath = tuple[str, ...]
Pair = tuple[float, float]

NO_MODULE: ModulePath = ("(outside any module)",)
# These keep the summary to about a screen.
_LEAST_SHARE = 0.01
_MOST_LINES = 8
# Layers of one design differ by a few percent, with what shares their NEFFs. One that takes this many times their
# median is of another design, and gets a row of its own.
_OUTLIER = 1.5

# While any block of `profile` is open.
observer: "Observer | None" = None


class Place(NamedTuple):
    path: ModulePath
    line: tuple[str, int]
    is_backward: bool


class ModuleTime(NamedTuple):
    """Of all calls of a module. Each time but `own_ns` includes the modules inside it."""

    kind: str
    """The name of its class."""
    total_ns: float
    forward_ns: float
    backward_ns: float
    own_ns: float


class Breakdown:
    """What `profile` found. Printing gives the tree of modules, and the costliest lines."""

    __module__ = "opentrn"

    def __init__(self) -> None:
        self.executions = 0
        self._times: dict[Place, float] = defaultdict(float)
        self._kinds: dict[ModulePath, str] = {}

    @property
    def total_ns(self) -> float:
        """The sum over all executions."""
        return sum(self._times.values())

    @property
    def modules(self) -> dict[str, ModuleTime]:
        """The slowest first, named as by `named_modules`. An outermost module has the name of its class."""
        passes = self._passes()
        names = _names(passes)
        own = _summed((names[place.path], ns) for place, ns in self._times.items())
        kinds = {name: self._kinds.get(path, "") for path, name in names.items()}
        forward = _summed((names[path], pair[0]) for path, pair in passes.items())
        backward = _summed((names[path], pair[1]) for path, pair in passes.items())
        totals = _summed([*forward.items(), *backward.items()])
        return {
            name: ModuleTime(kinds[name], total, forward[name], backward[name], own.get(name, 0.0))
            for name, total in totals.items()
        }

    @property
    def lines(self) -> dict[str, float]:
        """Nanoseconds by `file:line`, the slowest first. A line has the time of its backward pass too."""
        return _summed(("{}:{}".format(*place.line), ns) for place, ns in self._times.items() if place.line[0])

    def diff(self, before: "Breakdown") -> "BreakdownDiff":
        """What changed since `before`, by module."""
        if not isinstance(before, Breakdown):
            raise TypeError(f"diff takes what opentrn.profile() gave, and was given a {type(before).__name__}")
        return BreakdownDiff(before, self)

    def _passes(self) -> dict[ModulePath, Pair]:
        """The forward and the backward time of each module, with the modules inside it."""
        passes: dict[ModulePath, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for place, ns in self._times.items():
            for depth in range(len(place.path)):
                passes[place.path[: depth + 1]][place.is_backward] += ns
        return {path: (forward, backward) for path, (forward, backward) in passes.items()}

    def __repr__(self) -> str:
        if not self.executions:
            return "nothing of PyTorch's ran on the chip. Move the model and its inputs there with .to('neuron')"
        total = self.total_ns

        def share(ns: float) -> str:
            return f"{duration(ns):>10} {ns / total:5.0%}"

        rows = _Tree(self._passes(), self._kinds, sum, total).rows()
        lines = [*self.lines.items()][:_MOST_LINES]
        return "\n".join(
            [
                f"{duration(total)} modelled, in {self.executions} execution{'s' * (self.executions > 1)}\n",
                f"{'time':>10} {'share':>5} {'forward':>10} {'backward':>10}  module",
                *(f"{share(sum(pair))} {_cell(pair[0])} {_cell(pair[1])}  {label}" for label, pair in rows),
                f"\n{'time':>10} {'share':>5}  line",
                *(f"{share(ns)}  {line.rpartition('-packages' + os.sep)[2]}" for line, ns in lines),
            ]
        )


class BreakdownDiff(dict[str, Pair]):
    """Each module's nanoseconds before and after. Printing gives the tree of those that changed."""

    __module__ = "opentrn"

    def __init__(self, before: Breakdown, after: Breakdown) -> None:
        old = {path: sum(pair) for path, pair in before._passes().items()}
        new = {path: sum(pair) for path, pair in after._passes().items()}
        self._times = {path: (old.get(path, 0.0), new.get(path, 0.0)) for path in new | old}
        self._kinds = before._kinds | after._kinds
        self._totals = before.total_ns, after.total_ns
        were = _summed((name, old[path]) for path, name in _names(old).items())
        are = _summed((name, new[path]) for path, name in _names(new).items())
        super().__init__({name: (were.get(name, 0.0), are.get(name, 0.0)) for name in are | were})

    def __repr__(self) -> str:
        def change(pair: Pair) -> float:
            return abs(pair[1] - pair[0])

        rows = _Tree(self._times, self._kinds, change, sum(map(change, self._times.values())) / 10).rows()
        rows = [("in all", self._totals), *rows]
        body = (f"{_cell(old)} {_cell(new)} {duration(new - old, '+'):>10}  {label}" for label, (old, new) in rows)
        return "\n".join([f"{'before':>10} {'after':>10} {'change':>10}  module", *body])


def _names(paths: Iterable[ModulePath]) -> dict[ModulePath, str]:
    """As by `named_modules`. A name that several models have starts with its model's."""
    plain = {path: ".".join(path[1:] or path) for path in paths}
    models: dict[str, set[str]] = defaultdict(set)
    for path, name in plain.items():
        models[name].add(path[0])
    return {path: name if len(models[name]) == 1 else ".".join(path) for path, name in plain.items()}


def _cell(ns: float) -> str:
    return f"{duration(ns) if ns else '':>10}"


def _summed(times: Iterable[tuple[str, float]]) -> dict[str, float]:
    """The largest first."""
    totals: dict[str, float] = defaultdict(float)
    for name, ns in times:
        totals[name] += ns
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def without_numbers(name: str) -> str:
    """`layers.*` for `layers.3`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


class _Tree:
    """Modules as indented rows, the heaviest first. Numbered siblings that are alike share a row."""

    def __init__(
        self,
        times: Mapping[ModulePath, Pair],
        kinds: Mapping[ModulePath, str],
        weigh: Callable[[Pair], float],
        total: float,
    ) -> None:
        self.times = times
        self.kinds = kinds
        self.weigh = weigh
        self.least = _LEAST_SHARE * total
        self.children: dict[ModulePath, list[ModulePath]] = defaultdict(list)
        for path in times:
            self.children[path[:-1]].append(path)

    def rows(self, parents: Sequence[ModulePath] = ((),)) -> list[tuple[str, Pair]]:
        rows = []
        for paths in sorted(self._groups(parents), key=self._weight, reverse=True):
            inner = self.rows(paths)
            if inner or self._weight(paths) > self.least:
                rows += [(self._label(paths), self._sum(paths)), *inner]
        return rows

    def _groups(self, parents: Sequence[ModulePath]) -> Iterator[list[ModulePath]]:
        alike: dict[tuple[str, str | None], dict[str, list[ModulePath]]] = defaultdict(lambda: defaultdict(list))
        for path in (child for parent in parents for child in self.children[parent]):
            alike[without_numbers(path[-1]), self.kinds.get(path)][path[-1]].append(path)
        for by_name in alike.values():
            limit = _OUTLIER * statistics.median_low(sum(self._sum(paths)) for paths in by_name.values())
            yield from (paths for paths in by_name.values() if sum(self._sum(paths)) > limit)
            yield [path for paths in by_name.values() if sum(self._sum(paths)) <= limit for path in paths]

    def _sum(self, paths: Sequence[ModulePath]) -> Pair:
        return sum(self.times[path][0] for path in paths), sum(self.times[path][1] for path in paths)

    def _weight(self, paths: Sequence[ModulePath]) -> float:
        return self.weigh(self._sum(paths))

    def _label(self, paths: Sequence[ModulePath]) -> str:
        first = paths[0]
        count = len({path[-1] for path in paths})
        name = without_numbers(first[-1]) if count > 1 else first[-1]
        kind = self.kinds.get(first, "") if len(first) > 1 else ""
        note = " ".join(filter(None, [f"{count} x" * (count > 1), kind]))
        return "  " * (len(first) - 1) + name + f" ({note})" * bool(note)


@contextlib.contextmanager
def profile() -> Iterator[Breakdown]:
    """Gives the modelled time of what PyTorch runs on the chip meanwhile, by module and by line, once the block ends.

    That is eager and compiled code, forward and backward, with its kernels and collectives.
    """
    global observer
    if "torch" not in sys.modules:
        raise UnsupportedError(
            "opentrn.profile() is for PyTorch, which has not been imported. A kernel has kernel.profile(...), and a "
            "NEFF or a JAX graph has opentrn.load(...).profile() or opentrn.compile(...).profile()"
        )
    from ._torch.profiling import Observer

    finish_pending()
    breakdown = Breakdown()
    own = observer = observer or Observer()
    own.breakdowns.append(breakdown)
    breakdown._kinds = own.kinds
    try:
        yield breakdown
        finish_pending()
    finally:
        own.breakdowns.remove(breakdown)
        observer = own if own.breakdowns else None


@contextlib.contextmanager
def as_a_whole() -> Iterator[None]:
    """Around an execution all of whose time belongs to the line that asks for it, such as a kernel's."""
    if (own := observer) is None:
        yield
        return
    with modelled_time() as times:
        yield
    for execution in times:
        if execution["pid"] == os.getpid():
            own.add({own.here(): execution["total_ns"]})
