//! Goes through a source computation, with its calls written out. A value is the list of its
//! arrays.
//!
//! Only what the root or an effect needs is visited, in the source's order. A computation on
//! scalars is applied to whole arrays at once. After the first refusal every value is zeros, so the
//! walk always ends with the right shapes.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::graph::Graph;
use super::reduce::Combiner;
use super::value::V;
use super::{
    cast, control, exact, indexing, kernel, library, linalg, loops, microscaled, operator,
    products, random, ranks, reduce, running, sort, window,
};

/// The most instructions that one computation may expand into. So many take over a gigabyte here,
/// and more in each later stage.
const INSTRUCTIONS: usize = 4_000_000;

pub fn narrowed(shape: &ArrayShape) -> ArrayShape {
    shape.with_element(if shape.element == F64 {
        F32
    } else {
        shape.element
    })
}

/// Hands out a list of arrays to the values that it holds.
pub fn split<'a, 'b>(
    mut arrays: &'b [V<'a>],
    shapes: impl Iterator<Item = &'b Shape>,
) -> Vec<&'b [V<'a>]> {
    shapes
        .map(|shape| arrays.split_off(..shape.leaf_count()).expect("verified"))
        .collect()
}

impl<'a> Graph<'a> {
    /// Applies a source computation. With `dims`, it is one on scalars, and is applied to arrays of
    /// that size.
    pub fn run(
        &'a self,
        id: ComputationId,
        arguments: &[V<'a>],
        dims: Option<&[usize]>,
    ) -> Vec<V<'a>> {
        self.run_all(id, arguments, dims)
            .swap_remove(self.context.source[id].root.index())
    }

    /// As [`Graph::run`], but gives the value of every instruction that the root needs.
    pub fn run_all(
        &'a self,
        id: ComputationId,
        arguments: &[V<'a>],
        dims: Option<&[usize]>,
    ) -> Vec<Vec<V<'a>>> {
        let computation = &self.context.source[id];
        let caller = self.context.origin.get();
        let arguments = split(
            arguments,
            computation
                .parameters
                .iter()
                .map(|&id| &computation[id].shape),
        );
        let live = computation.live();
        let mut values = vec![Vec::new(); computation.instructions.len()];
        let mut ranges = opentrn_hlo::LeafRanges::default();
        for (position, instruction) in computation
            .iter()
            .filter(|(position, _)| live[position.index()])
        {
            // A scalar computation has no values of its own to show, so its work counts as its
            // caller's.
            if dims.is_none() {
                self.context.origin.set((id, position));
            }
            let operands = || {
                instruction
                    .operands
                    .iter()
                    .flat_map(|id| &values[id.index()])
                    .copied()
                    .collect::<Vec<_>>()
            };
            values[position.index()] = match instruction.op {
                Op::Parameter(number) => arguments[number].to_vec(),
                Op::GetTupleElement(index) => {
                    let tuple = instruction.operands[0];
                    values[tuple.index()][ranges
                        .of(&computation[tuple].shape, &[index])
                        .expect("verified")]
                    .to_vec()
                }
                Op::Tuple | Op::Copy | Op::OptimizationBarrier => operands(),
                Op::AddDependency => values[instruction.operands[0].index()].clone(),
                Op::AfterAll => Vec::new(),
                _ => {
                    let shapes = instruction.shape.leaves().into_iter().map(narrowed);
                    let shapes: Vec<_> = shapes
                        .map(|shape| {
                            dims.map_or(shape.clone(), |dims| ArrayShape::new(shape.element, dims))
                        })
                        .collect();
                    let result = match dims {
                        _ if self.context.has_failed() => {
                            Ok(shapes.iter().map(|shape| self.splat(shape, 0)).collect())
                        }
                        _ if self.len() > INSTRUCTIONS => Err(Error::unsupported(format!(
                            "more than {INSTRUCTIONS} instructions after expansion"
                        ))),
                        _ if let Some(value) =
                            exact::value(self.context, id, position, &values) =>
                        {
                            Ok(vec![value])
                        }
                        None if let Some(value) =
                            microscaled::value(self.context, id, position, &values) =>
                        {
                            Ok(vec![value])
                        }
                        Some(dims) => {
                            self.on_scalars(computation, instruction, &shapes, &operands(), dims)
                        }
                        None => self.on_arrays(computation, instruction, &shapes, &operands()),
                    };
                    result.unwrap_or_else(|error| {
                        self.context.fail(error);
                        shapes.iter().map(|shape| self.splat(shape, 0)).collect()
                    })
                }
            };
        }
        self.context.origin.set(caller);
        values
    }

    fn on_scalars(
        &'a self,
        computation: &Computation,
        instruction: &Instruction,
        shapes: &[ArrayShape],
        x: &[V<'a>],
        dims: &[usize],
    ) -> Result<Vec<V<'a>>> {
        let refusal = || {
            Err(Error::unsupported(format!(
                "`{}` inside a reducer, comparator or map",
                computation.describe(instruction)
            )))
        };
        Ok(match &instruction.op {
            _ if instruction
                .shape
                .leaves()
                .iter()
                .any(|shape| shape.count() != 1) =>
            {
                return refusal();
            }
            Op::Constant(literal) => vec![self.splat(
                &shapes[0],
                eval::convert(literal, shapes[0].element).bits_at(0),
            )],
            Op::Reshape | Op::Broadcast { .. } => x.to_vec(),
            Op::Call(callee) | Op::Fusion(callee) | Op::Map(callee) => {
                self.run(*callee, x, Some(dims))
            }
            Op::Conditional { branches } => {
                let arguments = split(
                    x,
                    instruction
                        .operands
                        .iter()
                        .map(|&id| &computation[id].shape),
                );
                let results = branches
                    .iter()
                    .zip(&arguments[1..])
                    .map(|(&branch, argument)| self.run(branch, argument, Some(dims)));
                let chosen = |branch: usize| {
                    if x[0].element() == Pred {
                        x[0]
                    } else {
                        x[0].equals(branch)
                    }
                };
                let merge = |(_, later): (usize, Vec<V<'a>>),
                             (branch, own): (usize, Vec<V<'a>>)| {
                    (
                        branch,
                        later
                            .into_iter()
                            .zip(own)
                            .map(|(later, own)| later.replace(chosen(branch), own))
                            .collect(),
                    )
                };
                results.enumerate().rev().reduce(merge).expect("verified").1
            }
            op if op.is_elementwise() || *op == Op::BitcastConvert => {
                vec![self.simple(computation, instruction, &shapes[0], x)?]
            }
            _ => return refusal(),
        })
    }

    fn on_arrays(
        &'a self,
        computation: &Computation,
        instruction: &Instruction,
        shapes: &[ArrayShape],
        x: &[V<'a>],
    ) -> Result<Vec<V<'a>>> {
        let operand_shapes = || {
            instruction
                .operands
                .iter()
                .map(|&id| &computation[id].shape)
        };
        let combiner = |id| Combiner::of(self.context.source, id);
        let op = &instruction.op;
        let value = match op {
            Op::Call(callee) | Op::Fusion(callee) => return Ok(self.run(*callee, x, None)),
            Op::While { condition, body } => {
                return Ok(loops::repeat(self, *condition, *body, x));
            }
            Op::Conditional { branches } => {
                return Ok(control::branch(
                    self,
                    branches,
                    &split(x, operand_shapes()),
                    shapes,
                ));
            }
            Op::CustomCall(call) if call.target == kernel::TARGET => {
                return kernel::call(self, call, x, shapes);
            }
            Op::CustomCall(call) if call.target == operator::TARGET => {
                return operator::call(self, call, x, shapes);
            }
            Op::CustomCall(call) if call.target == operator::VENDOR_TARGET => {
                return operator::call(self, &operator::translated(call)?, x, shapes);
            }
            Op::CustomCall(call) => {
                return Ok(library::custom_call(
                    call.known(&operand_shapes().collect::<Vec<_>>(), &instruction.shape)?,
                    x,
                    shapes,
                ));
            }
            Op::Collective(collective) => return ranks::collective(collective, x, shapes),
            Op::Send(route) => return ranks::send(self, route, x),
            Op::Receive(route) => return ranks::receive(self, route, shapes),
            Op::ReplicaId | Op::PartitionId => ranks::id(self, op),
            Op::Rng(distribution) => random::draw(*distribution, x[0], x[1], &shapes[0]),
            Op::RngState => random::state(self, &shapes[0]),
            Op::RngBitGenerator(_) if instruction.shape.leaves()[1].element == F64 => {
                return Err(Error::unsupported("the bits of an f64"));
            }
            Op::RngBitGenerator(algorithm) => {
                return Ok(random::bits(*algorithm, x[0], &shapes[1]));
            }
            _ if shapes.iter().all(|shape| shape.count() == 0) => {
                return Ok(shapes.iter().map(|shape| self.splat(shape, 0)).collect());
            }
            Op::Reduce {
                dimensions,
                reducer,
            } => return Ok(reduce::reduce(x, dimensions, combiner(*reducer))),
            Op::ReduceWindow { window, reducer } => {
                return Ok(window::reduce_window(x, window, combiner(*reducer)));
            }
            Op::Scatter(scatter) => {
                return Ok(indexing::scatter(x, scatter, combiner(scatter.combiner)));
            }
            Op::Sort {
                dimension,
                stable,
                comparator,
            } => return Ok(sort::sort(x, *dimension, *stable, *comparator)),
            Op::TopK { k, largest } => return Ok(sort::top_k(x[0], *k, *largest, S32)),
            Op::BatchNormTraining(norm)
            | Op::BatchNormInference(norm)
            | Op::BatchNormGrad(norm) => {
                return Ok(library::batch_norm(op, *norm, x));
            }
            Op::Map(callee) => self.run(*callee, x, Some(&shapes[0].dims))[0],
            Op::Binary(BinaryOp::Add) if let Some(scan) = running::of_interleaving(x[0], x[1]) => {
                scan
            }
            Op::Slice(slices) if let Some(end) = sort::end_of_sorted(x[0], slices) => end,
            Op::Slice(slices) => x[0].slices(slices.iter().map(running::tightened).collect()),
            Op::SelectAndScatter {
                window,
                select,
                scatter,
            } => window::select_and_scatter(x, window, *select, combiner(*scatter)),
            Op::Gather(gather) => indexing::gather(x[0], x[1], gather, &shapes[0]),
            Op::DynamicSlice => indexing::dynamic_slice(x[0], &x[1..], &shapes[0].dims),
            Op::DynamicUpdateSlice => indexing::dynamic_update_slice(x[0], x[1], &x[2..]),
            Op::Dot(_) | Op::Convolution(_) => products::product(op, &shapes[0], x[0], x[1]),
            Op::Cholesky { lower } => linalg::cholesky(x[0], *lower),
            Op::TriangularSolve(solve) => linalg::triangular_solve(x[0], x[1], *solve),
            Op::Constant(literal) => self.constant(eval::convert(literal, shapes[0].element)),
            Op::Bitcast { from, to } if x[0].element() == shapes[0].element => {
                let order = to.major_to_minor();
                x[0].transpose(&from.major_to_minor())
                    .reshape(&pick(&shapes[0].dims, &order))
                    .transpose(&inverse(&order))
            }
            Op::Bitcast { .. } => {
                return Err(Error::unsupported(
                    "a `bitcast` that changes the type; use `bitcast-convert`",
                ));
            }
            _ if let Some(value) = cast::in_bf16(op, &shapes[0], x) => value,
            _ => self.simple(computation, instruction, &shapes[0], x)?,
        };
        Ok(vec![value])
    }

    /// An operation that the graph takes as it is.
    fn simple(
        &'a self,
        computation: &Computation,
        instruction: &Instruction,
        shape: &ArrayShape,
        x: &[V<'a>],
    ) -> Result<V<'a>> {
        let is_f64 = |instruction: &Instruction| instruction.array().element == F64;
        if instruction.op == Op::BitcastConvert
            && is_f64(instruction) != is_f64(&computation[instruction.operands[0]])
        {
            return Err(Error::unsupported(
                "the bits of an f64, which is narrowed to f32",
            ));
        }
        Ok(self.emit(instruction.op.clone(), shape.clone(), x))
    }
}
