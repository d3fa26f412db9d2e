//! Matmuls with enough rows to be bound by arithmetic.
//!
//! The narrow operand is packed once, and streams from the second-level cache. The wide one is
//! packed three vectors at a time into a panel that stays in the first, while the next panel's rows
//! are fetched. A tile of sums, three vectors wide, stays in registers for a whole run: 12 of AVX2's
//! 16, and 24 of AVX-512's 32.

#![allow(
    clippy::needless_range_loop,
    reason = "constant indices keep the sums in registers"
)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::operand::{Bf16, Format, by_format};
use super::task::{Strip, Task};
use super::{ARRAY, Matrix, ROWS_AHEAD, RUN, Stretch};
use crate::Buffer;
use crate::simd::cache::prefetch;
use crate::simd::vector::{Vector, methods};

/// The vectors across a panel.
const WIDTH: usize = 3;
/// The vectors from one strip of the narrow operand to the next. The two spare ones put a row's
/// strips in different sets of the cache.
const NARROW_STEP: usize = ARRAY + 2;

/// The kernels' working memory.
#[derive(Default)]
pub(super) struct Panels {
    narrow: Buffer,
    pub wide: Buffer,
    pub strips: Vec<Strip>,
    bands: Vec<Band>,
}

/// The rows of one tile.
struct Band {
    /// The lane of the packed narrow operand at which they start.
    packed: usize,
    first: usize,
    /// Those that exist and that no earlier band has, counted from the first.
    live: Range<usize>,
}

/// A way to sum a run. A lane of a packed operand is a *cell*: what one step multiplies.
///
/// # Safety
/// As for [`Vector`].
pub(super) trait Method {
    type V: Vector;
    /// The operand's rows in a cell: 1, or 2 if both operands are bf16.
    const ROWS_IN_CELL: usize;
    /// The most vectors across a tile.
    const WIDTH: usize = WIDTH;

    /// As [`Vector::apart`].
    #[inline(always)]
    unsafe fn apart<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: the trait's contract.
        unsafe { Self::V::apart(work) }
    }

    unsafe fn cells(first: Self::V, second: Self::V) -> Self::V;
    unsafe fn step(sums: Self::V, narrow: Self::V, wide: Self::V) -> Self::V;

    methods! {
        // The fp32 values of a run's sums.
        values(sums: Self::V) -> Self::V = sums;
        // Takes more cells into a summary, which starts with all bits set.
        note(summary: Self::V, _cells: Self::V) -> Self::V = summary;
        // Whether operands with these summaries give the bits of fused multiply-adds.
        is_exact(_summaries: [&[u16]; 2]) -> bool = true;
    }
}

/// One fused multiply-add for each row, which is the definition.
pub(super) struct Fused<V>(PhantomData<V>);

impl<V: Vector> Method for Fused<V> {
    type V = V;
    const ROWS_IN_CELL: usize = 1;

    methods! {
        cells(first: V, _second: V) -> V = first;
        step(sums: V, narrow: V, wide: V) -> V = sums.add_product(narrow, wide);
    }
}

/// The bits of a vector that [`Method::note`] made. What lies past its end has all bits set.
type Summary = [u16; 2 * Stretch::SHORTEST];

/// Does a task from strip `done` on, and returns the first strip for which the method is not exact.
///
/// # Safety
/// As for [`super::Kernels::run`], and both operands are plain and suit the method.
pub(super) unsafe fn multiply<M: Method, const ROWS: usize>(
    task: &Task,
    mut done: usize,
    panels: &mut Panels,
) -> Option<usize> {
    let lanes = M::V::LANES;
    let Panels { strips, bands, .. } = panels;
    Strip::cut(&[Stretch::whole(task.rows())], lanes, strips);
    cut_bands(strips, lanes, ROWS, task.rows(), bands);
    let narrow = panels.narrow.take(strips.len() * NARROW_STEP * lanes);
    let narrow: *mut f32 = narrow.as_mut_ptr();
    let wide: *mut f32 = panels.wide.take(ARRAY * WIDTH * lanes).as_mut_ptr();
    // SAFETY: the caller's promise. The buffers have room for every cell that is packed.
    unsafe {
        let narrow_summary = M::apart(
            #[inline(always)]
            || pack::<M, true>(&task.narrow, strips, narrow, [1, NARROW_STEP]),
        );
        Strip::cut(task.stretches, lanes, strips);
        while done < strips.len() {
            // Two tiles of two vectors keep more sums in flight than one of three and one of one.
            let width = match strips.len() - done {
                4 => 2,
                left => left.min(M::WIDTH),
            };
            let own = std::array::from_fn(|n| strips[done + n.min(width - 1)]);
            let wide_summary = M::apart(
                #[inline(always)]
                || pack::<M, false>(&task.wide, &own, wide, [WIDTH, 1]),
            );
            if !M::is_exact([&narrow_summary, &wide_summary]) {
                return Some(done);
            }
            done += width;
            let panel = Panel {
                task,
                narrow,
                wide,
                strips: own,
                next: &strips[done..strips.len().min(done + M::WIDTH)],
            };
            match width {
                1 => panel.sweep::<M, ROWS, 1>(bands),
                2 => panel.sweep::<M, ROWS, 2>(bands),
                _ => panel.sweep::<M, ROWS, WIDTH>(bands),
            }
        }
    }
    None
}

/// Replaces `bands` with those of `height` rows that cover the narrow operand's `strips`.
fn cut_bands(strips: &[Strip], lanes: usize, height: usize, rows: usize, bands: &mut Vec<Band>) {
    bands.clear();
    for (number, strip) in strips.iter().enumerate() {
        let end = lanes.min(rows - strip.from);
        let starts = (strip.overlap / height * height..end).step_by(height);
        bands.extend(starts.map(|lane| Band {
            packed: number * NARROW_STEP * lanes + lane,
            first: strip.from + lane,
            live: strip.overlap.saturating_sub(lane)..height.min(end - lane),
        }));
    }
}

/// Writes the cells of some strips. `steps` are the vectors from one step of a run to the next, and
/// from one strip to the next.
#[inline(always)]
unsafe fn pack<M: Method, const FETCHES: bool>(
    matrix: &Matrix,
    strips: &[Strip],
    to: *mut f32,
    steps: [usize; 2],
) -> Summary {
    // SAFETY: as for `multiply`.
    unsafe {
        match M::ROWS_IN_CELL {
            1 => {
                by_format!(matrix.element(), F => pack_as::<M, F, FETCHES>(matrix, strips, to, steps))
            }
            _ => pack_as::<M, Bf16, FETCHES>(matrix, strips, to, steps),
        }
    }
}

#[inline(always)]
unsafe fn pack_as<M: Method, F: Format, const FETCHES: bool>(
    matrix: &Matrix,
    strips: &[Strip],
    to: *mut f32,
    [down, across]: [usize; 2],
) -> Summary {
    let grid = matrix.grid;
    let [depth, _] = grid.sides();
    let mut bits: Summary = [u16::MAX; _];
    // SAFETY: as for `multiply`.
    unsafe {
        let mut summary = M::V::load(bits.as_ptr().cast());
        for step in 0..depth.div_ceil(M::ROWS_IN_CELL) {
            let row = step * M::ROWS_IN_CELL;
            let has_second = M::ROWS_IN_CELL == 2 && row + 1 < depth;
            let ahead = (row + ROWS_AHEAD).min(depth - 1);
            for (number, strip) in strips.iter().enumerate() {
                let byte = F::BYTES * strip.from;
                for n in 0..M::ROWS_IN_CELL * usize::from(FETCHES) {
                    prefetch(grid.at(ahead + n, byte));
                }
                let second = match has_second {
                    true => F::load(grid.at(row + 1, byte)),
                    false => M::V::splat(0.0),
                };
                let cells = M::cells(F::load(grid.at(row, byte)), second);
                summary = M::note(summary, cells);
                cells.store(to.add((step * down + number * across) * M::V::LANES));
            }
        }
        summary.store(bits.as_mut_ptr().cast());
    }
    bits
}

/// Some strips of the wide operand, packed, and all of the narrow one.
struct Panel<'a> {
    task: &'a Task<'a>,
    narrow: *const f32,
    wide: *const f32,
    strips: [Strip; WIDTH],
    /// Those of the next panel.
    next: &'a [Strip],
}

impl Panel<'_> {
    /// Computes the first `W` strips of every row.
    #[inline(always)]
    unsafe fn sweep<M: Method, const ROWS: usize, const W: usize>(&self, bands: &[Band]) {
        let grid = self.task.wide.grid;
        let [depth, _] = grid.sides();
        let size = self.task.wide.element().bytes();
        let steps = depth.div_ceil(M::ROWS_IN_CELL);
        let fetched_by_each = depth.div_ceil(bands.len());
        let are_whole = self.strips.iter().all(|strip| strip.overlap == 0);
        // SAFETY: as for `multiply`.
        unsafe {
            M::apart(
                #[inline(always)]
                || {
                    for (number, band) in bands.iter().enumerate() {
                        let first = number * fetched_by_each;
                        for strip in self.next {
                            let last_byte = size * (strip.from + M::V::LANES) - 1;
                            for row in first..depth.min(first + fetched_by_each) {
                                prefetch(grid.at(row, last_byte));
                            }
                        }
                        self.fetch_sums::<M::V, ROWS, W>(band);
                        let sums = self.sums::<M, ROWS, W>(band, steps);
                        if are_whole && band.live == (0..ROWS) && are_finite(&sums) {
                            self.store(band, &sums);
                        } else {
                            self.finish(band, sums);
                        }
                    }
                },
            );
        }
    }

    #[inline(always)]
    fn fetch_sums<V: Vector, const ROWS: usize, const W: usize>(&self, band: &Band) {
        let pitch = self.task.out_pitch();
        for part in 0..W {
            let last = (self.task).out(band.first, self.strips[part].to + V::LANES - 1);
            for row in 0..ROWS {
                prefetch(last.wrapping_byte_add(row * pitch).cast());
            }
        }
    }

    #[inline(always)]
    unsafe fn sums<M: Method, const ROWS: usize, const W: usize>(
        &self,
        band: &Band,
        steps: usize,
    ) -> [[M::V; W]; ROWS] {
        let in_run = RUN / M::ROWS_IN_CELL;
        // SAFETY: as for `multiply`. A pair is read only after an earlier run wrote it.
        unsafe {
            // The sums of each pair of runs wait in memory. Kept in variables, they would crowd the
            // loop's registers.
            let mut pairs = [const { MaybeUninit::uninit() }; 2];
            let mut run = 0;
            let mut sums = loop {
                let first = run * in_run;
                // At least one step, which spares the code for an empty run.
                let mut sums =
                    self.run::<M, ROWS, W>(band, first, (steps - first).clamp(1, in_run));
                let pair: &mut MaybeUninit<_> = &mut pairs[run / 2 % 2];
                if run % 2 == 1 {
                    sums = add(sums, pair.assume_init_ref());
                }
                run += 1;
                if run * in_run >= steps {
                    break sums;
                }
                pair.write(sums);
            };
            if run > 2 {
                sums = add(sums, pairs[0].assume_init_ref());
            }
            sums
        }
    }

    #[inline(always)]
    unsafe fn run<M: Method, const ROWS: usize, const W: usize>(
        &self,
        band: &Band,
        first: usize,
        count: usize,
    ) -> [[M::V; W]; ROWS] {
        let lanes = M::V::LANES;
        // SAFETY: as for `multiply`.
        unsafe {
            let mut narrow = self.narrow.add(band.packed + first * lanes);
            let mut wide = self.wide.add(first * WIDTH * lanes);
            let mut sums = [[M::V::splat(0.0); W]; ROWS];
            for _ in 0..count {
                let mut cells = [M::V::splat(0.0); W];
                for part in 0..W {
                    cells[part] = M::V::load(wide.add(part * lanes));
                }
                for row in 0..ROWS {
                    let cell = M::V::splat(*narrow.add(row));
                    for part in 0..W {
                        sums[row][part] = M::step(sums[row][part], cell, cells[part]).settled();
                    }
                }
                narrow = narrow.add(lanes);
                wide = wide.add(WIDTH * lanes);
            }
            for row in 0..ROWS {
                for part in 0..W {
                    sums[row][part] = M::values(sums[row][part]);
                }
            }
            sums
        }
    }

    /// For a tile that is finite and all of whose sums belong to the product.
    #[inline(always)]
    unsafe fn store<V: Vector, const ROWS: usize, const W: usize>(
        &self,
        band: &Band,
        sums: &[[V; W]; ROWS],
    ) {
        let pitch = self.task.out_pitch();
        let corners: [_; W] = std::array::from_fn(|n| self.task.out(band.first, self.strips[n].to));
        // SAFETY: as for `multiply`.
        unsafe {
            if self.task.accumulate {
                for row in 0..ROWS {
                    for part in 0..W {
                        let out = corners[part].byte_add(row * pitch);
                        V::load(out).add(sums[row][part]).canonical().store(out);
                    }
                }
            } else {
                for row in 0..ROWS {
                    for part in 0..W {
                        sums[row][part].store(corners[part].byte_add(row * pitch));
                    }
                }
            }
        }
    }

    /// For any tile. It takes a copy, so that the sums themselves can stay in registers.
    #[inline(always)]
    unsafe fn finish<V: Vector, const ROWS: usize, const W: usize>(
        &self,
        band: &Band,
        sums: [[V; W]; ROWS],
    ) {
        let sums = std::hint::black_box(sums);
        for (part, &strip) in self.strips[..W].iter().enumerate() {
            for row in band.live.clone() {
                // SAFETY: as for `multiply`.
                unsafe { self.task.finish(sums[row][part], band.first + row, strip) };
            }
        }
    }
}

/// It may say no of sums that are merely large.
#[inline(always)]
unsafe fn are_finite<V: Vector, const ROWS: usize, const W: usize>(sums: &[[V; W]; ROWS]) -> bool {
    // SAFETY: the caller's processor has `V`.
    unsafe {
        let mut totals = sums[0];
        for row in 1..ROWS {
            for part in 0..W {
                totals[part] = totals[part].add(sums[row][part]);
            }
        }
        let mut total = totals[0];
        for part in 1..W {
            total = total.add(totals[part]);
        }
        total.is_finite()
    }
}

#[inline(always)]
unsafe fn add<V: Vector, const ROWS: usize, const W: usize>(
    mut sums: [[V; W]; ROWS],
    others: &[[V; W]; ROWS],
) -> [[V; W]; ROWS] {
    for row in 0..ROWS {
        for part in 0..W {
            // SAFETY: the caller's processor has `V`.
            sums[row][part] = unsafe { sums[row][part].add(others[row][part]) };
        }
    }
    sums
}
