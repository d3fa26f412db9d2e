//! Batch normalisation.

use opentrn_isa::layouts::{GradientSums, GradientSums2, LoadState, Statistics, TensorTensor};
use opentrn_isa::{Dtype, Scalar};

use super::operands::floats_in_state;
use super::{Decoder, unused};
use crate::error::{Result, ensure};
use crate::operation::{AlongRows, Computation, Compute, Operand, state};

impl Decoder<'_> {
    /// The older form, whose scalars are always in memory.
    pub(super) fn gradient_sums(&self, op: &GradientSums) -> Result<Compute> {
        let GradientSums {
            dst,
            dst_type,
            src0,
            src0_type,
            src1,
            src1_type,
            partitions,
            scalar_type,
            ..
        } = *op;
        let [scalar0, scalar1] = [op.scalar0, op.scalar1].map(Scalar::Pointer);
        self.gradient_sums2(&GradientSums2 {
            dst,
            dst_type,
            src0,
            src0_type,
            src1,
            src1_type,
            partitions,
            scalar0,
            scalar1,
            scalar_type,
        })
    }

    pub(super) fn gradient_sums2(&self, op: &GradientSums2) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        ensure!(
            dst.len == 3,
            Illegal,
            "the destination takes 3 sums, not {}",
            dst.len
        );
        let x = self.view(&op.src0, op.src0_type, op.partitions)?;
        let dy = self.view(&op.src1, op.src1_type, op.partitions)?;
        self.same_length(&x, &[dy])?;
        let scalar = |scalar| self.scalar(scalar, op.scalar_type, op.partitions);
        let inputs = [
            Operand::View(x),
            Operand::View(dy),
            scalar(op.scalar0)?,
            scalar(op.scalar1)?,
        ];
        Ok(self.compute(Computation::GradientSums, op.partitions, dst, &inputs))
    }

    pub(super) fn batch_norm_load(&self, op: &LoadState) -> Result<Compute> {
        let src = self.view(&op.src, op.dtype, op.partitions)?;
        ensure!(
            src.len == 3,
            Illegal,
            "the source holds 3 coefficients, not {}",
            src.len
        );
        let inputs = [
            Operand::View(src),
            self.scalar(op.mean, Dtype::F32, op.partitions)?,
            Operand::float(op.count.float()),
        ];
        Ok(self.compute(
            Computation::ConcatenateFloats,
            op.partitions,
            floats_in_state(state::BATCH_NORM, 5),
            &inputs,
        ))
    }

    pub(super) fn batch_norm_backward(&self, op: &TensorTensor) -> Result<Compute> {
        unused!(op, op);
        let (dst, [x, dy]) = self.two_tiles(op)?;
        let inputs = [x, dy, floats_in_state(state::BATCH_NORM, 5)].map(Operand::View);
        Ok(self.compute(Computation::BatchNormBackward, op.partitions, dst, &inputs))
    }

    /// The counts of even and odd elements follow from the source, so the instruction's own are not
    /// needed.
    pub(super) fn batch_norm_statistics(
        &self,
        op: &Statistics,
        aggregate: bool,
    ) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        let src = self.view(&op.src, op.src_type, op.partitions)?;
        let (computation, results) = if aggregate {
            (AlongRows::Aggregate, 2)
        } else {
            (AlongRows::Statistics, 6)
        };
        ensure!(
            dst.len == results,
            Illegal,
            "the destination takes {results} results, not {}",
            dst.len
        );
        ensure!(
            !aggregate || src.len.is_multiple_of(3),
            Illegal,
            "statistics come in threes"
        );
        self.rounds_to(dst.element);
        Ok(self.compute(
            Computation::Along(computation),
            op.partitions,
            dst,
            &[Operand::View(src)],
        ))
    }
}
