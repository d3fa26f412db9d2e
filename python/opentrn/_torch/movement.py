"""Rules for views, joins and indexing."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import torch

from .hlo import Combine, Number, Shape, Value, concatenate
from .rules import Call, at_least_1d, axes, axis, rule


# The reshaping and converting that follow every rule are all that these need.
@rule(
    "view _unsafe_view _reshape_alias unsqueeze squeeze.default,dim,dims alias detach clone lift_fresh_copy _to_copy "
    "prims::convert_element_type prims::view_of prims::squeeze prims::split_dim prims::collapse_view"
)
def _same_elements(_call: Call, x: Value, *_: Any) -> Value:
    return x


rule("expand")(lambda call, x, *_: x.expand(call.shape))
rule("prims::broadcast_in_dim")(lambda call, x, shape, dimensions: x.broadcast(shape, dimensions))
rule("permute prims::transpose")(lambda call, x, order: x.transpose(axes(x, order)))
rule("flip prims::rev")(lambda call, x, dimensions: x.reverse(axes(x, dimensions)) if dimensions and x.rank else x)


@rule("view.dtype")
def _reinterpret(call: Call, x: Value, _dtype: torch.dtype) -> Value:
    x = x.to("u8") if x.element == "pred" else x
    element = "u8" if call.element == "pred" else call.element
    old = call.examples[0].element_size()
    new = call.result.element_size()
    if old < new:
        x = x.reshape((*call.shape, new // old))
    return call.graph.emit("bitcast-convert", element, (*x.shape, old // new) if old > new else call.shape, x)


@rule("slice.Tensor")
def _slice(_call: Call, x: Value, dimension: int, start: int | None, end: int | None, step: int) -> Value:
    return x.slice(axis(x, dimension), range(x.shape[dimension])[start:end:step])


@rule("select.int")
def _select(call: Call, x: Value, dimension: int, index: int) -> Value:
    return _slice(call, x, dimension, index, index + 1 or None, 1)


@rule("split_with_sizes")
def _split(call: Call, x: Value, sizes: list[int], dimension: int) -> list[Value]:
    return [_slice(call, x, dimension, end - n, end, 1) for n, end in zip(sizes, accumulate(sizes), strict=True)]


@rule("slice_scatter")
def _replace_slice(call: Call, x: Value, new: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    dim, size = axis(x, dim), x.shape[dim]
    part = range(size)[start:end:step]
    if not part:
        return x
    new = new.to(x.element).expand(x.resized(dim, len(part)))
    if step == 1:
        return concatenate([x.slice(dim, range(part.start)), new, x.slice(dim, range(part.stop, size))], dim)
    edges = [(part[0], size - 1 - part[-1], step - 1), *[(0, 0, 0)] * (x.rank - dim - 1)]
    return new.pad(edges).where(call.graph.full(True, "pred", new.shape).pad(edges), x)


@rule("select_scatter")
def _replace_one(call: Call, x: Value, new: Value, dimension: int, index: int) -> Value:
    new = new.reshape(x.resized(axis(x, dimension), 1))
    return _replace_slice(call, x, new, dimension, index, index + 1 or None, 1)


@rule("cat")
def _concatenate(call: Call, parts: list[Value], dimension: int) -> Value:
    return concatenate([part.to(call.element) for part in parts if prod(part.shape)], dimension % len(call.shape))


@rule("constant_pad_nd")
def _pad(_call: Call, x: Value, sizes: list[int], fill: Number) -> Value:
    return x.pad([(low, high, 0) for low, high in zip(sizes[::2], sizes[1::2], strict=True)][::-1], fill)


@rule("repeat")
def _repeat(_call: Call, x: Value, counts: list[int]) -> Value:
    x = x.reshape((1,) * (len(counts) - x.rank) + x.shape)
    shape = [size for pair in zip(counts, x.shape, strict=True) for size in pair]
    return x.broadcast(shape, range(1, len(shape), 2))


def _points(x: Value, dimensions: Sequence[int], indices: Sequence[Value]) -> tuple[Value, Shape, list[int]]:
    """The indices side by side, the shape that they broadcast to, and the dimensions that they leave alone."""
    shape = np.broadcast_shapes(*(index.shape for index in indices))
    columns = []
    for dimension, index in zip(dimensions, indices, strict=True):
        index = index.to("s32")
        columns.append((index + x.shape[dimension]).where(index < 0, index).expand(shape).reshape((*shape, 1)))
    return concatenate(columns, len(shape)), shape, [n for n in range(x.rank) if n not in dimensions]


def _gather(x: Value, dimensions: Sequence[int], indices: Sequence[Value]) -> Value:
    """The indices' shape comes first in the result."""
    points, shape, rest = _points(x, dimensions, indices)
    return x.graph.emit(
        "gather",
        x.element,
        [*shape, *(x.shape[n] for n in rest)],
        x,
        points,
        offset_dims=range(len(shape), len(shape) + len(rest)),
        collapsed_slice_dims=dimensions,
        start_index_map=dimensions,
        index_vector_dim=len(shape),
        slice_sizes=[size if n in rest else 1 for n, size in enumerate(x.shape)],
    )


def _scatter(x: Value, dimensions: Sequence[int], indices: Sequence[Value], new: Value, op: str | None) -> Value:
    """`new` has the shape that `_gather` would give. With no `op` it replaces."""
    points, shape, rest = _points(x, dimensions, indices)
    combine: Combine = (lambda old, given: old.binary(op, given)) if op else (lambda old, given: given)
    return x.graph.emit(
        "scatter",
        x.element,
        x.shape,
        x,
        points,
        new.to(x.element),
        update_window_dims=range(len(shape), len(shape) + len(rest)),
        inserted_window_dims=dimensions,
        scatter_dims_to_operand_dims=dimensions,
        index_vector_dim=len(shape),
        to_apply=x.graph.computation(combine, x.element, x.element),
    )


def _advanced(x: Value, indices: Sequence[Value | None]) -> tuple[list[int], list[Value], list[int], list[int]]:
    """The indexed dimensions, their indices, the shape that `_gather` gives, and NumPy's order of that."""
    dimensions = [n for n, index in enumerate(indices) if index]
    given = [index for index in indices if index]
    shape = np.broadcast_shapes(*(index.shape for index in given))
    gathered = [*shape, *(size for n, size in enumerate(x.shape) if n not in dimensions)]
    ahead = dimensions[0] if dimensions[-1] - dimensions[0] < len(dimensions) else 0
    order = [*range(len(shape), len(shape) + ahead), *range(len(shape)), *range(len(shape) + ahead, len(gathered))]
    return dimensions, given, gathered, order


def _has_no_mask(_x: Any, indices: Sequence[Any], *_: Any) -> bool:
    return all(index is None or index.dtype not in (torch.bool, torch.uint8) for index in indices)


def _check_each(call: Call, x: Value, indices: Sequence[Value | None]) -> None:
    for dimension, index in enumerate(indices):
        if index and index.element != "pred":
            call.checks.index(index, dimension, x.shape[dimension], wraps=True)


@rule("_unsafe_index.Tensor", _has_no_mask)
def _index(_call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    dimensions, given, _, order = _advanced(x, indices)
    return _gather(x, dimensions, given).transpose(order)


@rule("index.Tensor", _has_no_mask)
def _checked_index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    _check_each(call, x, indices)
    return _index(call, x, indices)


def _can_put(x: Any, indices: Sequence[Any], new: Any, _adds: bool) -> bool:
    masks = [index for index in indices if index is not None]
    return _has_no_mask(x, indices) or (len(masks) == 1 and masks[0].dtype == torch.bool and new.ndim == 0)


@rule("_unsafe_index_put", _can_put)
def _put(_call: Call, x: Value, indices: Sequence[Value | None], new: Value, adds: bool) -> Value:
    dimensions, given, gathered, order = _advanced(x, indices)
    if given[0].element == "pred":
        mask = given[0].broadcast(x.shape, range(dimensions[0], dimensions[0] + given[0].rank))
        return (x + new if adds else x.like(new)).where(mask, x)
    new = new.reshape(new.shape[max(new.rank - len(order), 0) :]).expand([gathered[n] for n in order])
    return _scatter(x, dimensions, given, new.scattered_to(order), "add" if adds else None)


@rule("index_put", _can_put)
def _checked_put(call: Call, x: Value, indices: Sequence[Value | None], new: Value, adds: bool) -> Value:
    _check_each(call, x, indices)
    return _put(call, x, indices, new, adds)


def _check_along(call: Call, x: Value, dimension: int, index: Value) -> None:
    call.checks.index(index, axis(x, dimension), at_least_1d(x).shape[dimension], wraps=False)


@rule("index_select")
def _index_select(call: Call, x: Value, dimension: int, index: Value) -> Value:
    _check_along(call, x, dimension, index)
    return _index(call, at_least_1d(x), [*[None] * axis(x, dimension), index])


@rule("index_copy")
def _index_copy(call: Call, x: Value, dimension: int, index: Value, new: Value, op: str | None = None) -> Value:
    if not prod(index.shape):
        return x
    _check_along(call, x, dimension, index)
    x = at_least_1d(x)
    dimension = axis(x, dimension)
    new = new.reshape(x.resized(dimension, prod(index.shape)))
    order = sorted(range(x.rank), key=lambda n: n != dimension)
    return _scatter(x, [dimension], [at_least_1d(index)], new.transpose(order), op)


@rule("index_add")
def _index_add(call: Call, x: Value, dimension: int, index: Value, new: Value, alpha: Number) -> Value:
    return _index_copy(call, x, dimension, index, new if alpha == 1 else new.widened() * alpha, "add")


rule("embedding")(lambda call, table, index, *_: _index_select(call, table, 0, index))


def _along(x: Value, dimension: int, index: Value) -> list[Value]:
    index = at_least_1d(index)
    return [index if n == axis(x, dimension) else x.graph.iota(index.shape, n) for n in range(index.rank)]


def along(x: Value, dimension: int, index: Value) -> Value:
    return _gather(at_least_1d(x), range(x.rank or 1), _along(x, dimension, index))


@rule("gather")
def _take_along(call: Call, x: Value, dimension: int, index: Value, _sparse: bool) -> Value:
    _check_along(call, x, dimension, index)
    return along(x, dimension, index)


@rule("scatter.src,value")
def _put_along(call: Call, x: Value, dimension: int, index: Value, new: Value | Number, op: str | None = None) -> Value:
    if not prod(index.shape):
        return x
    _check_along(call, x, dimension, index)
    shape = at_least_1d(index).shape
    new = at_least_1d(new) if isinstance(new, Value) else x.graph.full(new, x.element, shape)
    for n, size in enumerate(shape):
        new = new.slice(n, range(size))
    return _scatter(at_least_1d(x), range(len(shape)), _along(x, dimension, index), new, op)


rule("scatter_add")(lambda call, *arguments: _put_along(call, *arguments, "add"))  # type: ignore[call-arg]


@rule("max_unpool2d max_unpool3d")
def _unpool(call: Call, x: Value, index: Value, size: list[int], *_: Any) -> Value:
    rows = prod(x.shape[: -len(size)])
    flat = (rows, prod(x.shape[-len(size) :]))
    return _put_along(call, call.graph.full(0, x.element, (rows, prod(size))), 1, index.reshape(flat), x.reshape(flat))


@rule("scatter_reduce.two", lambda x, dimension, index, new, how, _: how != "mean" or x.is_floating_point())
def _reduce_along(call: Call, x: Value, dim: int, index: Value, new: Value, how: str, with_old: bool) -> Value:
    op = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}[how]
    if not with_old:
        x = _put_along(call, x, dim, index, x.reducer(op)[0].expand(index.shape))
    result = _put_along(call, x, dim, index, new, op)
    return result / _put_along(call, x.like(with_old), dim, index, 1, "add").maximum(1) if how == "mean" else result


def _memory_order(x: Any) -> list[int] | None:
    """A traced tensor's dimensions from the outermost in memory, unless it has gaps or overlaps."""
    order = sorted(range(x.ndim), key=lambda n: -x.stride(n))
    run = 1
    for n in reversed(order):
        if x.shape[n] != 1 and x.stride(n) != run:
            return None
        run *= x.shape[n]
    return order


def _addresses(x: Value, shape: Sequence[int], strides: Sequence[int], offset: int) -> Value:
    start = x.graph.full(offset, "s32", shape)
    return sum((x.graph.iota(shape, n) * stride for n, stride in enumerate(strides)), start)


def _stays_inside(x: Any, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> bool:
    start = 0 if offset is None else offset - x.storage_offset()
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return bool(_memory_order(x) is not None and start >= 0 and last < x.numel())


@rule("as_strided", _stays_inside)
def _strided(call: Call, x: Value, shape: list[int], strides: list[int], _offset: int | None) -> Value:
    flat = x.transpose(_memory_order(call.examples[0]) or []).reshape([prod(x.shape)])
    start = call.result.storage_offset() - call.examples[0].storage_offset()
    if (order := _memory_order(call.result)) is not None:
        return flat.slice(0, range(start, start + prod(shape))).reshape([shape[n] for n in order]).scattered_to(order)
    return _gather(flat, [0], [_addresses(x, shape, strides, start)])


@rule("as_strided_scatter", lambda x, _new, *view: _stays_inside(x, *view))
def _replace_strided(
    call: Call, x: Value, new: Value, shape: list[int], strides: list[int], offset: int | None
) -> Value:
    order = _memory_order(call.examples[0]) or []
    x = x.transpose(order)
    start = 0 if offset is None else offset - call.examples[0].storage_offset()
    flat = _scatter(x.reshape([prod(x.shape)]), [0], [_addresses(x, shape, strides, start)], new, None)
    return flat.reshape(x.shape).scattered_to(order)


def _diagonal_indices(x: Value, length: int, offset: int, dimensions: list[int]) -> tuple[list[int], list[Value]]:
    steps = x.graph.iota([length], 0)
    pairs = sorted(zip(axes(x, dimensions), [max(-offset, 0), max(offset, 0)], strict=True))
    return [dimension for dimension, _ in pairs], [steps + start for _, start in pairs]


@rule("diagonal")
def _diagonal(call: Call, x: Value, offset: int, *dimensions: int) -> Value:
    gathered = _gather(x, *_diagonal_indices(x, call.shape[-1], offset, [*dimensions]))
    return gathered.transpose([*range(1, gathered.rank), 0])


@rule("diagonal_scatter")
def _replace_diagonal(_call: Call, x: Value, new: Value, offset: int, *dimensions: int) -> Value:
    indices = _diagonal_indices(x, new.shape[-1], offset, [*dimensions])
    return _scatter(x, *indices, new.transpose([new.rank - 1, *range(new.rank - 1)]), None)
