//! What a caller asks for, and what this machine can give.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use serde::Serialize;

use crate::{Rank, Rounding, Simd};

/// More than any machine has cores, and few enough to start.
const MAX_THREADS: usize = 1024;

/// How to execute. Of a sound program, no choice here but `rounding` changes any bit of the
/// outputs.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct Options<'a> {
    /// The best level of this CPU by default.
    pub simd: Option<Simd>,
    /// By default `$OPENTRN_THREADS`, or else one for each CPU.
    pub threads: Option<NonZeroUsize>,
    /// Interleaves the engines in a random legal order, which can expose a missing wait.
    pub schedule_seed: Option<u64>,
    /// To nearest even by default.
    pub rounding: Rounding,
    /// The logical core whose [`Rounding::StochasticStream`] and generators the execution draws
    /// from.
    pub core: usize,
    /// Draws the random numbers of a process's first execution, and not new ones. No stability
    /// promise.
    #[doc(hidden)]
    pub restarts_generators: bool,
    /// Draws the random numbers of the next execution and leaves them to it, and notes no time. No
    /// stability promise.
    #[doc(hidden)]
    pub is_preview: bool,
    /// Stops a program that executes more instructions than this.
    pub max_steps: Option<u64>,
    /// Refuses to fall back, or to rely on a rule whose evidence is only `inferred`.
    pub strict: bool,
    /// Runs under the sanitizer: an error that it finds fails the execution. `$OPENTRN_CHECK=1`
    /// does the same.
    pub check: bool,
    /// Leaves the sanitizer off where it runs by default, which is for NKI kernels.
    /// `$OPENTRN_CHECK=0` does the same.
    pub unchecked: bool,
    /// Whether `$OPENTRN_CHECK` was 1, if these options were made from the environment. For
    /// opentrn's own crates.
    #[doc(hidden)]
    pub check_by_setting: Option<bool>,
    /// Whether to look for a file in `$OPENTRN_TIMES`. For opentrn's own crates.
    #[doc(hidden)]
    pub notes_time: bool,
    /// Fails an execution that leaves a NaN in an output.
    pub fail_on_nan: bool,
    /// The physical cores in a logical one, if the user has said. No stability promise.
    #[doc(hidden)]
    pub logical_core_size: Option<usize>,
    /// For each output, whether its memory is straight from `Model::new_output`. For opentrn's own
    /// crates.
    #[doc(hidden)]
    pub new_outputs: &'a [bool],
    /// Makes the execution one rank of a job.
    pub rank: Option<&'a Rank>,
    /// Called now and then with the work done and the work in all.
    pub progress: Option<&'a (dyn Fn(u64, u64) + Sync)>,
    /// Asked now and then; the program is stopped once it says yes.
    pub give_up: Option<&'a (dyn Fn() -> bool + Sync)>,
}

/// A way in which an execution differs from what was asked for or intended.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Fallback {
    /// `simd`, `threads`, `algorithm` or `gpsimd`.
    pub what: &'static str,
    /// A sentence for the user.
    pub why: String,
}

/// What was asked for, and what was selected.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub requested_simd: Option<Simd>,
    pub requested_threads: Option<NonZeroUsize>,
    pub simd: Simd,
    pub threads: usize,
    pub schedule_seed: Option<u64>,
    /// Drawn as the execution starts.
    pub stochastic_rounding: Option<opentrn_sim::RoundingStream>,
    pub strict: bool,
    pub fallbacks: Vec<Fallback>,
}

impl Options<'_> {
    pub(crate) fn select(&self) -> Selection {
        // Counting the CPUs reads files, which would take longer than a small model does.
        static CPUS: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        let mut fallbacks = Vec::new();
        let simd = self
            .simd
            .filter(|level| level.is_available())
            .unwrap_or_else(Simd::detect);
        match self.simd {
            Some(wanted) if wanted != simd => {
                let why = format!(
                    "this CPU lacks {}, so {} takes its place",
                    wanted.name(),
                    simd.name()
                );
                fallbacks.push(Fallback { what: "simd", why });
            }
            None if simd == Simd::Portable => {
                let why =
                    "this CPU has no SIMD level that opentrn knows, so the slow portable code runs"
                        .into();
                fallbacks.push(Fallback { what: "simd", why });
            }
            _ => {}
        }
        let wanted = self.threads.map_or_else(
            || self.rank.map_or(*CPUS, |rank| rank.share_of(*CPUS)),
            usize::from,
        );
        if wanted > MAX_THREADS {
            fallbacks.push(Fallback {
                what: "threads",
                why: format!("{wanted} threads are past the limit of {MAX_THREADS}"),
            });
        }
        Selection {
            requested_simd: self.simd,
            requested_threads: self.threads,
            simd,
            threads: wanted.min(MAX_THREADS),
            schedule_seed: self.schedule_seed,
            stochastic_rounding: None,
            strict: self.strict,
            fallbacks,
        }
    }
}
