//! Times in nanoseconds, from the table that the timing model uses. They only rank choices.

use opentrn_backend::ir::Chip;
use opentrn_isa::cost::TransferWork;

pub type Cost = u64;

/// Transfers overlap, so each is charged only this share of its latency.
const EXPOSED_LATENCY: f64 = 0.25;

#[derive(Clone, Copy)]
pub struct Prices(pub &'static Chip);

impl Prices {
    /// One transfer of `runs` runs in each partition.
    pub fn dma(self, partitions: usize, runs: usize, run_bytes: usize) -> Cost {
        let costs = self.0.costs();
        let runs = (partitions * runs) as u64;
        let work = TransferWork {
            bytes: runs * run_bytes as u64,
            runs,
            engines: partitions as u32,
            ..Default::default()
        };
        let latency = costs.trigger_start_ns + costs.transfer_latency(&work);
        (costs.trigger_ns
            + EXPOSED_LATENCY * latency
            + costs.transfer(&work).max(costs.least_transfer())) as Cost
    }

    /// One instruction of the vector or activation engine, by the elements in each partition.
    pub fn vector(self, elements: usize) -> Cost {
        let costs = self.0.costs();
        (costs.dve_overhead_ns + elements as f64 / costs.dve_ghz) as Cost
    }

    /// One block of `partitions` partitions through the tensor engine, and back from PSUM.
    pub fn transpose(self, partitions: usize, width: i64) -> Cost {
        self.vector(partitions)
            * if self.0.transpose_mode {
                1
            } else {
                width as Cost
            }
    }
}
