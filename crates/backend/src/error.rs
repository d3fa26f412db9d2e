//! Why a kernel did not compile.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The kernel breaks a rule of the IR or of the chip: the fault of whoever built it.
    #[error("{0}")]
    Invalid(String),
    /// The kernel is valid, but needs more of some memory than the chip has.
    #[error("{0}")]
    TooLarge(String),
}
