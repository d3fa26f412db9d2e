//! A copy to or from the chip, cut into blocks that are each one strided matrix on the far side.

use std::ops::Range;

use smallvec::SmallVec;

use super::footprint::Footprint;
use crate::memory::{ByteStream, Loop};
use crate::operation::TransferKind;
use crate::variables::Span;

/// A copy of more blocks than this is carried out as it is. A tile of weights has at most this many
/// along the contracted axis in the NEFFs of the corpus.
const MAX_BLOCKS: usize = 64;

/// Where a block's rows lie. Element `n` of row `r` is at `start + r * row_step + n * step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Matrix {
    pub region: usize,
    pub start: usize,
    pub row_step: usize,
    /// The bytes of an element, and those between two. Both are 1 if a row is contiguous. If not,
    /// a column is: `row_step` equals `size`.
    pub size: usize,
    pub step: usize,
}

impl Matrix {
    pub fn of_rows(region: usize, start: usize, row_step: usize) -> Matrix {
        Matrix {
            region,
            start,
            row_step,
            size: 1,
            step: 1,
        }
    }

    pub fn has_contiguous_rows(&self) -> bool {
        self.step == self.size
    }

    /// Without its first rows and the first bytes of each. `None` if that would cut an element.
    #[inline]
    pub fn after(self, rows: usize, bytes: usize) -> Option<Matrix> {
        let elements = bytes >> self.size.trailing_zeros();
        (elements * self.size == bytes).then_some(Matrix {
            start: self.start + rows * self.row_step + elements * self.step,
            ..self
        })
    }

    /// With its columns of `size` bytes as rows. `None` if its own elements have another size.
    pub fn transposed(self, size: usize) -> Option<Matrix> {
        if self.has_contiguous_rows() {
            // A matrix of one column is its own transpose.
            let is_column = self.row_step == size;
            return (!is_column).then_some(Matrix {
                row_step: size,
                size,
                step: self.row_step,
                ..self
            });
        }
        (self.size == size).then_some(Matrix::of_rows(self.region, self.start, self.step))
    }

    /// Of so many contiguous rows of so many bytes.
    pub fn span(&self, rows: usize, width: usize) -> Span {
        let down = Loop {
            count: rows,
            step: self.row_step as isize,
        };
        Span {
            region: self.region,
            stream: ByteStream::new(self.start, width, [down]).expect("one loop fits"),
            columns: None,
        }
    }

    /// From its first byte to past its last, with so many rows of so many bytes.
    pub fn hull(&self, rows: usize, width: usize) -> Range<usize> {
        let last = (rows - 1) * self.row_step + (width / self.size - 1) * self.step;
        self.start..self.start + last + self.size
    }

    /// For a matrix in HBM, of so many rows of so many bytes.
    pub(super) fn footprint(&self, rows: usize, width: usize) -> Footprint {
        let mut loops =
            [(rows, self.row_step), (width / self.size, self.step)].map(|(count, step)| Loop {
                count,
                step: step as isize,
            });
        Footprint::repeated(self.region, 1, self.start, self.size, &mut loops)
    }
}

/// One loop of a copy, with its step on each side.
#[derive(Clone, Copy)]
struct Axis {
    count: usize,
    near: isize,
    far: isize,
}

/// Loops over single bytes, outermost first.
type Walk = SmallVec<[Loop; 12]>;

fn walk(stream: &ByteStream) -> Walk {
    let run = Loop {
        count: stream.run,
        step: 1,
    };
    let loops = stream.loops.iter().rev().copied().chain([run]);
    loops.filter(|each| each.count > 1).collect()
}

/// Takes off the inner loops that walk `count` bytes, if those end at the end of a round.
fn split_off(outer: &mut Walk, mut count: usize) -> Option<Walk> {
    let mut inner = Walk::new();
    while count > 1 {
        let taken = count.min(outer.last()?.count);
        inner.insert(0, split_innermost(outer, taken)?);
        count = count.is_multiple_of(taken).then_some(count / taken)?;
    }
    Some(inner)
}

fn split_innermost(outer: &mut Walk, count: usize) -> Option<Loop> {
    let Loop { count: all, step } = outer.pop()?;
    if all != count {
        outer.push(Loop {
            count: all.is_multiple_of(count).then_some(all / count)?,
            step: step * count as isize,
        });
    }
    Some(Loop { count, step })
}

/// The source of a transfer, in the order in which its bytes are written.
fn in_written_order(stream: &ByteStream, kind: TransferKind) -> Option<Walk> {
    let mut planes = walk(stream);
    match kind {
        TransferKind::Copy => {}
        TransferKind::Combine(_) => return None,
        TransferKind::Transpose {
            rows,
            columns,
            element_bytes,
        } => {
            let element = split_off(&mut planes, element_bytes)?;
            let across = split_off(&mut planes, columns)?;
            let down = split_off(&mut planes, rows)?;
            planes.extend([across, down, element].into_iter().flatten());
        }
    }
    Some(planes)
}

/// The loops that walk both sides at once, from the smallest near step, merged where possible.
fn axes(mut near: Walk, mut far: Walk) -> Option<SmallVec<[Axis; 8]>> {
    let mut axes = SmallVec::<[Axis; 8]>::new();
    while let (Some(one), Some(other)) = (near.last(), far.last()) {
        let count = one.count.min(other.count);
        let axis = Axis {
            count,
            near: split_innermost(&mut near, count)?.step,
            far: split_innermost(&mut far, count)?.step,
        };
        axes.push((axis.near > 0 && axis.far >= 0).then_some(axis)?);
    }
    axes.sort_unstable_by_key(|axis| axis.near);
    axes.dedup_by(|outer, inner| {
        let count = inner.count as isize;
        let continues = outer.near == inner.near * count && outer.far == inner.far * count;
        inner.count *= if continues { outer.count } else { 1 };
        continues
    });
    Some(axes)
}

/// Equal blocks, each of `rows` neighbouring partitions and `width` neighbouring bytes.
pub(super) struct Blocks {
    pub rows: usize,
    pub width: usize,
    /// For each, its position on the near side, and its bytes on the far side.
    pub places: SmallVec<[(usize, Matrix); 8]>,
}

impl Blocks {
    /// `near` is on the chip, with `stride` bytes between partitions. A transposing transfer writes
    /// it. `None` if the copy is no few such blocks.
    pub fn of(
        near: &ByteStream,
        stride: usize,
        (region, far): (usize, &ByteStream),
        kind: TransferKind,
    ) -> Option<Blocks> {
        let mut axes = axes(walk(near), in_written_order(far, kind)?)?;
        let mut take = |is_wanted: &dyn Fn(&Axis) -> bool| {
            let position = axes.iter().position(is_wanted)?;
            Some(axes.remove(position))
        };
        let run = take(&|axis| (axis.near, axis.far) == (1, 1)).map_or(1, |axis| axis.count);
        let down = take(&|axis| axis.near == stride as isize);
        let row_step = down.map_or(0, |axis| axis.far as usize);
        let mut first = Matrix::of_rows(region, far.start, row_step);
        let mut width = run;
        if matches!(run, 1 | 2 | 4)
            && row_step == run
            && let Some(across) = take(&|axis| axis.near == run as isize)
        {
            first.size = run;
            first.step = across.far as usize;
            width *= across.count;
        }
        let mut places = SmallVec::<[_; 8]>::from_slice(&[(near.start, first)]);
        for axis in axes {
            let inner = places.len();
            if inner.saturating_mul(axis.count) > MAX_BLOCKS {
                return None;
            }
            for n in inner..inner * axis.count {
                let (position, mut matrix) = places[n - inner];
                matrix.start += axis.far as usize;
                places.push((position + axis.near as usize, matrix));
            }
        }
        Some(Blocks {
            rows: down.map_or(1, |axis| axis.count),
            width,
            places,
        })
    }
}
