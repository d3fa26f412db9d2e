"""Copies, transposes, gathers and matmuls."""

from collections.abc import Sequence
from typing import Any

from ... import isa as nisa
from .. import _jobs, _loops, _moves, _products
from .._arithmetic import UNKNOWN, name_of
from .._indices import boxes_of, whole
from .._memory import PSUM
from .._tensor import Tensor, as_shape
from .._tracer import fail
from .._types import NUMBERS, as_dtype
from ..language._transfers import add_by_dma, sides, transposing

_ROWS_OF_A_GPSIMD_CORE = 16


def _tensors(**operands: Any) -> None:
    for name, tensor in operands.items():
        if type(tensor) is not Tensor:
            fail(f"`{name}` must be a tensor, not {tensor!r}")


def dma_copy(
    *,
    dst: Tensor,
    src: Tensor,
    mask: Any = None,
    dst_rmw_op: Any = None,
    oob_mode: Any = nisa.oob_mode.error,
    dge_mode: Any = nisa.dge_mode.unknown,
    **_hints: Any,
) -> None:
    """Copies between HBM and SBUF or within either. With `dst_rmw_op=np.add` it adds."""
    _tensors(dst=dst, src=src)
    for name, tensor in (("dst", dst), ("src", src)):
        if tensor.buffer is PSUM:
            fail(f"`{name}` is in PSUM, which DMA cannot reach; go through SBUF with nisa.tensor_copy")
    if dst_rmw_op is None:
        if mask is None and oob_mode is nisa.oob_mode.error:
            _loops.note_overwrite(dst)
        # The mode is a request, which the vendor's compiler drops where a run-time index needs descriptors made.
        is_static = dst.dynamic is None and src.dynamic is None
        mode = dge_mode if is_static or dge_mode is not nisa.dge_mode.none else nisa.dge_mode.unknown
        return _moves.transfer(*sides(dst, src, mask), oob_mode=oob_mode, dge_mode=mode)
    if name_of(dst_rmw_op) != "add" or oob_mode is not nisa.oob_mode.error:
        fail("`dst_rmw_op` must be np.add, with oob_mode.error")
    return add_by_dma(*sides(dst, src, mask))


def dma_transpose(src: Tensor, *, axes: Any = None, mask: Any = None, dtype: Any = None, **_hints: Any) -> Tensor:
    """A copy in SBUF with the first and the last dimension swapped."""
    _tensors(src=src)
    src = src.as_tile()
    if not 2 <= src.ndim <= 4 or (axes is not None and tuple(axes) != (src.ndim - 1, *range(1, src.ndim - 1), 0)):
        fail("it takes 2, 3 or 4 dimensions, with `axes` (1, 0), (2, 1, 0) or (3, 1, 2, 0)")
    return _jobs.result(transposing(src, dtype, mask))


def tensor_copy(src: Any, *, mask: Any = None, dtype: Any = None, engine: Any = UNKNOWN, **_hints: Any) -> Tensor:
    """A copy, in SBUF unless it is assigned to PSUM."""
    return _jobs.result(_moves.copying(src, dtype, mask, engine))


def tensor_copy_dynamic_src(
    src: Any, *, mask: Any = None, dtype: Any = None, engine: Any = UNKNOWN, **_hints: Any
) -> Tensor:
    """A copy of a tile whose place in each partition is known only at run time."""
    return _jobs.result(_moves.copying(src, dtype, mask, engine))


def tensor_copy_dynamic_dst(*, dst: Any, src: Any, mask: Any = None, engine: Any = UNKNOWN, **_hints: Any) -> None:
    """Copies to a tile whose place in each partition is known only at run time."""
    _moves.move(*sides(_jobs.operand("dst", dst), _jobs.operand("src", src), mask), engine)


def memset(shape: Any, value: Any, dtype: Any, *, mask: Any = None, engine: Any = UNKNOWN, **_hints: Any) -> Tensor:
    """A tile that is filled with a number."""
    if not isinstance(value, NUMBERS):
        fail(f"`value` must be a number that is known while the kernel is traced, not {value!r}")
    sizes = as_shape(shape)
    sizes += (1,) * (2 - len(sizes))
    boxes = boxes_of(mask, sizes)
    job = _jobs.Job(sizes, as_dtype(dtype), dtype, (), boxes, lambda dst: _moves.fill(dst, value, boxes, engine))
    return _jobs.result(job)


def nc_stream_shuffle(src: Any, dst: Any, shuffle_mask: Sequence[int], *, mask: Any = None, **_hints: Any) -> None:
    """In each 32 partitions, partition `p` gets partition `shuffle_mask[p]`, or at 255 stays as it is."""
    source = _jobs.operand("src", src)
    target = _jobs.operand("dst", dst)
    box = _jobs.one_box(boxes_of(mask, target.shape), target.shape)
    if box is None:
        return
    if box != whole(target.shape):
        source = source.shrunk(((0, source.shape[0]), *box[1:]))
        target = target.shrunk(box)
    values = source.read()
    target.read()
    nisa.nc_stream_shuffle(target.write(), values, shuffle_mask)


def local_gather(
    src_buffer: Any, index: Any, num_elem_per_idx: int = 1, num_valid_indices: int | None = None, *, mask: Any = None
) -> Tensor:
    """Each group of 16 partitions gathers from its own rows, at indices that are interleaved across the group."""
    table = _jobs.operand("src_buffer", src_buffer)
    chosen = _jobs.operand("index", index)
    listed = chosen.size // chosen.shape[0] * _ROWS_OF_A_GPSIMD_CORE
    count = listed if num_valid_indices is None else num_valid_indices
    counts = (*chosen.shape[1:], _ROWS_OF_A_GPSIMD_CORE) if count == listed else (count,)
    shape = (table.shape[0], *counts, num_elem_per_idx)
    boxes = boxes_of(mask, shape)
    if boxes:
        fail("the mask of this instruction can only say whether it runs")

    def write(dst: Tensor) -> None:
        values, positions = (_jobs.in_sbuf(each.read()) for each in (table, chosen))
        nisa.local_gather(dst.write(), values, positions, num_elem_per_idx, num_valid_indices)

    job = _jobs.Job(shape, table.dtype, None, [table, chosen], boxes, write)
    job.converts = job.reaches_psum = job.works_in_place = False
    return _jobs.result(job)


def nc_matmul(
    stationary: Any,
    moving: Any,
    *,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    tile_position: Any = (),
    tile_size: Any = (),
    mask: Any = None,
    perf_mode: str | None = None,
    **_hints: Any,
) -> Tensor:
    """`stationary.T @ moving`, in PSUM. `tile += nc_matmul(...)` accumulates there."""
    given = {
        "is_stationary_onezero": is_stationary_onezero,
        "is_moving_onezero": is_moving_onezero,
        "is_transpose": is_transpose,
        "tile_position": tile_position,
        "tile_size": tile_size,
    }
    options = {name: value for name, value in given.items() if value}
    if perf_mode:
        if perf_mode != "double_row_gen3":
            fail(f"`perf_mode` is {perf_mode!r}, but must be 'double_row_gen3' or empty")
        options["perf_mode"] = nisa.matmul_perf_mode.double_row
    return _jobs.result(_products.product(stationary, moving, mask, options))


def nc_transpose(data: Any, *, mask: Any = None, dtype: Any = None, engine: Any = UNKNOWN, **_hints: Any) -> Tensor:
    """Swaps the partition dimension with the flattened free dimensions."""
    return _jobs.result(_products.transposition(data, dtype, mask, engine))
