//! The work of the tensor, activation, vector and GPSIMD engines.

use opentrn_isa::cost::{VectorKind, VectorWork, Walk};
use opentrn_isa::{Address, Chip, Dtype, Fp32Part, Memory, Op, Pattern, PerfMode, Scalar, Tile};

use super::{Touch, Work};

/// The GPSIMD cores share a custom operator's elements.
const GPSIMD_CORES: u64 = 8;

struct Operands<'a> {
    chip: &'a Chip,
    touches: &'a mut Vec<Touch>,
    work: VectorWork,
}

impl Operands<'_> {
    /// Notes the operand, and returns its elements in one partition.
    fn walk<const N: usize>(&mut self, tile: &Tile<N>, dtype: Dtype, writes: bool) -> (u32, Walk) {
        let bytes = dtype
            .element(self.chip)
            .map_or(1, |element| element.bytes());
        if let Some(listed) = tile.listed() {
            // Where its elements lie is known only as it runs.
            let psum = matches!(listed.origin.place(), Some((Memory::Psum, ..)));
            return (
                listed.count.into(),
                Walk {
                    element_bytes: bytes as u8,
                    step: 2,
                    psum,
                },
            );
        }
        let loops = tile.pattern.loops();
        let elements = loops.iter().fold(1u32, |elements, &(count, _)| {
            elements.saturating_mul(count.into())
        });
        let step = loops
            .iter()
            .find(|(count, _)| *count > 1)
            .map_or(1, |(_, step)| step.unsigned_abs());
        let place = tile.address.place();
        if let Some((Memory::Sbuf, _, offset)) = place {
            let loops = loops.map(|(count, step)| (count.into(), i64::from(step) * bytes as i64));
            self.touches
                .push(Touch::of(offset.into(), bytes as u64, loops, writes));
        }
        (
            elements,
            Walk {
                element_bytes: bytes as u8,
                step,
                psum: matches!(place, Some((Memory::Psum, ..))),
            },
        )
    }

    fn reads<const N: usize>(mut self, tile: &Tile<N>, dtype: Dtype) -> Self {
        let (elements, walk) = self.walk(tile, dtype, false);
        self.work.elements = self.work.elements.max(elements);
        self.work.sources[usize::from(self.work.sources[0].is_some())] = Some(walk);
        self
    }

    fn writes<const N: usize>(mut self, tile: &Tile<N>, dtype: Dtype) -> Self {
        let (elements, walk) = self.walk(tile, dtype, true);
        (self.work.elements, self.work.destination) =
            (self.work.elements.max(elements), Some(walk));
        self
    }

    fn fetches<V>(mut self, scalars: &[&Scalar<V>]) -> Self {
        for scalar in scalars {
            if let Scalar::Pointer(address) = scalar {
                self.walk(&scalar_at(*address), Dtype::F32, false);
            }
            self.work.pointers +=
                u8::from(matches!(scalar, Scalar::Pointer(_) | Scalar::PointerIn(_)));
        }
        self
    }

    fn takes(mut self, elements: u64) -> Self {
        self.work.elements = self
            .work
            .elements
            .max(elements.try_into().unwrap_or(u32::MAX));
        self
    }

    fn is(self, kind: VectorKind) -> Work {
        Work::Vector(VectorWork { kind, ..self.work })
    }
}

fn scalar_at(address: Address) -> Tile<1> {
    Tile {
        address,
        pattern: Pattern {
            steps: [1],
            counts: [1],
        },
    }
}

impl Touch {
    /// `loops` are counts and steps in bytes.
    pub fn of(
        offset: i64,
        run: u64,
        loops: impl IntoIterator<Item = (u64, i64)>,
        writes: bool,
    ) -> Touch {
        let mut low = i128::from(offset);
        let mut high = i128::from(offset) + i128::from(run);
        for (count, step) in loops {
            let reach = i128::from(count.saturating_sub(1).min(u32::MAX.into())) * i128::from(step);
            (low, high) = (low + reach.min(0), high + reach.max(0));
        }
        let within = |byte: i128| byte.clamp(0, Memory::Sbuf.stride().into()) as u32;
        Touch {
            bytes: within(low)..within(high),
            writes,
        }
    }
}

/// The packed elements of a microscaled operand of `count` values.
fn microscaled(address: Address, count: u16, step: i8, dtype: Dtype) -> (Tile<1>, Dtype) {
    let pattern = Pattern {
        steps: [step.into()],
        counts: [count / 4],
    };
    (
        Tile { address, pattern },
        if dtype == Dtype::Fp4E2 {
            Dtype::U16
        } else {
            Dtype::U32
        },
    )
}

/// Trainium3's vector engine takes four elements a cycle in these instructions, by its architecture
/// guide.
fn four_a_cycle(mut operands: Operands) -> Work {
    operands.work.elements = operands.work.elements.div_ceil(4);
    operands.is(VectorKind::Stream)
}

fn tiles(row_groups: u8, column_groups: u8) -> u16 {
    (0..4)
        .filter(|row| row_groups >> row & 1 == 1)
        .map(|row| u16::from(column_groups & 0xf) << (4 * row))
        .sum()
}

/// `None` for an instruction that only its sequencer carries out.
pub(super) fn work(op: &Op, chip: &Chip, touches: &mut Vec<Touch>) -> Option<Work> {
    use VectorKind::{AcrossPartitions, Fill, Map, Reciprocal, Stream, Zip};
    let work = VectorWork {
        kind: Stream,
        elements: 0,
        sources: [None; 2],
        destination: None,
        pointers: 0,
    };
    let mut it = Operands {
        chip,
        touches,
        work,
    };
    macro_rules! unary {
        ($op:ident) => {
            it.reads(&$op.src, $op.src_type)
                .writes(&$op.dst, $op.dst_type)
        };
    }
    macro_rules! binary {
        ($op:ident) => {
            it.reads(&$op.src0, $op.src0_type)
                .reads(&$op.src1, $op.src1_type)
                .writes(&$op.dst, $op.dst_type)
        };
    }
    Some(match op {
        Op::LoadWeights(op) => {
            let walk = it.walk(&op.src, op.dtype, false).1;
            // Four bands of 32 columns, each on its own bus, have a loop of their own.
            Work::LoadWeights {
                columns: op.columns,
                walk,
                buses: op.src.pattern.counts[1..].contains(&4),
            }
        }
        Op::LoadTags(op) => Work::LoadWeights {
            columns: op.columns,
            walk: it.walk(&op.src, op.dtype, false).1,
            buses: false,
        },
        Op::Matmul(op) => {
            let (elements, mut walk) = it.walk(&op.src, op.dtype, false);
            // Only a whole fp32 value takes two cycles, and then two matmuls make one product.
            let whole = walk.element_bytes == 4 && op.part == Fp32Part::Whole;
            if walk.element_bytes == 4 && !whole {
                walk = Walk {
                    element_bytes: 2,
                    step: walk.step.saturating_mul(2),
                    ..walk
                };
            }
            // A double-pixel step takes two elements. A double-row pattern walks both planes, which
            // enter side by side.
            let pixels = if op.perf == PerfMode::DoublePixel {
                2.0
            } else {
                1.0
            };
            let products = f32::from(op.rows) * f32::from(op.columns) * elements as f32 * pixels;
            let flops = products
                * if op.transpose || op.transpose_flag {
                    0.0
                } else {
                    2.0 - f32::from(whole)
                };
            let columns = if op.perf == PerfMode::DoubleRow {
                elements.div_ceil(2)
            } else {
                elements
            };
            Work::Matmul {
                columns,
                walk,
                tiles: tiles(op.row_groups, op.column_groups),
                flops,
            }
        }
        Op::LoadWeightsMx(op) => {
            let (tile, dtype) = microscaled(op.src, op.count, op.step, op.dtype);
            Work::LoadWeights {
                columns: op.columns,
                walk: it.walk(&tile, dtype, false).1,
                buses: false,
            }
        }
        Op::MatmulMx(op) => {
            let (tile, dtype) = microscaled(op.src, op.count, op.step, op.dtype);
            let (columns, walk) = it.walk(&tile, dtype, false);
            let flops = 2.0 * f32::from(op.rows) * f32::from(op.columns) * f32::from(op.count);
            // An element of four values takes one cycle, as one of bf16 does.
            let walk = Walk {
                element_bytes: 2,
                ..walk
            };
            Work::Matmul {
                columns,
                walk,
                tiles: tiles(op.row_groups, op.column_groups),
                flops,
            }
        }
        Op::SparseMatmul(op) => {
            let (elements, walk) = it.walk(&op.src, op.dtype, false);
            let (columns, _) = it.walk(&op.dst, Dtype::F32, true);
            let flops = 2.0 * f32::from(op.rows) * f32::from(op.columns) * elements as f32;
            Work::Matmul {
                columns,
                walk,
                tiles: tiles(op.row_groups, op.column_groups),
                flops,
            }
        }

        Op::Activate(op) => unary!(op)
            .fetches(&[&op.scale, &op.bias, &op.parameter])
            .is(VectorKind::Activate),
        Op::Activate2(op) => unary!(op)
            .fetches(&[&op.scalar0, &op.scalar1, &op.parameter])
            .is(VectorKind::Activate),
        Op::Exponential(op) => four_a_cycle(unary!(op).fetches(&[&op.scalar0, &op.scalar1])),
        Op::QuantizeMx(op) => {
            let (tile, dtype) = microscaled(op.dst, op.count, op.step, op.dst_type);
            four_a_cycle(it.reads(&op.src, op.src_type).writes(&tile, dtype))
        }
        Op::ActivateQuantize(op) => unary!(op).is(VectorKind::Activate),
        Op::ReadAccumulator(op) | Op::ReadVectorAccumulator(op) => {
            it.writes(&op.dst, op.dtype).is(Stream)
        }

        Op::Copy(op) | Op::Cast(op) => unary!(op).is(Map),
        Op::Reciprocal(op) => unary!(op).is(Reciprocal),
        Op::TensorScalar(op)
        | Op::TensorScalarPointer(op)
        | Op::TensorScalarBits(op)
        | Op::TensorScalarPointerBits(op) => {
            unary!(op).fetches(&[&op.scalar0, &op.scalar1]).is(Map)
        }
        Op::TensorScalarReduce(op)
        | Op::TensorScalarCumulative(op)
        | Op::TransposeTensorScalar(op) => {
            unary!(op).fetches(&[&op.scalar0, &op.scalar1]).is(Stream)
        }
        Op::TensorScalars(op) | Op::TensorScalarsBits(op) | Op::TensorScalarPairs(op) => {
            unary!(op).is(Stream)
        }
        Op::AddressArithmetic(op) => unary!(op).fetches(&[&op.scalar0, &op.scalar1]).is(Stream),
        Op::RangeCheck(op) => it
            .reads(&op.src, op.src_type)
            .fetches(&[&op.base, &op.size])
            .is(Stream),

        Op::TensorTensor(op)
        | Op::TensorTensorBits(op)
        | Op::AddBf16(op)
        | Op::SubtractBf16(op)
        | Op::MultiplyBf16(op)
        | Op::CopyPredicated(op)
        | Op::CastPredicated(op)
        | Op::BatchNormBackward(op) => binary!(op).is(Zip),
        Op::ScalarTensorTensor(op)
        | Op::ScalarTensorTensorBits(op)
        | Op::Scan(op)
        | Op::SelectReduce(op) => binary!(op).fetches(&[&op.scalar]).is(Zip),
        Op::BatchNormSums(op) => binary!(op).is(Zip),
        Op::BatchNormSums2(op) => binary!(op).is(Zip),

        Op::Reduce(op)
        | Op::ReduceBits(op)
        | Op::ReduceAddBf16(op)
        | Op::ReduceMaxBf16(op)
        | Op::Cumulative(op)
        | Op::CumulativeBits(op)
        | Op::Shuffle(op)
        | Op::Transpose(op)
        | Op::TransposeReduce(op)
        | Op::TransposeReduceBits(op) => unary!(op).is(Stream),
        Op::BatchNormStats(op)
        | Op::BatchNormStats2(op)
        | Op::BatchNormAggregate(op)
        | Op::TransposeBatchNormStats2(op)
        | Op::Max8(op)
        | Op::FindIndex8(op) => unary!(op).is(Stream),
        Op::Pool(op) | Op::MaxPoolSelect(op) => unary!(op).is(Stream),
        Op::MatchReplace8(op) => unary!(op).is(Stream),
        Op::RangeSelect(op) => unary!(op).fetches(&[&op.bound0, &op.bound1]).is(Stream),
        Op::AffineSelect(op) => unary!(op).is(Stream),
        Op::Dropout(op) => unary!(op).is(Stream),
        Op::Dequantize(op) => unary!(op).is(Stream),
        Op::Nonzero(op) => unary!(op).is(Stream),
        Op::LaneReduce(op) | Op::LaneReduceBits(op) => {
            unary!(op).is(AcrossPartitions(op.partitions))
        }
        Op::ScalarSelect(op) => it
            .reads(&op.src, op.dtype)
            .writes(&op.dst, op.dtype)
            .is(Stream),
        Op::FillPredicated(op) => it
            .reads(&op.predicate, op.predicate_type)
            .writes(&op.dst, op.dst_type)
            .is(Stream),
        Op::Gather(op) => it
            .reads(&op.indices, op.index_type)
            .writes(&op.dst, op.dst_type)
            .is(Stream),
        Op::IndirectCopy(op) => it.writes(&op.dst, op.dst_type).is(Stream),
        // The cycles that the NKI reference estimates.
        Op::TopK(op) => {
            let cycles = 4 * u64::from(op.n) + u64::from(op.k);
            it.reads(&op.src, op.dtype)
                .writes(&op.indices, Dtype::U32)
                .writes(&op.values, op.dtype)
                .takes(cycles)
                .is(Stream)
        }
        // No source gives its time, but a sort compares each element about log n times.
        Op::Sort(op) => {
            let elements = u64::from(op.src.pattern.counts[0]).max(1);
            unary!(op)
                .takes(elements * u64::from(elements.ilog2()))
                .is(Stream)
        }
        Op::SequenceBounds(op) => unary!(op).is(Stream),
        Op::CopyToCore(op) => unary!(op).is(Stream),

        Op::Memset(op) => it.writes(&op.dst, op.dtype).is(Fill),
        Op::RandomRange(op) => it
            .writes(&op.dst, op.dtype)
            .fetches(&[&op.min, &op.max])
            .is(Stream),
        Op::Rng(op) | Op::RegisterStore(op) | Op::ReadIndices(op) => {
            it.writes(&op.dst, op.dtype).is(Stream)
        }
        Op::Iota(op) => it.writes(&op.dst, op.dtype).is(Stream),
        Op::RandomGetState(op) => it.writes(&op.dst, op.dtype).is(Stream),

        Op::LoadMatchValues(op)
        | Op::LoadScalars(op)
        | Op::LoadScalarsBits(op)
        | Op::BatchNormLoad(op) => it.reads(&op.src, op.dtype).is(Stream),
        Op::BatchNormLoad2(op) => it.reads(&op.src, op.dtype).is(Stream),
        Op::LoadGatherTable(op) => it.reads(&op.src, op.dtype).is(Stream),
        Op::RegisterLoad(op) => it.reads(&op.src, op.dtype).is(Stream),
        Op::EmbeddingUpdate(op) => it.reads(&op.src, op.src_type).is(Stream),
        Op::UpdateEmbedding(op) => it.reads(&op.src, op.src_type).is(Stream),
        // What an operator does with its tensors is unknown, but it must at least pass over them.
        Op::CustomArgument(op) => {
            let elements = op.shape.iter().fold(1u64, |product, &size| {
                product.saturating_mul(size.max(1).into())
            });
            it.takes(elements.div_ceil(GPSIMD_CORES)).is(Stream)
        }
        Op::EngineNop(_) => return None,
        _ if op.opcode().engines.contains(&opentrn_isa::Engine::Sp) => return None,
        _ => it.is(Stream),
    })
}
