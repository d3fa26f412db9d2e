//! Copies, fills, selections and gathers.

use opentrn_isa::layouts::{
    AffineSelect, Fill, Gather, IndirectCopy, Iota, LoadBytes, LoadTable, Nonzero, PredicatedFill,
    TensorTensor, Unary,
};
use opentrn_isa::{Dtype, IndexMiss, Pattern, Scalar, Tile};
use opentrn_num::{Element, FloatOp};

use super::operands::{check_count, elements, overlap};
use super::{Decoder, unused};
use crate::error::{Result, ensure};
use crate::memory::{Space, View};
use crate::operation::{
    AcrossRows, AlongRows, Computation, Compute, Operand, Operation, Ramp, Stage, state,
};

impl Decoder<'_> {
    fn plain_unary(&self, op: &Unary) -> Result<[View; 2]> {
        unused!(op, op, dims, negate, masked);
        self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )
    }

    /// The two as bits, which need the same width.
    fn raw_pair(&self, [dst, src]: [View; 2]) -> Result<[View; 2]> {
        ensure!(
            dst.element.bytes() == src.element.bytes(),
            Illegal,
            "this instruction moves bits and cannot convert"
        );
        Ok([dst.raw(), src.raw()])
    }

    pub(super) fn copy(&self, op: &Unary) -> Result<Compute> {
        let [dst, src] = self.raw_pair(self.plain_unary(op)?)?;
        let computation = if overlap(&dst, &src) {
            Computation::Integers([None; 2])
        } else {
            Computation::Move
        };
        Ok(self.compute(computation, op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn cast(&self, op: &Unary) -> Result<Compute> {
        let [dst, src] = self.plain_unary(op)?;
        self.rounds_to(dst.element);
        Ok(self.compute(
            Computation::Floats([None; 2]),
            op.partitions,
            dst,
            &[Operand::View(src)],
        ))
    }

    pub(super) fn reciprocal(&self, op: &Unary) -> Result<Compute> {
        let [dst, src] = self.plain_unary(op)?;
        self.rounds_to(dst.element);
        let computation = Computation::Floats([
            Some(Stage {
                op: FloatOp::Divide,
                reversed: true,
            }),
            None,
        ]);
        Ok(self.compute(
            computation,
            op.partitions,
            dst,
            &[Operand::View(src), Operand::float(1.0)],
        ))
    }

    pub(super) fn memset(&self, op: &Fill) -> Result<Compute> {
        unused!(op, parallel);
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        check_count(op.count, &dst)?;
        let value = self.scalar(Scalar::Immediate(op.value), op.dtype, op.partitions)?;
        Ok(self.compute(
            Computation::Integers([None; 2]),
            op.partitions,
            dst.raw(),
            &[value],
        ))
    }

    /// The computation rewrites the elements that it keeps, which would undo an earlier write to
    /// the same place.
    pub(super) fn merges_into(&self, dst: &View) -> Result {
        ensure!(
            dst.stream(0..1).is_disjoint(),
            Unsupported,
            "a partial write to a destination that may repeat elements"
        );
        Ok(())
    }

    fn select(
        &self,
        when: bool,
        partitions: u8,
        dst: View,
        predicate: View,
        value: Operand,
    ) -> Result<Compute> {
        ensure!(
            !predicate.element.is_float(),
            Illegal,
            "a predicate is an integer"
        );
        self.merges_into(&dst)?;
        Ok(self.compute(
            Computation::Select { when },
            partitions,
            dst.raw(),
            &[Operand::View(predicate), value],
        ))
    }

    pub(super) fn copy_predicated(&self, op: &TensorTensor) -> Result<Compute> {
        unused!(op, op);
        let (dst, [predicate, src]) = self.two_tiles(op)?;
        let [dst, src] = self.raw_pair([dst, src])?;
        self.select(true, op.partitions, dst, predicate, Operand::View(src))
    }

    pub(super) fn fill_predicated(&self, op: &PredicatedFill) -> Result<Compute> {
        let [dst, predicate] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.predicate, op.predicate_type),
            op.partitions,
        )?;
        ensure!(
            op.value_type == op.dst_type,
            Illegal,
            "this instruction moves bits and cannot convert"
        );
        self.select(
            !op.reverse,
            op.partitions,
            dst,
            predicate,
            self.scalar(op.value, op.value_type, op.partitions)?,
        )
    }

    fn ramp(
        &self,
        base: i32,
        partition_step: i32,
        pattern: Pattern<4>,
        dst: &View,
    ) -> Result<Ramp> {
        let len = elements(&pattern);
        ensure!(
            len == u64::from(dst.len),
            Illegal,
            "`ramp` has {len} elements and the destination {}",
            dst.len
        );
        Ok(Ramp {
            base,
            partition_step,
            pattern,
        })
    }

    pub(super) fn iota(&self, op: &Iota) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        Ok(self.compute(
            Computation::Iota(self.ramp(op.base, op.partition_step, op.ramp, &dst)?),
            op.partitions,
            dst,
            &[],
        ))
    }

    pub(super) fn affine_select(&self, op: &AffineSelect) -> Result<Compute> {
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        self.rounds_to(dst.element);
        let computation = Computation::AffineSelect(
            self.ramp(op.base, op.partition_step, op.ramp, &dst)?,
            op.test,
        );
        let inputs = [
            Operand::View(src),
            Operand::Constant(self.register(op.fill)?.into()),
        ];
        Ok(self.compute(computation, op.partitions, dst, &inputs))
    }

    pub(super) fn load_gather_table(&self, op: &LoadTable) -> Result<Compute> {
        let src = self.view(&op.src, op.dtype, op.partitions)?;
        let fits =
            src.len <= state::GATHER_ENTRIES.into() && op.mask < state::GATHER_ENTRIES.into();
        ensure!(
            fits && src.element.bytes() <= 4,
            Illegal,
            "the table has {} entries of 32 bits",
            state::GATHER_ENTRIES
        );
        let dst = View::row(
            Space::State,
            Element::U32,
            state::GATHER_TABLE,
            2 + src.len as u16,
        );
        let inputs = [
            Operand::Constant(op.first_index.into()),
            Operand::Constant(op.mask.into()),
            Operand::View(src.raw()),
        ];
        Ok(self.compute(
            Computation::ConcatenateIntegers,
            op.partitions,
            dst,
            &inputs,
        ))
    }

    pub(super) fn gather(&self, op: &Gather) -> Result<Compute> {
        let [dst, indices] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.indices, op.index_type),
            op.partitions,
        )?;
        ensure!(
            !indices.element.is_float(),
            Illegal,
            "an index is an integer"
        );
        let keep_on_miss = op.on_miss == IndexMiss::Skip;
        if keep_on_miss {
            self.merges_into(&dst)?;
        }
        let table = View::row(
            Space::State,
            Element::U32,
            state::GATHER_TABLE,
            2 + state::GATHER_ENTRIES,
        );
        let inputs = [
            Operand::View(indices),
            Operand::View(table),
            Operand::Constant(op.value.0.into()),
        ];
        Ok(self.compute(
            Computation::Gather { keep_on_miss },
            op.partitions,
            dst.raw(),
            &inputs,
        ))
    }

    pub(super) fn load_selectors(&self, op: &LoadBytes) -> Result<Operation> {
        unused!(op, offset, pointer_select);
        Ok(Operation::LoadSelectors(op.bytes))
    }

    pub(super) fn shuffle(&self, op: &Unary) -> Result<Compute> {
        let [dst, src] = self.raw_pair(self.plain_unary(op)?)?;
        ensure!(
            op.partitions.is_multiple_of(32),
            Illegal,
            "a shuffle takes whole groups of 32 partitions"
        );
        Ok(self.compute(
            Computation::Across(AcrossRows::Shuffle),
            op.partitions,
            dst,
            &[Operand::View(src)],
        ))
    }

    pub(super) fn transpose(&self, op: &Unary) -> Result<Compute> {
        unused!(op, op, dims, negate);
        let views = [
            self.view(&op.dst, op.dst_type, op.partitions)?,
            self.view(&op.src, op.src_type, op.partitions)?,
        ];
        let [dst, src] = self.raw_pair(views)?;
        let blocks = op.partitions.is_multiple_of(32) && src.len.is_multiple_of(32);
        ensure!(
            blocks,
            Illegal,
            "a transpose takes whole blocks of 32 partitions by 32 elements"
        );
        ensure!(
            dst.len <= src.len,
            Illegal,
            "the destination has {} elements and the source {}",
            dst.len,
            src.len
        );
        Ok(self.compute(
            Computation::Across(AcrossRows::Transpose { masked: op.masked }),
            op.partitions,
            dst,
            &[Operand::View(src)],
        ))
    }

    /// The same work, on the source as `transpose` would give it.
    pub(super) fn after_transpose(&self, mut compute: Compute) -> Result<Compute> {
        let src = *compute.inputs[0]
            .view()
            .expect("these instructions have a source");
        let blocks = compute.partitions.is_multiple_of(32) && src.len.is_multiple_of(32);
        ensure!(
            blocks,
            Illegal,
            "a transpose takes whole blocks of 32 partitions by 32 elements"
        );
        let computation = Computation::Across(AcrossRows::Transpose { masked: false });
        let shape = (src.element.raw(), src.len());
        let transposed = self.stage(
            computation,
            compute.partitions as u8,
            shape,
            &[Operand::View(src.raw())],
        )?;
        compute.inputs[0] = Operand::View(View {
            element: src.element,
            ..transposed
        });
        Ok(compute)
    }

    pub(super) fn cast_predicated(&self, op: &TensorTensor) -> Result<Compute> {
        unused!(op, op);
        let (dst, [predicate, src]) = self.two_tiles(op)?;
        ensure!(
            !predicate.element.is_float(),
            Illegal,
            "a predicate is an integer"
        );
        self.merges_into(&dst)?;
        self.rounds_to(dst.element);
        Ok(self.compute(
            Computation::Along(AlongRows::CastSelect),
            op.partitions,
            dst,
            &[predicate, src, dst.raw()].map(Operand::View),
        ))
    }

    pub(super) fn indirect_copy(&self, op: &IndirectCopy) -> Result<Compute> {
        unused!(op, dst_run, dst_size);
        ensure!(
            op.partitions.is_multiple_of(16),
            Illegal,
            "each GpSimd core takes 16 partitions"
        );
        let run = u16::from(op.src_run);
        let count = op.count;
        ensure!(
            run.is_power_of_two() && count.is_multiple_of(run),
            Illegal,
            "{count} elements are not whole runs of {run}"
        );
        let row = |address, len, dtype| {
            self.view(
                &Tile {
                    address,
                    pattern: Pattern {
                        steps: [1],
                        counts: [len],
                    },
                },
                dtype,
                op.partitions,
            )
        };
        let indices = row(
            op.indices.unmarked(),
            (count / run).div_ceil(16),
            Dtype::U16,
        )?;
        let views = [
            self.view(&op.dst, op.dst_type, op.partitions)?,
            row(op.src, op.src_size, op.src_type)?,
        ];
        let [dst, src] = self.raw_pair(views)?;
        ensure!(
            dst.len == u32::from(count),
            Illegal,
            "`count` is {count}, but the destination has {} elements",
            dst.len
        );
        Ok(self.compute(
            Computation::Across(AcrossRows::LocalGather { run: run.into() }),
            op.partitions,
            dst,
            &[src, indices].map(Operand::View),
        ))
    }

    pub(super) fn nonzero(&self, op: &Nonzero) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        let src = self.view(&op.src, op.src_type, op.partitions)?;
        ensure!(
            dst.len == src.len + 1 && op.dst_type == Dtype::I32,
            Illegal,
            "the result is i32, one longer than the source"
        );
        let scalar = |scalar| self.scalar(scalar, Dtype::I32, op.partitions);
        Ok(self.compute(
            Computation::Across(AcrossRows::Nonzero),
            op.partitions,
            dst,
            &[
                Operand::View(src),
                scalar(op.index_offset)?,
                scalar(op.padding)?,
            ],
        ))
    }
}
