//! The program that shows tensors' values while a kernel is traced.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::program::Linked;
use super::tensor::NkiTensor;
use super::trace::Trace;
use super::{Outcome, add_functions};
use crate::detached;

/// Gives the program, and what must be said beside its values. A `ValueError` says why they cannot
/// be known. `first_core` is core 0's trace, where `trace` is core 1's.
#[pyfunction]
fn look(
    trace: &Bound<Trace>,
    views: Vec<Bound<NkiTensor>>,
    first_core: Option<Bound<Trace>>,
    has_ranks: bool,
) -> Outcome<(Linked, Vec<&'static str>)> {
    let copy_of = |trace: &Bound<Trace>| -> Outcome<opentrn_nki::Trace> {
        trace.try_borrow_mut().map_err(PyErr::from)?.finish(true)
    };
    let own = copy_of(trace)?;
    let first_core = first_core.as_ref().map(copy_of).transpose()?;
    let views = Vec::from_iter(views.iter().map(|view| view.get().tensor.clone()));
    let look = detached(trace.py(), || Ok(own.look(&views, first_core, has_ranks)))?;
    let look = look.map_err(|why| PyValueError::new_err(why.0))?;
    Ok((look.linked.into(), look.remarks))
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    add_functions!(module: look);
    Ok(())
}
