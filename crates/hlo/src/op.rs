//! Operations and their attributes. Their meaning is that of XLA's "Operation semantics".

use crate::{
    ComputationId, Convolution, DotDims, IndexDims, Layout, Literal, PadDim, SliceDim, WindowDim,
    spelled,
};

spelled! {
    /// Element-wise, with one operand. The result has the operand's type, except for `IsFinite`,
    /// and for the `Abs`, `Real` and `Imag` of a complex number.
    UnaryOp {
        Abs = "abs", Acos = "acos", Acosh = "acosh", Asin = "asin", Asinh = "asinh", Atanh = "atanh", Cbrt = "cbrt",
        Ceil = "ceil", CountLeadingZeros = "count-leading-zeros", Cos = "cosine", Cosh = "cosh", Erf = "erf",
        Exp = "exponential", Exp2 = "exp2", Expm1 = "exponential-minus-one", Floor = "floor", Imag = "imag",
        IsFinite = "is-finite", Log = "log", Log1p = "log-plus-one", Log2 = "log2",
        Logistic = "logistic", Negate = "negate", Not = "not",
        Popcount = "popcnt", Real = "real", RoundNearestAfz = "round-nearest-afz",
        RoundNearestEven = "round-nearest-even", Rsqrt = "rsqrt", Sign = "sign", Sin = "sine", Sinh = "sinh",
        Sqrt = "sqrt", Tan = "tan", Tanh = "tanh",
    }
}

spelled! {
    /// Element-wise, with two operands of the result's shape, or for `Complex` of its parts'.
    BinaryOp {
        Add = "add", And = "and", Atan2 = "atan2", Divide = "divide", Maximum = "maximum", Minimum = "minimum",
        Multiply = "multiply", Or = "or", Power = "power", Remainder = "remainder", ShiftLeft = "shift-left",
        ShiftRightArithmetic = "shift-right-arithmetic", ShiftRightLogical = "shift-right-logical",
        Subtract = "subtract", Xor = "xor", Complex = "complex",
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
    FftKind { Forward = "FFT", Inverse = "IFFT", FromReal = "RFFT", ToReal = "IRFFT" }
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
    /// (a, b, c), for `a * b + c` with one rounding.
    Fma,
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
    Fft(Fft),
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
    /// Only with `transpose_a`.
    pub conjugate_a: bool,
}

/// Over the last dimensions. An inverse divides by their lengths.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fft {
    pub kind: FftKind,
    /// The last is that of the real side, if there is one. The complex side then has half, plus 1.
    pub lengths: Vec<usize>,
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
            Op::Fma => "fma",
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
            Op::Fft(_) => "fft",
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
                | Fma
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
