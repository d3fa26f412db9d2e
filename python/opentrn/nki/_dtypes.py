"""Element types. Their facts are those of the one table in `crates/num`."""

from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the names of bfloat16 and the 8-bit floats.
import numpy as np

from .._tensors import TYPES
from ._core import types_of_tensors
from ._errors import fail


class DType(str):
    """A type's name. NumPy takes it as a dtype, and it equals NumPy's type of the same name."""

    itemsize: int
    # Its code in the IR, whether the engines take it as an `int`, a `float` or `packed`, and the type of its arrays.
    _ir: str
    _kind: str
    _host: np.dtype
    _epsilon: float | None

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


def _declared(name: str, row: str, kind: str) -> DType:
    dtype = DType(name)
    facts = TYPES[row]
    dtype.itemsize = facts.size
    dtype._ir = str(facts.code)
    dtype._kind = kind
    dtype._host = np.dtype(facts.stored_as)
    dtype._epsilon = facts.epsilon
    return dtype


_BY_NAME = {name: _declared(name, row, kind) for name, row, kind in types_of_tensors()}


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
        narrow = {"float64": "float32", "float": "float32", "int": "int32"}
        fail(f"{subject}{name} is not a type of the chip; use {narrow.get(name) or 'one of ' + ', '.join(_BY_NAME)}")
    return _BY_NAME[name]


bool_ = _BY_NAME["bool"]
int8 = _BY_NAME["int8"]
int16 = _BY_NAME["int16"]
int32 = _BY_NAME["int32"]
int64 = _BY_NAME["int64"]
uint8 = _BY_NAME["uint8"]
uint16 = _BY_NAME["uint16"]
uint32 = _BY_NAME["uint32"]
uint64 = _BY_NAME["uint64"]
float16 = _BY_NAME["float16"]
bfloat16 = _BY_NAME["bfloat16"]
float32 = _BY_NAME["float32"]
tfloat32 = _BY_NAME["tfloat32"]
float8_e4m3 = _BY_NAME["float8_e4m3"]
float8_e4m3fn = _BY_NAME["float8_e4m3fn"]
float8_e5m2 = _BY_NAME["float8_e5m2"]
float8_e8m0fnu = _BY_NAME["float8_e8m0fnu"]
float8_e4m3fn_x4 = _BY_NAME["float8_e4m3fn_x4"]
float8_e5m2_x4 = _BY_NAME["float8_e5m2_x4"]
float4_e2m1fn_x4 = _BY_NAME["float4_e2m1fn_x4"]


def is_word(dtype: DType) -> bool:
    return dtype is int32 or dtype is uint32
