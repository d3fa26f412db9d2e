//! Loads from HBM whose tile nothing reads. Both cores often load a whole block, and each then uses
//! its own half.

use foldhash::HashSet;
use opentrn_sim::observer::Memory;

use super::{Mark, history, writes};
use crate::order::Order;
use crate::trace::{StepId, Trace};

/// The transfers into SBUF whose bytes something reads.
pub struct UsedLoads(HashSet<StepId>);

impl UsedLoads {
    pub fn of(trace: &Trace, order: &Order) -> UsedLoads {
        let is_of_no_interest = |memory, earlier: Mark, _: Mark, _: &[u32]| {
            !(matches!(memory, Memory::Sbuf(_))
                && writes(earlier)
                && trace.is_transfer(earlier.step))
        };
        let mut used = HashSet::default();
        history::for_each_conflict(trace, order, is_of_no_interest, |_, [load, later], _| {
            if !writes(later) || trace.touches_at(later.step).any(|touch| touch.also_reads) {
                used.insert(load.step);
            }
        });
        UsedLoads(used)
    }

    /// Whether this is a transfer's read, and what it finds goes nowhere.
    pub fn drops(&self, trace: &Trace, mark: Mark) -> bool {
        let mut written = trace
            .touches_at(mark.step)
            .filter(|touch| touch.writes)
            .peekable();
        !writes(mark)
            && trace.is_transfer(mark.step)
            && !self.0.contains(&mark.step)
            && written.peek().is_some()
            && written.all(|touch| {
                matches!(
                    trace.memories[touch.memory as usize],
                    Some((Memory::Sbuf(_), _))
                )
            })
    }
}
