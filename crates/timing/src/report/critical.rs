//! The chain of events, each waiting for the one before, that ends last.

use opentrn_isa::Engine;

use crate::plan::Work;
use crate::{Event, Plan, Timeline};

/// A stretch of the critical path. The stretches meet end to end.
pub(super) struct Segment {
    pub event: u32,
    pub from: f64,
    pub to: f64,
}

pub(super) fn path(timeline: &Timeline) -> Vec<Segment> {
    let last = (0..)
        .zip(&timeline.events)
        .max_by(|a, b| a.1.end.total_cmp(&b.1.end));
    let mut next = last.map(|(event, _)| event);
    let mut to = timeline.total_ns();
    let mut path = Vec::new();
    while let Some(event) = next {
        let enabled = timeline.events[event as usize].enabled;
        let from = if enabled.cause.is_some() {
            enabled.time.min(to)
        } else {
            0.0
        };
        path.push(Segment { event, from, to });
        (next, to) = (enabled.cause, from);
    }
    path.reverse();
    path
}

/// What time on the critical path is put down to: a name, and what to make of it.
pub(super) const CAUSES: [(&str, &str); 10] = [
    ("matmul", "the tensor engine's products"),
    (
        "weights",
        "loading weights; longer moving operands would hide it",
    ),
    ("act", "the activation engine"),
    ("pool", "the GPSIMD engine"),
    ("dve", "the vector engine"),
    (
        "dma_data",
        "moving data; move less of it, or in longer runs over more partitions",
    ),
    (
        "dma_latency",
        "waiting for transfers; make them fewer and larger, or start them earlier",
    ),
    (
        "dma_issue",
        "starting transfers; make them fewer and larger",
    ),
    ("collectives", "communication between ranks"),
    ("control", "semaphores, registers and branches"),
];

impl Segment {
    pub fn ns(&self) -> f64 {
        self.to - self.from
    }

    /// Its time under one or two names of [`CAUSES`].
    pub fn causes(&self, event: &Event, plan: &Plan) -> [(&'static str, f64); 2] {
        let launch = plan.transfer(event).map(|transfer| transfer.launch);
        let name = match (plan.step(event).work, event.engine) {
            _ if matches!(launch, Some(crate::plan::Launch::Collective { .. })) => "collectives",
            _ if event.is_transfer => {
                let moving = (self.to.min(event.busy.1) - self.from.max(event.busy.0)).max(0.0);
                return [("dma_data", moving), ("dma_latency", self.ns() - moving)];
            }
            (Work::Transfer(_), _) => "dma_issue",
            (Work::LoadWeights { .. }, _) => "weights",
            (Work::Vector(_) | Work::LoadTables, Engine::Act | Engine::Pool | Engine::Dve) => {
                event.engine.name()
            }
            (Work::Matmul { .. } | Work::Vector(_), _) => "matmul",
            _ => "control",
        };
        [(name, self.ns()), (name, 0.0)]
    }
}
