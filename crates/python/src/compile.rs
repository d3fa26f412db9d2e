//! Compiling, with the GIL released.

use std::io::Write;
use std::num::NonZeroU16;
use std::path::PathBuf;

use opentrn_backend::ir::Chip;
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
    let chip = Target::from_name(target)
        .ok_or_else(|| unknown("target", target, &Vec::from_iter(Target::ALL.iter().map(|it| it.name()))))?;
    let mode = AutoCast::from_name(auto_cast);
    let mode =
        mode.ok_or_else(|| unknown("auto_cast", auto_cast, &Vec::from_iter(AutoCast::ALL.iter().map(|it| it.name()))))?;
    detached(py, || {
        let mut options = CompileOptions::default();
        (options.target, options.auto_cast, options.grid) = (chip, mode, grid);
        opentrn_runtime::compile(hlo, &options).map(|compiled| (compiled.neff, compiled.warnings))
    })
}

/// For each chip: the names of its products, its core's version, and the bytes of an SBUF partition.
#[pyfunction]
pub fn chips() -> Vec<(Vec<&'static str>, u8, u32)> {
    Chip::ALL.iter().map(|chip| (chip.products().collect(), chip.core_version, chip.sbuf_bytes)).collect()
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
