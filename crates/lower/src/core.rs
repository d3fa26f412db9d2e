//! Core HLO: the operations and types that legalisation leaves, because the engines have them.
//!
//! Beyond what [`check`] can see, legalisation promises that:
//! - a conversion to an integer meets only values that both the result's type and f32 hold exactly;
//! - bytes that are taken as fp8 are only converted to a wider float, or multiplied by other fp8;
//! - a sine's argument lies within [-pi, pi];
//! - the starts of a slice, an update, a gather or a scatter are in range, but that a scatter with
//!   `u32` starts drops those that are its table's size;
//! - the windows of a scatter are equal or disjoint;
//! - a power's base is of a magnitude from 1/2 to 8, or is +0, infinite or NaN;
//! - the f32 keys of a top-k are whole numbers below 2^24 in magnitude.

use opentrn_hlo::ElementType::{self, F32, Pred, S32, S64, U32};
use opentrn_hlo::{
    BinaryOp, Computation, Error, Instruction, InstructionId, Module, Op, Result, UnaryOp,
    WindowDim,
};

use crate::nest::MOST_COUNTED;

/// A tile's partitions may lie a 32nd of an array apart, and a stride has 32 bits. So many f32 are
/// more than any chip's memory.
const MOST_ELEMENTS: usize = (1 << 36) - 1;

/// A shorter list is accumulated sooner by a pass for each element, on many rows at once, than by
/// an instruction for each row.
pub(crate) const SHORTEST_RUNNING: usize = 9;

/// The window of a cumulative reduction along `length` elements.
pub(crate) fn running_window(length: usize, backwards: bool) -> WindowDim {
    let reach = length as i64 - 1;
    WindowDim {
        pad_low: if backwards { 0 } else { reach },
        pad_high: if backwards { reach } else { 0 },
        ..WindowDim::of_size(length)
    }
}

/// Refuses, naming the operation, a module that the tiler cannot take.
pub fn check(module: &Module) -> Result<()> {
    let mut pending = vec![module.entry];
    let mut seen = vec![false; module.computations.len()];
    while let Some(id) = pending.pop() {
        if std::mem::replace(&mut seen[id.index()], true) {
            continue;
        }
        let computation = &module[id];
        let live = module[id].live();
        for (_, instruction) in computation.iter().filter(|(id, _)| live[id.index()]) {
            check_instruction(module, computation, instruction)
                .map_err(|error| error.at(computation, instruction))?;
            if matches!(instruction.op, Op::While { .. } | Op::Conditional { .. }) {
                pending.extend(instruction.op.called());
            }
        }
    }
    Ok(())
}

fn check_instruction(
    module: &Module,
    computation: &Computation,
    instruction: &Instruction,
) -> Result<()> {
    let op = &instruction.op;
    if matches!(
        op,
        Op::Tuple
            | Op::GetTupleElement(_)
            | Op::While { .. }
            | Op::Conditional { .. }
            | Op::CustomCall(_)
    ) {
        return Ok(());
    }
    for leaf in instruction.shape.leaves() {
        // The starts of a gather or scatter in a very large table are the one use of 64 bits.
        let is_wide = leaf.element.bytes() > 4 && *op != Op::BitcastConvert;
        let is_to_widen = *op == Op::BitcastConvert && leaf.element.fp8().is_some();
        let is_narrow = leaf.element.is_small_float() && !is_to_widen || leaf.element.bits() == 4;
        if is_wide || is_narrow {
            return Err(Error::unsupported(format!(
                "{} of {} cannot be compiled",
                op.name(),
                leaf.element
            )));
        }
        if leaf.count() > MOST_ELEMENTS {
            let advice = "split it along one dimension";
            return Err(Error::unsupported(format!(
                "an array has more than {MOST_ELEMENTS} elements: {advice}"
            )));
        }
    }
    let is_core = match instruction.shape.as_array() {
        Some(shape) => {
            shape.count() == 0 || is_core(module, computation, instruction, shape.element)
        }
        None if matches!(op, Op::TopK { largest: true, .. }) => {
            let keys = computation[instruction.operands[0]].array();
            keys.rank() == 2 && matches!(keys.element, F32 | S32)
        }
        None => matches!(op, Op::Parameter(_) | Op::Send(_)),
    };
    if is_core {
        Ok(())
    } else {
        Err(Error::unsupported(format!(
            "this form of {} cannot be compiled",
            op.name()
        )))
    }
}

fn is_core(
    module: &Module,
    computation: &Computation,
    instruction: &Instruction,
    element: ElementType,
) -> bool {
    let operand = |n: usize| computation[instruction.operands[n]].shape.as_array();
    let first = instruction
        .operands
        .first()
        .and_then(|_| operand(0))
        .map_or(element, |shape| shape.element);
    let constant = |n: usize| constant(computation, instruction.operands[n]);
    let float = first.is_float();
    let word = matches!(first, S32 | U32);
    let flat = || {
        operand(0).is_some_and(|table| table.rank() == 1)
            && operand(1).is_some_and(|x| matches!(x.element, S32 | U32 | S64))
    };
    match &instruction.op {
        Op::Parameter(_) | Op::Constant(_) | Op::Select | Op::BitcastConvert => true,
        Op::Broadcast { .. } | Op::Reshape | Op::Transpose { .. } | Op::Reverse { .. } => true,
        Op::Slice(_) | Op::Pad(_) | Op::Concatenate { .. } => true,
        Op::DynamicSlice | Op::DynamicUpdateSlice => true,
        &Op::Iota { dimension } => {
            (word || element == F32) && instruction.array().dims[dimension] <= MOST_COUNTED
        }
        Op::Convert => element != Pred || first == Pred,
        Op::Unary(UnaryOp::Not) => word || first == Pred,
        Op::Unary(op) => {
            use UnaryOp::*;
            float
                && matches!(
                    op,
                    Negate | Abs | Exp | Log | Tanh | Logistic | Sqrt | Erf | Sin
                )
        }
        Op::Binary(op) => match op {
            BinaryOp::Add | BinaryOp::Subtract | BinaryOp::Multiply => float || word,
            BinaryOp::Divide => float,
            BinaryOp::Power => first == F32 && constant(1) == Some(-1.0),
            BinaryOp::Maximum | BinaryOp::Minimum => !word,
            BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => first == Pred || word,
            BinaryOp::ShiftLeft | BinaryOp::ShiftRightLogical | BinaryOp::ShiftRightArithmetic => {
                word && constant(1).is_some_and(|by| (0.0..32.0).contains(&by))
            }
            _ => false,
        },
        Op::Compare { total_order, .. } => {
            !(float && *total_order)
                && (!word
                    || (0..2)
                        .filter_map(constant)
                        .any(|bound| bound.abs() < 16_777_216.0))
        }
        Op::Dot(_) | Op::Convolution(_) => {
            let suits =
                |other: ElementType| other == first || other.bytes().max(first.bytes()) == 1;
            float && element.is_float() && operand(1).is_some_and(|x| suits(x.element))
        }
        Op::Reduce { reducer: id, .. } | Op::ReduceWindow { reducer: id, .. } => {
            match reducer(&module[*id]) {
                Some(BinaryOp::Add | BinaryOp::Multiply) => float,
                other => other.is_some() && !word,
            }
        }
        Op::ReplicaId | Op::RngState => true,
        Op::Collective(_) | Op::Receive(_) => instruction.array().rank() == 1,
        Op::Gather(gather) if gather.dims.operand_batching_dims == [0] => {
            gather.slice_sizes == [1, 1] && instruction.array().rank() == 2
        }
        Op::Gather(gather) => {
            flat() && gather.dims.window_dims == [1] && instruction.array().rank() == 2
        }
        Op::Scatter(scatter) => {
            let combiner = &module[scatter.combiner];
            let replaces = combiner.parameters.get(1) == Some(&combiner.root);
            flat()
                && replaces
                && scatter.dims.window_dims == [1]
                && operand(2).is_some_and(|x| x.rank() == 2)
        }
        _ => false,
    }
}

/// The value of every element, if it is plain to see that they are all the same.
fn constant(computation: &Computation, mut id: InstructionId) -> Option<f64> {
    loop {
        match &computation[id].op {
            Op::Broadcast { .. }
            | Op::Reshape
            | Op::Transpose { .. }
            | Op::Reverse { .. }
            | Op::Slice(_) => {
                id = computation[id].operands[0];
            }
            Op::Constant(literal) => return literal.splat().map(|scalar| scalar.f64_at(0)),
            _ => return None,
        }
    }
}

/// The engines' operation that a reducer applies to its two parameters, if that is all that it
/// does.
pub fn reducer(computation: &Computation) -> Option<BinaryOp> {
    let root = &computation[computation.root];
    let (Op::Binary(op), &[a, b]) = (&root.op, &root.operands[..]) else {
        return None;
    };
    if computation.parameters != [a, b] && computation.parameters != [b, a] {
        return None;
    }
    match (op, root.array().element) {
        (BinaryOp::And, Pred) => Some(BinaryOp::Minimum),
        (BinaryOp::Or, Pred) => Some(BinaryOp::Maximum),
        (BinaryOp::Add | BinaryOp::Multiply | BinaryOp::Maximum | BinaryOp::Minimum, _) => {
            Some(*op)
        }
        _ => None,
    }
}
