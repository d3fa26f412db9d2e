//! The bytes that an operand may touch, in a form that is quick to compare.
//!
//! A footprint never leaves out a byte. It may hold more than the operand touches, and then says
//! that it is not exact.

use std::ops::Range;

use opentrn_isa::Chip;

use crate::memory::{ByteStream, Loop, Space, View};
use crate::variables::{REGIONS_PER_CORE, Span};

/// An operand of more runs than this in a partition is taken whole. Compilers cut a tile into 8 to
/// 32 pieces along the contracted axis.
const MAX_PIECES: usize = 32;
/// Unless its runs are this long, as a wide tile's rows in HBM are: poisoning one takes longer than
/// keeping track of it.
const LONG_RUN: usize = 1024;

/// A bit for each partition. HBM has only the first.
pub(super) type RowSet = u128;

/// `count` is at least 1. Rows past the last partition are left out.
pub(super) fn row_set(first: usize, count: usize) -> RowSet {
    RowSet::MAX >> Chip::PARTITIONS.saturating_sub(count) << first
}

/// The runs of neighbouring rows.
pub(super) fn row_ranges(mut rows: RowSet) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let first = (rows != 0).then_some(rows.trailing_zeros() as usize)?;
        let count = (rows >> first).trailing_ones() as usize;
        rows &= !row_set(first, count);
        Some(first..first + count)
    })
}

/// The partition of a position on the chip, and its offset as a [`View`] has it. In the later
/// copies of the weights, that is past the end of a row.
pub(super) fn row_and_offset(position: usize, stride: usize) -> (usize, usize) {
    let row = position / stride % Chip::PARTITIONS;
    (row, position - row * stride)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Footprint {
    pub region: usize,
    pub rows: RowSet,
    /// In each row, the lowest byte and one past the highest.
    pub start: usize,
    pub end: usize,
    /// Between those it has only the first `width` bytes of every `pitch`, or all if that is 0.
    pitch: usize,
    width: usize,
    is_exact: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Read,
    /// Writes, and may keep or read what is there.
    Update,
    /// Writes every byte of the operand.
    Overwrite,
}

/// An operand's footprint, and what is done with it. In a list of these, the reads come first.
pub(super) type Touch = (Footprint, Use);

impl Footprint {
    pub fn solid(region: usize, rows: RowSet, bytes: Range<usize>) -> Footprint {
        Footprint {
            region,
            rows,
            start: bytes.start,
            end: bytes.end,
            pitch: 0,
            width: bytes.len(),
            is_exact: true,
        }
    }

    /// A run at `start` in each of `rows`, repeated by `loops`, whose order does not matter.
    pub fn repeated(
        region: usize,
        rows: RowSet,
        start: usize,
        run: usize,
        loops: &mut [Loop],
    ) -> Footprint {
        let mut whole = Footprint::solid(region, rows, start..start + run);
        loops.sort_unstable_by_key(|each| each.step.unsigned_abs());
        for each in loops.iter().filter(|each| each.count > 1) {
            let step = each.step.unsigned_abs();
            let so_far = whole.end - whole.start;
            if whole.pitch != 0 && step.is_multiple_of(whole.pitch) {
                whole.is_exact &= step <= so_far - whole.width + whole.pitch;
            } else {
                whole.is_exact &= whole.pitch == 0;
                whole.pitch = if step > so_far { step } else { 0 };
                whole.width = so_far;
            }
            let reach = step * (each.count - 1);
            if each.step < 0 {
                whole.start -= reach;
            } else {
                whole.end += reach;
            }
        }
        if whole.pitch == 0 {
            whole.width = whole.end - whole.start;
        }
        whole
    }

    #[inline]
    pub fn of_view(core: usize, view: &View, rows: usize) -> Footprint {
        let region = core * REGIONS_PER_CORE + view.space as usize;
        let rows = row_set(view.partition.into(), rows);
        let start = view.offset as usize;
        let size = view.element.bytes();
        let (count, step) = view.loops[0];
        if u32::from(count) == view.len && (step == 1 || count == 1) {
            return Footprint::solid(region, rows, start..start + size * view.len());
        }
        Footprint::repeated(region, rows, start, size, &mut view.byte_loops())
    }

    /// `space` is that of the span's region, unless it is in HBM.
    pub fn of_span(span: &Span, space: Option<Space>) -> Footprint {
        let ByteStream {
            start,
            run,
            mut loops,
        } = span.stream;
        let Some(stride) = space.map(Space::stride) else {
            return Footprint::repeated(span.region, 1, start, run, &mut loops);
        };
        let (row, offset) = row_and_offset(start, stride);
        let mut rows = row_set(row, 1);
        let column = offset % stride;
        let mut across = column as i128..(column + run) as i128;
        for each in loops.iter_mut().take_while(|each| each.count > 1) {
            let down = each.step / stride as isize;
            if down * stride as isize == each.step {
                rows = repeated_down(rows, each.count, down);
                *each = Loop::ONCE;
            }
            let (below, above) = each.reach();
            across = across.start + below..across.end + above;
        }
        if across.start >= 0 && across.end <= stride as i128 {
            return Footprint::repeated(span.region, rows, offset, run, &mut loops);
        }
        // A loop goes down and across at once.
        let columns = span.columns.unwrap_or((0, stride as u32));
        let copy = offset - column;
        let columns = copy + columns.0 as usize..copy + columns.1 as usize;
        Footprint::solid(span.region, RowSet::MAX, columns).inexact()
    }

    pub fn inexact(self) -> Footprint {
        Footprint {
            is_exact: false,
            ..self
        }
    }

    /// The bytes of a row as a few ranges, and whether the operand touches all of those.
    #[inline]
    pub fn pieces(&self) -> (impl Iterator<Item = Range<usize>> + use<>, bool) {
        let Footprint { start, end, .. } = *self;
        let count = (end - start - self.width).checked_div(self.pitch);
        let most = match self.width {
            ..LONG_RUN => MAX_PIECES,
            _ => Chip::PARTITIONS,
        };
        let is_cut = self.is_exact && count.is_none_or(|more| more < most);
        let (count, pitch, width) = match count {
            Some(more) if is_cut => (more + 1, self.pitch, self.width),
            _ => (1, 0, end - start),
        };
        let piece = move |n| start + n * pitch..start + n * pitch + width;
        ((0..count).map(piece), is_cut)
    }

    /// False only if they have no byte in common.
    #[inline]
    pub fn overlaps(&self, other: &Footprint) -> bool {
        self.region == other.region
            && self.start < other.end
            && other.start < self.end
            && self.rows & other.rows != 0
            && !self.interleaves(other)
    }

    /// Grows to have `next` too, if that starts within it or where it ends.
    pub fn take_in(&mut self, next: &Footprint) -> bool {
        let follows = self.region == next.region && (self.start..=self.end).contains(&next.start);
        if follows {
            self.reach_over(next);
        }
        follows
    }

    /// Grows to have `other`, which is in the same region, and all that lies between them.
    pub fn reach_over(&mut self, other: &Footprint) {
        let bytes = self.start.min(other.start)..self.end.max(other.end);
        *self = Footprint::solid(self.region, self.rows | other.rows, bytes).inexact();
    }

    /// Whether each lies in the gaps of the other.
    fn interleaves(&self, other: &Footprint) -> bool {
        let pitch = self.pitch.max(other.pitch);
        if pitch == 0 || ![0, pitch].contains(&self.pitch.min(other.pitch)) {
            return false;
        }
        let shift = (other.start as isize - self.start as isize).rem_euclid(pitch as isize);
        shift as usize >= self.width && shift as usize + other.width <= pitch
    }

    /// True only if it has every byte that `other` has, which is in the same region.
    pub fn includes(&self, other: &Footprint) -> bool {
        let shape = |each: &Footprint| (each.start, each.pitch, each.width);
        other.rows & !self.rows == 0
            && self.start <= other.start
            && other.end <= self.end
            && (self.pitch == 0 || shape(self) == shape(other))
    }
}

fn repeated_down(rows: RowSet, count: usize, step: isize) -> RowSet {
    if step == 1 && rows.is_power_of_two() {
        return row_set(rows.trailing_zeros() as usize, count);
    }
    let moved = |n: usize| match step {
        0.. => rows << (n * step.unsigned_abs()),
        _ => rows >> (n * step.unsigned_abs()),
    };
    (0..count.min(Chip::PARTITIONS)).fold(0, |all, n| all | moved(n))
}
