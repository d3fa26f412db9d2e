//! The tensor and activation engines.

use crate::field::{At, bits, both, high, low};
use crate::*;

layouts! {
    /// `src` walks the columns from last to first. The groups are masks of 32-wide bands of the
    /// array.
    LoadWeights {
        src: Tile<3> = 16 => reads(dtype), dtype: Dtype = 32, part: Fp32Part = 33,
        transpose: bool = 34, perf: PerfMode = 35, quant_offset: u16 = 36, rows: u8 = 38,
        columns: u8 = 39, row_groups: u8 = 44, column_groups: u8 = 45, bus: u8 = 46,
        /// From trn3: another spelling of `transpose`.
        transpose_flag: bool = bits(47, 0, 1),
        /// From trn3: `src` walks the columns from first to last.
        forward: bool = bits(47, 5, 1),
        background: bool = 12,
    }
    Matmul {
        dst: Tile<3> = 48 => sums(dst_type), src: Tile<3> = 16 => reads(dtype), dtype: Dtype = 32,
        part: Fp32Part = 33,
        /// A copy of the load's flag, which is the one that counts.
        transpose: bool = 34,
        perf: PerfMode = 35, quant_offset: u16 = 36, rows: u8 = 38, columns: u8 = 39,
        /// Marks the destination's PSUM bank as unwritten.
        begin: bool = bits(43, 0, 1),
        end: bool = bits(43, 1, 1),
        /// Begins a group that adds to what PSUM already holds.
        begin_adding: bool = bits(43, 2, 1),
        row_groups: u8 = 44, column_groups: u8 = 45, bus: u8 = 46, zero_banks: ZeroRegion = 47,
        /// From trn3. Without it, the results are fp32.
        dst_type: Dtype = 40,
        add_flag: bool = bits(42, 4, 1), transpose_flag: bool = bits(42, 5, 1),
    }
    LoadTags {
        src: Tile<3> = 16 => reads(dtype), dtype: Dtype = 32, force_tags: u8 = 33, rows: u8 = 38,
        columns: u8 = 39, row_groups: u8 = 44, column_groups: u8 = 45, physical_rows: bool = 46,
    }
    SparseMatmul {
        dst: Tile<3> = 48 => sums(dst_type), src: Tile<4> = 12 => reads(dtype), dtype: Dtype = 32,
        part: Fp32Part = 33, dst_type: Dtype = 34, perf: PerfMode = 35, rows: u8 = 38,
        columns: u8 = 39, flags: u8 = 43, row_groups: u8 = 44, column_groups: u8 = 45,
        physical_rows: bool = 46, zero_banks: ZeroRegion = 47,
    }
    /// `dst = function(src * scale + bias)`; `function` is an id in the loaded table set.
    Activate {
        dst: Tile<3> = 48 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<3> = 16 => reads(src_type), src_type: Dtype = low(32), partitions: u8 = 34,
        function: u8 = 35, scale: Scalar = both(36, 13) => fetches,
        bias: Scalar = At { inverted: true, ..both(40, 15) } => fetches,
        bias_type: Dtype = high(32), parameter: Scalar = both(44, 12) => fetches,
        accumulate: Accumulate = 14,
    }
    ActivateQuantize {
        dst: Tile<3> = 48 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<3> = 16 => reads(src_type), src_type: Dtype = low(32), partitions: u8 = 34,
        function: u8 = 35, dequant_scale: Word = 36, bias: Address = 40,
        bias_type: Dtype = high(32), quant_scale: Word = 12, quant_zero: Word = 44,
    }
    ReadAccumulator {
        dst: Tile<1> = 44 => writes(dtype), dtype: Dtype = 32, partitions: u8 = 34, count: u32 = 28,
        negate: bool = 33,
    }
    LoadNamedTables { set: Name<32> = 12 }
    /// Loads or saves the seeds with which PSUM rounds stochastically.
    RoundingSeeds {
        action: SeedAction = 33, dst: Tile<2> = 36 => writes(Dtype::U32),
        src: Tile<2> = 12 => reads(Dtype::U32), identity: Tile<1> = 24 => reads(identity_type),
        identity_type: Dtype = 32, rows: u8 = 34, columns: u8 = 35,
    }
    /// An MX operand is `count` values, four to an element, walked with a `step` of 1 or -1, and
    /// their `scales`.
    LoadWeightsMx {
        src: Address = 16 => reads_packed(count, step, dtype), count: u16 = 24, step: i8 = 26,
        scales: Address = 20, scale_partition: u8 = 27, dtype: Dtype = 32, rows: u8 = 38,
        columns: u8 = 39, row_groups: u8 = 44, column_groups: u8 = 45,
    }
    MatmulMx {
        dst: Tile<3> = 48 => sums(dst_type), dst_type: Dtype = 40,
        src: Address = 16 => reads_packed(count, step, dtype), count: u16 = 24, step: i8 = 26,
        scales: Address = 20, scale_partition: u8 = 27, dtype: Dtype = 32, rows: u8 = 38,
        columns: u8 = 39, begin: bool = bits(43, 0, 1), end: bool = bits(43, 1, 1),
        begin_adding: bool = bits(43, 2, 1), row_groups: u8 = 44, column_groups: u8 = 45,
        zero_banks: ZeroRegion = 47,
    }
    /// The table that widens 4-bit inputs. With a `cptc` `table_type`, it sets up GPSIMD's
    /// decompression instead.
    LoadConversionTable {
        src: Tile<2> = 16 => reads(dtype), dtype: Dtype = 32, table_type: Dtype = 47, rows: u8 = 38,
        columns: u8 = 39, row_groups: u8 = 44, column_groups: u8 = 45, multipliers: [u16; 2] = 40,
        block_size: u8 = 46,
    }
    /// `dst = function((src op0 scalar0) op1 scalar1)`, which `reduce_op` folds into the
    /// accumulator.
    Activate2 {
        dst: Tile<2> = 48 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<2> = 12 => reads(src_type), src_type: Dtype = 32, partitions: u8 = 34,
        function: u8 = 35, op0: AluOp = 29, scalar0: Scalar = both(36, 25) => fetches,
        op1: AluOp = 30, scalar1: Scalar = both(40, 27) => fetches,
        parameter: Scalar = both(44, 24) => fetches, scalar_type: Dtype = 28, reverse: Reverse = 60,
        accumulate: Accumulate = 26, reduce_op: AluOp = 31,
    }
}
