//! The vendor's flags. Each is honoured, ignored with a note, or refused; `docs/runtime.md` lists them.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use opentrn_isa::Chip;
use opentrn_runtime::{CompileOptions, Error, Fault, Target};

/// Flags with a value that we read, each with its other spellings.
const READ: &[&[&str]] = &[
    &["--framework"],
    &["--target"],
    &["--output", "-o"],
    &["--auto-cast"],
    &["--auto-cast-type"],
    &["--logical-nc-config", "--lnc", "-lnc", "--logical-neuron-cores"],
    &["--native-int64"],
    &["--verbose"],
    &["--logfile"],
];
/// They tune the vendor's compiler, and leave the results alone.
const IGNORED_WITH_VALUE: &[&str] = &[
    "--optlevel",
    "-O",
    "--model-type",
    "--distribution-strategy",
    "--implicit-integer-downcast",
    "--hbm-scratchpad-page-size",
    "--tensorizer-options",
    "--logfile-verbose",
    "--jobs",
    "--cache_dir",
    "--compile_workdir",
    "--dump",
    "--log_level",
];
const IGNORED_SWITCHES: &[&str] = &[
    "-O0",
    "-O1",
    "-O2",
    "-O3",
    "--enable-experimental-O1",
    "--enable-fast-context-switch",
    "--enable-fast-loading-neuron-binaries",
    "--enable-dge",
    "--disable-dge",
    "--vectorize-strided-dma",
    "--no_cache",
    "--retry_failed_compilation",
];
/// The vendor's undocumented flags, which may or may not take a value.
const INTERNAL: &[&str] = &["--internal-", "--enable-internal-", "--disable-internal-"];
/// Refused as flags, and among the options that an ignored flag passes on.
const CHANGE_RESULTS: &[&str] = &[
    "--disable-mixed-precision-accumulation",
    "--experimental-unsafe-fp8e4m3fn-as-fp8e4m3",
    "--fp32-cast",
    "--fast-math",
    "--print-nki",
];

pub struct Request {
    pub graph: PathBuf,
    pub output: PathBuf,
    pub target: Target,
    pub auto_cast: &'static str,
    pub logfile: Option<PathBuf>,
    pub quiet: bool,
    /// A note on each flag that has no effect.
    pub ignored: Vec<String>,
}

fn bad(message: String) -> Error {
    Error::new(Fault::Input, message)
}

fn refuse(flag: &str, why: &str) -> Error {
    Error::new(Fault::Unsupported, format!("{flag} is not supported: {why}"))
}

/// The command line, sorted but not yet understood. The last value of a flag wins.
#[derive(Default)]
struct Given<'a> {
    graphs: Vec<&'a OsStr>,
    values: HashMap<&'static str, &'a OsStr>,
    saturates: bool,
    ignored: Vec<String>,
}

impl<'a> Given<'a> {
    fn sort(arguments: &'a [OsString]) -> Result<Given<'a>, Error> {
        let is_flag = |word: &OsStr| word.as_bytes().starts_with(b"-");
        let (mut given, mut rest) = (Given::default(), arguments.iter().map(OsString::as_os_str).peekable());
        while let Some(word) = rest.next() {
            if !is_flag(word) {
                given.graphs.push(word);
                continue;
            }
            let mut halves = word.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let (name, attached) = (&*halves.next().unwrap_or_default().to_string_lossy(), halves.next());
            let mut value = || attached.or_else(|| rest.next()).ok_or_else(|| bad(format!("{name} needs a value")));
            // A word that names a file is the graph, and no flag's value.
            let is_value = |next: &&OsStr| !is_flag(next) && !Path::new(next).is_file();
            if let Some(spellings) = READ.iter().find(|spellings| spellings.contains(&name)) {
                given.values.insert(spellings[0], value()?);
            } else if IGNORED_WITH_VALUE.contains(&name) {
                given.ignore(name, Some(value()?))?;
            } else if IGNORED_SWITCHES.contains(&name) || CHANGE_RESULTS.contains(&name) {
                given.ignore(name, attached)?;
            } else if INTERNAL.iter().any(|start| name.starts_with(start)) {
                let passes_on = |next: &&OsStr| name.ends_with("-options") || is_value(next);
                given.ignore(name, attached.or_else(|| rest.next_if(passes_on)))?;
            } else if name == "--pipeline" {
                for stage in attached.into_iter().chain(std::iter::from_fn(|| rest.next_if(is_value))) {
                    match stage.to_str() {
                        Some("compile") => {}
                        Some("SaveTemps") => given.ignore(name, Some(stage))?,
                        _ => return Err(refuse(&format!("--pipeline {}", stage.display()), "only `compile` is")),
                    }
                }
            } else if name == "--enable-saturate-infinity" {
                given.saturates = true;
                given.ignore(name, None)?;
            } else if name != "--enable-mixed-precision-accumulation" {
                return Err(bad(format!("{name} is no flag that opentrn knows, so its effect on results is unknown")));
            }
        }
        Ok(given)
    }

    fn ignore(&mut self, name: &str, value: Option<&OsStr>) -> Result<(), Error> {
        let whole = value.map_or_else(|| name.to_owned(), |value| format!("{name}={}", value.display()));
        if let Some(flag) = CHANGE_RESULTS.iter().find(|flag| whole.contains(*flag)) {
            return Err(refuse(flag, "it would change the result"));
        }
        self.ignored.push(format!("{whole} is ignored: it does not change what the program computes"));
        Ok(())
    }

    /// The first choice is the default.
    fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'static str, Error> {
        let Some(value) = self.values.get(name) else { return Ok(choices[0]) };
        let found = choices.iter().copied().find(|choice| value.eq_ignore_ascii_case(choice));
        found.ok_or_else(|| bad(format!("{name} must be one of {}, not {value:?}", choices.join(", "))))
    }
}

impl Request {
    pub fn parse(arguments: &[OsString]) -> Result<Request, Error> {
        let mut given = Given::sort(arguments)?;
        let [graph] = given.graphs[..] else {
            return Err(bad(format!("give exactly one graph, an HLO file; found {:?}", given.graphs)));
        };
        given.choice("--framework", &["XLA"])?;
        let mut targets: Vec<_> = Chip::ALL.iter().flat_map(Chip::products).collect();
        targets.sort_by_key(|&name| name != CompileOptions::default().target.name());
        let target = given.choice("--target", &targets)?;
        let target = Target::from_name(target).ok_or_else(|| refuse(target, "opentrn has no such chip"))?;
        let auto_cast = given.choice("--auto-cast", &["none", "matmult", "matmul", "all"])?;
        let cast_type = given.choice("--auto-cast-type", &["bf16", "fp16", "tf32", "fp8_e4m3"])?;
        if auto_cast != "none" && cast_type != "bf16" {
            return Err(refuse(&format!("--auto-cast-type {cast_type}"), "only bf16 is"));
        }
        if given.choice("--native-int64", &["enabled", "default", "disabled"])? == "disabled" {
            return Err(refuse("--native-int64 disabled", "64-bit integers always keep all their bits"));
        }
        if given.saturates && target == Target::Trn1 {
            return Err(refuse("--enable-saturate-infinity", "on trn1 it would change the result"));
        }
        if given.choice("--logical-nc-config", &["1", "2"])? == "2" {
            let note = "--logical-nc-config=2 is ignored: the program takes one physical core, and loads either way";
            given.ignored.push(note.into());
        }
        // A name, or a level of Python's logging.
        let level =
            given.values.get("--verbose").map(|level| level.to_string_lossy().to_lowercase()).unwrap_or_default();
        Ok(Request {
            graph: graph.into(),
            output: given.values.get("--output").map_or("file.neff".into(), PathBuf::from),
            target,
            auto_cast: if auto_cast == "matmul" { "matmult" } else { auto_cast },
            logfile: given.values.get("--logfile").map(PathBuf::from),
            quiet: ["error", "critical", "40", "50"].contains(&&*level),
            ignored: given.ignored,
        })
    }
}
