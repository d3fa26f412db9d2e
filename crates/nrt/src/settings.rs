//! The environment variables that `nrt_init` reads, besides those that choose the machine.

use std::num::NonZeroUsize;
use std::time::Duration;

use opentrn_driver::setting;
use opentrn_runtime::{Options, Simd};

use crate::log::log;
use crate::status::Result;

pub struct Settings {
    /// By the host's clock.
    pub timeout: Option<Duration>,
    pub fail_on_nan: bool,
    pub allow_legacy_neff: bool,
    /// Whether `nrt_execute` posts its status to the registered callback.
    pub implicit_async: bool,
    /// A file that gets one line of JSON for each execution.
    pub report: Option<String>,
    threads: Option<NonZeroUsize>,
    simd: Option<Simd>,
    strict: bool,
    check: bool,
}

pub fn switch(name: &str) -> Result<bool> {
    let parse = |text: &str| match &*text.to_lowercase() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(format!("{text:?} is not 1, 0, true or false")),
    };
    Ok(setting(&[name], parse)?.unwrap_or(false))
}

fn number(name: &str) -> Result<u32> {
    let parse = |text: &str| text.parse().map_err(|_| format!("{text:?} is not a whole number of 32 bits"));
    Ok(setting(&[name], parse)?.unwrap_or(0))
}

pub fn text(name: &str) -> Result<Option<String>> {
    Ok(setting(&[name], |text| Ok(text.to_owned()))?)
}

impl Settings {
    pub fn from_environment() -> Result<Settings> {
        let strict = switch("OPENTRN_STRICT")?;
        if switch("NEURON_RT_STOCHASTIC_ROUNDING_EN")? {
            let what = "stochastic rounding (NEURON_RT_STOCHASTIC_ROUNDING_EN)";
            if strict {
                return crate::status::unsupported(what);
            }
            log!(Warning, "{what} is not supported; results are rounded to nearest even");
        }
        let verbosity = text("NEURON_RT_NUMERICAL_ERRORS_VERBOSITY")?;
        let simd = |text: &str| {
            let level = Simd::from_name(text);
            level.ok_or_else(|| {
                format!("{text:?} is not one of {}", Vec::from_iter(Simd::ALL.iter().map(|it| it.name())).join(", "))
            })
        };
        let seconds = number("NEURON_RT_EXEC_TIMEOUT")?;
        Ok(Settings {
            timeout: (seconds > 0).then(|| Duration::from_secs(seconds.into())),
            fail_on_nan: switch("NEURON_FAIL_ON_NAN")? || verbosity.is_some_and(|it| !it.eq_ignore_ascii_case("none")),
            allow_legacy_neff: switch("NEURON_RT_ALLOW_LEGACY_NEFF")?,
            implicit_async: number("NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS")? > 0,
            report: text("OPENTRN_REPORT")?,
            threads: NonZeroUsize::new(number("OPENTRN_THREADS")? as usize),
            simd: setting(&["OPENTRN_SIMD"], simd)?,
            strict,
            check: switch("OPENTRN_CHECK")?,
        })
    }

    pub fn options<'a>(&self) -> Options<'a> {
        let mut options = Options::default();
        (options.threads, options.simd, options.strict) = (self.threads, self.simd, self.strict);
        options.check = self.check;
        options
    }
}
