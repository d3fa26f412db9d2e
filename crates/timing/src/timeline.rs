//! When each instruction and transfer ran. Times are nanoseconds from the program's start.

use index_vec::IndexVec;
use opentrn_isa::{Engine, Opcode};

use crate::ids::{EventId, Row};

/// Opcodes from this one on synchronise, move data or work on registers.
const FIRST_CONTROL_OPCODE: u8 = 0x9f;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Moment {
    pub time: f64,
    /// The event that brought it about.
    pub cause: Option<EventId>,
}

impl Moment {
    pub const fn at(time: f64) -> Moment {
        Moment { time, cause: None }
    }

    pub const fn after(cause: EventId, time: f64) -> Moment {
        let cause = Some(cause);
        Moment { time, cause }
    }

    pub const fn delayed(self, ns: f64) -> Moment {
        let time = self.time + ns;
        Moment { time, ..self }
    }

    pub fn or_later(self, other: Moment) -> Moment {
        if other.time > self.time { other } else { self }
    }
}

/// One execution of an instruction, or the transfer that it started.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    pub core: u8,
    pub engine: Engine,
    /// The position in the engine's stream.
    pub slot: u32,
    pub(crate) row: Row,
    pub is_transfer: bool,
    /// How much of a transfer was carried out, if its indices may leave some out.
    pub(crate) share: f32,
    /// With its waits met. A transfer starts with its instruction.
    pub start: f64,
    /// With its result in memory, or a transfer's semaphore raised.
    pub end: f64,
    /// While it kept others from its engine. A trace does not tell, and has the whole event here.
    pub(crate) busy: (f64, f64),
    /// The last thing that it had to wait for.
    pub(crate) enabled: Moment,
}

impl Event {
    pub fn opcode(&self) -> &'static Opcode {
        self.row.opcode()
    }

    pub fn computes(&self) -> bool {
        self.opcode().code < FIRST_CONTROL_OPCODE
    }

    /// Whether a trace has its true start and end. A sequencer records only a part of its time, and
    /// GPSIMD records a `dma` only once it has made the descriptors.
    pub fn is_traced_whole(&self) -> bool {
        self.computes()
            || (self.is_transfer
                && !(self.engine == Engine::Pool && self.opcode().name.ends_with("dma")))
    }

    /// Where it is shown: its engine, or `dma`.
    pub fn unit(&self) -> &'static str {
        if self.is_transfer {
            "dma"
        } else {
            self.engine.name()
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline {
    pub events: IndexVec<EventId, Event>,
    /// For each core, the stretches in which any of its DMA engines moved data.
    pub(crate) dma_activity: Vec<Vec<(f64, f64)>>,
}

impl Timeline {
    pub fn total_ns(&self) -> f64 {
        self.events
            .iter()
            .map(|event| event.end)
            .fold(0.0, f64::max)
    }

    /// From the start of the first compute instruction to the end of the last; 0 without any.
    pub fn compute_span_ns(&self) -> f64 {
        let computing = self.events.iter().filter(|event| event.computes());
        let (start, end) = computing.fold((f64::INFINITY, 0f64), |(start, end), event| {
            (start.min(event.start), end.max(event.end))
        });
        (end - start).max(0.0)
    }
}

/// Sorts stretches and joins those that overlap.
pub(crate) fn united(mut stretches: Vec<(f64, f64)>) -> Vec<(f64, f64)> {
    stretches.sort_by(|a, b| a.0.total_cmp(&b.0));
    stretches.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        if overlaps {
            kept.1 = kept.1.max(next.1);
        }
        overlaps
    });
    stretches
}
