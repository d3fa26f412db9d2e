//! Element-wise arithmetic.

use opentrn_isa::layouts::{
    Activate, AddressArithmetic, ScalarTensorTensor, TensorScalar, TensorTensor,
};
use opentrn_isa::{Accumulate, AluOp, Dtype, Reverse, Scalar, Tile};

use super::{Decoder, unused};
use crate::error::{Result, ensure};
use crate::evidence::Rule;
use crate::memory::View;
use crate::operation::{Computation, Compute, Operand, Stage};

pub(super) fn reversals(reverse: Reverse) -> [bool; 2] {
    [
        matches!(reverse, Reverse::First | Reverse::Both),
        matches!(reverse, Reverse::Second | Reverse::Both),
    ]
}

pub(super) fn stages<Op>(ops: [Option<Op>; 2], reverse: Reverse) -> [Option<Stage<Op>>; 2] {
    let [first, second] = ops;
    let [first_reversed, second_reversed] = reversals(reverse);
    [
        first.map(|op| Stage {
            op,
            reversed: first_reversed,
        }),
        second.map(|op| Stage {
            op,
            reversed: second_reversed,
        }),
    ]
}

impl Decoder<'_> {
    /// `(inputs[0] ops[0] inputs[1]) ops[1] inputs[2]`
    pub(super) fn chain(
        &self,
        ops: [AluOp; 2],
        reverse: Reverse,
        bitwise: bool,
        dst: &View,
        inputs: &[Operand],
    ) -> Result<Computation> {
        let swaps_bypass = ops
            .iter()
            .zip(reversals(reverse))
            .any(|(&op, reversed)| op == AluOp::Bypass && reversed);
        self.relies.on_if(swaps_bypass, Rule::RareAluOp);
        if !bitwise && !ops.iter().any(|op| op.is_integer()) {
            self.rounds_to(dst.element);
            return Ok(Computation::Floats(stages(
                [self.float_op(ops[0])?, self.float_op(ops[1])?],
                reverse,
            )));
        }
        let element = |n: usize| {
            inputs
                .get(n)
                .and_then(Operand::view)
                .map_or(dst.element, |view| view.element)
        };
        let types = [element(0), element(1), element(2), dst.element];
        let ops = [
            self.lane_op(ops[0], bitwise, &types)?,
            self.lane_op(ops[1], bitwise, &types)?,
        ];
        Ok(Computation::Integers(stages(ops, reverse)))
    }

    pub(super) fn two_tiles(&self, op: &TensorTensor) -> Result<(View, [View; 2])> {
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        let sources = [
            self.view(&op.src0, op.src0_type, op.partitions)?,
            self.view(&op.src1, op.src1_type, op.partitions)?,
        ];
        self.same_length(&dst, &sources)?;
        Ok((dst, sources))
    }

    pub(super) fn one_tile<const N: usize>(
        &self,
        dst: (&Tile<N>, Dtype),
        src: (&Tile<N>, Dtype),
        partitions: u8,
    ) -> Result<[View; 2]> {
        let dst = self.view(dst.0, dst.1, partitions)?;
        let src = self.view(src.0, src.1, partitions)?;
        self.same_length(&dst, &[src])?;
        Ok([dst, src])
    }

    pub(super) fn tensor_tensor(&self, op: &TensorTensor, bitwise: bool) -> Result<Compute> {
        let (dst, sources) = self.two_tiles(op)?;
        let inputs = sources.map(Operand::View);
        Ok(self.compute(
            self.chain(
                [op.op, AluOp::Bypass],
                Reverse::None,
                bitwise,
                &dst,
                &inputs,
            )?,
            op.partitions,
            dst,
            &inputs,
        ))
    }

    pub(super) fn tensor_scalar(&self, op: &TensorScalar, bitwise: bool) -> Result<Compute> {
        unused!(op, accumulate);
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        let integer = op.op0.is_integer() || op.op1.is_integer();
        self.relies.on_if(integer, Rule::IntegerScalar);
        let dtype = if bitwise || integer {
            op.src_type
        } else {
            Dtype::F32
        };
        let scalar = |alu, scalar| {
            if alu == AluOp::Bypass {
                Ok(Operand::NONE)
            } else {
                self.scalar(scalar, dtype, op.partitions)
            }
        };
        let inputs = [
            Operand::View(src),
            scalar(op.op0, op.scalar0)?,
            scalar(op.op1, op.scalar1)?,
        ];
        Ok(self.compute(
            self.chain([op.op0, op.op1], op.reverse, bitwise, &dst, &inputs)?,
            op.partitions,
            dst,
            &inputs,
        ))
    }

    pub(super) fn scalar_tensor_tensor(
        &self,
        op: &ScalarTensorTensor,
        bitwise: bool,
    ) -> Result<Compute> {
        unused!(op, accumulate);
        let [dst, src0] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src0, op.src0_type),
            op.partitions,
        )?;
        let src1 = self.view(&op.src1, op.src1_type, op.partitions)?;
        self.same_length(&dst, &[src1])?;
        let inputs = [
            Operand::View(src0),
            self.scalar(op.scalar, op.scalar_type, op.partitions)?,
            Operand::View(src1),
        ];
        Ok(self.compute(
            self.chain([op.op0, op.op1], op.reverse, bitwise, &dst, &inputs)?,
            op.partitions,
            dst,
            &inputs,
        ))
    }

    pub(super) fn address_arithmetic(&self, op: &AddressArithmetic) -> Result<Compute> {
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        ensure!(
            !src.element.is_float() && !dst.element.is_float(),
            Illegal,
            "addresses are integers"
        );
        let scalar0 = self.scalar(op.scalar0, op.scalar0_type, op.partitions)?;
        let inputs = [
            Operand::View(src),
            scalar0,
            self.scalar(op.scalar1, op.scalar1_type, op.partitions)?,
        ];
        let ops = [
            self.integer_op(op.op0, src.element, 64)?,
            self.integer_op(op.op1, src.element, 64)?,
        ];
        Ok(self.compute(
            Computation::Integers(stages(ops, op.reverse)),
            op.partitions,
            dst,
            &inputs,
        ))
    }

    pub(super) fn activate(&self, op: &Activate) -> Result<Compute> {
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        ensure!(
            op.accumulate != Accumulate::LoadAdd,
            Unsupported,
            "loading the activation accumulator"
        );
        self.rounds_to(dst.element);
        let bias_type = if matches!(op.bias, Scalar::Immediate(_) | Scalar::ValueIn(_)) {
            Dtype::F32
        } else {
            op.bias_type
        };
        let inputs = [
            Operand::View(src),
            self.scalar(op.scale, Dtype::F32, op.partitions)?,
            self.scalar(op.bias, bias_type, op.partitions)?,
            self.scalar(op.parameter, Dtype::F32, op.partitions)?,
        ];
        let reset = matches!(op.accumulate, Accumulate::Zero | Accumulate::ZeroAdd);
        let accumulate = matches!(op.accumulate, Accumulate::Add | Accumulate::ZeroAdd);
        Ok(self.compute(
            Computation::Activate {
                function: op.function,
                reset,
                accumulate,
            },
            op.partitions,
            dst,
            &inputs,
        ))
    }
}
