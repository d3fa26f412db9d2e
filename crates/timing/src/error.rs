#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A damaged trace, or one of another program.
    #[error("{0}")]
    BadInput(String),
    #[error("not supported: {0}")]
    Unsupported(String),
    /// The program could not run on a chip.
    #[error("{0}")]
    Program(String),
}

impl Error {
    /// The same fault, in other words.
    pub(crate) fn map(self, reword: impl FnOnce(String) -> String) -> Error {
        match self {
            Error::BadInput(text) => Error::BadInput(reword(text)),
            Error::Unsupported(text) => Error::Unsupported(reword(text)),
            Error::Program(text) => Error::Program(reword(text)),
        }
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
