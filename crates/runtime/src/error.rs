use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use opentrn_sim::ErrorKind;

/// Whose fault a stop is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The program being run: a deadlock, an access out of bounds, an illegal instruction, too many
    /// steps.
    Program,
    /// The caller: a damaged file, a wrong tensor, a destination that cannot be written, too little
    /// memory.
    Input,
    /// Nobody's: the program may be sound, but needs something that opentrn lacks or that `strict`
    /// forbids.
    Unsupported,
    /// opentrn's: a panic, or a pass that made what its verifier refuses.
    Internal,
}

/// Why something was not done. `Display` gives the cause and, where there is one, the fix.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    fault: Fault,
    message: String,
    stop: Option<ErrorKind>,
}

impl Error {
    /// An error of the caller's own, such as one for [`Rank::each`](crate::Rank::each) to pass on.
    pub fn new(fault: Fault, message: impl ToString) -> Error {
        Error {
            fault,
            message: message.to_string(),
            stop: None,
        }
    }

    /// A bug of ours. For opentrn's own crates.
    #[doc(hidden)]
    pub fn internal(what: impl std::fmt::Display) -> Error {
        Error::new(
            Fault::Internal,
            format!("a bug in opentrn, not in your program; please report it: {what}"),
        )
    }

    /// Whose fault it is.
    pub fn fault(&self) -> Fault {
        self.fault
    }

    /// For opentrn's own crates.
    #[doc(hidden)]
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Why the emulator stopped, if it was the emulator. For opentrn's own crates.
    #[doc(hidden)]
    pub fn stop(&self) -> Option<ErrorKind> {
        self.stop
    }

    pub(crate) fn saying(self, message: String) -> Error {
        Error { message, ..self }
    }

    /// Names the file that the message is about.
    pub fn in_file(self, path: &Path) -> Error {
        Error {
            message: format!("{}: {}", path.display(), self.message),
            ..self
        }
    }

    #[doc(hidden)]
    pub fn of_emulator(error: opentrn_sim::Error) -> Error {
        let fault = match error.kind {
            ErrorKind::BadInput => Fault::Input,
            ErrorKind::Unsupported => Fault::Unsupported,
            ErrorKind::Collective => Fault::Program,
            ErrorKind::Deadlock
            | ErrorKind::OutOfBounds
            | ErrorKind::Illegal
            | ErrorKind::StepLimit => Fault::Program,
        };
        Error {
            stop: Some(error.kind),
            ..Error::new(fault, error)
        }
    }
}

/// Makes an error of a panic in `work`. Every interface goes through this. For opentrn's own
/// crates.
pub fn catching_panics<T>(work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or_else(|| panic.downcast_ref::<&str>().copied());
        Err(match text.unwrap_or("a panic") {
            // The standard library panics when there is no room for a thread's stack.
            text if text.starts_with("failed to spawn thread") => {
                Error::new(Fault::Input, format!("out of memory or of threads: {text}"))
            }
            text => Error::internal(text),
        })
    })
}

/// For a file that is at fault, or that is sound and needs what opentrn lacks.
fn refusal_of_input(is_unsupported: bool, cause: impl ToString) -> Error {
    let fault = match is_unsupported {
        true => Fault::Unsupported,
        false => Fault::Input,
    };
    Error::new(fault, cause)
}

#[doc(hidden)]
impl From<opentrn_neff::Error> for Error {
    fn from(error: opentrn_neff::Error) -> Error {
        let unsupported = matches!(error, opentrn_neff::Error::Unsupported(_));
        refusal_of_input(unsupported, error)
    }
}

#[doc(hidden)]
impl From<opentrn_asm::Error> for Error {
    fn from(error: opentrn_asm::Error) -> Error {
        refusal_of_input(error.unsupported, error)
    }
}

#[doc(hidden)]
impl From<opentrn_xtensa::Refusal> for Error {
    fn from(refusal: opentrn_xtensa::Refusal) -> Error {
        refusal_of_input(refusal.unsupported, refusal)
    }
}

#[doc(hidden)]
impl From<opentrn_tensors::Error> for Error {
    fn from(error: opentrn_tensors::Error) -> Error {
        Error::new(Fault::Input, error)
    }
}
