"""Trainium3's microscaling formats.

A group is 8 partitions by 4 values, with one power of two for its scale. The four scales of each quadrant's groups lie
in four consecutive partitions of that quadrant. The instructions' arithmetic is not public, so both are composed.
"""

from typing import Any

from .._core import (
    QUADRANT,
    NkiInstruction,
    NkiTensor,
    apply,
    check_product,
    combine,
    copy,
    fold_innermost,
    gather,
    in_sbuf,
    issued,
    multiply,
    not_listed,
    on_chip,
    packed,
    shuffle,
    tensors,
    tile,
    transfer,
    typed,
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
    int32,
    uint8,
    uint16,
)
from .._errors import fail
from .._status import composed
from .._trace import needs_generation
from ._moves import memset
from ._select import tensor_copy_predicated

# The type of one value, and its largest exponent.
_FP8 = {float8_e4m3fn_x4: (float8_e4m3fn, 8), float8_e5m2_x4: (float8_e5m2, 15)}
_SCALES = (float8_e8m0fnu, uint8)
_CHUNK = 512


def _flat(tensor: NkiTensor) -> NkiTensor:
    return packed(tensor)._with_loops([(tensor._elements, 1)])


def _check_scales(name: str, scales: NkiTensor, rows: int, columns: int) -> None:
    tensors(**{name: scales})
    in_sbuf("the engines read and write scales there", **{name: scales})
    typed(_SCALES, **{name: scales})
    if rows % QUADRANT:
        fail(f"the data have {rows} partitions, but must have a multiple of {QUADRANT}")
    if scales._elements != columns or scales._first_partition % QUADRANT not in (0, 4, 8, 12):
        fail(f"`{name}` must have {columns} elements in a partition, and start 0, 4, 8 or 12 into a quadrant")
    if rows - QUADRANT + 4 > scales._partitions_left:
        fail(f"`{name}` is {scales.shape}, but needs four partitions in each of {rows // QUADRANT} quadrants")


@composed("`reduce`, `shuffle`, `tensor_scalar` and `tensor_tensor`")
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
    (kind, top) = _FP8[dst.dtype]
    groups = _flat(src).reshape((rows, columns, 4))
    values = tile((rows, columns, 4), kind)
    scales = tile((rows, columns), uint8)
    for first in range(0, columns, _CHUNK):
        part = groups[:, first : first + _CHUNK]
        magnitudes = tile(part.shape, src.dtype)
        largest = tile(part.shape[:2])
        other = tile(part.shape[:2])
        apply(magnitudes, part, ("abs", 0, False))
        fold_innermost(largest, magnitudes, "max", 1)
        for distance in (1, 2, 4):
            shuffle(other, largest, [row ^ distance for row in range(QUADRANT)])
            combine(largest, largest, other, "max")
        exponents = largest._as(int32)
        inverse = other._as(int32)
        apply(exponents, exponents, ("shift_right", 23, False))
        apply(exponents, exponents, ("subtract", top - 1.0, False), ("max", 0.0, False))
        apply(inverse, exponents, ("subtract", 254.0, True), ("multiply", 2.0**23, False))
        combine(values[:, first : first + _CHUNK], part, other.expand_dim(2).broadcast(2, 4), "multiply")
        copy(scales[:, first : first + _CHUNK], exponents)
    copy(dst, values._as(dst.dtype))
    shuffle(scales, scales, [8 * row % QUADRANT for row in range(QUADRANT)])
    for first in range(0, rows, QUADRANT):
        transfer(widened(dst_scale, 4, first)._as(uint8), scales[first : first + 4])
    return issued()


def _spread(scales: NkiTensor, rows: int) -> NkiTensor:
    """Each partition's own scales."""
    if scales._is_listed:
        # The offsets are the same down a quadrant, so each partition can gather from its own whole row.
        table = _spread(scales._table(), rows)
        return gather(table.indirect(scales._index, scales._elements), QUADRANT)
    spread = tile((rows, scales._elements), uint8)
    memset(spread, 0)
    for first in range(0, rows, QUADRANT):
        transfer(spread[first : first + 4], widened(scales, 4, first)._as(uint8))
    shuffle(spread, spread, [row // 8 for row in range(QUADRANT)])
    return spread


def _dequantized(data: NkiTensor, scales: NkiTensor) -> NkiTensor:
    """As (partitions, 4, columns) in bf16, which holds a value times its scale exactly."""
    rows, columns = data.shape
    factors = tile((rows, columns), int32)
    smallest = tile((rows, columns), uint8)
    apply(factors, scales, ("multiply", 2.0**23, False))
    # A scale of 0 stands for 2**-127, which is subnormal in fp32.
    apply(smallest, scales, ("eq", 0.0, False))
    tensor_copy_predicated(factors, 1 << 22, smallest)
    result = tile((rows, 4, columns), bfloat16)
    if data.dtype in _FP8:
        values = data._as(_FP8[data.dtype][0]).reshape((rows, columns, 4)).permute((0, 2, 1))
    else:
        # The bits of an e2m1 value, set in the same places of an fp16, give it times 2**-14.
        bits = tile((rows, 4, columns), uint16)
        signs = tile((rows, 4, columns), uint16)
        for n in range(4):
            apply(bits[:, n], data._as(uint16), ("shift_right", 4 * n, False))
        apply(signs, bits, ("and", 8, False), ("shift_left", 12, False))
        apply(bits, bits, ("and", 7, False), ("shift_left", 9, False))
        combine(bits, bits, signs, "or")
        values = bits._as(float16)
        apply(values, values, ("multiply", 2.0**14, False))
    combine(result, values, factors._as(float32).expand_dim(1).broadcast(1, 4), "multiply")
    return result


@composed("both sources dequantised to bf16, then four `matmul`s")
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
    in_sbuf("the tensor engine reads only from there", stationary=stationary, moving=moving)
    typed((*_FP8, float4_e2m1fn_x4), stationary=stationary, moving=moving)
    typed((float32, bfloat16), dst=dst)
    check_product(dst, stationary, moving, tile_position, tile_size)
    rows = moving.shape[0]
    columns = moving._elements
    if stationary._elements % 2 or (tile_size and tile_size[1] != 128):
        fail("`stationary` must have an even number of free elements, and only rows can be tiled")
    for role, data, scales in (("stationary", stationary, stationary_scale), ("moving", moving, moving_scale)):
        tensors(**{f"{role}_scale": scales})
        if data._is_listed != scales._is_listed or (data._is_listed and not data._index._is_same_view(scales._index)):
            fail(f"`{role}` and `{role}_scale` must both be `.indirect()` views by the same index, or neither")
    _check_scales("stationary_scale", stationary_scale, rows, stationary._elements)
    _check_scales("moving_scale", moving_scale, rows, columns)
    weights = _dequantized(_flat(gather(stationary, QUADRANT)), _spread(stationary_scale, rows))
    values = _dequantized(_flat(gather(moving, QUADRANT)), _spread(moving_scale, rows))
    for n in range(4):
        multiply(dst, weights[:, n], values[:, n], accumulate if n == 0 else True)
    return issued()
