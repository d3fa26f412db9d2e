"""From a run of FX nodes to HLO, for one set of shapes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from . import operators  # noqa: F401  It adds to the table.
from .lowering import Lowering, missing_rule
from .rules import ELEMENTS, RULES
from .source import Line, frames_of, traced_line


def arguments_of(node: Node, value_of: Callable[[Node], Any]) -> list[Any]:
    """All of them, in the order of the schema."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*map_arg([*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)], value_of)]


def source_of(node: Node) -> Line:
    return traced_line(frames_of(node))


def computes_no_tensor(node: Node) -> bool:
    """Whether it is arithmetic on sizes, or takes a tuple apart."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.name().startswith("aten::sym_")
    return node.target is operator.getitem or not isinstance(node.target, torch._ops.OperatorBase)


def obstacle(node: Node) -> str | None:
    """What keeps a node off the chip, if anything does."""
    if computes_no_tensor(node):
        return None
    if node.target not in RULES:
        return str(node.target)
    return missing_rule(node.target, arguments_of(node, lambda each: each.meta.get("val")), node.meta.get("val"))


class Translation(Lowering):
    """`examples` has the traced value of every node, with plain numbers for sizes."""

    def __init__(self, examples: Mapping[Node, Any], target: str) -> None:
        super().__init__(target)
        self.examples = examples
        self.values: dict[Node, Any] = {}

    def text(self, name: str, inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> str:
        """The parameters are the tensors among `inputs`, then a seed if `self.state` is set. The results are
        `outputs`, then those of `self.checks`."""
        for node in inputs:
            example = self.examples[node]
            self.graph.prefix = node.name
            is_tensor = isinstance(example, torch.Tensor)
            self.values[node] = self.graph.parameter(ELEMENTS[example.dtype], example.shape) if is_tensor else example
        for node in nodes:
            self.values[node] = self._node(node)
        results = [self.values[node].transpose(self.order(node)) for node in outputs]
        return self.graph.text(name, [*results, *self.checks.outputs()])

    def order(self, node: Node) -> list[int]:
        """The order of an output's dimensions in memory, which is the one that PyTorch would give it."""
        example = self.examples[node]
        return sorted(range(example.ndim), key=lambda n: 0 if example.is_contiguous() else -example.stride(n))

    def _node(self, node: Node) -> Any:
        result = self.examples[node]
        if node.target is operator.getitem:
            return self.values[node.args[0]][node.args[1]]
        if computes_no_tensor(node):
            return result
        line = source_of(node)
        origin = str(node.meta.get("original_aten", node.target))
        self.graph.locate(node.name, str(node.target), *line)
        self.checks.place = origin, line
        arguments = arguments_of(node, self.values.__getitem__)
        return self.apply(node.target, arguments, arguments_of(node, self.examples.__getitem__), result)
