//! Transposes of elements of one, two and four bytes, as bits.
//!
//! A block has as many rows as 16 bytes hold elements. Interleaving its first half of rows with its
//! second, once for each bit of that number, transposes it. A register of 32 bytes does two blocks
//! side by side. The last block of each direction overlaps the one before.

use super::cache::{LINE, prefetch};
use super::vector::methods;
use super::{Grid, Level, Simd};

/// The bytes of a block's row.
const BLOCK: usize = 16;
/// How many rows ahead the source is fetched. Chosen by `benches/tensor.rs` on Zen 3.
const ROWS_AHEAD: usize = 16;

/// One row of each of `BLOCKS` blocks.
///
/// # Safety
/// Each method needs its type's processor features, and accessible bytes behind a pointer.
trait Rows: Copy {
    const BLOCKS: usize;
    unsafe fn load(from: *const u8) -> Self;
    /// The row of block `n` goes to `to + n * step`.
    unsafe fn store(self, to: *mut u8, step: usize);
    /// In each block, the elements of `size` bytes of both in turn.
    unsafe fn interleave(self, other: Self, size: usize) -> [Self; 2];
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;

    use super::{Rows, methods};

    impl Rows for uint8x16_t {
        const BLOCKS: usize = 1;

        methods! {
            load(from: *const u8) -> Self = vld1q_u8(from);
            store(self, to: *mut u8, _step: usize) = vst1q_u8(to, self);
            interleave(self, other: Self, size: usize) -> [Self; 2] = match size {
                1 => [vzip1q_u8(self, other), vzip2q_u8(self, other)],
                2 => {
                    let [a, b] = [vreinterpretq_u16_u8(self), vreinterpretq_u16_u8(other)];
                    [vreinterpretq_u8_u16(vzip1q_u16(a, b)), vreinterpretq_u8_u16(vzip2q_u16(a, b))]
                }
                _ => {
                    let [a, b] = [vreinterpretq_u32_u8(self), vreinterpretq_u32_u8(other)];
                    [vreinterpretq_u8_u32(vzip1q_u32(a, b)), vreinterpretq_u8_u32(vzip2q_u32(a, b))]
                }
            };
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Rows, methods};

    impl Rows for __m128i {
        const BLOCKS: usize = 1;

        methods! {
            load(from: *const u8) -> Self = _mm_loadu_si128(from.cast());
            store(self, to: *mut u8, _step: usize) = _mm_storeu_si128(to.cast(), self);
            interleave(self, other: Self, size: usize) -> [Self; 2] = match size {
                1 => [_mm_unpacklo_epi8(self, other), _mm_unpackhi_epi8(self, other)],
                2 => [_mm_unpacklo_epi16(self, other), _mm_unpackhi_epi16(self, other)],
                _ => [_mm_unpacklo_epi32(self, other), _mm_unpackhi_epi32(self, other)],
            };
        }
    }

    impl Rows for __m256i {
        const BLOCKS: usize = 2;

        methods! {
            load(from: *const u8) -> Self = _mm256_loadu_si256(from.cast());
            store(self, to: *mut u8, step: usize) =
                _mm256_storeu2_m128i(to.add(step).cast(), to.cast(), self);
            interleave(self, other: Self, size: usize) -> [Self; 2] = match size {
                1 => [_mm256_unpacklo_epi8(self, other), _mm256_unpackhi_epi8(self, other)],
                2 => [_mm256_unpacklo_epi16(self, other), _mm256_unpackhi_epi16(self, other)],
                _ => [_mm256_unpacklo_epi32(self, other), _mm256_unpackhi_epi32(self, other)],
            };
        }
    }
}

impl Simd {
    /// Row `n` of `to` becomes column `n` of `from`. They must be apart.
    pub fn transpose(self, from: Grid, to: Grid) {
        let [rows, columns] = from.sides();
        let size = from.element().bytes();
        assert!(to.is_writable() && to.sides() == [columns, rows] && to.element().bytes() == size);
        // SAFETY: the shapes were just checked, and the processor has the level.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 | Level::Avx512 if columns * size >= 2 * BLOCK => {
                    use std::arch::x86_64::{__m256, __m256i};

                    use super::vector::Vector;
                    __m256::apart(
                        #[inline(always)]
                        || by_size::<__m256i>(from, to, size),
                    );
                }
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 | Level::Avx512 => {
                    by_size::<std::arch::x86_64::__m128i>(from, to, size)
                }
                #[cfg(target_arch = "aarch64")]
                Level::Neon => by_size::<std::arch::aarch64::uint8x16_t>(from, to, size),
                _ => by_elements(from, to, size),
            }
        }
    }
}

/// # Safety
/// Each grid has the shape of the other's transpose, and the processor has `R`.
#[inline(always)]
unsafe fn by_size<R: Rows>(from: Grid, to: Grid, size: usize) {
    let [rows, columns] = from.sides();
    let holds_a_block = rows * size >= BLOCK && columns * size >= R::BLOCKS * BLOCK;
    // SAFETY: the caller's promise.
    unsafe {
        match (size, holds_a_block) {
            (1, true) => by_blocks::<R, 16>(from, to),
            (2, true) => by_blocks::<R, 8>(from, to),
            (4, true) => by_blocks::<R, 4>(from, to),
            _ => by_elements(from, to, size),
        }
    }
}

/// # Safety
/// As for [`by_size`], and the source has at least one register of blocks, of `SIDE` rows.
#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "constant indices keep a block in registers"
)]
unsafe fn by_blocks<R: Rows, const SIDE: usize>(from: Grid, to: Grid) {
    let size = BLOCK / SIDE;
    let width = R::BLOCKS * SIDE;
    let [rows, columns] = from.sides();
    let step = SIDE * to.pitch();
    for band in 0..rows.div_ceil(SIDE) {
        let row = (band * SIDE).min(rows - SIDE);
        let ahead = (row + ROWS_AHEAD).min(rows - SIDE);
        for place in 0..columns.div_ceil(width) {
            let column = (place * width).min(columns - width);
            // The places within one line share out the rows that are to be fetched.
            let places = LINE / (width * size);
            for n in 0..SIDE / places {
                prefetch(from.at(ahead + n * places + place % places, column * size));
            }
            // SAFETY: the blocks lie within the source, and so their transposes within the target.
            unsafe {
                let mut block = [R::load(from.at(row, column * size)); SIDE];
                for n in 1..SIDE {
                    block[n] = R::load(from.at(row + n, column * size));
                }
                for _ in 0..SIDE.ilog2() {
                    let before = block;
                    for n in 0..SIDE / 2 {
                        [block[2 * n], block[2 * n + 1]] =
                            before[n].interleave(before[n + SIDE / 2], size);
                    }
                }
                for n in 0..SIDE {
                    block[n].store(to.at(column + n, row * size), step);
                }
            }
        }
    }
}

/// # Safety
/// Each grid has the shape of the other's transpose.
#[inline(never)]
unsafe fn by_elements(from: Grid, to: Grid, size: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match size {
            1 => copy_each::<u8>(from, to),
            2 => copy_each::<u16>(from, to),
            4 => copy_each::<u32>(from, to),
            _ => copy_each::<u64>(from, to),
        }
    }
}

/// # Safety
/// As for [`by_elements`], with elements of `T`.
#[inline(always)]
unsafe fn copy_each<T>(from: Grid, to: Grid) {
    let [rows, columns] = from.sides();
    // SAFETY: the caller's promise.
    let copy = |row: usize, column: usize| unsafe {
        let element = from.at(row, column * size_of::<T>()).cast::<T>();
        let place = to.at(column, row * size_of::<T>()).cast::<T>();
        place.write_unaligned(element.read_unaligned());
    };
    // The longer direction is the inner loop.
    if rows > columns {
        (0..columns).for_each(|column| (0..rows).for_each(|row| copy(row, column)));
    } else {
        (0..rows).for_each(|row| (0..columns).for_each(|column| copy(row, column)));
    }
}
