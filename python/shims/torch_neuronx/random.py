"""The device's generators: a seed and an offset, as PyTorch's other accelerators have."""

import secrets
import struct
import weakref
from typing import Any

import torch

from ._registration import untraced

_STATE = struct.Struct("<QQ")
# That of all PyTorch's generators.
_FIRST_SEED = 67280421310721
_on_the_device: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class _DeviceGenerator(torch.Generator):
    _seed = _FIRST_SEED
    _offset = 0

    def __init__(self) -> None:
        _on_the_device[self._cdata] = self

    @property
    def device(self) -> torch.device:
        return torch.device("neuron", 0)

    def manual_seed(self, seed: int) -> "_DeviceGenerator":
        super().manual_seed(seed)
        self._seed = super().initial_seed()
        self._offset = 0
        return self

    def seed(self) -> int:
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "_DeviceGenerator":
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8)

    def set_state(self, state: torch.Tensor) -> "_DeviceGenerator":
        if state.dtype != torch.uint8 or state.numel() != _STATE.size:
            raise RuntimeError(f"the state of a neuron generator is a torch.ByteTensor of {_STATE.size} elements")
        # A tracer that saves and restores the state must not see these operations.
        with torch.utils._python_dispatch._disable_current_modes():
            self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))
        return self

    def clone_state(self) -> Any:
        return _DeviceGenerator().set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Generator, ("neuron",), self.get_state()

    __setstate__ = set_state


def extend_generator() -> None:
    """Makes `torch.Generator("neuron")` work. PyTorch would ask the device's hooks, which only C++ can answer."""
    maker = type(torch.Generator)
    make = maker.__call__

    @untraced
    def make_for_any_device(cls: type, /, *arguments: Any, **named: Any) -> Any:
        device = (arguments[0] if arguments else named.get("device")) if cls is torch.Generator else None
        if isinstance(device, str | torch.device) and torch.device(device).type == "neuron":
            return _DeviceGenerator()
        return make(cls, *arguments, **named)

    maker.__call__ = make_for_any_device


def own_object(generator: Any) -> Any:
    """An operation's kernel is given a new object for the generator, of PyTorch's own class."""
    return _on_the_device.get(generator._cdata, generator)


default_generators = (_DeviceGenerator(),)


@untraced
def manual_seed(seed: int) -> None:
    default_generators[0].manual_seed(int(seed))


@untraced
def seed() -> None:
    default_generators[0].seed()


@untraced
def initial_seed() -> int:
    return default_generators[0].initial_seed()


@untraced
def get_rng_state(device: Any = None) -> torch.Tensor:
    return default_generators[0].get_state()


@untraced
def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    default_generators[0].set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    set_rng_state(new_states[0])
