//! What each ALU code computes.

use opentrn_isa::AluOp;
use opentrn_num::{Element, FloatOp, IntegerKind, IntegerOp};

use super::Decoder;
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;

impl Decoder<'_> {
    fn check_alu(&self, op: AluOp) -> Result {
        use AluOp::*;
        ensure!(
            self.chip.generation >= op.since(),
            Illegal,
            "{} has no ALU operation `{op}`",
            self.chip.name
        );
        let common = matches!(
            op,
            Bypass
                | Add
                | Subtract
                | Multiply
                | Max
                | Min
                | LogicalXor
                | Eq
                | Gt
                | Lt
                | ArithShiftRight
                | AddInt
        );
        self.relies.on_if(!common, Rule::RareAluOp);
        Ok(())
    }

    /// `None` for `bypass`.
    pub(super) fn float_op(&self, op: AluOp) -> Result<Option<FloatOp>> {
        self.check_alu(op)?;
        Ok(Some(match op {
            AluOp::Bypass => return Ok(None),
            AluOp::Add => FloatOp::Add,
            AluOp::Subtract => FloatOp::Subtract,
            AluOp::Multiply => FloatOp::Multiply,
            AluOp::Divide => FloatOp::Divide,
            AluOp::Max => FloatOp::Max,
            AluOp::Min => FloatOp::Min,
            AluOp::LogicalAnd => FloatOp::And,
            AluOp::LogicalOr => FloatOp::Or,
            AluOp::LogicalXor => FloatOp::Xor,
            AluOp::Eq => FloatOp::Eq,
            AluOp::Ne => FloatOp::Ne,
            AluOp::Gt => FloatOp::Gt,
            AluOp::Ge => FloatOp::Ge,
            AluOp::Lt => FloatOp::Lt,
            AluOp::Le => FloatOp::Le,
            AluOp::AbsDiff => FloatOp::AbsDiff,
            AluOp::Abs => FloatOp::Abs,
            AluOp::Pow => FloatOp::Pow,
            AluOp::Mod => FloatOp::Mod,
            AluOp::Rsqrt => FloatOp::Rsqrt,
            AluOp::AbsMax => FloatOp::AbsMax,
            AluOp::AbsMin => FloatOp::AbsMin,
            AluOp::Relu => FloatOp::Relu,
            AluOp::Square => FloatOp::Square,
            _ => return Err(error!(Unsupported, "`{op}` in fp32 arithmetic")),
        }))
    }

    /// `None` for `bypass`. A code that names no signedness takes that of `element`.
    pub(super) fn integer_op(
        &self,
        op: AluOp,
        element: Element,
        bits: u8,
    ) -> Result<Option<IntegerOp>> {
        use IntegerKind as Kind;
        self.check_alu(op)?;
        let kind = match op {
            AluOp::Bypass => return Ok(None),
            AluOp::Add | AluOp::AddInt => Kind::Add,
            AluOp::Subtract | AluOp::SubtractInt => Kind::Subtract,
            AluOp::Multiply | AluOp::MultiplyInt | AluOp::MultiplyUint => Kind::Multiply,
            AluOp::Divide | AluOp::DivideInt | AluOp::DivideUint => Kind::Divide,
            AluOp::Mod | AluOp::ModInt | AluOp::ModUint => Kind::Mod,
            AluOp::Max | AluOp::MaxInt | AluOp::MaxUint => Kind::Max,
            AluOp::Min | AluOp::MinInt | AluOp::MinUint => Kind::Min,
            AluOp::Eq | AluOp::EqInt => Kind::Eq,
            AluOp::Ne | AluOp::NeInt => Kind::Ne,
            AluOp::Gt | AluOp::GtInt | AluOp::GtUint => Kind::Gt,
            AluOp::Ge | AluOp::GeInt | AluOp::GeUint => Kind::Ge,
            AluOp::Lt | AluOp::LtInt | AluOp::LtUint => Kind::Lt,
            AluOp::Le | AluOp::LeInt | AluOp::LeUint => Kind::Le,
            AluOp::Abs | AluOp::AbsInt => Kind::Abs,
            AluOp::AbsDiff | AluOp::AbsDiffInt => Kind::AbsDiff,
            AluOp::AbsMax | AluOp::AbsMaxInt => Kind::AbsMax,
            AluOp::AbsMin | AluOp::AbsMinInt => Kind::AbsMin,
            AluOp::Not => Kind::Not,
            AluOp::And => Kind::And,
            AluOp::Or => Kind::Or,
            AluOp::Xor => Kind::Xor,
            AluOp::LogicalAnd => Kind::LogicalAnd,
            AluOp::LogicalOr => Kind::LogicalOr,
            AluOp::LogicalXor => Kind::LogicalXor,
            AluOp::ShiftLeft | AluOp::ArithShiftLeft => Kind::ShiftLeft,
            AluOp::ShiftRight | AluOp::ArithShiftRight => Kind::ShiftRight,
            _ => return Err(error!(Unsupported, "`{op}` on integers")),
        };
        let signed = match op {
            AluOp::ArithShiftRight => true,
            AluOp::ShiftRight => false,
            _ if (AluOp::DivideInt as u8..AluOp::MaxUint as u8).contains(&(op as u8)) => true,
            _ => element.is_signed_integer() && (op as u8) < AluOp::MaxUint as u8,
        };
        Ok(Some(IntegerOp { kind, signed, bits }))
    }

    /// An operation of a bit instruction, or one with an integer code, on operands of these types.
    pub(super) fn lane_op(
        &self,
        op: AluOp,
        bitwise: bool,
        elements: &[Element],
    ) -> Result<Option<IntegerOp>> {
        use AluOp::*;
        let width = |element: &Element| 8 * element.bytes() as u8;
        if bitwise {
            let is_bit_op = matches!(
                op,
                Bypass
                    | Not
                    | And
                    | Or
                    | Xor
                    | ShiftLeft
                    | ShiftRight
                    | ArithShiftLeft
                    | ArithShiftRight
            );
            ensure!(is_bit_op, Unsupported, "`{op}` in a bit instruction");
            // A left shift may fill a wider destination; a right shift sees the source's own top
            // bit.
            let widest = elements.iter().map(width).fold(8, u8::max);
            let bits = if matches!(op, ShiftRight | ArithShiftRight) {
                width(&elements[0])
            } else {
                widest
            };
            return self.integer_op(op, elements[0], bits);
        }
        ensure!(
            op == Bypass || op.is_integer(),
            Unsupported,
            "integer and fp32 operations in one instruction"
        );
        ensure!(
            !elements.iter().any(|element| element.is_float()),
            Illegal,
            "`{op}` takes and gives integers"
        );
        self.integer_op(
            op,
            elements[0],
            elements.iter().map(width).fold(32, u8::max),
        )
    }
}
