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
    fn join(&mut self, next: &Deferred) -> bool {
        let row = self.rows.trailing_zeros() as usize;
        let continues = self.bytes.end == next.bytes.start
            && self.rows == next.rows
            && self.source_from(row).after(0, self.bytes.len()) == Some(next.source_from(row));
        if continues {
            self.bytes.end = next.bytes.end;
            self.read = 0;
        }
        continues
    }

    fn overlaps(&self, rows: RowSet, bytes: &Range<usize>) -> bool {
        self.bytes.start < bytes.end && bytes.start < self.bytes.end && self.rows & rows != 0
    }

    /// What is left of it, from left to right. `None` if the write cuts an element.
    fn without(&self, rows: RowSet, bytes: &Range<usize>) -> Option<SmallVec<[Deferred; 3]>> {
        let start = bytes.start.max(self.bytes.start);
        let end = bytes.end.min(self.bytes.end);
        let parts = [
            (self.rows, self.bytes.start..start),
            (self.rows & !rows, start..end),
            (self.rows, end..self.bytes.end),
        ];
        parts
            .into_iter()
            .filter(|(rows, bytes)| *rows != 0 && !bytes.is_empty())
            .map(|(rows, bytes)| self.part(rows, bytes))
            .collect()
    }
}

/// Those of one memory of one core.
#[derive(Default)]
pub(super) struct DeferredCopies {
    /// By their first byte.
    copies: Vec<Deferred>,
    /// None has more bytes in a row.
    widest: usize,
}

/// The copies that have to be carried out now.
pub(super) type Due = SmallVec<[Deferred; 2]>;

impl DeferredCopies {
    pub fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }

    /// The positions from the first copy that has one of these bytes, in any row, to the last.
    fn around(&self, bytes: &Range<usize>) -> Range<usize> {
        let end = (self.copies).partition_point(|each| each.bytes.start < bytes.end);
        let mut start = end;
        for (position, each) in self.copies[..end].iter().enumerate().rev() {
            if each.bytes.start + self.widest <= bytes.start {
                break;
            }
            if each.bytes.end > bytes.start {
                start = position;
            }
        }
        start..end
    }

    /// Whether the first byte is deferred in any of the rows.
    pub fn has_start_of(&self, footprint: &Footprint) -> bool {
        let first = footprint.start..footprint.start + 1;
        let mut near = self.copies[self.around(&first)].iter();
        near.any(|each| each.overlaps(footprint.rows, &first))
    }

    /// No other copy has any of its bytes.
    pub fn insert(&mut self, copy: Deferred) {
        let position = (self.copies).partition_point(|each| each.bytes.start < copy.bytes.start);
        if let Some(before) = self.copies[..position].last_mut()
            && before.join(&copy)
        {
            self.widest = self.widest.max(before.bytes.len());
        } else {
            let widest = if self.is_empty() { 0 } else { self.widest };
            self.widest = widest.max(copy.bytes.len());
            self.copies.insert(position, copy);
        }
    }

    /// Removes the copies that have any of these bytes. Each is due, unless the bytes are about to
    /// be overwritten: then the rest of it stays.
    pub fn remove(&mut self, rows: RowSet, bytes: &Range<usize>, overwrites: bool, due: &mut Due) {
        let around = self.around(bytes);
        let near = &self.copies[around.clone()];
        if !near.iter().any(|each| each.overlaps(rows, bytes)) {
            return;
        }
        let mut kept = SmallVec::<[Deferred; 4]>::new();
        for each in near {
            if !each.overlaps(rows, bytes) {
                kept.push(each.clone());
            } else if let Some(rest) = overwrites.then(|| each.without(rows, bytes)).flatten() {
                kept.extend(rest);
            } else {
                due.push(each.clone());
            }
        }
        kept.sort_unstable_by_key(|each| each.bytes.start);
        self.copies.splice(around, kept);
    }

    /// Removes the copies whose sources have any of these bytes, or else all. Each is due.
    pub fn remove_from(&mut self, written: Option<&Footprint>, due: &mut Due) {
        let is_due = |each: &mut Deferred| {
            written.is_none_or(|written| {
                let rows = (RowSet::BITS - each.rows.leading_zeros()) as usize - each.first_row;
                each.source.region == written.region
                    && written.overlaps(&each.source.footprint(rows, each.bytes.len()))
            })
        };
        due.extend(self.copies.extract_if(.., is_due));
    }

    /// These bytes from left to right, if each of them is deferred in all these rows by one copy.
    pub fn find(&self, rows: RowSet, bytes: &Range<usize>) -> Option<SmallVec<[Deferred; 2]>> {
        let mut found = SmallVec::<[Deferred; 2]>::new();
        let mut next = bytes.start;
        let near = self.copies[self.around(bytes)].iter();
        for each in near.filter(|each| each.overlaps(rows, bytes)) {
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
        let around = self.around(bytes);
        let near = self.copies[around].iter_mut();
        near.filter(|each| each.overlaps(rows, bytes)).all(|each| {
            each.read += each.bytes.end.min(bytes.end) - each.bytes.start.max(bytes.start);
            each.read <= MAX_PASSES * each.bytes.len()
        })
    }
}
