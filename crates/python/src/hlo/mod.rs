//! The HLO builder, for the front ends that are written in Python.

mod arguments;
mod graph;
mod value;

use pyo3::prelude::*;

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<graph::Callee>()?;
    module.add_class::<graph::Graph>()?;
    module.add_class::<value::Array>()
}

fn refused(error: opentrn_hlo::Error) -> PyErr {
    crate::raise(error.into())
}

fn malformed(why: impl Into<String>) -> PyErr {
    refused(opentrn_hlo::Error::malformed(why))
}
