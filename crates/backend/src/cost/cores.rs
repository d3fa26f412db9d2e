//! Prices for the choice of how two cores share a step.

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

    /// From one core's start of a short store, past a barrier, to the end of the other's load.
    pub fn meeting(self) -> Nanoseconds {
        let costs = self.0.costs();
        let transfer = costs.trigger_ns + costs.trigger_start_ns + costs.dma_finish_ns;
        let barrier = costs.control(opentrn_isa::cost::Control::CoreBarrier(0));
        (2.0 * transfer + barrier + costs.hbm_read_ns) as Nanoseconds
    }
}
