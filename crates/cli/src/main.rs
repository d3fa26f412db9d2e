//! The `opentrn` command. Internal: the commands are the public surface, not this crate.

mod commands;
mod interrupt;
mod mistaken;
mod monitor;
mod neuronx_cc;
mod preview;
mod sdk;
mod stablehlo;
mod terminal;
mod xtensa;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use opentrn_runtime::Fault;

const AFTER_HELP: &str = "\
Examples:
  opentrn run model.neff --inputs in.safetensors --outputs out.safetensors
  opentrn check model.neff
  opentrn profile model.neff --html report.html
  opentrn exec -- python kernel.py

Exit status: 0 fine; 1 the program being run is at fault; 2 bad input or usage; 3 not supported.";

/// Runs programs for AWS Trainium and Inferentia2 on any CPU.
#[derive(Parser)]
#[command(name = "opentrn", version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: commands::Command,
}

impl Arguments {
    /// A variable that is set to nothing counts as not set, as it does for libnrt and Python.
    fn read() -> Arguments {
        let is_empty = |name| std::env::var_os(name).is_some_and(|value| value.is_empty());
        let mut command = Arguments::command().mut_subcommands(|command| {
            command.mut_args(|option| match option.get_env().map(ToOwned::to_owned).is_some_and(is_empty) {
                true => option.env(None),
                false => option,
            })
        });
        Arguments::from_arg_matches(&command.get_matches_mut())
            .unwrap_or_else(|error| error.format(&mut command).exit())
    }
}

fn main() -> ExitCode {
    interrupt::watch();
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        usual_hook(panic);
        terminal::say("This is a bug in opentrn, not in your files. Please report it, with the command that you ran.");
    }));
    let result = match neuronx_cc::arguments() {
        Some(arguments) => neuronx_cc::main(&arguments),
        None => Arguments::read().command.execute(),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    terminal::say(&format!("error: {error}"));
    ExitCode::from(match error.fault() {
        Fault::Program => 1,
        Fault::Input => 2,
        _ => 3,
    })
}
