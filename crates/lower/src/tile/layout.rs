//! How a whole buffer lies in SBUF.

use opentrn_backend::ir::{Dim, Dtype, bytes_of};

use super::patch::{PARTITIONS, Span, Window, dim, dtype, pieces};
use crate::nest::{Access, NestBufferId};

/// The longest run that is moved at once. A guess.
const PIECE_BYTES: usize = 8 << 10;
/// Small blocks share a tile of up to this size, so that one instruction can reach several. The
/// back end places and spills a tile whole, so a larger one would cut up SBUF. A guess.
const GROUP_BYTES: usize = 8 << 10;

/// The buffer's bytes are seen as `[outer, rows, inner]`. Row `r` is in partition `r % 128` of
/// block `r / 128`, which holds its `outer` runs one after another. With `outer` 1, the last row
/// may be short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub dtype: Dtype,
    pub bytes: i64,
    pub outer: i64,
    pub rows: i64,
    pub inner: i64,
}

/// Where a window is in a layout.
pub struct Located {
    pub first_row: usize,
    /// In bytes.
    pub column: u64,
    pub free: Vec<Dim>,
}

impl Layout {
    /// The layout that has in its partitions what `rows` walks in `access`.
    pub fn for_access(bytes: usize, access: &Access, rows: Option<Span>) -> Option<Layout> {
        let bytes = bytes as i64;
        let width = access.element.bytes() as i64;
        let step = rows.map_or(0, |rows| {
            access.at.strides[rows.axis] * rows.scale as i64 * width
        });
        let inner = if step == 0 { bytes } else { step.min(bytes) };
        let strides = access.at.strides.iter().map(|stride| stride.abs() * width);
        let period = strides.filter(|&stride| stride > inner).min();
        let fits = inner > 0
            && bytes % width == 0
            && period.is_none_or(|period| period % inner == 0 && bytes % period == 0);
        fits.then(|| Layout {
            dtype: dtype(access.element),
            bytes,
            outer: period.map_or(1, |period| bytes / period),
            rows: (period.unwrap_or(bytes) + inner - 1) / inner,
            inner,
        })
    }

    pub fn blocks(&self) -> usize {
        (self.rows as usize).div_ceil(PARTITIONS)
    }

    /// In each partition.
    pub fn block_bytes(&self) -> usize {
        (self.outer * self.inner) as usize
    }

    /// How many blocks lie one after another in each tile.
    pub fn group(&self) -> usize {
        1 << (GROUP_BYTES / self.block_bytes()).max(1).ilog2()
    }

    /// The bytes that it takes of each partition.
    pub fn footprint(&self) -> usize {
        let tile = |blocks: usize| (blocks * self.block_bytes()).next_multiple_of(32);
        self.blocks() / self.group() * tile(self.group()) + tile(self.blocks() % self.group())
    }

    /// `None` if the window's rows are not the layout's.
    pub fn locate(&self, window: &Window) -> Option<Located> {
        let width = window.width();
        let period = self.inner * self.rows;
        let start = window.offset * width;
        let rows = i64::from(window.rows.count);
        let first_row = start % period / self.inner;
        let column = start % self.inner;
        if self.inner % width != 0
            || first_row + rows > self.rows
            || rows > 1 && i64::from(window.rows.step) * width != self.inner
        {
            return None;
        }
        let mut low = column;
        let mut high = column + width;
        let mut free = window.free.clone();
        let block_step = self.inner * PARTITIONS as i64;
        let mut last_row = first_row + rows - 1;
        for one in free.iter_mut().filter(|one| one.step != 0) {
            let step = i64::from(one.step) * width;
            if step % period == 0 {
                one.step = (step / period * self.inner / width) as i32;
            } else if step > 0 && step % block_step == 0 {
                last_row += step / self.inner * i64::from(one.count - 1);
                one.step = (step / block_step * self.block_bytes() as i64 / width) as i32;
            } else {
                *(if step < 0 { &mut low } else { &mut high }) += step * i64::from(one.count - 1);
            }
        }
        let column = (start / period * self.inner + column) as u64;
        let group_rows = (self.group() * PARTITIONS) as i64;
        let is_in_reach = last_row < first_row + rows
            || last_row < self.rows && first_row / group_rows == last_row / group_rows;
        (low >= 0 && high <= self.inner && is_in_reach).then_some(Located {
            first_row: first_row as usize,
            column,
            free,
        })
    }

    /// Windows that cover the buffer, each within one block.
    pub fn cover(&self, buffer: NestBufferId) -> Vec<Window> {
        let width = bytes_of(self.dtype) as i64;
        let run = self.inner / width;
        let whole_rows = self.bytes / self.outer / self.inner;
        let window = |first: usize, count: usize, length: i64| Window {
            buffer,
            dtype: self.dtype,
            offset: first as i64 * run,
            rows: dim(count, run),
            free: vec![
                dim(self.outer as usize, run * self.rows),
                dim(length as usize, 1),
            ],
        };
        let last = (whole_rows < self.rows)
            .then(|| window(whole_rows as usize, 1, self.bytes % self.inner / width));
        let blocks =
            pieces(whole_rows as usize, PARTITIONS).map(|(first, count)| window(first, count, run));
        blocks.chain(last).flat_map(in_pieces).collect()
    }
}

/// Cuts long rows, so that work on the first piece overlaps the transfer of the next.
fn in_pieces(window: Window) -> impl Iterator<Item = Window> {
    let length = window.free[1].count as usize;
    pieces(
        length,
        length.div_ceil(length.div_ceil(PIECE_BYTES / window.width() as usize)),
    )
    .map(move |(first, count)| Window {
        offset: window.offset + first as i64,
        free: vec![window.free[0], dim(count, 1)],
        ..window.clone()
    })
}
