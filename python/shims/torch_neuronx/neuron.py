"""`torch.neuron`. A process has one device, and every index names it."""

import contextlib
import os
from typing import Any, NamedTuple

import torch

from . import _registration, memory, random  # noqa: F401
from .memory import (  # noqa: F401
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from .random import (  # noqa: F401
    default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
    set_rng_state_all,
)
from .streams import (  # noqa: F401
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
    synchronize,
)

manual_seed_all = manual_seed
seed_all = seed
is_initialized = _registration.is_loaded
# Unless this is set, a checkpoint does not restore the generator.
_initialized = True


class DeviceProperties(NamedTuple):
    name: str
    total_memory: int


def init() -> None:
    _registration.device()


def is_available() -> bool:
    return True


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float32, torch.float16, torch.bfloat16]


def device_count() -> int:
    """Under `torchrun`, each rank of a host takes its local rank for its device's index."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    if not isinstance(device, int | None) and torch.device(device).type != "neuron":
        raise ValueError(f"Expected neuron device, got {torch.device(device).type}")


class device(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()
        set_device(device)


def get_device_name(device: Any = 0) -> str:
    set_device(device)
    return f"neuron:{device}" if isinstance(device, int) else str(device)


def get_device_properties(device: Any = None) -> DeviceProperties:
    set_device(device)
    return DeviceProperties(*_registration.device().memory.properties())


def wait_stream(other: Stream) -> None:
    current_stream().wait_stream(other)


def wait_event(event: Event) -> None:
    current_stream().wait_event(event)


def record_event(event: Event | None = None) -> Event:
    return current_stream().record_event(event)


def query() -> bool:
    return current_stream().query()
