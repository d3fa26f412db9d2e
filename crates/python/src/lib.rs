//! Internal to opentrn: `opentrn._native`. The public interface, with its checks and documents, is in `python/opentrn`.

mod dlpack;
mod model;

use opentrn_runtime::{Error, Fault};
use pyo3::prelude::*;

pyo3::import_exception!(opentrn, InputError);
pyo3::import_exception!(opentrn, ProgramError);
pyo3::import_exception!(opentrn, UnsupportedError);

/// The exception that says whose fault it is.
fn raise(error: Error) -> PyErr {
    match error.fault() {
        Fault::Program => ProgramError::new_err(error.to_string()),
        Fault::Input => InputError::new_err(error.to_string()),
        _ => UnsupportedError::new_err(error.to_string()),
    }
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<dlpack::Imported>()?;
    module.add_class::<model::Model>()?;
    module.add_class::<model::Execution>()?;
    Ok(())
}
