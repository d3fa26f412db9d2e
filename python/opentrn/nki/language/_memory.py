"""Making tensors, and moving them between HBM and SBUF."""

import os
from typing import Any

import numpy as np

from .. import _core, isa
from .._core import (
    PARTITIONS,
    NkiTensor,
    allocate,
    assign,
    copied,
    copy,
    identity,
    in_hbm,
    not_portable,
    on_chip,
    stretched,
    tensors,
    tile,
    transfer,
    transfer_transposed,
)
from .._dtypes import as_dtype, uint8
from .._errors import fail
from .._numbers import integer, is_number
from .._status import composed
from .._tensor import DynamicSlice
from .._trace import PRIVATE_HBM, PSUM, SBUF, SHARED_HBM, current
from ..isa._random import uniform
from ._grids import NkiGrid, grid_like

# The most elements in a partition of a tile from which a tensor in HBM gets random values.
_RUN = 4096
# By rank, the order in which `dma_transpose` leaves the dimensions.
_TRANSPOSES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}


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
    # This spares the frame of a named tuple's own constructor.
    return tuple.__new__(DynamicSlice, (start, size if type(size) is int else integer(size, "the size")))


def ndarray(shape: Any, dtype: Any, buffer: Any = SBUF, name: str | None = "", address: Any = None) -> NkiTensor:
    """A new tensor with no contents. `address` is (partition, byte offset)."""
    return _core.ndarray(shape, dtype, buffer, name, address)


def empty_like(
    x: Any,
    dtype: Any = None,
    buffer: Any = None,
    name: str = "",
    *,
    transpose_axes: tuple[int, ...] | None = None,
    address: Any = None,
) -> Any:
    """A new tensor or grid with the shape of `x`, or of its transpose, and by default its type and region."""
    if not isinstance(x, NkiGrid):
        tensors(x=x)
    place = {"dtype": dtype or x.dtype, "buffer": buffer or x.buffer, "name": name, "address": address}
    shape = x.tile_shape if isinstance(x, NkiGrid) else x.shape
    if transpose_axes is not None:
        if not isinstance(transpose_axes, tuple):
            raise TypeError(f"`transpose_axes` must be a tuple, not {transpose_axes!r}")
        if transpose_axes != _TRANSPOSES.get(len(shape)) or not is_sbuf(place["buffer"]) or shape[-1] > PARTITIONS:
            raise ValueError(
                f"`transpose_axes` prepares a tile of SBUF for nisa.dma_transpose, which takes at most {PARTITIONS} "
                f"elements in the last dimension, and the orders {', '.join(map(str, _TRANSPOSES.values()))}"
            )
        shape = tuple(shape[dim] for dim in transpose_axes)
    return grid_like(x, transpose_axes, **place) if isinstance(x, NkiGrid) else ndarray(shape, **place)


@composed("`memset`")
def full(shape: Any, fill_value: Any, dtype: Any, buffer: Any = SBUF, name: str = "") -> NkiTensor:
    """A new tensor that is filled with a number."""
    if not is_number(fill_value):
        fail(f"`fill_value` must be a number, not {fill_value!r}")
    result = _core.ndarray(shape, dtype, buffer, name, None)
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
    width = 1 - (result.dtype._epsilon or 0) / 2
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


def shared_constant(constant: Any, dtype: Any = None) -> NkiTensor:
    """A tensor in HBM whose data are part of the program: an array, or the path of a `.npy` file."""
    if isinstance(constant, str | os.PathLike):
        try:
            constant = np.load(constant, allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            fail(f"{os.fspath(constant)!r} cannot be read as a .npy file: {error}")
    array = np.ascontiguousarray(constant, None if dtype is None else as_dtype(dtype)._host)
    return _core.constant(array.shape, array.dtype, array.astype(array.dtype.newbyteorder("="), copy=False).tobytes())


@composed("`memset`, `affine_select`")
def shared_identity_matrix(n: int, dtype: Any = uint8, dst: NkiTensor | None = None) -> NkiTensor:
    """An `n` by `n` identity matrix in SBUF."""
    result = allocate((n, n), dtype) if dst is None else dst
    isa.tensor_copy(result, identity(result.dtype)[:n, :n])
    return result


@composed("a transfer")
def load(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Copies from HBM into a new tile of SBUF."""
    return _core.load(src, dtype)


@composed("a transposing transfer")
def load_transpose2d(src: NkiTensor, dtype: Any = None) -> NkiTensor:
    """Copies a matrix from HBM into a new tile of SBUF, transposed."""
    in_hbm(src=src)
    if src.ndim != 2:
        fail(f"`src` must have two dimensions, not shape {src.shape}")
    result = allocate(src.shape[::-1], src.dtype)
    transfer_transposed(result, src)
    return converted(result, dtype)


@composed("a transfer")
def store(dst: NkiTensor, value: NkiTensor) -> None:
    """Copies a tile of SBUF to HBM."""
    _core.store(dst, value)


def converted(x: NkiTensor, dtype: Any) -> NkiTensor:
    return x if dtype is None or as_dtype(dtype) is x.dtype else copied(x, as_dtype(dtype), 0)


def expand_dims(x: NkiTensor, axis: Any) -> NkiTensor:
    """A view with dimensions of size 1 inserted."""
    axes = [integer(each, "an axis") for each in (axis if isinstance(axis, tuple | list) else [axis])]
    for dim in sorted(each % (x.ndim + len(axes)) if each < 0 else each for each in axes):
        x = x.expand_dim(dim)
    return x


@composed("`shuffle` across partitions, `copy` within them")
def broadcast_to(x: NkiTensor, shape: Any, dtype: Any = None) -> NkiTensor:
    """Repeats a tile's dimensions of size 1."""
    on_chip(x=x)
    result = stretched(x, shape)
    if result._elements == x._elements:
        return converted(result, dtype)
    dense = allocate(result.shape, dtype or x.dtype)
    copy(dense, result)
    return dense
