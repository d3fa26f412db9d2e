//! The tensor engine's instructions.

use opentrn_isa::{Dtype, Fp32Part, Generation, Instruction, Op, layouts};
use opentrn_num::{Element, FloatOp};

use super::{Decoder, unused};
use crate::error::{Result, ensure};
use crate::evidence::Rule;
use crate::memory::{Space, View};
use crate::operation::{ArrayTile, Kernel, LoadWeights, Matmul, Operand, Operation, Product, Stage};

/// The rows or columns that a mask of 32-wide groups and a count select.
fn band(groups: u8, count: u8, what: &str) -> Result<std::ops::Range<usize>> {
    ensure!(matches!(groups, 1 | 2 | 4 | 8 | 3 | 12 | 15), Illegal, "the mask of {what} groups is {groups:#x}");
    let (first, most) = (32 * groups.trailing_zeros() as usize, 32 * groups.count_ones() as usize);
    ensure!((1..=most).contains(&count.into()), Illegal, "{count} {what}s do not fit in groups {groups:#x}");
    Ok(first..first + usize::from(count))
}

impl Decoder<'_> {
    fn part(&self, part: Fp32Part, element: Element) -> Result<Option<FloatOp>> {
        let supported = element.is_float() || element == Element::U8;
        ensure!(supported, Unsupported, "a matmul of {element:?}");
        let op = match part {
            Fp32Part::None | Fp32Part::Whole => return Ok(None),
            Fp32Part::Low => FloatOp::LowPart,
            Fp32Part::High => FloatOp::HighPart,
        };
        ensure!(matches!(element, Element::F32 | Element::F32R), Illegal, "only fp32 has a {part} part");
        self.relies.on(Rule::Fp32Split);
        Ok(Some(op))
    }

    pub(super) fn load_weights(&self, op: &layouts::LoadWeights) -> Result<Operation> {
        unused!(op, perf, quant_offset);
        let rows = band(op.row_groups, op.rows, "row")?;
        let tile = ArrayTile { rows, columns: band(op.column_groups, op.columns, "column")? };
        let mut src = self.view(&op.src, op.dtype, op.rows)?;
        ensure!(src.space == Space::Sbuf, Illegal, "weights come from SBUF");
        ensure!(src.len == u32::from(op.columns), Illegal, "`src` has {} elements for {} columns", src.len, op.columns);
        // The last column is loaded first, so the columns in order are the pattern walked backwards.
        for (count, step) in src.loops.iter_mut().filter(|_| !op.forward) {
            let span = (i32::from(*count) - 1) * i32::from(*step) * src.element.bytes() as i32;
            ensure!(*step != i16::MIN || *count == 1, Unsupported, "weights with a step of {step}");
            (src.offset, *step) = (src.offset.wrapping_add_signed(span), step.wrapping_neg());
        }
        let (element, transpose) = (src.element, op.transpose || op.transpose_flag);
        let trn3_form = op.forward || op.transpose_flag || op.background;
        ensure!(!trn3_form || self.chip.generation >= Generation::Trn3, Illegal, "these load flags need trn3");
        let compute = if transpose {
            ensure!(self.chip.transpose_mode, Illegal, "{} has no transpose mode", self.chip.name);
            ensure!(element.bytes() <= 4, Illegal, "the array holds at most 32 bits");
            let dst = View::row(Space::Weights, Element::U32, 0, op.columns.into());
            self.compute(Kernel::Integers([None; 2]), op.rows, dst, &[Operand::View(src.raw())])
        } else {
            let stage = self.part(op.part, element)?.map(|op| Stage { op, reversed: false });
            let dst = View::row(Space::Weights, Element::F32, 0, op.columns.into());
            self.compute(Kernel::Floats([stage, None]), op.rows, dst, &[Operand::View(src)])
        };
        Ok(Operation::LoadWeights(LoadWeights { compute, tile, element, transpose }))
    }

    pub(super) fn matmul(&self, op: &layouts::Matmul) -> Result<Operation> {
        unused!(op, perf, quant_offset);
        let rows = band(op.row_groups, op.rows, "row")?;
        let tile = ArrayTile { rows, columns: band(op.column_groups, op.columns, "column")? };
        let src = self.view(&op.src, op.dtype, op.rows)?;
        ensure!(src.space == Space::Sbuf, Illegal, "a matmul reads SBUF");
        let destination = |dtype| {
            let dst = self.view(&op.dst, dtype, op.columns)?;
            ensure!(dst.space == Space::Psum, Illegal, "a matmul writes PSUM");
            self.same_length(&dst, &[src])?;
            ensure!(dst.stream(0..1).is_disjoint(), Unsupported, "a matmul whose destination may repeat elements");
            Ok(dst)
        };
        let sum_type = match op.dst_type {
            Dtype::Bf16 => Dtype::Bf16,
            _ if src.element.is_float() => Dtype::F32,
            _ => Dtype::U32,
        };
        let known_type = [Dtype::Invalid, sum_type, op.dtype].contains(&op.dst_type);
        ensure!(known_type, Unsupported, "matmul results of type `{}`", op.dst_type);
        let trn3_form = op.dst_type != Dtype::Invalid || op.add_flag || op.transpose_flag;
        ensure!(!trn3_form || self.chip.generation >= Generation::Trn3, Illegal, "these matmul flags need trn3");
        let fresh_banks = if op.begin { 1 << op.zero_banks as usize } else { 0 };
        self.relies.on(Rule::SummationOrder);
        self.relies.on_if(fresh_banks > 1 || op.begin_adding || sum_type == Dtype::Bf16, Rule::RareAccumulation);
        self.relies.on_if(op.add_flag, Rule::AddFlag);
        self.relies.on_if(tile.columns.start > 0, Rule::ArrayTiling);
        let part = if src.element.is_float() { self.part(op.part, src.element)? } else { None };
        let product = Product { depth: op.rows.into(), part, fresh_banks, always_add: op.begin_adding };
        Ok(Operation::Matmul(Matmul { product, src, sums: destination(sum_type), moved: destination(op.dtype), tile }))
    }
}

/// Turns each fp32 pair (load low, matmul, load high, matmul) into one load and one matmul of whole values.
///
/// On Trainium3 an fp32 product was measured to be one pass with exact products. The first two instructions become
/// `nop`s that keep their waits. Returns whether any pair was found.
pub(super) fn fuse_fp32_pairs(stream: &mut [Instruction]) -> bool {
    let work: Vec<_> = (0..stream.len()).filter(|&n| !matches!(stream[n].op, Op::Semaphores(_))).collect();
    let mut fused = false;
    for (position, &[a, b, c, d]) in work.array_windows().enumerate() {
        let (Op::LoadWeights(low), Op::Matmul(first), Op::LoadWeights(high), Op::Matmul(second)) =
            (stream[a].op, stream[b].op, stream[c].op, stream[d].op)
        else {
            continue;
        };
        let one_product = (low.part, high.part) == (Fp32Part::Low, Fp32Part::High)
            && !(low.transpose || low.transpose_flag || second.begin_adding)
            && layouts::LoadWeights { part: high.part, bus: high.bus, ..low } == high
            && layouts::Matmul { begin: false, end: second.end, add_flag: second.add_flag, bus: second.bus, ..first }
                == second;
        // A signal from the first half would let another engine act between the halves.
        let signals = |instruction: &Instruction| match instruction.op {
            Op::Semaphores(more) if more.update2 != Default::default() => true,
            _ => instruction.update != Default::default(),
        };
        let next_load = work[position + 4..].iter().find_map(|&n| match stream[n].op {
            Op::LoadWeights(next) => {
                Some(next.row_groups & high.row_groups != 0 && next.column_groups & high.column_groups != 0)
            }
            Op::Matmul(_) | Op::Branch(_) => Some(false),
            _ => None,
        });
        if one_product && next_load != Some(false) && !stream[a..d].iter().any(signals) {
            (stream[a].op, stream[b].op) = (Op::Nop(Default::default()), Op::Nop(Default::default()));
            stream[c].op = Op::LoadWeights(layouts::LoadWeights { part: Fp32Part::Whole, ..high });
            stream[d].op = Op::Matmul(layouts::Matmul { begin: first.begin, ..second });
            fused = true;
        }
    }
    fused
}
