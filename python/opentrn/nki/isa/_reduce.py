"""Reductions and statistics."""

from math import prod
from typing import Any

from .._dtypes import float32, int32, tfloat32, uint32
from .._errors import fail
from .._indirect_rules import check_indirect
from .._layout import integer, merged
from .._operands import (
    copied,
    elements,
    elementwise,
    fits,
    not_typed,
    numeric,
    on_chip,
    on_gpsimd,
    same_partitions,
    scalar,
    source,
    spell,
    target,
    total,
)
from .._status import native
from .._tensor import NkiTensor
from ._arithmetic import Step, apply, require_integers, step
from ._common import ARITHMETIC, FOLDS, LOGICAL, NkiInstruction, accumulator_command, flag, issue, operator, reverse
from .constants import reduce_cmd as commands

BN_STATS_MAX = 512
_BIT_FOLDS = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_REDUCTIONS = {**FOLDS, **LOGICAL, **_BIT_FOLDS}
_ACROSS = {"add": "add", "average": "average", "maximum": "max", "bitwise_or": "or", "bitwise_and": "and"}
_FIRST_STEPS = {**ARITHMETIC, **{name: name for name in ("abs", "square", "relu", "reciprocal", "bypass")}}
_COMMANDS = "reduce reset_reduce load_reduce"


def reduced_dimensions(data: NkiTensor, axis: Any) -> int:
    """How many of the last dimensions `axis` names."""
    given = [integer(each, "an axis") for each in (axis if isinstance(axis, tuple | list | range) else [axis])]
    axes = sorted(each + data.ndim if each < 0 else each for each in given)
    if 0 in axes:
        fail("axis 0 runs over partitions, and cannot be reduced; transpose, or use nisa.tensor_partition_reduce")
    if not axes or axes != list(range(data.ndim - len(axes), data.ndim)):
        fail(f"`axis` is {axis}, but must name the last dimensions of shape {data.shape}")
    if len(axes) > 4:
        fail(f"`axis` is {axis}, but at most four dimensions can be reduced")
    return len(axes)


def fold_innermost(dst: NkiTensor, data: NkiTensor, code: str, count: int, negate: bool = False) -> NkiInstruction:
    loops = list(zip(data.shape, data._steps, strict=True))
    split = data.ndim - count
    kept = merged(loops[1:split])
    folded = merged(loops[split:]) or [(1, 1)]
    if data._indirection is not None or not fits(kept + folded, 4):
        if data._indirection is None and data.is_contiguous():
            fail(f"one instruction cannot count the elements of shape {data.shape}; reduce it in parts")
        return fold_innermost(dst, copied(data), code, count, negate)
    fields = f"op={code} dims={len(folded)} negate={flag(negate)}"
    return issue(f"reduce {fields} src={spell(data, kept + folded)} dst={target(dst, 4)}")


@native("`reduce`, `reduce_bits`")
def tensor_reduce(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    axis: Any,
    negate: bool = False,
    keepdims: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """Reduces the last free dimensions."""
    code = operator("op", op, _REDUCTIONS)
    on_chip(dst=dst, data=data)
    same_partitions(dst=dst, data=data)
    check_indirect(dst, "vector", data=data)
    count = reduced_dimensions(data, axis)
    if (results := prod(data.shape[1:-count])) != elements(dst):
        fail(f"reducing {data.shape} over {axis} leaves {results} elements in a partition, but `dst` is {dst.shape}")
    if code in _BIT_FOLDS.values():
        require_integers(dst=dst, data=data)
        if negate:
            fail("`negate` is only for arithmetic operators")
    numeric(dst, data)
    return fold_innermost(dst, data, code, count, negate)


@native("`lane_reduce`, `lane_reduce_bits`")
def tensor_partition_reduce(dst: NkiTensor, op: Any, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Reduces across partitions, into one."""
    code = operator("op", op, _ACROSS)
    on_gpsimd(dst=dst, data=data)
    if dst.shape[0] != 1 or elements(dst) != elements(data):
        fail(f"`dst` is {dst.shape}, but must have one partition of {elements(data)} elements")
    if code in ("or", "and"):
        require_integers(dst=dst, data=data)
    numeric(dst, data)
    return issue(f"lane_reduce op={code} src={source(data, 4)} dst={target(dst, 4)}")


def accumulate(
    dst: NkiTensor,
    data: NkiTensor,
    first: Step,
    fold: str,
    command: str,
    initial: Any,
    result: NkiTensor | None = None,
    more: str = "",
) -> NkiInstruction:
    elementwise(dst=dst, data=data)
    numeric(dst, data)
    if command == "load_add" and initial is None:
        fail("reduce_cmd.load_reduce needs the value to load")
    initial = 0.0 if initial is None else initial
    if first[0] == "square":
        data = copied(data, float32)
        apply(data, data, first)
        first = ("multiply", 1.0, False)
    return issue(
        f"tensor_scalar_reduce op0={first[0]} op1={fold} reverse={reverse(first[2])} accumulate={command}{more}"
        f" scalar={scalar('operand0', first[1], dst)} initial={scalar('reduce_init', initial, dst)}"
        f" src={source(data, 3)} dst={target(dst, 3)}{total('reduce_res', result, dst)}"
    )


@native("`tensor_scalar_reduce`, `read_vector_accumulator`")
def tensor_scalar_reduce(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Any,
    operand0: Any,
    reduce_op: Any,
    reduce_res: NkiTensor | None = None,
    reverse0: bool = False,
    reduce_cmd: Any = commands.reset_reduce,
    reduce_init: Any = None,
    reduce_res_negate: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = data op0 operand0`, and a fold of each partition's results."""
    first = step("op0", op0, operand0, reverse0, _FIRST_STEPS)
    command = accumulator_command(reduce_cmd, _COMMANDS)
    fold = operator("reduce_op", reduce_op, {name: code for name, code in FOLDS.items() if name != "subtract"})
    if reduce_init is not None and command != "load_add":
        fail("`reduce_init` is only for reduce_cmd.load_reduce")
    if reverse0:
        fail("`reverse0` is not supported by this instruction; use nisa.tensor_scalar, then nisa.tensor_reduce")
    on_chip(dst=dst, data=data)
    check_indirect(dst, "vector", data=data)
    return accumulate(dst, data, first, fold, command, reduce_init, reduce_res, f" negate={flag(reduce_res_negate)}")


@native("`tensor_scalar_cumulative`")
def tensor_scalar_cumulative(
    dst: NkiTensor,
    src: NkiTensor,
    op0: Any,
    op1: Any,
    imm0: Any,
    imm1: Any = None,
    reduce_cmd: Any = commands.reset_reduce,
    name: str | None = None,
) -> NkiInstruction:
    """`dst[n] = (src[n] op0 imm0) op1 dst[n - 1]`."""
    first = step("op0", op0, imm0, False, _FIRST_STEPS)
    command = accumulator_command(reduce_cmd, _COMMANDS)
    on_chip(dst=dst, src=src)
    not_typed((int32, uint32, tfloat32), dst=dst, src=src)
    check_indirect(dst, "vector", src=src)
    scalar("imm0", first[1], dst)
    if imm1 is not None:
        scalar("imm1", imm1, dst)
    return accumulate(dst, src, first, operator("op1", op1, FOLDS), command, imm1, more=" running=true")


def _statistics(kind: str, dst: NkiTensor, data: NkiTensor, results: int) -> NkiInstruction:
    same_partitions(dst=dst, data=data)
    numeric(dst, data)
    if elements(dst) != results:
        fail(f"`dst` is {dst.shape}, but must have {results} elements in each partition")
    return issue(f"{kind} src={source(data, 4)} dst={target(dst, 2)}")


@native("`batch_norm_stats2`")
def bn_stats(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Count, mean and count times variance: of the even elements, then of the odd ones."""
    on_chip(dst=dst, data=data)
    if elements(data) > BN_STATS_MAX:
        fail(f"`data` has {elements(data)} elements in each partition, more than {BN_STATS_MAX}")
    return _statistics("moments", dst, data, 6)


@native("`batch_norm_aggregate`")
def bn_aggr(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Mean and variance, from the results of `bn_stats`."""
    on_chip(dst=dst, data=data)
    if elements(data) % 3:
        fail(f"`data` has {elements(data)} elements in each partition, which is not a multiple of 3")
    return _statistics("merge_moments", dst, data, 2)
