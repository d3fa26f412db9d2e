use clap::CommandFactory;
use clap_complete::Shell;
use opentrn_runtime::Error;

use crate::{Arguments, terminal};

/// Prints a script with which a shell completes opentrn's commands and options
#[derive(clap::Args)]
#[command(after_help = "For this shell:
  bash  source <(opentrn completions bash)
  zsh   source <(opentrn completions zsh)
  fish  opentrn completions fish | source")]
pub struct Completions {
    /// The shell that will read it
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub fn execute(self) -> Result<(), Error> {
        let mut script = Vec::new();
        clap_complete::generate(
            self.shell,
            &mut Arguments::command(),
            "opentrn",
            &mut script,
        );
        terminal::print_exactly(&script)
    }
}
