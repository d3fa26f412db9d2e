//! Gives JAX the PJRT plugin, with `opentrn._jax.plugin` as its front end.
#![allow(unsafe_code, reason = "a capsule holds a C pointer")]

use opentrn_pjrt::{Ending, Frontend, Program, Shape};
use opentrn_runtime::{Error, Fault, Model};
use pyo3::exceptions::{PyException, PyMemoryError, PyWarning};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::signals::{Signals, raise_soon};
use crate::{InputError, InternalError, ProgramError, UnsupportedError, raise, settings};

#[derive(FromPyObject)]
struct Compiled {
    name: String,
    neff: PyBackedBytes,
    arguments: Vec<(i32, Vec<i64>)>,
    results: Vec<(i32, Vec<i64>)>,
    donated: Vec<usize>,
    devices: Vec<usize>,
    partitions: usize,
    assignment: PyBackedBytes,
    shardings: PyBackedBytes,
}

struct Plugin(Py<PyAny>);

impl Plugin {
    /// PJRT carries only a code and a message, so an exception becomes those.
    fn ask<T>(&self, question: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> Result<T, Error> {
        Python::attach(|py| question(self.0.bind(py)).map_err(|error| carried(py, error)))
    }
}

fn carried(py: Python, error: PyErr) -> Error {
    let value = error.value(py);
    let fault = match () {
        _ if value.is_instance_of::<ProgramError>() => Fault::Program,
        _ if value.is_instance_of::<UnsupportedError>() => Fault::Unsupported,
        _ if value.is_instance_of::<InternalError>() => Fault::Internal,
        _ if value.is_instance_of::<InputError>() || value.is_instance_of::<PyMemoryError>() => {
            Fault::Input
        }
        // The user has made warnings errors.
        _ if value.is_instance_of::<PyWarning>() => return Error::new(Fault::Input, error),
        _ if value.is_instance_of::<PyException>() => return Error::internal(error),
        // Such as KeyboardInterrupt. JAX compiles from Python, so it is raised before the user sees
        // this error.
        _ => {
            raise_soon(error);
            return Error::new(Fault::Program, "interrupted");
        }
    };
    Error::new(fault, value)
}

impl Frontend for Plugin {
    fn machine(&self) -> Result<(String, usize), Error> {
        self.ask(|plugin| plugin.call_method0("machine")?.extract())
    }

    fn compile(&self, module: &[u8], options: &[u8]) -> Result<Program, Error> {
        let compiled: Compiled =
            self.ask(|plugin| plugin.call_method1("compile", (module, options))?.extract())?;
        let shapes = |shapes: Vec<_>| {
            shapes
                .into_iter()
                .map(|(element, dims)| Shape { element, dims })
                .collect()
        };
        Ok(Program {
            name: compiled.name,
            model: Model::from_bytes(&compiled.neff)?,
            arguments: shapes(compiled.arguments),
            results: shapes(compiled.results),
            donated: compiled.donated,
            devices: compiled.devices,
            partitions: compiled.partitions,
            assignment: compiled.assignment.to_vec(),
            shardings: compiled.shardings.to_vec(),
        })
    }

    fn execute(&self, run: opentrn_pjrt::Run) -> Result<Ending, Error> {
        let signals = Signals::new();
        let is_interrupted = || signals.poll();
        let mut execute = || {
            let (settings, with_reports) = Python::attach(|py| {
                let with_reports: bool = self.0.call_method0(py, "wants_reports")?.extract(py)?;
                PyResult::Ok((settings::current(py)?, with_reports))
            })?;
            let mut options = settings.options();
            options.give_up = Some(&is_interrupted);
            let record = |report| {
                Python::attach(|py| self.0.call_method1(py, "record", (report,)).map(drop))
            };
            run(&options, &settings.job, with_reports)
                .map_err(raise)?
                .into_iter()
                .try_for_each(record)
        };
        let outcome = execute();
        Python::attach(|py| match (signals.raised.into_inner(), outcome) {
            (None, Ok(())) => Ok(Ending::Finished),
            (None, Err(error)) if error.is_instance_of::<PyException>(py) => {
                Err(carried(py, error))
            }
            (Some(interruption), _) | (None, Err(interruption)) => {
                raise_soon(interruption);
                Ok(Ending::Interrupted)
            }
        })
    }
}

/// The capsule that `jax._src.xla_bridge.register_plugin` takes.
#[pyfunction]
pub fn pjrt_api<'py>(frontend: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = frontend.py();
    let table = opentrn_pjrt::table(Plugin(frontend.unbind()));
    // SAFETY: the table and the name are static, and the call gives a new reference or null.
    unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            pyo3::ffi::PyCapsule_New(table.cast_mut(), c"pjrt_c_api".as_ptr(), None),
        )
    }
}
