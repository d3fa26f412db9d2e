"""A few tiles on the chip, which the steps through a large tensor or grid take in turn."""

from typing import Any

from .._core import NkiTensor
from .._errors import fail
from .._object import NKIObject
from .._status import partial
from .._trace import PSUM, SBUF, MemoryRegion
from ._grids import NkiGrid, grid_like
from ._memory import empty_like


def _step(view: Any, dim: int, number: int) -> Any:
    return view[(*[slice(None)] * dim, number)]


class NkiStreamBuffers(NKIObject):
    """`buffers[k]` is slot `k % num_slots`, with the shape of step `k`. Only the last step can be smaller."""

    # Otherwise Python would iterate by `__getitem__`, which NKI does not allow.
    __iter__ = None

    def __init__(self, view: Any, dim: int, slots: list[Any], order: tuple[int, ...] | None) -> None:
        self._view = view
        self._dim = dim
        self._slots = slots
        self._order = order

    @property
    def num_slots(self) -> int:
        return len(self._slots)

    def __getitem__(self, step: int) -> Any:
        if type(step) is not int:
            raise TypeError(f"a step must be an integer that is known while the kernel is traced, not {step!r}")
        steps = self._view.shape[self._dim]
        if not 0 <= step < steps:
            raise IndexError(f"step {step} is out of bounds for {steps} steps")
        slot = self._slots[step % self.num_slots]
        if isinstance(slot, NkiGrid) and step == steps - 1:
            return grid_like(_step(self._view, self._dim, step), self._order, within=slot)
        return slot


@partial("`address` is not supported with several slots")
def alloc_stream_buffers(
    view: NkiTensor | NkiGrid,
    *,
    buffer: MemoryRegion,
    dim: int,
    num_slots: int = 2,
    dtype: Any = None,
    transpose_axes: tuple[int, ...] | None = None,
    address: Any = None,
    name: str = "",
) -> NkiStreamBuffers:
    """New tiles or grids on the chip, each the size of what one index of `view` along `dim` selects."""
    if not isinstance(view, NkiTensor | NkiGrid):
        raise TypeError(f"`view` must be a tensor or a grid, not {view!r}")
    if type(dim) is not int or type(num_slots) is not int:
        raise TypeError(f"`dim` and `num_slots` must be integers, not {dim!r} and {num_slots!r}")
    if not 0 <= dim < len(view.shape):
        raise ValueError(f"`dim` is {dim}, which is no dimension of the shape {view.shape}")
    if num_slots < 1:
        raise ValueError(f"`num_slots` must be positive, not {num_slots}")
    if buffer is not SBUF and buffer is not PSUM:
        raise ValueError(f"`buffer` must be nl.sbuf or nl.psum, not {buffer!r}")
    if address is not None and num_slots > 1:
        fail("`address` is not supported with several slots; leave it out, or place each slot with nl.empty_like")
    first = _step(view, dim, 0)
    slots = [
        empty_like(first, dtype, buffer, name and f"{name}_{number}", transpose_axes=transpose_axes, address=address)
        for number in range(num_slots)
    ]
    return NkiStreamBuffers(view, dim, slots, transpose_axes)
