"""`neuronxcc.nki.language`: tensors, index tiles, loops, and functions that return tiles."""

import numpy as _np
from numpy import bool_, float16, float32, int8, int16, int32, uint8, uint16, uint32

from .. import _indices, _memory, _types
from .._indices import arange
from .._launch import nc, spmd_dim
from .._products import matmul
from . import constants
from ._control import (
    affine_range,
    all_reduce,
    device_print,
    ds,
    num_programs,
    program_id,
    program_ndim,
    sequential_range,
    static_range,
)
from ._creation import (
    empty_like,
    finfo,
    full,
    ndarray,
    ones,
    par_dim,
    rand,
    random_seed,
    shared_constant,
    shared_identity_matrix,
    static_cast,
    zeros,
    zeros_like,
)
from ._math import (
    abs,
    add,
    all,
    arctan,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    broadcast_to,
    ceil,
    copy,
    cos,
    divide,
    dropout,
    equal,
    erf,
    erf_dx,
    exp,
    expand_dims,
    floor,
    fmod,
    gather_flattened,
    gelu,
    gelu_apprx_sigmoid,
    gelu_apprx_tanh,
    gelu_dx,
    greater,
    greater_equal,
    invert,
    left_shift,
    less,
    less_equal,
    log,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    loop_reduce,
    max,
    maximum,
    mean,
    min,
    minimum,
    mish,
    mod,
    multiply,
    negative,
    not_equal,
    power,
    prod,
    reciprocal,
    relu,
    right_shift,
    rms_norm,
    rsqrt,
    sigmoid,
    sign,
    silu,
    silu_dx,
    sin,
    softmax,
    softplus,
    sqrt,
    square,
    subtract,
    sum,
    tan,
    tanh,
    transpose,
    trunc,
    var,
    where,
)
from ._transfers import atomic_rmw, load, load_transpose2d, store
from .constants import bfp16, fp32, tile_size

bfloat16 = _types.BFLOAT16
tfloat32 = _types.TFLOAT32
float8_e4m3 = _np.dtype("float8_e4m3")
float8_e4m3fn = _np.dtype("float8_e4m3fn")
float8_e5m2 = _np.dtype("float8_e5m2")

sbuf = _memory.SBUF
psum = _memory.PSUM
hbm = private_hbm = _memory.PRIVATE_HBM
shared_hbm = _memory.SHARED_HBM

mgrid = _indices.MeshGrid()


def gemm_grid() -> _indices.Grid:
    """The index tiles of the largest result of a matmul, and of its moving operand."""
    return mgrid[0 : tile_size.pmax, 0 : tile_size.gemm_moving_fmax]


def gemm_stationary_grid() -> _indices.Grid:
    """The index tiles of the largest stationary operand of a matmul."""
    return mgrid[0 : tile_size.pmax, 0 : tile_size.gemm_stationary_fmax]
