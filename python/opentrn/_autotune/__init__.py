"""Choosing a kernel's parameters by modelled time.

Timing a variant needs no run, so every one is timed. Running takes far longer, so they are run from the fastest on,
under the sanitizer, only until one gives the right results.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import inf
from typing import Any

import numpy as np

from .._errors import InputError, ProgramError, UnsupportedError
from .._placeholder import lacks_values
from ..nki._arguments import framework_of, transformed
from .compare import arrays_of, default_tolerance, difference
from .result import Tuning, Variant
from .space import Point, Space

__all__ = ["Tuning", "Variant", "autotune"]

# How a kernel, or the compiler, says that it cannot take some parameters. Anything else is a fault to be seen.
_REFUSALS = (AssertionError, ValueError, ZeroDivisionError, UnsupportedError)


def autotune(
    kernel: Any,
    space: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    expected: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    budget: int = 200,
    seed: int = 0,
) -> Tuning:
    """Finds the keyword arguments with which `kernel(*args, **kwargs)` is fastest on the modelled chip, and right.

    `space` has each parameter's values, or lists whole sets of parameters. At most `budget` variants are tried.
    `expected` is the right result, or a function of the kernel's arguments that gives it. Without it, the best variant
    must agree with the slowest.
    """
    if not hasattr(kernel, "profile"):
        raise InputError(f"autotune takes a kernel, not {kernel!r}; decorate the function with @nki.jit")
    if not isinstance(args, list | tuple):
        raise InputError(f"`args` must be a tuple of the kernel's arguments, not a {type(args).__name__}")
    if not isinstance(budget, int) or budget < 1:
        raise InputError(f"`budget` is the most variants to try, so it must be at least 1, not {budget!r}")
    if _any_leaf((args, kwargs), lacks_values):
        raise InputError("autotune checks results, so it needs arrays with values in place of placeholders")
    call = _Call(kernel, tuple(args), dict(kwargs or {}))
    points = Space(space)
    if fixed := [name for name in points.names if name in call.kwargs]:
        raise InputError(f"`{fixed[0]}` is both in the space and in `kwargs`; leave it in one")

    tried: dict[Point, Variant] = {}

    def measure(point: Point) -> float:
        variant = tried[point] = call.timed(points.parameters(point))
        return inf if variant.total_ns is None else variant.total_ns

    # Only the best variant's warnings matter, and its run gives them.
    with warnings.catch_warnings(action="ignore"):
        times = points.search(measure, budget, seed)
    variants = [tried[point] for point in sorted(times, key=lambda point: (times[point], point))]
    compiled = [variant for variant in variants if variant.total_ns is not None]
    if not compiled:
        raise InputError(f"none of the {len(variants)} variants compiles. With {variants[0]}:\n{variants[0].error}")

    if expected is None:
        reference, right = _slowest_that_runs(call, compiled)
    else:
        reference, right = None, arrays_of(call.apply(expected) if callable(expected) else expected)
    if not right:
        raise InputError("there is no result to check: the kernel, or `expected`, gives no tensor")
    for variant in compiled:
        if variant is reference:
            raise InputError(f"only one variant runs ({variant}), so none can confirm its results; pass `expected`")
        if (results := call.results(variant)) is None:
            continue
        tolerance = default_tolerance(results, arrays_of((args, kwargs))) if rtol is None else rtol
        variant.error = difference(results, right, tolerance, atol)
        if variant.error is None:
            variant.checked = True
            _warn_of_faster(compiled[: compiled.index(variant)])
            return Tuning(kernel, variant, variants, points.size)
        if reference is not None:
            raise ProgramError(
                f"two variants disagree; pass `expected` to say which is right. Against {reference}, with {variant}: "
                f"{variant.error}"
            )
    raise ProgramError(f"no variant gives the expected results. With {compiled[0]}: {compiled[0].error}")


def _any_leaf(value: Any, test: Callable[[Any], bool]) -> bool:
    found: list[Any] = []
    transformed(value, test, lambda leaf, _path: found.append(leaf))
    return bool(found)


class _Call:
    """A kernel with the arguments that all of its variants share."""

    def __init__(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.kernel = kernel
        self.args = args
        self.kwargs = kwargs

    def timed(self, parameters: dict[str, Any]) -> Variant:
        try:
            return Variant(parameters, self.kernel.profile(*self.args, **self.kwargs, **parameters).total_ns)
        except (*_REFUSALS, ProgramError) as error:
            return Variant(parameters, error=str(error) or type(error).__name__)

    def apply(self, function: Callable[..., Any]) -> Any:
        """On copies, so that what one call writes reaches neither the next nor the caller."""
        copies: dict[int, Any] = {}

        def copy(tensor: Any, _path: str) -> Any:
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().clone() if framework_of(tensor) == "torch" else tensor.copy()
            return copies[id(tensor)]

        args, kwargs = transformed((self.args, self.kwargs), framework_of, copy)
        return function(*args, **kwargs)

    def results(self, variant: Variant) -> list[np.ndarray] | None:
        """What it returns or, if that is nothing, the arguments that it writes. None if the sanitizer stops it."""

        def run(*args: Any, **kwargs: Any) -> list[np.ndarray]:
            compiled = self.kernel.compile(*args, **kwargs, **variant.parameters)
            returned = arrays_of(compiled.run(check=True))
            return returned or arrays_of(compiled.written)

        try:
            results: list[np.ndarray] = self.apply(run)
        except ProgramError as error:
            variant.error = str(error)
            return None
        return results


def _slowest_that_runs(call: _Call, compiled: list[Variant]) -> tuple[Variant, list[np.ndarray]]:
    """It is the least likely to have left work out."""
    for variant in reversed(compiled):
        if (results := call.results(variant)) is not None:
            return variant, results
    raise ProgramError(f"no variant runs to its end. With {compiled[0]}: {compiled[0].error}")


def _warn_of_faster(wrong: list[Variant]) -> None:
    if wrong:
        message = f"{len(wrong)} faster variants are wrong. With {wrong[0]}: {wrong[0].error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
