//! The rules of scans, accumulations, statistics and random numbers.

use opentrn_isa::Generation;
use opentrn_isa::rules::{self, is_bitwise};

use super::Checked;
use super::operations::{
    Rules, contiguous, elementwise, is_integer, same_type, scalar, side_by_side,
};
use crate::ir::*;

fn fp32(value: &Scalar, dst: &View) -> Checked {
    scalar(value, dst, |dtype| dtype == Dtype::F32)
}

fn total_of(total: Option<&View>, dst: &View) -> Checked {
    let fits =
        total.is_none_or(|total| (total.partitions, total.elements()) == (dst.partitions, 1));
    ensure!(fits, "`total` has one element in each partition");
    Ok(())
}

pub(super) fn one_word(view: &View) -> Checked {
    ensure!(
        (view.partitions, view.elements(), bytes_of(view.dtype)) == (1, 1, 4),
        "a register takes one word"
    );
    Ok(())
}

impl Rules<'_> {
    fn on_floats(&self, ops: &[AluOp]) -> Checked {
        ensure!(
            !ops.iter().any(|op| is_bitwise(*op) || op.is_integer()),
            "it computes in fp32"
        );
        self.arithmetic(ops, &[])
    }

    fn since_trn2(&self) -> Checked {
        ensure!(
            self.0.chip.generation >= Generation::Trn2,
            "{} has no such instruction",
            self.0.chip.name
        );
        Ok(())
    }

    pub(super) fn scanning(&self, op: &Op, engine: Engine) -> Checked {
        match op {
            Op::ScalarTensorTensor {
                dst,
                a,
                op0,
                scalar: value,
                op1,
                b,
                ..
            }
            | Op::Scan {
                dst,
                a,
                op0,
                scalar: value,
                op1,
                b,
                ..
            } => {
                self.on_floats(&[*op0, *op1])?;
                self.in_line(a, b)?;
                scalar(value, dst, |_| true).and(elementwise(2, &[dst, a, b]))
            }
            Op::ActivateAccumulate {
                dst,
                src,
                scale,
                bias,
                accumulate,
                total,
                ..
            } => {
                ensure!(
                    *accumulate != Accumulate::LoadAdd,
                    "this accumulator cannot be loaded"
                );
                total_of(total.as_ref(), dst).and(self.activation(dst, src, scale, bias))
            }
            Op::TensorScalarReduce {
                dst,
                src,
                op0,
                scalar,
                op1,
                accumulate,
                initial,
                total,
                ..
            } => {
                ensure!(
                    !matches!(accumulate, Accumulate::Idle | Accumulate::Zero),
                    "it must accumulate"
                );
                self.on_floats(&[*op0, *op1])?;
                fp32(scalar, dst)
                    .and(fp32(initial, dst))
                    .and(total_of(total.as_ref(), dst))
                    .and(elementwise(3, &[dst, src]))
            }
            Op::SelectReduce {
                dst,
                predicate,
                src,
                other,
                total,
                ..
            } => {
                ensure!(
                    is_integer(predicate.dtype),
                    "the predicate must be an integer"
                );
                self.in_line(predicate, src)?;
                fp32(other, dst)
                    .and(total_of(total.as_deref(), dst))
                    .and(elementwise(2, &[dst, predicate, src]))
            }
            Op::RangeSelect {
                dst,
                src,
                bound0,
                bound1,
                total,
                ..
            } => {
                self.since_trn2()?;
                fp32(bound0, dst)
                    .and(fp32(bound1, dst))
                    .and(total_of(total.as_deref(), dst))
                    .and(elementwise(2, &[dst, src]))
            }
            Op::Moments { dst, src } | Op::MergeMoments { dst, src } => {
                let (results, group) = if matches!(op, Op::Moments { .. }) {
                    (6, 1)
                } else {
                    (2, 3)
                };
                let fits = dst.elements() == results && src.elements().is_multiple_of(group);
                ensure!(
                    fits,
                    "it takes groups of {group} elements and gives {results}"
                );
                side_by_side(2, &[dst]).and(side_by_side(4, &[dst, src]))
            }
            Op::LocalGather {
                dst,
                src,
                indices,
                run,
            } => {
                ensure!(
                    indices.dtype == Dtype::U16
                        && u32::from(dst.partitions).is_multiple_of(rules::GPSIMD_PARTITIONS),
                    "u16 indices serve 16 rows"
                );
                let whole = run.is_power_of_two()
                    && *run <= 32
                    && dst.elements().is_multiple_of((*run).into());
                ensure!(
                    whole && dst.elements() <= rules::MOST_COUNT.into(),
                    "`dst` must be whole runs of 1, 2, 4, 8, 16 or 32"
                );
                ensure!(
                    dst.elements() <= indices.elements() * 16 * u64::from(*run),
                    "there are too few indices"
                );
                same_type(dst, src)
                    .and(contiguous(src))
                    .and(contiguous(indices))?;
                side_by_side(4, &[dst]).and(side_by_side(1, &[src, indices]))
            }
            Op::Nonzero { dst, src, .. } => {
                ensure!(
                    dst.dtype == Dtype::I32 && dst.elements() == src.elements() + 1,
                    "`dst` is one i32 longer"
                );
                self.since_trn2().and(side_by_side(3, &[dst, src]))
            }
            Op::Random { dst } => elementwise(4, &[dst]),
            Op::Dropout { dst, src, rate } => same_type(dst, src)
                .and(scalar(rate, dst, |dtype| !is_integer(dtype)))
                .and(elementwise(3, &[dst, src])),
            Op::SetSeed { seed } => one_word(seed),
            Op::GetRandomState { dst: state } | Op::SetRandomState { src: state } => {
                let words = u64::from(rules::generator_words(engine));
                ensure!(
                    (state.dtype, state.elements()) == (Dtype::U32, words),
                    "the state is {words} u32"
                );
                side_by_side(1, &[state])
            }
            Op::DynamicCopy {
                dst, src, index, ..
            } => {
                ensure!(
                    *self.0.space(index) == Space::Sbuf,
                    "the index must be in SBUF"
                );
                one_word(index).and(elementwise(4, &[dst, src]))
            }
            _ => Err("the verifier has no rule for this".into()),
        }
    }
}
