//! The instructions that came with trn2 and trn3, but for products: microscaling, searches,
//! functions and indirect operands.

use opentrn_isa::{
    self as isa, Address, Pattern, RandomAlgorithm, RandomOutput, Tile, layouts, rules,
};

use super::compute::unary;
use super::operands::{Operands, pattern};
use super::scans::read_total;
use crate::ir::*;
use crate::tables::function_id;

/// What marks the address of an indirect operand's indices.
const OF_INDICES: u32 = !Address(u32::MAX).unmarked().0;

/// The partition within a quadrant at which scales start.
pub(super) fn scale_partition(scales: &View) -> u8 {
    scales.first_partition % rules::QUADRANT as u8
}

/// An indirect operand. Its pattern holds the address of element 0, and how many are listed.
fn listed(o: Operands, table: &View, indices: &View, count: u64) -> Tile<4> {
    let origin = o.address(table).0;
    Tile {
        address: Address(o.address(indices).0 | OF_INDICES),
        pattern: Pattern {
            steps: [origin as i16, (origin >> 16) as i16, count as i16, 0],
            counts: [0; 4],
        },
    }
}

/// For an instruction to which each loop means something.
fn unmerged<const N: usize>(o: Operands, view: &View, dims: &[Dim]) -> Tile<N> {
    Tile {
        address: o.address(view),
        pattern: pattern(dims, 1),
    }
}

pub(super) fn encode(o: Operands, op: &Op, out: &mut Vec<isa::Op>) {
    let mut then = None;
    let work = match op {
        Op::Activate2 {
            function,
            dst,
            src,
            op0,
            scalar0,
            op1,
            scalar1,
            reverse,
            accumulate,
            fold,
            total,
        } => {
            let read = |total| isa::Op::ReadAccumulator(read_total(o, total, false));
            then = total.as_deref().map(read);
            isa::Op::Activate2(layout!(o, Activate2 {
                dst / dst_type = dst, src / src_type = src;
                partitions: dst.partitions, function: function_id(*function), op0: *op0,
                scalar0: o.scalar(scalar0), op1: *op1, scalar1: o.scalar(scalar1),
                scalar_type: Dtype::F32, reverse: *reverse, accumulate: *accumulate,
                reduce_op: *fold,
            }))
        }
        Op::Exponential {
            dst,
            src,
            largest,
            accumulate,
            initial,
            total,
        } => {
            let read = |total| isa::Op::ReadVectorAccumulator(read_total(o, total, false));
            then = total.as_deref().map(read);
            isa::Op::Exponential(layout!(o, TensorScalar {
                dst / dst_type = dst, src / src_type = src;
                partitions: dst.partitions, scalar0: o.scalar(largest),
                scalar1: o.scalar(initial), accumulate: *accumulate,
            }))
        }
        Op::QuantizeMx { dst, scales, src } => isa::Op::QuantizeMx(layout!(o, QuantizeMx {
            src / src_type = src;
            dst: o.address(dst), dst_type: dst.dtype, count: dst.elements() as u16, step: 1,
            scales: o.address(scales), scale_partition: scale_partition(scales),
            partitions: dst.partitions,
        })),
        Op::TopK {
            values,
            indices,
            src,
            n,
            k,
        } => isa::Op::TopK(layout!(o, TopK {
            src / dtype = src;
            values: o.tile(values), indices: o.tile(indices), partitions: src.partitions, n: *n,
            k: *k,
        })),
        Op::Sort { dst, src } => isa::Op::Sort(layout!(o, Sort {
            src / src_type = src;
            dst: unmerged(o, dst, &dst.dims), dst_type: dst.dtype, partitions: src.partitions,
            test: AluOp::Gt,
        })),
        Op::SequenceBounds { dst, src } => {
            let loops = [dst.dims[0], Dim::new(1, 1), dst.dims[1]];
            isa::Op::SequenceBounds(layout!(o, SequenceBounds {
                src / src_type = src;
                dst: unmerged(o, dst, &loops), dst_type: dst.dtype, partitions: 1,
            }))
        }
        Op::RandomRange { dst, low, high } => isa::Op::RandomRange(layout!(o, RandomRange {
            dst / dtype = dst;
            partitions: dst.partitions, algorithm: RandomAlgorithm::Xorwow,
            output: RandomOutput::Uniform, min: o.scalar(low), max: o.scalar(high),
        })),
        Op::ListedCopy {
            dst,
            src,
            indices,
            on_dst,
        } => {
            let mut layout = unary(o, dst, src);
            match on_dst {
                true => layout.dst = listed(o, dst, indices, src.elements()),
                false => layout.src = listed(o, src, indices, dst.elements()),
            }
            match dst.dtype == src.dtype {
                true => isa::Op::Copy(layout),
                false => isa::Op::Cast(layout),
            }
        }
        _ => return super::scans::encode(o, op, out),
    };
    out.extend([work].into_iter().chain(then));
}
