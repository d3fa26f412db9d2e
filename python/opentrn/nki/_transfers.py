"""DMA between any two views, cut into the pieces that a descriptor or a DGE instruction can describe."""

from collections.abc import Callable, Iterator
from itertools import product
from math import prod
from typing import NamedTuple

from ._allocate import allocate, tile
from ._dtypes import int32, is_word
from ._errors import fail
from ._fp8 import note_e4m3
from ._indirect import index_limit
from ._layout import Loops, largest_factor, matched, merged, reach
from ._operands import copied, spell, whole, word
from ._target import PARTITIONS
from ._tensor import Indirection, NkiTensor
from ._trace import PRIVATE_HBM, SBUF, MemoryRegion, emit

# A step of one partition, or of one index, among steps that count elements.
_PITCH = 1 << 48
_MAX_RUN_BYTES = 1 << 16


class Walk(NamedTuple):
    tensor: NkiTensor
    start: int
    loops: Loops

    @staticmethod
    def of(tensor: NkiTensor) -> "Walk":
        steps = (tensor._steps[0] * _PITCH, *tensor._steps[1:]) if tensor._keeps_first() else tensor._steps
        return Walk(tensor, tensor._partition * _PITCH + tensor._start, merged(zip(tensor.shape, steps, strict=True)))

    def is_regular(self) -> bool:
        """Whether its partitions are consecutive, and its outermost loop."""
        return all(abs(step) < _PITCH or (n, step) == (0, _PITCH) for n, (_, step) in enumerate(self.loops))

    def around_a_run(self) -> "Walk":
        """With a run that DGE can move as the last loop."""
        *outer, (count, _) = self.loops if self.loops and self.loops[-1][1] == 1 else [*self.loops, (1, 1)]
        run = largest_factor(count, _MAX_RUN_BYTES // self.tensor.dtype.itemsize)
        return self._replace(loops=[*outer, *[(count // run, run)] * (run < count), (run, 1)])

    def is_describable(self) -> bool:
        outer = self.around_a_run().loops[:-1]
        return self.is_regular() and len(outer) <= 2 and all(count <= 0xFFFF for count, _ in outer)

    def text(self) -> str:
        partition, start = divmod(self.start, _PITCH)
        if self.loops and self.loops[0][1] == _PITCH:
            return spell(self.tensor, self.loops[1:], partition, self.loops[0][0], start)
        return spell(self.tensor, self.loops, partition, 1, start)


def _pieces(dst: Walk, src: Walk, usable: Callable[[Walk], bool]) -> list[tuple[Walk, Walk]] | None:
    """The transfer as few usable ones, by taking loops out. `None` if the two sides have no loops in common."""
    if usable(dst) and usable(src):
        return [(dst, src)]
    nest = matched(dst.loops, src.loops)
    if nest is None:
        return None

    def inside(kept: tuple[bool, ...], side: int, walk: Walk) -> Walk:
        return walk._replace(loops=merged((loop[0], loop[side]) for loop, keep in zip(nest, kept, strict=True) if keep))

    choices = product([True, False], repeat=len(nest))
    kept = max(
        (kept for kept in choices if usable(inside(kept, 1, dst)) and usable(inside(kept, 2, src))),
        key=lambda kept: prod(loop[0] for loop, keep in zip(nest, kept, strict=True) if keep),
    )
    dst = inside(kept, 1, dst)
    src = inside(kept, 2, src)
    shifts = _shifts([loop for loop, keep in zip(nest, kept, strict=True) if not keep])
    return [(dst._replace(start=dst.start + to), src._replace(start=src.start + origin)) for to, origin in shifts]


def _shifts(nest: list[tuple[int, int, int]]) -> Iterator[tuple[int, int]]:
    for steps in product(*([(n * first, n * second) for n in range(count)] for count, first, second in nest)):
        yield sum(first for first, _ in steps), sum(second for _, second in steps)


def same_view(first: NkiTensor, second: NkiTensor) -> bool:
    """Whether they walk the same elements, given the same run-time values."""
    if first._storage is not second._storage or Walk.of(first)[1:] != Walk.of(second)[1:]:
        return False
    if first._indirection is None or second._indirection is None:
        return first._indirection is second._indirection
    ours = first._indirection.index
    theirs = second._indirection.index
    return ours is theirs or (type(ours) is type(theirs) is NkiTensor and same_view(ours, theirs))


def written(tensor: NkiTensor) -> None:
    if tensor._storage.constant is not None:
        fail("a constant cannot be written")
    tensor._storage.written = True


def _flags(**flags: bool) -> str:
    return "".join(f" {name}=true" for name, value in flags.items() if value)


def _is_ordinary(tensor: NkiTensor) -> bool:
    return tensor._indirection is None and (tensor._steps[0] == 1 or not tensor._on_chip)


def transfer(dst: NkiTensor, src: NkiTensor, skip: bool = False, add: bool = False, engine: str = "") -> None:
    """`skip` leaves out what a run-time index puts out of bounds. `add` is for a vector of indices."""
    if dst.dtype is not src.dtype:
        note_e4m3(dst, src)
    written(dst)
    if _is_ordinary(dst) and _is_ordinary(src):
        return emit(f"dma dst={whole(dst)} src={whole(src)}{engine}")
    if dst._indirection is not None and src._indirection is not None:
        return _through_hbm(dst, src, skip, add)
    on_dst = dst._indirection is not None
    indirection = dst._indirection or src._indirection
    if indirection is not None and indirection.kind == "elements":
        fail("DMA cannot use `.indirect()`; use `.vector_select()`")
    if indirection is not None and indirection.kind == "vector":
        return _indexed(dst, src, indirection, skip, add)
    pieces = _pieces(Walk.of(dst), Walk.of(src), Walk.is_regular if indirection is None else Walk.is_describable)
    if pieces is None:
        return _through_hbm(dst, src, skip, add)
    if indirection is None:
        for to, origin in pieces:
            emit(f"dma dst={to.text()} src={origin.text()}{engine}")
        return
    moved = dst if on_dst else src
    index = word(indirection.index)
    if moved._storage.bytes >= 2**32 - 1:
        fail("a tensor with a run-time offset must be smaller than 4 GiB")
    highest = reach(loop for loop in Walk.of(moved).loops if abs(loop[1]) < _PITCH)[1]
    fields = f"step={indirection.step_bytes} limit={index_limit(moved, highest, indirection.step_bytes)}"
    for to, origin in pieces:
        sides = f"dst={to.around_a_run().text()} src={origin.around_a_run().text()}"
        emit(f"dynamic_dma {sides} index={spell(index, [])} {fields}{_flags(on_dst=on_dst, skip=skip)}{engine}")


def _through_hbm(dst: NkiTensor, src: NkiTensor, skip: bool, add: bool) -> None:
    """A contiguous tensor shares its loops with any view."""
    staged = allocate((src.size,), dst.dtype, PRIVATE_HBM)
    if add and dst._indirection is None:
        transfer(staged, dst)
        transfer(staged, src, skip, add)
        return transfer(dst, staged)
    if skip and src._indirection is not None:
        transfer(staged, dst, skip)
    transfer(staged, src, skip)
    transfer(dst, staged, skip, add)


def _indices(index: NkiTensor, count: int) -> NkiTensor:
    if count > index.size or index.shape[0] > PARTITIONS:
        fail(f"the pattern has {count} rows, but `vector_offset` has shape {index.shape}")
    index = index[:count] if index._indirection is None and count < index.shape[0] else index
    if index.buffer is not SBUF:
        fail(f"`vector_offset` is in {index.buffer.name.upper()}, but must be in SBUF")
    if index._indirection is not None or not index.is_contiguous() or index._steps[0] != 1:
        index, scattered = tile(index.shape, index.dtype), index
        transfer(index, scattered)
    return index if is_word(index.dtype) else copied(index, int32)


def _indexed(dst: NkiTensor, src: NkiTensor, indirection: Indirection, skip: bool, add: bool) -> None:
    on_dst = dst._indirection is not None
    table, data = (Walk.of(dst), Walk.of(src)) if on_dst else (Walk.of(src), Walk.of(dst))
    nest = matched(table.loops, data.loops)
    rows = merged((count, step) for count, across, step in nest or [] if across >= _PITCH)
    inner = [loop for loop in nest or [] if loop[1] < _PITCH]
    if nest is None or len(rows) > 2 or not data._replace(loops=rows).is_regular():
        return _through_hbm(dst, src, skip, add)
    run = 1
    if inner and inner[-1][1:] == (1, 1):
        count = inner.pop()[0]
        run = largest_factor(count, _MAX_RUN_BYTES // max(dst.dtype.itemsize, src.dtype.itemsize))
        inner.append((count // run, run, run))
    indices = _indices(indirection.index, table.tensor.shape[0])
    fields = f"step={indirection.step_bytes}{_flags(on_dst=on_dst, skip=skip, add=add)}"
    for in_table, in_data in _shifts(inner):
        far = Walk(table.tensor, table.start + in_table, [(run, 1)]).text()
        near = Walk(data.tensor, data.start + in_data, [*rows, (run, 1)]).text()
        sides = f"dst={far} src={near}" if on_dst else f"dst={near} src={far}"
        emit(f"indexed_dma {sides} indices={spell(indices, [(indices.size // indices.shape[0], 1)])} {fields}")


def as_one_run(tensor: NkiTensor, region: MemoryRegion = PRIVATE_HBM, read: bool = True) -> NkiTensor:
    """The tensor if it is one run, in HBM or in each of consecutive partitions. Or else a stand-in in `region`."""
    if _is_ordinary(tensor) and tensor.is_contiguous():
        return tensor
    staged = allocate(tensor.shape, tensor.dtype, region)
    if read:
        transfer(staged, tensor)
    return staged


def _is_plain(tensor: NkiTensor) -> bool:
    return tensor._indirection is None and Walk.of(tensor).is_regular()


def _staged(tensor: NkiTensor) -> NkiTensor:
    staged = allocate(tensor.shape, tensor.dtype, PRIVATE_HBM)
    transfer(staged, tensor)
    return staged


def add_up(dst: NkiTensor, sources: list[NkiTensor]) -> None:
    result = dst if _is_plain(dst) else allocate(dst.shape, dst.dtype, PRIVATE_HBM)
    sources = [source if _is_plain(source) else _staged(source) for source in sources]
    written(result)
    emit(f"dma_sum dst={Walk.of(result).text()} sources={';'.join(Walk.of(source).text() for source in sources)}")
    if result is not dst:
        transfer(dst, result)


def transpose(dst: NkiTensor, src: NkiTensor, skip: bool) -> None:
    """Swaps the first and the last dimension."""
    swap = [src.ndim - 1, *range(1, src.ndim - 1), 0]
    if not _is_plain(src) or (src._on_chip and src._steps[0] != 1):
        staged = allocate(src.shape, src.dtype, PRIVATE_HBM if skip or src.shape[0] > PARTITIONS else SBUF)
        if skip:
            transfer(staged.permute(swap), dst)
        transfer(staged, src, skip)
        src = staged
    result = dst if dst._indirection is None and dst._steps[0] == 1 else tile(dst.shape, dst.dtype)
    loops = list(zip(src.shape, src._steps, strict=True))
    loops = loops[1:] if src._on_chip else [*loops[1:-1], loops[0], loops[-1]]
    planes = spell(result, list(zip(result.shape[1:], result._steps[1:], strict=True)))
    emit(f"dma_transpose dst={planes} src={spell(src, loops)}")
    if result is not dst:
        transfer(dst, result)
