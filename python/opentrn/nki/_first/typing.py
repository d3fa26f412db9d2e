"""`neuronxcc.nki.typing`: annotations for a kernel's parameters and variables. A shape in one is not checked."""

from types import GenericAlias


class _Annotation:
    def __class_getitem__(cls, parameters: object) -> GenericAlias:
        return GenericAlias(cls, parameters)


class mutable(_Annotation):
    """The kernel writes this argument."""


class immutable(_Annotation):
    """The kernel only reads this argument."""


class tensor(_Annotation):
    """A tensor."""


class mutable_tensor(tensor, mutable):
    """A tensor that the kernel updates in place."""
