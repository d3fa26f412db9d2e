//! Random streams, which on a chip go on from one execution to the next.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use crate::{Options, Rank};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RandomSource {
    /// That of stochastic rounding.
    Rounding { seed: u64 },
    /// Those of the engines' random number generators.
    Generators,
}

impl RandomSource {
    /// Counts an execution of this core and rank, and gives how many drew from the stream before
    /// it. A preview is not counted.
    pub fn advance(self, options: &Options) -> u64 {
        /// A stream, a core and a rank.
        type Owner = (RandomSource, usize, Option<usize>);
        static EXECUTIONS: Mutex<BTreeMap<Owner, u64>> = Mutex::new(BTreeMap::new());
        let mut executions = EXECUTIONS.lock().unwrap_or_else(PoisonError::into_inner);
        let rank = options.rank.map(Rank::index);
        let started = executions.entry((self, options.core, rank)).or_default();
        let before = *started;
        *started += u64::from(!options.is_preview);
        before
    }
}
