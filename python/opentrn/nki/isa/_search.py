"""Searches and gathers within partitions."""

from .._core import (
    GPSIMD_PARTITIONS,
    MOST_COUNT,
    MOST_SEARCHED,
    NkiInstruction,
    NkiTensor,
    allocate,
    copied,
    copy,
    elementwise,
    emit,
    float_bits,
    issued,
    numeric,
    on_chip,
    on_gpsimd,
    packed,
    same_dtype,
    same_partitions,
    source,
    target,
    tile,
    transfer,
    typed,
    walk,
    within_rank,
)
from .._dtypes import bfloat16, float32, int32, uint16, uint32
from .._errors import fail
from .._numbers import integer
from .._status import native
from .._trace import PRIVATE_HBM, PSUM, needs_generation
from ._moves import nc_n_gather

# The most results of `topk`, and of one that sorts them, by NKI's reference.
_MOST_SELECTED = 16384
_MOST_SORTED = 8192


def _eight_of(data: NkiTensor, **eights: NkiTensor) -> None:
    on_chip(data=data, **eights)
    same_partitions(data=data, **eights)
    numeric(data, *eights.values())
    if not 8 <= data._elements <= MOST_SEARCHED:
        fail(f"the data have {data._elements} elements in each partition, but must have 8 to {MOST_SEARCHED}")
    for name, tensor in eights.items():
        if tensor._elements != 8:
            fail(f"`{name}` is {tensor.shape}, but must have 8 elements in each partition")


def _direct(tensor: NkiTensor) -> NkiTensor:
    return tensor if not tensor.is_indirect() and tensor.buffer is not PSUM else copied(tensor)


@native("`max8`")
def max8(dst: NkiTensor, src: NkiTensor, name: str | None = None) -> NkiInstruction:
    """The eight largest values of each partition, in descending order."""
    _eight_of(src, dst=dst)
    within_rank(5, src=src)
    within_rank(3, dst=dst)
    return emit("max8", src=source(src, 4), dst=target(dst, 2))


def _find(dst: NkiTensor, data: NkiTensor, values: NkiTensor) -> NkiInstruction:
    return emit("find_index8", src=source(data, 4), values=source(values, 2), dst=target(dst, 2))


@native("`load_match_values`, `find_index8`")
def nc_find_index8(dst: NkiTensor, data: NkiTensor, vals: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Where each of eight values first occurs. Equal values take their positions in ascending order."""
    _eight_of(data, dst=dst, vals=vals)
    within_rank(5, data=data)
    within_rank(3, dst=dst, vals=vals)
    typed((uint16, uint32), dst=dst)
    # The instruction gives the first match to the last of equal values.
    return _find(dst._backwards(), data, _direct(vals)._backwards())


@native("`load_match_values`, `match_replace8`, `find_index8`")
def nc_match_replace8(
    dst: NkiTensor,
    data: NkiTensor,
    vals: NkiTensor,
    imm: float,
    dst_idx: NkiTensor | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Copies `data` with the first occurrence of each of eight values replaced by `imm`."""
    _eight_of(data, vals=vals)
    elementwise(dst=dst, data=data)
    vals = _direct(vals)
    if dst_idx is not None:
        _eight_of(data, dst_idx=dst_idx)
        typed((uint16, uint32), dst_idx=dst_idx)
        _find(dst_idx, data, vals)
    return emit("match_replace8", fill=float_bits(imm), src=source(data, 4), values=source(vals, 2), dst=target(dst, 4))


@native("`indirect_copy`")
def local_gather(
    dst: NkiTensor,
    src_buffer: NkiTensor,
    index: NkiTensor,
    num_elem_per_idx: int = 1,
    num_valid_indices: int | None = None,
    name: str | None = None,
) -> NkiInstruction:
    """Each group of 16 partitions gathers from its own rows, at indices that are interleaved across the group."""
    on_gpsimd(dst=dst, src_buffer=src_buffer, index=index)
    same_partitions(dst=dst, src_buffer=src_buffer, index=index)
    same_dtype(dst=dst, src_buffer=src_buffer)
    typed((uint16,), index=index)
    run = num_elem_per_idx
    listed = index._elements * GPSIMD_PARTITIONS
    count = listed if num_valid_indices is None else integer(num_valid_indices, "`num_valid_indices`")
    if index.shape[0] % GPSIMD_PARTITIONS:
        fail(f"the number of partitions is {index.shape[0]}, but must be a multiple of {GPSIMD_PARTITIONS}")
    if run not in (1, 2, 4, 8, 16, 32):
        fail(f"`num_elem_per_idx` is {run}, but must be 1, 2, 4, 8, 16 or 32")
    if not 1 <= count <= min(listed, 4096):
        fail(f"each core gathers {count} indices, but can take 1 to {min(listed, 4096)}")
    if dst._elements != count * run:
        fail(f"`dst` is {dst.shape}, but must have {count * run} elements in each partition")
    if count * run > MOST_COUNT:
        fail(f"it gathers {count * run} elements in each partition, but can count at most {MOST_COUNT}")
    table = source(packed(src_buffer), 1)
    return emit("local_gather", run=int(run), src=table, indices=source(packed(index), 1), dst=target(dst, 4))


@native("`nonzero`")
def nonzero_with_count(
    dst: NkiTensor, src: NkiTensor, index_offset: int = 0, padding_val: int = -1, name: str | None = None
) -> NkiInstruction:
    """In every 16th partition: the positions that are not zero, then padding, then their number."""
    needs_generation(3)
    on_gpsimd(dst=dst, src=src)
    same_partitions(dst=dst, src=src)
    typed((float32, int32), src=src)
    typed((int32,), dst=dst)
    if dst._elements != src._elements + 1:
        fail(f"`dst` is {dst.shape}, but must have one more element in each partition than `src`, {src.shape}")
    base = integer(index_offset, "`index_offset`")
    padding = integer(padding_val, "`padding_val`")
    if not all(-(2**31) <= value < 2**31 for value in (base, padding)):
        fail("`index_offset` and `padding_val` must fit int32")
    return emit("nonzero", base=base, padding=padding, src=source(src, 3), dst=target(dst, 3, keeps=True))


def _as_rows(listed: NkiTensor) -> NkiTensor:
    """The list that runs down each 16 partitions, column after column, in a partition of its own."""
    groups = listed.shape[0] // GPSIMD_PARTITIONS
    stored = allocate((groups, listed._elements, GPSIMD_PARTITIONS), listed.dtype, PRIVATE_HBM)
    transfer(stored.permute((0, 2, 1)), listed)
    rows = tile((groups, listed._elements * GPSIMD_PARTITIONS), listed.dtype)
    transfer(rows, stored)
    return rows


def _list_down_partitions(listed: NkiTensor, rows: NkiTensor) -> None:
    """The reverse of `_as_rows`."""
    stored = allocate((rows.shape[0], listed._elements, GPSIMD_PARTITIONS), listed.dtype, PRIVATE_HBM)
    transfer(stored, rows)
    transfer(listed, stored.permute((0, 2, 1)))


def _sort_lists(values: NkiTensor, indices: NkiTensor, k: int) -> None:
    """Puts the first `k` of each list in descending order. No document says in which order `top_k` gives them."""
    value_rows = _as_rows(values)
    index_rows = _as_rows(indices)
    # Each is a value and its position.
    pairs = tile((value_rows.shape[0], k, 2))
    emit("sort", src=source(copied(value_rows[:, :k], float32), 1), dst=walk(pairs, [(k, 2), (2, 1)]))
    copy(value_rows[:, :k], pairs[:, :, 0])
    nc_n_gather(index_rows[:, :k], copied(index_rows[:, :k]), pairs._as(uint32)[:, :, 1])
    _list_down_partitions(values, value_rows)
    _list_down_partitions(indices, index_rows)


@native("`top_k`; with `sorted`, then `sort` and `gather`")
def topk(
    val_dst: NkiTensor, idx_dst: NkiTensor, src: NkiTensor, n: int, sorted: bool = False, name: str | None = None
) -> NkiInstruction:
    """The largest of `n` values and their positions, all interleaved across each group of 16 partitions."""
    needs_generation(3)
    on_gpsimd(val_dst=val_dst, idx_dst=idx_dst, src=src)
    elementwise(val_dst=val_dst, idx_dst=idx_dst)
    same_partitions(val_dst=val_dst, src=src)
    typed((bfloat16,), val_dst=val_dst, src=src)
    typed((uint32,), idx_dst=idx_dst)
    within_rank(3, val_dst=val_dst, idx_dst=idx_dst)
    within_rank(4, src=src)
    k = val_dst._elements
    most = min(src._elements * GPSIMD_PARTITIONS, MOST_COUNT)
    if src.shape[0] % GPSIMD_PARTITIONS or not 8 <= integer(n, "`n`") <= most or k > n:
        fail(
            f"it needs whole groups of {GPSIMD_PARTITIONS} partitions that hold `n` values, "
            "with 8 <= n < 65536 and k <= n"
        )
    if k > (limit := _MOST_SORTED if sorted else _MOST_SELECTED):
        fail(f"`val_dst` asks for {k} values, but it gives at most {limit}" + " that are sorted" * bool(sorted))
    columns = -(-k // GPSIMD_PARTITIONS)
    values, indices = (_first_columns(dst, columns) for dst in (val_dst, idx_dst))
    emit("top_k", n=n, k=k, src=source(src, 3), values=target(values, 1), indices=target(indices, 1))
    if sorted:
        _sort_lists(values, indices, k)
    return issued()


def _first_columns(dst: NkiTensor, count: int) -> NkiTensor:
    if dst.ndim == 2 or dst.is_contiguous():
        return dst[:, :count] if dst.ndim == 2 else dst._with_loops([(count, 1)])
    fail("a destination with two free dimensions that are not contiguous is not supported")
