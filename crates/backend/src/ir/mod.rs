//! The kernel IR: one sequential program on virtual buffers.
//!
//! A kernel means what its statements do when run one after another. The back end finds the
//! parallelism. Buffers are untyped bytes that can be written many times; one lives from its first
//! mention to its last. One that is mentioned only inside a loop keeps nothing from one iteration
//! to the next.

mod builder;
mod function;
mod op;
mod operand;
mod operator;
mod text;
mod view;

pub use builder::Builder;
pub use function::Function;
pub use op::{Op, Role};
pub use opentrn_isa::{
    Accumulate, AffineTest, AluOp, Chip, CollectiveKind, Dtype, Engine, LaneReduceOp, Reverse, Word,
};
pub use opentrn_neff::{Bytes, DType, Location as Origin, Tensor};
pub(crate) use operator::is_short;
pub use operator::{Operator, from_hex};
pub use view::{Column, Dim, Dims, Region, Scalar, View, ViewRef, bytes_of};

#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    pub chip: &'static Chip,
    pub name: String,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub buffers: Vec<Buffer>,
    /// For the first so many buffers: a tile's fixed address, if it has one. Such tiles may overlap
    /// each other, are never spilled, and keep their data across control flow.
    pub pinned: Vec<Option<u32>>,
    /// The first is the unknown origin.
    pub origins: Vec<Origin>,
    pub statements: Vec<Statement>,
}

impl Kernel {
    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.index()]
    }

    pub fn pin(&self, id: BufferId) -> Option<u32> {
        self.pinned.get(id.index()).copied().flatten()
    }

    pub fn space<D>(&self, view: &View<D>) -> &Space {
        &self.buffer(view.buffer).space
    }

    /// Declares a buffer, and returns a view of all of it.
    pub fn add_buffer(&mut self, space: Space, dtype: Dtype, partitions: u32, bytes: u64) -> View {
        let buffer = BufferId(self.buffers.len() as u32);
        let elements = u32::try_from(bytes / bytes_of(dtype)).unwrap_or(u32::MAX);
        let view = View::<()> {
            buffer,
            dtype,
            ..View::default()
        }
        .rows(0, partitions)
        .run(0, elements);
        self.buffers.push(Buffer {
            space,
            partitions: view.partitions,
            bytes,
        });
        view
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId(pub u32);

impl BufferId {
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Buffer {
    pub space: Space,
    /// 1 in HBM. A tile starts at the chip's partition 0.
    pub partitions: u8,
    /// In each partition.
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Space {
    Sbuf,
    /// Starts a bank, and has whole banks to itself.
    Psum,
    /// HBM that the back end allocates and reuses.
    Scratch,
    /// HBM that is never reused. Cores that declare the same number share it.
    Shared(u32),
    /// A position in [`Kernel::inputs`].
    Input(usize),
    /// A position in [`Kernel::outputs`].
    Output(usize),
    Constant(Bytes),
    /// The 64-bit device address of a buffer in HBM.
    Pointer(BufferId),
}

impl Space {
    pub const fn on_chip(&self) -> bool {
        matches!(self, Space::Sbuf | Space::Psum)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    pub op: Op,
    /// `None` leaves the choice to the back end.
    pub engine: Option<Engine>,
    /// A position in [`Kernel::origins`].
    pub origin: u32,
}

impl Statement {
    /// The engine that was asked for, or else the operation's usual one.
    pub(crate) fn runs_on(&self) -> Engine {
        self.engine
            .or(self.op.engines().first().copied())
            .unwrap_or(Engine::Sp)
    }
}
