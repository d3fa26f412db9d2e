//! The `opentrn` command. Internal: the commands are the public surface, not this crate.

mod commands;
mod monitor;
mod neuronx_cc;
mod preview;
mod sdk;
mod stablehlo;
mod terminal;
mod xtensa;

use std::process::ExitCode;

use clap::Parser;
use opentrn_runtime::Fault;

const EXIT_STATUS: &str =
    "Exit status: 0 fine; 1 the program being run is at fault; 2 bad input or usage; 3 not supported.";

/// Runs programs for AWS Trainium and Inferentia2 on any CPU.
#[derive(Parser)]
#[command(name = "opentrn", version, after_help = EXIT_STATUS)]
struct Arguments {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let usual_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        usual_hook(panic);
        terminal::say("This is a bug in opentrn, not in your files. Please report it, with the command that you ran.");
    }));
    let result = match neuronx_cc::arguments() {
        Some(arguments) => neuronx_cc::main(&arguments),
        None => Arguments::parse().command.execute(),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    terminal::say(&format!("error: {error}"));
    ExitCode::from(match error.fault() {
        Fault::Program => 1,
        Fault::Input => 2,
        _ => 3,
    })
}
