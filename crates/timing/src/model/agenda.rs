//! What is yet to happen, in order of time.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use opentrn_isa::Update;

use crate::ids::{EngineId, EventId};

pub(super) enum Item {
    /// An engine looks at its waits again.
    Wake(EngineId),
    /// An update that this event made takes effect.
    Update(Update, EventId),
    /// This transfer reaches its queue.
    Transfer(EventId),
}

struct Entry {
    /// The bits of a time, which sort as it does since it is not negative, then the order of
    /// arrival.
    key: (u64, u64),
    item: Item,
}

impl Ord for Entry {
    fn cmp(&self, other: &Entry) -> Ordering {
        other.key.cmp(&self.key)
    }
}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Entry) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Entry {
    fn eq(&self, other: &Entry) -> bool {
        self.key == other.key
    }
}

impl Eq for Entry {}

#[derive(Default)]
pub(super) struct Agenda {
    entries: BinaryHeap<Entry>,
    pushed: u64,
}

impl Agenda {
    pub fn push(&mut self, time: f64, item: Item) {
        self.pushed += 1;
        self.entries.push(Entry {
            key: (time.to_bits(), self.pushed),
            item,
        });
    }

    /// Infinite if nothing is left.
    pub fn next_time(&self) -> f64 {
        self.entries
            .peek()
            .map_or(f64::INFINITY, |entry| f64::from_bits(entry.key.0))
    }

    pub fn pop(&mut self) -> Item {
        self.entries
            .pop()
            .expect("asked only while the next time is finite")
            .item
    }
}
