"""The state of one core's trace: its programs of the launch grid, its loops, and the instruction that waits."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import product
from math import prod
from typing import Any

from .. import isa as nisa
from .. import language as nl
from .._numbers import integer
from ._sites import Site, Sites
from ._tracer import fail


class Dimension:
    """A dimension of a launch grid, as factors from the outermost. Each is a size, and whether it runs over cores."""

    def __init__(self, factors: tuple[tuple[int, bool], ...]) -> None:
        self.factors = factors
        self.size = prod(size for size, _ in factors)

    def __repr__(self) -> str:
        return " * ".join(f"nc({size})" if over_cores else str(size) for size, over_cores in self.factors)

    def __mul__(self, other: Any) -> "Dimension":
        return spmd_dim(self, other)

    def __rmul__(self, other: Any) -> "Dimension":
        return spmd_dim(other, self)


def _size(value: Any) -> int:
    size = integer(value, "a size of the launch grid")
    if size < 0:
        fail(f"a size of the launch grid cannot be {size}")
    # Public kernels are launched as `kernel[0]`, and run once.
    return max(size, 1)


def nc(size: int) -> Dimension:
    """A dimension of a launch grid whose programs run on different cores of a logical core."""
    return Dimension(((_size(size), True),))


def spmd_dim(*factors: Any) -> Dimension:
    """A dimension of a launch grid that is the product of several, the first of which varies slowest."""
    parts = (each.factors if isinstance(each, Dimension) else ((_size(each), False),) for each in factors)
    return Dimension(tuple(factor for part in parts for factor in part))


Factors = tuple[tuple[tuple[int, bool], ...], ...]
"""A launch grid: the factors of each dimension."""


def cores_of(grid: Factors) -> int:
    return prod(size for factors in grid for size, over_cores in factors if over_cores)


def programs_of(grid: Factors, core: int) -> Iterator[tuple[int, ...]]:
    """The ids of the programs that a core runs."""
    axes = []
    for factors in grid:
        ids = [0]
        for size, over_cores in factors:
            digits = [core] if over_cores and size > 1 else range(size)
            ids = [outer * size + digit for outer in ids for digit in digits]
        axes.append(ids)
    return product(*axes)


class Round:
    """An open loop. The vendor's compiler runs a loop's Python once, so its first round decides every address."""

    def __init__(self, site: Site, is_affine: bool) -> None:
        self.site = site
        self.is_affine = is_affine
        # How many of its rounds are over.
        self.ended = 0
        self.placements: dict[tuple[Any, int], Any] = {}
        self.seen: Counter[Any] = Counter()


Moment = tuple[tuple[Round, int], ...]
"""The open loops, from the outermost, each with the number of its round."""


class Launch:
    def __init__(self, grid: Factors, places_tiles: bool) -> None:
        self.grid = grid
        self.cores = cores_of(grid)
        self.places_tiles = places_tiles
        self.generation = int(nisa.get_nc_version())
        self.sbuf_bytes = nl.tile_size.sbuf_fmax_bytes
        self.sites = Sites()
        # The shape, the steps and the partition dimension that each form of index gives.
        self.layouts: dict[Any, Any] = {}
        self.program: tuple[int, ...] = ()
        self.rounds: list[Round] = []
        self.moment: Moment = ()
        # The tensors that all programs share, in the order in which each declares them.
        self.shared: list[Any] = []
        self.declared = 0
        # The value of each `loop_reduce` that is assigned to no tensor, by its call.
        self.running: dict[Any, Any] = {}
        # For each call of a pure instruction, by its inputs: the block of its result, and that block's version then.
        self.results: dict[Any, dict[Any, Any]] = {}
        # An instruction that waits for its destination. Nothing else is issued before it.
        self.waiting: Any = None

    def settle(self) -> None:
        if self.waiting is not None:
            self.waiting.issue()

    def follow_loops(self) -> None:
        """Call it as a round begins, and as a loop ends."""
        self.moment = tuple([(loop, loop.ended) for loop in self.rounds])

    def once(self, make: Callable[[], Any]) -> Any:
        """What the first program made at this point of the kernel."""
        if self.declared == len(self.shared):
            self.shared.append(make())
        self.declared += 1
        return self.shared[self.declared - 1]

    def as_in_first_round(self, site: Any, placement: Any) -> Any:
        for loop in self.rounds[::-1]:
            placement = loop.placements.setdefault((site, loop.seen[site]), placement)
            loop.seen[site] += 1
        return placement


active: ContextVar[Launch | None] = ContextVar("first_nki_launch", default=None)


def current() -> Launch:
    launch = active.get()
    if launch is None:
        fail("it can be used only inside a kernel; decorate the function with @neuronxcc.nki.jit")
    return launch
