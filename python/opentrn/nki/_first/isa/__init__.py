"""`neuronxcc.nki.isa`: the chip's instructions, most of which return their result as a tile."""

from ...isa import get_nc_version
from ..language.constants import fp32
from . import constants
from ._arithmetic import (
    activation,
    activation_reduce,
    bn_aggr,
    bn_stats,
    dropout,
    iota,
    reciprocal,
    scalar_tensor_tensor,
    tensor_partition_reduce,
    tensor_reduce,
    tensor_scalar,
    tensor_scalar_reduce,
    tensor_tensor,
    tensor_tensor_scan,
)
from ._moves import (
    dma_copy,
    dma_transpose,
    local_gather,
    memset,
    nc_matmul,
    nc_stream_shuffle,
    nc_transpose,
    tensor_copy,
    tensor_copy_dynamic_dst,
    tensor_copy_dynamic_src,
)
from ._select import (
    affine_select,
    max8,
    nc_find_index8,
    nc_match_replace8,
    range_select,
    select_reduce,
    sequence_bounds,
    tensor_copy_predicated,
)
from .constants import dge_mode, engine, nc_version, oob_mode, reduce_cmd

tensor_engine = engine.tensor
vector_engine = engine.vector
scalar_engine = engine.scalar
gpsimd_engine = engine.gpsimd
dma_engine = engine.dma
unknown_engine = engine.unknown
