//! How the PJRT library asks things of the Python that loaded it.
//!
//! The library and the Python module are two shared objects of one build, with a heap each. So all
//! that passes between them is one C function, and bytes that the receiver copies.
#![allow(unsafe_code, reason = "a C interface")]

use std::slice;

use crate::{Error, Fault, catching_panics};

#[derive(Clone, Copy)]
#[repr(C)]
pub enum Question {
    /// The HLO of a module, for one device. Comes with JSON that says how to partition it.
    Convert,
    /// Tells of a graph that was compiled or found, as JSON, so that its warnings are given.
    Built,
    /// Any byte, if someone is collecting reports.
    WantsReports,
    /// Gives a report, as JSON.
    Record,
    /// Runs the handlers of signals.
    Poll,
}

pub enum Stop {
    Failed(Error),
    /// The host will raise an exception of its own, as soon as it next runs.
    Interrupted,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Stop {
        Stop::Failed(error)
    }
}

pub trait Host {
    fn answer(question: Question, json: &[u8], data: &[u8]) -> Result<Vec<u8>, Stop>;
}

#[derive(Clone, Copy)]
#[repr(C)]
enum Outcome {
    Answered,
    Interrupted,
    InputFault,
    ProgramFault,
    Unsupported,
    InternalFault,
}

#[repr(C)]
struct Bytes {
    start: *const u8,
    length: usize,
}

impl Bytes {
    fn of(bytes: &[u8]) -> Bytes {
        Bytes {
            start: bytes.as_ptr(),
            length: bytes.len(),
        }
    }

    /// # Safety
    /// The slice that it was made of is still there.
    unsafe fn get(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(self.start, self.length) }
    }
}

/// Copies the answer, or the message of an error, to the asker's heap.
type Keep = unsafe extern "C" fn(*mut Vec<u8>, Bytes);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Bridge(unsafe extern "C" fn(Question, Bytes, Bytes, Keep, *mut Vec<u8>) -> Outcome);

impl Bridge {
    /// The address to give to the library, which takes it as a `Bridge`.
    pub fn address_of<H: Host>() -> usize {
        Bridge(answer::<H>).0 as usize
    }

    pub fn ask(self, question: Question, json: &[u8], data: &[u8]) -> Result<Vec<u8>, Stop> {
        unsafe extern "C" fn keep(kept: *mut Vec<u8>, bytes: Bytes) {
            // SAFETY: `answer` passes on the list below, and bytes that outlive this call.
            unsafe { *kept = bytes.get().to_vec() };
        }
        let mut kept = Vec::new();
        // SAFETY: the function is `answer`, and all that it is given outlives the call.
        let outcome =
            unsafe { self.0(question, Bytes::of(json), Bytes::of(data), keep, &mut kept) };
        let fault = match outcome {
            Outcome::Answered => return Ok(kept),
            Outcome::Interrupted => return Err(Stop::Interrupted),
            Outcome::InputFault => Fault::Input,
            Outcome::ProgramFault => Fault::Program,
            Outcome::Unsupported => Fault::Unsupported,
            Outcome::InternalFault => Fault::Internal,
        };
        Err(Error::new(fault, String::from_utf8_lossy(&kept)).into())
    }
}

/// # Safety
/// Only [`Bridge::ask`] calls it.
unsafe extern "C" fn answer<H: Host>(
    question: Question,
    json: Bytes,
    data: Bytes,
    keep: Keep,
    kept: *mut Vec<u8>,
) -> Outcome {
    // SAFETY: `ask` made both of slices that it still borrows.
    let answer = catching_panics(|| Ok(unsafe { H::answer(question, json.get(), data.get()) }));
    let (outcome, bytes) = match answer.unwrap_or_else(|panic| Err(panic.into())) {
        Ok(bytes) => (Outcome::Answered, bytes),
        Err(Stop::Interrupted) => return Outcome::Interrupted,
        Err(Stop::Failed(error)) => {
            let outcome = match error.fault() {
                Fault::Input => Outcome::InputFault,
                Fault::Program => Outcome::ProgramFault,
                Fault::Unsupported => Outcome::Unsupported,
                Fault::Internal => Outcome::InternalFault,
            };
            (outcome, error.message().into())
        }
    };
    // SAFETY: `ask` gave the function and its list together.
    unsafe { keep(kept, Bytes::of(&bytes)) };
    outcome
}
