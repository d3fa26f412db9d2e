use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::{env, fs};

use opentrn_runtime::{Error, Fault};

use crate::linux::NRT_SONAME;
use crate::sdk::Sdk;
use crate::terminal;

const PROBES: &str = include_str!("../../../../python/opentrn/_doctor.py");
/// The exit status of a probe, or of `custom-op build`, if what it needs is not installed.
const ABSENT: i32 = 3;
/// Each interface that is tried from Python, and its probe.
const INTERFACES: [(&str, &str); 6] = [
    ("libnrt", "libnrt"),
    ("Python package", "python"),
    ("NKI", "nki"),
    ("JAX", "jax"),
    ("PyTorch", "pytorch"),
    ("torch_xla", "torch_xla"),
];
const GRAPH: &str =
    "HloModule twice\nENTRY main {\n x = f32[2] parameter(0)\n ROOT y = f32[2] add(x, x)\n}";
const OPERATOR: &str = "#include <opentrn.h>\nOPENTRN_OPERATOR(nothing) {}\n";

/// Tries each interface on a small program, and says what to do about those that do not work
#[derive(clap::Args)]
pub struct Doctor {
    /// The Python to try them in
    #[arg(long, default_value = "python3", value_name = "COMMAND")]
    python: OsString,
}

/// Each has a line for the user.
enum State {
    Works(String),
    Absent(String),
    Broken(String),
}

impl Doctor {
    pub fn execute(self) -> Result<(), Error> {
        let failed = |cause| Error::new(Fault::Input, format!("cannot try the command: {cause}"));
        let folder = tempfile::tempdir().map_err(failed)?;
        let command = env::current_exe().map_err(failed)?;
        let folder = folder.path();
        fs::write(folder.join("twice.hlo"), GRAPH).map_err(failed)?;
        fs::write(folder.join("nothing.c"), OPERATOR).map_err(failed)?;
        terminal::print(&format!(
            "opentrn {} at {}\n",
            env!("CARGO_PKG_VERSION"),
            command.display()
        ))?;
        let mut broken = Vec::new();
        let mut report = |name: &'static str, state: State| {
            let (word, detail) = match state {
                State::Works(detail) => ("works", detail),
                State::Absent(advice) => ("absent", advice),
                State::Broken(cause) => {
                    broken.push(name);
                    ("BROKEN", cause)
                }
            };
            terminal::print(&format!("{name:<20}{word:<8}{detail}\n"))
        };
        report("compile and run", emulator(&command, folder))?;
        report("custom operators", operators(&command, folder))?;
        match Sdk::find().and_then(|sdk| sdk.settings()) {
            Err(error) => report("libnrt and Python", State::Absent(error.to_string()))?,
            Ok(settings) => {
                for (name, probe) in INTERFACES {
                    report(name, self.probe(probe, &settings))?;
                }
            }
        }
        match broken[..] {
            [] => Ok(()),
            _ => Err(Error::new(
                Fault::Input,
                format!("installed, but not working: {}", broken.join(", ")),
            )),
        }
    }

    fn probe(&self, probe: &str, settings: &[(&str, OsString)]) -> State {
        let mut python = Command::new(&self.python);
        python
            .args(["-c", PROBES, probe, NRT_SONAME])
            .envs(settings.iter().cloned())
            .env("OPENTRN_CACHE", "off")
            // Or else the working directory could shadow a package.
            .env("PYTHONSAFEPATH", "1");
        match python.stdin(Stdio::null()).output() {
            Err(cause) => State::Absent(format!(
                "cannot run {:?}: {cause}. Name Python 3.11 or later with --python",
                self.python
            )),
            Ok(done) if done.status.success() && done.stdout.is_empty() => State::Broken(format!(
                "{:?} ended with no answer. Name Python 3.11 or later with --python",
                self.python
            )),
            Ok(done) if done.status.success() => State::Works(last_line(&done.stdout)),
            Ok(done) if done.status.code() == Some(ABSENT) => {
                State::Absent(last_line(&done.stdout))
            }
            Ok(done) => State::Broken(cause_of(&done)),
        }
    }
}

fn last_line(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    text.trim().lines().last().unwrap_or_default().into()
}

fn cause_of(done: &Output) -> String {
    match last_line(&done.stderr) {
        line if line.is_empty() => done.status.to_string(),
        line => line,
    }
}

fn run_in(folder: &Path, command: &Path, arguments: &str) -> Result<Output, String> {
    Command::new(command)
        .args(arguments.split(' '))
        .current_dir(folder)
        .output()
        .map_err(|cause| cause.to_string())
}

fn emulator(command: &Path, folder: &Path) -> State {
    let described = || {
        let done = run_in(
            folder,
            command,
            "run twice.hlo --random-inputs --report report.json",
        )?;
        if !done.status.success() {
            return Err(cause_of(&done));
        }
        let report = fs::read(folder.join("report.json")).map_err(|cause| cause.to_string())?;
        let report: serde_json::Value =
            serde_json::from_slice(&report).map_err(|cause| cause.to_string())?;
        let [chip, simd] = [&report["chip"], &report["simd"]["selected"]]
            .map(|name| name.as_str().unwrap_or_default());
        let threads = &report["threads"]["selected"];
        Ok(format!("{chip}, with {simd} on up to {threads} threads"))
    };
    described().map_or_else(State::Broken, State::Works)
}

fn operators(command: &Path, folder: &Path) -> State {
    match run_in(
        folder,
        command,
        "custom-op build nothing.c --output nothing.elf",
    ) {
        Ok(done) if done.status.success() => {
            State::Works("a C compiler for the GpSimd Engine was found".into())
        }
        Ok(done) if done.status.code() == Some(ABSENT) => {
            State::Absent(cause_of(&done).trim_start_matches("error: ").into())
        }
        Ok(done) => State::Broken(cause_of(&done)),
        Err(cause) => State::Broken(cause),
    }
}
