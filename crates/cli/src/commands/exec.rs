use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use opentrn_runtime::{Error, Fault};

use crate::sdk::Sdk;

/// Runs a command with opentrn's libnrt, neuronx-cc and Python modules in place of the vendor's
#[derive(clap::Args)]
pub struct Exec {
    /// The command and its arguments. Its exit status becomes opentrn's
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

impl Exec {
    pub fn execute(self) -> Result<(), Error> {
        let cause = Command::new(&self.command[0]).args(&self.command[1..]).envs(Sdk::find()?.settings()?).exec();
        Err(Error::new(Fault::Input, format!("cannot run {:?}: {cause}", self.command[0])))
    }
}
