//! From a file of any kind that holds a program to its NEFF.

use std::path::{Path, PathBuf};

use opentrn_neff::{Header, Neff};

use crate::Error;

/// A program before it is decoded. For opentrn's own commands; no stability promise.
pub struct Loaded {
    pub neff: Neff,
    /// Every file that was read.
    pub sources: Vec<PathBuf>,
}

impl Loaded {
    pub fn open(path: &Path) -> Result<Loaded, Error> {
        if !path.is_dir() {
            let file = opentrn_tensors::map(path)?;
            let named_assembly = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("tasm"));
            if Header::is_plausible(&file) || !(named_assembly || opentrn_asm::is_assembly(&file)) {
                let neff = Neff::parse(&file).map_err(|error| Error::from(error).in_file(path))?;
                return Ok(Loaded { neff, sources: vec![path.to_owned()] });
            }
        }
        let assembly = opentrn_asm::assemble_path(path)?;
        let neff = through_a_file(&assembly.neff).map_err(|error| error.in_file(path))?;
        Ok(Loaded { neff, sources: assembly.sources })
    }
}

pub(crate) fn parse(file: &[u8]) -> Result<Neff, Error> {
    if !Header::is_plausible(file) && opentrn_asm::is_assembly(file) {
        return through_a_file(&opentrn_asm::assemble(file)?);
    }
    Ok(Neff::parse(file)?)
}

/// So that assembly runs exactly as its NEFF would, and has the same digest.
fn through_a_file(neff: &Neff) -> Result<Neff, Error> {
    Ok(Neff::parse(&neff.to_bytes(&[])?)?)
}
