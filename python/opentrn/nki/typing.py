"""Annotations for a kernel's parameters. They have no effect: an argument is mutable if the kernel writes it."""

from typing import Any


class tensor:
    """A tensor, optionally with its shape: `tensor[128, 512]`."""

    def __class_getitem__(cls, shape: Any) -> type:
        return cls


class mutable_tensor(tensor):
    """A tensor that the kernel updates in place."""
