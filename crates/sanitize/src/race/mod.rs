//! Conflicting accesses that nothing orders.
//!
//! Each byte remembers its last write, and each actor's last read since. That is enough, because an
//! actor completes its steps in order: whoever follows the remembered access follows the forgotten
//! ones too.

mod describe;
mod equal;
mod hazards;
mod history;
mod unused;

use std::cell::LazyCell;

use foldhash::{HashMap, HashSet};
use opentrn_sim::Place;
use opentrn_sim::observer::Memory;

use self::equal::Verdict;
pub use self::hazards::{Hazard, count_hazards};
use self::unused::UsedLoads;
use crate::order::{Order, Signal};
use crate::shadow::Hull;
use crate::stores::Stores;
use crate::trace::{Touch, Trace};

/// An access: the odd tick of its step for a read, and the even one for a write.
type Mark = Signal;

fn writes(mark: Mark) -> bool {
    mark.tick.is_multiple_of(2)
}

fn mark_of(trace: &Trace, touch: &Touch) -> Mark {
    let step = trace.step(touch.step);
    Mark {
        step: touch.step,
        actor: step.actor,
        tick: step.tick - u32::from(!touch.writes),
    }
}

struct Race {
    verdict: Verdict,
    memory: Memory,
    /// In the order of this run.
    marks: [Mark; 2],
    hull: Hull,
}

/// The first race between each two instructions.
#[derive(Default)]
pub struct Races {
    list: Vec<Race>,
    positions: HashMap<(Verdict, Memory, [Place; 2]), usize>,
    /// Whether some accesses are harmless only because of the values that were stored.
    pub rests_on_values: bool,
}

pub fn find(trace: &Trace, order: &Order, stores: &Stores) -> Races {
    let is_safe = |memory, earlier: Mark, later: Mark, known: &[u32]| {
        known[earlier.actor as usize] >= earlier.tick
            || earlier.actor == later.actor && !hazards::needs_wait(trace, memory, earlier, later)
            || order.has_loaded(earlier, known)
    };
    let mut races = Races::default();
    let mut doubtful = HashSet::default();
    history::for_each_conflict(trace, order, is_safe, |memory, marks, hull| match memory {
        Memory::Hbm(_) => drop(doubtful.insert(memory)),
        _ => races.note(
            trace,
            Race {
                verdict: Verdict::Race,
                memory,
                marks,
                hull,
            },
        ),
    });
    let used_loads = LazyCell::new(|| UsedLoads::of(trace, order));
    let is_unused = |mark: Mark| !writes(mark) && used_loads.drops(trace, mark);
    // A second, slower look, at only the memories that need it.
    for (number, entry) in trace.memories.iter().enumerate() {
        let Some((memory, _)) = entry.filter(|(memory, _)| doubtful.contains(memory)) else {
            continue;
        };
        let is_safe =
            |earlier, later: Mark| is_safe(memory, earlier, later, order.known_at(later.step));
        let mut has_unused_loads = false;
        let keeps_all = |_| false;
        equal::for_each_conflict(
            trace,
            stores,
            number,
            is_safe,
            keeps_all,
            |mut verdict, marks, hull| {
                if verdict == Verdict::Race && marks.into_iter().any(is_unused) {
                    verdict = Verdict::UnusedLoad;
                    has_unused_loads = true;
                }
                races.note(
                    trace,
                    Race {
                        verdict,
                        memory,
                        marks,
                        hull,
                    },
                );
            },
        );
        // A byte remembers only an actor's last read, so an unused load may have hidden one that
        // matters.
        if has_unused_loads {
            equal::for_each_conflict(
                trace,
                stores,
                number,
                is_safe,
                is_unused,
                |verdict, marks, hull| {
                    races.note(
                        trace,
                        Race {
                            verdict,
                            memory,
                            marks,
                            hull,
                        },
                    );
                },
            );
        }
        races.rests_on_values = true;
    }
    races
}

impl Races {
    fn note(&mut self, trace: &Trace, race: Race) {
        let places = race.marks.map(|mark| trace.step(mark.step).place());
        let position = *self
            .positions
            .entry((race.verdict, race.memory, places))
            .or_insert(self.list.len());
        match self.list.get_mut(position) {
            Some(known) if known.marks == race.marks => known.hull.widen(race.hull),
            Some(_) => {}
            None => self.list.push(race),
        }
    }

    /// The instructions that read in a race.
    pub fn readers(&self, trace: &Trace) -> HashSet<Place> {
        // A step that reads the bytes that it writes is recorded as a write, so the earlier of two
        // may be one too.
        let reading = self
            .list
            .iter()
            .filter(|race| race.verdict == Verdict::Race)
            .flat_map(|race| {
                [
                    Some(race.marks[0]),
                    Some(race.marks[1]).filter(|&mark| !writes(mark)),
                ]
            });
        reading
            .flatten()
            .map(|mark| trace.step(mark.step).place())
            .collect()
    }
}
