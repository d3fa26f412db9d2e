"""`torch.linalg`: rules for the factorisations that HLO has, and the rest written with those."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .hlo import Value
from .rules import ELEMENTS, Call, overloads, rule
from .spectral import conjugate, is_complex

aten = torch.ops.aten


def _library(call: Call, target: str, results: list[Tensor], *operands: Value, **named: Any) -> list[Value]:
    parts = [(ELEMENTS[each.dtype], tuple(each.shape)) for each in results]
    return call.graph.emit_tuple("custom-call", parts, *operands, custom_call_target=target, **named)


def _adjoint(x: Value) -> Value:
    return conjugate(x.transpose([*range(x.rank - 2), x.rank - 1, x.rank - 2]))


def _first_on_diagonal(is_wrong: Value) -> Value:
    """LAPACK's `info`: the position from 1, or 0 for none."""
    rows, columns = (is_wrong.graph.iota(is_wrong.shape, is_wrong.rank + n) for n in (-2, -1))
    none = max(is_wrong.shape) + 1
    first = (rows + 1).where(is_wrong & rows.eq(columns), none).reduce("minimum", [rows.rank - 2, rows.rank - 1])
    return first.where(first < none, 0)


def _factorisation(names: str, when: Callable[..., bool] | None = None) -> Callable[[Any], Any]:
    """Where an operand is empty, any factor that is not is the identity, and `info` is 0."""

    def trivial(call: Call, result: Tensor) -> Value:
        if result.ndim < call.examples[0].ndim:
            return call.graph.full(0, "s32", result.shape)
        return call.graph.iota(result.shape, result.ndim - 2).eq(call.graph.iota(result.shape, result.ndim - 1))

    def register(function: Callable[..., Any]) -> Any:
        def apply(call: Call, *arguments: Any) -> Any:
            if all(0 not in each.shape for each in arguments if isinstance(each, Value)):
                return function(call, *arguments)
            return [trivial(call, each) for each in ([call.result] if isinstance(call.result, Tensor) else call.result)]

        return rule(names, when, takes_complex=True)(apply)

    return register


@_factorisation("linalg_cholesky_ex")
def _cholesky(call: Call, x: Value, is_upper: bool, checks: bool) -> list[Value]:
    lower = call.graph.emit("cholesky", x.element, None, _adjoint(x) if is_upper else x, lower=True)
    lower = lower.where(call.graph.iota(x.shape, x.rank - 2) >= call.graph.iota(x.shape, x.rank - 1), 0)
    info = _first_on_diagonal(~((lower.unary("real") if is_complex(x) else lower) > 0))
    if checks:
        call.checks.holds(info.eq(0), "linalg.cholesky: the input is not positive-definite")
    return [_adjoint(lower) if is_upper else lower, info]


@rule("linalg_solve_triangular", takes_complex=True)
def _solve_triangular(call: Call, a: Value, b: Value, is_upper: bool, is_left: bool, is_unit: bool) -> Value:
    a = a.expand((*call.shape[:-2], *a.shape[-2:]))
    settings = {"left_side": is_left, "lower": not is_upper, "unit_diagonal": is_unit, "transpose_a": "NO_TRANSPOSE"}
    return call.graph.emit("triangular-solve", a.element, None, a, b.expand(call.shape), **settings)


if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::geqrf", "Meta"):
    torch.library.impl(
        "aten::geqrf", "Meta", lambda x: (x.new_empty(x.shape), x.new_empty(*x.shape[:-2], min(x.shape[-2:])))
    )
_factorisation("geqrf")(lambda call, x: _library(call, "Qr", call.result, x))


@_factorisation("linalg_householder_product")
def _reflections(call: Call, x: Value, taus: Value) -> Value:
    target = "ProductOfElementaryHouseholderReflectors"
    return call.graph.emit("custom-call", x.element, x.shape, x, taus, custom_call_target=target)


@_factorisation("_linalg_eigh")
def _eigh(call: Call, x: Value, triangle: str, _with_vectors: bool) -> list[Value]:
    results = [call.examples[0], call.result[0]]
    return _library(call, "Eigh", results, x, backend_config="1" if triangle.upper() == "L" else "0")[::-1]


@_factorisation("_linalg_svd")
def _svd(call: Call, x: Value, _is_full: bool, with_vectors: bool, _driver: None) -> list[Value | None]:
    left, sizes, right = call.result
    found = _library(call, "OpentrnSvd", [sizes, left, right] if with_vectors else [sizes], x)
    return [found[1], found[0], found[2]] if with_vectors else [None, found[0], None]


@_factorisation("linalg_lu_factor_ex", lambda x, pivots, _checks: pivots)
def _lu(call: Call, x: Value, _pivots: bool, checks: bool) -> list[Value]:
    parts = [(x.element, x.shape), ("s32", tuple(call.result[1].shape)), ("s32", x.shape[:-1])]
    factors, swaps, _ = call.graph.emit_tuple("custom-call", parts, x, custom_call_target="LuDecomposition")
    info = _first_on_diagonal(factors.eq(0))
    if checks:
        call.checks.holds(info.eq(0), "linalg.lu_factor: the input is singular")
    return [factors, swaps + 1, info]


@rule("lu_unpack", takes_complex=True)
def _unpack(call: Call, factors: Value, swaps: Value, _with_factors: bool, with_swaps: bool) -> list[Value | None]:
    *batch, height, width = factors.shape
    least = min(height, width)
    rows, columns = (call.graph.iota(factors.shape, len(batch) + n) for n in range(2))
    lower = factors.where(rows > columns, rows.eq(columns)).slice(len(batch) + 1, range(least))
    upper = factors.where(rows <= columns, 0).slice(len(batch), range(least))
    if not with_swaps:
        return [None, lower, upper]
    # Where each row has gone, after each swap.
    places = call.graph.iota((*batch, height, 1), len(batch))
    for n in range(least):
        other = places.like(swaps.slice(len(batch), range(n, n + 1)).reshape((*batch, 1, 1)) - 1)
        places = other.where(places.eq(n), places.like(n).where(places.eq(other), places))
    return [call.graph.iota((*batch, height, height), len(batch) + 1).eq(places), lower, upper]


def _qr(x: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    height, width = x.shape[-2:]
    kept = height if mode == "complete" else min(height, width)
    packed, taus = torch.geqrf(x)
    upper = packed[..., :kept, :].triu()
    if mode == "r":
        return x.new_empty(0), upper
    return torch.linalg.householder_product(torch.nn.functional.pad(packed, (0, kept - width)), taus), upper


def _lu_solve(factors: Tensor, swaps: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _lu_solve(factors, swaps, b.mH, adjoint=not adjoint).mH.resolve_conj()
    permutation = torch.lu_unpack(factors, swaps, unpack_data=False)[0]
    solve = torch.linalg.solve_triangular
    if adjoint:
        return permutation @ solve(factors.mH, solve(factors.mH, b, upper=False), upper=True, unitriangular=True)
    return solve(factors, solve(factors, permutation.mT @ b, upper=False, unitriangular=True), upper=True)


def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    """PyTorch's gradient takes these factors for those of `a` itself."""
    factors, swaps, info = torch.linalg.lu_factor_ex(a, check_errors=check_errors)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    result = _lu_solve(factors, swaps, b.unsqueeze(-1) if is_vector else b, left=left)
    return result.squeeze(-1) if is_vector else result, factors, swaps, info


def _inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    factors, swaps, info = torch.linalg.lu_factor_ex(a, check_errors=check_errors)
    return _lu_solve(factors, swaps, torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)), info


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its product is the determinant. PyTorch's gradient expects a real, contiguous matrix to be transposed."""
    factors, swaps, _ = torch.linalg.lu_factor_ex(a.mT if a.is_contiguous() and not a.is_complex() else a)
    diagonal = factors.diagonal(0, -2, -1)
    is_swapped = swaps != torch.arange(1, a.shape[-1] + 1, dtype=torch.int32, device=a.device)
    return torch.where(is_swapped, -diagonal, diagonal), factors, swaps


def _determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, *factored = _signed_diagonal(a)
    return diagonal.prod(-1), *factored


def _log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, *factored = _signed_diagonal(a)
    return diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), *factored


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    return torch.linalg.solve_triangular(lower.mH, torch.linalg.solve_triangular(lower, b, upper=False), upper=True)


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device), factor, upper)


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


DECOMPOSITIONS: dict[Any, Any] = {
    op: decompose
    for names, decompose in {
        "linalg_qr": _qr,
        "linalg_lu": lambda a, pivot=True: torch.lu_unpack(*torch.linalg.lu_factor_ex(a, pivot=pivot)[:2], True, pivot),
        "linalg_lu_solve": _lu_solve,
        "_linalg_solve_ex": _solve,
        "linalg_inv_ex": _inverse,
        "_linalg_det": _determinant,
        "_linalg_slogdet": _log_determinant,
        "cholesky": lambda a, upper=False: torch.linalg.cholesky_ex(a, upper=upper, check_errors=True)[0],
        "cholesky_solve _cholesky_solve_helper": _cholesky_solve,
        "cholesky_inverse": _cholesky_inverse,
        "triangular_solve": _triangular_solve,
    }.items()
    for op in overloads(names)
}
