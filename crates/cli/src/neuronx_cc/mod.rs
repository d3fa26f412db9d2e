//! `neuronx-cc`: the vendor's command line, turned into `opentrn compile`.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use opentrn_runtime::settings::{CompilerSettings, Flags};
use opentrn_runtime::{Error, Fault};
use opentrn_tensors::atomic;

use crate::{commands, terminal};

pub const NAME: &str = "neuronx-cc";
/// The same as `neuronxcc.__version__`.
const VERSION: &str = "2.0.0.0+opentrn";
const USAGE: &str = "\
opentrn's replacement for the Neuron compiler.

Usage: neuronx-cc compile GRAPH [--framework XLA] [--target CHIP] [--output FILE]
                          [--auto-cast none|matmult|all] [--verbose LEVEL] [--logfile FILE]

The vendor's other flags are ignored with a warning, or refused if they would change results.
";

struct Request {
    graph: PathBuf,
    output: PathBuf,
    settings: CompilerSettings,
    logfile: Option<PathBuf>,
    quiet: bool,
    /// A note on each flag that has no effect.
    ignored: Vec<String>,
}

impl Request {
    fn parse(arguments: &[OsString]) -> Result<Request, Error> {
        let flags = Flags::from_arguments(arguments);
        let settings = CompilerSettings::under(&flags)?;
        let [graph] = &flags.files[..] else {
            let message = format!(
                "give exactly one graph, an HLO file; found {:?}",
                flags.files
            );
            return Err(Error::new(Fault::Input, message));
        };
        let note =
            |flag| format!("{flag} is ignored: it does not change what the program computes");
        let ignored = flags.ignored.iter().map(note).collect();
        // A name, or a level of Python's logging.
        let level = flags.value("--verbose").unwrap_or_default();
        Ok(Request {
            graph: graph.into(),
            output: flags
                .value("--output")
                .map_or("file.neff".into(), PathBuf::from),
            settings,
            logfile: flags.value("--logfile").map(PathBuf::from),
            quiet: ["error", "critical", "40", "50"]
                .iter()
                .any(|quiet| level.eq_ignore_ascii_case(quiet)),
            ignored,
        })
    }
}

pub fn main(arguments: &[OsString]) -> Result<(), Error> {
    let has = |names: [&str; 2]| {
        arguments
            .iter()
            .any(|argument| names.iter().any(|name| argument == name))
    };
    match arguments.first().and_then(|command| command.to_str()) {
        _ if has(["--help", "-h"]) => terminal::print(USAGE),
        _ if has(["--version", "-V"]) => terminal::print(&format!(
            "NeuronX Compiler version {VERSION}\nopentrn {}\n",
            env!("CARGO_PKG_VERSION")
        )),
        Some("compile") => compile(&Request::parse(&arguments[1..])?),
        Some("list-operators") => Err(Error::new(
            Fault::Unsupported,
            "list-operators is not supported",
        )),
        _ => Err(Error::new(
            Fault::Input,
            format!("the first argument must be `compile`\n\n{USAGE}"),
        )),
    }
}

fn compile(request: &Request) -> Result<(), Error> {
    let mut log = request
        .logfile
        .as_deref()
        .map(|path| open_log(path, request))
        .transpose()?;
    let mut record = |line: &str| log.iter_mut().for_each(|file| _ = writeln!(file, "{line}"));
    for note in &request.ignored {
        let line = format!("warning: {note}");
        record(&line);
        if !request.quiet {
            terminal::say(&line);
        }
    }
    let result = commands::compile_file(&request.graph, &request.output, request.settings);
    match &result {
        Ok(()) => record(&format!(
            "compiled {:?} for {} into {:?}",
            request.graph, request.settings.target, request.output
        )),
        Err(error) => record(&format!("error: {error}")),
    }
    result
}

fn open_log(path: &Path, request: &Request) -> Result<File, Error> {
    let refuse = |cause: &dyn std::fmt::Display| {
        Error::new(Fault::Input, format!("--logfile: {cause}")).in_file(path)
    };
    if atomic::is_same(path, &request.graph) || atomic::is_same(path, &request.output) {
        return Err(refuse(&"this is also the graph or the output"));
    }
    File::options()
        .append(true)
        .create(true)
        .open(path)
        .map_err(|cause| refuse(&cause))
}
