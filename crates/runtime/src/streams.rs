//! Random streams, which on a chip go on from one execution to the next.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RandomSource {
    /// That of stochastic rounding.
    Rounding { seed: u64 },
    /// Those of the engines' random number generators.
    Generators,
}

impl RandomSource {
    /// Counts an execution of this core and rank, and gives how many drew from the stream before
    /// it.
    pub fn advance(self, core: usize, rank: Option<usize>) -> u64 {
        /// A stream, a core and a rank.
        type Owner = (RandomSource, usize, Option<usize>);
        static EXECUTIONS: Mutex<BTreeMap<Owner, u64>> = Mutex::new(BTreeMap::new());
        let mut executions = EXECUTIONS.lock().unwrap_or_else(PoisonError::into_inner);
        let started = executions.entry((self, core, rank)).or_default();
        *started += 1;
        *started - 1
    }
}
