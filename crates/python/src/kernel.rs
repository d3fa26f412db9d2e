//! From the kernel IR that the NKI front end writes to a NEFF.

use opentrn_backend::ir::{Kernel, Origin};
use opentrn_backend::{CHECK_EACH_RUN, Error, compile, link, poison_new_tensors, poison_outputs};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::signals::abandonable;
use crate::{InputError, detached};

fn raise(error: Error) -> PyErr {
    match error {
        Error::TooLarge(why) => PyMemoryError::new_err(why),
        Error::Invalid(why) => InputError::new_err(why),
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
    let build_all = move |kernels: Vec<Kernel>| {
        let mut is_poisoned = false;
        let build = |(core, mut kernel): (u32, Kernel)| {
            is_poisoned |= poison && poison_new_tensors(&mut kernel, core)?;
            compile(kernel)
        };
        let cores = (0..)
            .zip(kernels)
            .map(build)
            .collect::<Result<Vec<_>, _>>()?;
        let spilled = cores.iter().map(|core| core.spilled_bytes).collect();
        Ok((link(cores)?, spilled, is_poisoned))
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
    let poison = |mut kernel: Kernel| -> Result<String, Error> {
        poison_new_tensors(&mut kernel, 0)?;
        poison_outputs(&mut kernel);
        kernel.origins.extend(checked.then(|| Origin {
            kind: CHECK_EACH_RUN.into(),
            ..Origin::default()
        }));
        Ok(kernel.to_string())
    };
    detached(py, || parse(text).map(poison))?.map_err(raise)
}
