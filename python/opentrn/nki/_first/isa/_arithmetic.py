"""Arithmetic, activation functions and reductions."""

from collections.abc import Callable
from typing import Any

from ... import isa as nisa
from ... import language as nl
from .. import _arithmetic, _broadcasts, _jobs
from .._arithmetic import BITWISE, UNKNOWN, name_of, operator, scalar_step
from .._indices import Boxes, boxes_of, whole
from .._tensor import Tensor
from .._tracer import fail
from .._types import NUMBERS, is_integer, promoted
from ..language._math import dropping

_IDLE = nisa.reduce_cmd.idle


def total_of(reduce_res: Any, data: Tensor, mask: Any) -> Callable[[], Any]:
    """Gives the tracer's tile for `reduce_res`, in the partitions that the mask leaves, when the time comes."""
    if reduce_res is None:
        return lambda: None
    if type(reduce_res) is not Tensor:
        fail(f"`reduce_res` must be a tile, not {reduce_res!r}")
    tile = _jobs.column("reduce_res", reduce_res, data.shape[0])
    box = _jobs.one_box(boxes_of(mask, data.shape), data.shape)
    return (tile if mask is None or box is None else tile.shrunk(box)).write


def activation(
    op: Any,
    data: Any,
    *,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: Tensor | None = None,
    reduce_cmd: Any = _IDLE,
    mask: Any = None,
    dtype: Any = None,
    **_hints: Any,
) -> Tensor:
    """`op(data * scale + bias)`, and optionally each partition's sum."""
    tile = _jobs.operand("data", data)
    rows = tile.shape[0]
    sources = [tile, _jobs.column("bias", bias, rows), _jobs.column("scale", scale, rows)]
    if type(bias) is Tensor and is_integer(bias.dtype):
        fail(f"`bias` is {bias.dtype}, but must have a float type")
    total = total_of(reduce_res, tile, mask)

    def emit(dst: Any, values: Any, shift: Any, factor: Any) -> None:
        if isinstance(shift, NUMBERS) and nisa.get_nc_version() < nisa.nc_version.gen3:
            shift = nl.full((dst.shape[0], 1), shift, nl.float32) if shift else None
        factor = _jobs.as_type(factor, nl.float32)
        nisa.activation(dst, operator(op), values, shift, factor, operator(reduce_op), total(), reduce_cmd or _IDLE)

    kind = _jobs.elementwise if reduce_res is None and reduce_cmd is _IDLE else _jobs.along_rows
    return _jobs.result(kind(tile.shape, tile.dtype, dtype, mask, sources, emit))


def activation_reduce(op: Any, data: Any, *, reduce_op: Any, reduce_res: Tensor, **others: Any) -> Tensor:
    """`activation`, with a sum that starts from zero."""
    command = nisa.reduce_cmd.reset_reduce
    return activation(op, data, reduce_op=reduce_op, reduce_res=reduce_res, reduce_cmd=command, **others)


def tensor_tensor(
    data1: Any, data2: Any, op: Any, *, dtype: Any = None, mask: Any = None, engine: Any = UNKNOWN, **_hints: Any
) -> Tensor:
    """`data1 op data2`."""
    first = _jobs.operand("data1", data1)
    second = _jobs.operand("data2", data2)
    if first.shape[0] != second.shape[0]:
        fail(
            f"`data1` is {first.shape} and `data2` is {second.shape}, but their partitions must match; use broadcast_to"
        )
    shape = _arithmetic.common_shape(first.shape, second.shape)
    name = name_of(op)
    sources = [_jobs.conformed("data1", first, shape), _jobs.conformed("data2", second, shape), name, engine]
    natural = promoted(first.dtype, second.dtype)
    job = _jobs.elementwise(shape, natural, dtype, mask, sources, _arithmetic.emit_tensor_tensor)
    job.is_pure = job.boxes is None
    job.converts = name not in BITWISE
    job.reaches_psum = name != "power" and engine is not nisa.engine.gpsimd
    return _jobs.result(job if engine is nisa.engine.gpsimd else _broadcasts.through_psum(job, name))


def tensor_scalar(
    data: Any,
    op0: Any,
    operand0: Any,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
    engine: Any = UNKNOWN,
    **_hints: Any,
) -> Tensor:
    """`(data op0 operand0) op1 operand1`. Each operand is a number, or one for each partition."""
    tile = _jobs.operand("data", data)
    rows = tile.shape[0]
    names = [name_of(op) for op in (op0, op1) if op is not None]
    on_gpsimd = engine is nisa.engine.gpsimd or "power" in names or "rsqrt" in names

    def emit(dst: Any, values: Any, first: Any, second: Any) -> None:
        later: tuple[Any, Any, bool] = (
            scalar_step(names[1], second, reverse1) if op1 is not None else (None, None, False)
        )
        values = _jobs.in_sbuf(values) if on_gpsimd else values
        nisa.tensor_scalar(dst, values, *scalar_step(names[0], first, reverse0), *later, engine=engine)

    sources = [tile, _jobs.column("operand0", operand0, rows), _jobs.column("operand1", operand1, rows)]
    job = _jobs.elementwise(tile.shape, tile.dtype, dtype, mask, sources, emit)
    job.converts = names[0] not in BITWISE
    job.reaches_psum = not on_gpsimd
    return _jobs.result(job)


def scalar_tensor_tensor(
    *,
    data: Any,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    dtype: Any = None,
    mask: Any = None,
    **_hints: Any,
) -> Tensor:
    """`(data op0 operand0) op1 operand1`, where only `operand1` is a whole tile."""
    tile = _jobs.operand("data", data)
    other = _jobs.conformed("operand1", operand1, tile.shape)

    def emit(dst: Any, values: Any, scalar: Any, second: Any) -> None:
        first_op, scalar, _ = scalar_step(name_of(op0), scalar, reverse0)
        second = _jobs.in_sbuf(second) if values.buffer is nl.psum else second
        nisa.scalar_tensor_tensor(dst, values, first_op, scalar, operator(op1), second, reverse0, reverse1)

    sources = [tile, _jobs.column("operand0", operand0, tile.shape[0]), other]
    return _jobs.result(_jobs.elementwise(tile.shape, promoted(tile.dtype, other.dtype), dtype, mask, sources, emit))


def tensor_tensor_scan(
    data0: Any,
    data1: Any,
    initial: Any,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
    **_hints: Any,
) -> Tensor:
    """`result[n] = (data0[n] op0 result[n - 1]) op1 data1[n]`, starting from `initial`."""
    first = _jobs.operand("data0", data0)
    second = _jobs.conformed("data1", data1, first.shape)

    def emit(dst: Any, left: Any, right: Any, start: Any) -> None:
        right = _jobs.in_sbuf(right) if left.buffer is nl.psum else right
        nisa.tensor_tensor_scan(dst, left, right, start, operator(op0), operator(op1), reverse0, reverse1)

    sources = [first, second, _jobs.column("initial", initial, first.shape[0])]
    return _jobs.result(_jobs.along_rows(first.shape, promoted(first.dtype, second.dtype), dtype, mask, sources, emit))


def tensor_scalar_reduce(
    *,
    data: Any,
    op0: Any,
    operand0: Any,
    reduce_op: Any,
    reduce_res: Tensor,
    reverse0: bool = False,
    dtype: Any = None,
    mask: Any = None,
    **_hints: Any,
) -> Tensor:
    """`data op0 operand0`, and a reduction of each partition's results."""
    tile = _jobs.operand("data", data)
    total = total_of(reduce_res, tile, mask)

    def emit(dst: Any, values: Any, scalar: Any) -> None:
        op, scalar, reverse = scalar_step(name_of(op0), scalar, reverse0)
        nisa.tensor_scalar_reduce(dst, values, op, scalar, operator(reduce_op), total(), reverse)

    sources = [tile, _jobs.column("operand0", operand0, tile.shape[0])]
    return _jobs.result(_jobs.along_rows(tile.shape, tile.dtype, dtype, mask, sources, emit))


def reciprocal(data: Any, *, dtype: Any = None, mask: Any = None, **_hints: Any) -> Tensor:
    """`1 / data`."""
    tile = _jobs.operand("data", data)
    return _jobs.result(_jobs.elementwise(tile.shape, tile.dtype, dtype, mask, [tile], nisa.reciprocal))


def dropout(data: Any, prob: Any, *, mask: Any = None, dtype: Any = None, **_hints: Any) -> Tensor:
    """Zeroes each element with probability `prob`."""
    return _jobs.result(dropping(data, prob, dtype, mask))


def iota(expr: Any, dtype: Any, *, mask: Any = None, **_hints: Any) -> Tensor:
    """The values of an index tile."""
    return _jobs.result(_arithmetic.counting(expr, dtype, mask))


def tensor_reduce(
    op: Any,
    data: Any,
    axis: Any,
    *,
    mask: Any = None,
    dtype: Any = None,
    negate: bool = False,
    keepdims: bool = False,
    **_hints: Any,
) -> Tensor:
    """Reduces free dimensions."""
    return _jobs.result(_arithmetic.reduction(name_of(op), data, axis, dtype, mask, keepdims, negate))


def tensor_partition_reduce(op: Any, data: Any, *, mask: Any = None, dtype: Any = None, **_hints: Any) -> Tensor:
    """Reduces across partitions, into one."""
    tile = _jobs.operand("data", data)
    box = _jobs.one_box(boxes_of(mask, tile.shape), tile.shape)

    def write(dst: Tensor) -> None:
        assert box is not None
        values = _jobs.in_sbuf(tile.shrunk(box).read())
        nisa.tensor_partition_reduce(dst.shrunk(box).write(), operator(op), values)

    boxes = [] if box is None else None if mask is None else [((0, 1), *box[1:])]
    job = _jobs.Job((1, *tile.shape[1:]), tile.dtype, dtype, [tile], boxes, write)
    job.reaches_psum = job.works_in_place = False
    job.converts = name_of(op) not in BITWISE
    return _jobs.result(job)


def summarising(
    data: Any, count: int, natural: Any, dtype: Any, mask: Any, emit: Callable[..., Any], *others: Tensor
) -> Tensor:
    """An instruction that makes `count` values of each partition's. The mask is over `data`."""
    tile = _jobs.operand("data", data)
    box = _jobs.one_box(boxes_of(mask, tile.shape), tile.shape)

    def write(dst: Tensor) -> None:
        assert box is not None
        rows = [each.shrunk((box[0], *whole(each.shape[1:]))) for each in (dst, *others)]
        operands = [each.read() for each in (tile.shrunk(box), *rows[1:])]
        emit(rows[0].write(), *operands)

    boxes: Boxes = [] if box is None else None if mask is None else [(box[0], (0, count))]
    job = _jobs.Job(
        (tile.shape[0], count), tile.dtype if natural is None else natural, dtype, [tile, *others], boxes, write
    )
    job.works_in_place = False
    job.converts = natural is None
    return _jobs.result(job)


def bn_stats(data: Any, *, mask: Any = None, dtype: Any = None, **_hints: Any) -> Tensor:
    """Count, mean and count times variance: of the even elements, then of the odd ones."""
    return summarising(data, 6, None, dtype, mask, nisa.bn_stats)


def bn_aggr(data: Any, *, mask: Any = None, dtype: Any = None, **_hints: Any) -> Tensor:
    """Mean and variance, from the results of `bn_stats`."""
    return summarising(data, 2, None, dtype, mask, nisa.bn_aggr)
