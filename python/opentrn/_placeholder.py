"""Tensors that have a shape and a type, but no values."""

import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ._errors import InputError


@dataclass(frozen=True, init=False)
class Placeholder:
    """Stands for a tensor where a kernel is compiled, checked or profiled, and not run."""

    __module__ = "opentrn"

    shape: tuple[int, ...]
    dtype: Any

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        """`dtype` is a type of NKI, NumPy, JAX or PyTorch, or its name."""
        try:
            sizes = tuple(map(operator.index, shape))
        except TypeError:
            raise InputError(f"a placeholder's shape is a sequence of integers, not {shape!r}") from None
        if any(size < 0 for size in sizes):
            raise InputError(f"a placeholder's shape cannot hold a negative size, as {sizes} does")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", dtype)


def is_placeholder(value: Any) -> bool:
    """Whether it is ours, or JAX's."""
    return isinstance(value, (Placeholder, getattr(sys.modules.get("jax"), "ShapeDtypeStruct", ())))


def lacks_values(value: Any) -> bool:
    """Whether it is a placeholder, or a tensor on PyTorch's meta device."""
    return is_placeholder(value) or getattr(value, "is_meta", False)
