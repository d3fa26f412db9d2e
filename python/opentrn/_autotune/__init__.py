"""Choosing a kernel's parameters by modelled time.

Timing a variant needs no run, so every one is timed. Running takes far longer, so they are run from the fastest on,
under the sanitizer, only until one gives the right results.
"""

import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np

from .._errors import InputError, ProgramError, UnsupportedError
from .._placeholder import lacks_values
from ..nki._arguments import found_in, framework_of, transformed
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
    `expected` is the right result, followed by any arguments that the kernel writes, or a function of the kernel's
    arguments that gives them. In whatever it leaves out, the best variant must agree with the slowest.
    """
    if not hasattr(kernel, "profile"):
        raise InputError(f"autotune takes a kernel, not {kernel!r}; decorate the function with @nki.jit")
    if not isinstance(args, list | tuple):
        raise InputError(f"`args` must be a tuple of the kernel's arguments, not a {type(args).__name__}")
    if not isinstance(budget, int) or budget < 1:
        raise InputError(f"`budget` is the most variants to try, so it must be at least 1, not {budget!r}")
    if found_in((args, kwargs), lacks_values):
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

    def mismatch(got: list[np.ndarray], right: list[np.ndarray]) -> str | None:
        tolerance = default_tolerance(got, arrays_of((args, kwargs))) if rtol is None else rtol
        return difference(got, right, tolerance, atol)

    right = None if expected is None else arrays_of(call.apply(expected) if callable(expected) else expected)

    def passing(candidates: Iterable[Variant]) -> Iterator[tuple[Variant, _Results]]:
        """Those that the sanitizer lets through, and that give whatever is expected."""
        for variant in candidates:
            if variant.error is None and (results := call.results(variant)) is not None:
                if right == [] or not (results.returned or call.most_written):
                    raise InputError("there is no result to check: the kernel, or `expected`, gives no tensor")
                if right is not None:
                    only_returned = len(right) == len(results.returned)
                    variant.error = mismatch(results.returned if only_returned else results.tensors, right)
                if variant.error is None:
                    yield variant, results

    best, results = next(passing(compiled), (None, _Results([], [])))
    if best is None:
        failure = "runs to its end" if right is None else "gives the expected results"
        raise ProgramError(f"no variant {failure}. With {compiled[0]}: {compiled[0].error}")
    rank = compiled.index(best)
    if right is None or len(right) < len(results.returned) + call.most_written:
        # The slowest is the least likely to have left work out, so it confirms what `expected` does not.
        reference, confirmed = next(passing(reversed(compiled[rank + 1 :])), (None, results))
        if reference is None and right is None:
            raise InputError(f"only one variant runs ({best}), so none can confirm its results; pass `expected`")
        if why := mismatch(results.tensors, confirmed.tensors):
            raise ProgramError(
                "two variants disagree; pass `expected`, with what the kernel returns and then the arguments that it "
                f"writes, to say which is right. Against {reference}, with {best}: {why}"
            )
    best.checked = True
    _warn_of_faster(compiled[:rank])
    return Tuning(kernel, best, variants, points.size)


class _Results(NamedTuple):
    returned: list[np.ndarray]
    # The arguments that the kernel writes.
    written: list[np.ndarray]

    @property
    def tensors(self) -> list[np.ndarray]:
        return self.returned + self.written


class _Call:
    """A kernel with the arguments that all of its variants share."""

    def __init__(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.kernel = kernel
        self.args = args
        self.kwargs = kwargs
        # The most arguments that any variant so far writes.
        self.most_written = 0

    def timed(self, parameters: dict[str, Any]) -> Variant:
        try:
            compiled = self.kernel.compile(*self.args, **self.kwargs, **parameters)
            self.most_written = max(self.most_written, len(compiled.written))
            return Variant(parameters, compiled.profile().total_ns)
        except (*_REFUSALS, ProgramError) as error:
            return Variant(parameters, error=str(error) or _unexplained(error))

    def apply(self, function: Callable[..., Any]) -> Any:
        """On copies, so that what one call writes reaches neither the next nor the caller."""
        copies: dict[int, Any] = {}

        def copy(tensor: Any, _path: str) -> Any:
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().clone() if framework_of(tensor) == "torch" else tensor.copy()
            return copies[id(tensor)]

        args, kwargs = transformed((self.args, self.kwargs), framework_of, copy)
        return function(*args, **kwargs)

    def results(self, variant: Variant) -> _Results | None:
        """None if the sanitizer stops it."""

        def run(*args: Any, **kwargs: Any) -> _Results:
            compiled = self.kernel.compile(*args, **kwargs, **variant.parameters)
            returned = arrays_of(compiled.run(check=True))
            return _Results(returned, arrays_of(compiled.written))

        try:
            results: _Results = self.apply(run)
        except ProgramError as error:
            variant.error = str(error)
            return None
        return results


def _unexplained(error: Exception) -> str:
    """An error with no message, such as that of a bare `assert`, is told by its line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at line {frame.lineno}: {frame.line}"


def _warn_of_faster(wrong: list[Variant]) -> None:
    if wrong:
        message = f"{len(wrong)} faster variants are wrong. With {wrong[0]}: {wrong[0].error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
