use std::path::{Path, PathBuf};

use opentrn_neff::Member;
use opentrn_runtime::{Error, Loaded};
use opentrn_tensors::atomic;

use super::as_paths;
use super::compile::CompilerFlags;
use crate::{terminal, xtensa};

/// Turns a NEFF into text that can be edited and assembled again
#[derive(clap::Args)]
pub struct Disasm {
    /// A NEFF, HLO, assembly, or an Xtensa ELF file
    program: PathBuf,
    /// The folder to write; without it, the text is printed and the data files are left out
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten, next_help_heading = "For HLO")]
    compiler: CompilerFlags,
}

impl Disasm {
    pub fn execute(self) -> Result<(), Error> {
        if let Some(listing) = xtensa::of_file(&self.program)? {
            return match &self.output {
                Some(folder) => write(folder, &[listing], &[&self.program]),
                None => terminal::print(&String::from_utf8_lossy(&listing.data)),
            };
        }
        let Loaded { neff, sources } = self.compiler.open(&self.program)?;
        let libraries = xtensa::of_neff(&neff);
        match &self.output {
            Some(folder) => write(
                folder,
                &[opentrn_asm::disassemble(&neff), libraries].concat(),
                &as_paths(&sources),
            ),
            None => {
                terminal::print(&(opentrn_asm::listing(&neff) + &xtensa::as_comments(&libraries)))
            }
        }
    }
}

fn write(folder: &Path, files: &[Member], sources: &[&Path]) -> Result<(), Error> {
    atomic::check_folder(folder, sources)?;
    if folder.is_dir() {
        files
            .iter()
            .try_for_each(|file| atomic::check_file(&folder.join(&file.name), sources))?;
    }
    Ok(atomic::write_folder(folder, |staging| {
        files
            .iter()
            .try_for_each(|file| std::fs::write(staging.join(&file.name), &file.data))
    })?)
}
