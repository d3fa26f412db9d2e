//! The wait that would put one step after another.

use opentrn_isa::{Chip, Update, Wait};

use super::{Order, Signal};
use crate::trace::StepId;

/// Those below belong to the runtime.
const FIRST_FREE: usize = 3;

pub struct Fixer<'a> {
    order: &'a Order<'a>,
    /// For each actor, its increments in order, with their epochs and sums.
    signals: Vec<Vec<(Signal, usize, i64)>>,
    /// For each core, a semaphore that the run did not use.
    free: Vec<Option<u8>>,
}

impl<'a> Fixer<'a> {
    pub fn new(order: &'a Order<'a>, cores: usize) -> Fixer<'a> {
        let mut signals = vec![Vec::new(); order.trace.actors()];
        let mut used = vec![[false; 2 * Chip::SEMAPHORES]; cores];
        for (number, epoch) in order.trace.semaphores.epochs.iter().enumerate() {
            used[epoch.core][epoch.number] = true;
            for &(signal, sum) in epoch
                .rises
                .iter()
                .flatten()
                .filter(|_| epoch.falls.is_empty())
            {
                signals[signal.actor as usize].push((signal, number, sum));
            }
        }
        signals
            .iter_mut()
            .for_each(|signals| signals.sort_by_key(|(signal, ..)| signal.tick));
        let free = used.iter().map(|used| {
            (FIRST_FREE..Chip::SEMAPHORES)
                .find(|&n| !used[n])
                .map(|n| n as u8)
        });
        Fixer {
            order,
            signals,
            free: free.collect(),
        }
    }

    /// What `second` must wait for to follow `first`, and the update that `first` needs if nothing
    /// signals it yet. `None` if any such wait would deadlock, or if they are on different cores.
    pub fn wait_for(&self, first: Signal, second: StepId) -> Option<(Wait, Option<Update>)> {
        let order = self.order;
        let trace = self.order.trace;
        let waiter = trace.issuer(second);
        let core = trace.step(first.step).place().core;
        if order.follows(first, waiter) || trace.step(waiter).place().core != core {
            return None;
        }
        let signals = &self.signals[first.actor as usize];
        let next = signals.get(signals.partition_point(|(signal, ..)| signal.tick < first.tick));
        match next.filter(|(signal, ..)| !order.follows(*signal, waiter)) {
            Some(&(_, epoch, sum)) => {
                let epoch = &trace.semaphores.epochs[epoch];
                // Of a count that several make up, only the whole says who has signalled.
                let others = epoch
                    .rises
                    .iter()
                    .filter(|source| source[0].0.actor != first.actor);
                let count = epoch.base
                    + sum
                    + others
                        .map(|source| super::sum(order.possible(source, waiter)))
                        .sum::<i64>();
                Some((Wait::at_least(epoch.number as u8, count as u32), None))
            }
            None if trace.is_transfer(first.step) => None,
            None => {
                self.free[core].map(|free| (Wait::at_least(free, 1), Some(Update::increment(free))))
            }
        }
    }
}
