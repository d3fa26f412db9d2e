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

pub(crate) type Result<T> = std::result::Result<T, Error>;
