//! The instructions of the vector, activation and GPSIMD engines.

use opentrn_isa::layouts::*;
use opentrn_isa::{
    Accumulate, AluOp, Dtype, IndexMiss, LaneReduceAxis, LaneReduceOp, Pattern, PoolFunction, ReduceDims, Reverse,
    Scalar, Tile,
};
use opentrn_num::{Element, FloatOp};

use super::operands::{elements, overlap};
use super::{Decoder, unused};
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;
use crate::memory::{Space, View};
use crate::operation::{Compute, Kernel, Operand, Operation, Ramp, Stage, state};

fn reversals(reverse: Reverse) -> [bool; 2] {
    [matches!(reverse, Reverse::First | Reverse::Both), matches!(reverse, Reverse::Second | Reverse::Both)]
}

fn stages<Op>(ops: [Option<Op>; 2], reverse: Reverse) -> [Option<Stage<Op>>; 2] {
    let ([first, second], [first_reversed, second_reversed]) = (ops, reversals(reverse));
    [first.map(|op| Stage { op, reversed: first_reversed }), second.map(|op| Stage { op, reversed: second_reversed })]
}

fn floats_in_state(offset: u32, len: u16) -> View {
    View::row(Space::State, Element::F32, offset, len)
}

/// Element-wise arithmetic.
impl Decoder<'_> {
    /// `(inputs[0] ops[0] inputs[1]) ops[1] inputs[2]`
    fn chain(
        &self,
        ops: [AluOp; 2],
        reverse: Reverse,
        bitwise: bool,
        dst: &View,
        inputs: &[Operand],
    ) -> Result<Kernel> {
        let swaps_bypass = ops.iter().zip(reversals(reverse)).any(|(&op, reversed)| op == AluOp::Bypass && reversed);
        self.relies.on_if(swaps_bypass, Rule::RareAluOp);
        if !bitwise && !ops.iter().any(|op| op.is_integer()) {
            self.rounds_to(dst.element);
            return Ok(Kernel::Floats(stages([self.float_op(ops[0])?, self.float_op(ops[1])?], reverse)));
        }
        let element = |n: usize| inputs.get(n).and_then(Operand::view).map_or(dst.element, |view| view.element);
        let types = [element(0), element(1), element(2), dst.element];
        let ops = [self.lane_op(ops[0], bitwise, &types)?, self.lane_op(ops[1], bitwise, &types)?];
        Ok(Kernel::Integers(stages(ops, reverse)))
    }

    fn two_tiles(&self, op: &TensorTensor) -> Result<(View, [View; 2])> {
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        let sources =
            [self.view(&op.src0, op.src0_type, op.partitions)?, self.view(&op.src1, op.src1_type, op.partitions)?];
        self.same_length(&dst, &sources)?;
        Ok((dst, sources))
    }

    fn one_tile<const N: usize>(
        &self,
        dst: (&Tile<N>, Dtype),
        src: (&Tile<N>, Dtype),
        partitions: u8,
    ) -> Result<[View; 2]> {
        let (dst, src) = (self.view(dst.0, dst.1, partitions)?, self.view(src.0, src.1, partitions)?);
        self.same_length(&dst, &[src])?;
        Ok([dst, src])
    }

    pub(super) fn tensor_tensor(&self, op: &TensorTensor, bitwise: bool) -> Result<Compute> {
        let (dst, sources) = self.two_tiles(op)?;
        let inputs = sources.map(Operand::View);
        Ok(self.compute(
            self.chain([op.op, AluOp::Bypass], Reverse::None, bitwise, &dst, &inputs)?,
            op.partitions,
            dst,
            &inputs,
        ))
    }

    pub(super) fn tensor_scalar(&self, op: &TensorScalar, bitwise: bool) -> Result<Compute> {
        unused!(op, accumulate);
        let [dst, src] = self.one_tile((&op.dst, op.dst_type), (&op.src, op.src_type), op.partitions)?;
        let integer = op.op0.is_integer() || op.op1.is_integer();
        self.relies.on_if(integer, Rule::IntegerScalar);
        let dtype = if bitwise || integer { op.src_type } else { Dtype::F32 };
        let scalar = |alu, scalar| {
            if alu == AluOp::Bypass { Ok(Operand::NONE) } else { self.scalar(scalar, dtype, op.partitions) }
        };
        let inputs = [Operand::View(src), scalar(op.op0, op.scalar0)?, scalar(op.op1, op.scalar1)?];
        Ok(self.compute(self.chain([op.op0, op.op1], op.reverse, bitwise, &dst, &inputs)?, op.partitions, dst, &inputs))
    }

    pub(super) fn scalar_tensor_tensor(&self, op: &ScalarTensorTensor, bitwise: bool) -> Result<Compute> {
        unused!(op, accumulate);
        let [dst, src0] = self.one_tile((&op.dst, op.dst_type), (&op.src0, op.src0_type), op.partitions)?;
        let src1 = self.view(&op.src1, op.src1_type, op.partitions)?;
        self.same_length(&dst, &[src1])?;
        let inputs = [Operand::View(src0), self.scalar(op.scalar, op.scalar_type, op.partitions)?, Operand::View(src1)];
        Ok(self.compute(self.chain([op.op0, op.op1], op.reverse, bitwise, &dst, &inputs)?, op.partitions, dst, &inputs))
    }

    pub(super) fn address_arithmetic(&self, op: &AddressArithmetic) -> Result<Compute> {
        let [dst, src] = self.one_tile((&op.dst, op.dst_type), (&op.src, op.src_type), op.partitions)?;
        ensure!(!src.element.is_float() && !dst.element.is_float(), Illegal, "addresses are integers");
        let scalar0 = self.scalar(op.scalar0, op.scalar0_type, op.partitions)?;
        let inputs = [Operand::View(src), scalar0, self.scalar(op.scalar1, op.scalar1_type, op.partitions)?];
        let ops = [self.integer_op(op.op0, src.element, 64)?, self.integer_op(op.op1, src.element, 64)?];
        Ok(self.compute(Kernel::Integers(stages(ops, op.reverse)), op.partitions, dst, &inputs))
    }

    pub(super) fn activate(&self, op: &Activate) -> Result<Compute> {
        let [dst, src] = self.one_tile((&op.dst, op.dst_type), (&op.src, op.src_type), op.partitions)?;
        ensure!(op.accumulate != Accumulate::LoadAdd, Unsupported, "loading the activation accumulator");
        self.rounds_to(dst.element);
        let bias_type =
            if matches!(op.bias, Scalar::Immediate(_) | Scalar::ValueIn(_)) { Dtype::F32 } else { op.bias_type };
        let inputs = [
            Operand::View(src),
            self.scalar(op.scale, Dtype::F32, op.partitions)?,
            self.scalar(op.bias, bias_type, op.partitions)?,
            self.scalar(op.parameter, Dtype::F32, op.partitions)?,
        ];
        let reset = matches!(op.accumulate, Accumulate::Zero | Accumulate::ZeroAdd);
        let accumulate = matches!(op.accumulate, Accumulate::Add | Accumulate::ZeroAdd);
        Ok(self.compute(Kernel::Activate { function: op.function, reset, accumulate }, op.partitions, dst, &inputs))
    }

    pub(super) fn read_accumulator(&self, op: &ReadAccumulator) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        check_count(op.count, &dst)?;
        self.rounds_to(dst.element);
        let negate = op.negate.then_some(Stage { op: FloatOp::Multiply, reversed: false });
        let inputs = [Operand::View(floats_in_state(state::ACCUMULATOR, 1)), Operand::float(-1.0)];
        Ok(self.compute(Kernel::Floats([negate, None]), op.partitions, dst, &inputs))
    }
}

fn check_count(count: u32, dst: &View) -> Result {
    ensure!(
        count == 0 || count == dst.len,
        Illegal,
        "`count` is {count}, but the destination has {} elements",
        dst.len
    );
    Ok(())
}

/// Copies, fills and selections.
impl Decoder<'_> {
    fn plain_unary(&self, op: &Unary) -> Result<[View; 2]> {
        unused!(op, op, dims, negate, masked);
        self.one_tile((&op.dst, op.dst_type), (&op.src, op.src_type), op.partitions)
    }

    /// The two as bits, which need the same width.
    fn raw_pair(&self, [dst, src]: [View; 2]) -> Result<[View; 2]> {
        ensure!(dst.element.bytes() == src.element.bytes(), Illegal, "this instruction moves bits and cannot convert");
        Ok([dst.raw(), src.raw()])
    }

    pub(super) fn copy(&self, op: &Unary) -> Result<Compute> {
        let [dst, src] = self.raw_pair(self.plain_unary(op)?)?;
        let kernel = if overlap(&dst, &src) { Kernel::Integers([None; 2]) } else { Kernel::Move };
        Ok(self.compute(kernel, op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn cast(&self, op: &Unary) -> Result<Compute> {
        let [dst, src] = self.plain_unary(op)?;
        self.rounds_to(dst.element);
        Ok(self.compute(Kernel::Floats([None; 2]), op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn reciprocal(&self, op: &Unary) -> Result<Compute> {
        let [dst, src] = self.plain_unary(op)?;
        self.rounds_to(dst.element);
        let kernel = Kernel::Floats([Some(Stage { op: FloatOp::Divide, reversed: true }), None]);
        Ok(self.compute(kernel, op.partitions, dst, &[Operand::View(src), Operand::float(1.0)]))
    }

    pub(super) fn memset(&self, op: &Fill) -> Result<Compute> {
        unused!(op, parallel);
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        check_count(op.count, &dst)?;
        let value = self.scalar(Scalar::Immediate(op.value), op.dtype, op.partitions)?;
        Ok(self.compute(Kernel::Integers([None; 2]), op.partitions, dst.raw(), &[value]))
    }

    /// The kernel rewrites the elements that it keeps, which would undo an earlier write to the same place.
    fn merges_into(&self, dst: &View) -> Result {
        ensure!(
            dst.stream(0..1).is_disjoint(),
            Unsupported,
            "a partial write to a destination that may repeat elements"
        );
        Ok(())
    }

    fn select(&self, when: bool, partitions: u8, dst: View, predicate: View, value: Operand) -> Result<Compute> {
        ensure!(!predicate.element.is_float(), Illegal, "a predicate is an integer");
        self.merges_into(&dst)?;
        Ok(self.compute(Kernel::Select { when }, partitions, dst.raw(), &[Operand::View(predicate), value]))
    }

    pub(super) fn copy_predicated(&self, op: &TensorTensor) -> Result<Compute> {
        unused!(op, op);
        let (dst, [predicate, src]) = self.two_tiles(op)?;
        let [dst, src] = self.raw_pair([dst, src])?;
        self.select(true, op.partitions, dst, predicate, Operand::View(src))
    }

    pub(super) fn fill_predicated(&self, op: &PredicatedFill) -> Result<Compute> {
        let [dst, predicate] =
            self.one_tile((&op.dst, op.dst_type), (&op.predicate, op.predicate_type), op.partitions)?;
        ensure!(op.value_type == op.dst_type, Illegal, "this instruction moves bits and cannot convert");
        self.select(op.reverse, op.partitions, dst, predicate, self.scalar(op.value, op.value_type, op.partitions)?)
    }

    fn ramp(&self, base: i32, partition_step: i32, pattern: Pattern<4>, dst: &View) -> Result<Ramp> {
        let len = elements(&pattern);
        ensure!(len == u64::from(dst.len), Illegal, "`ramp` has {len} elements and the destination {}", dst.len);
        Ok(Ramp { base, partition_step, pattern })
    }

    pub(super) fn iota(&self, op: &Iota) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dtype, op.partitions)?;
        Ok(self.compute(Kernel::Iota(self.ramp(op.base, op.partition_step, op.ramp, &dst)?), op.partitions, dst, &[]))
    }

    pub(super) fn affine_select(&self, op: &AffineSelect) -> Result<Compute> {
        let [dst, src] = self.one_tile((&op.dst, op.dst_type), (&op.src, op.src_type), op.partitions)?;
        self.rounds_to(dst.element);
        let kernel = Kernel::AffineSelect(self.ramp(op.base, op.partition_step, op.ramp, &dst)?, op.test);
        let inputs = [Operand::View(src), Operand::Constant(self.register(op.fill)?.into())];
        Ok(self.compute(kernel, op.partitions, dst, &inputs))
    }

    pub(super) fn load_gather_table(&self, op: &LoadTable) -> Result<Compute> {
        let src = self.view(&op.src, op.dtype, op.partitions)?;
        let fits = src.len <= state::GATHER_ENTRIES.into() && op.mask < state::GATHER_ENTRIES.into();
        ensure!(
            fits && src.element.bytes() <= 4,
            Illegal,
            "the table has {} entries of 32 bits",
            state::GATHER_ENTRIES
        );
        let dst = View::row(Space::State, Element::U32, state::GATHER_TABLE, 2 + src.len as u16);
        let inputs =
            [Operand::Constant(op.first_index.into()), Operand::Constant(op.mask.into()), Operand::View(src.raw())];
        Ok(self.compute(Kernel::ConcatenateIntegers, op.partitions, dst, &inputs))
    }

    pub(super) fn gather(&self, op: &Gather) -> Result<Compute> {
        let [dst, indices] = self.one_tile((&op.dst, op.dst_type), (&op.indices, op.index_type), op.partitions)?;
        ensure!(!indices.element.is_float(), Illegal, "an index is an integer");
        let keep_on_miss = op.on_miss == IndexMiss::Skip;
        if keep_on_miss {
            self.merges_into(&dst)?;
        }
        let table = View::row(Space::State, Element::U32, state::GATHER_TABLE, 2 + state::GATHER_ENTRIES);
        let inputs = [Operand::View(indices), Operand::View(table), Operand::Constant(op.value.0.into())];
        Ok(self.compute(Kernel::Gather { keep_on_miss }, op.partitions, dst.raw(), &inputs))
    }

    pub(super) fn load_selectors(&self, op: &LoadBytes) -> Result<Operation> {
        unused!(op, offset, pointer_select);
        Ok(Operation::LoadSelectors(op.bytes))
    }

    pub(super) fn shuffle(&self, op: &Unary) -> Result<Compute> {
        let [dst, src] = self.raw_pair(self.plain_unary(op)?)?;
        ensure!(op.partitions.is_multiple_of(32), Illegal, "a shuffle takes whole groups of 32 partitions");
        Ok(self.compute(Kernel::Shuffle, op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn transpose(&self, op: &Unary) -> Result<Compute> {
        unused!(op, op, dims, negate);
        let views = [self.view(&op.dst, op.dst_type, op.partitions)?, self.view(&op.src, op.src_type, op.partitions)?];
        let [dst, src] = self.raw_pair(views)?;
        let blocks = op.partitions.is_multiple_of(32) && src.len.is_multiple_of(32);
        ensure!(blocks, Illegal, "a transpose takes whole blocks of 32 partitions by 32 elements");
        ensure!(dst.len <= src.len, Illegal, "the destination has {} elements and the source {}", dst.len, src.len);
        Ok(self.compute(Kernel::Transpose { masked: op.masked }, op.partitions, dst, &[Operand::View(src)]))
    }
}

/// Reductions and searches.
impl Decoder<'_> {
    fn groups(&self, dst: &View, src: &View, dims: ReduceDims) -> Result {
        ensure!(dims != ReduceDims::Unused, Illegal, "`dims` must say which loops are reduced");
        let kept: u32 = src.loops[dims as usize - 1..].iter().map(|&(count, _)| u32::from(count)).product();
        ensure!(kept == dst.len, Illegal, "the reduction gives {kept} elements, but the destination has {}", dst.len);
        Ok(())
    }

    pub(super) fn reduce(&self, op: &Unary, bitwise: bool) -> Result<Compute> {
        unused!(op, masked);
        let (dst, src) =
            (self.view(&op.dst, op.dst_type, op.partitions)?, self.view(&op.src, op.src_type, op.partitions)?);
        self.groups(&dst, &src, op.dims)?;
        let kernel = if bitwise || op.op.is_integer() {
            unused!(op, negate);
            self.lane_op(op.op, bitwise, &[src.element, dst.element])?.map(Kernel::ReduceIntegers)
        } else {
            self.rounds_to(dst.element);
            self.float_op(op.op)?.map(|alu| Kernel::ReduceFloats { op: alu, scale: if op.negate { -1.0 } else { 1.0 } })
        };
        let kernel = kernel.ok_or_else(|| error!(Unsupported, "a reduction by `bypass`"))?;
        Ok(self.compute(kernel, op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn pool(&self, op: &Pool) -> Result<Compute> {
        let (dst, src) =
            (self.view(&op.dst, op.dst_type, op.partitions)?, self.view(&op.src, op.src_type, op.partitions)?);
        self.groups(&dst, &src, op.dims)?;
        self.rounds_to(dst.element);
        let kernel = match op.function {
            PoolFunction::Max => Kernel::ReduceFloats { op: FloatOp::Max, scale: 1.0 },
            PoolFunction::Average => Kernel::ReduceFloats { op: FloatOp::Add, scale: op.scale.float() },
            PoolFunction::None => return Err(error!(Illegal, "`function` must be max or average")),
        };
        Ok(self.compute(kernel, op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn lane_reduce(&self, op: &LaneReduce, bitwise: bool) -> Result<Compute> {
        let (dst, src) = (self.view(&op.dst, op.dst_type, 1)?, self.view(&op.src, op.src_type, op.partitions)?);
        let kept = if op.axis == LaneReduceAxis::All { 1 } else { src.len };
        ensure!(kept == dst.len, Illegal, "the reduction gives {kept} elements, but the destination has {}", dst.len);
        let bits = |alu| Ok(self.lane_op(alu, true, &[src.element, dst.element])?.map(Kernel::LaneReduceIntegers));
        let floats = |alu, scale| {
            self.rounds_to(dst.element);
            Ok(Some(Kernel::LaneReduceFloats { op: alu, scale }))
        };
        let kernel: Result<_> = match (op.op, bitwise) {
            (LaneReduceOp::Add, false) => floats(FloatOp::Add, 1.0),
            (LaneReduceOp::Average, false) => floats(FloatOp::Add, op.scale.float()),
            (LaneReduceOp::Max, false) => floats(FloatOp::Max, 1.0),
            (LaneReduceOp::Or, true) => bits(AluOp::Or),
            (LaneReduceOp::And, true) => bits(AluOp::And),
            (LaneReduceOp::Xor, true) => bits(AluOp::Xor),
            _ => Ok(None),
        };
        let kernel = kernel?.ok_or_else(|| error!(Illegal, "`{}` belongs to the other lane reduction", op.op))?;
        Ok(self.compute(kernel, op.partitions, dst, &[Operand::View(src)]))
    }

    fn top8(&self, op: &Statistics) -> Result<[View; 2]> {
        unused!(op, even_count, odd_count);
        let (dst, src) =
            (self.view(&op.dst, op.dst_type, op.partitions)?, self.view(&op.src, op.src_type, op.partitions)?);
        ensure!(dst.len == 8 && src.len >= 8, Illegal, "this instruction takes at least 8 elements and gives 8");
        Ok([dst, src])
    }

    pub(super) fn max8(&self, op: &Statistics) -> Result<Compute> {
        let [dst, src] = self.top8(op)?;
        self.rounds_to(dst.element);
        Ok(self.compute(Kernel::Max8, op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn load_match_values(&self, op: &LoadState) -> Result<Compute> {
        unused!(op, mean, count);
        let (dst, src) = (floats_in_state(state::MATCH_VALUES, 8), self.view(&op.src, op.dtype, op.partitions)?);
        self.same_length(&dst, &[src])?;
        Ok(self.compute(Kernel::ConcatenateFloats, op.partitions, dst, &[Operand::View(src)]))
    }

    pub(super) fn find_index8(&self, op: &Statistics) -> Result<Compute> {
        let [dst, src] = self.top8(op)?;
        ensure!(matches!(dst.element, Element::U16 | Element::U32), Illegal, "indices are u16 or u32");
        let inputs = [src, floats_in_state(state::MATCH_VALUES, 8)].map(Operand::View);
        Ok(self.compute(Kernel::FindIndex8, op.partitions, dst, &inputs))
    }

    pub(super) fn match_replace8(&self, op: &MatchReplace) -> Result<Compute> {
        let [dst, src] = self.one_tile((&op.dst, op.dst_type), (&op.src, op.src_type), op.partitions)?;
        self.rounds_to(dst.element);
        let [src, values] = [src, floats_in_state(state::MATCH_VALUES, 8)].map(Operand::View);
        Ok(self.compute(Kernel::MatchReplace8, op.partitions, dst, &[src, values, Operand::float(op.value.float())]))
    }
}

/// The backward pass of batch normalisation.
impl Decoder<'_> {
    pub(super) fn gradient_sums(&self, op: &GradientSums) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        ensure!(dst.len == 3, Illegal, "the destination takes 3 sums, not {}", dst.len);
        let (x, dy) =
            (self.view(&op.src0, op.src0_type, op.partitions)?, self.view(&op.src1, op.src1_type, op.partitions)?);
        self.same_length(&x, &[dy])?;
        let column = |address| self.column(address, op.scalar_type, op.partitions);
        let inputs = [Operand::View(x), Operand::View(dy), column(op.scalar0)?, column(op.scalar1)?];
        Ok(self.compute(Kernel::GradientSums, op.partitions, dst, &inputs))
    }

    pub(super) fn batch_norm_load(&self, op: &LoadState) -> Result<Compute> {
        let src = self.view(&op.src, op.dtype, op.partitions)?;
        ensure!(src.len == 3, Illegal, "the source holds 3 coefficients, not {}", src.len);
        let inputs =
            [Operand::View(src), self.scalar(op.mean, Dtype::F32, op.partitions)?, Operand::float(op.count.float())];
        Ok(self.compute(Kernel::ConcatenateFloats, op.partitions, floats_in_state(state::BATCH_NORM, 5), &inputs))
    }

    pub(super) fn batch_norm_backward(&self, op: &TensorTensor) -> Result<Compute> {
        unused!(op, op);
        let (dst, [x, dy]) = self.two_tiles(op)?;
        let inputs = [x, dy, floats_in_state(state::BATCH_NORM, 5)].map(Operand::View);
        Ok(self.compute(Kernel::BatchNormBackward, op.partitions, dst, &inputs))
    }
}
