//! What the Tensor Engine has worked out from bytes of SBUF, kept until something writes them.
//!
//! Convolutions load the same tiles again and again with wide strides, so the copy in which such a
//! load's columns lie side by side is kept. A copy that the array holds is never given to another
//! load, whether it is stale or not. Transposes use the same identity again and again.

use std::ops::Range;

use crate::execute::Array;
use crate::memory::{Space, View};

/// One for each of the array's 16 blocks, and one to fill. Loads that never recur take these in
/// turn, so that a load need not wait for the matmuls just before it.
const SPARE_COPIES: usize = 17;
/// A program has one for each size of tile and each type. The number is a guess.
const MOST_IDENTITIES: usize = 16;

#[derive(Default)]
pub(crate) struct WeightCache {
    /// For each copy after the spare ones, the operation that made it and the bytes that it depends
    /// on, which are none once it is stale.
    kept: Vec<(u32, Range<u32>)>,
    last_spare: usize,
    last_victim: usize,
    /// Each with its rows and its bytes.
    identities: Vec<(View, usize, Range<u32>)>,
}

impl WeightCache {
    /// Notes a write to these bytes of any SBUF partition.
    pub fn invalidate(&mut self, columns: Range<u32>) {
        let is_hit = |bytes: &Range<u32>| bytes.start < columns.end && columns.start < bytes.end;
        for (_, source) in &mut self.kept {
            source.end = if is_hit(source) { 0 } else { source.end };
        }
        self.identities.retain(|(.., bytes)| !is_hit(bytes));
    }

    pub fn spare_copy(&mut self, array: &Array) -> usize {
        self.last_spare = next_free(array, 0..SPARE_COPIES, self.last_spare);
        self.last_spare
    }

    /// The copy for a load, and whether it must be filled.
    pub fn copy_for(
        &mut self,
        array: &Array,
        owner: Option<u32>,
        source: Range<u32>,
    ) -> (usize, bool) {
        let Some(owner) = owner else {
            return (self.spare_copy(array), true);
        };
        let mut kept = (SPARE_COPIES..).zip(&self.kept);
        let is_current = |(maker, source): &(u32, Range<u32>)| *maker == owner && source.end != 0;
        if let Some((copy, _)) = kept.clone().find(|(_, each)| is_current(each)) {
            return (copy, false);
        }
        // A stale copy first: it is probably still in the host's cache.
        let copy = match kept.find(|&(copy, (_, source))| source.end == 0 && !array.is_held(copy)) {
            Some((stale, _)) => stale,
            None if SPARE_COPIES + self.kept.len() < Space::WEIGHT_COPIES => {
                self.kept.push((owner, 0..0));
                SPARE_COPIES + self.kept.len() - 1
            }
            None => {
                self.last_victim =
                    next_free(array, SPARE_COPIES..Space::WEIGHT_COPIES, self.last_victim);
                self.last_victim
            }
        };
        self.kept[copy - SPARE_COPIES] = (owner, source);
        (copy, true)
    }

    pub fn is_identity(&self, view: &View, rows: usize) -> bool {
        (self.identities.iter()).any(|(known, depth, _)| known == view && *depth == rows)
    }

    /// Only writes to SBUF are noted, so no other memory's identities are kept.
    pub fn note_identity(&mut self, view: &View, rows: usize) {
        if self.identities.len() == MOST_IDENTITIES {
            self.identities.remove(0);
        }
        if view.space == Space::Sbuf {
            let bytes = view.extent();
            self.identities
                .push((*view, rows, bytes.start as u32..bytes.end as u32));
        }
    }
}

/// The first of `copies` after `last`, going round, that the array does not hold.
fn next_free(array: &Array, copies: Range<usize>, last: usize) -> usize {
    let mut candidates = (copies.start.max(last + 1)..copies.end).chain(copies);
    let free = candidates.find(|&copy| !array.is_held(copy));
    free.expect("the array has 16 blocks")
}
