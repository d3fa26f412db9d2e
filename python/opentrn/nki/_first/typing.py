"""`neuronxcc.nki.typing`: annotations for a kernel's parameters and variables. A shape in one is not checked."""

from collections.abc import Sequence
from types import GenericAlias
from typing import Any

from ._types import as_dtype


class Placeholder(GenericAlias):
    """`tensor[shape, dtype]`, which can also stand for an argument whose values do not matter."""

    def __getattribute__(self, name: str) -> Any:
        if name not in ("shape", "dtype"):
            return super().__getattribute__(name)
        shape, dtype = self.__args__
        return tuple(shape) if name == "shape" else as_dtype(dtype)


class _Annotation:
    def __class_getitem__(cls, parameters: Any) -> GenericAlias:
        has_both = isinstance(parameters, tuple) and len(parameters) == 2 and isinstance(parameters[0], Sequence)
        return (Placeholder if has_both else GenericAlias)(cls, parameters)


class mutable(_Annotation):
    """The kernel writes this argument."""


class immutable(_Annotation):
    """The kernel only reads this argument."""


class tensor(_Annotation):
    """A tensor."""


class mutable_tensor(tensor, mutable):
    """A tensor that the kernel updates in place."""
