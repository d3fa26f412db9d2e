//! The loop IR, between HLO and the kernel IR: a list of loop nests over flat buffers.
//!
//! A nest is a box of axes and a graph of scalar operations. It reaches memory only through affine
//! accesses, so transposes, slices, broadcasts and most reshapes are strides and cost nothing.
//! Nothing here knows of partitions or of where a buffer is kept.

mod axes;
mod indices;
mod limits;
mod microscaled;
mod parse;
mod print;
mod rows;
mod slide;
mod verify;
mod window;

use index_vec::IndexVec;
use opentrn_backend::ir::{AluOp, CollectiveKind, Kernel, Operator, Origin, OriginId, SharedId};
use opentrn_hlo::{BinaryOp, Direction, ElementType, Literal, UnaryOp, WindowDim};
use smallvec::SmallVec;

use crate::schedule::Fusion;
pub use indices::{Conditions, EXACT_INTEGERS, negated};
pub use limits::MOST_COUNTED;
pub use microscaled::{Microscaled, QUAD, SCALED_BLOCK, ScaledOperand};
pub(crate) use parse::{Parsed, Words};
pub use rows::{RowWork, Rows};
pub use verify::verify;
pub(crate) use verify::{Checked, check_nest, require};
pub use window::{Opening, Place};

/// One item for each axis.
pub type PerAxis<T> = SmallVec<[T; 6]>;

index_vec::define_index_type! {
    /// A position in [`Program::buffers`].
    pub struct NestBufferId = usize;
    DISPLAY_FORMAT = "{}";
}

index_vec::define_index_type! {
    /// A position in [`Nest::nodes`].
    pub struct NodeId = usize;
    DISPLAY_FORMAT = "{}";
}

/// One item for each buffer of a program.
pub type PerBuffer<T> = IndexVec<NestBufferId, T>;
/// One item for each node of a nest.
pub type PerNode<T> = IndexVec<NodeId, T>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Program {
    pub buffers: PerBuffer<Buffer>,
    pub steps: Vec<ProgramStep>,
    /// What [`Node::origin`] counts in, from 1; 0 is unknown.
    pub origins: Vec<Origin>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Buffer {
    pub home: Home,
    pub bytes: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Home {
    Temporary,
    Constant(Literal),
    Input(usize),
    Output(usize),
    /// An output that starts with the contents of the input that it aliases.
    Aliased(usize),
    /// HBM that the other core reaches too. It is never kept in SBUF, and a store to it writes
    /// exactly the bytes that it names.
    Shared(SharedHome),
    /// Memory of other buffers, in HBM, from its [`ProgramStep::Open`] on.
    Window,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SharedHome {
    Output(usize),
    /// Temporaries that do not live at once may have the same.
    Slot(SharedId),
}

impl Home {
    /// Whether the caller, the other core or another buffer sees what is written here.
    pub fn is_result(&self) -> bool {
        matches!(
            self,
            Home::Output(_) | Home::Aliased(_) | Home::Shared(_) | Home::Window
        )
    }
}

/// Control flow is flat, and means what it does in the kernel IR. A condition is one `s32`.
#[derive(Clone, Debug, PartialEq)]
pub enum ProgramStep {
    Nest(Nest),
    /// Nests in common loops. Only the schedule makes these, after every other pass.
    Fusion(Box<Fusion>),
    Gather(Indexed),
    Scatter(Indexed),
    Rows(Box<Rows>),
    Microscaled(Box<Microscaled>),
    Kernel(Box<KernelCall>),
    Exchange(Box<Exchange>),
    Message(Box<Message>),
    /// Writes the rank's number.
    Rank(Access),
    /// Writes a run of so many words from the Vector Engine's generator.
    Random(Access, usize),
    Operator(Box<OperatorCall>),
    /// Meets the other core. No access to a [`Home::Shared`] buffer moves across it.
    Barrier,
    /// Says where a window lies. It moves no data.
    Open(Box<Opening>),
    /// Stands between the last access to a window and the next to the memory under it.
    Close(Box<Opening>),
    Loop,
    While(Access),
    Rounds(u32),
    If(Access),
    Else,
    End,
}

/// A collective, as in the kernel IR. Each side is a run of so many elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Exchange {
    pub kind: CollectiveKind,
    pub op: AluOp,
    pub ranks: Vec<Vec<u32>>,
    pub src: (Access, usize),
    pub dst: (Access, usize),
    /// So many of the barriers that follow do not wait for it.
    pub barriers_passed: u32,
    pub origin: OriginId,
}

/// A run of so many elements that goes to another rank, or comes from it.
#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub is_sent: bool,
    pub peer: u32,
    pub data: (Access, usize),
    pub origin: OriginId,
}

/// A kernel in the kernel IR, with a whole buffer for each of its inputs and outputs. The accesses
/// have no axes.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelCall {
    pub kernel: Kernel,
    /// The second core's, with the same inputs and outputs, until the program is split.
    pub partner: Option<Kernel>,
    pub inputs: Vec<Access>,
    pub outputs: Vec<Access>,
    pub origin: OriginId,
}

/// A custom operator. Each access has no axes: it is the first of a tensor's elements, which follow
/// in one run.
#[derive(Clone, Debug, PartialEq)]
pub struct OperatorCall {
    pub code: Operator,
    pub outputs: Vec<Access>,
    pub inputs: Vec<Access>,
    pub origin: OriginId,
}

/// Moves `count` runs of `length` elements between `runs`, and `table` at the offsets in `starts`.
#[derive(Clone, Debug, PartialEq)]
pub struct Indexed {
    pub count: usize,
    pub length: usize,
    /// Without axes: the place of offset 0.
    pub table: Access,
    /// Over `[count]`.
    pub starts: Access,
    /// Over `[count, length]`.
    pub runs: Access,
    pub origin: OriginId,
}

/// All loads happen before any store. A store has stride 0 on the axes that its value does not
/// depend on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Nest {
    pub axes: PerAxis<Axis>,
    /// Operands come before their users.
    pub nodes: PerNode<Node>,
    pub stores: Vec<Store>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub size: usize,
    pub kind: AxisKind,
    /// For an output position or a tap of a convolution, its place in [`Product::slides`].
    pub slide: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AxisKind {
    /// For a product, a batch axis.
    Plain,
    /// Every reduction and product in the nest sums over all axes of this kind.
    Reduced,
    /// Only a product's stationary operand depends on it.
    Row,
    /// Only a product's moving operand depends on it.
    Column,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub op: NodeOp,
    pub element: ElementType,
    pub operands: SmallVec<[NodeId; 3]>,
    pub origin: OriginId,
}

#[derive(Clone, Debug, PartialEq)]
pub enum NodeOp {
    Load(Access),
    /// An element's bits.
    Constant(u32),
    Iota(Affine),
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(Direction),
    Select,
    Convert,
    /// Between types of one width.
    Bitcast,
    /// In fp32, whatever the operand's type.
    Reduce(BinaryOp),
    /// On the tensor engine, with an fp32 result. A nest has at most one, and then no `Reduce`.
    Product(Box<Product>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Product {
    pub stationary: Access,
    /// Has stride 0 on the axes of slides, which say where it is read instead.
    pub moving: Access,
    pub slides: Vec<Slide>,
}

/// A spatial dimension of a convolution's input. Taps that fall on padding add nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slide {
    pub size: usize,
    pub stride: i64,
    pub window: WindowDim,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Store {
    pub value: NodeId,
    pub to: Access,
}

/// `offset` plus the sum of each axis's index times its stride.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Affine {
    pub offset: i64,
    pub strides: PerAxis<i64>,
}

/// Places in a buffer, counted in elements of `element`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub buffer: NestBufferId,
    pub element: ElementType,
    pub at: Affine,
}

impl Axis {
    pub fn new(size: usize, kind: AxisKind) -> Axis {
        Axis {
            size,
            kind,
            slide: None,
        }
    }

    pub fn is_reduced(&self) -> bool {
        self.kind == AxisKind::Reduced
    }
}

impl Access {
    /// Whether both reach the same bytes at each index.
    pub fn coincides(&self, other: &Access) -> bool {
        self.buffer == other.buffer
            && self.element.bytes() == other.element.bytes()
            && self.at == other.at
    }
}

impl Product {
    /// The type in which the operands are multiplied. A narrower one is widened to it on the way.
    pub fn element(&self) -> ElementType {
        let both = [self.stationary.element, self.moving.element];
        let floats = both.into_iter().filter(|it| it.bytes() > 1);
        floats
            .max_by_key(|it| it.bytes())
            .unwrap_or(ElementType::Bf16)
    }
}

impl Node {
    pub fn loads(&self) -> impl Iterator<Item = &Access> {
        let pair = match &self.op {
            NodeOp::Load(access) => [Some(access), None],
            NodeOp::Product(product) => [Some(&product.stationary), Some(&product.moving)],
            _ => [None, None],
        };
        pair.into_iter().flatten()
    }

    fn loads_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let pair = match &mut self.op {
            NodeOp::Load(access) => [Some(access), None],
            NodeOp::Product(product) => [Some(&mut product.stationary), Some(&mut product.moving)],
            _ => [None, None],
        };
        pair.into_iter().flatten()
    }
}

impl Nest {
    pub fn push(
        &mut self,
        op: NodeOp,
        element: ElementType,
        operands: &[NodeId],
        origin: OriginId,
    ) -> NodeId {
        self.nodes.push(Node {
            op,
            element,
            operands: operands.into(),
            origin,
        })
    }

    pub fn loads(&self) -> impl Iterator<Item = &Access> {
        self.nodes.iter().flat_map(Node::loads)
    }

    /// The stores, then the loads.
    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.stores
            .iter()
            .map(|store| &store.to)
            .chain(self.loads())
    }

    pub fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        self.stores
            .iter_mut()
            .map(|store| &mut store.to)
            .chain(self.nodes.iter_mut().flat_map(Node::loads_mut))
    }

    pub fn product(&self) -> Option<(NodeId, &Product)> {
        self.nodes
            .iter_enumerated()
            .find_map(|(id, node)| match &node.op {
                NodeOp::Product(product) => Some((id, &**product)),
                _ => None,
            })
    }

    /// Where it reads and where it writes, if all that it does is copy.
    pub fn as_copy(&self) -> Option<(&Access, &Access)> {
        match (&self.nodes.raw[..], &self.stores[..]) {
            (
                [
                    Node {
                        op: NodeOp::Load(from),
                        ..
                    },
                ],
                [store],
            ) => Some((from, &store.to)),
            _ => None,
        }
    }

    /// The product of the sizes of the axes that pass `test`.
    pub fn extent(&self, test: impl Fn(&Axis) -> bool) -> usize {
        self.axes
            .iter()
            .filter(|axis| test(axis))
            .map(|axis| axis.size)
            .product()
    }

    /// How many points of the nest an access tells apart.
    pub fn reach(&self, at: &Affine) -> usize {
        self.axes
            .iter()
            .zip(&at.strides)
            .filter(|(_, stride)| **stride != 0)
            .map(|(axis, _)| axis.size)
            .product()
    }
}

impl ProgramStep {
    /// Calls `visit` with each access, and whether it writes.
    pub fn for_each_access(&self, mut visit: impl FnMut(&Access, bool)) {
        match self {
            ProgramStep::Nest(nest) => {
                nest.loads().for_each(|access| visit(access, false));
                nest.stores.iter().for_each(|store| visit(&store.to, true));
            }
            ProgramStep::Fusion(fusion) => fusion.for_each_access(&mut visit),
            ProgramStep::Gather(indexed) | ProgramStep::Scatter(indexed) => {
                let gathers = matches!(self, ProgramStep::Gather(_));
                visit(&indexed.starts, false);
                visit(&indexed.table, !gathers);
                visit(&indexed.runs, gathers);
            }
            ProgramStep::Microscaled(step) => step.for_each_access(visit),
            ProgramStep::Rows(step) => {
                step.inputs.iter().for_each(|input| visit(&input.0, false));
                step.outputs
                    .iter()
                    .for_each(|output| visit(&output.0, true));
            }
            ProgramStep::Exchange(exchange) => {
                visit(&exchange.src.0, false);
                visit(&exchange.dst.0, true);
            }
            ProgramStep::Message(message) => visit(&message.data.0, !message.is_sent),
            ProgramStep::Rank(dst) | ProgramStep::Random(dst, _) => visit(dst, true),
            ProgramStep::Operator(call) => {
                call.inputs.iter().for_each(|access| visit(access, false));
                call.outputs.iter().for_each(|access| visit(access, true));
            }
            ProgramStep::Kernel(call) => {
                call.inputs.iter().for_each(|access| visit(access, false));
                call.outputs.iter().for_each(|access| visit(access, true));
            }
            ProgramStep::Open(opening) => opening.for_each_access(true, visit),
            ProgramStep::Close(opening) => opening.for_each_access(false, visit),
            ProgramStep::Rounds(_) => {}
            ProgramStep::While(condition) | ProgramStep::If(condition) => visit(condition, false),
            ProgramStep::Barrier | ProgramStep::Loop | ProgramStep::Else | ProgramStep::End => {}
        }
    }

    pub fn rename_buffers(&mut self, rename: impl Fn(NestBufferId) -> NestBufferId) {
        self.for_each_access_mut(|access| access.buffer = rename(access.buffer));
    }

    pub fn for_each_access_mut(&mut self, mut visit: impl FnMut(&mut Access)) {
        match self {
            ProgramStep::Nest(nest) => nest.accesses_mut().for_each(visit),
            ProgramStep::Fusion(fusion) => fusion.for_each_access_mut(&mut visit),
            ProgramStep::Gather(indexed) | ProgramStep::Scatter(indexed) => {
                [&mut indexed.starts, &mut indexed.table, &mut indexed.runs]
                    .into_iter()
                    .for_each(visit);
            }
            ProgramStep::Operator(call) => call
                .outputs
                .iter_mut()
                .chain(&mut call.inputs)
                .for_each(visit),
            ProgramStep::Exchange(exchange) => [&mut exchange.src.0, &mut exchange.dst.0]
                .into_iter()
                .for_each(visit),
            ProgramStep::Kernel(call) => call
                .inputs
                .iter_mut()
                .chain(&mut call.outputs)
                .for_each(visit),
            ProgramStep::Microscaled(step) => step.accesses_mut().for_each(visit),
            ProgramStep::Rows(step) => step.accesses_mut().for_each(visit),
            ProgramStep::Message(message) => visit(&mut message.data.0),
            ProgramStep::Open(opening) | ProgramStep::Close(opening) => {
                opening.accesses_mut().for_each(visit)
            }
            ProgramStep::Rounds(_) => {}
            ProgramStep::While(access)
            | ProgramStep::If(access)
            | ProgramStep::Rank(access)
            | ProgramStep::Random(access, _) => visit(access),
            ProgramStep::Barrier | ProgramStep::Loop | ProgramStep::Else | ProgramStep::End => {}
        }
    }

    pub fn is_control(&self) -> bool {
        matches!(
            self,
            ProgramStep::Loop
                | ProgramStep::While(_)
                | ProgramStep::Rounds(_)
                | ProgramStep::If(_)
                | ProgramStep::Else
                | ProgramStep::End
        )
    }
}
