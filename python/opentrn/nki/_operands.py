"""Tensors as operands of the engines' instructions: checked, and staged where an instruction cannot walk them."""

import struct
from functools import lru_cache
from math import copysign, inf, prod
from numbers import Real
from typing import Any

import numpy as np

from ._accumulation import overwritten
from ._allocate import tile
from ._dtypes import DType, float32, int32, is_word
from ._errors import fail
from ._fp8 import note_e4m3
from ._layout import Loops, Shape, largest_factor, merged, reach
from ._target import QUADRANT
from ._tensor import NkiTensor, RunTimeValue
from ._trace import PSUM, SBUF, active, emit

_MAX_COUNT = 0xFFFF
_MAX_STEP = 0x7FFF


def _check_bounds(tensor: NkiTensor, span: tuple[int, int], end_partition: int, start: int) -> None:
    low = start + span[0]
    high = start + span[1]
    room = tensor._row
    if low < 0 or high >= room:
        where = "each partition of the tile" if tensor._on_chip else "the tensor"
        fail(f"the pattern {tensor.get_pattern()} reaches elements {low} to {high}, but {where} has {room}")
    if end_partition > (rows := tensor._storage.partitions):
        fail(f"the pattern {tensor.get_pattern()} reaches partition {end_partition - 1}, but the tile has {rows}")


def _loops_text(loops: Loops) -> str:
    return f"[{','.join([f'{count}:{step}' for count, step in loops])}]"


def spell(
    tensor: NkiTensor, loops: Loops | None, partition: int = -1, partitions: int = 0, start: int = 0, text: str = ""
) -> str:
    """The IR's text for a view, or with no loops for a column. By default it starts where the tensor does."""
    storage = tensor._storage
    dtype = tensor.dtype
    if storage.trace is not active.get():
        fail("the tensor belongs to another kernel call, or to the other core")
    if partition < 0:
        partition = tensor._partition
        partitions = tensor.shape[0] if storage.on_chip else 1
        start = tensor._start
    if tensor._may_overrun:
        _check_bounds(tensor, reach(loops or ()), partition + partitions, start)
    if not text and loops is not None:
        text = _loops_text(loops)
    offset = storage.shift + start * dtype.itemsize
    first = storage.base_partition + partition
    return f"%{storage.id}.{dtype._ir}@{offset}{{{first}+{partitions}}}{text}"


@lru_cache(maxsize=4096)
def _walk(shape: Shape, steps: Shape, first: int) -> tuple[Loops, str, float]:
    """The loops from dimension `first` on, their text, and their number: infinite if no engine can count them."""
    loops = merged(zip(shape[first:], steps[first:], strict=True))
    for position, (count, step) in reversed(list(enumerate(loops))):
        if first and count > _MAX_COUNT and (inner := largest_factor(count, _MAX_STEP)) > 1:
            loops[position : position + 1] = [(count // inner, step * inner), (inner, step)]
    return loops, _loops_text(loops), len(loops) if fits(loops, len(loops)) else inf


def whole(tensor: NkiTensor) -> str:
    """The text for a view with no run-time index and consecutive partitions, in any number of loops."""
    loops, text, _ = _walk(tensor.shape, tensor._steps, tensor._on_chip)
    return spell(tensor, loops, text=text)


def elements(tensor: NkiTensor) -> int:
    """In each partition."""
    return prod(tensor.shape[1:])


def first_partition(tensor: NkiTensor) -> int:
    return tensor._storage.base_partition + tensor._partition


def free_loops(tensor: NkiTensor) -> Loops:
    return _walk(tensor.shape, tensor._steps, 1)[0]


def fits(loops: Loops, most: int) -> bool:
    return len(loops) <= most and all([count <= _MAX_COUNT and abs(step) <= _MAX_STEP for count, step in loops])


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Real | np.generic)


def _empty(name: str, tensor: NkiTensor) -> None:
    fail(f"`{name}` has shape {tensor.shape}: a slice that selects nothing cannot be an operand")


def tensors(**operands: Any) -> None:
    for name, tensor in operands.items():
        if not isinstance(tensor, NkiTensor):
            fail(f"`{name}` must be a tensor, not {tensor!r}")
        if 0 in tensor.shape:
            _empty(name, tensor)


def on_chip(**operands: Any) -> None:
    """Checks what every operand of an engine must be."""
    for name, tensor in operands.items():
        if not isinstance(tensor, NkiTensor):
            fail(f"`{name}` must be a tile, not {tensor!r}")
        if 0 in tensor.shape:
            _empty(name, tensor)
        if not tensor._on_chip:
            fail(f"`{name}` is in HBM, but must be in SBUF or PSUM; load it with nisa.dma_copy")
        count = tensor.shape[0]
        first = tensor._storage.base_partition + tensor._partition
        if count > 1 and tensor._steps[0] != 1:
            fail(f"`{name}` has a partition step of {tensor._steps[0]}, but engines take consecutive partitions")
        if first and first % (alignment := max(QUADRANT, 1 << (count - 1).bit_length())):
            fail(
                f"`{name}` starts at partition {first}, but {count} partitions must start at a multiple of {alignment}"
            )


def in_sbuf(why: str, **operands: NkiTensor) -> None:
    for name, tensor in operands.items():
        if tensor.buffer is not SBUF:
            fail(f"`{name}` is in {tensor.buffer.name.upper()}, but must be in SBUF: {why}")


def on_gpsimd(**operands: NkiTensor) -> None:
    on_chip(**operands)
    in_sbuf("the GpSimd engine cannot reach PSUM", **operands)


def not_both_in_psum(**operands: NkiTensor) -> None:
    if all(tensor.buffer is PSUM for tensor in operands.values()):
        fail(f"`{'` and `'.join(operands)}` cannot both be in PSUM; copy one to SBUF")


def same_partitions(**operands: NkiTensor) -> None:
    if len({tensor.shape[0] for tensor in operands.values()}) > 1:
        fail(f"the operands must have the same number of partitions, but {_shapes(operands)}")


def elementwise(**operands: Any) -> None:
    on_chip(**operands)
    shapes = {tensor.shape for tensor in operands.values()}
    if len(shapes) > 1 and len({(shape[0], prod(shape)) for shape in shapes}) > 1:
        fail(f"the operands must have the same partitions and elements in each, but {_shapes(operands)}")


def _shapes(operands: dict[str, NkiTensor]) -> str:
    return ", ".join(f"`{name}` is {tensor.shape}" for name, tensor in operands.items())


def typed(allowed: tuple[DType, ...], **operands: NkiTensor) -> None:
    for name, tensor in operands.items():
        if tensor.dtype not in allowed:
            fail(f"`{name}` is {tensor.dtype}, but must be {' or '.join(allowed)}")


def same_dtype(**operands: NkiTensor) -> None:
    if len({tensor.dtype for tensor in operands.values()}) > 1:
        found = ", ".join(f"`{name}` is {tensor.dtype}" for name, tensor in operands.items())
        fail(f"the operands must have the same type, but {found}")


def not_typed(refused: tuple[DType, ...], **operands: Any) -> None:
    for name, tensor in operands.items():
        if isinstance(tensor, NkiTensor) and tensor.dtype in refused:
            fail(f"`{name}` cannot be {tensor.dtype}")


def of_kind(kind: str, **operands: Any) -> None:
    """Those that are tiles must have an `int` or a `float` type."""
    for name, tensor in operands.items():
        if isinstance(tensor, NkiTensor) and tensor.dtype._kind != kind:
            fail(f"`{name}` is {tensor.dtype}, but must have {'an integer' if kind == 'int' else 'a float'} type")


def within_rank(most: int, **operands: NkiTensor) -> None:
    for name, tensor in operands.items():
        if tensor.ndim > most:
            fail(f"`{name}` has shape {tensor.shape}, but can have at most {most} dimensions")


def is_listed(tensor: NkiTensor) -> bool:
    """Whether it is an `.indirect()` view."""
    return tensor._indirection is not None and tensor._indirection.kind == "elements"


def not_listed(**operands: NkiTensor) -> None:
    for name, tensor in operands.items():
        if is_listed(tensor):
            fail(f"`{name}` cannot be an `.indirect()` view; gather it with nisa.tensor_copy first")


def numeric(*operands: NkiTensor) -> None:
    """Checks that the chip can convert the operands to and from fp32."""
    for tensor in operands:
        if tensor.dtype._kind == "packed":
            fail(f"{tensor.dtype} can be only copied, or used by nc_matmul_mx")
    note_e4m3(*operands)


def source(tensor: NkiTensor, most_loops: int) -> str:
    loops, text, depth = _walk(tensor.shape, tensor._steps, 1)
    if tensor._indirection is None and depth <= most_loops:
        return spell(tensor, loops, text=text)
    return whole(copied(tensor))


def target(tensor: NkiTensor, most_loops: int, keeps: bool = False) -> str:
    """Call it after `source`, just before the statement. With `keeps`, the statement writes only some elements."""
    loops, text, depth = _walk(tensor.shape, tensor._steps, 1)
    if tensor._indirection is None and depth <= most_loops:
        _overwrites(tensor)
        return spell(tensor, loops, text=text)
    staged = copied(tensor) if keeps else tile(tensor.shape, tensor.dtype, first_partition(tensor))
    tensor._storage.trace.pending.append(lambda: copy(tensor, staged))
    return whole(staged)


def _overwrites(tensor: NkiTensor) -> None:
    if tensor.buffer is PSUM:
        overwritten(tensor)


def copied(tensor: NkiTensor, dtype: DType | None = None, partition: int | None = None) -> NkiTensor:
    """A contiguous copy in SBUF."""
    result = tile(tensor.shape, dtype or tensor.dtype, first_partition(tensor) if partition is None else partition)
    copy(result, tensor)
    return result


def packed(tensor: NkiTensor) -> NkiTensor:
    """The tensor itself if it is direct, contiguous and in SBUF, or else such a copy."""
    usable = tensor._indirection is None and tensor.buffer is SBUF and tensor.is_contiguous()
    return tensor if usable else copied(tensor)


def in_line(first: NkiTensor, second: NkiTensor) -> NkiTensor:
    """`second`, moved if need be: two sources in SBUF start at the same partition."""
    partition = first_partition(first)
    if partition == first_partition(second) or first.buffer is PSUM or second.buffer is PSUM:
        return second
    return copied(second, partition=partition)


def with_loops(tensor: NkiTensor, loops: Loops, moved: int = 0) -> NkiTensor:
    loops = loops or [(1, 1)]
    return tensor._view([tensor.shape[0], *(count for count, _ in loops)], [1, *(step for _, step in loops)], moved)


def backwards(tensor: NkiTensor) -> NkiTensor:
    loops = free_loops(tensor)
    return with_loops(tensor, [(count, -step) for count, step in loops], sum(reach(loops)))


def copy(dst: NkiTensor, src: NkiTensor, engine: str = "") -> None:
    """Between any two views on the chip that have the same size."""
    if dst.dtype is not src.dtype:
        note_e4m3(dst, src)
    if dst._indirection is not None or src._indirection is not None:
        from ._indirect import copy_indirect

        return copy_indirect(dst, src)
    to = free_loops(dst)
    origin = free_loops(src)
    if fits(to, 4) and fits(origin, 4):
        _overwrites(dst)
        return emit(f"copy dst={whole(dst)} src={whole(src)}{engine}")
    awkward, plain, loops = (src, dst, origin) if dst.is_contiguous() else (dst, src, to)
    if not plain.is_contiguous():
        return copy(dst, copied(src))
    (count, step), inner = loops[0], prod(count for count, _ in loops[1:])
    chunk = _MAX_COUNT if len(loops) == 1 and abs(step) <= _MAX_STEP else 1
    for done in range(0, count, chunk):
        rounds = min(chunk, count - done)
        part = with_loops(awkward, [(rounds, step), *loops[1:]], done * step)
        rest = with_loops(plain, [(rounds * inner, 1)], done * inner)
        copy(*((part, rest) if awkward is dst else (rest, part)))


def float_bits(value: Any) -> str:
    try:
        return "0x" + struct.pack(">f", value).hex()
    except OverflowError:
        return float_bits(copysign(inf, value))
    except (struct.error, TypeError):
        fail(f"expected a number, not {value!r}")


def column(name: str, tensor: NkiTensor, like: NkiTensor) -> None:
    """Checks a tile that has one element in each partition of `like`."""
    on_chip(**{name: tensor})
    if tensor.shape[0] != like.shape[0] or elements(tensor) != 1:
        fail(f"`{name}` has shape {tensor.shape}, but as a tile must have shape ({like.shape[0]}, 1)")
    if tensor._indirection is not None:
        not_listed(**{name: tensor})


def widened_scalar(name: str, value: Any, like: NkiTensor) -> Any:
    """A number, or a column of any type as fp32."""
    if not isinstance(value, NkiTensor):
        scalar(name, value, like)
        return value
    column(name, value, like)
    return value if value.dtype is float32 else copied(value, float32)


def scalar(name: str, value: Any, like: NkiTensor, dtype: DType | None = float32) -> str:
    """A number, or a tile with one element in each partition of `like`. A `dtype` of `None` allows any."""
    if not isinstance(value, NkiTensor):
        if not is_number(value):
            fail(f"`{name}` must be a number or a tile, not {value!r}")
        return f"{int(value) % 2**32:#x}" if dtype is not None and is_word(dtype) else float_bits(value)
    column(name, value, like)
    note_e4m3(value)
    if dtype is not None and value.dtype is not dtype:
        if dtype is float32:
            typed((float32,), **{name: value})
        value = value._as(dtype) if is_word(dtype) and is_word(value.dtype) else copied(value, dtype)
    return spell(packed(value), None)


def total(name: str, tensor: NkiTensor | None, like: NkiTensor) -> str:
    """The field that reads an accumulator out."""
    if tensor is None:
        return ""
    column(name, tensor, like)
    return f" total={target(tensor, 1)}"


def word(value: RunTimeValue) -> NkiTensor:
    """A run-time value as one 32-bit integer at the start of a quadrant of SBUF."""
    from ._transfers import transfer

    tensor = value if isinstance(value, NkiTensor) else vars(value)["_cell"]
    if tensor.size != 1:
        fail(f"a run-time index or count must have one element, not shape {tensor.shape}")
    if not tensor._on_chip or first_partition(tensor) % QUADRANT:
        if tensor.buffer is PSUM:
            fail("a run-time index in PSUM must lie at a multiple of 32 partitions")
        tensor, elsewhere = tile((1, 1), tensor.dtype), tensor
        transfer(tensor, elsewhere)
    return packed(tensor) if is_word(tensor.dtype) else copied(tensor, int32)
