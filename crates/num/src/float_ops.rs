//! The fp32 operations of the vector engines.

use crate::lane::Visitor;

/// Comparisons give 0 or 1. Operations of one operand ignore the right one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatOp {
    Add,
    Subtract,
    Multiply,
    Divide,
    /// Propagates NaN, and puts -0 below +0, so that the order of a reduction does not matter.
    Max,
    Min,
    And,
    Or,
    Xor,
    Eq,
    Ne,
    Gt,
    Ge,
    Lt,
    Le,
    AbsDiff,
    AbsMax,
    AbsMin,
    Pow,
    /// Takes the sign of the left operand.
    Mod,
    Abs,
    Rsqrt,
    Relu,
    Square,
    /// The sign, the exponent and the first 11 stored mantissa bits.
    HighPart,
    /// What `HighPart` leaves.
    LowPart,
}

#[inline(always)]
pub(crate) fn max(a: f32, b: f32) -> f32 {
    let one_way = if a > b { a } else { b };
    let other_way = if b > a { b } else { a };
    if a.is_nan() | b.is_nan() {
        f32::NAN
    } else {
        f32::from_bits(one_way.to_bits() & other_way.to_bits())
    }
}

#[inline(always)]
pub(crate) fn min(a: f32, b: f32) -> f32 {
    -max(-a, -b)
}

#[inline(always)]
fn high_part(value: f32) -> f32 {
    if value.is_nan() {
        value
    } else {
        f32::from_bits(value.to_bits() & !0xfff)
    }
}

#[inline(always)]
fn flag(holds: bool) -> f32 {
    if holds { 1.0 } else { 0.0 }
}

impl FloatOp {
    /// The value from which an accumulation starts.
    pub fn identity(self) -> f32 {
        match self {
            FloatOp::Multiply | FloatOp::And => 1.0,
            FloatOp::Max => f32::NEG_INFINITY,
            FloatOp::Min | FloatOp::AbsMin => f32::INFINITY,
            _ => 0.0,
        }
    }

    #[inline(always)]
    pub(crate) fn accept(self, visitor: impl Visitor<f32>) {
        match self {
            FloatOp::Add => visitor.visit(|a, b| a + b),
            FloatOp::Subtract => visitor.visit(|a, b| a - b),
            FloatOp::Multiply => visitor.visit(|a, b| a * b),
            FloatOp::Divide => visitor.visit(|a, b| a / b),
            FloatOp::Max => visitor.visit(max),
            FloatOp::Min => visitor.visit(min),
            FloatOp::And => visitor.visit(|a, b| flag((a != 0.0) & (b != 0.0))),
            FloatOp::Or => visitor.visit(|a, b| flag((a != 0.0) | (b != 0.0))),
            FloatOp::Xor => visitor.visit(|a, b| flag((a != 0.0) ^ (b != 0.0))),
            FloatOp::Eq => visitor.visit(|a, b| flag(a == b)),
            FloatOp::Ne => visitor.visit(|a, b| flag(a != b)),
            FloatOp::Gt => visitor.visit(|a, b| flag(a > b)),
            FloatOp::Ge => visitor.visit(|a, b| flag(a >= b)),
            FloatOp::Lt => visitor.visit(|a, b| flag(a < b)),
            FloatOp::Le => visitor.visit(|a, b| flag(a <= b)),
            FloatOp::AbsDiff => visitor.visit(|a, b| (a - b).abs()),
            FloatOp::AbsMax => visitor.visit(|a, b| max(a.abs(), b.abs())),
            FloatOp::AbsMin => visitor.visit(|a, b| min(a.abs(), b.abs())),
            // The host's own `powf` differs between systems.
            FloatOp::Pow => visitor.visit(libm::powf),
            FloatOp::Mod => visitor.visit(|a, b| a % b),
            FloatOp::Abs => visitor.visit(|a, _| a.abs()),
            FloatOp::Rsqrt => visitor.visit(|a, _| 1.0 / a.sqrt()),
            FloatOp::Relu => visitor.visit(|a, _| max(a, 0.0)),
            FloatOp::Square => visitor.visit(|a, _| a * a),
            FloatOp::HighPart => visitor.visit(|a, _| high_part(a)),
            FloatOp::LowPart => {
                visitor.visit(|a, _| if a.is_finite() { a - high_part(a) } else { 0.0 })
            }
        }
    }
}
