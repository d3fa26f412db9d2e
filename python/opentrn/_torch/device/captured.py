"""Runs one of Dynamo's graphs on the device without AOTAutograd, where no gradient is needed.

The device already does what AOTAutograd would be for, and far sooner: it decomposes, and it turns views and updates
into values. So the first call runs the graph's own operations, gathered into one NEFF. Later calls give that NEFF
the bytes of other arguments. A graph with symbolic sizes is only run eagerly, where each new size compiles no more
than the operations that see it.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Interpreter, Node

from .. import on_chip
from ..lowering import tensors_in
from ..translate import source_of
from . import executable, pending, seeds
from .layout import Layout, dense, layout_of
from .memory import Memory, Write, memory_of, new_tensor, set_view
from .transfer import is_on_device, upload

_PLAIN_MODULES = ("torch", "_operator", "operator", "builtins", "math")
# For one graph, whose arguments may lie at ever new offsets.
_MOST_REPLAYS = 64


def can_take(module: GraphModule) -> bool:
    """Whether all that it does is PyTorch's own operations on the device's tensors, with no gradient."""
    nodes = module.graph.nodes
    tensors = tensors_in([_example(node) for node in nodes if not _is_only_uploaded(node)])
    if not tensors or not all(type(x) is FakeTensor and is_on_device(x) and x.grad_fn is None for x in tensors):
        return False
    calls = (node for node in nodes if node.op not in ("placeholder", "call_method", "output"))
    return all(node.op == "call_function" and _is_pytorchs(node.target) for node in calls)


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_only_uploaded(node: Node) -> bool:
    """Once, since each `to` makes a tensor of its own."""
    is_on_cpu = node.op == "placeholder" and type(_example(node)) is FakeTensor and _example(node).is_cpu
    are_uploads = all(user.target == "to" and is_on_device(_example(user)) for user in node.users)
    return is_on_cpu and len(node.users) <= 1 and are_uploads


def _is_pytorchs(target: Any) -> bool:
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).startswith(("aten.", "prims."))
    if isinstance(target, torch._ops.OperatorBase):
        return False
    owner = getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")
    return owner.partition(".")[0] in _PLAIN_MODULES and not owner.startswith("torch.distributed")


class _Located(Interpreter):
    def run_node(self, node: Node) -> Any:
        pending.graph.line = source_of(node)
        result = super().run_node(node)
        pending.graph.makers.append((len(pending.graph.steps), node))
        return result


class _Result(NamedTuple):
    storage: int
    layout: Layout
    offset: int
    argument: int | None
    """The argument that it is, if any."""


class _Replay(NamedTuple):
    """Storages are numbered: those of the arguments, and then the new ones."""

    recording: pending.Pending
    reads: list[tuple[int, int, int, int]]
    """A step, and the storage and the bytes that it takes."""
    writes: list[tuple[int, Write]]
    new_sizes: list[int]
    results: list[_Result]


def _state(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """What a replay depends on and Dynamo may not guard, and what a graph could change that a replay would not."""
    first: dict[Memory, int] = {}
    places = [
        (first.setdefault(memory := memory_of(x), n), memory.size, x.storage_offset(), layout_of(x))
        for n, x in enumerate(tensors)
    ]
    return *places, torch.is_grad_enabled(), torch.is_autocast_enabled("neuron")


class Captured:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        examples = map(_example, module.graph.nodes)
        self.is_static = not any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in examples)
        self.replays: dict[tuple[Any, ...], _Replay] = {}

    def __call__(self, *arguments: Any) -> Any:
        on_chip.note_run()
        if not self.is_static:
            return self.module(*arguments)
        with pending.lock:
            pending.flush()
            arguments = tuple(upload(x) if x.is_cpu else x for x in arguments)
            state = _state(arguments)
            if replay := self.replays.get(state):
                return _run(replay, arguments)
            # `x.data = y` gives an argument another storage.
            memories = [*map(memory_of, arguments)]
            with pending.as_one_graph() as graph:
                results = _Located(self.module, garbage_collect_values=True).run(*arguments)
                are_in_place = state == _state(arguments) and memories == [*map(memory_of, arguments)]
                is_whole = graph is pending.graph and not graph.was_seen and are_in_place
                replay = _replay_of(graph, arguments, results) if is_whole else None
            if replay:
                self.replays = {state: replay, **dict([*self.replays.items()][:_MOST_REPLAYS])}
            return results


def _replay_of(graph: pending.Pending, arguments: Sequence[Tensor], results: Sequence[Any]) -> _Replay | None:
    if not all(is_on_device(x) and not x.is_conj() and not x.is_neg() for x in results):
        return None
    numbers = {memory_of(x): n for n, x in enumerate(arguments)}
    new = [memory for memory in dict.fromkeys(map(memory_of, [*results, *graph.kept])) if memory not in numbers]
    numbers.update((memory, len(arguments) + n) for n, memory in enumerate(new))
    given = {id(memory): n for memory, n in numbers.items() if n < len(arguments)}
    reads = [
        (step, given[owner], start, stop) for step, (owner, start, stop) in graph.origins.items() if owner in given
    ]
    writes = [(numbers.get(memory, -1), write) for memory, write in graph.live_writes()]
    if any(storage < 0 for storage, _ in writes):
        return None
    positions = {id(x): n for n, x in enumerate(arguments)}
    described = [
        _Result(numbers[memory_of(x)], layout_of(x), x.storage_offset(), positions.get(id(x))) for x in results
    ]
    recording = copy.copy(graph)
    recording.held = []
    # What is left are constants.
    recording.arrays = {step: graph.arrays[step] for step in graph.arrays.keys() - {read[0] for read in reads}}
    return _Replay(recording, reads, writes, [memory.size for memory in new], described)


def _run(replay: _Replay, arguments: Sequence[Tensor]) -> tuple[Tensor, ...]:
    storages = [x.untyped_storage() for x in arguments]
    storages += [new_tensor(dense(torch.uint8, (size,))).untyped_storage() for size in replay.new_sizes]
    recording = copy.copy(replay.recording)
    recording.arrays = {
        **recording.arrays,
        **{step: storages[n].memory.between(start, stop) for step, n, start, stop in replay.reads},
        **{step: seeds.draw() for step in recording.draws},
    }
    outputs, error = executable.run(recording, [write for _, write in replay.writes])
    if error is not None:
        raise error
    for (n, write), data in zip(replay.writes, outputs, strict=True):
        storages[n].memory.store(write.start, data)
    torch.autograd.graph.increment_version([arguments[n] for n, _ in replay.writes if n < len(arguments)])
    bases = dict(enumerate(arguments))

    def view(storage: int, layout: Layout, offset: int) -> Tensor:
        """Autograd notices an update through it only if it comes from the other tensors of its storage."""
        if (base := bases.get(storage)) is not None and base.dtype is layout.dtype:
            return base.detach().as_strided(layout.shape, layout.strides, offset)
        bases[storage] = set_view(storages[storage], layout, offset)
        return bases[storage]

    return tuple(
        view(storage, layout, offset) if argument is None else arguments[argument]
        for storage, layout, offset, argument in replay.results
    )
