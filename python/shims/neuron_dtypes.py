"""The chip's element types on the host, as NumPy's dtypes, and conversions between them.

A packed type is a record of one integer, which holds four neighbours of the last dimension from its lowest bits up.
"""

from typing import Any

import ml_dtypes
import numpy as np

bool_ = np.dtype(np.bool_)
int8 = np.dtype(np.int8)
int16 = np.dtype(np.int16)
int32 = np.dtype(np.int32)
uint8 = np.dtype(np.uint8)
uint16 = np.dtype(np.uint16)
uint32 = np.dtype(np.uint32)
float16 = np.dtype(np.float16)
bfloat16 = np.dtype(ml_dtypes.bfloat16)
# On the host, tfloat32 is the fp32 that holds it.
float32 = tfloat32 = float32r = np.dtype(np.float32)
float8_e4m3 = np.dtype(ml_dtypes.float8_e4m3)
float8_e4m3fn = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2 = np.dtype(ml_dtypes.float8_e5m2)
float8_e8m0fnu = np.dtype(ml_dtypes.float8_e8m0fnu)
float4_e2m1fn = np.dtype(ml_dtypes.float4_e2m1fn)
float8_e4m3fn_x4 = np.dtype([("float8_e4m3fn_x4", np.uint32)])
float8_e5m2_x4 = np.dtype([("float8_e5m2_x4", np.uint32)])
float4_e2m1fn_x4 = np.dtype([("float4_e2m1fn_x4", np.uint16)])

_ELEMENTS = {float8_e4m3fn_x4: float8_e4m3fn, float8_e5m2_x4: float8_e5m2, float4_e2m1fn_x4: float4_e2m1fn}

# NKI's types are their names, which NumPy must know too.
_NAMES: dict[str, Any] = np.sctypeDict
_NAMES.update({name: packed for packed in _ELEMENTS for name in packed.names or ()}, tfloat32=np.float32)


def is_x4_dtype(dtype: Any) -> bool:
    """Whether one element holds four values."""
    return np.dtype(dtype) in _ELEMENTS


def get_x1_from_x4(dtype: Any) -> np.dtype:
    """The type of a packed type's values."""
    return _ELEMENTS[np.dtype(dtype)]


def is_float_type(dtype: Any) -> bool:
    """Whether its values are floats, packed or not."""
    return "float" in str(np.dtype(dtype))


def sizeinbytes(dtype: Any) -> int:
    """The size of one element."""
    return np.dtype(dtype).itemsize


def finfo(dtype: Any) -> Any:
    """The limits of a float type's values."""
    return ml_dtypes.finfo(_ELEMENTS.get(np.dtype(dtype), np.dtype(dtype)))


def _shifts(packed: np.dtype) -> np.ndarray:
    return np.arange(4, dtype=packed[0]) * (2 * packed.itemsize)


def static_cast(input_data: Any, dtype: Any) -> Any:
    """Converts values. To or from a packed type, the last dimension changes by four."""
    values = np.asarray(input_data)
    dtype = np.dtype(dtype)
    if values.dtype == dtype:
        return values
    if values.dtype in _ELEMENTS:
        packed = values.dtype
        fields = values.view(packed[0])[..., None] >> _shifts(packed) & (1 << 2 * packed.itemsize) - 1
        values = fields.astype(np.uint8).view(_ELEMENTS[packed]).reshape(*values.shape[:-1], -1)
    if dtype not in _ELEMENTS:
        return values.astype(dtype)
    if values.ndim == 0 or values.shape[-1] % 4:
        raise ValueError(f"the last dimension of shape {values.shape} must be a multiple of 4 to be packed")
    fields = values.astype(np.float32).astype(_ELEMENTS[dtype]).view(np.uint8).reshape(*values.shape[:-1], -1, 4)
    return np.bitwise_or.reduce(fields.astype(dtype[0]) << _shifts(dtype), axis=-1).view(dtype)
