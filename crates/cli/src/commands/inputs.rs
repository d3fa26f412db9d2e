//! Reading `--inputs`, and the options of commands that make up a program's inputs unless they are
//! given some.

use std::path::PathBuf;

use opentrn_runtime::{Error, TensorSpec, Tensors};

use super::as_paths;
use super::ranks::of_rank;
use crate::terminal;

const UNUSED_NAMES_SHOWN: usize = 3;

#[derive(clap::Args)]
pub struct Inputs {
    /// The inputs, as for `run` [default: random]
    #[arg(id = "inputs", long = "inputs", short = 'i', value_name = "IN")]
    paths: Vec<PathBuf>,
    /// Use random inputs, which is the default here
    #[arg(long, conflicts_with = "inputs")]
    random_inputs: bool,
    /// The seed of the random inputs
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "inputs")]
    pub seed: u64,
}

impl Inputs {
    pub fn paths(&self, rank: usize) -> Vec<PathBuf> {
        self.paths.iter().map(|path| of_rank(path, rank)).collect()
    }

    /// `None` if they are to be random.
    pub fn given(&self, specs: &[TensorSpec], rank: usize) -> Result<Option<Tensors>, Error> {
        (!self.paths.is_empty())
            .then(|| read(&self.paths(rank), specs, rank))
            .transpose()
    }
}

/// Only rank 0 tells of the tensors that are not used.
pub fn read(paths: &[PathBuf], specs: &[TensorSpec], rank: usize) -> Result<Tensors, Error> {
    let (tensors, unused) = Tensors::read_all(&as_paths(paths), specs)?;
    if rank == 0 && !unused.is_empty() {
        let mut names: Vec<_> = unused
            .iter()
            .take(UNUSED_NAMES_SHOWN)
            .map(|name| format!("{name:?}"))
            .collect();
        if unused.len() > names.len() {
            names.push(format!("and {} more", unused.len() - names.len()));
        }
        terminal::say(&format!(
            "warning: the program does not use {}",
            names.join(", ")
        ));
    }
    Ok(tensors)
}
