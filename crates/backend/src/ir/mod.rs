//! The kernel IR: for each core, one sequential program on virtual buffers.
//!
//! A kernel means what its statements do when run one after another. The back end finds the
//! parallelism. Buffers are untyped bytes that can be written many times. A buffer keeps its data
//! everywhere, with one exception: if it is declared inside a loop and mentioned nowhere else, each
//! round starts with nothing in it.

mod builder;
mod displaced;
mod function;
mod ids;
mod listing;
mod op;
mod operand;
mod operator;
mod text;
mod view;

pub use builder::Builder;
pub use displaced::NO_LIMIT;
pub use function::Function;
pub use ids::{BufferId, InputId, LabelId, OriginId, OutputId, SharedId, StatementId};
pub use op::{FieldValue, Op, Role};
pub use opentrn_isa::{
    Accumulate, AffineTest, AluOp, Chip, CollectiveKind, Dtype, Engine, LaneReduceOp, Reverse, Word,
};
pub use opentrn_neff::{Bytes, DType, Location as Origin, Tensor};
pub(crate) use operator::is_short;
pub use operator::{Operator, from_hex};
pub use view::{Column, Dim, Dims, Region, Scalar, View, ViewRef, bytes_of};

/// An outermost loop of up to so many `rounds` becomes calls of a function, and can have arguments.
/// Each call adds its own descriptors to the NEFF. The deepest Llama has 126 layers.
pub const MOST_CALLS: u32 = 128;
/// How deep loops with `rounds` can nest: each has a register of its own.
pub const MOST_COUNTERS: usize = 8;

/// The kernels of a logical core's one or two cores, which run side by side and meet at barriers.
///
/// Inputs and outputs of the same name are the same memory, and so are buffers of the same
/// [`SharedId`].
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    pub cores: Vec<Kernel>,
}

impl From<Kernel> for Module {
    fn from(kernel: Kernel) -> Module {
        Module {
            cores: vec![kernel],
        }
    }
}

/// The program of one core.
#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    pub chip: &'static Chip,
    pub name: String,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub buffers: Vec<Buffer>,
    /// The first is empty.
    pub labels: Vec<Label>,
    /// The first is the unknown origin.
    pub origins: Vec<Origin>,
    pub statements: Vec<Statement>,
    /// Each is a statement and an earlier one that it waits for, although no data passes between
    /// them. In order.
    pub waits: Vec<[StatementId; 2]>,
}

impl Kernel {
    #[inline]
    pub fn buffer(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.index()]
    }

    pub fn buffer_ids(&self) -> impl Iterator<Item = BufferId> + use<> {
        (0..self.buffers.len()).map(BufferId::new)
    }

    #[inline]
    pub fn pin(&self, id: BufferId) -> Option<u32> {
        self.buffer(id).address
    }

    #[inline]
    pub fn space<D>(&self, view: &View<D>) -> &Space {
        &self.buffer(view.buffer).space
    }

    /// Those of an argument.
    pub fn places(&self, id: BufferId) -> Option<&Places> {
        match &self.buffer(id).space {
            Space::Argument(places) => Some(places),
            _ => None,
        }
    }

    pub fn label(&self, id: BufferId) -> &Label {
        &self.labels[self.buffer(id).label.index()]
    }

    pub fn origin(&self, id: OriginId) -> &Origin {
        &self.origins[id.index()]
    }

    /// Declares a buffer, and returns a view of all of it.
    pub fn add_buffer(&mut self, buffer: Buffer, dtype: Dtype) -> View {
        let elements = u32::try_from(buffer.bytes / bytes_of(dtype)).unwrap_or(u32::MAX);
        let first = View::<()> {
            buffer: BufferId::new(self.buffers.len()),
            dtype,
            partitions: buffer.partitions,
            ..View::default()
        };
        self.buffers.push(buffer);
        first.run(0, elements)
    }

    /// A view of all of a tile, in the widest unsigned type that divides it.
    pub(crate) fn all_of(&self, tile: BufferId) -> View {
        let buffer = self.buffer(tile);
        let divides = |dtype: &Dtype| buffer.bytes.is_multiple_of(bytes_of(*dtype));
        let dtype = [Dtype::U32, Dtype::U16].into_iter().find(divides);
        let first = Column {
            buffer: tile,
            dtype: dtype.unwrap_or(Dtype::U8),
            partitions: buffer.partitions,
            ..Column::default()
        };
        first.run(0, (buffer.bytes / bytes_of(first.dtype)) as u32)
    }

    /// Puts these statements, among which is no loop, before all others.
    pub fn prepend(&mut self, statements: Vec<Statement>) {
        for id in self.waits.as_flattened_mut() {
            *id += statements.len();
        }
        self.statements.splice(0..0, statements);
    }
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Buffer {
    pub space: Space,
    /// 1 in HBM. A tile starts at the chip's partition 0.
    pub partitions: u8,
    /// In each partition.
    pub bytes: u64,
    /// That of a pinned tile. Pinned tiles that overlap are the same memory, and none is spilled.
    pub address: Option<u32>,
    pub label: LabelId,
    /// How many `loop`s open before it is declared. It is declared outside all later ones.
    pub loops_before: u32,
}

impl Buffer {
    /// Declared before every loop, with no address and no label.
    pub fn new(space: Space, partitions: u32, bytes: u64) -> Buffer {
        Buffer {
            space,
            partitions: u8::try_from(partitions).unwrap_or(u8::MAX),
            bytes,
            address: None,
            label: LabelId::default(),
            loops_before: 0,
        }
    }
}

/// What the user knows a buffer as. It goes into messages and the debug info, and changes no
/// instruction.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Label {
    pub name: String,
    /// As the front end spells it, such as `float32`.
    pub dtype: String,
    pub shape: Vec<u64>,
    /// Where the user made it.
    pub origin: OriginId,
    /// Where in the buffer the tensor starts: the partition, and the byte in it.
    pub first_partition: u8,
    pub offset: u32,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Space {
    Sbuf,
    /// Starts a bank. Unless it is pinned, it has whole banks to itself.
    Psum,
    /// HBM that the back end allocates and reuses.
    Scratch,
    /// HBM that is never reused.
    Private,
    /// HBM that is never reused, and is the same memory in each core that declares it.
    Shared(SharedId),
    Input(InputId),
    Output(OutputId),
    /// Boxed, since it would double the size of every buffer.
    Constant(Box<Bytes>),
    /// The 64-bit device address of a buffer in HBM.
    Pointer(BufferId),
    /// Other memory in each round of the outermost loop. If a round writes it, that round reaches
    /// the memory in no other way.
    Argument(Box<Places>),
}

/// For each round, a buffer in HBM and an offset in it.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Places(pub Vec<(BufferId, u64)>);

impl Space {
    pub const fn is_read_only(&self) -> bool {
        matches!(
            self,
            Space::Input(_) | Space::Constant(_) | Space::Pointer(_)
        )
    }

    #[inline]
    pub const fn on_chip(&self) -> bool {
        matches!(self, Space::Sbuf | Space::Psum)
    }
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Statement {
    pub op: Op,
    /// `None` leaves the choice to the back end.
    pub engine: Option<Engine>,
    pub origin: OriginId,
    /// Each engine starts its statements that have this in the order written.
    pub in_order: bool,
}

impl Statement {
    /// With the engine and the order left to the back end.
    pub const fn new(op: Op, origin: OriginId) -> Statement {
        Statement {
            op,
            engine: None,
            origin,
            in_order: false,
        }
    }

    /// The engine that was asked for, or else the operation's usual one.
    pub(crate) fn runs_on(&self) -> Engine {
        self.engine
            .or(self.op.engines().first().copied())
            .unwrap_or(Engine::Sp)
    }
}
