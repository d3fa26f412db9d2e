"""Copies on the chip in which one side has a run-time index."""

from ._allocate import tile
from ._dtypes import float32, uint8, uint16
from ._errors import fail
from ._layout import reach
from ._operands import (
    copied,
    copy,
    first_partition,
    free_loops,
    on_chip,
    packed,
    source,
    spell,
    target,
    with_loops,
    word,
)
from ._tensor import Indirection, NkiTensor
from ._trace import emit


def index_limit(tensor: NkiTensor, highest: int, step_bytes: int) -> int:
    """How many indices keep a view, whose last element is `highest` further on, inside its storage."""
    room = tensor._storage.bytes - (tensor._start + highest + 1) * tensor.dtype.itemsize
    return min(room // step_bytes + 1, 2**32 - 1) if step_bytes > 0 else 1


def copy_indirect(dst: NkiTensor, src: NkiTensor) -> None:
    if dst._indirection is not None and src._indirection is not None:
        src = copied(src)
    on_dst = dst._indirection is not None
    moved = dst if on_dst else src
    indirection = moved._indirection
    assert indirection is not None
    if indirection.kind == "elements":
        return scatter(dst, src, indirection) if on_dst else copy(dst, gather(src))
    loops = free_loops(moved)
    index = word(indirection.index)
    if len(loops) > 4:
        fail("a view with a run-time offset can have at most four free dimensions")
    limit = index_limit(moved, reach(loops)[1], indirection.step_bytes)
    emit(
        f"dynamic_copy src={source(src._direct(), 4)} dst={target(dst._direct(), 4)} index={spell(index, [])}"
        f" step={indirection.step_bytes} limit={limit} on_dst={str(on_dst).lower()}"
    )


def _table(tensor: NkiTensor) -> NkiTensor:
    """Everything that the offsets of an `.indirect()` view can reach."""
    return with_loops(tensor._direct(), [(tensor._row - tensor._start, 1)])


def _offsets(tensor: NkiTensor, index: NkiTensor, group: int) -> NkiTensor:
    """The offsets as u16, listed down each 16 partitions."""
    on_chip(index=index)
    rows = index.shape[0]
    columns = index.size // index.shape[0]
    if rows % group or tensor.shape[1] > group * columns or index.dtype._kind != "int":
        fail(f"`.indirect()` needs whole groups of {group} partitions, each with {tensor.shape[1]} integer offsets")
    index = packed(index) if index.dtype is uint16 else copied(index, uint16)
    if group == 16:
        return index
    halves = tile((rows, columns, 2), uint16, first_partition(index))
    for half in range(2):
        selectors = ",".join(str(16 * half + row % 16) for row in range(32))
        emit(f"shuffle src={source(index, 4)} dst={target(halves[:, :, half], 4)} selectors=[{selectors}]")
    return halves


def gather(tensor: NkiTensor, group: int = 16) -> NkiTensor:
    """The values of an `.indirect()` view. The tensor engine lists offsets down 32 partitions, the others down 16."""
    if tensor._indirection is None or tensor._indirection.kind != "elements":
        return tensor
    offsets = _offsets(tensor, tensor._indirection.index, group)
    table = packed(_table(tensor))
    result = tile(tensor.shape, tensor.dtype, first_partition(tensor))
    emit(f"local_gather src={source(table, 1)} indices={source(offsets, 1)} dst={target(result, 4)} run=1")
    return result


def scatter(dst: NkiTensor, src: NkiTensor, indirection: Indirection, group: int = 16) -> None:
    """No public instruction scatters, so each element is a predicated copy over the whole table."""
    offsets = _offsets(dst, indirection.index, group)
    table = _table(dst)
    first = first_partition(dst)
    values = with_loops(copied(src, dst.dtype, first), [(dst.shape[1], 1)])
    positions = tile(table.shape, float32, first)
    spread = tile(dst.shape, float32, first)
    emit(f"iota dst={target(positions, 4)} ramp=[{table.shape[1]}]")
    emit(f"local_gather src={source(positions, 1)} indices={source(offsets, 1)} dst={target(spread, 4)} run=1")
    for n in range(dst.shape[1]):
        here = tile(table.shape, uint8, first)
        value = values[:, n].broadcast(1, table.shape[1])
        emit(
            f"tensor_scalar src={source(positions, 3)} op0=eq scalar0={spell(spread[:, n], None)} dst={target(here, 3)}"
        )
        emit(f"copy_predicated predicate={source(here, 3)} src={source(value, 3)} dst={target(table, 3, keeps=True)}")
