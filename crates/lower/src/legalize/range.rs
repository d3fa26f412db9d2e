//! The cheap forms of division, square root and logarithm, for arguments of any size.
//!
//! The reciprocal of a subnormal overflows, and the tables hold only far from the ends of the range
//! of f32. So an argument is first scaled by a power of two, unless it is plain to see that it need
//! not be.

use std::f64::consts::LN_2;

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::value::V;

/// The top three bits of an f32's exponent, which part the range into eight bands of 32 binades.
const BAND: u32 = 0x7000_0000;
/// From so many divisors on, the table saves ten times what it takes to load it.
const LEAST_BY_TABLE: usize = 1 << 19;

/// Whether the engines' own form of an operation holds for every value that its last operand can
/// have.
pub fn is_within(op: &Op, x: V) -> bool {
    match op {
        Op::Binary(BinaryOp::Divide) => x.is_never_subnormal(),
        Op::Unary(UnaryOp::Sqrt | UnaryOp::Log) => x.is_moderate(),
        _ => true,
    }
}

pub fn divide<'a>(x: V<'a>, y: V<'a>) -> V<'a> {
    let scale = y.abs().lt(f64::from(f32::MIN_POSITIVE)).factor(24);
    (x * scale).core_divide(y * scale)
}

/// The Vector Engine's reciprocal takes eight cycles, and the table's one. That is within 4e-7 for
/// an argument that is scaled to about 1. It is for many divisors that are never subnormal or -0.
pub fn divide_by_table<'a>(x: V<'a>, y: V<'a>) -> Option<V<'a>> {
    let is_sum = matches!(y.op(), Op::Binary(BinaryOp::Add | BinaryOp::Maximum));
    let suits =
        y.element() == F32 && y.count() >= LEAST_BY_TABLE && (is_sum || y.node.is_root.get());
    (suits && y.is_never_subnormal() && !super::cast::narrows(y)).then(|| {
        // With four binades from the biased exponent b, this is 2^(126 - b).
        let scale = ((y.bits() & (252 << 23)) ^ (253 << 23)).bitcast(F32);
        let operands = [y * scale, y.fill(-1)];
        let power = Op::Binary(BinaryOp::Power);
        x * (y.graph.emit_core(power, y.shape().clone(), &operands) * scale)
    })
}

/// `root` need hold only from 2^-37 to 2^17, and for 0, infinity and what has no root.
pub fn sqrt<'a>(x: V<'a>, root: impl FnOnce(V<'a>) -> V<'a>) -> V<'a> {
    // With a band that starts at the biased exponent b, these are 2^(112 - b) and 2^(b / 2 - 120).
    let scale = ((x.bits() & BAND) ^ (239 << 23)).bitcast(F32);
    let undo = ((scale.bits() >> 1) ^ (239 << 22 ^ 7 << 23)).bitcast(F32);
    let result = root(x * scale) * 2f64.powi(64) * undo;
    result.node.is_root.set(true);
    result
}

pub fn ln(x: V) -> V {
    // Arguments near 1 stay as they are, since their logarithm would cancel against the scale's.
    let scale = x
        .fill(1)
        .replace(x.lt(2f64.powi(-46)), 2f64.powi(96))
        .replace(x.gt(2f64.powi(40)), 2f64.powi(-86));
    (x * scale).core_unary(UnaryOp::Log)
        - (scale.bits().f32() - 1f32.to_bits()) * (LN_2 / f64::from(1 << 23))
}

impl V<'_> {
    /// 2^`exponent` where this predicate holds, and 1 elsewhere.
    pub fn factor(self, exponent: i32) -> Self {
        (self.f32() * 2f64.powi(exponent)).max(1)
    }

    /// A product with the reciprocal, with no scaling.
    pub fn core_divide(self, divisor: Self) -> Self {
        self.graph.emit_core(
            Op::Binary(BinaryOp::Divide),
            self.shape().clone(),
            &[self, divisor],
        )
    }

    /// A function as its table has it.
    pub fn core_unary(self, op: UnaryOp) -> Self {
        self.graph
            .emit_core(Op::Unary(op), self.shape().clone(), &[self])
    }

    /// The array that this one's elements were moved or widened from.
    fn origin(self) -> Self {
        let mut x = self;
        while match x.op() {
            Op::Broadcast { .. } | Op::Reshape | Op::Transpose { .. } | Op::Slice(_) => true,
            Op::Convert => matches!(x.element(), F32 | Bf16),
            _ => false,
        } {
            x = x.operand(0);
        }
        x
    }

    /// Whether this is the divisor of a softmax or of a logistic function, which is at least 1.
    pub fn is_sum_of_exponentials(self) -> bool {
        let sum = self.origin();
        let exponent =
            || Some(sum.operand(0).origin()).filter(|term| *term.op() == Op::Unary(UnaryOp::Exp));
        let is_less_a_reduction = |x: Self| {
            *x.op() == Op::Binary(BinaryOp::Subtract)
                && x.operand(1).dims() != x.operand(1).origin().dims()
        };
        match sum.op() {
            Op::Reduce { .. } => {
                exponent().is_some_and(|term| is_less_a_reduction(term.operand(0).origin()))
            }
            Op::Binary(BinaryOp::Add) => {
                sum.operand(1).float() == Some(1.0) && exponent().is_some()
            }
            _ => false,
        }
    }

    /// Whether every finite magnitude but 0 lies within 2^-32 and 2^32.
    fn is_moderate(self) -> bool {
        let x = self.origin();
        !matches!(x.element(), F32 | Bf16)
            || (matches!(x.op(), Op::Reduce { .. }) && x.is_sum_of_exponentials())
    }

    fn is_never_subnormal(self) -> bool {
        let x = self.origin();
        let is_large = |x: Self| {
            x.float()
                .is_some_and(|constant| constant.abs() >= 2f64.powi(-100))
        };
        match x.op() {
            // A sum is a whole number of the last places of one of its terms, or is about as large
            // as the other.
            Op::Binary(BinaryOp::Add | BinaryOp::Subtract) => is_large(x.operand(1)),
            Op::Binary(BinaryOp::Maximum) => {
                is_large(x.operand(1)) && x.operand(1).float() > Some(0.0)
            }
            _ => is_large(x) || x.node.is_root.get() || x.is_moderate(),
        }
    }
}
