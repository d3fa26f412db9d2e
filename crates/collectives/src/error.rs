#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The caller's settings or surroundings.
    Input,
    Unsupported,
    /// The ranks disagree, wait for one another, or name what is not there.
    Program,
    /// A rank did not arrive in time.
    Timeout,
    /// Another rank failed or went away. Its own error is the cause.
    Peer,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

macro_rules! error {
    ($kind:ident, $($cause:tt)*) => {
        $crate::Error { kind: $crate::ErrorKind::$kind, message: format!($($cause)*) }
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
