"""The tensor engine: products and transposes."""

from typing import Any

from .._accumulation import begin_group, overwritten, plan_product, restored, touched
from .._allocate import tile
from .._dtypes import DType, bfloat16, float8_e4m3, float8_e4m3fn, float8_e5m2, float16, float32, tfloat32, uint8
from .._errors import fail
from .._fp8 import note_e4m3
from .._indirect import gather
from .._indirect_rules import check_indirect
from .._layout import as_shape
from .._operands import (
    copied,
    copy,
    elements,
    first_partition,
    fits,
    free_loops,
    in_line,
    in_sbuf,
    is_listed,
    not_listed,
    on_chip,
    packed,
    same_dtype,
    same_partitions,
    source,
    target,
    typed,
    whole,
    with_loops,
)
from .._status import native
from .._target import PARTITIONS, PSUM_BANK_BYTES, PSUM_BYTES, QUADRANT
from .._tensor import NkiTensor
from .._trace import PSUM, SBUF, current, emit, needs_generation
from .._trace import target as chip
from ._arithmetic import combine
from ._common import NkiInstruction, choice, engine_name, flag, issued
from ._moves import memset
from .constants import engine as engines
from .constants import matmul_perf_mode

_FP8 = (float8_e4m3, float8_e5m2, float8_e4m3fn)
_WIDE = (float32, tfloat32)
_FLOATS = (*_FP8, bfloat16, float16, *_WIDE)
_PLANE_ALIGNMENT = 16
_FLOAT_OF_SIZE = {1: float8_e5m2, 2: bfloat16, 4: float32}


def identity(dtype: DType) -> NkiTensor:
    """128 by 128, made once in each scope."""
    trace = current()
    matrix = trace.remembered(("identity", dtype))
    if matrix is None:
        matrix = trace.scopes[-1]["identity", dtype] = tile((PARTITIONS, PARTITIONS), dtype)
        memset(matrix, 1, engines.gpsimd)
        emit(f"affine_select test=eq partition_step=-1 ramp=[128] src={source(matrix, 2)} dst={target(matrix, 2)}")
    return matrix


def check_product(
    dst: NkiTensor, stationary: NkiTensor, moving: NkiTensor, depth: int, position: Any, size: Any
) -> None:
    """The rules of place and size. Each source has `depth` contracted elements to a row or column, in a partition."""
    if dst.buffer is not PSUM:
        fail("`dst` is in SBUF, but must be in PSUM: the tensor engine writes only there")
    same_partitions(stationary=stationary, moving=moving)
    rows = elements(stationary) // depth
    columns = elements(moving) // depth
    most = PSUM_BANK_BYTES // 4 if chip().generation < 4 else PSUM_BYTES // dst.dtype.itemsize
    if rows > PARTITIONS or columns > most:
        limits = f"at most {PARTITIONS} and {most} on {chip().name}"
        fail(f"`stationary` has {rows} free elements and `moving` has {columns}, but they can have {limits}")
    if (dst.shape[0], elements(dst)) != (rows, columns):
        fail(f"`dst` is {dst.shape}, but the product of {stationary.shape} and {moving.shape} is {(rows, columns)}")
    check_indirect(dst, "tensor", stationary=stationary, moving=moving)
    if position and any(as_shape(position)) and any(map(is_listed, (dst, stationary, moving))):
        fail(f"`tile_position` is {position}, but must be (0, 0) where an operand is an `.indirect()` view")
    if bool(position) != bool(size):
        fail("`tile_position` and `tile_size` must be given together")
    if size:
        position = as_shape(position)
        size = as_shape(size)
        sizes = (64, 128) if chip().generation == 2 else (32, 64, 128)
        if len(position) != 2 or len(size) != 2 or not all(each in sizes for each in size):
            fail(f"`tile_position` and `tile_size` are pairs, and on {chip().name} each size is one of {sizes}")
        if any(start % step or not 0 <= start < PARTITIONS for start, step in zip(position, size, strict=True)):
            fail(f"`tile_position` is {position}, but must be a multiple of {size} below {PARTITIONS}")
        if stationary.shape[0] > size[0] or rows > size[1]:
            fail(f"`stationary` is {stationary.shape}, which does not fit in `tile_size`, {size}")


def multiply(
    dst: NkiTensor, stationary: NkiTensor, moving: NkiTensor, accumulate: bool | None, double: bool = False
) -> None:
    """With `double`, dimension 1 of each source is contracted too, and both are as `_in_planes` leaves them."""
    loops = free_loops(dst)
    if dst._indirection is not None:
        return _multiply_elsewhere(dst, stationary, moving, accumulate, double)
    if len(touched(dst)) > 1 or not fits(loops, 3):
        return _multiply_by_banks(dst, stationary, moving, accumulate, double)
    moving = in_line(stationary, moving)
    sources = f"weights={source(stationary, 3)} moving={source(moving, 3)}"
    plan = plan_product(dst, accumulate)
    held = copied(dst) if plan == "restore" else None
    emit(f"matmul begin={flag(plan != 'add')} double_row={flag(double)} {sources} dst={whole(dst)}")
    if held is not None:
        combine(dst, dst, held, "add")
        restored(dst)


def _multiply_by_banks(
    dst: NkiTensor, stationary: NkiTensor, moving: NkiTensor, accumulate: bool | None, double: bool
) -> None:
    if chip().generation < 4 and len(touched(dst)) > 1:
        fail(f"`dst` crosses a boundary between PSUM banks, which have {PSUM_BANK_BYTES} bytes each")
    (count, step), *inner = free_loops(dst)
    moving = moving if double else packed(moving)
    each = elements(dst) // count
    done = 0
    while done < count:
        left = -(dst._storage.shift + (dst._start + done * step) * dst.dtype.itemsize) % PSUM_BANK_BYTES
        rounds = (
            1 if inner or step < 1 else min(count - done, -(-(left or PSUM_BANK_BYTES) // dst.dtype.itemsize // step))
        )
        part = with_loops(dst, [(rounds, step), *inner], done * step)
        planes = [(2, moving._steps[1])] if double else []
        multiply(part, stationary, with_loops(moving, [*planes, (rounds * each, 1)], done * each), accumulate, double)
        done += rounds


def _multiply_elsewhere(
    dst: NkiTensor, stationary: NkiTensor, moving: NkiTensor, accumulate: bool | None, double: bool
) -> None:
    """Which cells a run-time index will reach is not known, so only an explicit `accumulate` adds."""
    product = tile(dst.shape, dst.dtype, first_partition(dst), PSUM)
    multiply(product, stationary, moving, False, double)
    if accumulate:
        combine(product, product, copied(gather(dst, QUADRANT)), "add")
    copy(dst, product)


def _in_planes(tensor: NkiTensor, partition: int) -> NkiTensor:
    """A double-row source as the array takes it: two contiguous planes, a multiple of 16 elements apart."""
    step = tensor._steps[1]
    count = elements(tensor) // 2
    in_place = tensor._indirection is None and first_partition(tensor) == partition and tensor[:, 0].is_contiguous()
    if in_place and step % _PLANE_ALIGNMENT == 0 and fits([(2, step)], 1):
        return tensor
    step = -(-count // _PLANE_ALIGNMENT) * _PLANE_ALIGNMENT
    planes = with_loops(tile((tensor.shape[0], 2 * step), tensor.dtype, partition), [(2, step), (count, 1)])
    copy(planes, tensor)
    return planes


@native("`load_weights`, `matmul`.")
def nc_matmul(
    dst: NkiTensor,
    stationary: NkiTensor,
    moving: NkiTensor,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: bool | None = None,
    tile_position: Any = (),
    tile_size: Any = (),
    perf_mode: Any = matmul_perf_mode.none,
    name: str | None = None,
) -> NkiInstruction:
    """`dst = stationary.T @ moving`, or `dst +=` that."""
    on_chip(dst=dst, stationary=stationary, moving=moving)
    in_sbuf("the tensor engine reads only from there", stationary=stationary, moving=moving)
    double = choice(matmul_perf_mode, "perf_mode", perf_mode or "none") is matmul_perf_mode.double_row
    if double:
        needs_generation(3, "`double_row`")
        typed(_FP8, stationary=stationary, moving=moving)
        if stationary.shape[1:2] != (2,) or moving.shape[1:2] != (2,):
            fail(f"with `double_row`, dimension 1 must be 2, but the shapes are {stationary.shape} and {moving.shape}")
        if tile_size and tile_size[-1] != PARTITIONS:
            fail("`double_row` cannot be combined with column tiling")
    check_product(dst, stationary, moving, 1 + double, tile_position, tile_size)
    if is_transpose:
        not_listed(moving=moving)
    for role, tensor in (("stationary", stationary), ("moving", moving)):
        if is_listed(tensor):
            typed((*_FP8, bfloat16, float16), **{f"{role}.indirect()": tensor})
    stationary = gather(stationary, QUADRANT)
    moving = gather(moving, QUADRANT)
    if is_transpose and chip().generation > 2 and dst.dtype is stationary.dtype:
        _move_bits(dst, stationary, moving if moving.dtype is dst.dtype else copied(moving, dst.dtype))
        return issued()
    types = {stationary.dtype, moving.dtype}
    typed(_FLOATS, stationary=stationary, moving=moving)
    typed((float32, bfloat16) if chip().generation >= 4 else (float32,), dst=dst)
    if (stationary.dtype in _WIDE) != (moving.dtype in _WIDE) or types == {float8_e4m3, float8_e4m3fn}:
        fail(f"the tensor engine cannot multiply {stationary.dtype} by {moving.dtype}")
    if float8_e4m3fn in types:
        needs_generation(4, "float8_e4m3fn")
    note_e4m3(stationary, moving)
    if double:
        partition = first_partition(stationary)
        multiply(dst, _in_planes(stationary, partition), _in_planes(moving, partition), accumulate, double)
    else:
        multiply(dst, stationary, moving, False if is_transpose else accumulate)
    return issued()


def _move_bits(dst: NkiTensor, data: NkiTensor, selection: NkiTensor) -> None:
    aligned = (dst._storage.shift + dst._start * dst.dtype.itemsize) % 4 == 0
    if dst._indirection is not None or not aligned or not fits(free_loops(dst), 3) or len(touched(dst)) > 1:
        staged = tile(dst.shape, dst.dtype, first_partition(dst), PSUM)
        _move_bits(staged, data, selection)
        return copy(dst, staged)
    sources = f"identity={source(in_line(data, selection), 3)} src={source(data, 3)}"
    emit(f"transpose {sources} dst={whole(dst)}")
    begin_group(*touched(dst)[0])
    overwritten(dst)


def _transpose_on_tensor_engine(dst: NkiTensor, data: NkiTensor) -> None:
    in_sbuf("the tensor engine reads only from there", data=data)
    if dst.buffer is not PSUM:
        fail(
            f"`dst` must be in PSUM: only the tensor engine transposes {data.shape}, past the vector engine's 32 by 32"
        )
    if max(dst.shape[0], data.shape[0]) > PARTITIONS:
        fail(f"the tensor engine transposes at most {PARTITIONS} by {PARTITIONS}, not {data.shape}")
    rows = slice(first_partition(data), first_partition(data) + data.shape[0])
    if chip().generation > 2 and dst.dtype is data.dtype:
        kind = data.dtype if data.dtype in _FLOATS else _FLOAT_OF_SIZE[data.dtype.itemsize]
        return _move_bits(dst._as(kind), data._as(kind), identity(kind)[rows, rows])
    # A product with the identity, whose result is fp32.
    data = data if data.dtype in _FLOATS else copied(data, float32)
    result = dst if dst.dtype is float32 else tile(dst.shape, float32, first_partition(dst), PSUM)
    multiply(result, data, identity(data.dtype)[rows, rows], False)
    copy(dst, result) if result is not dst else overwritten(dst)


def _transpose_on_vector_engine(dst: NkiTensor, data: NkiTensor) -> None:
    rows = data.shape[0]
    columns = elements(data)
    if max(rows, columns) > QUADRANT:
        fail(f"the vector engine transposes at most {QUADRANT} by {QUADRANT}, not {data.shape}")
    if min(rows, columns) == QUADRANT:
        return emit(f"block_transpose src={source(data, 4)} dst={target(dst, 4)}")
    block, turned = (tile((QUADRANT, QUADRANT), data.dtype) for _ in range(2))
    memset(block._as(uint8), 0)
    copy(block[:rows, :columns], data)
    _transpose_on_vector_engine(turned, block)
    copy(dst, turned[:columns, :rows])


@native("`load_weights` and `matmul` in transpose mode, or `transpose` on the vector engine")
def nc_transpose(
    dst: NkiTensor, data: NkiTensor, engine: Any = engines.unknown, name: str | None = None
) -> NkiInstruction:
    """Swaps the partition dimension with the free dimensions, taken as one."""
    engine = engine_name(engine, "unknown tensor vector")
    on_chip(dst=dst, data=data)
    if (dst.shape[0], elements(dst)) != (elements(data), data.shape[0]):
        fail(f"`dst` is {dst.shape}, but the transpose of {data.shape} is {(elements(data), data.shape[0])}")
    if not (chip().generation == 2 and dst.dtype is float32 and dst.buffer is PSUM):
        same_dtype(dst=dst, data=data)
    small = max(dst.shape[0], data.shape[0]) <= QUADRANT
    if engine == "vector" or (engine == "unknown" and small and (dst.buffer is SBUF or data.buffer is PSUM)):
        _transpose_on_vector_engine(dst, data)
    else:
        _transpose_on_tensor_engine(dst, data)
    return issued()
