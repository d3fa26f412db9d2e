//! The instruction table. The evidence is for the layout and the meaning together. The last column
//! is the instruction's class of work, one of those in `cost/classes.rs`.

use crate::Engine::{self, Act, Dve, Pe, Pool as Gpsimd};
use crate::cost::Control::{Call, Drain, EngineBarrier, Jump, Load, Nothing, Plain, Return, Store};
use crate::cost::VectorKind::{
    Divide, FourWide, Function, Map, PackedZip, Recurrence, Serial, Zip,
};
use crate::cost::Work::{Exchange, Unknown};
use crate::cost::classes::*;
use crate::cost::{Compute, VectorKind, Work};
use crate::declare::Layout;
use crate::layouts::*;
use crate::{Chip, Evidence, Generation, Opcode, Operand, Slot};

const ANY: &[Engine] = &Engine::ALL;
const PE: &[Engine] = &[Pe];
const ACT: &[Engine] = &[Act];
const DVE: &[Engine] = &[Dve];
const POOL: &[Engine] = &[Gpsimd];
const DVE_POOL: &[Engine] = &[Dve, Gpsimd];
const PE_POOL: &[Engine] = &[Pe, Gpsimd];
const VECTOR: &[Engine] = &[Act, Dve, Gpsimd];
const COMPUTE: &[Engine] = &[Pe, Act, Dve, Gpsimd];

instructions! {
    0x01 LoadWeights "load_weights" LoadWeights, PE, Trn1, Confirmed, weights;
    0x02 Matmul "matmul" Matmul, PE, Trn1, Confirmed, matmul;
    0x06 LoadTags "load_tags" LoadTags, PE, Trn2, Documented, tags;
    0x07 SparseMatmul "sparse_matmul" SparseMatmul, PE, Trn2, Documented, sparse_matmul;
    0x08 RoundingSeeds "rounding_seeds" RoundingSeeds, PE, Trn3, Inferred, Serial;
    0x09 LoadWeightsMx "load_weights_mx" LoadWeightsMx, PE, Trn3, Inferred, weights_mx;
    0x0a MatmulMx "matmul_mx" MatmulMx, PE, Trn3, Inferred, matmul_mx;
    0x21 Activate "activate" Activate, ACT, Trn1, Confirmed, Function;
    0x22 ActivateQuantize "activate_quantize" ActivateQuantize, ACT, Trn1, Documented, Function;
    0x23 LoadTables "load_tables" Control, ACT, Trn1, Confirmed, Compute::Tables;
    0x24 ReadAccumulator "read_accumulator" ReadAccumulator, ACT, Trn1, Confirmed, Serial;
    0x25 Activate2 "activate2" Activate2, ACT, Trn3, Inferred, Function;
    0x30 Exponential "exponential" TensorScalar, DVE, Trn3, Inferred, FourWide;
    0x41 TensorTensor "tensor_tensor" TensorTensor, DVE_POOL, Trn1, Confirmed, PackedZip;
    0x42 Reduce "reduce" Unary, DVE_POOL, Trn1, Confirmed, Serial;
    0x43 TensorScalar "tensor_scalar" TensorScalar, VECTOR, Trn1, Confirmed, Map;
    0x44 TensorScalarPointer "tensor_scalar_pointer" TensorScalar, VECTOR, Trn1, Documented, Map;
    0x45 Pool "pool" Pool, DVE_POOL, Trn1, Confirmed, Serial;
    0x46 Copy "copy" Unary, VECTOR, Trn1, Confirmed, Map;
    0x47 Cast "cast" Unary, VECTOR, Trn1, Confirmed, Map;
    0x48 Reciprocal "reciprocal" Unary, DVE_POOL, Trn1, Confirmed, Divide;
    0x49 Memset "memset" Fill, VECTOR, Trn1, Confirmed, VectorKind::Fill;
    0x4a RegisterLoad "register_load" RegisterLoad, DVE_POOL, Trn1, Documented, Serial;
    0x4b RegisterStore "register_store" Fill, DVE_POOL, Trn1, Documented, Serial;
    0x4c RegisterShuffle "register_shuffle" RegisterShuffle, DVE_POOL, Trn1, Documented, Serial;
    0x4d Rng "rng" Fill, DVE_POOL, Trn1, Documented, Serial;
    0x4e Cumulative "cumulative" Unary, DVE_POOL, Trn1, Documented, Serial;
    0x4f TensorScalars "tensor_scalars" TensorScalars, DVE, Trn1, Inferred, Serial;
    0x51 TensorTensorBits "tensor_tensor_bits" TensorTensor, DVE_POOL, Trn1, Confirmed, PackedZip;
    0x52 ReduceBits "reduce_bits" Unary, DVE_POOL, Trn1, Documented, Serial;
    0x53 TensorScalarBits "tensor_scalar_bits" TensorScalar, DVE_POOL, Trn1, Confirmed, Map;
    0x54 TensorScalarPointerBits "tensor_scalar_pointer_bits" TensorScalar,
        DVE_POOL, Trn1, Documented, Map;
    0x58 MaxPoolSelect "max_pool_select" Pool, DVE_POOL, Trn1, Documented, Serial;
    0x59 TopK "top_k" TopK, POOL, Trn2, Inferred, top_k;
    0x5e CumulativeBits "cumulative_bits" Unary, DVE_POOL, Trn1, Documented, Serial;
    0x5f TensorScalarsBits "tensor_scalars_bits" TensorScalars, DVE, Trn1, Inferred, Serial;
    0x60 BatchNormStats "batch_norm_stats" Statistics, DVE, Trn1, Documented, Serial;
    0x61 BatchNormStats2 "batch_norm_stats2" Statistics, DVE, Trn1, Documented, Serial;
    0x62 BatchNormAggregate "batch_norm_aggregate" Statistics, DVE, Trn1, Documented, Serial;
    0x63 BatchNormSums "batch_norm_sums" GradientSums, DVE, Trn1, Confirmed, Zip;
    0x64 BatchNormLoad "batch_norm_load" LoadState, DVE, Trn1, Confirmed, Serial;
    0x65 BatchNormBackward "batch_norm_backward" TensorTensor, DVE, Trn1, Confirmed, Zip;
    0x66 LoadParameters "load_parameters" LoadBytes, DVE_POOL, Trn1, Documented, Serial;
    0x67 LoadGatherTable "load_gather_table" LoadTable, POOL, Trn1, Confirmed, Serial;
    0x68 Gather "gather" Gather, POOL, Trn1, Confirmed, Serial;
    0x69 LoadSelectors "load_selectors" LoadBytes, DVE, Trn1, Confirmed, Serial;
    0x6a Shuffle "shuffle" Unary, DVE, Trn1, Confirmed, Serial;
    0x6b Transpose "transpose" Unary, DVE, Trn1, Confirmed, Serial;
    0x6c Max8 "max8" Statistics, DVE, Trn1, Confirmed, Serial;
    0x6d LoadMatchValues "load_match_values" LoadState, DVE, Trn1, Confirmed, Serial;
    0x6e FindIndex8 "find_index8" Statistics, DVE, Trn1, Confirmed, Serial;
    0x6f MatchReplace8 "match_replace8" MatchReplace, DVE, Trn1, Documented, Serial;
    0x70 LoadScalars "load_scalars" LoadState, DVE, Trn1, Documented, Serial;
    0x71 LoadScalarsBits "load_scalars_bits" LoadState, DVE, Trn1, Documented, Serial;
    0x72 CopyPredicated "copy_predicated" TensorTensor, DVE, Trn1, Confirmed, Zip;
    0x74 AddressArithmetic "address_arithmetic" AddressArithmetic, POOL, Trn1, Confirmed, Serial;
    0x76 Random "random" RandomOut, DVE_POOL, Trn1, Inferred, Serial;
    0x77 RandomGetState "random_get_state" RandomOut, DVE_POOL, Trn1, Documented, Serial;
    0x78 RandomSetState "random_set_state" RandomSeed, DVE_POOL, Trn1, Documented, Serial;
    0x79 EmbeddingUpdate "embedding_update" EmbeddingUpdate, POOL, Trn1, Documented, Serial;
    0x7a LoadPoolArgument "load_pool_argument" LoadBytes, POOL, Trn1, Documented, Serial;
    0x7b Dequantize "dequantize" TensorDequantize, POOL, Trn2, Documented, Serial;
    0x7c LaneReduce "lane_reduce" LaneReduce, POOL, Trn1, Confirmed, across_partitions;
    0x7d LaneReduceBits "lane_reduce_bits" LaneReduce, POOL, Trn1, Documented, across_partitions;
    0x7e Iota "iota" Iota, POOL, Trn1, Confirmed, Serial;
    0x7f Dropout "dropout" Dropout, DVE, Trn1, Documented, Serial;
    0x82 TransposeBatchNormStats2 "transpose_batch_norm_stats2" Statistics,
        DVE, Trn1, Documented, Serial;
    0x83 TransposeReduce "transpose_reduce" Unary, DVE, Trn1, Documented, Serial;
    0x84 TransposeReduceBits "transpose_reduce_bits" Unary, DVE, Trn1, Documented, Serial;
    0x85 CustomCall "custom_call" CustomCall, POOL, Trn1, Documented, Serial;
    0x86 CustomArgument "custom_argument" CustomArgument, POOL, Trn1, Documented, custom_argument;
    0x87 TensorScalarPairs "tensor_scalar_pairs" TensorScalars, DVE, Trn1, Inferred, Serial;
    0x88 TensorScalarPairsBits "tensor_scalar_pairs_bits" TensorScalars,
        DVE, Trn1, Inferred, Serial;
    0x8a AddBf16 "add_bf16" TensorTensor, DVE, Trn1, Confirmed, PackedZip;
    0x8b MultiplyBf16 "multiply_bf16" TensorTensor, DVE, Trn1, Confirmed, PackedZip;
    0x8c ReduceAddBf16 "reduce_add_bf16" Unary, DVE, Trn1, Confirmed, Serial;
    0x8d ReduceMaxBf16 "reduce_max_bf16" Unary, DVE, Trn1, Confirmed, Serial;
    0x8e BatchNormLoad2 "batch_norm_load2" LoadState2, DVE, Trn1, Documented, Serial;
    0x8f SubtractBf16 "subtract_bf16" TensorTensor, DVE, Trn1, Confirmed, PackedZip;
    0x92 AffineSelect "affine_select" AffineSelect, POOL, Trn1, Confirmed, Serial;
    0x93 TransposeTensorScalar "transpose_tensor_scalar" TensorScalar, DVE, Trn1, Inferred, Serial;
    0x94 BatchNormSums2 "batch_norm_sums2" GradientSums2, DVE, Trn1, Documented, Zip;
    0x95 ConfigurePool "configure_pool" PoolConfig, POOL, Trn1, Documented, Serial;
    0x96 Sort "sort" Sort, POOL, Trn1, Inferred, sort;
    0x98 ScalarSelect "scalar_select" ScalarSelect, DVE, Trn1, Documented, Serial;
    0x99 CastPredicated "cast_predicated" TensorTensor, DVE, Trn1, Documented, Zip;
    0x9a TensorScalarReduce "tensor_scalar_reduce" TensorScalar, DVE, Trn1, Documented, Serial;
    0x9b ReadVectorAccumulator "read_vector_accumulator" ReadAccumulator,
        DVE, Trn1, Documented, Serial;
    0x9d ScalarTensorTensor "scalar_tensor_tensor" ScalarTensorTensor, DVE, Trn1, Documented, Zip;
    0x9e ScalarTensorTensorBits "scalar_tensor_tensor_bits" ScalarTensorTensor,
        DVE, Trn1, Documented, Zip;
    0x9f EngineNop "engine_nop" Empty, COMPUTE, Trn1, Inferred, Plain;
    0xa0 Semaphores "semaphores" Semaphores, ANY, Trn1, Confirmed, semaphores;
    0xa1 Halt "halt" Control, ANY, Trn1, Documented, Plain;
    0xa2 Drain "drain" Control, ANY, Trn1, Documented, Drain;
    0xa3 FlushInstructions "flush_instructions" Control, ANY, Trn1, Documented, Plain;
    0xa4 Nop "nop" Control, ANY, Trn1, Confirmed, Plain;
    0xa5 Write "write" DeviceWrite, ANY, Trn1, Documented, Plain;
    0xa6 Notify "notify" Control, ANY, Trn1, Documented, Plain;
    0xa7 Move "move" Move, ANY, Trn1, Confirmed, Plain;
    0xa8 Alu "alu" RegisterAlu, ANY, Trn1, Confirmed, Plain;
    0xa9 Branch "branch" Branch, ANY, Trn1, Documented, Jump;
    0xaa LoadMemory "load_memory" MemoryAccess, ANY, Trn1, Documented, Load;
    0xab StoreMemory "store_memory" MemoryAccess, ANY, Trn1, Documented, Store;
    0xb0 ClearSemaphores "clear_semaphores" ClearSemaphores, ANY, Trn1, Documented, clear;
    0xb1 SetOrdering "set_ordering" Ordering, ANY, Trn1, Confirmed, Plain;
    0xb2 MoveShape "move_shape" MoveShape, ANY, Trn1, Inferred, Plain;
    0xb3 PollSemaphores "poll_semaphores" PollSemaphores, ANY, Trn1, Inferred, Plain;
    0xb4 TestSemaphores "test_semaphores" TestSemaphores, ANY, Trn3, Inferred, Plain;
    0xb5 DeviceBranchHint "device_branch_hint" BranchHint, ANY, Trn1, Documented, Plain;
    0xb8 DeviceDma "device_dma" DirectDma, ANY, Trn1, Documented, Described;
    0xbb DeviceIndexedDma "device_indexed_dma" IndexedDma, ANY, Trn1, Documented, Described;
    0xbc RangeSelect "range_select" RangeSelect, DVE, Trn2, Documented, Serial;
    0xbd DeviceTransposeDma "device_transpose_dma" TransposeDma, ANY, Trn2, Documented, Described;
    0xbe SequenceBounds "sequence_bounds" SequenceBounds, POOL, Trn2, Inferred, Serial;
    0xbf CopyToCore "copy_to_core" CopyToCore, POOL, Trn2, Inferred, copy_to_core;
    0xc1 Trigger "trigger" Trigger, ANY, Trn1, Confirmed, trigger;
    0xc2 Rearm "rearm" Rearm, ANY, Trn1, Documented, Plain;
    0xc3 DmaBarrier "dma_barrier" DmaBarrier, ANY, Trn1, Documented, Drain;
    0xc4 IndirectDma "indirect_dma" IndirectDma, ANY, Trn1, Confirmed, indirect_dma;
    0xc6 LoadNamedTables "load_named_tables" LoadNamedTables, ACT, Trn1, Inferred, Compute::Tables;
    0xc7 AllReduce "all_reduce" AllReduce, ANY, Trn1, Documented, Exchange;
    0xc8 Collective "collective" Collective, ANY, Trn1, Confirmed, Exchange;
    0xca UpdateEmbedding "update_embedding" PseudoEmbeddingUpdate, POOL, Trn1, Documented, Serial;
    0xcb SendReceive "send_receive" SendReceive, ANY, Trn1, Documented, Exchange;
    0xcc Label "label" Label, ANY, Trn1, Confirmed, Nothing;
    0xcd Store "store" VariableAccess, ANY, Trn1, Documented, Store;
    0xce Load "load" VariableAccess, ANY, Trn1, Confirmed, Load;
    0xcf SwapQueues "swap_queues" SwapQueues, ANY, Trn1, Confirmed, swap_queues;
    0xd0 SetSeed "set_seed" SetSeed, ANY, Trn1, Documented, Plain;
    0xd1 FunctionBegin "function_begin" FunctionBegin, ANY, Trn1, Confirmed, function_begin;
    0xd2 FunctionReturn "function_return" Empty, ANY, Trn1, Confirmed, Return;
    0xd3 FunctionCall "function_call" FunctionCall, ANY, Trn1, Confirmed, Call;
    0xd4 Dma "dma" Dge, ANY, Trn1, Confirmed, Described;
    0xd5 EngineBarrier "engine_barrier" Empty, ANY, Trn1, Documented, EngineBarrier;
    0xd6 RangeCheck "range_check" RangeCheck, POOL, Trn1, Confirmed, Serial;
    0xd7 DecodeJpeg "decode_jpeg" JpegDecode, POOL, Trn2, Documented, Unknown;
    0xd8 CoreBarrier "core_barrier" CoreBarrier, ANY, Trn2, Confirmed, core_barrier;
    0xd9 Collective2 "collective2" Collective2, ANY, Trn1, Confirmed, Exchange;
    0xda DmaExtension "dma_extension" DgeExtension, ANY, Trn1, Confirmed, dma_extension;
    0xda CollectiveExtension "collective_extension" CollectiveExtension,
        ANY, Trn1, Confirmed, Nothing;
    0xdb CurrentRank "current_rank" CurrentRank, ANY, Trn1, Documented, Plain;
    0xdc GlobalRank "global_rank" GlobalRank, ANY, Trn1, Inferred, Plain;
    0xdd BranchHint "branch_hint" PseudoBranchHint, ANY, Trn1, Documented, Plain;
    0xde TensorDone "tensor_done" TensorDone, ANY, Trn1, Documented, Plain;
    0xdf Runtime "runtime" Runtime, ANY, Trn1, Inferred, runtime;
    0xe0 Compress "compress" Compress, DVE, Trn3, Inferred, Serial;
    0xe1 CompressTags "compress_tags" CompressTags, DVE, Trn3, Inferred, Serial;
    0xe2 RandomRange "random_range" RandomRange, DVE, Trn3, Inferred, Serial;
    0xe3 QuantizeMx "quantize_mx" QuantizeMx, DVE, Trn3, Inferred, FourWide;
    0xe4 LoadConversionTable "load_conversion_table" LoadConversionTable,
        PE_POOL, Trn2, Inferred, Serial;
    0xe5 Scan "scan" ScalarTensorTensor, DVE, Trn1, Documented, Recurrence;
    0xe6 TensorScalarCumulative "tensor_scalar_cumulative" TensorScalar,
        DVE, Trn1, Documented, Serial;
    0xe7 IndirectCopy "indirect_copy" IndirectCopy, POOL, Trn1, Documented, Serial;
    0xe8 FillPredicated "fill_predicated" PredicatedFill, DVE, Trn1, Confirmed, Serial;
    0xe9 ReadIndices "read_indices" Fill, DVE, Trn2, Inferred, Serial;
    0xea SelectReduce "select_reduce" ScalarTensorTensor, DVE, Trn1, Documented, Zip;
    0xf0 Extended "extended" Extended, POOL, Trn1, Inferred, Serial;
    0xf1 DeviceGatherTransposeDma "device_gather_transpose_dma" GatherTransposeDma,
        ANY, Trn2, Documented, Described;
    0xf2 Nonzero "nonzero" Nonzero, POOL, Trn2, Documented, Serial;
}

impl Op {
    pub fn opcode(&self) -> &'static Opcode {
        &OPCODES[self.row()]
    }

    /// An extension holds more operands for the slot before it, and has no header.
    pub fn is_extension(&self) -> bool {
        matches!(self, Op::DmaExtension(_) | Op::CollectiveExtension(_))
    }
}
