"""What a kernel can ask about its launch and its chip, and printing from it."""

from typing import Any

from .._core import (
    PARTITIONS,
    PSUM_BANK_BYTES,
    PSUM_BANKS,
    PSUM_CELL_BYTES,
    NkiTensor,
    allocate,
    assign,
    tensors,
    transfer,
)
from .._errors import fail
from .._object import NKIObject
from .._status import no_effect, partial
from .._trace import PRIVATE_HBM, PSUM, current, target
from ..isa._reduce import BN_STATS_MAX
from ..isa._registers import register_alloc, register_load

MOST_PRINTS = 64


def _only_axis(axis: Any) -> None:
    if axis not in (0, None, (0,), [0]):
        fail(f"the launch grid has only axis 0, not {axis}")


def program_id(axis: int = 0) -> int:
    """Which core of the logical core this is."""
    _only_axis(axis)
    return current().core


def num_programs(axes: Any = 0) -> int:
    """How many cores run the kernel."""
    _only_axis(axes)
    return current().cores


def program_ndim() -> int:
    """1 if the kernel was launched as `kernel[lnc]`, or else 0."""
    return len(current().grid)


@partial("Prints to standard output when the run ends; in a dynamic loop, the first 64 iterations.")
def device_print(print_prefix: str, tensor: NkiTensor) -> None:
    """Prints a tensor's value at this point of the kernel."""
    trace = current()
    tensors(tensor=tensor)
    if not isinstance(print_prefix, str):
        fail(f"`print_prefix` must be a string, not {print_prefix!r}")
    if tensor.buffer is PSUM:
        fail("`tensor` is in PSUM, but must be in SBUF or HBM; use nl.copy first")
    log = allocate((MOST_PRINTS if trace.is_in_a_loop else 1, *tensor.shape), tensor.dtype, PRIVATE_HBM)
    count = allocate((1, 1), "int32", PRIVATE_HBM)
    rounds = register_alloc(0)
    if trace.is_in_a_loop:
        trace.set_in_prologue(True)
        try:
            assign(log, 0)
            assign(count, 0)
        finally:
            trace.set_in_prologue(False)
        register_load(rounds, count)
    transfer(log[rounds] if trace.is_in_a_loop else log, tensor, skip=True)
    transfer(count, (rounds + 1)._cell)
    trace.prints.append((print_prefix, log, count))


@no_effect("the profile is by source line")
def profiler_region_open(label: str, color: str = "") -> None:
    """Starts a named region of the vendor's timeline."""
    if not isinstance(label, str) or set(label) & set(",@#|"):
        fail(f"`label` must be a string with none of the characters , @ # |, not {label!r}")
    current().regions.append(label)


@no_effect("the profile is by source line")
def profiler_region_close() -> None:
    """Ends the region that was opened last."""
    if not current().regions:
        fail("no region is open")
    current().regions.pop()


class _TileSize(NKIObject):
    """The limits of the target."""

    pmax = gemm_stationary_fmax = PARTITIONS
    psum_fmax = psum_bank_fmax = gemm_moving_fmax = PSUM_BANK_BYTES // PSUM_CELL_BYTES
    psum_fmax_bytes = psum_bank_fmax_bytes = PSUM_BANK_BYTES
    psum_num_banks = PSUM_BANKS
    bn_stats_fmax = BN_STATS_MAX
    psum_min_align = PSUM_CELL_BYTES
    sbuf_min_align = 1

    @property
    def sbuf_size_bytes(self) -> int:
        return target().sbuf_bytes * PARTITIONS

    @property
    def sbuf_fmax_bytes(self) -> int:
        return target().addressable_bytes

    @property
    def sbuf_fmax(self) -> int:
        return self.sbuf_fmax_bytes // 4

    total_available_sbuf_size = sbuf_fmax_bytes


tile_size = _TileSize()
