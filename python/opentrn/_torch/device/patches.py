"""What PyTorch decides by a list of devices that it knows, and gives no way to extend."""

import sys
from typing import Any

import torch
from torch import _tensor_str

from .transfer import host_view, is_on_device


def _stand_in_for_inductor() -> None:
    """Libraries call `torch.compile` with no back end, and Inductor has no code for this device."""
    compile_with_inductor = torch._TorchCompileInductorWrapper.__call__

    def compile_graph(wrapper: Any, module: Any, examples: Any, **named: Any) -> Any:
        if not any(is_on_device(node.meta.get("example_value")) for node in module.graph.nodes):
            return compile_with_inductor(wrapper, module, examples, **named)
        from ..compiling import backend

        return backend(module, examples)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph


def _print_from_the_host() -> None:
    """Choosing a format takes a dozen operations, some of them in float64."""
    as_text = _tensor_str._tensor_str

    def from_the_host(tensor: torch.Tensor, indent: int) -> str:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
        return as_text(host_view(tensor) if is_plain and is_on_device(tensor) else tensor, indent)

    _tensor_str._tensor_str = from_the_host


def _update_one_parameter_at_a_time() -> None:
    """By default an optimiser would take each operation through all parameters, and so pass over them ten times."""
    optimizer = sys.modules["torch.optim.optimizer"]
    devices = [name for name in optimizer._get_foreach_kernels_supported_devices() if name != "neuron"]
    optimizer._get_foreach_kernels_supported_devices = lambda: devices  # type: ignore[attr-defined]


def apply() -> None:
    _update_one_parameter_at_a_time()
    _stand_in_for_inductor()
    _print_from_the_host()
