//! Waits that passed in this run, but that another schedule leaves blocked for ever.

use super::semaphores::{Passed, Source};
use super::{Order, Signal};
use crate::finding::fold;
use crate::{Finding, Kind, Subject};

impl Order<'_> {
    pub fn describe_fragile_signals(&self, subject: &Subject) -> Vec<Finding> {
        let place = |signal: Signal| self.trace.step(signal.step).place();
        let likeness = |first, second| {
            (
                subject.likeness(place(first)),
                subject.likeness(place(second)),
            )
        };
        let missed = self
            .trace
            .semaphores
            .waits
            .iter()
            .filter_map(|passed| Some((passed, self.spoiler(passed)?)));
        let missed = fold(missed, |&(passed, spoiler)| {
            likeness(passed.waiter, spoiler)
        })
        .into_iter();
        let missed = missed.map(|((Passed { waiter, wait, .. }, spoiler), repeats)| {
            let message = format!("the wait for {wait} can miss its count, and then never ends");
            let sites = vec![
                subject.site(place(*waiter), "waits here"),
                subject.site(place(spoiler), "this may change the count first"),
            ];
            let help = vec!["make the change wait until the other instruction has passed".into()];
            Finding {
                help,
                repeats,
                ..Finding::new(Kind::Deadlock, message, sites)
            }
        });
        let lost = fold(self.lost_signals(), |&(_, reset, signal)| {
            likeness(reset, signal)
        })
        .into_iter();
        let lost = lost.map(|((number, reset, signal), repeats)| {
            let message = format!(
                "s{number} is set and signalled in no fixed order, so its count is not known"
            );
            let sites = vec![
                subject.site(place(reset), "sets it here"),
                subject.site(place(signal), "signals it here"),
            ];
            let help = vec!["put a barrier on both sides of the instruction that sets it".into()];
            Finding {
                help,
                repeats,
                ..Finding::new(Kind::Race, message, sites)
            }
        });
        missed.chain(lost).collect()
    }

    /// A signal that may take the count out of what a wait accepts, with nothing to bring it back.
    fn spoiler(&self, passed: &Passed) -> Option<Signal> {
        let epochs = &self.trace.semaphores.epochs;
        let accepts = passed.accepts();
        let step = passed.waiter.step;
        let epoch = &epochs[passed.epoch];
        if passed.wait.mode == opentrn_isa::WaitMode::Eq
            && epoch.falls.is_empty()
            && epoch.base + self.possible_sum(&epoch.rises, step) > *accepts.end()
        {
            let lasts = epoch
                .rises
                .iter()
                .filter_map(|source| self.possible(source, step).last());
            return lasts
                .map(|&(signal, _)| signal)
                .max_by_key(|signal| signal.step);
        }
        let next = &epochs[epoch.next?];
        let comes_back = next.base <= *accepts.end()
            && next.base + self.possible_sum(&next.rises, step) >= *accepts.start();
        next.reset
            .map(|(reset, _)| reset)
            .filter(|&reset| !self.follows(reset, step) && !comes_back)
    }

    /// Each semaphore, write to it, and signal that may fall on either side of that write.
    fn lost_signals(&self) -> impl Iterator<Item = (usize, Signal, Signal)> {
        let epochs = &self.trace.semaphores.epochs;
        epochs
            .iter()
            .filter(|epoch| epoch.awaited)
            .filter_map(move |epoch| {
                let (reset, earlier) = epoch.reset?;
                let last = |source: &Source| source[source.len() - 1].0;
                let late = epochs[earlier]
                    .rises
                    .iter()
                    .map(last)
                    .filter(|signal| !self.follows(reset, signal.step));
                let early = epoch
                    .rises
                    .iter()
                    .map(|source| source[0].0)
                    .filter(|&signal| !self.follows(signal, reset.step));
                late.chain(early)
                    .next()
                    .map(|signal| (epoch.number, reset, signal))
            })
    }
}
