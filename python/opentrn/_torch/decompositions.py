"""The operations that PyTorch rewrites into others before the rules see them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch.nn import functional

from .rules import RULES, overloads

# Beyond those that give core ATen.
_DECOMPOSED = """
    _native_batch_norm_legit.default,no_stats _native_batch_norm_legit_functional native_batch_norm
    native_batch_norm_backward native_layer_norm_backward native_group_norm native_group_norm_backward elu
    embedding_dense_backward grid_sampler_2d col2im arange.default,start linalg_vector_norm clamp_min.default,Tensor
    clamp_max.default,Tensor reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d upsample_nearest1d.default,vec upsample_nearest2d.default,vec upsample_nearest3d.default,vec
    upsample_linear1d.default,vec upsample_bilinear2d.default,vec upsample_bicubic2d.default,vec
    upsample_trilinear3d.default,vec adaptive_max_pool2d unfold as_strided_copy std_mean.correction dot mv addmv
    logsumexp
"""


def _attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    _logsumexp: Tensor,
    _dropout: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """PyTorch decomposes only the forward pass, and leaves its `logsumexp` wrong, so the weights are made again."""
    shared = query.shape[1] // key.shape[1]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    wide = torch.promote_types(query.dtype, torch.float32)
    q = query.to(wide)
    d = gradient.to(wide)
    k, v = (x.to(wide).unsqueeze(2).expand(-1, -1, shared, -1, -1).flatten(1, 2) for x in (key, value))
    scores = q @ k.mT * scale
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(torch.arange(q.shape[2])[:, None] < torch.arange(k.shape[2]), -torch.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    change = weights * (d @ v.mT - (d * output).sum(-1, keepdim=True)) * scale
    gradients = change @ k, *(x.unflatten(1, (-1, shared)).sum(2) for x in (change.mT @ q, weights.mT @ d))
    # The CPU's kernel keeps the heads inside the positions.
    return tuple(x.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2) for x in gradients)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The fused form that `nn.MultiheadAttention` takes in inference. A mask of type 1 is of the keys."""
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask) != 0, -torch.inf)
    weights = scores.softmax(-1)
    output = functional.linear((weights @ v).transpose(1, 2).contiguous().flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if average_weights else weights) if need_weights else query.new_empty(0)


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """Likewise for `nn.TransformerEncoderLayer`."""
    projections = rest[:4]
    (uses_gelu, norm_first, epsilon) = rest[4:7]
    norms = rest[7:11]
    dense = rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        settings: tuple[Any, ...] = (*projections, mask, False, False, mask_type)
        return _multi_head_attention(x, x, x, width, heads, *settings)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *dense[:2])
        return functional.linear(functional.gelu(hidden) if uses_gelu else hidden.relu(), *dense[2:])

    for block, weight, bias in [(attend, *norms[:2]), (feed_forward, *norms[2:])]:
        norm = functools.partial(functional.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=epsilon)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


def _binary_cross_entropy(x: Tensor, target: Tensor, *rest: Any, **named: Any) -> Tensor:
    """PyTorch's decomposition leaves out the checks that tell a user who passed logits."""
    for name, tensor in {"input": x, "target": target}.items():
        within = ((tensor >= 0) & (tensor <= 1)).all()
        torch.ops.aten._assert_async.msg(within, f"all elements of {name} should be between 0 and 1")
    return decomposition_table[torch.ops.aten.binary_cross_entropy.default](x, target, *rest, **named)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {**core_aten_decompositions(), **get_decompositions(overloads(_DECOMPOSED))}
    table[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = _attention_backward
    table[torch.ops.aten._native_multi_head_attention.default] = _multi_head_attention
    table[torch.ops.aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    table[torch.ops.aten.binary_cross_entropy.default] = _binary_cross_entropy
    return {op: decompose for op, decompose in table.items() if op not in RULES}
