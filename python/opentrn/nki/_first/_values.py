"""What a view holds, for printing under `simulate_kernel`.

Reading a view in the usual way would allocate and fill its blocks, and so change the kernel. Here the blocks that exist
are looked at whole, those that do not are worked out, and NumPy takes the view's elements from them.
"""

from math import prod

import numpy as np

from ._indices import Shape
from ._memory import PITCH, Block, Memory, PsumBlock
from ._tensor import Tensor
from ._tracer import Seen, look, show_as_array
from ._types import IN_HBM


def _unwritten(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return np.full(prod(shape) * dtype.itemsize, 0xFF, np.uint8).view(dtype).reshape(shape)


def _walked(shape: Shape, base: int, steps: Shape) -> np.ndarray:
    along = (positions * step for positions, step in zip(np.indices(shape, sparse=True), steps, strict=True))
    return sum(along, np.full(shape, base, np.int64))


def _contents(memory: Memory, block: Block | None, seen: np.ndarray | None) -> np.ndarray:
    """One row for each partition, with the first value wherever that is still to be written."""
    dtype = IN_HBM[memory.dtype]._host
    shape = (memory.partitions, memory.block_size)
    rows = _unwritten(shape, dtype) if seen is None else seen.reshape(shape).astype(dtype)
    first_value = np.asarray(memory.fill or 0).astype(dtype)
    if isinstance(block, PsumBlock):
        rows[:, [bool(block.unfilled >> column & 1) for column in range(memory.block_size)]] = first_value
    elif block.unfilled if block else memory.fill is not None:
        rows[...] = first_value
    return rows


def values_of(view: Tensor) -> Seen:
    """An element whose index is out of bounds shows as one that was never written."""
    memory = view.memory
    waiting = memory.launch.waiting
    if waiting is not None and waiting.assignment.is_past():
        # It went into a list, so the next instruction would issue it just so.
        waiting.issue()
    dtype = IN_HBM[view.dtype]._host
    places = _walked(view.shape, view.offset, view.steps)
    if view.dynamic is not None:
        places += values_of(view.dynamic.tile)[0].astype(np.int64) * view.dynamic.step
    partitions, places = np.divmod(places, PITCH)
    numbers, columns = np.divmod(places, memory.block_size * memory.dtype.itemsize // dtype.itemsize)
    is_inside = (partitions >= 0) & (partitions < memory.partitions) & (places < PITCH // 2)
    for position, size, _ in view.bounds:
        index = _walked(view.shape, position.base, position.ramp.steps)
        is_inside &= (index >= 0) & (index < size)
    blocks = {int(number): memory.blocks.get(int(number)) for number in np.unique(numbers[is_inside])}
    tiles = {number: block.tile for number, block in blocks.items() if block and block.tile is not None}
    arrays, remarks = look(list(tiles.values()))
    seen = dict(zip(tiles, arrays, strict=True))
    values = _unwritten(view.shape, dtype)
    for number, block in blocks.items():
        chosen = is_inside & (numbers == number)
        values[chosen] = _contents(memory, block, seen.get(number)).view(dtype)[partitions[chosen], columns[chosen]]
    if not memory.blocks and memory.fill is None:
        remarks.append("unwritten, or a result that goes straight to the view that it is assigned to")
    return values, remarks


show_as_array(Tensor, values_of)
