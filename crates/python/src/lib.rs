//! Internal to opentrn: `opentrn._native`. The public interface, with its checks and documents, is
//! in `python/opentrn`.

mod cache;
mod compile;
mod dlpack;
mod hlo;
mod model;
mod nki;
mod operators;
mod pjrt;
mod portability;
mod profile;
mod ranks;
mod settings;
mod signals;
mod types;

use opentrn_runtime::{Error, Fault, catching_panics, in_default_float_mode};
use opentrn_tensors::heap::Allocator;
use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

pyo3::import_exception!(opentrn, InputError);
pyo3::import_exception!(opentrn, InternalError);
pyo3::import_exception!(opentrn, ProgramError);
pyo3::import_exception!(opentrn, UnsupportedError);

/// The exception that says whose fault it is.
fn raise(error: Error) -> PyErr {
    match error.fault() {
        Fault::Program => ProgramError::new_err(error.to_string()),
        Fault::Input => InputError::new_err(error.to_string()),
        Fault::Unsupported => UnsupportedError::new_err(error.to_string()),
        _ => InternalError::new_err(error.to_string()),
    }
}

/// Does `work` with the GIL released, and in our floating-point mode.
fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
    py.detach(|| catching_panics(|| in_default_float_mode(work)))
        .map_err(raise)
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<dlpack::Imported>()?;
    hlo::register(module)?;
    nki::register(module)?;
    module.add_class::<model::Model>()?;
    module.add_class::<model::Execution>()?;
    module.add_class::<profile::Profile>()?;
    module.add_class::<ranks::Rank>()?;
    module.add_class::<settings::Flags>()?;
    module.add_class::<settings::Settings>()?;
    module.add_class::<types::ElementType>()?;
    module.add_function(wrap_pyfunction!(types::element_types, module)?)?;
    module.add_function(wrap_pyfunction!(settings::read, module)?)?;
    module.add_function(wrap_pyfunction!(settings::target, module)?)?;
    module.add_function(wrap_pyfunction!(compile::compile, module)?)?;
    module.add_function(wrap_pyfunction!(compile::read_file, module)?)?;
    module.add_function(wrap_pyfunction!(compile::parse_flags, module)?)?;
    module.add_function(wrap_pyfunction!(compile::open_graph, module)?)?;
    module.add_function(wrap_pyfunction!(compile::unpack_graph, module)?)?;
    module.add_function(wrap_pyfunction!(compile::write_file, module)?)?;
    module.add_function(wrap_pyfunction!(compile::load, module)?)?;
    module.add_function(wrap_pyfunction!(compile::mlir_in, module)?)?;
    cache::add_to(module)?;
    pjrt::add_to(module)?;
    module.add_function(wrap_pyfunction!(portability::portability_rules, module)?)?;
    module.add_function(wrap_pyfunction!(operators::build_operators, module)?)?;
    module.add_function(wrap_pyfunction!(operators::admit_operators, module)?)?;
    Ok(())
}
