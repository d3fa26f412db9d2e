"""Access patterns whose strides and counts only the running program knows.

The chip keeps such a pattern in shape registers, whose layout is not public. So an instruction on one becomes a loop on
the chip over each dimension that has a run-time value, around the same instruction with a run-time offset.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._core import NkiInstruction, NkiTensor, close_scope, issued, open_branch, tile
from .._dtypes import DType, as_dtype, int32, uint32
from .._errors import fail
from .._numbers import integer
from .._tensor import RunTimeValue, _method
from .._trace import MemoryRegion
from ._counting import counted
from ._scalars import NkiScalar, scalar_of
from ._words import computed

_Emit = Callable[..., Any]


def _is_known(slot: Any) -> bool:
    return type(slot) is int


@dataclass(frozen=True, eq=False, repr=False)
class DynamicView:
    """What `.ap()` gives for such a pattern. Its first element lies `offset + moved` after that of `base`."""

    base: NkiTensor
    strides: tuple[Any, ...]
    shape: tuple[Any, ...]
    offset: int
    dtype: DType
    moved: Any = 0

    @property
    def buffer(self) -> MemoryRegion:
        return self.base.buffer

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int | None:
        """`None` if a count is not known."""
        total = 1
        for count in self.shape:
            if not _is_known(count):
                return None
            total *= count
        return total

    def get_pattern(self) -> list[list[Any]]:
        return [[stride, count] for stride, count in zip(self.strides, self.shape, strict=True)]

    def __repr__(self) -> str:
        return f"an access pattern with run-time strides or counts, {self.get_pattern()}"

    def _at(self, dim: int, index: Any) -> "DynamicView":
        """One round of a dimension."""
        distance = index * self.strides[dim]
        place = {"offset": self.offset + distance} if _is_known(distance) else {"moved": distance + self.moved}
        strides = (*self.strides[:dim], self.strides[dim] if self.base._on_chip and not dim else 1)
        shape = (*self.shape[:dim], 1, *self.shape[dim + 1 :])
        return replace(self, strides=(*strides, *self.strides[dim + 1 :]), shape=shape, **place)

    def _plain(self) -> NkiTensor:
        """Once every stride and count is known."""
        if _is_known(self.moved):
            return self.base.ap(self.get_pattern(), self.offset, dtype=self.dtype)
        rows = self.get_pattern()[: int(self.base._on_chip)]
        # A run-time offset cannot be negative, so it takes in the known one, as far as that is within a partition.
        within = self.offset % self.strides[0] if rows else self.offset
        elements = self.base.ap([*rows, [1, 1]], self.offset - within, dtype=self.dtype)
        return elements.ap(self.get_pattern(), scalar_offset=self.moved + within, indirect_dim=len(rows))


def _slot(value: Any) -> Any:
    if not isinstance(value, RunTimeValue):
        return integer(value, "a stride or a count")
    scalar = scalar_of(value)
    if scalar.dtype not in (int32, uint32):
        fail(f"a run-time stride or count has 32 bits, but this one is {scalar.dtype}")
    # A copy, since a register may change before the view is used.
    return NkiScalar(computed("add", scalar._value._as(int32), 0, int32))


@_method
def _dynamic_ap(self: NkiTensor, pattern: Any, offset: Any, dtype: Any, is_indexed: bool) -> DynamicView:
    if is_indexed or self.is_indirect():
        fail("an access pattern with run-time strides or counts cannot have a run-time offset too")
    dtype = as_dtype(dtype or self.dtype)
    strides, shape = (list(map(_slot, slots)) for slots in zip(*pattern, strict=True))
    if self._on_chip and not _is_known(strides[0]):
        # A pattern takes consecutive partitions, so this is the only value that it may have.
        strides[0] = self.strides[0] * self.dtype.itemsize // dtype.itemsize
    return DynamicView(self, tuple(strides), tuple(shape), integer(offset or 0, "the offset"), dtype)


def _view_of(operand: Any, shape: Sequence[Any], first_dim: int) -> DynamicView:
    if type(operand) is DynamicView:
        return operand
    if not isinstance(operand, NkiTensor) or operand.is_indirect():
        fail(f"with run-time strides or counts, the other operands must be plain tensors, not {operand!r}")
    shape = (*operand.shape[:first_dim], *shape[first_dim:])
    if all(map(_is_known, shape)) and operand.shape != shape:
        operand = operand.reshape(shape)
    return DynamicView(operand, operand.strides, operand.shape, 0, operand.dtype)


def _common_count(views: Sequence[DynamicView], dim: int) -> Any:
    """The operands must be equally long, so a count that is known for one of them holds for all."""
    known = {view.shape[dim] for view in views if _is_known(view.shape[dim])}
    if len(known) > 1:
        fail("operands of different shapes are not supported where a stride or a count is a run-time value")
    return known.pop() if known else views[0].shape[dim]


def _in_rounds(views: list[DynamicView], emit: _Emit, first_dim: int) -> None:
    for dim in range(first_dim, views[0].ndim):
        count = _common_count(views, dim)
        views = [replace(view, shape=(*view.shape[:dim], count, *view.shape[dim + 1 :])) for view in views]
        if _is_known(count) and all(_is_known(view.strides[dim]) for view in views):
            continue
        tiles = [view for view in views if view.base._on_chip]
        if dim or not tiles:
            for index in counted(0, count, 1):
                _in_rounds([view._at(dim, NkiScalar(index)) for view in views], emit, dim + 1)
            return
        # No run-time offset chooses a partition.
        rows = min(view.base._partitions_left - view.offset // view.strides[0] for view in tiles)
        for row in range(count if _is_known(count) else rows):
            if not _is_known(count):
                open_branch(computed("gt", count._value, row, int32))
            _in_rounds([view._at(0, row) for view in views], emit, 1)
            if not _is_known(count):
                close_scope()
        return
    emit(*(view._plain() for view in views))


def in_rounds(emit: _Emit, *operands: Any, is_transfer: bool = False, first_dim: int = 0) -> NkiInstruction:
    """Calls `emit` with plain views of the operands, of which at least one is a `DynamicView`.

    From `first_dim` on, they have the same shape.
    """
    dynamic = [operand for operand in operands if type(operand) is DynamicView]
    for view in dynamic:
        dim = -1 if is_transfer else 0
        if not (_is_known(view.shape[dim]) and _is_known(view.strides[dim])):
            fail(f"the stride and the count of the {'last' if is_transfer else 'partition'} dimension must be integers")
    views = [_view_of(operand, dynamic[0].shape, first_dim) for operand in operands]
    if len({view.ndim for view in views}) > 1:
        fail("operands of different ranks are not supported where a stride or a count is a run-time value")
    _in_rounds(views, emit, first_dim)
    return issued()


def gathered(operand: Any, shape: Sequence[Any], copy: _Emit) -> Any:
    """A tile in this shape with the values of a dynamic view. Any other operand stays."""
    if type(operand) is not DynamicView:
        return operand
    values = tile(shape, operand.dtype, operand.base._first_partition)
    in_rounds(copy, values, operand)
    return values
