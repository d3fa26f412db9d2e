"""Selections and searches."""

from typing import Any

import numpy as np

from ... import isa as nisa
from ... import language as nl
from .. import _jobs
from .._arithmetic import affine_fields, operator
from .._indices import Index, Mask, boxes_of, truth, whole
from .._memory import fill_tile
from .._tensor import Tensor
from .._tracer import fail
from .._types import NUMBERS, UINT32
from ..language._math import as_predicate
from ..language.constants import fp32
from ._arithmetic import summarising, total_of

_IDLE = nisa.reduce_cmd.idle
_TESTS = {">=": nl.greater_equal, "==": nl.equal, "!=": nl.not_equal}


def affine_select(
    pred: Any, on_true_tile: Any, on_false_value: float, *, mask: Any = None, dtype: Any = None, **_hints: Any
) -> Tensor:
    """`on_true_tile` where one comparison of index tiles holds, or else a number."""
    tile = _jobs.operand("on_true_tile", on_true_tile)
    if type(pred) is not Mask:
        holds = truth(pred)

        def copy_or_fill(dst: Any, values: Any) -> None:
            nisa.tensor_copy(dst, values) if holds else fill_tile(dst, on_false_value)

        return _jobs.result(_jobs.elementwise(tile.shape, tile.dtype, dtype, mask, [tile], copy_or_fill))
    if len(pred.cases) > 1 or len(pred.cases[0]) > 1:
        fail("`pred` must be one comparison; select twice, or use nl.where")
    gap, test = pred.cases[0][0]

    def emit(dst: Any, values: Any, part: Index) -> None:
        pattern, offset, across = affine_fields(part)
        nisa.affine_select(dst, pattern, across, _jobs.in_sbuf(values), float(on_false_value), _TESTS[test], offset)

    job = _jobs.elementwise(tile.shape, tile.dtype, dtype, mask, [tile, gap.aligned(tile.shape)], emit)
    job.reaches_psum = False
    return _jobs.result(job)


def tensor_copy_predicated(
    *, src: Any, dst: Any, predicate: Any, reverse_pred: bool = False, mask: Any = None, **_hints: Any
) -> None:
    """Copies a tile or a number where `predicate` is not zero."""
    target = _jobs.operand("dst", dst)
    value = src if isinstance(src, NUMBERS) else _jobs.conformed("src", src, target.shape)

    def emit(to: Any, _kept: Any, values: Any, chosen: Any) -> None:
        chosen = _jobs.in_sbuf(chosen) if getattr(values, "buffer", None) is nl.psum else chosen
        nisa.tensor_copy_predicated(to, _jobs.as_type(values, to.dtype), as_predicate(chosen), reverse_pred)

    sources = [target, value, _jobs.conformed("predicate", predicate, target.shape)]
    job = _jobs.along_rows(target.shape, target.dtype, None, mask, sources, emit)
    if job.boxes != []:
        job.write(target)


def select_reduce(
    *,
    dst: Any,
    predicate: Any,
    on_true: Any,
    on_false: Any,
    reduce_res: Tensor | None = None,
    reduce_cmd: Any = _IDLE,
    reduce_op: Any = np.max,
    reverse_pred: bool = False,
    mask: Any = None,
    **_hints: Any,
) -> None:
    """Writes `on_true` where `predicate` is not zero, or else `on_false`; and optionally each partition's maximum."""
    target = _jobs.operand("dst", dst)
    shape = target.shape
    total = total_of(reduce_res, target, mask)

    def emit(to: Any, chosen: Any, values: Any, other: Any) -> None:
        nisa.select_reduce(to, chosen, values, other, total(), reduce_cmd, operator(reduce_op), reverse_pred)

    sources = [
        _jobs.conformed("predicate", predicate, shape),
        _jobs.conformed("on_true", on_true, shape),
        _jobs.column("on_false", on_false, shape[0]),
    ]
    _jobs.into(target, _jobs.along_rows(shape, target.dtype, None, mask, sources, emit))


def range_select(
    *,
    on_true_tile: Any,
    comp_op0: Any,
    comp_op1: Any,
    bound0: Any,
    bound1: Any,
    reduce_cmd: Any = _IDLE,
    reduce_res: Tensor | None = None,
    reduce_op: Any = np.max,
    range_start: int = 0,
    on_false_value: float = fp32.min,
    mask: Any = None,
    dtype: Any = None,
    **_hints: Any,
) -> Tensor:
    """`on_true_tile` where `range_start` plus the position passes both tests; and each partition's maximum."""
    tile = _jobs.operand("on_true_tile", on_true_tile)
    total = total_of(reduce_res, tile, mask)
    tests = operator(comp_op0), operator(comp_op1)

    def emit(dst: Any, values: Any, low: Any, high: Any) -> None:
        nisa.range_select(
            dst, values, *tests, low, high, reduce_cmd, total(), operator(reduce_op), range_start, on_false_value
        )

    sources = [tile, _jobs.column("bound0", bound0, tile.shape[0]), _jobs.column("bound1", bound1, tile.shape[0])]
    return _jobs.result(_jobs.along_rows(tile.shape, tile.dtype, dtype, mask, sources, emit))


def sequence_bounds(*, segment_ids: Any, dtype: Any = None) -> Tensor:
    """Where each element's run of equal ids starts, and one past where it ends."""
    tile = _jobs.operand("segment_ids", segment_ids)

    def write(dst: Tensor) -> None:
        ids = _jobs.in_sbuf(tile.read())
        nisa.sequence_bounds(dst.write(), ids)

    job = _jobs.Job((tile.shape[0], 2, *tile.shape[1:]), tile.dtype, dtype, [tile], None, write)
    job.converts = job.reaches_psum = job.works_in_place = False
    return _jobs.result(job)


def max8(*, src: Any, mask: Any = None, dtype: Any = None, **_hints: Any) -> Tensor:
    """The eight largest values of each partition, in descending order."""
    return summarising(src, 8, None, dtype, mask, lambda dst, values: nisa.max8(dst, _flat(values)))


def _flat(tile: Any) -> Any:
    """The searches take three dimensions in the tracer, and five here."""
    return tile if len(tile.shape) <= 3 else nl.copy(tile).reshape((tile.shape[0], -1))


def nc_find_index8(*, data: Any, vals: Any, mask: Any = None, dtype: Any = None, **_hints: Any) -> Tensor:
    """Where each of eight values first occurs."""

    def emit(dst: Any, values: Any, wanted: Any) -> None:
        nisa.nc_find_index8(dst, _flat(values), wanted)

    return summarising(data, 8, UINT32, dtype, mask, emit, _jobs.operand("vals", vals))


def nc_match_replace8(
    *, data: Any, vals: Any, imm: float, dst_idx: Any = None, mask: Any = None, dtype: Any = None, **_hints: Any
) -> Tensor:
    """`data` with the first occurrence of each of eight values replaced by `imm`."""
    tile = _jobs.operand("data", data)
    rows = (_jobs.one_box(boxes_of(mask, tile.shape), tile.shape) or whole(tile.shape))[0]

    def part(name: str, eight: Any) -> Tensor:
        eight = _jobs.operand(name, eight)
        return eight.shrunk((rows, *whole(eight.shape[1:])))

    def emit(dst: Any, values: Any) -> None:
        wanted = part("vals", vals).read()
        nisa.nc_match_replace8(
            dst, values, wanted, float(imm), None if dst_idx is None else part("dst_idx", dst_idx).write()
        )

    return _jobs.result(_jobs.along_rows(tile.shape, tile.dtype, dtype, mask, [tile], emit))
