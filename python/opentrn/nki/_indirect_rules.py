"""Which operands of an instruction may be `.indirect()` views, and where their partitions must start."""

from ._errors import fail
from ._operands import first_partition, is_listed
from ._tensor import NkiTensor
from ._trace import PSUM, SBUF


def index_of(tensor: NkiTensor) -> NkiTensor:
    assert tensor._indirection is not None
    return tensor._indirection.index


def _start_together(name: str, tensor: NkiTensor, other_name: str, other: NkiTensor) -> None:
    """Only tiles with addresses are held to this: the compiler may move the others."""
    placed = tensor._storage.address is not None and other._storage.address is not None
    if placed and first_partition(tensor) != first_partition(other):
        starts = f"{first_partition(tensor)} and {first_partition(other)}"
        fail(f"{name} and {other_name} must start on the same partition, but start on {starts}")


def check_indirect(dst: NkiTensor, engine: str, **sources: NkiTensor) -> None:
    """For an instruction that takes such views. The index of `dst` goes with the first source."""
    for name, tensor in sources.items():
        if is_listed(tensor):
            _start_together(f"`{name}`", tensor, "its index", index_of(tensor))
    if not is_listed(dst):
        return
    if engine == "scalar" and dst.buffer is PSUM:
        fail("the scalar engine cannot scatter to PSUM; make `dst` a tile of SBUF")
    name, tensor = next(iter(sources.items()))
    if tensor.buffer is SBUF:
        _start_together("the index of `dst`", index_of(dst), f"`{name}`", tensor)
    elif is_listed(tensor):
        _start_together("the index of `dst`", index_of(dst), f"that of `{name}`", index_of(tensor))
