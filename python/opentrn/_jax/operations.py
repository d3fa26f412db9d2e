"""The primitives that JAX leaves to each platform. Its rules for QR, LU and FFTs already suit the compiler."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.cudnn import scaled_matmul_stablehlo
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


def register(platform: str) -> None:
    rules: dict[Any, Any] = {
        lax.linalg.eigh_p: _eigh,
        lax.linalg.svd_p: _svd,
        scaled_matmul_stablehlo._scaled_matmul_p: _scaled_matmul,
        scaled_matmul_stablehlo._scaled_matmul_p_wrapper: _scaled_matmul,
    }
    for primitive, rule in rules.items():
        mlir.register_lowering(primitive, mlir.lower_fun(rule, multiple_results=True), platform=platform)
    # New in JAX 0.12. It may be rounded twice, and the Vector Engine needs twenty instructions to round it once.
    if primitive := getattr(lax, "fmuladd_p", None):
        mlir.register_lowering(primitive, mlir.lower_fun(_multiply_add, multiple_results=False), platform=platform)
    mlir.register_lowering(lax.linalg.cholesky_p, _lower_cholesky, platform=platform)


def _multiply_add(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    return lax.add(lax.mul(a, b), c)


def _lower_cholesky(context: Any, a: Any) -> Any:
    factor = stablehlo.cholesky(a, lower=ir.BoolAttr.get(True))
    return mlir.lower_fun(_nan_where_failed, multiple_results=False)(context, factor)


def _nan_where_failed(factor: jax.Array) -> jax.Array:
    """HLO leaves open what a matrix that is not positive definite gives. JAX promises NaN in all of the factor."""
    is_diagonal = jnp.eye(factor.shape[-1], dtype=bool).reshape((1,) * (factor.ndim - 2) + factor.shape[-2:])
    has_failed = (is_diagonal & ~(factor.real > 0)).any(axis=(-2, -1), keepdims=True)
    return jnp.where(has_failed, factor * np.nan, factor)


def _factors(target: str, a: jax.Array, shapes: list[tuple[int, ...]], config: str = "") -> list[jax.Array]:
    """`shapes` are for one matrix of the batch. Values are real, and vectors have the type of `a`."""
    real = np.zeros((), a.dtype).real.dtype
    results = [jax.ShapeDtypeStruct(a.shape[:-2] + shape, real if len(shape) == 1 else a.dtype) for shape in shapes]
    return list(jax.ffi.ffi_call(target, results, custom_call_api_version=2, legacy_backend_config=config)(a))


def _eigh(a: jax.Array, *, lower: bool, subset_by_index: tuple[int, int] | None, **_: Any) -> list[jax.Array]:
    size = a.shape[-1]
    wanted = slice(*(subset_by_index or (0, size)))
    return [each[..., wanted] for each in _factors("Eigh", a, [(size, size), (size,)], str(int(lower)))]


def _svd(
    a: jax.Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: tuple[int, int] | None, **_: Any
) -> list[jax.Array]:
    m, n = a.shape[-2:]
    k = min(m, n)
    vectors = [(m, m), (n, n)] if full_matrices else [(m, k), (k, n)]
    factors = _factors("OpentrnSvd", a, [(k,), *vectors] if compute_uv else [(k,)])
    if subset_by_index is None or tuple(subset_by_index) == (0, k):
        return factors
    return [
        lax.slice_in_dim(each, *subset_by_index, axis=axis) for each, axis in zip(factors, (-1, -1, -2), strict=False)
    ]


def _scaled_matmul(
    a: jax.Array, b: jax.Array, a_scales: jax.Array, b_scales: jax.Array, *, preferred_element_type: Any
) -> list[jax.Array]:
    product = lax.scaled_dot(
        a,
        b,
        lhs_scale=a_scales,
        rhs_scale=b_scales,
        dimension_numbers=(((2,), (2,)), ((0,), (0,))),
        preferred_element_type=preferred_element_type,
    )
    return [product]
