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

/// Defines the operations on lanes of one type, which has at least the operation's bits.
macro_rules! operations {
    ($accept:ident, $lane:ty, $unsigned:ty, $wide:ty) => {
        impl IntegerOp {
            #[inline(always)]
            #[allow(
                clippy::unnecessary_cast,
                clippy::useless_conversion,
                reason = "of one lane only"
            )]
            pub(crate) fn $accept(self, visitor: impl Visitor<$lane>) {
                let IntegerOp { kind, signed, bits } = self;
                let mask = (<$unsigned>::MAX >> (<$lane>::BITS - u32::from(bits))) as $lane;
                let sign: $lane = if signed { 1 << (bits - 1) } else { 0 };
                let value = move |x: $lane| ((x & mask) ^ sign).wrapping_sub(sign);
                // Unsigned values compare as signed ones once their top bit is flipped.
                let rank = move |x: $lane| value(x) ^ if signed { 0 } else { <$lane>::MIN };
                let wide = move |x: $lane| {
                    if signed {
                        <$wide>::from(value(x))
                    } else {
                        <$wide>::from(value(x) as $unsigned)
                    }
                };
                let count =
                    move |x: $lane| ((x & mask) as $unsigned).min(<$lane>::BITS.into()) as u32;
                let holds = move |x: $lane| x & mask != 0;
                match kind {
                    IntegerKind::Add => visitor.visit(|a, b| value(a.wrapping_add(b))),
                    IntegerKind::Subtract => visitor.visit(|a, b| value(a.wrapping_sub(b))),
                    IntegerKind::Multiply => visitor.visit(|a, b| value(a.wrapping_mul(b))),
                    IntegerKind::Divide => visitor
                        .visit(|a, b| value(wide(a).checked_div(wide(b)).unwrap_or(-1) as $lane)),
                    IntegerKind::Mod => visitor.visit(|a, b| {
                        value(wide(a).checked_rem(wide(b)).map_or(a, |r| r as $lane))
                    }),
                    IntegerKind::Max => {
                        visitor.visit(|a, b| value(if rank(a) > rank(b) { a } else { b }))
                    }
                    IntegerKind::Min => {
                        visitor.visit(|a, b| value(if rank(a) < rank(b) { a } else { b }))
                    }
                    IntegerKind::Eq => visitor.visit(|a, b| <$lane>::from(!holds(a ^ b))),
                    IntegerKind::Ne => visitor.visit(|a, b| <$lane>::from(holds(a ^ b))),
                    IntegerKind::Gt => visitor.visit(|a, b| <$lane>::from(rank(a) > rank(b))),
                    IntegerKind::Ge => visitor.visit(|a, b| <$lane>::from(rank(a) >= rank(b))),
                    IntegerKind::Lt => visitor.visit(|a, b| <$lane>::from(rank(a) < rank(b))),
                    IntegerKind::Le => visitor.visit(|a, b| <$lane>::from(rank(a) <= rank(b))),
                    IntegerKind::Abs => visitor.visit(|a, _| value(wide(a).abs() as $lane)),
                    IntegerKind::AbsDiff => {
                        visitor.visit(|a, b| value((wide(a) - wide(b)).abs() as $lane))
                    }
                    IntegerKind::AbsMax => {
                        visitor.visit(|a, b| value(wide(a).abs().max(wide(b).abs()) as $lane))
                    }
                    IntegerKind::AbsMin => {
                        visitor.visit(|a, b| value(wide(a).abs().min(wide(b).abs()) as $lane))
                    }
                    IntegerKind::Not => visitor.visit(|a, _| value(!a)),
                    IntegerKind::And => visitor.visit(|a, b| value(a & b)),
                    IntegerKind::Or => visitor.visit(|a, b| value(a | b)),
                    IntegerKind::Xor => visitor.visit(|a, b| value(a ^ b)),
                    IntegerKind::LogicalAnd => {
                        visitor.visit(|a, b| <$lane>::from(holds(a) & holds(b)))
                    }
                    IntegerKind::LogicalOr => {
                        visitor.visit(|a, b| <$lane>::from(holds(a) | holds(b)))
                    }
                    IntegerKind::LogicalXor => {
                        visitor.visit(|a, b| <$lane>::from(holds(a) ^ holds(b)))
                    }
                    IntegerKind::ShiftLeft => {
                        visitor.visit(|a, b| value(a.unbounded_shl(count(b))))
                    }
                    IntegerKind::ShiftRight if signed => {
                        visitor.visit(|a, b| value(a).unbounded_shr(count(b)))
                    }
                    IntegerKind::ShiftRight => visitor
                        .visit(|a, b| (value(a) as $unsigned).unbounded_shr(count(b)) as $lane),
                }
            }
        }
    };
}
operations!(accept_32, i32, u32, i64);
operations!(accept_64, i64, u64, i128);
