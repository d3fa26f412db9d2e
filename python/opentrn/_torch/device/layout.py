"""How a view lies in its storage, and the HLO that reads and writes it there.

Nearly every view is a box in a grid: the storage, from the view's first element, reshaped by the ratios of the
strides. Reading it is then a slice, and writing it an update of that slice. Any other view is a gather or a scatter.
"""

import functools
from collections.abc import Sequence
from itertools import pairwise
from math import prod

import numpy as np
import torch

from ..hlo import Shape, Value, concatenate
from ..movement import _addresses, _gather, _scatter
from ..rules import ELEMENTS


class Layout:
    """A tensor's type, sizes and strides. `layout_of` gives equal ones as one object, so they compare by identity."""

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        self.strides = tuple(strides)
        self.count = prod(shape)
        # All the dimensions, from the outermost in memory. Those of size 1 could go anywhere, so they stay in place.
        moving = iter(sorted((n for n, size in enumerate(shape) if size > 1), key=lambda n: -strides[n]))
        self.order = [next(moving) if size > 1 else n for n, size in enumerate(shape)]
        # Those along which the address changes.
        self.core = [n for n in self.order if shape[n] > 1 and strides[n]]
        self.repeats = self.count > prod(shape[n] for n in self.core)
        # The elements from its first to its last.
        self.span = 1 + sum((shape[n] - 1) * strides[n] for n in self.core) if self.count else 0
        self.span_bytes = self.span * dtype.itemsize
        self.grid = self._grid()
        # The elements of the grid, which may reach past the end of the storage.
        self.reach = self.span if self.grid is None else prod(self.grid)
        self.is_dense = self.grid is not None and self.reach == self.count and not self.repeats or not self.count
        self.is_row_major = self.strides == row_major(self.shape)

    def _grid(self) -> Shape | None:
        if not self.core:
            return ()
        steps = [self.strides[n] for n in self.core]
        grid = [self.shape[self.core[0]]]
        for (outer, inner), n in zip(pairwise(steps), self.core[1:], strict=True):
            if outer % inner or outer // inner < self.shape[n]:
                return None
            grid.append(outer // inner)
        return (*grid, steps[-1]) if steps[-1] > 1 else tuple(grid)

    @functools.cached_property
    def window(self) -> "Layout":
        """The dense array that holds it."""
        return dense(self.dtype, (self.reach,) if self.grid is None else self.grid)

    @functools.cached_property
    def example(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")

    @property
    def element(self) -> str:
        return ELEMENTS[self.dtype]


# Far more than the distinct tensors of a model. One that is forgotten only makes its graphs compile again.
interned = functools.lru_cache(maxsize=1 << 16)(Layout)


def layout_of(tensor: torch.Tensor) -> Layout:
    return interned(tensor.dtype, tensor.shape, tensor.stride())


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(prod(max(size, 1) for size in shape[n + 1 :]) for n in range(len(shape)))


def dense(dtype: torch.dtype, shape: Shape) -> Layout:
    return interned(dtype, shape, row_major(shape))


def _box(view: Layout, grid: Shape) -> list[int]:
    return [view.shape[n] for n in view.core] + [1] * (len(grid) - len(view.core))


def _corner(view: Layout, grid: Shape, offset: int, length: int) -> tuple[int, list[int]]:
    """Where the grid starts among `length` elements, and the box in the grid. An aligned grid needs no padding."""
    inner = offset % prod(grid[1:])
    corner = [int(digit) for digit in np.unravel_index(inner, grid)]
    fits = all(start + size <= limit for start, size, limit in zip(corner, _box(view, grid), grid, strict=True))
    if fits and offset - inner + view.reach <= length:
        return offset - inner, corner
    return offset, [0] * len(grid)


def _flat(x: Value) -> Value:
    return x.reshape([prod(x.shape)])


def _cut(x: Value, start: int, grid: Shape) -> Value:
    length = prod(x.shape)
    stop = start + prod(grid)
    if (start, stop) != (0, length):
        x = _flat(x).slice(0, range(start, min(stop, length))).pad([(0, max(stop - length, 0), 0)])
    return x.reshape(grid)


def _core_order(view: Layout) -> list[int]:
    """Takes the core from the order of the dimensions to that of memory."""
    return [sorted(view.core).index(n) for n in view.core]


def take(x: Value, source: Layout, view: Layout, offset: int) -> Value:
    """`x` lies densely as `source` says, and the view starts `offset` elements into it."""
    x = x.transpose(source.order)
    if (grid := view.grid) is None:
        return _gather(_flat(x), [0], [_addresses(x, view.shape, view.strides, offset)])
    start, corner = _corner(view, grid, offset, source.count)
    x = _cut(x, start, grid)
    for n, (low, size) in enumerate(zip(corner, _box(view, grid), strict=True)):
        x = x.slice(n, range(low, low + size))
    x = x.reshape([view.shape[n] for n in view.core]).scattered_to(_core_order(view))
    if view.repeats:
        return x.broadcast(view.shape, sorted(view.core))
    return x.reshape(view.shape)


def put(x: Value, new: Value, source: Layout, view: Layout, offset: int) -> Value:
    """`x` with what `take` would read replaced by `new`."""
    x = x.transpose(source.order)
    if (grid := view.grid) is None:
        updated = _scatter(_flat(x), [0], [_addresses(x, view.shape, view.strides, offset)], new, None)
        return updated.reshape(x.shape).scattered_to(source.order)
    for n in range(new.rank):
        new = new if n in view.core else new.slice(n, range(1))
    new = new.reshape([view.shape[n] for n in sorted(view.core)]).transpose(_core_order(view))
    start, corner = _corner(view, grid, offset, source.count)
    updated = _replaced(_cut(x, start, grid), new.reshape(_box(view, grid)), corner)
    if (start, view.reach) != (0, source.count):
        inside = _flat(updated).slice(0, range(min(view.reach, source.count - start)))
        updated = _replaced(_flat(x), inside, [start])
    return updated.reshape(x.shape).scattered_to(source.order)


def _replaced(x: Value, new: Value, corner: Sequence[int]) -> Value:
    cut = [n for n in range(x.rank) if new.shape[n] != x.shape[n]]
    if not cut:
        return new
    if len(cut) > 1:
        starts = (x.graph.full(start, "s32") for start in corner)
        return x.graph.emit("dynamic-update-slice", x.element, x.shape, x, new, *starts)
    [n] = cut
    parts = x.slice(n, range(corner[n])), new, x.slice(n, range(corner[n] + new.shape[n], x.shape[n]))
    return concatenate([part for part in parts if part.shape[n]], n)
