use std::path::PathBuf;

use opentrn_runtime::profile::{Data, add_trace, profile};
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
        let Loaded { neff, mut sources } = self.compiler.open(&self.program)?;
        sources.extend(self.inputs.paths(0).into_iter().chain(self.trace.clone()));
        let read = as_paths(&sources);
        let written: Vec<_> = [&self.html, &self.perfetto, &self.ntff]
            .into_iter()
            .flatten()
            .collect();
        for (position, path) in written.iter().enumerate() {
            atomic::check_file(path, &read)?;
            if written[..position]
                .iter()
                .any(|other| atomic::is_same(other, path))
            {
                return Err(Error::new(
                    Fault::Input,
                    "--html, --perfetto and --ntff need different names",
                )
                .in_file(path));
            }
        }

        let given = self.inputs.given(&neff.inputs, 0)?;
        let given: Option<Vec<&[u8]>> = given
            .as_ref()
            .map(|tensors| tensors.iter().map(|(_, data)| data).collect());
        let ranks = match self.job.ranks {
            None if neff
                .cores
                .iter()
                .all(|core| core.replica_groups.is_empty() && core.src_target_pairs.is_empty()) =>
            {
                None
            }
            None => Some(
                Model::from_neff(neff.clone())
                    .map_err(|error| error.in_file(&self.program))?
                    .ranks()
                    .get() as u32,
            ),
            given => given,
        };
        let alone = ranks.map(|ranks| Rank::imagined(ranks, &self.job.options()));
        let mut options = crate::settings().options();
        options.rank = alone.as_ref();
        options.max_steps = self.max_steps;
        let report = profile(
            &neff,
            given.as_deref().map_or(
                Data::MadeUp {
                    seed: self.inputs.seed,
                },
                Data::Given,
            ),
            &options,
        );
        let mut report = report.map_err(|error| error.in_file(&self.program))?;
        self.trace
            .iter()
            .try_for_each(|path| add_trace(&mut report, path))?;

        atomic::together(|| {
            self.html
                .iter()
                .try_for_each(|path| save(path, report.to_html().as_bytes(), &read))?;
            self.ntff
                .iter()
                .try_for_each(|path| save(path, &report.to_ntff(), &read))?;
            let write_perfetto =
                |path: &PathBuf| atomic::write_file(path, |file| report.write_perfetto(file));
            self.perfetto
                .iter()
                .try_for_each(write_perfetto)
                .map_err(Error::from)
        })?;
        terminal::print(&if self.json {
            report.to_json()
        } else {
            report.to_text()
        })
    }
}
