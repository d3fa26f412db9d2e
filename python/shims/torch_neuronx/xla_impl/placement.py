"""Where and when a traced module is loaded. The emulator loads it at its first call, and its cores are all alike."""

import contextlib

import torch


def lazy_load(trace: torch.nn.Module, enable_lazy_load: bool = True) -> None:
    _check_module(trace)


def async_load(trace: torch.nn.Module, enable_async_load: bool = True) -> None:
    _check_module(trace)


def move_trace_to_device(trace: torch.nn.Module, device_id: int) -> None:
    set_neuron_cores(trace, device_id, 1)


def set_neuron_cores(trace: torch.nn.Module, start_nc: int = -1, nc_count: int = -1) -> None:
    _check_module(trace)
    _check_cores(start_nc, nc_count)


def set_multicore(trace: torch.nn.Module) -> None:
    _check_module(trace)


def neuron_cores_context(start_nc: int = -1, nc_count: int = -1) -> contextlib.AbstractContextManager[None]:
    _check_cores(start_nc, nc_count)
    return contextlib.nullcontext()


def multicore_context() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def _check_module(trace: torch.nn.Module) -> None:
    if not isinstance(trace, torch.nn.Module):
        raise TypeError(f"expected a module from torch_neuronx.trace, not a {type(trace).__name__}")


def _check_cores(start: int, count: int) -> None:
    if start < -1 or count < -1 or count == 0:
        raise ValueError(f"there are no {count} NeuronCores from number {start}; -1 leaves either to the runtime")
