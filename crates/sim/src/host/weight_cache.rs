//! Weights that have been widened before.
//!
//! Programs load the same tiles again and again, often with wide strides. So each load's fp32 copy
//! is kept until something writes the SBUF bytes that it came from. A copy that the array holds is
//! never given to another load, whether it is stale or not.

use std::ops::Range;

use crate::execute::Array;
use crate::memory::Space;

/// One for each of the array's 16 blocks, and one to fill. Loads that never recur stay within
/// these, and in the cache.
const SINGLE_USE_COPIES: usize = 17;

pub(crate) struct WeightCache {
    /// For each copy, the operation that made it and the SBUF bytes that it depends on, which are
    /// none once it is stale.
    owners: [u32; Space::WEIGHT_COPIES],
    starts: [u32; Space::WEIGHT_COPIES],
    ends: [u32; Space::WEIGHT_COPIES],
    next_victim: usize,
}

impl Default for WeightCache {
    fn default() -> WeightCache {
        let none = [0; Space::WEIGHT_COPIES];
        WeightCache {
            owners: none,
            starts: none,
            ends: none,
            next_victim: SINGLE_USE_COPIES,
        }
    }
}

impl WeightCache {
    /// Notes a write to these bytes of any SBUF partition.
    pub fn invalidate(&mut self, columns: Range<u32>) {
        for (end, &start) in self.ends.iter_mut().zip(&self.starts) {
            let is_hit = start < columns.end && columns.start < *end;
            *end = if is_hit { 0 } else { *end };
        }
    }

    /// The copy for a load, and whether it must be filled.
    pub fn copy_for(
        &mut self,
        array: &Array,
        owner: Option<u32>,
        source: Range<i64>,
    ) -> (usize, bool) {
        let free = |mut copies: Range<usize>| copies.find(|&copy| !array.is_held(copy));
        let Some(owner) = owner else {
            let copy = free(0..SINGLE_USE_COPIES);
            return (copy.expect("the array has 16 blocks"), true);
        };
        let kept = SINGLE_USE_COPIES..Space::WEIGHT_COPIES;
        let is_current = |&copy: &usize| self.owners[copy] == owner && self.ends[copy] != 0;
        if let Some(copy) = kept.clone().find(is_current) {
            return (copy, false);
        }
        // A stale copy first: it is probably still in the host's cache.
        let copy = kept
            .clone()
            .find(|&copy| self.ends[copy] == 0 && !array.is_held(copy))
            .or_else(|| free(self.next_victim..kept.end))
            .or_else(|| free(kept))
            .expect("the array has 16 blocks");
        self.next_victim = copy + 1;
        self.owners[copy] = owner;
        self.starts[copy] = source.start as u32;
        self.ends[copy] = source.end as u32;
        (copy, true)
    }
}
