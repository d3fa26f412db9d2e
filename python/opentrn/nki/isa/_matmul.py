"""The Tensor Engine: matmuls and transposes."""

from typing import Any

from .. import _core
from .._core import NkiInstruction, NkiTensor
from .._errors import fail
from .._status import native
from .._trace import current
from ._dynamic import DynamicView, gathered, in_rounds
from ._moves import tensor_copy
from .constants import engine as engines
from .constants import matmul_perf_mode


@native("`load_weights`, `matmul`.")
def nc_matmul(
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: Any = (),
    tile_size: Any = (),
    perf_mode: Any = matmul_perf_mode.none,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = stationary.T @ moving`, or `dst +=` that."""
    if type(dst) is DynamicView or type(stationary) is DynamicView or type(moving) is DynamicView:
        if is_transpose or perf_mode not in (matmul_perf_mode.none, "none"):
            fail("with a run-time stride or count, it can neither transpose nor take double rows")
        return _dynamic_matmul(dst, stationary, moving, accumulate, tile_position=tile_position, tile_size=tile_size)
    return _core.nc_matmul(dst, stationary, moving, is_transpose, accumulate, tile_position, tile_size, perf_mode)


def _dynamic_matmul(dst: Any, stationary: Any, moving: Any, accumulate: bool | None, **tiling: Any) -> NkiInstruction:
    if stationary.size is None:
        fail("the counts of `stationary` must be integers")
    weights = gathered(stationary, stationary.shape, tensor_copy)
    if type(dst) is not DynamicView:
        shape = (moving.shape[0], *dst.shape[1:]) if moving.size is None else moving.shape
        return nc_matmul(dst, weights, gathered(moving, shape, tensor_copy), accumulate=accumulate, **tiling)
    history = current().history(dst.base)
    if accumulate is None and history and history[1] is not None:
        fail("which cells of `dst` earlier matmuls wrote is known only as the kernel runs; give `accumulate`")

    def multiply(to: NkiTensor, values: NkiTensor) -> None:
        nc_matmul(to, weights, values, accumulate=bool(accumulate), **tiling)

    return in_rounds(multiply, dst, moving, first_dim=1)


@native("`load_weights` and `matmul` in transpose mode, or `transpose` on the Vector Engine")
def nc_transpose(
    dst: NkiTensor, data: NkiTensor, engine: Any = engines.unknown, name: str | None = None
) -> NkiInstruction:
    """Swaps the partition dimension with the flattened free dimensions."""
    return _core.nc_transpose(dst, data, engine)
