"""Instructions that return tiles.

A job is an instruction that has everything but its destination. Where the kernel only assigns its result, the job
waits, and then writes straight to the assigned view if it can. Otherwise it gets a new tile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from .. import isa as nisa
from .. import language as nl
from . import _arithmetic, _indexing, _loops, _moves
from ._indices import Box, Boxes, Index, Mask, Shape, boxes_of, whole
from ._launch import Launch, current
from ._memory import SBUF, Buffer
from ._sites import Assignment, Site
from ._tensor import Tensor, spread
from ._tracer import fail
from ._types import FLOAT32, NUMBERS, UINT8, as_dtype

# A predicated write is four instructions, so a mask of up to as many boxes is cheaper box by box.
_MOST_BOXES = 4
# The share of SBUF that one call's results may take while they wait to be used again. The SDK's Mamba keeps a sixth.
_MOST_KEPT_SHARE = 0.25


class Job:
    # Where a new result lies.
    buffer: Buffer = SBUF
    # Whether the destination may have another type, and whether it may be in PSUM.
    converts = True
    reaches_psum = True
    # Whether the destination may be the very view that a source is.
    works_in_place = True
    # If given, this alone says which destinations of the right shape and type will do.
    fits: Callable[[Tensor], bool] | None = None
    # Adds the result to a view, if that can be done at no cost, and says whether it did.
    add_to: Callable[[Tensor], bool] | None = None
    # If given, this is what assigning the result to a view means.
    assign_to: Callable[[Tensor], None] | None = None
    # Whether its sources alone decide its result, so that a loop need not compute that again.
    is_pure = False

    def __init__(
        self,
        shape: Shape,
        natural: np.dtype,
        dtype: Any,
        sources: Sequence[Any],
        boxes: Boxes,
        write: Callable[[Tensor], None],
    ) -> None:
        """The result has the `natural` type unless the kernel gave a `dtype`. `boxes` are what `write` writes."""
        self.shape = shape
        self.dtype = natural if dtype is None else as_dtype(dtype)
        # A type that the kernel asked for rounds the result, even on the way to a wider destination.
        self.rounds = dtype is not None and self.dtype is not FLOAT32
        self.sources = sources
        self.boxes = boxes
        self.write = write

    def reads(self, view: Tensor) -> bool:
        """A result that is assigned to what it was computed from may be a sum over a loop."""
        return any(type(source) is Tensor and source.may_overlap(view) for source in self.sources)

    def suits(self, dst: Tensor) -> bool:
        if dst.dtype is not self.dtype and (self.rounds or not self.converts):
            return False
        for source in self.sources:
            is_same_memory = type(source) is Tensor and source.memory is dst.memory
            if is_same_memory and not (self.works_in_place and source.is_like(dst)) and source.may_overlap(dst):
                return False
        if self.fits is not None:
            return self.fits(dst)
        memory = dst.memory
        if not (memory.buffer is SBUF or (memory.on_chip and self.reaches_psum)):
            return False
        return dst.dynamic is None and not dst.par and dst.is_aligned() and dst.block() is not None


class Waiting:
    def __init__(self, launch: Launch, job: Job, value: Tensor, site: Site, assignment: Assignment) -> None:
        self.launch = launch
        self.job = job
        self.value = value
        self.site = site
        self.assignment = assignment

    def issue(self) -> None:
        self.launch.waiting = None
        self.site.run(_write_new, self.job, self.value)


def _write_new(job: Job, value: Tensor) -> None:
    if job.boxes != []:
        job.write(value.allocated() if job.buffer is SBUF else value)
    if job.boxes is not None:
        value.define(job.boxes)


def _state(source: Any) -> Any:
    """Equal to an earlier state only if the source has the same values."""
    if type(source) is not Tensor:
        return source
    is_plain = source.buffer is SBUF and source.dynamic is None and not source.bounds
    # Tiles that the kernel places may overlap, and change without a write of their own.
    block = source.block() if is_plain and source.memory.placement is None else None
    return (block, block.version, source.offset, source.shape, source.steps, source.dtype) if block else object()


def _write_unless_repeated(job: Job, value: Tensor, site: Site) -> None:
    """The vendor's compiler takes out of a loop what is the same in each round. Here such results share one tile."""
    launch = value.memory.launch
    results = launch.results.setdefault(site, {})
    inputs = (job.dtype, *map(_state, job.sources))
    block, version = results.get(inputs, (None, 0))
    if block is not None and block.version == version:
        return value.memory.block(0).share(block)
    _write_new(job, value)
    block = value.memory.block(0)
    results[inputs] = (block, block.version)
    if len(results) * value.memory.block_size * job.dtype.itemsize > _MOST_KEPT_SHARE * launch.sbuf_bytes:
        del results[next(iter(results))]
    return None


def computed(job: Job, name: str = "") -> Tensor:
    """The job's result in a new tile."""
    value = Tensor.declared(current(), job.buffer, job.dtype, job.shape, 0, name)
    _write_new(job, value)
    return value


def result(job: Job) -> Tensor:
    """What an instruction returns to the kernel."""
    launch = current()
    if launch.waiting is not None:
        launch.settle()
    site, assignment = launch.sites.here()
    value = Tensor.declared(launch, job.buffer, job.dtype, job.shape, 0, site.variable)
    if assignment is not None:
        launch.waiting = Waiting(launch, job, value, site, assignment)
    elif job.is_pure:
        _write_unless_repeated(job, value, site)
    else:
        _write_new(job, value)
    return value


def converted(job: Job, dtype: Any) -> Job:
    """For an instruction that cannot convert: a job that gives its result in another type."""
    if dtype is None or as_dtype(dtype) is job.dtype:
        return job
    return Job(job.shape, job.dtype, dtype, (), job.boxes, lambda dst: _moves.move(dst, computed(job), job.boxes))


def waiting_for(value: Any) -> Waiting | None:
    waiting = value.memory.launch.waiting if type(value) is Tensor else None
    return waiting if waiting is not None and waiting.value is value and waiting.assignment.is_running() else None


def in_shape_of(dst: Tensor, shape: Shape) -> Tensor | None:
    """A destination in the shape of the value for it, if it has as many elements."""
    dst = dst.without_repeats() if 0 in dst.steps else dst
    if dst.shape == shape:
        return dst
    return dst.reshaped(shape) if dst.size == prod(shape) else None


def into(dst: Tensor, job: Job) -> None:
    """Writes the job's result to a view of its shape."""
    if job.boxes == []:
        return
    if job.suits(dst):
        job.write(dst)
    else:
        _moves.move(dst, computed(job), job.boxes)


def assign(dst: Tensor, value: Any) -> None:
    """`dst[...] = value`."""
    if isinstance(value, NUMBERS):
        _loops.note_overwrite(dst)
        return _moves.fill(dst.without_repeats(), value)
    waiting = waiting_for(value)
    if waiting is not None:
        job = waiting.job
        target = in_shape_of(dst, job.shape)
        if job.assign_to is not None:
            waiting.launch.waiting = None
            return waiting.site.run(job.assign_to, dst if target is None else target)
        if target is not None and job.suits(target):
            waiting.launch.waiting = None
            if job.boxes is None and not job.reads(dst):
                _loops.note_overwrite(dst)
            if job.boxes != []:
                waiting.site.run(job.write, target)
            return None
    if type(value) is not Tensor:
        value = operand("the value", value)
    # `x[...] += y` ends by assigning the view to itself.
    if value is not dst and not value.is_like(dst):
        boxes = value.defined()
        if boxes is None and (waiting is None or not waiting.job.reads(dst)):
            _loops.note_overwrite(dst)
        _moves.move(*_moves.matched(dst, value, boxes))


def operand(name: str, value: Any) -> Tensor:
    """A tile on the chip. An index tile or a mask becomes one."""
    if type(value) is Tensor:
        if not value.memory.on_chip:
            fail(f"`{name}` is in HBM, but must be in SBUF or PSUM; use nl.load first")
        return value.as_tile() if value.par else value
    if type(value) is Index:
        return computed(_arithmetic.counting(value, None))
    if type(value) is Mask:
        shape = (*value.shape, 1)[: max(2, len(value.shape))]
        return predicate(boxes_of(value, shape), whole(shape))
    if type(value) is _indexing.Offset:
        return computed(_arithmetic.binary("add", value.tile, value.index))
    fail(f"`{name}` must be a tile, not {value!r}")


def conformed(name: str, value: Any, shape: Shape) -> Tensor:
    """An operand in an instruction's shape, or at least with as many partitions and elements."""
    tile = operand(name, value)
    if tile.shape == shape:
        return tile
    if tile.shape[0] == shape[0] and tile.size == prod(shape):
        view = tile.reshaped(shape)
        return _moves.copied(tile).reshape(shape) if view is None else view
    if spread(tile.shape, shape, 1) is None:
        fail(f"`{name}` has shape {tile.shape}, which does not go with {shape}")
    return tile.broadcast_to(shape)


def column(name: str, value: Any, rows: int) -> Any:
    """`None`, a number, or a tile with one element in each of so many partitions."""
    if value is None or isinstance(value, NUMBERS):
        return value
    tile = operand(name, value).without_repeats()
    if tile.size != tile.shape[0] or tile.shape[0] not in (1, rows):
        fail(f"`{name}` has shape {value.shape}, but as a tile must have shape ({rows}, 1)")
    return tile.as_column() if tile.shape[0] == rows else tile.as_column().broadcast_to((rows, 1))


def predicate(boxes: Boxes, hull: Box) -> Tensor:
    """A tile in the shape of `hull` that is 1 in the boxes."""
    holds = np.full([end - start for start, end in hull], boxes is None, np.uint8)
    for box in boxes or ():
        holds[tuple(slice(start - first, end - first) for (start, end), (first, _) in zip(box, hull, strict=True))] = 1
    tile = Tensor.declared(current(), SBUF, UINT8, holds.shape)
    nisa.dma_copy(tile.write(), nl.shared_constant(holds))
    return tile


def one_box(boxes: Boxes, shape: Shape) -> Box | None:
    """For an instruction whose elements depend on each other. `None` if the mask leaves nothing."""
    if boxes is not None and len(boxes) > 1:
        fail("the mask of this instruction must be a rectangle")
    return whole(shape) if boxes is None else boxes[0] if boxes else None


def _issue(sources: Sequence[Any], emit: Callable[..., Any], dst: Tensor) -> None:
    operands = [source.read() if type(source) is Tensor else source for source in sources]
    emit(dst.write(), *operands)


def _parts(sources: Sequence[Any], box: Box) -> list[Any]:
    return [source.shrunk(box) if type(source) in (Tensor, Index) else source for source in sources]


def apply(dst: Tensor, sources: Sequence[Any], boxes: Boxes, emit: Callable[..., Any]) -> None:
    """Calls `emit(dst, *sources)` with the tracer's tiles, so that just the boxes are written."""
    if boxes is None:
        return _issue(sources, emit, dst)
    if len(boxes) <= _MOST_BOXES and all(dst.shrunk(box).is_aligned() for box in boxes):
        for box in boxes:
            _issue(_parts(sources, box), emit, dst.shrunk(box))
        return None
    rows, *others = ((min(ends)[0], max(end for _, end in ends)) for ends in zip(*boxes, strict=True))
    hull = ((0, rows[1]), *others)
    part = dst.shrunk(hull)
    values = Tensor.declared(dst.memory.launch, SBUF, dst.dtype, part.shape)
    _issue(_parts(sources, hull), emit, values)
    chosen = predicate(boxes, hull).read()
    # The rest of the destination stays, so it must have its first value.
    part.read()
    target = part.write()
    nisa.tensor_copy_predicated(target, as_type(values.read(), target.dtype), chosen)
    return None


def elementwise(
    shape: Shape, natural: np.dtype, dtype: Any, mask: Any, sources: Sequence[Any], emit: Callable[..., Any]
) -> Job:
    """A job in which each element of the result follows from those at its position. `mask` may be a list of boxes."""
    boxes = mask if mask is None or type(mask) is list else boxes_of(mask, shape)
    write = partial(_issue, sources, emit) if boxes is None else lambda dst: apply(dst, sources, boxes, emit)
    return Job(shape, natural, dtype, sources, boxes, write)


def along_rows(
    shape: Shape, natural: np.dtype, dtype: Any, mask: Any, sources: Sequence[Any], emit: Callable[..., Any]
) -> Job:
    """Like `elementwise`, for an instruction that carries a value along each partition."""
    boxes = boxes_of(mask, shape)
    box = one_box(boxes, shape)

    def write(dst: Tensor) -> None:
        if boxes is None or box is None:
            return _issue(sources, emit, dst)
        return _issue(_parts(sources, box), emit, dst.shrunk(box))

    return Job(shape, natural, dtype, sources, boxes, write)


def in_sbuf(tile: Any) -> Any:
    """A tile of the tracer, or its copy if it is in PSUM. A number stays."""
    return nl.copy(tile) if getattr(tile, "buffer", None) is nl.psum else tile


def as_type(tile: Any, dtype: Any) -> Any:
    """A tile of the tracer, or its copy if it has another type. A number stays."""
    return tile if tile is None or isinstance(tile, NUMBERS) or tile.dtype is dtype else nl.copy(tile, dtype)
