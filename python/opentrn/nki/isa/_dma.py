"""Transfers."""

from collections.abc import Sequence
from typing import Any

from .. import _core
from .._core import (
    MOST_SUMMED_SOURCES,
    NkiInstruction,
    NkiTensor,
    add_indexed,
    add_up,
    numeric,
    same_size,
    within_reach_of_dma,
)
from .._errors import fail
from .._numbers import integer
from .._status import native
from ._common import check_priority, choice, operator
from ._dynamic import DynamicView, in_rounds
from .constants import dge_mode as dge_modes
from .constants import engine as engines
from .constants import oob_mode as oob_modes


@native(
    "`trigger` with static descriptors; `dma` (DGE) where there is a run-time index. "
    "`priority` and `dma_engines` have no effect."
)
def dma_copy(
    dst: NkiTensor,
    src: NkiTensor,
    priority: int | None = None,
    oob_mode: Any = oob_modes.error,
    dge_mode: Any = dge_modes.unknown,
    engine: Any = engines.unknown,
    name: str | None = None,
    *,
    dma_engines: int | None = None,
    dst_rmw_op: Any = None,
    unique_indices: bool = True,
) -> NkiInstruction:
    """Copies between HBM and SBUF or within either, and converts through fp32 if the types differ.

    With NKI 0.2's `dst_rmw_op` it is `dma_compute`.
    """
    if dma_engines is not None and integer(dma_engines, "`dma_engines`") < 1:
        fail(f"`dma_engines` must be positive, not {dma_engines}")
    if dst_rmw_op is not None:
        return dma_compute(dst, [dst, src], dst_rmw_op, None, unique_indices, oob_mode)
    if priority is not None:
        check_priority(priority)
    if type(dst) is DynamicView or type(src) is DynamicView:
        return in_rounds(lambda *views: dma_copy(*views, oob_mode=oob_mode), dst, src, is_transfer=True)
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
    if callable(scales):
        # NKI 0.2 has them in the other order.
        reduce_op, scales = scales, reduce_op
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
