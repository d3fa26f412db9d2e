//! Why a kernel did not compile, and what it does that its author should hear of.

use std::fmt::{self, Display, Formatter};

use opentrn_isa::Memory;

use crate::ir::{Chip, Kernel, Origin, Statement};

/// The kinds of tile that a message lists: about a screenful.
const MOST_LISTED: usize = 20;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The kernel breaks a rule of the IR or of the chip: the fault of whoever built it.
    #[error("{0}")]
    Invalid(Box<Diagnostic>),
    /// The kernel is valid, but passes a limit of the chip or of the file format.
    #[error("{0}")]
    TooLarge(Box<Diagnostic>),
    /// The kernel is valid, but no spill makes room for some statement's tiles.
    #[error("{0}")]
    Overflow(Box<Overflow>),
}

impl Error {
    /// What it is about. The file is empty if that is not known.
    pub fn origin(&self) -> &Origin {
        match self {
            Error::Invalid(diagnostic) | Error::TooLarge(diagnostic) => &diagnostic.origin,
            Error::Overflow(overflow) => &overflow.origin,
        }
    }

    pub(crate) fn invalid(message: impl Display) -> Error {
        Error::Invalid(Diagnostic::new(message, &Origin::default()))
    }

    pub(crate) fn too_large(message: impl Display) -> Error {
        Error::TooLarge(Diagnostic::new(message, &Origin::default()))
    }

    pub(crate) fn in_statement(kernel: &Kernel, statement: &Statement, why: impl Display) -> Error {
        let origin = kernel.origins.get(statement.origin.index());
        let mut diagnostic = Diagnostic::new(why, origin.unwrap_or(&Origin::default()));
        diagnostic.statement = Some(statement.to_string());
        Error::Invalid(diagnostic)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic {
    pub message: String,
    /// In the text form.
    pub statement: Option<String>,
    pub origin: Origin,
}

impl Diagnostic {
    pub(crate) fn new(message: impl Display, origin: &Origin) -> Box<Diagnostic> {
        Box::new(Diagnostic {
            message: message.to_string(),
            statement: None,
            origin: origin.clone(),
        })
    }
}

fn write_origin(f: &mut Formatter, origin: &Origin) -> fmt::Result {
    if !origin.name.is_empty() {
        write!(f, "\n  for: {}", origin.name)?;
    }
    if !origin.file.is_empty() {
        write!(f, "\n  at: {}:{}", origin.file, origin.line)?;
    }
    Ok(())
}

impl Display for Diagnostic {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(statement) = &self.statement {
            write!(f, "\n  in: {statement}")?;
        }
        write_origin(f, &self.origin)
    }
}

/// A statement at which the live tiles do not fit their memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Overflow {
    pub chip: &'static Chip,
    pub memory: Memory,
    /// The statement's.
    pub origin: Origin,
    /// The bytes of each partition that tiles may use.
    pub room: u32,
    /// The bytes that the live tiles take together. Pinned tiles may share some.
    pub needed: u64,
    /// Whether spills made room, so that this is only a warning.
    pub is_spilled: bool,
    /// The largest first.
    pub tiles: Vec<LiveTiles>,
}

/// Tiles of one size and label.
#[derive(Clone, Debug, PartialEq)]
pub struct LiveTiles {
    pub count: usize,
    /// What each takes of a partition.
    pub bytes: u64,
    pub name: String,
    pub dtype: String,
    pub shape: Vec<u64>,
    /// Where they were made.
    pub origin: Origin,
}

impl Overflow {
    /// A summary, and then a line for each kind of tile.
    pub fn message(&self) -> String {
        let headline = match (self.memory, self.is_spilled) {
            (Memory::Sbuf, false) => "SBUF overflow",
            (Memory::Psum, false) => "PSUM overflow",
            (Memory::Sbuf, true) => "SBUF overflow, so tiles are spilled to HBM",
            (Memory::Psum, true) => "PSUM overflow, so tiles are spilled to SBUF",
        };
        let count: usize = self.tiles.iter().map(|tiles| tiles.count).sum();
        let mut text = format!(
            "{headline}: {count} live tiles take {} bytes in each partition, and {} has {}",
            self.needed, self.chip.name, self.room
        );
        if self.needed <= self.room.into() {
            text += ", but what is free lies in pieces that are too small";
        }
        if self.memory == Memory::Psum {
            text += &format!(" (a tile takes whole banks of {})", Chip::PSUM_BANK_BYTES);
        }
        for tiles in self.tiles.iter().take(MOST_LISTED) {
            text += &format!("\n{tiles}");
        }
        if self.tiles.len() > MOST_LISTED {
            text += &format!("\n  and {} more kinds", self.tiles.len() - MOST_LISTED);
        }
        text
    }
}

impl Display for Overflow {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&self.message())?;
        write_origin(f, &self.origin)
    }
}

impl Display for LiveTiles {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "  {:4} x {:6} bytes", self.count, self.bytes)?;
        if !self.dtype.is_empty() {
            write!(f, "  {}{:?}", self.dtype, self.shape)?;
        }
        if !self.name.is_empty() {
            write!(f, " '{}'", self.name)?;
        }
        if !self.origin.file.is_empty() {
            write!(f, "  made at {}:{}", self.origin.file, self.origin.line)?;
        } else if !self.origin.name.is_empty() {
            write!(f, "  for {}", self.origin.name)?;
        }
        Ok(())
    }
}
