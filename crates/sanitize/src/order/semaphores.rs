//! The history of each semaphore and event.

use std::ops::RangeInclusive;

use opentrn_isa::{Chip, Update, UpdateMode, Wait, WaitMode};

use crate::shadow::entry;
use crate::trace::StepId;

/// A moment of an actor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Signal {
    pub step: StepId,
    pub actor: u32,
    pub tick: u32,
}

/// One actor's changes to a count in one direction, each with their sum so far.
pub type Source = Vec<(Signal, i64)>;

/// The life of a count from one write or clear to the next.
#[derive(Default)]
pub struct Epoch {
    pub core: usize,
    /// Events are numbered after the semaphores, and count 0 or 1.
    pub number: usize,
    pub base: i64,
    /// What began it, and the epoch that this ended.
    pub reset: Option<(Signal, usize)>,
    pub next: Option<usize>,
    pub rises: Vec<Source>,
    pub falls: Vec<Source>,
    pub awaited: bool,
}

pub fn total(sources: &[Source]) -> i64 {
    sources
        .iter()
        .filter_map(|source| source.last())
        .map(|(_, sum)| sum)
        .sum()
}

pub struct Passed {
    pub waiter: Signal,
    pub epoch: usize,
    pub wait: Wait,
}

impl Passed {
    /// The counts that let it pass.
    pub fn accepts(&self) -> RangeInclusive<i64> {
        const FAR: i64 = 1 << 60;
        let value = i64::from(self.wait.value);
        match self.wait.mode {
            WaitMode::Eq => value..=value,
            WaitMode::Lt => -FAR..=value - 1,
            WaitMode::Le => -FAR..=value,
            WaitMode::Gt => value + 1..=FAR,
            WaitMode::EventSet | WaitMode::EventSetThenClear => 1..=1,
            WaitMode::EventClear | WaitMode::EventClearThenSet => 0..=0,
            _ => value..=FAR,
        }
    }
}

#[derive(Default)]
pub struct Semaphores {
    pub epochs: Vec<Epoch>,
    /// In the order of their steps.
    pub waits: Vec<Passed>,
    current: Vec<Option<usize>>,
}

impl Semaphores {
    const EVENTS: usize = Chip::SEMAPHORES;

    fn slot(&mut self, core: usize, number: usize) -> &mut Option<usize> {
        entry(&mut self.current, core * 2 * Chip::SEMAPHORES + number)
    }

    fn current(&mut self, core: usize, number: usize) -> usize {
        let fresh = self.epochs.len();
        let epoch = *self.slot(core, number).get_or_insert(fresh);
        if epoch == fresh {
            self.epochs.push(Epoch {
                core,
                number,
                ..Epoch::default()
            });
        }
        epoch
    }

    pub fn wait(&mut self, core: usize, wait: Wait, waiter: Signal) {
        let on_event = wait.mode as u8 >= WaitMode::EventSet as u8;
        let number = usize::from(wait.semaphore) + if on_event { Self::EVENTS } else { 0 };
        let epoch = self.current(core, number);
        self.epochs[epoch].awaited = true;
        self.waits.push(Passed {
            waiter,
            epoch,
            wait,
        });
        if matches!(
            wait.mode,
            WaitMode::EventSetThenClear | WaitMode::EventClearThenSet
        ) {
            // Nothing of the waiting instruction is complete yet.
            let passing = Signal {
                tick: waiter.tick - 2,
                ..waiter
            };
            self.reset(
                core,
                number,
                (wait.mode == WaitMode::EventClearThenSet).into(),
                passing,
            );
        }
    }

    pub fn update(
        &mut self,
        core: usize,
        Update {
            mode,
            semaphore,
            value,
        }: Update,
        mut signal: Signal,
    ) {
        use UpdateMode::*;
        signal.tick -= u32::from((mode as u8) < SetEvent as u8);
        let number = usize::from(semaphore);
        match mode {
            SetEvent | SetEventOnRead => self.reset(core, Self::EVENTS + number, 1, signal),
            ClearEvent | ClearEventOnRead => self.reset(core, Self::EVENTS + number, 0, signal),
            Write | WriteOnRead => self.reset(core, number, value.into(), signal),
            Increment | IncrementOnRead => self.change(core, number, 1, signal),
            Decrement | DecrementOnRead => self.change(core, number, -1, signal),
            Subtract | SubtractOnRead => {
                self.change(core, number, -i64::from(value as i32), signal)
            }
            _ => self.add(core, semaphore, value, signal),
        }
    }

    pub fn add(&mut self, core: usize, semaphore: u8, amount: u32, signal: Signal) {
        self.change(core, semaphore.into(), (amount as i32).into(), signal);
    }

    fn change(&mut self, core: usize, number: usize, amount: i64, signal: Signal) {
        let epoch = self.current(core, number);
        let sources = match amount {
            0 => return,
            1.. => &mut self.epochs[epoch].rises,
            _ => &mut self.epochs[epoch].falls,
        };
        match sources
            .iter_mut()
            .find(|source| source[0].0.actor == signal.actor)
        {
            Some(source) => source.push((signal, source[source.len() - 1].1 + amount.abs())),
            None => sources.push(vec![(signal, amount.abs())]),
        }
    }

    fn reset(&mut self, core: usize, number: usize, base: i64, signal: Signal) {
        let old = self.current(core, number);
        let fresh = self.epochs.len();
        let epoch = &mut self.epochs[old];
        // A loop clears many semaphores that it never uses.
        let unused = epoch.base == base
            && !epoch.awaited
            && epoch.rises.is_empty()
            && epoch.falls.is_empty();
        match &mut epoch.reset {
            Some((earlier, _)) if unused && base == 0 => *earlier = signal,
            _ => {
                epoch.next = Some(fresh);
                self.epochs.push(Epoch {
                    core,
                    number,
                    base,
                    reset: Some((signal, old)),
                    ..Epoch::default()
                });
                *self.slot(core, number) = Some(fresh);
            }
        }
    }
}
