//! About how long core operations take to compile, in instructions of the engines. It only decides
//! what form a loop takes.

use opentrn_hlo::{Computation, Instruction, InstructionId, Op};

use super::graph::Graph;
use super::simplify::moves;

/// Planning an operation takes as long as compiling about so many instructions.
pub const OPERATION: usize = 64;
/// The elements of a full tile.
const TILE: usize = 128 * 2048;
/// The weights of a matmul, and the columns that it takes at once.
const WEIGHTS: usize = 128 * 128;
const COLUMNS: usize = 512;

/// The instructions of a product whose operands have so many elements.
pub fn of_product(products: usize, operands: usize) -> usize {
    products / (WEIGHTS * COLUMNS) + operands / WEIGHTS
}

/// The instructions of an element-wise operation.
pub fn of_elements(elements: usize) -> usize {
    elements / TILE
}

fn of_instruction<'a>(
    instruction: &Instruction,
    find: impl Fn(InstructionId) -> &'a Instruction,
    callees: &[Computation],
) -> usize {
    let count = |it: &Instruction| it.shape.as_array().map_or(0, |array| array.count());
    let operand = |n: usize| find(instruction.operands[n]);
    let largest = || instruction.operands.iter().map(|&id| count(find(id))).max();
    let own = count(instruction);
    let product = |depth: usize| {
        let operands = count(operand(0)) + count(operand(1));
        of_product(own.saturating_mul(depth), operands)
    };
    let tiles = match &instruction.op {
        Op::Parameter(_) | Op::Constant(_) | Op::Iota { .. } | Op::BitcastConvert => return 1,
        Op::Tuple | Op::GetTupleElement(_) => return 1,
        Op::Pad(_) | Op::Concatenate { .. } | Op::Gather(_) => of_elements(own),
        op if moves(op) => return 1,
        Op::DynamicSlice => 0,
        Op::DynamicUpdateSlice => of_elements(count(operand(1))),
        Op::Scatter(_) => of_elements(count(operand(2))),
        Op::Dot(dims) => {
            let sizes = &operand(0).array().dims;
            product(dims.lhs_contracting.iter().map(|&dim| sizes[dim]).product())
        }
        Op::Convolution(convolution) => {
            let features = instruction.array().dims[convolution.output_feature];
            product(count(operand(1)) / features.max(1))
        }
        op @ (Op::While { .. } | Op::Conditional { .. }) => (op.called().into_iter())
            .map(|callee| of_computation(&callees[callee.index()], callees))
            .sum(),
        _ => of_elements(largest().unwrap_or(0).max(own)),
    };
    OPERATION + tiles
}

pub fn of_computation(computation: &Computation, callees: &[Computation]) -> usize {
    let instructions = computation.instructions.iter();
    let size = |instruction| of_instruction(instruction, |id| &computation[id], callees);
    instructions.map(size).sum()
}

impl<'a> Graph<'a> {
    /// Of what has been added since the graph had this length.
    pub fn size_since(&'a self, length: usize) -> usize {
        let callees = self.context.computations.borrow();
        let find = |id| &self.value(id).node.instruction;
        let added = (length..self.len()).map(|id| find(InstructionId(id as u32)));
        added.map(|it| of_instruction(it, find, &callees)).sum()
    }
}
