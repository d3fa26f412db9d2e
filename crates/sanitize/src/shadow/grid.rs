//! The shadow of a memory with partitions.
//!
//! Nearly every access takes the same bytes of many partitions. So each granule of columns keeps a
//! short list of rectangles, and an access costs the same for 128 partitions as for one.

use super::{Extent, Hull};

/// Bytes of each partition in one cell.
pub const GRANULE: usize = 128;

/// Some partitions, by some bytes of one granule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub rows: u128,
    pub bytes: u128,
}

impl Block {
    pub const ALL: Block = Block {
        rows: u128::MAX,
        bytes: u128::MAX,
    };

    #[inline]
    pub fn meets(self, other: Block) -> bool {
        self.bytes & other.bytes != 0 && self.rows & other.rows != 0
    }

    /// What two blocks of a granule share.
    pub fn shared(self, other: Block, granule: usize) -> Hull {
        let bytes = self.bytes & other.bytes;
        let base = granule * GRANULE;
        let start = base + bytes.trailing_zeros() as usize;
        let end = base + GRANULE - bytes.leading_zeros() as usize;
        Hull {
            rows: self.rows & other.rows,
            start,
            end,
        }
    }
}

#[derive(Clone)]
pub struct Cell<T>(pub Vec<(Block, T)>);

pub type Grid<T> = Vec<Cell<T>>;

impl<T: Copy + PartialEq> Cell<T> {
    /// Takes `block` out of each rectangle that it meets, if `yields` says so on seeing it.
    #[inline]
    pub fn cut(&mut self, block: Block, mut yields: impl FnMut(Block, T) -> bool) {
        for n in (0..self.0.len()).rev() {
            let (old, value) = self.0[n];
            if !old.meets(block) || !yields(old, value) {
                continue;
            }
            let beside = Block {
                rows: old.rows & block.rows,
                bytes: old.bytes & !block.bytes,
            };
            match (old.rows & !block.rows, beside.bytes) {
                (0, 0) => drop(self.0.swap_remove(n)),
                (0, _) => self.0[n].0 = beside,
                (rows, 0) => self.0[n].0.rows = rows,
                (rows, _) => {
                    self.0[n].0.rows = rows;
                    self.add(beside, value);
                }
            }
        }
    }

    #[inline]
    pub fn add(&mut self, block: Block, value: T) {
        let joins = |(old, other): &&mut (Block, T)| {
            *other == value && (old.rows == block.rows || old.bytes == block.bytes)
        };
        match self.0.iter_mut().find(joins) {
            Some((old, _)) => {
                *old = Block {
                    rows: old.rows | block.rows,
                    bytes: old.bytes | block.bytes,
                }
            }
            None => self.0.push((block, value)),
        }
    }
}

/// Calls `visit` with each granule that a run of columns meets, and its bytes there.
#[inline(always)]
pub fn for_each_granule(mut start: usize, len: usize, mut visit: impl FnMut(usize, u128)) {
    let end = start + len;
    while start < end {
        let offset = start % GRANULE;
        let taken = (GRANULE - start % GRANULE).min(end - start);
        visit(start / GRANULE, u128::MAX >> (GRANULE - taken) << offset);
        start += taken;
    }
}

/// Calls `visit` with blocks that together are the extent, each with its granule.
#[inline]
pub fn for_each_block(extent: &Extent, pitch: usize, mut visit: impl FnMut(usize, Block)) {
    let mut rows = 1u128 << (extent.start / pitch);
    let mut columns = Extent::new(extent.start % pitch, extent.run, &[]);
    for each in extent.loops() {
        if each.step < pitch || !each.step.is_multiple_of(pitch) {
            columns.push(*each);
            continue;
        }
        let mut covered = 1;
        let down = each.step / pitch;
        while covered < each.count {
            let more = covered.min(each.count - covered);
            rows |= rows << (more * down);
            covered += more;
        }
    }
    // A diagonal walk is no rectangle, so then each run finds its own partitions.
    let is_diagonal = columns.end() > pitch;
    let mut open = (0, Block { rows, bytes: 0 });
    columns.for_each_run(|at| {
        let (rows, column) = if is_diagonal {
            (rows << (at / pitch), at % pitch)
        } else {
            (rows, at)
        };
        for_each_granule(column, columns.run, |granule, bytes| {
            if (open.0, open.1.rows) == (granule, rows) {
                open.1.bytes |= bytes;
                return;
            }
            if open.1.bytes != 0 {
                visit(open.0, open.1);
            }
            open = (granule, Block { rows, bytes });
        });
    });
    if open.1.bytes != 0 {
        visit(open.0, open.1);
    }
}
