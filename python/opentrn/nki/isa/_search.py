"""Searches and gathers within partitions."""

from .._core import (
    GPSIMD_PARTITIONS,
    MOST_COUNT,
    MOST_SEARCHED,
    NkiInstruction,
    NkiTensor,
    allocate,
    apply,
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
    within_rank,
)
from .._dtypes import bfloat16, float32, int32, uint16, uint32
from .._errors import fail
from .._numbers import integer
from .._status import native, partial
from .._trace import PRIVATE_HBM, PSUM, needs_generation
from ._moves import memset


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
    within_rank(3, src=src)
    within_rank(2, dst=dst)
    return emit("max8", src=source(src, 4), dst=target(dst, 2))


def _find(dst: NkiTensor, data: NkiTensor, values: NkiTensor) -> NkiInstruction:
    return emit("find_index8", src=source(data, 4), values=source(values, 2), dst=target(dst, 2))


@native("`load_match_values`, `find_index8`")
def nc_find_index8(dst: NkiTensor, data: NkiTensor, vals: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Where each of eight values first occurs. Equal values take their positions in ascending order."""
    _eight_of(data, dst=dst, vals=vals)
    within_rank(3, data=data, vals=vals)
    within_rank(2, dst=dst)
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
    """Each 16 partitions gather runs from their own rows, at indices that are listed down those partitions."""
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


def _list_down_partitions(dst: NkiTensor, row: NkiTensor, padding: float) -> None:
    """Lays each group's `row` down its 16 partitions, column after column. The last column ends with `padding`."""
    rows, count = row.shape
    columns = -(-count // GPSIMD_PARTITIONS)
    padded = tile((rows, columns * GPSIMD_PARTITIONS), dst.dtype)
    memset(padded, padding)
    copy(padded[:, :count], row)
    listed = allocate(
        (rows // GPSIMD_PARTITIONS, GPSIMD_PARTITIONS, columns, GPSIMD_PARTITIONS), dst.dtype, PRIVATE_HBM
    )
    transfer(listed, padded)
    transfer(dst[:, :columns], listed[:, 0].permute((0, 2, 1)))


@partial("Composed of `max8` and `match_replace8`, for `n` up to 16,384, and without `sorted`.")
def topk(
    val_dst: NkiTensor, idx_dst: NkiTensor, src: NkiTensor, n: int, sorted: bool = False, name: str | None = None
) -> NkiInstruction:
    """The largest of `n` values that are listed down each 16 partitions, and their positions, listed likewise."""
    if sorted:
        fail("`sorted=True` is not supported")
    on_gpsimd(val_dst=val_dst, idx_dst=idx_dst, src=src)
    elementwise(val_dst=val_dst, idx_dst=idx_dst)
    same_partitions(val_dst=val_dst, src=src)
    typed((bfloat16,), val_dst=val_dst, src=src)
    typed((uint32,), idx_dst=idx_dst)
    within_rank(2, val_dst=val_dst, idx_dst=idx_dst, src=src)
    rows = src.shape[0]
    columns = src._elements
    k = val_dst._elements
    if rows % GPSIMD_PARTITIONS or not 8 <= integer(n, "`n`") <= min(columns * GPSIMD_PARTITIONS, 65535) or k > n:
        fail(
            f"it needs whole groups of {GPSIMD_PARTITIONS} partitions that hold `n` values, "
            "with 8 <= n < 65536 and k <= n"
        )
    if n > MOST_SEARCHED:
        fail(f"`n` above {MOST_SEARCHED} is not supported")
    listed = allocate((rows // GPSIMD_PARTITIONS, 1, columns, GPSIMD_PARTITIONS), bfloat16, PRIVATE_HBM)
    transfer(listed.permute((0, 1, 3, 2)), src)
    values = tile((rows, n))
    rounds = -(-k // 8)
    transfer(values, listed.flatten_dims(2, 3)[:, :, :n].broadcast(1, GPSIMD_PARTITIONS))
    # Below every bf16 value but -inf, and above the mark of what has been taken.
    apply(values, values, ("max", -3.4e38, False))
    best = tile((rows, rounds, 8))
    positions = tile((rows, rounds, 8), uint32)
    for done in range(rounds):
        max8(best[:, done], values)
        nc_find_index8(positions[:, done], values, best[:, done])
        nc_match_replace8(values, values, best[:, done], -float("inf"))
    _list_down_partitions(val_dst, best._with_loops([(k, -1)], k - 1), float("nan"))
    _list_down_partitions(idx_dst, positions._with_loops([(k, -1)], k - 1), 2**32 - 1)
    return issued()
