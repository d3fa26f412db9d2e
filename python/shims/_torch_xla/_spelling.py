"""Lets a program say `xla` where PyTorch wants a device. Its tensors still say `neuron`."""

import functools
import os
from typing import Any

import torch

# Registrations last as long as their library.
_library = torch.library.Library("_", "IMPL")


def _renamed(value: Any) -> Any:
    if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "xla":
        return torch.device("neuron", 0)
    return value


def _on_neuron(function: Any, /, *arguments: Any, **named: Any) -> Any:
    return function(*map(_renamed, arguments), **{name: _renamed(value) for name, value in named.items()})


def _renaming(function: Any) -> Any:
    @functools.wraps(function)
    def renaming(*arguments: Any, **named: Any) -> Any:
        return _on_neuron(function, *arguments, **named)

    # TorchScript knows PyTorch's functions by their identity.
    torch.jit._builtins._register_builtin(renaming, f"aten::{function.__name__}")
    return renaming


def accept_xla() -> None:
    for name in ("XLA_USE_BF16", "XLA_DOWNCAST_BF16"):
        if os.environ.get(name, "0").lower() not in ("", "0", "false"):
            raise NotImplementedError(
                f"{name} is not supported by opentrn's stand-in for torch_xla: use .to(torch.bfloat16)"
            )
    _library.fallback(_on_neuron, "XLA")
    # These ask for the device's own C++ before they reach the dispatcher.
    torch.Tensor.to = _renaming(torch.Tensor.to)
    for name in ("tensor", "as_tensor", "asarray"):
        setattr(torch, name, _renaming(getattr(torch, name)))

    start_autocast = torch.autocast.__init__

    @functools.wraps(start_autocast)
    def autocast(self: torch.autocast, device_type: str, *arguments: Any, **named: Any) -> None:
        start_autocast(self, "neuron" if device_type == "xla" else device_type, *arguments, **named)

    torch.autocast.__init__ = autocast
