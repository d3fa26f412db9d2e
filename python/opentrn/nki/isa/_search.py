"""Searches and gathers within partitions."""

from .._allocate import allocate, tile
from .._dtypes import bfloat16, float32, int32, uint16, uint32
from .._errors import fail
from .._layout import integer
from .._operands import (
    backwards,
    copied,
    copy,
    elements,
    elementwise,
    float_bits,
    numeric,
    on_chip,
    on_gpsimd,
    packed,
    same_dtype,
    same_partitions,
    source,
    target,
    typed,
    with_loops,
    within_rank,
)
from .._status import native, partial
from .._tensor import NkiTensor
from .._trace import PRIVATE_HBM, PSUM, needs_generation
from .._transfers import transfer
from ._arithmetic import apply
from ._common import NkiInstruction, issue, issued
from ._moves import memset

_MOST_SEARCHED = 16384
_CORE_ROWS = 16


def _eight_of(data: NkiTensor, **eights: NkiTensor) -> None:
    on_chip(data=data, **eights)
    same_partitions(data=data, **eights)
    numeric(data, *eights.values())
    if not 8 <= elements(data) <= _MOST_SEARCHED:
        fail(f"the data have {elements(data)} elements in each partition, but must have 8 to {_MOST_SEARCHED}")
    for name, tensor in eights.items():
        if elements(tensor) != 8:
            fail(f"`{name}` is {tensor.shape}, but must have 8 elements in each partition")


def _direct(tensor: NkiTensor) -> NkiTensor:
    return tensor if tensor._indirection is None and tensor.buffer is not PSUM else copied(tensor)


@native("`max8`")
def max8(dst: NkiTensor, src: NkiTensor, name: str | None = None) -> NkiInstruction:
    """The eight largest values of each partition, in descending order."""
    _eight_of(src, dst=dst)
    within_rank(3, src=src)
    within_rank(2, dst=dst)
    return issue(f"max8 src={source(src, 4)} dst={target(dst, 2)}")


def _find(dst: NkiTensor, data: NkiTensor, values: NkiTensor) -> NkiInstruction:
    return issue(f"find_index8 src={source(data, 4)} values={source(values, 2)} dst={target(dst, 2)}")


@native("`load_match_values`, `find_index8`")
def nc_find_index8(dst: NkiTensor, data: NkiTensor, vals: NkiTensor, name: str | None = None) -> NkiInstruction:
    """Where each of eight values first occurs. Equal values take their positions in ascending order."""
    _eight_of(data, dst=dst, vals=vals)
    within_rank(3, data=data, vals=vals)
    within_rank(2, dst=dst)
    typed((uint16, uint32), dst=dst)
    # The instruction gives the first match to the last of equal values.
    return _find(backwards(dst), data, backwards(_direct(vals)))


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
    fields = f"fill={float_bits(imm)} src={source(data, 4)} values={source(vals, 2)}"
    return issue(f"match_replace8 {fields} dst={target(dst, 4)}")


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
    listed = elements(index) * _CORE_ROWS
    count = listed if num_valid_indices is None else integer(num_valid_indices, "`num_valid_indices`")
    if index.shape[0] % _CORE_ROWS:
        fail(f"the number of partitions is {index.shape[0]}, but must be a multiple of {_CORE_ROWS}")
    if run not in (1, 2, 4, 8, 16, 32):
        fail(f"`num_elem_per_idx` is {run}, but must be 1, 2, 4, 8, 16 or 32")
    if not 1 <= count <= min(listed, 4096):
        fail(f"each core gathers {count} indices, but can take 1 to {min(listed, 4096)}")
    if elements(dst) != count * run:
        fail(f"`dst` is {dst.shape}, but must have {count * run} elements in each partition")
    views = f"src={source(packed(src_buffer), 1)} indices={source(packed(index), 1)} dst={target(dst, 4)}"
    return issue(f"local_gather run={run} {views}")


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
    if elements(dst) != elements(src) + 1:
        fail(f"`dst` is {dst.shape}, but must have one more element in each partition than `src`, {src.shape}")
    base = integer(index_offset, "`index_offset`")
    padding = integer(padding_val, "`padding_val`")
    if not all(-(2**31) <= value < 2**31 for value in (base, padding)):
        fail("`index_offset` and `padding_val` must fit int32")
    return issue(f"nonzero base={base} padding={padding} src={source(src, 3)} dst={target(dst, 3, keeps=True)}")


def _list_down_partitions(dst: NkiTensor, row: NkiTensor, padding: float) -> None:
    """Lays each group's `row` down its 16 partitions, column after column. The last column ends with `padding`."""
    rows, count = row.shape
    columns = -(-count // _CORE_ROWS)
    padded = tile((rows, columns * _CORE_ROWS), dst.dtype)
    memset(padded, padding)
    copy(padded[:, :count], row)
    listed = allocate((rows // _CORE_ROWS, _CORE_ROWS, columns, _CORE_ROWS), dst.dtype, PRIVATE_HBM)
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
    columns = elements(src)
    k = elements(val_dst)
    if rows % _CORE_ROWS or not 8 <= integer(n, "`n`") <= min(columns * _CORE_ROWS, 65535) or k > n:
        fail(f"it needs whole groups of {_CORE_ROWS} partitions that hold `n` values, with 8 <= n < 65536 and k <= n")
    if n > _MOST_SEARCHED:
        fail(f"`n` above {_MOST_SEARCHED} is not supported")
    listed = allocate((rows // _CORE_ROWS, 1, columns, _CORE_ROWS), bfloat16, PRIVATE_HBM)
    transfer(listed.permute((0, 1, 3, 2)), src)
    values = tile((rows, n))
    rounds = -(-k // 8)
    transfer(values, listed.flatten_dims(2, 3)[:, :, :n].broadcast(1, _CORE_ROWS))
    # Below every bf16 value but -inf, and above the mark of what has been taken.
    apply(values, values, ("max", -3.4e38, False))
    best = tile((rows, rounds, 8))
    positions = tile((rows, rounds, 8), uint32)
    for done in range(rounds):
        max8(best[:, done], values)
        nc_find_index8(positions[:, done], values, best[:, done])
        nc_match_replace8(values, values, best[:, done], -float("inf"))
    _list_down_partitions(val_dst, with_loops(best, [(k, -1)], k - 1), float("nan"))
    _list_down_partitions(idx_dst, with_loops(positions, [(k, -1)], k - 1), 2**32 - 1)
    return issued()
