"""Element-wise arithmetic."""

from typing import Any

from .._allocate import tile
from .._dtypes import DType, float32, int32, is_word, uint8, uint32
from .._errors import fail
from .._indirect_rules import check_indirect
from .._operands import (
    column,
    copied,
    copy,
    elementwise,
    in_line,
    is_listed,
    is_number,
    not_both_in_psum,
    not_listed,
    numeric,
    on_gpsimd,
    scalar,
    source,
    target,
)
from .._status import native
from .._tensor import NkiTensor
from .._trace import PSUM, SBUF, needs_generation
from .._trace import target as chip
from ._common import (
    ARITHMETIC,
    BITWISE,
    NkiInstruction,
    engine_name,
    issue,
    issued,
    on,
    operator,
    operator_name,
    reverse,
)
from .constants import engine as engines

_BINARY = {**ARITHMETIC, **BITWISE, "power": "pow"}
_UNARY = {name: name for name in ("abs", "square", "relu", "rsqrt", "reciprocal")}
_STEPS = {**_BINARY, **_UNARY, "bypass": "bypass"}
_BIT_CODES = frozenset(BITWISE.values())
_ON_SCALAR_ENGINE = [("multiply", "add"), ("multiply", "bypass"), ("add", "bypass")]
_EXACT = ("add", "subtract", "multiply")


def _integer_code(code: str, signed: bool) -> str | None:
    if code in _EXACT:
        return f"{code}_int"
    if code in ("eq", "ne"):
        return f"{code}_int"
    return f"{code}_{'int' if signed else 'uint'}" if code in ("max", "min", "gt", "ge", "lt", "le") else None


def require_integers(**operands: NkiTensor) -> None:
    for name, tensor in operands.items():
        if tensor.dtype._kind != "int":
            fail(f"bitwise operators take integer types, but `{name}` is {tensor.dtype}; use .view() for its bits")


def combine(dst: NkiTensor, a: NkiTensor, b: NkiTensor, code: str, engine: str = "unknown") -> NkiInstruction:
    """`tensor_tensor` by the IR's name for the operator."""
    if code in _BIT_CODES:
        require_integers(dst=dst, data1=a, data2=b)
        engine = "vector"
    elif is_word(a.dtype) and is_word(b.dtype) and is_word(dst.dtype) and engine != "vector":
        exact = _integer_code(code, signed=a.dtype is int32 or b.dtype is int32)
        if exact and PSUM not in (dst.buffer, a.buffer, b.buffer):
            if code not in _EXACT and chip().generation == 2:
                from ._integers import compare

                return compare(dst, a, b, code)
            code = exact
            engine = "gpsimd"
    else:
        numeric(dst, a, b)
    b = in_line(a, b)
    where = "" if code == "pow" else on(engine)
    return issue(f"tensor_tensor op={code} a={source(a, 3)} b={source(b, 3)} dst={target(dst, 3)}{where}")


@native("`tensor_tensor`, `tensor_tensor_bits`")
def tensor_tensor(
    dst: NkiTensor, data1: NkiTensor, data2: NkiTensor, op: Any, engine: Any = engines.unknown, name: str | None = None
) -> NkiInstruction:
    """`dst = data1 op data2`. On 32-bit integers in SBUF it is exact; otherwise it computes in fp32."""
    code = operator("op", op, _BINARY)
    engine = engine_name(engine, "unknown vector gpsimd")
    elementwise(dst=dst, data1=data1, data2=data2)
    not_both_in_psum(data1=data1, data2=data2)
    not_listed(data2=data2)
    check_indirect(dst, engine, data1=data1)
    if code == "pow" and engine == "vector":
        fail("nl.power runs only on the GpSimd engine")
    if code == "pow" or engine == "gpsimd":
        on_gpsimd(dst=dst, data1=data1, data2=data2)
    return combine(dst, data1, data2, code, engine)


Step = tuple[str, Any, bool]
"""The IR's name for an operator, its operand, and whether the operand is on the left."""
_NO_STEP: Step = ("bypass", 0, False)


def step(name: str, op: Any, operand: Any, flipped: bool, table: dict[str, str] = _STEPS) -> Step:
    code = operator(name, op, table)
    if code in ("square", "relu"):
        needs_generation(4, f"nl.{code} as `{name}`")
    if code not in _UNARY and code not in ("not", "bypass"):
        return code, operand, flipped
    if code in _UNARY and operand is not None and not (is_number(operand) and operand == 0):
        fail(f"nl.{code} takes no operand, so that of `{name}` must be None or 0")
    return {"reciprocal": ("divide", 1.0, True), "relu": ("max", 0.0, False)}.get(code, (code, 0, False))


def _is_exact(dst: NkiTensor, data: NkiTensor, steps: list[Step]) -> bool:
    """Whether it is address arithmetic, the only kind with a scalar that the vendor's compiler keeps out of fp32.

    The three forms are those of GrigoryEvko/crucible-notes, on `tensor_scalar_addr`.
    """
    codes = [code for code, _, _ in steps]
    scales = data.dtype is int32 and dst.dtype is int32 and codes in (["multiply"], ["multiply", "add"])
    checks_range = data.dtype is uint32 and dst.dtype is uint8 and codes == ["subtract", "lt"]
    in_sbuf = dst.buffer is SBUF and data.buffer is SBUF
    return (scales or checks_range) and in_sbuf and all(_is_word_value(value) for _, value, _ in steps)


def _is_word_value(value: Any) -> bool:
    return is_number(value) and not isinstance(value, float) and -(2**31) <= value < 2**32 and value == int(value)


def apply(dst: NkiTensor, data: NkiTensor, first: Step, second: Step = _NO_STEP, engine: str = "unknown") -> Any:
    """`tensor_scalar` by the IR's names for the operators."""
    if first[0] == "bypass":
        first, second = second, first
    steps = [each for each in (first, second) if each[0] != "bypass"]
    codes = [first[0], second[0]]
    dtype = float32
    if any(code in _BIT_CODES for code in codes):
        if not all(code in _BIT_CODES for code, _, _ in steps):
            fail("`op0` and `op1` must both be bitwise, or both arithmetic")
        require_integers(dst=dst, data=data)
        if data.dtype.itemsize < 4 and any(isinstance(value, NkiTensor) for _, value, _ in steps):
            data = copied(data, int32 if data.dtype.startswith("int") else uint32)
        dtype = uint32
        engine = "vector"
    elif engine in ("unknown", "gpsimd") and _is_exact(dst, data, steps):
        return apply_exactly(dst, data, first, second) if dst.dtype is int32 else _check_range(dst, data, first, second)
    else:
        numeric(dst, data)
    return _issue_steps(dst, data, first, second, dtype, engine)


def apply_exactly(dst: NkiTensor, data: NkiTensor, first: Step, second: Step = _NO_STEP) -> NkiInstruction:
    """Adds, subtracts and multiplies 32-bit integers, which wrap."""
    first, second = (
        (code if code == "bypass" else f"{code}_int", value, flipped) for code, value, flipped in (first, second)
    )
    return _issue_steps(dst, data, first, second, int32, "gpsimd")


def _check_range(dst: NkiTensor, addresses: NkiTensor, subtraction: Step, comparison: Step) -> NkiInstruction:
    offsets = tile(addresses.shape, uint32)
    sizes = tile(addresses.shape, uint32)
    apply_exactly(offsets, addresses, subtraction)
    _, size, flipped = comparison
    apply_exactly(sizes, offsets, ("multiply", 0, False), ("add", size, False))
    combine(offsets, offsets, sizes, "gt" if flipped else "lt")
    copy(dst, offsets)
    return issued()


def _issue_steps(
    dst: NkiTensor, data: NkiTensor, first: Step, second: Step, dtype: DType, engine: str
) -> NkiInstruction:
    """`dtype` is that of the steps' operands."""
    scalars = f"scalar0={scalar('operand0', first[1], dst, dtype)} scalar1={scalar('operand1', second[1], dst, dtype)}"
    return issue(
        f"tensor_scalar op0={first[0]} op1={second[0]} reverse={reverse(first[2], second[2])} {scalars}"
        f" src={source(data, 3)} dst={target(dst, 3)}{on(engine)}"
    )


@native("`tensor_scalar`, `tensor_scalar_bits`; `activate` on the scalar engine")
def tensor_scalar(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    engine: Any = engines.unknown,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = (data op0 operand0) op1 operand1`, in fp32. Each operand is a number, or one for each partition."""
    engine = engine_name(engine, "unknown vector scalar gpsimd")
    elementwise(dst=dst, data=data)
    if op1 is None and operand1 is not None:
        fail("`operand1` must be None where there is no `op1`")
    first = step("op0", op0, operand0, reverse0)
    second = _NO_STEP if op1 is None else step("op1", op1, operand1, reverse1)
    codes = (first[0], second[0])
    if engine not in ("unknown", "vector") and first[0] in _BIT_CODES:
        fail("bitwise operators run only on the vector engine")
    for number, (code, operand, _) in enumerate((first, second)):
        if code not in _BIT_CODES and isinstance(operand, NkiTensor) and operand.dtype is not float32:
            fail(f"`operand{number}` is {operand.dtype}, but an arithmetic operator's operand must be float32")
    check_indirect(dst, engine, data=data)
    steps = [each for each in (first, second) if each[0] != "bypass"]
    only_gpsimd = "pow" in codes or "rsqrt" in codes
    if (
        (is_listed(dst) or is_listed(data))
        and steps
        and engine in ("unknown", "gpsimd")
        and _is_exact(dst, data, steps)
    ):
        fail("exact arithmetic on 32-bit integers cannot use `.indirect()`; choose the vector engine for fp32")
    if only_gpsimd and engine in ("vector", "scalar"):
        fail("nl.rsqrt and nl.power run only on the GpSimd engine; nisa.activation has an rsqrt too")
    if engine == "gpsimd" and not only_gpsimd and not _is_exact(dst, data, steps):
        fail("the GpSimd engine can be chosen only for nl.rsqrt, nl.power and the exact `int32 * number + number`")
    if only_gpsimd or engine == "gpsimd":
        on_gpsimd(dst=dst, data=data)
        engine = "gpsimd"
    elif engine == "scalar" and codes in _ON_SCALAR_ENGINE:
        from ._activation import activate

        for number, (_, operand, _) in enumerate(steps):
            if isinstance(operand, NkiTensor):
                column(f"operand{number}", operand, dst)
        scale, bias = (first[1], second[1]) if first[0] == "multiply" else (1.0, first[1])
        return activate(dst, "copy", data, scale, bias)
    elif engine == "scalar":
        needs_generation(4, f"nl.{operator_name(op0)} in this form on the scalar engine")
        engine = "vector"
    return apply(dst, data, first, second, engine)


def three_operands(kind: str, dst: NkiTensor, a: NkiTensor, first: Step, b: NkiTensor, second: Step) -> NkiInstruction:
    numeric(dst, a, b)
    b = in_line(a, b)
    return issue(
        f"{kind} op0={first[0]} op1={second[0]} reverse={reverse(first[2], second[2])}"
        f" scalar={scalar('initial' if kind == 'scan' else 'operand0', first[1], dst, None)}"
        f" a={source(a, 2)} b={source(b, 2)} dst={target(dst, 2)}"
    )


@native("`scalar_tensor_tensor`")
def scalar_tensor_tensor(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: NkiTensor,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = (data op0 operand0) op1 operand1`, where only `operand1` is a whole tile."""
    elementwise(dst=dst, data=data, operand1=operand1)
    not_both_in_psum(data=data, operand1=operand1)
    first = step("op0", op0, operand0, reverse0, ARITHMETIC)
    second = step("op1", op1, None, reverse1, ARITHMETIC)
    return three_operands("scalar_tensor_tensor", dst, data, first, operand1, second)


@native("`scan`")
def tensor_tensor_scan(
    dst: NkiTensor,
    data0: NkiTensor,
    data1: NkiTensor,
    initial: Any,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """`dst[n] = (data0[n] op0 dst[n - 1]) op1 data1[n]`, starting from `initial`."""
    elementwise(dst=dst, data0=data0, data1=data1)
    not_both_in_psum(data0=data0, data1=data1)
    first = step("op0", op0, initial, reverse0, ARITHMETIC)
    second = step("op1", op1, None, reverse1, ARITHMETIC)
    return three_operands("scan", dst, data0, first, data1, second)


@native("`reciprocal`")
def reciprocal(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """`dst = 1 / data`."""
    elementwise(dst=dst, data=data)
    numeric(dst, data)
    return issue(f"reciprocal src={source(data, 4)} dst={target(dst, 4)}")
