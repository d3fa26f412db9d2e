//! Tiles at fixed addresses.

use std::ops::Range;

use super::Layout;
use crate::ir::*;

/// Places the pinned tiles of one memory, and returns the widest range of it that none of them ever
/// uses.
pub(super) fn place_pinned(
    kernel: &Kernel,
    space: Space,
    bytes: u32,
    layout: &mut Layout,
) -> Range<u32> {
    let mut taken = vec![(bytes, bytes)];
    for (id, buffer) in (0..).zip(&kernel.buffers) {
        if let Some(address) = buffer.address.filter(|_| buffer.space == space) {
            layout.place(BufferId(id), |_| address.into());
            taken.push((address, address + buffer.bytes as u32));
        }
    }
    taken.sort_unstable();
    let gap = |free: &mut u32, (start, end): (u32, u32)| {
        Some(std::mem::replace(free, end.max(*free))..start)
    };
    taken
        .into_iter()
        .scan(0, gap)
        .max_by_key(ExactSizeIterator::len)
        .unwrap_or_default()
}
