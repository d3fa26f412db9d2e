//! The `opentrn` command. Internal: the commands are the public surface, not this crate.

mod commands;
mod interrupt;
mod linux;
mod mistaken;
mod monitor;
mod neuron_profile;
mod neuronx_cc;
mod preview;
mod sdk;
mod sides;
mod stablehlo;
mod terminal;
mod xtensa;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::sync::OnceLock;

use clap::Parser;
use opentrn_runtime::settings::Settings;
use opentrn_runtime::{Error, Fault, catching_panics};
use opentrn_tensors::heap::Allocator;

use commands::Command;

const AFTER_HELP: &str = "\
Examples:
  opentrn run model.neff --inputs in.safetensors --outputs out.safetensors
  opentrn check model.neff
  opentrn profile model.neff --html report.html
  opentrn exec -- python kernel.py

Exit status: 0 fine; 1 the program being run is at fault; 2 bad input or usage; 3 not supported;
4 a bug in opentrn.";

/// Runs programs for AWS Trainium and Inferentia2 on any CPU.
#[derive(Parser)]
#[command(name = "opentrn", version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

static SETTINGS: OnceLock<Settings> = OnceLock::new();

/// What the environment said as the command began.
fn settings() -> &'static Settings {
    SETTINGS.get_or_init(Settings::default)
}

fn execute(command: Command) -> Result<(), Error> {
    // The variables of a program that we only start are its own to judge.
    if !matches!(command, Command::Exec(_) | Command::Env(_)) {
        let _ = SETTINGS.set(Settings::from_environment()?);
    }
    command.execute()
}

/// The arguments, if we were started by the name of a vendor's command, or as `opentrn NAME`.
fn arguments_as(name: &str) -> Option<Vec<OsString>> {
    let mut all = std::env::args_os();
    let own = all.next()?;
    let is_named = Path::new(&own).file_name().is_some_and(|file| file == name);
    (is_named || all.next()? == name).then(|| all.collect())
}

fn main() -> ExitCode {
    interrupt::watch();
    let result = catching_panics(|| {
        if let Some(arguments) = arguments_as(neuronx_cc::NAME) {
            neuronx_cc::main(&arguments)
        } else if let Some(arguments) = arguments_as(neuron_profile::NAME) {
            neuron_profile::main(arguments)
        } else {
            execute(Arguments::parse().command)
        }
    });
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    terminal::say(&format!("error: {error}"));
    ExitCode::from(match error.fault() {
        Fault::Program => 1,
        Fault::Input => 2,
        Fault::Unsupported => 3,
        _ => 4,
    })
}
