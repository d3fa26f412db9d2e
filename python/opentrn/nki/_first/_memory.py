"""The memory behind a declared tensor.

A tensor on the chip is a row of blocks, each of which becomes one tile of the tracer when it is first used. So a
tensor with block dimensions takes only the room of its live blocks. A place in it is one number: `PITCH` times the
partition, plus the element's position along all the blocks.

A tensor's first value is written only where something could see it. That is what makes `nl.zeros` in PSUM free when
matmuls follow, as it is on the chip.
"""

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import isa as nisa
from .. import language as nl
from .._numbers import integer
from ._indices import Shape, reach
from ._launch import Launch, Moment
from ._sites import Site
from ._tracer import fail
from ._types import IN_HBM, ON_CHIP, is_integer

if TYPE_CHECKING:
    from ._tensor import Tensor

PITCH = 1 << 48
PARTITIONS = nl.tile_size.pmax
BANK_BYTES = nl.tile_size.psum_bank_fmax_bytes
# A PSUM tensor of more than half the banks could never be live beside another like it, so it is cut into banks.
_MOST_PSUM_BYTES = nl.tile_size.psum_num_banks // 2 * BANK_BYTES
# A tensor that is larger than SBUF is cut into blocks of at most this: four operands of twice the width still fit.
_CUT_SBUF_BYTES = 16 << 10

Placement = Callable[..., tuple[int, ...]]
"""From a block's index `idx`, its partitions `pdim_size` and its bytes in each `fdim_size`, to its place."""


class Buffer:
    """`nl.sbuf`, `nl.psum` and the kinds of HBM, perhaps with a rule that places each block."""

    def __init__(self, name: str, placement: Placement | None = None) -> None:
        self.name = name
        self.placement = placement

    def __repr__(self) -> str:
        return self.name


def _modulo(index: Shape, counts: Any, base: int, scale: int) -> int:
    position = 0
    for each, count in zip(index, counts, strict=False):
        position = position * count + each % count
    return base + position * scale


class _OnChip(Buffer):
    def alloc(self, func: Placement) -> Buffer:
        """Places each block where `func(idx, pdim_size, fdim_size)` says: a bank in PSUM, a partition, a byte."""
        return Buffer(self.name, func)

    def auto_alloc(self) -> Buffer:
        """Leaves the place to the compiler."""
        return self


class _Sbuf(_OnChip):
    def mod_alloc(
        self, *, base_addr: int, base_partition: int = 0, num_par_tiles: Shape = (), num_free_tiles: Shape = ()
    ) -> Buffer:
        """Places the blocks in turn in a fixed number of tiles."""
        return self.alloc(
            lambda idx, pdim_size, fdim_size: (
                _modulo(idx, num_par_tiles, base_partition, pdim_size),
                _modulo(idx, num_free_tiles, base_addr, fdim_size),
            )
        )


class _Psum(_OnChip):
    def mod_alloc(
        self,
        *,
        base_bank: int,
        base_addr: int = 0,
        base_partition: int = 0,
        num_bank_tiles: Shape = (),
        num_par_tiles: Shape = (),
        num_free_tiles: Shape = (),
    ) -> Buffer:
        """Places the blocks in turn in a fixed number of banks."""
        return self.alloc(
            lambda idx, pdim_size, fdim_size: (
                _modulo(idx, num_bank_tiles, base_bank, 1),
                _modulo(idx, num_par_tiles, base_partition, pdim_size),
                _modulo(idx, num_free_tiles, base_addr, fdim_size),
            )
        )


SBUF = _Sbuf("sbuf")
PSUM = _Psum("psum")
PRIVATE_HBM = Buffer("private_hbm")
SHARED_HBM = Buffer("shared_hbm")
BUFFERS = {buffer.name: buffer for buffer in (SBUF, PSUM, PRIVATE_HBM, SHARED_HBM)}


def fill_tile(tile: Any, value: Any, engine: Any = nisa.engine.unknown) -> None:
    is_whole = "int" in str(tile.dtype) and np.isfinite(float(value))
    nisa.memset(tile, int(value) if is_whole else float(value), engine)


def _cut(free: Shape, most: int) -> Shape:
    """The last dimensions that together have at most so many elements, or else a run of that many."""
    fitting = (free[dim:] for dim in range(len(free)) if prod(free[dim:]) <= most)
    return next(fitting, (most,))


class Memory:
    __slots__ = (
        "block_size",
        "blocks",
        "born",
        "buffer",
        "dtype",
        "fill",
        "free",
        "is_single",
        "launch",
        "name",
        "on_chip",
        "outer",
        "overwritten",
        "partitions",
        "placement",
        "views",
    )

    def __init__(self, launch: Launch, buffer: Buffer, dtype: np.dtype, shape: Shape, par: int, name: str) -> None:
        """`par` says which dimension runs over partitions. Those before it count blocks."""
        self.launch = launch
        self.buffer = buffer
        self.dtype = dtype
        self.name = name
        self.on_chip = buffer is SBUF or buffer is PSUM
        self.outer = shape[:par]
        self.partitions = shape[par] if self.on_chip else 1
        self.free = shape[par + 1 :] if self.on_chip else shape
        self.block_size = prod(self.free)
        self.is_single = par == 0
        self.blocks: dict[int, Block] = {}
        # For each view that has been used: its block, and the tracer's view of the same elements.
        self.views: dict[Any, tuple[Block, Any]] = {}
        self.born = launch.moment
        # By a view's offset: when it was last overwritten, if not in the round that made the tensor.
        self.overwritten: dict[int, Moment] = {}
        self.fill: Any = None
        self.placement: Placement | None = None
        if self.partitions > PARTITIONS:
            fail(f"the partition dimension of shape {shape} is {self.partitions}, more than the chip's {PARTITIONS}")

    def cut_if_large(self) -> None:
        """The vendor's compiler splits a tensor by the tiles that are taken from it, so it may exceed its memory."""
        size = self.block_size * self.dtype.itemsize
        if self.buffer is PSUM and size > _MOST_PSUM_BYTES:
            self.free = _cut(self.free, BANK_BYTES // 4)
        elif self.buffer is SBUF and size > self.launch.sbuf_bytes:
            self.free = _cut(self.free, _CUT_SBUF_BYTES // self.dtype.itemsize)
        else:
            return
        self.block_size = prod(self.free)
        self.is_single = False

    def block(self, number: int) -> "Block":
        block = self.blocks.get(number)
        if block is None:
            block = self.blocks[number] = (PsumBlock if self.buffer is PSUM else Block)(self, number)
        return block

    def address(self, number: int) -> tuple[int, int]:
        assert self.placement is not None
        index = tuple(map(int, np.unravel_index(number, self.outer))) if self.outer else ()
        place = self.placement(idx=index, pdim_size=self.partitions, fdim_size=self.block_size * self.dtype.itemsize)
        names = ("bank", "partition", "byte") if self.buffer is PSUM else ("partition", "byte")
        if not isinstance(place, tuple | list) or len(place) != len(names):
            fail(f"a place in {self.buffer.name.upper()} is ({', '.join(names)}), not {place!r}")
        *bank, partition, byte = (integer(each, "an address") for each in place)
        return partition, sum(bank) * BANK_BYTES + byte


class Block:
    """One tile of the tracer, or a whole tensor in HBM."""

    __slots__ = ("broadcasts", "is_shared", "memory", "number", "reduced", "tile", "unfilled", "version", "writer")

    def __init__(self, memory: Memory, number: int) -> None:
        self.memory = memory
        self.number = number
        self.tile: Any = None
        # Whether another block has the same tile.
        self.is_shared = False
        # Counts the writes.
        self.version = 0
        # Not zero while the tensor's first value is still to be written.
        self.unfilled = int(memory.fill is not None)
        # Copies across partitions, which hold until the next write.
        self.broadcasts: dict[Any, Any] | None = None
        # While only `loop_reduce` has written it: the views that it wrote.
        self.reduced: set[Any] | None = None
        # In HBM: the call that first wrote it.
        self.writer: Site | None = None

    def allocate(self, dtype: Any = None) -> None:
        memory = self.memory
        region = nl.psum if memory.buffer is PSUM else nl.sbuf
        shape = (memory.partitions, *memory.free)
        dtype = dtype or ON_CHIP[memory.dtype]
        address = None if memory.placement is None else memory.address(self.number)
        self.tile = nl.ndarray(shape, dtype, region, memory.name, address)

    def is_covered_by(self, view: "Tensor") -> bool:
        memory = self.memory
        return view.shape[0] == memory.partitions and view.run_bytes() == memory.block_size * memory.dtype.itemsize

    def read(self, view: "Tensor") -> Any:
        if self.tile is None:
            self.allocate()
        if self.unfilled:
            self.unfilled = 0
            fill_tile(self.tile, self.memory.fill)
        return self.access(view)

    def share(self, other: "Block") -> None:
        """Takes the other's values. Whichever of them is written gets a copy first."""
        self.tile = other.tile
        self.is_shared = other.is_shared = True

    def write(self, view: "Tensor") -> Any:
        if self.is_shared:
            self.is_shared = False
            self.tile = nl.copy(self.tile)
            self.memory.views.clear()
        if self.unfilled and self.is_covered_by(view):
            self.unfilled = 0
        if not self.version and not self.memory.on_chip:
            self.writer, _ = self.memory.launch.sites.here()
        self.changed()
        return Block.read(self, view)

    def changed(self) -> None:
        self.version += 1
        self.broadcasts = self.reduced = None

    def access(self, view: "Tensor") -> Any:
        """The tracer's view of the same elements."""
        if view.dynamic is not None:
            return self._pattern(view)
        key = (view.offset, view.shape, view.steps, view.dtype)
        found = self.memory.views.get(key)
        if found is None:
            found = self.memory.views[key] = (self, self._pattern(view))
        return found[1]

    def _pattern(self, view: "Tensor") -> Any:
        memory = self.memory
        tile = self.tile
        is_recast = view.dtype is not memory.dtype
        if not is_recast and view.shape == tile.shape and view.dynamic is None and view.is_dense():
            return tile
        pattern = list(zip(view.steps, view.shape))  # noqa: B905  A keyword doubles the cost of the call.
        if is_recast:
            if memory.on_chip and tile.dtype != ON_CHIP[memory.dtype]:
                fail(f"the Tensor Engine left {tile.dtype} in this tile of {memory.dtype}; copy it before .view()")
            tile = tile.view((ON_CHIP if memory.on_chip else IN_HBM)[view.dtype])
        start = view.offset
        outer = []
        if memory.on_chip:
            row = memory.block_size * memory.dtype.itemsize // view.dtype.itemsize
            partition, start = divmod(start, PITCH)
            start -= self.number * row
            stride = view.steps[0] // PITCH if view.shape[0] > 1 else 1
            if stride == 1:
                start += partition * row
            else:
                tile = tile[partition::stride]
            pattern[0] = (row, view.shape[0])
            outer = [pattern[0]]
        if view.dynamic is None:
            return tile.ap(pattern, start)
        index, step = view.dynamic
        index = index.without_repeats()
        # The tracer takes the step of a run-time index from a dimension of the tensor that is indexed.
        tile = tile.ap([*outer, [step, 1], [1, 1]])
        if index.size == 1:
            return tile.ap(pattern, start, scalar_offset=index.as_column().read(), indirect_dim=len(outer))
        if view.steps[0]:
            fail("a tile of indices cannot be combined with another index that varies along the partitions")
        return tile.ap(pattern, start, vector_offset=index.as_column().read(), indirect_dim=0)


class PsumBlock(Block):
    """Its masks have a bit for each element of a partition. The type of its tile is what the first writer needs."""

    __slots__ = ("values", "written")

    def __init__(self, memory: Memory, number: int) -> None:
        super().__init__(memory, number)
        self.reset(memory.fill is not None)

    def reset(self, to_fill: bool) -> None:
        if self.tile is not None:
            self.memory.views.clear()
        self.tile = None
        self.unfilled = (1 << self.memory.block_size) - 1 if to_fill else 0
        self.written = 0
        # What no matmul may add to, since another instruction wrote it.
        self.values = self.unfilled if self.memory.fill else 0

    def _extent(self, view: "Tensor") -> tuple[int, int]:
        memory = self.memory
        if view.dynamic is not None or view.dtype is not memory.dtype:
            return 0, memory.block_size
        start = view.offset % PITCH - self.number * memory.block_size
        low, high = reach(view.shape[1:], view.steps[1:])
        return start + low, start + high + 1

    def _columns(self, view: "Tensor") -> int:
        start, end = self._extent(view)
        return (1 << end) - (1 << start)

    def _fill(self, columns: int) -> None:
        columns &= self.unfilled
        self.unfilled &= ~columns
        while columns:
            start = (columns & -columns).bit_length() - 1
            run = ((columns >> start) + 1 & ~(columns >> start)).bit_length() - 1
            pattern = [[self.memory.block_size, self.memory.partitions], [1, run]]
            fill_tile(self.tile.ap(pattern, start), self.memory.fill or 0)
            columns &= -1 << start + run

    def read(self, view: "Tensor") -> Any:
        if self.tile is None:
            self.allocate()
        if self.unfilled:
            self._fill(self._columns(view))
        return self.access(view)

    def _overwrite(self, view: "Tensor", columns: int) -> bool:
        """Returns whether the view is all of these columns."""
        is_all = view.shape[0] == self.memory.partitions and view.run_bytes() > 0
        if is_all:
            self.unfilled &= ~columns
        elif self.unfilled:
            self._fill(columns)
        self.written |= columns
        self.changed()
        return is_all

    def write(self, view: "Tensor", dtype: Any = None) -> Any:
        """A transpose names the `dtype` that it moves, which `takes` has allowed."""
        declared = ON_CHIP[self.memory.dtype]
        if self.tile is None:
            self.allocate(dtype)
        elif dtype is None and self.tile.dtype != declared and self.tile.dtype != nl.float32:
            held = nl.copy(self.tile)
            self.memory.views.clear()
            self.allocate()
            nisa.tensor_copy(self.tile, held)
            self.values = self.written
        columns = self._columns(view)
        self._overwrite(view, columns)
        self.values |= columns
        return self.access(view)

    def takes(self, view: "Tensor", dtype: Any, adds: bool = False) -> bool:
        """Whether the Tensor Engine can write elements of this type straight to a view."""
        memory = self.memory
        if view.dynamic is not None or view.dtype is not memory.dtype:
            return False
        if self.tile is not None and self.tile.dtype != dtype:
            return False
        if is_integer(memory.dtype) and ON_CHIP[memory.dtype] != dtype:
            return False
        if adds and self.values and self.values & self._columns(view):
            return False
        if memory.block_size * dtype.itemsize <= BANK_BYTES:
            return True
        start, end = self._extent(view)
        return start * dtype.itemsize // BANK_BYTES == (end * dtype.itemsize - 1) // BANK_BYTES

    def write_product(self, view: "Tensor", adds: bool) -> tuple[Any, bool | None]:
        """The destination of a matmul, and its `accumulate`. With `None` the first matmul into a cell overwrites it."""
        if self.tile is None:
            self.allocate(nl.float32)
        columns = self._columns(view)
        is_fresh = not (self.written | self.values) & columns
        if self._overwrite(view, columns):
            self.values &= ~columns
        return self.access(view), None if adds or is_fresh else False
