"""Making tensors, and moving them between HBM and SBUF."""

import os
from math import prod
from typing import Any

import numpy as np

from .. import isa
from .._allocate import allocate, tile
from .._dtypes import as_dtype, bool_, uint8
from .._errors import fail
from .._layout import as_shape, integer, largest_factor
from .._operands import copied, copy, in_sbuf, is_number, on_chip, tensors
from .._status import composed
from .._target import PARTITIONS, QUADRANT
from .._tensor import DynamicSlice, NkiTensor
from .._trace import PRIVATE_HBM, PSUM, SBUF, SHARED_HBM, current, not_portable
from .._transfers import transfer, transpose
from ..isa._matmul import identity
from ..isa._moves import fill, shuffle
from ..isa._random import uniform

# The most elements in a partition of a tile that fills a tensor in HBM.
_RUN = 4096


def is_sbuf(buffer: Any) -> bool:
    """Whether a region is SBUF."""
    return buffer in (SBUF, "sbuf")


def is_psum(buffer: Any) -> bool:
    """Whether a region is PSUM."""
    return buffer in (PSUM, "psum")


def is_on_chip(buffer: Any) -> bool:
    """Whether a region is SBUF or PSUM."""
    return is_sbuf(buffer) or is_psum(buffer)


def is_hbm(buffer: Any) -> bool:
    """Whether a region is private or shared HBM."""
    return buffer in (PRIVATE_HBM, SHARED_HBM, "hbm", "private_hbm", "shared_hbm")


def ds(start: Any, size: int) -> Any:
    """A slice by start and size. The start may be a register or a one-element tile."""
    return DynamicSlice(start, size if type(size) is int else integer(size, "the size"))


def ndarray(shape: Any, dtype: Any, buffer: Any = SBUF, name: str | None = "", address: Any = None) -> NkiTensor:
    """A new tensor with no contents. `address` is (partition, byte offset)."""
    if isinstance(buffer, str):
        fail(
            f"`buffer` is the string {buffer!r}, but must be nl.sbuf, nl.psum, nl.hbm, nl.private_hbm or nl.shared_hbm"
        )
    return allocate(shape, dtype, SBUF if buffer is None else buffer, name, address)


def empty_like(x: NkiTensor, dtype: Any = None, buffer: Any = None, name: str = "") -> NkiTensor:
    """A new tensor with the shape of `x`, and by default its type and region."""
    tensors(x=x)
    return allocate(x.shape, dtype or x.dtype, buffer or x.buffer, name)


def assign(dst: NkiTensor, value: Any) -> None:
    if is_number(value) and dst._on_chip:
        fill(dst, value)
    elif is_number(value):
        run = largest_factor(dst.size, _RUN)
        transfer(dst, full((1, run), value, dst.dtype).expand_dim(1).broadcast(1, dst.size // run))
    else:
        tensors(value=value)
        (isa.tensor_copy if dst._on_chip and value._on_chip else isa.dma_copy)(dst, value)


@composed("`memset`")
def full(shape: Any, fill_value: Any, dtype: Any, buffer: Any = SBUF, name: str = "") -> NkiTensor:
    """A new tensor that is filled with a number."""
    if not is_number(fill_value):
        fail(f"`fill_value` must be a number, not {fill_value!r}")
    result = ndarray(shape, dtype, buffer, name)
    assign(result, fill_value)
    return result


@composed("`memset`")
def zeros(shape: Any, dtype: Any, buffer: Any = SBUF, name: str = "") -> NkiTensor:
    """A new tensor of zeros."""
    return full(shape, 0, dtype, buffer, name)


@composed("`memset`")
def ones(shape: Any, dtype: Any, buffer: Any = SBUF, name: str = "") -> NkiTensor:
    """A new tensor of ones."""
    return full(shape, 1, dtype, buffer, name)


@composed("`memset`")
def zeros_like(x: NkiTensor, dtype: Any = None, buffer: Any = None, name: str = "") -> NkiTensor:
    """Zeros with the shape of `x`, in SBUF by default."""
    tensors(x=x)
    return zeros(x.shape, dtype or x.dtype, buffer, name)


@composed("`rng`, then `tensor_scalar`")
def rand(shape: Any, dtype: Any, buffer: Any = SBUF, name: str = "") -> NkiTensor:
    """A new tensor of values that are uniform in [0, 1)."""
    result = ndarray(shape, dtype, buffer, name)
    # Rounding to a narrow type must not reach 1.
    mantissa = {"float16": 10, "tfloat32": 10, "bfloat16": 7, "float8_e5m2": 2, "float32": 23}.get(result.dtype, 3)
    width = 1 - 2.0 ** -(mantissa + 1)
    if result._on_chip:
        on_chip(buffer=result)
        uniform(result, 0.0, width)
        return result
    flat = result.reshape((-1,))
    done = 0
    while left := flat.size - done:
        run = min(left, _RUN)
        part = tile((min(left // run, PARTITIONS), run), result.dtype)
        uniform(part, 0.0, width)
        transfer(flat[done : done + part.size], part)
        done += part.size
    return result


@composed("`set_seed`")
def random_seed(seed: NkiTensor) -> None:
    """Seeds `rand` from one 32-bit value."""
    if current().target.generation < 4:
        not_portable("random-seed")
    isa.set_rng_seed(seed)


def shared_constant(constant: Any) -> NkiTensor:
    """A tensor in HBM whose data are part of the program: an array, or the path of a `.npy` file."""
    if isinstance(constant, str | os.PathLike):
        try:
            constant = np.load(constant, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            fail(f"{os.fspath(constant)!r} cannot be read as a .npy file: {error}")
    array = np.ascontiguousarray(constant)
    result = allocate(array.shape, array.dtype, PRIVATE_HBM)
    if result.dtype is bool_:
        fail("a constant cannot be bool; use uint8")
    result._storage.constant = array.astype(array.dtype.newbyteorder("="), copy=False).tobytes()
    result.buffer = SHARED_HBM
    return result


@composed("`memset`, `affine_select`")
def shared_identity_matrix(n: int, dtype: Any = uint8, dst: NkiTensor | None = None) -> NkiTensor:
    """An `n` by `n` identity matrix in SBUF."""
    result = allocate((n, n), dtype) if dst is None else dst
    isa.tensor_copy(result, identity(result.dtype)[:n, :n])
    return result


def _in_hbm(**operands: Any) -> None:
    tensors(**operands)
    for name, tensor in operands.items():
        if tensor._on_chip:
            fail(f"`{name}` is in {tensor.buffer.name.upper()}, but must be in HBM")


@composed("a transfer")
def load(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Copies from HBM into a new tile of SBUF."""
    _in_hbm(src=src)
    result = allocate(src.shape, dtype or src.dtype)
    isa.dma_copy(result, src)
    return result


@composed("a transposing transfer")
def load_transpose2d(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Copies a matrix from HBM into a new tile of SBUF, transposed."""
    _in_hbm(src=src)
    if src.ndim != 2:
        fail(f"`src` must have two dimensions, not shape {src.shape}")
    result = allocate(src.shape[::-1], src.dtype)
    transpose(result, src, skip=False)
    return converted(result, dtype)


@composed("a transfer")
def store(dst: NkiTensor, value: NkiTensor) -> None:
    """Copies a tile of SBUF to HBM."""
    _in_hbm(dst=dst)
    tensors(value=value)
    in_sbuf("use nl.copy first", value=value)
    isa.dma_copy(dst, value)


def converted(x: NkiTensor, dtype: Any) -> NkiTensor:
    return x if dtype is None or as_dtype(dtype) is x.dtype else copied(x, as_dtype(dtype), 0)


def expand_dims(x: NkiTensor, axis: Any) -> NkiTensor:
    """A view with dimensions of size 1 inserted."""
    axes = as_shape(axis)
    for dim in sorted(each % (x.ndim + len(axes)) if each < 0 else each for each in axes):
        x = x.expand_dim(dim)
    return x


def stretched(x: NkiTensor, shape: tuple[int, ...]) -> NkiTensor:
    """`x` broadcast to a shape: as a view, unless partitions must be filled."""
    if len(shape) != x.ndim or any(size not in (1, wanted) for size, wanted in zip(x.shape, shape, strict=True)):
        fail(f"shape {x.shape} cannot be broadcast to {shape}")
    if x.shape[0] != shape[0]:
        x, row = tile((shape[0], *x.shape[1:]), x.dtype), x
        for first in range(0, shape[0], QUADRANT):
            shuffle(x[first : first + QUADRANT], row, [0] * QUADRANT)
    for dim in range(1, x.ndim):
        x = x.broadcast(dim, shape[dim]) if x.shape[dim] != shape[dim] else x
    return x


@composed("`shuffle` across partitions, `copy` within them")
def broadcast_to(x: NkiTensor, shape: Any, dtype: Any = None) -> NkiTensor:
    """Repeats a tile's dimensions of size 1."""
    on_chip(x=x)
    result = stretched(x, as_shape(shape))
    if prod(result.shape[1:]) == prod(x.shape[1:]):
        return converted(result, dtype)
    dense = allocate(result.shape, dtype or x.dtype)
    copy(dense, result)
    return dense
