"""Scaled dot-product attention whose matmuls stay in the operands' type, and accumulate in fp32."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .hlo import Value
from .products import _product
from .rules import Call, rule


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `scaled_dot_product_attention`, whose general form would compute in fp32."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"Expected query, key, and value to have the same dtype, but got query.dtype: {query.dtype} "
            f"key.dtype: {key.dtype} and value.dtype: {value.dtype} instead."
        )
    if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise RuntimeError(
            "Expected attn_mask dtype to be bool or float or to match query dtype, but got attn_mask.dtype: "
            f"{attn_mask.dtype} and query.dtype: {query.dtype} instead."
        )
    if attn_mask is not None and is_causal:
        raise RuntimeError("scaled_dot_product_attention: Explicit attn_mask should not be set when is_causal=True")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -math.inf)
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    learns_mask = attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled()
    if dropout_p == 0 and not learns_mask and _fits_the_fused_form(query, key, value, enable_gqa):
        width = max(query.shape[-1], value.shape[-1])
        operands = (_with_four_dimensions(x, width) for x in (query, key, value))
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output = fused(*operands, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
        output = output if width == value.shape[-1] else output[..., : value.shape[-1]]
        return output if query.ndim == 4 else output[(0,) * (4 - query.ndim)]
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = _wide_product(query, key.mT) * scale
    if is_causal:
        attn_mask = scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    weights = torch.ops.aten._safe_softmax(scores if attn_mask is None else scores + attn_mask, -1)
    return functional.dropout(weights, dropout_p).to(query.dtype) @ value


class _WideProduct(torch.autograd.Function):
    """Scores in the hundreds would lose their fractions in bf16."""

    @staticmethod
    def forward(x: Tensor, y: Tensor) -> Tensor:
        return torch.bmm(x, y, torch.float32)

    @staticmethod
    def setup_context(context: Any, operands: tuple[Tensor, Tensor], _result: Tensor) -> None:
        context.save_for_backward(*operands)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, y = context.saved_tensors
        gradient = gradient.to(x.dtype)
        return gradient @ y.mT, x.mT @ gradient


def _wide_product(x: Tensor, y: Tensor) -> Tensor:
    if x.element_size() >= 4:
        return x @ y
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    operands = (each.expand(*batch, -1, -1).reshape(batch.numel(), *each.shape[-2:]) for each in (x, y))
    return _WideProduct.apply(*operands).view(*batch, x.shape[-2], y.shape[-1])


def _fits_the_fused_form(query: Tensor, key: Tensor, value: Tensor, shares_heads: bool) -> bool:
    if not 2 <= query.ndim == key.ndim <= 4 or key.shape[:-1] != value.shape[:-1] or key.shape[-1] != query.shape[-1]:
        return False
    if 0 in (query.numel(), value.numel()):
        return False
    if shares_heads and query.ndim > 2:
        return query.shape[:-3] == key.shape[:-3] and query.shape[-3] % key.shape[-3] == 0
    return query.shape[:-2] == key.shape[:-2]


def _with_four_dimensions(x: Tensor, width: int) -> Tensor:
    x = x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1]))
    return x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]


def _swapped(x: Value) -> Value:
    return x.transpose([0, 1, 3, 2])


def _by_key_head(x: Value, key: Value) -> Value:
    """The queries that share a head of the keys become the rows of one matrix."""
    return x.reshape((*key.shape[:2], x.shape[1] // key.shape[1] * x.shape[2], x.shape[3]))


def _powers(
    call: Call, query: Value, key: Value, is_causal: bool, mask: Value | None, scale: float
) -> tuple[Value, Value, Value]:
    """The weights before they are normalised, their sums, and the shifts. A row that is all masked sums to 1."""
    scores = _product(call, _by_key_head(query, key), _swapped(key)).reshape((*query.shape[:3], key.shape[2])) * scale
    if mask:
        scores = scores + mask
    if is_causal:
        rows, columns = (call.graph.iota(scores.shape[2:], n) for n in range(2))
        scores = scores.where(columns <= rows, -math.inf)
    shift = scores.reduce("maximum", [3])
    shift = shift.where(shift.ne(-math.inf), 0)
    powers = (scores - shift).unary("exponential")
    total = powers.reduce("add", [3])
    return powers, total.where(total.ne(0), 1), shift


def _without_dropout(position: int) -> Callable[..., bool]:
    return lambda *arguments: arguments[position] == 0


@rule("_scaled_dot_product_flash_attention_for_cpu", _without_dropout(3))
def _forward(call: Call, query: Value, key: Value, value: Value, _dropout: float, *settings: Any) -> list[Value]:
    is_causal, mask, scale = settings
    scale = query.shape[3] ** -0.5 if scale is None else scale
    powers, total, shift = _powers(call, query, key, is_causal, mask, scale)
    mixed = _product(call, _by_key_head(powers.to(value.element), key), value)
    return [mixed.reshape(call.shape) / total, total.unary("log") + shift]


@rule("_scaled_dot_product_flash_attention_for_cpu_backward", _without_dropout(6))
def _backward(call: Call, gradient: Value, query: Value, key: Value, value: Value, *rest: Any) -> list[Value]:
    """The weights are made again, since `logsumexp` has lost them under a mask of the least float."""
    _output, _logsumexp, _dropout, is_causal, mask, scale = rest
    scale = query.shape[3] ** -0.5 if scale is None else scale
    powers, total, _ = _powers(call, query, key, is_causal, mask, scale)
    weights = _by_key_head(powers / total, key)
    gradient = _by_key_head(gradient, key)
    pull = _product(call, gradient, _swapped(value))
    change = (weights * (pull - (weights * pull).reduce("add", [3])) * scale).to(query.element)
    return [
        _product(call, change, key),
        _product(call, _swapped(change), _by_key_head(query, key)),
        _product(call, _swapped(weights.to(query.element)), gradient),
    ]
