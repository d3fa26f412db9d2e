use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use opentrn_runtime::{Error, Execution, Fault, Loaded, Model, Rank, Simd, Tensors};
use opentrn_tensors::atomic;

use super::compile::CompilerFlags;
use super::ranks::{Launch, names_rank, of_rank};
use super::{as_paths, save};
use crate::preview::preview;
use crate::terminal::{self, Progress};

/// Runs a NEFF, HLO or assembly
#[derive(Clone, clap::Args)]
pub struct Run {
    /// A NEFF, HLO, assembly or TorchScript file, a folder that holds one, or - for standard input
    program: PathBuf,
    /// A .safetensors or .npz file, a folder of .npy files, or a sharded checkpoint. May be
    /// repeated
    #[arg(long, short, value_name = "IN")]
    inputs: Vec<PathBuf>,
    /// Use random inputs: floats in (0, 1), integers 0 or 1
    #[arg(long, conflicts_with = "inputs")]
    random_inputs: bool,
    /// The seed of the random inputs [default: 0]
    #[arg(
        long,
        value_name = "N",
        requires = "random_inputs",
        conflicts_with = "inputs"
    )]
    seed: Option<u64>,
    /// Where the outputs go: a .safetensors or .npz file, or a folder. Without it, their first
    /// values are printed
    #[arg(long, short, value_name = "OUT")]
    outputs: Option<PathBuf>,
    /// Write a JSON report of what ran, and of the evidence that it relied on
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Refuse to fall back, or to rely on a rule that is only inferred
    #[arg(long)]
    strict: bool,
    /// The most threads to use [default: $OPENTRN_THREADS, or one for each CPU]
    #[arg(long, value_name = "N", value_parser = super::thread_count)]
    threads: Option<NonZeroUsize>,
    /// The SIMD level [default: $OPENTRN_SIMD, or the best that this CPU has]
    #[arg(long, value_name = "LEVEL", ignore_case = true, value_parser = simd_parser())]
    simd: Option<Simd>,
    /// Interleave the engines in a random legal order, which can expose a missing wait
    #[arg(long, value_name = "N")]
    schedule_seed: Option<u64>,
    /// Round to narrow floats stochastically, with this seed [default: as
    /// $NEURON_RT_STOCHASTIC_ROUNDING_EN says]
    #[arg(long, value_name = "N")]
    rounding_seed: Option<u64>,
    /// Stop a program that executes more instructions than this [default: a billion]
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,
    #[command(flatten, next_help_heading = "For HLO")]
    compiler: CompilerFlags,
    #[command(flatten)]
    launch: Launch,
}

struct LoadedModel {
    model: Model,
    /// Every file that was read.
    sources: Vec<PathBuf>,
}

type Outcome = (Tensors, Execution);

fn simd_parser() -> impl TypedValueParser<Value = Simd> {
    PossibleValuesParser::new(Simd::ALL.iter().map(|it| it.name()))
        .try_map(|name| Simd::from_name(&name).ok_or("no such level"))
}

impl Run {
    pub fn execute(self) -> Result<(), Error> {
        atomic::together(|| self.on_every_rank())
    }

    fn on_every_rank(&self) -> Result<(), Error> {
        if let Some(rank) = self.launch.join()? {
            let own = self.of_rank(rank.index());
            let work = |rank: &Rank| {
                self.check_names(rank.count())?;
                let program = own.load()?;
                own.compute(&program, &own.sources(&program), Some(rank))
                    .map(|outcome| (program, outcome))
            };
            let (program, outcome) = rank.conclude(work).map_err(|error| rank.blame(error))?;
            return own.deliver(
                &program,
                outcome,
                &own.sources(&program),
                Some((rank.index(), rank.count())),
            );
        }
        let first = self.of_rank(0).load()?;
        let count = self.launch.job.count(&first.model);
        if count > 1 || self.launch.job.ranks.is_some() {
            return self.on_threads(first, count);
        }
        let own = self.of_rank(0);
        let read = own.sources(&first);
        own.deliver(&first, own.compute(&first, &read, None)?, &read, None)
    }

    /// Nothing is written unless every rank succeeds.
    fn on_threads(&self, first: LoadedModel, count: usize) -> Result<(), Error> {
        Rank::check_thread_count(count)?;
        self.check_names(count)?;
        let runs: Vec<_> = (0..count).map(|rank| self.of_rank(rank)).collect();
        let others = runs[1..]
            .iter()
            .filter(|_| names_rank(&self.program))
            .map(Run::load);
        let programs = [Ok(first)]
            .into_iter()
            .chain(others)
            .collect::<Result<Vec<_>, _>>()?;
        let ranks = || runs.iter().zip(programs.iter().cycle());
        let read = BTreeSet::from_iter(ranks().flat_map(|(run, program)| run.sources(program)));
        let read = Vec::from_iter(read);
        let work = |rank: &Rank, (run, program): (&Run, _)| run.compute(program, &read, Some(rank));
        let mut outcomes = ranks()
            .zip(Rank::each(ranks(), &self.launch.options(), work)?)
            .zip(0..);
        outcomes.try_for_each(|(((run, program), outcome), rank)| {
            run.deliver(program, outcome, &read, Some((rank, count)))
        })
    }

    fn check_names(&self, ranks: usize) -> Result<(), Error> {
        match self
            .outputs
            .as_deref()
            .filter(|path| ranks > 1 && !names_rank(path))
        {
            Some(path) => {
                let message =
                    format!("{ranks} ranks would all write here; put {{rank}} in the name");
                Err(Error::new(Fault::Input, message).in_file(path))
            }
            None => Ok(()),
        }
    }

    /// A report whose name has no `{rank}` is rank 0's.
    fn of_rank(&self, rank: usize) -> Run {
        let path = |path: &PathBuf| of_rank(path, rank);
        Run {
            program: path(&self.program),
            inputs: self.inputs.iter().map(path).collect(),
            outputs: self.outputs.as_ref().map(path),
            report: self
                .report
                .as_ref()
                .filter(|report| rank == 0 || names_rank(report))
                .map(path),
            seed: Some(self.seed.unwrap_or(0).wrapping_add(rank as u64)),
            ..self.clone()
        }
    }

    fn load(&self) -> Result<LoadedModel, Error> {
        let Loaded { neff, sources } = self.compiler.open_strictly(&self.program, self.strict)?;
        Ok(LoadedModel {
            model: Model::from_neff(neff).map_err(|error| error.in_file(&self.program))?,
            sources,
        })
    }

    fn sources<'a>(&'a self, program: &'a LoadedModel) -> Vec<&'a Path> {
        [as_paths(&program.sources), as_paths(&self.inputs)].concat()
    }

    fn compute(
        &self,
        LoadedModel { model, .. }: &LoadedModel,
        read: &[&Path],
        rank: Option<&Rank>,
    ) -> Result<Outcome, Error> {
        self.check_destinations(model, read)?;
        let inputs = self.inputs(model, rank.map_or(0, Rank::index))?;
        let progress =
            Progress::on_terminal().filter(|_| rank.is_none_or(|rank| rank.index() == 0));
        let update = |done, total| progress.iter().for_each(|bar| bar.update(done, total));
        let mut options = crate::settings().options();
        options.simd = self.simd.or(options.simd);
        options.threads = self.threads.or(options.threads);
        options.strict |= self.strict;
        options.rounding = self
            .rounding_seed
            .map_or(options.rounding, opentrn_runtime::Rounding::Stochastic);
        options.schedule_seed = self.schedule_seed;
        options.max_steps = self.max_steps;
        options.rank = rank;
        options.progress = progress.is_some().then_some(&update);
        model
            .run(&inputs, &options)
            .map_err(|error| error.in_file(&self.program))
    }

    /// `rank` is which of how many.
    fn deliver(
        &self,
        program: &LoadedModel,
        outcome: Outcome,
        read: &[&Path],
        rank: Option<(usize, usize)>,
    ) -> Result<(), Error> {
        let (outputs, execution) = outcome;
        let (rank, ranks) = rank.unwrap_or((0, 1));
        for fallback in execution.fallbacks().iter().filter(|_| rank == 0) {
            terminal::say(&format!("warning: {}", fallback.why));
        }
        match &self.outputs {
            Some(path) => outputs.write(path)?,
            None if ranks > 1 => terminal::print(&format!("rank {rank}:\n{}", preview(&outputs)))?,
            None => terminal::print(&preview(&outputs))?,
        }
        self.report.iter().try_for_each(|path| {
            save(
                path,
                program.model.report(&execution).to_json().as_bytes(),
                read,
            )
        })
    }

    /// A long run must not end in finding that its result has nowhere to go.
    fn check_destinations(&self, model: &Model, read: &[&Path]) -> Result<(), Error> {
        if let Some(outputs) = &self.outputs {
            let tensors: Vec<_> = model
                .outputs()
                .iter()
                .map(|spec| (spec.name.as_str(), spec.dtype))
                .collect();
            opentrn_tensors::check_destination(outputs, &tensors, read)?;
        }
        let Some(report) = &self.report else {
            return Ok(());
        };
        if self
            .outputs
            .as_ref()
            .is_some_and(|outputs| atomic::is_same(outputs, report))
        {
            return Err(
                Error::new(Fault::Input, "--outputs and --report need different names")
                    .in_file(report),
            );
        }
        Ok(atomic::check_file(report, read)?)
    }

    fn inputs(&self, model: &Model, rank: usize) -> Result<Tensors, Error> {
        if !self.inputs.is_empty() {
            return super::inputs::read(&self.inputs, model.inputs(), rank);
        }
        if self.random_inputs || model.inputs().is_empty() {
            return Tensors::random(model.inputs(), self.seed.unwrap_or(0));
        }
        let message = "this program takes inputs (`opentrn inspect` lists them); pass --inputs or \
             --random-inputs";
        Err(Error::new(Fault::Input, message).in_file(&self.program))
    }
}
