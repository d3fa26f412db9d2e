//! One file for each command: its arguments, and an `execute` that calls the crates which do the
//! work.

mod asm;
mod check;
mod compile;
mod completions;
mod custom_op;
mod debug;
mod disasm;
mod doctor;
mod env;
mod exec;
mod inputs;
mod inspect;
mod ls;
mod profile;
mod ranks;
mod run;
mod top;
mod verify;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use opentrn_runtime::Error;
use opentrn_tensors::atomic;

pub use compile::compile_file;

#[derive(clap::Subcommand)]
pub enum Command {
    Run(run::Run),
    Compile(compile::Compile),
    Verify(verify::Verify),
    Check(check::Check),
    Debug(debug::Debug),
    Inspect(inspect::Inspect),
    Profile(profile::Profile),
    Disasm(disasm::Disasm),
    Asm(asm::Asm),
    CustomOp(custom_op::CustomOp),
    Exec(exec::Exec),
    Env(env::Env),
    Doctor(doctor::Doctor),
    Ls(ls::Ls),
    Top(top::Top),
    Completions(completions::Completions),
}

impl Command {
    pub fn execute(self) -> Result<(), Error> {
        match self {
            Command::Run(command) => command.execute(),
            Command::Compile(command) => command.execute(),
            Command::Verify(command) => command.execute(),
            Command::Check(command) => command.execute(),
            Command::Debug(command) => command.execute(),
            Command::Inspect(command) => command.execute(),
            Command::Profile(command) => command.execute(),
            Command::Disasm(command) => command.execute(),
            Command::Asm(command) => command.execute(),
            Command::CustomOp(command) => command.execute(),
            Command::Exec(command) => command.execute(),
            Command::Env(command) => command.execute(),
            Command::Doctor(command) => command.execute(),
            Command::Ls(command) => command.execute(),
            Command::Top(command) => command.execute(),
            Command::Completions(command) => command.execute(),
        }
    }
}

fn thread_count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "expected a whole number from 1")
}

fn as_paths(paths: &[PathBuf]) -> Vec<&Path> {
    paths.iter().map(PathBuf::as_path).collect()
}

/// Writes a whole file or none, and never in place of one of `inputs`.
pub fn save(path: &Path, content: &[u8], inputs: &[&Path]) -> Result<(), Error> {
    atomic::check_file(path, inputs)?;
    Ok(atomic::write_file(path, |file| file.write_all(content))?)
}
