"""An FX graph as stages on the chip, with the steps between them that the host takes."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .. import _graphs, _native, _reports
from .._errors import UnsupportedError
from ..nki import _gradient
from . import kernel, on_chip
from .lowering import tensors_in
from .source import described
from .stage import Stage, evaluate
from .translate import obstacle, source_of

# They check what tracing has already made sure of.
_ASSERTIONS = {"aten._assert_tensor_metadata.default", "aten.sym_constrain_range_for_size.default"}
# The chip computes their conditions, and the host chooses which graph to run next.
_CONTROL_FLOW = {torch.ops.higher_order.cond, torch.ops.higher_order.while_loop}
_MOST_LISTED = 10


def _final_views(nodes: list[Node]) -> set[Node]:
    """The views that only become outputs. They compute nothing, and must share memory with their bases."""
    views: set[Node] = set()
    for node in reversed(nodes):
        maker = node.args[0] if node.target is operator.getitem else node
        if getattr(maker.target, "is_view", False) and all(user.op == "output" or user in views for user in node.users):
            views.add(node)
    # A tuple of views is taken apart where it is made.
    return {node for node in views if node.target is not operator.getitem or node.args[0] in views}


def _falls_to_the_cpu(node: Node) -> bool:
    """Of a node that no stage takes. The device runs what is given to it by itself, and reports its own fallbacks."""
    if node.target in (kernel.OPERATION, _gradient.OPERATION) or node.target in _CONTROL_FLOW:
        return False
    # The chip has computed what this raises an error for.
    if torch.ops.aten._linalg_check_errors.default in node.args:
        return False
    return all(tensor.is_cpu for tensor in tensors_in([each.meta.get("val") for each in (node, *node.all_input_nodes)]))


class Program:
    def __init__(self, name: str, module: GraphModule, flags: _graphs.Flags, cpu_fallback: bool) -> None:
        # AOTAutograd then passes the arguments as one list.
        self._boxed_call = True
        self.name = name
        nodes = list(module.graph.nodes)
        self.parameters = [node for node in nodes if node.op == "placeholder"]
        self.constants = {node: operator.attrgetter(node.target)(module) for node in nodes if node.op == "get_attr"}
        for node, constant in self.constants.items():
            if isinstance(constant, GraphModule) and _CONTROL_FLOW.issuperset(user.target for user in node.users):
                self.constants[node] = Program(name, constant, flags, cpu_fallback).unboxed
        self.results = nodes[-1].args[0]
        calls = [node for node in nodes if node.op == "call_function" and str(node.target) not in _ASSERTIONS]
        # The chip computes an assertion's condition, and the host raises.
        last = _final_views(calls) | {node for node in calls if str(node.target).startswith("aten._assert_")}
        refused = {
            node: described(what, source_of(node)) for node in calls if node not in last and (what := obstacle(node))
        }
        reasons = list(dict.fromkeys(why for node, why in refused.items() if _falls_to_the_cpu(node)))
        if reasons and (not cpu_fallback or _native.settings().strict):
            raise _refusal(reasons, cpu_fallback)
        self.fallbacks = reasons

        self.kernels = [node.args[1] for node in calls if node.target is kernel.OPERATION]
        self.traces: list[str] = []
        self.steps: list[Stage | Node] = []
        waiting: list[Node] = []
        for node in calls:
            if node.target is operator.getitem or node in last:
                continue
            together = [node, *(user for user in node.users if user.target is operator.getitem)]
            if node in refused:
                self.steps += [*([Stage(name, waiting, flags)] if waiting else []), *together]
                waiting = []
            else:
                waiting += together
        self.steps += [*([Stage(name, waiting, flags)] if waiting else []), *(node for node in calls if node in last)]

    def __call__(self, arguments: list[Any]) -> Any:
        values = {**self.constants, **dict(zip(self.parameters, arguments, strict=True))}
        arguments.clear()
        self._drop_stale_kernels()
        executions = []
        with torch.no_grad():
            for step in self.steps:
                if isinstance(step, Node):
                    values[step] = evaluate(step, values)
                elif (execution := step.run(values)) is not None:
                    executions.append(execution)
        if _reports.are_wanted():
            on_chip.record(self.name, [execution.report for execution in executions], self.fallbacks)
        return map_arg(self.results, values.__getitem__)

    def unboxed(self, *arguments: Any) -> Any:
        return self([*arguments])

    def _drop_stale_kernels(self) -> None:
        traces = [kernel.present_trace(number) for number in self.kernels]
        if traces != self.traces:
            self.traces = traces
            for step in self.steps:
                if isinstance(step, Stage):
                    step.specialised.clear()


def _refusal(reasons: list[str], cpu_fallback: bool) -> UnsupportedError:
    listed = [*reasons[:_MOST_LISTED], *[f"and {len(reasons) - _MOST_LISTED} more"] * (len(reasons) > _MOST_LISTED)]
    fix = 'To run these on the CPU, pass options={"cpu_fallback": True} to torch.compile.'
    fix = "OPENTRN_STRICT forbids the CPU fallback." if cpu_fallback else fix
    return UnsupportedError("\n  ".join(["not supported on the chip:", *listed]) + f"\n{fix}")
