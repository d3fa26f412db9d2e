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


def grouped_product(
    x: Tensor, y: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """A matmul for each expert. `offs` has where each group ends, along the dimension that a matrix does not share.

    The sizes of a graph are fixed, so every group takes all of that dimension, and what is not its own is masked.
    """
    if bias is not None or out_dtype not in (None, x.dtype):
        raise RuntimeError("grouped_mm takes no bias, and no other type for its result")
    if offs is None:
        return x @ y
    if (x.ndim, y.ndim) == (3, 2):
        return grouped_product(y.mT, x.mT, offs).mT.contiguous()
    positions = torch.arange(x.shape[0] if y.ndim == 3 else x.shape[1], device=x.device)
    groups = (positions >= offs[:, None]).sum(0)
    if y.ndim == 3 and len(x) < len(y):
        chosen = (x[:, None] @ y[groups.clamp_max(len(y) - 1)]).squeeze(1)
        return chosen.masked_fill((groups == len(y))[:, None], 0)
    is_foreign = (groups != torch.arange(len(offs), device=x.device)[:, None]).unsqueeze(2)
    if y.ndim == 3:
        return torch.bmm(x.masked_fill(is_foreign, 0), y).masked_fill(is_foreign, 0).sum(0)
    return torch.bmm(x.masked_fill(is_foreign.mT, 0), y.masked_fill(is_foreign, 0))


def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """Equal bounds stand for those of the data."""
    if bins < 1 or low > high:
        raise RuntimeError("torch.histc: bins must be > 0, and max must be larger than min")
    values = x.reshape(-1).float()
    least, most = values.aminmax() if low == high and x.numel() else (values.new_full((), each) for each in (low, high))
    margin = (least == most).float()
    places = ((values - (least - margin)) * bins / (most - least + 2 * margin)).floor().clamp_max(bins - 1)
    places = places.masked_fill((values < least) | (values > most), -1)
    return (places == torch.arange(bins, device=x.device)[:, None]).sum(1).to(x.dtype)


# Ours, which come before PyTorch's.
OWN = {
    op: decompose
    for names, decompose in {
        "_native_multi_head_attention": _multi_head_attention,
        "_transformer_encoder_layer_fwd": _encoder_layer,
        "binary_cross_entropy": _binary_cross_entropy,
        "_grouped_mm": grouped_product,
        "histc": _histogram,
    }.items()
    for op in overloads(names)
}


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """For compiled graphs."""
    table = {**core_aten_decompositions(), **get_decompositions(overloads(_DECOMPOSED)), **OWN}
    return {op: decompose for op, decompose in table.items() if op not in RULES}
