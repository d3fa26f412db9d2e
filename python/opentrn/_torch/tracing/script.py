"""The TorchScript module around a package.

Its source is written here, and holds no text of the user's: the keys of dicts are an attribute.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import InputError
from .nesting import type_of


class Tensors(nn.Module):
    pass


class NeuronModule(nn.Module):
    """Its attributes have the vendor's names. Those of `weights` are the NEFF's names for them."""

    keys: list[str]
    weight_names: list[str]

    def __init__(self, package: Tensor, states: Sequence[Tensor], weights: dict[str, Tensor], inline: bool) -> None:
        super().__init__()
        self.model = package
        self.keys = []
        self.states = Tensors()
        for position, state in enumerate(states):
            setattr(self.states, str(position), nn.Parameter(state, requires_grad=False))
        self.weights = Tensors()
        self.weight_names = list(weights)
        for name, weight in weights.items():
            # One that counts as part of the NEFF is no parameter, so that `half()` and the like pass it by.
            setattr(self.weights, name, weight if inline else nn.Parameter(weight, requires_grad=False))


class _Source:
    def __init__(self, keys: list[str]) -> None:
        self.keys = keys
        self.conditions: list[str] = []

    def _key(self, key: str) -> str:
        self.keys.append(key)
        return f"self.keys[{len(self.keys) - 1}]"

    def taken_apart(self, value: Any, name: str) -> list[str]:
        """An expression for each tensor of an argument."""
        if isinstance(value, Tensor):
            return [name]
        if isinstance(value, list | dict):
            self.conditions.append(f"len({name}) == {len(value)}")
        items = [(self._key(key), each) for key, each in value.items()] if isinstance(value, dict) else enumerate(value)
        return [part for index, each in items for part in self.taken_apart(each, f"{name}[{index}]")]

    def put_together(self, value: Any, tensors: Iterator[str]) -> str:
        if isinstance(value, Tensor):
            return next(tensors)
        if isinstance(value, tuple):
            return f"({''.join(f'{self.put_together(each, tensors)}, ' for each in value)})"
        if isinstance(value, list):
            literal = f"[{', '.join(self.put_together(each, tensors) for each in value)}]"
        elif isinstance(value, dict):
            pairs = (f"{self._key(key)}: {self.put_together(each, tensors)}" for key, each in value.items())
            literal = f"{{{', '.join(pairs)}}}"
        else:
            return f"float('{value}')" if isinstance(value, float) else repr(value)
        return f"torch.jit.annotate({type_of(value)}, {literal})"


def _as_accepted(value: Any) -> Any:
    """TorchScript takes a list for a tuple, and only a tuple has a type for items that differ."""
    if isinstance(value, list | tuple):
        return tuple(map(_as_accepted, value))
    if isinstance(value, dict):
        value = {key: _as_accepted(each) for key, each in value.items()}
        if len(set(map(type_of, value.values()))) > 1:
            raise InputError("the values of a dict among example_inputs must all be nested in the same way")
    return value


def scripted(module: NeuronModule, inputs: tuple[Any, ...], outputs: Any, count: int) -> torch.jit.ScriptModule:
    """`inputs` and `outputs` are examples, and `count` the number of tensors in the latter."""
    source = _Source(module.keys)
    arguments = {f"argument_{position + 1}": _as_accepted(value) for position, value in enumerate(inputs)}
    given = [part for name, value in arguments.items() for part in source.taken_apart(value, name)]
    given += [f"getattr(self.states, '{position}')" for position in range(len(module.states._parameters))]
    given += [f"self.weights.{name}" for name in module.weight_names]
    lines = [
        f"def forward(self{''.join(f', {name}: {type_of(value)}' for name, value in arguments.items())}):",
        *(f"assert {each}, 'an input is not nested as its example was'" for each in source.conditions),
        f"outputs = torch.ops.neuron.forward_v2(torch.jit.annotate(List[Tensor], [{', '.join(given)}]), self.model)",
        f"return {source.put_together(outputs, (f'outputs[{position}]' for position in range(count)))}",
    ]
    script = torch.jit._recursive.create_script_module(module.eval(), lambda _: [], share_types=False)
    script.define("\n    ".join(lines) + "\n")
    return script
