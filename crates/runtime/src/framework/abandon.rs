//! Work that cannot stop halfway, and yet must not outlast Ctrl-C or the machine's memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;

use opentrn_tensors::heap::{Exhausted, halting_when_exhausted};

use super::signals::BETWEEN_POLLS;
use crate::{Error, catching_panics, in_default_float_mode};

/// That of a main thread on Linux, for which the limits on nesting were chosen.
const STACK_BYTES: usize = 8 << 20;

pub enum Abandoned<E> {
    /// The work itself failed.
    Failed(Error),
    /// With the message for the user.
    OutOfMemory(String),
    /// The poll failed.
    Interrupted(E),
}

/// Gives `work` a thread, which is left to itself if `poll` fails or memory runs out.
pub fn abandonable<T: Send + 'static, E>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    poll: impl Fn() -> Result<(), E>,
) -> Result<T, Abandoned<E>> {
    let (finish, finished) = channel();
    let lacking = Arc::new(AtomicUsize::new(0));
    let wanted = lacking.clone();
    let guarded = || catching_panics(|| in_default_float_mode(work));
    let run = move || drop(finish.send(halting_when_exhausted(&wanted, guarded)));
    let started = thread::Builder::new().stack_size(STACK_BYTES).spawn(run);
    started
        .map_err(|cause| Abandoned::OutOfMemory(format!("out of memory or of threads: {cause}")))?;
    loop {
        match finished.recv_timeout(BETWEEN_POLLS) {
            Ok(outcome) => return outcome.map_err(Abandoned::Failed),
            Err(RecvTimeoutError::Disconnected) => {
                let error = Error::internal("a thread gave no result");
                return Err(Abandoned::Failed(error));
            }
            Err(RecvTimeoutError::Timeout) => poll().map_err(Abandoned::Interrupted)?,
        }
        if let bytes @ 1.. = lacking.load(Ordering::Acquire) {
            return Err(Abandoned::OutOfMemory(Exhausted(bytes).to_string()));
        }
    }
}
