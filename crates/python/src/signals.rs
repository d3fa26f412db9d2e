//! Letting Ctrl-C, or any signal whose handler raises, end native work.
//!
//! Python runs handlers only on its main thread, and only when asked. So the thread that called us
//! asks now and then, either between the steps of the work or while another thread does it.
#![allow(unsafe_code, reason = "a call into the interpreter")]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use opentrn_runtime::{Error, catching_panics, in_default_float_mode};
use opentrn_tensors::heap::{Exhausted, halting_when_exhausted};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;

use crate::raise;

/// Looking for a signal takes the GIL, so it is done no more often than this.
const BETWEEN_CHECKS: Duration = Duration::from_millis(100);
/// That of a main thread on Linux, for which the limits on nesting were chosen.
const STACK_BYTES: usize = 8 << 20;

/// For work that asks whether to give up.
pub struct Signals {
    caller: ThreadId,
    checked: Mutex<Instant>,
    pub raised: OnceLock<PyErr>,
}

impl Signals {
    pub fn new() -> Signals {
        Signals {
            caller: thread::current().id(),
            checked: Mutex::new(Instant::now()),
            raised: OnceLock::new(),
        }
    }

    /// Whether a handler has raised. Any thread may ask, but only the caller's looks.
    pub fn poll(&self) -> bool {
        if thread::current().id() == self.caller
            && let Some(mut checked) = self
                .checked
                .lock()
                .ok()
                .filter(|at| at.elapsed() > BETWEEN_CHECKS)
        {
            if let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) {
                let _ = self.raised.set(raised);
            }
            *checked = Instant::now();
        }
        self.raised.get().is_some()
    }
}

/// For work that cannot stop halfway, and owns all that it uses. It gets a thread, which is left to
/// itself if a signal's handler raises or memory runs out.
pub fn abandonable<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> PyResult<T> {
    let (finish, finished) = channel();
    let lacking = Arc::new(AtomicUsize::new(0));
    let wanted = lacking.clone();
    let guarded = || catching_panics(|| in_default_float_mode(work));
    let run = move || drop(finish.send(halting_when_exhausted(&wanted, guarded)));
    let started = thread::Builder::new().stack_size(STACK_BYTES).spawn(run);
    started
        .map_err(|cause| PyMemoryError::new_err(format!("out of memory or of threads: {cause}")))?;
    py.detach(move || {
        loop {
            match finished.recv_timeout(BETWEEN_CHECKS) {
                Ok(outcome) => return outcome.map_err(raise),
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(raise(Error::internal("a thread gave no result")));
                }
                Err(RecvTimeoutError::Timeout) => {
                    Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))?
                }
            }
            if let bytes @ 1.. = lacking.load(Ordering::Acquire) {
                return Err(PyMemoryError::new_err(Exhausted(bytes).to_string()));
            }
        }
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
