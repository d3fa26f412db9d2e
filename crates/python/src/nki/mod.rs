//! `opentrn.nki._core`: Python's values to the tracer in `opentrn_nki`, and its refusals back.
//!
//! A kernel makes millions of calls, so each conversion here has a path of a few comparisons for what
//! kernels mostly pass. Whatever else the API accepts, and every message about it, is left to the
//! Python function that [`names`] finds. All arguments are converted before the trace is borrowed,
//! since converting may run any Python.

mod checks;
mod convert;
mod instructions;
mod language;
mod look;
mod names;
mod operands;
mod program;
mod tensor;
mod trace;

use opentrn_nki::Refusal;
use pyo3::prelude::*;

pub enum Failure {
    Refused(Refusal),
    Python(PyErr),
}

type Outcome<T> = Result<T, Failure>;

fn refusal(message: impl Into<String>) -> Failure {
    Failure::Refused(Refusal(message.into()))
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Failure {
        Failure::Refused(refusal)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Failure {
        Failure::Python(error)
    }
}

impl Failure {
    /// The exception at the kernel's line. It names the function of the package that the kernel
    /// called, or `method` if the kernel called native code itself.
    fn raised_by(self, method: &str) -> PyErr {
        let message = match self {
            Failure::Python(error) => return error,
            Failure::Refused(Refusal(message)) => message,
        };
        Python::attach(|py| {
            let error = names::get(py)?.refusal.call1(py, (message, method))?;
            Ok(PyErr::from_value(error.into_bound(py)))
        })
        .unwrap_or_else(|error| error)
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> PyErr {
        failure.raised_by("kernel")
    }
}

macro_rules! add_functions {
    ($module:ident: $($function:ident),* $(,)?) => {
        $($module.add_function(wrap_pyfunction!($function, $module)?)?;)*
    };
}
use add_functions;

pub fn register(parent: &Bound<PyModule>) -> PyResult<()> {
    let module = &PyModule::new(parent.py(), "opentrn.nki._core")?;
    module.add_class::<tensor::NkiTensor>()?;
    checks::register(module)?;
    instructions::register(module)?;
    language::register(module)?;
    look::register(module)?;
    operands::register(module)?;
    program::register(module)?;
    trace::register(module)?;
    // So that it can be imported from, as `_core.pyi` describes it.
    let modules = parent.py().import("sys")?.getattr("modules")?;
    modules.set_item(module.name()?, module)?;
    parent.add("nki", module)
}
