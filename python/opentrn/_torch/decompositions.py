"""The operations that PyTorch rewrites into others before the rules see them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch.nn import functional

from . import linalg, resampling, statistics
from .rules import RULES, overloads

# Beyond those that give core ATen.
_DECOMPOSED = """
    _native_batch_norm_legit.default,no_stats _native_batch_norm_legit_functional native_batch_norm
    native_batch_norm_backward native_layer_norm_backward native_group_norm native_group_norm_backward elu
    embedding_dense_backward grid_sampler_2d col2im arange.default,start linalg_vector_norm clamp_min.default,Tensor
    clamp_max.default,Tensor reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d upsample_nearest1d.default,vec upsample_nearest2d.default,vec upsample_nearest3d.default,vec
    upsample_linear1d.default,vec upsample_bilinear2d.default,vec upsample_bicubic2d.default,vec
    upsample_trilinear3d.default,vec adaptive_max_pool2d unfold as_strided_copy std_mean.correction dot
    logsumexp
"""
# Primitives that PyTorch's decompositions call, and that have rules under ATen's names.
_SAME_IN_ATEN = "abs add bitwise_and bitwise_or erfc fmax fmin hypot maximum minimum mul ne neg pow signbit sub where"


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


def _matrix_times_vector(x: Tensor, y: Tensor) -> Tensor:
    return torch.mm(x, y.unsqueeze(1)).squeeze(1)


def _sum_and_product(term: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(term.expand(len(x)).unsqueeze(1), x, y.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)


def _sum_of_products(term: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(term, x.transpose(0, 1).flatten(1), y.flatten(0, 1), beta=beta, alpha=alpha)


def _put(x: Tensor, index: Tensor, new: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put([index.reshape(-1)], new.reshape(-1), accumulate).view(x.shape)


def _index_reduce(x: Tensor, dim: int, index: Tensor, new: Tensor, how: str, *, include_self: bool = True) -> Tensor:
    new = torch.atleast_1d(new)
    index = index.long().reshape([-1 if n == dim % new.ndim else 1 for n in range(new.ndim)]).expand(new.shape)
    return torch.atleast_1d(x).scatter_reduce(dim, index, new, how, include_self=include_self).view(x.shape)


def _shrink_gradient(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return gradient.masked_fill(x.abs() <= limit, 0)


# Ours, which come before PyTorch's.
OWN: dict[Any, Any] = {
    op: decompose
    for names, decompose in {
        "_native_multi_head_attention": _multi_head_attention,
        "_transformer_encoder_layer_fwd": _encoder_layer,
        "binary_cross_entropy": _binary_cross_entropy,
        "_grouped_mm": grouped_product,
        "mv": _matrix_times_vector,
        "addmv": _sum_and_product,
        "addbmm": _sum_of_products,
        "put": _put,
        "index_reduce": _index_reduce,
        "hardshrink_backward softshrink_backward": _shrink_gradient,
    }.items()
    for op in overloads(names)
}
OWN.update(linalg.DECOMPOSITIONS)
OWN.update(resampling.DECOMPOSITIONS)
OWN.update(statistics.DECOMPOSITIONS)


def _is_worth_trying(op: Any) -> bool:
    """PyTorch's whole table also takes views apart, and gives each primitive the operation that it stands for."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or op.is_view or op._schema.is_mutable:
        return False
    name = op._opname.removeprefix("special_")
    return not hasattr(torch.ops.prims, name) and not name.startswith(("sym_", "_assert", "lift", "_local_scalar"))


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """For compiled graphs."""
    rest = {op: decompose for op, decompose in decomposition_table.items() if _is_worth_trying(op)}
    # Dynamo writes an optimiser's updates with this one, which only Inductor defines.
    from torch._inductor.inductor_prims import fma

    rest[fma] = lambda x, y, z: x * y + z
    for name in _SAME_IN_ATEN.split():
        rest[getattr(torch.ops.prims, name).default] = getattr(torch, name)
    table = {**rest, **core_aten_decompositions(), **get_decompositions(overloads(_DECOMPOSED)), **OWN}
    return {op: decompose for op, decompose in table.items() if op not in RULES}
