//! Orders each block by playing it against the cost model.
//!
//! An idle engine takes the earliest statement in program order whose inputs are ready and whose
//! tiles in PSUM can have [banks](crate::allocate::Banks). Loads therefore move ahead as far as
//! free addresses allow, and later iterations of a loop fill the gaps in the chains of earlier
//! ones.
//!
//! The Scalar Engine holds one set of tables at a time, and a load takes as long as several
//! activations. So it first takes those that its set serves, even if it must wait a little for one.
//!
//! The model only chooses among orders. The result is right whatever the true times are, since
//! every edge of the graph and every takeover of a bank becomes a wait.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use index_vec::{IndexVec, index_vec};

use super::graph::{Edge, Graph, NodeId};
use crate::allocate::{Admission, Banks};
use crate::cost::{Cost, cost};
use crate::encode::function_of;
use crate::ir::{Engine, Function};
use crate::liveness::BlockId;
use crate::program::{KernelProgram, Position};
use crate::select::KnownCosts;
use crate::tables::Sets;

pub(crate) struct Schedule {
    /// Every node, after its predecessors. A block keeps its range of places.
    pub sequence: Vec<NodeId>,
    /// In the order of the sequence: a node, and one that had its bank of PSUM before it.
    pub takeovers: Vec<[NodeId; 2]>,
    /// For each block, the functions of its activations in the order in which they run.
    pub functions: IndexVec<BlockId, Vec<Function>>,
    /// For each node, how many wait for it.
    pub waiter_counts: IndexVec<NodeId, u32>,
}

#[derive(Clone, Copy, Default)]
struct Node {
    /// `None` for a join.
    engine: Option<Engine>,
    uses_psum: bool,
    /// That of an activation.
    function: Option<Function>,
    cost: Cost,
    unscheduled_predecessors: u32,
    /// Where its successors start.
    successors: u32,
    ready_at: u64,
}

#[derive(Default)]
struct Lane {
    free_at: u64,
    /// When it was last at work.
    last_end: u64,
    /// By the time at which they will be ready.
    waiting: BinaryHeap<Reverse<(u64, NodeId)>>,
    ready: BinaryHeap<Reverse<NodeId>>,
    /// When each of its two queues of transfers is empty.
    queues_free_at: [u64; 2],
    /// For the Tensor Engine, when each band of the array's columns is free.
    bands_free_at: [u64; 4],
}

impl Lane {
    fn add(&mut self, node: NodeId, ready_at: u64) {
        if ready_at <= self.free_at {
            self.ready.push(Reverse(node));
        } else {
            self.waiting.push(Reverse((ready_at, node)));
        }
    }

    fn next_start(&self) -> Option<u64> {
        if !self.ready.is_empty() {
            return Some(self.free_at);
        }
        let Reverse((ready_at, _)) = self.waiting.peek()?;
        Some(self.free_at.max(*ready_at))
    }

    /// When a matmul that comes up at `now` is through the array, and when the next may come up.
    /// One that leaves bands to others holds them up only for its share of the array.
    fn multiply(&mut self, now: u64, cost: Cost) -> [u64; 2] {
        let takes = |band: &usize| cost.bands == 0 || cost.bands >> band & 1 == 1;
        let start = (0..4)
            .filter(takes)
            .fold(now, |at, band| at.max(self.bands_free_at[band]));
        let end = start + u64::from(cost.engine);
        (0..4)
            .filter(takes)
            .for_each(|band| self.bands_free_at[band] = end);
        let share = u64::from(cost.engine * cost.bands.count_ones() / 4);
        [end, if cost.bands == 0 { end } else { start + share }]
    }

    fn take(&mut self, now: u64) -> Option<NodeId> {
        self.free_at = now;
        while let Some(&Reverse((ready_at, node))) = self.waiting.peek()
            && ready_at <= now
        {
            self.waiting.pop();
            self.ready.push(Reverse(node));
        }
        self.ready.pop().map(|Reverse(node)| node)
    }
}

/// Activations that these sets serve, and the one that is loaded does not.
struct Unserved {
    sets: Sets,
    nodes: BinaryHeap<Reverse<NodeId>>,
}

struct Scheduler<'a> {
    graph: &'a Graph,
    banks: &'a mut Banks,
    /// With one more at the end, for where the last one's successors end.
    nodes: IndexVec<NodeId, Node>,
    successors: Vec<Edge>,
    lanes: [Lane; Engine::ALL.len()],
    /// Joins whose predecessors are all scheduled.
    joins: Vec<NodeId>,
    /// Statements that lack nothing but a bank.
    refused: BinaryHeap<Reverse<(NodeId, Position)>>,
    /// The sets of which any serves all activations since the last load.
    tables: Sets,
    /// These were ready, and wait for a load.
    unserved: Vec<Unserved>,
    /// They wait until then for another activation that needs the present set.
    tables_kept_until: u64,
    /// Of this block's activations so far.
    functions: Vec<Function>,
    table_load: u64,
    dma_free_at: u64,
    /// From the end of an operation to the start of one that waits for it.
    signal: u64,
    /// From a transfer's last byte to its end.
    dma_finish: u64,
    schedule: Schedule,
}

pub(crate) fn schedule(
    program: &KernelProgram,
    graph: &Graph,
    known: KnownCosts,
    banks: &mut Banks,
) -> Schedule {
    let mut scheduler = Scheduler::new(program, graph, known, banks);
    for (id, block) in graph.blocks.iter_enumerated() {
        scheduler.lanes = Default::default();
        scheduler.tables = Sets::default();
        scheduler.tables_kept_until = 0;
        scheduler.dma_free_at = 0;
        scheduler.banks.start_block(id);
        for node in block.nodes.clone().map(NodeId::new) {
            if graph.predecessors(node).is_empty() {
                scheduler.release(node);
            }
        }
        while scheduler.step().is_some() {}
        let functions = std::mem::take(&mut scheduler.functions);
        scheduler.schedule.functions.push(functions);
        assert!(
            scheduler.schedule.sequence.len() == block.nodes.end,
            "a reservation in PSUM was not kept"
        );
    }
    scheduler.schedule
}

impl<'a> Scheduler<'a> {
    fn new(
        program: &KernelProgram,
        graph: &'a Graph,
        known: KnownCosts,
        banks: &'a mut Banks,
    ) -> Self {
        let count = graph.nodes().len();
        let mut nodes = index_vec![Node::default(); count + 1];
        let mut waiter_counts = index_vec![0; count];
        for id in graph.nodes() {
            let predecessors = graph.predecessors(id);
            for edge in predecessors {
                nodes[edge.node()].successors += 1;
                waiter_counts[edge.node()] += u32::from(edge.waits());
            }
            let node: &mut Node = &mut nodes[id];
            node.unscheduled_predecessors = predecessors.len() as u32;
            if let Some(position) = graph.position(id) {
                let statement = program.order[position.index()];
                let engine = program.engine(statement);
                node.engine = Some(engine);
                node.uses_psum = banks.is_used_at(position);
                let op = &program.at(position).op;
                node.function = function_of(op);
                let known = known.get(statement).copied().flatten();
                node.cost = known.unwrap_or_else(|| cost(&program.kernel, op, engine));
            }
        }
        // Each node starts with the end of its successors, which moves down as they are filled in.
        let mut total = 0;
        for id in (0..=count).map(NodeId::new) {
            total += nodes[id].successors;
            nodes[id].successors = total;
        }
        let mut successors = vec![Edge::default(); total as usize];
        for id in graph.nodes() {
            for edge in graph.predecessors(id) {
                let before = &mut nodes[edge.node()];
                before.successors -= 1;
                successors[before.successors as usize] = Edge::new(id, edge.waits());
            }
        }
        let costs = program.kernel.chip.costs();
        Scheduler {
            graph,
            banks,
            nodes,
            successors,
            lanes: Default::default(),
            joins: Vec::new(),
            refused: BinaryHeap::new(),
            tables: Sets::default(),
            unserved: Vec::new(),
            tables_kept_until: 0,
            functions: Vec::new(),
            table_load: costs.act_tables_ns as u64,
            dma_free_at: 0,
            signal: costs.signal_ns as u64,
            dma_finish: costs.dma_finish_ns as u64,
            schedule: Schedule {
                sequence: Vec::with_capacity(count),
                takeovers: Vec::new(),
                functions: IndexVec::default(),
                waiter_counts,
            },
        }
    }

    fn release(&mut self, id: NodeId) {
        let node = self.nodes[id];
        match node.engine {
            Some(engine) => self.lanes[engine as usize].add(id, node.ready_at),
            None => self.joins.push(id),
        }
    }

    /// When the engine can next start a statement, or a load of tables.
    fn next_start(&self, engine: Engine) -> Option<u64> {
        let lane = &self.lanes[engine as usize];
        let next = lane.next_start();
        if engine != Engine::Act || self.unserved.is_empty() {
            return next;
        }
        let load = self.tables_kept_until.max(lane.free_at);
        Some(next.map_or(load, |next| next.min(load)))
    }

    fn put_off(&mut self, activation: NodeId, sets: Sets) {
        match self.unserved.iter_mut().find(|group| group.sets == sets) {
            Some(group) => group.nodes.push(Reverse(activation)),
            None => self.unserved.push(Unserved {
                sets,
                nodes: [Reverse(activation)].into(),
            }),
        }
    }

    /// Loads the tables for the earliest activation that lacks them. A load waits for nothing, so
    /// it runs from the end of the engine's last work.
    fn load_tables(&mut self, now: u64) {
        let groups = self.unserved.iter();
        let earliest = groups.max_by_key(|group| group.nodes.peek());
        let tables = earliest.map_or(self.tables, |group| group.sets);
        let lane = &mut self.lanes[Engine::Act as usize];
        lane.last_end += self.table_load;
        lane.free_at = lane.last_end.max(now);
        let is_served = |group: &mut Unserved| group.sets.common(tables).is_some();
        for mut group in self.unserved.extract_if(.., is_served) {
            lane.ready.append(&mut group.nodes);
        }
        self.tables = tables;
        self.tables_kept_until = lane.free_at + self.table_load;
    }

    /// Schedules one node or puts one off, if any is left.
    fn step(&mut self) -> Option<()> {
        if let Some(join) = self.joins.pop() {
            let at = self.nodes[join].ready_at;
            self.finish(join, at, at);
            return Some(());
        }
        let starts = Engine::ALL.map(|engine| Some((self.next_start(engine)?, engine)));
        let Some((start, engine)) = starts.into_iter().flatten().min_by_key(|(at, _)| *at) else {
            return self.admit_refused(0).then_some(());
        };
        if engine == Engine::Act && !self.unserved.is_empty() && start >= self.tables_kept_until {
            self.load_tables(start);
            return Some(());
        }
        let id = self.lanes[engine as usize].take(start)?;
        let node = self.nodes[id];
        let tables = (node.function).and_then(|it| self.tables.common(Sets::with(it)));
        if let (Some(function), None) = (node.function, tables) {
            self.put_off(id, Sets::with(function));
            return Some(());
        }
        let lane = &mut self.lanes[engine as usize];
        let in_psum = self.graph.position(id).filter(|_| node.uses_psum);
        if let Some(position) = in_psum {
            match self.banks.admit(position) {
                Admission::From(free) if free <= start => {}
                Admission::From(free) => {
                    lane.add(id, free);
                    return Some(());
                }
                Admission::Refused => {
                    self.refused.push(Reverse((id, position)));
                    return Some(());
                }
            }
        }
        let [done, free] = match engine {
            Engine::Pe => lane.multiply(start, node.cost),
            _ => [start + u64::from(node.cost.engine); 2],
        };
        if let Some((function, tables)) = node.function.zip(tables) {
            self.functions.push(function);
            self.tables = tables;
            if Sets::with(function) != Sets::ALL {
                // Waiting for longer than a load takes can save nothing.
                self.tables_kept_until = free + self.table_load;
            }
        }
        let latency = u64::from(node.cost.latency);
        let mut end = done + latency;
        lane.free_at = free;
        lane.last_end = free;
        if node.cost.transfer > 0 {
            // Keep the DMA engines' backlog short, so that an urgent transfer does not queue behind
            // early ones.
            lane.free_at = free.max(self.dma_free_at.saturating_sub(latency));
            let moving = u64::from(node.cost.transfer);
            self.dma_free_at = self.dma_free_at.max(end) + moving;
            // Queues share the engines, so it waits for no other queue's backlog.
            let queue = &mut lane.queues_free_at[usize::from(node.cost.touches_ports)];
            *queue = self.dma_free_at.min(end.max(*queue) + 2 * moving);
            end = *queue + self.dma_finish;
        }
        self.finish(id, free, end + self.signal);
        if let Some(position) = in_psum {
            let schedule = &mut self.schedule;
            let wait_for = |earlier| {
                schedule.takeovers.push([id, earlier]);
                schedule.waiter_counts[earlier] += 1;
            };
            (self.banks).schedule(position, id, engine, end + self.signal, wait_for);
            self.admit_refused(start);
        }
        Some(())
    }

    /// Offers banks to the statements that were refused, the earliest first, until one is refused
    /// again. Returns whether any was not.
    fn admit_refused(&mut self, now: u64) -> bool {
        let before = self.refused.len();
        while let Some(&Reverse((id, position))) = self.refused.peek()
            && let Admission::From(free) = self.banks.admit(position)
        {
            self.refused.pop();
            let node = &mut self.nodes[id];
            node.ready_at = node.ready_at.max(free).max(now);
            self.release(id);
        }
        self.refused.len() < before
    }

    /// The node's engine is `free` from one time, and other engines know its result from another.
    fn finish(&mut self, id: NodeId, free: u64, signalled: u64) {
        self.schedule.sequence.push(id);
        let on_pe = self.nodes[id].engine == Some(Engine::Pe);
        for n in self.nodes[id].successors..self.nodes[id + 1].successors {
            let edge = self.successors[n as usize];
            let node = &mut self.nodes[edge.node()];
            let follows_on = !edge.waits() || on_pe && node.engine == Some(Engine::Pe);
            node.ready_at = node.ready_at.max(if follows_on { free } else { signalled });
            node.unscheduled_predecessors -= 1;
            if node.unscheduled_predecessors == 0 {
                self.release(edge.node());
            }
        }
    }
}
