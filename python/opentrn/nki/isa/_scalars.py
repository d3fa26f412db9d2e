"""Integers that the running program computes. Like a register, each lies in SBUF between its uses."""

import operator as python
from typing import Any, NoReturn

from .._core import NkiTensor, tensors, tile, typed
from .._dtypes import DType, int32, int64, uint32
from .._errors import fail, renamed
from .._numbers import integer
from .._showing import show_as_number
from .._status import native
from .._tensor import RunTimeValue
from .._trace import PSUM, current
from ._common import COMPARISONS, FOLDS, engine_name, operator
from ._words import computed, constant, moved

_OPERATORS = {**FOLDS, "divide": "divide", "fmod": "mod", **COMPARISONS}
_AT_64_BITS = ("add", "subtract", "multiply")
_SEQUENCERS = "unknown tensor vector scalar gpsimd sync"
_RANGES = {int32: range(-(2**31), 2**31), uint32: range(2**32), int64: range(-(2**63), 2**63)}


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_WHILE_TRACING = {
    "add": python.add,
    "subtract": python.sub,
    "multiply": python.mul,
    "divide": _quotient,
    "mod": lambda a, b: a - b * _quotient(a, b),
    "max": max,
    "min": min,
    **{code: getattr(python, code) for code in COMPARISONS.values()},
}


class NkiScalar(RunTimeValue):
    """One int32, uint32 or int64 that only the running program knows. Its arithmetic wraps round."""

    def __init__(self, state: NkiTensor, dtype: Any = None, engine: Any = None) -> None:
        self._value = state
        # The one engine that may use it, or "unknown" if all may.
        self._engine = engine_name(engine, _SEQUENCERS)

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def _cell(self) -> NkiTensor:
        """As an index of 32 bits. One that needs more becomes all ones, which is out of every bound."""
        if self.dtype is not int64:
            return self._value
        halves = self._value.view(uint32)
        is_too_large = computed("ne", halves[:, 1:], 0, uint32)
        return computed("or", halves[:, :1], computed("multiply", is_too_large, 2**32 - 1, uint32), uint32)

    def __repr__(self) -> str:
        return f"NkiScalar({self.dtype})"

    def _has_no_value(self) -> NoReturn:
        raise TypeError(
            "a scalar's value is not known while the kernel is traced; use nl.if_else, nl.while_loop, nl.fori_loop "
            "or nl.ds"
        )

    __bool__ = __index__ = __int__ = __float__ = _has_no_value
    __hash__ = RunTimeValue.__hash__

    def __neg__(self) -> "NkiScalar":
        return _combined("subtract", 0, self)

    def __floordiv__(self, other: Any) -> NoReturn:
        fail("the chip divides toward zero, not as Python does; use nisa.scalar_alu with nl.divide or nl.fmod")

    __rfloordiv__ = __mod__ = __rmod__ = __floordiv__

    def __add__(self, other: Any) -> "NkiScalar":
        return _combined("add", self, other)

    def __sub__(self, other: Any) -> "NkiScalar":
        return _combined("subtract", self, other)

    def __rsub__(self, other: Any) -> "NkiScalar":
        return _combined("subtract", other, self)

    def __mul__(self, other: Any) -> "NkiScalar":
        return _combined("multiply", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


show_as_number(NkiScalar, lambda scalar: scalar._value)


def _add_comparison(code: str) -> None:
    def compare(self: NkiScalar, other: Any) -> Any:
        # Kernels write `x == None` for `x is None`.
        return NotImplemented if other is None else _combined(code, self, other)

    setattr(NkiScalar, f"__{code}__", renamed(compare, "comparison"))


for _code in COMPARISONS.values():
    _add_comparison(_code)


def scalar_of(value: Any, dtype: DType = int32) -> NkiScalar:
    """A scalar itself, or one that has the value of a register or an integer."""
    if isinstance(value, NkiScalar):
        return value
    if isinstance(value, RunTimeValue):
        return NkiScalar(vars(value)["_cell"])
    return NkiScalar(constant(_within(value, dtype), dtype))


def _within(value: Any, dtype: DType) -> int:
    number = integer(value, "a scalar's operand")
    if number not in _RANGES[dtype]:
        fail(f"{number} does not fit in a scalar of {dtype}")
    return number


def _combined(code: str, left: Any, right: Any) -> NkiScalar:
    scalars = [scalar_of(each) for each in (left, right) if isinstance(each, RunTimeValue)]
    dtype = scalars[0].dtype
    if scalars[-1].dtype is not dtype:
        fail(f"the scalars are {dtype} and {scalars[-1].dtype}, but must have the same type")
    if dtype is int64 and code not in _AT_64_BITS:
        fail("at 64 bits the chip can only add, subtract and multiply")
    engines = {each._engine for each in scalars} - {"unknown"}
    if len(engines) > 1:
        fail(f"the scalars are bound to different engines, {' and '.join(sorted(engines))}")
    second = scalars[-1]._value if isinstance(right, RunTimeValue) else _within(right, dtype)
    if code in ("divide", "mod") and type(second) is int and not second:
        fail("the divisor is 0")
    result_type = int32 if code in COMPARISONS.values() else dtype
    return NkiScalar(
        computed(code, scalar_of(left, dtype)._value, second, result_type), engine=min(engines, default=None)
    )


def on_every_engine(name: str, value: Any, allowed: tuple[DType, ...]) -> NkiTensor:
    """The word of a value by which the program branches."""
    scalar = scalar_of(value)
    if scalar.dtype not in allowed:
        fail(f"{name} is a scalar of {scalar.dtype}, but must be {' or '.join(allowed)}")
    if scalar._engine != "unknown":
        fail(f"{name} is bound to the {scalar._engine} engine, but every engine branches; load it with no `engine`")
    return scalar._value


def _one_element(name: str, tensor: NkiTensor) -> None:
    tensors(**{name: tensor})
    typed(tuple(_RANGES), **{name: tensor})
    if tensor.size != 1 or tensor.buffer is PSUM:
        fail(f"`{name}` must be one element of SBUF or HBM, not {tensor!r}")
    if current().is_argument(tensor):
        fail(f"`{name}` is an argument of the kernel; go through a tile, with nisa.dma_copy")


@native("`load`, `alu`, `store`")
def scalar_alu(data1: Any, data2: Any, op: Any, name: str | None = None) -> Any:
    """`data1 op data2`, on scalars and integers. Division is toward zero, and a comparison gives 0 or 1."""
    code = operator("op", op, _OPERATORS)
    if isinstance(data1, RunTimeValue) or isinstance(data2, RunTimeValue):
        return _combined(code, data1, data2)
    left = integer(data1, "`data1`")
    right = integer(data2, "`data2`")
    if code in ("divide", "mod") and not right:
        fail("the divisor is 0")
    return _WHILE_TRACING[code](left, right)


@native("`load`, `store`; a transfer from HBM")
def scalar_load(src: NkiTensor, engine: Any = None) -> NkiScalar:
    """The one element of a tensor, as a scalar."""
    _one_element("src", src)
    value = tile((1, 1), src.dtype)
    moved(value, src)
    return NkiScalar(value, engine=engine)


@native("`load`, `store`; a transfer to HBM")
def scalar_store(dst: NkiTensor, value: NkiScalar, engine: Any = None) -> None:
    """Writes a scalar to a tensor of one element."""
    _one_element("dst", dst)
    if not isinstance(value, NkiScalar):
        fail(f"`value` must be a scalar, not {value!r}; use nisa.memset for a number")
    if dst.dtype is not value.dtype:
        fail(f"`dst` is {dst.dtype} and `value` is {value.dtype}, but they must have the same type")
    writer = engine_name(engine, _SEQUENCERS)
    if value._engine not in ("unknown", writer):
        fail(f"`value` is bound to the {value._engine} engine, so `engine` must be that one")
    moved(dst, value._value)
