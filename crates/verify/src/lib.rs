//! Compares a NEFF with the HLO that it was compiled from. Internal: no stability promise.
//!
//! The NEFF runs on the emulator and the graph on the reference evaluator. Where one of our own NEFFs is wrong,
//! `contrast` or `bisect` finds the operation at which it goes wrong.

mod bisect;
mod compare;
mod contrast;
mod ports;
mod precision;

use opentrn_hlo::{Computation, Instruction, Literal, Module};
use opentrn_neff::Neff;
use opentrn_runtime::{CompileOptions, Error, Model, Options, Tensors};
use serde::Serialize;

pub use compare::Comparison;
use precision::Precision;

const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Verdict {
    pub verify_version: u32,
    pub matches: bool,
    pub outputs: Vec<Comparison>,
    /// Only for a NEFF that opentrn compiled, and that does not match.
    pub first_divergence: Option<Divergence>,
}

#[derive(Serialize)]
pub struct Divergence {
    pub name: String,
    /// With its shapes.
    pub operation: String,
    pub source: Option<String>,
    /// Whether the NEFF is what this version makes of the graph.
    pub is_current: bool,
}

impl Divergence {
    fn new(computation: &Computation, instruction: &Instruction, is_current: bool) -> Divergence {
        let text_line = (instruction.text_line > 0).then(|| format!("line {} of the HLO text", instruction.text_line));
        let source = instruction.metadata.as_ref().map(ToString::to_string).or(text_line);
        let (name, operation) = (instruction.name.to_string(), computation.describe(instruction));
        Divergence { name, operation, source, is_current }
    }
}

/// A NEFF and a graph whose inputs and outputs fit each other.
pub struct Pair<'a> {
    hlo: &'a [u8],
    module: Module,
    model: Model,
}

impl<'a> Pair<'a> {
    /// `module` was read from `hlo`.
    pub fn new(neff: Neff, (hlo, module): (&'a [u8], Module)) -> Result<Self, Error> {
        ports::check(&neff, &module)?;
        Ok(Pair { hlo, model: Model::from_neff(neff)?, module })
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Made-up inputs, which are valid for the graph's own types too.
    pub fn random_inputs(&self, seed: u64) -> Result<Tensors, Error> {
        ports::random_inputs(&self.model, &self.module, seed)
    }

    /// Without a `tolerance`, each output gets one that suits the NEFF's arithmetic.
    pub fn verify(&self, inputs: &Tensors, tolerance: Option<f64>) -> Result<Verdict, Error> {
        let precision = Precision::of(self.model.neff(), &self.module, tolerance);
        let arguments = ports::literals(&self.module.inputs(), inputs);
        let outputs = run_both(&self.model, inputs, &self.module, &arguments, &precision)?;
        let matches = outputs.iter().all(|output| output.matches);
        // The mismatch stands even if the search for its cause fails.
        let first_divergence = if matches { None } else { self.locate(inputs, &arguments, &precision).unwrap_or(None) };
        Ok(Verdict { verify_version: VERSION, matches, outputs, first_divergence })
    }

    fn locate(
        &self,
        inputs: &Tensors,
        arguments: &[Literal],
        precision: &Precision,
    ) -> Result<Option<Divergence>, Error> {
        let Some(auto_cast) = precision.auto_cast else { return Ok(None) };
        let mut options = CompileOptions::default();
        (options.target, options.auto_cast) = (self.model.target(), auto_cast);
        let fresh = Model::from_bytes(&opentrn_runtime::compile(self.hlo, &options)?.neff)?;
        let runs = [(&self.model, inputs), (&fresh, &ports::tensors(&fresh, &self.module, arguments))];
        if let Some(found) = contrast::first_difference(&self.module, runs)? {
            return Ok(Some(found));
        }
        bisect::Search { module: &self.module, options, precision }.first(self.module.entry, arguments)
    }
}

fn run_both(
    model: &Model,
    inputs: &Tensors,
    module: &Module,
    arguments: &[Literal],
    precision: &Precision,
) -> Result<Vec<Comparison>, Error> {
    let (actual, expected) = std::thread::scope(|scope| {
        let expected = scope.spawn(|| precision.expectations(module, arguments));
        (model.run(inputs, &Options::default()), expected.join().expect("the evaluator does not panic"))
    });
    let outputs = module.outputs();
    let actual = ports::literals(&outputs, &actual?.0);
    let each = outputs.iter().zip(&actual).zip(expected?).filter(|((port, _), _)| port.shape.count() > 0);
    Ok(each.map(|((port, actual), (expected, limit))| Comparison::new(&port.name, actual, &expected, limit)).collect())
}
