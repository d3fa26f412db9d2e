//! Letting Ctrl-C, or any signal whose handler raises, end native work.
//!
//! Python runs handlers only on its main thread, and only when asked. So the thread that called us
//! asks now and then, either between the steps of the work or while another thread does it.
#![allow(unsafe_code, reason = "a call into the interpreter")]

use std::ffi::{c_int, c_void};

use opentrn_runtime::Error;
use opentrn_runtime::framework::{self, Abandoned, Signals};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

use crate::raise;

fn run_handlers() -> PyResult<()> {
    Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))
}

/// For work that asks whether to give up.
pub fn watch() -> Signals<PyErr> {
    Signals::new(run_handlers)
}

/// For work that cannot stop halfway, and owns all that it uses. It gets a thread, which is left to
/// itself if a signal's handler raises or memory runs out.
pub fn abandonable<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> PyResult<T> {
    py.detach(|| framework::abandonable(work, run_handlers))
        .map_err(|why| match why {
            Abandoned::Failed(error) => raise(error),
            Abandoned::OutOfMemory(message) => PyMemoryError::new_err(message),
            Abandoned::Interrupted(exception) => exception,
        })
}

/// Raises on the main thread as soon as it next runs Python, for a caller through which no
/// exception can pass.
pub fn raise_soon(error: PyErr) {
    extern "C" fn restore(error: *mut c_void) -> c_int {
        // SAFETY: it is the box made below, and the interpreter makes each pending call once.
        let error = unsafe { Box::from_raw(error.cast::<PyErr>()) };
        Python::attach(|py| error.restore(py));
        -1
    }
    // SAFETY: any thread may call this. If its queue is full, the box is only leaked.
    unsafe { pyo3::ffi::Py_AddPendingCall(Some(restore), Box::into_raw(Box::new(error)).cast()) };
}
