//! Which bytes of a reused memory hold what this run should see.
//!
//! The others are an earlier run's. They are poisoned just before something could read them, so a
//! program that reads only what it wrote pays for no poison at all.

use std::ops::Range;

use smallvec::SmallVec;

use super::footprint::RowSet;

/// A list this long is slow to insert into, so the caller then poisons all the rest. Only a program
/// that writes every other byte or two has one.
const MAX_PIECES: usize = 1024;

#[derive(Clone, Copy)]
struct Piece {
    start: usize,
    end: usize,
    rows: RowSet,
}

/// Of one stretch: in order, apart, and merged where neighbours have the same rows.
#[derive(Default)]
struct Pieces(Vec<Piece>);

pub(super) struct Known {
    /// By stretch, as far as any is known.
    lists: Vec<Pieces>,
    /// The logarithm of a stretch's bytes.
    shift: u32,
    pub is_crowded: bool,
}

pub(super) type Unknown = Vec<(RowSet, Range<usize>)>;

impl Known {
    pub fn new(shift: u32) -> Known {
        Known {
            lists: Vec::new(),
            shift,
            is_crowded: false,
        }
    }

    #[inline]
    fn cut(&self, bytes: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let shift = self.shift;
        let stretches = bytes.start >> shift..bytes.end.div_ceil(1 << shift);
        stretches.map(move |n| {
            (
                n,
                bytes.start.max(n << shift)..bytes.end.min((n + 1) << shift),
            )
        })
    }

    /// Whether all of these are known.
    #[inline]
    pub fn has(&self, rows: RowSet, bytes: Range<usize>) -> bool {
        self.cut(bytes)
            .all(|(n, bytes)| self.lists.get(n).is_some_and(|list| list.has(rows, &bytes)))
    }

    /// Marks these as known. Those that were not are added to `unknown`, if that is given.
    pub fn learn(&mut self, rows: RowSet, bytes: Range<usize>, mut unknown: Option<&mut Unknown>) {
        for (n, bytes) in self.cut(bytes) {
            if self.lists.len() <= n {
                self.lists.resize_with(n + 1, Pieces::default);
            }
            let list = &mut self.lists[n];
            if !list.has(rows, &bytes) {
                list.learn(rows, &bytes, unknown.as_deref_mut());
                self.is_crowded |= list.0.len() > MAX_PIECES;
            }
        }
    }
}

impl Pieces {
    #[inline]
    fn has(&self, rows: RowSet, bytes: &Range<usize>) -> bool {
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

    fn learn(&mut self, rows: RowSet, bytes: &Range<usize>, mut unknown: Option<&mut Unknown>) {
        let first = self.0.partition_point(|each| each.end < bytes.start);
        let last = self.0.partition_point(|each| each.start <= bytes.end);
        let mut merged = SmallVec::<[Piece; 4]>::new();
        let mut keep = |start: usize, end: usize, rows| match merged.last_mut() {
            _ if start >= end => {}
            Some(last) if last.end == start && last.rows == rows => last.end = end,
            _ => merged.push(Piece { start, end, rows }),
        };
        let after = Piece {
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
                if let Some(unknown) = &mut unknown
                    && !within.is_empty()
                    && rows & !had != 0
                {
                    unknown.push((rows & !had, within));
                }
            }
            keep(each.start.max(bytes.end), each.end, each.rows);
            next = end;
        }
        self.0.splice(first..last, merged.iter().copied());
    }
}
