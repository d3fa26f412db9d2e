"""Rules for complex numbers and Fourier transforms."""

import math
from collections.abc import Sequence
from typing import Any

from .hlo import Value, concatenate
from .rules import TAKE_COMPLEX, Call, axes, overloads, rule

# Their rules for real numbers hold for complex ones. Any other operation on those has no rule.
TAKE_COMPLEX.update(
    overloads("""
        add.Tensor,Scalar sub.Tensor,Scalar rsub.Tensor,Scalar mul.Tensor,Scalar div.Tensor,Scalar neg reciprocal exp
        log sqrt rsqrt sin cos tanh addcmul addcdiv eq.Tensor,Scalar ne.Tensor,Scalar isnan where.self mm bmm addmm
        baddbmm sum.default,dim_IntList prims::sum mean.default,dim cumsum masked_fill.Scalar,Tensor triu tril
        fill.Scalar,Tensor full full_like scalar_tensor copy empty.memory_format empty_strided empty_permuted
        view _unsafe_view _reshape_alias unsqueeze squeeze.default,dim,dims alias detach clone lift_fresh_copy _to_copy
        prims::convert_element_type expand prims::broadcast_in_dim permute flip slice.Tensor select.int cat repeat
        split_with_sizes slice_scatter select_scatter constant_pad_nd index.Tensor _unsafe_index.Tensor index_put
        _unsafe_index_put index_select index_copy index_add gather scatter.src,value scatter_add as_strided
        as_strided_scatter diagonal diagonal_scatter abs pow.Tensor_Scalar
    """)
)


def is_complex(x: Value) -> bool:
    return x.element[0] == "c"


def conjugate(x: Value) -> Value:
    return x.unary("real").binary("complex", -x.unary("imag")) if is_complex(x) else x


def _part(call: Call, x: Value) -> Value:
    """A real operand of an operation with a complex result."""
    return call.operand(x, "f32" if call.element == "c64" else "f64")


@rule("polar", takes_complex=True)
def _polar(call: Call, size: Value, angle: Value) -> Value:
    size, angle = (_part(call, each) for each in (size, angle))
    return (size * angle.unary("cosine")).binary("complex", size * angle.unary("sine"))


@rule("angle", takes_complex=True)
def _angle(call: Call, x: Value) -> Value:
    if is_complex(x):
        return x.unary("imag").binary("atan2", x.unary("real"))
    x = call.operand(x)
    return x.where(x.ne(x), (x < 0).to(x.element) * math.pi)


@rule("view_as_real view_as_real_copy", takes_complex=True)
def _as_pairs(_call: Call, x: Value) -> Value:
    return concatenate([x.unary(part).reshape((*x.shape, 1)) for part in ("real", "imag")], x.rank)


@rule("view_as_complex view_as_complex_copy", takes_complex=True)
def _from_pairs(_call: Call, x: Value) -> Value:
    return x.slice(x.rank - 1, range(1)).binary("complex", x.slice(x.rank - 1, range(1, 2)))


rule("complex", takes_complex=True)(lambda call, real, imag: _part(call, real).binary("complex", _part(call, imag)))
rule("_conj _conj_physical", takes_complex=True)(lambda call, x: conjugate(x))
rule("_neg_view", takes_complex=True)(lambda call, x: -x)


def _transform(x: Value, kind: str, dimension: int, length: int) -> Value:
    order = sorted(range(x.rank), key=lambda n: n == dimension)
    is_wide = x.element in ("f64", "c128")
    element = ("f64" if is_wide else "f32") if kind == "IRFFT" else ("c128" if is_wide else "c64")
    result = x.graph.emit("fft", element, None, x.transpose(order), fft_type=kind, fft_length=[length])
    return result.scattered_to(order)


def _all_along(x: Value, kind: str, dimensions: Sequence[int]) -> Value:
    for dimension in dimensions:
        x = _transform(x, kind, dimension, x.shape[dimension])
    return x


def _normalised(x: Value, count: int, normalization: int, is_inverse: bool) -> Value:
    """PyTorch divides by 1, by the root of the count or by the count. HLO's inverses have divided by the count."""
    factor = count ** (is_inverse - normalization / 2)
    if factor == 1 or not is_complex(x):
        return x if factor == 1 else x * factor
    return (x.unary("real") * factor).binary("complex", x.unary("imag") * factor)


@rule("_fft_c2c", takes_complex=True)
def _complex_to_complex(_call: Call, x: Value, dimensions: list[int], normalization: int, is_forward: bool) -> Value:
    dimensions = axes(x, dimensions) if dimensions else []
    result = _all_along(x, "FFT" if is_forward else "IFFT", dimensions)
    return _normalised(result, math.prod(x.shape[n] for n in dimensions), normalization, not is_forward)


@rule("_fft_r2c", takes_complex=True)
def _real_to_complex(call: Call, x: Value, dimensions: list[int], normalization: int, is_one_sided: bool) -> Value:
    *others, last = dimensions = axes(x, dimensions)
    first = (
        _transform(x, "RFFT", last, x.shape[last]) if is_one_sided else _all_along(x.to(call.element), "FFT", [last])
    )
    return _normalised(
        _all_along(first, "FFT", others), math.prod(x.shape[n] for n in dimensions), normalization, False
    )


@rule("_fft_c2r", takes_complex=True)
def _complex_to_real(call: Call, x: Value, dimensions: list[int], normalization: int, length: Any) -> Value:
    *others, last = dimensions = axes(x, dimensions)
    result = _transform(_all_along(x.slice(last, range(length // 2 + 1)), "IFFT", others), "IRFFT", last, length)
    return _normalised(result, math.prod(call.shape[n] for n in dimensions), normalization, True)
