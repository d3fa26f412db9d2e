//! From a file or folder of any kind that holds a program to its NEFF.

mod compiled;
mod folder;
mod kind;
mod pickle;
mod torchscript;
mod traced;
mod wrapped;

use std::io::Read;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use opentrn_neff::{Header, Neff};

pub use self::compiled::Precompiled;
use self::kind::Kind;
pub use self::kind::is_mlir;
use crate::{CompileOptions, Error, Fault, compile};

/// What a program is, once it has been taken out of whatever held it. For opentrn's own crates.
pub enum Content {
    /// A NEFF.
    Neff(Precompiled),
    /// HLO or StableHLO, in any of their forms.
    Graph(Bytes),
    /// Our assembly text.
    Assembly(Bytes),
}

/// A program as it was found. For opentrn's own crates; no stability promise.
pub struct Source {
    /// The file that holds it.
    pub path: PathBuf,
    /// What is in that file.
    pub content: Content,
    /// The files beside it that were read too.
    pub companions: Vec<PathBuf>,
}

/// A program before it is decoded. For opentrn's own commands; no stability promise.
pub struct Loaded {
    /// Assembled or compiled, if the file was no NEFF.
    pub neff: Neff,
    /// Every file that was read.
    pub sources: Vec<PathBuf>,
}

fn refusal(cause: impl ToString) -> Error {
    Error::new(Fault::Input, cause)
}

impl Content {
    /// Tells what a file's bytes are, and unpacks them.
    pub fn of(file: Bytes) -> Result<Content, Error> {
        Content::named(Path::new(""), file, None)
    }

    /// `number` picks one of several NEFFs.
    fn named(path: &Path, file: Bytes, number: Option<usize>) -> Result<Content, Error> {
        let file = if file.starts_with(&[0x1f, 0x8b]) {
            gunzip(&file)?
        } else {
            file
        };
        match Kind::of(path, &file) {
            _ if file.is_empty() => Err(refusal("the file is empty")),
            Kind::TorchScript => torchscript::read(&file, number).map(Content::Neff),
            Kind::Packed(format) => Err(refusal(format!(
                "this is {format}; unpack it, and name what it holds"
            ))),
            _ if number.is_some() => Err(refusal(
                "only a TorchScript file holds several programs; leave out the #",
            )),
            Kind::Graph => Ok(wrapped::read(&file)?.map_or(Content::Graph(file), Content::Neff)),
            Kind::Assembly => Ok(Content::Assembly(file)),
            Kind::Neff => Ok(Content::Neff(Precompiled::bare(file))),
        }
    }
}

fn gunzip(file: &[u8]) -> Result<Bytes, Error> {
    inflate(MultiGzDecoder::new(file), file.len())
}

/// Reads what `packed` bytes unpack to.
fn inflate(decoder: impl Read, packed: usize) -> Result<Bytes, Error> {
    let limit = opentrn_neff::limits::max_unpacked_bytes(packed as u64);
    let mut content = Vec::new();
    let length = decoder
        .take(limit + 1)
        .read_to_end(&mut content)
        .map_err(|error| {
            refusal(format!(
                "the file is truncated or corrupted: it cannot be unpacked ({error}); copy it again"
            ))
        })?;
    if length as u64 > limit {
        return Err(refusal(format!(
            "its {packed} bytes would unpack to more than the limit of {limit}"
        )));
    }
    Ok(content.into())
}

/// Splits `FILE#N`, unless a file has that whole name.
fn numbered(path: &Path) -> (&Path, Option<usize>) {
    let parts = path
        .to_str()
        .filter(|_| !path.exists())
        .and_then(|name| name.rsplit_once('#'));
    match parts.map(|(file, number)| (Path::new(file), number.parse().ok())) {
        Some((file, number @ Some(_))) => (file, number),
        _ => (path, None),
    }
}

impl Source {
    /// Of a folder's files, a NEFF is preferred to a graph.
    pub fn open(path: &Path) -> Result<Source, Error> {
        if path.is_dir() {
            return folder::program(path);
        }
        let (path, number) = numbered(path);
        let content = Content::named(path, opentrn_tensors::map_or_drain(path)?, number);
        let content = content.map_err(|error| error.in_file(path))?;
        Ok(Source {
            path: path.to_owned(),
            content,
            companions: Vec::new(),
        })
    }

    /// As [`Source::open`], where a graph is expected: a folder's graph is preferred, and so is any
    /// unknown file.
    pub fn open_graph(path: &Path) -> Result<Source, Error> {
        let found = if path.is_dir() {
            folder::graph(path)?
        } else {
            None
        };
        let mut source = Source::open(found.as_deref().unwrap_or(path))?;
        source.content = source.content.presuming_graph();
        Ok(source)
    }

    /// The graph that the compiler left beside this program.
    pub fn graph_beside(&self) -> Option<PathBuf> {
        folder::graph_beside(&self.path)
    }
}

impl Content {
    /// Bytes of no known kind are taken for a NEFF, whose reader says what is wrong. This takes
    /// them for a graph.
    pub fn presuming_graph(self) -> Content {
        match self {
            Content::Neff(neff) if !Header::is_plausible(&neff.file) => Content::Graph(neff.file),
            Content::Assembly(text) => Content::Graph(text),
            other => other,
        }
    }
}

impl Loaded {
    /// HLO is compiled as the environment says.
    pub fn open(path: &Path) -> Result<Loaded, Error> {
        Loaded::open_with(path, compile_by_default)
    }

    /// `compile` is called only if the file holds HLO, and returns its NEFF.
    pub fn open_with(
        path: &Path,
        compile: impl FnOnce(&[u8]) -> Result<Vec<u8>, Error>,
    ) -> Result<Loaded, Error> {
        Loaded::of(Source::open(path)?, compile)
    }

    /// As [`Loaded::open_with`], for a file that has been read.
    pub fn of(
        source: Source,
        compile: impl FnOnce(&[u8]) -> Result<Vec<u8>, Error>,
    ) -> Result<Loaded, Error> {
        let Source {
            path,
            content,
            companions,
        } = source;
        let in_file = |error: Error| error.in_file(&path);
        match content {
            Content::Assembly(text) => {
                let assembly = opentrn_asm::assemble_beside(&path, &text)?;
                Ok(Loaded {
                    neff: through_a_file(&assembly.neff).map_err(in_file)?,
                    sources: assembly.sources,
                })
            }
            other => {
                let neff = neff_of(other, compile).map_err(in_file)?;
                Ok(Loaded {
                    neff,
                    sources: [vec![path], companions].concat(),
                })
            }
        }
    }
}

fn compile_by_default(hlo: &[u8]) -> Result<Vec<u8>, Error> {
    Ok(compile(hlo, &CompileOptions::from_environment()?)?.neff)
}

fn neff_of(
    content: Content,
    compile: impl FnOnce(&[u8]) -> Result<Vec<u8>, Error>,
) -> Result<Neff, Error> {
    match content {
        Content::Neff(neff) => neff.with_weights(),
        Content::Graph(hlo) => Ok(Neff::parse(&compile(&hlo)?)?),
        Content::Assembly(text) => through_a_file(&opentrn_asm::assemble(text)?),
    }
}

pub(crate) fn parse(file: &[u8]) -> Result<Neff, Error> {
    parse_with(file, compile_by_default)
}

/// As [`Loaded::open_with`], from the bytes of a file that names no other. For opentrn's own
/// crates.
pub fn parse_with(
    file: &[u8],
    compile: impl FnOnce(&[u8]) -> Result<Vec<u8>, Error>,
) -> Result<Neff, Error> {
    // A bare NEFF needs no copy.
    if Header::is_plausible(file) {
        return Ok(Neff::parse(file)?);
    }
    neff_of(Content::of(Bytes::copy_from_slice(file))?, compile)
}

/// So that assembly runs exactly as its NEFF would, and has the same digest.
fn through_a_file(neff: &Neff) -> Result<Neff, Error> {
    let mut parsed = Neff::parse(&neff.to_bytes(&[])?)?;
    parsed.origin.provenance = neff.origin.provenance.clone();
    Ok(parsed)
}
