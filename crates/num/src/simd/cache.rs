//! Hints to the processor's caches.

use super::Grid;

/// The bytes of a cache line.
pub(super) const LINE: usize = 64;

/// Hints that a cache line comes next. Rows lie too far apart for the processor to guess that.
#[inline(always)]
#[cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused_variables, reason = "Rust has no stable hint elsewhere")
)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}

/// Hints that these bytes, which need not exist, come next.
#[inline(always)]
pub fn prefetch_bytes(start: *const u8, len: usize) {
    for line in 0..len.div_ceil(LINE) {
        prefetch(start.wrapping_add(LINE * line));
    }
}

impl Grid<'_> {
    /// Does nothing past the last row.
    #[inline]
    pub(super) fn prefetch_row(&self, row: usize) {
        let [rows, width] = self.sides();
        if row < rows {
            let bytes = (0..width * self.element().bytes()).step_by(LINE);
            bytes.for_each(|byte| prefetch(self.at(row, byte)));
        }
    }
}
