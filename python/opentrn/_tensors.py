"""From the caller's arrays to the bytes that a program reads and writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the names of bfloat16 and the 8-bit floats.
import numpy as np

from . import _native
from ._errors import InputError

TYPES = _native.element_types()
# By DLPack's type code.
_DLPACK_TYPES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
}


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output of a model."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    alias: str | None = None
    """On an output: the name of the input that it updates."""

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


def numpy_type(name: str) -> np.dtype:
    return np.dtype(TYPES[name].stored_as if name in TYPES else name)


class _Borrowed:
    """Shows native memory to NumPy as raw elements, and keeps it alive."""

    def __init__(self, owner: Any, size: int, shape: Sequence[int], strides: Sequence[int] | None = None) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{size}",
            "data": (owner.address, False),
            "shape": tuple(shape),
            "strides": strides and tuple(stride * size for stride in strides),
        }


def _as_array(value: Any, spec: TensorSpec) -> np.ndarray:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    try:
        tensor = _native.Imported(value.__dlpack__())
    except (BufferError, RuntimeError, InputError) as error:
        raise InputError(f"{spec.name!r} cannot be read through DLPack: {error}") from error
    if tensor.code not in _DLPACK_TYPES:
        raise InputError(f"{spec.name!r} has DLPack type code {tensor.code}, but must be {spec.dtype}")
    dtype = np.dtype(_DLPACK_TYPES[tensor.code].format(tensor.bits))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    return np.asarray(_Borrowed(tensor, dtype.itemsize, tensor.shape, tensor.strides)).view(dtype)


def _checked(value: object, spec: TensorSpec) -> np.ndarray:
    """Nothing is converted silently. NEFFs declare scalars as [1], booleans as uint8 and 8-bit floats as int8."""
    array = _as_array(value, spec)
    # NumPy takes longer to name a type than a small model takes to run.
    if array.dtype == spec.dtype and array.shape == spec.shape:
        return array
    name = array.dtype.name
    wanted = spec.dtype.name
    same_type = name == wanted or (name, wanted) == ("bool", "uint8") or (name[:7], wanted) == ("float8_", "int8")
    same_shape = array.shape == spec.shape or (array.shape, spec.shape) == ((), (1,))
    if same_type and same_shape:
        return array
    fix = "" if same_type else f"; convert it with .astype({wanted!r})"
    raise InputError(f"{spec.name!r} is {name}{list(array.shape)}, but must be {wanted}{list(spec.shape)}{fix}")


def new_output(model: _native.Model, position: int, spec: TensorSpec) -> np.ndarray:
    """What an execution leaves unwritten of it is poison only if that names it in `new_outputs`."""
    if 0 in spec.shape:
        return np.empty(spec.shape, spec.dtype)
    return np.asarray(_Borrowed(model.new_output(position), spec.dtype.itemsize, spec.shape)).view(spec.dtype)


def as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def readable(value: object, spec: TensorSpec) -> np.ndarray:
    """Copies only an array that is not in C order or not in this machine's byte order."""
    array = _checked(value, spec)
    return np.ascontiguousarray(array, None if array.dtype.isnative else array.dtype.newbyteorder("="))


def writable(value: object, spec: TensorSpec) -> np.ndarray:
    array = _checked(value, spec)
    is_view = isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")
    if not (is_view and array.flags.c_contiguous and array.flags.writeable and array.dtype.isnative):
        raise InputError(f"output {spec.name!r} needs a writable array in C order and in this machine's byte order")
    return array
