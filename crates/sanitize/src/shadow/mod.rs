//! Values that stand beside the bytes of a memory.

mod extent;
mod grid;
mod pages;
#[cfg(test)]
pub mod tests;

use opentrn_sim::observer::Memory;

pub use self::extent::{Extent, Loop};
pub use self::grid::{Block, Cell, GRANULE, Grid, for_each_block, for_each_granule};
pub use self::pages::Pages;

/// The least that holds some bytes: their partitions, and a range within each.
#[derive(Clone, Copy, Debug)]
pub struct Hull {
    pub rows: u128,
    pub start: usize,
    pub end: usize,
}

impl Hull {
    pub const EMPTY: Hull = Hull {
        rows: 0,
        start: usize::MAX,
        end: 0,
    };

    pub fn flat(start: usize, len: usize) -> Hull {
        Hull {
            rows: 1,
            start,
            end: start + len,
        }
    }

    pub fn widen(&mut self, other: Hull) {
        *self = Hull {
            rows: self.rows | other.rows,
            start: self.start.min(other.start),
            end: self.end.max(other.end),
        };
    }
}

/// Numbers the memories from 0, with few gaps.
#[inline]
pub fn number_of(memory: Memory, cores: usize) -> usize {
    const EACH_CORE: usize = 10;
    match memory {
        Memory::Sbuf(core) => core * EACH_CORE,
        Memory::Psum(core) => core * EACH_CORE + 1,
        Memory::Latches(core) => core * EACH_CORE + 2,
        Memory::Array(core) => core * EACH_CORE + 3,
        Memory::Staging(core) => core * EACH_CORE + 4,
        Memory::Registers(core, engine) => core * EACH_CORE + 5 + engine as usize,
        Memory::Hbm(region) => cores * EACH_CORE + region,
    }
}

/// The entry at `index`, after making room for it.
#[inline]
pub fn entry<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    if list.len() <= index {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}
