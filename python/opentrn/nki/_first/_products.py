"""The Tensor Engine: matmuls, and transposes."""

from math import prod
from typing import Any

from .. import isa as nisa
from .. import language as nl
from . import _jobs
from ._indices import Box, Boxes, Mask, both, boxes_of, mask_of, whole
from ._launch import current
from ._memory import PSUM, SBUF, PsumBlock
from ._tensor import QUADRANT, Tensor
from ._tracer import fail
from ._types import FLOAT32, ON_CHIP

_WIDE = (nl.float32, nl.tfloat32)


def _psum_block(dst: Tensor) -> PsumBlock | None:
    if dst.buffer is not PSUM or dst.par or dst.bounds or not dst.is_aligned():
        return None
    block = dst.block()
    return block if type(block) is PsumBlock else None


def _shares(mask: Any, first: Tensor, second: Tensor) -> list[Any]:
    """A matmul's own mask, as one for each operand: a comparison goes to those whose sizes its index tiles have."""
    if type(mask) is not Mask:
        return [mask, mask]
    if len(mask.cases) > 1:
        fail("the mask of a matmul must be a rectangle")
    shares: list[Any] = [None, None]
    for each in mask.cases[0]:
        walk = each.gap.ramp
        sizes = [(dim, size) for dim, (size, step) in enumerate(zip(walk.shape, walk.steps, strict=True)) if step]
        suited = [all(tile.shape[dim : dim + 1] == (size,) for dim, size in sizes) for tile in (first, second)]
        for side in (0, 1):
            if suited[side] or (side == 1 and not any(suited)):
                shares[side] = both(shares[side], Mask(((each,),)))
    return shares


def _box(tile: Tensor, given: Any, mask: Any) -> Box | None:
    return _jobs.one_box(boxes_of(both(getattr(given, "operand_mask", None), mask), tile.shape), tile.shape)


def _multipliable(stationary: Any, moving: Any) -> list[Any]:
    """Both in SBUF, and of types that the Tensor Engine multiplies."""
    types = [each.dtype for each in (stationary, moving)]
    if types[0] is not types[1] or "int" in str(types[0]):
        # bf16 holds every 8-bit integer.
        types = [(nl.bfloat16 if each.itemsize == 1 else nl.float32) if "int" in str(each) else each for each in types]
        if any(each in _WIDE for each in types):
            types = [each if each in _WIDE else nl.float32 for each in types]
    return [_jobs.in_sbuf(_jobs.as_type(each, dtype)) for each, dtype in zip((stationary, moving), types, strict=True)]


def product(stationary: Any, moving: Any, mask: Any, options: dict[str, Any]) -> "_jobs.Job":
    """`stationary.T @ moving`. The options are those of the tracer's `nc_matmul`."""
    left = _jobs.operand("stationary", stationary)
    right = _jobs.operand("moving", moving)
    contracted = 2 if "perf_mode" in options else 1
    shape = (prod(left.shape[contracted:]), *(right.shape[contracted:] or (1,)))
    boxes: Boxes = None
    if mask is not None or stationary.operand_mask is not None or moving.operand_mask is not None:
        masks = _shares(mask, left, right)
        ours = _box(left, stationary, masks[0])
        theirs = _box(right, moving, masks[1])
        depth = (max(ours[0][0], theirs[0][0]), min(ours[0][1], theirs[0][1])) if ours and theirs else (0, 0)
        boxes = []
        if ours and theirs and depth[0] < depth[1]:
            (first, end), *inner = ours[contracted:]
            if tuple(inner) != whole(left.shape[contracted + 1 :]):
                fail("a mask can shrink only the first free dimension of the stationary operand")
            each = prod(left.shape[contracted + 1 :])
            box = ((first * each, end * each), *theirs[contracted:])
            boxes = None if box == whole(shape) else [box]
            left = left.shrunk((depth, *ours[1:]))
            right = right.shrunk((depth, *theirs[1:]))
    # On trn2 a transpose moves its elements as they are, and every other product is fp32.
    moves = options.get("is_transpose") and current().generation > 2 and left.dtype is right.dtype
    stored = ON_CHIP[left.dtype] if moves else nl.float32

    def part_of(dst: Tensor) -> Tensor:
        return dst.shrunk(boxes[0]) if boxes else dst

    def fits(dst: Tensor, adds: bool = False) -> bool:
        block = _psum_block(part_of(dst))
        return block is not None and block.takes(part_of(dst), stored, adds)

    def write(dst: Tensor, adds: bool = False) -> None:
        operands = left.read(), right.read()
        weights, values = map(_jobs.in_sbuf, operands) if moves else _multipliable(*operands)
        part = part_of(dst)
        block = _psum_block(part)
        if block is None:
            fail(f"a mask leaves rows from {boxes and boxes[0][0][0]} on, where the Tensor Engine cannot start")
        if moves:
            nisa.nc_matmul(block.write(part, stored), weights, values, **options)
        else:
            target, accumulate = block.write_product(part, adds)
            nisa.nc_matmul(target, weights, values, accumulate=accumulate, **options)

    def add_to(dst: Tensor) -> bool:
        if boxes == []:
            return True
        if options.get("is_transpose") or not (job.suits(dst) and fits(dst, adds=True)):
            return False
        write(dst, adds=True)
        return True

    job = _jobs.Job(shape, left.dtype if moves else FLOAT32, None, (), boxes, write)
    job.buffer = PSUM
    job.fits = fits
    job.add_to = add_to
    return job


def _transpose_in_blocks(dst: Any, data: Any) -> None:
    """On the Vector Engine, which takes 32 by 32. The vendor's compiler cuts up to 128 by 128 into those."""
    if max(dst.shape[0], data.shape[0]) <= QUADRANT:
        nisa.nc_transpose(dst, data, nisa.engine.vector)
        return
    data = data if len(data.shape) == 2 else nl.copy(data).reshape((data.shape[0], -1))
    for row in range(0, data.shape[0], QUADRANT):
        for column in range(0, data.shape[1], QUADRANT):
            rows = slice(row, row + QUADRANT)
            columns = slice(column, column + QUADRANT)
            nisa.nc_transpose(dst[columns, rows], data[rows, columns], nisa.engine.vector)


def transposition(data: Any, dtype: Any, mask: Any, engine: Any = nisa.engine.unknown) -> "_jobs.Job":
    """Swaps the partitions with the flattened free dimensions."""
    tile = _jobs.operand("data", data)
    shape = (prod(tile.shape[1:]), tile.shape[0])
    boxes = boxes_of(mask, tile.shape)
    if boxes:
        box = _jobs.one_box(boxes, tile.shape)
        assert box is not None
        if box[2:] != whole(tile.shape[2:]):
            fail("a mask can shrink only the first free dimension of a tile that is transposed")
        each = prod(tile.shape[2:])
        boxes = [((box[1][0] * each, box[1][1] * each), box[0])]
        tile = tile.shrunk(box)
    is_small = max(shape) <= QUADRANT and tile.buffer is PSUM
    on_vector = engine is nisa.engine.vector or (engine is nisa.engine.unknown and is_small)
    stored = ON_CHIP[tile.dtype] if current().generation > 2 else nl.float32

    def part_of(dst: Tensor) -> Tensor:
        return dst.shrunk(boxes[0]) if boxes else dst

    def fits(dst: Tensor) -> bool:
        block = _psum_block(part_of(dst))
        return block is not None and block.takes(part_of(dst), stored)

    def write(dst: Tensor) -> None:
        source = tile.read()
        part = part_of(dst)
        if on_vector:
            target = part.write()
            _transpose_in_blocks(target, _jobs.as_type(source, target.dtype))
            return
        source = _jobs.in_sbuf(_jobs.as_type(source, ON_CHIP[tile.dtype]))
        block = _psum_block(part)
        if block is None:
            fail(f"a mask leaves columns from {boxes and boxes[0][0][0]} on, where the Tensor Engine cannot start")
        nisa.nc_transpose(block.write(part, stored), source, nisa.engine.tensor)

    job = _jobs.Job(shape, tile.dtype, None, [tile], boxes, write)
    job.works_in_place = False
    job.buffer = SBUF if on_vector else PSUM
    job.converts = not on_vector
    job.fits = None if on_vector else fits
    return _jobs.converted(job, dtype)


def matmul(x: Any, y: Any, *, transpose_x: bool = False, mask: Any = None, **_hints: Any) -> Tensor:
    """`x @ y`, or `x.T @ y`, as fp32 in PSUM."""
    if transpose_x:
        return _jobs.result(product(x, y, mask, {}))
    left = _jobs.operand("x", x)
    ours, theirs = _shares(mask, left, _jobs.operand("y", y))
    turning = transposition(left, None, both(x.operand_mask, ours))
    turned = _jobs.computed(turning)
    if turning.boxes is not None:
        turned = turned[mask_of(turning.boxes, turned.shape)]
    return _jobs.result(product(turned, y if theirs is None else y[theirs], None, {}))
