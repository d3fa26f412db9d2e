//! The instructions of the activation, vector and pool engines.

use opentrn_isa::rules::is_bitwise;
use opentrn_isa::{
    self as isa, Accumulate, Address, DataSource, LaneReduceAxis, ReduceDims, Register, Tile,
    layouts,
};

use super::operands::{Operands, pattern};
use crate::ir::*;
use crate::tables::function_id;

const FILL: Register = Register(61);

/// A layout whose other fields are at their defaults. `field / type_field = view` fills in a tile
/// and its type.
macro_rules! layout {
    ($operands:ident, $layout:ident { $($tile:ident / $dtype:ident = $view:expr),* ; $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(clippy::needless_update, reason = "some callers give every field")]
        let layout = layouts::$layout {
            $($tile: $operands.tile($view), $dtype: $view.dtype,)*
            $($field $(: $value)?,)*
            ..Default::default()
        };
        layout
    }};
}

pub(super) fn unary(o: Operands, dst: &View, src: &View) -> layouts::Unary {
    layout!(o, Unary { dst / dst_type = dst, src / src_type = src; partitions: src.partitions })
}

fn binary(o: Operands, op: AluOp, dst: &View, a: &View, b: &View) -> layouts::TensorTensor {
    layout!(o, TensorTensor { dst / dst_type = dst, src0 / src0_type = a, src1 / src1_type = b; op, partitions: dst.partitions })
}

pub(super) fn statistics(o: Operands, dst: &View, src: &View) -> layouts::Statistics {
    layout!(o, Statistics { dst / dst_type = dst, src / src_type = src; partitions: src.partitions })
}

fn match_values(o: Operands, values: &View) -> isa::Op {
    isa::Op::LoadMatchValues(
        layout!(o, LoadState { src / dtype = values; partitions: values.partitions }),
    )
}

pub(super) fn type_of(scalar: &Scalar, immediate: Dtype) -> Dtype {
    if let Scalar::Column(column) = scalar {
        column.dtype
    } else {
        immediate
    }
}

pub(super) fn activate(
    o: Operands,
    function: Function,
    dst: &View,
    src: &View,
    scale: &Scalar,
    bias: &Scalar,
) -> layouts::Activate {
    // The vendor's programs mark the unused parameter as a pointer whenever the bias is an
    // immediate.
    let parameter = if let Scalar::Immediate(_) = bias {
        isa::Scalar::Pointer(Address(0))
    } else {
        Default::default()
    };
    layout!(o, Activate {
        dst / dst_type = dst, src / src_type = src;
        partitions: dst.partitions, function: function_id(function), scale: o.scalar(scale), bias: o.scalar(bias),
        bias_type: type_of(bias, Dtype::F32), parameter,
    })
}

fn reduce(o: Operands, op: AluOp, dst: &View, src: &View, dims: u32, negate: bool) -> isa::Op {
    let unmerged = Tile {
        address: o.address(src),
        pattern: pattern(&src.dims, 1),
    };
    let layout = layouts::Unary {
        op,
        src: unmerged,
        dims: ReduceDims::ALL[dims as usize],
        negate,
        ..unary(o, dst, src)
    };
    if is_bitwise(op) {
        isa::Op::ReduceBits(layout)
    } else {
        isa::Op::Reduce(layout)
    }
}

fn memset(o: Operands, dst: &View, bits: Word) -> isa::Op {
    // The instruction moves raw bits, and the vendor's programs give it an integer type.
    let (dtype, mask) = match bytes_of(dst.dtype) {
        1 => (Dtype::U8, 0xff),
        2 => (Dtype::U16, 0xffff),
        _ => (Dtype::U32, u32::MAX),
    };
    let value = Word(bits.0 & mask);
    let count = dst.elements() as u32;
    isa::Op::Memset(
        layout!(o, Fill { dst / dtype = &dst.typed(dtype); partitions: dst.partitions, value, count }),
    )
}

fn integer_affine(o: Operands, dst: &View, src: &View, scale: i32, bias: &Scalar) -> isa::Op {
    let scalar1 = match bias {
        Scalar::Immediate(word) => isa::Scalar::Immediate((word.0 as i32).into()),
        Scalar::Column(column) => isa::Scalar::Pointer(o.address(column)),
    };
    isa::Op::AddressArithmetic(layout!(o, AddressArithmetic {
        dst / dst_type = dst, src / src_type = src;
        partitions: dst.partitions, op0: AluOp::Multiply, scalar0: isa::Scalar::Immediate(scale.into()),
        scalar0_type: Dtype::I32, op1: AluOp::Add, scalar1, scalar1_type: type_of(bias, Dtype::I32),
    }))
}

fn set_fill(value: Word) -> isa::Op {
    let mut layout = layouts::Move {
        count: 1,
        dtype: Dtype::U32,
        source: DataSource::Immediate,
        ..Default::default()
    };
    (layout.dst[0], layout.values[0]) = (FILL, value);
    isa::Op::Move(layout)
}

pub(super) fn encode(o: Operands, op: &Op, out: &mut Vec<isa::Op>) {
    let last = match op {
        Op::Activate {
            function,
            dst,
            src,
            scale,
            bias,
        } => isa::Op::Activate(activate(o, *function, dst, src, scale, bias)),
        Op::ActivateSum {
            function,
            dst,
            sum,
            src,
            scale,
            bias,
        } => {
            let layout = activate(o, *function, dst, src, scale, bias);
            out.push(isa::Op::Activate(layouts::Activate {
                accumulate: Accumulate::ZeroAdd,
                ..layout
            }));
            isa::Op::ReadAccumulator(
                layout!(o, ReadAccumulator { dst / dtype = sum; partitions: sum.partitions, count: 1 }),
            )
        }
        Op::TensorTensor { op, dst, a, b } if is_bitwise(*op) => {
            isa::Op::TensorTensorBits(binary(o, *op, dst, a, b))
        }
        Op::TensorTensor { op, dst, a, b } => isa::Op::TensorTensor(binary(o, *op, dst, a, b)),
        Op::TensorScalar {
            dst,
            src,
            op0,
            scalar0,
            op1,
            scalar1,
            reverse,
        } => {
            let layout = layout!(o, TensorScalar {
                dst / dst_type = dst, src / src_type = src;
                partitions: dst.partitions, op0: *op0, scalar0: o.scalar(scalar0), op1: *op1,
                scalar1: o.scalar(scalar1), reverse: *reverse,
            });
            if is_bitwise(*op0) {
                isa::Op::TensorScalarBits(layout)
            } else {
                isa::Op::TensorScalar(layout)
            }
        }
        Op::IntegerAffine {
            dst,
            src,
            scale,
            bias,
        } => integer_affine(o, dst, src, *scale, bias),
        Op::Copy { dst, src } if dst.dtype == src.dtype => isa::Op::Copy(unary(o, dst, src)),
        Op::Copy { dst, src } => isa::Op::Cast(unary(o, dst, src)),
        Op::Reciprocal { dst, src } => isa::Op::Reciprocal(unary(o, dst, src)),
        Op::Memset { dst, bits } => memset(o, dst, *bits),
        Op::Reduce {
            op,
            dst,
            src,
            dims,
            negate,
        } => reduce(o, *op, dst, src, *dims, *negate),
        Op::LaneReduce { op, dst, src } => {
            let layout = layout!(o, LaneReduce {
                dst / dst_type = dst, src / src_type = src;
                op: *op, partitions: src.partitions, axis: LaneReduceAxis::Partitions,
                scale: if *op == LaneReduceOp::Average { Word::from(1.0 / f32::from(src.partitions)) } else { Word(0) },
            });
            let on_bits = matches!(op, LaneReduceOp::Or | LaneReduceOp::And | LaneReduceOp::Xor);
            if on_bits {
                isa::Op::LaneReduceBits(layout)
            } else {
                isa::Op::LaneReduce(layout)
            }
        }
        Op::CopyPredicated {
            dst,
            predicate,
            src,
        } => isa::Op::CopyPredicated(binary(o, AluOp::Bypass, dst, predicate, src)),
        Op::FillPredicated {
            dst,
            predicate,
            value,
            reverse,
        } => isa::Op::FillPredicated(layout!(o, PredicatedFill {
            dst / dst_type = dst, predicate / predicate_type = predicate;
            partitions: dst.partitions, value: o.scalar(value), value_type: Dtype::F32, reverse: *reverse,
        })),
        Op::Iota {
            dst,
            base,
            partition_step,
            ramp,
        } => isa::Op::Iota(layout!(o, Iota {
            dst / dtype = dst;
            partitions: dst.partitions, base: *base, ramp: pattern(&ramp.merged(), 1), partition_step: *partition_step,
        })),
        Op::AffineSelect {
            dst,
            src,
            base,
            partition_step,
            ramp,
            test,
            fill,
        } => {
            out.push(set_fill(*fill));
            isa::Op::AffineSelect(layout!(o, AffineSelect {
                dst / dst_type = dst, src / src_type = src;
                partitions: dst.partitions, base: *base, ramp: pattern(&ramp.merged(), 1),
                partition_step: *partition_step, test: *test, fill: FILL,
            }))
        }
        Op::Shuffle {
            dst,
            src,
            selectors,
        } => {
            out.push(isa::Op::LoadSelectors(layouts::LoadBytes {
                bytes: *selectors,
                ..Default::default()
            }));
            isa::Op::Shuffle(unary(o, dst, src))
        }
        Op::BlockTranspose { dst, src } => isa::Op::Transpose(unary(o, dst, src)),
        Op::Lookup {
            dst,
            table,
            indices,
        } => {
            let partitions = dst.partitions;
            out.push(isa::Op::LoadGatherTable(
                layout!(o, LoadTable { src / dtype = table; partitions, mask: 511 }),
            ));
            isa::Op::Gather(layout!(o, Gather {
                dst / dst_type = dst, indices / index_type = indices; partitions, free_table: true,
            }))
        }
        // The instruction gives the smallest first.
        Op::Max8 { dst, src } => isa::Op::Max8(layouts::Statistics {
            dst: o.backwards(dst),
            ..statistics(o, dst, src)
        }),
        Op::FindIndex8 { dst, src, values } => {
            out.push(match_values(o, values));
            isa::Op::FindIndex8(statistics(o, dst, src))
        }
        Op::MatchReplace8 {
            dst,
            src,
            values,
            fill,
        } => {
            out.push(match_values(o, values));
            isa::Op::MatchReplace8(layout!(o, MatchReplace {
                dst / dst_type = dst, src / src_type = src; partitions: dst.partitions, value: *fill,
            }))
        }
        // Transfers, products and control flow have encoders of their own.
        Op::Dma { .. }
        | Op::Gather { .. }
        | Op::Scatter { .. }
        | Op::IndirectLoad { .. }
        | Op::IndirectStore { .. } => return,
        Op::Matmul { .. } | Op::Transpose { .. } => return,
        Op::Loop {} | Op::While { .. } | Op::Rounds { .. } => return,
        Op::If { .. } | Op::Else {} | Op::End {} => return,
        Op::RegisterAlu { .. } => return super::registers::arithmetic(o, op, out),
        _ => return super::newer::encode(o, op, out),
    };
    out.push(last);
}
