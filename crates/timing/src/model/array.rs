//! The Tensor Engine's array. The next weights load while a matmul runs, and matmuls on different
//! 32 by 32 tiles overlap, so it keeps its own account of what is taken.

use opentrn_isa::cost::{Compute, Costs, MatmulWork, Throttle, Time};

use crate::ids::EventId;
use crate::timeline::Moment;

const TILES: usize = 16;

#[derive(Default)]
pub(super) struct Array {
    /// When the latest weights are in place.
    pub loaded: Moment,
    /// When each tile can take its next matmul.
    free: [Moment; TILES],
    /// When the latest matmul leaves room for one on other tiles.
    issued: Moment,
    throttle: Throttle,
}

fn each_of(tiles: u16) -> impl Iterator<Item = usize> {
    (0..TILES).filter(move |tile| tiles >> tile & 1 == 1)
}

impl Array {
    pub fn free_for(&self, work: &Compute) -> Moment {
        match work {
            Compute::Weights(_) => self.loaded,
            Compute::Matmul(matmul) => each_of(matmul.tiles)
                .map(|tile| self.free[tile])
                .fold(self.issued, Moment::or_later),
            Compute::Tables | Compute::Vector(_) => Moment::default(),
        }
    }

    pub fn multiply(
        &mut self,
        start: f64,
        event: EventId,
        work: &MatmulWork,
        costs: &Costs,
    ) -> Time {
        let time = self.throttle.multiply(start, work, costs);
        for tile in each_of(work.tiles) {
            self.free[tile] = Moment::after(event, start + time.busy);
        }
        self.issued = Moment::after(event, start + costs.least_matmul());
        time
    }
}
