"""Index tiles and masks.

An index tile is never stored. It is a number plus a step for each of its dimensions, so indexing with it gives an
access pattern. A mask is a formula of comparisons of such tiles with zero, and turns into the boxes where it holds.
"""

import operator
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._numbers import integer
from ._tracer import fail

Shape = tuple[int, ...]
Box = tuple[tuple[int, int], ...]
"""Where a part of a tile starts and ends, in each dimension."""
Boxes = list[Box] | None
"""The parts of a tile that an instruction takes, which do not overlap. `None` is the whole tile."""

INTEGERS = (int, np.integer)
# A mask that is no box is evaluated at every position. This is the number of bytes in trn2's SBUF, rounded up.
_MOST_POSITIONS = 1 << 25


@lru_cache(maxsize=4096)
def reach(shape: Shape, steps: Shape) -> tuple[int, int]:
    """The lowest and the highest offset of a walk."""
    ends = [(size - 1) * step for size, step in zip(shape, steps, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


class Ramp:
    """An index tile without its number. Equal ramps are mostly one object, so they make cheap keys."""

    __slots__ = ("high", "low", "shape", "steps")

    def __init__(self, shape: Shape, steps: Shape) -> None:
        self.shape = shape
        self.steps = tuple(step if size > 1 else 0 for size, step in zip(shape, steps, strict=True))
        self.low, self.high = reach(shape, self.steps)

    def steps_in(self, rank: int) -> Shape:
        return (0,) * (rank - len(self.steps)) + self.steps


ramp = lru_cache(maxsize=4096)(Ramp)


def common_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        pass
    fail(f"indices of the shapes {' and '.join(map(str, shapes))} cannot be broadcast together")


@lru_cache(maxsize=4096)
def _sum(first: Ramp, second: Ramp) -> Ramp:
    shape = common_shape(first.shape, second.shape)
    return ramp(shape, tuple(map(operator.add, first.steps_in(len(shape)), second.steps_in(len(shape)))))


@lru_cache(maxsize=4096)
def _scaled(old: Ramp, factor: int) -> Ramp:
    return ramp(old.shape, tuple(step * factor for step in old.steps))


@lru_cache(maxsize=4096)
def _expanded(old: Ramp, is_new: tuple[bool, ...]) -> Ramp:
    dimensions = iter(zip(old.shape, old.steps, strict=True))
    shape, steps = zip(*[(1, 0) if new else next(dimensions) for new in is_new], *dimensions, strict=True)
    return ramp(shape, steps)


_ALL = slice(None)
_COLUMN = (_ALL, None)
_ROW = (None, _ALL)


class Index:
    """A tile of `nl.arange` or `nl.mgrid`, or an affine expression of such tiles."""

    __slots__ = ("base", "ramp")
    __array_ufunc__ = None

    def __init__(self, steps: Ramp, base: int) -> None:
        self.ramp = steps
        self.base = base

    @property
    def shape(self) -> Shape:
        return self.ramp.shape

    @property
    def ndim(self) -> int:
        return len(self.ramp.shape)

    def __repr__(self) -> str:
        return f"index(shape={self.shape}, start={self.base}, steps={self.ramp.steps})"

    def values(self) -> np.ndarray:
        axes = np.indices(self.shape, sparse=True)
        return np.asarray(self.base + sum(axis * step for axis, step in zip(axes, self.ramp.steps, strict=True)))

    def shrunk(self, box: Box) -> "Index":
        steps = self.ramp.steps
        moved = sum(step * start for step, (start, _) in zip(steps, box, strict=True))
        return Index(ramp(tuple(end - start for start, end in box), steps), self.base + moved)

    def __getitem__(self, key: Any) -> "Index":
        if key == _COLUMN or key == _ROW:
            return Index(_expanded(self.ramp, (key[0] is None, key[1] is None)), self.base)
        key = key if type(key) is tuple else (key,)
        is_new = tuple([part is None for part in key])
        if key.count(_ALL) + sum(is_new) == len(key) and len(key) - sum(is_new) <= len(self.ramp.shape):
            return Index(_expanded(self.ramp, is_new), self.base)
        return _as_index(self.values()[key], "this part of an index tile")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        fail("an index tile cannot be written; make it a tile with nisa.iota first")

    def __add__(self, other: Any) -> "Index":
        if type(other) is int:
            return Index(self.ramp, self.base + other)
        if isinstance(other, INTEGERS):
            return Index(self.ramp, self.base + int(other))
        if type(other) is Index:
            return Index(_sum(self.ramp, other.ramp), self.base + other.base)
        return NotImplemented

    def __mul__(self, other: Any) -> "Index":
        if isinstance(other, INTEGERS):
            return Index(_scaled(self.ramp, int(other)), self.base * int(other))
        if type(other) is Index:
            return _as_index(self.values() * other.values(), "a product of index tiles")
        return NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Index":
        return self * -1

    def __sub__(self, other: Any) -> "Index":
        return self + -other if isinstance(other, (Index, *INTEGERS)) else NotImplemented

    def __rsub__(self, other: Any) -> "Index":
        return -self + other if isinstance(other, INTEGERS) else NotImplemented

    def __floordiv__(self, other: int) -> "Index":
        return _as_index(self.values() // integer(other, "a divisor"), f"an index tile // {other}")

    def __mod__(self, other: int) -> "Index":
        return _as_index(self.values() % integer(other, "a divisor"), f"an index tile % {other}")

    def _compared(self, other: Any, test: str, sign: int = 1, margin: int = 0) -> Any:
        if isinstance(other, float) and other.is_integer():
            other = int(other)
        if not isinstance(other, (Index, *INTEGERS)):
            return NotImplemented
        gap = self - other if sign > 0 else -self + other
        return Mask(((Comparison(gap - margin if margin else gap, test),),))

    def __ge__(self, other: Any) -> "Mask":
        return self._compared(other, ">=")

    def __gt__(self, other: Any) -> "Mask":
        return self._compared(other, ">=", margin=1)

    def __le__(self, other: Any) -> "Mask":
        return self._compared(other, ">=", sign=-1)

    def __lt__(self, other: Any) -> "Mask":
        return self._compared(other, ">=", sign=-1, margin=1)

    def __eq__(self, other: object) -> Any:
        return self._compared(other, "==")

    def __ne__(self, other: object) -> Any:
        return self._compared(other, "!=")

    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        fail("control flow cannot depend on nl.arange or nl.mgrid; pass the condition as `mask`")

    def aligned(self, shape: Shape, anywhere: bool = False) -> "Index":
        """The same expression over the positions of a tile.

        Dimension 0 is the partitions in both. With `anywhere`, a dimension that the tile lacks counts at its highest.
        """
        own = self.ramp
        if own.shape == shape:
            return self
        first, *free = zip(own.shape, own.steps, strict=True)
        while len(free) >= len(shape) and (1, 0) in free:
            free.remove((1, 0))
        padding = [(1, 0)] * (len(shape) - 1 - len(free))
        ends_alike = all(size in (1, other) for (size, _), other in zip(free[::-1], shape[::-1], strict=False))
        dimensions = [first, *padding, *free] if ends_alike else [first, *free, *padding]
        base = self.base
        for dim, (size, step) in enumerate(dimensions):
            if anywhere and step > 0 and (dim >= len(shape) or shape[dim] == 1):
                base += (size - 1) * step
        return Index(ramp(shape, tuple(step for _, step in dimensions[: len(shape)])), base)


def _as_index(values: np.ndarray, what: str) -> Any:
    if values.ndim == 0:
        return int(values)
    base = int(values.flat[0])
    steps = tuple(int(values.take(min(1, size - 1), dim).flat[0]) - base for dim, size in enumerate(values.shape))
    index = Index(ramp(values.shape, steps), base)
    if not np.array_equal(index.values(), values):
        fail(f"{what} is not affine; give each of its strides a dimension of its own in nl.mgrid")
    return index


class Comparison(NamedTuple):
    """`gap >= 0`, `gap == 0` or `gap != 0`."""

    gap: Index
    test: str

    def negated(self) -> "Comparison":
        if self.test == ">=":
            return Comparison(-self.gap - 1, ">=")
        return Comparison(self.gap, "!=" if self.test == "==" else "==")

    def aligned(self, shape: Shape) -> "Comparison":
        return Comparison(self.gap.aligned(shape, anywhere=self.test == ">="), self.test)


_TESTS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


class LoopIndex(int):
    """An integer that follows from a loop's index. It never counts from the end, and comparisons give conditions."""


class Condition(int):
    """The result of comparing a loop index, for which `~` means `not`."""

    def __invert__(self) -> "Condition":
        return Condition(not self)

    def __repr__(self) -> str:
        return repr(bool(self))


def truth(value: Any) -> bool:
    """Of a condition on loop indices, which are integers here. Python's `~` makes -2 of true, and -1 of false."""
    if not isinstance(value, (np.bool_, *INTEGERS)):
        fail(f"a mask must compare nl.arange, nl.mgrid, loop indices or program ids, not be {value!r}")
    return value not in (0, -2)


class Mask:
    """Holds where all the comparisons of any one of its cases do."""

    __slots__ = ("cases",)
    __array_ufunc__ = None

    def __init__(self, cases: tuple[tuple[Comparison, ...], ...]) -> None:
        self.cases = cases

    @property
    def shape(self) -> Shape:
        return common_shape(*(each.gap.shape for case in self.cases for each in case))

    def __repr__(self) -> str:
        return f"mask(shape={self.shape})"

    def __and__(self, other: Any) -> Any:
        if type(other) is Mask:
            return Mask(tuple(ours + theirs for ours in self.cases for theirs in other.cases))
        return self if other is None or truth(other) else False

    def __or__(self, other: Any) -> Any:
        if type(other) is Mask:
            return Mask(self.cases + other.cases)
        return True if truth(other) else self

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> "Mask":
        result = Mask(((),))
        for case in self.cases:
            result &= Mask(tuple((each.negated(),) for each in case))
        return result

    def __bool__(self) -> NoReturn:
        fail("control flow cannot depend on nl.arange or nl.mgrid; pass it as `mask`, and join masks with & and |")


def both(first: Any, second: Any) -> Any:
    """Of two masks, each of which may also be a truth value or `None`."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def whole(shape: Shape) -> Box:
    return tuple([(0, size) for size in shape])


def boxes_of(mask: Any, shape: Shape) -> Boxes:
    """The parts of a tile where a mask holds."""
    if mask is None:
        return None
    if type(mask) is not Mask:
        return None if truth(mask) else []
    cases = [[each.aligned(shape) for each in case] for case in mask.cases]
    boxes = _one_box(cases[0], shape) if len(cases) == 1 else None
    if boxes is None:
        if np.prod(shape) > _MOST_POSITIONS:
            fail(f"a mask that is not a rectangle can cover at most {_MOST_POSITIONS} elements, not shape {shape}")
        holds = np.zeros(shape, bool)
        for case in cases:
            holds |= np.logical_and.reduce([_TESTS[each.test](each.gap.values(), 0) for each in case])
        boxes = list(_runs(holds))
    return None if boxes == [whole(shape)] else boxes


def mask_of(boxes: list[Box], shape: Shape) -> Any:
    """The mask that holds in some boxes."""
    axes = _grid(tuple((0, size, 1) for size in shape))
    mask: Any = False
    for box in boxes:
        inside: Any = True
        for axis, (start, end) in zip(axes, box, strict=True):
            inside = (axis >= start) & (axis < end) & inside
        mask = inside | mask
    return mask


def union(boxes: list[Box], shape: Shape) -> list[Box]:
    """The same positions, of boxes that may overlap."""
    holds = np.zeros(shape, bool)
    for box in boxes:
        holds[tuple(slice(*ends) for ends in box)] = True
    return list(_runs(holds))


def _one_box(case: list[Comparison], shape: Shape) -> Boxes:
    """One box or none, if each comparison bounds one dimension. Otherwise `None`."""
    box = list(whole(shape))
    for gap, test in case:
        if test != ">=":
            return None
        if gap.base + gap.ramp.low >= 0:
            continue
        if gap.base + gap.ramp.high < 0:
            return []
        moving = [(dim, step) for dim, step in enumerate(gap.ramp.steps) if step]
        if len(moving) > 1:
            return None
        [(dim, step)] = moving
        start, end = box[dim]
        box[dim] = (max(start, -(gap.base // step)), end) if step > 0 else (start, min(end, gap.base // -step + 1))
    return [tuple(box)] if all(start < end for start, end in box) else []


def _runs(holds: np.ndarray) -> Iterator[Box]:
    """Neighbours along the first dimension that hold in the same places share their boxes."""
    if holds.ndim == 0:
        yield from [()] * bool(holds)
        return
    rows = holds.reshape(len(holds), -1)
    edges = [0, *(np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1).tolist(), len(holds)]
    for start, end in zip(edges, edges[1:], strict=False):
        for rest in _runs(holds[start]):
            yield ((start, end), *rest)


def _axis(start: Any, stop: Any, step: Any) -> range:
    bounds = (integer(bound, "a bound") for bound in (0 if start is None else start, stop, 1 if step is None else step))
    values = range(*bounds) if step != 0 else range(0)
    if not values:
        fail(f"the range {start}:{stop}:{step} is empty")
    return values


@lru_cache(maxsize=4096)
def arange(start: int, stop: int | None = None, step: int = 1) -> Index:
    """An index tile of one dimension. Give it a second with `[:, None]` or `[None, :]`."""
    values = _axis(0, start, step) if stop is None else _axis(start, stop, step)
    return Index(ramp((len(values),), (values.step,)), values.start)


class Grid(tuple[Index, ...]):
    """The index tiles of `nl.mgrid`, which also go by the names `p`, `x`, `y` and `z`."""

    p = property(operator.itemgetter(0))
    x = property(operator.itemgetter(1))
    y = property(operator.itemgetter(2))
    z = property(operator.itemgetter(3))


@lru_cache(maxsize=4096)
def _grid(bounds: tuple[tuple[Any, Any, Any], ...]) -> Grid:
    axes = [_axis(*each) for each in bounds]
    shape = tuple(map(len, axes))
    return Grid(
        Index(ramp(shape, tuple(axis.step * (other == dim) for other in range(len(axes)))), axis.start)
        for dim, axis in enumerate(axes)
    )


class MeshGrid:
    """`nl.mgrid[0:128, 0:512]`: an index tile for each slice, all of one shape."""

    def __getitem__(self, key: Any) -> Any:
        slices = key if type(key) is tuple else (key,)
        if not all(type(each) is slice for each in slices):
            fail(f"nl.mgrid takes slices, not {key!r}")
        grid = _grid(tuple([(each.start, each.stop, each.step) for each in slices]))
        return grid if type(key) is tuple else grid[0]
