"""The CPU fallback, for operations that the vendor's device also leaves to the CPU. Each use is reported."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from ... import _native, _reports
from ..._errors import UnsupportedError
from .. import on_chip
from ..source import described
from . import seeds
from .transfer import adopt, host_view, is_on_device

# The names of the operations that have run, for `torch_neuronx.get_fallback_ops` and `get_executed_ops`.
on_the_cpu: dict[str, None] = {}
on_the_device: dict[Any, None] = {}


def run(op: Any, /, *arguments: Any, **named: Any) -> Any:
    what = described(str(op))
    if _native.settings().strict:
        raise UnsupportedError(f"not supported on the chip:\n  {what}\nOPENTRN_STRICT forbids the CPU fallback.")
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
    results = op(*positional, **given)
    given.update(zip((each.name for each in schema), positional, strict=False))
    for each in schema:
        if each.alias_info and each.alias_info.is_write:
            map_aggregate(
                given.get(each.name), lambda value: _copy_back(*copies[id(value)]) if id(value) in copies else 0
            )
    on_the_cpu[op._schema.name] = None
    if _reports.are_wanted():
        on_chip.record("torch_eager", [], [what])
    return map_aggregate(results, to_device)


def _copy_back(copy: Tensor, original: Tensor) -> None:
    (original if original.shape == copy.shape else original.resize_(copy.shape)).copy_(copy)
