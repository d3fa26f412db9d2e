//! The vendor's compiler flags, from a command line or from `NEURON_CC_FLAGS`: which there are, and
//! their syntax.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::{Error, Fault};

const VARIABLE: &str = "NEURON_CC_FLAGS";

/// Flags with a value that we read, each with its other spellings.
const READ: &[&[&str]] = &[
    &["--framework"],
    &["--target"],
    &["--output", "-o"],
    &["--auto-cast"],
    &["--auto-cast-type"],
    &[
        "--logical-nc-config",
        "--lnc",
        "-lnc",
        "--logical-neuron-cores",
    ],
    &[SPLIT_SEED],
    &["--native-int64"],
    &["--implicit-integer-downcast"],
    &["--verbose"],
    &["--logfile"],
];
/// Our own, for tests: each step is split between the cores at random.
pub(super) const SPLIT_SEED: &str = "--internal-split-seed";
/// Flags that change results on some chips only, and so are judged once the target is known.
pub(super) const SATURATE_INFINITY: &str = "--enable-saturate-infinity";
pub(super) const ACTIVATIONS_ON_GPSIMD: &str = "--activation-funcs-on-gpsimd";
/// They tune the vendor's compiler or the frameworks' cache, and leave the results alone.
const IGNORED_WITH_VALUE: &[&str] = &[
    "--optlevel",
    "-O",
    "--model-type",
    "--distribution-strategy",
    "--hbm-scratchpad-page-size",
    "--tensorizer-options",
    "--logfile-verbose",
    "--jobs",
    "--cache_dir",
    "--compile_workdir",
    "--workdir",
    "--temp-dir",
    "--dump",
    "--log_level",
    "--layer-unroll-factor",
    "--num-neuroncores-per-sengine",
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

/// Flags that are sorted but not yet understood. The last value of a flag wins.
#[derive(Default)]
pub struct Flags {
    /// The words that are no flag and no flag's value.
    pub files: Vec<OsString>,
    /// Each flag that has no effect, as `--name=value`.
    pub ignored: Vec<String>,
    values: HashMap<&'static str, OsString>,
    /// Why no graph can be compiled under these flags. A kernel, which takes only its chip from
    /// them, still can.
    pub(super) objection: Option<Error>,
    /// Follows a flag's name in a message.
    place: String,
}

impl Flags {
    pub fn from_arguments(words: &[OsString]) -> Flags {
        let mut flags = Flags::default();
        flags.sort(words);
        flags
    }

    /// The variable is split into words as a shell would, which is what the frameworks do with it.
    pub fn from_environment() -> Flags {
        let mut flags = Flags {
            place: format!(" in {VARIABLE}"),
            ..Flags::default()
        };
        // It is often a file's text, from `$(cat FILE)` or a file of variables.
        let value = std::env::var_os(VARIABLE).unwrap_or_default();
        let text = opentrn_tensors::text::decode(value.as_encoded_bytes());
        // `shlex` would make an empty word of a continued line's end.
        match shlex::split(&text.replace("\\\n", "")) {
            Some(words) => flags.sort(&Vec::from_iter(words.into_iter().map(OsString::from))),
            None => flags.object(Error::new(
                Fault::Input,
                format!("{VARIABLE} has a quote that is not closed"),
            )),
        }
        if let Some(word) = flags.files.first() {
            flags.object(flags.bad(&format!("{word:?}"), "is no flag and no flag's value"));
        }
        flags
    }

    /// `name` is the flag's first spelling.
    pub fn value(&self, name: &str) -> Option<&OsStr> {
        self.values.get(name).map(OsString::as_os_str)
    }

    pub(super) fn parsed<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Error> {
        let named = |cause| Error::new(Fault::Input, format!("{name}{}: {cause}", self.place));
        self.value(name)
            .map(|value| parse(&value.to_string_lossy()).map_err(named))
            .transpose()
    }

    pub(super) fn refuse(&self, flag: &str, why: &str) -> Error {
        Error::new(
            Fault::Unsupported,
            format!("{flag}{} is not supported: {why}", self.place),
        )
    }

    fn bad(&self, flag: &str, why: &str) -> Error {
        Error::new(Fault::Input, format!("{flag}{} {why}", self.place))
    }

    fn object(&mut self, objection: Error) {
        self.objection.get_or_insert(objection);
    }

    fn sort(&mut self, words: &[OsString]) {
        let mut rest = words.iter().map(OsString::as_os_str).peekable();
        while let Some(word) = rest.next() {
            if !is_flag(word) {
                self.files.push(word.into());
            } else if let Err(objection) = self.take(word, &mut rest) {
                self.object(objection);
            }
        }
    }

    /// Takes one flag, and its values from `rest`.
    fn take<'a>(
        &mut self,
        flag: &'a OsStr,
        rest: &mut std::iter::Peekable<impl Iterator<Item = &'a OsStr>>,
    ) -> Result<(), Error> {
        let mut halves = flag
            .as_bytes()
            .splitn(2, |&byte| byte == b'=')
            .map(OsStr::from_bytes);
        let name = &*halves.next().unwrap_or_default().to_string_lossy();
        let attached = halves.next();
        let mut value = || {
            attached
                .or_else(|| rest.next())
                .ok_or_else(|| self.bad(name, "needs a value"))
        };
        // A word that names a file is the graph, and no flag's value.
        let is_value = |next: &&OsStr| !is_flag(next) && !Path::new(next).is_file();
        if let Some(spellings) = READ.iter().find(|spellings| spellings.contains(&name)) {
            let value = value()?;
            self.values.insert(spellings[0], value.into());
        } else if IGNORED_WITH_VALUE.contains(&name) {
            let value = value()?;
            self.ignore(name, Some(value))?;
        } else if IGNORED_SWITCHES.contains(&name) || CHANGE_RESULTS.contains(&name) {
            self.ignore(name, attached)?;
        } else if INTERNAL.iter().any(|start| name.starts_with(start)) {
            let passes_on = |next: &&OsStr| name.ends_with("-options") || is_value(next);
            self.ignore(name, attached.or_else(|| rest.next_if(passes_on)))?;
        } else if name == "--pipeline" {
            for stage in attached
                .into_iter()
                .chain(std::iter::from_fn(|| rest.next_if(is_value)))
            {
                match stage.to_str() {
                    Some("compile") => {}
                    Some("SaveTemps") => self.ignore(name, Some(stage))?,
                    _ => {
                        return Err(self.refuse(
                            &format!("--pipeline {}", stage.display()),
                            "only `compile` is",
                        ));
                    }
                }
            }
        } else if name == ACTIVATIONS_ON_GPSIMD {
            while rest.next_if(is_value).is_some() {}
            self.values.insert(ACTIVATIONS_ON_GPSIMD, OsString::new());
            self.ignore(name, None)?;
        } else if name == SATURATE_INFINITY {
            self.values.insert(SATURATE_INFINITY, OsString::new());
            self.ignore(name, None)?;
        } else if name != "--enable-mixed-precision-accumulation" {
            return Err(self.bad(
                name,
                "is no flag that opentrn knows, so its effect on results is unknown",
            ));
        }
        Ok(())
    }

    fn ignore(&mut self, name: &str, value: Option<&OsStr>) -> Result<(), Error> {
        let whole = value.map_or_else(
            || name.to_owned(),
            |value| format!("{name}={}", value.display()),
        );
        if let Some(flag) = CHANGE_RESULTS.iter().find(|flag| whole.contains(*flag)) {
            return Err(self.refuse(flag, "it would change the result"));
        }
        self.ignored.push(whole);
        Ok(())
    }
}

fn is_flag(word: &OsStr) -> bool {
    word.as_bytes().starts_with(b"-")
}
