"""The device, the ends of graphs, and saving."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch_neuronx import neuron

from .. import runtime
from .._hiding import refusal

__getattr__ = refusal(__name__)

_closures: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

xrt_world_size = runtime.world_size
get_ordinal = runtime.global_ordinal
get_local_ordinal = runtime.local_ordinal


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    return torch.device("neuron", 0)


def get_xla_supported_devices(devkind: str | None = None, max_devices: int | None = None) -> list[str]:
    return [str(xla_device())]


def xla_device_hw(device: Any) -> str:
    return "CPU" if str(device) == "cpu" else runtime.device_type()


def is_xla_tensor(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "neuron"


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    neuron.synchronize()
    while _closures:
        closure, arguments = _closures.pop(0)
        closure(*arguments)


def add_step_closure(closure: Callable[..., Any], args: tuple[Any, ...] = (), run_async: bool = False) -> None:
    _closures.append((closure, args))


def wait_device_ops(devices: Any = ()) -> None:
    neuron.synchronize()


def is_master_ordinal(local: bool = True) -> bool:
    return (get_local_ordinal() if local else get_ordinal()) == 0


def master_print(*args: Any, fd: Any = None, local: bool = False, flush: bool = False) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd, flush=flush)


def set_rng_state(seed: int, device: Any = None) -> None:
    neuron.manual_seed(seed)


def get_rng_state(device: Any = None) -> int:
    """A seed, from which the device's numbers now start: `set_rng_state` of it repeats them."""
    generator = neuron.default_generators[0]
    if generator.get_offset():
        generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**63)
    return generator.initial_seed()


def save(data: Any, file_or_path: Any, master_only: bool = True, global_master: bool = False) -> None:
    if not master_only or is_master_ordinal(local=not global_master):
        torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, data), file_or_path)
