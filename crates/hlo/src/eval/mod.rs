//! The reference evaluator: one instruction at a time, on whole arrays, with the semantics of XLA's
//! CPU back end.
//!
//! A value is the list of its arrays, depth first, so tuples need no type of their own.

mod elementwise;
mod function;
mod indexing;
pub mod layout;
mod numeric;
mod products;
mod random;
mod ranks;
mod reduce;
pub mod scalar;

use std::cell::{Cell, RefCell};

use opentrn_num::Xorwow;

pub use self::elementwise::convert;
pub use self::random::{
    PHILOX_MULTIPLIERS, PHILOX_WEYL, THREEFRY_PARITY, THREEFRY_ROTATIONS, threefry_split,
};
pub use self::ranks::evaluate_on_ranks;
use crate::*;

/// Sees the arrays of each instruction as it is evaluated, apart from those in reducers and
/// comparators.
pub type Observer<'a> = dyn FnMut(ComputationId, InstructionId, &[Literal]) + 'a;

/// Evaluates a verified module. Inputs and outputs are in the order of [`Module::inputs`] and
/// [`Module::outputs`].
pub fn evaluate(module: &Module, inputs: &[Literal]) -> Result<Vec<Literal>> {
    let real = decomposed(module, ElementType::F64)?;
    let evaluator = Evaluator::new(&real.computations);
    let outputs = evaluator.run(real.entry, &interleaved(inputs), &mut |_, _, _| {})?;
    Ok(as_declared(module, &outputs))
}

/// Inputs as a [`decomposed`] module takes them.
fn interleaved(inputs: &[Literal]) -> Vec<Literal> {
    let real = |x: &Literal| x.reinterpreted(x.shape().interleaved());
    inputs.iter().map(real).collect()
}

/// Outputs as the module gives them, from those of its [`decomposed`] form.
fn as_declared(module: &Module, outputs: &[Literal]) -> Vec<Literal> {
    let shapes = module.entry().result().leaves().into_iter();
    shapes
        .zip(outputs)
        .map(|(shape, y)| y.reinterpreted(shape.clone()))
        .collect()
}

pub struct Evaluator<'a> {
    computations: &'a [Computation],
    /// Rounds the float operands of dots and convolutions to bf16, as `--auto-cast matmult` does.
    pub bf16_products: bool,
    iterations: Cell<usize>,
    generator: RefCell<Xorwow>,
    member: Option<&'a ranks::Member<'a>>,
}

impl<'a> Evaluator<'a> {
    /// The computations must be verified and [`decomposed`].
    pub fn new(computations: &'a [Computation]) -> Self {
        let generator = RefCell::new(random::vector_engine_generator());
        Self {
            computations,
            bf16_products: false,
            iterations: Cell::new(0),
            generator,
            member: None,
        }
    }

    /// Runs a computation on the arrays of all its parameters.
    pub fn run(
        &self,
        id: ComputationId,
        inputs: &[Literal],
        observer: &mut Observer,
    ) -> Result<Vec<Literal>> {
        let computation = &self.computations[id.index()];
        let wanted: Vec<_> = computation
            .parameters
            .iter()
            .flat_map(|&id| computation[id].shape.leaves())
            .collect();
        if inputs.len() != wanted.len() {
            return Err(Error::malformed(format!(
                "`{}` takes {} arrays, not {}",
                computation.name,
                wanted.len(),
                inputs.len()
            )));
        }
        if let Some((n, (given, wanted))) = inputs
            .iter()
            .zip(wanted)
            .enumerate()
            .find(|(_, (x, shape))| x.shape() != *shape)
        {
            return Err(Error::malformed(format!(
                "input {n} must be {wanted}, not {}",
                given.shape()
            )));
        }
        self.call(id, inputs.to_vec(), observer)
    }

    fn call(
        &self,
        id: ComputationId,
        arguments: Vec<Literal>,
        observer: &mut Observer,
    ) -> Result<Vec<Literal>> {
        let computation = &self.computations[id.index()];
        let live = computation.live();
        let mut uses = vec![0usize; live.len()];
        uses[computation.root.index()] = 1;
        for (_, instruction) in computation.iter().filter(|(id, _)| live[id.index()]) {
            instruction
                .operands
                .iter()
                .for_each(|operand| uses[operand.index()] += 1);
        }
        let mut values = vec![Vec::new(); live.len()];
        let mut arguments = arguments.into_iter();
        for &parameter in &computation.parameters {
            values[parameter.index()].extend(
                arguments
                    .by_ref()
                    .take(computation[parameter].shape.leaf_count()),
            );
        }

        let mut ranges = crate::LeafRanges::default();
        for (position, instruction) in computation.iter().filter(|(id, _)| live[id.index()]) {
            let mut operands = Vec::new();
            for &operand in &instruction.operands {
                let value = &mut values[operand.index()];
                let range = match instruction.op {
                    Op::GetTupleElement(index) => ranges
                        .of(&computation[operand].shape, &[index])
                        .expect("verified"),
                    _ => 0..value.len(),
                };
                operands.extend_from_slice(&value[range]);
                // The last user gets the only reference, and may work in place.
                uses[operand.index()] -= 1;
                if uses[operand.index()] == 0 {
                    value.clear();
                }
            }
            if !matches!(instruction.op, Op::Parameter(_)) {
                let value = self.instruction(computation, instruction, operands, observer);
                values[position.index()] =
                    value.map_err(|error| error.at(computation, instruction))?;
            }
            observer(id, position, &values[position.index()]);
        }
        Ok(std::mem::take(&mut values[computation.root.index()]))
    }

    /// Evaluates one instruction, whose operands are in `computation`, on the arrays of all its
    /// operands.
    pub fn instruction(
        &self,
        computation: &Computation,
        instruction: &Instruction,
        mut x: Vec<Literal>,
        observer: &mut Observer,
    ) -> Result<Vec<Literal>> {
        let operand_shapes = || {
            instruction
                .operands
                .iter()
                .map(|&id| &computation[id].shape)
        };
        let op = &instruction.op;
        if let Op::Tuple
        | Op::GetTupleElement(_)
        | Op::Copy
        | Op::OptimizationBarrier
        | Op::AddDependency
        | Op::AfterAll = op
        {
            if let Op::AddDependency | Op::AfterAll = op {
                x.truncate(instruction.shape.leaf_count());
            }
            return Ok(x);
        }
        let shapes = instruction.shape.leaves();
        shapes.iter().try_for_each(|shape| fits(shape))?;
        match op {
            Op::Call(callee) | Op::Fusion(callee) => self.call(*callee, x, observer),
            Op::While { condition, body } => {
                while self.call(*condition, x.clone(), observer)?[0].bits_at(0) != 0 {
                    if self.iterations.replace(self.iterations.get() + 1)
                        == limits::EVALUATED_ITERATIONS
                    {
                        return Err(Error::unsupported(format!(
                            "loops of more than {} iterations in all",
                            limits::EVALUATED_ITERATIONS
                        )));
                    }
                    x = self.call(*body, x, observer)?;
                }
                Ok(x)
            }
            Op::Conditional { branches } => {
                let branch = chosen_branch(&x[0], branches.len());
                let counts: Vec<_> = operand_shapes().map(Shape::leaf_count).collect();
                let argument = x
                    .into_iter()
                    .skip(counts[..=branch].iter().sum())
                    .take(counts[branch + 1])
                    .collect();
                self.call(branches[branch], argument, observer)
            }
            Op::CustomCall(call) => {
                let call = call.known(&operand_shapes().collect::<Vec<_>>(), &instruction.shape)?;
                Ok(numeric::custom_call(call, x, &shapes))
            }
            Op::RngBitGenerator(algorithm) => Ok(random::bits(*algorithm, &x[0], shapes[1])),
            Op::Collective(_) | Op::Send(_) | Op::Receive(_) | Op::ReplicaId | Op::PartitionId => {
                self.among_ranks(op, x, &shapes)
            }
            Op::RngState => Ok(vec![self.random_words(shapes[0].clone())]),
            Op::Rng(distribution) => {
                let key = self
                    .random_words(ArrayShape::scalar(ElementType::U64))
                    .bits_at(0);
                Ok(vec![random::draw(
                    *distribution,
                    key,
                    &x[0],
                    &x[1],
                    shapes[0],
                )])
            }
            _ if shapes.iter().all(|shape| shape.count() == 0) => {
                Ok(shapes.into_iter().cloned().map(Literal::zeros).collect())
            }
            Op::Reduce {
                dimensions,
                reducer,
            } => self.reduce(&x, dimensions, *reducer, &shapes),
            Op::ReduceWindow { window, reducer } => {
                self.reduce_window(&x, window, *reducer, &shapes)
            }
            Op::SelectAndScatter {
                window,
                select,
                scatter,
            } => Ok(vec![
                self.select_and_scatter(&x, window, *select, *scatter)?,
            ]),
            Op::Sort {
                dimension,
                comparator,
                ..
            } => self.sort(&x, *dimension, *comparator),
            Op::Scatter(scatter) => self.scatter(x, scatter),
            Op::Map(callee) => Ok(vec![self.map(&x, *callee, shapes[0])?]),
            Op::TopK { k, largest } => Ok(reduce::top_k(&x[0], *k, *largest, shapes[1])),
            Op::BatchNormTraining(norm)
            | Op::BatchNormInference(norm)
            | Op::BatchNormGrad(norm) => Ok(numeric::batch_norm(op, *norm, &x)),
            Op::Dot(_) | Op::Convolution(_) => {
                let narrows = self.bf16_products && !instruction.keeps_precision();
                Ok(vec![products::product(op, &x, shapes[0], narrows)?])
            }
            _ => Ok(vec![array(op, x, shapes[0])]),
        }
    }

    /// What the emulated Vector Engine draws next, so that a compiled graph can be compared value
    /// by value.
    fn random_words(&self, shape: ArrayShape) -> Literal {
        let mut generator = self.generator.borrow_mut();
        Literal::from_iter(shape, std::iter::repeat_with(|| generator.draw()))
    }
}

/// The operations that give one array, which is not empty, and call no computation.
fn array(op: &Op, mut x: Vec<Literal>, shape: &ArrayShape) -> Literal {
    match op {
        Op::Constant(literal) => literal.clone(),
        Op::Iota { dimension } => {
            let counts = Literal::from_bits(
                ArrayShape::new(ElementType::S64, [shape.dims[*dimension]]),
                0..,
            );
            layout::broadcast(&convert(&counts, shape.element), &[*dimension], &shape.dims)
        }
        Op::Reshape => x[0].reinterpreted(shape.clone()),
        Op::BitcastConvert => elementwise::bitcast(&x[0], shape),
        Op::Bitcast { from, to } => layout::from_memory(
            &layout::to_memory(&x[0], from).reinterpreted(shape.clone()),
            to,
        ),
        Op::Broadcast { dimensions } => layout::broadcast(&x[0], dimensions, &shape.dims),
        Op::Transpose { permutation } => layout::transpose(&x[0], permutation),
        Op::Reverse { dimensions } => layout::reverse(&x[0], dimensions),
        Op::Slice(dims) => layout::slice(&x[0], dims),
        Op::Pad(dims) => layout::pad(&x[0], &x[1], dims, &shape.dims),
        Op::Concatenate { dimension } => layout::concatenate(&x, *dimension, shape),
        Op::DynamicSlice => indexing::dynamic_slice(&x[0], &x[1..], shape),
        Op::DynamicUpdateSlice => indexing::dynamic_update_slice(x.remove(0), &x[0], &x[1..]),
        Op::Gather(gather) => indexing::gather(&x[0], &x[1], gather, shape),
        Op::Cholesky { lower } => numeric::cholesky(&x[0], *lower),
        Op::TriangularSolve(solve) => numeric::triangular_solve(&x[0], &x[1], *solve),
        _ => elementwise::apply(op, x, shape),
    }
}

/// The branch of a `conditional` that a selector picks.
pub fn chosen_branch(selector: &Literal, branches: usize) -> usize {
    match (selector.shape().element, selector.integer_at(0)) {
        (ElementType::Pred, value) => usize::from(value == 0),
        (_, value) => {
            usize::try_from(value).map_or(branches - 1, |branch| branch.min(branches - 1))
        }
    }
}

fn fits(shape: &ArrayShape) -> Result<()> {
    let bytes = shape
        .dims
        .iter()
        .fold(shape.element.bytes(), |bytes, &size| {
            bytes.saturating_mul(size)
        });
    if bytes > limits::EVALUATED_BYTES {
        Err(Error::unsupported(format!(
            "evaluating {shape}, which is over 8 GiB"
        )))
    } else {
        Ok(())
    }
}
