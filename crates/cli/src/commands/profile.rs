use std::path::{Path, PathBuf};

use opentrn_neff::Neff;
use opentrn_runtime::profile::{Data, Diff, Report, Summary, add_trace, profile, saved_summary};
use opentrn_runtime::{Error, Fault, Loaded, Model, Rank};
use opentrn_tensors::atomic;

use super::compile::CompilerFlags;
use super::inputs::Inputs;
use super::ranks::Job;
use super::{as_paths, save};
use crate::terminal;

/// Models the time that a program takes on the chip, and shows where it goes
#[derive(clap::Args)]
#[command(
    after_help = "Inputs matter only to a program whose branches or skipped transfers depend on \
        them."
)]
pub struct Profile {
    /// A NEFF, HLO, assembly or TorchScript file, a folder that holds one, or - for standard input
    program: PathBuf,
    #[command(flatten)]
    inputs: Inputs,
    /// An NTFF recorded while this program ran on a chip, to show beside the model
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Show what changed since BEFORE, by source line: a program, or a profile that --json printed
    #[arg(long, value_name = "BEFORE")]
    diff: Option<PathBuf>,
    /// Print JSON in place of the summary
    #[arg(long)]
    json: bool,
    /// Write a web page with a timeline and a roofline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a JSON trace for Perfetto
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
    /// Write the modelled run as an NTFF
    #[arg(long, value_name = "FILE")]
    ntff: Option<PathBuf>,
    /// Stop a program that executes more instructions than this
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,
    #[command(flatten)]
    job: Job,
    #[command(flatten, next_help_heading = "For HLO")]
    compiler: CompilerFlags,
}

impl Profile {
    pub fn execute(self) -> Result<(), Error> {
        let Some(before) = &self.diff else {
            let report = self.report()?;
            return terminal::print(&if self.json {
                report.to_json()
            } else {
                report.to_text()
            });
        };
        let before = self.summary_of(before)?;
        // A saved profile has no timeline to write, so with these options it is refused as a program.
        let only_compares = self.written().is_empty() && self.trace.is_none();
        let after = match saved_summary(&self.program)?.filter(|_| only_compares) {
            Some(saved) => saved,
            None => self.report()?.to_summary()?,
        };
        let diff = Diff::new(&before, &after);
        terminal::print(&if self.json {
            diff.to_json()
        } else {
            diff.to_string()
        })
    }

    fn written(&self) -> Vec<&PathBuf> {
        let forms = [&self.html, &self.perfetto, &self.ntff];
        forms.into_iter().flatten().collect()
    }

    fn summary_of(&self, path: &Path) -> Result<Summary, Error> {
        if let Some(saved) = saved_summary(path)? {
            self.check_destinations(&[path])?;
            return Ok(saved);
        }
        let Loaded { neff, sources } = self.compiler.open(path)?;
        self.check_destinations(&as_paths(&sources))?;
        Ok(self.model(&neff, path)?.to_summary()?)
    }

    fn check_destinations(&self, read: &[&Path]) -> Result<(), Error> {
        let written = self.written();
        for (position, path) in written.iter().enumerate() {
            atomic::check_file(path, read)?;
            let mut earlier = written[..position].iter();
            if earlier.any(|other| atomic::is_same(other, path)) {
                let cause = "--html, --perfetto and --ntff need different names";
                return Err(Error::new(Fault::Input, cause).in_file(path));
            }
        }
        Ok(())
    }

    /// Profiles the program, and writes the files that were asked for.
    fn report(&self) -> Result<Report, Error> {
        let Loaded { neff, mut sources } = self.compiler.open(&self.program)?;
        sources.extend(self.inputs.paths(0).into_iter().chain(self.trace.clone()));
        let read = as_paths(&sources);
        self.check_destinations(&read)?;
        let mut report = self.model(&neff, &self.program)?;
        if let Some(path) = &self.trace {
            add_trace(&mut report, path)?;
        }
        atomic::together(|| {
            if let Some(path) = &self.html {
                save(path, report.to_html().as_bytes(), &read)?;
            }
            if let Some(path) = &self.ntff {
                save(path, &report.to_ntff(), &read)?;
            }
            if let Some(path) = &self.perfetto {
                atomic::write_file(path, |file| report.write_perfetto(file))?;
            }
            Ok::<_, Error>(())
        })?;
        Ok(report)
    }

    fn model(&self, neff: &Neff, path: &Path) -> Result<Report, Error> {
        let given = self.inputs.given(&neff.inputs, 0)?;
        let given: Option<Vec<&[u8]>> = given
            .as_ref()
            .map(|tensors| tensors.iter().map(|(_, data)| data).collect());
        let seed = self.inputs.seed;
        let data = given.as_deref().map_or(Data::MadeUp { seed }, Data::Given);
        let mut cores = neff.cores.iter();
        let is_alone =
            cores.all(|it| it.replica_groups.is_empty() && it.src_target_pairs.is_empty());
        let ranks = match self.job.ranks {
            None if !is_alone => {
                let model = Model::from_neff(neff.clone()).map_err(|error| error.in_file(path))?;
                Some(model.ranks().get() as u32)
            }
            given => given,
        };
        let alone = ranks.map(|ranks| Rank::imagined(ranks, &self.job.options()));
        let mut options = crate::settings().options();
        options.rank = alone.as_ref();
        options.max_steps = self.max_steps;
        profile(neff, data, &options).map_err(|error| error.in_file(path))
    }
}
