//! Which statements must wait for which.
//!
//! Two statements are ordered if they may touch the same byte and one writes it, or if one's buffer
//! has taken over the other's memory. Reuse in PSUM is left out, since the scheduler decides it.
//!
//! Transfers that the same index displaces are told apart as if none did. If the index changes
//! between two, its write follows the one and precedes the other.
//!
//! Each living buffer has a [`History`] of a bounded number of accesses: older ones fold into a
//! join, a node that only waits. So the graph's size and the time to build it are linear. Pinned
//! tiles may overlap each other, so their histories are kept by pages of addresses instead.

use std::collections::HashMap;
use std::ops::Range;

use index_vec::{IndexVec, index_vec};
use smallvec::SmallVec;

use super::history::History;
use crate::allocate::{Layout, OnChip};
use crate::footprint::Footprint;
use crate::ir::*;
use crate::liveness::{BlockId, Liveness, NEVER};
use crate::program::{KernelProgram, Position};

/// A bank, so that the products into one page are those that share the bits of a group.
const PAGE_BYTES: i64 = Chip::PSUM_BANK_BYTES as i64;
const EVERYWHERE: Range<i64> = i64::MIN..i64::MAX;

index_vec::define_index_type! {
    /// Nodes are numbered in program order, and wait only for earlier ones of their own block.
    pub(crate) struct NodeId = u32;
    DEFAULT = NodeId::new(0);
}

index_vec::define_index_type! {
    struct HistoryId = u32;
}

/// Leads to another node. The lowest bit is set if only their order on one engine is asked for.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Edge(u32);

impl Edge {
    pub const fn new(node: NodeId, waits: bool) -> Edge {
        Edge(node.raw() << 1 | !waits as u32)
    }

    pub const fn node(self) -> NodeId {
        NodeId::from_raw_unchecked(self.0 >> 1)
    }

    /// Whether the earlier node must be complete, and not only started.
    pub const fn waits(self) -> bool {
        self.0 & 1 == 0
    }
}

/// A straight run of the program.
pub(crate) struct Block {
    pub nodes: Range<usize>,
    /// The control statement after it, which every engine reaches only when the whole block is
    /// complete.
    pub then: Option<Position>,
}

#[derive(Default)]
pub(crate) struct Graph {
    /// [`NEVER`] for a join.
    positions: IndexVec<NodeId, Position>,
    /// For each node, where its predecessors end.
    ends: Vec<u32>,
    predecessors: Vec<Edge>,
    pub blocks: IndexVec<BlockId, Block>,
    block_start: NodeId,
}

impl Graph {
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = NodeId> + ExactSizeIterator + use<> {
        (0..self.ends.len()).map(NodeId::new)
    }

    /// That of the node's statement; `None` for a join.
    pub fn position(&self, node: NodeId) -> Option<Position> {
        Some(self.positions[node]).filter(|&position| position != NEVER)
    }

    pub fn predecessors(&self, node: NodeId) -> &[Edge] {
        let before = node.index().checked_sub(1);
        let start = before.map_or(0, |before| self.ends[before]);
        &self.predecessors[start as usize..self.ends[node.index()] as usize]
    }

    fn add(&mut self, position: Position, edges: &mut [Edge]) -> NodeId {
        edges.sort_unstable();
        let mut least = self.block_start;
        for &edge in &*edges {
            if edge.node() >= least {
                self.predecessors.push(edge);
                least = edge.node() + 1;
            }
        }
        self.ends.push(self.predecessors.len() as u32);
        self.positions.push(position)
    }

    /// A node that is complete when all of these are, unless they are complete already.
    pub(super) fn join(&mut self, nodes: impl Iterator<Item = NodeId>) -> Option<NodeId> {
        let open = nodes.filter(|&node| node >= self.block_start);
        let mut edges: SmallVec<[Edge; 8]> = open.map(|node| Edge::new(node, true)).collect();
        edges.dedup();
        match edges[..] {
            [] => None,
            [only] => Some(only.node()),
            _ => Some(self.add(NEVER, &mut edges)),
        }
    }

    fn end_block(&mut self, then: Option<Position>) {
        let end = self.positions.next_idx();
        let start = std::mem::replace(&mut self.block_start, end);
        let nodes = start.index()..end.index();
        self.blocks.push(Block { nodes, then });
    }
}

#[derive(Clone, Copy)]
enum Life {
    Unborn,
    Alive(HistoryId),
    /// With a node that follows every access to it.
    Dead(Option<NodeId>),
}

/// One history that an operand meets.
struct HistoryUse {
    history: HistoryId,
    role: Role,
    footprint: Footprint,
    within: Range<i64>,
}

struct Dependences<'a> {
    kernel: &'a Kernel,
    layout: &'a Layout,
    graph: Graph,
    lives: IndexVec<BufferId, Life>,
    /// Those of the pages of PSUM and of SBUF come first.
    histories: IndexVec<HistoryId, History>,
    spare_histories: Vec<HistoryId>,
    /// For each input that an output aliases, its buffer.
    written_inputs: IndexVec<InputId, Option<BufferId>>,
    /// Numbers each index and step that displaces a transfer, from 1.
    frames: HashMap<(View, u32), u32>,
}

/// The orders that no operand shows.
#[derive(Default)]
struct Unseen {
    last_stateful: [Option<NodeId>; Engine::ALL.len()],
    last_in_order: [Option<NodeId>; Engine::ALL.len()],
    /// `activate_sum` overwrites the accumulator, which matters only if a sum is kept there.
    keeps_a_sum: bool,
    has_barriers: bool,
    /// The last barrier that names no data, and what has touched outputs or shared buffers since.
    last_barrier: Option<NodeId>,
    since_barrier: Vec<NodeId>,
    /// The work on the chip since that barrier. The next one is scheduled after it, since it may
    /// hold up its engine, and those that wait for it theirs, for as long as the other core has
    /// work. A copy within HBM is left out: it may wait for a collective in flight.
    before_barrier: Vec<NodeId>,
    /// Collectives, each with the number of barriers that it may still pass.
    in_flight: Vec<(NodeId, u32)>,
    /// The nodes so far, if the kernel asks for any wait.
    nodes: HashMap<StatementId, NodeId>,
}

impl Unseen {
    /// `is_common` says whether the statement touches memory that another core can.
    fn order(
        &mut self,
        program: &KernelProgram,
        id: StatementId,
        node: NodeId,
        is_common: bool,
        edges: &mut Vec<Edge>,
    ) {
        let Statement { op, in_order, .. } = program.statement(id);
        let engine = program.engine(id) as usize;
        if *in_order {
            let before = self.last_in_order[engine].replace(node);
            edges.extend(before.map(|before| Edge::new(before, false)));
        }
        let mut wait_for = |node: Option<NodeId>| edges.extend(node.map(|at| Edge::new(at, true)));
        if op.involves_ranks() {
            wait_for(self.in_flight.last().map(|&(node, _)| node));
        }
        if let Op::Collective {
            barriers_passed: count @ 1..,
            ..
        } = op
        {
            wait_for(self.last_stateful[engine]);
            self.in_flight.push((node, *count));
            return;
        }
        if op.is_stateful() || self.keeps_a_sum && matches!(op, Op::ActivateSum { .. }) {
            wait_for(self.last_stateful[engine].replace(node));
        }
        if matches!(op, Op::CoreBarrier { data, .. } if data.is_empty()) {
            let landing = self.in_flight.extract_if(.., |(_, count)| *count == 0);
            self.since_barrier.extend(landing.map(|(node, _)| node));
            self.in_flight.iter_mut().for_each(|(_, count)| *count -= 1);
            self.since_barrier
                .drain(..)
                .map(Some)
                .for_each(&mut wait_for);
            self.last_barrier = Some(node);
        } else if is_common && self.has_barriers {
            wait_for(self.last_barrier);
            self.since_barrier.push(node);
        }
        let waits = &program.kernel.waits;
        if !waits.is_empty() {
            let own = &waits[waits.partition_point(|[later, _]| *later < id)..];
            for [_, earlier] in own.iter().take_while(|[later, _]| *later == id) {
                wait_for(self.nodes.get(earlier).copied());
            }
            self.nodes.insert(id, node);
        }
        if self.last_barrier == Some(node) {
            edges.extend(
                self.before_barrier
                    .drain(..)
                    .map(|before| Edge::new(before, false)),
            );
        } else if self.has_barriers {
            let mut is_on_chip = false;
            op.for_each_operand(|_, view| is_on_chip |= program.kernel.space(&view).on_chip());
            self.before_barrier.extend(is_on_chip.then_some(node));
        }
    }
}

pub(crate) fn dependences(program: &KernelProgram, liveness: &Liveness, layout: &Layout) -> Graph {
    let mut dependences = Dependences::new(&program.kernel, layout);
    let has = |engine, is_it: fn(&Op) -> bool| program.on(engine).any(|(_, it)| is_it(&it.op));
    let mut unseen = Unseen {
        keeps_a_sum: has(Engine::Act, |op| {
            matches!(op, Op::ActivateAccumulate { .. } | Op::Activate2 { .. })
        }),
        has_barriers: has(Engine::Pool, |op| matches!(op, Op::CoreBarrier { .. })),
        ..Unseen::default()
    };
    let mut touches = Vec::new();
    let mut edges = Vec::new();
    for (now, Statement { op, .. }) in program.iter() {
        if op.is_control() {
            dependences.graph.end_block(Some(now));
        } else {
            let is_common = dependences.touches(op, &mut touches);
            let node = dependences.graph.positions.next_idx();
            dependences.conflicts(op, node, &touches, &mut edges);
            let id = program.order[now.index()];
            unseen.order(program, id, node, is_common, &mut edges);
            dependences.graph.add(now, &mut edges);
            edges.clear();
            touches
                .drain(..)
                .for_each(|touch| dependences.record(touch, node));
        }
        for mention in liveness.mentions(now) {
            if mention.next == NEVER {
                dependences.retire(mention.buffer);
            }
        }
    }
    dependences.graph.end_block(None);
    dependences.graph
}

/// The histories of the pages that a footprint at its true address reaches.
fn pages(
    space: &Space,
    role: Role,
    footprint: Footprint,
) -> impl Iterator<Item = HistoryUse> + use<> {
    let first = match space {
        Space::Psum => 0,
        _ => OnChip::PSUM.granules,
    };
    let Range { start, end } = footprint.span();
    (start / PAGE_BYTES..=(end - 1) / PAGE_BYTES).map(move |page| HistoryUse {
        history: HistoryId::new(first + page as usize),
        role,
        footprint,
        within: page * PAGE_BYTES..(page + 1) * PAGE_BYTES,
    })
}

impl<'a> Dependences<'a> {
    fn new(kernel: &'a Kernel, layout: &'a Layout) -> Self {
        let mut is_written = vec![false; kernel.inputs.len()];
        for input in kernel.outputs.iter().filter_map(|output| output.alias) {
            is_written[input] = true;
        }
        let if_written = |id| match kernel.buffer(id).space {
            Space::Input(input) => Some(is_written[input.index()].then_some(id)),
            _ => None,
        };
        let pages = (Chip::PSUM_BYTES + kernel.chip.sbuf_bytes).div_ceil(PAGE_BYTES as u32);
        Dependences {
            kernel,
            layout,
            graph: Graph::default(),
            lives: index_vec![Life::Unborn; kernel.buffers.len()],
            histories: index_vec![History::default(); pages as usize],
            spare_histories: Vec::new(),
            written_inputs: kernel.buffer_ids().filter_map(if_written).collect(),
            frames: HashMap::new(),
        }
    }

    /// The number of the displacement of a transfer between SBUF and HBM, and otherwise 0.
    fn frame(&mut self, op: &Op) -> u32 {
        let &Op::DynamicDma {
            ref dst,
            ref src,
            index,
            step,
            on_dst,
            ..
        } = op
        else {
            return 0;
        };
        if [dst, src].map(|side| self.kernel.space(side).on_chip()) != [!on_dst, on_dst] {
            return 0;
        }
        let next = self.frames.len() as u32 + 1;
        *self.frames.entry((index, step)).or_insert(next)
    }

    /// Whether another core may write it, or read what this one writes.
    fn is_common(&self, buffer: BufferId) -> bool {
        match &self.kernel.buffer(buffer).space {
            Space::Input(input) => self.written_inputs[*input].is_some(),
            Space::Output(_) | Space::Shared(_) => true,
            Space::Argument(places) => places.0.iter().any(|&(under, _)| self.is_common(under)),
            _ => false,
        }
    }

    /// Adds those of the operands, and returns whether any is memory that another core can touch.
    fn touches(&mut self, op: &Op, touches: &mut Vec<HistoryUse>) -> bool {
        let kernel = self.kernel;
        let is_indirect = matches!(op, Op::IndirectLoad { .. } | Op::IndirectStore { .. });
        let frame = self.frame(op);
        let mut is_common = false;
        op.for_each_operand(|role, view| {
            let buffer = kernel.buffer(view.buffer);
            let id = match buffer.space {
                Space::Constant(_) | Space::Pointer(_) => None,
                Space::Input(input) => self.written_inputs[input],
                Space::Output(output) => match kernel.outputs[output.index()].alias {
                    Some(input) => self.written_inputs[InputId::new(input)],
                    None => Some(view.buffer),
                },
                _ => Some(view.buffer),
            };
            let Some(id) = id else { return };
            is_common |= self.is_common(view.buffer);
            let is_displaced = op.displaced() == Some(view.buffer);
            let is_anywhere = is_indirect && !buffer.space.on_chip() || is_displaced && frame == 0;
            let footprint = match is_anywhere {
                true => Footprint::whole(buffer),
                false => Footprint::of(view),
            };
            match buffer.address {
                Some(pin) => touches.extend(pages(&buffer.space, role, footprint.shifted(pin))),
                None => {
                    let history = self.history(id);
                    let frame = if is_displaced { frame } else { 0 };
                    self.histories[history].move_to(frame, || Footprint::whole(buffer));
                    touches.push(HistoryUse {
                        history,
                        role,
                        footprint,
                        within: EVERYWHERE,
                    });
                }
            }
        });
        is_common
    }

    fn conflicts(&mut self, op: &Op, node: NodeId, touches: &[HistoryUse], edges: &mut Vec<Edge>) {
        let mut wait_for = |node| edges.push(Edge::new(node, true));
        for touch in touches {
            let history = &mut self.histories[touch.history];
            history.conflicts(touch.role, &touch.footprint, &mut wait_for);
            // Beginning a group affects the whole bank, so products into one tile keep their order.
            if touch.role != Role::Read && matches!(op, Op::Matmul { .. } | Op::Transpose { .. }) {
                history.last_product.replace(node).map(&mut wait_for);
            }
        }
    }

    fn record(&mut self, touch: HistoryUse, node: NodeId) {
        let history = &mut self.histories[touch.history];
        let graph = &mut self.graph;
        history.record(graph, touch.role, touch.footprint, node, touch.within);
    }

    /// A write to all the granules of a tile, if pinned tiles use any of them at other times.
    fn borrowed_pages(&self, tile: BufferId) -> impl Iterator<Item = HistoryUse> + use<> {
        let borrowed = self.layout.borrows(tile).then(|| {
            let [_, sbuf] = OnChip::both(self.kernel.chip);
            let bytes = self.kernel.buffer(tile).bytes;
            let bytes = bytes.next_multiple_of(sbuf.granule.into());
            let whole = Footprint::whole(&Buffer::new(Space::Sbuf, Chip::PARTITIONS as u32, bytes));
            let address = self.layout.address(tile) as u32;
            pages(&Space::Sbuf, Role::Write, whole.shifted(address))
        });
        borrowed.into_iter().flatten()
    }

    /// A buffer's history starts with a write that stands for everything done to its memory before.
    fn history(&mut self, buffer: BufferId) -> HistoryId {
        if let Life::Alive(history) = self.lives[buffer] {
            return history;
        }
        let layout = self.layout;
        let mut earlier = SmallVec::<[NodeId; 8]>::new();
        for &dead in layout.previous(buffer) {
            earlier.extend(self.retire(dead));
        }
        for touch in self.borrowed_pages(buffer) {
            let page = &mut self.histories[touch.history];
            page.conflicts(touch.role, &touch.footprint, |node| earlier.push(node));
        }
        let spare = self.spare_histories.pop();
        let history = spare.unwrap_or_else(|| self.histories.push(History::default()));
        self.lives[buffer] = Life::Alive(history);
        if let Some(node) = self.graph.join(earlier.into_iter()) {
            let touch = HistoryUse {
                history,
                role: Role::Write,
                footprint: Footprint::whole(self.kernel.buffer(buffer)),
                within: EVERYWHERE,
            };
            self.record(touch, node);
        }
        history
    }

    /// Ends the history of a buffer that is not mentioned again. Returns a node that follows it
    /// all.
    fn retire(&mut self, buffer: BufferId) -> Option<NodeId> {
        if let Life::Dead(node) = self.lives[buffer] {
            return node;
        }
        let id = self.history(buffer);
        let node = match self.kernel.buffer(buffer).space {
            Space::Psum => None,
            _ => self.graph.join(self.histories[id].last_accesses()),
        };
        self.histories[id].clear();
        self.spare_histories.push(id);
        self.lives[buffer] = Life::Dead(node);
        if let Some(node) = node {
            (self.borrowed_pages(buffer)).for_each(|touch| self.record(touch, node));
        }
        node
    }
}
