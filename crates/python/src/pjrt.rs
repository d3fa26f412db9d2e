//! Answers the PJRT library's questions, with `opentrn._pjrt` as its host.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};

use opentrn_runtime::framework::{Bridge, Host, Question, Stop, is_main_thread};
use opentrn_runtime::{Error, Fault};
use pyo3::exceptions::{PyException, PyMemoryError, PyWarning};
use pyo3::prelude::*;

use crate::signals::raise_soon;
use crate::{InputError, InternalError, ProgramError, UnsupportedError};

/// Every execution asks. `torch_xla` executes on threads that must not wait for the GIL.
static WANTS_REPORTS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// What ended a callback, if it is to end the call too. jaxlib passes on only its text.
    static HELD: Cell<Option<PyErr>> = const { Cell::new(None) };
}

struct Interpreter;

impl Host for Interpreter {
    fn answer(question: Question, json: &[u8], data: &[u8]) -> Result<Vec<u8>, Stop> {
        let function = match question {
            Question::Convert => "convert",
            Question::Built => "built",
            Question::Record => "record",
            Question::WantsReports => {
                return Ok(vec![1; WANTS_REPORTS.load(Ordering::Relaxed).into()]);
            }
            Question::Poll => {
                let poll = |py: Python| HELD.take().map_or_else(|| py.check_signals(), Err);
                let polled = Python::try_attach(|py| poll(py).map_err(interrupted));
                return polled.unwrap_or(Ok(())).map(|()| Vec::new());
            }
        };
        let call = |py: Python| -> PyResult<Option<Vec<u8>>> {
            let host = py.import("opentrn._pjrt")?;
            host.call_method1(function, (json, data))?.extract()
        };
        Python::try_attach(|py| call(py).map_err(|error| carried(py, error)))
            .unwrap_or(Err(Stop::Interrupted))
            .map(Option::unwrap_or_default)
    }
}

fn interrupted(exception: PyErr) -> Stop {
    raise_soon(exception);
    Stop::Interrupted
}

/// PJRT carries only a code and a message, so an exception becomes those.
fn carried(py: Python, error: PyErr) -> Stop {
    let value = error.value(py);
    let fault = match () {
        _ if value.is_instance_of::<ProgramError>() => Fault::Program,
        _ if value.is_instance_of::<UnsupportedError>() => Fault::Unsupported,
        _ if value.is_instance_of::<InternalError>() => Fault::Internal,
        _ if value.is_instance_of::<InputError>() || value.is_instance_of::<PyMemoryError>() => {
            Fault::Input
        }
        // The user has made warnings errors.
        _ if value.is_instance_of::<PyWarning>() => return Error::new(Fault::Input, error).into(),
        _ if value.is_instance_of::<PyException>() => return Error::internal(error).into(),
        // Such as KeyboardInterrupt.
        _ => return interrupted(error),
    };
    Error::new(fault, value).into()
}

/// The address that the library's `OpentrnAttachHost` takes.
#[pyfunction]
fn pjrt_host() -> usize {
    Bridge::address_of::<Interpreter>()
}

#[pyfunction]
fn want_reports(are_wanted: bool) {
    WANTS_REPORTS.store(are_wanted, Ordering::Relaxed);
}

/// Makes the call that this thread is in raise `exception`, if this is the main thread.
#[pyfunction]
fn hold_interruption(exception: Bound<PyAny>) {
    if is_main_thread() {
        HELD.set(Some(PyErr::from_value(exception)));
    }
}

pub fn add_to(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(pjrt_host, module)?)?;
    module.add_function(wrap_pyfunction!(hold_interruption, module)?)?;
    module.add_function(wrap_pyfunction!(want_reports, module)?)
}
