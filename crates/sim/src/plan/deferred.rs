//! Copies from HBM to the chip that have not been carried out, and may never be.
//!
//! While a copy is deferred, its bytes on the chip *are* a matrix in HBM, and what the host's
//! memory holds in their place means nothing. No two deferred copies share a byte.

use std::ops::Range;

use smallvec::SmallVec;

use super::footprint::{Footprint, RowSet, row_set};
use super::matrix::Matrix;

/// A copy that is read so many times over is carried out, since its source lies further away, in
/// a worse order.
const MAX_PASSES: usize = 2;
/// Stretches as wide as a bank of PSUM hold a few copies each, and so many of them span SBUF.
const STRETCH_BYTES: usize = 2048;
const LISTS: usize = 128;

#[derive(Clone, Debug)]
pub(super) struct Deferred {
    /// Those that have not been overwritten.
    pub rows: RowSet,
    pub bytes: Range<usize>,
    /// The partition of the source's first row.
    first_row: usize,
    source: Matrix,
    /// The bytes of a row that matmuls have read from the source.
    read: usize,
}

impl Deferred {
    pub fn new(first_row: usize, rows: usize, bytes: Range<usize>, source: Matrix) -> Deferred {
        Deferred {
            rows: row_set(first_row, rows),
            bytes,
            first_row,
            source,
            read: 0,
        }
    }

    /// The source, from one of its partitions on.
    pub fn source_from(&self, row: usize) -> Matrix {
        Matrix {
            start: self.source.start + (row - self.first_row) * self.source.row_step,
            ..self.source
        }
    }

    /// `None` if that would cut an element.
    fn part(&self, rows: RowSet, bytes: Range<usize>) -> Option<Deferred> {
        self.source.after(0, bytes.len())?;
        Some(Deferred {
            rows,
            source: self.source.after(0, bytes.start - self.bytes.start)?,
            bytes,
            ..*self
        })
    }

    /// Takes in `next` if that goes on where this ends, on the chip and in HBM.
    #[inline]
    fn join(&mut self, next: &Deferred) -> bool {
        if self.bytes.end != next.bytes.start || self.rows != next.rows {
            return false;
        }
        let row = self.rows.trailing_zeros() as usize;
        let continues =
            self.source_from(row).after(0, self.bytes.len()) == Some(next.source_from(row));
        if continues {
            self.bytes.end = next.bytes.end;
            self.read = 0;
        }
        continues
    }

    #[inline]
    fn overlaps(&self, rows: RowSet, bytes: &Range<usize>) -> bool {
        self.bytes.start < bytes.end && bytes.start < self.bytes.end && self.rows & rows != 0
    }

    /// Whether a write to these bytes leaves whole elements of it.
    fn can_lose(&self, bytes: &Range<usize>) -> bool {
        let cuts = [bytes.start, bytes.end].map(|cut| cut.clamp(self.bytes.start, self.bytes.end));
        (cuts.iter()).all(|cut| self.source.after(0, cut - self.bytes.start).is_some())
    }
}

/// Those of one memory of one core.
#[derive(Default)]
pub(super) struct DeferredCopies {
    /// By the stretch in which each starts. Absent until there is one.
    lists: Vec<Vec<Deferred>>,
    count: usize,
    /// None has more bytes in a row.
    widest: usize,
}

/// The copies that have to be carried out now.
pub(super) type Due = SmallVec<[Deferred; 2]>;

/// Makes `hull`, which may be empty, reach over `more` too.
pub(super) fn widen(hull: &mut Range<usize>, more: Range<usize>) {
    if hull.end == hull.start {
        *hull = more;
    } else {
        *hull = hull.start.min(more.start)..hull.end.max(more.end);
    }
}

impl DeferredCopies {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The lists of all copies that may have one of these bytes.
    #[inline]
    fn lists_around(&self, bytes: &Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let first = (bytes.start + 1).saturating_sub(self.widest) / STRETCH_BYTES;
        let end = bytes.end.div_ceil(STRETCH_BYTES);
        (first..end.min(first + self.lists.len())).map(|stretch| stretch % LISTS)
    }

    #[inline]
    fn overlapping(&self, rows: RowSet, bytes: Range<usize>) -> impl Iterator<Item = &Deferred> {
        let near = self.lists_around(&bytes).flat_map(|n| &self.lists[n]);
        near.filter(move |each| each.overlaps(rows, &bytes))
    }

    /// Whether the first byte is deferred in any of the rows.
    pub fn has_start_of(&self, footprint: &Footprint) -> bool {
        let first = footprint.start..footprint.start + 1;
        self.overlapping(footprint.rows, first).next().is_some()
    }

    /// No other copy has any of its bytes.
    pub fn insert(&mut self, copy: Deferred) {
        if self.is_empty() {
            self.lists.resize_with(LISTS, Vec::new);
            self.widest = 0;
        }
        let before = copy.bytes.start.saturating_sub(1)..copy.bytes.start;
        for n in self.lists_around(&before) {
            for each in &mut self.lists[n] {
                if each.join(&copy) {
                    self.widest = self.widest.max(each.bytes.len());
                    return;
                }
            }
        }
        self.push(copy);
    }

    fn push(&mut self, copy: Deferred) {
        self.widest = self.widest.max(copy.bytes.len());
        self.count += 1;
        self.lists[copy.bytes.start / STRETCH_BYTES % LISTS].push(copy);
    }

    /// Removes the copies that have any of these bytes. Each is due, unless the bytes are about to
    /// be overwritten: then the rest of it stays.
    pub fn remove(&mut self, rows: RowSet, bytes: &Range<usize>, overwrites: bool, due: &mut Due) {
        for n in self.lists_around(bytes) {
            // From the end, where only what has been looked at or is left over arrives.
            for position in (0..self.lists[n].len()).rev() {
                if !self.lists[n][position].overlaps(rows, bytes) {
                    continue;
                }
                let copy = self.lists[n].swap_remove(position);
                self.count -= 1;
                if overwrites && copy.can_lose(bytes) {
                    self.keep_the_rest(&copy, rows, bytes);
                } else {
                    due.push(copy);
                }
            }
        }
    }

    fn keep_the_rest(&mut self, copy: &Deferred, rows: RowSet, bytes: &Range<usize>) {
        let start = bytes.start.max(copy.bytes.start);
        let end = bytes.end.min(copy.bytes.end);
        let mut keep = |rows: RowSet, bytes: Range<usize>| {
            if rows != 0 && !bytes.is_empty() {
                self.push(copy.part(rows, bytes).expect("it can lose the others"));
            }
        };
        keep(copy.rows, copy.bytes.start..start);
        keep(copy.rows & !rows, start..end);
        keep(copy.rows, end..copy.bytes.end);
    }

    /// Removes the copies whose sources have any of these bytes, or else all. Each is due. `left`
    /// is widened to the other sources in the same region.
    pub fn remove_from(
        &mut self,
        written: Option<&Footprint>,
        left: &mut Range<usize>,
        due: &mut Due,
    ) {
        let mut is_due = |each: &mut Deferred| match written {
            None => true,
            Some(written) if each.source.region != written.region => false,
            Some(written) => {
                let rows = (RowSet::BITS - each.rows.leading_zeros()) as usize - each.first_row;
                let is_hit = written.overlaps(&each.source.footprint(rows, each.bytes.len()));
                if !is_hit {
                    widen(left, each.source.hull(rows, each.bytes.len()));
                }
                is_hit
            }
        };
        if !self.is_empty() {
            let before = due.len();
            for list in self.lists.iter_mut().filter(|list| !list.is_empty()) {
                due.extend(list.extract_if(.., &mut is_due));
            }
            self.count -= due.len() - before;
        }
    }

    /// These bytes from left to right, if each of them is deferred in all these rows by one copy.
    pub fn find(&self, rows: RowSet, bytes: &Range<usize>) -> Option<SmallVec<[Deferred; 1]>> {
        let mut near = SmallVec::<[&Deferred; 4]>::new();
        self.overlapping(rows, bytes.clone())
            .for_each(|each| near.push(each));
        near.sort_unstable_by_key(|each| each.bytes.start);
        let mut found = SmallVec::<[Deferred; 1]>::new();
        let mut next = bytes.start;
        for each in near {
            if rows & !each.rows != 0 || each.bytes.start > next {
                return None;
            }
            let part = each.part(rows, next..each.bytes.end.min(bytes.end))?;
            next = part.bytes.end;
            if !found.last_mut().is_some_and(|last| last.join(&part)) {
                found.push(part);
            }
        }
        (next == bytes.end).then_some(found)
    }

    /// Counts a read of these bytes from their source, and says whether it is still the better one.
    pub fn count_read(&mut self, rows: RowSet, bytes: &Range<usize>) -> bool {
        self.lists_around(bytes).all(|n| {
            let near = self.lists[n].iter_mut();
            near.filter(|each| each.overlaps(rows, bytes)).all(|each| {
                each.read += each.bytes.end.min(bytes.end) - each.bytes.start.max(bytes.start);
                each.read <= MAX_PASSES * each.bytes.len()
            })
        })
    }
}
