"""The types that a NEFF's tensors hold in half of PyTorch's bytes."""

import numpy as np
import torch

from .._errors import InputError

CARRIERS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def narrowed(data: np.ndarray) -> np.ndarray:
    """Takes and gives bytes."""
    wide = data.view(np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    if len(lost := wide[np.isfinite(wide) & np.isinf(narrow)]):
        raise InputError(
            f"a float64 input holds {lost[0]}, which is beyond the range of float32. The chip has no float64, "
            "so it would become infinite"
        )
    return narrow.view(np.uint8)


def widened(data: np.ndarray) -> np.ndarray:
    return data.view(np.float32).astype(np.float64).view(np.uint8)
