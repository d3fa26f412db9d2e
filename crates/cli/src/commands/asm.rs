use std::path::PathBuf;

use opentrn_runtime::{Error, Fault};

use super::{as_paths, save};
use crate::mistaken::{Kind, advise};

/// Assembles text into a NEFF
#[derive(clap::Args)]
pub struct Asm {
    /// A file of assembly, or a folder that `disasm` wrote
    source: PathBuf,
    /// The NEFF to write
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
}

impl Asm {
    pub fn execute(self) -> Result<(), Error> {
        if opentrn_tensors::map(&self.source)
            .is_ok_and(|file| opentrn_neff::Header::is_plausible(&file))
        {
            return Err(Error::new(
                Fault::Input,
                "this is a NEFF already; `opentrn disasm` makes text of it",
            )
            .in_file(&self.source));
        }
        let assembly = opentrn_asm::assemble_path(&self.source)
            .map_err(|error| advise(error.into(), &self.source, &[Kind::Assembly]))?;
        let file = assembly
            .neff
            .to_bytes(&[])
            .map_err(|error| Error::from(error).in_file(&self.source))?;
        save(&self.output, &file, &as_paths(&assembly.sources))
    }
}
