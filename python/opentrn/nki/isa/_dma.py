"""Transfers, within a core and between the two cores of a logical one."""

from collections.abc import Sequence
from typing import Any

from .. import _core
from .._core import (
    MOST_SUMMED_SOURCES,
    NkiInstruction,
    NkiTensor,
    add_indexed,
    add_up,
    advise,
    allocate,
    barrier,
    in_sbuf,
    issued,
    numeric,
    same_dtype,
    same_size,
    tensors,
    transfer,
    within_reach_of_dma,
)
from .._errors import fail
from .._numbers import integer
from .._status import composed, native
from .._trace import SHARED_HBM, current, needs_generation
from ._common import check_priority, choice, engine_name, operator
from .constants import dge_mode as dge_modes
from .constants import dma_engine as dma_engines
from .constants import engine as engines
from .constants import oob_mode as oob_modes


@native("`trigger` with static descriptors; `dma` (DGE) where there is a run-time index. `priority` has no effect.")
def dma_copy(
    dst: NkiTensor,
    src: NkiTensor,
    priority: int | None = None,
    oob_mode: Any = oob_modes.error,
    dge_mode: Any = dge_modes.unknown,
    engine: Any = engines.unknown,
    name: str | None = None,
) -> NkiInstruction:
    """Copies between HBM and SBUF or within either, and converts through fp32 if the types differ."""
    if priority is not None:
        check_priority(priority)
    return _core.dma_copy(dst, src, oob_mode, dge_mode, engine)


@native("`trigger` with a transposing descriptor; a run-time index adds a `dma` before it")
def dma_transpose(
    dst: NkiTensor,
    src: NkiTensor,
    axes: Sequence[int] | None = None,
    priority: int | None = None,
    dge_mode: Any = dge_modes.unknown,
    oob_mode: Any = oob_modes.error,
    name: str | None = None,
) -> NkiInstruction:
    """Copies into SBUF with the first and the last dimension swapped."""
    if priority is not None:
        check_priority(priority)
    return _core.dma_transpose(dst, src, axes, oob_mode, dge_mode)


@native("`trigger` with an adding descriptor; `dma` (DGE) that adds, with `vector_offset`")
def dma_compute(
    dst: NkiTensor,
    srcs: Sequence[NkiTensor],
    reduce_op: Any,
    scales: Sequence[float] | None = None,
    unique_indices: bool = True,
    oob_mode: Any = oob_modes.error,
    name: str | None = None,
) -> NkiInstruction:
    """`dst` = the sum of `srcs`, in fp32."""
    operator("reduce_op", reduce_op, {"add": "add"})
    if not isinstance(srcs, list | tuple) or not 1 <= len(srcs) <= MOST_SUMMED_SOURCES:
        fail(f"`srcs` must be a list of 1 to {MOST_SUMMED_SOURCES} tensors")
    if scales is not None and list(scales) != [1.0] * len(srcs):
        fail("`scales` must be None, or 1.0 for each source")
    within_reach_of_dma(dst=dst, **{f"srcs[{n}]": source for n, source in enumerate(srcs)})
    numeric(dst, *srcs)
    for source in srcs:
        same_size(dst, source)
    skip = choice(oob_modes, "oob_mode", oob_mode) is oob_modes.skip
    if any(tensor.is_indirect() and not tensor._has_vector for tensor in (dst, *srcs)):
        fail("the addresses must be known while the kernel is traced; only `vector_offset` may index a tensor")
    if not any(tensor._has_vector for tensor in (dst, *srcs)):
        if skip:
            fail("oob_mode.skip is only for a tensor with `vector_offset`")
        return add_up(dst, srcs)
    others = [source for source in srcs if not source._is_same_view(dst)]
    if len(srcs) != 2 or len(others) != 1 or not unique_indices:
        fail("with `vector_offset` it takes two sources, of which one is `dst`, and unique indices")
    if not (dst._on_chip or others[0]._on_chip):
        fail("with `vector_offset` it adds between HBM and SBUF, so the tensor with no index must be in SBUF")
    return add_indexed(dst, others[0], skip)


def _two_cores() -> None:
    needs_generation(3)
    if current().cores != 2:
        fail("it needs two cores; launch the kernel as kernel[2](...)")


@native("`core_barrier`. It orders all shared HBM, not only `data`.")
def core_barrier(data: NkiTensor, cores: Any, engine: Any = engines.gpsimd, name: str | None = None) -> NkiInstruction:
    """Waits until the other core has reached its matching barrier."""
    needs_generation(3)
    tensors(data=data)
    engine_name(engine, "")
    if data.buffer is not SHARED_HBM:
        advise(f"`data` is in nl.{data.buffer.name}, but must be in nl.shared_hbm")
    if current().cores == 1 and cores in (0, (0,), [0]):
        return NkiInstruction()
    _two_cores()
    if not isinstance(cores, tuple | list) or tuple(cores) != (0, 1):
        fail(f"`cores` is {cores}, but must be (0, 1)")
    return barrier(None)


@composed("a store to shared HBM, `core_barrier`, and a load")
def sendrecv(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int,
    dma_engine: Any = dma_engines.dma,
    name: str | None = None,
) -> NkiInstruction:
    """Sends a tile to a core, and receives that core's."""
    _two_cores()
    tensors(src=src, dst=dst)
    in_sbuf("the cores exchange tiles of SBUF", src=src, dst=dst)
    same_dtype(src=src, dst=dst)
    trace = current()
    if (src.shape[0], src._elements) != (dst.shape[0], dst._elements):
        fail(f"`src` is {src.shape} and `dst` is {dst.shape}, but they must have the same size")
    if src.shape != dst.shape:
        fail(f"`src` is {src.shape} and `dst` is {dst.shape}, but they must have the same shape")
    pipe_id = integer(pipe_id, "`pipe_id`")
    if send_to_rank not in (0, 1) or recv_from_rank != send_to_rank:
        fail(f"the ranks are {send_to_rank} and {recv_from_rank}, but must both be 0 or both be 1")
    if choice(dma_engines, "dma_engine", dma_engine) is dma_engines.gpsimd_dma and src._elements > 256:
        fail(f"gpsimd_dma moves at most 256 elements in each partition, not {src._elements}")
    if send_to_rank == trace.core:
        return transfer(dst, src)
    mailboxes = allocate((2, src.size), src.dtype, SHARED_HBM, f"sendrecv on pipe {pipe_id}")
    transfer(mailboxes[send_to_rank], src)
    barrier(mailboxes)
    transfer(dst, mailboxes[trace.core])
    if trace.is_in_a_loop:
        # The next round must not overwrite what the other core has yet to read.
        barrier(mailboxes)
    return issued()
