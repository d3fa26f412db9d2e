/// Why a NEFF could not be read or written. The caller adds the file's name.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The file is damaged, inconsistent, past a limit, or no NEFF at all.
    #[error("{0}")]
    Invalid(String),
    /// The file may be sound, but uses something whose meaning we do not know.
    #[error("{0} is not supported")]
    Unsupported(String),
}

impl Error {
    /// Says where the fault lies.
    pub(crate) fn within(self, place: impl std::fmt::Display) -> Error {
        match self {
            Error::Invalid(cause) => Error::Invalid(format!("{place}: {cause}")),
            Error::Unsupported(what) => Error::Unsupported(format!("{place}: {what}")),
        }
    }
}

macro_rules! invalid {
    ($($text:tt)*) => { $crate::Error::Invalid(format!($($text)*)) };
}
macro_rules! unsupported {
    ($($text:tt)*) => { $crate::Error::Unsupported(format!($($text)*)) };
}
/// Returns `Error::Invalid` unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($text:tt)*) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($text)*)));
        }
    };
}
pub(crate) use {ensure, invalid, unsupported};
