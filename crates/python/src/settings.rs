//! The environment's settings. Python reads no variable itself.

use std::path::PathBuf;

use opentrn_runtime::settings::{self, CompilerSettings, values};
use opentrn_runtime::{CompileOptions, Target};
use pyo3::prelude::*;

use crate::{InputError, raise};

/// The environment as it is now. The GIL keeps `os.environ` from changing meanwhile.
pub fn current(_py: Python) -> PyResult<settings::Settings> {
    settings::Settings::from_environment().map_err(raise)
}

/// Parses an argument, and names it in an error.
pub fn argument<T>(
    name: &str,
    text: Option<&str>,
    parse: fn(&str) -> Result<T, String>,
) -> PyResult<Option<T>> {
    text.map(parse)
        .transpose()
        .map_err(|cause| InputError::new_err(format!("{name}: {cause}")))
}

/// Those that Python acts on. The rest reach each execution without it.
#[pyclass(frozen, get_all, module = "opentrn._native")]
pub struct Settings {
    strict: bool,
    check: Option<bool>,
    cores: Option<usize>,
    report: Option<PathBuf>,
    times: Option<PathBuf>,
    save_neffs: Option<PathBuf>,
    cache: Option<PathBuf>,
    cpu_fallback: bool,
    launch_blocking: bool,
    nki_simulator: bool,
    logical_core_size: Option<usize>,
}

#[pyfunction(name = "settings")]
pub fn read(py: Python) -> PyResult<Settings> {
    let settings::Settings {
        strict,
        check,
        cores,
        report,
        times,
        save_neffs,
        cache,
        cpu_fallback,
        launch_blocking,
        nki_simulator,
        logical_core_size,
        ..
    } = current(py)?;
    Ok(Settings {
        logical_core_size,
        strict,
        check,
        cores,
        report,
        times,
        save_neffs,
        cache,
        cpu_fallback,
        launch_blocking,
        nki_simulator,
    })
}

/// The emulated machine's chip: the one that the environment names, or else `fallback`, or else the
/// default.
#[pyfunction]
#[pyo3(signature = (fallback=None))]
pub fn target(fallback: Option<&str>) -> PyResult<&'static str> {
    let fallback = argument("target", fallback, values::target)?;
    let chosen = settings::chosen_target().map_err(raise)?.or(fallback);
    Ok(Target::name(
        chosen.unwrap_or(CompileOptions::default().target),
    ))
}

/// How graphs are compiled. Its `repr` holds all of it, and so can be part of a cache's key.
#[pyclass(frozen, module = "opentrn._native")]
pub struct Flags(pub CompilerSettings);

#[pymethods]
impl Flags {
    /// For a framework's graphs.
    #[new]
    #[pyo3(signature = (target=None, auto_cast=None))]
    fn new(target: Option<&str>, auto_cast: Option<&str>) -> PyResult<Flags> {
        let target = argument("target", target, values::target)?;
        let auto_cast = argument("auto_cast", auto_cast, values::auto_cast)?;
        CompilerSettings::for_framework(target, auto_cast, &Default::default())
            .map(Flags)
            .map_err(raise)
    }

    /// For `opentrn.compile`.
    #[staticmethod]
    fn direct(target: Option<&str>, auto_cast: Option<&str>, lnc: Option<&str>) -> PyResult<Flags> {
        let target = argument("target", target, values::target)?;
        let auto_cast = argument("auto_cast", auto_cast, values::auto_cast)?;
        let lnc = argument("lnc", lnc, values::whole_number)?;
        CompilerSettings::new(target, auto_cast, lnc)
            .map(Flags)
            .map_err(raise)
    }

    #[getter]
    fn two_cores(&self) -> bool {
        self.0.two_cores
    }

    #[getter]
    fn target(&self) -> &'static str {
        self.0.target.name()
    }

    /// The stack of HBM that a logical core has.
    #[getter]
    fn hbm_bytes(&self) -> u64 {
        opentrn_isa::Chip::of(self.0.target).stack_bytes
    }

    #[getter]
    fn auto_cast(&self) -> &'static str {
        self.0.auto_cast.name()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}
