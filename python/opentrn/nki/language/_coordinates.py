"""Keys of a grid other than plain integers: offsets in elements, run-time values, and a shard's slice."""

from dataclasses import dataclass
from typing import Any

from .._core import NkiTensor
from .._dtypes import int32, uint32
from .._tensor import RunTimeValue
from .._trace import SBUF


@dataclass(frozen=True, eq=False)
class GridElementOffset:
    """An index of a grid that counts elements, not tiles or blocks."""

    offset: Any


def is_run_time(index: Any) -> bool:
    """Whether it is a scalar, a register or a column of indices. Any other tensor is an error."""
    if not isinstance(index, NkiTensor):
        return isinstance(index, RunTimeValue)
    if index.buffer is not SBUF or index.dtype not in (int32, uint32):
        raise TypeError(f"a tensor that indexes a grid must be int32 or uint32 in SBUF, not {index!r}")
    if index.size != index.shape[0]:
        raise ValueError(f"a tensor that indexes a grid must have one element in each partition, not {index!r}")
    return True


def is_vector(index: Any) -> bool:
    return isinstance(index, NkiTensor) and index.size > 1


def grid_element_offset(offset: Any) -> GridElementOffset:
    """An index of a grid by its distance in elements from the first coordinate. It may be a run-time value."""
    if type(offset) is int:
        if offset < 0:
            raise ValueError(f"`offset` must not be negative, but is {offset}")
    elif not is_run_time(offset):
        raise TypeError(f"`offset` must be an integer, a scalar, a register or a tile of one element, not {offset!r}")
    elif is_vector(offset):
        raise ValueError(f"`offset` must have one element, not shape {offset.shape}")
    return GridElementOffset(offset)


def _check_shard(extent: int, shard_id: int, num_shards: int) -> None:
    for name, value in (("extent", extent), ("shard_id", shard_id), ("num_shards", num_shards)):
        if type(value) is not int:
            raise TypeError(f"`{name}` must be an integer, not {value!r}")
    if not 0 <= shard_id < num_shards <= extent:
        raise ValueError(f"0 <= shard_id < num_shards <= extent must hold, not for {shard_id}, {num_shards}, {extent}")


def contiguous_indices(extent: int, *, shard_id: int, num_shards: int) -> slice:
    """One shard's run of `range(extent)`. Where that does not divide evenly, the first shards get one more."""
    _check_shard(extent, shard_id, num_shards)
    size, longer = divmod(extent, num_shards)
    start = shard_id * size + min(shard_id, longer)
    return slice(start, start + size + (shard_id < longer))


def interleaved_indices(extent: int, *, shard_id: int, num_shards: int) -> slice:
    """One shard's part of `range(extent)`, where the shards take turns."""
    _check_shard(extent, shard_id, num_shards)
    return slice(shard_id, extent, num_shards)
