"""Ramps, masks and selections."""

from math import prod
from typing import Any

import numpy as np

from .._core import (
    MOST_COUNT,
    NkiInstruction,
    NkiTensor,
    accumulator_code,
    apply,
    as_loops,
    assign,
    check_indirect,
    combine,
    copy,
    countable,
    elementwise,
    emit,
    float_bits,
    floats,
    not_both_in_psum,
    not_listed,
    not_typed,
    numeric,
    on_gpsimd,
    same_dtype,
    scalar,
    source,
    sources,
    target,
    tile,
    total,
    typed,
    walk,
)
from .._dtypes import float32, int8, int16, int32, is_word, tfloat32, uint8, uint16, uint32
from .._errors import fail
from .._numbers import integer, is_number
from .._status import native
from .._trace import needs_generation
from ._common import COMPARISONS, command_name, operator, widened_scalar
from .constants import reduce_cmd as commands

FP32_MIN = -3.4028234663852886e38
_ONLY_MAX = {"maximum": "max"}
_RANGE_TESTS = {name: code for name, code in COMPARISONS.items() if code != "ne"}
_COMMANDS = "idle reduce reset_reduce"


def _ramp(pattern: Any, dst: NkiTensor) -> list[tuple[int, int]]:
    """As `(count, step)` pairs."""
    loops = as_loops(pattern)
    if len(loops) > 4:
        fail(f"`pattern` can have at most four [step, count] pairs, not {len(loops)}")
    if (count := prod(count for count, _ in loops)) != dst._elements:
        fail(f"`pattern` has {count} elements, but each partition of `dst` has {dst._elements}")
    return loops


def _affine(loops: list[tuple[int, int]], offset: Any, channel_multiplier: Any, sign: int = 1) -> dict[str, Any]:
    base = sign * integer(offset, "`offset`")
    step = sign * integer(channel_multiplier, "`channel_multiplier`")
    if not (-(2**31) <= base < 2**31 and -(2**31) <= step < 2**31):
        fail("`offset` and `channel_multiplier` must fit int32")
    return {"base": base, "partition_step": step, "ramp": [(count, sign * each) for count, each in loops]}


@native("`iota`; a step past 16 bits adds `address_arithmetic`")
def iota(
    dst: NkiTensor, pattern: Any, offset: int = 0, channel_multiplier: int = 0, name: str | None = None
) -> NkiInstruction:
    """Each element is `offset + partition * channel_multiplier`, plus its position in `pattern`."""
    on_gpsimd(dst=dst)
    numeric(dst)
    loops = _ramp(pattern, dst)
    if (ramp := countable(loops)) is not None:
        return emit("iota", **_affine(ramp, offset, channel_multiplier), dst=target(dst, 4))
    loops = [(count, step) for count, step in loops if count > 1]
    if any(count > MOST_COUNT or abs(step) >= 2**31 for count, step in loops):
        fail("a count of `pattern` must fit 16 bits, and a step int32")
    values = tile(dst.shape, int32)
    part = tile(dst.shape, int32)
    iota(values, [[0, count] for count, _ in loops], offset, channel_multiplier)
    for position, (_, step) in enumerate(loops):
        iota(part, [[int(n == position), count] for n, (count, _) in enumerate(loops)])
        emit("integer_affine", scale=step, src=source(part, 2), dst=target(part, 2))
        combine(values, values, part, "add")
    return copy(dst, values._as(dst.dtype) if is_word(dst.dtype) else values)


@native("`affine_select`")
def affine_select(
    dst: NkiTensor,
    pattern: Any,
    channel_multiplier: int,
    on_true_tile: NkiTensor,
    on_false_value: float,
    cmp_op: Any = None,
    offset: int = 0,
    name: str | None = None,
) -> NkiInstruction:
    """`on_true_tile` where the value that `iota` would give passes `cmp_op` (by default `nl.equal`) against zero."""
    if isinstance(on_false_value, NkiTensor) and not isinstance(on_true_tile, NkiTensor):
        # NKI 0.2 has `offset` third, which moves each later argument by one.
        test = offset if callable(offset) else np.equal
        return affine_select(dst, pattern, on_true_tile, on_false_value, cmp_op, test, channel_multiplier)
    on_gpsimd(dst=dst, on_true_tile=on_true_tile)
    elementwise(dst=dst, on_true_tile=on_true_tile)
    numeric(dst, on_true_tile)
    ramp = countable(_ramp(pattern, dst))
    test = "eq" if cmp_op is None else operator("cmp_op", cmp_op, COMPARISONS)
    if ramp is None:
        fail("the steps and counts of `pattern` must fit 16 bits")
    test, sign = {"lt": ("gt", -1), "le": ("ge", -1)}.get(test, (test, 1))
    fields = _affine(ramp, offset, channel_multiplier, sign)
    fill = float_bits(on_false_value)
    return emit("affine_select", **fields, test=test, fill=fill, src=source(on_true_tile, 2), dst=target(dst, 2))


@native("`copy_predicated`")
def tensor_copy_predicated(
    dst: NkiTensor, src: Any, predicate: NkiTensor, reverse_pred: bool = False, name: str | None = None
) -> NkiInstruction:
    """Copies a tile or a number where `predicate` is not zero."""
    elementwise(dst=dst, predicate=predicate)
    typed((uint8, uint16, uint32), predicate=predicate)
    check_indirect(dst, "vector", predicate=predicate)
    if is_number(src):
        src, value = tile((dst.shape[0], 1), dst.dtype, predicate._first_partition), src
        assign(src, value)
        src = src.broadcast(1, dst._elements)
    elementwise(dst=dst, src=src)
    same_dtype(dst=dst, src=src)
    not_listed(src=src)
    not_both_in_psum(src=src, predicate=predicate)
    if reverse_pred:
        predicate, given = tile(predicate.shape, uint8, src._first_partition), predicate
        apply(predicate, given, ("eq", 0.0, False))
    values, choices = sources(src, predicate, 3)
    return emit("copy_predicated", src=values, predicate=choices, dst=target(dst, 3, keeps=True))


@native("`select_reduce`, `read_vector_accumulator`")
def select_reduce(
    dst: NkiTensor,
    predicate: NkiTensor,
    on_true: NkiTensor,
    on_false: Any,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: Any = commands.idle,
    reduce_op: Any = None,
    reverse_pred: bool = False,
    name: str | None = None,
) -> NkiInstruction:
    """`on_true` where `predicate` is not zero, or else `on_false`; and optionally each partition's maximum."""
    elementwise(dst=dst, predicate=predicate, on_true=on_true)
    not_both_in_psum(predicate=predicate, on_true=on_true)
    typed((int8, uint8, int16, uint16), predicate=predicate)
    numeric(dst, on_true)
    not_typed((tfloat32, int32, uint32), on_true=on_true)
    if reduce_op is not None:
        operator("reduce_op", reduce_op, _ONLY_MAX)
    floats(reduce_res=reduce_res)
    command = command_name(reduce_cmd, _COMMANDS)
    other = scalar("on_false", widened_scalar("on_false", on_false, dst), dst)
    values, choices = sources(on_true, predicate, 2)
    return emit(
        "select_reduce",
        reverse=bool(reverse_pred),
        accumulate=accumulator_code(command),
        other=other,
        src=values,
        predicate=choices,
        dst=target(dst, 2),
        total=total("reduce_res", reduce_res, dst),
    )


@native("`range_select`, `read_vector_accumulator`")
def range_select(
    dst: NkiTensor,
    on_true_tile: NkiTensor,
    comp_op0: Any,
    comp_op1: Any,
    bound0: NkiTensor,
    bound1: NkiTensor,
    reduce_cmd: Any = commands.reset_reduce,
    reduce_res: NkiTensor | None = None,
    reduce_op: Any = None,
    range_start: int = 0,
    on_false_value: float = FP32_MIN,
    name: str | None = None,
) -> NkiInstruction:
    """`on_true_tile` where `range_start` plus the position passes both tests; and each partition's maximum."""
    needs_generation(3)
    elementwise(dst=dst, on_true_tile=on_true_tile)
    numeric(dst, on_true_tile)
    floats(on_true_tile=on_true_tile)
    if is_number(bound0) or is_number(bound1):
        fail("`bound0` and `bound1` must be tiles with one element in each partition, not numbers")
    if reduce_op is not None:
        operator("reduce_op", reduce_op, _ONLY_MAX)
    if float_bits(on_false_value) != float_bits(FP32_MIN):
        fail(f"`on_false_value` must be the lowest fp32 value, {FP32_MIN:.7e}")
    if not -(2**24) <= integer(range_start, "`range_start`") <= 2**24 - dst._elements:
        fail("`range_start` plus the position must stay within 2**24")
    return emit(
        "range_select",
        base=float_bits(range_start),
        fill=float_bits(FP32_MIN),
        test0=operator("comp_op0", comp_op0, _RANGE_TESTS),
        test1=operator("comp_op1", comp_op1, _RANGE_TESTS),
        accumulate=accumulator_code(command_name(reduce_cmd, _COMMANDS)),
        bound0=scalar("bound0", bound0, dst),
        bound1=scalar("bound1", bound1, dst),
        src=source(on_true_tile, 2),
        dst=target(dst, 2),
        total=total("reduce_res", reduce_res, dst),
    )


@native("`sequence_bounds`")
def sequence_bounds(dst: NkiTensor, segment_ids: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Where each element's run of equal ids starts, and one past where it ends. Id 0 gets `n` and -1."""
    needs_generation(3)
    on_gpsimd(dst=dst, segment_ids=segment_ids)
    typed((float32, int32), dst=dst, segment_ids=segment_ids)
    n = segment_ids._elements
    if segment_ids.shape[0] != 1 or dst.shape[0] != 1 or dst._elements != 2 * n:
        fail(f"`segment_ids` must be (1, n) and `dst` (1, 2, n), not {segment_ids.shape} and {dst.shape}")
    if n > MOST_COUNT:
        fail(f"`segment_ids` has {n} elements, but the instruction counts at most {MOST_COUNT}")
    bounds = dst if dst.is_contiguous() and not dst.is_indirect() else tile(dst.shape, dst.dtype)
    issue = emit("sequence_bounds", src=source(segment_ids, 3), dst=walk(bounds, [(2, n), (n, 1)]))
    return issue if bounds is dst else copy(dst, bounds)
