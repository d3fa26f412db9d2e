"""The comparison that the vendor's tests use."""

from typing import Any

import numpy as np
from neuron_dtypes import static_cast


def allclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False, verbose: int = 0, mode: str = "max"
) -> bool:
    """Like NumPy's, but `rtol` is of the largest magnitude in `b`, unless `mode` is "py"."""
    if mode not in ("max", "py"):
        raise ValueError(f"`mode` is {mode!r}, but must be 'max' or 'py'")
    actual, expected = (static_cast(each, np.float64) for each in (a, b))
    is_finite = np.isfinite(expected)
    if mode == "max":
        atol += rtol * np.abs(expected).max(initial=0, where=is_finite)
        rtol = 0
    is_close = np.isclose(actual, expected, rtol, atol, equal_nan)
    if verbose:
        with np.errstate(invalid="ignore"):
            largest = np.abs(actual - expected).max(initial=0, where=is_finite)
        print(f"{np.count_nonzero(is_close)} of {is_close.size} elements are close; the largest error is {largest}")
    return bool(is_close.all())
