"""`torch_neuronx.trace`: from a function to a module with one NEFF."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from ... import _graphs, _native
from ..._errors import InputError, UnsupportedError
from ..._tensors import TensorSpec
from ..lowering import OUR_OWN_FORMS
from ..translate import Translation
from . import nesting, package
from .capture import capture, lowered, obstacles, with_constants_as_inputs
from .script import NeuronModule, scripted

_NAME = "torch_trace"
_MOST_LISTED = 10


class Compiled(NamedTuple):
    hlo: bytes
    neff: bytes
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    translation: Translation
    constants: list[Tensor]
    """Those that decompositions brought in. They are inputs, after the graph's own."""


def flags_of(arguments: str | Sequence[str] | None) -> _native.Flags:
    """The vendor joins a list into one command line, so an item may hold several words."""
    if not arguments:
        return _native.Flags()
    return _native.parse_flags(shlex.split(arguments if isinstance(arguments, str) else " ".join(arguments)))


def compile_module(module: GraphModule, flags: _native.Flags) -> Compiled:
    """Of a graph that `lowered` gave."""
    if reasons := obstacles(module):
        more = [f"and {len(reasons) - _MOST_LISTED} more"] * (len(reasons) > _MOST_LISTED)
        raise UnsupportedError("\n  ".join(["not supported on the chip:", *reasons[:_MOST_LISTED], *more]))
    nodes = list(module.graph.nodes)
    constants = {node: getattr(module, node.target) for node in nodes if node.op == "get_attr"}
    inputs = [*(node for node in nodes if node.op == "placeholder"), *constants]
    translation = Translation({node: node.meta.get("val") for node in nodes} | constants, flags.target)
    calls = [node for node in nodes if node.op == "call_function"]
    hlo = os.fsencode(translation.text(_NAME, inputs, calls, nodes[-1].args[0]))
    neff, model = _graphs.compile_graph(_NAME, hlo, flags, unchecked=OUR_OWN_FORMS)
    return Compiled(hlo, neff, model.inputs, model.outputs, translation, list(constants.values()))


def _ports(tensors: Sequence[Tensor], specs: Sequence[TensorSpec], keys: Sequence[str]) -> list[package.Port]:
    names = iter(spec.name for spec in specs)
    return [
        package.Port(
            next(names) if x.numel() else f"empty{position}", str(x.dtype).removeprefix("torch."), [*x.shape], key
        )
        for position, (x, key) in enumerate(zip(tensors, keys, strict=True))
    ]


def _keys(function: Callable[..., Any], constants: Sequence[Tensor]) -> list[str]:
    """A tensor that is in no `state_dict` gets a key that cannot be one."""
    named = function.state_dict(keep_vars=True) if isinstance(function, torch.nn.Module) else {}
    keys = {id(tensor): key for key, tensor in reversed(named.items())}
    return [keys.get(id(tensor), f".constant{position}") for position, tensor in enumerate(constants)]


def _check_aliases(aliases: Mapping[Tensor, int], outputs: Sequence[Tensor]) -> None:
    for state, position in aliases.items():
        if not 0 <= position < len(outputs):
            raise InputError(f"input_output_aliases names output {position}, but there are {len(outputs)}")
        if (state.dtype, state.shape) != (outputs[position].dtype, outputs[position].shape):
            forms = [f"{x.dtype}{list(x.shape)}" for x in (outputs[position], state)]
            raise InputError(f"input_output_aliases: output {position} is {forms[0]}, but its state is {forms[1]}")


def trace(
    function: Callable[..., Any],
    examples: Any,
    aliases: Mapping[Tensor, int],
    workdir: str | os.PathLike[str] | None,
    arguments: str | Sequence[str] | None,
    inline: bool,
) -> torch.jit.ScriptModule:
    flags = flags_of(arguments)
    given = nesting.tensors(examples)
    if any(state is each for state in aliases for each in given):
        raise UnsupportedError("not supported: an example input in input_output_aliases. Make it a parameter")
    captured = capture(function, examples, list(aliases))
    inputs = nesting.tensors(captured.inputs)
    outputs = nesting.tensors(captured.outputs)
    if not any(output.numel() for output in outputs):
        raise InputError("the traced function returns no tensor with elements, so there is nothing to compile")
    _check_aliases(aliases, outputs)
    run, constants = with_constants_as_inputs(captured.module, list(aliases))
    compiled = compile_module(lowered(run, [*inputs, *(tensor.detach() for tensor in constants)]), flags)
    constants += compiled.constants
    if workdir is not None:
        Path(workdir, "model").mkdir(parents=True, exist_ok=True)
        _native.write_file(Path(workdir, "model", "graph.hlo"), compiled.hlo, None)
        _native.write_file(Path(workdir, "graph.neff"), compiled.neff, None)

    description = package.Description(
        inputs=_ports([*inputs, *constants], compiled.inputs, [""] * len(inputs) + _keys(function, constants)),
        outputs=_ports(outputs, compiled.outputs, [""] * len(outputs)),
        updates=list(enumerate(aliases.values(), len(inputs))),
        seed=None if compiled.translation.state is None else compiled.inputs[-1].name,
        checks=[(message, op, *line) for _, message, (op, line) in compiled.translation.checks._errors],
    )
    copies = [tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for tensor in constants]
    named = zip(description.inputs[len(inputs) :], copies, strict=True)
    weights = {port.name: copy for port, copy in list(named)[len(aliases) :]}
    module = NeuronModule(package.pack(compiled.neff, description), copies[: len(aliases)], weights, inline)
    return scripted(module, captured.inputs, captured.outputs, len(outputs))
