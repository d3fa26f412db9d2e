use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use opentrn_runtime::{Error, Fault, Loaded, Model, Options, Simd, Tensors};
use opentrn_tensors::atomic;

use super::compile::CompilerFlags;
use super::{as_paths, save};
use crate::preview::preview;
use crate::terminal::{self, Progress};

/// Runs a NEFF, HLO or assembly
#[derive(clap::Args)]
pub struct Run {
    /// A NEFF, HLO, a file of assembly, or a folder that `disasm` wrote
    program: PathBuf,
    /// A .safetensors or .npz file, or a folder of .npy files, keyed by the program's tensor names
    #[arg(long, short, value_name = "IN")]
    inputs: Option<PathBuf>,
    /// Make up the inputs: floats in (0, 1), integers 0 or 1
    #[arg(long, conflicts_with = "inputs")]
    random_inputs: bool,
    /// The seed of the made-up inputs [default: 0]
    #[arg(long, value_name = "N", requires = "random_inputs", conflicts_with = "inputs")]
    seed: Option<u64>,
    /// Where the outputs go, in any form that --inputs takes; without it, their first values are printed
    #[arg(long, short, value_name = "OUT")]
    outputs: Option<PathBuf>,
    /// Write a JSON account of what ran, and of the evidence that it relied on
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Refuse to fall back, or to rely on a rule that is only inferred
    #[arg(long)]
    strict: bool,
    /// The most threads to use [default: one for each CPU]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The SIMD level [default: the best that this CPU has]
    #[arg(long, value_name = "LEVEL", env = "OPENTRN_SIMD", ignore_case = true, value_parser = simd_parser())]
    simd: Option<Simd>,
    /// Interleave the engines in a random legal order, which can expose a missing wait
    #[arg(long, value_name = "N")]
    schedule_seed: Option<u64>,
    /// Stop a program that executes more instructions than this
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,
    #[command(flatten, next_help_heading = "For HLO")]
    compiler: CompilerFlags,
}

fn simd_parser() -> impl TypedValueParser<Value = Simd> {
    PossibleValuesParser::new(Simd::ALL.map(Simd::name)).try_map(|name| {
        Simd::ALL.into_iter().find(|level| level.name().eq_ignore_ascii_case(&name)).ok_or("no such level")
    })
}

impl Run {
    pub fn execute(self) -> Result<(), Error> {
        let Loaded { neff, sources } = self.compiler.open(&self.program)?;
        let model = Model::from_neff(neff).map_err(|error| error.in_file(&self.program))?;
        let mut read = as_paths(&sources);
        read.extend(self.inputs.as_deref());
        self.check_destinations(&model, &read)?;
        let inputs = self.inputs(&model)?;

        let progress = Progress::on_terminal();
        let update = |done, total| progress.iter().for_each(|bar| bar.update(done, total));
        let mut options = Options::default();
        (options.simd, options.threads, options.strict) = (self.simd, self.threads, self.strict);
        (options.schedule_seed, options.max_steps) = (self.schedule_seed, self.max_steps);
        options.progress = progress.is_some().then_some(&update);
        let (outputs, execution) = model.run(&inputs, &options).map_err(|error| error.in_file(&self.program))?;
        drop(progress);

        for fallback in execution.fallbacks() {
            terminal::say(&format!("warning: {}", fallback.why));
        }
        match &self.outputs {
            Some(path) => outputs.write(path)?,
            None => terminal::print(&preview(&outputs))?,
        }
        self.report.iter().try_for_each(|path| save(path, model.report(&execution).to_json().as_bytes(), &read))
    }

    /// A long run must not end in finding that its result has nowhere to go.
    fn check_destinations(&self, model: &Model, read: &[&Path]) -> Result<(), Error> {
        if let Some(outputs) = &self.outputs {
            let tensors: Vec<_> = model.outputs().iter().map(|spec| (spec.name.as_str(), spec.dtype)).collect();
            opentrn_tensors::check_destination(outputs, &tensors, read)?;
        }
        let Some(report) = &self.report else { return Ok(()) };
        if self.outputs.as_ref().is_some_and(|outputs| atomic::is_same(outputs, report)) {
            return Err(Error::new(Fault::Input, "--outputs and --report need different names").in_file(report));
        }
        Ok(atomic::check_file(report, read)?)
    }

    fn inputs(&self, model: &Model) -> Result<Tensors, Error> {
        match &self.inputs {
            Some(path) => Tensors::read(path, model.inputs()),
            None if self.random_inputs || model.inputs().is_empty() => {
                Tensors::random(model.inputs(), self.seed.unwrap_or(0))
            }
            None => {
                let message =
                    "this program takes inputs (`opentrn inspect` lists them); pass --inputs or --random-inputs";
                Err(Error::new(Fault::Input, message).in_file(&self.program))
            }
        }
    }
}
