"""Tensors as grids of tiles, and of blocks of tiles.

A grid is a tensor and, for each dimension, the tiles that are selected. A dimension that is not tiled has tiles of one
element. `data` walks every grid in the same order, so that any two of one geometry can be copied into each other: the
rows within a tile, the untiled dimensions, the rows of tiles, and then each free dimension.

A grid that is allocated on the chip may have more rows than there are partitions. It is *folded*: its rows of tiles lie
side by side, in a tensor of the shape (rows in a tile, untiled dimensions, rows of tiles, free dimensions).

One dimension may have a run-time index. It then selects its first coordinate, and `data` moves from there by the index.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

from .._core import NkiTensor, ndarray, word
from .._dtypes import DType, uint32
from .._errors import fail
from .._object import NKIObject
from .._trace import MemoryRegion
from ..isa._words import computed
from ._coordinates import GridElementOffset, is_run_time, is_vector

_Shape = tuple[int, ...]
# Each is a count and a step.
_Loops = list[tuple[int, int]]


@dataclass(frozen=True)
class _Axis:
    extent: int
    tile: int
    # For each coordinate that is selected, its tiles.
    cells: Sequence[Sequence[int]]
    # Whether it can still be indexed.
    is_open: bool = True
    # A run-time index, each unit of which is so many elements. A vector of them has one for each row.
    index: Any = None
    unit: int = 1

    @staticmethod
    def whole(extent: int, tile: int) -> "_Axis":
        return _Axis(extent, tile, [(number,) for number in range(-(-extent // tile))])

    @property
    def tiles(self) -> list[int]:
        return [number for cell in self.cells for number in cell]

    def length(self, number: int) -> int:
        return min(self.tile, self.extent - number * self.tile)

    @property
    def elements(self) -> int:
        return sum(map(self.length, self.tiles))

    @property
    def is_partial(self) -> bool:
        return self.length(self.cells[-1][-1]) < self.tile

    def grouped(self, size: int) -> "_Axis":
        tiles = self.tiles
        return replace(self, cells=[tiles[first : first + size] for first in range(0, len(tiles), size)], is_open=True)

    def step(self, size: int) -> int:
        """The elements from the first coordinate to the next. `size` is the tiles in a whole one."""
        return self.tile * (self.cells[1][0] - self.cells[0][0] if len(self.cells) > 1 else size)

    @property
    def is_even(self) -> bool:
        """Whether every coordinate is the first one, moved by whole steps."""
        gap = self.step(1) // self.tile
        return all(
            number == first + n * gap
            for n, cell in enumerate(self.cells)
            for number, first in zip(cell, self.cells[0], strict=False)
        )

    def across_tiles(self) -> _Loops | None:
        """The loops that reach each tile, in steps of tiles."""
        tiles = self.tiles
        run = next((n for n, number in enumerate(tiles) if number != tiles[0] + n), len(tiles))
        gap = tiles[run] - tiles[0] if run < len(tiles) else run
        rounds = len(tiles) // run
        if tiles != [tiles[0] + outer * gap + inner for outer in range(rounds) for inner in range(run)]:
            return None
        return [loop for loop in ((rounds, gap), (run, 1)) if loop[0] > 1]

    def along_elements(self) -> _Loops | None:
        """The loops that reach each element."""
        tiles = self.tiles
        if self.is_partial:
            return [(self.elements, 1)] if tiles[-1] - tiles[0] == len(tiles) - 1 else None
        outer = self.across_tiles()
        return None if outer is None else [*((count, step * self.tile) for count, step in outer), (self.tile, 1)]


class NkiGrid(NKIObject):
    """A tensor that is indexed by tile or by block. It is a view, and moves no data."""

    def __init__(
        self, tensor: NkiTensor, axes: Sequence[_Axis], untiled: int, is_folded: bool, block_shape: _Shape = ()
    ) -> None:
        self._tensor = tensor
        self._axes = tuple(axes)
        self._untiled = untiled
        self._is_folded = is_folded
        self._block_shape = block_shape

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, tile_shape={self.tile_shape}, {self.dtype})"

    @property
    def _tiled(self) -> tuple[_Axis, ...]:
        return self._axes[self._untiled :]

    @property
    def _kept(self) -> list[_Axis]:
        """An untiled dimension is gone once an integer has indexed it."""
        return [*(axis for axis in self._axes[: self._untiled] if axis.is_open), *self._tiled]

    @property
    def shape(self) -> _Shape:
        """How many coordinates there are in each dimension that can still be indexed."""
        return tuple(len(axis.cells) for axis in self._axes if axis.is_open)

    @property
    def tile_shape(self) -> _Shape:
        return tuple(axis.tile for axis in self._tiled)

    @property
    def element_shape(self) -> _Shape:
        """How many elements are selected in each dimension."""
        return tuple(axis.elements for axis in self._kept)

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    @property
    def buffer(self) -> MemoryRegion:
        return self._tensor.buffer

    @property
    def is_remainder(self) -> bool:
        """Whether a selected tile is cut short by the tensor's edge."""
        return any(axis.is_partial for axis in self._axes)

    @property
    def index_step_elements(self) -> _Shape:
        """How many elements lie between two coordinates, in each dimension that can still be indexed."""
        return tuple(self._step(dim) for dim, axis in enumerate(self._axes) if axis.is_open)

    def _step(self, dim: int) -> int:
        is_in_blocks = self._block_shape and dim >= self._untiled
        return self._axes[dim].step(self._block_shape[dim - self._untiled] if is_in_blocks else 1)

    def __getitem__(self, key: Any) -> Self:
        keys = key if isinstance(key, tuple) else (key,)
        places = [dim for dim, axis in enumerate(self._axes) if axis.is_open]
        if len(keys) > len(places):
            raise IndexError(f"{len(keys)} indices are too many for a grid of shape {self.shape}")
        axes = list(self._axes)
        for dim, index in zip(places, keys, strict=False):
            if isinstance(index, GridElementOffset) or is_run_time(index):
                axes[dim] = self._listed(dim, index) if is_vector(index) else self._moved(dim, index)
            else:
                axes[dim] = _selected(axes[dim], index)
        if sum(axis.index is not None for axis in axes) > 1:
            fail("more than one run-time index of a grid is not supported")
        return type(self)(self._tensor, axes, self._untiled, self._is_folded, self._block_shape)

    def _moved(self, dim: int, index: Any) -> _Axis:
        """A dimension at an offset in elements, or at a run-time coordinate."""
        axis = self._axes[dim]
        unit = step = self._step(dim)
        if not axis.is_even:
            raise ValueError(f"the coordinates of {self!r} are not evenly spaced, so it takes only integers and slices")
        if isinstance(index, GridElementOffset):
            index = index.offset
            unit = 1
        if type(index) is int:
            if index % step:
                raise ValueError(f"the offset {index} is no multiple of the {step} elements between two coordinates")
            return _selected(axis, index // step)
        if axis.index is not None:
            fail("more than one run-time index of a grid is not supported")
        if dim == self._untiled and self._tensor._on_chip and not self._is_folded:
            fail("a run-time index cannot choose partitions; the rows of tiles from nl.alloc_tiles take one")
        return replace(_selected(axis, 0), index=index, unit=unit)

    def _listed(self, dim: int, rows: NkiTensor) -> _Axis:
        """A dimension that has the rows of the tensor that a vector names."""
        axis = self._axes[dim]
        if dim != self._untiled or self._tensor._on_chip or axis.elements != axis.extent or axis.index is not None:
            fail("a vector of indices is not supported here: it takes the place of all the rows of tiles, in HBM")
        return _Axis(rows.size, max(rows.size, axis.tile), [(0,)], is_open=False, index=rows)

    def _strides(self) -> tuple[list[int], int]:
        """For each dimension the step of an element, and the step of a row of tiles."""
        strides = list(self._tensor.strides)
        if not self._is_folded:
            return strides, strides[self._untiled] * self._tiled[0].tile
        rows, *untiled, of_tiles = strides[: self._untiled + 2]
        return [*untiled, rows, *strides[self._untiled + 2 :]], of_tiles

    def _pattern(self) -> tuple[list[list[int]], int] | None:
        """The pattern of `data` and its offset, if there is one."""
        strides, of_tiles = self._strides()
        rows = self._tiled[0]
        if len(rows.tiles) > 1 and (rows.is_partial or (self._tensor._on_chip and not self._is_folded)):
            return None
        pattern = [[strides[self._untiled], rows.length(rows.tiles[0])]]
        offset = 0
        for dim, axis in enumerate(self._axes):
            is_free = dim > self._untiled
            loops = axis.along_elements() if is_free else axis.across_tiles()
            if loops is None:
                return None
            stride = of_tiles if dim == self._untiled else strides[dim]
            pattern += [[step * stride, count] for count, step in loops]
            offset += axis.tiles[0] * stride * (axis.tile if is_free else 1)
        return pattern, offset

    @property
    def is_data_representable(self) -> bool:
        """Whether one access pattern walks all that is selected."""
        return self._pattern() is not None

    @property
    def data(self) -> NkiTensor:
        """All that is selected, as an operand."""
        found = self._pattern()
        if found is None:
            raise ValueError(f"no single access pattern covers all of {self!r}; separate its whole and partial tiles")
        for dim, axis in enumerate(self._axes):
            if axis.index is not None:
                return self._at_run_time(dim, *found)
        return self._tensor.ap(*found)

    def _at_run_time(self, dim: int, pattern: list[list[int]], offset: int) -> NkiTensor:
        """A pattern's run-time index counts strides of the view that it is taken of, so that view comes first."""
        axis = self._axes[dim]
        strides, of_tiles = self._strides()
        index = axis.index
        distance = axis.unit * strides[dim]
        if self._is_folded and dim == self._untiled:
            if axis.unit % axis.tile:
                index = computed("divide", word(index)._as(uint32), axis.tile, uint32)
            distance = max(axis.unit // axis.tile, 1) * of_tiles
        partitions = pattern[: int(self._tensor._on_chip)]
        base = self._tensor.ap([*partitions, [distance, 1]])
        if is_vector(index):
            return base.ap(pattern, offset, vector_offset=index)
        return base.ap(pattern, offset, scalar_offset=index, indirect_dim=len(partitions))

    def _retiled(self, tile_shape: _Shape) -> "NkiTileGrid":
        if len(tile_shape) != len(self._tiled) or (self._is_folded and tile_shape[0] != self.tile_shape[0]):
            raise ValueError(f"{self!r} cannot have tiles of shape {tile_shape} at the same addresses")
        if is_vector(self._tiled[0].index):
            fail("tiles of another shape are not supported after a vector of indices")
        tensor = self._tensor
        axes = list(self._axes[: self._untiled])
        for dim, (axis, tile) in enumerate(zip(self._tiled, tile_shape, strict=True), self._untiled):
            first, last = axis.tiles[0], axis.tiles[-1]
            if last - first != len(axis.tiles) - 1:
                raise ValueError(f"{self!r} has gaps between its tiles, so it cannot have tiles of another shape")
            if self._is_folded and dim == self._untiled:
                tensor = tensor.slice(dim + 1, first, last + 1)
            else:
                start = first * axis.tile
                tensor = tensor.slice(dim + self._is_folded, start, start + axis.elements)
            axes.append(replace(_Axis.whole(axis.elements, tile), index=axis.index, unit=axis.unit))
        return NkiTileGrid(tensor, axes, self._untiled, self._is_folded)


class NkiTileGrid(NkiGrid):
    """A tensor that is indexed by tile."""


class NkiBlockGrid(NkiGrid):
    """A tensor that is indexed by block, which is a rectangle of tiles."""

    @property
    def block_shape(self) -> _Shape:
        return self._block_shape


def _selected(axis: _Axis, index: Any) -> _Axis:
    if isinstance(index, slice):
        if not all(bound is None or isinstance(bound, int) for bound in (index.start, index.stop, index.step)):
            raise TypeError(f"a slice of a grid takes integers, not {index}")
        if (index.step is not None and index.step < 1) or not axis.cells[index]:
            raise ValueError(f"{index} must have a positive step, and select some of {len(axis.cells)} coordinates")
        return replace(axis, cells=axis.cells[index])
    if not isinstance(index, int):
        raise TypeError(f"a grid takes integers, slices and run-time indices, not {index!r}")
    if not -len(axis.cells) <= index < len(axis.cells):
        raise IndexError(f"index {index} is out of bounds for {len(axis.cells)} coordinates")
    return replace(axis, cells=[axis.cells[index]], is_open=False)


def _checked(name: str, shape: Any) -> _Shape:
    if not isinstance(shape, tuple) or not all(type(size) is int for size in shape):
        raise TypeError(f"`{name}` must be a tuple of integers, not {shape!r}")
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"`{name}` must have at least two sizes, all positive, not {shape}")
    return shape


def _axes(element_shape: _Shape, tile_shape: _Shape) -> list[_Axis]:
    untiled = len(element_shape) - len(tile_shape)
    if untiled < 0:
        raise ValueError(f"`tile_shape` is {tile_shape}, which has more dimensions than {element_shape}")
    return [_Axis.whole(*sizes) for sizes in zip(element_shape, (1,) * untiled + tile_shape, strict=True)]


def tiles(source: NkiTensor | NkiGrid, *, tile_shape: _Shape | None = None) -> NkiTileGrid:
    """A view of a tensor or a grid that is indexed by tile. The tiles at its edges may be smaller."""
    if isinstance(source, NkiGrid):
        if tile_shape is not None and _checked("tile_shape", tile_shape) != source.tile_shape:
            return source._retiled(tile_shape)
        if isinstance(source, NkiTileGrid):
            return source
        axes = [*source._axes[: source._untiled], *(axis.grouped(1) for axis in source._tiled)]
        return NkiTileGrid(source._tensor, axes, source._untiled, source._is_folded)
    if not isinstance(source, NkiTensor):
        raise TypeError(f"`source` must be a tensor or a grid, not {source!r}")
    tile_shape = _checked("tile_shape", tile_shape)
    if source.is_indirect() or (source._on_chip and source.ndim != len(tile_shape)):
        raise ValueError(f"{source!r} cannot have tiles of shape {tile_shape}: it is indirect, or has another rank")
    return NkiTileGrid(source, _axes(source.shape, tile_shape), source.ndim - len(tile_shape), is_folded=False)


def blocks(source: NkiTensor | NkiGrid, *, tile_shape: _Shape | None = None, block_shape: _Shape) -> NkiBlockGrid:
    """A view that is indexed by block. `block_shape` counts tiles."""
    grid = tiles(source, tile_shape=tile_shape)
    if len(_checked("block_shape", block_shape)) != len(grid._tiled):
        raise ValueError(f"`block_shape` is {block_shape}, but must have the rank of the tiles, {grid.tile_shape}")
    grouped = (axis.grouped(size) for axis, size in zip(grid._tiled, block_shape, strict=True))
    axes = [*grid._axes[: grid._untiled], *grouped]
    return NkiBlockGrid(grid._tensor, axes, grid._untiled, grid._is_folded, block_shape)


def alloc_tiles(
    *,
    tile_shape: _Shape,
    element_shape: _Shape,
    buffer: MemoryRegion,
    dtype: Any,
    address: Any = None,
    name: str = "",
) -> NkiTileGrid:
    """A new grid of tiles with no contents. On the chip, its rows of tiles share the same partitions."""
    axes = _axes(_checked("element_shape", element_shape), _checked("tile_shape", tile_shape))
    if not isinstance(buffer, MemoryRegion):
        raise TypeError(f"`buffer` must be nl.sbuf, nl.psum or a kind of HBM, not {buffer!r}")
    untiled = len(element_shape) - len(tile_shape)
    if buffer not in (MemoryRegion.sbuf, MemoryRegion.psum):
        return NkiTileGrid(ndarray(element_shape, dtype, buffer, name, address), axes, untiled, is_folded=False)
    rows, *free = axes[untiled:]
    room = (len(axis.cells) * axis.length(0) for axis in free)
    shape = (rows.length(0), *element_shape[:untiled], len(rows.cells), *room)
    tensor = ndarray((shape[0], prod(shape[1:])), dtype, buffer, name, address)
    return NkiTileGrid(tensor.reshape(shape), axes, untiled, is_folded=True)


def alloc_blocks(
    *,
    tile_shape: _Shape,
    block_shape: _Shape,
    element_shape: _Shape,
    buffer: MemoryRegion,
    dtype: Any,
    address: Any = None,
    name: str = "",
) -> NkiBlockGrid:
    """As `alloc_tiles`, with the tiles grouped in blocks."""
    place = {"buffer": buffer, "dtype": dtype, "address": address, "name": name}
    return blocks(alloc_tiles(tile_shape=tile_shape, element_shape=element_shape, **place), block_shape=block_shape)


def grid_like(grid: NkiGrid, order: Sequence[int] | None, within: NkiGrid | None = None, **place: Any) -> NkiGrid:
    """A grid with the same coordinates and no gaps. `order` permutes the tiled dimensions.

    It is new, or else the start of `within`, which was made in this way from a grid that is at least as large.
    """
    order = order or range(len(grid._tiled))
    untiled = grid._kept[: -len(order)]
    models = [*untiled, *(grid._tiled[dim] for dim in order)]
    tile_shape = tuple(axis.tile for axis in models[len(untiled) :])
    element_shape = tuple(axis.elements for axis in models)
    new: NkiGrid
    if within is None:
        new = alloc_tiles(tile_shape=tile_shape, element_shape=element_shape, **place)
    else:
        new = NkiTileGrid(within._tensor, _axes(element_shape, tile_shape), len(untiled), within._is_folded)
    if isinstance(grid, NkiBlockGrid):
        new = blocks(new, block_shape=tuple(grid.block_shape[dim] for dim in order))
    return new[tuple(slice(None) if axis.is_open else 0 for axis in models)]
