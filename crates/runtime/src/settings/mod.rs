//! The one reader of the environment and of the vendor's compiler flags, for the command,
//! `neuronx-cc`, libnrt and Python alike. For opentrn's own crates; no stability promise.
//!
//! A setting that changes results is honoured or refused. A variable that is set to nothing is not
//! set, and a bad value is an error that names its variable. `docs/settings.md` lists them all.

#![allow(missing_docs, reason = "the fields are named after their variables")]

mod compiler;
mod downcast;
mod flags;
mod instance;
mod processes;
mod tools;
pub mod values;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use opentrn_sim::{Arithmetic, Fp32Passes, Route};

use crate::{Algorithm, Error, Fault, JobOptions, Options, Rounding, Simd};
pub use compiler::{CompilerSettings, chosen_target};
pub use downcast::Downcasts;
pub use flags::Flags;
use instance::listed_cores;
pub use instance::{machine, state_folder, wanted_cores};
pub use processes::Processes;
pub(crate) use tools::mpi_launcher;
pub use tools::{chosen_python, chosen_xtensa_compiler};
use values::{count, named, path, seconds, setting, switch, text, whole_number};

/// What the environment says of running programs. [`CompilerSettings`] has what it says of
/// compiling them, and [`machine`] of the instance and its cores.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub threads: Option<NonZeroUsize>,
    pub simd: Option<Simd>,
    pub strict: bool,
    pub rounding: Rounding,
    /// `None` leaves it to the interface whether the sanitizer runs.
    pub check: Option<bool>,
    pub fail_on_nan: bool,
    /// For one execution, by the host's clock.
    pub timeout: Option<Duration>,
    pub allow_legacy_neff: bool,
    /// Whether the mode that the SDK has dropped is asked for, in which `nrt_execute` did not wait.
    pub implicit_async: bool,
    /// How many logical cores the process asks for.
    pub cores: Option<usize>,
    pub logical_core_size: Option<usize>,
    pub job: JobOptions,
    /// Where rank 0 listens.
    pub root: Option<String>,
    /// Empty if none is set.
    pub job_token: String,
    /// A file that gets one line of JSON for each execution.
    pub report: Option<PathBuf>,
    /// A file that gets each execution's modelled time.
    pub times: Option<PathBuf>,
    /// A folder that gets each graph and its NEFF.
    pub save_neffs: Option<PathBuf>,
    /// The compile cache's folder, unless it is off.
    pub cache: Option<PathBuf>,
    pub cpu_fallback: bool,
    /// Whether PyTorch's device runs each operation as it is called.
    pub launch_blocking: bool,
    /// Every call of an NKI kernel is as under `nki.simulate`.
    pub nki_simulator: bool,
}

impl Settings {
    pub fn from_environment() -> Result<Settings, Error> {
        check_first_contents()?;
        let timeout = setting(&["NEURON_RT_EXEC_TIMEOUT"], whole_number::<u32>)?
            .filter(|&seconds| seconds > 0);
        let in_flight = setting(
            &["NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS"],
            whole_number::<u32>,
        )?;
        Ok(Settings {
            threads: threads()?,
            simd: setting(&["OPENTRN_SIMD"], |text| named(text, Simd::ALL, Simd::name))?,
            strict: switch("OPENTRN_STRICT")?.unwrap_or(false),
            rounding: rounding()?,
            check: check()?,
            fail_on_nan: fails_on_nan()?,
            timeout: timeout.map(|seconds| Duration::from_secs(seconds.into())),
            allow_legacy_neff: switch("NEURON_RT_ALLOW_LEGACY_NEFF")?.unwrap_or(false),
            implicit_async: in_flight.is_some_and(|requests| requests > 0),
            cores: cores()?,
            logical_core_size: logical_core_size()?,
            job: job()?,
            root: text("NEURON_RT_ROOT_COMM_ID")?,
            job_token: text("OPENTRN_JOB_TOKEN")?.unwrap_or_default(),
            report: path("OPENTRN_REPORT"),
            times: times(),
            save_neffs: path("OPENTRN_SAVE_NEFFS"),
            cache: cache(),
            cpu_fallback: switch("OPENTRN_CPU_FALLBACK")?.unwrap_or(false),
            nki_simulator: switch("NKI_SIMULATOR")?.unwrap_or(false),
            launch_blocking: switch("NEURON_LAUNCH_BLOCKING")?.unwrap_or(false),
        })
    }

    /// What every interface starts from, before its own arguments.
    pub fn options<'a>(&self) -> Options<'a> {
        Options {
            threads: self.threads,
            simd: self.simd,
            strict: self.strict,
            rounding: self.rounding,
            unchecked: self.check == Some(false),
            check_by_setting: Some(self.check == Some(true)),
            notes_time: self.times.is_some(),
            fail_on_nan: self.fail_on_nan,
            logical_core_size: self.logical_core_size,
            ..Options::default()
        }
    }
}

impl Options<'_> {
    /// The defaults, as the environment's variables change them.
    pub fn from_environment() -> Result<Self, Error> {
        Ok(Settings::from_environment()?.options())
    }

    /// With the two variables that reach every execution, even one whose options were not made
    /// from the environment.
    pub(crate) fn completed(&self) -> Result<Self, Error> {
        if self.check_by_setting.is_some() {
            return Ok(*self);
        }
        let check = check()?;
        Ok(Options {
            threads: self.threads.or(threads()?),
            unchecked: self.unchecked || check == Some(false),
            check_by_setting: Some(check == Some(true)),
            ..*self
        })
    }
}

fn threads() -> Result<Option<NonZeroUsize>, Error> {
    Ok(setting(&["OPENTRN_THREADS"], whole_number)?.and_then(NonZeroUsize::new))
}

fn check() -> Result<Option<bool>, Error> {
    switch("OPENTRN_CHECK")
}

pub(crate) fn times() -> Option<PathBuf> {
    path("OPENTRN_TIMES")
}

/// Read as a program is loaded.
pub(crate) fn arithmetic() -> Result<Arithmetic, Error> {
    let is_exact = switch("OPENTRN_EXACT_FP32")?.unwrap_or(false);
    Ok(Arithmetic {
        fp32_passes: if is_exact {
            Fp32Passes::Separate
        } else {
            Fp32Passes::Fused
        },
        saturates_fp8: switch("NEURON_RT_ENABLE_OCP_SATURATION")?.unwrap_or(false),
    })
}

/// Read as a program is loaded.
pub(crate) fn route() -> Result<Route, Error> {
    Ok(match switch("OPENTRN_FAST_PATH")? {
        Some(false) => Route::Reference,
        _ => Route::Fast,
    })
}

fn rounding() -> Result<Rounding, Error> {
    let seed = setting(&["NEURON_RT_STOCHASTIC_ROUNDING_SEED"], whole_number)?.unwrap_or(0);
    let is_stochastic = switch("NEURON_RT_STOCHASTIC_ROUNDING_EN")?.unwrap_or(false);
    Ok(if is_stochastic {
        Rounding::StochasticStream(seed)
    } else {
        Rounding::NearestEven
    })
}

/// The physical cores in a logical one, if the environment names a number.
fn logical_core_size() -> Result<Option<usize>, Error> {
    Ok(setting(
        &["NEURON_LOGICAL_NC_CONFIG", "NEURON_RT_VIRTUAL_CORE_SIZE"],
        whole_number,
    )?)
}

/// New memory is NaN in every float type, which meets every wish but that for a number.
fn check_first_contents() -> Result<(), Error> {
    const VARIABLE: &str = "NEURON_RT_HBM_INIT_VAL";
    match text(VARIABLE)?
        .filter(|value| !["off", "fp32_nan", "bf16_nan"].contains(&&*value.to_lowercase()))
    {
        Some(value) => {
            let message = format!(
                "{VARIABLE}={value} is not supported: new memory is always NaN, so clear what \
                 is read"
            );
            Err(Error::new(Fault::Unsupported, message))
        }
        None => Ok(()),
    }
}

fn fails_on_nan() -> Result<bool, Error> {
    let levels = ["none", "critical", "debug", "verbose"];
    let level = setting(&["NEURON_RT_NUMERICAL_ERRORS_VERBOSITY"], |text| {
        named(text, &levels, |level| level)
    })?;
    Ok(switch("NEURON_FAIL_ON_NAN")? == Some(true) || level.is_some_and(|level| level != "none"))
}

fn cores() -> Result<Option<usize>, Error> {
    let visible = setting(&["NEURON_RT_VISIBLE_CORES"], listed_cores)?;
    let visible = visible.map(|runs| runs.iter().map(ExactSizeIterator::len).sum());
    let any = setting(&["NEURON_RT_NUM_CORES"], whole_number)?;
    Ok(visible.or(any).filter(|&count| count > 0))
}

fn job() -> Result<JobOptions, Error> {
    let mut job = JobOptions::default();
    job.algorithm = setting(&["OPENTRN_COLLECTIVE_ALGORITHM"], |text| {
        named(text, Algorithm::ALL, Algorithm::name)
    })?;
    job.ranks_per_node = setting(&["OPENTRN_RANKS_PER_NODE"], count)?;
    job.timeout = setting(&["OPENTRN_COLLECTIVE_TIMEOUT"], seconds)?.unwrap_or(job.timeout);
    Ok(job)
}

fn cache() -> Option<PathBuf> {
    match path("OPENTRN_CACHE") {
        Some(folder) => {
            Some(folder).filter(|folder| !folder.as_os_str().eq_ignore_ascii_case("off"))
        }
        None => Some(
            path("XDG_CACHE_HOME")
                .or_else(|| Some(std::env::home_dir()?.join(".cache")))?
                .join("opentrn"),
        ),
    }
}

#[doc(hidden)]
impl From<opentrn_driver::Error> for Error {
    fn from(error: opentrn_driver::Error) -> Error {
        Error::new(Fault::Input, error)
    }
}
