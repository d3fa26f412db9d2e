"""Exchanges between the two cores of a logical core."""

from typing import Any

from .._core import (
    PARTITIONS,
    NkiInstruction,
    NkiTensor,
    add_up,
    advise,
    allocate,
    barrier,
    combine,
    in_sbuf,
    issued,
    numeric,
    same_dtype,
    tensors,
    tile,
    transfer,
)
from .._errors import fail, renamed
from .._numbers import integer
from .._status import composed, native
from .._trace import PRIVATE_HBM, SBUF, SHARED_HBM, current, needs_generation
from ._common import FOLDS, check_priority, choice, engine_name, operator
from .constants import dma_engine as dma_engines
from .constants import engine as engines

_REDUCTIONS = {name: FOLDS[name] for name in ("add", "maximum", "minimum")}
# The most elements in a partition that GpSimd's own DMA moves, by NKI's reference.
_MOST_BY_GPSIMD = 256
# Of a tile through which tensors in HBM are combined: long enough for a transfer's full speed.
_RUN = 2048


def _two_cores() -> None:
    needs_generation(3)
    if current().cores != 2:
        fail("it needs two cores; launch the kernel as kernel[2](...), or set NEURON_LOGICAL_NC_CONFIG=2")


@native("`core_barrier`. It orders all shared HBM, not only `data`.")
def core_barrier(data: NkiTensor, cores: Any, engine: Any = engines.gpsimd, name: str | None = None) -> NkiInstruction:
    """Waits until the other core has reached its matching barrier."""
    needs_generation(3)
    tensors(data=data)
    engine_name(engine, "unknown tensor scalar gpsimd vector sync")
    if data.buffer is not SHARED_HBM:
        advise(f"`data` is in nl.{data.buffer.name}, but must be in nl.shared_hbm")
    if current().cores == 1 and cores in (0, (0,), [0]):
        return NkiInstruction()
    _two_cores()
    if not isinstance(cores, tuple | list) or tuple(cores) != (0, 1):
        fail(f"`cores` is {cores}, but must be (0, 1)")
    return barrier(None)


def _check_exchange(src: NkiTensor, dst: NkiTensor, send_to_rank: Any, recv_from_rank: Any, priority: Any) -> None:
    same_dtype(src=src, dst=dst)
    check_priority(priority)
    if (src.shape[0], src._elements) != (dst.shape[0], dst._elements):
        fail(f"`src` is {src.shape} and `dst` is {dst.shape}, but they must have the same size")
    if src.shape != dst.shape:
        fail(f"`src` is {src.shape} and `dst` is {dst.shape}, but they must have the same shape")
    if send_to_rank not in (0, 1) or recv_from_rank != send_to_rank:
        fail(f"the ranks are {send_to_rank} and {recv_from_rank}, but must both be 0 or both be 1")


def _swap(src: NkiTensor, dst: NkiTensor, peer: int) -> NkiInstruction:
    trace = current()
    if peer == trace.core:
        return transfer(dst, src)
    mailboxes = allocate((2, src.size), src.dtype, SHARED_HBM, "sendrecv")
    transfer(mailboxes[peer], src)
    barrier(mailboxes)
    transfer(dst, mailboxes[trace.core])
    if trace.is_in_a_loop:
        # The next round must not overwrite what the other core has yet to read.
        barrier(mailboxes)
    return issued()


@composed("a store to shared HBM, `core_barrier`, and a load")
def exchange(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    dma_engine: Any = dma_engines.dma,
    name: str | None = None,
    priority: int | None = None,
) -> NkiInstruction:
    """Sends a tile to a core, and receives that core's. The cores' calls are paired in the order written."""
    _two_cores()
    tensors(src=src, dst=dst)
    in_sbuf("the cores exchange tiles of SBUF", src=src, dst=dst)
    _check_exchange(src, dst, send_to_rank, recv_from_rank, priority)
    if choice(dma_engines, "dma_engine", dma_engine) is dma_engines.gpsimd_dma:
        if src._elements > _MOST_BY_GPSIMD:
            fail(f"gpsimd_dma moves at most {_MOST_BY_GPSIMD} elements in each partition, not {src._elements}")
        if priority is not None:
            fail("gpsimd_dma takes no `priority`")
    return _swap(src, dst, send_to_rank)


renamed(exchange, "sendrecv")


@composed("a store to shared HBM, `core_barrier`, and a load")
def sendrecv(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    pipe_id: int = 0,
    dma_engine: Any = dma_engines.dma,
    name: str | None = None,
) -> NkiInstruction:
    """`nki.lnc.sendrecv`, with a `pipe_id` that has no effect."""
    integer(pipe_id, "`pipe_id`")
    return exchange(src, dst, send_to_rank, recv_from_rank, dma_engine)


@composed("`sendrecv`, then an adding transfer or `tensor_tensor`")
def sendrecv_compute(
    src: NkiTensor,
    dst: NkiTensor,
    send_to_rank: int,
    recv_from_rank: int,
    reduce_op: Any,
    name: str | None = None,
    priority: int | None = None,
) -> NkiInstruction:
    """`dst` = the sum, the maximum or the minimum of the two cores' `src`."""
    _two_cores()
    tensors(src=src, dst=dst)
    if src.buffer is not dst.buffer or not (src.buffer is SBUF or src.buffer is PRIVATE_HBM):
        fail("`src` and `dst` must both be in SBUF, or both in private HBM")
    _check_exchange(src, dst, send_to_rank, recv_from_rank, priority)
    code = operator("reduce_op", reduce_op, _REDUCTIONS)
    numeric(src)
    theirs = allocate(src.shape, src.dtype, src.buffer)
    _swap(src, theirs, send_to_rank)
    if code == "add":
        return add_up(dst, [src, theirs])
    if src._on_chip:
        return _combine_tiles(dst, src, theirs, code)
    ours = allocate((src.size,), src.dtype, PRIVATE_HBM)
    transfer(ours, src)
    theirs = theirs.reshape(ours.shape)
    done = 0
    while left := src.size - done:
        run = min(left, _RUN)
        shape = (min(left // run, PARTITIONS), run)
        part = slice(done, done + shape[0] * run)
        _combine_tiles(ours[part].reshape(shape), ours[part], theirs[part], code)
        done = part.stop
    return transfer(dst, ours)


def _combine_tiles(dst: NkiTensor, a: NkiTensor, b: NkiTensor, code: str) -> NkiInstruction:
    """Through tiles in the shape of `dst`, since a transfer takes operands that an engine does not."""
    first = tile(dst.shape, dst.dtype)
    second = tile(dst.shape, dst.dtype)
    transfer(first, a)
    transfer(second, b)
    combine(first, first, second, code)
    return transfer(dst, first)
