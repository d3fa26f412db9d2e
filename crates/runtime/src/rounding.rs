//! How results are rounded to bf16, fp16, fp8 and tf32.

use opentrn_sim::RoundingStream;

use crate::streams::RandomSource;

/// How the engines round fp32 results to a narrower float. DMA and collectives always round to
/// nearest even.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// To the nearest value, and from a tie to the even one.
    #[default]
    NearestEven,
    /// Stochastically. Each execution with this seed gives the same bits.
    Stochastic(u64),
    /// Stochastically, as on a chip: each execution goes on where the last one of its core and rank
    /// stopped, and the first is that of [`Rounding::Stochastic`]. So a process repeats itself, and
    /// ranks that do the same work agree.
    StochasticStream(u64),
}

impl Rounding {
    /// Where the next execution draws its random bits from.
    pub(crate) fn next_stream(self, options: &crate::Options) -> Option<RoundingStream> {
        match self {
            Rounding::NearestEven => None,
            Rounding::Stochastic(seed) => Some(RoundingStream { seed, execution: 0 }),
            Rounding::StochasticStream(seed) => Some(RoundingStream {
                seed,
                execution: RandomSource::Rounding { seed }.advance(options),
            }),
        }
    }
}
