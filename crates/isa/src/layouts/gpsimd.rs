//! The kernels of the GPSIMD (Pool) engine.

use crate::field::{bits, both, high, low};
use crate::*;

layouts! {
    /// Each element is `base + partition * partition_step` plus its position in `ramp`.
    Iota {
        dst: Tile<4> = 44 => writes(dtype), dtype: Dtype = 33, partitions: u8 = 34, base: i32 = 12,
        ramp: Pattern<4> = 16, partition_step: i32 = 36,
    }
    /// Keeps `src` where the affine value passes `test`, and elsewhere writes the fp32 in `fill`.
    AffineSelect {
        dst: Tile<2> = 48 => writes(dst_type), dst_type: Dtype = high(13),
        src: Tile<2> = 36 => reads(src_type), src_type: Dtype = low(13), partitions: u8 = 12,
        base: i32 = 16, ramp: Pattern<4> = 20, partition_step: i32 = 60, test: AffineTest = 14,
        fill: Register = 15,
    }
    LaneReduce {
        op: LaneReduceOp = 35, dst: Tile<4> = 44 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<4> = 12 => reads(src_type), src_type: Dtype = 32, partitions: u8 = 34,
        axis: LaneReduceAxis = 36, scale: Word = 40,
    }
    /// Loads the entries whose index, without the bits of `mask`, is `first_index`.
    LoadTable {
        src: Tile<4> = 12 => reads(dtype), dtype: Dtype = 32, partitions: u8 = 34,
        first_index: u32 = 40, mask: u32 = 44,
    }
    Gather {
        dst: Tile<4> = 44 => writes(dst_type), dst_type: Dtype = 33,
        indices: Tile<4> = 12 => reads(index_type), index_type: Dtype = 32, partitions: u8 = 34,
        on_miss: IndexMiss = 36, value: Word = 40, free_table: bool = 37,
    }
    IndirectCopy {
        dst: Tile<4> = 44 => writes(dst_type), dst_type: Dtype = 33, indices: Address = 12,
        src: Address = 16, count: u16 = 20, src_type: Dtype = 32, partitions: u8 = 34,
        src_run: u8 = 35, dst_run: u8 = 36, src_size: u16 = 38, dst_size: u16 = 40,
    }
    /// A tensor-scalar operation on 64-bit integers.
    AddressArithmetic {
        dst: Tile<2> = 52 => writes(dst_type), dst_type: Dtype = high(41),
        src: Tile<2> = 12 => reads(src_type), src_type: Dtype = low(41), partitions: u8 = 46,
        op0: AluOp = 44, scalar0: Scalar<i64> = both(24, 42) => fetches,
        scalar0_type: Dtype = low(40), op1: AluOp = 45,
        scalar1: Scalar<i64> = both(32, 43) => fetches, scalar1_type: Dtype = high(40),
        reverse: Reverse = 47,
    }
    /// Tests that every address in `src` lies within `size` bytes from `base`.
    RangeCheck {
        dst: Tile<2> = 52 => ignores, dst_type: Dtype = high(41),
        src: Tile<2> = 12 => reads(src_type), src_type: Dtype = low(41), partitions: u8 = 46,
        base: Scalar<i64> = both(24, 42) => fetches, base_type: Dtype = low(40),
        size: Scalar<i64> = both(32, 43) => fetches, size_type: Dtype = high(40), label: u32 = 48,
    }
    TopK {
        values: Tile<1> = 40 => writes(dtype), indices: Tile<1> = 48 => writes(Dtype::U32),
        src: Tile<3> = 24 => reads(dtype), dtype: Dtype = 12, partitions: u8 = 13, k: u32 = 16,
        n: u32 = 20,
    }
    Nonzero {
        dst: Tile<3> = 44 => writes(dst_type), dst_type: Dtype = 14,
        src: Tile<3> = 16 => reads(src_type), src_type: Dtype = 13, partitions: u8 = 12,
        index_offset: Scalar = both(32, 15) => fetches, padding: Scalar = both(40, 36) => fetches,
    }
    TensorDequantize {
        dst: Tile<3> = 44 => writes(dst_type), dst_type: Dtype = 33,
        src: Tile<3> = 12 => reads(src_type), src_type: Dtype = 32, partitions: u8 = 34,
        format: Dequantize = 35, group_size: u8 = 36,
    }
    EmbeddingUpdate {
        op: EmbeddingOp = 31, indices: Tile<1> = 16 => reads(index_type), index_type: Dtype = 13,
        src: Tile<2> = 32 => reads(src_type), src_type: Dtype = 12,
        descriptors: Tile<1> = 44 => writes(descriptor_type), descriptor_type: Dtype = 14,
        partitions: u8 = 15, entry_elements: u16 = 24, entry_stride: u16 = 26,
        entry_stride_high: u16 = 56, length: u16 = 28, ring: u8 = 30, table_offset: u32 = 52,
    }
    PseudoEmbeddingUpdate {
        op: EmbeddingOp = 13, indices: Tile<1> = 16 => reads(Dtype::U32),
        src: Tile<2> = 24 => reads(src_type), src_type: Dtype = 12,
        descriptors: Tile<1> = 36 => writes(Dtype::U32), table: u32 = 44, entry_elements: u16 = 48,
        entry_stride: u16 = 50, entry_stride_high: u16 = 60, length: u16 = 52,
        entries: Address = 56,
    }
    CustomCall {
        function: u8 = 14, arguments: u8 = 15, payloads: u16 = 12, has_scratch: bool = 16,
        scratch: Address = 20, scratch_bytes: u32 = 24, scratch_partitions: u8 = 28,
    }
    /// For an array, the four bytes from `location` hold the number of tensors. `storage` is an
    /// address and sizes.
    CustomArgument {
        kind: ArgumentKind = 15, location: u8 = 16, shape_kind: u8 = 17, dtype: u8 = 18,
        count_high: u8 = 19, shape: [u16; 8] = 24, storage: [u32; 4] = 40,
    }
    PoolConfig {
        action: LibraryAction = 12, cores: u8 = 13, address: u64 = 16, library: u32 = 24,
        bytes: u32 = 28,
    }
    JpegDecode { semaphore: u32 = 12, jpeg: u32 = 16, rgb: u32 = 20 }
    /// Writes pairs of a value and its index. A `test` of `lt` sorts upwards, and `gt` downwards.
    Sort {
        test: AluOp = 15, dst: Tile<2> = 24 => writes(dst_type), dst_type: Dtype = high(14),
        src: Tile<1> = 16 => reads(src_type), src_type: Dtype = low(14), partitions: u8 = 12,
        index_offset: Scalar = both(36, 13) => fetches, stable: bool = 40,
    }
    SequenceBounds {
        dst: Tile<3> = 32 => writes(dst_type), dst_type: Dtype = 15,
        src: Tile<3> = 16 => reads(src_type), src_type: Dtype = 14, partitions: u8 = 12,
    }
    /// The loaded library gives `function` and `operands` their meaning. A port is 16 partitions; 0
    /// stands for 8.
    Extended {
        function: u8 = 12, reads: bool = bits(13, 0, 1), writes: bool = bits(13, 2, 1),
        ports: u8 = bits(13, 3, 3), operands: [u16; 25] = 14,
    }
}
