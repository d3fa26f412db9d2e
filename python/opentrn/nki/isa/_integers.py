"""Exact comparisons of 32-bit integers, for the chip whose GpSimd engine only adds, subtracts and multiplies them."""

from .._allocate import tile
from .._dtypes import int32, uint8
from .._operands import copied, copy, first_partition
from .._tensor import NkiTensor
from ._arithmetic import apply, combine, three_operands
from ._common import NkiInstruction, issued
from ._select import tensor_copy_predicated


def compare(dst: NkiTensor, a: NkiTensor, b: NkiTensor, code: str) -> NkiInstruction:
    """`dst = a code b`, for a comparison, `max` or `min`."""
    partition = first_partition(a)
    gap = tile(a.shape, first_partition=partition)
    wrapped = tile(a.shape, int32, partition)
    # The difference in fp32 has the right sign unless it is zero, and then the exact one is too small to wrap.
    combine(gap, a, b, "subtract")
    combine(wrapped, a, b, "subtract")
    three_operands("scalar_tensor_tensor", gap, gap, ("multiply", 2.0**32, False), wrapped, ("add", None, False))
    if code not in ("max", "min"):
        return apply(dst, gap, (code, 0.0, False))
    chosen = copied(b._as(a.dtype), partition=partition)
    takes_a = tile(a.shape, uint8, partition)
    apply(takes_a, gap, ("gt" if code == "max" else "lt", 0.0, False))
    tensor_copy_predicated(chosen, a, takes_a)
    copy(dst, chosen._as(dst.dtype))
    return issued()
