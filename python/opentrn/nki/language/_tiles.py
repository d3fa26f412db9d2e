"""Functions of whole tiles: reductions, normalisation, products and gathers."""

from math import prod as product
from typing import Any

from .. import _core, isa
from .._core import NkiTensor, allocate, apply, compute, on_chip, reduction
from .._dtypes import float32, uint32
from .._status import composed
from ._elementwise import exp, rsqrt, square
from ._memory import converted


@composed("`reduce`")
def sum(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The sum over the last free dimensions."""
    return reduction("add", x, axis, dtype, keepdims)


@composed("`reduce`")
def prod(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The product over the last free dimensions."""
    return reduction("multiply", x, axis, dtype, keepdims)


@composed("`reduce`")
def max(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The maximum over the last free dimensions."""
    return reduction("max", x, axis, dtype, keepdims)


@composed("`reduce`")
def min(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The minimum over the last free dimensions."""
    return reduction("min", x, axis, dtype, keepdims)


@composed("`tensor_scalar`, `reduce`")
def all(x: NkiTensor, axis: Any, dtype: Any = None) -> NkiTensor:
    """1 where no element along the last free dimensions is 0."""
    return reduction("min", compute("ne", x, 0), axis, dtype, False)


@composed("`reduce`, `tensor_scalar`")
def mean(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The mean over the last free dimensions, or over the partitions."""
    if axis in (0, (0,), [0]):
        _core.on_chip(x=x)
        means = _core.tile((1, *x.shape[1:]), dtype or x.dtype)
        isa.tensor_partition_reduce(means, mean, _core.packed(x))
        return means
    totals = sum(x, axis, float32, keepdims)
    return compute("multiply", totals, 1 / product(x.shape[-x._reduced_dimensions(axis) :]), dtype or x.dtype)


@composed("`mean`, twice")
def var(x: NkiTensor, axis: Any, dtype: Any = None, keepdims: bool = False) -> NkiTensor:
    """The population variance over the last free dimensions, which are always kept."""
    deviations = compute("subtract", x, mean(x, axis, float32, True), float32)
    return mean(square(deviations), axis, dtype or x.dtype, True)


@composed("`reduce`, `activate`, `reciprocal`")
def softmax(x: NkiTensor, axis: Any = -1, dtype: Any = None) -> NkiTensor:
    """The softmax over the last free dimensions."""
    weights = exp(compute("subtract", x, max(x, axis, float32, True), float32))
    totals = sum(weights, axis, keepdims=True)
    isa.reciprocal(totals, totals)
    return compute("multiply", weights, totals, dtype or x.dtype)


@composed("`activate`, `reduce`, `tensor_tensor`")
def rms_norm(
    x: NkiTensor, w: NkiTensor, axis: Any, n: int, epsilon: float = 1e-6, dtype: Any = None, compute_dtype: Any = None
) -> NkiTensor:
    """`x / sqrt(sum(x**2) / n + epsilon) * w`."""
    inner = compute_dtype or float32
    squares = sum(square(x, inner), axis, float32, True)
    apply(squares, squares, ("multiply", 1 / n, False), ("add", epsilon, False))
    return compute("multiply", compute("multiply", x, rsqrt(squares), inner), w, dtype or x.dtype)


@composed("`nc_transpose`")
def transpose(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """The transpose of a 2-D tile, in PSUM."""
    return _core.transposed(x, dtype)


@composed("`nc_matmul`, after `nc_transpose` unless `transpose_x`")
def matmul(x: NkiTensor, y: NkiTensor, transpose_x: bool = False) -> NkiTensor:
    """`x @ y`, or `x.T @ y`, as fp32 in PSUM."""
    return _core.product(x, y, transpose_x)


@composed("`nc_n_gather`")
def gather_flattened(data: NkiTensor, indices: NkiTensor, axis: int = 0, dtype: Any = None) -> NkiTensor:
    """For each index, that element of the same partition of `data`."""
    on_chip(data=data, indices=indices)
    result = allocate(indices.shape, data.dtype)
    isa.nc_n_gather(result, data, converted(indices, uint32))
    return converted(result, dtype)
