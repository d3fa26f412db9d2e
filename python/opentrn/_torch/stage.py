"""A run of nodes that becomes one NEFF for each set of shapes."""

import math
import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Node
from torch.fx.node import map_arg

from .. import _breakdown, _graphs
from .._model import Model, Outputs
from .._tensors import TensorSpec, as_bytes
from . import on_chip
from .checks import Checks
from .device import seeds
from .device.transfer import adopt, host_view
from .lowering import OUR_OWN_FORMS, tensors_in
from .ports import CARRIERS, narrowed
from .translate import Translation


def evaluate(node: Node, values: dict[Node, Any]) -> Any:
    arguments, named = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*arguments, **named)


def as_port(tensor: torch.Tensor, spec: TensorSpec) -> np.ndarray:
    """With no copy where the tensor is in C order."""
    tensor = tensor.detach() if tensor.is_cpu else host_view(tensor)
    data = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    return (narrowed(data) if tensor.dtype in CARRIERS else data).view(spec.dtype).reshape(spec.shape)


class _Result(NamedTuple):
    node: Node
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    order: list[int]
    is_on_device: bool

    def allocate(self) -> torch.Tensor:
        return torch.empty(
            [self.shape[n] for n in self.order], dtype=CARRIERS.get(self.dtype, self.dtype), device="cpu"
        )

    def finish(self, written: torch.Tensor) -> torch.Tensor:
        tensor = self._as_traced(written)
        return adopt(tensor) if self.is_on_device else tensor

    def _as_traced(self, written: torch.Tensor) -> torch.Tensor:
        """Later views count on the strides that were traced."""
        tensor = written.to(self.dtype).permute(sorted(range(len(self.order)), key=self.order.__getitem__))
        if all(a == b or size == 1 for a, b, size in zip(tensor.stride(), self.strides, self.shape, strict=True)):
            return tensor.as_strided(self.shape, self.strides).detach()
        if 0 in self.strides:
            return tensor
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu").copy_(tensor)


class _Specialised(NamedTuple):
    model: Model | None
    results: list[_Result]
    numbers: dict[Node, Any]
    takes_seed: bool
    checks: Checks


def _signature(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride()
    return repr(value)


def _is_static(value: Any) -> bool:
    sizes = [
        size for tensor in tensors_in(value) for size in (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    ]
    return not any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in [value, *sizes])


class Stage:
    def __init__(self, name: str, nodes: Sequence[Node], flags: _graphs.Flags) -> None:
        own = set(nodes)
        self.name = name
        self.nodes = nodes
        self.flags = flags
        self.inputs = list(dict.fromkeys(used for node in nodes for used in node.all_input_nodes if used not in own))
        self.outputs = [node for node in nodes if not own.issuperset(node.users)]
        self.specialised: dict[Hashable, _Specialised] = {}

    def run(self, values: dict[Node, Any]) -> Outputs | None:
        """Adds its outputs to `values`. Returns the execution, unless there was nothing to compute."""
        given = [values[node] for node in self.inputs]
        key = tuple(map(_signature, given))
        if key not in self.specialised:
            self.specialised[key] = self._specialise(given)
        model, results, numbers, takes_seed, checks = self.specialised[key]
        written = [result.allocate() for result in results]
        execution = None
        if model is not None:
            seed = [_seed(any(result.is_on_device for result in results))] if takes_seed else []
            tensors = tensors_in(given)
            verdicts = torch.empty(len(checks), dtype=torch.float32, device="cpu")
            names = (spec.name for spec in model.outputs)
            outputs = dict(zip(names, _ports([*written, verdicts], model.outputs), strict=True))
            inputs = _ports([*tensors, *seed], model.inputs)
            execution = model.run(inputs, out=outputs)
            on_chip.note_run()
            if observer := _breakdown.observer:
                by_name = {node.name: node for node in self.nodes}
                observer.divide(model, [*map(as_bytes, inputs)], by_name.get, self.nodes)
            if error := checks.first_error(verdicts.tolist()):
                raise error
        values.update(numbers)
        values.update((result.node, result.finish(tensor)) for result, tensor in zip(results, written, strict=True))
        return execution

    def _examples(self, given: list[Any]) -> dict[Node, Any]:
        examples = {node: node.meta.get("val") for node in [*self.inputs, *self.nodes]}
        if all("val" in node.meta and _is_static(example) for node, example in examples.items()):
            return examples
        with FakeTensorMode() as mode:
            for node, value in zip(self.inputs, given, strict=True):
                examples[node] = mode.from_tensor(value).detach() if isinstance(value, torch.Tensor) else value
            for node in self.nodes:
                examples[node] = evaluate(node, examples)
        return examples

    def _specialise(self, given: list[Any]) -> _Specialised:
        examples = self._examples(given)
        translation = Translation(examples, self.flags.target)
        tensors = {node: examples[node] for node in self.outputs if isinstance(examples[node], torch.Tensor)}
        results = [
            _Result(node, x.dtype, (*x.shape,), x.stride(), translation.order(node), not x.is_cpu)
            for node, x in tensors.items()
        ]
        model = None
        if any(math.prod(result.shape) for result in results):
            text = translation.text(self.name, self.inputs, self.nodes, list(tensors))
            _, model = _graphs.compile_graph(self.name, os.fsencode(text), self.flags, unchecked=OUR_OWN_FORMS)
        numbers = {node: examples[node] for node in self.outputs if node not in tensors}
        return _Specialised(model, results, numbers, translation.state is not None, translation.checks.finished())


def _seed(is_on_device: bool) -> torch.Tensor:
    generator = torch.neuron.default_generators[0] if is_on_device else torch.default_generator
    return torch.from_numpy(seeds.draw(generator)).view(torch.int64)


def _ports(tensors: list[torch.Tensor], specs: Sequence[TensorSpec]) -> list[np.ndarray]:
    """A NEFF leaves empty tensors out."""
    return [as_port(*pair) for pair in zip([tensor for tensor in tensors if tensor.numel()], specs, strict=True)]
