"""Copies, fills and shuffles on the chip."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._accumulation import zeroed
from .._dtypes import bits_of, uint32
from .._errors import fail
from .._indirect_rules import check_indirect
from .._layout import integer
from .._operands import (
    copied,
    copy,
    elements,
    elementwise,
    first_partition,
    is_listed,
    is_number,
    numeric,
    on_chip,
    on_gpsimd,
    same_dtype,
    same_partitions,
    source,
    target,
    tensors,
    typed,
    with_loops,
)
from .._status import native
from .._target import PARTITIONS, QUADRANT
from .._tensor import NkiTensor
from .._trace import PSUM, advise, emit, needs_generation
from ._common import NkiInstruction, engine_name, issued, on
from .constants import engine as engines

KEEP = 255
_TABLE_ENTRIES = 512


@native("`copy`, `cast`")
def tensor_copy(
    dst: NkiTensor, src: NkiTensor, engine: Any = engines.unknown, name: str | None = None
) -> NkiInstruction:
    """Copies within SBUF and PSUM, and converts through fp32 if the types differ."""
    engine = engine_name(engine, "unknown vector scalar gpsimd")
    elementwise(dst=dst, src=src)
    if dst._indirection is not None or src._indirection is not None:
        check_indirect(dst, engine, src=src)
    if engine == "gpsimd":
        on_gpsimd(dst=dst, src=src)
        if is_listed(dst) or is_listed(src):
            fail("with an `.indirect()` view it runs only on the vector or the scalar engine")
    elif engine == "scalar":
        needs_generation(3, "a copy on the scalar engine (use nisa.activation with nl.copy)")
    if dst.dtype._ir != src.dtype._ir:
        numeric(dst, src)
    copy(dst, src, on(engine))
    return issued()


@native("`memset`")
def memset(dst: NkiTensor, value: Any, engine: Any = engines.unknown, name: str | None = None) -> NkiInstruction:
    """Fills a tile with a number."""
    tensors(dst=dst)
    if isinstance(value, float | np.floating) and dst.dtype._kind == "int":
        complain = advise if float(value).is_integer() else fail
        complain(f"`value` is the float {value}, but `dst` is {dst.dtype}, so it must be an integer")
    return fill(dst, value, engine_name(engine, "unknown vector gpsimd"))


def fill(dst: NkiTensor, value: Any, engine: str = "unknown") -> NkiInstruction:
    (on_gpsimd if engine == "gpsimd" else on_chip)(dst=dst)
    if not is_number(value):
        fail(f"`value` must be a number that is known while the kernel is traced, not {value!r}")
    bits = bits_of(value, dst.dtype)
    emit(f"memset bits={bits:#x} dst={target(dst, 4)}{on(engine)}")
    if bits == 0 and dst.buffer is PSUM and dst._indirection is None:
        zeroed(dst)
    return issued()


def widened(tensor: NkiTensor, rows: int, first: int = 0) -> NkiTensor:
    """`rows` partitions, for an instruction that takes whole quadrants. The tile grows to have them."""
    view = tensor._view((rows, *tensor.shape[1:]), (1, *tensor._steps[1:]))
    view._partition += first
    view._storage.partitions = max(view._storage.partitions, view._partition + rows)
    return view


def shuffle(dst: NkiTensor, src: NkiTensor, selectors: Sequence[int]) -> None:
    """Writes only the partitions that `dst` has."""
    src = src if src._indirection is None else copied(src)
    whole, rest = divmod(dst.shape[0], QUADRANT)
    parts = [(0, whole * QUADRANT, list(selectors))] * (whole > 0)
    parts += [(whole * QUADRANT, QUADRANT, [*selectors[:rest], *[KEEP] * (QUADRANT - rest)])] * (rest > 0)
    for first, rows, chosen in parts:
        views = f"src={source(widened(src, rows, first), 4)} dst={target(widened(dst, rows, first), 4, keeps=True)}"
        emit(f"shuffle selectors=[{','.join(map(str, chosen))}] {views}")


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
    if elements(dst) != elements(src):
        fail(f"`dst` is {dst.shape} and `src` is {src.shape}, but their partitions must have the same size")
    active = max(dst.shape[0], src.shape[0])
    alignment = QUADRANT if active <= QUADRANT else 64 if active <= 64 else PARTITIONS
    if first_partition(dst) % alignment or first_partition(src) % alignment:
        fail(f"a shuffle of {active} partitions must start at a multiple of {alignment} on both sides")
    shuffle(dst, src, selectors)
    return issued()


@native("`load_gather_table`, `gather`; one pair for each 512 elements of `data`")
def nc_n_gather(dst: NkiTensor, data: NkiTensor, indices: NkiTensor, name: str | None = None) -> NkiInstruction:
    """`dst[p, n] = data[p, indices[p, n]]`, with the free dimensions of `data` taken as one."""
    on_gpsimd(dst=dst, data=data, indices=indices)
    elementwise(dst=dst, indices=indices)
    same_partitions(dst=dst, data=data)
    same_dtype(dst=dst, data=data)
    typed((uint32,), indices=indices)
    count = elements(data)
    if count <= _TABLE_ENTRIES:
        emit(f"lookup table={source(data, 4)} indices={source(indices, 4)} dst={target(dst, 4)}")
        return issued()
    data = with_loops(copied(data), [(count, 1)])
    indices = copied(indices)
    for first in range(0, count, _TABLE_ENTRIES):
        table = source(data[:, first : first + _TABLE_ENTRIES], 4)
        emit(f"lookup_part first={first} table={table} indices={source(indices, 4)} dst={target(dst, 4, keeps=True)}")
    return issued()
