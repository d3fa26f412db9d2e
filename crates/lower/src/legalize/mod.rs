//! Rewrites a module into the core operations and types that the tiler takes.
//!
//! There is one pass. [`walk`] goes through the source with its calls written out, and hands each
//! operation to a [`graph::Graph`], which folds it, simplifies it, finds it among those it has, or
//! expands it into simpler ones that it treats in the same way. So an expansion may use any
//! operation on any type, and constants fold through all of them. Complex numbers, transforms and
//! factorisations are [`decomposed`] first.
//!
//! The result passes HLO's verifier and [`crate::core::check`], and keeps the promises listed
//! there. It has the source's effects in the source's order, and each of its instructions has the
//! name and the line of the one that it came from.

mod along;
mod cast;
mod control;
mod convert;
mod demand;
mod dynamic;
mod exact;
mod expand;
mod extended;
mod facts;
mod float;
mod functions;
mod gathered;
mod graph;
mod halves;
mod indexing;
mod integer;
pub(crate) mod kernel;
mod library;
mod linalg;
mod loops;
pub(crate) mod microscaled;
mod network;
mod operator;
mod order;
mod products;
mod random;
mod range;
mod ranks;
mod reduce;
mod repeats;
mod running;
mod simplify;
pub(crate) mod size;
mod small;
mod sort;
mod top_k;
mod value;
mod walk;
mod wide;
mod window;

use opentrn_backend::ir::Chip;
use opentrn_hlo::{ArrayShape, ElementType, Error, Module, Op, Result, decomposed};

use self::graph::{Context, Graph};
pub(crate) use self::operator::TARGET as OPERATOR_TARGET;
pub use self::operator::reads_files;
use crate::{Options, located};

pub struct Legalized {
    /// Its entry has a parameter for each of the source's inputs, and returns a tuple of the
    /// source's outputs, each with its [`stored`] shape.
    pub module: Module,
    pub warnings: Vec<String>,
}

/// How an input or output is held: a 64-bit integer as its low and high words, f64 as f32, and a
/// small float or a 4-bit integer as a byte.
pub fn stored(shape: &ArrayShape) -> ArrayShape {
    match shape.element {
        ElementType::S64 | ElementType::U64 => {
            ArrayShape::new(ElementType::U32, [&shape.dims[..], &[2]].concat())
        }
        element if expand::parts_of(element).is_some() => shape.with_element(ElementType::U8),
        _ => walk::narrowed(shape),
    }
}

/// The module must be verified.
pub fn legalize(module: &Module, chip: &Chip, options: &Options) -> Result<Legalized> {
    let module = &*decomposed(module, ElementType::F32)?;
    check_f64_constants(module)?;
    let context = Context::new(module, chip, *options);
    let entry = module.entry();
    let graph = Graph::new(&context);
    let mut inputs = Vec::new();
    for &parameter in &entry.parameters {
        context.origin.set((module.entry, parameter));
        for shape in entry[parameter].shape.leaves() {
            inputs.push(
                graph
                    .push(Op::Parameter(inputs.len()), stored(shape), &[])
                    .restored(walk::narrowed(shape).element),
            );
        }
    }
    let outputs = graph.run(module.entry, &inputs, None);
    context.origin.set((module.entry, entry.root));
    let outputs: Vec<_> = outputs
        .into_iter()
        .map(|output| output.as_stored())
        .collect();
    let root = graph.tuple(&outputs).id();
    let entry = graph.finish(&entry.name, root);

    let mut instructions = module
        .computations
        .iter()
        .flat_map(|computation| &computation.instructions);
    let wide = instructions.find(|i| {
        i.shape
            .as_array()
            .is_some_and(|array| array.element == ElementType::F64)
    });
    let warnings = wide.map(|first| {
        format!(
            "f64 is narrowed to f32, first in `{}`: the chip has no f64",
            first.name
        )
    });
    Ok(Legalized {
        module: context.finish(entry)?,
        warnings: warnings.into_iter().collect(),
    })
}

/// Refuses a finite constant that narrowing would make infinite.
fn check_f64_constants(module: &Module) -> Result<()> {
    for computation in &module.computations {
        for (id, instruction) in computation.iter() {
            if let Op::Constant(literal) = &instruction.op
                && literal.shape().element == ElementType::F64
                && let Some(value) = literal
                    .as_slice()
                    .iter()
                    .find(|&&value| overflows_f32(value))
            {
                let why = format!("the f64 constant {value:e}, {BEYOND_F32}");
                return Err(Error::unsupported(why).at(computation, located(computation, id)));
            }
        }
    }
    Ok(())
}

/// What an error says of a value for which [`overflows_f32`] holds.
pub const BEYOND_F32: &str =
    "which is beyond the range of f32. The chip has no f64, so it would become infinite";

pub fn overflows_f32(value: f64) -> bool {
    value.is_finite() && (value as f32).is_infinite()
}
