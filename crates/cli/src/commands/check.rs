use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use opentrn_runtime::{Error, Fault, Findings, Model, Options, Rank, Tensors};

use super::compile::CompilerFlags;
use super::inputs::Inputs;
use super::ranks::Job;
use crate::terminal::{self, Progress};

/// A program, and the inputs to watch it on.
#[derive(clap::Args)]
pub struct Watched {
    /// A NEFF, HLO, assembly or TorchScript file, a folder that holds one, or - for standard input
    pub program: PathBuf,
    #[command(flatten)]
    pub inputs: Inputs,
    /// The most threads to use [default: $OPENTRN_THREADS, or one for each CPU]
    #[arg(long, value_name = "N", value_parser = super::thread_count)]
    threads: Option<NonZeroUsize>,
    /// Stop a program that executes more instructions than this [default: a billion]
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,
    #[command(flatten)]
    pub job: Job,
}

impl Watched {
    pub fn inputs(&self, model: &Model, rank: usize) -> Result<Tensors, Error> {
        let made_up =
            || Tensors::random(model.inputs(), self.inputs.seed.wrapping_add(rank as u64));
        self.inputs
            .given(model.inputs(), rank)?
            .map_or_else(made_up, Ok)
    }

    pub fn options<'a>(&self) -> Options<'a> {
        let mut options = crate::settings().options();
        options.threads = self.threads.or(options.threads);
        options.max_steps = self.max_steps;
        options
    }
}

/// Finds races, deadlocks, uninitialized data and the origins of NaNs
#[derive(clap::Args)]
pub struct Check {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Interleave the engines in a random legal order. The races found do not depend on it
    #[arg(long, value_name = "N")]
    schedule_seed: Option<u64>,
    /// Count the conflicts within each engine, for benchmarks/hazards.py
    #[arg(long, hide = true)]
    count_hazards: bool,
    #[command(flatten)]
    watched: Watched,
    #[command(flatten, next_help_heading = "For HLO")]
    compiler: CompilerFlags,
}

impl Check {
    pub fn execute(self) -> Result<(), Error> {
        let path: &Path = &self.watched.program;
        let neff = self.compiler.open(path)?.neff;
        let findings = match Model::from_neff(neff.clone()) {
            Ok(model) if self.count_hazards => return self.count_hazards(&model),
            Ok(model) => self.check(&model)?,
            Err(error) => Findings::of_refusal(&neff).ok_or_else(|| error.in_file(path))?,
        };
        terminal::print(&if self.json {
            findings.to_json()
        } else {
            format!("{findings}\n")
        })?;
        match findings.errors() {
            0 => Ok(()),
            _ => Err(Error::new(Fault::Program, "the program failed its check").in_file(path)),
        }
    }

    fn check(&self, model: &Model) -> Result<Findings, Error> {
        let job = &self.watched.job;
        let ranks = self.watched.job.count(model);
        Rank::check_thread_count(ranks)?;
        let inputs = (0..ranks)
            .map(|rank| self.watched.inputs(model, rank))
            .collect::<Result<Vec<_>, _>>()?;
        let progress = Progress::on_terminal();
        let update = |done, total| progress.iter().for_each(|bar| bar.update(done, total));
        let mut options = self.watched.options();
        options.schedule_seed = self.schedule_seed;
        options.progress = progress.is_some().then_some(&update);
        let findings = match &inputs[..] {
            [inputs] => model.check(inputs, &options),
            _ => model.check_on_ranks(&inputs, &options, &job.options()),
        };
        findings.map_err(|error| error.in_file(&self.watched.program))
    }

    fn count_hazards(&self, model: &Model) -> Result<(), Error> {
        let mut hazards = Vec::new();
        model.run_with(
            &self.watched.inputs(model, 0)?,
            &self.watched.options(),
            |inputs, outputs, settings| {
                let counted =
                    opentrn_sanitize::count_hazards(&model.subject(), inputs, outputs, settings);
                let (counts, summary) = counted.map_err(Error::of_emulator)?;
                hazards = counts;
                Ok(summary)
            },
        )?;
        terminal::print(&format!("{}\n", serde_json::json!(hazards)))
    }
}
