"""Tensors, which are strided views of a declared tensor's memory.

An index may leave its tensor, as long as a mask keeps each instruction inside. So a view remembers the bounds that it
breaks, and they are checked when it is read or written, after any mask has shrunk it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .. import isa as nisa
from .. import language as nl
from .._numbers import integer
from ._indices import Box, Boxes, Condition, Index, Mask, Shape, both, ramp, reach, whole
from ._launch import Launch
from ._loops import check_use
from ._memory import PITCH, PSUM, SBUF, SHARED_HBM, Block, Buffer, Memory
from ._tracer import fail
from ._types import as_dtype

QUADRANT = 32
_MASKS = frozenset([Mask, bool, np.bool_, Condition])


class Bound(NamedTuple):
    """An index, over the positions of a view, that should be below `size` and somewhere is not."""

    position: Index
    size: int
    dim: int

    def is_broken(self) -> bool:
        position = self.position
        return position.base + position.ramp.low < 0 or position.base + position.ramp.high >= self.size


class Dynamic(NamedTuple):
    """A run-time index: a tile with the view's shape, and how many elements one unit of it moves."""

    tile: "Tensor"
    step: int


@lru_cache(maxsize=4096)
def dense_steps(shape: Shape, par: int | None) -> Shape:
    steps = []
    step = 1
    for dim in reversed(range(len(shape))):
        steps.append(PITCH if dim == par else step)
        step *= 1 if dim == par else shape[dim]
    return tuple(steps[::-1])


@lru_cache(maxsize=4096)
def _regrouped(shape: Shape, steps: Shape, wanted: Shape) -> Shape | None:
    """Steps with which another shape of the same size makes the same walk, if there are any."""
    loops: list[tuple[int, int]] = []
    for size, step in zip(shape, steps, strict=True):
        if size > 1 and loops and loops[-1][1] == size * step:
            loops[-1] = (loops[-1][0] * size, step)
        elif size > 1:
            loops.append((size, step))
    result = []
    for size in reversed(wanted):
        count, step = loops.pop() if size > 1 else (1, 1)
        if count % size:
            return None
        result.append(step)
        if count > size:
            loops.append((count // size, step * size))
    return tuple(result[::-1])


@lru_cache(maxsize=4096)
def _is_dense(shape: Shape, steps: Shape, on_chip: bool) -> bool:
    if on_chip and shape[0] > 1 and steps[0] != PITCH:
        return False
    return _regrouped(shape[on_chip:], steps[on_chip:], (prod(shape[on_chip:]),)) == (1,)


def as_shape(shape: Any) -> Shape:
    sizes = shape if isinstance(shape, (tuple, list, range, np.ndarray)) else (shape,)
    return tuple([size if type(size) is int else integer(size, "a size") for size in sizes])


def _operator(name: str, reflected: bool = False) -> Callable[["Tensor", Any], Any]:
    def apply(self: "Tensor", other: Any) -> Any:
        if other is None:
            return NotImplemented
        if name == "add" and type(other) is Index:
            return _indexing.Offset(self, other)
        return _jobs.result(_arithmetic.binary(name, *((other, self) if reflected else (self, other))))

    apply.__code__ = apply.__code__.replace(co_name=name)
    return apply


def _in_place(name: str) -> Callable[["Tensor", Any], "Tensor"]:
    def apply(self: "Tensor", other: Any) -> "Tensor":
        _arithmetic.update(self, name, other)
        return self

    apply.__code__ = apply.__code__.replace(co_name=name)
    return apply


class Tensor:
    """A tensor in HBM, SBUF or PSUM. One on the chip whose first dimension runs over partitions is a tile."""

    __array_ufunc__ = None
    __hash__ = object.__hash__

    bounds: tuple[Bound, ...] = ()
    dynamic: Dynamic | None = None
    # From `tile[mask]`, which a matmul reads.
    operand_mask: Any = None
    # Of a masked instruction's result: the parts that it wrote, and its block's version then.
    _defined: tuple[Boxes, int] | None = None

    def __init__(self, memory: Memory, dtype: np.dtype, shape: Shape, steps: Shape, offset: int, par: int) -> None:
        self.memory = memory
        self.dtype = dtype
        self.shape = shape
        self.steps = steps
        self.offset = offset
        # The dimension that runs over partitions.
        self.par = par

    @staticmethod
    def declared(
        launch: Launch, buffer: Buffer, dtype: np.dtype, shape: Shape, par: int = 0, name: str = ""
    ) -> "Tensor":
        memory = Memory(launch, buffer, dtype, shape, par, name)
        return Tensor(memory, dtype, shape, dense_steps(shape, par if memory.on_chip else None), 0, par)

    def allocated(self) -> "Tensor":
        """A new tile in SBUF, with the tracer's tile made at once. That is quicker than to wait for its first use."""
        memory = self.memory
        block = memory.blocks[0] = Block(memory, 0)
        block.allocate()
        memory.views[0, self.shape, self.steps, self.dtype] = (block, block.tile)
        return self

    @staticmethod
    def around(launch: Launch, tensor: Any, buffer: Buffer = SHARED_HBM) -> "Tensor":
        """Of a whole tensor of the tracer."""
        result = Tensor.declared(launch, buffer, as_dtype(tensor.dtype), tensor.shape, name=tensor.name)
        result.memory.block(0).tile = tensor
        return result

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def buffer(self) -> Buffer:
        return self.memory.buffer

    @property
    def name(self) -> str:
        return self.memory.name

    def __repr__(self) -> str:
        return f"tensor(shape={self.shape}, dtype={self.dtype}, buffer={self.buffer})"

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[n] for n in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        fail("a tensor's values are not known while the kernel is traced; use nl.where, `&`, `|`, `~` or `is not None`")

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        fail("NumPy needs values that are not known while the kernel is traced; use the functions of nki.language")

    def __getitem__(self, key: Any) -> "Tensor":
        if type(key) in _MASKS:
            view = self.shrunk(whole(self.shape))
            view.operand_mask = both(self.operand_mask, key)
            return view
        return _indexing.indexed(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(key) in _MASKS:
            fail("only an operand of a matmul can be indexed by a mask; pass `mask=` to what computes the value")
        _jobs.assign(self[key], value)

    # Views.

    def remapped(self, shape: Shape, steps: Shape, offset: int, par: int, positions: Callable[[], Any]) -> "Tensor":
        """Another view. `positions` gives, for each dimension of this one, its index over those of the new one."""
        view = Tensor(self.memory, self.dtype, shape, steps, offset, par)
        if not self.bounds and self.dynamic is None:
            return view
        indices = positions()

        def composed(base: int, factors: Shape) -> Index:
            start = Index(ramp(shape, (0,) * len(shape)), base)
            return sum((index * factor for index, factor in zip(indices, factors, strict=True)), start)

        bounds = (old._replace(position=composed(old.position.base, old.position.ramp.steps)) for old in self.bounds)
        view.bounds = tuple(filter(Bound.is_broken, bounds))
        if self.dynamic is not None:
            tile, step = self.dynamic
            place = composed(tile.offset, tile.steps)
            view.dynamic = Dynamic(Tensor(tile.memory, tile.dtype, shape, place.ramp.steps, place.base, 0), step)
        return view

    def rearranged(self, shape: Shape, origins: Sequence[int | None], par: int = 0, starts: Shape = ()) -> "Tensor":
        """Each new dimension walks the old one that `origins` names, or repeats. The old ones begin at `starts`."""
        old = self.steps
        steps = tuple([0 if dim is None else old[dim] for dim in origins])
        offset = self.offset + sum([start * step for start, step in zip(starts, old, strict=False)])

        def positions() -> list[Index]:
            walks = (ramp(shape, tuple(int(origin == dim) for origin in origins)) for dim in range(len(old)))
            return [Index(walk, start) for walk, start in zip(walks, starts or (0,) * len(old), strict=True)]

        return self.remapped(shape, steps, offset, par, positions)

    def shrunk(self, box: Box) -> "Tensor":
        """A part. A dimension of size 1 is broadcast, so it stays."""
        parts = [(0, 1) if size == 1 else part for size, part in zip(self.shape, box, strict=False)]
        shape = tuple([end - start for start, end in parts])
        return self.rearranged(shape, range(len(shape)), self.par, tuple([start for start, _ in parts]))

    def permuted(self, dims: Sequence[int]) -> "Tensor":
        return self.rearranged(tuple([self.shape[dim] for dim in dims]), dims)

    def without_repeats(self) -> "Tensor":
        """With one position of each dimension along which nothing moves."""
        if 0 not in self.steps or self.dynamic is not None:
            return self
        if all(step or size == 1 for size, step in zip(self.shape, self.steps, strict=True)):
            return self
        return self.shrunk(tuple((0, size if step else 1) for size, step in zip(self.shape, self.steps, strict=True)))

    def as_column(self) -> "Tensor":
        return self if self.shape[1:] == (1,) else self.rearranged((self.shape[0], 1), (0, None))

    def as_tile(self) -> "Tensor":
        """Without its block dimensions, of which each must have one position."""
        if not self.par:
            return self
        if prod(self.shape[: self.par]) > 1:
            fail(f"dimension {self.par} of shape {self.shape} runs over partitions; index those before it for a tile")
        return self.permuted(range(self.par, len(self.shape)))

    def reshaped(self, shape: Shape) -> "Tensor | None":
        """The same elements in a shape of the same size, if that needs no copy."""
        if shape == self.shape:
            return self
        par = 0
        if self.memory.on_chip:
            blocks = prod(self.shape[: self.par])
            fitting = (dim for dim, size in enumerate(shape) if size == self.shape[self.par])
            par = next((dim for dim in fitting if prod(shape[:dim]) == blocks), -1)
            if par < 0:
                return None
        if [size for size in shape if size > 1] == [size for size in self.shape if size > 1]:
            moving = (dim for dim, size in enumerate(self.shape) if size > 1)
            return self.rearranged(shape, [next(moving) if size > 1 else None for size in shape], par)
        steps = _regrouped(self.shape, self.steps, shape)
        if steps is None or self.bounds or self.dynamic is not None:
            return None
        return Tensor(self.memory, self.dtype, shape, steps, self.offset, par)

    def reshaped_if_possible(self, shape: Shape) -> "Tensor":
        view = self.reshaped(shape)
        return self if view is None else view

    def reshape(self, shape: Any, *more: int) -> "Tensor":
        """The same elements in another shape, with no copy. One size may be -1."""
        wanted = as_shape((shape, *more) if more else shape)
        if wanted.count(-1) == 1 and 0 not in wanted:
            wanted = tuple(self.size // -prod(wanted) if size == -1 else size for size in wanted)
        if prod(wanted) != self.size or min(wanted, default=1) < 1:
            fail(f"the {self.size} elements of shape {self.shape} cannot take the shape {wanted}")
        view = self.reshaped(wanted + (1,) * (self.memory.on_chip and len(wanted) == 1))
        if view is None:
            why = "the partitions must stay as they are, and " if self.memory.on_chip else ""
            fail(f"this view of shape {self.shape} cannot take the shape {wanted}: {why}no element may move")
        return view

    def expand_dims(self, axis: Any) -> "Tensor":
        """A view with dimensions of size 1 inserted."""
        shape = list(self.shape)
        axes = as_shape(axis)
        for dim in sorted(each % (self.ndim + len(axes)) for each in axes):
            shape.insert(dim, 1)
        return self.reshape(shape)

    def broadcast_to(self, shape: Any) -> "Tensor":
        """A view that repeats the dimensions of size 1."""
        shape = as_shape(shape)
        view = self.as_tile()
        if view.shape == shape:
            return view
        origins = spread(view.shape, shape, int(self.memory.on_chip))
        if origins is None:
            fail(f"shape {self.shape} cannot be broadcast to {shape}")
        return view.rearranged(shape, origins)

    def view(self, dtype: Any) -> "Tensor":
        """The same bits as another type. The last dimension changes with the type's size."""
        dtype = as_dtype(dtype)
        old = self.dtype.itemsize
        new = dtype.itemsize
        view = self.shrunk(whole(self.shape))
        view.dtype = dtype
        if old != new:
            partition, start = divmod(self.offset, PITCH)
            is_dense = self.steps[-1] == 1 or self.shape[-1] == 1
            amounts = (start, self.shape[-1], *self.steps[:-1])
            if not is_dense or self.bounds or self.dynamic or any(amount * old % new for amount in amounts):
                fail(f"this view of {self.dtype}{list(self.shape)} is not whole, contiguous elements of {dtype}")
            view.shape = (*self.shape[:-1], self.shape[-1] * old // new)
            view.steps = (*(step if step % PITCH == 0 else step * old // new for step in self.steps[:-1]), 1)
            view.offset = partition * PITCH + start * old // new
        return view

    def astype(self, dtype: Any) -> "Tensor":
        """A copy of another type."""
        return _jobs.result(_moves.copying(self, dtype))

    def assert_shape(self, shape: Any) -> "Tensor":
        """The tensor itself, if it has this shape."""
        if self.shape != as_shape(shape):
            fail(f"the tensor has shape {self.shape}, not {as_shape(shape)}")
        return self

    # Where the elements lie.

    def is_dense(self) -> bool:
        return _is_dense(self.shape, self.steps, self.memory.on_chip)

    def run_bytes(self) -> int:
        """The bytes in each partition, if they are one run at a known place, or else 0."""
        return prod(self.shape[1:]) * self.dtype.itemsize if self.dynamic is None and self.is_dense() else 0

    def is_aligned(self) -> bool:
        """Whether an engine can take its partitions, which must be consecutive and start at their alignment."""
        count = self.shape[self.par]
        first = self.offset // PITCH
        if count > 1 and self.steps[self.par] != PITCH:
            return False
        return first == 0 or first % max(QUADRANT, 1 << (count - 1).bit_length()) == 0

    def block(self) -> Block | None:
        """The block that holds all of a tile, if one does."""
        memory = self.memory
        if memory.is_single:
            return memory.blocks.get(0) or memory.block(0)
        row = memory.block_size * memory.dtype.itemsize // self.dtype.itemsize
        low, high = reach(self.shape[1:], self.steps[1:])
        number, start = divmod(self.offset % PITCH + low, row)
        return memory.block(number) if start + high - low < row else None

    def is_like(self, other: "Tensor") -> bool:
        """Whether both are the same elements in the same order."""
        if (self.offset, self.shape) != (other.offset, other.shape) or self.memory is not other.memory:
            return False
        moves_alike = (
            self.steps == other.steps or ramp(self.shape, self.steps).steps == ramp(self.shape, other.steps).steps
        )
        return moves_alike and self.dtype is other.dtype and self.dynamic is None and other.dynamic is None

    def may_overlap(self, other: "Tensor") -> bool:
        if self.memory is not other.memory:
            return False
        if self.dynamic is not None or other.dynamic is not None or self.dtype is not other.dtype:
            return True
        ranges = zip(self._ranges(), other._ranges(), strict=True)
        return all(ours[0] <= theirs[1] and theirs[0] <= ours[1] for ours, theirs in ranges)

    def _ranges(self) -> list[tuple[int, int]]:
        """The first and last partition, and the first and last element in each."""
        partition, start = divmod(self.offset + PITCH // 2, PITCH)
        across = reach(self.shape, tuple(round(step / PITCH) for step in self.steps))
        along = reach(self.shape, tuple((step + PITCH // 2) % PITCH - PITCH // 2 for step in self.steps))
        return [(partition + across[0], partition + across[1]), (start + along[0], start + along[1])]

    def defined(self) -> Boxes:
        """The parts that hold values, if this is the result of a masked instruction and is unchanged since."""
        self.memory.launch.settle()
        if self._defined is None or self._defined[1] != self.memory.block(0).version:
            return None
        return self._defined[0]

    def define(self, boxes: Boxes) -> None:
        self._defined = (boxes, self.memory.block(0).version)

    # As an operand of the tracer's instructions.

    def checked(self) -> "Tensor":
        memory = self.memory
        if memory.launch.waiting is not None:
            memory.launch.settle()
        for position, size, dim in self.bounds:
            low = position.base + position.ramp.low
            high = position.base + position.ramp.high
            subject = f"`{memory.name}`" if memory.name else "the tensor"
            fail(f"indices {low} to {high} are out of bounds for dimension {dim} of {subject}, which has size {size}")
        if not memory.on_chip:
            return self
        tile = self.as_tile() if self.par else self
        steps = tile.steps
        if (steps[0] % PITCH and tile.shape[0] > 1) or reach(tile.shape[1:], steps[1:])[1] >= PITCH // 2:
            fail("only the first dimension of an index tile can run over partitions, and it can run over nothing else")
        return tile

    def _known(self) -> tuple[Block, Any] | None:
        """The block and the tracer's view, if these elements have been used before and nothing is due."""
        memory = self.memory
        if self.bounds or self.dynamic is not None or self.par or memory.launch.waiting is not None:
            return None
        found = memory.views.get((self.offset, self.shape, self.steps, self.dtype))
        return None if found is None or found[0].unfilled else found

    def read(self) -> Any:
        if self.memory.born is not self.memory.launch.moment:
            check_use(self)
        if found := self._known():
            return found[1]
        tile = self.checked()
        if tile.memory.on_chip and not tile.steps[0] and tile.shape[0] > 1:
            return tile._across_partitions()
        block = tile.block()
        if block is not None:
            return block.read(tile)
        gathered = Tensor.declared(self.memory.launch, SBUF, self.dtype, tile.shape)
        _moves.move(gathered, tile)
        return gathered.read()

    def write(self) -> Any:
        """For a view that lies in one block. Read the instruction's sources first."""
        if self.memory.buffer is SBUF and (found := self._known()) and not found[0].is_shared:
            found[0].changed()
            return found[1]
        tile = self.checked()
        block = tile.block()
        if block is None:
            fail("this destination must lie in one block of its tensor")
        return block.write(tile)

    def _across_partitions(self) -> Any:
        row = self.without_repeats() if self.dynamic is None else self.shrunk(((0, 1), *whole(self.shape[1:])))
        # Tiles that the kernel places may overlap, and change without a write of their own.
        block = row.block() if self.dynamic is None and self.memory.placement is None else None
        key = (row.offset, row.shape, row.steps, row.dtype, self.shape[0])
        rows = block.broadcasts.get(key) if block and block.broadcasts else None
        if rows is None:
            source = row.read()
            if not row.is_aligned():
                source, unaligned = nl.ndarray(row.shape, source.dtype, nl.sbuf), source
                if row.buffer is PSUM:
                    fail(f"partition {row.offset // PITCH} of PSUM cannot be read alone; copy the tile to SBUF first")
                nisa.dma_copy(source, unaligned)
            rows = nl.broadcast_to(source, (self.shape[0], *row.shape[1:]))
            if block is not None:
                block.broadcasts = {**(block.broadcasts or {}), key: rows}
        for dim in range(1, len(self.shape)):
            rows = rows.broadcast(dim, self.shape[dim]) if row.shape[dim] != self.shape[dim] else rows
        return rows

    # Operators.

    __add__ = _operator("add")
    __radd__ = _operator("add", True)
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", True)
    __mul__ = _operator("multiply")
    __rmul__ = _operator("multiply", True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", True)
    __mod__ = _operator("mod")
    __rmod__ = _operator("mod", True)
    __pow__ = _operator("power")
    __rpow__ = _operator("power", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lshift__ = _operator("left_shift")
    __rshift__ = _operator("right_shift")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __iadd__ = _in_place("add")
    __isub__ = _in_place("subtract")
    __imul__ = _in_place("multiply")
    __itruediv__ = _in_place("divide")
    __iand__ = _in_place("bitwise_and")
    __ior__ = _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")

    def __neg__(self) -> "Tensor":
        return _jobs.result(_arithmetic.negation(self))

    def __invert__(self) -> "Tensor":
        return _jobs.result(_arithmetic.inversion(self))

    def __matmul__(self, other: "Tensor") -> "Tensor":
        return _products.matmul(self, other)


@lru_cache(maxsize=4096)
def spread(shape: Shape, wanted: Shape, pinned: int) -> tuple[int | None, ...] | None:
    """For each wanted dimension, the one that it walks. The first `pinned` stay first, and the rest go last or next."""
    rest = list(range(pinned, len(shape)))
    while (
        len(rest) > len(wanted) - pinned and (unit := next((dim for dim in rest if shape[dim] == 1), None)) is not None
    ):
        rest.remove(unit)
    padding = [None] * (len(wanted) - pinned - len(rest))
    for order in ([*range(pinned), *padding, *rest], [*range(pinned), *rest, *padding]):
        dims = [None if dim is None or shape[dim] == 1 else dim for dim in order]
        if len(dims) == len(wanted) and all(d is None or shape[d] == n for d, n in zip(dims, wanted, strict=True)):
            return tuple(dims)
    return None


# These make and take tensors, so they come last.
from . import _arithmetic, _indexing, _jobs, _moves, _products  # noqa: E402
