//! How long a call may run.
//!
//! One instruction can start a transfer of any size, so that work counts against the limit beside
//! the instructions. It is kept apart from them, since they are also the core's time.

use crate::{CORES, Cause};

/// A vector's worth, which is what a copy is taken to move in the time of one instruction.
pub(crate) const BYTES_IN_A_STEP: u32 = 64;
/// The caller is asked this often whether to give up: about every millisecond.
const STEPS_BETWEEN_QUESTIONS: u64 = 1 << 16;

pub(crate) struct Allowance<'a> {
    max_steps: u64,
    give_up: Option<&'a (dyn Fn() -> bool + Sync)>,
    /// For each core, the steps that were no instructions.
    charged: [u64; CORES],
}

impl<'a> Allowance<'a> {
    pub fn new(max_steps: u64, give_up: Option<&'a (dyn Fn() -> bool + Sync)>) -> Self {
        Allowance {
            max_steps,
            give_up,
            charged: [0; CORES],
        }
    }

    /// How many of the instructions `wanted` a core may execute, after those `done`.
    pub fn grant(&self, core: usize, done: u64, wanted: u64) -> Result<u64, Cause> {
        let left = self.max_steps.saturating_sub(done + self.charged[core]);
        if left == 0 {
            return Err(Cause::StepLimit);
        }
        let granted = wanted.min(left);
        self.ask(done, granted).map(|()| granted)
    }

    /// For work that is about to be done on a core's behalf.
    pub fn charge(&mut self, core: u8, steps: u64) -> Result<(), Cause> {
        let charged = &mut self.charged[usize::from(core)];
        let before = std::mem::replace(charged, *charged + steps);
        if *charged > self.max_steps {
            return Err(Cause::StepLimit);
        }
        self.ask(before, steps)
    }

    /// Even a copy of nothing is a step.
    pub fn charge_copy(&mut self, core: u8, bytes: u32) -> Result<(), Cause> {
        self.charge(core, bytes.div_ceil(BYTES_IN_A_STEP).max(1).into())
    }

    fn ask(&self, done: u64, more: u64) -> Result<(), Cause> {
        let is_due = done % STEPS_BETWEEN_QUESTIONS + more >= STEPS_BETWEEN_QUESTIONS;
        if is_due && self.give_up.is_some_and(|give_up| give_up()) {
            return Err(Cause::GivenUp);
        }
        Ok(())
    }
}
