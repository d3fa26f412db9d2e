//! An instruction's operation from its message.

use std::mem::take;

use super::groups::groups;
use super::messages::{IndexProto, InstructionProto, WindowProto};
use super::value::sizes;
use crate::*;

/// Takes the attributes out of `p`. Constants and bitcasts need more than one message, and are not
/// handled here.
pub fn build(p: &mut InstructionProto, shape: &Shape, called: Vec<ComputationId>) -> Result<Op> {
    if let Some(op) = BinaryOp::from_name(&p.opcode) {
        return Ok(Op::Binary(op));
    }
    if let Some(op) = UnaryOp::from_name(&p.opcode) {
        return Ok(Op::Unary(op));
    }
    let dimensions = sizes(take(&mut p.dimensions));
    let dimension = || exactly::<usize, 1>(&dimensions, "dimension").map(|[dimension]| dimension);
    let callee = || exactly::<ComputationId, 1>(&called, "computation").map(|[callee]| callee);
    let window = p.window.dimensions.iter().map(window_dim).collect();
    let batch_norm = BatchNorm {
        feature_index: p.feature_index as usize,
        epsilon_bits: p.epsilon.to_bits(),
    };
    Ok(match p.opcode.as_str() {
        "parameter" => Op::Parameter(p.parameter_number as usize),
        // Old producers leave the dimension out of a vector's iota.
        "iota" if dimensions.is_empty() => Op::Iota { dimension: 0 },
        "iota" => Op::Iota {
            dimension: dimension()?,
        },
        "compare" => Op::Compare {
            direction: Direction::from_name(&p.direction).ok_or_else(|| {
                Error::malformed("the direction must be one of EQ, NE, LT, LE, GT and GE")
            })?,
            total_order: p.comparison_type == "TOTALORDER",
        },
        "select" => Op::Select,
        "clamp" => Op::Clamp,
        "fma" => Op::Fma,
        "convert" => Op::Convert,
        "bitcast-convert" => Op::BitcastConvert,
        "reduce-precision" => Op::ReducePrecision {
            exponent_bits: p.exponent_bits,
            mantissa_bits: p.mantissa_bits,
        },
        "copy" | "domain" => Op::Copy,
        "opt-barrier" => Op::OptimizationBarrier,
        "broadcast" => Op::Broadcast { dimensions },
        "reshape" => Op::Reshape,
        "transpose" => Op::Transpose {
            permutation: dimensions,
        },
        "reverse" => Op::Reverse { dimensions },
        "slice" => {
            let dims = p
                .slice
                .iter()
                .map(|d| [d.start, d.limit, d.stride].map(|n| n as usize));
            Op::Slice(
                dims.map(|[start, limit, stride]| SliceDim {
                    start,
                    limit,
                    stride,
                })
                .collect(),
            )
        }
        "pad" => {
            let dims = p.padding.dimensions.iter();
            Op::Pad(
                dims.map(|d| PadDim {
                    low: d.low,
                    high: d.high,
                    interior: d.interior as usize,
                })
                .collect(),
            )
        }
        "concatenate" => Op::Concatenate {
            dimension: dimension()?,
        },
        "dynamic-slice" => {
            let wanted = sizes(take(&mut p.dynamic_slice_sizes));
            if shape.as_array().is_none_or(|array| array.dims != wanted) {
                return Err(Error::malformed(format!(
                    "the slice sizes {wanted:?} are not the result's"
                )));
            }
            Op::DynamicSlice
        }
        "dynamic-update-slice" => Op::DynamicUpdateSlice,
        "gather" => Op::Gather(Box::new(Gather {
            dims: index_dims(&mut p.gather),
            slice_sizes: sizes(take(&mut p.slice_sizes)),
        })),
        "scatter" => {
            let dims = index_dims(&mut p.scatter);
            Op::Scatter(Box::new(Scatter {
                dims,
                combiner: callee()?,
                unique_indices: p.unique_indices,
            }))
        }
        "dot" => {
            let d = p.dot.take().unwrap_or_default();
            Op::Dot(Box::new(DotDims {
                lhs_batch: sizes(d.lhs_batch),
                rhs_batch: sizes(d.rhs_batch),
                lhs_contracting: sizes(d.lhs_contracting),
                rhs_contracting: sizes(d.rhs_contracting),
            }))
        }
        "convolution" => Op::Convolution(Box::new(convolution(p, window))),
        "reduce" => Op::Reduce {
            dimensions,
            reducer: callee()?,
        },
        "reduce-window" => Op::ReduceWindow {
            window,
            reducer: callee()?,
        },
        "select-and-scatter" => {
            let [select, scatter] = exactly(&called, "computation")?;
            Op::SelectAndScatter {
                window,
                select,
                scatter,
            }
        }
        "sort" => Op::Sort {
            dimension: dimension()?,
            stable: p.is_stable,
            comparator: callee()?,
        },
        "topk" => Op::TopK {
            k: p.k as usize,
            largest: p.largest,
        },
        "batch-norm-training" => Op::BatchNormTraining(batch_norm),
        "batch-norm-inference" => Op::BatchNormInference(batch_norm),
        "batch-norm-grad" => Op::BatchNormGrad(batch_norm),
        "fft" => Op::Fft(Fft {
            kind: numbered(FftKind::ALL, p.fft_type, "fft_type")?,
            lengths: sizes(take(&mut p.fft_length)),
        }),
        "cholesky" => Op::Cholesky {
            lower: p.cholesky.lower,
        },
        "triangular-solve" => Op::TriangularSolve(TriangularSolve {
            left_side: p.triangular_solve.left_side,
            lower: p.triangular_solve.lower,
            unit_diagonal: p.triangular_solve.unit_diagonal,
            transpose_a: p.triangular_solve.transpose_a > 1,
            conjugate_a: p.triangular_solve.transpose_a > 2,
        }),
        "rng" => Op::Rng(numbered(
            RngDistribution::ALL,
            p.distribution.wrapping_sub(1),
            "distribution",
        )?),
        "rng-get-and-update-state" => Op::RngState,
        "rng-bit-generator" => {
            Op::RngBitGenerator(numbered(RngAlgorithm::ALL, p.rng_algorithm, "algorithm")?)
        }
        "tuple" => Op::Tuple,
        "get-tuple-element" => Op::GetTupleElement(p.tuple_index as usize),
        "call" => Op::Call(callee()?),
        "fusion" => Op::Fusion(callee()?),
        "map" => Op::Map(callee()?),
        "while" => exactly(&called, "computation")
            .map(|[body, condition]| Op::While { condition, body })?,
        "conditional" => Op::Conditional { branches: called },
        "custom-call" => Op::CustomCall(Box::new(CustomCall {
            target: take(&mut p.custom_call_target),
            backend_config: take(&mut p.backend_config),
            called,
            has_side_effect: p.has_side_effect,
        })),
        "replica-id" => Op::ReplicaId,
        "partition-id" => Op::PartitionId,
        "after-all" => Op::AfterAll,
        "add-dependency" => Op::AddDependency,
        "dynamic-reshape" | "set-dimension-size" | "get-dimension-size" => {
            return Err(Error::unsupported("dynamic shapes; pad to a fixed size"));
        }
        name => {
            let kind = CollectiveKind::from_name(name)
                .ok_or_else(|| Error::unsupported(format!("the operation `{name}`")))?;
            let dimension = dimensions.first().copied();
            let reducer = called.first().copied();
            let scope = match (p.channel, kind) {
                (0, _) => Scope::Replicas,
                (
                    _,
                    CollectiveKind::AllToAll
                    | CollectiveKind::CollectiveBroadcast
                    | CollectiveKind::CollectivePermute,
                ) => Scope::Partitions,
                _ if p.global_ids => Scope::Ranks,
                _ => Scope::WholeReplicas,
            };
            Op::Collective(Box::new(Collective {
                kind,
                scope,
                groups: groups(p)?,
                dimension,
                reducer,
            }))
        }
    })
}

fn exactly<T: Copy, const N: usize>(items: &[T], what: &str) -> Result<[T; N]> {
    items
        .try_into()
        .map_err(|_| Error::malformed(format!("it must name {N} {what}(s), not {}", items.len())))
}

fn numbered<T: Copy>(choices: &[T], number: u32, what: &str) -> Result<T> {
    choices
        .get(number as usize)
        .copied()
        .ok_or_else(|| Error::malformed(format!("it has no valid {what}")))
}

fn window_dim(d: &WindowProto) -> WindowDim {
    WindowDim {
        size: d.size as usize,
        stride: d.stride as usize,
        pad_low: d.pad_low,
        pad_high: d.pad_high,
        base_dilation: d.base_dilation as usize,
        window_dilation: d.window_dilation as usize,
        reversed: d.reversed,
    }
}

fn index_dims(proto: &mut Option<Box<IndexProto>>) -> IndexDims {
    let d = proto.take().unwrap_or_default();
    IndexDims {
        window_dims: sizes(d.window_dims),
        collapsed_dims: sizes(d.collapsed_dims),
        index_map: sizes(d.index_map),
        operand_batching_dims: sizes(d.operand_batching_dims),
        indices_batching_dims: sizes(d.indices_batching_dims),
        index_vector_dim: d.index_vector_dim as usize,
    }
}

fn convolution(p: &mut InstructionProto, window: Vec<WindowDim>) -> Convolution {
    let d = p.convolution.take().unwrap_or_default();
    Convolution {
        window,
        input_batch: d.input_batch as usize,
        input_feature: d.input_feature as usize,
        input_spatial: sizes(d.input_spatial),
        kernel_input_feature: d.kernel_input_feature as usize,
        kernel_output_feature: d.kernel_output_feature as usize,
        kernel_spatial: sizes(d.kernel_spatial),
        output_batch: d.output_batch as usize,
        output_feature: d.output_feature as usize,
        output_spatial: sizes(d.output_spatial),
        feature_groups: p.feature_groups.unwrap_or(1) as usize,
        batch_groups: p.batch_groups.unwrap_or(1) as usize,
    }
}
