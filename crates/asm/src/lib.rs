//! Whole programs as assembly text, which `docs/assembly.md` describes. Internal: no stability
//! promise.
//!
//! The text of one instruction belongs to `opentrn-isa`; this crate adds the declarations around
//! it.

mod declarations;
mod parse;
mod print;
mod source;
mod syntax;

use std::path::{Path, PathBuf};

use opentrn_neff::Neff;
pub use print::{disassemble, listing};
pub use source::lines;

/// The first word of every program.
const MAGIC: &str = "opentrn-asm";
const VERSION: u32 = 1;
/// The file at which a folder of assembly starts.
pub const MAIN_FILE: &str = "program.tasm";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// Starts with the file and, where there is one, the line.
    pub message: String,
    /// The text may be sound, but needs something that this version lacks.
    pub unsupported: bool,
}

pub struct Assembly {
    pub neff: Neff,
    /// Every file that was read.
    pub sources: Vec<PathBuf>,
}

/// Assembles a file or a pipe, or a folder that has a [`MAIN_FILE`].
pub fn assemble_path(path: &Path) -> Result<Assembly, Error> {
    let main = if path.is_dir() {
        path.join(MAIN_FILE)
    } else {
        path.to_owned()
    };
    let text = opentrn_tensors::map_or_drain(&main);
    assemble_beside(
        &main,
        &text.map_err(|error| Error {
            message: error.to_string(),
            unsupported: false,
        })?,
    )
}

/// Assembles `text`, which was read from the file `main`.
pub fn assemble_beside(main: &Path, text: &[u8]) -> Result<Assembly, Error> {
    let mut files = source::Files::beside(main);
    let neff = parse::program(&main.display().to_string(), text, &mut files)?;
    Ok(Assembly {
        neff,
        sources: files.read,
    })
}

/// Assembles text that names no other file.
pub fn assemble(text: impl AsRef<[u8]>) -> Result<Neff, Error> {
    parse::program("assembly", text.as_ref(), &mut source::Files::default())
}

/// Whether a file starts as assembly does.
pub fn is_assembly(file: &[u8]) -> bool {
    let start = opentrn_tensors::text::opening(file);
    let first = source::lines(&start)
        .next()
        .and_then(|(_, line)| line.split_whitespace().next());
    first.is_some_and(|word| word.eq_ignore_ascii_case(MAGIC))
}
