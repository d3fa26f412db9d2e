"""NKI kernels under `torch.compile`: an operator that PyTorch can trace, and its rule."""

from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from .. import _native
from .._errors import InputError
from ..nki._arguments import from_numpy, transformed, wants_gradient
from ..nki._compiled import print_logs
from ..nki._dtypes import as_dtype
from ..nki._embedded import TARGET, Embedded
from ..nki._gradient import guarded
from ..nki._kernel import by_serial
from ..nki._sharing import memory_of
from . import on_chip
from .hlo import Value
from .rules import ELEMENTS, Call, rule
from .stage import as_port

# Each call that has been traced, with stand-ins for its tensors. A graph refers to one by position.
_calls: list[Embedded] = []
_PLAIN = (torch.Tensor, bool, int, float, str, type(None))


@torch.library.custom_op("opentrn::kernel", mutates_args=())
def _operator(inputs: list[torch.Tensor], number: int) -> list[torch.Tensor]:
    """Runs the kernel as a NEFF of its own."""
    call = _calls[number]
    outputs = call._executable.run([as_port(*pair) for pair in zip(inputs, call.model.inputs, strict=True)])
    on_chip.note_run()
    print_logs(call.program, dict(outputs))
    results = (from_numpy(outputs[port.name].reshape(-1).view(port.dtype), "torch") for port in call.outputs)
    return [result.to(_device_of(inputs), copy=True) for result in results]


def _device_of(inputs: list[torch.Tensor]) -> torch.device:
    return next((tensor.device for tensor in inputs if not tensor.is_cpu), torch.device("cpu"))


def _torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, {"float8_e4m3": "float8_e4m3fn"}.get(dtype.name, dtype.name))


@_operator.register_fake
def _shapes(inputs: list[torch.Tensor], number: int) -> list[torch.Tensor]:
    device = _device_of(inputs)
    return [torch.empty(port.shape, dtype=_torch_type(port.dtype), device=device) for port in _calls[number].outputs]


OPERATION = torch.ops.opentrn.kernel.default


def present_trace(number: int) -> str:
    """Brings a call up to date with the globals and the environment, which Dynamo does not guard inside a kernel."""
    before = _calls[number]
    now = _calls[number].retraced()
    if now is not before:
        if now.interface != before.interface:
            raise InputError(
                f"the kernel {now.program.name} has other results than when its graph was compiled, because something "
                "that it reads has changed. Pass that as an argument, or call torch.compiler.reset()"
            )
        _calls[number] = now
    return now.program.digest


@rule("opentrn::kernel", lambda _inputs, number: _calls[number].obstacle is None)
def _splice(call: Call, inputs: list[Value], number: int) -> list[Value]:
    text = _calls[number].for_target(call.target).text()
    parts = [(ELEMENTS[result.dtype], tuple(result.shape)) for result in call.result]
    return call.graph.emit_tuple("custom-call", parts, *inputs, custom_call_target=TARGET, backend_config=text)


@torch.compiler.allow_in_graph
def traced(serial: int, grid: tuple[int, ...], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    tensors: dict[int, torch.Tensor] = {}
    memories: dict[int, np.ndarray] = {}

    def stand_in(value: Any, _path: str) -> Any:
        if not isinstance(value, torch.Tensor):
            return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](value)
        # Stand-ins overlap where their tensors do. Nothing touches their memory, so it costs nothing.
        storage = value.untyped_storage()
        memory = memories.setdefault(storage._cdata, np.empty(int(storage.nbytes()), np.uint8))
        array = memory_of(value, memory).view(as_dtype(value.dtype)._host)
        tensors[id(array)] = value
        return array

    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    arguments, named = transformed((arguments, named), lambda value: isinstance(value, kinds), stand_in)
    kernel = by_serial[serial][grid] if grid else by_serial[serial]
    call = Embedded(kernel, arguments, named, _native.target())
    _calls.append(call)
    given = {name: tensors[id(array)] for name, array in call.inputs.items()}
    inputs = {name: tensor.detach() for name, tensor in given.items()}
    outputs = _operator(list(inputs.values()), len(_calls) - 1)
    ports = {**inputs, **{port.name: output for port, output in zip(call.outputs, outputs, strict=True)}}
    for name, port in call.program.updates.items():
        inputs[name].copy_(ports[port].view(inputs[name].dtype).view(inputs[name].shape))

    def view(flat: torch.Tensor, result: Any) -> torch.Tensor:
        flat = flat.reshape(-1).view(_torch_type(result.dtype._host)).clone()
        return flat.as_strided(result.shape, result.strides, result.offset).clone(memory_format=torch.contiguous_format)

    results = call.results(ports, view)
    return guarded(call.program, given, results) if wants_gradient(given.values()) else results


@torch.compiler.disable
def _outside(kernel: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    on_chip.note_run()
    return kernel(*arguments, **named)


def call_kernel(kernel: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Dynamo traces this. A graph cannot hold other kinds of argument, so with those the kernel runs between two."""
    if all(isinstance(leaf, _PLAIN) for leaf in pytree.tree_leaves((arguments, named))):
        return traced(kernel._serial, kernel._grid, arguments, named)
    return _outside(kernel, arguments, named)
