//! What an instruction asks of the chip, whatever that costs.

use crate::layouts::{
    ClearSemaphores, Dge, FunctionBegin, IndirectDma, Semaphores, SwapQueues, Trigger,
};
use crate::{Memory, Operand, PerfMode};

/// From this distance in bytes, neighbouring elements no longer come in one access to SBUF
/// (Trainium architecture guide, "Performance consideration" of SBUF and PSUM).
const FAR_BYTES: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work<'a> {
    /// The sequencer hands it to its engine.
    Compute(Compute),
    /// The sequencer carries it out itself.
    Control(Control),
    /// Plain control, with a second wait and update.
    Semaphores(&'a Semaphores),
    Clear(&'a ClearSemaphores),
    SwapQueues(&'a SwapQueues),
    /// Takes no time, and says which function the instructions after it belong to.
    FunctionBegin(&'a FunctionBegin),
    /// Starts a block of descriptors from the NEFF.
    Trigger(&'a Trigger),
    /// Starts the transfer that it describes. With `combines`, that is combined with the data that
    /// is there.
    Described {
        dma: Dge,
        combines: bool,
    },
    /// Takes no time, and completes the description before it.
    Extension {
        combines: bool,
    },
    IndirectDma(&'a IndirectDma),
    /// Starts a collective, a send or a receive.
    Exchange,
    /// No public source says what it takes, so it cannot be timed.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Control {
    /// A label, which the runtime takes out.
    Nothing,
    /// Works on semaphores or registers.
    Plain,
    /// Registers decide what runs after it.
    Jump,
    Call,
    /// A barrier of the engines too.
    Return,
    /// Waits for the engine's earlier instructions.
    Drain,
    /// Fills a register from memory.
    Load,
    Store,
    EngineBarrier,
    /// With its id.
    CoreBarrier(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compute {
    /// Loads a set of activation tables.
    Tables,
    Weights(WeightsWork),
    Matmul(MatmulWork),
    Vector(VectorWork),
}

/// How an engine walks one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Walk {
    pub element_bytes: u8,
    /// The innermost step, in elements, without its sign.
    pub step: u16,
    pub psum: bool,
}

impl Walk {
    pub fn is_far(self) -> bool {
        u32::from(self.step) * u32::from(self.element_bytes) >= FAR_BYTES
    }

    /// Whether two elements come in one word.
    pub fn is_packed(self) -> bool {
        self.element_bytes == 2 && self.step == 1
    }
}

impl From<&Operand> for Walk {
    fn from(operand: &Operand) -> Walk {
        let loops = operand.pattern.loops();
        let moving = loops.into_iter().find(|&(count, _)| count > 1);
        let step = moving.map_or(1, |(_, step)| step.unsigned_abs());
        Walk {
            element_bytes: operand.element_bytes,
            // Listed elements are taken to lie near each other, but not side by side.
            step: if operand.is_listed { 2 } else { step },
            psum: matches!(operand.address.place(), Some((Memory::Psum, ..))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightsWork {
    pub columns: u8,
    pub walk: Walk,
    /// Whether the columns come as four bands at once, each on its own bus.
    pub in_bands: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatmulWork {
    /// Of the moving operand.
    pub columns: u32,
    /// Elements of four bytes take two cycles, and all others one.
    pub walk: Walk,
    /// A bit for each 32 by 32 part of the array that it takes.
    pub tiles: u16,
    pub perf: PerfMode,
    pub transposes: bool,
    pub flops: f32,
}

impl MatmulWork {
    /// Of the array's four bands of rows.
    pub fn share_of_rows(&self) -> f64 {
        let used = (0..4).filter(|band| self.tiles >> (4 * band) & 0xf != 0);
        used.count() as f64 / 4.0
    }
}

/// What decides the cycles that an element takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VectorKind {
    /// A copy, a cast or an operation with scalars.
    Map,
    /// Two inputs, element by element.
    Zip,
    /// The same, in an instruction that can take two 16-bit elements at once.
    PackedZip,
    /// Two inputs, and each result depends on the one before.
    Recurrence,
    Fill,
    /// A function from the activation tables.
    Function,
    Divide,
    /// Four elements a cycle, by the Trainium3 architecture guide.
    FourWide,
    /// A reduction over this many partitions.
    AcrossPartitions(u8),
    /// A reduction, or anything else that takes an element a cycle.
    Serial,
}

/// An instruction of the Scalar, Vector or GpSimd Engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VectorWork {
    pub kind: VectorKind,
    /// In each partition of its longest operand.
    pub elements: u32,
    pub sources: [Option<Walk>; 2],
    pub destination: Option<Walk>,
    /// How many scalars it fetches for each partition.
    pub pointers: u8,
}

impl VectorWork {
    /// With operands that are nothing special.
    pub const fn new(kind: VectorKind, elements: u32) -> VectorWork {
        VectorWork {
            kind,
            elements,
            sources: [None; 2],
            destination: None,
            pointers: 0,
        }
    }

    pub fn walks(&self) -> impl Iterator<Item = Walk> {
        let [first, second] = self.sources;
        [first, second, self.destination].into_iter().flatten()
    }
}
