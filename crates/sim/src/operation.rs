//! Decoded instructions: operands located, types resolved and bounds checked.

use std::ops::Range;

use opentrn_isa::{AffineTest, Chip, Instruction, Pattern, Register, Update, Wait, layouts};
use opentrn_num::simd::Change;
use opentrn_num::{Element, FloatOp, IntegerOp};
use smallvec::SmallVec;

use crate::Error;
use crate::memory::{Loop, View};
use crate::variables::{Span, Var};

pub(crate) type Registers = [u32; Chip::REGISTERS];

/// One slot of a stream.
#[derive(Clone, Copy)]
pub(crate) struct DecodedSlot {
    pub waits: [Wait; 2],
    pub task: Task,
    pub updates: [Update; 2],
}

#[derive(Clone, Copy)]
pub(crate) enum Task {
    Nothing,
    /// An index into the core's operations, which identical instructions share.
    Operation(u32),
    /// An index into the core's triggers.
    Trigger(u32),
    /// The position of the label, and an index into the core's operations for the test.
    Branch {
        target: u32,
        test: u32,
    },
    /// An index into the core's instructions that involve other ranks.
    Collective(u32),
    EngineBarrier,
    CoreBarrier(u32),
    /// The position of the `function_begin`, and the id of the call's table of arguments.
    Call {
        start: u32,
        arguments: u32,
    },
    Return {
        resets_semaphores: bool,
    },
    /// The engine's program ends here.
    End,
    /// It ends here even within a function.
    Exit,
    /// The number of the core barrier that comes before and after it, and an index into the core's
    /// operations.
    CopyToCore {
        barrier: u32,
        operation: u32,
    },
}

#[allow(
    clippy::large_enum_variant,
    reason = "an operation decoded at run time must not allocate"
)]
pub(crate) enum Operation {
    Nothing,
    Compute(Compute),
    LoadWeights(LoadWeights),
    Matmul(Matmul),
    /// Its computation is [`Computation::MatmulMx`].
    MatmulMx(Compute, Opening),
    LoadTables(usize),
    LoadSelectors([u8; 32]),
    Dma(Dma),
    RangeCheck(RangeCheck),
    ClearSemaphores {
        mask: [u32; 8],
        events: bool,
    },
    SetRegisters {
        targets: [Register; 8],
        values: [RegisterInput; 8],
        count: usize,
    },
    Alu(Alu),
    /// Moves elements between registers (or constants) and memory.
    Exchange {
        span: Span,
        element: Element,
        data: [u8; 32],
        direction: Exchange,
    },
    Custom(Box<crate::gpsimd::Call>),
    Sequence(Vec<crate::sequence::Part>),
    /// Has an operand in a register, so it is decoded again each time that it runs. The mask names
    /// the registers.
    Late(Box<(Instruction, Option<layouts::DgeExtension>, u64)>),
    /// Stops the run if it is reached.
    Fault(Error),
}

/// Stops the run unless each address lies less than its size past its base.
#[derive(Clone, Copy)]
pub(crate) struct RangeCheck {
    pub addresses: View,
    pub base: Operand,
    pub size: Operand,
    pub partitions: usize,
}

impl RangeCheck {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        let all = [Some(&self.addresses), self.base.view(), self.size.view()];
        all.into_iter().flatten()
    }
}

/// Offsets in a row of [`crate::memory::Space::State`].
pub(crate) mod state {
    pub const ACCUMULATOR: u32 = 0;
    pub const VECTOR_ACCUMULATOR: u32 = 4;
    /// Three coefficients, the mean and the count.
    pub const BATCH_NORM: u32 = 8;
    pub const MATCH_VALUES: u32 = 32;
    /// Where `match_replace8` found them.
    pub const MATCH_POSITIONS: u32 = 64;
    /// The eight that `load_scalars` loads.
    pub const SCALARS: u32 = 96;
    /// A bit for each four bytes of PSUM, which is filled in only when an observer needs it.
    pub const WRITTEN: u32 = 128;
    /// The first index, the mask, then the entries.
    pub const GATHER_TABLE: u32 = 640;
    pub const GATHER_ENTRIES: u16 = 512;
    /// Six words.
    pub const GPSIMD_RANDOM: u32 = 2704;
    /// Twenty-four words, of which the first six are used.
    pub const VECTOR_RANDOM: u32 = 2752;
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operand {
    /// The bits of one lane.
    Constant(u64),
    /// A view with one element stands for a whole row of it.
    View(View),
}

impl Operand {
    pub const NONE: Operand = Operand::Constant(0);

    pub fn float(value: f32) -> Operand {
        Operand::Constant(value.to_bits().into())
    }

    pub fn view(&self) -> Option<&View> {
        match self {
            Operand::Constant(_) => None,
            Operand::View(view) => Some(view),
        }
    }

    pub fn len(&self) -> usize {
        self.view().map_or(1, View::len)
    }
}

/// Work that reads some operands and writes one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Compute {
    pub computation: Computation,
    pub partitions: usize,
    pub dst: View,
    pub inputs: [Operand; 4],
    /// A row's result may depend on, or overwrite, other rows, so all are read before any is
    /// written.
    pub whole: bool,
}

/// `value op input`, or the other way round. The nth stage takes input n + 1.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stage<Op> {
    pub op: Op,
    pub reversed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Computation {
    /// Input 0, bit for bit.
    Move,
    Floats([Option<Stage<FloatOp>>; 2]),
    Integers([Option<Stage<IntegerOp>>; 2]),
    /// Inputs: source, scale, bias and parameter.
    Activate {
        function: u8,
        reset: bool,
        accumulate: bool,
    },
    ReduceFloats {
        op: FloatOp,
        scale: f32,
    },
    ReduceIntegers(IntegerOp),
    /// Inputs: predicate and value. Writes where the predicate's truth is `when`.
    Select {
        when: bool,
    },
    Iota(Ramp),
    /// Inputs: source and fill.
    AffineSelect(Ramp, AffineTest),
    /// The inputs end to end.
    ConcatenateFloats,
    ConcatenateIntegers,
    Max8,
    /// Inputs: source and match values.
    FindIndex8,
    /// Inputs: source, match values and replacement.
    MatchReplace8,
    /// Inputs: x, dy, mean and inverse deviation.
    GradientSums,
    /// Inputs: x, dy and the loaded parameters.
    BatchNormBackward,
    /// Inputs: indices, table and the value for a miss.
    Gather {
        keep_on_miss: bool,
    },
    /// Inputs: the moving operand, the weights, and in double-row mode the second plane of each.
    Matmul(Product),
    /// Inputs: the moving operand and the weights, scaled and staged as [`QUAD`] planes each.
    MatmulMx(Product),
    /// Inputs: the moving operand, unless it is the identity, and the weights. Each has `depth`
    /// rows.
    Transposition {
        depth: usize,
        is_identity: bool,
    },
    Across(AcrossRows),
    Along(AlongRows),
}

/// Computations that move values between partitions, and so are never split among threads.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AcrossRows {
    Shuffle,
    Transpose {
        masked: bool,
    },
    LaneReduceFloats {
        op: FloatOp,
        scale: f32,
    },
    LaneReduceIntegers(IntegerOp),
    /// Inputs: source and indices. Each 16 partitions share their indices.
    LocalGather {
        run: usize,
    },
    /// Inputs: source, index offset and padding. Only every sixteenth partition takes part.
    Nonzero,
}

/// How the vector engine's accumulator takes in each result, if it does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Accumulation(pub Option<FloatOp>);

/// Computations that walk along each partition, most of them with a value that they carry.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AlongRows {
    /// Inputs: source, scalar and the accumulator's first value.
    ScalarReduce(Option<Stage<FloatOp>>, FloatOp),
    /// The same inputs. Writes the accumulator after each element.
    Cumulative(Option<Stage<FloatOp>>, Stage<FloatOp>),
    /// Inputs: two sources and the first carried value.
    Scan([Option<Stage<FloatOp>>; 2]),
    /// Inputs: predicate, source, the other value and the accumulator's first value.
    SelectReduce {
        when: bool,
        fold: Accumulation,
    },
    /// Inputs: source, two bounds and the accumulator's first value.
    RangeSelect {
        tests: [FloatOp; 2],
        base: f32,
        fill: f32,
        fold: Accumulation,
    },
    /// Inputs: predicate, source and the destination's own bits.
    CastSelect,
    /// Count, mean and sum of squared deviations, of the even and then of the odd elements.
    Statistics,
    /// Mean and variance from such triples.
    Aggregate,
    /// `state` is the generator's place.
    Random {
        state: u32,
    },
    /// Inputs: source and rate.
    Dropout {
        state: u32,
        keep_rate: bool,
    },
    /// Inputs: source, the scalar that is subtracted first, and the accumulator's first value.
    Exponential(Accumulation),
    /// Each element becomes the fold of its group of neighbours up to there.
    RunningFloats {
        op: FloatOp,
        group: usize,
    },
    RunningIntegers {
        op: IntegerOp,
        group: usize,
    },
    /// Inputs: the bits of `element`s, and what is added to each position.
    Sort {
        element: Element,
        descending: bool,
    },
    SequenceBounds,
    /// From bytes to the values that they pack.
    Unpack(crate::execute::Packed),
}

impl AlongRows {
    pub fn writes_accumulator(self) -> bool {
        match self {
            AlongRows::ScalarReduce(..) | AlongRows::Cumulative(..) => true,
            AlongRows::SelectReduce { fold, .. }
            | AlongRows::RangeSelect { fold, .. }
            | AlongRows::Exponential(fold) => fold.0.is_some(),
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ramp {
    pub base: i32,
    pub partition_step: i32,
    pub pattern: Pattern<4>,
}

/// The values in one microscaled element.
pub(crate) const QUAD: usize = 4;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Product {
    /// The rows of each input.
    pub depth: usize,
    /// For the moving operand and for the weights.
    pub changes: [Change; 2],
    /// Whether it adds to its destination. PSUM's written bits decide that as it is issued.
    pub adds: bool,
}

/// How a matmul treats the sums that PSUM holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Opening {
    /// How many banks to mark as unwritten first.
    pub fresh_banks: usize,
    /// Adds even to cells that are marked as unwritten.
    pub always_add: bool,
}

/// A rectangle of the 128 by 128 array.
#[derive(Clone, Debug)]
pub(crate) struct ArrayTile {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

#[derive(Clone)]
pub(crate) struct LoadWeights {
    /// In the order of the array's columns.
    pub src: View,
    /// In double-row mode, each cell's second weight.
    pub second_plane: Option<View>,
    pub change: Change,
    pub tile: ArrayTile,
    pub transpose: bool,
}

pub(crate) struct Matmul {
    pub opening: Opening,
    pub change: Change,
    pub src: View,
    /// In double-row mode, the elements that meet each cell's second weight.
    pub second_plane: Option<View>,
    /// The destination of a product, and that of a transpose. Only the loaded weights say which
    /// this is.
    pub sums: Result<View, Error>,
    pub moved: Result<View, Error>,
    pub tile: ArrayTile,
}

/// One side of a transfer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Side {
    pub span: Span,
    pub element: Element,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum TransferKind {
    Copy,
    /// Converts the sources to fp32, combines them in order, and converts the result.
    Combine(FloatOp),
    Transpose {
        rows: usize,
        columns: usize,
        element_bytes: usize,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Transfer {
    pub kind: TransferKind,
    pub sources: SmallVec<[Side; 1]>,
    pub dst: Side,
}

/// Runs at `offset`, repeated by two loops, before any bounds check.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub var: Var,
    pub offset: i64,
    pub run: usize,
    pub loops: [Loop; 2],
}

/// Where each run of one side of an indirect transfer lies.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Runs {
    Strided(Window),
    /// An index, which counts steps of the window's inner loop, for each run.
    Indexed {
        window: Window,
        indices: Window,
        skip: bool,
    },
    /// A device address for each run.
    Addressed {
        addresses: Window,
        run: usize,
    },
}

/// What a DMA adds to which semaphore when it is done, and the queue in which it keeps its order.
#[derive(Clone, Copy)]
pub(crate) struct Completion {
    pub queue: usize,
    pub semaphore: u8,
    pub amount: u32,
}

pub(crate) struct Dma {
    pub work: DmaWork,
    pub completion: Completion,
}

#[derive(Clone)]
#[allow(
    clippy::large_enum_variant,
    reason = "an operation decoded at run time must not allocate"
)]
pub(crate) enum DmaWork {
    Skipped,
    Direct(Transfer),
    Indirect {
        count: usize,
        src: (Runs, Element),
        dst: (Runs, Element),
        combine: Option<FloatOp>,
    },
    /// Each index names a row of `src`, which becomes the next column of `dst`.
    GatherTranspose {
        indices: Window,
        src: Window,
        dst: Window,
        skip: bool,
    },
}

/// The descriptors that one trigger starts.
pub(crate) struct Block {
    pub transfers: Result<Vec<Transfer>, Error>,
    pub completion: Completion,
}

#[derive(Clone, Copy)]
pub(crate) enum RegisterInput {
    Constant(u64),
    /// The low half, and the high half of a 64-bit value.
    Registers(Register, Option<Register>),
}

#[derive(Clone, Copy)]
pub(crate) enum ScalarOp {
    Left,
    Float(FloatOp),
    Integer(IntegerOp),
}

/// Arithmetic on registers. A branch's test is one without a destination.
#[derive(Clone, Copy)]
pub(crate) struct Alu {
    pub op: ScalarOp,
    pub inputs: [RegisterInput; 2],
    pub dst: Option<(Register, Option<Register>)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exchange {
    Load,
    Store,
    StoreConstants,
}

impl Exchange {
    /// Those of 32 registers.
    pub const MAX_BYTES: usize = 128;
}
