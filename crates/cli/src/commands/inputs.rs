//! The options of commands that make up a program's inputs unless they are given some.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Inputs {
    /// The inputs, as for `run` [default: made up]
    #[arg(id = "inputs", long = "inputs", short = 'i', value_name = "IN")]
    pub path: Option<PathBuf>,
    /// Make up the inputs, which is the default here
    #[arg(long, conflicts_with = "inputs")]
    random_inputs: bool,
    /// The seed of the made-up inputs
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "inputs")]
    pub seed: u64,
}
