"""Numbers that are known while a kernel is traced."""

import operator
from numbers import Integral, Real
from typing import Any

import numpy as np

from ._errors import fail

# The abstract class comes last, since its test is slow.
_NUMBERS = (int, float, np.generic, Real)


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS)


def plain_number(value: Any) -> int | float | None:
    """A number of another type as one of Python's own. `None` if it is no number."""
    if isinstance(value, Integral | np.bool_):
        return int(value)
    return float(value) if is_number(value) else None


def integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        pass
    fail(f"{what} must be an integer that is known while the kernel is traced, not {value!r}")
