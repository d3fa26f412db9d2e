"""New tensors."""

from typing import Any

import ml_dtypes
import numpy as np

from ... import isa as nisa
from ... import language as nl
from .. import _jobs, _moves
from .._indices import boxes_of
from .._launch import current
from .._memory import BUFFERS, PRIVATE_HBM, PSUM, SBUF, SHARED_HBM, Buffer
from .._tensor import Tensor, as_shape
from .._tracer import fail
from .._types import BOOL, FLOAT32, IN_HBM, INT32, NUMBERS, TFLOAT32, UINT8, as_dtype


class par_dim(int):
    """Marks the size in a shape that runs over partitions. The dimensions before it count blocks."""


def ndarray(shape: Any, dtype: Any, *, buffer: Buffer | None = None, name: str = "", **_hints: Any) -> Tensor:
    """A new tensor with no contents."""
    launch = current()
    sizes = as_shape(shape)
    dtype = as_dtype(dtype)
    buffer = SBUF if buffer is None else buffer
    if not isinstance(buffer, Buffer):
        fail(f"`buffer` must be nl.sbuf, nl.psum, nl.hbm, nl.shared_hbm or a direct allocation, not {buffer!r}")
    if min(sizes, default=1) < 1:
        fail(f"the sizes of a shape must be positive, not {sizes}")
    region = BUFFERS[buffer.name]
    site, _ = launch.sites.here()
    name = site.variable or name or ""
    if region is SBUF or region is PSUM:
        marked = [dim for dim, size in enumerate(shape) if type(size) is par_dim] if len(sizes) > 1 else []
        if len(marked) > 1:
            fail(f"only one dimension can be nl.par_dim, but shape {sizes} has {len(marked)}")
        par = marked[0] if marked else 0
        tensor = Tensor.declared(launch, region, dtype, (*sizes, 1, 1)[: max(len(sizes), par + 2)], par, name)
        if buffer.placement is not None and launch.places_tiles:
            tensor.memory.placement = launch.as_in_first_round(site, buffer.placement)
        else:
            tensor.memory.cut_if_large()
        return tensor

    def allocate() -> Tensor:
        # A kernel may return a tensor in nl.hbm, unless each core has its own.
        kind = nl.private_hbm if region is PRIVATE_HBM and launch.cores > 1 else nl.shared_hbm
        return Tensor.around(launch, nl.ndarray(sizes or (1,), IN_HBM[dtype], kind, name=name), region)

    return _shared(launch.once(allocate), sizes or (1,), dtype) if region is SHARED_HBM else allocate()


def _shared(tensor: Tensor, shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    if tensor.shape != shape or tensor.dtype is not dtype:
        fail(f"every program must declare the same tensors in nl.shared_hbm, but the first declared {tensor} here")
    return tensor


def full(
    shape: Any, fill_value: Any, dtype: Any, *, buffer: Buffer | None = None, name: str = "", **_hints: Any
) -> Tensor:
    """A new tensor in SBUF or PSUM that is filled with a number."""
    if not isinstance(fill_value, NUMBERS):
        fail(f"`fill_value` must be a number, not {fill_value!r}")
    if buffer is PRIVATE_HBM or buffer is SHARED_HBM:
        fail("a tensor in HBM cannot have a first value; use nl.ndarray, and nl.store the value")
    tensor = ndarray(shape, dtype, buffer=buffer, name=name)
    if tensor.memory.placement is None or (tensor.buffer is PSUM and fill_value == 0):
        tensor.memory.fill = fill_value
    else:
        # Another tensor may be given the same place, so the moment of the write matters.
        _moves.fill(tensor, fill_value)
    return tensor


def zeros(shape: Any, dtype: Any, *, buffer: Buffer | None = None, name: str = "", **_hints: Any) -> Tensor:
    """A new tensor of zeros."""
    return full(shape, 0, dtype, buffer=buffer, name=name)


def ones(shape: Any, dtype: Any, *, buffer: Buffer | None = None, name: str = "", **_hints: Any) -> Tensor:
    """A new tensor of ones."""
    return full(shape, 1, dtype, buffer=buffer, name=name)


def _shape_of(a: Tensor) -> list[int]:
    if type(a) is not Tensor:
        fail(f"`a` must be a tensor, not {a!r}")
    return [par_dim(size) if dim == a.par else size for dim, size in enumerate(a.shape)]


def empty_like(a: Tensor, dtype: Any = None, *, buffer: Buffer | None = None, name: str = "", **_hints: Any) -> Tensor:
    """A new tensor with the shape of `a`, in SBUF by default."""
    return ndarray(_shape_of(a), a.dtype if dtype is None else dtype, buffer=buffer, name=name)


def zeros_like(a: Tensor, dtype: Any = None, *, buffer: Buffer | None = None, name: str = "", **_hints: Any) -> Tensor:
    """Zeros with the shape of `a`, in SBUF by default."""
    return zeros(_shape_of(a), a.dtype if dtype is None else dtype, buffer=buffer, name=name)


def rand(shape: Any, dtype: Any = np.float32, **_hints: Any) -> Tensor:
    """A new tile of values that are uniform in [0, 1)."""
    launch = current()
    launch.settle()
    return Tensor.around(launch, nl.rand(as_shape(shape), IN_HBM[as_dtype(dtype)], nl.sbuf), SBUF)


def random_seed(seed: Any, *, mask: Any = None, **_hints: Any) -> None:
    """Seeds `rand` and `dropout` from a number, or from a tile of one 32-bit value."""
    if isinstance(seed, NUMBERS):
        seed = full((1, 1), int(seed), INT32)
    tile = _jobs.operand("seed", seed)
    if boxes_of(mask, tile.shape) != []:
        nisa.set_rng_seed(tile.read())


def static_cast(input_data: Any, dtype: Any) -> Any:
    """Converts a number or a NumPy array on the host. A tile is copied."""
    if type(input_data) is Tensor:
        return input_data.astype(dtype)
    values = np.asarray(input_data)
    values = values.view(FLOAT32) if values.dtype == TFLOAT32 else values
    if isinstance(dtype, np.dtype | str) and dtype in (TFLOAT32, "tfloat32"):
        return values.astype(FLOAT32).view(TFLOAT32)
    return values.astype(dtype)[()]


def shared_constant(constant: Any, dtype: Any = None, **_hints: Any) -> Tensor:
    """A tensor in HBM whose data are part of the program."""
    launch = current()
    values = np.atleast_1d(np.asarray(constant))
    if dtype is None:
        dtype = {"float64": FLOAT32, "int64": INT32}.get(values.dtype.name, values.dtype)
    dtype = UINT8 if as_dtype(dtype) is BOOL else as_dtype(dtype)
    return Tensor.around(launch, nl.shared_constant(static_cast(values, dtype)))


def shared_identity_matrix(n: int, dtype: Any = np.uint8, **_hints: Any) -> Tensor:
    """An `n` by `n` identity matrix in HBM."""
    return shared_constant(np.identity(n, np.uint8), dtype)


def finfo(dtype: Any) -> Any:
    """The limits of a float type."""
    dtype = as_dtype(dtype)
    return ml_dtypes.finfo(FLOAT32 if dtype is TFLOAT32 else dtype)
