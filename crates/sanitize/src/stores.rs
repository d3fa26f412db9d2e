//! What each store to HBM wrote. Accesses that nothing orders do no harm if the values are the same
//! either way.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashMap;
use opentrn_sim::observer::{Effect, Flow, Memories, Memory};

use crate::shadow::Extent;
use crate::trace::Trace;

/// Later stores are not remembered, so any race with one is an error. This is an eighth of what a
/// full trace takes.
const MAX_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Stores {
    /// For each effect under way that stores, the position of its touch.
    pending: VecDeque<Option<u32>>,
    /// In order: the position of each touch, and where its runs start in `bytes`.
    touches: Vec<(u32, u32)>,
    bytes: Vec<u8>,
}

/// Whether it copies HBM onto itself, which kernels use as a fence. That is a read and a store like
/// any other.
pub fn is_self_copy(effect: &Effect) -> bool {
    matches!(effect.reads[..], [(read, Flow::Bytes)]
        if Some(read) == effect.write && matches!(read.memory, Memory::Hbm(_)))
}

impl Stores {
    /// Comes right after the effect is added to the trace.
    pub fn before(&mut self, trace: &Trace, effect: &Effect) {
        // What an update writes depends on its turn.
        let is_update = !is_self_copy(effect)
            && effect
                .reads
                .iter()
                .any(|(read, _)| Some(*read) == effect.write);
        let is_store = effect
            .write
            .is_some_and(|write| matches!(write.memory, Memory::Hbm(_)) && write.run() > 0);
        self.pending
            .push_back((is_store && !is_update).then(|| trace.touches.len() as u32 - 1));
    }

    pub fn after(&mut self, effect: &Effect, memories: &Memories) {
        let (Some(touch), Some(write)) = (self.pending.pop_front().flatten(), &effect.write) else {
            return;
        };
        let access = Extent::of(write).as_access(write);
        if self.bytes.len() + access.bytes() <= MAX_BYTES {
            self.touches.push((touch, self.bytes.len() as u32));
            memories.for_each_run(&access, |run| self.bytes.extend_from_slice(run));
        }
    }

    fn start_of(&self, touch: u32) -> Option<usize> {
        let position = self
            .touches
            .binary_search_by_key(&touch, |(touch, _)| *touch)
            .ok()?;
        Some(self.touches[position].1 as usize)
    }

    pub fn remembers(&self, touch: u32) -> bool {
        self.start_of(touch).is_some()
    }
}

/// Compares what remembered stores wrote.
pub struct Values<'a> {
    trace: &'a Trace,
    stores: &'a Stores,
    /// By touch: the address and the bytes of each run, in rising order.
    runs: HashMap<u32, Vec<(usize, &'a [u8])>>,
}

impl<'a> Values<'a> {
    pub fn new(trace: &'a Trace, stores: &'a Stores) -> Values<'a> {
        Values {
            trace,
            stores,
            runs: HashMap::default(),
        }
    }

    /// From this address to the end of the run that holds it.
    fn written_at(&mut self, touch: u32, at: usize) -> Option<&'a [u8]> {
        let start = self.stores.start_of(touch)?;
        let runs = self.runs.entry(touch).or_insert_with(|| {
            let extent = self.trace.extent(&self.trace.touches[touch as usize]);
            let mut runs = Vec::new();
            extent.for_each_run(|at| {
                runs.push((
                    at,
                    &self.stores.bytes[start + runs.len() * extent.run..][..extent.run],
                ))
            });
            runs.sort_unstable_by_key(|(at, _)| *at);
            runs
        });
        let (first, bytes) = runs[runs
            .partition_point(|(first, _)| *first <= at)
            .checked_sub(1)?];
        bytes.get(at - first..).filter(|rest| !rest.is_empty())
    }

    /// Both stores must cover the bytes.
    pub fn agree(&mut self, touches: [u32; 2], mut bytes: Range<usize>) -> bool {
        while !bytes.is_empty() {
            let [Some(one), Some(other)] = touches.map(|touch| self.written_at(touch, bytes.start))
            else {
                return false;
            };
            let count = bytes.len().min(one.len()).min(other.len());
            if one[..count] != other[..count] {
                return false;
            }
            bytes.start += count;
        }
        true
    }
}
