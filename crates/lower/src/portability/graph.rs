//! Finds where a graph breaks the rules.

use std::sync::Arc;

use opentrn_backend::ir::Chip;
use opentrn_hlo::ElementType::{
    C64, C128, F4E2M1Fn, F8E3M4, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0Fnu, F64,
    S4, S64, U4, U64,
};
use opentrn_hlo::{
    ArrayShape, BinaryOp, CollectiveKind, Computation, ComputationId, Factorisation, IndexDims,
    Instruction, InstructionId, Literal, Module, Op, RngAlgorithm, WindowDim,
};
use opentrn_isa::Generation;
use rustc_hash::FxHashSet;

use super::loops::has_fixed_rounds;
use super::{Notice, Rule, rule};
use crate::{has_source_line, located};

/// One notice for each rule that is broken, at the first place that breaks it. `legal` is `source`
/// after legalisation, which shows the loops and branches that constants do not decide.
pub fn check(source: &Module, legal: &Module, chip: &Chip) -> Vec<Notice> {
    let undecided = undecided(legal);
    let mut notices: Vec<Notice> = Vec::new();
    // For each computation that is used, the first instruction that calls it.
    let mut callers = vec![None; source.computations.len()];
    for id in (0..source.computations.len() as u32)
        .rev()
        .map(ComputationId)
    {
        if id != source.entry && callers[id.index()].is_none() {
            continue;
        }
        let computation = &source[id];
        let live = source[id].live();
        for (position, instruction) in computation
            .iter()
            .filter(|(position, _)| live[position.index()])
        {
            for callee in instruction.op.called() {
                callers[callee.index()].get_or_insert((id, position));
            }
            let broken = [
                of_type(instruction, chip),
                of_operation(computation, instruction, chip),
                downcast(source, computation, instruction).map(|rule| rule.id),
                of_control(instruction)
                    .filter(|_| undecided.contains(&Arc::as_ptr(&instruction.name))),
            ];
            for name in broken.into_iter().flatten() {
                match notices.iter_mut().find(|notice| notice.rule.id == name) {
                    Some(notice) => notice.others += 1,
                    None => notices.push(Notice::new(
                        rule(name),
                        instruction,
                        line(source, &callers, id, position),
                    )),
                }
            }
        }
    }
    let outputs = source
        .outputs()
        .into_iter()
        .filter(|port| port.aliased_input.is_none());
    let bytes = source
        .inputs()
        .into_iter()
        .chain(outputs)
        .map(|port| port.shape.bytes() as u128)
        .sum::<u128>();
    if bytes > chip.stack_bytes.into() {
        let root = &source.entry()[source.entry().root];
        notices.push(Notice::new(rule("hbm"), root, root));
    }
    notices
}

/// The nearest instruction that has a line of the user's source. JAX gives none inside its own
/// functions.
fn line<'a>(
    module: &'a Module,
    callers: &[Option<(ComputationId, InstructionId)>],
    id: ComputationId,
    position: InstructionId,
) -> &'a Instruction {
    let outwards = std::iter::successors(Some((id, position)), |(id, _)| callers[id.index()]);
    let mut candidates = outwards.map(|(id, position)| located(&module[id], position));
    candidates
        .find(|instruction| has_source_line(instruction))
        .unwrap_or(&module[id][position])
}

/// The loops and branches that run-time values decide. Each is known by the name that it shares
/// with its source.
fn undecided(legal: &Module) -> FxHashSet<*const str> {
    let mut names = FxHashSet::default();
    for computation in &legal.computations {
        let is_undecided =
            |&(position, instruction): &(InstructionId, &Instruction)| match instruction.op {
                Op::While { .. } => !has_fixed_rounds(legal, computation, position),
                _ => matches!(instruction.op, Op::Conditional { .. }),
            };
        names.extend(
            computation
                .iter()
                .filter(is_undecided)
                .map(|(_, instruction)| Arc::as_ptr(&instruction.name)),
        );
    }
    names
}

fn of_control(instruction: &Instruction) -> Option<&'static str> {
    match instruction.op {
        Op::While { .. } => Some("run-time-while"),
        Op::Conditional { .. } => Some("run-time-conditional"),
        _ => None,
    }
}

fn of_type(instruction: &Instruction, chip: &Chip) -> Option<&'static str> {
    match instruction.shape.as_array()?.element {
        F8E4M3Fn if chip.generation < Generation::Trn3 => Some("e4m3fn"),
        F8E3M4 => Some("e3m4"),
        F8E8M0Fnu if chip.generation < Generation::Trn3 => Some("e8m0"),
        F8E4M3Fnuz | F8E4M3B11Fnuz | F8E5M2Fnuz => Some("fnuz"),
        F4E2M1Fn => Some("float4"),
        S4 | U4 => Some("int4"),
        C64 | C128 => Some("complex"),
        // The vendor's compiler has taken graphs that only convert a constant or a scalar from f64.
        F64 if !matches!(
            instruction.op,
            Op::Constant(_) | Op::Parameter(_) | Op::Broadcast { .. }
        ) =>
        {
            Some("f64")
        }
        _ => None,
    }
}

fn first_operand<'a>(
    computation: &'a Computation,
    instruction: &Instruction,
) -> Option<&'a ArrayShape> {
    computation[*instruction.operands.first()?].shape.as_array()
}

/// The rule for an integer operation that the vendor's compiler computes in a narrower type, if it
/// is allowed to.
pub fn downcast(
    module: &Module,
    computation: &Computation,
    instruction: &Instruction,
) -> Option<&'static Rule> {
    let element = first_operand(computation, instruction)?.element;
    Some(rule(match &instruction.op {
        _ if !element.is_integer() || element.bytes() < 4 => return None,
        Op::Binary(BinaryOp::Power) if element.bytes() == 8 => "wide-power",
        Op::Dot(_) => "integer-dot",
        Op::Scatter(scatter) if module[scatter.combiner].as_binary().is_some() => "integer-scatter",
        Op::Collective(collective) if collective.kind == CollectiveKind::AllReduce => {
            "integer-all-reduce"
        }
        Op::Collective(collective) if collective.kind == CollectiveKind::ReduceScatter => {
            "integer-reduce-scatter"
        }
        _ => return None,
    }))
}

fn of_operation(
    computation: &Computation,
    instruction: &Instruction,
    chip: &Chip,
) -> Option<&'static str> {
    use BinaryOp::*;
    let first = first_operand(computation, instruction);
    let integer_bytes = first
        .filter(|shape| shape.element.is_integer())
        .map_or(0, |shape| shape.element.bytes());
    let dilates_base = |window: &[WindowDim]| window.iter().any(|dim| dim.base_dilation > 1);
    let dilates_window = |window: &[WindowDim]| window.iter().any(|dim| dim.window_dilation > 1);
    let is_variadic = instruction.operands.len() > 2;
    Some(match &instruction.op {
        Op::Constant(literal) if is_wide(literal) => "wide-constant",
        Op::Binary(ShiftRightArithmetic) if matches!(integer_bytes, 1 | 2) => "narrow-shift",
        // JAX's random numbers take the high word of each element's position, which is 0 in 32 bits
        // too.
        Op::Binary(ShiftRightLogical) if is_narrow_count(computation, instruction.operands[0]) => {
            return None;
        }
        Op::Binary(ShiftLeft | ShiftRightArithmetic | ShiftRightLogical)
            if integer_bytes == 8
                && constant(computation, instruction.operands[1]).is_some_and(|by| by >= 32) =>
        {
            "wide-shift"
        }
        Op::TopK { .. } if integer_bytes >= 4 => "integer-top-k",
        Op::CustomCall(call) if call.target.ends_with("TopK") && integer_bytes >= 4 => {
            "integer-top-k"
        }
        Op::Sort { .. } if chip.generation == Generation::Trn2 => "sort",
        Op::Reduce { .. } if is_variadic => "variadic-reduce",
        Op::ReducePrecision { .. } => "reduce-precision",
        op if Factorisation::of(op).is_some() => "factorisation",
        Op::TriangularSolve(_) => "triangular-solve",
        Op::RngBitGenerator(algorithm) if *algorithm != RngAlgorithm::Default => "rng-algorithm",
        Op::Convolution(c) if dilates_base(&c.window) && dilates_window(&c.window) => {
            "two-dilations"
        }
        Op::Convolution(c)
            if dilates_base(&c.window) && c.window.iter().any(|dim| dim.stride > 1) =>
        {
            "strided-dilation"
        }
        Op::ReduceWindow { .. } if is_variadic => "variadic-window",
        Op::ReduceWindow { window, .. } if dilates_base(window) => "window-base-dilation",
        Op::ReduceWindow { window, .. } if dilates_window(window) => "window-dilation",
        Op::Gather(gather)
            if counts_past(computation, instruction.operands[1], &gather.dims, first?) =>
        {
            "gather-past-end"
        }
        Op::Scatter(scatter)
            if counts_past(
                computation,
                instruction.operands[instruction.operands.len() / 2],
                &scatter.dims,
                first?,
            ) =>
        {
            "scatter-past-end"
        }
        _ => return None,
    })
}

/// Whether it has a 64-bit integer that 32 bits do not hold. The type's own ends start reductions,
/// and are narrowed to the ends of the narrower type.
fn is_wide(literal: &Literal) -> bool {
    let element = literal.shape().element;
    let (least, greatest) = element.integer_range();
    let fits = |value: i128| {
        (i32::MIN.into()..=u32::MAX.into()).contains(&value) || value == least || value == greatest
    };
    matches!(element, S64 | U64)
        && !(0..literal.shape().count()).all(|at| fits(literal.integer_at(at)))
}

/// The instruction that an array is only a reshaping, repetition or conversion of.
fn source_of(computation: &Computation, mut id: InstructionId) -> &Instruction {
    while matches!(
        computation[id].op,
        Op::Reshape | Op::Broadcast { .. } | Op::Convert
    ) {
        id = computation[id].operands[0];
    }
    &computation[id]
}

fn constant(computation: &Computation, id: InstructionId) -> Option<i128> {
    let Op::Constant(literal) = &source_of(computation, id).op else {
        return None;
    };
    literal.splat().map(|scalar| scalar.integer_at(0))
}

/// Whether it is a sum of multiples of iotas that 32 bits hold.
fn is_narrow_count(computation: &Computation, mut id: InstructionId) -> bool {
    let length = |id| match source_of(computation, id) {
        iota @ Instruction {
            op: Op::Iota { dimension },
            ..
        } => Some(iota.array().dims[*dimension] as u128),
        _ => None,
    };
    let bound = |term: InstructionId| match (&computation[term].op, &computation[term].operands[..])
    {
        (Op::Binary(BinaryOp::Multiply), &[a, b]) => {
            [(a, b), (b, a)].into_iter().find_map(|(factor, iota)| {
                u128::try_from(constant(computation, factor)?)
                    .ok()?
                    .checked_mul(length(iota)?)
            })
        }
        _ => length(term),
    };
    let mut terms = Vec::new();
    while computation[id].op == Op::Binary(BinaryOp::Add) {
        terms.push(computation[id].operands[1]);
        id = computation[id].operands[0];
    }
    let total = terms
        .into_iter()
        .try_fold(0, |total: u128, term| total.checked_add(bound(term)?));
    total
        .and_then(|total| total.checked_add(bound(id)?))
        .is_some_and(|total| total <= u32::MAX.into())
}

/// Whether the indices into one dimension are an iota that is longer than it.
fn counts_past(
    computation: &Computation,
    indices: InstructionId,
    dims: &IndexDims,
    table: &ArrayShape,
) -> bool {
    let source = source_of(computation, indices);
    let (&Op::Iota { dimension }, &[indexed]) = (&source.op, &dims.index_map[..]) else {
        return false;
    };
    source.array().dims[dimension] > table.dims[indexed]
}
