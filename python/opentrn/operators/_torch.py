"""An operator as `torch.ops.opentrn.gpsimd_operator`, which runs by itself and which `torch.compile` can trace."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from . import _hlo


def _empty(sizes: list[int], ranks: list[int], dtypes: str) -> list[torch.Tensor]:
    rest = iter(sizes)
    pairs = zip(ranks, dtypes.split(), strict=True)
    return [torch.empty(list(islice(rest, rank)), dtype=getattr(torch, name)) for rank, name in pairs]


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """By way of bytes, because `Tensor.numpy` knows neither bfloat16 nor the 8-bit floats."""
    name = _hlo.type_name(tensor.dtype)
    if tensor.numel() == 0:
        return np.empty(tensor.shape, name)
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().view(name).reshape(tensor.shape)


@torch.library.custom_op("opentrn::gpsimd_operator", mutates_args=())
def _operator(
    inputs: list[torch.Tensor], config: str, sizes: list[int], ranks: list[int], dtypes: str
) -> list[torch.Tensor]:
    outputs = _empty(sizes, ranks, dtypes)
    described = [(tuple(each.shape), _hlo.type_name(each.dtype)) for each in outputs]
    for output, result in zip(outputs, _hlo.call(config, [*map(_as_array, inputs)], described), strict=True):
        _as_array(output)[...] = result
    return outputs


@_operator.register_fake
def _shapes(
    inputs: list[torch.Tensor], config: str, sizes: list[int], ranks: list[int], dtypes: str
) -> list[torch.Tensor]:
    return _empty(sizes, ranks, dtypes)


def call(config: str, inputs: Sequence[Any], outputs: Sequence[_hlo.Described]) -> list[Any]:
    sizes = [size for shape, _ in outputs for size in shape]
    ranks = [len(shape) for shape, _ in outputs]
    tensors = [torch.as_tensor(each) for each in inputs]
    return _operator(tensors, config, sizes, ranks, " ".join(dtype for _, dtype in outputs))
