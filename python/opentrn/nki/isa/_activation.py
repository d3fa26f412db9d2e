"""The scalar engine's functions."""

from typing import Any

from .. import _core
from .._core import (
    PARTITIONS,
    NkiInstruction,
    NkiTensor,
    activate,
    apply,
    check_indirect,
    column,
    combine,
    elementwise,
    floats,
    fold_innermost,
    not_typed,
    scalar,
    three_operands,
    tile,
    within_rank,
)
from .._dtypes import float8_e4m3fn, float32, tfloat32, uint32
from .._errors import fail
from .._status import composed, native
from .._trace import current, needs_generation
from ._common import ARITHMETIC, command_name, operator, operator_name, widened_scalar
from ._moves import memset
from ._reduce import accumulate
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
_RESET_REDUCE = commands.reset_reduce
_STAGES = "multiply add, multiply subtract, multiply bypass, add bypass, subtract bypass, bypass bypass".split(", ")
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
    name: str | None = None,
) -> NkiInstruction:
    """`dst = op(data * scale + bias)`, and optionally each partition's sum."""
    if reduce_op is not None and getattr(reduce_op, "__name__", "") != "add":
        operator("reduce_op", reduce_op, {"add": "add"})
    return _core.activation(dst, op, FUNCTIONS, data, bias, scale, reduce_res, reduce_cmd)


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


@composed("`tensor_scalar`, then `activate`; `reduce` for folds other than the sum")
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
    name: str | None = None,
) -> NkiInstruction:
    """`dst = op((data op0 imm0) op1 imm1)`, and optionally a fold of each partition."""
    needs_generation(4)
    elementwise(dst=dst, data=data)
    function = operator("op", op, FUNCTIONS)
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
    values = tile(data.shape)
    apply(values, data, (first, imm0, reverse0), (second, imm1, reverse1))
    if operator_name(op) == "prelu":
        below = tile(data.shape)
        apply(below, values, ("min", 0.0, False), ("multiply", slope, False))
        three_operands(values, values, ("max", 0.0, False), below, ("add", None, False))
        function = "copy"
    fold = "add" if reduce_op is None else operator("reduce_op", reduce_op, _FOLDS)
    if fold == "add":
        return activate(dst, function, values, command=command, result=reduce_res)
    activate(values, function, values)
    _fold_in_a_tile(values, fold, command, reduce_res)
    return activate(dst, "copy", values)


def _fold_in_a_tile(values: NkiTensor, fold: str, command: str, result: NkiTensor | None) -> None:
    """The accumulator of `activate` can only add, so a tile stands in for it."""
    trace = current()
    rows = values.shape[0]
    kept = trace.remembered("activate2", float32)
    is_new = kept is None
    if kept is None:
        trace.remember("activate2", kept := tile((PARTITIONS, 1)))
    if is_new or command in ("reset", "reset_reduce"):
        memset(kept, {"max": -float("inf"), "abs_max": 0.0}.get(fold, float("inf")))
    if command in ("reduce", "reset_reduce"):
        part = tile((rows, 1))
        fold_innermost(part, values, fold, values.ndim - 1)
        combine(kept[:rows], kept[:rows], part, fold)
    if result is not None:
        column("reduce_res", result, values)
        activate(result, "copy", kept[:rows])


@composed("`activate`, then `tensor_scalar_reduce` for the sum")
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
    scalar("max_value", max_value, dst)
    command = command_name(reduce_cmd, "idle reduce reset_reduce load_reduce")
    if command != "load_reduce" and (isinstance(reduce_init, NkiTensor) or reduce_init):
        fail("`reduce_init` is only for reduce_cmd.load_reduce")
    if isinstance(max_value, NkiTensor):
        bias = tile(max_value.shape)
        apply(bias, max_value, ("multiply", -1.0, False))
    else:
        bias = -max_value
    if reduce_res is not None:
        column("reduce_res", reduce_res, dst)
    if command == "idle":
        return activate(dst, "exp", src, bias=bias)
    values = tile(src.shape)
    activate(values, "exp", src, bias=bias)
    return accumulate(dst, values, ("multiply", 1.0, False), "add", command, reduce_init, reduce_res)
