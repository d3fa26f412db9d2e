"""From a run of FX nodes to HLO, for one set of shapes."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from .._errors import UnsupportedError
from . import elementwise, movement, operators, products, reductions  # noqa: F401  They fill the table.
from .checks import Checks
from .hlo import Graph, Shape, Value
from .rules import CONDITIONS, ELEMENTS, RULES, Call


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[Any] = []
    map_aggregate(value, found.append)
    return [each for each in found if isinstance(each, torch.Tensor)]


def arguments_of(node: Node, value_of: Callable[[Node], Any]) -> list[Any]:
    """All of them, in the order of the schema."""
    rest = node.target._schema.arguments[len(node.args) :]
    return [*map_arg([*node.args, *(node.kwargs.get(each.name, each.default_value) for each in rest)], value_of)]


def source_of(node: Node) -> tuple[str, int]:
    """The innermost line that is not PyTorch's own."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    file, line = (
        [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")] or frames or [("", 0)]
    )[-1]
    return file, int(line)


def describe(node: Node, what: str) -> str:
    file, line = source_of(node)
    return f"{what}, from {file}:{line}" if file else what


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
    arguments = arguments_of(node, lambda each: each.meta.get("val"))
    for tensor in tensors_in([arguments, node.meta.get("val")]):
        if tensor.dtype not in ELEMENTS or tensor.layout != torch.strided or tensor.device.type != "cpu":
            return f"{node.target} on a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}"
    if node.target in CONDITIONS and not CONDITIONS[node.target](*arguments):
        return f"this form of {node.target}"
    return None


class Translation:
    """`examples` has the traced value of every node, with plain numbers for sizes."""

    def __init__(self, examples: Mapping[Node, Any], target: str) -> None:
        self.graph = Graph()
        self.examples = examples
        self.target = target
        self.values: dict[Node, Any] = {}
        self.state: Value | None = None
        self.checks = Checks()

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
        self.graph.locate(node.name, str(node.target), *source_of(node))
        wanted = result if isinstance(result, list | tuple) else [result]
        values: Any = [None] * len(wanted)
        if any(tensor.numel() for tensor in tensors_in(wanted)):
            examples = arguments_of(node, self.examples.__getitem__)
            origin = str(node.meta.get("original_aten", node.target))
            self.checks.place = describe(node, origin)
            call = Call(self.graph, self.target, examples, result, self._random_bits, self.checks, origin)
            try:
                values = RULES[node.target](call, *arguments_of(node, self.values.__getitem__))
            except UnsupportedError as error:
                raise UnsupportedError(f"not supported: {node.target}: {error}") from None
        values = [
            self._fitted(*pair) for pair in zip(values if isinstance(values, list) else [values], wanted, strict=True)
        ]
        return values if wanted is result else values[0]

    def _fitted(self, value: Value, example: torch.Tensor | None) -> Value | None:
        if example is None:
            return None
        element = ELEMENTS[example.dtype]
        return (
            value.to(element).reshape(example.shape) if example.numel() else self.graph.full(0, element, example.shape)
        )

    def _random_bits(self, shape: Shape) -> Value:
        state = self.state or self.graph.parameter("u64", [2])
        parts = [("u64", (2,)), ("u32", shape)]
        self.state, bits = self.graph.emit_tuple("rng-bit-generator", parts, state, algorithm="rng_three_fry")
        return bits
