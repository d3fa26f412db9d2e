"""Lets safetensors load onto the device.

It has a fixed list of devices, and libraries pass it PyTorch's accelerator, even for a model that is on the CPU.
"""

import inspect
import sys
import warnings
from typing import Any

import torch

_NOT_PORTABLE = (
    "safetensors 0.8 refuses the device 'neuron', so this may fail on a chip. Load on the CPU and then move the "
    "tensors. PEFT takes torch_device='cpu'"
)


class _Slice:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._inner[index].to("neuron")


class _File:
    """A file that is open for the CPU, and moves each tensor that is read."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __enter__(self) -> "_File":
        self._inner.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._inner.__exit__(*error)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._inner.get_tensor(name).to("neuron")

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._inner.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._inner.get_slice(name))


def register() -> None:
    was_imported = "safetensors" in sys.modules
    try:
        import safetensors
    except ImportError:
        return
    original = safetensors.safe_open

    class Opener(type):
        """The original is a class that cannot be extended, so this answers for it."""

        def __call__(cls, filename: Any, framework: str, device: Any = "cpu", **named: Any) -> Any:
            if framework in ("pt", "torch", "pytorch") and str(device).partition(":")[0] == "neuron":
                warnings.warn(_NOT_PORTABLE, stacklevel=2)
                return _File(original(filename, framework, "cpu", **named))
            return original(filename, framework, device, **named)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original | _File)

    opener = Opener("safe_open", (), {"__doc__": original.__doc__})
    # Those that came before PyTorch may have taken the name.
    for module in [*sys.modules.values()] if was_imported else [safetensors]:
        # Any other way of looking would load a lazy module.
        if inspect.getattr_static(module, "safe_open", None) is original:
            vars(module)["safe_open"] = opener
