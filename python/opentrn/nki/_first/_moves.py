"""Copies and fills between any two views, cut wherever a view leaves a block."""

from math import prod
from typing import Any

from .. import isa as nisa
from .. import language as nl
from . import _jobs
from ._indices import Box, Boxes, boxes_of, reach, whole
from ._memory import PITCH, PSUM, SBUF, PsumBlock, fill_tile
from ._tensor import Tensor, spread
from ._tracer import fail
from ._types import ON_CHIP


def _cuts(view: Tensor) -> list[Box] | None:
    """Parts that come nearer to what one instruction takes, or `None` if it takes the whole view."""
    shape = view.shape
    if view.dynamic is not None:
        steps = view.dynamic.tile.steps
        if dim := next((dim for dim in range(1, len(shape)) if steps[dim] and shape[dim] > 1), 0):
            return [_with(shape, dim, n, n + 1) for n in range(shape[dim])]
    if view.memory.is_single:
        return None
    if view.par and (dim := next((dim for dim in range(view.par) if shape[dim] > 1), -1)) >= 0:
        return [_with(shape, dim, n, n + 1) for n in range(shape[dim])]
    if view.checked().block() is not None:
        return None
    dim = max(range(view.par + 1, len(shape)), key=lambda dim: abs(view.steps[dim]) * (shape[dim] > 1))
    step = view.steps[dim]
    row = view.memory.block_size * view.memory.dtype.itemsize // view.dtype.itemsize
    _, high = reach(view.shrunk(_with(shape, dim, 0, 1)).shape[view.par + 1 :], view.steps[view.par + 1 :])
    cuts = []
    done = 0
    while done < shape[dim]:
        room = row - (view.offset % PITCH + done * step) % row - high
        count = max(1, min(shape[dim] - done, shape[dim] - 1, -(-room // step)))
        cuts.append(_with(shape, dim, done, done + count))
        done += count
    return cuts


def _with(shape: tuple[int, ...], dim: int, start: int, end: int) -> Box:
    return (*whole(shape[:dim]), (start, end), *whole(shape[dim + 1 :]))


def pieces(views: tuple[Tensor, ...], boxes: Boxes = None) -> list[tuple[Tensor, ...]]:
    """The same parts of views of one shape, each of which one instruction can take."""
    for view in views:
        if boxes is None and (view.dynamic is not None or not view.memory.is_single):
            boxes = _cuts(view)
    if boxes is None:
        return [views]
    if len({view.shape for view in views}) > 1:
        fail(f"the shapes {' and '.join(str(view.shape) for view in views)} must be the same here")
    return [piece for box in boxes for piece in pieces(tuple([view.shrunk(box) for view in views]))]


def matched(dst: Tensor, value: Tensor, boxes: Boxes = None) -> tuple[Tensor, Tensor, Boxes]:
    """A destination and a value in one shape, or at least of one size. `boxes` are parts of the value."""
    if dst.shape == value.shape and (0 not in dst.steps or dst.dynamic is not None):
        return dst, value, boxes
    given = dst.shape
    if dst.size != value.size or dst.shape == value.shape:
        dst = dst.without_repeats()
        value = value.without_repeats() if dst.shape != given else value
    if dst.size == value.size:
        both_on_chip = dst.memory.on_chip and value.memory.on_chip
        if not both_on_chip or dst.shape[dst.par] == value.shape[value.par]:
            if (reshaped := dst.reshaped(value.shape)) is not None:
                return reshaped, value, boxes
            if both_on_chip and not boxes:
                return dst, _jobs.conformed("the value", value, dst.shape), boxes
            return dst, value.reshaped_if_possible(dst.shape), boxes and None
    origins = spread(value.as_tile().shape, dst.shape[dst.par :], int(value.memory.on_chip and dst.ndim > 1))
    if origins is None:
        fail(f"a value of shape {value.shape} cannot be assigned to a destination of shape {given}")
    origins = (None,) * dst.par + origins
    if boxes:
        sizes = list(zip(origins, dst.shape, strict=True))
        boxes = [tuple((0, size) if dim is None else box[dim] for dim, size in sizes) for box in boxes]
    return dst, value.as_tile().rearranged(dst.shape, origins, dst.par if value.memory.on_chip else 0), boxes


def transfer(dst: Tensor, src: Tensor, boxes: Boxes = None, **options: Any) -> None:
    """By DMA, which cannot reach PSUM."""
    for to, origin in pieces((dst, src), boxes):
        source = origin.read()
        if origin.memory.buffer is PSUM:
            source = nl.copy(source, source.dtype if to.buffer is PSUM else ON_CHIP[to.dtype])
        if to.dynamic is not None or options.get("oob_mode") is nisa.oob_mode.skip:
            # What an index does not reach stays, so it must have its first value.
            to.read()
        if to.memory.buffer is PSUM:
            staged = nl.ndarray(to.as_tile().shape, source.dtype, nl.sbuf)
            nisa.dma_copy(staged, source, **options)
            nisa.tensor_copy(to.write(), staged)
        else:
            nisa.dma_copy(to.write(), source, **options)


def _engine_takes(view: Tensor) -> bool:
    return view.memory.on_chip and (view.is_aligned() or not view.steps[view.par])


def move(dst: Tensor, src: Tensor, boxes: Boxes = None, engine: Any = nisa.engine.unknown) -> None:
    """By an engine where one can take both views, and otherwise by DMA."""
    if src.memory is dst.memory and not src.is_like(dst) and src.may_overlap(dst) and src.memory.on_chip:
        staged = Tensor.declared(src.memory.launch, SBUF, src.dtype, src.shape, src.par)
        move(staged, src, boxes)
        src = staged
    if not (_engine_takes(dst) and _engine_takes(src)):
        return transfer(dst, src, boxes)

    def emit(to: Any, origin: Any) -> None:
        if engine is nisa.engine.scalar and nisa.get_nc_version() < nisa.nc_version.gen3:
            nisa.activation(to, nl.copy, origin)
        else:
            nisa.tensor_copy(to, origin, engine)

    if boxes is not None and dst.memory.is_single and src.memory.is_single and not (dst.bounds or src.bounds):
        return _jobs.apply(dst, [src], boxes, emit)
    for to, origin in pieces((dst, src), boxes):
        if _engine_takes(to) and _engine_takes(origin):
            _jobs.apply(to, [origin], None, emit)
        else:
            transfer(to, origin)
    return None


def copied(src: Tensor) -> Tensor:
    """A contiguous copy in SBUF."""
    return _jobs.computed(copying(src, None))


def copying(src: Any, dtype: Any, mask: Any = None, engine: Any = nisa.engine.unknown) -> "_jobs.Job":
    tile = _jobs.operand("src", src)
    boxes = boxes_of(mask, tile.shape)
    job = _jobs.Job(tile.shape, tile.dtype, dtype, (), boxes, lambda dst: move(dst, tile, boxes, engine))
    job.fits = lambda dst: dst.memory.on_chip
    return job


def fill(dst: Tensor, value: Any, boxes: Boxes = None, engine: Any = nisa.engine.unknown) -> None:
    for (part,) in pieces((dst,), boxes):
        part = part.checked()
        block = part.block()
        if not part.memory.on_chip and part.dynamic is None:
            part.write()[...] = int(value) if part.dtype.kind in "iub" else float(value)
        elif not part.memory.on_chip or not part.is_aligned():
            shape = (part.shape[0], prod(part.shape[1:]))
            source = Tensor.declared(part.memory.launch, SBUF, part.dtype, shape)
            fill_tile(source.write(), value, engine)
            transfer(part, source)
        elif type(block) is PsumBlock and value == 0 and not part.memory.fill and block.is_covered_by(part):
            block.reset(to_fill=True)
            block.changed()
        else:
            fill_tile(part.write(), value, engine)
