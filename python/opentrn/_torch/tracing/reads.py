"""What Python learns of the examples' values while a function is traced. The trace keeps that for all inputs."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from ..lowering import tensors_in
from ..source import Line, described
from ..translate import source_of

aten = torch.ops.aten

# The tracer sees the last five only on a tensor that it follows, and not inside a constructor such as `torch.Tensor`.
_READING_THEIR_TENSOR = [
    getattr(Tensor, name)
    for name in "tolist numpy __array__ __dlpack__ item __bool__ __int__ __float__ __index__".split()
]
_READING_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_READING_POSITIONS = (torch.tensor_split, Tensor.tensor_split)


def _unseen_reads(function: Any, arguments: Sequence[Any], named: dict[str, Any]) -> list[Tensor]:
    if function in _READING_THEIR_TENSOR:
        return [arguments[0]]
    if function in _READING_LISTS:
        return tensors_in([each for each in (*arguments, *named.values()) if isinstance(each, list | tuple)])
    if function in _READING_POSITIONS:
        return tensors_in([arguments[1:], [value for name, value in named.items() if name != "input"]])
    return []


class Noting(torch.overrides.TorchFunctionMode):
    """Leaves a read in the graph for those that the tracer may not see."""

    def __init__(self, states: Sequence[Tensor]) -> None:
        super().__init__()
        self.states = states

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _unseen_reads(function, args, kwargs or {}):
            self._note(tensor)
        return function(*args, **(kwargs or {}))

    def _note(self, tensor: Tensor) -> None:
        if (mode := get_proxy_mode()) is None:
            return
        slot = get_proxy_slot(tensor, mode.tracer, None)
        if slot or any(tensor is state for state in self.states):
            operand = slot.proxy if slot else tensor
            mode.tracer.create_proxy("call_function", aten._local_scalar_dense.default, (operand,), {})


def _has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def _varying(module: GraphModule, states: Sequence[Tensor]) -> set[Node]:
    """The nodes that depend on inputs or states, also by a write through another view of the same storage."""
    owners: dict[Node, Node] = {}
    varying_owners: set[Node] = set()
    varying: set[Node] = set()
    for node in module.graph.nodes:
        returns = node.target._schema.returns if isinstance(node.target, torch._ops.OpOverload) else []
        is_alias = node.target is operator.getitem or any(each.alias_info for each in returns)
        owners[node] = owners.get(node.kwargs.get("out") or node.args[0], node) if is_alias else node
        is_state = node.op == "get_attr" and any(operator.attrgetter(node.target)(module) is x for x in states)
        if node.op == "placeholder" or is_state or any(owners[each] in varying_owners for each in node.all_input_nodes):
            varying_owners.add(owners[node])
            varying.add(node)
    return varying


def _needed(module: GraphModule) -> set[Node]:
    needed: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if node.op == "output" or not needed.isdisjoint(node.users):
            needed.add(node)
    return needed


def _has_size_from_values(node: Node) -> bool:
    if node.target is aten.index.Tensor:
        return any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in([n.meta["val"] for n in node.args[1] if n]))
    return _has_tag(node, torch.Tag.dynamic_output_shape)


def warn_and_drop(module: GraphModule, states: Sequence[Tensor]) -> None:
    """A result whose size depends on values is refused later, unless only Python has used it, for that size."""
    varying = _varying(module, states)
    needed = _needed(module)
    lines: dict[Line, None] = {}
    for node in list(module.graph.nodes):
        is_read = _has_tag(node, torch.Tag.data_dependent_output)
        if node in varying and (is_read or (node not in needed and _has_size_from_values(node))):
            lines[source_of(node)] = None
        if (is_read or str(node.target).startswith("aten._assert_")) and not node.users:
            module.graph.erase_node(node)
    for line in lines:
        what = described("Python read a value that depends on the inputs", line)
        message = f"{what}. The trace keeps the example's value, so it may be wrong for other inputs"
        warnings.warn(message, torch.jit.TracerWarning, stacklevel=2)
