//! Orders each block by playing it against the cost model.
//!
//! An idle engine takes the earliest statement in program order whose inputs are ready. Loads
//! therefore move ahead as far as free addresses allow, and work from neighbouring tiles fills the
//! gaps in each other's chains.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::graph::{Graph, NodeId};
use crate::cost::{Cost, cost};
use crate::ir::{Engine, Kernel};

#[derive(Clone, Copy, Default)]
struct Node {
    /// `None` for a join.
    engine: Option<Engine>,
    cost: Cost,
    unscheduled_predecessors: u32,
    ready_at: u64,
}

#[derive(Default)]
struct Lane {
    free_at: u64,
    /// By the time at which they will be ready.
    waiting: BinaryHeap<Reverse<(u64, NodeId)>>,
    ready: BinaryHeap<Reverse<NodeId>>,
}

impl Lane {
    fn next_start(&self) -> Option<u64> {
        match self.ready.is_empty() {
            true => self
                .waiting
                .peek()
                .map(|Reverse((ready_at, _))| self.free_at.max(*ready_at)),
            false => Some(self.free_at),
        }
    }

    fn take(&mut self, now: u64) -> Option<NodeId> {
        while let Some(&Reverse((_, node))) = self
            .waiting
            .peek()
            .filter(|Reverse((ready_at, _))| *ready_at <= now)
        {
            self.waiting.pop();
            self.ready.push(Reverse(node));
        }
        self.ready.pop().map(|Reverse(node)| node)
    }
}

pub(crate) struct Schedule {
    /// Every node, after its predecessors. A block keeps its range of positions.
    pub sequence: Vec<NodeId>,
    /// For each node, how many wait for it.
    pub successor_counts: Vec<u32>,
}

struct Scheduler {
    nodes: Vec<Node>,
    successors: Vec<NodeId>,
    successors_start: Vec<u32>,
    lanes: [Lane; 5],
    /// Joins whose predecessors are all scheduled.
    joins: Vec<NodeId>,
    dma_free_at: u64,
    /// From the end of an operation to the start of one that waits for it.
    signal: u64,
    /// From a transfer's last byte to its end.
    dma_finish: u64,
    sequence: Vec<NodeId>,
}

pub(crate) fn schedule(kernel: &Kernel, graph: &Graph) -> Schedule {
    let all = 0..graph.statements.len() as NodeId;
    let mut successor_counts = vec![0; all.len()];
    all.clone()
        .flat_map(|node| graph.predecessors(node))
        .for_each(|&before| successor_counts[before as usize] += 1);
    // Each entry starts as the end of its node's successors, and moves down as they are filled in.
    let running_total =
        |total: &mut u32, count: &u32| Some(*total + count).inspect(|sum| *total = *sum);
    let mut successors_start: Vec<u32> = successor_counts
        .iter()
        .chain(&[0])
        .scan(0, running_total)
        .collect();
    let mut successors = vec![0; successors_start[all.len()] as usize];
    let describe = |node: NodeId| {
        for &before in graph.predecessors(node) {
            successors_start[before as usize] -= 1;
            successors[successors_start[before as usize] as usize] = node;
        }
        let statement =
            graph.statements[node as usize].map(|index| &kernel.statements[index as usize]);
        Node {
            engine: statement.map(|statement| statement.runs_on()),
            cost: statement.map_or(Cost::default(), |statement| {
                cost(kernel, &statement.op, statement.runs_on())
            }),
            unscheduled_predecessors: graph.predecessors(node).len() as u32,
            ready_at: 0,
        }
    };
    let sequence = Vec::with_capacity(all.len());
    let nodes = all.map(describe).collect();
    let (lanes, joins, dma_free_at) = Default::default();
    let [signal, dma_finish] = [
        kernel.chip.costs().signal_ns,
        kernel.chip.costs().dma_finish_ns,
    ]
    .map(|ns| ns as u64);
    let mut scheduler = Scheduler {
        nodes,
        successors,
        successors_start,
        lanes,
        joins,
        dma_free_at,
        signal,
        dma_finish,
        sequence,
    };
    for block in &graph.blocks {
        (scheduler.lanes, scheduler.dma_free_at) = Default::default();
        block
            .nodes
            .clone()
            .filter(|&node| graph.predecessors(node).is_empty())
            .for_each(|node| scheduler.release(node));
        while scheduler.step().is_some() {}
    }
    Schedule {
        sequence: scheduler.sequence,
        successor_counts,
    }
}

impl Scheduler {
    fn release(&mut self, id: NodeId) {
        let node = self.nodes[id as usize];
        match node.engine {
            Some(engine) => self.lanes[engine as usize]
                .waiting
                .push(Reverse((node.ready_at, id))),
            None => self.joins.push(id),
        }
    }

    /// Schedules one node, if any is left.
    fn step(&mut self) -> Option<()> {
        if let Some(join) = self.joins.pop() {
            let at = self.nodes[join as usize].ready_at;
            self.finish(join, at, at);
            return Some(());
        }
        let starts = self
            .lanes
            .iter_mut()
            .filter_map(|lane| Some((lane.next_start()?, lane)));
        let (start, lane) = starts.min_by_key(|(start, _)| *start)?;
        let id = lane.take(start)?;
        let cost = self.nodes[id as usize].cost;
        let free = start + u64::from(cost.engine);
        let latency = u64::from(cost.latency);
        let mut end = free + latency;
        lane.free_at = free;
        if cost.transfer > 0 {
            // Keep the DMA engines' backlog short, so that an urgent transfer does not queue behind
            // early ones.
            lane.free_at = free.max(self.dma_free_at.saturating_sub(latency));
            self.dma_free_at = self.dma_free_at.max(end) + u64::from(cost.transfer);
            end = self.dma_free_at + self.dma_finish;
        }
        self.finish(id, free, end + self.signal);
        Some(())
    }

    fn finish(&mut self, id: NodeId, free: u64, signalled: u64) {
        self.sequence.push(id);
        let on_pe = self.nodes[id as usize].engine == Some(Engine::Pe);
        for position in self.successors_start[id as usize]..self.successors_start[id as usize + 1] {
            let next = self.successors[position as usize];
            let node = &mut self.nodes[next as usize];
            node.ready_at = node
                .ready_at
                .max(if on_pe && node.engine == Some(Engine::Pe) {
                    free
                } else {
                    signalled
                });
            node.unscheduled_predecessors -= 1;
            if node.unscheduled_predecessors == 0 {
                self.release(next);
            }
        }
    }
}
