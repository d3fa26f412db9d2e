"""Making tensors on the device, and moving bytes to and from the host."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..rules import ELEMENTS
from ..source import described
from . import pending, tracking
from .layout import Layout, dense, interned, layout_of
from .memory import CPU, Memory, allocate, bytes_of, first_byte, memory_of, new_tensor

aten = torch.ops.aten


def is_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and value.device.type == "neuron"


def host_view(tensor: Tensor) -> Tensor:
    """A CPU tensor on the same bytes, good until the tensor is next written. Flush before writing through it."""
    layout = layout_of(tensor)
    view = torch.empty(0, dtype=layout.dtype, device="cpu")
    if not layout.count:
        return view.reshape(layout.shape)
    memory = memory_of(tensor)
    first_byte(tensor, layout, memory)
    with pending.lock:
        if memory.writes:
            pending.flush()
        pending.graph.was_seen = True
        storage = torch.from_numpy(memory.between(0, memory.size)).untyped_storage()
    view.set_(storage, tensor.storage_offset(), layout.shape, layout.strides)
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def adopt(tensor: Tensor) -> Tensor:
    """A tensor on the device that takes over the bytes of a CPU tensor, which nothing else may use afterwards."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    layout = layout_of(tensor)
    result = new_tensor(layout)
    if layout.count:
        memory_of(result).replace(bytes_of(tensor))
    return result


def upload(tensor: Tensor) -> Tensor:
    return to_copy(tensor, device=torch.device("neuron"))


def empty(size: list[int], *, dtype: torch.dtype | None = None, memory_format: Any = None, **_: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if memory_format not in (None, torch.contiguous_format) or min(size, default=0) < 0:
        return new_tensor(layout_of(torch.empty(size, dtype=dtype, memory_format=memory_format, device="meta")))
    return new_tensor(dense(dtype, tuple(size)))


def empty_strided(size: list[int], stride: list[int], *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
        raise RuntimeError(f"a tensor cannot have sizes {size} and strides {stride}")
    return new_tensor(interned(dtype or torch.get_default_dtype(), tuple(size), tuple(stride)))


def to_copy(source: Tensor, *, dtype: Any = None, device: Any = None, memory_format: Any = None, **rest: Any) -> Tensor:
    """PyTorch's own would want pinned memory for a copy that does not block."""
    if rest.get("layout") not in (None, torch.strided):
        raise NotImplementedError(f"the neuron device has no {rest['layout']} tensors")
    layout = layout_of(source)
    dtype = dtype or layout.dtype
    if (
        layout.is_dense
        and memory_format in (None, torch.preserve_format)
        and (device is None or device.type == "neuron")
    ):
        return copy(new_tensor(interned(dtype, layout.shape, layout.strides)), source)
    memory_format = memory_format or torch.preserve_format
    return torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format).copy_(source)


def refuse_repeats(destination: Tensor) -> None:
    if layout_of(destination).repeats:
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def copy(destination: Tensor, source: Tensor, _non_blocking: bool = False) -> Tensor:
    if destination.is_meta:
        return destination
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if destination.is_cpu:
        return destination.copy_(host_view(source))
    refuse_repeats(destination)
    if source.shape != destination.shape:
        source = source.expand(destination.shape)
    if source.is_cpu:
        _from_host(destination, source)
    elif source.dtype in ELEMENTS and destination.dtype in ELEMENTS:
        pending.assign(destination, _as_stored(source, destination))
    elif source.dtype == destination.dtype:
        _from_host(destination, host_view(source))
    else:
        what = described(f"a conversion of {source.dtype} to {destination.dtype}")
        with tracking.falling_back(aten.copy_.default, what):
            _from_host(destination, host_view(source))
    return destination


def _as_stored(source: Tensor, destination: Tensor) -> Tensor:
    """Applies the negation and the conjugation that either tensor has only as a flag."""
    negates = source.is_neg() != destination.is_neg()
    conjugates = source.is_conj() != destination.is_conj()
    if not negates and not conjugates:
        return source
    plain = aten.alias(source)
    torch._C._set_conj(plain, False)
    torch._C._set_neg(plain, False)
    plain = plain.conj_physical() if conjugates else plain
    return -plain if negates else plain


def _can_lend(source: Tensor, layout: Layout) -> bool:
    """`Module.to` drops each parameter once it is copied, so if the copy waits, there is nothing left to copy from.

    PyTorch's copy on write sees only its own writes. NumPy and mapped files make a storage one that cannot be resized,
    and any other view shows in the count of its users: the parameter, and Python's object for the storage.
    """
    if not isinstance(source, torch.nn.Parameter) or layout_of(source) is not layout or source.is_conj():
        return False
    storage = source.untyped_storage()
    is_private = storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2
    return is_private and storage.nbytes() == source.nbytes and not storage.is_shared()


def _from_host(destination: Tensor, source: Tensor) -> None:
    layout = layout_of(destination)
    if not layout.count:
        return
    memory = memory_of(destination)
    start = first_byte(destination, layout, memory)
    size = layout.count * layout.dtype.itemsize
    is_all = layout.is_dense and memory.is_covered(start, start + size)
    if pending.graph.is_one:
        copy(destination, adopt(source.to(layout.dtype, copy=True)))
        return
    if not is_all:
        pending.flush()
        host_view(destination).copy_(source)
        return
    if _can_lend(source, layout):
        memory.replace(None)
        memory.loan = source.detach()._lazy_clone()
        return
    data = np.empty(size, np.uint8)
    packed = torch.from_numpy(data).view(layout.dtype).as_strided(layout.shape, layout.strides)
    torch._C._set_conj(packed, destination.is_conj())
    torch._C._set_neg(packed, destination.is_neg())
    packed.copy_(source)
    memory.replace(data)


def move(destination: Tensor, temporary: Tensor) -> None:
    """`copy`, from a tensor that nothing else uses. If it has been computed, its bytes may be taken."""
    temporary = _as_stored(temporary, destination)
    layout = layout_of(destination)
    ours = memory_of(temporary)
    theirs = memory_of(destination)
    is_computed = ours.data is not None and not ours.writes and not pending.graph.is_one
    if is_computed and layout is layout_of(temporary) and layout.is_dense:
        if ours.size == theirs.size == layout.count * layout.dtype.itemsize:
            theirs.replace(ours.data)
            return
    pending.assign(destination, temporary)


def resize_storage(storage: torch.UntypedStorage, size: int) -> None:
    with pending.lock:
        old: Memory = storage.memory
        kept = min(old.size, size)
        if kept and old.writes:
            pending.flush()
        new = allocate(storage, size)
        if kept:
            pending.graph.was_seen = True
            new.between(0, kept)[:] = old.between(0, kept)


def _make_room(tensor: Tensor, storage: torch.UntypedStorage, offset: int, size: Any, stride: Any) -> None:
    layout = interned(tensor.dtype, tuple(size), tuple(stride)) if stride else dense(tensor.dtype, tuple(size))
    if layout.count and (needed := (offset + layout.span) * layout.dtype.itemsize) > storage.nbytes():
        resize_storage(storage, needed)


def resize(tensor: Tensor, size: list[int], *, memory_format: Any = None) -> Tensor:
    if tuple(size) != tensor.shape:
        _make_room(tensor, tensor.untyped_storage(), tensor.storage_offset(), size, None)
    return aten.resize_.default._op_dk(CPU, tensor, size, memory_format=memory_format)


def set_storage(tensor: Tensor, storage: Any, offset: int = 0, size: Any = None, stride: Any = ()) -> Tensor:
    storage = storage.untyped()
    size = [storage.nbytes() // tensor.element_size()] if size is None else size
    if storage.device == tensor.device:
        _make_room(tensor, storage, offset, size, stride)
    return aten.set_.source_Storage_storage_offset._op_dk(CPU, tensor, storage, offset, size, stride)


def _set_tensor(tensor: Tensor, source: Tensor) -> Tensor:
    return set_storage(tensor, source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


def _can_become(tensor: Tensor, other: Tensor) -> bool:
    """Whether `tensor.data = other` may move it. `Module.to` then keeps each parameter, so tied ones stay tied."""
    return all(
        x.layout == torch.strided and not x.is_quantized and (x.is_cpu or is_on_device(x)) for x in (tensor, other)
    )


# The CPU's kernels for these touch no data.
_ON_METADATA = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to".split()

KERNELS: dict[Any, Any] = {
    aten.empty.memory_format: empty,
    aten.empty_strided.default: empty_strided,
    aten._efficientzerotensor.default: lambda size, **named: empty(size, **named).fill_(0),
    aten._has_compatible_shallow_copy_type.default: _can_become,
    aten._to_copy.default: to_copy,
    aten.clone.default: to_copy,
    aten.copy_.default: copy,
    aten._copy_from.default: lambda source, destination, *_: copy(destination, source),
    aten._local_scalar_dense.default: lambda tensor: aten._local_scalar_dense(host_view(tensor)),
    aten.resize_.default: resize,
    aten.set_.source_Storage: set_storage,
    aten.set_.source_Storage_storage_offset: set_storage,
    aten.set_.source_Tensor: _set_tensor,
    aten.set_.default: lambda tensor: _set_tensor(tensor, tensor.new_empty(0)),
    # There is one stream.
    aten.record_stream.default: lambda tensor, stream: None,
}
VIEWS: dict[Any, Any] = {
    op: functools.partial(op._op_dk, CPU) for op in (getattr(aten, name).default for name in _ON_METADATA)
}
