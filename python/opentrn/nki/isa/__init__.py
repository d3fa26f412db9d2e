"""The chip's instructions. Each writes to `dst`."""

from .._core import NkiInstruction
from .._errors import NkiValidationError
from .._object import NKIObject
from .._trace import target as _target
from . import constants
from ._activation import activate2, activation, activation_reduce, exponential
from ._arithmetic import reciprocal, scalar_tensor_tensor, tensor_scalar, tensor_tensor, tensor_tensor_scan
from ._cores import core_barrier, sendrecv, sendrecv_compute
from ._dma import dma_compute, dma_copy, dma_transpose
from ._matmul import nc_matmul, nc_transpose
from ._moves import (
    memset,
    nc_n_gather,
    nc_stream_shuffle,
    tensor_copy,
    tensor_copy_dynamic_dst,
    tensor_copy_dynamic_src,
)
from ._mx import nc_matmul_mx, quantize_mx
from ._random import dropout, rand2, rand_get_state, rand_set_state, rng, set_rng_seed
from ._reduce import (
    bn_aggr,
    bn_stats,
    tensor_partition_reduce,
    tensor_reduce,
    tensor_scalar_cumulative,
    tensor_scalar_reduce,
)
from ._registers import VirtualRegister, register_alloc, register_load, register_move, register_store
from ._scalars import NkiScalar, scalar_alu, scalar_load, scalar_store
from ._scheduling import instruction
from ._search import local_gather, max8, nc_find_index8, nc_match_replace8, nonzero_with_count, topk
from ._select import affine_select, iota, range_select, select_reduce, sequence_bounds, tensor_copy_predicated
from .constants import dependency, dge_mode, dma_engine, engine, matmul_perf_mode, nc_version, oob_mode, reduce_cmd

tensor_engine = engine.tensor
vector_engine = engine.vector
scalar_engine = engine.scalar
gpsimd_engine = engine.gpsimd
unknown_engine = engine.unknown


def get_nc_version() -> nc_version:
    """The target's generation."""
    return nc_version(_target().generation)


def get_nc_sub_version() -> int:
    """The silicon revision. The emulator has only the first of each generation."""
    return 0
