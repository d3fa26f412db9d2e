"""Registers. Each is a word of SBUF, which an engine loads into a register of its own when it needs the value."""

from typing import Any, NoReturn

from .._core import (
    QUADRANT,
    NkiInstruction,
    NkiTensor,
    advise,
    copied,
    copy,
    tensors,
    tile,
    transfer,
    word,
)
from .._dtypes import int32, int64, is_word
from .._errors import fail
from .._numbers import integer
from .._showing import show_as_number
from .._status import composed
from .._tensor import RunTimeValue
from .._trace import PSUM, current
from ._moves import memset
from ._scalars import NkiScalar
from ._words import compute_into, constant


class VirtualRegister(RunTimeValue):
    """A 32-bit integer that only the running program knows. It can be added to, subtracted from and multiplied."""

    def __init__(self, state: Any = None, frozen: bool = False) -> None:
        self._cell = tile((1, 1), int32)
        self._frozen = frozen

    def __repr__(self) -> str:
        return "VirtualRegister()"

    def __index__(self) -> NoReturn:
        raise TypeError("a register's value is not known while the kernel is traced; use nl.fori_loop or nl.ds")

    def __bool__(self) -> bool:
        from ..language._loops import test_register

        return test_register(self)

    def _computed(self, code: str, other: Any, flipped: bool = False) -> "VirtualRegister":
        result = VirtualRegister()
        operand = (
            _cell("the operand", other) if isinstance(other, RunTimeValue) else integer(other, "a register's operand")
        )
        if flipped:
            compute_into(result._cell, code, constant(integer(operand, "a register's operand"), int32), self._cell)
        else:
            compute_into(result._cell, code, self._cell, operand)
        return result

    def __add__(self, other: Any) -> "VirtualRegister":
        return self._computed("add", other)

    def __sub__(self, other: Any) -> "VirtualRegister":
        return self._computed("subtract", other)

    def __rsub__(self, other: Any) -> "VirtualRegister":
        return self._computed("subtract", other, True)

    def __mul__(self, other: Any) -> "VirtualRegister":
        return self._computed("multiply", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def _updated(self, result: "VirtualRegister") -> "VirtualRegister":
        """A loop on the chip is traced once, so a new register would not reach its next round."""
        trace = current()
        history = trace.history(self._cell)
        if trace.loop_start is None or history is None or history[0] > trace.loop_start:
            return result
        _set(self, result)
        return self

    def __iadd__(self, other: Any) -> "VirtualRegister":
        return self._updated(self + other)

    def __isub__(self, other: Any) -> "VirtualRegister":
        return self._updated(self - other)

    def __imul__(self, other: Any) -> "VirtualRegister":
        return self._updated(self * other)


show_as_number(VirtualRegister, lambda register: register._cell)


def _cell(name: str, register: Any) -> NkiTensor:
    """The variable of a loop was a register up to NKI 0.6, so a scalar serves as one."""
    if not isinstance(register, VirtualRegister | NkiScalar) or (
        isinstance(register, NkiScalar) and register.dtype is int64
    ):
        fail(f"`{name}` must be a register from nisa.register_alloc, not {register!r}")
    return register._cell._as(int32)


def _set(dst: VirtualRegister, value: Any) -> NkiInstruction:
    cell = _cell("dst", dst)
    if getattr(dst, "_frozen", False):
        fail("the variable of nl.dynamic_range cannot be written; copy it to another register")
    if isinstance(value, RunTimeValue | NkiTensor):
        return copy(cell, word(value)._as(int32))
    if not -(2**31) <= integer(value, "the value") < 2**32:
        fail(f"{value} does not fit in a register's 32 bits")
    return memset(cell, value)


@composed("a word of SBUF")
def register_alloc(x: Any = None) -> VirtualRegister:
    """A new register, which holds `x` if that is given."""
    if isinstance(x, NkiTensor):
        advise("a register starts from an integer, not a tensor; use nisa.register_load")
    register = VirtualRegister()
    if x is not None:
        _set(register, x)
    return register


@composed("`memset` or `copy`")
def register_move(dst: VirtualRegister, src: Any = None, *, imm: int | None = None) -> NkiInstruction:
    """Sets a register to an integer, or to another register's value. `imm` is NKI 0.2's name for `src`."""
    src = imm if src is None else src
    if isinstance(src, NkiTensor):
        fail("`src` must be an integer or a register; use nisa.register_load for a tensor")
    return _set(dst, src)


@composed("`copy`, or a transfer")
def register_load(dst: VirtualRegister, src: NkiTensor) -> NkiInstruction:
    """Sets a register to the one element of a tensor."""
    tensors(src=src)
    if src.buffer is PSUM:
        fail("`src` is in PSUM, but must be in SBUF or HBM")
    return _set(dst, src)


@composed("`copy`, or a transfer")
def register_store(dst: NkiTensor, src: VirtualRegister) -> NkiInstruction:
    """Writes a register's value to a tensor of one element."""
    tensors(dst=dst)
    if dst.size != 1 or dst.buffer is PSUM:
        fail(f"`dst` must be one element of SBUF or HBM, not {dst!r}")
    value = _cell("src", src)._as(dst.dtype) if is_word(dst.dtype) else copied(_cell("src", src), dst.dtype)
    if dst._on_chip and dst._first_partition % QUADRANT == 0:
        return copy(dst, value)
    return transfer(dst, value)
