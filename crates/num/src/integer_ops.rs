//! Integer and bit operations.

use crate::lane::Visitor;

/// Results wrap. Comparisons give 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IntegerKind {
    Add,
    Subtract,
    Multiply,
    /// Rounds toward zero; dividing by zero gives all ones.
    Divide,
    /// Takes the sign of the left operand; modulo zero gives the left operand.
    Mod,
    Max,
    Min,
    Eq,
    Ne,
    Gt,
    Ge,
    Lt,
    Le,
    Abs,
    AbsDiff,
    AbsMax,
    AbsMin,
    Not,
    And,
    Or,
    Xor,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    /// A count of the width or more shifts everything out.
    ShiftLeft,
    /// Repeats the sign bit if the operation is signed.
    ShiftRight,
}

/// An operation on the low `bits` bits of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IntegerOp {
    pub kind: IntegerKind,
    pub signed: bool,
    pub bits: u8,
}

impl IntegerOp {
    #[inline(always)]
    pub(crate) fn accept(self, visitor: impl Visitor<i64>) {
        let IntegerOp { kind, signed, bits } = self;
        let mask = (u64::MAX >> (64 - bits)) as i64;
        let sign = if signed { 1i64 << (bits - 1) } else { 0 };
        let value = move |x: i64| ((x & mask) ^ sign).wrapping_sub(sign);
        // Unsigned 64-bit values compare as signed ones once their top bit is flipped.
        let rank = move |x: i64| value(x) ^ if signed { 0 } else { i64::MIN };
        let wide = move |x: i64| {
            if signed {
                i128::from(value(x))
            } else {
                i128::from(value(x) as u64)
            }
        };
        let count = move |x: i64| ((x & mask) as u64).min(64) as u32;
        let holds = move |x: i64| x & mask != 0;
        match kind {
            IntegerKind::Add => visitor.visit(|a, b| value(a.wrapping_add(b))),
            IntegerKind::Subtract => visitor.visit(|a, b| value(a.wrapping_sub(b))),
            IntegerKind::Multiply => visitor.visit(|a, b| value(a.wrapping_mul(b))),
            IntegerKind::Divide => {
                visitor.visit(|a, b| value(wide(a).checked_div(wide(b)).unwrap_or(-1) as i64))
            }
            IntegerKind::Mod => {
                visitor.visit(|a, b| value(wide(a).checked_rem(wide(b)).map_or(a, |r| r as i64)))
            }
            IntegerKind::Max => visitor.visit(|a, b| value(if rank(a) > rank(b) { a } else { b })),
            IntegerKind::Min => visitor.visit(|a, b| value(if rank(a) < rank(b) { a } else { b })),
            IntegerKind::Eq => visitor.visit(|a, b| i64::from(!holds(a ^ b))),
            IntegerKind::Ne => visitor.visit(|a, b| i64::from(holds(a ^ b))),
            IntegerKind::Gt => visitor.visit(|a, b| i64::from(rank(a) > rank(b))),
            IntegerKind::Ge => visitor.visit(|a, b| i64::from(rank(a) >= rank(b))),
            IntegerKind::Lt => visitor.visit(|a, b| i64::from(rank(a) < rank(b))),
            IntegerKind::Le => visitor.visit(|a, b| i64::from(rank(a) <= rank(b))),
            IntegerKind::Abs => visitor.visit(|a, _| value(wide(a).abs() as i64)),
            IntegerKind::AbsDiff => visitor.visit(|a, b| value((wide(a) - wide(b)).abs() as i64)),
            IntegerKind::AbsMax => {
                visitor.visit(|a, b| value(wide(a).abs().max(wide(b).abs()) as i64))
            }
            IntegerKind::AbsMin => {
                visitor.visit(|a, b| value(wide(a).abs().min(wide(b).abs()) as i64))
            }
            IntegerKind::Not => visitor.visit(|a, _| value(!a)),
            IntegerKind::And => visitor.visit(|a, b| value(a & b)),
            IntegerKind::Or => visitor.visit(|a, b| value(a | b)),
            IntegerKind::Xor => visitor.visit(|a, b| value(a ^ b)),
            IntegerKind::LogicalAnd => visitor.visit(|a, b| i64::from(holds(a) & holds(b))),
            IntegerKind::LogicalOr => visitor.visit(|a, b| i64::from(holds(a) | holds(b))),
            IntegerKind::LogicalXor => visitor.visit(|a, b| i64::from(holds(a) ^ holds(b))),
            IntegerKind::ShiftLeft => visitor.visit(|a, b| value(a.unbounded_shl(count(b)))),
            IntegerKind::ShiftRight if signed => {
                visitor.visit(|a, b| value(a).unbounded_shr(count(b)))
            }
            IntegerKind::ShiftRight => {
                visitor.visit(|a, b| (value(a) as u64).unbounded_shr(count(b)) as i64)
            }
        }
    }
}
