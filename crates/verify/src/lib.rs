//! Compares a NEFF with the HLO that it was compiled from. Internal: no stability promise.
//!
//! The NEFF runs on the emulator and the graph on the reference evaluator, both on every rank.
//! Where one of our own NEFFs is wrong, `contrast` or `bisect` finds the operation at which it goes
//! wrong.

mod bisect;
mod coarse;
mod compare;
mod contrast;
mod flow;
mod inputs;
mod outputs;
mod ports;
mod precision;

use opentrn_hlo::eval::evaluate_on_ranks;
use std::borrow::Cow;

use opentrn_hlo::{
    CollectiveKind, Computation, ElementType, Instruction, Literal, Module, Op, decomposed,
};
use opentrn_neff::Neff;
use opentrn_runtime::{CompileOptions, Error, Fault, JobOptions, Model, Options, Rank, Tensors};
use serde::Serialize;

pub use compare::{Blank, Comparison};
use precision::Precision;

const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Verdict {
    pub verify_version: u32,
    /// Whether all outputs match, and show something.
    pub matches: bool,
    /// Where all match, the position of the first that shows too little.
    pub unproven: Option<usize>,
    pub ranks: usize,
    /// By rank, then in the graph's order.
    pub outputs: Vec<Output>,
    /// Only for a NEFF that opentrn compiled, and that does not match.
    pub first_divergence: Option<Divergence>,
}

#[derive(Serialize)]
pub struct Output {
    pub rank: usize,
    #[serde(flatten)]
    pub comparison: Comparison,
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
        let text_line = (instruction.text_line > 0)
            .then(|| format!("line {} of the HLO text", instruction.text_line));
        let source = instruction
            .metadata
            .as_ref()
            .map(ToString::to_string)
            .or(text_line);
        let name = instruction.name.to_string();
        let operation = computation.describe(instruction);
        Divergence {
            name,
            operation,
            source,
            is_current,
        }
    }
}

/// A NEFF and a graph whose inputs and outputs fit each other.
pub struct Pair {
    hlo: Vec<u8>,
    module: Module,
    model: Model,
}

impl Pair {
    /// `module` was read from `hlo`.
    pub fn new(neff: Neff, (hlo, module): (Vec<u8>, Module)) -> Result<Self, Error> {
        let real = match decomposed(&module, ElementType::F32)? {
            Cow::Owned(real) => Some(real),
            Cow::Borrowed(_) => None,
        };
        let module = real.unwrap_or(module);
        ports::check(&neff, &module)?;
        let mut instructions = module
            .computations
            .iter()
            .flat_map(|computation| &computation.instructions);
        if opentrn_runtime::auto_cast_of(&neff.origin.compiler).is_none()
            && let Some(draw) = instructions.find(|each| matches!(each.op, Op::Rng(_)))
        {
            let why = format!(
                "not supported: `{}` is an `rng`, whose values each compiler chooses",
                draw.name
            );
            return Err(Error::new(Fault::Unsupported, why));
        }
        Ok(Pair {
            hlo,
            model: Model::from_neff(neff)?,
            module,
        })
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Random inputs, which suit the graph.
    pub fn random_inputs(&self, seed: u64) -> Result<Tensors, Error> {
        inputs::made_up(&self.model, &self.module, seed)
    }

    /// As many as the graph's header has, or else as the NEFF names. Where any number would do,
    /// two: on one rank an all-reduce changes nothing, so a NEFF would pass without it.
    pub fn ranks(&self) -> usize {
        match (self.module.grid, self.model.ranks().get()) {
            (Some([replicas, partitions]), _) => replicas * partitions,
            (None, 1) if reduces_among_any_ranks(&self.module) => 2,
            (None, named) => named,
        }
    }
}

/// Whether the graph has collectives, and each is an all-reduce that lists no ranks.
fn reduces_among_any_ranks(module: &Module) -> bool {
    let instructions = module
        .computations
        .iter()
        .flat_map(|computation| &computation.instructions);
    let is_open = |instruction: &Instruction| match &instruction.op {
        Op::Collective(each) => {
            Some(each.kind == CollectiveKind::AllReduce && each.groups.iter().all(Vec::is_empty))
        }
        _ => None,
    };
    instructions
        .filter_map(is_open)
        .reduce(|all, one| all && one)
        .unwrap_or(false)
}

/// Takes each rank's program and inputs. Without a `tolerance`, each output gets one that suits the
/// NEFF's arithmetic.
pub fn verify(
    ranks: &[(&Pair, &Tensors)],
    tolerance: Option<f64>,
    job: &JobOptions,
) -> Result<Verdict, Error> {
    let precisions = ranks
        .iter()
        .map(|(pair, _)| Precision::of(pair.model.neff(), &pair.module, tolerance));
    let precision = precisions
        .reduce(Precision::loosest)
        .expect("there is a rank");
    let arguments = Vec::from_iter(
        ranks
            .iter()
            .map(|(pair, inputs)| ports::literals(&pair.module.inputs(), inputs)),
    );
    let runs = Vec::from_iter(ranks.iter().map(|&(pair, inputs)| (&pair.model, inputs)));
    let graphs = Vec::from_iter(
        ranks
            .iter()
            .zip(&arguments)
            .map(|((pair, _), own)| (&pair.module, &own[..])),
    );
    let outputs = run_both(&runs, &graphs, &precision, job)?;
    let comparisons = outputs.iter().map(|output| &output.comparison);
    let all_match = comparisons.clone().all(|comparison| comparison.matches);
    let unproven = all_match
        .then(|| compare::first_unproven(comparisons))
        .flatten();
    let matches = all_match && unproven.is_none();

    let pair = ranks[0].0;
    let is_one_program = ranks.iter().all(|(other, _)| std::ptr::eq(pair, *other));
    // The mismatch stands even if the search for its cause fails.
    let search = || locate(pair, &runs, &arguments, &precision, job).unwrap_or(None);
    let first_divergence = (!all_match && is_one_program).then(search).flatten();
    Ok(Verdict {
        verify_version: VERSION,
        matches,
        unproven,
        ranks: ranks.len(),
        outputs,
        first_divergence,
    })
}

fn locate(
    pair: &Pair,
    given: &[(&Model, &Tensors)],
    arguments: &[Vec<Literal>],
    precision: &Precision,
    job: &JobOptions,
) -> Result<Option<Divergence>, Error> {
    let Some(auto_cast) = precision.auto_cast else {
        return Ok(None);
    };
    let mut options = CompileOptions::default();
    options.target = pair.model.target();
    options.auto_cast = auto_cast;
    options.two_cores = opentrn_runtime::lnc_of(pair.model.neff()) > 1;
    let fresh = Model::from_bytes(&opentrn_runtime::compile(&pair.hlo, &options)?.neff)?;
    if pair.model.neff().origin.digest != fresh.neff().origin.digest {
        let inputs = Vec::from_iter(
            arguments
                .iter()
                .map(|own| ports::tensors(&fresh, &pair.module, own)),
        );
        let runs = Vec::from_iter(inputs.iter().map(|inputs| (&fresh, inputs)));
        if let Some(found) = contrast::first_difference(&pair.module, [given, &runs], job)? {
            return Ok(Some(found));
        }
    }
    bisect::Search {
        module: &pair.module,
        options,
        precision,
        job,
    }
    .first(pair.module.entry, arguments)
}

/// Does `work` for each rank's model and inputs, with the options that join the ranks.
fn on_ranks<R: Send>(
    runs: &[(&Model, &Tensors)],
    job: &JobOptions,
    work: impl Fn(&Model, &Tensors, &Options) -> Result<R, Error> + Sync,
) -> Result<Vec<R>, Error> {
    Rank::each(runs, job, |rank, &(model, inputs)| {
        let mut options = Options::default();
        options.rank = Some(rank);
        options.restarts_generators = true;
        work(model, inputs, &options)
    })
}

fn run_both(
    runs: &[(&Model, &Tensors)],
    graphs: &[(&Module, &[Literal])],
    precision: &Precision,
    job: &JobOptions,
) -> Result<Vec<Output>, Error> {
    let (actual, expected) = std::thread::scope(|scope| {
        let expected = scope.spawn(|| evaluate_on_ranks(graphs, false));
        let actual = on_ranks(runs, job, |model, inputs, options| {
            Ok(model.run(inputs, options)?.0)
        });
        (
            actual,
            expected.join().expect("the evaluator does not panic"),
        )
    });
    outputs::compare(actual?, &expected?, graphs, precision)
}
