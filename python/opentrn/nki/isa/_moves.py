"""Copies, fills and shuffles on the chip."""

from collections.abc import Sequence
from typing import Any

from .. import _core
from .._core import (
    GATHER_TABLE_ENTRIES,
    QUADRANT,
    NkiInstruction,
    NkiTensor,
    copied,
    elementwise,
    emit,
    issued,
    on_chip,
    on_gpsimd,
    same_dtype,
    same_partitions,
    shuffle,
    source,
    start_alignment,
    target,
    typed,
)
from .._dtypes import uint32
from .._errors import fail
from .._numbers import integer
from .._status import native
from ._dynamic import DynamicView, in_rounds
from .constants import engine as engines

KEEP = 255


@native("`copy`, `cast`")
def tensor_copy(
    dst: NkiTensor, src: NkiTensor, engine: Any = engines.unknown, name: str | None = None, *, dtype: Any = None
) -> NkiInstruction:
    """Copies within SBUF and PSUM, and converts through fp32 if the types differ. NKI 0.2's `dtype` has no effect."""
    if type(dst) is DynamicView or type(src) is DynamicView:
        return in_rounds(lambda *views: tensor_copy(*views, engine=engine), dst, src)
    return _core.tensor_copy(dst, src, engine)


@native("`copy`, `cast`")
def tensor_copy_dynamic_src(
    dst: NkiTensor, src: NkiTensor, engine: Any = engines.unknown, name: str | None = None
) -> NkiInstruction:
    """NKI 0.2's name for `tensor_copy` from a run-time offset."""
    return tensor_copy(dst, src, engine)


@native("`copy`, `cast`")
def tensor_copy_dynamic_dst(
    dst: NkiTensor, src: NkiTensor, engine: Any = engines.unknown, name: str | None = None
) -> NkiInstruction:
    """NKI 0.2's name for `tensor_copy` to a run-time offset."""
    return tensor_copy(dst, src, engine)


@native("`memset`")
def memset(dst: NkiTensor, value: Any, engine: Any = engines.unknown, name: str | None = None) -> NkiInstruction:
    """Fills a tile with a number."""
    return _core.memset(dst, value, engine)


@native("`load_selectors`, `shuffle`")
def nc_stream_shuffle(
    dst: NkiTensor, src: NkiTensor, shuffle_mask: Sequence[int], name: str | None = None
) -> NkiInstruction:
    """In each 32 partitions, partition `p` gets partition `shuffle_mask[p]`, or at 255 stays as it is."""
    on_chip(dst=dst, src=src)
    same_dtype(dst=dst, src=src)
    selectors = [integer(each, "an entry of `shuffle_mask`") for each in shuffle_mask]
    if len(selectors) != QUADRANT or not all(0 <= each < QUADRANT or each == KEEP for each in selectors):
        fail(f"`shuffle_mask` must have {QUADRANT} entries, each below {QUADRANT} or {KEEP}")
    if dst._elements != src._elements:
        fail(f"`dst` is {dst.shape} and `src` is {src.shape}, but their partitions must have the same size")
    active = max(dst.shape[0], src.shape[0])
    alignment = start_alignment(active)
    if dst._first_partition % alignment or src._first_partition % alignment:
        fail(f"a shuffle of {active} partitions must start at a multiple of {alignment} on both sides")
    return shuffle(dst, src, selectors)


@native("`load_gather_table`, `gather`; one pair for each 512 elements of `data`")
def nc_n_gather(dst: NkiTensor, data: NkiTensor, indices: NkiTensor, name: str | None = None) -> NkiInstruction:
    """`dst[p, n] = data[p, indices[p, n]]`, with the free dimensions of `data` flattened."""
    on_gpsimd(dst=dst, data=data, indices=indices)
    elementwise(dst=dst, indices=indices)
    same_partitions(dst=dst, data=data)
    same_dtype(dst=dst, data=data)
    typed((uint32,), indices=indices)
    count = data._elements
    if count <= GATHER_TABLE_ENTRIES:
        return emit("lookup", table=source(data, 4), indices=source(indices, 4), dst=target(dst, 4))
    data = copied(data)._with_loops([(count, 1)])
    indices = copied(indices)
    for first in range(0, count, GATHER_TABLE_ENTRIES):
        table = source(data[:, first : first + GATHER_TABLE_ENTRIES], 4)
        emit("lookup_part", first=first, table=table, indices=source(indices, 4), dst=target(dst, 4, keeps=True))
    return issued()
