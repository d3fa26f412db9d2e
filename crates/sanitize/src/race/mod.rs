//! Conflicting accesses that nothing orders.
//!
//! Each byte remembers its last write, and each actor's last read since. That is enough, because an actor completes its
//! steps in order: whoever follows the remembered access follows the forgotten ones too.

mod describe;
mod hazards;
mod history;

use foldhash::{HashMap, HashSet};
use opentrn_sim::Place;
use opentrn_sim::observer::Memory;

pub use self::hazards::{Hazard, count_hazards};
use crate::order::{Order, Signal};
use crate::shadow::Hull;
use crate::trace::Trace;

/// An access: the odd tick of its step for a read, and the even one for a write.
type Mark = Signal;

fn writes(mark: Mark) -> bool {
    mark.tick.is_multiple_of(2)
}

struct Race {
    memory: Memory,
    /// In the order of this run.
    marks: [Mark; 2],
    hull: Hull,
}

/// The first race between each two instructions.
pub struct Races(Vec<Race>);

pub fn find(trace: &Trace, order: &Order) -> Races {
    let (mut races, mut positions) = (Vec::<Race>::new(), HashMap::default());
    let is_safe = |memory, earlier: Mark, later: Mark, known: &[u32]| {
        known[earlier.actor as usize] >= earlier.tick
            || earlier.actor == later.actor && !hazards::needs_wait(trace, memory, earlier, later)
    };
    history::for_each_conflict(trace, order, is_safe, |memory, marks, hull| {
        let places = marks.map(|mark| trace.step(mark.step).place());
        let position = *positions.entry((memory, places)).or_insert(races.len());
        match races.get_mut(position) {
            Some(race) if race.marks == marks => race.hull.widen(hull),
            Some(_) => {}
            None => races.push(Race { memory, marks, hull }),
        }
    });
    Races(races)
}

impl Races {
    /// The instructions that read in a race.
    pub fn readers(&self, trace: &Trace) -> HashSet<Place> {
        // A step that reads the bytes that it writes is recorded as a write, so the earlier of two may be one too.
        let reading =
            self.0.iter().flat_map(|race| [Some(race.marks[0]), Some(race.marks[1]).filter(|&mark| !writes(mark))]);
        reading.flatten().map(|mark| trace.step(mark.step).place()).collect()
    }
}
