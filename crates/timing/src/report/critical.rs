//! The chain of events, each waiting for the one before, that ends last, and what bounds it.
//!
//! Each event knows the last thing that it waited for, so the chain is found backwards from the last
//! end. Its stretches meet end to end, and add up to the program's time.

use opentrn_isa::Engine;
use opentrn_isa::cost::Compute;

use crate::ids::EventId;
use crate::timeline::united;
use crate::workload::Action;
use crate::{Event, Timeline, Workload};

/// A unit that is busy for no more than this share of the time does not bound the program, however
/// much of the critical path is its work: with perfect overlap, a third of the time could go.
const LEAST_BUSY_SHARE: f64 = 2.0 / 3.0;

/// A stretch of the critical path.
pub(super) struct Segment {
    pub event: EventId,
    pub from: f64,
    pub to: f64,
}

pub(super) fn path(timeline: &Timeline) -> Vec<Segment> {
    let events = timeline.events.iter().enumerate();
    let last = events.max_by(|a, b| a.1.end.total_cmp(&b.1.end));
    let mut next = last.map(|(position, _)| EventId::new(position));
    let mut to = timeline.total_ns();
    let mut path = Vec::new();
    while let Some(event) = next {
        let enabled = timeline.events[event].enabled;
        let from = enabled.cause.map_or(0.0, |_| enabled.time.min(to));
        path.push(Segment { event, from, to });
        next = enabled.cause;
        to = from;
    }
    path.reverse();
    path
}

/// What does the work of a [`Cause`].
#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Engine(Engine),
    Dma,
}

/// Declares `Cause "name" unit, "what to make of it";`.
macro_rules! causes {
    ($($cause:ident $name:literal $unit:expr, $meaning:literal;)*) => {
        /// What time on the critical path is put down to.
        #[derive(Clone, Copy, PartialEq)]
        pub(super) enum Cause { $($cause),* }

        impl Cause {
            pub const ALL: &[Cause] = &[$(Cause::$cause),*];

            pub fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            pub fn meaning(self) -> &'static str {
                [$($meaning),*][self as usize]
            }

            /// `None` for time in which no unit works.
            fn unit(self) -> Option<Unit> {
                [$($unit),*][self as usize]
            }
        }
    };
}

causes! {
    Matmul "matmul" Some(Unit::Engine(Engine::Pe)), "the Tensor Engine's matmuls";
    Weights "weights" Some(Unit::Engine(Engine::Pe)),
        "loading weights; longer moving operands would hide it";
    Act "act" Some(Unit::Engine(Engine::Act)), "the Scalar Engine";
    Pool "pool" Some(Unit::Engine(Engine::Pool)), "the GpSimd Engine";
    Dve "dve" Some(Unit::Engine(Engine::Dve)), "the Vector Engine";
    DmaData "dma_data" Some(Unit::Dma),
        "moving data; move less of it, or in longer runs over more partitions";
    DmaLatency "dma_latency" None,
        "waiting for transfers; make them fewer and larger, or start them earlier";
    DmaIssue "dma_issue" None, "starting transfers; make them fewer and larger";
    Collectives "collectives" None, "communication between ranks";
    Control "control" None, "semaphores, registers and branches";
}

impl Segment {
    pub fn ns(&self) -> f64 {
        self.to - self.from
    }

    /// Its time under one or two causes.
    fn causes(&self, event: &Event, workload: &Workload) -> [(Cause, f64); 2] {
        let cause = match (workload.task(event).action, event.engine) {
            (Action::Transfer(id), _) if workload.transfers[id].collective_ns.is_some() => {
                Cause::Collectives
            }
            (Action::Transfer(_), _) if event.is_transfer => {
                let moving = (self.to.min(event.busy.1) - self.from.max(event.busy.0)).max(0.0);
                let waiting = self.ns() - moving;
                return [(Cause::DmaData, moving), (Cause::DmaLatency, waiting)];
            }
            (Action::Transfer(_), _) => Cause::DmaIssue,
            (Action::Compute(Compute::Weights(_)), _) => Cause::Weights,
            (Action::Compute(_), Engine::Act) => Cause::Act,
            (Action::Compute(_), Engine::Pool) => Cause::Pool,
            (Action::Compute(_), Engine::Dve) => Cause::Dve,
            (Action::Compute(_), Engine::Pe | Engine::Sp) => Cause::Matmul,
            (Action::Control(_) | Action::Clear(_) | Action::ReturnAndReset, _) => Cause::Control,
        };
        [(cause, self.ns()), (cause, 0.0)]
    }
}

/// All the time on the critical path that has one cause.
pub(super) struct Part {
    pub cause: Cause,
    pub ns: f64,
    /// The one on which most of it passes.
    core: usize,
}

/// From the largest.
pub(super) fn parts(path: &[Segment], timeline: &Timeline, workload: &Workload) -> Vec<Part> {
    let mut by_core = vec![vec![0.0; workload.cores()]; Cause::ALL.len()];
    for segment in path {
        let event = &timeline.events[segment.event];
        for (cause, ns) in segment.causes(event, workload) {
            by_core[cause as usize][usize::from(event.core)] += ns;
        }
    }
    let part = |(&cause, times): (&Cause, Vec<f64>)| {
        let core = (0..times.len()).max_by(|&a, &b| times[a].total_cmp(&times[b]))?;
        let ns = times.iter().sum();
        (ns > 0.0).then_some(Part { cause, ns, core })
    };
    let mut parts = Vec::from_iter(Cause::ALL.iter().zip(by_core).filter_map(part));
    parts.sort_by(|a, b| b.ns.total_cmp(&a.ns));
    parts
}

/// What a program's time is mainly due to.
pub(super) struct Bound {
    pub name: &'static str,
    pub meaning: String,
}

/// The largest part, if it is no unit's work or its unit is kept busy. Otherwise the largest whose
/// unit is kept busy, and if there is none, the units' waiting for each other.
pub(super) fn bound(parts: &[Part], timeline: &Timeline) -> Bound {
    let total = timeline.total_ns().max(f64::MIN_POSITIVE);
    let busy_share = |part: &Part| {
        let unit = part.cause.unit()?;
        Some(busy_ns(timeline, part.core, unit) / total)
    };
    let mut busiest = 0.0;
    for (rank, part) in parts.iter().enumerate() {
        let share = busy_share(part);
        if share.map_or(rank == 0, |share| share > LEAST_BUSY_SHARE) {
            let percent = 100.0 * part.ns / total;
            return Bound {
                name: part.cause.name(),
                meaning: format!(
                    "{} ({percent:.0}% of the critical path)",
                    part.cause.meaning()
                ),
            };
        }
        busiest = share.unwrap_or(0.0).max(busiest);
    }
    if parts.is_empty() {
        return Bound {
            name: Cause::Control.name(),
            meaning: "nothing".into(),
        };
    }
    let percent = 100.0 * busiest;
    Bound {
        name: "dependences",
        meaning: format!(
            "dependences: no unit on the critical path is busy for more than {percent:.0}% of the \
             time; overlap independent tiles"
        ),
    }
}

fn busy_ns(timeline: &Timeline, core: usize, unit: Unit) -> f64 {
    let stretches = match unit {
        Unit::Dma => timeline.dma_activity[core].clone(),
        Unit::Engine(engine) => {
            let is_own = |event: &&Event| {
                usize::from(event.core) == core && event.engine == engine && event.computes()
            };
            let own = timeline.events.iter().filter(is_own);
            own.map(|event| event.busy).collect()
        }
    };
    united(stretches).iter().map(|(from, to)| to - from).sum()
}
