//! DMA. Steps and run lengths are in bytes, and a run length of 0 stands for 65,536.

use crate::field::{bits, high, low};
use crate::*;

layouts! {
    /// Starts a block of descriptors from the NEFF's manifests.
    Trigger { queue: Name<32> = 12, block: u32 = 48, raw_count: u32 = 44 }
    Rearm { queue: Name<32> = 12 }
    DmaBarrier { metadata: u32 = 12 }
    SwapQueues { queue: Name<32> = 12, no_rearm: bool = 59, reset_semaphores: u32 = 60 }
    /// A transfer that the instruction itself describes. Completion adds `increment` to
    /// `semaphore`.
    Dge {
        kind: DgeKind = 15, dst: DmaAddress = 40, dst_run: u16 = 60,
        dst_loops: Pattern<2, i32> = 48, dst_type: Dtype = 63, dst_bound: BoundCheck = 39,
        src: DmaAddress = 16, src_run: u16 = 36, src_loops: Pattern<2, i32> = 24,
        src_type: Dtype = 62, src_bound: BoundCheck = 38, semaphore: u8 = 13, increment: u8 = 14,
        priority: u8 = bits(12, 0, 3), config: u8 = bits(12, 3, 5),
    }
    /// More operands for the `dma` in the slot before.
    DgeExtension {
        mode: Indirection = bits(1, 0, 2), index_error: bool = bits(1, 2, 1),
        repeated_indices: bool = bits(1, 3, 1), gather_dim: u8 = bits(1, 4, 2),
        scatter_dim: u8 = bits(1, 6, 2), index_partitions: u8 = 2, compute: DgeCompute = 3,
        src_indices: Address = 4, dst_indices: Address = 8, src_size: u32 = 12,
        src_size_high: u32 = 56, dst_size: u32 = 16, dst_size_high: u32 = 60,
        tile_row_step: i32 = 20, tile_rows: u8 = 24, tile_columns: u8 = 25,
    }
    /// Moves one run for each 64-bit device address in `addresses`, to or from variable `var`.
    IndirectDma {
        mode: Indirection = 60, addresses: Address = 12, address_loops: Pattern<2, i32, u32> = 16,
        var: u16 = 56, offset: u32 = 32, run: u32 = 52, loops: Pattern<2, i32, u32> = 36,
        /// The count that the queue's semaphore has on completion.
        done_count: u16 = 58,
        done_count_high: u16 = 62,
    }
    DirectDma {
        compute: DgeCompute = 15, dst: DmaAddress = 40, dst_run: u16 = 60,
        dst_loops: Pattern<2, i32> = 48, dst_type: Dtype = 63, dst_bound: BoundCheck = 39,
        src: DmaAddress = 16, src_run: u16 = 36, src_loops: Pattern<2, i32> = 24,
        src_type: Dtype = 62, src_bound: BoundCheck = 38, semaphore: u8 = 13, increment: u8 = 14,
        config: u8 = 12,
    }
    IndexedDma {
        mode: Indirection = bits(15, 0, 2), compute: DgeCompute = 60, dst: DmaAddress = 32,
        dst_run: u16 = 46, dst_loops: Pattern<1, i32> = 40, dst_type: Dtype = 57,
        dst_indices: Address = 52, dst_bound: BoundCheck = 59, src: DmaAddress = 16,
        src_run: u16 = 30, src_loops: Pattern<1, i32> = 24, src_type: Dtype = 56,
        src_indices: Address = 48, src_bound: BoundCheck = 58, index_partitions: u8 = 14,
        index_error: bool = bits(15, 2, 1), repeated_indices: bool = bits(15, 3, 1),
        gather_dim: u8 = bits(15, 4, 2), scatter_dim: u8 = bits(15, 6, 2), semaphore: u8 = 12,
        increment: u8 = 13, config: u8 = 61,
    }
    TransposeDma {
        dst: DmaAddress = 40, dst_loops: Pattern<2, i32> = 48, dst_type: Dtype = 15,
        dst_bound: BoundCheck = 13, src: DmaAddress = 16, src_loops: Pattern<2, i32> = 24,
        src_type: Dtype = 14, src_bound: BoundCheck = 12, tile_row_step: i32 = 36,
        tile_rows: u8 = 60, tile_columns: u8 = 61, semaphore: u8 = 62, config: u8 = 63,
    }
    GatherTransposeDma {
        dst: DmaAddress = 40, dst_step: i32 = 52, dst_counts: [u16; 2] = 56,
        dst_type: Dtype = high(62), dst_bound: BoundCheck = 51, src: DmaAddress = 16,
        src_loops: Pattern<2, i32> = 24, src_type: Dtype = low(62), src_bound: BoundCheck = 15,
        run: u16 = 60, indices: Address = 36, index_partitions: u8 = 14,
        gather_dim: u8 = bits(63, 0, 2), semaphore: u8 = 12, config: u8 = 13,
    }
}
