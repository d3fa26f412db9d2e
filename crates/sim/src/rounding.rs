//! The random bits of stochastic rounding.

use foldhash::HashMap;
use opentrn_num::Noise;

use crate::memory::View;

/// Which random bits a run rounds with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoundingStream {
    pub seed: u64,
    /// How many runs have drawn from this seed before.
    pub execution: u64,
}

/// How often one core has rounded results into each place.
///
/// An instruction's noise is named by its destination and that count. A program without races
/// writes a place in the same order under every schedule, so it gets the same bits. Two cores that
/// do the same work get the same too.
#[derive(Default)]
pub(crate) struct Roundings(HashMap<u64, u64>);

impl Roundings {
    pub fn next(&mut self, stream: RoundingStream, dst: &View) -> Noise {
        let place =
            (dst.space as u64) << 40 | u64::from(dst.partition) << 32 | u64::from(dst.offset);
        let count = self.0.entry(place).or_default();
        *count += 1;
        Noise::of(&[stream.seed, stream.execution, place, *count])
    }
}
