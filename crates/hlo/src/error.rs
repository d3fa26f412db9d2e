//! Errors that name the operation, its shapes and its source line.

use std::fmt;

use crate::shape::Joined;
use crate::{Computation, Instruction, Metadata};

pub(crate) const OPERANDS_SHOWN: usize = 8;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The input is not valid HLO: exit status 2.
    Malformed,
    /// The input is valid, but beyond this implementation: exit status 3.
    Unsupported,
    /// One of our own passes has made something that is not valid: exit status 4.
    Internal,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub fault: Fault,
    pub message: String,
    /// The lines below the message: the operation, then where it is. Empty until it is known.
    pub place: Vec<String>,
}

impl Error {
    pub fn malformed(message: impl Into<String>) -> Self {
        Self {
            fault: Fault::Malformed,
            message: message.into(),
            place: Vec::new(),
        }
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self {
            fault: Fault::Unsupported,
            message: message.into(),
            place: Vec::new(),
        }
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self {
            fault: Fault::Internal,
            message: message.into(),
            place: Vec::new(),
        }
    }

    /// Blames an instruction of `computation`, unless something is blamed already.
    pub fn at(self, computation: &Computation, instruction: &Instruction) -> Self {
        self.at_text(
            computation.describe(instruction),
            instruction.text_line,
            instruction.metadata.as_deref(),
        )
    }

    pub(crate) fn at_text(
        mut self,
        operation: String,
        text_line: u32,
        metadata: Option<&Metadata>,
    ) -> Self {
        if self.place.is_empty() {
            self.place.push(format!("in   {operation}"));
            self.place
                .extend((text_line > 0).then(|| format!("at   line {text_line} of the HLO text")));
            self.place
                .extend(metadata.map(|metadata| format!("from {metadata}")));
        }
        self
    }
}

impl Computation {
    /// An instruction with its shapes, as in `sum = f32[2] add(f32[2] x, f32[2] y)`.
    pub fn describe(&self, instruction: &Instruction) -> String {
        let operands = instruction.operands.iter().take(OPERANDS_SHOWN).map(|id| {
            match self.instructions.get(id.index()) {
                Some(operand) => format!("{} {}", operand.shape, operand.name),
                None => "?".to_owned(),
            }
        });
        let more = if instruction.operands.len() > OPERANDS_SHOWN {
            ", ..."
        } else {
            ""
        };
        let Instruction {
            name, shape, op, ..
        } = instruction;
        format!(
            "{name} = {shape} {}({}{more})",
            op.name(),
            Joined(operands, ", ")
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.fault {
            Fault::Malformed => "malformed HLO",
            Fault::Unsupported => "not supported",
            Fault::Internal => "a bug in opentrn, not in your graph; please report it",
        };
        write!(f, "{kind}: {}", self.message)?;
        self.place
            .iter()
            .try_for_each(|line| write!(f, "\n  {line}"))
    }
}

impl std::error::Error for Error {}
