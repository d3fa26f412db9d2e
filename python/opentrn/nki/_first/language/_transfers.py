"""Moving tiles between HBM and SBUF."""

from math import prod
from typing import Any

from ... import isa as nisa
from ... import language as nl
from .. import _jobs, _loops, _moves
from .._arithmetic import name_of
from .._indices import Boxes, boxes_of
from .._launch import current
from .._memory import PARTITIONS, SBUF
from .._tensor import Tensor
from .._tracer import fail
from .._types import NUMBERS, ON_CHIP


def _in_hbm(name: str, tensor: Any) -> Tensor:
    if type(tensor) is not Tensor:
        fail(f"`{name}` must be a tensor in HBM, not {tensor!r}")
    if tensor.memory.on_chip:
        fail(f"`{name}` is in {tensor.buffer.name.upper()}, but must be in HBM")
    return tensor if len(tensor.shape) > 1 else tensor.as_column()


def _dma_options(hints: dict[str, Any]) -> dict[str, Any]:
    options = {"oob_mode": hints.get("mode"), "dge_mode": hints.get("dge_mode")}
    return {name: value for name, value in options.items() if value is not None}


def load(src: Tensor, *, mask: Any = None, dtype: Any = None, **hints: Any) -> Tensor:
    """Copies from HBM into SBUF. The first dimension runs over partitions."""
    source = _in_hbm("src", src)
    boxes = boxes_of(mask, source.shape)
    options = _dma_options(hints) if hints else hints
    job = _jobs.Job(
        source.shape, source.dtype, dtype, (), boxes, lambda dst: _moves.transfer(dst, source, boxes, **options)
    )
    job.fits = lambda dst: dst.buffer is SBUF
    return _jobs.result(job)


def sides(dst: Tensor, value: Any, mask: Any) -> tuple[Tensor, Tensor, Boxes]:
    """A destination and its value in one shape, and the parts of it that a mask over the destination leaves."""
    if mask is not None and dst.shape != value.shape and dst.size == value.size:
        value = value.reshaped_if_possible(dst.shape)
    dst, value, _ = _moves.matched(dst, value)
    return dst, value, boxes_of(mask, dst.shape)


def store(dst: Tensor, value: Any, *, mask: Any = None, **hints: Any) -> None:
    """Copies a tile, or a number, to HBM."""
    target = _in_hbm("dst", dst)
    if mask is None:
        _loops.note_overwrite(target)
    if isinstance(value, NUMBERS):
        return _moves.fill(target, value, boxes_of(mask, target.shape))
    tile = value if type(value) is Tensor and value.memory.on_chip else _jobs.operand("value", value)
    return _moves.transfer(*sides(target, tile, mask), **_dma_options(hints))


def add_by_dma(dst: Tensor, src: Tensor, boxes: Boxes) -> None:
    """`dst += src`. Rows with the same run-time index are added one after another."""
    for to, origin in _moves.pieces((dst, src), boxes):
        source = _jobs.in_sbuf(origin.read())
        to.read()
        target = to.write()
        if to.dynamic is not None and to.dynamic.tile.without_repeats().size == 1:
            total = nl.ndarray(source.shape, nl.float32, nl.sbuf)
            nisa.dma_copy(total, target)
            nisa.tensor_tensor(total, total, source, nl.add)
            nisa.dma_copy(target, total)
        else:
            nisa.dma_compute(target, [target, source], nl.add)


def atomic_rmw(dst: Tensor, value: Any, op: Any, *, mask: Any = None, **_hints: Any) -> None:
    """Adds a tile, or a number, to rows of a tensor in HBM."""
    target = _in_hbm("dst", dst)
    if name_of(op) != "add":
        fail(f"`op` is {name_of(op)}, but must be np.add")
    if isinstance(value, NUMBERS):
        value, number = Tensor.declared(current(), SBUF, target.dtype, target.shape), value
        _moves.fill(value, number)
    add_by_dma(*sides(target, _jobs.operand("value", value), mask))


def _load_through_tensor_engine(dst: Any, src: Any) -> None:
    for first in range(0, src.shape[0], PARTITIONS):
        rows = slice(first, min(first + PARTITIONS, src.shape[0]))
        tile = nl.load(src[rows])
        turned = nl.ndarray(tile.shape[::-1], tile.dtype, nl.psum)
        nisa.nc_transpose(turned, tile, nisa.engine.tensor)
        nisa.tensor_copy(dst[:, rows], turned)


def transposing(src: Tensor, dtype: Any, mask: Any, by_dma: bool = True) -> "_jobs.Job":
    """Swaps the first and the last dimension. Only a matrix in HBM can do without `by_dma`."""
    if src.dynamic is not None:
        fail("`src` cannot have an index whose values are known only at run time; use nl.load")
    order = [src.ndim - 1, *range(1, src.ndim - 1), 0]
    shape = tuple(src.shape[dim] for dim in order)
    if shape[0] > PARTITIONS:
        fail(f"the transpose of shape {src.shape} has {shape[0]} partitions, more than the chip's {PARTITIONS}")
    parts = boxes_of(mask, src.shape)
    boxes = parts and [tuple(part[dim] for dim in order) for part in parts]

    def write(dst: Tensor) -> None:
        pairs = (
            [(dst, src)] if not parts or not boxes else zip(map(dst.shrunk, boxes), map(src.shrunk, parts), strict=True)
        )
        for to, origin in pairs:
            source = _jobs.in_sbuf(origin.read())
            if prod(origin.shape[1:]) == 1:
                nisa.dma_copy(to.write(), source)
            elif not by_dma and to.shape == origin.shape[::-1] and to.is_aligned():
                _load_through_tensor_engine(to.write(), source)
            else:
                nisa.dma_transpose(to.write(), source.view(ON_CHIP[src.dtype]) if src.dtype.kind == "b" else source)

    job = _jobs.Job(shape, src.dtype, None, [src], boxes, write)
    job.converts = job.reaches_psum = job.works_in_place = False
    return _jobs.converted(job, dtype)


def load_transpose2d(src: Tensor, *, mask: Any = None, dtype: Any = None, **_hints: Any) -> Tensor:
    """Copies a matrix from HBM into SBUF, transposed."""
    source = _in_hbm("src", src)
    if source.ndim != 2:
        fail(f"`src` must have two dimensions, not shape {source.shape}")
    # On trn2 the vendor's compiler transposes fp32 on the Tensor Engine: a profile counts those instructions.
    by_dma = source.dtype.name != "float32" or current().generation < 3
    return _jobs.result(transposing(source, dtype, mask, by_dma))
