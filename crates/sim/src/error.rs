//! Why a program was refused or stopped.

use std::fmt;

use opentrn_isa::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The caller's buffers or options, or a file that contradicts itself.
    BadInput,
    Unsupported,
    Deadlock,
    OutOfBounds,
    /// An instruction that the chip would not accept.
    Illegal,
    StepLimit,
    /// The ranks disagree, or another has failed or is missing.
    Collective,
}

/// One instruction of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub core: usize,
    pub engine: Engine,
    /// The position in the engine's stream, from 0.
    pub index: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "core {}, {} instruction {}",
            self.core, self.engine, self.index
        )
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    /// The instruction at fault, which the message also shows.
    pub place: Option<Place>,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, cause: fmt::Arguments) -> Error {
        let prefix = match kind {
            ErrorKind::BadInput | ErrorKind::Collective | ErrorKind::StepLimit => "",
            ErrorKind::Unsupported => "not supported: ",
            ErrorKind::Deadlock => "deadlock: ",
            ErrorKind::OutOfBounds => "out of bounds: ",
            ErrorKind::Illegal => "illegal instruction: ",
        };
        Error {
            kind,
            place: None,
            message: format!("{prefix}{cause}"),
        }
    }

    /// Without the words that name the kind.
    pub(crate) fn plain(kind: ErrorKind, message: String) -> Error {
        Error {
            kind,
            place: None,
            message,
        }
    }

    pub(crate) fn at(self, place: Place, instruction: &str) -> Error {
        Error {
            kind: self.kind,
            place: Some(place),
            message: format!("{}\n  at {place}: {instruction}", self.message),
        }
    }

    pub(crate) fn noting(self, note: fmt::Arguments) -> Error {
        Error {
            message: format!("{} ({note})", self.message),
            ..self
        }
    }
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! error {
    ($kind:ident, $($cause:tt)*) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($cause)*))
    };
}

macro_rules! ensure {
    ($holds:expr, $($error:tt)*) => {
        if !$holds {
            return Err($crate::error::error!($($error)*));
        }
    };
}
pub(crate) use {ensure, error};
