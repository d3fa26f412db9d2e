//! Planning once: a run's tasks are recorded, and later runs replay them with no loop and no plan.
//!
//! The loop and the plan depend on data only through the answers to their [`Question`]s. So a run
//! that gets the same answers has the same tasks, wherever its tensors lie. Two kinds of answer may
//! differ too, because they change from one token of a language model to the next:
//!
//! - the indices of an indirect DMA;
//! - a value in a register that becomes nothing but the address in HBM of a small DMA.
//!
//! Such a transfer is planned as if it touched all of its variables in HBM, and each replay works
//! out its runs anew. Any other use of such a value is an [`Event::Expect`].
//!
//! A replay that finds something other than it expects, or an error, has so far done exactly what a
//! planned run would have. The run then starts the loop from the beginning, which *catches up*: it
//! gets the replay's answers again and passes over the work that is done. So every error is still
//! the loop's own, and nothing has to be undone.
//!
//! `record` writes a recording, `play` follows one, and `history` decides when, and keeps them.

mod history;
mod play;
mod record;

use std::collections::VecDeque;
use std::ops::Range;

use opentrn_isa::{Engine, Register};
use opentrn_num::Element;

pub(crate) use self::history::{Conditions, Course, History};
pub(crate) use self::record::Recorder;
use super::dispatch::Demand;
use super::footprint::{Footprint, Touch};
use super::graph::Ticket;
use super::work::{Site, Touches, Work};
use crate::Place;
use crate::execute::{Answer, Question};
use crate::host::Used;
use crate::operation::{Alu, DmaWork};
use crate::schedule::Call;

/// All that a run did which ended well.
#[derive(Default)]
pub(crate) struct Recording {
    events: Vec<Event>,
    works: Vec<Work>,
    /// The tasks that events follow. Each event that has a [`Demand`] takes the next ticket.
    earlier: Vec<Ticket>,
    conditions: Conditions,
    pub instructions: u64,
    /// By core: what it may have written on the chip.
    used: Vec<[Used; 3]>,
    /// What it takes of the host's memory, with the answers that a replay holds.
    bytes: usize,
}

/// One engine's registers, among those of all cores.
#[derive(Clone, Copy, Default)]
struct RegisterFile(usize);

impl RegisterFile {
    fn of(place: Place) -> RegisterFile {
        RegisterFile(place.core * Engine::ALL.len() + place.engine as usize)
    }
}

/// Each `earlier` is a part of [`Recording::earlier`].
enum Event {
    /// One piece of work, or several small ones in a row.
    Task {
        works: Range<usize>,
        demand: Demand,
        earlier: Range<usize>,
    },
    /// Works out a transfer whose addresses in HBM may differ from run to run.
    WorkOut(Box<Varying>),
    /// Does that transfer. The tasks in between were planned to make way for it.
    Transfer {
        demand: Demand,
        earlier: Range<usize>,
    },
    Look {
        question: Box<Question>,
        earlier: Range<usize>,
    },
    /// The last answer has to be this one.
    ExpectAnswer(Answer),
    /// The last answer goes to registers.
    Load(RegisterFile, Element, [u8; 32]),
    /// A register's value is the same in every run, and the next event needs it.
    Set(RegisterFile, Register, u32),
    Alu(RegisterFile, Alu),
    /// A register has to hold this value.
    Expect(RegisterFile, Register, u32),
    /// These bytes of a region are about to be written, and may need their pages.
    Provide(usize, Range<usize>),
}

struct Varying {
    origin: Origin,
    /// Those of every run that may follow the recording.
    touches: Touches,
}

/// What a varying transfer is worked out from.
pub(crate) enum Origin {
    /// An operation to decode again, and a bit for each register that it reads.
    Registers {
        place: Place,
        call: Call,
        operation: u32,
        read: u64,
    },
    /// The last answers, which hold its indices.
    Indices { core: usize, dma: Box<DmaWork> },
}

/// How far a replay came.
#[derive(Default)]
pub(crate) struct Progress {
    works: usize,
    answers: VecDeque<Answer>,
    /// It stopped because the caller asked for that.
    pub is_given_up: bool,
}

impl Origin {
    /// Those of `work`, with each one in HBM widened to the variables that hold it.
    pub(super) fn touches(&self, work: &Work, site: &Site) -> Touches {
        let (&Origin::Registers {
            place: Place { core, .. },
            ..
        }
        | &Origin::Indices { core, .. }) = self;
        let widened = |(footprint, usage): Touch| {
            let Footprint { region, .. } = footprint;
            if site.space(region).is_some() {
                return (footprint, usage);
            }
            // Only a core's scratch area has several variables.
            let bytes = match site.is_of_a_core(region) {
                true => (site.program.cores[core].variables)
                    .around(region, footprint.start..footprint.end),
                false => 0..site.region(region).len(),
            };
            (Footprint::solid(region, 1, bytes).inexact(), usage)
        };
        work.touches(site).into_iter().map(widened).collect()
    }
}
