//! Building and admitting libraries of custom operators.

use std::ffi::OsString;
use std::path::PathBuf;

use opentrn_runtime::{Error, Fault, settings};
use opentrn_xtensa::{Library, Refusal, toolchain};
use pyo3::prelude::*;

use crate::detached;

fn refused(refusal: Refusal) -> Error {
    Error::new(
        if refusal.unsupported {
            Fault::Unsupported
        } else {
            Fault::Input
        },
        refusal,
    )
}

/// Returns the library and the compiler's warnings.
#[pyfunction]
pub fn build_operators(
    py: Python,
    sources: Vec<PathBuf>,
    flags: Vec<OsString>,
    cores: u32,
) -> PyResult<(Vec<u8>, String)> {
    let compiler = settings::chosen_xtensa_compiler();
    detached(py, || {
        toolchain::build(compiler.as_deref(), &sources, &flags, cores)
            .map(|built| (built.elf, built.messages))
            .map_err(refused)
    })
}

/// Returns the operators' names and the number of cores.
#[pyfunction]
pub fn admit_operators(py: Python, elf: &[u8]) -> PyResult<(Vec<String>, usize)> {
    detached(py, || {
        let library = Library::load(elf).map_err(refused)?;
        Ok((
            library.operators().map(String::from).collect(),
            library.cores(),
        ))
    })
}
