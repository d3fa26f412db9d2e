"""The CPU fallback, for operations that the vendor's device also leaves to the CPU. Each use is reported."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ..._errors import UnsupportedError
from ..source import described
from . import pending, seeds, tracking
from .transfer import adopt, host_view, is_on_device


def run(op: Any, /, *arguments: Any, **named: Any) -> Any:
    what = described(str(op))
    # A compiled graph must not take the results for constants, even if no operand has bytes to look at.
    pending.graph.was_seen = True
    # From the identity of each copy to the copy and its original.
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def to_host(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "neuron":
            return torch.device("cpu")
        if not is_on_device(value):
            return value
        copy = host_view(value).clone()
        copies[id(copy)] = copy, value
        return copy

    def to_device(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)][1]
        if isinstance(value, Tensor) and (value.layout != torch.strided or value.is_quantized):
            raise UnsupportedError(f"not supported: {what}: the device has no sparse or quantised tensors")
        return adopt(value) if isinstance(value, Tensor) else value

    schema = op._schema.arguments
    given = map_aggregate({**dict(zip((each.name for each in schema), arguments, strict=False)), **named}, to_host)
    given = dict(given)
    if any(each.name == "generator" for each in schema):
        given["generator"] = seeds.for_the_host()
    positional = [given.pop(each.name) for each in schema[: len(arguments)]]
    with tracking.falling_back(op, what):
        results = op(*positional, **given)
    given.update(zip((each.name for each in schema), positional, strict=False))
    for each in schema:
        if each.alias_info and each.alias_info.is_write:
            map_aggregate(
                given.get(each.name), lambda value: _copy_back(*copies[id(value)]) if id(value) in copies else 0
            )
    return map_aggregate(results, to_device)


def _copy_back(copy: Tensor, original: Tensor) -> None:
    (original if original.shape == copy.shape else original.resize_(copy.shape)).copy_(copy)
