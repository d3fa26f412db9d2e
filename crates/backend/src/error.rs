//! Why a kernel did not compile.

use crate::ir::{Kernel, Origin, Statement};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The kernel breaks a rule of the IR or of the chip: the fault of whoever built it.
    #[error("{0}")]
    Invalid(String),
    /// The kernel is valid, but needs more of some memory than the chip has.
    #[error("{0}")]
    TooLarge(String),
}

impl Kernel {
    /// Says which statement a message is about, and where it came from.
    pub(crate) fn locate(&self, statement: &Statement, message: &str) -> String {
        let mut text = format!("{message}\n  in: {statement}");
        if let Some(Origin {
            name, file, line, ..
        }) = self.origins.get(statement.origin as usize)
        {
            if !name.is_empty() {
                text += &format!("\n  for: {name}");
            }
            if !file.is_empty() {
                text += &format!("\n  at: {file}:{line}");
            }
        }
        text
    }
}
