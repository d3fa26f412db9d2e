"""The Scalar Engine's functions."""

from typing import Any

from .. import _core
from .._core import (
    NkiInstruction,
    NkiTensor,
    accumulator_code,
    activate,
    apply,
    check_indirect,
    combine,
    elementwise,
    emit,
    floats,
    not_typed,
    numeric,
    on_gpsimd,
    scalar,
    source,
    target,
    three_operands,
    tile,
    total,
    within_rank,
)
from .._dtypes import float8_e4m3fn, tfloat32, uint8, uint32
from .._errors import fail
from .._status import native
from .._trace import needs_generation
from ._common import ARITHMETIC, command_name, engine_name, operator, operator_name, widened_scalar
from ._dynamic import DynamicView, in_rounds
from ._select import tensor_copy_predicated
from .constants import engine as engines
from .constants import reduce_cmd as commands

_SAME = "copy square sigmoid relu gelu silu tanh softplus mish erf exp sin arctan rsqrt reciprocal sign abs"
FUNCTIONS = {
    **{name: name for name in _SAME.split()},
    "log": "bounded_ln",
    "sqrt": "bounded_sqrt",
    "gelu_dx": "gelu_slope",
    "gelu_apprx_tanh": "gelu_tanh",
    "gelu_apprx_sigmoid": "gelu_sigmoid",
    "gelu_apprx_sigmoid_dx": "gelu_sigmoid_slope",
    "silu_dx": "silu_slope",
    "erf_dx": "erf_slope",
    # Its slope below zero is 0 unless `activate2` gives one.
    "prelu": "relu",
}
_COMMANDS = "idle reset reduce reset_reduce"
_SCALAR = engines.scalar
# Up to here four terms of the series of `log1p` are as exact as fp32, and from here on so is `log(1 + x)`.
_SERIES_LIMIT = 0.25
_RESET_REDUCE = commands.reset_reduce
_STAGES = "multiply add, multiply subtract, multiply bypass, add bypass, subtract bypass, bypass bypass".split(", ")
_REVERSALS = {(False, False): None, (True, False): "first", (False, True): "second", (True, True): "both"}
_FOLDS = {name: ARITHMETIC[name] for name in ("add", "maximum", "minimum", "abs_max", "abs_min")}


@native("`activate`, `read_accumulator`")
def activation(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: Any = commands.idle,
    engine: Any = _SCALAR,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = op(data * scale + bias)`, and optionally each partition's sum."""
    if reduce_op is not None and getattr(reduce_op, "__name__", "") != "add":
        operator("reduce_op", reduce_op, {"add": "add"})
    if type(dst) is DynamicView or type(data) is DynamicView:
        if _accumulates(reduce_cmd, reduce_res):
            fail("a sum is not supported where a stride or a count is a run-time value")
        return in_rounds(lambda to, values: activation(to, op, values, bias, scale, engine=engine), dst, data)
    if engine is not _SCALAR:
        _check_engine(engine, dst, data, _accumulates(reduce_cmd, reduce_res))
    if getattr(op, "__name__", "") == "log1p":
        elementwise(dst=dst, data=data)
        values = tile(data.shape, None, data._first_partition)
        activate(values, "copy", data, scale, bias)
        return activate(dst, "copy", log1p_of(values), command=command_name(reduce_cmd, _COMMANDS), result=reduce_res)
    return _core.activation(dst, op, FUNCTIONS, data, bias, scale, reduce_res, reduce_cmd)


def _accumulates(command: Any, result: NkiTensor | None) -> bool:
    return result is not None or command_name(command, _COMMANDS) != "idle"


def _check_engine(engine: Any, dst: NkiTensor, data: NkiTensor, accumulates: bool) -> None:
    """GpSimd's instruction for activations is not public, so the Scalar Engine stands in, under GpSimd's rules."""
    if engine_name(engine, "scalar gpsimd") == "gpsimd":
        needs_generation(3, "an activation on the GpSimd Engine")
        on_gpsimd(dst=dst, data=data)
        if accumulates:
            fail("only the Scalar Engine has an accumulator")


def log1p_of(x: NkiTensor) -> NkiTensor:
    """In fp32. Near 0, where `1 + x` would lose the low bits, it is the series of `2 * atanh(x / (2 + x))`."""
    needs_generation(4, "nl.log1p")
    result, ratio, square, series = (tile(x.shape, None, x._first_partition) for _ in range(4))
    activate(result, FUNCTIONS["log"], x, bias=1.0)
    apply(ratio, x, ("add", 2.0, False))
    _core.reciprocal(ratio, ratio)
    combine(ratio, ratio, x, "multiply")
    combine(square, ratio, ratio, "multiply")
    apply(series, square, ("multiply", 2 / 7, False))
    for coefficient, factor in ((2 / 5, square), (2 / 3, square), (2.0, ratio)):
        three_operands(series, series, ("add", coefficient, False), factor, ("multiply", None, False))
    is_near = tile(x.shape, uint8, x._first_partition)
    apply(is_near, x, ("abs", 0.0, False), ("lt", _SERIES_LIMIT, False))
    tensor_copy_predicated(result, series, is_near)
    return result


@native("`activate`, `read_accumulator`")
def activation_reduce(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    reduce_op: Any,
    reduce_res: NkiTensor | None,
    bias: Any = None,
    scale: Any = 1.0,
    name: str | None = None,
) -> NkiInstruction:
    """`activation`, with a sum that starts from zero."""
    return activation(dst, op, data, bias, scale, reduce_op, reduce_res, _RESET_REDUCE)


@native("`activate2`, `read_accumulator`; more for `nl.prelu` and `nl.log1p`")
def activate2(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    imm0: Any,
    imm1: Any,
    op0: Any,
    op1: Any,
    relu_param: Any = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: Any = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: Any = commands.idle,
    engine: Any = _SCALAR,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = op((data op0 imm0) op1 imm1)`, and optionally a reduction of each partition."""
    needs_generation(4)
    elementwise(dst=dst, data=data)
    _check_engine(engine, dst, data, _accumulates(reduce_cmd, reduce_res))
    function = operator("op", op, {**FUNCTIONS, "copy": "identity", "prelu": "prelu", "log1p": "log1p"})
    command = command_name(reduce_cmd, _COMMANDS)
    first, second = (operator_name(each) or "bypass" for each in (op0, op1))
    if f"{first} {second}" not in _STAGES:
        fail(f"`op0` and `op1` are {first} and {second}, but must be one of these pairs: {', '.join(_STAGES)}")
    if (reverse0 and first == "bypass") or (reverse1 and second == "bypass"):
        fail("only an operator that is set can be reversed")
    if isinstance(imm0, NkiTensor) and isinstance(imm1, NkiTensor) and imm0.dtype is not imm1.dtype:
        fail(f"`imm0` is {imm0.dtype} and `imm1` is {imm1.dtype}, but they must have the same type")
    check_indirect(dst, "scalar", data=data)
    given = {"imm0": imm0, "imm1": imm1, "relu_param": relu_param}
    imm0, imm1, slope = (widened_scalar(name, 0.0 if value is None else value, data) for name, value in given.items())
    fold = "add" if reduce_op is None else operator("reduce_op", reduce_op, _FOLDS)
    numeric(dst, data)
    if function in ("prelu", "log1p"):
        values = tile(data.shape, None, data._first_partition)
        apply(values, data, (first, imm0, reverse0), (second, imm1, reverse1))
        data = log1p_of(values) if function == "log1p" else _sloped(values, slope)
        function = "identity"
        first = second = "bypass"
        reverse0 = reverse1 = False
    return emit(
        "activate2",
        function=function,
        op0=first,
        op1=second,
        reverse=_REVERSALS[bool(reverse0), bool(reverse1)],
        accumulate=accumulator_code(command),
        fold=fold,
        scalar0=scalar("imm0", imm0, dst),
        scalar1=scalar("imm1", imm1, dst),
        src=source(data, 2),
        dst=target(dst, 2),
        total=total("reduce_res", reduce_res, dst),
    )


def _sloped(values: NkiTensor, slope: Any) -> NkiTensor:
    """PReLU, in place. None of our tables takes the instruction's parameter."""
    below = tile(values.shape, None, values._first_partition)
    apply(below, values, ("min", 0.0, False), ("multiply", slope, False))
    three_operands(values, values, ("max", 0.0, False), below, ("add", None, False))
    return values


@native("`exponential`, `read_vector_accumulator`")
def exponential(
    dst: NkiTensor,
    src: NkiTensor,
    max_value: Any = 0.0,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: Any = commands.idle,
    reduce_init: Any = 0.0,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = exp(src - max_value)`, and optionally each partition's sum."""
    needs_generation(4)
    elementwise(dst=dst, src=src)
    within_rank(4, dst=dst, src=src)
    not_typed((uint32, float8_e4m3fn), dst=dst)
    not_typed((tfloat32, float8_e4m3fn), src=src)
    floats(reduce_res=reduce_res)
    check_indirect(dst, "vector", src=src)
    command = command_name(reduce_cmd, "idle reduce reset_reduce load_reduce")
    if command != "load_reduce" and (isinstance(reduce_init, NkiTensor) or reduce_init):
        fail("`reduce_init` is only for reduce_cmd.load_reduce")
    numeric(dst, src)
    return emit(
        "exponential",
        accumulate=accumulator_code(command),
        largest=scalar("max_value", max_value, dst),
        initial=scalar("reduce_init", reduce_init, dst),
        src=source(src, 3),
        dst=target(dst, 3),
        total=total("reduce_res", reduce_res, dst),
    )
