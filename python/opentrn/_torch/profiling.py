"""Finds the module and the line that each part of a NEFF's time belongs to.

A NEFF's critical path is divided among its HLO instructions, and each of those is named after what made it: a step of
the eager device, or a node of a compiled graph. Layers share their NEFFs, so a NEFF says nothing of modules itself.

- An eager step's module is the innermost one on Python's stack as the step is recorded. Hooks would say the same, but
  Dynamo would trace them, and compile other graphs than it does without a profile.
- A backward step has the place at which its autograd node was made. Nodes are numbered in that order.
- A compiled node's module is the one that Dynamo noted, inside the one that is calling the graph now.
"""

import bisect
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.fx import Node

from .._breakdown import NO_MODULE, Breakdown, ModulePath, Place, without_numbers
from .._model import Model
from .lowering import tensors_in
from .source import UNKNOWN, Line, calling_line, frames_of, is_framework

# What an HLO instruction was made for.
Maker: TypeAlias = Place | Node

_ACCUMULATING: ModulePath = ("(accumulating gradients)",)
_MODULE_CALL = nn.Module._call_impl.__code__
_next_node_number = torch._C._autograd._get_sequence_nr


class _Forward(threading.local):
    """The places at which a thread has made autograd nodes, with the number of the last node of each."""

    def __init__(self) -> None:
        self.first = _next_node_number()
        self.numbers: list[int] = []
        self.places: list[Place] = []

    def note(self, place: Place) -> None:
        number = _next_node_number() - 1
        if number >= self.first and (not self.numbers or number > self.numbers[-1]):
            self.numbers.append(number)
            self.places.append(place)

    def place_of(self, node: Any) -> Place:
        """A view is no step, so its node has the place of the next step."""
        if node is not None and node.name().endswith("AccumulateGrad"):
            return Place(_ACCUMULATING, UNKNOWN, True)
        if node is None or node._sequence_nr() < self.first or not self.places:
            return Place(NO_MODULE, UNKNOWN, True)
        return self.places[min(bisect.bisect_left(self.numbers, node._sequence_nr()), len(self.places) - 1)]


class _Traced(NamedTuple):
    """What Dynamo noted of a node."""

    modules: list[tuple[str, str]]
    """From the outermost: each module's name in the one before, or none if it is a variable, and its class."""
    line: Line
    twins: Hashable
    """The same for the nodes that do the same work in each layer."""


class Observer:
    def __init__(self) -> None:
        self.breakdowns: list[Breakdown] = []
        self.kinds: dict[ModulePath, str] = {}
        # By identity, with the module, which keeps that from passing to another.
        self._paths: dict[int, tuple[ModulePath, Any]] = {}
        # Those of the outermost modules of each class, in the order of their first calls.
        self._designs: dict[str, dict[Hashable, int]] = defaultdict(dict)
        self._forward = _Forward()
        self._timings: dict[Model, tuple[float, dict[str, float]]] = {}
        self._traced: dict[Node, _Traced] = {}

    def here(self) -> Place:
        """That of the operation which this thread is calling."""
        line = None
        owners = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_name != "_engine_run_backward":
            code = frame.f_code
            if line is None and not is_framework(code.co_filename):
                line = code.co_filename, frame.f_lineno
            is_step = code.co_name == "step" and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)
            if is_step or code is _MODULE_CALL:
                owners.append(frame.f_locals["self"])
            frame = frame.f_back
        for owner in reversed(owners):
            if id(owner) not in self._paths:
                self._enter(owner, (self._outermost_name(_uncompiled(owner)),))
        path = self._paths[id(owners[0])][0] if owners else None
        if frame is None:
            place = Place(path or NO_MODULE, line or UNKNOWN, False)
            self._forward.note(place)
            return place
        # A checkpoint calls modules in the backward pass, and an `autograd.Function` has lines of its own there.
        made_at = self._forward.place_of(torch._C._current_autograd_node())
        return Place(path or made_at.path, line or (made_at.line if made_at.line[0] else calling_line()), True)

    def _outermost_name(self, owner: Any) -> str:
        """Its class. Another design of that class, such as a student beside its teacher, is numbered."""
        kind = type(owner).__name__
        designs = self._designs[kind]
        number = designs.setdefault(_design(owner) if isinstance(owner, nn.Module) else (), len(designs) + 1)
        return kind if number == 1 else f"{kind}#{number}"

    def _enter(self, owner: Any, path: ModulePath) -> None:
        module = _uncompiled(owner)
        self._paths[id(owner)] = self._paths[id(module)] = path, owner
        self.kinds[path] = type(module).__name__
        for name, child in _children(module) if isinstance(module, nn.Module) else ():
            # One that was called by itself earlier belongs to its parent from now on. A shared one has its first name.
            if id(child) not in self._paths or len(self._paths[id(child)][0]) == 1:
                self._enter(child, (*path, name))

    def add(self, times: Mapping[Place, float]) -> None:
        """One execution."""
        for breakdown in self.breakdowns:
            breakdown.executions += 1
            for place, ns in times.items():
                breakdown._times[place] += ns

    def divide(
        self, model: Model, inputs: Sequence[np.ndarray], maker_of: Callable[[str], Maker | None], nodes: Iterable[Node]
    ) -> None:
        """Adds an execution of a graph on these bytes. `nodes` are all that it has, if it was compiled."""
        here = self.here()
        total, by_name = self._timing(model, inputs)
        times: dict[Place, float] = defaultdict(float)
        by_twins: dict[Hashable, float] = defaultdict(float)
        for name, ns in by_name.items():
            # The text of HLO numbers the instructions that share a name.
            maker = maker_of(name.partition(".")[0])
            if isinstance(maker, Node):
                by_twins[self._traced_of(maker).twins] += ns
            elif maker is not None:
                times[maker] += ns
        # The compiler may make one loop of all layers, whose instructions have the names of the first.
        twins = defaultdict(list)
        for traced in map(self._traced_of, nodes):
            twins[traced.twins].append(traced)
        for key, ns in by_twins.items():
            for traced in twins[key]:
                times[self._place_of(traced, here)] += ns / len(twins[key])
        # What no instruction has asked for, such as the start of the program, is shared out.
        placed = sum(times.values())
        self.add({place: ns * total / placed for place, ns in times.items()} if placed else {here: total})

    def _timing(self, model: Model, inputs: Sequence[np.ndarray]) -> tuple[float, dict[str, float]]:
        if model in self._timings:
            return self._timings[model]
        profile = model._native.profile(inputs, None)
        timing = profile.total_ns(), profile.critical_ns_by_name()
        if not profile.depends_on_data():
            self._timings[model] = timing
        return timing

    def _traced_of(self, node: Node) -> _Traced:
        if node not in self._traced:
            modules = [*_modules_of(node)]
            line = next((line for line in reversed(frames_of(node)) if not is_framework(line[0])), UNKNOWN)
            examples = [each.meta.get("val", each.meta.get("example_value")) for each in (node, *node.all_input_nodes)]
            shapes = str([(tensor.dtype, tensor.shape) for tensor in tensors_in(examples)])
            design = tuple((without_numbers(name), kind) for name, kind in modules)
            self._traced[node] = _Traced(modules, line, (design, line, str(node.target), shapes))
        return self._traced[node]

    def _place_of(self, traced: _Traced, caller: Place) -> Place:
        path = () if caller.path == NO_MODULE else caller.path
        for name, kind in traced.modules:
            if name or self.kinds.get(path) != kind:
                path = (*path, name or kind)
                self.kinds.setdefault(path, kind)
        return Place(path or NO_MODULE, traced.line if traced.line[0] else caller.line, caller.is_backward)


def _uncompiled(owner: Any) -> Any:
    """`torch.compile` wraps a module in another."""
    return getattr(owner, "_modules", {}).get("_orig_mod", owner)


def _design(module: nn.Module) -> Hashable:
    """A lazy parameter has a `size()` before it has a `shape`."""
    parts = tuple((name, type(part).__name__) for name, part in module.named_modules())
    return parts, tuple(parameter.size() for parameter in module.parameters())


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A list of modules is never called, so its members count as its owner's."""
    for name, child in module.named_children():
        if type(child) in (nn.ModuleList, nn.ModuleDict):
            yield from ((f"{name}.{inner}", member) for inner, member in _children(child))
        else:
            yield name, child


def _modules_of(node: Node) -> Iterator[tuple[str, str]]:
    """Dynamo has an expression for each, such as `L['self'].layers[slice(None, 2, None)][0].mlp`."""
    outer = ""
    for source, kind in (node.meta.get("fwd_nn_module_stack") or node.meta.get("nn_module_stack") or {}).values():
        attributes = re.sub(r"^[^\]]*\]|\[slice\([^)]*\)\]|\._modules|\._orig_mod", "", source)
        name = ".".join(re.findall(r"\w+", attributes))
        if not name or name != outer:
            yield name.removeprefix(f"{outer}."), getattr(kind, "__name__", str(kind))
        outer = name
