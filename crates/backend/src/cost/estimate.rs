//! How long a scheduled kernel takes, in one pass and before it is encoded.
//!
//! The schedule lists each statement after those that it waits for, and each engine takes its own
//! in that order. So a statement's end follows from ends that are already known, and no agenda is
//! needed. What this gives up against `profile`: transfers take the DMA engines in the order of the
//! schedule instead of sharing them, waits cost no instructions, and each block runs once.

use std::collections::VecDeque;
use std::ops::Range;

use index_vec::index_vec;
use opentrn_isa::cost::{Compute, Control, Costs, Launch, Throttle};

use super::parts::{Part, Transfer, for_each_part};
use crate::encode::function_of;
use crate::ir::*;
use crate::order::{Graph, NodeId, Schedule};
use crate::program::KernelProgram;
use crate::tables::Tables;

/// How many idle stretches of a [`Shared`] unit are remembered: as many transfers as a queue can
/// have under way.
const GAPS: usize = 16;

/// In nanoseconds.
pub(crate) fn estimate(program: &KernelProgram, graph: &Graph, schedule: &Schedule) -> f64 {
    let id_of = |node: NodeId| Some(program.order[graph.position(node)?.index()]);
    let mut clocks = Clocks::new(&program.kernel);
    let mut tables = Tables::default();
    let mut ends = index_vec![End::default(); schedule.sequence.len()];
    let mut takeovers = schedule.takeovers.iter().peekable();
    for (number, block) in graph.blocks.iter_enumerated() {
        let nodes = &schedule.sequence[block.nodes.clone()];
        let mut table_loads = tables.loads(&schedule.functions[number]).into_iter();
        for &node in nodes {
            let waited = graph.predecessors(node).iter().filter(|edge| edge.waits());
            let mut ready = waited.fold(End::default(), |all, edge| all.max(ends[edge.node()]));
            while let Some(&[_, earlier]) = takeovers.next_if(|it| it[0] == node) {
                ready = ready.max(ends[earlier]);
            }
            ends[node] = id_of(node).map_or(ready, |id| {
                let op = &program.statement(id).op;
                let engine = program.engine(id);
                if function_of(op).is_some() && table_loads.next().flatten().is_some() {
                    clocks.compute(engine, &Compute::Tables, 0.0);
                }
                clocks.run(op, engine, ready)
            });
        }
        if let Some(position) = block.then {
            clocks.meet(&program.at(position).op);
        }
    }
    // A last instruction waits for the stores.
    clocks.total + clocks.costs.signal_ns + clocks.costs.control(Control::Plain)
}

/// When what waits for a statement may start.
#[derive(Clone, Copy, Default)]
struct End {
    /// The Tensor Engine does not wait for its own results.
    for_tensor_engine: f64,
    for_others: f64,
}

impl End {
    fn max(self, other: End) -> End {
        End {
            for_tensor_engine: self.for_tensor_engine.max(other.for_tensor_engine),
            for_others: self.for_others.max(other.for_others),
        }
    }
}

/// When each part of an engine is next free.
#[derive(Clone, Copy, Default)]
struct Lane {
    sequencer: f64,
    unit: f64,
    /// For inputs and outputs, other blocks of descriptors, and the rest.
    queues: [Queue; 3],
}

#[derive(Clone, Copy, Default)]
struct Queue {
    free: f64,
    /// A queue raises its semaphores in order.
    signalled: f64,
}

/// A unit that all queues use. The schedule has their transfers only roughly in the order of time,
/// so one that comes too late in it may still use an earlier gap.
#[derive(Default)]
struct Shared {
    free: f64,
    gaps: VecDeque<Range<f64>>,
}

impl Shared {
    /// When work of this `length` is done, if it can start at `from`.
    fn take(&mut self, from: f64, mut length: f64) -> f64 {
        let first = self.gaps.partition_point(|gap| gap.end <= from);
        for gap in self.gaps.range_mut(first..) {
            let start = gap.start.max(from);
            let taken = length.min(gap.end - start);
            gap.start = start + taken;
            length -= taken;
            if length <= 0.0 {
                return gap.start;
            }
        }
        if from > self.free {
            if self.gaps.len() == GAPS {
                self.gaps.pop_front();
            }
            self.gaps.push_back(self.free..from);
        }
        self.free = self.free.max(from) + length;
        self.free
    }
}

struct Clocks<'a> {
    kernel: &'a Kernel,
    costs: &'static Costs,
    lanes: [Lane; Engine::ALL.len()],
    /// When the latest weights are in the array.
    loaded: f64,
    /// When each of its 32 by 32 tiles can take the next matmul.
    array: [f64; u16::BITS as usize],
    throttle: Throttle,
    dma: Shared,
    /// The core takes the updates of one transfer at a time.
    updates: Shared,
    total: f64,
}

impl<'a> Clocks<'a> {
    fn new(kernel: &'a Kernel) -> Self {
        let costs = kernel.chip.costs();
        Clocks {
            kernel,
            costs,
            // Each stream opens with one control instruction.
            lanes: Engine::ALL.map(|engine| Lane {
                sequencer: costs.waking(engine) + costs.control(Control::Plain),
                ..Lane::default()
            }),
            loaded: 0.0,
            array: Default::default(),
            throttle: Throttle::default(),
            dma: Shared::default(),
            updates: Shared::default(),
            total: 0.0,
        }
    }

    fn run(&mut self, op: &Op, engine: Engine, ready: End) -> End {
        let ready = match engine {
            Engine::Pe => ready.for_tensor_engine,
            _ => ready.for_others,
        };
        let mut end = ready;
        for_each_part(self.kernel, op, engine, |part| {
            end = match &part {
                Part::Control(control) => {
                    self.sequence(engine, self.costs.control(*control), ready)
                }
                Part::Compute(work) => self.compute(engine, work, ready),
                Part::Transfer(transfer) => self.transfer(engine, transfer, ready),
            }
        });
        self.total = self.total.max(end);
        let for_others = end + self.costs.signal_ns;
        End {
            for_tensor_engine: if engine == Engine::Pe {
                0.0
            } else {
                for_others
            },
            for_others,
        }
    }

    fn sequence(&mut self, engine: Engine, busy: f64, ready: f64) -> f64 {
        let lane = &mut self.lanes[engine as usize];
        lane.sequencer = lane.sequencer.max(ready) + busy;
        lane.sequencer
    }

    fn compute(&mut self, engine: Engine, work: &Compute, ready: f64) -> f64 {
        let costs = self.costs;
        let lane = &mut self.lanes[engine as usize];
        let mut start = ready.max(lane.sequencer).max(lane.unit);
        lane.sequencer += costs.issue_ns;
        let time = match work {
            Compute::Matmul(matmul) => {
                let takes = |tile: usize| matmul.tiles >> tile & 1 == 1;
                let taken = (0..self.array.len()).filter(|&tile| takes(tile));
                start = taken.fold(start.max(self.loaded), |at, tile| at.max(self.array[tile]));
                let time = self.throttle.multiply(start, matmul, costs);
                for (tile, free) in self.array.iter_mut().enumerate() {
                    let kept_for = if takes(tile) {
                        time.busy
                    } else {
                        costs.least_matmul()
                    };
                    *free = free.max(start + kept_for);
                }
                // The next weights load meanwhile.
                lane.unit = start;
                time
            }
            Compute::Weights(_) => {
                let time = costs.compute(engine, work);
                self.loaded = start + time.busy;
                time
            }
            Compute::Tables | Compute::Vector(_) => {
                let time = costs.compute(engine, work);
                lane.unit = start + time.busy;
                time
            }
        };
        start + time.busy + time.latency
    }

    fn transfer(&mut self, engine: Engine, transfer: &Transfer, ready: f64) -> f64 {
        let costs = self.costs;
        let launch = costs.launch(transfer.launch);
        let moving = costs.moving(transfer.descriptors);
        let arrival = self.sequence(engine, launch.busy, ready) + launch.latency;
        let queue = &mut self.lanes[engine as usize].queues[match transfer.launch {
            Launch::Trigger => usize::from(!transfer.touches_ports),
            _ => 2,
        }];
        let start = queue.free.max(arrival);
        let shared = self.dma.take(start, moving.engines_ns.max(moving.hbm_ns));
        let hops_ns = f64::from(transfer.hops) * costs.collective_hop_ns;
        queue.free = shared.max(start + moving.alone_ns + hops_ns);
        let updating = costs.transfer_updates(Chip::DMA_ENGINES);
        let updated = self.updates.take(queue.free, updating) - updating;
        queue.signalled = queue.signalled.max(updated + moving.latency_ns);
        queue.signalled
    }

    /// Between two blocks the engines meet twice, and then branch.
    fn meet(&mut self, control: &Op) {
        let between = match control {
            Op::While { .. } | Op::If { .. } => Control::Load,
            Op::Rounds { .. } => return,
            _ => Control::Plain,
        };
        let barrier = Control::EngineBarrier;
        let steps = [barrier, between, barrier, Control::Jump];
        self.total += steps.map(|it| self.costs.control(it)).iter().sum::<f64>();
        for lane in &mut self.lanes {
            lane.sequencer = self.total;
        }
    }
}
