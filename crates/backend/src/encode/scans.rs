//! The instructions for scans, accumulations, statistics and random numbers.

use opentrn_isa::{self as isa, Address, DataSource, IndexMiss, RandomAlgorithm, layouts};

use super::compute::{activate, statistics, type_of, unary};
use super::operands::Operands;
use super::registers::{OFFSET, displace, load};
use crate::ir::*;

pub(super) fn read_total(o: Operands, total: &View, negate: bool) -> layouts::ReadAccumulator {
    layout!(o, ReadAccumulator { dst / dtype = total; partitions: total.partitions, count: 1, negate })
}

fn three_operands(
    o: Operands,
    dst: &View,
    a: &View,
    scalar: &Scalar,
    b: &View,
) -> layouts::ScalarTensorTensor {
    layout!(o, ScalarTensorTensor {
        dst / dst_type = dst, src0 / src0_type = a, src1 / src1_type = b;
        partitions: dst.partitions, scalar: o.scalar(scalar), scalar_type: type_of(scalar, Dtype::F32),
    })
}

pub(super) fn encode(o: Operands, op: &Op, out: &mut Vec<isa::Op>) {
    let vector_total = |total: Option<&View>, negate| {
        total.map(|total| isa::Op::ReadVectorAccumulator(read_total(o, total, negate)))
    };
    let algorithm = RandomAlgorithm::Xorwow;
    let mut then = None;
    let work = match op {
        &Op::ScalarTensorTensor {
            dst,
            a,
            op0,
            scalar,
            op1,
            b,
            reverse,
        }
        | &Op::Scan {
            dst,
            a,
            op0,
            scalar,
            op1,
            b,
            reverse,
        } => {
            let layout = layouts::ScalarTensorTensor {
                op0,
                op1,
                reverse,
                ..three_operands(o, &dst, &a, &scalar, &b)
            };
            if matches!(op, Op::Scan { .. }) {
                isa::Op::Scan(layout)
            } else {
                isa::Op::ScalarTensorTensor(layout)
            }
        }
        Op::ActivateAccumulate {
            function,
            dst,
            src,
            scale,
            bias,
            accumulate,
            total,
        } => {
            then = total.map(|total| isa::Op::ReadAccumulator(read_total(o, &total, false)));
            let layout = activate(o, *function, dst, src, scale, bias);
            isa::Op::Activate(layouts::Activate {
                accumulate: *accumulate,
                ..layout
            })
        }
        Op::TensorScalarReduce {
            dst,
            src,
            op0,
            scalar,
            op1,
            reverse,
            accumulate,
            initial,
            running,
            total,
            negate,
        } => {
            then = vector_total(total.as_ref(), *negate);
            let layout = layout!(o, TensorScalar {
                dst / dst_type = dst, src / src_type = src;
                partitions: dst.partitions, op0: *op0, scalar0: o.scalar(scalar), op1: *op1,
                scalar1: o.scalar(initial), reverse: *reverse, accumulate: *accumulate,
            });
            if *running {
                isa::Op::TensorScalarCumulative(layout)
            } else {
                isa::Op::TensorScalarReduce(layout)
            }
        }
        Op::SelectReduce {
            dst,
            predicate,
            src,
            other,
            reverse,
            accumulate,
            total,
        } => {
            then = vector_total(total.as_deref(), false);
            isa::Op::SelectReduce(layouts::ScalarTensorTensor {
                op1: AluOp::Max,
                reverse: if *reverse {
                    Reverse::First
                } else {
                    Reverse::None
                },
                accumulate: *accumulate,
                ..three_operands(o, dst, predicate, other, src)
            })
        }
        Op::RangeSelect {
            dst,
            src,
            base,
            test0,
            bound0,
            test1,
            bound1,
            fill,
            accumulate,
            total,
        } => {
            then = vector_total(total.as_deref(), false);
            isa::Op::RangeSelect(layout!(o, RangeSelect {
                dst / dst_type = dst, src / src_type = src;
                partitions: dst.partitions, base: isa::Scalar::Immediate(*base), test0: *test0,
                bound0: o.scalar(bound0), test1: *test1, bound1: o.scalar(bound1), fill: *fill,
                accumulate: *accumulate, reduce_op: AluOp::Max,
            }))
        }
        Op::LookupPart {
            dst,
            table,
            indices,
            first,
        } => {
            let partitions = dst.partitions;
            let first_index = *first;
            let load =
                layout!(o, LoadTable { src / dtype = table; partitions, first_index, mask: 511 });
            out.push(isa::Op::LoadGatherTable(load));
            isa::Op::Gather(layout!(o, Gather {
                dst / dst_type = dst, indices / index_type = indices;
                partitions, on_miss: IndexMiss::Skip, free_table: true,
            }))
        }
        Op::Moments { dst, src } => isa::Op::BatchNormStats2(statistics(o, dst, src)),
        Op::MergeMoments { dst, src } => isa::Op::BatchNormAggregate(statistics(o, dst, src)),
        Op::LocalGather {
            dst,
            src,
            indices,
            run,
        } => isa::Op::IndirectCopy(layout!(o, IndirectCopy {
            dst / dst_type = dst;
            partitions: dst.partitions, indices: o.address(indices), src: o.address(src), src_type: src.dtype,
            src_size: src.elements() as u16, src_run: *run as u8, count: dst.elements() as u16,
        })),
        Op::Nonzero {
            dst,
            src,
            base,
            padding,
        } => isa::Op::Nonzero(layout!(o, Nonzero {
            dst / dst_type = dst, src / src_type = src;
            partitions: dst.partitions, index_offset: isa::Scalar::Immediate(Word(*base as u32)),
            padding: isa::Scalar::Immediate(Word(*padding as u32)),
        })),
        Op::Random { dst } => isa::Op::Rng(
            layout!(o, Fill { dst / dtype = dst; partitions: dst.partitions, count: dst.elements() as u32 }),
        ),
        Op::Dropout { dst, src, rate } => isa::Op::Dropout(layout!(o, Dropout {
            dst / dst_type = dst, src / src_type = src;
            partitions: dst.partitions, threshold: o.scalar(rate), threshold_type: type_of(rate, Dtype::F32),
        })),
        Op::SetSeed { seed } => {
            out.push(load(o, OFFSET, seed));
            isa::Op::SetSeed(layouts::SetSeed {
                source: DataSource::Register,
                seed: Word(OFFSET.0.into()),
            })
        }
        Op::GetRandomState { dst } => isa::Op::RandomGetState(
            layout!(o, RandomOut { dst / dtype = dst; partitions: dst.partitions, algorithm }),
        ),
        Op::SetRandomState { src } => isa::Op::RandomSetState(
            layout!(o, RandomSeed { src / dtype = src; partitions: src.partitions, algorithm }),
        ),
        Op::DynamicCopy {
            dst,
            src,
            index,
            step,
            limit,
            on_dst,
        } => {
            let mut layout = unary(o, dst, src);
            let moved = if *on_dst {
                &mut layout.dst
            } else {
                &mut layout.src
            };
            let base = std::mem::replace(&mut moved.address, Address::in_register(OFFSET));
            out.extend(displace(o, index, *step, *limit, base.0));
            if dst.dtype == src.dtype {
                isa::Op::Copy(layout)
            } else {
                isa::Op::Cast(layout)
            }
        }
        Op::CoreBarrier { id, .. } => isa::Op::CoreBarrier(layouts::CoreBarrier {
            id: *id,
            ..Default::default()
        }),
        _ => return,
    };
    out.extend([work].into_iter().chain(then));
}
