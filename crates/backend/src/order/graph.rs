//! Which statements must wait for which.
//!
//! Two statements are ordered if they may touch the same byte and one writes it, or if one's buffer
//! has taken over the other's memory. Each buffer remembers a bounded number of accesses: older
//! ones fold into a join, a node that only waits. So the graph's size and the time to build it are
//! linear.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::footprint::Footprint;
use crate::allocate::Layout;
use crate::ir::*;
use crate::program::Program;

const REMEMBERED: usize = 64;

pub(crate) type NodeId = u32;
type Nodes = SmallVec<[NodeId; 8]>;

/// Nodes are numbered in program order, and wait only for earlier ones of their own block.
#[derive(Default)]
pub(crate) struct Graph {
    /// For each node, a position in the kernel's statements, or `None` for a join.
    pub statements: Vec<Option<u32>>,
    ends: Vec<u32>,
    predecessors: Vec<NodeId>,
    pub blocks: Vec<Block>,
}

/// A straight run of the program.
pub(crate) struct Block {
    pub nodes: Range<NodeId>,
    /// The control statement after it, which every engine reaches only when the whole block is
    /// complete.
    pub then: Option<u32>,
}

impl Graph {
    pub fn predecessors(&self, node: NodeId) -> &[NodeId] {
        let start = node
            .checked_sub(1)
            .map_or(0, |before| self.ends[before as usize]);
        &self.predecessors[start as usize..self.ends[node as usize] as usize]
    }

    fn next_node(&self) -> NodeId {
        self.statements.len() as NodeId
    }

    fn block_start(&self) -> NodeId {
        self.blocks.last().map_or(0, |block| block.nodes.end)
    }

    fn add(&mut self, statement: Option<u32>, predecessors: &mut Nodes) -> NodeId {
        let start = self.block_start();
        predecessors.sort_unstable();
        predecessors.dedup();
        self.predecessors
            .extend(predecessors.drain(..).filter(|&node| node >= start));
        self.ends.push(self.predecessors.len() as u32);
        self.statements.push(statement);
        self.next_node() - 1
    }

    fn join(&mut self, nodes: impl Iterator<Item = NodeId>) -> Option<NodeId> {
        let start = self.block_start();
        let mut nodes: Nodes = nodes.filter(|&node| node >= start).collect();
        if nodes.len() > 1 {
            Some(self.add(None, &mut nodes))
        } else {
            nodes.pop()
        }
    }

    fn end_block(&mut self, then: Option<u32>) {
        self.blocks.push(Block {
            nodes: self.block_start()..self.next_node(),
            then,
        });
    }
}

type Access = (Footprint, NodeId);

#[derive(Clone, Default)]
struct History {
    started: bool,
    /// Most tiles are written once and read once.
    writes: SmallVec<[Access; 1]>,
    reads: SmallVec<[Access; 1]>,
    /// The last statement of the tensor engine that wrote it.
    last_product: Option<NodeId>,
}

struct Tracer<'a> {
    kernel: &'a Kernel,
    layout: &'a Layout,
    graph: Graph,
    histories: Vec<History>,
}

pub(crate) fn dependences(program: &Program, layout: &Layout) -> Graph {
    let kernel = &program.kernel;
    let histories = vec![History::default(); kernel.buffers.len()];
    let mut tracer = Tracer {
        kernel,
        layout,
        graph: Graph::default(),
        histories,
    };
    let inputs = (0..)
        .map(BufferId)
        .zip(&kernel.buffers)
        .filter(|(_, buffer)| matches!(buffer.space, Space::Input(_)));
    let inputs: Vec<_> = inputs.map(|(id, _)| id).collect();
    let mut written = vec![false; inputs.len()];
    kernel
        .outputs
        .iter()
        .filter_map(|output| output.alias)
        .for_each(|input| written[input] = true);
    let mut touched = Vec::new();
    let mut predecessors = Nodes::new();
    // Pinned tiles may overlap, so those of each memory share the history of the first.
    let mut first_pinned = [None; 2];
    let mut last_stateful = [None; Engine::ALL.len()];
    // `activate_sum` overwrites the accumulator, which matters only if something else keeps a sum
    // there.
    let keeps_a_sum = program
        .statements()
        .any(|statement| matches!(statement.op, Op::ActivateAccumulate { .. }));
    for (&index, statement) in program.order.iter().zip(program.statements()) {
        if statement.op.is_control() {
            tracer.graph.end_block(Some(index));
            continue;
        }
        let indirect = matches!(
            statement.op,
            Op::IndirectLoad { .. } | Op::IndirectStore { .. }
        );
        statement.op.for_each_operand(|role, view| {
            let buffer = kernel.buffer(view.buffer);
            let id = match buffer.space {
                Space::Constant(_) | Space::Pointer(_) => return,
                Space::Input(input) if !written[input.index()] => return,
                Space::Output(output) => kernel.outputs[output.index()]
                    .alias
                    .map_or(view.buffer, |input| inputs[input]),
                _ => view.buffer,
            };
            let anywhere = (indirect && !buffer.space.on_chip())
                || statement.op.displaced() == Some(view.buffer);
            let footprint = if anywhere {
                Footprint::whole(buffer)
            } else {
                Footprint::of(view)
            };
            touched.push(match kernel.pin(id) {
                Some(address) => {
                    let first =
                        first_pinned[usize::from(buffer.space == Space::Psum)].get_or_insert(id);
                    (*first, role, footprint.shifted(address))
                }
                None => (id, role, footprint),
            });
        });
        for (buffer, role, footprint) in &touched {
            tracer.conflicts(*buffer, *role, footprint, &mut predecessors);
        }
        // Beginning a group affects the whole bank, so products into one tile keep their order.
        let node = tracer.graph.next_node();
        if let Op::Matmul { .. } | Op::Transpose { .. } = &statement.op {
            predecessors.extend(
                tracer.histories[touched[0].0.index()]
                    .last_product
                    .replace(node),
            );
        }
        if statement.op.is_stateful()
            || keeps_a_sum && matches!(statement.op, Op::ActivateSum { .. })
        {
            predecessors.extend(last_stateful[statement.runs_on() as usize].replace(node));
        }
        tracer.graph.add(Some(index), &mut predecessors);
        touched
            .drain(..)
            .for_each(|(buffer, role, footprint)| tracer.record(buffer, role, (footprint, node)));
    }
    tracer.graph.end_block(None);
    tracer.graph
}

impl Tracer<'_> {
    /// A buffer's history starts with a write that stands for everything done to its memory before.
    fn start(&mut self, buffer: BufferId) {
        if std::mem::replace(&mut self.histories[buffer.index()].started, true) {
            return;
        }
        let retired: SmallVec<[_; 8]> = self
            .layout
            .previous(buffer)
            .iter()
            .filter_map(|&dead| self.retire(dead))
            .collect();
        let whole = Footprint::whole(self.kernel.buffer(buffer));
        self.histories[buffer.index()].writes.extend(
            self.graph
                .join(retired.into_iter())
                .map(|node| (whole, node)),
        );
    }

    /// A node that follows every access to a dead buffer.
    fn retire(&mut self, buffer: BufferId) -> Option<NodeId> {
        self.start(buffer);
        let history = &mut self.histories[buffer.index()];
        let accesses = std::mem::take(&mut history.reads)
            .into_iter()
            .chain(std::mem::take(&mut history.writes));
        let node = self.graph.join(accesses.map(|(_, node)| node))?;
        history.writes = smallvec![(Footprint::whole(self.kernel.buffer(buffer)), node)];
        Some(node)
    }

    fn conflicts(
        &mut self,
        buffer: BufferId,
        role: Role,
        footprint: &Footprint,
        found: &mut Nodes,
    ) {
        self.start(buffer);
        let History { writes, reads, .. } = &self.histories[buffer.index()];
        let earlier = writes
            .iter()
            .chain(if role == Role::Read { &[][..] } else { reads });
        found.extend(
            earlier
                .filter(|(other, _)| other.overlaps(footprint))
                .map(|(_, node)| *node),
        );
    }

    fn record(&mut self, buffer: BufferId, role: Role, access: Access) {
        let History { writes, reads, .. } = &mut self.histories[buffer.index()];
        if role != Role::Read {
            // Whatever conflicts with a covered access conflicts with this one, which follows it.
            writes.retain(|(other, _)| !access.0.covers(other));
            reads.retain(|(other, _)| !access.0.covers(other));
        }
        let list = if role == Role::Read { reads } else { writes };
        list.push(access);
        if list.len() > REMEMBERED {
            let older = &list[..REMEMBERED / 2];
            let hull = older
                .iter()
                .fold(older[0].0, |hull, (footprint, _)| hull.hull(*footprint));
            let join = self.graph.join(older.iter().map(|(_, node)| *node));
            list.drain(..REMEMBERED / 2);
            list.insert_many(0, join.map(|node| (hull, node)));
        }
    }
}
