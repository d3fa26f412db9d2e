//! The DMA engines. Each queue is served in order; a core's queues share its engines, and all cores
//! share HBM.
//!
//! Only the head of each queue moves, at a pace that is constant between two starts or ends. So the
//! paces are worked out again at each of those, and one end is ever pending: the next.

use std::collections::VecDeque;

use index_vec::IndexVec;
use opentrn_isa::cost::Costs;

use crate::Workload;
use crate::ids::{EventId, QueueId};
use crate::timeline::{Event, Moment};

struct Flight {
    event: EventId,
    core: usize,
    queue: QueueId,
    /// The time that it still needs if nothing competes.
    left: f64,
    /// How long it then keeps others from updating a semaphore.
    updating: f64,
    latency: f64,
    /// The share of the core's engines that it takes if nothing competes.
    engines: f64,
    /// The same of HBM's bandwidth.
    hbm: f64,
    /// The share of that pace which it has now.
    pace: f64,
}

#[derive(Default)]
pub(crate) struct Queue {
    is_moving: bool,
    /// Behind the one that moves.
    waiting: VecDeque<Flight>,
    /// When it last raised a semaphore. It does so in order.
    signalled: f64,
}

pub(super) struct Dma {
    /// The head of each queue that has any transfer.
    moving: Vec<Flight>,
    queues: IndexVec<QueueId, Queue>,
    /// When each core can take the next transfer's updates.
    updates_free: Vec<f64>,
    /// To when `left` has been counted.
    counted: f64,
    /// When the next one ends, and its position in `moving`.
    next: (f64, usize),
    engine_loads: Vec<f64>,
    pub activity: Vec<Vec<(f64, f64)>>,
}

impl Dma {
    pub fn new(workload: &Workload) -> Dma {
        Dma {
            moving: Vec::new(),
            queues: (0..workload.queues).map(|_| Queue::default()).collect(),
            updates_free: vec![0.0; workload.cores()],
            counted: 0.0,
            next: (f64::INFINITY, 0),
            engine_loads: vec![0.0; workload.cores()],
            activity: vec![Vec::new(); workload.cores()],
        }
    }

    /// Infinite while nothing moves.
    pub fn next_done(&self) -> f64 {
        self.next.0
    }

    pub fn start(
        &mut self,
        now: f64,
        id: EventId,
        event: &mut Event,
        workload: &Workload,
        costs: &Costs,
    ) {
        let transfer = workload.transfer(event);
        let transfer = transfer.expect("only a transfer reaches a queue");
        let moving = costs.moving(workload.descriptors(event));
        let share = f64::from(event.share);
        let alone = transfer.collective_ns.unwrap_or(moving.alone_ns * share);
        let alone = alone.max(costs.dma_run_ns);
        let flight = Flight {
            event: id,
            core: event.core.into(),
            queue: transfer.queue,
            left: alone,
            updating: costs.transfer_updates(transfer.done.value),
            latency: moving.latency_ns,
            engines: moving.engines_ns * share / alone,
            hbm: moving.hbm_ns * share / alone,
            pace: 1.0,
        };
        let queue = &mut self.queues[transfer.queue];
        if std::mem::replace(&mut queue.is_moving, true) {
            return queue.waiting.push_back(flight);
        }
        event.busy.0 = now;
        self.count_to(now);
        self.moving.push(flight);
        self.share_out();
    }

    /// Ends the transfer that [`Dma::next_done`] tells of, and returns its event.
    pub fn finish(&mut self, events: &mut IndexVec<EventId, Event>) -> EventId {
        let (now, position) = self.next;
        self.count_to(now);
        let flight = self.moving.swap_remove(position);
        let updated = self.updates_free[flight.core].max(now);
        self.updates_free[flight.core] = updated + flight.updating;
        let queue = &mut self.queues[flight.queue];
        queue.signalled = queue.signalled.max(updated + flight.latency);
        let event = &mut events[flight.event];
        event.busy.1 = now;
        event.end = queue.signalled;
        self.activity[flight.core].push(event.busy);
        match queue.waiting.pop_front() {
            Some(next) => {
                let follower = &mut events[next.event];
                follower.busy.0 = now;
                follower.enabled = Moment::after(flight.event, now);
                self.moving.push(next);
            }
            None => queue.is_moving = false,
        }
        self.share_out();
        flight.event
    }

    fn count_to(&mut self, now: f64) {
        let passed = now - std::mem::replace(&mut self.counted, now);
        for each in &mut self.moving {
            each.left = (each.left - passed * each.pace).max(0.0);
        }
    }

    fn share_out(&mut self) {
        self.engine_loads.fill(0.0);
        for each in &self.moving {
            self.engine_loads[each.core] += each.engines;
        }
        let mut hbm_load = 0.0;
        for each in &mut self.moving {
            each.pace = 1.0 / self.engine_loads[each.core].max(1.0);
            hbm_load += each.hbm * each.pace;
        }
        self.next = (f64::INFINITY, 0);
        for (position, each) in self.moving.iter_mut().enumerate() {
            if each.hbm > 0.0 {
                each.pace /= f64::max(hbm_load, 1.0);
            }
            let done = self.counted + each.left / each.pace;
            if done < self.next.0 {
                self.next = (done, position);
            }
        }
    }
}
