"""`torch_neuronx.analyze`: each operation of a function, compiled alone."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree

from ... import _native
from ..._errors import Error
from ..translate import source_of
from . import nesting
from .capture import capture, lowered, obstacles
from .compiling import compile_module


def _failure(op: Any, arguments: Any, named: Any) -> str | None:
    """The vendor's name for the stage at which a call fails, if it does."""
    leaves, structure = pytree.tree_flatten((arguments, named))

    def call(*tensors: Tensor) -> Any:
        given = iter(tensors)
        arguments, named = structure.unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves])
        return op(*arguments, **named)

    try:
        module = lowered(call, [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)])
    except Error:
        return "Lowering to HLO"
    if obstacles(module):
        return "Lowering to HLO"
    try:
        if any(node.meta["val"].numel() for node in module.graph.output_node().args[0]):
            compile_module(module, _native.Flags())
    except Error:
        return "neuronx-cc"
    return None


class _Survey(Interpreter):
    def __init__(self, module: torch.fx.GraphModule, ignored: Collection[str]) -> None:
        super().__init__(module)
        self.ignored = ignored
        self.supported: Counter[str] = Counter()
        self.unsupported: list[dict[str, str]] = []
        self.failures: dict[str, str | None] = {}

    def run_node(self, node: Node) -> Any:
        if isinstance(node.target, torch._ops.OpOverload) and (kind := node.target._schema.name) not in self.ignored:
            call = self.fetch_args_kwargs_from_env(node)
            form = repr((node.target, pytree.tree_map_only(Tensor, lambda x: (x.dtype, x.shape), call)))
            if form not in self.failures:
                self.failures[form] = _failure(node.target, *call)
            if (stage := self.failures[form]) is None:
                self.supported[kind] += 1
            else:
                place = "{}({})".format(*source_of(node))
                self.unsupported.append({"kind": kind, "failureAt": stage, "call": place, "opGraph": form})
        return super().run_node(node)


def analyze(function: Callable[..., Any], examples: Any, ignored: Collection[str]) -> dict[str, Any]:
    captured = capture(function, examples, as_written=True)
    for node in captured.module.graph.find_nodes(op="get_attr"):
        # The survey runs the operations again, and must leave the model's buffers alone.
        if isinstance(value := getattr(captured.module, node.target), Tensor) and not value.requires_grad:
            setattr(captured.module, node.target, torch.nn.Parameter(value.clone(), requires_grad=False))
    survey = _Survey(captured.module, ignored)
    with torch.no_grad():
        survey.run(*nesting.tensors(captured.inputs))
    total = survey.supported.total() + len(survey.unsupported)
    return {
        "support_percentage": f"{survey.supported.total() / total if total else 1:.2%}",
        "supported_operators": dict(survey.supported),
        "unsupported_operators": survey.unsupported,
    }
