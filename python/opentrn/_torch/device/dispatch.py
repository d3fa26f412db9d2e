"""Gives every operation a kernel on the device.

In order of preference, an operation is one of `transfer`'s, a rule, one of `composites`, or one of PyTorch's
decompositions. What is left runs on the CPU. An in-place or `out=` form computes as its functional form does, and
then writes.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._decomp import decomposition_table

from ..decompositions import OWN
from ..lowering import tensors_in
from ..rules import RULES
from . import autocast, composites, host, optimizers, patches, pending, seeds, tracking, transfer
from .memory import memory_of
from .operation import Operation

Kernel = Callable[..., Any]

_COMPOSITES = {**OWN, **composites.KERNELS, **optimizers.KERNELS}
# A decomposition may call its own operation with simpler arguments. If it does so again, it is going in circles.
_DEEPEST = 2
_depths: Counter[Any] = Counter()
# Unless they are given a type, they compute in that of `out`.
_ACCUMULATING = {"sum", "nansum", "prod", "mean", "cumsum", "cumprod"}
_library = torch.library.Library("aten", "IMPL")


def _signature(op: Any) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in op._schema.arguments if not each.is_out]


def _forms(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, form) for form in packet.overloads()] if packet else []


def _functional_form(op: Any) -> Any:
    name = op._opname
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    candidates = _forms(name) + _forms(f"{name}_functional") if op.namespace == "aten" else []
    matches = (each for each in candidates if not each._schema.is_mutable and _signature(each) == _signature(op))
    return next((each for each in matches if each in RULES or each in _COMPOSITES or each in decomposition_table), None)


def _decomposed(op: Any, decompose: Kernel) -> Kernel:
    def kernel(*arguments: Any, **named: Any) -> Any:
        if _depths[op] >= _DEEPEST:
            return NotImplemented
        _depths[op] += 1
        try:
            with torch._C._DisableAutocast():
                results = decompose(*arguments, **named)
        finally:
            _depths[op] -= 1
        if results is NotImplemented or op._schema.is_mutable:
            return results
        taken = {memory_of(each) for each in tensors_in([arguments, named]) if transfer.is_on_device(each)}
        if isinstance(results, list | tuple):
            return [_unshared(each, taken) for each in results]
        return _unshared(results, taken)

    return kernel


def _unshared(result: Any, taken: set[Any]) -> Any:
    """A decomposition may return an argument, or a view, where its operation promises a new tensor."""
    if not transfer.is_on_device(result):
        return result
    layout = transfer.layout_of(result)
    if memory_of(result) in taken or not layout.is_dense or result.storage_offset() or result.is_conj():
        result = result.clone()
    taken.add(memory_of(result))
    return result


def _check_cast(result: Tensor, destination: Tensor) -> None:
    if result.dtype != destination.dtype and not torch.can_cast(result.dtype, destination.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {destination.dtype}")
    if not transfer.is_on_device(destination):
        raise RuntimeError("Expected all tensors to be on the same device, but found two devices, neuron:0 and cpu!")


def _in_place(op: Any, functional: Kernel) -> Kernel:
    may_repeat = op._opname in ("fill_", "zero_")
    # The functional form may have other defaults.
    defaults = [each.default_value for each in op._schema.arguments[1:] if not each.kwarg_only]

    def kernel(destination: Tensor, /, *arguments: Any, **named: Any) -> Tensor:
        result = functional(destination, *arguments, *defaults[len(arguments) :], **named)
        if result.shape != destination.shape:
            shapes = list(destination.shape), list(result.shape)
            raise RuntimeError("output with shape {} doesn't match the broadcast shape {}".format(*shapes))
        _check_cast(result, destination)
        if not may_repeat:
            transfer.refuse_repeats(destination)
        transfer.move(destination, result)
        return destination

    return kernel


def _into(op: Any, names: list[str], functional: Kernel) -> Kernel:
    def kernel(*arguments: Any, **named: Any) -> Any:
        destinations = [named.pop(name) for name in names]
        if op._opname in _ACCUMULATING and named.get("dtype") is None:
            named["dtype"] = destinations[0].dtype
        results = functional(*arguments, **named)
        for destination, result in zip(destinations, [results] if len(names) == 1 else results, strict=True):
            _check_cast(result, destination)
            if destination.shape != result.shape:
                transfer.resize(destination, list(result.shape))
            transfer.refuse_repeats(destination)
            transfer.move(destination, result)
        return destinations[0] if len(names) == 1 else tuple(destinations)

    return kernel


def _is_in_place(op: Any) -> bool:
    written = [bool(each.alias_info and each.alias_info.is_write) for each in op._schema.arguments]
    return written[0] and sum(written) == 1 and [str(each.type) for each in op._schema.returns] == ["Tensor"]


@functools.cache
def _kernel(op: Any) -> Kernel:
    if op in transfer.KERNELS:
        return transfer.KERNELS[op]
    if op._schema.is_mutable and op not in _COMPOSITES and (functional := _functional_form(op)):
        if outs := [each.name for each in op._schema.arguments if each.is_out]:
            return _into(op, outs, _kernel(functional))
        if _is_in_place(op):
            return _in_place(op, _kernel(functional))
    ways: list[Kernel] = [Operation(op)] if op in RULES else []
    ways += [_decomposed(op, table[op]) for table in (_COMPOSITES, decomposition_table) if op in table]
    name = op._schema.name

    def kernel(*arguments: Any, **named: Any) -> Any:
        for way in ways:
            if (results := way(*arguments, **named)) is not NotImplemented:
                tracking.on_the_device[name] = None
                return results
        return host.run(op, *arguments, **named)

    return kernel


def call(op: Any, /, *arguments: Any, **named: Any) -> Any:
    """The device's kernel for any operation."""
    with pending.lock:
        if named.get("generator") is not None:
            with seeds.drawing_from(named["generator"]):
                return _kernel(op)(*arguments, **{**named, "generator": None})
        # A few operations, such as `poisson`, take it by position. `isinstance` would run Python for this class.
        if arguments and torch.Generator in type(arguments[-1]).__mro__:
            with seeds.drawing_from(arguments[-1]):
                return _kernel(op)(*arguments[:-1], None, **named)
        return _kernel(op)(*arguments, **named)


def _has_kernel(op: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _is_better_than_pytorchs(op: Any) -> bool:
    """PyTorch's kernels for any device do views and factories well. Those of composites must stay for autograd."""
    if op.namespace != "aten" or not torch._C._dispatch_has_kernel(op.name()):
        return False
    if op.is_view or op._opname in ("_unsafe_view", "lift_fresh_copy", "copy"):
        return False
    return all(each.name != "device" for each in op._schema.arguments) and not _has_kernel(
        op, "CompositeImplicitAutograd"
    )


@functools.cache
def register() -> None:
    """Until now every operation went to the fallback, or to a kernel that PyTorch has for any device."""
    # Dynamo would trace the kernels that run at a graph break, and all that they call.
    skip = eval_frame._FrameAction.SKIP
    for function in (call, autocast.call, *composites.DIFFERENTIABLE.values()):
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    ours = [op for op in [*RULES, *_COMPOSITES] if _is_better_than_pytorchs(op)]
    in_place = [op for name in {op._opname for op in ours} for op in _forms(f"{name}_")]
    in_place = [op for op in in_place if _is_better_than_pytorchs(op) and _functional_form(op) in ours]
    for op in {*transfer.KERNELS, *ours, *in_place} - composites.DIFFERENTIABLE.keys():
        _library.impl(op, functools.partial(call, op), "PrivateUse1")
    for op, kernel in transfer.VIEWS.items():
        _library.impl(op, kernel, "PrivateUse1")
    for op, kernel in composites.DIFFERENTIABLE.items():
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            _library.impl(op, kernel, key)
    autocast.register(_library)
    patches.apply()
