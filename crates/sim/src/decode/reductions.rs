//! Reductions and searches.

use opentrn_isa::layouts::{Fill, LaneReduce, LoadState, MatchReplace, Pool, Statistics, Unary};
use opentrn_isa::{AluOp, LaneReduceAxis, LaneReduceOp, PoolFunction, ReduceDims};
use opentrn_num::{Element, FloatOp};

use super::operands::{check_count, floats_in_state};
use super::{Decoder, unused};
use crate::error::{Result, ensure, error};
use crate::memory::{Space, View};
use crate::operation::{AcrossRows, AlongRows, Computation, Compute, Operand, state};

fn match_positions() -> View {
    View::row(Space::State, Element::U32, state::MATCH_POSITIONS, 8)
}

impl Decoder<'_> {
    fn groups(&self, dst: &View, src: &View, dims: ReduceDims) -> Result {
        ensure!(
            dims != ReduceDims::Unused,
            Illegal,
            "`dims` must say which loops are reduced"
        );
        let kept: u32 = src.loops[dims as usize - 1..]
            .iter()
            .map(|&(count, _)| u32::from(count))
            .product();
        ensure!(
            kept == dst.len,
            Illegal,
            "the reduction gives {kept} elements, but the destination has {}",
            dst.len
        );
        Ok(())
    }

    pub(super) fn reduce(&self, op: &Unary, bitwise: bool) -> Result<Compute> {
        unused!(op, masked);
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        let src = self.view(&op.src, op.src_type, op.partitions)?;
        self.groups(&dst, &src, op.dims)?;
        let computation = if bitwise || op.op.is_integer() {
            unused!(op, negate);
            self.lane_op(op.op, bitwise, &[src.element, dst.element])?
                .map(Computation::ReduceIntegers)
        } else {
            self.rounds_to(dst.element);
            self.float_op(op.op)?.map(|alu| Computation::ReduceFloats {
                op: alu,
                scale: if op.negate { -1.0 } else { 1.0 },
            })
        };
        let computation =
            computation.ok_or_else(|| error!(Unsupported, "a reduction by `bypass`"))?;
        Ok(self.compute(computation, op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn cumulative(&self, op: &Unary, bitwise: bool) -> Result<Compute> {
        unused!(op, negate, masked);
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        ensure!(
            op.dims != ReduceDims::Unused,
            Illegal,
            "`dims` must say along which loops the totals run"
        );
        ensure!(
            !matches!(op.op, AluOp::Divide | AluOp::Pow | AluOp::Mod),
            Illegal,
            "no total runs by `{}`",
            op.op
        );
        let group = src.loops[..op.dims as usize - 1]
            .iter()
            .map(|&(count, _)| usize::from(count))
            .product();
        let computation = if bitwise || op.op.is_integer() {
            self.lane_op(op.op, bitwise, &[src.element, dst.element])?
                .map(|op| AlongRows::RunningIntegers { op, group })
        } else {
            self.rounds_to(dst.element);
            self.float_op(op.op)?
                .map(|op| AlongRows::RunningFloats { op, group })
        };
        let computation =
            computation.ok_or_else(|| error!(Unsupported, "a reduction by `bypass`"))?;
        Ok(self.compute(
            Computation::Along(computation),
            op.partitions,
            dst,
            &[Operand::View(src)],
        ))
    }

    pub(super) fn pool(&self, op: &Pool) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        let src = self.view(&op.src, op.src_type, op.partitions)?;
        self.groups(&dst, &src, op.dims)?;
        self.rounds_to(dst.element);
        let computation = match op.function {
            PoolFunction::Max => Computation::ReduceFloats {
                op: FloatOp::Max,
                scale: 1.0,
            },
            PoolFunction::Average => Computation::ReduceFloats {
                op: FloatOp::Add,
                scale: op.scale.float(),
            },
            PoolFunction::None => return Err(error!(Illegal, "`function` must be max or average")),
        };
        Ok(self.compute(computation, op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn lane_reduce(&self, op: &LaneReduce, bitwise: bool) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dst_type, 1)?;
        let src = self.view(&op.src, op.src_type, op.partitions)?;
        let kept = if op.axis == LaneReduceAxis::All {
            1
        } else {
            src.len
        };
        ensure!(
            kept == dst.len,
            Illegal,
            "the reduction gives {kept} elements, but the destination has {}",
            dst.len
        );
        let bits = |alu| {
            Ok(self
                .lane_op(alu, true, &[src.element, dst.element])?
                .map(|op| Computation::Across(AcrossRows::LaneReduceIntegers(op))))
        };
        let floats = |alu, scale| {
            self.rounds_to(dst.element);
            Ok(Some(Computation::Across(AcrossRows::LaneReduceFloats {
                op: alu,
                scale,
            })))
        };
        let computation: Result<_> = match (op.op, bitwise) {
            (LaneReduceOp::Add, false) => floats(FloatOp::Add, 1.0),
            (LaneReduceOp::Average, false) => floats(FloatOp::Add, op.scale.float()),
            (LaneReduceOp::Max, false) => floats(FloatOp::Max, 1.0),
            (LaneReduceOp::Or, true) => bits(AluOp::Or),
            (LaneReduceOp::And, true) => bits(AluOp::And),
            (LaneReduceOp::Xor, true) => bits(AluOp::Xor),
            _ => Ok(None),
        };
        let computation = computation?
            .ok_or_else(|| error!(Illegal, "`{}` belongs to the other lane reduction", op.op))?;
        Ok(self.compute(computation, op.partitions, dst, &[Operand::View(src)]))
    }

    fn top8(&self, op: &Statistics) -> Result<[View; 2]> {
        unused!(op, even_count, odd_count);
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        let src = self.view(&op.src, op.src_type, op.partitions)?;
        ensure!(
            dst.len == 8 && src.len >= 8,
            Illegal,
            "this instruction takes at least 8 elements and gives 8"
        );
        Ok([dst, src])
    }

    pub(super) fn max8(&self, op: &Statistics) -> Result<Compute> {
        let [dst, src] = self.top8(op)?;
        self.rounds_to(dst.element);
        Ok(self.compute(Computation::Max8, op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn load_match_values(&self, op: &LoadState) -> Result<Compute> {
        unused!(op, mean, count);
        let dst = floats_in_state(state::MATCH_VALUES, 8);
        let src = self.view(&op.src, op.dtype, op.partitions)?;
        self.same_length(&dst, &[src])?;
        Ok(self.compute(
            Computation::ConcatenateFloats,
            op.partitions,
            dst,
            &[Operand::View(src)],
        ))
    }

    pub(super) fn find_index8(&self, op: &Statistics) -> Result<Compute> {
        let [dst, src] = self.top8(op)?;
        ensure!(
            matches!(dst.element, Element::U16 | Element::U32),
            Illegal,
            "indices are u16 or u32"
        );
        let inputs = [src, floats_in_state(state::MATCH_VALUES, 8)].map(Operand::View);
        Ok(self.compute(Computation::FindIndex8, op.partitions, dst, &inputs))
    }

    pub(super) fn match_replace8(&self, op: &MatchReplace) -> Result<Compute> {
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        self.rounds_to(dst.element);
        let [src, values] = [src, floats_in_state(state::MATCH_VALUES, 8)].map(Operand::View);
        if self.reads_indices {
            self.first_compute(self.compute(
                Computation::FindIndex8,
                op.partitions,
                match_positions(),
                &[src, values],
            ));
        }
        Ok(self.compute(
            Computation::MatchReplace8,
            op.partitions,
            dst,
            &[src, values, Operand::float(op.value.float())],
        ))
    }

    pub(super) fn read_indices(&self, op: &Fill) -> Result<Compute> {
        unused!(op, value, parallel);
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        check_count(op.count, &dst)?;
        ensure!(
            matches!(dst.element, Element::U16 | Element::U32),
            Illegal,
            "indices are u16 or u32"
        );
        self.same_length(&dst, &[match_positions()])?;
        Ok(self.compute(
            Computation::Integers([None; 2]),
            op.partitions,
            dst,
            &[Operand::View(match_positions())],
        ))
    }
}
