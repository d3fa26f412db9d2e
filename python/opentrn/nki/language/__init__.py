"""Tensors, types, loops, and functions that return new tiles."""

from collections.abc import Callable as _Callable

from .._dtypes import (
    DType,
    bfloat16,
    bool_,
    float4_e2m1fn_x4,
    float8_e4m3,
    float8_e4m3fn,
    float8_e4m3fn_x4,
    float8_e5m2,
    float8_e5m2_x4,
    float8_e8m0fnu,
    float16,
    float32,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
    uint8,
    uint16,
    uint32,
    uint64,
)
from .._object import NKIObject
from .._tensor import DynamicSlice, NkiTensor
from .._trace import MemoryRegion
from ._coordinates import GridElementOffset, contiguous_indices, grid_element_offset, interleaved_indices
from ._elementwise import (
    abs,
    abs_max,
    abs_min,
    add,
    arctan,
    average,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    bypass,
    ceil,
    copy,
    divide,
    dropout,
    equal,
    erf,
    erf_dx,
    exp,
    floor,
    fmod,
    gelu,
    gelu_apprx_sigmoid,
    gelu_apprx_sigmoid_dx,
    gelu_apprx_tanh,
    gelu_dx,
    greater,
    greater_equal,
    invert,
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    mish,
    mod,
    multiply,
    negative,
    not_equal,
    power,
    prelu,
    reciprocal,
    relu,
    right_shift,
    rsqrt,
    sigmoid,
    sign,
    silu,
    silu_dx,
    softplus,
    sqrt,
    square,
    subtract,
    tanh,
    trunc,
    where,
)
from ._grids import NkiBlockGrid, NkiGrid, NkiTileGrid, alloc_blocks, alloc_tiles, blocks, tiles
from ._launch import (
    device_print,
    num_programs,
    profiler_region_close,
    profiler_region_open,
    program_id,
    program_ndim,
    tile_size,
)
from ._loops import (
    affine_range,
    dynamic_range,
    fori_loop,
    if_else,
    no_reorder,
    sequential_range,
    static_range,
    while_loop,
)
from ._memory import (
    broadcast_to,
    ds,
    empty_like,
    expand_dims,
    full,
    is_hbm,
    is_on_chip,
    is_psum,
    is_sbuf,
    load,
    load_transpose2d,
    ndarray,
    ones,
    rand,
    random_seed,
    shared_constant,
    shared_identity_matrix,
    store,
    zeros,
    zeros_like,
)
from ._streams import NkiStreamBuffers, alloc_stream_buffers
from ._tiles import all, gather_flattened, matmul, max, mean, min, prod, rms_norm, softmax, sum, transpose, var
from ._trigonometry import cos, sin, tan

sbuf = MemoryRegion.sbuf
psum = MemoryRegion.psum
hbm = MemoryRegion.hbm
private_hbm = MemoryRegion.private_hbm
shared_hbm = MemoryRegion.shared_hbm
bool = bool_
# For annotations. An operator is the function of its name.
Op = _Callable
