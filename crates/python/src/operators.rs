//! Building and admitting libraries of custom operators.

use std::ffi::OsString;
use std::path::PathBuf;

use opentrn_isa::Generation;
use opentrn_runtime::{Error, Fault, settings};
use opentrn_xtensa::{Library, toolchain};
use pyo3::prelude::*;

use crate::detached;

/// Returns the library and the compiler's warnings.
#[pyfunction]
pub fn build_operators(
    py: Python,
    sources: Vec<PathBuf>,
    flags: Vec<OsString>,
    cores: u32,
    target: Option<&str>,
) -> PyResult<(Vec<u8>, String)> {
    let compiler = settings::chosen_xtensa_compiler();
    detached(py, || {
        let named = target.map(settings::values::target).transpose();
        let named =
            named.map_err(|why| Error::new(Fault::Input, format_args!("`target`: {why}")))?;
        let for_trn3 = named.or(settings::chosen_target()?) == Some(Generation::Trn3);
        toolchain::build(compiler.as_deref(), &sources, &flags, cores, for_trn3)
            .map(|built| (built.elf, built.messages))
            .map_err(Error::from)
    })
}

/// Returns the operators' names and the number of cores.
#[pyfunction]
pub fn admit_operators(py: Python, elf: &[u8]) -> PyResult<(Vec<String>, usize)> {
    detached(py, || {
        let library = Library::load(elf)?;
        Ok((
            library.operators().map(String::from).collect(),
            library.cores(),
        ))
    })
}
