use std::ffi::OsString;
use std::path::PathBuf;

use opentrn_isa::Generation;
use opentrn_runtime::{Error, settings};
use opentrn_tensors::atomic;
use opentrn_xtensa::toolchain;

use super::compile::target_parser;
use super::{as_paths, save};
use crate::terminal;

/// Builds operators in C for the GpSimd Engine
#[derive(clap::Args)]
pub struct CustomOp {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    Build(Build),
    /// Prints opentrn.h, which `build` supplies by itself
    Header,
}

/// Compiles and links a library of operators with Debian's Xtensa GCC
#[derive(clap::Args)]
struct Build {
    /// Files of C or assembly
    #[arg(required = true)]
    sources: Vec<PathBuf>,
    /// The library to write [default: the first source, ending in .elf]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many cores run each operator: 1 or 8
    #[arg(long, value_name = "N", default_value_t = 8)]
    cores: u32,
    /// The chip. trn3 has a form of library of its own [default: the environment's, or trn2]
    #[arg(long, value_name = "CHIP", ignore_case = true, value_parser = target_parser())]
    target: Option<Generation>,
    /// More options for the compiler, such as -DNAME=VALUE or -Iinclude
    #[arg(last = true)]
    flags: Vec<OsString>,
}

impl CustomOp {
    pub fn execute(self) -> Result<(), Error> {
        match self.action {
            Action::Build(build) => build.execute(),
            Action::Header => terminal::print(toolchain::HEADER),
        }
    }
}

impl Build {
    fn execute(self) -> Result<(), Error> {
        let output = self
            .output
            .unwrap_or_else(|| self.sources[0].with_extension("elf"));
        let sources = as_paths(&self.sources);
        atomic::check_file(&output, &sources)?;
        let compiler = settings::chosen_xtensa_compiler();
        let for_trn3 = self.target.or(settings::chosen_target()?) == Some(Generation::Trn3);
        let built = toolchain::build(
            compiler.as_deref(),
            &self.sources,
            &self.flags,
            self.cores,
            for_trn3,
        )?;
        if !built.messages.is_empty() {
            terminal::say(&built.messages);
        }
        save(&output, &built.elf, &sources)?;
        let operators: Vec<_> = built.library.operators().collect();
        let cores = if self.cores == 1 {
            "one core"
        } else {
            "eight cores"
        };
        terminal::print(&format!(
            "{}: {} on {cores}\n",
            output.display(),
            operators.join(", ")
        ))
    }
}
