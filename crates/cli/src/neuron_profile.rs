//! `neuron-profile`: the vendor's command line, turned into `opentrn profile`.

use std::ffi::{OsStr, OsString};
use std::io;
use std::num::NonZeroU32;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter};

use clap::{Parser, ValueEnum};
use opentrn_runtime::{Error, Fault};
use serde_json::{Map, Value, json};

use crate::commands::save;
use crate::terminal;

pub const NAME: &str = "neuron-profile";
const MODELLED: &str = "note: these times are modelled by opentrn, not measured on a chip";

/// The vendor's name for each unit of `opentrn profile --json`.
const UNITS: [(&str, &str); 6] = [
    ("pe", "tensor_engine"),
    ("act", "scalar_engine"),
    ("dve", "vector_engine"),
    ("pool", "gpsimd_engine"),
    ("sp", "sync_engine"),
    ("dma", "dma"),
];

/// opentrn's replacement for the Neuron profiler. The times that it captures are modelled.
#[derive(Parser)]
#[command(name = NAME, version)]
enum Request {
    /// Models a run of a NEFF, and writes it as an NTFF
    Capture(Capture),
    /// Sums up an NTFF
    View(View),
    #[command(external_subcommand)]
    Other(Vec<OsString>),
}

#[derive(clap::Args)]
struct Capture {
    /// The program
    #[arg(long, short, value_name = "FILE")]
    neff: PathBuf,
    /// The NTFF to write
    #[arg(long, short, value_name = "FILE", default_value = "profile.ntff")]
    session_file: PathBuf,
    /// How many times the program runs. Every run takes the same time
    #[arg(long, value_name = "N", default_value = "1")]
    num_exec: NonZeroU32,
    /// Write every Nth run, as NAME_exec_N.ntff
    #[arg(long, value_name = "N", default_value = "1")]
    profile_nth_exec: NonZeroU32,
    /// Model rank 0 of so many, and write it as NAME_rank_0.ntff
    #[arg(long, short = 'r', value_name = "N")]
    collectives_workers_per_node: Option<NonZeroU32>,
    /// The ranks of the whole job, if it has several nodes
    #[arg(long, value_name = "N", requires = "collectives_workers_per_node")]
    collectives_worker_count: Option<NonZeroU32>,
    /// Has no effect: a model of the time stops for no NaN
    #[arg(long)]
    ignore_exec_errors: bool,
    /// Has no effect: every transfer is in the NTFF
    #[arg(long)]
    enable_dge_notifs: bool,
    /// Pairs of an input's name and its .npy file [default: random]
    inputs: Vec<OsString>,
}

#[derive(clap::Args)]
struct View {
    /// The program
    #[arg(long, short, value_name = "FILE")]
    neff_path: PathBuf,
    /// Its NTFF, modelled or from a chip
    #[arg(long, short, value_name = "FILE")]
    session_file: PathBuf,
    #[arg(long, value_name = "FORMAT", default_value = "db")]
    output_format: Format,
    /// Where `json` and `perfetto` go [default: ntff.json, or ntff.perfetto.json]
    #[arg(long, value_name = "FILE")]
    output_file: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    SummaryText,
    SummaryJson,
    Json,
    Perfetto,
    #[value(hide = true)]
    Db,
}

pub fn main(arguments: Vec<OsString>) -> Result<(), Error> {
    match Request::parse_from(iter::once(NAME.into()).chain(arguments)) {
        Request::Capture(capture) => capture.execute(),
        Request::View(view) => view.execute(),
        Request::Other(words) => Err(Error::new(
            Fault::Unsupported,
            format!("{:?} is not supported; `capture` and `view` are", words[0]),
        )),
    }
}

/// The figures of `opentrn profile` for a program, with more of that command's options.
fn profile(neff: &Path, options: &[(&str, &OsStr)]) -> Result<Value, Error> {
    let internal = |cause: &dyn std::fmt::Display| Error::new(Fault::Internal, cause.to_string());
    let mut command = Command::new(env::current_exe().map_err(|cause| internal(&cause))?);
    command.args(["profile", "--json"]);
    for (name, value) in options {
        let mut option = OsString::from(format!("--{name}="));
        option.push(value);
        command.arg(option);
    }
    let output = command
        .arg("--")
        .arg(neff)
        .output()
        .map_err(|cause| internal(&cause))?;
    let said = String::from_utf8_lossy(&output.stderr);
    let fault = match output.status.code() {
        Some(0) => {
            said.lines().for_each(terminal::say);
            return serde_json::from_slice(&output.stdout).map_err(|cause| internal(&cause));
        }
        Some(1) => Fault::Program,
        Some(2) => Fault::Input,
        Some(3) => Fault::Unsupported,
        _ => Fault::Internal,
    };
    Err(Error::new(fault, said.trim().trim_start_matches("error: ")))
}

impl Capture {
    /// The file of each run that is profiled. Only that of the first run has no number.
    fn paths(&self) -> Vec<PathBuf> {
        let stem = self.session_file.file_stem().unwrap_or_default();
        let rank = self.collectives_workers_per_node.map_or("", |_| "_rank_0");
        let named = |run: &str| {
            let mut name = stem.to_owned();
            name.push(format!("{rank}{run}.ntff"));
            self.session_file.with_file_name(name)
        };
        match self.profile_nth_exec.get() {
            1 if rank.is_empty() => vec![self.session_file.clone()],
            1 => vec![named("")],
            every => (every..=self.num_exec.get().max(every))
                .step_by(every as usize)
                .map(|run| named(&format!("_exec_{run}")))
                .collect(),
        }
    }

    fn execute(self) -> Result<(), Error> {
        let (pairs, []) = self.inputs.as_chunks() else {
            let message = "the inputs must be pairs of a name and a file, such as `input0 x.npy`";
            return Err(Error::new(Fault::Input, message));
        };
        // A folder of tensors names each by its file.
        let refused = |cause: io::Error| Error::new(Fault::Input, cause.to_string());
        let inputs = tempfile::tempdir().map_err(refused)?;
        for [name, file] in pairs {
            let link = inputs.path().join(name).with_added_extension("npy");
            if link.parent() != Some(inputs.path()) {
                let message = format!("{name:?} cannot be the name of an input");
                return Err(Error::new(Fault::Input, message));
            }
            fs::canonicalize(file)
                .and_then(|file| symlink(file, link))
                .map_err(|cause| refused(cause).in_file(Path::new(file)))?;
        }
        let ranks = self
            .collectives_worker_count
            .or(self.collectives_workers_per_node)
            .map(|count| OsString::from(count.to_string()));
        let paths = self.paths();
        let mut options = vec![("ntff", paths[0].as_os_str())];
        options.extend(pairs.first().map(|_| ("inputs", inputs.path().as_os_str())));
        options.extend(ranks.as_deref().map(|count| ("ranks", count)));
        profile(&self.neff, &options)?;
        let trace = fs::read(&paths[0]).map_err(|cause| refused(cause).in_file(&paths[0]))?;
        for path in &paths[1..] {
            save(path, &trace, &[&self.neff])?;
        }
        terminal::say(MODELLED);
        Ok(())
    }
}

impl View {
    fn execute(self) -> Result<(), Error> {
        let output = |default: &str| self.output_file.clone().unwrap_or(default.into());
        let timeline = output("ntff.perfetto.json");
        let mut options = vec![("trace", self.session_file.as_os_str())];
        match self.output_format {
            Format::Perfetto => options.push(("perfetto", timeline.as_os_str())),
            Format::Db => {
                let message = "the web server is not supported. Pass --output-format, or get a \
                    page from `opentrn profile NEFF --html FILE`";
                return Err(Error::new(Fault::Unsupported, message));
            }
            _ => {}
        }
        let summary = summary(&profile(&self.neff_path, &options)?);
        if summary["time_is_modelled"] == true {
            terminal::say(MODELLED);
        }
        match self.output_format {
            Format::SummaryText => {
                let lines = summary
                    .iter()
                    .map(|(name, value)| format!("{name:40}{value}\n"));
                terminal::print(&lines.collect::<String>())
            }
            // Scripts take the first value of the object, and look for it on one line.
            Format::SummaryJson => {
                let name = self.neff_path.to_string_lossy();
                terminal::print(&format!("{}\n", json!({ name: summary })))
            }
            Format::Json => {
                let text = format!("{:#}\n", json!({ "summary": [summary] }));
                let read = [self.neff_path.as_path(), &self.session_file];
                save(&output("ntff.json"), text.as_bytes(), &read)
            }
            Format::Perfetto | Format::Db => Ok(()),
        }
    }
}

/// Those of the vendor's fields that opentrn's figures give. As there, times are in seconds, and a
/// `percent` is a fraction of 1.
fn summary(figures: &Value) -> Map<String, Value> {
    let number = |value: &Value| value.as_f64().unwrap_or_default();
    let trace = &figures["trace"];
    let total_ns = number(&trace["total_ns"]);
    let flops = number(&figures["flops"]);
    let moved = number(&figures["hbm_read_bytes"]) + number(&figures["hbm_written_bytes"]);
    let utilisation = flops / (number(&figures["peak_flops_per_ns"]) * total_ns);
    let mut summary: Map<String, Value> = [
        ("time_is_modelled", json!(trace["time"] == "modelled")),
        ("instance_type", trace["instance_type"].clone()),
        ("total_time", json!(total_ns / 1e9)),
        ("hbm_read_bytes", figures["hbm_read_bytes"].clone()),
        ("hbm_write_bytes", figures["hbm_written_bytes"].clone()),
        ("mm_arithmetic_intensity", json!(flops / moved.max(1.0))),
        ("mfu_estimated_percent", json!(utilisation)),
        ("mfu_inst_estimated_percent", json!(utilisation)),
    ]
    .into_iter()
    .map(|(name, value)| (name.to_owned(), value))
    .collect();
    for (unit, name) in UNITS {
        let all = trace["units"].as_array().into_iter().flatten();
        let cores: Vec<&Value> = all.filter(|each| each["unit"] == unit).collect();
        let sum = |field: &str| cores.iter().map(|core| number(&core[field])).sum::<f64>();
        let active_ns = sum("active_ns") / cores.len().max(1) as f64;
        summary.insert(format!("{name}_active_time"), json!(active_ns / 1e9));
        let share = active_ns / total_ns;
        summary.insert(format!("{name}_active_time_percent"), json!(share));
        if unit != "dma" {
            let count = sum("count") as u64;
            summary.insert(format!("{name}_instruction_count"), json!(count));
        }
    }
    summary
}
