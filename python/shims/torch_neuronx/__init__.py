"""The vendor's native PyTorch package, on opentrn: `torch.device("neuron")`, `torch.neuron`, `nki_op` and `wrap_nki`.

`import torch` imports this, so it is light: opentrn itself is loaded by the first operation on the device.
"""

import torch

from . import _registration, experimental, memory, neuron
from .memory import (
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
from .neuron import current_device, device, device_count, get_device_properties, set_device, synchronize
from .nki_hop import nki_op, wrap_nki
from .streams import Event, Stream, current_stream, default_stream, set_stream, stream
from .xla_impl import trace as _trace
from .xla_impl.data_parallel import DataParallel
from .xla_impl.ops import nki_jit
from .xla_impl.placement import (
    async_load,
    lazy_load,
    move_trace_to_device,
    multicore_context,
    neuron_cores_context,
    set_multicore,
    set_neuron_cores,
)
from .xla_impl.trace import PartitionerConfig, analyze, dynamic_batch, replace_weights, trace

# The first two numbers are PyTorch's, and the next two those of the release whose interface this has.
__version__ = f"{'.'.join(torch.__version__.split('.')[:2])}.3.0.0+opentrn"

__all__ = [
    "DataParallel",
    "Event",
    "PartitionerConfig",
    "Stream",
    "analyze",
    "async_load",
    "clear_op_tracking",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "dynamic_batch",
    "empty_cache",
    "experimental",
    "get_device_properties",
    "get_executed_ops",
    "get_fallback_ops",
    "is_neuron_runtime_initialized",
    "lazy_load",
    "max_memory_allocated",
    "max_memory_reserved",
    "memory",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "move_trace_to_device",
    "multicore_context",
    "neuron",
    "neuron_cores_context",
    "nki_jit",
    "nki_op",
    "replace_weights",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "set_device",
    "set_multicore",
    "set_neuron_cores",
    "set_stream",
    "stream",
    "synchronize",
    "trace",
    "wrap_nki",
]

is_neuron_runtime_initialized = neuron.is_initialized
_lazy_init = neuron.init


def get_fallback_ops() -> list[str]:
    """The operations on the device's tensors that the CPU has computed."""
    return list(_registration.device().tracking.on_the_cpu)


def get_executed_ops() -> list[str]:
    """The operations that have been given to the chip."""
    return list(_registration.device().tracking.on_the_device)


def clear_op_tracking() -> None:
    _registration.device().tracking.on_the_cpu.clear()
    _registration.device().tracking.on_the_device.clear()


with _registration.surviving_a_later_release():
    _registration.register()
    _trace.register()
    if torch.distributed.is_available() and torch._C._get_privateuse1_backend_name() == "neuron":
        from . import distributed

        distributed.register()
