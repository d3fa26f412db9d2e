"""The few calls of `torch_xla` that kernel drivers and small training scripts use, on the `neuron` device."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_neuronx

from . import _hiding, _spelling, core, runtime

__all__ = ["compile", "core", "device", "device_count", "devices", "manual_seed", "runtime", "step", "sync"]
__version__ = f"{'.'.join(torch.__version__.split('.')[:2])}.0+opentrn"
__getattr__ = _hiding.refusal(__name__)

_hiding.hide()
_spelling.accept_xla()

device = core.xla_model.xla_device
manual_seed = core.xla_model.set_rng_state
device_count = torch_neuronx.device_count


def devices() -> list[torch.device]:
    return [device()]


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    core.xla_model.mark_step()


@contextlib.contextmanager
def _one_step() -> Iterator[None]:
    sync()
    yield
    sync()


def compile(f: Callable[..., Any] | None = None, *_: Any, **__: Any) -> Any:
    """A decorator or a context manager that ends the graph before and after."""
    return _one_step() if f is None else _one_step()(f)


step = compile
