"""Whether a variant's results are the expected ones."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from ..nki._arguments import found_in, framework_of, torch_bytes

# Blocking changes the order and number of roundings. The SDK tutorial's matmul, which adds its blocks in the result's
# type, is within this many of that type's epsilon.
_ROUNDINGS = 4
# What the order of an fp32 sum of some thousands of terms can change, with room to spare.
_LEAST_TOLERANCE = 1e-4


def arrays_of(results: Any) -> list[np.ndarray]:
    """The tensors among nested results, as NumPy's."""
    return [_array(each) for each in found_in(results, lambda x: framework_of(x) or isinstance(x, np.generic))]


def _array(value: Any) -> np.ndarray:
    if framework_of(value) != "torch":
        return np.asarray(value)
    return torch_bytes(value).view(str(value.dtype).removeprefix("torch.")).reshape(value.shape)


def _is_float(array: np.ndarray) -> bool:
    return "float" in array.dtype.name


def default_tolerance(results: Iterable[np.ndarray], inputs: Iterable[np.ndarray]) -> float:
    """By the coarsest float type. Inputs of one byte do not count: kernels widen them before they compute."""
    floats = filter(_is_float, [*results, *(array for array in inputs if array.itemsize > 1)])
    # One byte leaves so few digits that several of its roundings would let nearly anything pass.
    steps = (float(ml_dtypes.finfo(x.dtype).eps) * (_ROUNDINGS if x.itemsize > 1 else 1) for x in floats)
    return max([_LEAST_TOLERANCE, *steps])


def difference(got: list[np.ndarray], expected: list[np.ndarray], rtol: float, atol: float | None) -> str | None:
    """Says how they differ, if they do. Without `atol`, it is `rtol` of each expected tensor's typical size."""
    if len(got) != len(expected):
        return f"it gives {len(got)} tensors, and {len(expected)} are expected"
    for n, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if ours.shape != (theirs.shape or (1,) * ours.ndim):
            return f"result {n} has shape {ours.shape}, and {theirs.shape} is expected"
        theirs = theirs.reshape(ours.shape)
        right = _close(ours, theirs, rtol, atol) if _is_float(ours) else ours == theirs
        if not right.all():
            first = tuple(map(int, np.unravel_index(right.argmin(), right.shape)))
            return (
                f"{right.size - right.sum()} of the {right.size} elements of result {n} differ; "
                f"at {list(first)} it has {ours[first]}, and {theirs[first]} is expected"
            )
    return None


def _close(ours: np.ndarray, theirs: np.ndarray, rtol: float, atol: float | None) -> np.ndarray:
    theirs = theirs.astype(np.float64)
    if atol is None:
        # The median, so that a few huge values, such as a mask's, do not excuse all the others.
        sizes = np.abs(theirs[np.isfinite(theirs) & (theirs != 0)])
        atol = rtol * float(np.median(sizes)) if sizes.size else 0.0
    return np.isclose(ours.astype(np.float64), theirs, rtol, atol, equal_nan=True)
