use std::os::unix::ffi::OsStrExt;

use opentrn_runtime::Error;

use crate::sdk::Sdk;
use crate::terminal;

/// Prints the settings that `exec` makes, for a shell: eval "$(opentrn env)"
#[derive(clap::Args)]
pub struct Env {}

impl Env {
    pub fn execute(self) -> Result<(), Error> {
        let mut script = Vec::new();
        for (name, value) in Sdk::find()?.settings()? {
            let quoted = value
                .as_bytes()
                .split(|&byte| byte == b'\'')
                .collect::<Vec<_>>()
                .join(&br"'\''"[..]);
            script.extend([b"export ", name.as_bytes(), b"='", &quoted, b"'\n"].concat());
        }
        terminal::print_exactly(&script)
    }
}
