//! Operations and their attributes. Their meaning is that of XLA's "Operation semantics".

use crate::{ComputationId, Layout, Literal, spelled};

spelled! {
    /// Element-wise, with one operand. The result has the operand's type, except for `IsFinite`.
    UnaryOp {
        Abs = "abs", Acos = "acos", Acosh = "acosh", Asin = "asin", Asinh = "asinh", Atanh = "atanh", Cbrt = "cbrt",
        Ceil = "ceil", CountLeadingZeros = "count-leading-zeros", Cos = "cosine", Cosh = "cosh", Erf = "erf",
        Exp = "exponential", Expm1 = "exponential-minus-one", Floor = "floor", Imag = "imag", IsFinite = "is-finite",
        Log = "log", Log1p = "log-plus-one", Logistic = "logistic", Negate = "negate", Not = "not",
        Popcount = "popcnt", Real = "real", RoundNearestAfz = "round-nearest-afz",
        RoundNearestEven = "round-nearest-even", Rsqrt = "rsqrt", Sign = "sign", Sin = "sine", Sinh = "sinh",
        Sqrt = "sqrt", Tan = "tan", Tanh = "tanh",
    }
}

spelled! {
    /// Element-wise, with two operands of the result's shape.
    BinaryOp {
        Add = "add", And = "and", Atan2 = "atan2", Divide = "divide", Maximum = "maximum", Minimum = "minimum",
        Multiply = "multiply", Or = "or", Power = "power", Remainder = "remainder", ShiftLeft = "shift-left",
        ShiftRightArithmetic = "shift-right-arithmetic", ShiftRightLogical = "shift-right-logical",
        Subtract = "subtract", Xor = "xor",
    }
}

impl BinaryOp {
    pub fn commutes(self) -> bool {
        matches!(
            self,
            Self::Add
                | Self::Multiply
                | Self::Maximum
                | Self::Minimum
                | Self::And
                | Self::Or
                | Self::Xor
        )
    }
}

spelled! {
    Direction { Eq = "EQ", Ne = "NE", Lt = "LT", Le = "LE", Gt = "GT", Ge = "GE" }
}

impl Direction {
    /// The direction that means the same with the operands exchanged.
    pub fn mirrored(self) -> Self {
        match self {
            Self::Lt => Self::Gt,
            Self::Le => Self::Ge,
            Self::Gt => Self::Lt,
            Self::Ge => Self::Le,
            symmetric => symmetric,
        }
    }
}

spelled! {
    RngAlgorithm { Default = "rng_default", ThreeFry = "rng_three_fry", Philox = "rng_philox" }
}

spelled! {
    RngDistribution { Uniform = "rng_uniform", Normal = "rng_normal" }
}

spelled! {
    CollectiveKind {
        AllGather = "all-gather", AllReduce = "all-reduce", AllToAll = "all-to-all",
        CollectiveBroadcast = "collective-broadcast", CollectivePermute = "collective-permute", ReduceScatter = "reduce-scatter",
    }
}

/// What an instruction does. Each comment lists the operands; sizes come from the instruction's own
/// shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Parameter(usize),
    /// Always an array: the readers turn a tuple constant into a `Tuple` of constants.
    Constant(Literal),
    Iota {
        dimension: usize,
    },
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// `total_order` sorts floats as -NaN < -inf < -0 < +0 < +inf < +NaN.
    Compare {
        direction: Direction,
        total_order: bool,
    },
    /// (pred, on_true, on_false). The predicate may be a scalar.
    Select,
    /// (min, x, max). The bounds may be scalars.
    Clamp,
    Convert,
    /// Between widths, the narrower side has one more dimension, the last.
    BitcastConvert,
    ReducePrecision {
        exponent_bits: u32,
        mantissa_bits: u32,
    },
    /// The identity, on any shape.
    Copy,
    /// The identity, on any shape.
    OptimizationBarrier,
    /// Reads the operand's memory, laid out as `from`, as the result laid out as `to`.
    Bitcast {
        from: Layout,
        to: Layout,
    },
    /// Operand dimension `i` becomes result dimension `dimensions[i]`. Its size is the same, or 1.
    Broadcast {
        dimensions: Vec<usize>,
    },
    Reshape,
    /// Result dimension `i` is operand dimension `permutation[i]`.
    Transpose {
        permutation: Vec<usize>,
    },
    Reverse {
        dimensions: Vec<usize>,
    },
    Slice(Vec<SliceDim>),
    /// (x, scalar)
    Pad(Vec<PadDim>),
    Concatenate {
        dimension: usize,
    },
    /// (x, one scalar start for each dimension). Starts are clamped so that the slice fits.
    DynamicSlice,
    /// (x, update, one scalar start for each dimension). Starts are clamped so that the update
    /// fits.
    DynamicUpdateSlice,
    /// (x, indices)
    Gather(Box<Gather>),
    /// (N arrays, indices, N updates)
    Scatter(Box<Scatter>),
    /// (lhs, rhs). The result's dimensions are batch, then lhs free, then rhs free.
    Dot(Box<DotDims>),
    /// (input, kernel)
    Convolution(Box<Convolution>),
    /// (N arrays, N scalar initial values). The reducer takes N accumulators, then N values.
    Reduce {
        dimensions: Vec<usize>,
        reducer: ComputationId,
    },
    /// (N arrays, N scalar initial values)
    ReduceWindow {
        window: Vec<WindowDim>,
        reducer: ComputationId,
    },
    /// (x, source, scalar initial value)
    SelectAndScatter {
        window: Vec<WindowDim>,
        select: ComputationId,
        scatter: ComputationId,
    },
    /// (N arrays). The comparator takes a pair of scalars for each array and says "less than".
    Sort {
        dimension: usize,
        stable: bool,
        comparator: ComputationId,
    },
    /// (x) -> (values, s32 indices), along the last dimension.
    TopK {
        k: usize,
        largest: bool,
    },
    /// (x, scale, offset) -> (y, mean, variance)
    BatchNormTraining(BatchNorm),
    /// (x, scale, offset, mean, variance)
    BatchNormInference(BatchNorm),
    /// (x, scale, mean, variance, dy) -> (dx, dscale, doffset)
    BatchNormGrad(BatchNorm),
    Cholesky {
        lower: bool,
    },
    /// (a, b)
    TriangularSolve(TriangularSolve),
    /// (a, b): the bounds, or the mean and deviation.
    Rng(RngDistribution),
    /// The next words of the device's generator, as `u32[2]`, `u32[4]` or `u64[2]`. `Rng` takes its
    /// key from there.
    RngState,
    /// (state) -> (state, bits)
    RngBitGenerator(RngAlgorithm),
    Tuple,
    GetTupleElement(usize),
    Call(ComputationId),
    /// Means the same as `Call`.
    Fusion(ComputationId),
    /// Applies a scalar computation element by element.
    Map(ComputationId),
    /// (state)
    While {
        condition: ComputationId,
        body: ComputationId,
    },
    /// (selector, one argument for each branch). A `pred` picks branch 0 when true; an `s32` that
    /// is out of range picks the last branch.
    Conditional {
        branches: Vec<ComputationId>,
    },
    CustomCall(Box<CustomCall>),
    Collective(Box<Collective>),
    /// (x) -> token. It does not wait for the receiver.
    Send(Box<Route>),
    /// Waits for the next of what its peer sends here.
    Receive(Box<Route>),
    ReplicaId,
    PartitionId,
    /// Joins tokens.
    AfterAll,
    /// (x, token) -> x
    AddDependency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SliceDim {
    pub start: usize,
    pub limit: usize,
    pub stride: usize,
}

/// Negative edges cut elements off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PadDim {
    pub low: i64,
    pub high: i64,
    pub interior: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowDim {
    pub size: usize,
    pub stride: usize,
    pub pad_low: i64,
    pub pad_high: i64,
    /// Spreads the input (`lhs_dilate`).
    pub base_dilation: usize,
    /// Spreads the window (`rhs_dilate`).
    pub window_dilation: usize,
    pub reversed: bool,
}

impl PadDim {
    /// The padded size of a dimension.
    pub fn size(&self, size: usize) -> usize {
        (self.low + (size + size.saturating_sub(1) * self.interior) as i64 + self.high).max(0)
            as usize
    }

    /// The elements of a dimension that negative edges leave.
    pub fn kept(&self, size: usize) -> std::ops::Range<usize> {
        let cut = |edge: i64| (edge.min(0).unsigned_abs() as usize).div_ceil(self.interior + 1);
        cut(self.low)..size.saturating_sub(cut(self.high))
    }
}

impl WindowDim {
    /// What happens to the input before the window slides over it.
    pub fn padding(&self) -> PadDim {
        PadDim {
            low: self.pad_low,
            high: self.pad_high,
            interior: self.base_dilation - 1,
        }
    }

    /// Stride 1, with no padding or dilation.
    pub fn of_size(size: usize) -> Self {
        Self {
            size,
            stride: 1,
            pad_low: 0,
            pad_high: 0,
            base_dilation: 1,
            window_dilation: 1,
            reversed: false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DotDims {
    pub lhs_batch: Vec<usize>,
    pub rhs_batch: Vec<usize>,
    pub lhs_contracting: Vec<usize>,
    pub rhs_contracting: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// One for each spatial dimension.
    pub window: Vec<WindowDim>,
    pub input_batch: usize,
    pub input_feature: usize,
    pub input_spatial: Vec<usize>,
    pub kernel_input_feature: usize,
    pub kernel_output_feature: usize,
    pub kernel_spatial: Vec<usize>,
    pub output_batch: usize,
    pub output_feature: usize,
    pub output_spatial: Vec<usize>,
    pub feature_groups: usize,
    pub batch_groups: usize,
}

/// How gather and scatter pair a window of the operand with each index vector.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct IndexDims {
    /// The dimensions of the result (gather's `offset_dims`) or updates (`update_window_dims`) that
    /// span a window.
    pub window_dims: Vec<usize>,
    /// The operand's dimensions that the window lacks (`collapsed_slice_dims`,
    /// `inserted_window_dims`).
    pub collapsed_dims: Vec<usize>,
    /// The operand's dimension for each part of an index vector (`start_index_map`,
    /// `scatter_dims_to_operand_dims`).
    pub index_map: Vec<usize>,
    pub operand_batching_dims: Vec<usize>,
    pub indices_batching_dims: Vec<usize>,
    /// May equal the rank of the indices, for vectors of one element.
    pub index_vector_dim: usize,
}

/// Starts are clamped so that each slice fits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gather {
    pub dims: IndexDims,
    pub slice_sizes: Vec<usize>,
}

/// A window that does not fit whole is dropped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    pub dims: IndexDims,
    /// Takes N old values, then N updates.
    pub combiner: ComputationId,
    pub unique_indices: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BatchNorm {
    pub feature_index: usize,
    pub epsilon_bits: u32,
}

impl BatchNorm {
    pub fn epsilon(self) -> f32 {
        f32::from_bits(self.epsilon_bits)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TriangularSolve {
    pub left_side: bool,
    pub lower: bool,
    pub unit_diagonal: bool,
    pub transpose_a: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CustomCall {
    pub target: String,
    pub backend_config: Vec<u8>,
    pub called: Vec<ComputationId>,
    pub has_side_effect: bool,
}

/// What the numbers in a collective's groups are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    /// Each partition has groups of its own.
    Replicas,
    /// Each replica has groups of its own.
    Partitions,
    /// Replicas, with all their partitions.
    WholeReplicas,
    Ranks,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Collective {
    pub kind: CollectiveKind,
    pub scope: Scope,
    /// Replica groups, where none means all; for a permutation, (source, target) pairs.
    pub groups: Vec<Vec<usize>>,
    /// The dimension that is gathered, scattered or split.
    pub dimension: Option<usize>,
    pub reducer: Option<ComputationId>,
}

/// Who is at the other end of a send or a receive.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Route {
    /// This rank, in a program that was written for one rank.
    Peer(usize),
    /// One half of this permute. A rank that is no source sends nothing, and one that is no target
    /// receives zeros.
    Pairs(Collective),
}

impl Op {
    /// XLA's name for the opcode.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Parameter(_) => "parameter",
            Op::Constant(_) => "constant",
            Op::Iota { .. } => "iota",
            Op::Unary(op) => op.name(),
            Op::Binary(op) => op.name(),
            Op::Compare { .. } => "compare",
            Op::Select => "select",
            Op::Clamp => "clamp",
            Op::Convert => "convert",
            Op::BitcastConvert => "bitcast-convert",
            Op::ReducePrecision { .. } => "reduce-precision",
            Op::Copy => "copy",
            Op::OptimizationBarrier => "opt-barrier",
            Op::Bitcast { .. } => "bitcast",
            Op::Broadcast { .. } => "broadcast",
            Op::Reshape => "reshape",
            Op::Transpose { .. } => "transpose",
            Op::Reverse { .. } => "reverse",
            Op::Slice(_) => "slice",
            Op::Pad(_) => "pad",
            Op::Concatenate { .. } => "concatenate",
            Op::DynamicSlice => "dynamic-slice",
            Op::DynamicUpdateSlice => "dynamic-update-slice",
            Op::Gather(_) => "gather",
            Op::Scatter(_) => "scatter",
            Op::Dot(_) => "dot",
            Op::Convolution(_) => "convolution",
            Op::Reduce { .. } => "reduce",
            Op::ReduceWindow { .. } => "reduce-window",
            Op::SelectAndScatter { .. } => "select-and-scatter",
            Op::Sort { .. } => "sort",
            Op::TopK { .. } => "topk",
            Op::BatchNormTraining(_) => "batch-norm-training",
            Op::BatchNormInference(_) => "batch-norm-inference",
            Op::BatchNormGrad(_) => "batch-norm-grad",
            Op::Cholesky { .. } => "cholesky",
            Op::TriangularSolve(_) => "triangular-solve",
            Op::Rng(_) => "rng",
            Op::RngState => "rng-get-and-update-state",
            Op::RngBitGenerator(_) => "rng-bit-generator",
            Op::Tuple => "tuple",
            Op::GetTupleElement(_) => "get-tuple-element",
            Op::Call(_) => "call",
            Op::Fusion(_) => "fusion",
            Op::Map(_) => "map",
            Op::While { .. } => "while",
            Op::Conditional { .. } => "conditional",
            Op::CustomCall(_) => "custom-call",
            Op::Collective(collective) => collective.kind.name(),
            Op::Send(_) => "send",
            Op::Receive(_) => "recv",
            Op::ReplicaId => "replica-id",
            Op::PartitionId => "partition-id",
            Op::AfterAll => "after-all",
            Op::AddDependency => "add-dependency",
        }
    }

    /// Whether each element of the result depends only on the operands' elements at the same index.
    pub fn is_elementwise(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Unary(_)
                | Binary(_)
                | Compare { .. }
                | Select
                | Clamp
                | Convert
                | ReducePrecision { .. }
        )
    }

    /// Whether other ranks, or later draws of random numbers, would notice if this were left out.
    pub fn has_effect(&self) -> bool {
        matches!(
            self,
            Op::Collective(_) | Op::Send(_) | Op::Receive(_) | Op::Rng(_) | Op::RngState
        )
    }

    /// The computations that this calls.
    pub fn called(&self) -> Vec<ComputationId> {
        match self {
            Op::Scatter(scatter) => vec![scatter.combiner],
            Op::Reduce { reducer: one, .. } | Op::ReduceWindow { reducer: one, .. } => vec![*one],
            Op::Sort {
                comparator: one, ..
            }
            | Op::Call(one)
            | Op::Fusion(one)
            | Op::Map(one) => vec![*one],
            Op::SelectAndScatter {
                select: a,
                scatter: b,
                ..
            }
            | Op::While {
                condition: a,
                body: b,
            } => vec![*a, *b],
            Op::Conditional { branches } => branches.clone(),
            Op::CustomCall(call) => call.called.clone(),
            Op::Collective(collective) => collective.reducer.into_iter().collect(),
            _ => Vec::new(),
        }
    }

    /// As [`Op::called`], to change them.
    pub fn called_mut(&mut self) -> Vec<&mut ComputationId> {
        match self {
            Op::Scatter(scatter) => vec![&mut scatter.combiner],
            Op::Reduce { reducer: one, .. } | Op::ReduceWindow { reducer: one, .. } => vec![one],
            Op::Sort {
                comparator: one, ..
            }
            | Op::Call(one)
            | Op::Fusion(one)
            | Op::Map(one) => vec![one],
            Op::SelectAndScatter {
                select: a,
                scatter: b,
                ..
            }
            | Op::While {
                condition: a,
                body: b,
            } => vec![a, b],
            Op::Conditional { branches } => branches.iter_mut().collect(),
            Op::CustomCall(call) => call.called.iter_mut().collect(),
            Op::Collective(collective) => collective.reducer.iter_mut().collect(),
            _ => Vec::new(),
        }
    }
}

impl DotDims {
    pub fn lhs_free(&self, rank: usize) -> Vec<usize> {
        other_dims(rank, &[&self.lhs_batch, &self.lhs_contracting])
    }

    pub fn rhs_free(&self, rank: usize) -> Vec<usize> {
        other_dims(rank, &[&self.rhs_batch, &self.rhs_contracting])
    }
}

impl Convolution {
    /// Batch, feature, then the spatial dimensions.
    pub fn input_order(&self) -> Vec<usize> {
        [
            &[self.input_batch, self.input_feature],
            &self.input_spatial[..],
        ]
        .concat()
    }

    /// Output feature, input feature, then the spatial dimensions.
    pub fn kernel_order(&self) -> Vec<usize> {
        [
            &[self.kernel_output_feature, self.kernel_input_feature],
            &self.kernel_spatial[..],
        ]
        .concat()
    }

    /// Batch, feature, then the spatial dimensions.
    pub fn output_order(&self) -> Vec<usize> {
        [
            &[self.output_batch, self.output_feature],
            &self.output_spatial[..],
        ]
        .concat()
    }
}

impl IndexDims {
    /// The operand's dimension for each of `window_dims`.
    pub fn spanned_dims(&self, operand_rank: usize) -> Vec<usize> {
        other_dims(
            operand_rank,
            &[&self.collapsed_dims, &self.operand_batching_dims],
        )
    }
}

/// The sizes or strides of the dimensions that `which` names.
pub fn pick<T: Copy>(values: &[T], which: &[usize]) -> Vec<T> {
    which.iter().map(|&dim| values[dim]).collect()
}

/// The permutation that undoes `permutation`.
pub fn inverse(permutation: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; permutation.len()];
    permutation
        .iter()
        .enumerate()
        .for_each(|(position, &dim)| inverse[dim] = position);
    inverse
}

/// The dimensions below `rank` that none of the lists names, in order.
pub fn other_dims(rank: usize, lists: &[&[usize]]) -> Vec<usize> {
    (0..rank)
        .filter(|dim| !lists.iter().any(|list| list.contains(dim)))
        .collect()
}
