//! Element-wise work, reductions and searches.

use crate::field::{At, bits, both, high, low};
use crate::*;

layouts! {
    TensorTensor {
        op: AluOp = 14, dst: Tile<3> = 48 => writes(dst_type), dst_type: Dtype = 13,
        src0: Tile<3> = 16 => reads(src0_type), src0_type: Dtype = low(12),
        src1: Tile<3> = 32 => reads(src1_type), src1_type: Dtype = high(12), partitions: u8 = 15,
    }
    /// `dst = (src op0 scalar0) op1 scalar1`
    TensorScalar {
        dst: Tile<3> = 48 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<3> = 16 => reads(src_type), src_type: Dtype = 32, partitions: u8 = 34,
        op0: AluOp = 36, scalar0: Scalar = both(40, 35) => fetches, op1: AluOp = 37,
        scalar1: Scalar = both(44, 39) => fetches, reverse: Reverse = 38,
        accumulate: Accumulate = 12,
    }
    /// `dst = (src0 op0 scalar) op1 src1`
    ScalarTensorTensor {
        dst: Tile<2> = 48 => writes(dst_type), dst_type: Dtype = 41,
        src0: Tile<2> = 12 => reads(src0_type), src0_type: Dtype = low(40),
        src1: Tile<2> = 24 => reads(src1_type), src1_type: Dtype = high(40), partitions: u8 = 42,
        op0: AluOp = 36, scalar: Scalar = both(60, 39) => fetches, scalar_type: Dtype = 43,
        op1: AluOp = 37, reverse: Reverse = 38, accumulate: Accumulate = 44,
    }
    /// Copies, casts, reductions and moves between partitions.
    Unary {
        op: AluOp = 36, dst: Tile<4> = 44 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<4> = 12 => reads(src_type), src_type: Dtype = 32, partitions: u8 = 34,
        dims: ReduceDims = 37, negate: bool = 35, masked: bool = 38,
    }
    Pool {
        function: PoolFunction = 36, dst: Tile<4> = 44 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<4> = 12 => reads(src_type), src_type: Dtype = 32, partitions: u8 = 34,
        dims: ReduceDims = 37, scale: Word = 40,
    }
    /// `count` repeats the number of elements in `dst`.
    Fill {
        dst: Tile<4> = 44 => writes(dtype), dtype: Dtype = 32, partitions: u8 = 34,
        value: Word = 40, count: u32 = 28, parallel: bool = 36,
    }
    /// Writes `value` where the predicate is not zero, or with `reverse` where it is.
    PredicatedFill {
        dst: Tile<3> = 48 => writes(dst_type), dst_type: Dtype = 42,
        predicate: Tile<3> = 16 => reads(predicate_type), predicate_type: Dtype = 32,
        partitions: u8 = 34, value: Scalar = both(44, 43) => fetches, value_type: Dtype = 41,
        reverse: bool = 33,
    }
    ScalarSelect {
        dst: Tile<3> = 48 => writes(dtype), src: Tile<3> = 16 => reads(dtype), dtype: Dtype = 34,
        partitions: u8 = 33, other: Scalar = both(40, 38) => fetches,
        predicate: Scalar = both(44, 39) => fetches, predicate_type: Dtype = 35, reverse: bool = 32,
    }
    RangeSelect {
        dst: Tile<2> = 48 => writes(dst_type), dst_type: Dtype = high(13),
        src: Tile<2> = 24 => reads(src_type), src_type: Dtype = low(13), partitions: u8 = 12,
        base: Scalar = both(16, 60) => fetches, test0: AluOp = 36,
        bound0: Scalar = both(40, 38) => fetches, test1: AluOp = 37,
        bound1: Scalar = both(44, 39) => fetches, fill: Word = 20, accumulate: Accumulate = 14,
        reduce_op: AluOp = 15,
    }
    /// A few results from each partition's stream.
    Statistics {
        dst: Tile<2> = 48 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<4> = 12 => reads(src_type), src_type: Dtype = 32, partitions: u8 = 34,
        even_count: Word = 40, odd_count: Word = 44,
    }
    /// Fills the engine's per-partition state for a later instruction.
    LoadState {
        src: Tile<2> = 16 => reads(dtype), dtype: Dtype = 32, partitions: u8 = 34,
        mean: Scalar = both(44, 48) => fetches, count: Word = 28,
    }
    LoadState2 {
        src: Tile<2> = 12 => reads(dtype), dtype: Dtype = 32, partitions: u8 = 34,
        scalar0: Scalar = both(40, 48) => fetches, scalar1: Scalar = both(44, 49) => fetches,
        scalar_type: Dtype = 33, count: Word = 28,
    }
    GradientSums {
        dst: Tile<1> = 48 => writes(dst_type), dst_type: Dtype = 62,
        src0: Tile<3> = 16 => reads(src0_type), src0_type: Dtype = low(60),
        src1: Tile<3> = 32 => reads(src1_type), src1_type: Dtype = high(60), partitions: u8 = 63,
        scalar0: Address = 12, scalar1: Address = 56, scalar_type: Dtype = 61,
    }
    GradientSums2 {
        dst: Tile<1> = 48 => writes(dst_type), dst_type: Dtype = high(61),
        src0: Tile<3> = 16 => reads(src0_type), src0_type: Dtype = low(60),
        src1: Tile<3> = 32 => reads(src1_type), src1_type: Dtype = high(60), partitions: u8 = 63,
        scalar0: Scalar = At { byte: 12, second: 62, ..low(0) } => fetches,
        scalar1: Scalar = At { byte: 56, second: 62, ..high(0) } => fetches,
        scalar_type: Dtype = low(61),
    }
    MatchReplace {
        dst: Tile<4> = 44 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<4> = 12 => reads(src_type), src_type: Dtype = 32, partitions: u8 = 34,
        value: Word = 40,
    }
    LoadBytes { bytes: [u8; 32] = 32, offset: u16 = 12, pointer_select: u8 = 14 }
    Dropout {
        dst: Tile<3> = 48 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<3> = 16 => reads(src_type), src_type: Dtype = 32, partitions: u8 = 34,
        threshold: Scalar = both(44, 35) => fetches, threshold_type: Dtype = 36,
        keep_rate: bool = 43,
    }
    RandomOut {
        dst: Tile<4> = 44 => writes(dtype), dtype: Dtype = 32, partitions: u8 = 34,
        algorithm: RandomAlgorithm = 12, steps: u8 = 13, output: RandomOutput = 14,
        generator: RandomGenerator = 15, parameters: [Word; 4] = 16,
    }
    RandomSeed {
        src: Tile<1> = 16 => reads(dtype), dtype: Dtype = 15, partitions: u8 = 13,
        algorithm: RandomAlgorithm = 12, source: SeedSource = 14, generator: RandomGenerator = 24,
        state: [u32; 8] = 32,
    }
    RegisterLoad {
        src: Tile<4> = 12 => reads(dtype), dtype: Dtype = 32, partitions: u8 = 34,
        parallel: bool = 36,
    }
    RegisterShuffle { first: u8 = 12, selectors: [u8; 32] = 16 }
    /// Each step of the outermost loop takes the next scalar, or pair of scalars, that
    /// `load_scalars` loaded.
    TensorScalars {
        op: AluOp = 36, dst: Tile<4> = 44 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<4> = 12 => reads(src_type), src_type: Dtype = 32, partitions: u8 = 34,
        dims: ReduceDims = 37, reverse: Reverse = 38,
    }
    RandomRange {
        dst: Tile<3> = 48 => writes(dtype), dtype: Dtype = 32, partitions: u8 = 34,
        algorithm: RandomAlgorithm = 12, output: RandomOutput = 14,
        min: Scalar = both(40, 38) => fetches, max: Scalar = both(44, 39) => fetches,
    }
    /// Keeps four elements of each group. An element of `pair_type` holds one of them and its
    /// position.
    Compress {
        keep: CompressOrder = 36, dst: Tile<3> = 48 => writes(dst_type), dst_type: Dtype = 32,
        pair_type: Dtype = 33, src: Tile<3> = 16 => reads(src_type), src_type: Dtype = 12,
        partitions: u8 = 34, dims: ReduceDims = 37, transpose: bool = 13,
    }
    /// As [`Compress`], with the positions in `tags`.
    CompressTags {
        keep: CompressOrder = 36, dst: Tile<2> = 40 => writes(dst_type), dst_type: Dtype = 32,
        tags: Tile<2> = 52 => writes(tag_type), tag_type: Dtype = 33, packed_tags: bool = 14,
        src: Tile<2> = 20 => reads(src_type), src_type: Dtype = 12, partitions: u8 = 34,
        dims: ReduceDims = 37, transpose: bool = 13,
    }
    /// Writes an MX operand, as [`LoadWeightsMx`](super::LoadWeightsMx) reads it.
    QuantizeMx {
        dst: Address = 48 => writes_packed(count, step, dst_type), count: u16 = 56, step: i8 = 58,
        scales: Address = 52, scale_partition: u8 = 59, dst_type: Dtype = 35,
        src: Tile<3> = 16 => reads(src_type), src_type: Dtype = 34, partitions: u8 = 33,
        /// Shares the header's length byte.
        saturate: bool = bits(1, 0, 1),
    }
}
