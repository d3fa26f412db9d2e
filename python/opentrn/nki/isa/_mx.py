"""Trainium3's microscaling formats.

A group is 8 partitions by 4 values, with one power of two for its scale. The four scales of each quadrant's groups lie
in four consecutive partitions of that quadrant.
"""

from typing import Any

from .._core import (
    QUADRANT,
    NkiInstruction,
    NkiTensor,
    check_product,
    copy,
    emit,
    gather,
    in_sbuf,
    issued,
    multiply_scaled,
    not_listed,
    on_chip,
    packed,
    source,
    tensors,
    tile,
    transfer,
    typed,
    walk,
    widened,
)
from .._dtypes import (
    bfloat16,
    float4_e2m1fn_x4,
    float8_e4m3fn,
    float8_e4m3fn_x4,
    float8_e5m2,
    float8_e5m2_x4,
    float8_e8m0fnu,
    float16,
    float32,
    uint8,
)
from .._errors import fail
from .._status import native
from .._trace import needs_generation

# The type of one of the four values.
_FP8 = {float8_e4m3fn_x4: float8_e4m3fn, float8_e5m2_x4: float8_e5m2}
_SCALES = (float8_e8m0fnu, uint8)
_GROUPS_IN_A_QUADRANT = 4
# The elements of one `quantize_mx`: the largest power of two whose values a count of 16 bits holds.
_MOST_QUANTIZED = 8192


def _is_one_run(tensor: NkiTensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_indirect()


def _flat(tensor: NkiTensor) -> NkiTensor:
    return tensor._with_loops([(tensor._elements, 1)])


def _check_scales(name: str, scales: NkiTensor, rows: int, columns: int) -> None:
    tensors(**{name: scales})
    in_sbuf("the engines read and write scales there", **{name: scales})
    typed(_SCALES, **{name: scales})
    if rows % QUADRANT:
        fail(f"the data have {rows} partitions, but must have a multiple of {QUADRANT}")
    if scales._elements != columns or scales._first_partition % QUADRANT not in (0, 4, 8, 12):
        fail(f"`{name}` must have {columns} elements in a partition, and start 0, 4, 8 or 12 into a quadrant")
    if rows - QUADRANT + _GROUPS_IN_A_QUADRANT > scales._partitions_left:
        fail(f"`{name}` is {scales.shape}, but needs four partitions in each of {rows // QUADRANT} quadrants")


def _spanned(scales: NkiTensor, rows: int) -> NkiTensor:
    """From the first quadrant's scales to the last one's, as one run in each partition."""
    return _flat(widened(scales, rows - QUADRANT + _GROUPS_IN_A_QUADRANT, 0))._as(uint8)


def _move_scales(dst: NkiTensor, src: NkiTensor, rows: int) -> None:
    for first in range(0, rows, QUADRANT):
        to, origin = (widened(side, _GROUPS_IN_A_QUADRANT, first)._as(uint8) for side in (dst, src))
        transfer(to, origin)


@native("`quantize_mx`")
def quantize_mx(dst: NkiTensor, src: NkiTensor, dst_scale: NkiTensor, name: str | None = None) -> NkiInstruction:
    """From fp16 or bf16 to MXFP8: values packed in fours, and a scale for each group."""
    needs_generation(4)
    on_chip(dst=dst, src=src)
    in_sbuf("it cannot use PSUM", dst=dst, src=src)
    typed((float16, bfloat16), src=src)
    typed(tuple(_FP8), dst=dst)
    rows = dst.shape[0]
    columns = dst._elements
    if (src.shape[0], src._elements) != (rows, 4 * columns):
        fail(f"`dst` is {dst.shape}, but must have the partitions of `src`, {src.shape}, and a quarter of its elements")
    _check_scales("dst_scale", dst_scale, rows, columns)
    not_listed(dst_scale=dst_scale)
    values = dst if _is_one_run(dst) else tile((rows, columns), dst.dtype, dst._first_partition)
    scales = dst_scale if _is_one_run(dst_scale) else tile((rows, columns), uint8)
    whole = src if columns <= _MOST_QUANTIZED else _flat(packed(src))
    for first in range(0, columns, _MOST_QUANTIZED):
        count = min(_MOST_QUANTIZED, columns - first)
        emit(
            "quantize_mx",
            src=source(src if count == columns else whole[:, 4 * first : 4 * (first + count)], 3),
            dst=walk(_flat(values)[:, first:]._as(_FP8[dst.dtype]), [(4 * count, 1)]),
            scales=walk(_spanned(scales, rows)[:, first:], [(count, 1)]),
        )
    if values is not dst:
        copy(dst, values)
    if scales is not dst_scale:
        _move_scales(dst_scale, scales, rows)
    return issued()


def _readable_scales(scales: NkiTensor, rows: int) -> NkiTensor:
    if _is_one_run(scales):
        return _spanned(scales, rows)
    table = scales._table() if scales._is_listed else scales
    plain = tile((rows, table._elements), uint8)
    _move_scales(plain, table, rows)
    if scales._is_listed:
        plain = gather(plain.indirect(scales._index, scales._elements), QUADRANT)
    return _spanned(plain, rows)


@native("`load_weights_mx`, `matmul_mx`")
def nc_matmul_mx(
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    stationary_scale: NkiTensor,
    moving_scale: NkiTensor,
    tile_position: Any = None,
    tile_size: Any = None,
    accumulate: bool | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """`nc_matmul` of MXFP8 or MXFP4 values, contracted over partitions and the four values of each element."""
    needs_generation(4)
    on_chip(dst=dst, stationary=stationary, moving=moving)
    in_sbuf("the Tensor Engine reads only from there", stationary=stationary, moving=moving)
    typed((*_FP8, float4_e2m1fn_x4), stationary=stationary, moving=moving)
    typed((float32, bfloat16), dst=dst)
    check_product(dst, stationary, moving, tile_position, tile_size)
    rows = moving.shape[0]
    if stationary._elements % 2 or (tile_size and tile_size[1] != 128) or dst._first_partition:
        fail("`stationary` must have an even number of free elements, and only rows can be tiled")
    for role, data, scales in (("stationary", stationary, stationary_scale), ("moving", moving, moving_scale)):
        tensors(**{f"{role}_scale": scales})
        if data._is_listed != scales._is_listed or (data._is_listed and not data._index._is_same_view(scales._index)):
            fail(f"`{role}` and `{role}_scale` must both be `.indirect()` views by the same index, or neither")
        _check_scales(f"{role}_scale", scales, rows, data._elements)
    weights, values = (_flat(packed(gather(data, QUADRANT))) for data in (stationary, moving))
    both = (_readable_scales(stationary_scale, rows), _readable_scales(moving_scale, rows))
    return multiply_scaled(dst, weights, values, *both, accumulate)
