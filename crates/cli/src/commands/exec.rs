use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use opentrn_runtime::{Error, Fault};

use crate::sdk::Sdk;

/// Runs a command with opentrn's libnrt, neuronx-cc and Python modules in place of the vendor's
#[derive(clap::Args)]
pub struct Exec {
    /// The command and its arguments. Its exit status becomes opentrn's
    #[arg(required = true, trailing_var_arg = true)]
    #[arg(value_name = "COMMAND", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl Exec {
    pub fn execute(self) -> Result<(), Error> {
        let name = &self.command[0];
        let cause = Command::new(name)
            .args(&self.command[1..])
            .envs(Sdk::find()?.settings()?)
            .exec();
        let advice = match Path::new(name)
            .extension()
            .is_some_and(|ending| ending == "py")
        {
            true => format!(
                "; to run a script, use `opentrn exec -- python {}`",
                name.display()
            ),
            false => String::new(),
        };
        Err(Error::new(
            Fault::Input,
            format!("cannot run {name:?}: {cause}{advice}"),
        ))
    }
}
