//! From the kernel IR that the NKI front end writes to a NEFF.

use opentrn_backend::ir::{Kernel, Module, Origin};
use opentrn_backend::{CHECK_EACH_RUN, Error, Options, compile_with, poisoned_for_graph};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::signals::abandonable;
use crate::{InputError, detached};

fn raise(error: Error) -> PyErr {
    match error {
        Error::Invalid(why) => InputError::new_err(why.to_string()),
        other => PyMemoryError::new_err(other.to_string()),
    }
}

/// Our own front end wrote the text, so one that cannot be read is no fault of the user's.
fn parse(text: &str) -> Result<Kernel, opentrn_runtime::Error> {
    text.parse()
        .map_err(|error: Error| opentrn_runtime::Error::internal(error))
}

/// Takes each core's text. Gives the NEFF, the bytes that each core spills, and whether `poison`
/// made a difference.
#[pyfunction]
pub fn compile_kernel(
    py: Python<'_>,
    cores: Vec<String>,
    poison: bool,
) -> PyResult<(Bound<'_, PyBytes>, Vec<u64>, bool)> {
    let build_all = move |cores: Vec<Kernel>| {
        let module = Module { cores };
        let compiled = compile_with(&module, Options { poison, show: None })?;
        let spilled = vec![compiled.spilled_bytes; module.cores.len()];
        Ok((compiled.to_bytes()?, spilled, compiled.is_poisoned))
    };
    let built = abandonable(py, move || {
        cores
            .iter()
            .map(|text| parse(text))
            .collect::<Result<_, _>>()
            .map(build_all)
    })?;
    built
        .map(|(neff, spilled, is_poisoned)| (PyBytes::new(py, &neff), spilled, is_poisoned))
        .map_err(raise)
}

/// The text of a kernel for a graph, in which its outputs and other new tensors start as poison.
/// With `checked`, the graph runs under the sanitizer.
#[pyfunction]
pub fn poison_kernel(py: Python, text: &str, checked: bool) -> PyResult<String> {
    let poison = |kernel: Kernel| -> Result<String, Error> {
        let mut kernel = poisoned_for_graph(&kernel)?;
        kernel.origins.extend(checked.then(|| Origin {
            kind: CHECK_EACH_RUN.into(),
            ..Origin::default()
        }));
        Ok(kernel.to_string())
    };
    detached(py, || parse(text).map(poison))?.map_err(raise)
}
