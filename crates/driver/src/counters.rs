//! What a process publishes about each of its logical cores.

use std::ops::Index;
use std::time::SystemTime;

/// The order is part of the record's format: add at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// Of the executions that have ended.
    BusyNs,
    /// When the present execution began, by [`now_ns`], or 0.
    BusySince,
    Completed,
    BadInput,
    Numerical,
    TimedOut,
    OutOfBounds,
    OtherFailure,
    Instructions,
    Models,
    TensorBytes,
    CodeBytes,
    ConstantBytes,
    ScratchBytes,
}

impl Counter {
    /// With room for more.
    pub(crate) const PER_CORE: usize = 32;

    pub const FAILURES: &[(Counter, &str)] = &[
        (Counter::BadInput, "bad_input"),
        (Counter::Numerical, "numerical"),
        (Counter::TimedOut, "timed_out"),
        (Counter::OutOfBounds, "out_of_bounds"),
        (Counter::OtherFailure, "other"),
    ];

    pub const MEMORY: &[(Counter, &str)] = &[
        (Counter::TensorBytes, "tensors"),
        (Counter::CodeBytes, "code"),
        (Counter::ConstantBytes, "constants"),
        (Counter::ScratchBytes, "scratch"),
    ];
}

pub fn now_ns() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |elapsed| elapsed.as_nanos() as u64)
}

/// One core's counters at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters(pub(crate) [u64; Counter::PER_CORE]);

impl Index<Counter> for Counters {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl Counters {
    pub fn sum(&self, group: &[(Counter, &str)]) -> u64 {
        group
            .iter()
            .fold(0, |sum, &(counter, _)| sum.saturating_add(self[counter]))
    }

    /// Includes the execution that is still going on.
    pub fn busy_ns(&self, now_ns: u64) -> u64 {
        let since = self[Counter::BusySince];
        self[Counter::BusyNs].saturating_add(if since == 0 {
            0
        } else {
            now_ns.saturating_sub(since)
        })
    }
}
