//! What the chip holds between two instructions. Semaphores, registers and each engine's position
//! are with the [`crate::schedule`] that moves them.
//!
//! Nothing here knows of threads, caches or observers, which are the [`crate::host`]'s.

use crate::execute::{Array, Written};
use crate::memory::Region;
use crate::rounding::Roundings;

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
    pub written: Written,
    pub roundings: Roundings,
}

impl<'run> Machine<'run> {
    pub fn new(regions: Vec<Region<'run>>, cores: usize) -> Machine<'run> {
        let core = |_| Core {
            array: Array::default(),
            tables: 0,
            selectors: [0; 32],
            written: Written::default(),
            roundings: Roundings::default(),
        };
        Machine {
            regions,
            cores: (0..cores).map(core).collect(),
        }
    }
}
