//! Watching a run: what each engine and DMA queue does, in the order in which it happens here.
//!
//! An instruction gives `admit`, a `waited` for each wait, `issued`, its effects, a `signalled` for
//! each update, and `retired`. A DMA gives `queued` while its instruction runs, and then, at once
//! or later, `transfer_started`, its effects and `transfer_finished`. A run without an observer
//! builds none of this.

mod access;
mod effects;
mod flow;
mod picks;
mod program;
mod state;

use opentrn_collectives::{Call, Communicator};
use opentrn_isa::{Update, Wait};

pub use self::access::{Access, Memories, Memory};
pub use self::effects::Effect;
pub use self::flow::Flow;
pub use self::picks::Pick;
pub use self::program::Variable;
pub use self::state::State;
use crate::Place;
pub use crate::gpsimd::{CoreAccess, CoreRace, OperatorRun};

/// One of a core's DMA queues: those that the NEFF declares, then one for each engine's own
/// transfers, then one for collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Queue {
    pub core: usize,
    pub index: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Barrier {
    /// Of the five engines of one core.
    Engines,
    /// Of one engine on each core. The barriers are numbered from 0.
    Cores(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    Go,
    /// Lets the other engines move first.
    Hold,
    /// Ends the run early, without an error.
    Stop,
}

/// Waits and updates arrive with any operand from a register filled in.
#[allow(unused_variables)]
pub trait Observer {
    /// Whether it looks at memory only now and then, and only in [`Observer::before`] and
    /// [`Observer::after`]. The run then takes the fast path, and each look waits for that.
    fn seldom_looks(&self) -> bool {
        false
    }

    /// The instruction's waits are met, and it is about to run.
    fn admit(&mut self, place: Place, state: &State) -> Control {
        Control::Go
    }

    /// Nothing can move: all is done, blocked or held. `true` tries again.
    fn stalled(&mut self, state: &State) -> bool {
        false
    }

    /// An instruction failed, which ends the run.
    fn failed(&mut self, error: &crate::Error, state: &State) {}

    fn waited(&mut self, place: Place, wait: Wait) {}

    /// Called once for each instruction executed, in each engine's order.
    fn issued(&mut self, place: Place) {}

    fn arrived(&mut self, place: Place, barrier: Barrier) {}

    /// The last engine has arrived at a function's return, and sets every semaphore of its core to
    /// zero. No engine is released before that.
    fn semaphores_reset(&mut self, place: Place) {}

    /// Everyone has arrived, and this engine goes on.
    fn released(&mut self, place: Place, barrier: Barrier) {}

    fn before(&mut self, effect: &Effect, memories: &Memories) {}

    fn after(&mut self, effect: &Effect, memories: &Memories) {}

    /// A custom operator has run, and its effects have been given.
    fn operator_ran(&mut self, place: Place, run: &OperatorRun) {}

    fn signalled(&mut self, place: Place, update: Update) {}

    fn retired(&mut self, place: Place) {}

    fn queued(&mut self, place: Place, queue: Queue) {}

    /// The oldest transfer of the queue, which `place` started, begins.
    fn transfer_started(&mut self, place: Place, queue: Queue) {}

    /// The running transfer is a collective. [`Communicator::estimate`] gives its time.
    fn collective(&mut self, place: Place, call: &Call, peers: &Communicator) {}

    /// Two cores have started one collective, whose effects are put down to the first. Comes before
    /// and after them.
    fn met(&mut self, first: Queue, second: Queue) {}

    fn transfer_finished(&mut self, place: Place, queue: Queue, semaphore: u8, amount: u32) {}
}
