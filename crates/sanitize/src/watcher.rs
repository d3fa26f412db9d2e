//! Passes what the emulator does on to the trace, the taint and the rules.

use opentrn_collectives::{Call, Communicator};
use opentrn_isa::{Update, Wait};
use opentrn_num::simd::{Level, Simd};
use opentrn_sim::Place;
use opentrn_sim::observer::{
    Barrier, Control, Effect, Flow, Memories, Memory, Observer, OperatorRun, Queue, State,
};

use crate::collectives::Collectives;
use crate::deadlock::Standstill;
use crate::indices::Indices;
use crate::operators::CoreRaces;
use crate::rules::Rules;
use crate::stores::{Stores, is_self_copy};
use crate::taint::Taint;
use crate::trace::Trace;
use crate::{Scope, Subject};

pub struct Watcher<'a> {
    subject: &'a Subject<'a>,
    pub trace: Trace,
    pub taint: Taint,
    pub rules: Rules,
    pub standstill: Standstill,
    pub core_races: CoreRaces,
    pub collectives: Collectives,
    pub stores: Stores,
    pub indices: Indices,
    /// Whether data in memory, or another rank, may have chosen an address or a branch.
    pub is_steered: bool,
    look: Look,
}

/// How closely a run is watched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    /// It follows no NaN and remembers no store, so the emulator can take its fast path.
    Glance,
    Close(Scope),
}

impl<'a> Watcher<'a> {
    pub fn new(
        subject: &'a Subject<'a>,
        inputs: &[&[u8]],
        outputs: &[&mut [u8]],
        level: Level,
        look: Look,
    ) -> Watcher<'a> {
        let scope = match look {
            Look::Glance => Scope::Hazards,
            Look::Close(scope) => scope,
        };
        let taint = Taint::new(
            subject,
            inputs,
            outputs,
            Simd::new(level).unwrap_or(Simd::PORTABLE),
            scope,
        );
        Watcher {
            subject,
            trace: Trace::new(subject.program.core_count()),
            taint,
            rules: Rules::default(),
            core_races: CoreRaces::default(),
            standstill: Standstill::default(),
            collectives: Collectives::default(),
            stores: Stores::default(),
            indices: Indices::default(),
            is_steered: subject.program.has_collective_instructions(),
            look,
        }
    }
}

/// Whether it takes an address from memory, or brings a value from there into a register.
fn steers(effect: &Effect) -> bool {
    let is_register = |memory| matches!(memory, Memory::Registers(..));
    let loads = effect.write.is_some_and(|write| is_register(write.memory));
    effect
        .reads
        .iter()
        .any(|(read, flow)| !is_register(read.memory) && (loads || matches!(flow, Flow::Address)))
}

impl Observer for Watcher<'_> {
    fn seldom_looks(&self) -> bool {
        self.look == Look::Glance
    }

    fn admit(&mut self, _: Place, _: &State) -> Control {
        if self.trace.is_full() {
            Control::Stop
        } else {
            Control::Go
        }
    }

    fn stalled(&mut self, state: &State) -> bool {
        self.standstill = Standstill::of(self.subject.program, state);
        false
    }

    fn waited(&mut self, place: Place, wait: Wait) {
        self.trace.wait(place, wait);
    }

    fn issued(&mut self, place: Place) {
        self.trace
            .issue(place, self.subject.program.opcode_at(place));
    }

    fn arrived(&mut self, place: Place, barrier: Barrier) {
        self.trace.arrive(place, barrier);
    }

    fn semaphores_reset(&mut self, place: Place) {
        self.trace.reset_at_barrier(place);
    }

    fn released(&mut self, place: Place, _: Barrier) {
        self.trace.release(place);
    }

    fn before(&mut self, effect: &Effect, memories: &Memories) {
        self.rules.check(self.subject, effect);
        if is_self_copy(effect) {
            self.trace.touch(&Effect {
                write: None,
                ..effect.clone()
            });
        }
        self.trace.touch(effect);
        if self.look != Look::Glance {
            self.stores.before(&self.trace, effect);
        }
        self.indices.note(self.subject, effect, memories);
        self.is_steered |= steers(effect);
        self.taint.before(effect, memories);
    }

    fn after(&mut self, effect: &Effect, memories: &Memories) {
        self.stores.after(effect, memories);
        self.taint.after(self.subject, effect, memories);
    }

    fn operator_ran(&mut self, place: Place, run: &OperatorRun) {
        self.is_steered = true;
        self.core_races.note(place, run);
    }

    fn signalled(&mut self, place: Place, update: Update) {
        self.trace.update(place, update);
    }

    fn queued(&mut self, place: Place, queue: Queue) {
        self.trace.enqueue(place, queue);
    }

    fn transfer_started(&mut self, place: Place, queue: Queue) {
        self.trace.start_transfer(place, queue);
        self.indices.start();
    }

    fn collective(&mut self, place: Place, call: &Call, _: &Communicator) {
        self.collectives.note(&self.trace, place, call);
    }

    fn met(&mut self, first: Queue, second: Queue) {
        self.trace.meet([first, second]);
    }

    fn transfer_finished(&mut self, place: Place, queue: Queue, semaphore: u8, amount: u32) {
        self.indices.finish(place);
        self.trace.finish_transfer(queue, semaphore, amount);
    }
}
