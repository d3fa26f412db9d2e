"""New tensors."""

from collections.abc import Sequence
from typing import Any

from ._dtypes import DType, as_dtype, float32
from ._errors import fail
from ._layout import as_shape, integer
from ._target import PARTITIONS, PSUM_ALIGNMENT, PSUM_BANK_BYTES, PSUM_BYTES
from ._tensor import NkiTensor
from ._trace import PSUM, SBUF, SHARED_HBM, MemoryRegion, Storage, current

MAX_HBM_BYTES = 1 << 36


def as_region(buffer: Any) -> MemoryRegion:
    if type(buffer) is MemoryRegion:
        return buffer
    name = "private_hbm" if buffer == "hbm" else buffer
    if name not in list(MemoryRegion.__members__):
        fail(f"`buffer` must be nl.sbuf, nl.psum, nl.hbm, nl.private_hbm or nl.shared_hbm, not {buffer!r}")
    return MemoryRegion(name)


def allocate(shape: Any, dtype: Any, buffer: Any = SBUF, name: str | None = "", address: Any = None) -> NkiTensor:
    trace = current()
    shape = as_shape(shape)
    dtype = as_dtype(dtype)
    region = as_region(buffer)
    if not shape or min(shape) < 1:
        fail(f"a shape needs at least one dimension, and positive sizes, not {shape}")
    storage = Storage(trace, region, shape, dtype, name or "")
    if storage.on_chip:
        if shape[0] > PARTITIONS:
            fail(f"the partition dimension of shape {shape} is {shape[0]}, more than the {PARTITIONS} of the chip")
        room = PSUM_BYTES if region is PSUM else trace.target.placeable_bytes
        if storage.bytes > room:
            needs = f"{dtype}{list(shape)} takes {storage.bytes} bytes in each partition"
            fail(f"{region.name.upper()} overflow: {needs}, and {trace.target.name} has {room}")
        if address is not None:
            _pin(storage, address, room)
    elif address is not None:
        fail("only tiles in SBUF and PSUM take an address")
    elif storage.bytes > MAX_HBM_BYTES:
        fail(f"{dtype}{list(shape)} takes {storage.bytes} bytes, past the limit of {MAX_HBM_BYTES}")
    elif region is SHARED_HBM:
        kind = (storage.name, shape, dtype)
        storage.key = (*kind, trace.next_number(kind))
    return NkiTensor(shape, dtype, storage, region, storage.name)


def _pin(storage: Storage, address: Any, room: int) -> None:
    if not isinstance(address, tuple | list) or len(address) != 2:
        fail(f"an address is (partition, byte offset), not {address!r}")
    partition, offset = (integer(part, "an address") for part in address)
    if not 0 <= partition <= PARTITIONS - storage.partitions:
        fail(f"{storage.partitions} partitions from partition {partition} do not fit in {PARTITIONS}")
    if not 0 <= offset <= room - storage.bytes:
        fail(f"{storage.region.name.upper()} overflow: {storage.bytes} bytes at {offset} end past its {room} bytes")
    if offset % storage.dtype.itemsize:
        fail(f"the offset {offset} is not aligned for {storage.dtype}")
    if storage.region is PSUM and offset % PSUM_ALIGNMENT:
        fail(f"the offset {offset} is not aligned for PSUM, where a tile starts at a multiple of {PSUM_ALIGNMENT}")
    storage.shift = offset % (PSUM_BANK_BYTES if storage.region is PSUM else 4)
    storage.address = offset - storage.shift
    storage.base_partition = partition


def tile(shape: Sequence[int], dtype: DType = float32, first_partition: int = 0, region: Any = SBUF) -> NkiTensor:
    """A tile for an intermediate value."""
    result = allocate(shape, dtype, region)
    result._storage.base_partition = first_partition
    return result
