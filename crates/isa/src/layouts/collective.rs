//! Communication between ranks.

use crate::*;

layouts! {
    AllReduce { op: AluOp = 12, dtype: Dtype = 13, dst: u32 = 20, src: u32 = 16, count: u64 = 24 }
    Collective {
        kind: CollectiveKind = 32, op: AluOp = 12, dtype: Dtype = 13, group: u16 = 14,
        dst: u32 = 20, dst_offset: u64 = 56, src: u32 = 16, src_offset: u64 = 48, count: u64 = 24,
    }
    Collective2 {
        kind: CollectiveKind = 14, op: AluOp = 12, dtype: Dtype = 13, dimension: u8 = 15,
        src0: DmaAddress = 16, src0_loops: Pattern<2, i32, u32> = 24, src1: DmaAddress = 40,
        src1_loops: Pattern<2, i32, u32> = 48,
    }
    /// More operands for the `collective2` in the slot before.
    CollectiveExtension {
        dst: DmaAddress = 8, dst_loops: Pattern<2, i32, u32> = 16, chaining: Chaining = 1,
        group: u16 = 2, channel: u16 = 4, stream: u16 = 6, buffer: Address = 32,
        buffer_bytes: u32 = 36, buffer_partitions: u8 = 40, config: u8 = 41,
        unique_tensors: u8 = 42, permute_chain: bool = 43, src1_mask: u8 = 44, cross_sbuf: u8 = 45,
    }
    SendReceive {
        send: bool = 24, peer: u64 = 16, var: u32 = 12, offset: u64 = 48, bytes: u64 = 56,
    }
    CurrentRank {
        dst: Register = 18, group: u16 = 12, channel: u16 = 14, iteration: u16 = 16,
        stream: u16 = 20,
    }
    GlobalRank { dst: Register = 23, unknown: u32 = 12 }
    /// Copies to the SBUF of the other core in a group of `cores`.
    CopyToCore {
        dst: Tile<3> = 48 => writes(dst_type), dst_type: Dtype = 13,
        src: Tile<3> = 16 => reads(src_type), src_type: Dtype = 12, partitions: u8 = 33,
        cores: CoreGroup = 32,
    }
}
