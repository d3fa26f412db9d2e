"""Element types."""

from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the names of bfloat16 and the 8-bit floats.
import numpy as np

from ._errors import fail


class DType(str):
    """A type's name. NumPy takes it as a dtype, and it equals NumPy's type of the same name."""

    itemsize: int
    _ir: str
    _kind: str
    _host: np.dtype

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other if isinstance(other, str) else _name_of(other)) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str(self),)

    __hash__ = str.__hash__

    @property
    def name(self) -> str:
        return str(self)


_BY_NAME: dict[str, DType] = {}


def _declare(name: str, ir: str, kind: str, host: str = "") -> DType:
    dtype = _BY_NAME[name] = DType(name)
    dtype._ir, dtype._kind, dtype._host = ir, kind, np.dtype(host or name)
    dtype.itemsize = dtype._host.itemsize
    return dtype


def _name_of(value: object) -> str:
    if isinstance(value, np.dtype):
        # A packed type comes as a record whose one field has its name.
        return value.names[0] if value.names else value.name
    return value.__name__.rstrip("_") if isinstance(value, type) else str(value).removeprefix("torch.")


def as_dtype(value: object, subject: str = "") -> DType:
    if type(value) is DType:
        return value
    name = _name_of(value)
    if name not in _BY_NAME:
        narrow = {"float64": "float32", "int64": "int32", "uint64": "uint32", "float": "float32", "int": "int32"}
        fail(f"{subject}{name} is not a type of the chip; use {narrow.get(name) or 'one of ' + ', '.join(_BY_NAME)}")
    return _BY_NAME[name]


bool_ = _declare("bool", "u8", "int")
int8 = _declare("int8", "i8", "int")
int16 = _declare("int16", "i16", "int")
int32 = _declare("int32", "i32", "int")
uint8 = _declare("uint8", "u8", "int")
uint16 = _declare("uint16", "u16", "int")
uint32 = _declare("uint32", "u32", "int")
float16 = _declare("float16", "f16", "float")
bfloat16 = _declare("bfloat16", "bf16", "float")
float32 = _declare("float32", "f32", "float")
tfloat32 = _declare("tfloat32", "f32r", "float", "float32")
float8_e4m3 = _declare("float8_e4m3", "fp8_e4", "float")
float8_e4m3fn = _declare("float8_e4m3fn", "fp8_e4", "float")
float8_e5m2 = _declare("float8_e5m2", "fp8_e5", "float")
float8_e8m0fnu = _declare("float8_e8m0fnu", "u8", "packed")
float8_e4m3fn_x4 = _declare("float8_e4m3fn_x4", "u32", "packed", "uint32")
float8_e5m2_x4 = _declare("float8_e5m2_x4", "u32", "packed", "uint32")
float4_e2m1fn_x4 = _declare("float4_e2m1fn_x4", "u16", "packed", "uint16")

UNSIGNED = {1: uint8, 2: uint16, 4: uint32}


def is_word(dtype: DType) -> bool:
    return dtype is int32 or dtype is uint32


def bits_of(value: float, dtype: DType) -> int:
    """The bits of a number in a type. Integers wrap round."""
    if dtype._kind == "packed" and dtype is not float8_e8m0fnu:
        if value != 0:
            fail(f"{dtype} can be filled only with 0, not {value}")
        return 0
    if dtype._kind == "int":
        if not np.isfinite(float(value)):
            fail(f"{dtype} cannot hold {value}")
        return (bool(value) if dtype is bool_ else int(value)) % (1 << 8 * dtype.itemsize)
    with np.errstate(over="ignore"):
        return int(np.array(value, np.float32).astype(dtype._host).view(UNSIGNED[dtype.itemsize]._host))
