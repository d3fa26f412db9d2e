//! Which bytes of a reused memory hold what this run should see.
//!
//! The others are an earlier run's. They are poisoned just before something could read them, so a
//! program that reads only what it wrote pays for no poison at all.

use std::ops::Range;

use smallvec::SmallVec;

use super::footprint::RowSet;

/// A list this long is slow to insert into, so the caller then poisons all the rest. SBUF holds
/// 7,168 tiles at the least alignment that compilers use.
const MAX_STRETCHES: usize = 8192;

#[derive(Clone, Copy)]
struct Stretch {
    start: usize,
    end: usize,
    rows: RowSet,
}

/// In order, apart, and merged where neighbours have the same rows.
#[derive(Default)]
pub(super) struct Known(Vec<Stretch>);

pub(super) type Unknown = SmallVec<[(RowSet, Range<usize>); 2]>;

impl Known {
    /// True only if all of these are known.
    #[inline]
    pub fn has(&self, rows: RowSet, bytes: &Range<usize>) -> bool {
        let mut next = bytes.start;
        for each in &self.0[self.0.partition_point(|each| each.end <= next)..] {
            if each.start > next || rows & !each.rows != 0 {
                return false;
            }
            if each.end >= bytes.end {
                return true;
            }
            next = each.end;
        }
        false
    }

    pub fn is_crowded(&self) -> bool {
        self.0.len() > MAX_STRETCHES
    }

    /// Marks these as known, and gives those that were not.
    pub fn learn(&mut self, rows: RowSet, bytes: &Range<usize>) -> Unknown {
        let first = self.0.partition_point(|each| each.end < bytes.start);
        let last = self.0.partition_point(|each| each.start <= bytes.end);
        let mut unknown = Unknown::new();
        let mut merged = SmallVec::<[Stretch; 4]>::new();
        let mut keep = |start: usize, end: usize, rows| match merged.last_mut() {
            _ if start >= end => {}
            Some(last) if last.end == start && last.rows == rows => last.end = end,
            _ => merged.push(Stretch { start, end, rows }),
        };
        let after = Stretch {
            start: bytes.end,
            end: bytes.end,
            rows: 0,
        };
        let mut next = bytes.start;
        for each in self.0[first..last].iter().chain([&after]) {
            let start = each.start.clamp(next, bytes.end);
            let end = each.end.clamp(next, bytes.end);
            keep(each.start, each.end.min(bytes.start), each.rows);
            for (within, had) in [(next..start, 0), (start..end, each.rows)] {
                keep(within.start, within.end, had | rows);
                if !within.is_empty() && rows & !had != 0 {
                    unknown.push((rows & !had, within));
                }
            }
            keep(each.start.max(bytes.end), each.end, each.rows);
            next = end;
        }
        self.0.splice(first..last, merged);
        unknown
    }
}
