"""Element types, as NumPy's and ml_dtypes' own."""

from ml_dtypes import bfloat16, float8_e4m3, float8_e4m3fn, float8_e5m2
from numpy import bool_, float16, float32, int8, int16, int32, uint8, uint16, uint32

__all__ = [
    "bfloat16",
    "bool_",
    "float8_e4m3",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "int8",
    "int16",
    "int32",
    "uint8",
    "uint16",
    "uint32",
]
