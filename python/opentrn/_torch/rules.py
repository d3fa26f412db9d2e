"""The table of ATen operations that can be written in HLO."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .checks import Checks
from .hlo import Graph, Number, Shape, Value

ELEMENTS = {
    torch.bool: "pred",
    **{getattr(torch, f"int{bits}"): f"s{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    torch.bfloat16: "bf16",
    torch.complex64: "c64",
    torch.complex128: "c128",
    torch.float8_e4m3fn: "f8e4m3fn",
    torch.float8_e5m2: "f8e5m2",
}


@dataclass
class Call:
    """What a rule knows besides its arguments."""

    graph: Graph
    target: str
    """The chip."""
    examples: Sequence[Any]
    """The arguments as PyTorch traced them, with their strides."""
    result: Any
    """Likewise. A rule's values are converted to its types, and reshaped to its shapes."""
    random_bits: Callable[[Shape], Value]
    checks: Checks

    @property
    def _first(self) -> torch.Tensor:
        return self.result if isinstance(self.result, torch.Tensor) else self.result[0]

    @property
    def shape(self) -> Shape:
        return tuple(self._first.shape)

    @property
    def element(self) -> str:
        return ELEMENTS[self._first.dtype]

    def operand(self, x: Value | Number, element: str | None = None) -> Value:
        """With the result's shape, and unless `element` is given, in the type in which the result is computed."""
        element = element or ("f32" if self.element[0] in "fb" and self.element != "f64" else self.element)
        return x.to(element).expand(self.shape) if isinstance(x, Value) else self.graph.full(x, element, self.shape)


Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}
# For an operation of which only some forms have a rule: from its arguments, as traced, to whether this one has.
CONDITIONS: dict[Any, Callable[..., bool]] = {}
TAKE_COMPLEX: set[Any] = set()


def overloads(names: str) -> list[Any]:
    """Reads words such as `relu`, `add.Tensor,Scalar` and `prims::iota`. What this PyTorch lacks is left out."""
    found = []
    for word in names.split():
        space, _, word = word.rpartition("::")
        name, _, forms = word.partition(".")
        packet = getattr(getattr(torch.ops, space or "aten"), name, None)
        found += [getattr(packet, form or "default", None) for form in forms.split(",")]
    return [op for op in found if op is not None]


def rule(names: str, when: Callable[..., bool] | None = None, takes_complex: bool = False) -> Callable[[Rule], Rule]:
    """A rule takes a `Call`, and then all of the operation's arguments in the order of its schema."""

    def register(function: Rule) -> Rule:
        for op in overloads(names):
            RULES[op] = function
            CONDITIONS.update({op: when} if when else {})
            TAKE_COMPLEX.update([op] * takes_complex)
        return function

    return register


def axis(x: Value, dimension: int) -> int:
    return dimension % max(x.rank, 1)


def axes(x: Value, dimensions: Sequence[int] | int | None) -> list[int]:
    """None listed means all."""
    listed = [dimensions] if isinstance(dimensions, int) else dimensions or range(x.rank)
    return [axis(x, dimension) for dimension in listed] if x.rank else []


def at_least_1d(x: Value) -> Value:
    return x.reshape(x.shape or (1,))


def widened(x: torch.Tensor) -> torch.Tensor:
    """In float32, unless its type is wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
