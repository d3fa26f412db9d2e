"""Reductions and statistics."""

from typing import Any

from .. import _core
from .._core import (
    NkiInstruction,
    NkiTensor,
    accumulator_code,
    apply,
    bitwise,
    check_indirect,
    copied,
    elementwise,
    emit,
    not_typed,
    numeric,
    on_chip,
    on_gpsimd,
    same_partitions,
    scalar,
    source,
    step,
    target,
    total,
)
from .._dtypes import float32, int32, tfloat32, uint32
from .._errors import fail
from .._status import native
from ._common import ARITHMETIC, FOLDS, LOGICAL, command_name, engine_name, operator
from .constants import reduce_cmd as commands

BN_STATS_MAX = 512
_BIT_FOLDS = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_REDUCTIONS = {**FOLDS, **LOGICAL, **_BIT_FOLDS}
_ACROSS = {"add": "add", "mean": "average", "average": "average", "maximum": "max", **_BIT_FOLDS}
_FIRST_STEPS = {**ARITHMETIC, **{name: name for name in ("abs", "square", "relu", "reciprocal", "bypass")}}
_ACCUMULATIONS = {name: code for name, code in FOLDS.items() if name != "subtract"}
_COMMANDS = "reduce reset_reduce load_reduce"


@native("`reduce`, `reduce_bits`, always on the Vector Engine")
def tensor_reduce(
    dst: NkiTensor,
    op: Any,
    data: NkiTensor,
    axis: Any,
    negate: bool = False,
    keepdims: bool = False,
    name: str | None = None,
    *,
    engine: Any = None,
) -> NkiInstruction:
    """Reduces the last free dimensions."""
    if engine is not None and engine_name(engine, "unknown vector gpsimd") == "gpsimd":
        on_gpsimd(dst=dst, data=data)
        if negate:
            fail("only the Vector Engine can `negate`")
    return _core.tensor_reduce(dst, op, _REDUCTIONS, data, axis, negate)


@native("`lane_reduce`, `lane_reduce_bits`")
def tensor_partition_reduce(dst: NkiTensor, op: Any, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Reduces across partitions, into one."""
    code = operator("op", op, _ACROSS)
    on_gpsimd(dst=dst, data=data)
    if dst.shape[0] != 1 or dst._elements != data._elements:
        fail(f"`dst` is {dst.shape}, but must have one partition of {data._elements} elements")
    if code in _BIT_FOLDS.values():
        bitwise(dst=dst, data=data)
    numeric(dst, data)
    return emit("lane_reduce", op=code, src=source(data, 4), dst=target(dst, 4))


def accumulate(
    dst: NkiTensor,
    data: NkiTensor,
    first: tuple[str, Any, bool],
    fold: str,
    command: str,
    initial: Any,
    result: NkiTensor | None = None,
    **flags: Any,
) -> NkiInstruction:
    """`tensor_scalar_reduce`, by a step and the IR's name for the fold."""
    elementwise(dst=dst, data=data)
    numeric(dst, data)
    if command == "load_reduce" and initial is None:
        fail("reduce_cmd.load_reduce needs the value to load")
    initial = 0.0 if initial is None else initial
    if first[0] == "square":
        data = copied(data, float32)
        apply(data, data, first)
        first = ("multiply", 1.0, False)
    return emit(
        "tensor_scalar_reduce",
        op0=first[0],
        op1=fold,
        reverse="first" if first[2] else None,
        accumulate=accumulator_code(command),
        scalar=scalar("operand0", first[1], dst),
        initial=scalar("reduce_init", initial, dst),
        src=source(data, 3),
        dst=target(dst, 3),
        total=total("reduce_res", result, dst),
        **flags,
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
    """`dst = data op0 operand0`, and a reduction of each partition's results."""
    first = step("op0", op0, operand0, _FIRST_STEPS)
    command = command_name(reduce_cmd, _COMMANDS)
    fold = operator("reduce_op", reduce_op, _ACCUMULATIONS)
    if reduce_init is not None and command != "load_reduce":
        fail("`reduce_init` is only for reduce_cmd.load_reduce")
    if reverse0:
        fail("`reverse0` is not supported by this instruction; use nisa.tensor_scalar, then nisa.tensor_reduce")
    on_chip(dst=dst, data=data)
    check_indirect(dst, "vector", data=data)
    return accumulate(dst, data, first, fold, command, reduce_init, reduce_res, negate=bool(reduce_res_negate))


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
    first = step("op0", op0, imm0, _FIRST_STEPS)
    command = command_name(reduce_cmd, _COMMANDS)
    on_chip(dst=dst, src=src)
    not_typed((int32, uint32, tfloat32), dst=dst, src=src)
    check_indirect(dst, "vector", src=src)
    scalar("imm0", first[1], dst)
    if imm1 is not None:
        scalar("imm1", imm1, dst)
    return accumulate(dst, src, first, operator("op1", op1, FOLDS), command, imm1, running=True)


def _statistics(kind: str, dst: NkiTensor, data: NkiTensor, results: int) -> NkiInstruction:
    same_partitions(dst=dst, data=data)
    numeric(dst, data)
    if dst._elements != results:
        fail(f"`dst` is {dst.shape}, but must have {results} elements in each partition")
    return emit(kind, src=source(data, 4), dst=target(dst, 2))


@native("`batch_norm_stats2`")
def bn_stats(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Count, mean and count times variance: of the even elements, then of the odd ones."""
    on_chip(dst=dst, data=data)
    if data._elements > BN_STATS_MAX:
        fail(f"`data` has {data._elements} elements in each partition, more than {BN_STATS_MAX}")
    return _statistics("moments", dst, data, 6)


@native("`batch_norm_aggregate`")
def bn_aggr(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Mean and variance, from the results of `bn_stats`."""
    on_chip(dst=dst, data=data)
    if data._elements % 3:
        fail(f"`data` has {data._elements} elements in each partition, which is not a multiple of 3")
    return _statistics("merge_moments", dst, data, 2)
