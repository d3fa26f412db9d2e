"""The scalar engine's functions."""

from typing import Any

from .._allocate import tile
from .._dtypes import float8_e4m3fn, tfloat32, uint32
from .._errors import fail
from .._indirect_rules import check_indirect
from .._operands import (
    column,
    elementwise,
    not_typed,
    numeric,
    of_kind,
    scalar,
    source,
    target,
    total,
    widened_scalar,
    within_rank,
)
from .._status import composed, native
from .._tensor import NkiTensor
from .._trace import current, needs_generation
from .._trace import target as chip
from ._arithmetic import apply, combine, three_operands
from ._common import ARITHMETIC, NkiInstruction, accumulator_command, issue, operator, operator_name
from ._moves import memset
from ._reduce import accumulate, fold_innermost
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
_STAGES = "multiply add, multiply subtract, multiply bypass, add bypass, subtract bypass, bypass bypass".split(", ")
_FOLDS = {name: ARITHMETIC[name] for name in ("add", "maximum", "minimum", "abs_max", "abs_min")}


def activate(
    dst: NkiTensor,
    function: str,
    data: NkiTensor,
    scale: Any = 1.0,
    bias: Any = 0.0,
    command: str = "idle",
    result: NkiTensor | None = None,
) -> NkiInstruction:
    numeric(dst, data)
    fields = (
        f"function={function} scale={scalar('scale', scale, dst)} bias={scalar('bias', bias, dst, None)}"
        f" src={source(data, 3)} dst={target(dst, 3)}"
    )
    if command == "idle" and result is None:
        return issue(f"activate {fields}")
    return issue(f"activate_accumulate {fields} accumulate={command}{total('reduce_res', result, dst)}")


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
    function = operator("op", op, FUNCTIONS)
    elementwise(dst=dst, data=data)
    if reduce_op is not None:
        operator("reduce_op", reduce_op, {"add": "add"})
    not_typed((tfloat32,), bias=bias)
    check_indirect(dst, "scalar", data=data)
    if bias is not None and chip().generation == 2 and (function == "reciprocal" or not isinstance(bias, NkiTensor)):
        needs_generation(3, "a bias on nl.reciprocal" if function == "reciprocal" else "a bias that is a number")
    command = accumulator_command(reduce_cmd, _COMMANDS)
    scale = 1.0 if scale is None else scale
    bias = 0.0 if bias is None else bias
    return activate(dst, function, data, scale, bias, command, reduce_res)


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
    return activation(dst, op, data, bias, scale, reduce_op, reduce_res, commands.reset_reduce)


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
    command = accumulator_command(reduce_cmd, _COMMANDS)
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
        three_operands("scalar_tensor_tensor", values, values, ("max", 0.0, False), below, ("add", None, False))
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
    kept = trace.remembered("activate2")
    if kept is None or command in ("zero", "zero_add"):
        kept = trace.scopes[-1]["activate2"] = tile((128, 1)) if kept is None else kept
        memset(kept, {"max": -float("inf"), "abs_max": 0.0}.get(fold, float("inf")))
    if command in ("add", "zero_add"):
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
    of_kind("float", reduce_res=reduce_res)
    check_indirect(dst, "vector", src=src)
    scalar("max_value", max_value, dst)
    command = accumulator_command(reduce_cmd, "idle reduce reset_reduce load_reduce")
    if command != "load_add" and (isinstance(reduce_init, NkiTensor) or reduce_init):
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
