//! Which written elements depend on each element that is read. A new computation needs one line in
//! [`of_input`].

use opentrn_num::FloatOp;

use super::picks::{Pick, Rule};
use crate::operation::{AcrossRows, AlongRows, Computation, Compute, Operand, TransferKind};

/// Where each element of a read goes. A flow that names too much is safe, but `check` then blames
/// padding.
#[derive(Clone, Copy, Debug)]
pub enum Flow {
    /// Each byte is copied to the one at the same position.
    Bytes,
    /// To the element at the same position.
    Each,
    /// To that element and the later ones of its partition.
    Onward,
    /// Equal groups of neighbours each make one element.
    Groups,
    /// To every element of the same partition.
    Row,
    /// To the same position in every partition.
    Column,
    /// The nth element of any partition goes to all of partition n.
    Crossed,
    /// Each written element takes at most one; see [`super::Effect::picks`].
    Picked(Pick),
    All,
    /// Nowhere: it is an address, an index or a condition.
    Address,
}

pub(super) fn picked(rule: Rule, compute: &Compute) -> Flow {
    Flow::Picked(Pick {
        rule,
        rows: compute.partitions,
        width: compute.dst.len(),
    })
}

/// The flow from input `n` to the destination, or `None` if it goes only to an accumulator.
pub(super) fn of_input(compute: &Compute, n: usize, selectors: [u8; 32]) -> Option<Flow> {
    use AcrossRows::{
        LaneReduceFloats, LaneReduceIntegers, LocalGather, Nonzero, Shuffle, Transpose,
    };
    use AlongRows::{
        Aggregate, CastSelect, Cumulative, Dropout, Exponential, Random, RangeSelect,
        RunningFloats, RunningIntegers, ScalarReduce, Scan, SelectReduce, SequenceBounds, Sort,
        Statistics, Unpack,
    };
    use Computation::{
        Across, Activate, AffineSelect, Along, BatchNormBackward, ConcatenateFloats,
        ConcatenateIntegers, FindIndex8, Floats, Gather, GradientSums, Integers, Iota,
        MatchReplace8, Matmul, MatmulMx, Max8, Move, ReduceFloats, ReduceIntegers, Select,
        Transposition,
    };
    let Compute {
        computation,
        dst,
        inputs,
        ..
    } = compute;
    let as_long = inputs[n].len() == dst.len();
    let each = if as_long { Flow::Each } else { Flow::Row };
    let same_width = inputs[n]
        .view()
        .is_some_and(|input| input.element.bytes() == dst.element.bytes());
    let picked = |rule| picked(rule, compute);
    Some(match (*computation, n) {
        (Move, _) => Flow::Bytes,
        (Integers([None, None]), 0) if as_long && same_width => Flow::Bytes,
        (Floats(_) | Integers(_) | Activate { .. } | Iota(_), _) => each,
        (ReduceFloats { .. } | ReduceIntegers(_), _) => Flow::Groups,
        (Across(LaneReduceFloats { .. } | LaneReduceIntegers(_)), _) if as_long => Flow::Column,
        (
            Across(LaneReduceFloats { .. } | LaneReduceIntegers(_))
            | Matmul(_)
            | MatmulMx(_)
            | Transposition { .. },
            _,
        ) => Flow::All,
        (Select { .. } | Gather { .. } | Along(SelectReduce { .. } | CastSelect), 0) => each,
        (Select { when } | Along(SelectReduce { when, .. }), 1) => picked(Rule::Where(when)),
        (Along(SelectReduce { when, .. }), 2) => picked(Rule::Where(!when)),
        (Along(CastSelect), _) => picked(Rule::Where(n == 1)),
        (AffineSelect(ramp, test), 0) => picked(Rule::Affine(ramp, test)),
        (Select { .. } | AffineSelect(..), _) => each,
        (Along(RangeSelect { tests, base, .. }), 0) => picked(in_range(tests, base, &inputs[1..3])),
        (Along(ScalarReduce(..) | Exponential(_)), 2)
        | (Along(SelectReduce { .. } | RangeSelect { .. }), 3) => {
            return None;
        }
        (ConcatenateFloats | ConcatenateIntegers, _) => {
            picked(Rule::From(inputs[..n].iter().map(Operand::len).sum()))
        }
        (Gather { .. }, _) => picked(Rule::Table { hit: true }),
        (Across(LocalGather { run }), 0) => picked(Rule::Shared { run }),
        (Across(LocalGather { run }), _) => picked(Rule::SharedIndex { run }),
        (Across(Shuffle), _) => picked(Rule::Shuffled(selectors)),
        (Across(Transpose { masked }), _) => {
            picked(Rule::Blocks(if masked { selectors } else { [0; 32] }))
        }
        (MatchReplace8, 0) | (BatchNormBackward, 0 | 1) => Flow::Each,
        (
            Max8 | FindIndex8 | MatchReplace8 | GradientSums | BatchNormBackward | Across(Nonzero),
            _,
        ) => Flow::Row,
        (Along(Exponential(_)), _) => each,
        (Along(RunningFloats { .. } | RunningIntegers { .. }), _) => Flow::Onward,
        (Along(Sort { .. } | SequenceBounds), _) => Flow::Row,
        // A value of six bits can lie in two bytes.
        (Along(Unpack(format)), _) if 8 % format.bits() != 0 => Flow::Row,
        (Along(Unpack(_)), _) => picked(Rule::Stretched),
        (Along(Cumulative(..) | Scan(_)), _) if as_long => Flow::Onward,
        (Along(Cumulative(..) | Scan(_) | Statistics | Aggregate), _) => Flow::Row,
        (
            Along(
                ScalarReduce(..)
                | SelectReduce { .. }
                | RangeSelect { .. }
                | Random { .. }
                | Dropout { .. },
            ),
            _,
        ) => each,
    })
}

/// The flow from the destination's old elements, where the computation leaves some as they are.
pub(super) fn of_kept(compute: &Compute, selectors: [u8; 32]) -> Option<Flow> {
    let rule = match compute.computation {
        Computation::Select { when } => Rule::Where(!when),
        Computation::Gather { keep_on_miss: true } => Rule::Table { hit: false },
        Computation::Across(AcrossRows::Shuffle | AcrossRows::Transpose { masked: true })
            if selectors.contains(&u8::MAX) =>
        {
            Rule::Masked(selectors)
        }
        _ => return None,
    };
    Some(picked(rule, compute))
}

pub(super) fn of_transfer(kind: TransferKind, bytes: usize) -> Flow {
    match kind {
        TransferKind::Copy => Flow::Bytes,
        TransferKind::Combine(_) => Flow::Each,
        TransferKind::Transpose {
            rows,
            columns,
            element_bytes,
        } => Flow::Picked(Pick {
            rule: Rule::Planes {
                rows,
                columns,
                element_bytes,
            },
            rows: 1,
            width: bytes,
        }),
    }
}

fn in_range(tests: [FloatOp; 2], base: f32, bounds: &[Operand]) -> Rule {
    let constant = |n: usize| match bounds[n] {
        Operand::Constant(bits) => Some(f32::from_bits(bits as u32)),
        Operand::View(_) => None,
    };
    Rule::InRange {
        tests,
        base,
        constants: [constant(0), constant(1)],
    }
}
