//! Running under the sanitizer.

use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{OnceLock, mpsc};

use opentrn_neff::Neff;
use opentrn_sanitize::{self as sanitize, Checked, Refusal, Scope, Subject};
use opentrn_sim::{Program, Summary};

use crate::{Error, Fault, JobOptions, Model, Options, Rank, Tensors};

/// How a model that is an NKI kernel, or holds one, is checked when nobody asks.
pub(crate) struct Guard {
    /// Whether it is a graph with a kernel that could not be checked once and for all.
    in_graph: bool,
    is_kernel: AtomicBool,
    /// The findings of a run that passed, if no input could change them. Later runs need the
    /// sanitizer only to trace a NaN.
    verdict: OnceLock<sanitize::Findings>,
    has_warned: AtomicBool,
}

impl Guard {
    pub fn of(neff: &Neff) -> Guard {
        Guard {
            in_graph: neff
                .cores
                .iter()
                .any(|core| core.settings.contains_key(opentrn_backend::CHECK_EACH_RUN)),
            is_kernel: AtomicBool::new(false),
            verdict: OnceLock::new(),
            has_warned: AtomicBool::new(false),
        }
    }
}

/// What the sanitizer found in one execution. `Display` gives the text of `opentrn check`.
#[derive(Clone, Debug)]
pub struct Findings(sanitize::Findings);

impl Findings {
    /// How many findings show the program to be wrong.
    pub fn errors(&self) -> usize {
        self.0.errors()
    }

    /// How many findings only deserve a look.
    pub fn warnings(&self) -> usize {
        self.0.warnings()
    }

    /// As `opentrn check --json` prints it.
    pub fn to_json(&self) -> String {
        self.0.to_json()
    }

    /// Why a program that does not load is at fault, if it is. For opentrn's own commands.
    #[doc(hidden)]
    pub fn of_refusal(neff: &Neff) -> Option<Findings> {
        sanitize::of_refusal(&Program::load(neff).err()?).map(Findings)
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Model {
    /// Executes under the sanitizer. A fault of the program is among the findings, and is no `Err`.
    pub fn check(&self, inputs: &Tensors, options: &Options) -> Result<Findings, Error> {
        self.check_buffers(&self.buffers_of(inputs)?, options)
    }

    /// As [`Model::check`], with one rank for each set of inputs.
    pub fn check_on_ranks(
        &self,
        inputs: &[Tensors],
        options: &Options,
        job: &JobOptions,
    ) -> Result<Findings, Error> {
        let (report, reports) = mpsc::channel();
        let outcome = Rank::each(inputs, job, |rank, inputs| {
            let Findings(mut found) = self.check(
                inputs,
                &Options {
                    rank: Some(rank),
                    ..*options
                },
            )?;
            found
                .list
                .retain(|finding| finding.kind != sanitize::Kind::Collective || !rank.is_echo());
            let _ = report.send((rank.index(), found));
            Ok(())
        });
        let failure = match outcome {
            Err(error) if error.fault() != Fault::Program => return Err(error),
            outcome => outcome.err().map(|error| error.to_string()),
        };
        let mut each: Vec<_> = reports.try_iter().collect();
        each.sort_by_key(|&(rank, _)| rank);
        Ok(Findings(sanitize::Findings::of_ranks(each, failure)))
    }

    /// For opentrn's own crates; no stability promise.
    #[doc(hidden)]
    pub fn check_buffers(&self, inputs: &[&[u8]], options: &Options) -> Result<Findings, Error> {
        self.check_for(Scope::All, inputs, options)
    }

    /// Makes every execution look for hazards, unless its options say otherwise. The caller reports
    /// the warnings. For opentrn's own crates; no stability promise.
    #[doc(hidden)]
    pub fn treat_as_kernel(&self) {
        self.guard.is_kernel.store(true, Relaxed);
    }

    /// The hazards of a run on zeros. For opentrn's own crates; no stability promise.
    #[doc(hidden)]
    pub fn screen(&self, options: &Options) -> Result<Findings, Error> {
        let zeros = self
            .inputs()
            .iter()
            .map(crate::tensors::allocate)
            .collect::<Result<Vec<_>, _>>()?;
        self.check_for(
            Scope::Hazards,
            &Vec::from_iter(zeros.iter().map(|zeros| &**zeros)),
            options,
        )
    }

    fn check_for(
        &self,
        scope: Scope,
        inputs: &[&[u8]],
        options: &Options,
    ) -> Result<Findings, Error> {
        let mut findings = None;
        let outcome = self.allocating(inputs, options, |inputs, outputs, options| {
            self.execute_with(inputs, outputs, options, |inputs, outputs, settings| {
                self.emulate_checked(inputs, outputs, settings, scope, &mut findings)
            })
        });
        findings.ok_or_else(|| outcome.expect_err("a run that was checked has findings"))
    }

    /// For opentrn's own crates; no stability promise.
    #[doc(hidden)]
    pub fn subject(&self) -> Subject<'_> {
        Subject::new(
            &self.program,
            self.inputs(),
            self.outputs(),
            &self.neff.origin.provenance,
        )
    }

    pub(crate) fn emulate_guarded(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        settings: &opentrn_sim::Options,
        options: &Options,
        findings: &mut Option<Findings>,
    ) -> Result<Summary, Error> {
        let is_kernel = self.guard.is_kernel.load(Relaxed);
        let scope = match options.check_by_setting {
            _ if options.check => Some(Scope::All),
            _ if options.unchecked => None,
            Some(true) => Some(Scope::All),
            _ if is_kernel || self.guard.in_graph => {
                *findings = self.guard.verdict.get().cloned().map(Findings);
                findings.is_none().then_some(Scope::Hazards)
            }
            _ => None,
        };
        let Some(scope) = scope else {
            return self
                .program
                .run(inputs, outputs, settings)
                .map_err(Error::of_emulator);
        };
        let summary = self.emulate_checked(inputs, outputs, settings, scope, findings)?;
        let Some(found) = findings else {
            return Ok(summary);
        };
        // The caller did not ask, so it will not look. A graph that is checked by default warns
        // once.
        let is_unseen = found.warnings() > 0 && !options.check && !is_kernel;
        if is_unseen && (scope == Scope::All || !self.guard.has_warned.swap(true, Relaxed)) {
            let _ = writeln!(std::io::stderr(), "{found}");
        }
        Ok(summary)
    }

    fn emulate_checked(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        settings: &opentrn_sim::Options,
        scope: Scope,
        findings: &mut Option<Findings>,
    ) -> Result<Summary, Error> {
        let verdict = &self.guard.verdict;
        let Checked {
            findings: found,
            outcome,
        } = sanitize::check(&self.subject(), inputs, outputs, settings, scope, verdict).map_err(
            |refusal| match refusal {
                Refusal::Emulator(error) => Error::of_emulator(error),
                Refusal::TooLong(cause) if scope == Scope::Hazards => Error::new(
                    Fault::Unsupported,
                    format!(
                        "{cause}. NKI kernels are checked by default; set OPENTRN_CHECK=0 to run \
                     this unchecked"
                    ),
                ),
                Refusal::TooLong(cause) => Error::new(Fault::Unsupported, cause),
            },
        )?;
        let found = findings.insert(Findings(found));
        let message = || format!("the program failed its check\n{found}");
        match outcome.map_err(Error::of_emulator) {
            Ok(summary) if found.errors() == 0 => Ok(summary),
            Err(stop) if stop.fault() == Fault::Program => Err(stop.saying(message())),
            _ => Err(Error::new(Fault::Program, message())),
        }
    }
}
