"""Element-wise arithmetic and reductions, with the copies and casts that the vendor's compiler added for the chip."""

from functools import lru_cache
from math import inf, prod
from typing import Any

import numpy as np

from .. import isa as nisa
from .. import language as nl
from .._numbers import integer
from . import _broadcasts, _jobs, _moves
from ._indices import INTEGERS, Boxes, Index, Shape, boxes_of, ramp, union, whole
from ._launch import current
from ._memory import SBUF
from ._tensor import Tensor, as_shape, spread
from ._tracer import compute, fail
from ._types import BOOL, FLOAT32, INT32, NUMBERS, is_integer, promoted, type_of_number

_SYNONYMS = {
    "max": "maximum",
    "amax": "maximum",
    "min": "minimum",
    "amin": "minimum",
    "sum": "add",
    "prod": "multiply",
    "absolute": "abs",
    "true_divide": "divide",
    "remainder": "mod",
    "pow": "power",
    "bitwise_not": "invert",
    "identity": "copy",
}
_TRUTHS = frozenset(
    "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor".split(),
)
BITWISE = frozenset("invert bitwise_and bitwise_or bitwise_xor left_shift right_shift".split())
# The chip has no instruction for these, so they take several.
_COMPOSED = frozenset(["mod", "fmod", "floor_divide"])
_NEUTRAL = {"maximum": -inf, "minimum": inf, "multiply": 1, "logical_and": 1, "bitwise_and": -1}
UNKNOWN = nisa.engine.unknown


def name_of(op: Any) -> str:
    """Operators are told apart by name, so NumPy's serve as well as `nl`'s."""
    name = getattr(op, "__name__", None)
    if name is None:
        fail(f"an operator must be a function of nki.language or of NumPy, not {op!r}")
    return _SYNONYMS.get(name, name)


def operator(op: Any) -> Any:
    """The tracer's own function for an operator, or `None` for `None`."""
    return None if op is None else getattr(nl, name_of(op), op)


def _reciprocal(value: Any) -> Any:
    if isinstance(value, NUMBERS):
        with np.errstate(divide="ignore"):
            return float(np.float32(1) / np.float32(value))
    inverse = nl.ndarray(value.shape, nl.float32, nl.sbuf)
    nisa.reciprocal(inverse, value)
    return inverse


def _composed(name: str, x: Any, y: Any) -> Any:
    """Exact for integers that fp32 holds, which a product with the reciprocal would not be."""
    if name == "divide":
        return compute("divide", x, y, nl.float32)
    rest = compute("mod", x, y, nl.float32)
    if name != "fmod":
        direction = float(np.sign(y)) if isinstance(y, NUMBERS) else nl.sign(y, nl.float32)
        is_opposite = compute("lt", compute("multiply", rest, direction), 0.0)
        rest = compute("add", rest, compute("multiply", is_opposite, y, nl.float32))
    return compute("divide", compute("subtract", x, rest, nl.float32), y) if name == "floor_divide" else rest


def emit_tensor_tensor(dst: Any, x: Any, y: Any, name: str, engine: Any = UNKNOWN) -> None:
    if name in _COMPOSED or (name == "divide" and "int" in str(x.dtype)):
        nisa.tensor_copy(dst, _composed(name, x, y))
        return
    if name == "divide":
        name = "multiply"
        y = _reciprocal(y)
    if name == "power" or engine is nisa.engine.gpsimd:
        x = _jobs.in_sbuf(x)
        y = _jobs.in_sbuf(y)
    elif x.buffer is nl.psum:
        y = _jobs.in_sbuf(y)
    nisa.tensor_tensor(dst, x, y, getattr(nl, name, name), engine)


def scalar_step(name: str, value: Any, reverse: bool) -> tuple[Any, Any, bool]:
    """An operator, its operand and its order, as the Vector Engine takes them."""
    if name == "divide" and not reverse:
        return nl.multiply, _reciprocal(value), False
    if name == "logical_not":
        return nl.equal, 0.0, False
    if name not in BITWISE:
        value = _jobs.as_type(value, nl.float32)
    return getattr(nl, name, name), value, reverse


def emit_tensor_scalar(dst: Any, data: Any, value: Any, name: str, reverse: bool) -> None:
    """For the functions of `nl`, which choose their own instruction."""
    is_word = data.dtype is nl.int32 and dst.dtype is nl.int32 and isinstance(value, INTEGERS)
    if name in _COMPOSED or (name == "divide" and "int" in str(data.dtype)):
        nisa.tensor_copy(dst, _composed(name, *((value, data) if reverse else (data, value))))
    elif name == "divide" and reverse and isinstance(value, NUMBERS) and value == 1:
        nisa.reciprocal(dst, data)
    elif name == "divide" and reverse:
        nisa.tensor_scalar(dst, _reciprocal(data), *scalar_step("multiply", value, False))
    elif is_word and name in ("add", "subtract"):
        # Only a product and a sum together are exact on 32-bit integers.
        sign = -1 if name == "subtract" else 1
        scale, shift = (sign, value) if reverse else (1, sign * value)
        nisa.tensor_scalar(dst, data, nl.multiply, scale, op1=nl.add, operand1=int(shift))
    elif name == "power":
        nisa.tensor_scalar(dst, _jobs.in_sbuf(data), *scalar_step(name, _jobs.in_sbuf(value), reverse))
    else:
        nisa.tensor_scalar(dst, data, *scalar_step(name, value, reverse))


@lru_cache(maxsize=4096)
def common_shape(first: Shape, second: Shape) -> Shape:
    """Partitions go with partitions, and the free dimensions broadcast as in NumPy."""
    longer, shorter = (first, second) if len(first) >= len(second) else (second, first)
    padding = (1,) * (len(longer) - len(shorter))
    for padded in ((shorter[0], *padding, *shorter[1:]), (*shorter, *padding)):
        shape = tuple(map(max, longer, padded))
        if spread(first, shape, 1) is not None and spread(second, shape, 1) is not None:
            return shape
    if first[0] == second[0] and prod(first) == prod(second):
        return first
    fail(f"the shapes {first} and {second} cannot be broadcast together")


def _natural_type(name: str, x: Any, y: Any) -> np.dtype:
    if name in _TRUTHS:
        return BOOL
    types = [each.dtype if type(each) is Tensor else type_of_number(each) for each in (x, y)]
    if name in BITWISE and not (type(x) is Tensor and type(y) is Tensor):
        return types[type(x) is not Tensor]
    dtype = promoted(*types)
    return FLOAT32 if name == "divide" and is_integer(dtype) else dtype


def binary(name: str, x: Any, y: Any, dtype: Any = None, mask: Any = None) -> "_jobs.Job":
    """A function of two tiles or numbers, which are broadcast. `mask` may be a list of boxes."""
    x = x if isinstance(x, NUMBERS) else _jobs.operand("x", x)
    y = y if isinstance(y, NUMBERS) else _jobs.operand("y", y)
    shapes = [each.shape for each in (x, y) if type(each) is Tensor]
    shape = common_shape(shapes[0], shapes[-1])
    natural = _natural_type(name, x, y)
    takes_column = name not in BITWISE and prod(shape) > shape[0] and not is_integer(natural)
    reverse = type(x) is not Tensor or (type(y) is Tensor and takes_column and x.size == x.shape[0])
    data, other = (y, x) if reverse else (x, y)
    if type(other) is not Tensor or (takes_column and other.size == other.shape[0]):
        sources = [_jobs.conformed("x", data, shape), _jobs.column("y", other, shape[0]), name, reverse]
        job = _jobs.elementwise(shape, natural, dtype, mask, sources, emit_tensor_scalar)
    else:
        sources = [_jobs.conformed("x", x, shape), _jobs.conformed("y", y, shape), name]
        job = _jobs.elementwise(shape, natural, dtype, mask, sources, emit_tensor_tensor)
    job.converts = name not in BITWISE
    job.reaches_psum = name != "power"
    job.rounds &= name not in _TRUTHS
    return _broadcasts.through_psum(job, name) if len(job.sources) == 3 else job


def negation(x: Any, dtype: Any = None, mask: Any = None) -> "_jobs.Job":
    x = _jobs.operand("x", x)
    return _jobs.elementwise(x.shape, x.dtype, dtype, mask, [x, -1, "multiply", False], emit_tensor_scalar)


def inversion(x: Any, dtype: Any = None, mask: Any = None) -> "_jobs.Job":
    x = _jobs.operand("x", x)
    return binary(*(("equal", x, 0) if x.dtype is BOOL else ("bitwise_xor", x, -1)), dtype, mask)


def update(dst: Tensor, name: str, value: Any, boxes: Any = None) -> None:
    """`dst += value` and the like. Only what a masked instruction wrote of `value` takes part."""
    waiting = _jobs.waiting_for(value)
    if waiting is not None and name == "add" and waiting.job.add_to is not None:
        target = _jobs.in_shape_of(dst, value.shape)
        waiting.launch.waiting = None
        if target is not None and waiting.site.run(waiting.job.add_to, target):
            return
        waiting.issue()
    if not dst.memory.on_chip:
        fail("a tensor in HBM cannot be updated in place; use nl.load and nl.store, or nl.atomic_rmw")
    if not isinstance(value, NUMBERS):
        value = _jobs.operand("the value", value)
        dst, value, boxes = _moves.matched(dst, value, value.defined() if boxes is None else boxes)
    if boxes == []:
        return
    if dst.memory.is_single or not dst.par:
        _jobs.into(dst, binary(name, dst, value, None, boxes))
        return
    for part, *others in _moves.pieces((dst, value) if type(value) is Tensor else (dst,), boxes):
        _jobs.into(part.as_tile(), binary(name, part, others[0] if others else value))


def affine_fields(index: Index) -> tuple[list[list[int]], int, int]:
    """An index tile as the pattern, the offset and the step between partitions that an instruction takes."""
    steps = index.ramp.steps
    return [[step, size] for step, size in zip(steps[1:], index.shape[1:], strict=True)], index.base, steps[0]


def counting(index: Any, dtype: Any, mask: Any = None) -> "_jobs.Job":
    """The values of an index tile."""
    if type(index) is not Index:
        index = Index(ramp((1, 1), (0, 0)), integer(index, "`expr`"))
    index = index if index.ndim > 1 else index[:, None]
    job = _jobs.elementwise(
        index.shape, INT32, dtype, mask, [index], lambda dst, part: nisa.iota(dst, *affine_fields(part))
    )
    job.reaches_psum = False
    return job


@lru_cache(maxsize=4096)
def _reduced(shape: Shape, given: Shape, keepdims: bool) -> tuple[list[int], list[int], list[int], Shape]:
    """The dimensions that are reduced, those that are kept, those of the result, and its shape."""
    rank = len(shape)
    if not given or not all(-rank <= each < rank for each in given):
        fail(f"`axis` is {list(given)}, but must name dimensions of shape {shape}")
    axes = sorted({each % rank for each in given})
    if axes[0] == 0:
        fail("axis 0 runs over partitions, and cannot be reduced; transpose, or use nisa.tensor_partition_reduce")
    kept = [dim for dim in range(rank) if dim not in axes]
    shown = list(range(rank)) if keepdims else kept + axes[: len(kept) == 1]
    return axes, kept, shown, tuple(shape[dim] if dim in kept else 1 for dim in shown)


def axes_of(x: Tensor, axis: Any) -> list[int]:
    return _reduced(x.shape, as_shape(axis), False)[0]


def reduction(
    name: str, x: Any, axis: Any, dtype: Any, mask: Any, keepdims: bool = False, negate: bool = False
) -> "_jobs.Job":
    data = _jobs.operand("x", x)
    axes, kept, shown, shape = _reduced(data.shape, as_shape(axis), bool(keepdims))
    boxes = boxes_of(mask, data.shape)
    if boxes and (len(boxes) > 1 or not data.shrunk(boxes[0]).is_aligned()):
        neutral = _NEUTRAL.get(name, 0)
        is_widened = abs(neutral) == inf
        padded = Tensor.declared(current(), SBUF, FLOAT32 if is_widened else data.dtype, data.shape)
        _moves.fill(padded, neutral)
        _moves.move(padded, data, boxes)
        source = padded
        written: Boxes = union([tuple(box[dim] if dim in kept else (0, 1) for dim in shown) for box in boxes], shape)
        boxes = None
    else:
        source = data.shrunk(boxes[0]) if boxes else data
        written = boxes and [tuple(boxes[0][dim] if dim in kept else (0, 1) for dim in shown)]
    last = axes
    if axes[0] < kept[-1]:
        source = source.permuted(kept + axes)
        last = list(range(len(kept), data.ndim))

    def emit(dst: Tensor) -> None:
        values = source.read()
        nisa.tensor_reduce(dst.write(), getattr(nl, name, name), values, last, negate)

    def write(dst: Tensor) -> None:
        if not written or written == [whole(shape)]:
            return emit(dst)
        if boxes:
            return emit(dst.shrunk(written[0]))
        every = Tensor.declared(current(), SBUF, dst.dtype, shape)
        emit(every)
        return _moves.move(dst, every, written)

    job = _jobs.Job(shape, data.dtype, dtype, [data], written, write)
    job.converts = name not in BITWISE
    job.works_in_place = False
    return job
