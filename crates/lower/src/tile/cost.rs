//! Rough times in nanoseconds, from the vendor's architecture guides. They only rank choices.

use opentrn_backend::ir::Chip;

pub type Cost = u64;

/// Transfers overlap, so each is charged only part of its latency.
const DMA_START: Cost = 400;
const DESCRIPTOR: Cost = 3;
/// Bytes a nanosecond, for each of the 16 engines that serve 8 partitions apiece.
const DMA_ENGINE_RATE: usize = 20;
const INSTRUCTION_START: Cost = 100;

/// One transfer of `runs` runs in each partition.
pub fn dma(partitions: usize, runs: usize, run_bytes: usize) -> Cost {
    DMA_START
        + (partitions * runs) as Cost * DESCRIPTOR
        + (partitions.min(8) * runs * run_bytes / DMA_ENGINE_RATE) as Cost
}

/// One instruction of the vector or activation engine, by the elements in each partition.
pub fn vector(elements: usize) -> Cost {
    INSTRUCTION_START + elements as Cost
}

/// One block of `partitions` partitions through the tensor engine, and back from PSUM.
pub fn transpose(chip: &Chip, partitions: usize, width: i64) -> Cost {
    vector(partitions) * if chip.transpose_mode { 1 } else { width as Cost }
}

pub fn lane_reduce(partitions: usize, elements: usize) -> Cost {
    vector(partitions * elements)
}
