"""The device's memory: the bytes of each storage, and the writes that are still to reach them."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import _native
from ..._errors import UnsupportedError
from .layout import Layout, layout_of

# A process has one logical core, whatever index it asks for: PyTorch gives a device that is written in Python no more.
DEVICE = torch.device("neuron", 0)
# No host has addresses from here on. They only tell storages apart.
_FIRST_ADDRESS = 1 << 62
_ALIGNMENT = 64

_new_tensor = torch._C._acc.create_empty_tensor
_new_storage = torch._C._construct_storage_from_data_pointer
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._op_dk
CPU = torch._C.DispatchKey.CPU


class Write(NamedTuple):
    """A value of the pending graph, which is to lie densely between two bytes."""

    start: int
    stop: int
    layout: Layout
    value: int


class Usage:
    """In bytes."""

    current = 0
    peak = 0
    ever = 0


usage = Usage()
_by_address: dict[int, Any] = {}


class Memory:
    """Only its storage refers to it, so a value whose tensors have all gone is never computed."""

    __slots__ = ("__weakref__", "address", "data", "failure", "loan", "size", "writes")

    def __init__(self, size: int) -> None:
        self.size = size
        # Absent until it is first read or written. It may be longer than `size`.
        self.data: np.ndarray | None = None
        # In place of `data`: a CPU tensor that shares its bytes with another until one of the two is used.
        self.loan: torch.Tensor | None = None
        self.writes: list[Write] = []
        # What kept a write from being computed.
        self.failure: Exception | None = None
        self.address = _FIRST_ADDRESS + usage.ever if size else 0
        _by_address[self.address] = weakref.ref(self)
        usage.ever += -(-size // _ALIGNMENT) * _ALIGNMENT
        usage.current += size
        usage.peak = max(usage.peak, usage.current)

    def __del__(self, usage: Usage = usage, known: dict[int, Any] = _by_address) -> None:
        """The defaults outlive the module, at exit."""
        known.pop(self.address, None)
        usage.current -= self.size

    def between(self, start: int, stop: int) -> np.ndarray:
        """These bytes as they are now. A grid that reaches past the end makes room for any other that does."""
        if self.failure is not None:
            raise type(self.failure)(f"this tensor has no value, because of an earlier error: {self.failure}")
        if self.loan is not None:
            self.replace(bytes_of(self.loan), self.writes)
        if self.data is None or stop > len(self.data):
            old = self.data
            self.data = np.zeros(self.size if stop <= self.size else self.size + stop - start, np.uint8)
            if old is not None:
                self.data[: len(old)] = old
        return self.data[start:stop]

    def is_covered(self, start: int, stop: int) -> bool:
        return start == 0 and stop >= self.size

    def replace(self, data: np.ndarray | None, writes: Sequence[Write] = ()) -> None:
        """Pending operations that have read the old bytes keep them."""
        self.data = data
        self.loan = None
        self.writes = [*writes]
        self.failure = None

    def store(self, start: int, data: np.ndarray) -> None:
        if self.is_covered(start, start + len(data)):
            self.replace(data)
        elif self.failure is None:
            self.between(start, start + len(data))[:] = data


def bytes_of(tensor: torch.Tensor) -> np.ndarray:
    """Those of a CPU tensor, from its first element to its last."""
    return tensor.as_strided([layout_of(tensor).span], [1]).view(torch.uint8).numpy()


def properties() -> tuple[str, int]:
    """The chip's name, and the bytes of HBM that a logical core has."""
    flags = _native.Flags()
    return flags.target, flags.hbm_bytes


def allocate(storage: torch.UntypedStorage, size: int) -> Memory:
    """Gives a storage new memory, which all of its tensors then share."""
    storage.memory = memory = Memory(size)
    if storage.nbytes():
        storage._swap_data_ptr_(_new_storage(0, DEVICE, 0))
    storage._swap_data_ptr_(_new_storage(memory.address, DEVICE, size))
    return memory


def new_tensor(layout: Layout) -> torch.Tensor:
    return new_tensor_and_memory(layout)[0]


def new_tensor_and_memory(layout: Layout) -> tuple[torch.Tensor, Memory]:
    is_plain = layout.is_row_major and layout.count
    tensor = _new_tensor(layout.shape if is_plain else (0,), layout.dtype)
    storage = tensor.untyped_storage()
    memory = allocate(storage, layout.span_bytes)
    if not is_plain:
        _set_storage(CPU, tensor, storage, 0, layout.shape, layout.strides)
    return tensor, memory


def set_view(storage: torch.UntypedStorage, layout: Layout, offset: int) -> torch.Tensor:
    return _set_storage(CPU, _new_tensor((0,), layout.dtype), storage, offset, layout.shape, layout.strides)


def memory_of(tensor: torch.Tensor) -> Memory:
    storage = tensor.untyped_storage()
    try:
        return storage.memory
    except AttributeError:
        if not storage.nbytes():
            return Memory(0)
        # To read or write a storage's file, PyTorch makes a second storage at the same address.
        if storage.data_ptr() not in _by_address:
            raise UnsupportedError("not supported: a slice of a storage on the device. Slice a tensor") from None
        return _by_address[storage.data_ptr()]()


def first_byte(tensor: torch.Tensor, layout: Layout, memory: Memory) -> int:
    start = tensor.storage_offset() * layout.dtype.itemsize
    if start + layout.span_bytes > memory.size:
        raise RuntimeError(
            f"a tensor needs {start + layout.span_bytes} bytes of a storage that has been resized to {memory.size}"
        )
    return start
