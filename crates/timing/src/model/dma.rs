//! The DMA engines. Each queue is served in order; a core's queues share its engines, and all cores
//! share HBM.

use std::collections::VecDeque;

use opentrn_isa::Chip;
use opentrn_isa::cost::Costs;

use crate::Plan;
use crate::plan::Launch;
use crate::timeline::{Event, Moment};

struct Moving {
    event: u32,
    core: usize,
    queue: usize,
    /// The time that it still needs if nothing competes.
    left: f64,
    /// How long it then keeps others from updating a semaphore, and how long its own takes to rise.
    updating: f64,
    latency: f64,
    /// The share of the core's engines, and of HBM's bandwidth, that it then takes.
    engines: f64,
    hbm: f64,
    /// The share of that pace which it has now.
    pace: f64,
}

pub(super) struct Dma {
    /// The head of each queue that has any transfer.
    moving: Vec<Moving>,
    /// For each queue, those behind its head. `None` while it is empty.
    waiting: Vec<Option<VecDeque<Moving>>>,
    /// When each queue last raised a semaphore. It does so in order.
    signalled: Vec<f64>,
    /// When each core can take the next transfer's updates.
    updates_free: Vec<f64>,
    /// To when `left` has been counted.
    counted: f64,
    /// When the next one ends, and its position in `moving`.
    next: (f64, usize),
    hbm_bytes_per_ns: f64,
    engine_loads: Vec<f64>,
    pub activity: Vec<Vec<(f64, f64)>>,
}

impl Dma {
    pub fn new(plan: &Plan, costs: &Costs) -> Dma {
        Dma {
            moving: Vec::new(),
            waiting: (0..plan.queues).map(|_| None).collect(),
            signalled: vec![0.0; plan.queues],
            updates_free: vec![0.0; plan.cores()],
            counted: 0.0,
            next: (f64::INFINITY, 0),
            hbm_bytes_per_ns: costs.hbm_bytes_per_ns,
            engine_loads: vec![0.0; plan.cores()],
            activity: vec![Vec::new(); plan.cores()],
        }
    }

    /// Infinite while nothing moves.
    pub fn next_done(&self) -> f64 {
        self.next.0
    }

    pub fn start(
        &mut self,
        now: f64,
        index: u32,
        plan: &Plan,
        costs: &Costs,
        events: &mut [Event],
    ) {
        let event = &mut events[index as usize];
        let transfer = plan
            .transfer(event)
            .expect("only a transfer reaches a queue");
        let mut longest = if let Launch::Collective { ns } = transfer.launch {
            ns
        } else {
            0.0
        };
        let mut engine_time = 0.0;
        let mut latency = costs.dma_finish_ns;
        for work in plan.descriptors(event) {
            let time = costs.transfer(work) * f64::from(event.share);
            longest += time;
            engine_time += time * work.width() as f64 / f64::from(Chip::DMA_ENGINES);
            latency = latency.max(costs.transfer_latency(work));
        }
        let longest = longest.max(costs.dma_run_ns);
        let updating = f64::from(transfer.done.value.min(Chip::DMA_ENGINES)) * costs.dma_update_ns;
        let hbm_bytes =
            (transfer.hbm_read as f64 + transfer.hbm_written as f64) * f64::from(event.share);
        let engines = engine_time / longest;
        let hbm = hbm_bytes / longest / self.hbm_bytes_per_ns;
        let core = event.core.into();
        let queue = transfer.queue;
        let moving = Moving {
            event: index,
            core,
            queue,
            left: longest,
            updating,
            latency,
            engines,
            hbm,
            pace: 1.0,
        };
        match &mut self.waiting[queue] {
            Some(waiting) => waiting.push_back(moving),
            empty => {
                *empty = Some(VecDeque::new());
                event.busy.0 = now;
                self.count_to(now);
                self.moving.push(moving);
                self.share_out();
            }
        }
    }

    /// Ends the transfer that [`Dma::next_done`] tells of, and returns its event.
    pub fn finish(&mut self, events: &mut [Event]) -> u32 {
        let (now, position) = self.next;
        self.count_to(now);
        let Moving {
            event,
            core,
            queue,
            updating,
            latency,
            ..
        } = self.moving.swap_remove(position);
        let turn = self.updates_free[core].max(now);
        self.updates_free[core] = turn + updating;
        self.signalled[queue] = self.signalled[queue].max(turn + latency);
        let Event { busy, end, .. } = &mut events[event as usize];
        (busy.1, *end) = (now, self.signalled[queue]);
        self.activity[core].push(*busy);
        match self.waiting[queue].as_mut().and_then(VecDeque::pop_front) {
            Some(next) => {
                let follower = &mut events[next.event as usize];
                (follower.busy.0, follower.enabled) = (
                    now,
                    Moment {
                        time: now,
                        cause: Some(event),
                    },
                );
                self.moving.push(next);
            }
            None => self.waiting[queue] = None,
        }
        self.share_out();
        event
    }

    fn count_to(&mut self, now: f64) {
        let passed = now - std::mem::replace(&mut self.counted, now);
        self.moving
            .iter_mut()
            .for_each(|each| each.left = (each.left - passed * each.pace).max(0.0));
    }

    fn share_out(&mut self) {
        self.engine_loads.fill(0.0);
        self.moving
            .iter()
            .for_each(|each| self.engine_loads[each.core] += each.engines);
        self.moving
            .iter_mut()
            .for_each(|each| each.pace = 1.0 / self.engine_loads[each.core].max(1.0));
        let hbm_load = self
            .moving
            .iter()
            .map(|each| each.hbm * each.pace)
            .sum::<f64>()
            .max(1.0);
        self.next = (f64::INFINITY, 0);
        for (position, each) in self.moving.iter_mut().enumerate() {
            each.pace /= if each.hbm > 0.0 { hbm_load } else { 1.0 };
            let done = self.counted + each.left / each.pace;
            if done < self.next.0 {
                self.next = (done, position);
            }
        }
    }
}
