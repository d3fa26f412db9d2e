//! `--auto-cast all`: f32 arithmetic in bf16.
//!
//! Each operation narrows its operands and widens its result, and the simplifier removes the pairs
//! of conversions between neighbours. Every value keeps its type, and a finite one stays finite.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::simplify::moves;
use super::value::V;
use crate::AutoCast;

/// Whether arithmetic on this array is done in bf16 in place of its own type.
pub fn narrows(x: V) -> bool {
    x.element() == F32 && x.graph.context.auto_cast() == AutoCast::All
}

/// The result of f32 arithmetic, or of the movement of what that gives, if it is done in bf16.
pub fn in_bf16<'a>(op: &Op, shape: &ArrayShape, x: &[V<'a>]) -> Option<V<'a>> {
    let is_movement =
        (moves(op) || *op == Op::Select) && x.iter().all(|&x| x.element() != F32 || is_widened(x));
    let is_narrowed = shape.element == F32 && x.iter().any(|&x| narrows(x));
    (is_narrowed && (is_movement || matches!(op, Op::Unary(_) | Op::Binary(_)))).then(|| {
        let operands: Vec<_> = x
            .iter()
            .map(|&x| if x.element() == F32 { narrowed(x) } else { x })
            .collect();
        x[0].graph
            .emit(op.clone(), shape.with_element(Bf16), &operands)
            .f32()
    })
}

/// An operand or a result of arithmetic, in its own type, with the bits that the cast leaves it.
pub fn rounded(x: V) -> V {
    if narrows(x) { narrowed(x).f32() } else { x }
}

fn is_widened(x: V) -> bool {
    *x.op() == Op::Convert && x.operand(0).element() != F32
}

/// The least and greatest f32 would round to infinity. They are the usual masks, and a mask that is
/// infinite turns into NaN when it is multiplied by 0 or subtracted from itself. So what is finite
/// stays finite.
fn narrowed(x: V) -> V {
    if is_widened(x) || matches!(x.op(), Op::Dot(_) | Op::Convolution(_)) {
        return x.convert(Bf16);
    }
    let greatest = Bf16.decode(Bf16.encode(f64::INFINITY) - 1);
    // This takes the greatest f32 to just below the greatest bf16, to which it rounds, and leaves
    // infinity as it is.
    let factor = x.abs().gt(greatest).f32() * -2f64.powi(-8) + 1;
    (x * factor).convert(Bf16)
}
