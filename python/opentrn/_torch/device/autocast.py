"""`torch.autocast("neuron")`, with the policy that PyTorch has for accelerators (ATen/autocast_mode.h)."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..lowering import tensors_in
from ..rules import overloads

_NARROW = """
    _convolution conv1d.default,padding conv2d.default,padding conv3d.default,padding conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot
    linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell
    gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
"""
_WIDE = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan softplus layer_norm rms_norm
    pow.Tensor_Scalar,Tensor_Tensor,Scalar native_layer_norm group_norm frobenius_norm.dim nuclear_norm.default,dim
    cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    multi_margin_loss binary_cross_entropy binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d
    upsample_bicubic2d _upsample_bicubic2d_aa
    prod.default,dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm sum.default,dim_IntList
    linalg_matrix_norm.default,str_ord norm.Scalar,ScalarOpt_dim
"""
_WIDEST_OF_THEIR_OPERANDS = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _is_eligible(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.is_floating_point() and value.dtype != torch.float64 and value.device.type == "neuron"


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(each, dtype) for each in value]
    return value.to(dtype) if _is_eligible(value) else value


def _narrow(_arguments: Any) -> torch.dtype:
    return torch.get_autocast_dtype("neuron")


def _wide(_arguments: Any) -> torch.dtype:
    return torch.float32


def _widest(arguments: Any) -> torch.dtype:
    has_wide = any(each.dtype == torch.float32 for each in tensors_in(arguments) if _is_eligible(each))
    return torch.float32 if has_wide else _narrow(arguments)


def call(op: Any, choose: Callable[[Any], torch.dtype], /, *arguments: Any, **named: Any) -> Any:
    dtype = choose(arguments)
    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        return op(*_cast([*arguments], dtype), **{name: _cast(value, dtype) for name, value in named.items()})


def register(library: torch.library.Library) -> None:
    for names, choose in {_NARROW: _narrow, _WIDE: _wide, _WIDEST_OF_THEIR_OPERANDS: _widest}.items():
        for op in overloads(names):
            library.impl(op, functools.partial(call, op, choose), "AutocastPrivateUse1")
