"""Transfers, within a core and between the two cores of a logical one."""

from collections.abc import Sequence
from typing import Any

from .._allocate import allocate
from .._dtypes import uint32
from .._errors import fail
from .._indirect_rules import index_of
from .._layout import integer
from .._operands import elements, in_sbuf, numeric, same_dtype, spell, tensors
from .._status import composed, native
from .._tensor import NkiTensor
from .._trace import PSUM, SHARED_HBM, Barrier, advise, current, needs_generation
from .._transfers import add_up, same_view, transfer, transpose
from ._common import NkiInstruction, check_priority, choice, engine_name, issued, on, operator
from .constants import dge_mode as dge_modes
from .constants import dma_engine as dma_engines
from .constants import engine as engines
from .constants import oob_mode as oob_modes


def _reachable(**operands: Any) -> None:
    tensors(**operands)
    for name, tensor in operands.items():
        if tensor.buffer is PSUM:
            fail(f"`{name}` is in PSUM, which DMA cannot reach; go through SBUF with nisa.tensor_copy")


def _same_size(dst: NkiTensor, src: NkiTensor) -> None:
    if dst.size != src.size:
        fail(f"`dst` is {dst.shape} and the source is {src.shape}, but they must have the same number of elements")


def _skips(oob_mode: Any) -> bool:
    return choice(oob_modes, "oob_mode", oob_mode) is oob_modes.skip


def _descriptor_mode(dge_mode: Any, priority: int | None, allowed: str = "") -> str:
    mode = choice(dge_modes, "dge_mode", dge_mode or "unknown", allowed)._name_
    if mode == "hwdge":
        needs_generation(3, "dge_mode.hwdge")
    check_priority(priority)
    return mode


def _has_vector(tensor: NkiTensor) -> bool:
    return tensor._indirection is not None and tensor._indirection.kind == "vector"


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
    _reachable(dst=dst, src=src)
    _same_size(dst, src)
    allowed = ""
    if dst._indirection is not None or src._indirection is not None:
        allowed = "unknown swdge" if _has_vector(dst) or _has_vector(src) else "unknown swdge hwdge"
    mode = _descriptor_mode(dge_mode, priority, allowed)
    engine = engine_name(engine, "unknown sync scalar")
    if engine != "unknown" and mode != "hwdge":
        fail("`engine` can be chosen only with dge_mode.hwdge")
    for index in [index_of(side) for side in (dst, src) if _has_vector(side)]:
        if elements(index) != 1:
            fail(f"`vector_offset` has shape {index.shape}, but must have one index in each partition")
    if mode == "hwdge" and dst.dtype is not src.dtype:
        fail(f"dge_mode.hwdge cannot convert {src.dtype} to {dst.dtype}; use another mode, or .view() for the bits")
    if dst.dtype._ir != src.dtype._ir:
        numeric(dst, src)
    transfer(dst, src, _skips(oob_mode), engine=on(engine))
    return issued()


def _check_gathering_transpose(src: NkiTensor, indices: NkiTensor) -> None:
    needs_generation(3, "a transpose with `vector_offset`")
    rows = indices.shape[0]
    if src.dtype.itemsize != 2 or src.shape[0] % 16 or (src.ndim == 4 and 1 not in src.shape[1:3]):
        fail("with `vector_offset`, `src` needs a 2-byte type, a multiple of 16 rows and, in 4-D, a middle size of 1")
    if indices.ndim != 2 or indices.dtype is not uint32 or rows % 16 or (indices.shape[1] > 1 and rows != 128):
        fail("`vector_offset` must be uint32 and 2-D, with a multiple of 16 rows, or 128 if it has several columns")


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
    _reachable(dst=dst, src=src)
    in_sbuf("a transposing DMA writes only there", dst=dst)
    same_dtype(dst=dst, src=src)
    swap = (src.ndim - 1, *range(1, src.ndim - 1), 0)
    if not 2 <= src.ndim <= 4 or (axes is not None and tuple(axes) != swap):
        fail("it takes 2, 3 or 4 dimensions, with `axes` (1, 0), (2, 1, 0) or (3, 1, 2, 0)")
    wanted = tuple(src.shape[dim] for dim in swap)
    if dst.shape != wanted:
        fail(f"`dst` is {dst.shape}, but the transpose of {src.shape} is {wanted}")
    mode = _descriptor_mode(dge_mode, priority, "unknown swdge" if _has_vector(src) else "unknown hwdge none")
    if _has_vector(src):
        _check_gathering_transpose(src, index_of(src))
    elif mode == "none":
        advise("`dge_mode` must be unknown or hwdge here, not none")
    elif mode == "hwdge":
        rows = src.shape[0] * (src.shape[-2] if src.ndim > 2 else 1)
        if src.dtype.itemsize != 2 or 16 % src.shape[0] or rows % 16:
            fail(f"dge_mode.hwdge transposes 2-byte types, 16 rows at a time, not {src.dtype}{list(src.shape)}")
    if _skips(oob_mode) and src._indirection is None:
        fail("oob_mode.skip is only for a source with a run-time index")
    transpose(dst.reshape(wanted), src, _skips(oob_mode))
    return issued()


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
    if not isinstance(srcs, list | tuple) or not 1 <= len(srcs) <= 16:
        fail("`srcs` must be a list of 1 to 16 tensors")
    if scales is not None and list(scales) != [1.0] * len(srcs):
        fail("`scales` must be None, or 1.0 for each source")
    _reachable(dst=dst, **{f"srcs[{n}]": source for n, source in enumerate(srcs)})
    numeric(dst, *srcs)
    for source in srcs:
        _same_size(dst, source)
    skip = _skips(oob_mode)
    if any(tensor.is_indirect() and not _has_vector(tensor) for tensor in (dst, *srcs)):
        fail("the addresses must be known while the kernel is traced; only `vector_offset` may index a tensor")
    if not any(map(_has_vector, (dst, *srcs))):
        if skip:
            fail("oob_mode.skip is only for a tensor with `vector_offset`")
        add_up(dst, list(srcs))
        return issued()
    others = [source for source in srcs if not same_view(source, dst)]
    if len(srcs) != 2 or len(others) != 1 or not unique_indices:
        fail("with `vector_offset` it takes two sources, of which one is `dst`, and unique indices")
    if not (dst._on_chip or others[0]._on_chip):
        fail("with `vector_offset` it adds between HBM and SBUF, so the tensor with no index must be in SBUF")
    transfer(dst, others[0], skip, add=True)
    return issued()


def _barrier(mailboxes: NkiTensor | None = None) -> None:
    """With no `mailboxes`, all the memory that the cores share is filled in when the kernel is complete."""
    trace = current()
    data = "" if mailboxes is None else f" data={spell(mailboxes, [(mailboxes.size, 1)])};"
    trace.barriers.append(Barrier(len(trace.lines), trace.origin(), None if mailboxes is None else mailboxes._storage))
    trace.emit(f"core_barrier id={len(trace.barriers) - 1}{data}")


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
        return issued()
    _two_cores()
    if not isinstance(cores, tuple | list) or tuple(cores) != (0, 1):
        fail(f"`cores` is {cores}, but must be (0, 1)")
    _barrier()
    return issued()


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
    if (src.shape[0], elements(src)) != (dst.shape[0], elements(dst)):
        fail(f"`src` is {src.shape} and `dst` is {dst.shape}, but they must have the same size")
    if src.shape != dst.shape:
        fail(f"`src` is {src.shape} and `dst` is {dst.shape}, but they must have the same shape")
    pipe_id = integer(pipe_id, "`pipe_id`")
    if send_to_rank not in (0, 1) or recv_from_rank != send_to_rank:
        fail(f"the ranks are {send_to_rank} and {recv_from_rank}, but must both be 0 or both be 1")
    if choice(dma_engines, "dma_engine", dma_engine) is dma_engines.gpsimd_dma and elements(src) > 256:
        fail(f"gpsimd_dma moves at most 256 elements in each partition, not {elements(src)}")
    if send_to_rank == trace.core:
        transfer(dst, src)
        return issued()
    mailboxes = allocate((2, src.size), src.dtype, SHARED_HBM, f"sendrecv on pipe {pipe_id}")
    transfer(mailboxes[send_to_rank], src)
    _barrier(mailboxes)
    transfer(dst, mailboxes[trace.core])
    if trace.open_loops:
        # The next round must not overwrite what the other core has yet to read.
        _barrier(mailboxes)
    return issued()
