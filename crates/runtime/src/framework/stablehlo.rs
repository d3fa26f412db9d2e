//! StableHLO as input, outside Python. We link no MLIR, so the user's jaxlib turns it into HLO.

use std::borrow::Cow;
use std::env;
use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use opentrn_tensors::text;

use crate::settings::chosen_python;
use crate::{Error, Fault, is_mlir};

/// The converter's exit status for a module that jaxlib refuses.
const REFUSED: i32 = 2;

/// A file as jaxlib reads it: bytecode, or text in UTF-8 with no mark. `None` unless it is MLIR.
pub fn in_file(file: &[u8]) -> Option<Cow<'_, [u8]>> {
    is_mlir(file).then(|| match file.starts_with(b"ML\xefR") {
        true => file.into(),
        false => text::decode(file).into_owned().into_bytes().into(),
    })
}

/// `arguments` make a Python run `python/opentrn/_stablehlo.py`.
pub fn convert(arguments: &[&OsStr], module: &[u8]) -> Result<Vec<u8>, Error> {
    let beside_us = env::current_exe().map(|command| command.with_file_name("python3"));
    let pythons: Vec<PathBuf> = match chosen_python() {
        Some(chosen) => vec![chosen],
        None => beside_us.into_iter().chain(["python3".into()]).collect(),
    };
    for output in pythons
        .iter()
        .filter_map(|python| run(python, arguments, module))
    {
        match output.status.code() {
            Some(0) => return Ok(output.stdout),
            Some(REFUSED) => {
                return Err(Error::new(
                    Fault::Input,
                    String::from_utf8_lossy(&output.stdout).trim(),
                ));
            }
            _ => {}
        }
    }
    let message = "not supported: this is StableHLO, and no Python with jaxlib was found to \
         convert it. Run `pip install jaxlib`, or name such a Python in OPENTRN_PYTHON. Or save \
         HLO instead: in JAX, `lowered.as_text(dialect=\"hlo\")`";
    Err(Error::new(Fault::Unsupported, message))
}

fn run(python: &Path, arguments: &[&OsStr], module: &[u8]) -> Option<Output> {
    let mut command = Command::new(python);
    command
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    // Or else the working directory could shadow jaxlib.
    let mut child = command.env("PYTHONSAFEPATH", "1").spawn().ok()?;
    // The converter reads everything before it writes. If it has gone, its status says why.
    let _ = child.stdin.take()?.write_all(module);
    child.wait_with_output().ok()
}
