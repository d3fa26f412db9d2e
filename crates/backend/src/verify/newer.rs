//! The rules of the instructions that came with trn2 and trn3, and of arithmetic in registers.

use opentrn_isa::{Generation, rules};

use super::Checked;
use super::operations::{Rules, contiguous, elementwise, is_integer, scalar, side_by_side};
use crate::ir::*;

/// The partitions that share a scale.
const GROUP: u32 = 8;

/// The first chip that has the operation, if its rule is here.
pub(super) fn since(op: &Op) -> Option<Generation> {
    use Op::*;
    match op {
        RegisterAlu { .. } | Sort { .. } => Some(Generation::Trn1),
        TopK { .. } | SequenceBounds { .. } => Some(Generation::Trn2),
        Activate2 { .. } | Exponential { .. } | RandomRange { .. } => Some(Generation::Trn3),
        QuantizeMx { .. } | ListedCopy { .. } => Some(Generation::Trn3),
        Matmul { scales, .. } if !scales.is_empty() => Some(Generation::Trn3),
        _ => None,
    }
}

/// Whether the view holds an operation's scales, which do not start at a quadrant.
pub(super) fn is_scales(op: &Op, view: ViewRef) -> bool {
    let is_microscaled = matches!(op, Op::QuantizeMx { .. } | Op::Matmul { .. });
    view.dtype == Dtype::U8 && is_microscaled && since(op).is_some()
}

fn columns(scalars: [&Scalar; 2], total: Option<&View>, dst: &View) -> Checked {
    let is_column = |total: &View| (total.partitions, total.elements()) == (dst.partitions, 1);
    ensure!(
        total.is_none_or(is_column),
        "`total` has one element in each partition"
    );
    (scalars.iter()).try_for_each(|value| scalar(value, dst, |dtype| dtype == Dtype::F32))
}

impl Rules<'_> {
    /// Gives a view with one element for each four values of `data`.
    fn microscaled(&self, data: &View, scales: ViewRef) -> Result<View, String> {
        let count = match data.dtype {
            Dtype::U16 => data.elements(),
            Dtype::Fp8E4 | Dtype::Fp8E5 if data.elements().is_multiple_of(4) => data.elements() / 4,
            _ => return Err("microscaled values are fours of fp8, or of fp4 in a u16".into()),
        };
        let partitions = u32::from(data.partitions);
        ensure!(
            partitions.is_multiple_of(rules::QUADRANT) && 4 * count <= rules::MOST_COUNT.into(),
            "microscaled values take whole quadrants, and a count of 16 bits"
        );
        let spanned = partitions - rules::QUADRANT + rules::QUADRANT / GROUP;
        let first = u32::from(scales.first_partition) % rules::QUADRANT;
        let is_run = count == 1 || *scales.dims == [Dim::new(count as u32, 1)];
        ensure!(
            (scales.dtype, scales.elements()) == (Dtype::U8, count) && is_run,
            "the scales are one run, with a u8 for each four values"
        );
        ensure!(
            u32::from(scales.partitions) == spanned && matches!(first, 0 | 4 | 8 | 12),
            "the scales reach from partition 0, 4, 8 or 12 of the first quadrant to the last's"
        );
        ensure!(
            *self.0.space(data) == Space::Sbuf && *self.0.space(&scales) == Space::Sbuf,
            "microscaled operands are in SBUF"
        );
        contiguous(data)?;
        Ok(data.with_dims([Dim::new(count as u32, 1)].into()))
    }

    pub(super) fn newer(&self, op: &Op, first: Generation) -> Checked {
        ensure!(
            self.0.chip.generation >= first,
            "{} has no such instruction",
            self.0.chip.name
        );
        match op {
            Op::Matmul {
                dst,
                weights,
                moving,
                double_row,
                scales,
                ..
            } => {
                ensure!(
                    scales.len() == 2 && !double_row && dst.first_partition == 0,
                    "a microscaled matmul has two scales and single rows, and starts at partition 0"
                );
                ensure!(
                    matches!(dst.dtype, Dtype::F32 | Dtype::Bf16),
                    "`dst` must be f32 or bf16"
                );
                let weights = self.microscaled(weights, scales[0].borrowed())?;
                let moving = self.microscaled(moving, scales[1].borrowed())?;
                self.product(dst, &weights, &moving)
            }
            Op::QuantizeMx { dst, scales, src } => {
                ensure!(
                    matches!(src.dtype, Dtype::F16 | Dtype::Bf16) && dst.dtype != Dtype::U16,
                    "it takes f16 or bf16, and gives fp8"
                );
                self.in_sbuf(&[src])?;
                self.microscaled(dst, scales.borrowed())?;
                elementwise(3, &[dst, src])
            }
            Op::Activate2 {
                dst,
                src,
                op0,
                scalar0,
                op1,
                scalar1,
                accumulate,
                total,
                ..
            } => {
                use AluOp::{Add, Bypass, Multiply, Subtract};
                let is_affine = matches!(
                    (op0, op1),
                    (Multiply, Add | Subtract) | (Multiply | Add | Subtract | Bypass, Bypass)
                );
                ensure!(is_affine, "the two steps must be a scale and a bias");
                ensure!(
                    *accumulate != Accumulate::LoadAdd,
                    "this accumulator cannot be loaded"
                );
                columns([scalar0, scalar1], total.as_deref(), dst)?;
                elementwise(2, &[dst, src])
            }
            Op::Exponential {
                dst,
                src,
                largest,
                initial,
                total,
                ..
            } => {
                columns([largest, initial], total.as_deref(), dst)?;
                elementwise(3, &[dst, src])
            }
            Op::RandomRange { dst, low, high } => {
                columns([low, high], None, dst).and(elementwise(3, &[dst]))
            }
            Op::TopK {
                values,
                indices,
                src,
                n,
                k,
            } => {
                let rows = rules::GPSIMD_PARTITIONS;
                let types = [values.dtype, indices.dtype, src.dtype];
                ensure!(
                    types == [Dtype::Bf16, Dtype::U32, Dtype::Bf16]
                        && u32::from(src.partitions).is_multiple_of(rows),
                    "it takes bf16 in whole groups of 16 partitions, and gives u32 positions"
                );
                let most = (src.elements() * u64::from(rows)).min(rules::MOST_COUNT.into());
                ensure!(
                    (8..=most).contains(&u64::from(*n))
                        && (1..=*n).contains(k)
                        && values.elements() == u64::from(k.div_ceil(rows)),
                    "16 partitions of `src` hold `n` values, from 8 on, and of the results `k`"
                );
                elementwise(1, &[values, indices]).and(side_by_side(3, &[values, src]))
            }
            Op::Sort { dst, src } => {
                let is_pairs = matches!(*dst.dims, [_, pair] if pair.count == 2);
                ensure!(
                    is_pairs && dst.elements() == 2 * src.elements(),
                    "`dst` has a loop over the elements around one over a pair"
                );
                ensure!(
                    dst.dtype == Dtype::F32 && src.dtype == Dtype::F32,
                    "it takes f32"
                );
                side_by_side(2, &[dst, src]).and(side_by_side(1, &[src]))
            }
            Op::SequenceBounds { dst, src } => {
                let is_halves = matches!(*dst.dims, [halves, _] if halves.count == 2);
                ensure!(
                    is_halves && dst.elements() == 2 * src.elements() && src.partitions == 1,
                    "`dst` is two loops as long as `src`, in one partition"
                );
                side_by_side(3, &[dst, src])
            }
            Op::ListedCopy {
                dst,
                src,
                indices,
                on_dst,
            } => {
                let count = if *on_dst { src } else { dst }.elements();
                let most = indices.elements() * u64::from(rules::GPSIMD_PARTITIONS);
                ensure!(
                    indices.dtype == Dtype::U16 && count <= most.min(rules::MOST_COUNT.into()),
                    "each element needs a u16 index"
                );
                self.in_sbuf(&[indices]).and(contiguous(indices))?;
                side_by_side(4, &[dst, src, indices])
            }
            Op::RegisterAlu { op, dst, a, b, .. } => {
                let views = || [Some(dst), a.as_ref(), b.as_ref()].into_iter().flatten();
                let size = bytes_of(dst.dtype);
                let is_word = |view: &View| {
                    let shape = (view.partitions, view.elements(), bytes_of(view.dtype));
                    is_integer(view.dtype) && size >= 4 && shape == (1, 1, size)
                };
                ensure!(
                    views().all(is_word),
                    "each operand is one integer, of 32 bits or all of 64"
                );
                ensure!(
                    size == 4 || matches!(op, AluOp::Add | AluOp::Subtract | AluOp::Multiply),
                    "registers only add, subtract and multiply at 64 bits"
                );
                views().try_for_each(|view| self.in_sbuf(&[view]))
            }
            _ => Err("the verifier has no rule for this".into()),
        }
    }
}
