//! What the chip holds between two instructions. Semaphores, registers and each engine's position
//! are with the [`crate::schedule`] that moves them.
//!
//! Nothing here knows of threads, caches or observers, which are the [`crate::host`]'s.

use opentrn_isa::Chip;

use crate::execute::Array;
use crate::memory::Region;
use crate::rounding::Roundings;

const BANKS: usize = (Chip::PSUM_BYTES / Chip::PSUM_BANK_BYTES) as usize;

pub(crate) struct Machine<'run> {
    /// Every memory, in the order of [`crate::variables`].
    pub regions: Vec<Region<'run>>,
    pub cores: Vec<Core>,
}

pub(crate) struct Core {
    pub array: Array,
    /// The loaded set of activation functions.
    pub tables: usize,
    pub selectors: [u8; 32],
    /// For each PSUM bank, the partitions in which a matmul has begun a sum.
    pub begun: [u128; BANKS],
    pub roundings: Roundings,
}

impl<'run> Machine<'run> {
    pub fn new(regions: Vec<Region<'run>>, cores: usize) -> Machine<'run> {
        let core = |_| Core {
            array: Array::new(),
            tables: 0,
            selectors: [0; 32],
            begun: [0; BANKS],
            roundings: Roundings::default(),
        };
        Machine {
            regions,
            cores: (0..cores).map(core).collect(),
        }
    }
}
