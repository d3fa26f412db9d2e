//! Instructions that carry a value along each partition, most of them in an engine's accumulator.

use opentrn_isa::layouts::{RangeSelect, ReadAccumulator, ScalarTensorTensor, TensorScalar};
use opentrn_isa::{Accumulate, AluOp, Dtype, Engine, Pattern, Reverse};
use opentrn_num::{Element, FloatOp};

use super::arithmetic::stages;
use super::operands::{check_count, floats_in_state};
use super::staging::floats;
use super::{Decoder, unused};
use crate::error::{Result, ensure, error};
use crate::memory::View;
use crate::operation::{
    Accumulation, AlongRows, Computation, Compute, Operand, Ramp, Stage, state,
};

impl Decoder<'_> {
    pub(super) fn read_accumulator(&self, op: &ReadAccumulator) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        check_count(op.count, &dst)?;
        self.rounds_to(dst.element);
        let negate = op.negate.then_some(Stage {
            op: FloatOp::Multiply,
            reversed: false,
        });
        let offset = if self.engine == Engine::Act {
            state::ACCUMULATOR
        } else {
            state::VECTOR_ACCUMULATOR
        };
        let inputs = [
            Operand::View(floats_in_state(offset, 1)),
            Operand::float(-1.0),
        ];
        Ok(self.compute(
            Computation::Floats([negate, None]),
            op.partitions,
            dst,
            &inputs,
        ))
    }

    /// How results are folded, and the value from which the fold starts, unless the instruction
    /// loads one.
    pub(super) fn accumulation(
        &self,
        command: Accumulate,
        op: AluOp,
    ) -> Result<(Accumulation, Operand)> {
        let fold = if command == Accumulate::Idle {
            None
        } else {
            self.float_op(op)?
        };
        let start = match command {
            Accumulate::Add => Operand::View(floats_in_state(state::VECTOR_ACCUMULATOR, 1)),
            Accumulate::Zero => {
                return Err(error!(
                    Illegal,
                    "`accumulate=zero` belongs to the Scalar Engine"
                ));
            }
            _ => Operand::float(fold.map_or(0.0, FloatOp::identity)),
        };
        ensure!(
            fold.is_some() || command == Accumulate::Idle,
            Illegal,
            "an accumulation needs an operation"
        );
        Ok((Accumulation(fold), start))
    }

    pub(super) fn tensor_scalar_accumulate(
        &self,
        op: &TensorScalar,
        cumulative: bool,
    ) -> Result<Compute> {
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        let (Accumulation(fold), mut start) = self.accumulation(op.accumulate, op.op1)?;
        let fold = fold.ok_or_else(|| error!(Illegal, "this instruction needs `accumulate`"))?;
        if op.accumulate == Accumulate::LoadAdd {
            start = self.scalar(op.scalar1, Dtype::F32, op.partitions)?;
        }
        self.rounds_to(dst.element);
        let [first, second] = stages([self.float_op(op.op0)?, Some(fold)], op.reverse);
        let computation = match second {
            Some(fold) if cumulative => AlongRows::Cumulative(first, fold),
            _ => AlongRows::ScalarReduce(first, fold),
        };
        let inputs = [
            Operand::View(src),
            self.scalar(op.scalar0, Dtype::F32, op.partitions)?,
            start,
        ];
        Ok(self.compute(Computation::Along(computation), op.partitions, dst, &inputs))
    }

    fn scalar_and_tiles(&self, op: &ScalarTensorTensor) -> Result<(View, [Operand; 3])> {
        let [dst, src0] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src0, op.src0_type),
            op.partitions,
        )?;
        let src1 = self.view(&op.src1, op.src1_type, op.partitions)?;
        self.same_length(&dst, &[src1])?;
        self.rounds_to(dst.element);
        Ok((
            dst,
            [
                Operand::View(src0),
                Operand::View(src1),
                self.scalar(op.scalar, op.scalar_type, op.partitions)?,
            ],
        ))
    }

    pub(super) fn scan(&self, op: &ScalarTensorTensor) -> Result<Compute> {
        unused!(op, accumulate);
        let (dst, inputs) = self.scalar_and_tiles(op)?;
        let computation = AlongRows::Scan(stages(
            [self.float_op(op.op0)?, self.float_op(op.op1)?],
            op.reverse,
        ));
        Ok(self.compute(Computation::Along(computation), op.partitions, dst, &inputs))
    }

    pub(super) fn select_reduce(&self, op: &ScalarTensorTensor) -> Result<Compute> {
        unused!(op, op0);
        let plain = matches!(op.reverse, Reverse::None | Reverse::First)
            && op.accumulate != Accumulate::LoadAdd;
        ensure!(
            plain,
            Illegal,
            "this instruction can reverse only its predicate, and cannot load the accumulator"
        );
        let (dst, [predicate, src, other]) = self.scalar_and_tiles(op)?;
        let (fold, start) = self.accumulation(op.accumulate, op.op1)?;
        let computation = AlongRows::SelectReduce {
            when: op.reverse == Reverse::None,
            fold,
        };
        Ok(self.compute(
            Computation::Along(computation),
            op.partitions,
            dst,
            &[predicate, src, other, start],
        ))
    }

    pub(super) fn range_select(&self, op: &RangeSelect) -> Result<Compute> {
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
        let (fold, start) = self.accumulation(op.accumulate, op.reduce_op)?;
        let scalar = |scalar| self.scalar(scalar, Dtype::F32, op.partitions);
        let test = |test| {
            self.float_op(test)?
                .ok_or_else(|| error!(Illegal, "both bounds need a comparison"))
        };
        let tests = [test(op.test0)?, test(op.test1)?];
        let bounds = [scalar(op.bound0)?, scalar(op.bound1)?];
        self.rounds_to(dst.element);
        let base = match scalar(op.base)? {
            Operand::Constant(bits) => f32::from_bits(bits as u32),
            bases => {
                let inside = self.within_bounds(bases, src.len(), tests, bounds, op.partitions)?;
                let computation = Computation::Along(AlongRows::SelectReduce { when: true, fold });
                let inputs = [
                    inside,
                    Operand::View(src),
                    Operand::float(op.fill.float()),
                    start,
                ];
                return Ok(self.compute(computation, op.partitions, dst, &inputs));
            }
        };
        let computation = AlongRows::RangeSelect {
            tests,
            base,
            fill: op.fill.float(),
            fold,
        };
        Ok(self.compute(
            Computation::Along(computation),
            op.partitions,
            dst,
            &[Operand::View(src), bounds[0], bounds[1], start],
        ))
    }

    /// Whether each position, counted from its partition's own base, passes both tests.
    fn within_bounds(
        &self,
        bases: Operand,
        len: usize,
        tests: [FloatOp; 2],
        bounds: [Operand; 2],
        partitions: u8,
    ) -> Result<Operand> {
        let stage = |computation, inputs: &[Operand]| {
            self.stage(computation, partitions, (Element::F32, len), inputs)
                .map(Operand::View)
        };
        let pattern = Pattern::new(&[(len as u16, 1)]).expect("one loop fits");
        let positions = stage(
            Computation::Iota(Ramp {
                base: 0,
                partition_step: 0,
                pattern,
            }),
            &[],
        )?;
        let passes = |n: usize| {
            stage(
                floats(&[FloatOp::Add, tests[n]]),
                &[positions, bases, bounds[n]],
            )
        };
        stage(floats(&[FloatOp::And]), &[passes(0)?, passes(1)?])
    }
}
