"""Operations that only the device has, written as others. Most have sizes that depend on values."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..attention import attend
from ..decompositions import OWN, grouped_product
from ..hlo import Value
from ..rules import Call, overloads, rule
from . import pending
from .operation import Operation

aten = torch.ops.aten

# An assertion has no result, so a graph would drop it. This is one that has.
torch.library.define("opentrn::require", "(Tensor condition, str message) -> Tensor")
torch.library.register_fake("opentrn::require", lambda condition, _message: torch.empty_like(condition))


@rule("opentrn::require")
def _check(call: Call, condition: Value, message: str) -> Value:
    call.checks.holds(condition.to("pred"), message)
    return condition


_require = Operation(torch.ops.opentrn.require.default)
_count = Operation(aten.arange.start_step)

KERNELS: dict[Any, Callable[..., Any]] = {}
# These stand above autograd, which follows the operations that they call.
DIFFERENTIABLE: dict[Any, Callable[..., Any]] = {aten.scaled_dot_product_attention.default: attend}


def _kernel(names: str, table: dict[Any, Any] = KERNELS) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(overloads(names), function))
        return function

    return register


_kernel("zero_")(lambda x: x.fill_(0))
_kernel("conj_physical_")(lambda x: x.copy_(x.conj_physical()))
_kernel("equal")(lambda x, y: x.shape == y.shape and bool((x == y).all()))


@_kernel("_assert_async.default,msg")
def _assert(condition: Tensor, message: str = "Expected Tensor with single nonzero value, but got zero") -> None:
    result = _require(condition, message)
    pending.graph.kept.append(result)


@_kernel("arange.start_out")
def _arange(start: float, end: float, step: float = 1, *, out: Tensor) -> Tensor:
    """Only the length is part of the graph."""
    length = len(torch.arange(start, end, step, dtype=out.dtype, device="meta"))
    if out.numel() != length:
        out.resize_(length)
    ranks = _count(0, length, 1, dtype=torch.int32, device=torch.device("meta")).view(out.shape)
    if out.is_floating_point():
        return out.copy_(ranks.float() * float(step) + float(start))
    return out.copy_(ranks.to(out.dtype) * int(step) + int(start))


def _positions(mask: Tensor) -> tuple[Tensor, int]:
    """Where a mask is set, in row-major order, and how many of these count. Their graph does not depend on that."""
    flat = mask.reshape(-1)
    length = len(flat)
    if not length:
        return flat.long(), 0
    ranks = flat.cumsum(0, dtype=torch.int32)
    places = torch.where(flat, ranks - 1, length)
    everywhere = torch.arange(length, dtype=torch.int32, device=mask.device)
    return aten._unsafe_index_put(ranks.new_zeros(length + 1), [places], everywhere), int(ranks[-1])


@_kernel("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    positions, count = _positions(x != 0)
    if not count or not x.ndim:
        return x.new_empty((count, x.ndim), dtype=torch.int64)
    columns = []
    for size in reversed(x.shape[1:]):
        columns.append(positions % size)
        positions = positions // size
    rows = torch.stack([positions, *reversed(columns)], 1).long()
    return rows[:count]


@_kernel("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    positions, count = _positions(mask)
    return aten._unsafe_index(x.reshape(-1), [positions])[:count] if count else x.new_empty(0)


@_kernel("masked_scatter_")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = mask.expand(x.shape)
    if source.dtype != x.dtype or mask.dtype != torch.bool:
        raise RuntimeError("masked_scatter_: expected a boolean mask, and a source of the tensor's own dtype")
    if not (count := int(mask.sum())):
        return x
    if count > source.numel():
        raise RuntimeError("Number of elements of source < number of ones in mask")
    ranks = (mask.reshape(-1).cumsum(0, dtype=torch.int32) - 1).clamp_min(0)
    return x.copy_(torch.where(mask, aten._unsafe_index(source.reshape(-1), [ranks]).view(x.shape), x))


def _without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None] | None:
    """Each mask as the indices at which it is set, or `None` if there is no mask."""
    plain: list[Tensor | None] = []
    has_mask = False
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            plain.append(index)
            continue
        if index.shape != x.shape[len(plain) : len(plain) + index.ndim]:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {len(plain)}"
            )
        has_mask = True
        plain += index.to(x.device).nonzero().unbind(1)
    return plain if has_mask else None


@_kernel("index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    plain = _without_masks(x, indices)
    return NotImplemented if plain is None else aten.index(x, plain)


@_kernel("index_put")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulate: bool = False) -> Any:
    plain = _without_masks(x, indices)
    return NotImplemented if plain is None else aten.index_put(x, plain, new, accumulate)


@_kernel("_index_put_impl_")
def _index_put_in_place(
    x: Tensor, indices: Any, new: Tensor, accumulate: bool = False, _unsafe: bool = False
) -> Tensor:
    return aten.index_put_(x, indices, new, accumulate)


@_kernel("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if not repeats.numel():
        return repeats.clone()
    ends = repeats.cumsum(0)
    total, least = torch.stack([ends[-1], repeats.min().long()]).tolist()
    if least < 0:
        raise RuntimeError("repeats can not be negative")
    if output_size not in (None, total):
        raise RuntimeError(f"output_size is {output_size}, but the repeats add up to {total}")
    return torch.searchsorted(ends, torch.arange(total, device=repeats.device), right=True).to(repeats.dtype)


@_kernel("_grouped_mm")
def _grouped_product(x: Tensor, y: Tensor, offs: Tensor | None = None, *rest: Any) -> Tensor:
    """The host can see which rows each expert has, so the others are not computed."""
    if (x.ndim, y.ndim) != (2, 3) or offs is None or any(each is not None for each in rest):
        return grouped_product(x, y, offs, *rest)
    bounds = [0, *offs.tolist()]
    parts = [x[start:end] @ y[n] for n, (start, end) in enumerate(pairwise(bounds)) if start < end]
    result = x.new_zeros(len(x), y.shape[2])
    for start, part in zip(accumulate(map(len, parts), initial=0), parts, strict=False):
        result[start : start + len(part)] = part
    return result


@_kernel("randperm.generator_out")
def _permutation(n: int, *, generator: None, out: Tensor) -> Tensor:
    return out.resize_(n).copy_(OWN[aten.randperm.default](n, device=out.device))


@_kernel("bincount")
def _count_each(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if x.ndim != 1 or x.is_floating_point() or (weights is not None and weights.dtype != torch.float32):
        return NotImplemented
    least, most = torch.stack(x.aminmax()).tolist() if len(x) else (0, -1)
    if least < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    weights = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    return weights.new_zeros(max(most + 1, minlength)).index_add(0, x.int(), weights)


def _with_biases(gates: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    return [each if bias is None else each + bias for each, bias in zip(gates, biases, strict=True)]


@_kernel("_thnn_fused_lstm_cell", DIFFERENTIABLE)
def _lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = torch.add(*_with_biases([inputs, hidden], [bias, hidden_bias]))
    admit, keep, news, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * news.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


@_kernel("_thnn_fused_gru_cell", DIFFERENTIABLE)
def _gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, bias: Any = None, hidden_bias: Any = None) -> Any:
    fresh, carried = (each.chunk(3, 1) for each in _with_biases([inputs, hidden], [bias, hidden_bias]))
    news = (fresh[2] + (fresh[0] + carried[0]).sigmoid() * carried[2]).tanh()
    return news + (fresh[1] + carried[1]).sigmoid() * (state - news), news
