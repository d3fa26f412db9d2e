//! A handle on an array in a graph. It has the formulas of [`ArrayValue`] and Rust's operators,
//! with which expansions are written, and can look at how its array is computed.

use opentrn_hlo::*;

use super::graph::{Graph, Node};

#[derive(Clone, Copy)]
pub struct V<'a> {
    pub graph: &'a Graph<'a>,
    pub node: &'a Node,
}

impl<'a> ArrayValue for V<'a> {
    type Graph = &'a Graph<'a>;

    fn graph(self) -> &'a Graph<'a> {
        self.graph
    }

    fn array_shape(&self) -> &ArrayShape {
        self.shape()
    }
}

array_operators!(V);

impl PartialEq for V<'_> {
    /// Whether both are the same node.
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl<'a> V<'a> {
    pub fn id(self) -> InstructionId {
        self.node.id
    }

    pub fn op(self) -> &'a Op {
        &self.node.instruction.op
    }

    pub fn operand(self, position: usize) -> Self {
        self.graph.value(self.node.instruction.operands[position])
    }

    pub fn operands(self) -> Vec<Self> {
        self.node
            .instruction
            .operands
            .iter()
            .map(|&id| self.graph.value(id))
            .collect()
    }

    /// The core arrays that hold this one.
    pub fn parts(self) -> Vec<Self> {
        if *self.op() == Op::Tuple {
            self.operands()
        } else {
            vec![self]
        }
    }

    pub fn shape(self) -> &'a ArrayShape {
        self.node.instruction.array()
    }

    pub fn dims(self) -> &'a [usize] {
        &self.shape().dims
    }

    /// The bits of every element, if this is a constant of one value.
    pub fn splat(self) -> Option<u64> {
        match self.op() {
            Op::Constant(literal) if self.rank() == 0 => Some(literal.bits_at(0)),
            Op::Broadcast { dimensions } if dimensions.is_empty() => self.operand(0).splat(),
            Op::Tuple => self
                .operands()
                .iter()
                .try_rfold(0, |bits, part| Some(bits << 32 | part.splat()?)),
            _ => None,
        }
    }

    pub fn integer(self) -> Option<i128> {
        self.splat().map(|bits| self.element().integer(bits))
    }

    pub fn float(self) -> Option<f64> {
        self.splat().map(|bits| self.element().decode(bits))
    }
}
