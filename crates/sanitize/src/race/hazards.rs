//! Conflicts within one engine or queue: the rule, and the counts behind it. `docs/check.md` gives
//! both.

use std::collections::BTreeMap;

use foldhash::HashSet;
use opentrn_isa::Engine;
use opentrn_sim::observer::Memory;
use serde::Serialize;

use super::{Mark, history, writes};
use crate::Subject;
use crate::order::Order;
use crate::trace::Trace;

/// An engine has fewer than this many instructions under way. The vendor's compiler waits at every
/// shorter distance.
pub const WINDOW: u32 = 8;

/// Whether two conflicting accesses of one actor need a wait between them.
pub fn needs_wait(trace: &Trace, memory: Memory, earlier: Mark, later: Mark) -> bool {
    let is_in_order = matches!(memory, Memory::Registers(..))
        || trace.step(earlier.step).place().engine == Engine::Pe;
    trace.is_transfer(earlier.step)
        || !is_in_order && trace.distance(earlier.step, later.step) < WINDOW
}

/// How often one kind of conflict occurs within an engine or a queue.
#[derive(Serialize)]
pub struct Hazard {
    /// An engine, or `dma`.
    actor: &'static str,
    memory: &'static str,
    hazard: &'static str,
    /// The two mnemonics.
    instructions: [&'static str; 2],
    /// 1 for neighbours. Only steps that write more than registers count, and only up to 32.
    distance: u32,
    waited: u64,
    unwaited: u64,
}

pub fn count_hazards(subject: &Subject, trace: &Trace, order: &Order) -> Vec<Hazard> {
    let mut counts = BTreeMap::<_, [u64; 2]>::new();
    let mut seen = HashSet::default();
    let apart = |_, earlier: Mark, later: Mark, _: &[u32]| earlier.actor != later.actor;
    history::for_each_conflict(
        trace,
        order,
        apart,
        |memory, marks @ [earlier, later], hull| {
            if !seen.insert((memory, marks.map(|mark| (mark.step, mark.tick)))) {
                return;
            }
            let places = marks.map(|mark| trace.step(mark.step).place());
            let actor = if trace.is_transfer(later.step) {
                "dma"
            } else {
                places[1].engine.name()
            };
            let hazard = match marks.map(writes) {
                [true, true] => "write after write",
                [true, false] => "read after write",
                [false, _] => "write after read",
            };
            let instructions = places.map(|place| subject.mnemonic(place));
            let distance = trace.distance(earlier.step, later.step).min(32);
            let waited = order.known_at(later.step)[earlier.actor as usize] >= earlier.tick;
            let key = (
                actor,
                subject.bytes(memory, hull).memory,
                hazard,
                instructions,
                distance,
            );
            counts.entry(key).or_default()[usize::from(waited)] += 1;
        },
    );
    let hazard =
        |((actor, memory, hazard, instructions, distance), [unwaited, waited]): (_, [u64; 2])| {
            Hazard {
                actor,
                memory,
                hazard,
                instructions,
                distance,
                waited,
                unwaited,
            }
        };
    counts.into_iter().map(hazard).collect()
}
