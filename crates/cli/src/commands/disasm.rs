use std::path::PathBuf;

use opentrn_runtime::{Error, Loaded};
use opentrn_tensors::atomic;

use super::as_paths;
use crate::terminal;

/// Turns a NEFF into text that can be edited and assembled again
#[derive(clap::Args)]
pub struct Disasm {
    /// A NEFF
    program: PathBuf,
    /// The folder to write; without it, the text is printed and the data files are left out
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
}

impl Disasm {
    pub fn execute(self) -> Result<(), Error> {
        let Loaded { neff, sources } = Loaded::open(&self.program)?;
        let Some(folder) = self.output else { return terminal::print(&opentrn_asm::listing(&neff)) };
        let (files, sources) = (opentrn_asm::disassemble(&neff), as_paths(&sources));
        atomic::check_folder(&folder, &sources)?;
        if folder.is_dir() {
            files.iter().try_for_each(|file| atomic::check_file(&folder.join(&file.name), &sources))?;
        }
        Ok(atomic::write_folder(&folder, |staging| {
            files.iter().try_for_each(|file| std::fs::write(staging.join(&file.name), &file.data))
        })?)
    }
}
