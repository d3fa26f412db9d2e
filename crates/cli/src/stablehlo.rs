//! StableHLO as input. We link no MLIR, so the user's jaxlib turns it into HLO.

use std::borrow::Cow;
use std::env;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use opentrn_runtime::{Error, Fault};

const CONVERTER: &str = include_str!("../../../python/opentrn/_stablehlo.py");
/// The converter's exit status for a module that jaxlib refuses.
const REFUSED: i32 = 2;

/// HLO is given back as it is.
pub fn as_hlo(graph: &[u8]) -> Result<Cow<'_, [u8]>, Error> {
    if !opentrn_runtime::is_mlir(graph) {
        return Ok(graph.into());
    }
    let beside_us = env::current_exe().map(|command| command.with_file_name("python3"));
    let pythons: Vec<PathBuf> =
        match env::var_os("OPENTRN_PYTHON").filter(|python| !python.is_empty()) {
            Some(chosen) => vec![chosen.into()],
            None => beside_us.into_iter().chain(["python3".into()]).collect(),
        };
    for output in pythons.iter().filter_map(|python| convert(python, graph)) {
        match output.status.code() {
            Some(0) => return Ok(output.stdout.into()),
            Some(REFUSED) => {
                return Err(Error::new(
                    Fault::Input,
                    String::from_utf8_lossy(&output.stdout).trim(),
                ));
            }
            _ => {}
        }
    }
    let message = "not supported: this is StableHLO, and no Python with jaxlib was found to convert it. \
         Run `pip install jaxlib`, or name such a Python in OPENTRN_PYTHON. Or save HLO \
         instead: in JAX, `lowered.as_text(dialect=\"hlo\")`";
    Err(Error::new(Fault::Unsupported, message))
}

fn convert(python: &Path, module: &[u8]) -> Option<Output> {
    let mut command = Command::new(python);
    command
        .args(["-c", CONVERTER])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    // Or else the working directory could shadow jaxlib.
    let mut child = command.env("PYTHONSAFEPATH", "1").spawn().ok()?;
    // The converter reads everything before it writes. If it has gone, its status says why.
    let _ = child.stdin.take()?.write_all(module);
    child.wait_with_output().ok()
}
