"""Element types, which in this generation are NumPy's, and the rules that promote them."""

from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from .. import language as nl
from ._tracer import fail

BOOL = np.dtype(np.bool_)
UINT8 = np.dtype(np.uint8)
INT32 = np.dtype(np.int32)
UINT32 = np.dtype(np.uint32)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
# NumPy has no such type, so it is a record around the fp32 that holds it.
TFLOAT32 = np.dtype([("tfloat32", np.float32)])

_PLAIN = "int8 int16 int32 uint8 uint16 uint32 float16 bfloat16 float32 float8_e4m3 float8_e4m3fn float8_e5m2"
_BY_NAME = {**{name: np.dtype(name) for name in _PLAIN.split()}, "bool": BOOL, "tfloat32": TFLOAT32}
_SYNONYMS = {"bool_": "bool", "float": "float32", "int": "int32", "float32r": "tfloat32"}

IN_HBM = {dtype: getattr(nl, "bool_" if name == "bool" else name) for name, dtype in _BY_NAME.items()}
"""The tracer's type for each of ours."""
ON_CHIP = {**IN_HBM, BOOL: nl.uint8}

NUMBERS = (int, float, np.number, np.bool_, ml_dtypes.bfloat16)


@lru_cache(maxsize=256, typed=True)
def as_dtype(value: Any) -> np.dtype:
    if isinstance(value, np.dtype):
        name = value.names[0] if value.names else value.name
    else:
        name = getattr(value, "__name__", None) or str(value).removeprefix("torch.")
    dtype = _BY_NAME.get(_SYNONYMS.get(name, name))
    if dtype is None:
        fail(f"{name} is not a type of the chip; use one of {', '.join(_BY_NAME)}")
    return dtype


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iub"


def type_of_number(value: Any) -> np.dtype:
    """A number of Python's counts as the widest type of its kind."""
    if isinstance(value, np.generic) and value.dtype in IN_HBM:
        return as_dtype(value.dtype)
    if isinstance(value, bool):
        return UINT8
    return INT32 if isinstance(value, int | np.integer) else FLOAT32


@lru_cache(maxsize=256)
def promoted(first: np.dtype, second: np.dtype) -> np.dtype:
    """A float before an integer, and then the narrowest type that holds the values of both."""
    if first is second:
        return first
    if is_integer(first) != is_integer(second):
        return second if is_integer(first) else first
    if is_integer(first):
        both = np.promote_types(first, second)
        return FLOAT32 if both.itemsize > 4 else as_dtype(both)
    if first.itemsize == second.itemsize:
        return BFLOAT16 if first.itemsize == 1 else FLOAT32
    return first if first.itemsize > second.itemsize else second
