use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use opentrn_runtime::{Error, Fault};

use crate::sdk::Sdk;

/// Prints the settings that `exec` makes, for a shell: eval "$(opentrn env)"
#[derive(clap::Args)]
pub struct Env {}

impl Env {
    pub fn execute(self) -> Result<(), Error> {
        let mut script = Vec::new();
        for (name, value) in Sdk::find()?.settings()? {
            let quoted = value.as_bytes().split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&br"'\''"[..]);
            script.extend([b"export ", name.as_bytes(), b"='", &quoted, b"'\n"].concat());
        }
        // A shell reads this, so paths go out byte for byte.
        match io::stdout().write_all(&script) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::new(Fault::Input, error)),
            _ => Ok(()),
        }
    }
}
