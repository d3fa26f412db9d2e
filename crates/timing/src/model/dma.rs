//! The DMA engines. Each queue is served in order; a core's queues share its engines, and all cores share HBM.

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

    pub fn start(&mut self, now: f64, index: u32, plan: &Plan, costs: &Costs, events: &mut [Event]) {
        let event = &mut events[index as usize];
        let transfer = plan.transfer(event).expect("only a transfer reaches a queue");
        let mut longest = if let Launch::Collective { ns } = transfer.launch { ns } else { 0.0 };
        let mut engine_time = 0.0;
        for work in &plan.descriptors[transfer.descriptors.start as usize..transfer.descriptors.end as usize] {
            let time = costs.transfer(work) * f64::from(event.share);
            let engines = work.runs.min(work.engines.into()).clamp(1, Chip::DMA_ENGINES.into());
            longest += time;
            engine_time += time * engines as f64 / f64::from(Chip::DMA_ENGINES);
        }
        let [longest, engine_time] = [longest, engine_time].map(|ns: f64| ns.max(costs.dma_transfer_ns));
        let hbm_bytes = (transfer.hbm_read as f64 + transfer.hbm_written as f64) * f64::from(event.share);
        let (engines, hbm) = (engine_time / longest, hbm_bytes / longest / self.hbm_bytes_per_ns);
        let (core, queue) = (event.core.into(), transfer.queue);
        let moving = Moving { event: index, core, queue, left: longest, engines, hbm, pace: 1.0 };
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
        let Moving { event, core, queue, .. } = self.moving.swap_remove(position);
        let busy = &mut events[event as usize].busy;
        busy.1 = now;
        self.activity[core].push(*busy);
        match self.waiting[queue].as_mut().and_then(VecDeque::pop_front) {
            Some(next) => {
                let follower = &mut events[next.event as usize];
                (follower.busy.0, follower.enabled) = (now, Moment { time: now, cause: Some(event) });
                self.moving.push(next);
            }
            None => self.waiting[queue] = None,
        }
        self.share_out();
        event
    }

    fn count_to(&mut self, now: f64) {
        let passed = now - std::mem::replace(&mut self.counted, now);
        self.moving.iter_mut().for_each(|each| each.left = (each.left - passed * each.pace).max(0.0));
    }

    fn share_out(&mut self) {
        self.engine_loads.fill(0.0);
        self.moving.iter().for_each(|each| self.engine_loads[each.core] += each.engines);
        self.moving.iter_mut().for_each(|each| each.pace = 1.0 / self.engine_loads[each.core].max(1.0));
        let hbm_load = self.moving.iter().map(|each| each.hbm * each.pace).sum::<f64>().max(1.0);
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
