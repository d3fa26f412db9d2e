//! Compiling, with the GIL released.

use std::io::Write;
use std::num::NonZeroU16;
use std::path::PathBuf;

use opentrn_runtime::{AutoCast, CompileOptions, Target};
use opentrn_tensors::atomic;
use pyo3::prelude::*;

use crate::{InputError, detached};

/// Returns the NEFF and the warnings.
#[pyfunction]
#[pyo3(signature = (hlo, target, auto_cast, grid=None))]
pub fn compile(
    py: Python,
    hlo: &[u8],
    target: &str,
    auto_cast: &str,
    grid: Option<[NonZeroU16; 2]>,
) -> PyResult<(Vec<u8>, Vec<String>)> {
    let unknown = |name: &str, value: &str, known: &[&str]| {
        InputError::new_err(format!("{name} must be one of {}, not {value:?}", known.join(", ")))
    };
    let chip = Target::from_name(target).ok_or_else(|| unknown("target", target, &Target::ALL.map(Target::name)))?;
    let mode = AutoCast::ALL.into_iter().find(|mode| mode.name().eq_ignore_ascii_case(auto_cast));
    let mode = mode.ok_or_else(|| unknown("auto_cast", auto_cast, &AutoCast::ALL.map(AutoCast::name)))?;
    detached(py, || {
        let mut options = CompileOptions::default();
        (options.target, options.auto_cast, options.grid) = (chip, mode, grid);
        opentrn_runtime::compile(hlo, &options).map(|compiled| (compiled.neff, compiled.warnings))
    })
}

#[pyfunction]
pub fn is_mlir(graph: &[u8]) -> bool {
    opentrn_runtime::is_mlir(graph)
}

#[pyfunction]
pub fn read_file(py: Python, path: PathBuf) -> PyResult<Vec<u8>> {
    detached(py, || Ok(opentrn_tensors::map(&path)?.to_vec()))
}

/// Writes a whole file or none, and never in place of `source`.
#[pyfunction]
pub fn write_file(py: Python, path: PathBuf, content: &[u8], source: Option<PathBuf>) -> PyResult<()> {
    detached(py, || {
        atomic::check_file(&path, source.as_deref().as_slice())?;
        Ok(atomic::write_file(&path, |file| file.write_all(content))?)
    })
}
