//! Where each array of a graph comes from, with calls written out and tuples taken apart.
//!
//! An operation that only moves or converts all of an array is left out, so that `x * x` is seen as
//! a square however its two operands were reshaped. The body of a loop is gone through once.

use index_vec::IndexVec;
use opentrn_hlo::{
    ArrayShape, BinaryOp, Computation, ComputationId, Instruction, KnownCall, LeafRanges, Literal,
    Module, Op, Shape,
};

index_vec::define_index_type! {
    /// A position in [`Flow::nodes`].
    pub struct FlowNodeId = u32;
}

/// The numbers from `least` to `greatest`, which may be infinite.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub least: f64,
    pub greatest: f64,
}

impl Span {
    pub const fn new(least: f64, greatest: f64) -> Span {
        Span { least, greatest }
    }

    pub fn negated(self) -> Span {
        Span::new(-self.greatest, -self.least)
    }

    pub fn times(self, factor: f64) -> Span {
        let scaled = Span::new(self.least * factor.abs(), self.greatest * factor.abs());
        if factor < 0.0 {
            scaled.negated()
        } else {
            scaled
        }
    }

    pub fn only_value(self) -> Option<f64> {
        (self.least == self.greatest).then_some(self.least)
    }

    fn hull(self, other: Span) -> Span {
        Span::new(
            self.least.min(other.least),
            self.greatest.max(other.greatest),
        )
    }

    fn of(literal: &Literal) -> Option<Span> {
        (0..literal.shape().count())
            .map(|at| literal.f64_at(at))
            .map(|value| Span::new(value, value))
            .reduce(Span::hull)
    }
}

pub struct FlowStep<'a> {
    pub computation: &'a Computation,
    pub instruction: &'a Instruction,
    /// One for each array among its operands.
    pub operands: Vec<FlowNodeId>,
}

#[derive(Default)]
pub struct Node<'a> {
    /// `None` for an input. Of a step with several results, each is a node, and the first has the
    /// step.
    pub step: Option<FlowStep<'a>>,
    /// Whether it is the same for all inputs.
    pub is_constant: bool,
    /// Where a constant's elements lie, if that is plain.
    pub known: Option<Span>,
    /// Whether its elements are those of a float input, as a weight's are.
    pub is_stored: bool,
}

/// Operands come before their users, and the module's inputs come first.
pub struct Flow<'a> {
    module: &'a Module,
    pub nodes: IndexVec<FlowNodeId, Node<'a>>,
    /// One for each of the module's outputs.
    pub outputs: Vec<FlowNodeId>,
}

impl FlowStep<'_> {
    /// The shape of an operand that is an array.
    pub fn shape(&self, operand: usize) -> &ArrayShape {
        self.computation[self.instruction.operands[operand]].array()
    }

    pub fn known_call(&self) -> Option<KnownCall> {
        let Op::CustomCall(call) = &self.instruction.op else {
            return None;
        };
        let shapes: Vec<&Shape> = self
            .instruction
            .operands
            .iter()
            .map(|&id| &self.computation[id].shape)
            .collect();
        call.known(&shapes, &self.instruction.shape).ok()
    }

    /// The operands whose elements become those of the result, unchanged.
    pub fn picked_from(&self) -> &[FlowNodeId] {
        match self.instruction.op {
            Op::Slice(_) | Op::DynamicSlice | Op::Gather(_) | Op::Pad(_) | Op::Scatter(_) => {
                &self.operands[..1]
            }
            Op::DynamicUpdateSlice => &self.operands[..2],
            Op::Select => &self.operands[1..],
            Op::Concatenate { .. } => &self.operands,
            _ => &[],
        }
    }

    /// Whether each result is the operand in its place, moved or converted. A sum over ranks counts
    /// as a move.
    fn only_moves(&self) -> bool {
        use Op::*;
        match self.instruction.op {
            Tuple
            | Copy
            | OptimizationBarrier
            | Convert
            | ReducePrecision { .. }
            | Collective(_) => true,
            Reshape | Transpose { .. } | Broadcast { .. } | Reverse { .. } | Bitcast { .. } => true,
            _ => self.known_call() == Some(KnownCall::Identity),
        }
    }
}

impl<'a> Flow<'a> {
    pub fn of(module: &'a Module) -> Flow<'a> {
        let ports = module.inputs();
        let inputs = ports.iter().map(|port| Node {
            is_stored: port.shape.element.is_float(),
            ..Node::default()
        });
        let mut flow = Flow {
            module,
            nodes: inputs.collect(),
            outputs: Vec::new(),
        };
        flow.outputs = flow.call(module.entry, &Vec::from_iter(flow.nodes.indices()));
        flow
    }

    fn call(&mut self, id: ComputationId, mut arguments: &[FlowNodeId]) -> Vec<FlowNodeId> {
        let computation = &self.module[id];
        let live = computation.live();
        let mut values = vec![Vec::new(); live.len()];
        for &parameter in &computation.parameters {
            let own = arguments.split_off(..computation[parameter].shape.leaf_count());
            values[parameter.index()] = own.expect("the module is verified").to_vec();
        }
        let mut ranges = LeafRanges::default();
        for (position, instruction) in computation.iter().filter(|(id, _)| live[id.index()]) {
            let operand = |n: usize| &values[instruction.operands[n].index()];
            let all = || {
                (0..instruction.operands.len())
                    .flat_map(operand)
                    .copied()
                    .collect::<Vec<_>>()
            };
            values[position.index()] = match &instruction.op {
                Op::Parameter(_) => continue,
                Op::GetTupleElement(index) => {
                    let range = ranges.of(&computation[instruction.operands[0]].shape, &[*index]);
                    operand(0)[range.expect("the module is verified")].to_vec()
                }
                Op::Call(callee) | Op::Fusion(callee) => self.call(*callee, &all()),
                Op::While { condition, body } => {
                    self.call(*condition, operand(0));
                    let after = self.call(*body, operand(0));
                    let changed = self.add(FlowStep {
                        computation,
                        instruction,
                        operands: all(),
                    });
                    let states = operand(0).iter().zip(after).zip(changed);
                    states
                        .map(
                            |((&before, after), changed)| {
                                if before == after { before } else { changed }
                            },
                        )
                        .collect()
                }
                Op::Conditional { branches } => {
                    branches
                        .iter()
                        .enumerate()
                        .for_each(|(n, &branch)| drop(self.call(branch, operand(n + 1))));
                    self.add(FlowStep {
                        computation,
                        instruction,
                        operands: all(),
                    })
                }
                _ => self.add(FlowStep {
                    computation,
                    instruction,
                    operands: all(),
                }),
            };
        }
        std::mem::take(&mut values[computation.root.index()])
    }

    fn add(&mut self, step: FlowStep<'a>) -> Vec<FlowNodeId> {
        let count = step.instruction.shape.leaf_count();
        if step.only_moves() && step.operands.len() == count {
            return step.operands;
        }
        let is_constant = step
            .operands
            .iter()
            .all(|&operand| self.nodes[operand].is_constant);
        let is_stored = step
            .picked_from()
            .iter()
            .any(|&operand| self.nodes[operand].is_stored);
        let known = self.known(&step);
        let first = self.nodes.len();
        self.nodes.push(Node {
            step: Some(step),
            is_constant,
            known,
            is_stored,
        });
        self.nodes.extend((1..count).map(|_| Node {
            is_constant,
            ..Node::default()
        }));
        (first..first + count).map(FlowNodeId::new).collect()
    }

    fn known(&self, step: &FlowStep) -> Option<Span> {
        let operand = |n: usize| self.nodes[step.operands[n]].known;
        let sum = |a: Span, b: Span| Span::new(a.least + b.least, a.greatest + b.greatest);
        match &step.instruction.op {
            Op::Constant(literal) => Span::of(literal),
            Op::Iota { dimension } => Some(Span::new(
                0.0,
                step.instruction.array().dims[*dimension] as f64 - 1.0,
            )),
            Op::Slice(_) => operand(0),
            Op::Binary(BinaryOp::Add) => Some(sum(operand(0)?, operand(1)?)),
            Op::Binary(BinaryOp::Subtract) => Some(sum(operand(0)?, operand(1)?.negated())),
            Op::Binary(BinaryOp::Multiply) => Some(
                operand(0)?
                    .times(operand(1)?.least)
                    .hull(operand(0)?.times(operand(1)?.greatest)),
            ),
            _ => None,
        }
    }
}
