"""Sine, cosine and tangent of any angle. The Scalar Engine's sine is valid only from -pi to pi."""

from math import pi
from typing import Any

import numpy as np

from .. import isa
from .._core import (
    PARTITIONS,
    NkiTensor,
    activate,
    allocate,
    apply,
    combine,
    compute,
    copied,
    on_chip,
    three_operands,
    tile,
)
from .._dtypes import float32, int32, uint8, uint32
from .._status import composed
from .._trace import current
from ._memory import shared_constant

# 1 / (2 pi), times 2**192.
_TURNS_PER_RADIAN = 0x28BE60DB_9391054A_7F09D5F4_7D4D3770_36D8A566_4F10E410
_FULL_TURN = 2**32
# The exponents of fp32 from that of 2 up.
_EXPONENTS = 128
_SIGN_AND_MANTISSA = 0x807FFFFF
# With this exponent, a mantissa is a whole number.
_WHOLE = (127 + 23) << 23


def _steps() -> NkiTensor:
    """For each exponent, how far a mantissa's last bit turns, in 2**-32 of a turn: whole parts, then fractions."""
    trace = current()
    table = trace.remembered("angle steps", uint32)
    if table is None:
        # The last bit is worth 2**(n - 22). These have 32 bits of whole steps and 24 of a fraction.
        steps = [(_TURNS_PER_RADIAN << n >> (192 + 22 - 56)) % 2**56 for n in range(_EXPONENTS)]
        wholes = np.array([step >> 24 for step in steps], np.uint32)
        fractions = np.array([step % 2**24 / 2**24 for step in steps], np.float32)
        constant = shared_constant(np.concatenate([wholes, fractions.view(np.uint32)])[None])
        trace.remember("angle steps", table := tile((PARTITIONS, 2 * _EXPONENTS), uint32))
        isa.dma_copy(table, constant.broadcast(0, PARTITIONS))
    return table


def _within_a_turn(x: NkiTensor) -> NkiTensor:
    """The same angle from -pi to pi. It is the mantissa times a step, in integers that wrap at each full turn."""
    on_chip(x=x)
    x, steps = copied(x, float32, partition=0), _steps()[: x.shape[0]]
    exponent, mantissa, whole, fraction = (tile(x.shape, dtype) for dtype in (uint32, float32, int32, float32))
    apply(exponent, x._as(uint32), ("shift_right", 23, False), ("and", _EXPONENTS - 1, False))
    apply(mantissa._as(uint32), x._as(uint32), ("and", _SIGN_AND_MANTISSA, False), ("or", _WHOLE, False))
    isa.nc_n_gather(whole, steps[:, :_EXPONENTS]._as(int32), exponent)
    isa.nc_n_gather(fraction, steps[:, _EXPONENTS:]._as(float32), exponent)
    combine(whole, whole, copied(mantissa, int32), "multiply")
    combine(whole, whole, compute("multiply", fraction, mantissa, int32), "add")
    angle = tile(x.shape)
    is_small = tile(x.shape, uint8)
    apply(angle, whole, ("multiply", 2 * pi / _FULL_TURN, False))
    # Zero times an infinity is the NaN that its sine must be.
    three_operands(angle, x, ("multiply", 0.0, False), angle, ("add", None, False))
    apply(is_small, x, ("abs", 0, False), ("le", pi, False))
    isa.tensor_copy_predicated(angle, x, is_small)
    return angle


def _sine(angle: NkiTensor, dtype: Any) -> NkiTensor:
    activate(result := allocate(angle.shape, dtype), "sin", angle)
    return result


def _cosine(angle: NkiTensor, dtype: Any) -> NkiTensor:
    apply(magnitude := tile(angle.shape), angle, ("abs", 0, False))
    activate(result := allocate(angle.shape, dtype), "sin", magnitude, -1.0, pi / 2)
    return result


@composed("range reduction, then `activate`")
def sin(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """The sine."""
    return _sine(_within_a_turn(x), dtype or x.dtype)


@composed("range reduction, then `activate`")
def cos(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """The cosine."""
    return _cosine(_within_a_turn(x), dtype or x.dtype)


@composed("`sin` over `cos`")
def tan(x: NkiTensor, dtype: Any = None) -> NkiTensor:
    """The tangent."""
    angle = _within_a_turn(x)
    return compute("divide", _sine(angle, float32), _cosine(angle, float32), dtype or x.dtype)
