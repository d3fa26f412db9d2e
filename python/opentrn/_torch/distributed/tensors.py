"""Between the device's tensors and the flat ones that a collective's NEFF takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._errors import UnsupportedError
from ..device.transfer import host_view, is_on_device


def read(tensor: Tensor) -> Tensor:
    if not is_on_device(tensor):
        raise RuntimeError(f"Expected all tensors of a collective to be on neuron:0, but found one on {tensor.device}")
    if tensor.layout != torch.strided:
        raise UnsupportedError(f"not supported: a collective of {tensor.layout} tensors")
    return host_view(tensor).resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])


def write(tensor: Tensor, data: Tensor) -> None:
    """From the start of `data`. As on other devices, autograd does not count it as a change."""
    tensor.data.copy_(data[: tensor.numel()].view(tensor.shape))


def padded(pieces: Sequence[Tensor], count: int) -> Tensor:
    """One after another, each filled up to `count` elements."""
    rows = pieces[0].new_zeros(len(pieces), count)
    for row, piece in zip(rows, pieces, strict=True):
        row[: len(piece)] = piece
    return rows.view(-1)


def described(dtype: torch.dtype, counts: int | list[int]) -> str:
    return f"{counts} {str(dtype).removeprefix('torch.')}"


def check_types(first: Tensor, others: Sequence[Tensor]) -> None:
    for other in others:
        if other.dtype != first.dtype:
            raise TypeError(f"the tensors of a collective must have one type, not {first.dtype} and {other.dtype}")
