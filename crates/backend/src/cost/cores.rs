//! Prices for the choice of how two cores share a step, and of what runs beside a collective.

use opentrn_isa::PerfMode;
use opentrn_isa::cost::{Compute, MatmulWork, Walk, WeightsWork};

use super::parts::Part;
use super::{Nanoseconds, Price, Prices};
use crate::ir::*;

impl Prices {
    /// The Tensor Engine's time for `[stationary, moving, depth]` elements of so many bytes.
    pub fn product(self, [stationary, moving, depth]: [usize; 3], bytes: usize) -> Nanoseconds {
        let banks = moving.div_ceil(Chip::PSUM_BANK_BYTES as usize / 4);
        let walk = Walk {
            element_bytes: bytes as u8,
            step: 1,
            psum: false,
        };
        let weights = Compute::Weights(WeightsWork {
            columns: stationary.min(Chip::PARTITIONS) as u8,
            walk,
            in_bands: false,
        });
        let matmul = Compute::Matmul(MatmulWork {
            columns: moving.div_ceil(banks) as u32,
            walk,
            tiles: u16::MAX,
            perf: PerfMode::None,
            transposes: false,
            flops: 0.0,
        });
        let mut price = Price::default();
        for work in [weights, matmul] {
            price.add(&Part::Compute(work), Engine::Pe, self.0.costs());
        }
        // An fp32 product takes two matmuls.
        let passes = bytes.div_ceil(2);
        let tiles = [stationary, depth].map(|size| size.div_ceil(Chip::PARTITIONS));
        (price.engine * (tiles[0] * tiles[1] * banks * passes) as f64) as Nanoseconds
    }

    /// A collective whose larger side has so many bytes. Only `profile` knows where the ranks lie,
    /// so a group of unknown size counts as spanning chips.
    pub fn collective(self, kind: CollectiveKind, ranks: &[Vec<u32>], bytes: u64) -> Nanoseconds {
        let chip = self.0;
        let costs = chip.costs();
        let on_a_chip = chip.cores / chip.max_cores;
        let size = ranks.first().map_or(usize::MAX, Vec::len).max(2);
        let rate = match size <= on_a_chip {
            true => costs.dma_bytes_per_ns * f64::from(Chip::DMA_ENGINES),
            false => chip.link_bytes_per_ns / on_a_chip as f64,
        };
        // An all-reduce is a reduce-scatter and then an all-gather.
        let phases = if kind == CollectiveKind::AllReduce {
            2.0
        } else {
            1.0
        };
        let sent = bytes as f64 * (1.0 - 1.0 / size as f64);
        (phases * (2.0 * costs.collective_hop_ns + sent / rate)) as Nanoseconds
    }

    /// From one core's start of a short store, past a barrier, to the end of the other's load.
    pub fn meeting(self) -> Nanoseconds {
        let costs = self.0.costs();
        let transfer = costs.trigger_ns + costs.trigger_start_ns + costs.dma_finish_ns;
        let barrier = costs.control(opentrn_isa::cost::Control::CoreBarrier(0));
        (2.0 * transfer + barrier + costs.hbm_read_ns) as Nanoseconds
    }
}
