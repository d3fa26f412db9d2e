//! Trainium3's instructions for functions: `activate2` and `exponential`.

use opentrn_isa::layouts::{Activate2, TensorScalar};
use opentrn_isa::{Accumulate, AluOp, Dtype, Scalar};
use opentrn_num::{Element, FloatOp};

use super::arithmetic::reversals;
use super::operands::floats_in_state;
use super::staging::floats;
use super::{Decoder, unused};
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;
use crate::operation::{AlongRows, Computation, Compute, Operand, state};

impl Decoder<'_> {
    fn negated(&self, scalar: Operand, partitions: u8) -> Result<Operand> {
        if let Operand::Constant(bits) = scalar {
            return Ok(Operand::float(-f32::from_bits(bits as u32)));
        }
        let inputs = [scalar, Operand::float(-1.0)];
        self.stage(
            floats(&[FloatOp::Multiply]),
            partitions,
            (Element::F32, 1),
            &inputs,
        )
        .map(Operand::View)
    }

    fn activation_scalar(&self, op: &Activate2, scalar: Scalar) -> Result<Operand> {
        let in_memory = matches!(scalar, Scalar::Pointer(_) | Scalar::PointerIn(_));
        self.scalar(
            scalar,
            if in_memory {
                op.scalar_type
            } else {
                Dtype::F32
            },
            op.partitions,
        )
    }

    /// Each of the six pairs of operations that the engine has is a scale and a bias.
    fn scale_and_bias(&self, op: &Activate2) -> Result<[Operand; 2]> {
        use AluOp::{Add, Bypass, Multiply, Subtract};
        let scalar = |scalar| self.activation_scalar(op, scalar);
        let [first_reversed, second_reversed] = reversals(op.reverse);
        let (scale, last_op, bias, reversed) = match (op.op0, op.op1) {
            (Multiply, Add | Subtract) => (
                scalar(op.scalar0)?,
                op.op1,
                scalar(op.scalar1)?,
                second_reversed,
            ),
            (Multiply, Bypass) => (scalar(op.scalar0)?, Add, Operand::float(0.0), false),
            (Add | Subtract, Bypass) => (
                Operand::float(1.0),
                op.op0,
                scalar(op.scalar0)?,
                first_reversed,
            ),
            (Bypass, Bypass) => (Operand::float(1.0), Add, Operand::float(0.0), false),
            (first, second) => {
                return Err(error!(
                    Illegal,
                    "the Scalar Engine cannot `{first}` and then `{second}`"
                ));
            }
        };
        Ok(match (last_op, reversed) {
            (Subtract, false) => [scale, self.negated(bias, op.partitions)?],
            (Subtract, true) => [self.negated(scale, op.partitions)?, bias],
            _ => [scale, bias],
        })
    }

    pub(super) fn activate2(&self, op: &Activate2) -> Result<Compute> {
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        ensure!(
            op.accumulate != Accumulate::LoadAdd,
            Illegal,
            "this instruction cannot load the accumulator"
        );
        self.rounds_to(dst.element);
        let [scale, bias] = self.scale_and_bias(op)?;
        let inputs = [
            Operand::View(src),
            scale,
            bias,
            self.activation_scalar(op, op.parameter)?,
        ];
        let reset = matches!(op.accumulate, Accumulate::Zero | Accumulate::ZeroAdd);
        let accumulate = matches!(op.accumulate, Accumulate::Add | Accumulate::ZeroAdd);
        if op.accumulate == Accumulate::Idle || op.reduce_op == AluOp::Add {
            let computation = Computation::Activate {
                function: op.function,
                reset,
                accumulate,
            };
            return Ok(self.compute(computation, op.partitions, dst, &inputs));
        }

        // The computation can only sum, so the other folds are parts of their own.
        let fold = match self.float_op(op.reduce_op)? {
            Some(fold @ (FloatOp::Max | FloatOp::Min | FloatOp::AbsMax | FloatOp::AbsMin)) => fold,
            _ => {
                return Err(error!(
                    Illegal,
                    "the Scalar Engine cannot reduce by `{}`", op.reduce_op
                ));
            }
        };
        let computation = Computation::Activate {
            function: op.function,
            reset: false,
            accumulate: false,
        };
        let results = Operand::View(self.stage(
            computation,
            op.partitions,
            (Element::F32, dst.len()),
            &inputs,
        )?);
        let accumulator = floats_in_state(state::ACCUMULATOR, 1);
        let start = if reset {
            Operand::float(fold.identity())
        } else {
            Operand::View(accumulator)
        };
        self.first_compute(if accumulate {
            let reduce = Computation::ReduceFloats {
                op: fold,
                scale: 1.0,
            };
            let total = self.stage(reduce, op.partitions, (Element::F32, 1), &[results])?;
            self.compute(
                floats(&[fold]),
                op.partitions,
                accumulator,
                &[start, Operand::View(total)],
            )
        } else {
            self.compute(floats(&[]), op.partitions, accumulator, &[start])
        });
        Ok(self.compute(floats(&[]), op.partitions, dst, &[results]))
    }

    /// `dst = exp(src - scalar0)`. The sum of the results may start from `scalar1`.
    pub(super) fn exponential(&self, op: &TensorScalar) -> Result<Compute> {
        unused!(op, op0, op1, reverse);
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        let (fold, mut start) = self.accumulation(op.accumulate, AluOp::Add)?;
        if op.accumulate == Accumulate::LoadAdd {
            start = self.scalar(op.scalar1, Dtype::F32, op.partitions)?;
        }
        self.rounds_to(dst.element);
        self.relies.on(Rule::VectorExponential);
        let inputs = [
            Operand::View(src),
            self.scalar(op.scalar0, Dtype::F32, op.partitions)?,
            start,
        ];
        Ok(self.compute(
            Computation::Along(AlongRows::Exponential(fold)),
            op.partitions,
            dst,
            &inputs,
        ))
    }
}
