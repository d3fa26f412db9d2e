//! What a caller chooses: for a program as it is loaded, and for each run.

use opentrn_collectives::Communicator;
use opentrn_num::simd::Level;

use crate::RoundingStream;

/// How a run's work on memory is carried out. Every route gives the same bits and the same errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// One whole instruction at a time. A run takes this one if it has a `schedule_seed`, or an
    /// observer that often looks at memory.
    Reference,
    /// Out of order, and with copies left out.
    Fast,
    /// The same, for tests: however small the work, in a random order and in random parts.
    Shuffled(u64),
}

#[derive(Clone, Copy)]
pub struct Options<'a> {
    pub route: Route,
    /// For each output, if any: whether it holds bytes that the run is to take for poison.
    pub stale_outputs: &'a [bool],
    pub simd: Level,
    /// The most threads to use.
    pub threads: usize,
    /// Picks a random legal interleaving in place of the fixed one.
    pub schedule_seed: Option<u64>,
    /// Makes the engines round to narrow floats stochastically.
    pub stochastic_rounding: Option<RoundingStream>,
    /// What the engines' generators start from, until the program seeds them.
    pub generator_seed: u32,
    pub max_steps: u64,
    /// Leaves out all that reads or writes memory, which is enough to follow branches that no data
    /// reaches.
    pub registers_only: bool,
    /// The other ranks. Without them the program is rank 0 of 1.
    pub peers: Option<&'a Communicator>,
    /// Called now and then with the instructions done and those expected.
    pub progress: Option<&'a (dyn Fn(u64, u64) + Sync)>,
    /// Asked now and then; the program is stopped once it says yes.
    pub give_up: Option<&'a (dyn Fn() -> bool + Sync)>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        static THREADS: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
            std::thread::available_parallelism().map_or(1, usize::from)
        });
        Options {
            route: Route::Fast,
            stale_outputs: &[],
            simd: Level::detect(),
            threads: *THREADS,
            schedule_seed: None,
            stochastic_rounding: None,
            generator_seed: 0,
            max_steps: 1_000_000_000,
            registers_only: false,
            peers: None,
            progress: None,
            give_up: None,
        }
    }
}

/// How an fp32 matmul's two passes, over the low and the high part of its weights, are run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fp32Passes {
    /// As one with whole weights, which takes half the time and rounds less than a chip does.
    #[default]
    Fused,
    /// Each with its own rounding, which gives the bits measured on Trainium2.
    Separate,
}

/// What the runtime, and not the program, says of its arithmetic.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arithmetic {
    pub fp32_passes: Fp32Passes,
    /// As if the program set `ocp_sat`.
    pub saturates_fp8: bool,
}
