"""The tensor engine: products and transposes."""

from typing import Any

from .. import _core
from .._core import NkiInstruction, NkiTensor
from .._status import native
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
    return _core.nc_matmul(dst, stationary, moving, is_transpose, accumulate, tile_position, tile_size, perf_mode)


@native("`load_weights` and `matmul` in transpose mode, or `transpose` on the vector engine")
def nc_transpose(
    dst: NkiTensor, data: NkiTensor, engine: Any = engines.unknown, name: str | None = None
) -> NkiInstruction:
    """Swaps the partition dimension with the free dimensions, taken as one."""
    return _core.nc_transpose(dst, data, engine)
