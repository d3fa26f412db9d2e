"""`tensor[...]`: by integers and slices, by index tiles, or by tiles whose values are known only at run time."""

from typing import Any, NamedTuple

from .._numbers import integer
from ._indices import Grid, Index, LoopIndex, Ramp, Shape, common_shape, ramp
from ._loops import with_loop_indices
from ._memory import PITCH, SBUF
from ._tensor import Bound, Dynamic, Tensor
from ._tracer import fail


class Slice(NamedTuple):
    """From `nl.ds`. Its start does not count from the end when it is negative."""

    start: Any
    size: int


class Offset:
    """A tile plus an index tile: as an index, a run-time start and a pattern from there."""

    def __init__(self, tile: Tensor, index: Index | int) -> None:
        self.tile = tile
        self.index = index

    def __add__(self, other: Any) -> "Offset":
        return Offset(self.tile, self.index + other)

    __radd__ = __add__


_ALL = slice(None)
_BY_TILE = {Index, Tensor, Offset, Grid}


def indexed(tensor: Tensor, key: Any) -> Tensor:
    """Most keys stay inside their tensor, and differ from an earlier one only in where they start."""
    parts = key if type(key) is tuple else (key,)
    if key is ...:
        return tensor
    if tensor.bounds or tensor.dynamic is not None or len(parts) > len(tensor.shape):
        return _by_any(tensor, key)
    offset = tensor.offset
    walks: list[Any] = [tensor.shape, tensor.steps, tensor.par, tensor.memory.on_chip]
    for part, size, step in zip(parts, tensor.shape, tensor.steps):  # noqa: B905  A keyword doubles the cost of the call.
        kind = type(part)
        if kind is int:
            start = low = high = part
            walk = None
        elif kind is Index:
            start = part.base
            walk = part.ramp
            low = start + walk.low
            high = start + walk.high
        else:
            if kind is Slice:
                start, walk = part
            elif kind is slice and part.step is None:
                start = 0 if part.start is None else part.start
                stop = size if part.stop is None else part.stop
                walk = stop - start if type(stop) is type(start) is int else 0
            else:
                return _by_any(tensor, key)
            if type(start) is not int or walk < 1:
                return _by_any(tensor, key)
            low = start
            high = start + walk - 1
        if low < 0 or high >= size:
            return _by_any(tensor, key)
        offset += start * step
        walks.append(walk)
    layouts = tensor.memory.launch.layouts
    form = tuple(walks)
    layout = layouts.get(form)
    if layout is None:
        view = _by_any(tensor, key)
        layout = layouts[form] = (view.shape, view.steps, view.par)
    return Tensor(tensor.memory, tensor.dtype, layout[0], layout[1], offset, layout[2])


def _by_any(tensor: Tensor, key: Any) -> Tensor:
    parts = key if isinstance(key, tuple) and type(key) is not Slice else (key,)
    launch = tensor.memory.launch
    if launch.rounds and any(type(part) is int and part < 0 for part in parts):
        parts = with_loop_indices(launch, parts)
    kinds = set(map(type, parts))
    if kinds.isdisjoint(_BY_TILE):
        return _sliced(tensor, parts)
    if Grid in kinds:
        return indexed(tensor, tuple(each for part in parts for each in (part if type(part) is Grid else (part,))))
    if Tensor in kinds or Offset in kinds:
        return _by_values(tensor, parts)
    return _by_index_tiles(tensor, parts)


def _too_many(tensor: Tensor) -> None:
    fail(f"a tensor of shape {tensor.shape} takes at most {len(tensor.shape)} indices")


def _without_ellipsis(tensor: Tensor, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    for position, part in enumerate(parts):
        if part is ...:
            missing = len(tensor.shape) + 1 - sum([each is not None for each in parts])
            return (*parts[:position], *[_ALL] * missing, *parts[position + 1 :])
    return parts


def _position(part: Any, size: int) -> int:
    index = part if type(part) is int else int(integer(part, "an index"))
    return index + size if index < 0 and type(part) is not LoopIndex else index


def _walk(part: slice, size: int) -> tuple[int, int, int]:
    """A slice's start, count and step. It is not clipped, since a mask may go with it."""
    start = part.start
    stop = part.stop
    if type(start) is not int or type(stop) is not int or part.step is not None or start < 0 or stop < 0:
        step = 1 if part.step is None else integer(part.step, "a slice's step")
        start, stop = (None if end is None else integer(end, "a slice's bound") for end in (start, stop))
        if step <= 0:
            values = range(*slice(start, stop, step).indices(size)) if step else range(0)
        else:
            # A slice that runs from before the tensor into it is a halo, and does not count from the end.
            is_halo = start is not None and stop is not None and start < 0 <= stop
            start = start + size if start is not None and start < 0 and not is_halo else start or 0
            values = range(start, size if stop is None else stop + size * (stop < 0), step)
        return values.start, len(values), step
    return start, stop - start, 1


def _sliced(tensor: Tensor, parts: tuple[Any, ...]) -> Tensor:
    old = tensor.shape
    old_steps = tensor.steps
    partition_dim = tensor.par if tensor.memory.on_chip else -1
    shape: list[int] = []
    steps: list[int] = []
    # For each old dimension: its start, its stride, and the new dimension that walks it.
    walks: list[tuple[int, int, int]] = []
    offset = tensor.offset
    par = dim = 0
    is_outside = False
    parts = _without_ellipsis(tensor, parts)
    for part in (*parts, *[_ALL] * (len(old) - len(parts) + parts.count(None))):
        if part is None:
            shape.append(1)
            steps.append(0)
            continue
        if dim == len(old):
            _too_many(tensor)
        size = old[dim]
        stride = 1
        count = None
        if part is _ALL or part == _ALL:
            start = 0
            count = size
        elif type(part) is slice:
            start, count, stride = _walk(part, size)
        elif type(part) is Slice:
            start, count = part
            if type(start) is not int:
                return _by_values(tensor, parts)
        else:
            start = _position(part, size)
        if dim == partition_dim:
            par = len(shape)
            count = 1 if count is None else count
        offset += start * old_steps[dim]
        walks.append((start, stride, -1 if count is None else len(shape)))
        is_outside |= not 0 <= start < size
        if count is not None:
            if count < 1:
                fail(f"{part} selects nothing from dimension {dim} of shape {old}")
            is_outside |= not 0 <= start + (count - 1) * stride < size
            shape.append(count)
            steps.append(stride * old_steps[dim])
        dim += 1
    if len(shape) <= par + (partition_dim >= 0):
        shape.append(1)
        steps.append(1)
    new = tuple(shape)

    def positions() -> list[Index]:
        return [
            Index(ramp(new, tuple(stride * (each == walker) for each in range(len(new)))), start)
            for start, stride, walker in walks
        ]

    view = tensor.remapped(new, tuple(steps), offset, par, positions)
    return _with_bounds(view, old, positions()) if is_outside else view


def _with_bounds(view: Tensor, old: Shape, positions: list[Index]) -> Tensor:
    bounds = (Bound(position, size, dim) for dim, (position, size) in enumerate(zip(positions, old, strict=True)))
    view.bounds += tuple(filter(Bound.is_broken, bounds))
    return view


def _layout(old_steps: Shape, ramps: tuple[Ramp | None, ...], on_chip: bool) -> tuple[Shape, Shape, int]:
    """The shape and the steps of a view by index tiles, and how many dimensions those have."""
    shape = common_shape(*(each.shape for each in ramps if each is not None))
    rank = len(shape)
    walks = [(each.steps_in(rank), step) for each, step in zip(ramps, old_steps, strict=False) if each is not None]
    steps = tuple(sum(factors[dim] * step for factors, step in walks) for dim in range(rank))
    if on_chip and rank == 1:
        fail("an index tile of one dimension cannot index a tile; write nl.arange(n)[:, None] or [None, :]")
    return shape, steps, rank


def _by_index_tiles(tensor: Tensor, parts: tuple[Any, ...], extent: Ramp | None = None) -> Tensor:
    old = tensor.shape
    if len(parts) != len(old):
        parts = tuple(part for part in parts if part is not ...)
        if len(parts) > len(old):
            _too_many(tensor)
        parts += tuple(0 if size == 1 else _ALL for size in old[len(parts) :])
    offset = tensor.offset
    ramps: list[Ramp | None] = []
    starts = []
    is_outside = False
    for part, size, step in zip(parts, old, tensor.steps, strict=True):
        if type(part) is Index:
            start = part.base
            walk = part.ramp
            ramps.append(walk)
            is_outside |= start + walk.low < 0 or start + walk.high >= size
        else:
            if type(part) in (slice, Slice) or part is ...:
                fail("slices and index tiles cannot be mixed; give each dimension an index tile or an integer")
            start = _position(part, size)
            ramps.append(None)
            is_outside |= not 0 <= start < size
        starts.append(start)
        offset += start * step
    shape, steps, rank = _layout(tensor.steps, (*ramps, extent), tensor.memory.on_chip)

    def positions() -> list[Index]:
        walks = (ramp(shape, each.steps_in(rank) if each else (0,) * rank) for each in ramps)
        return [Index(walk, start) for walk, start in zip(walks, starts, strict=True)]

    view = tensor.remapped(shape, steps, offset, 0, positions)
    return _with_bounds(view, old, positions()) if is_outside else view


def _by_values(tensor: Tensor, parts: tuple[Any, ...]) -> Tensor:
    """One index is a tile in SBUF: of one element, or of one for each partition."""
    parts = _without_ellipsis(tensor, parts)
    starts = [part.start if type(part) is Slice else part for part in parts]
    dims = [dim for dim, start in enumerate(starts) if type(start) in (Tensor, Offset)]
    if not dims:
        return _sliced(tensor, tuple(_plain(part) for part in parts))
    if len(dims) > 1 or tensor.dynamic is not None:
        fail("a view can have only one index whose values are known at run time")
    [dim] = dims
    if len(parts) > len(tensor.shape):
        _too_many(tensor)
    given = starts[dim]
    tile, rest = (given.tile, given.index) if type(given) is Offset else (given, 0)
    if tile.buffer is not SBUF:
        fail(f"a tile of indices must be in SBUF, not in {tile.buffer}; use nl.load or nl.copy")
    step = tensor.steps[dim]
    if tensor.memory.on_chip and (step >= PITCH or not tensor.memory.is_single and dim < tensor.par):
        fail("on the chip, only a free dimension can have an index whose values are known at run time")
    tile = tile.as_tile()
    known = Slice(rest, parts[dim].size) if type(parts[dim]) is Slice else rest
    parts = (*parts[:dim], known, *parts[dim + 1 :])
    if any(type(part) is Index for part in parts):
        rank = max(2, *(part.ndim for part in parts if type(part) is Index))
        tile = tile.reshape((tile.shape + (1,) * rank)[: max(rank, tile.ndim)])
        view = _by_index_tiles(tensor, parts, ramp(tile.shape, (0,) * tile.ndim))
    elif tile.size == 1:
        view = _sliced(tensor, parts)
    else:
        row = _sliced(tensor, parts)
        tile = tile.reshape((tile.size, 1))
        view = row.rearranged((tile.size, *row.shape), (None, *range(row.ndim)))
    origins = [dim if dim < tile.ndim and tile.shape[dim] > 1 else None for dim in range(view.ndim)]
    view.dynamic = Dynamic(tile.rearranged(view.shape, origins), step)
    return view


def _plain(part: Any) -> Any:
    return Slice(integer(part.start, "a slice's start"), part.size) if type(part) is Slice else part
