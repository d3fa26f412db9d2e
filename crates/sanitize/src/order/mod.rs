//! Which steps come before which in every schedule.
//!
//! Each step has a vector clock of what is known when it starts: for each actor the last tick that
//! is complete, and for each engine the last that has started. An actor completes its steps in
//! order, but does not know that of itself until it waits.
//!
//! A wait learns only what holds whichever signals make up its count. Those may include signals
//! that came later in this run, unless they follow the wait. So where several actors signal one
//! semaphore, the clocks are worked out again until they stand still. Each round knows no more than
//! the last, and the fixed point is sound: the first wait to break it in any schedule would have
//! passed on signals that sum to less than its count.

mod fixes;
mod fragile;
mod semaphores;

use index_vec::IndexVec;

pub use self::fixes::Fixer;
use self::semaphores::{Epoch, Passed, Source, total};
pub use self::semaphores::{Semaphores, Signal};
use crate::trace::{Link, StepId, Trace};

/// Each round breaks one more link of a chain of ambiguous waits. The number is a guess.
const MAX_ROUNDS: usize = 16;
/// How many writes to a semaphore a wait is followed back across. The number is a guess.
const MAX_EPOCHS: usize = 8;

pub struct Order<'a> {
    trace: &'a Trace,
    width: usize,
    /// Steps that learn nothing share the row of the one before.
    rows: Vec<u32>,
    row_of: IndexVec<StepId, u32>,
}

impl<'a> Order<'a> {
    pub fn new(trace: &'a Trace) -> Order<'a> {
        let mut latest = vec![0; trace.actors()];
        let mut count = 1;
        let mut waiters = trace
            .semaphores
            .waits
            .iter()
            .map(|passed| passed.waiter.step)
            .peekable();
        let row_of = trace.steps.iter_enumerated().map(|(id, step)| {
            let waits = std::iter::from_fn(|| waiters.next_if_eq(&id)).count();
            if waits > 0 || step.link != Link::None {
                latest[step.actor as usize] = count;
                count += 1;
            }
            latest[step.actor as usize]
        });
        let row_of = row_of.collect();
        let width = trace.actors() + trace.engines();
        // At first every later signal is taken to follow everything.
        let mut rows = vec![u32::MAX; count as usize * width];
        rows[..width].fill(0);
        let mut order = Order {
            trace,
            width,
            rows,
            row_of,
        };
        let shared =
            |epoch: &Epoch| epoch.awaited && (epoch.rises.len() > 1 || epoch.falls.len() > 1);
        let rounds = if trace.semaphores.epochs.iter().any(shared) {
            MAX_ROUNDS
        } else {
            1
        };
        (0..rounds).all(|_| order.round());
        order
    }

    #[inline]
    pub fn known_at(&self, step: StepId) -> &[u32] {
        &self.rows[self.row_of[step] as usize * self.width..][..self.width]
    }

    /// Whether one engine's step has started by the time that another engine's does.
    pub fn starts_before(&self, first: StepId, second: StepId) -> bool {
        let first = self.trace.step(first);
        self.known_at(second)[self.started(first.actor)] >= first.tick
    }

    /// Whether a step is a load that has surely been read from SBUF when a step that knows `clock`
    /// starts: no instruction can use a register before its value has come.
    pub fn has_loaded(&self, load: Signal, clock: &[u32]) -> bool {
        self.trace
            .loads
            .get(&load.step)
            .is_some_and(|&user| clock[self.started(load.actor)] >= user)
    }

    /// The position in a clock of an engine's last start.
    fn started(&self, actor: u32) -> usize {
        self.trace.actors() + actor as usize
    }

    /// One entry of what a signal makes known.
    fn told(&self, signal: Signal, entry: usize) -> u32 {
        match entry {
            _ if entry == signal.actor as usize => signal.tick,
            _ if entry == self.started(signal.actor) => self.trace.step(signal.step).tick,
            _ => self.known_at(signal.step)[entry],
        }
    }

    /// Whether a signal can come only once this step has started.
    fn follows(&self, signal: Signal, step: StepId) -> bool {
        let step = self.trace.step(step);
        let entry = if (step.actor as usize) < self.trace.engines() {
            self.started(step.actor)
        } else {
            step.actor as usize
        };
        self.told(signal, entry) >= step.tick
    }

    /// Whether a signal has been given when a step that knows `clock` starts.
    fn precedes(&self, signal: Signal, waiter: Signal, clock: &[u32]) -> bool {
        if signal.actor == waiter.actor {
            signal.step < waiter.step
        } else {
            clock[signal.actor as usize] >= signal.tick
        }
    }

    /// The signals of a source that may come before a step.
    fn possible<'s>(&self, source: &'s Source, step: StepId) -> &'s [(Signal, i64)] {
        &source[..source.partition_point(|&(signal, _)| !self.follows(signal, step))]
    }

    fn possible_sum(&self, sources: &[Source], step: StepId) -> i64 {
        sources
            .iter()
            .map(|source| sum(self.possible(source, step)))
            .sum()
    }

    fn certain_sum(&self, sources: &[Source], waiter: Signal, clock: &[u32]) -> i64 {
        let certain = |source: &Source| {
            source.partition_point(|&(signal, _)| self.precedes(signal, waiter, clock))
        };
        sources
            .iter()
            .map(|source| sum(&source[..certain(source)]))
            .sum()
    }

    fn learn(&self, clock: &mut [u32], signal: Signal) {
        join(clock, self.known_at(signal.step));
        for entry in [signal.actor as usize, self.started(signal.actor)] {
            if let Some(known) = clock.get_mut(entry) {
                *known = self.told(signal, entry).max(*known);
            }
        }
    }

    /// Returns whether any clock changed.
    fn round(&mut self) -> bool {
        let trace = self.trace;
        let width = self.width;
        let mut latest = vec![0; trace.actors()];
        let mut meetings = vec![vec![0; width]; trace.meetings.len()];
        let mut waits = trace.semaphores.waits.iter().peekable();
        let mut clock = vec![0; width];
        let mut changed = false;
        for (id, step) in trace.steps.iter_enumerated() {
            let actor = step.actor as usize;
            let row = self.row_of[id] as usize * width;
            let before = std::mem::replace(&mut latest[actor], row);
            if row == before {
                continue;
            }
            clock.copy_from_slice(&self.rows[before..][..width]);
            while let Some(passed) = waits.next_if(|passed| passed.waiter.step == id) {
                self.pass(passed, &mut clock);
            }
            match step.link {
                Link::None => {}
                Link::Drain => clock[actor] = step.tick - 2,
                Link::Trigger(trigger) => {
                    let from = trace.step(trigger);
                    let started = self.started(trace.step(trigger).actor);
                    join(&mut clock, self.known_at(trigger));
                    clock[started] = clock[started].max(from.tick);
                }
                Link::Arrive(meeting) => {
                    clock[actor] = step.tick;
                    if let Some(started) = clock.get_mut(self.started(step.actor)) {
                        *started = step.tick;
                    }
                    join(&mut meetings[meeting as usize], &clock);
                }
                Link::Leave(meeting) => join(&mut clock, &meetings[meeting as usize]),
            }
            changed |= self.rows[row..][..width] != clock;
            self.rows[row..][..width].copy_from_slice(&clock);
        }
        changed
    }

    /// Adds to `clock` what a wait makes certain.
    fn pass(&self, passed: &Passed, clock: &mut [u32]) {
        let epochs = &self.trace.semaphores.epochs;
        let accepts = passed.accepts();
        let waiter = passed.waiter;
        let mut epoch = &epochs[passed.epoch];
        // A wait that may run before the count is reset may pass on the old count.
        for steps_back in 0.. {
            let Some((reset, earlier)) = epoch
                .reset
                .filter(|&(reset, _)| !self.precedes(reset, waiter, clock))
            else {
                break;
            };
            let Epoch {
                base, rises, falls, ..
            } = &epochs[earlier];
            if base + total(rises) < *accepts.start() || base - total(falls) > *accepts.end() {
                self.learn(clock, reset);
                break;
            }
            if steps_back == MAX_EPOCHS {
                return;
            }
            epoch = &epochs[earlier];
        }
        let Epoch {
            base, rises, falls, ..
        } = epoch;
        self.reach(
            rises,
            accepts.start() - base + self.certain_sum(falls, waiter, clock),
            waiter,
            clock,
        );
        if !falls.is_empty() {
            self.reach(
                falls,
                base + self.certain_sum(rises, waiter, clock) - accepts.end(),
                waiter,
                clock,
            );
        }
    }

    /// Adds to `clock` what holds once the sources have given `needed`, in whatever way.
    fn reach(&self, sources: &[Source], needed: i64, waiter: Signal, clock: &mut [u32]) {
        match sources {
            _ if needed <= 0 => {}
            [source] => {
                let decisive = source.get(source.partition_point(|&(_, sum)| sum < needed));
                decisive
                    .filter(|(signal, _)| signal.step < waiter.step)
                    .inspect(|(signal, _)| self.learn(clock, *signal));
            }
            _ => {
                let possible: Vec<_> = sources
                    .iter()
                    .map(|source| self.possible(source, waiter.step))
                    .collect();
                let lasts = || {
                    possible
                        .iter()
                        .filter_map(|signals| signals.last())
                        .map(|&(signal, _)| signal)
                };
                let spare = possible.iter().map(|signals| sum(signals)).sum::<i64>() - needed;
                if spare == 0 {
                    return lasts()
                        .filter(|signal| signal.step < waiter.step)
                        .for_each(|signal| self.learn(clock, signal));
                }
                for (entry, known) in clock.iter_mut().enumerate().filter(|_| spare > 0) {
                    // A tick is certain if the signals that do not tell of it fall short.
                    let is_certain = |tick: u32| {
                        let unaware = |signals: &&[(Signal, i64)]| {
                            sum(&signals[..signals
                                .partition_point(|&(signal, _)| self.told(signal, entry) < tick)])
                        };
                        possible.iter().map(unaware).sum::<i64>() < needed
                    };
                    let mut most = lasts()
                        .map(|signal| self.told(signal, entry))
                        .max()
                        .unwrap_or(0);
                    while *known < most {
                        let middle = *known + (most - *known).div_ceil(2);
                        if is_certain(middle) {
                            *known = middle
                        } else {
                            most = middle - 1
                        }
                    }
                }
            }
        }
    }
}

fn sum(signals: &[(Signal, i64)]) -> i64 {
    signals.last().map_or(0, |&(_, sum)| sum)
}

#[inline]
fn join(clock: &mut [u32], other: &[u32]) {
    clock
        .iter_mut()
        .zip(other)
        .for_each(|(own, other)| *own = (*own).max(*other));
}
