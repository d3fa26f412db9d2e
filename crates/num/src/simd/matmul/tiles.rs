//! Matmuls with enough rows to be bound by arithmetic.
//!
//! The narrow operand is packed once, and streams from the second-level cache. The wide one is
//! packed three vectors at a time into a panel that stays in the first, while the next panel's rows
//! are fetched. A tile of sums, three vectors wide, stays in registers for a whole run: 12 of
//! AVX2's 16, and 24 of AVX-512's 32.
//!
//! Packing takes a thirtieth of a full matmul's time, and reading and writing the output less, so
//! nothing is kept for the next matmul, though it may share an operand or the output.

#![allow(
    clippy::needless_range_loop,
    reason = "constant indices keep the sums in registers"
)]

use std::hint::black_box;
use std::marker::PhantomData;
use std::ops::Range;

use super::operand::{Format, by_format};
use super::task::{Strip, Task};
use super::{ARRAY, Matrix, ROWS_AHEAD, RUN, Stretch};
use crate::Buffer;
use crate::simd::cache::{LINE, prefetch};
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
    fetches: Vec<usize>,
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
    let Panels {
        strips,
        bands,
        fetches,
        ..
    } = panels;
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
                move || pack::<M, false>(&task.wide, &{ own }, wide, [WIDTH, 1]),
            );
            if !M::is_exact([&narrow_summary, &wide_summary]) {
                return Some(done);
            }
            done += width;
            let next = &strips[done..strips.len().min(done + M::WIDTH)];
            plan_fetches(&task.wide, next, lanes, ROWS, fetches);
            let panel = Panel {
                task,
                narrow,
                wide,
                strips: own,
                steps: task.wide.depth().div_ceil(M::ROWS_IN_CELL),
                fetches,
                fetches_in_band: fetches.len().div_ceil(bands.len()),
            };
            let swept = match width {
                1 => panel.sweep::<M, ROWS, 1>(bands),
                2 => panel.sweep::<M, ROWS, 2>(bands),
                _ => panel.sweep::<M, ROWS, WIDTH>(bands),
            };
            if swept < bands.len() {
                panel.sweep_with_care::<M, ROWS>(bands, swept, width);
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

/// Replaces `fetches` with the places in `matrix` from which `height` rows each are to be fetched,
/// so that `strips` are in the cache. Their first line came with the strips before them.
fn plan_fetches(
    matrix: &Matrix,
    strips: &[Strip],
    lanes: usize,
    height: usize,
    fetches: &mut Vec<usize>,
) {
    fetches.clear();
    let size = matrix.element().bytes();
    let mut last_line = None;
    for strip in strips.iter().rev() {
        let byte = size * (strip.from + lanes) - 1;
        if last_line.is_none_or(|last: usize| last.abs_diff(byte) >= LINE) {
            last_line = Some(byte);
            let rows = (0..matrix.depth()).step_by(height);
            fetches.extend(rows.map(|row| row * matrix.grid.pitch() + byte));
        }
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
    unsafe { by_format!(matrix, F => pack_as::<M, F, FETCHES>(matrix, strips, to, steps)) }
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
    /// In all the runs together.
    steps: usize,
    /// For the next panel; see [`plan_fetches`].
    fetches: &'a [usize],
    fetches_in_band: usize,
}

impl Panel<'_> {
    /// Computes the first `W` strips of each band, as long as all its rows belong to the product
    /// and all its results are finite. Returns how many bands that was.
    #[inline(always)]
    unsafe fn sweep<M: Method, const ROWS: usize, const W: usize>(&self, bands: &[Band]) -> usize {
        // SAFETY: as for `multiply`.
        unsafe {
            M::apart(
                #[inline(always)]
                || {
                    for (number, band) in bands.iter().enumerate() {
                        if band.live != (0..ROWS) {
                            return number;
                        }
                        self.fetch::<M::V, ROWS, W>(number, band);
                        if !self.try_to_store(band, self.sums::<M, ROWS, W>(band)) {
                            return number;
                        }
                    }
                    bands.len()
                },
            )
        }
    }

    /// Computes the first `width` strips of any bands, from number `first` on.
    #[inline(always)]
    unsafe fn sweep_with_care<M: Method, const ROWS: usize>(
        &self,
        bands: &[Band],
        first: usize,
        width: usize,
    ) {
        // SAFETY: as for `multiply`. A narrow panel repeats its last strip.
        unsafe {
            M::apart(
                #[inline(always)]
                || {
                    for (number, band) in bands.iter().enumerate().skip(first) {
                        self.fetch::<M::V, ROWS, WIDTH>(number, band);
                        let sums = self.sums::<M, ROWS, WIDTH>(band);
                        for part in 0..width {
                            for row in band.live.clone() {
                                let strip = self.strips[part];
                                self.task.finish(
                                    black_box(&sums)[row][part],
                                    band.first + row,
                                    strip,
                                );
                            }
                        }
                    }
                },
            );
        }
    }

    /// Fetches a band's own output, and its share of the next panel.
    #[inline(always)]
    fn fetch<V: Vector, const ROWS: usize, const W: usize>(&self, number: usize, band: &Band) {
        let first = number * self.fetches_in_band;
        for n in first..self.fetches.len().min(first + self.fetches_in_band) {
            for row in 0..ROWS {
                prefetch(self.task.wide.grid.at(row, self.fetches[n]));
            }
        }
        for part in 0..W {
            let last = self.strips[part].to + V::LANES - 1;
            for row in 0..ROWS {
                prefetch(self.task.out(band.first + row, last).cast());
            }
        }
    }

    /// Each run has a loop of its own, since a processor that has just gone round one no longer
    /// knows which run it was, and would guess wrongly what comes next. The sums that wait are put
    /// in memory, where they cannot crowd the loop's registers.
    #[inline(always)]
    unsafe fn sums<M: Method, const ROWS: usize, const W: usize>(
        &self,
        band: &Band,
    ) -> [[M::V; W]; ROWS] {
        let in_run = RUN / M::ROWS_IN_CELL;
        // SAFETY: as for `multiply`.
        unsafe {
            let mut sums = self.run::<M, ROWS, W>(band, 0);
            if self.steps > in_run {
                let first = sums;
                let first = black_box(&first);
                sums = add(self.run::<M, ROWS, W>(band, in_run), first);
            }
            if self.steps > 2 * in_run {
                let pair = sums;
                let pair = black_box(&pair);
                sums = self.run::<M, ROWS, W>(band, 2 * in_run);
                if self.steps > 3 * in_run {
                    let third = sums;
                    let third = black_box(&third);
                    sums = add(self.run::<M, ROWS, W>(band, 3 * in_run), third);
                }
                sums = add(sums, pair);
            }
            sums
        }
    }

    /// The run that starts at step `first`.
    #[inline(always)]
    unsafe fn run<M: Method, const ROWS: usize, const W: usize>(
        &self,
        band: &Band,
        first: usize,
    ) -> [[M::V; W]; ROWS] {
        let lanes = M::V::LANES;
        // SAFETY: as for `multiply`.
        unsafe {
            let mut narrow = self.narrow.add(band.packed + first * lanes);
            let mut wide = self.wide.add(first * WIDTH * lanes);
            let mut sums = [[M::V::splat(0.0); W]; ROWS];
            // At least one step, which spares the code for an empty run.
            for _ in 0..(self.steps - first).clamp(1, RUN / M::ROWS_IN_CELL) {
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

    /// Leaves the output as it is, and returns false, unless the results are finite.
    #[inline(always)]
    unsafe fn try_to_store<V: Vector, const ROWS: usize, const W: usize>(
        &self,
        band: &Band,
        mut sums: [[V; W]; ROWS],
    ) -> bool {
        let task = self.task;
        let pitch = task.out_pitch();
        let mut corners = [task.out(0, 0); W];
        for part in 0..W {
            corners[part] = task.out(band.first, self.strips[part].to);
        }
        // SAFETY: as for `multiply`.
        unsafe {
            if task.accumulate {
                for row in 0..ROWS {
                    for part in 0..W {
                        let old = V::load(corners[part].byte_add(row * pitch));
                        sums[row][part] = sums[row][part].add(old);
                    }
                }
            }
            if !are_finite(&sums) {
                return false;
            }
            // From the last, so that a strip keeps what the one before has yet to write, or wrote
            // in an earlier panel.
            for part in (0..W).rev() {
                let overlap = self.strips[part].overlap;
                if overlap > 0 {
                    for row in 0..ROWS {
                        let old = V::load(corners[part].byte_add(row * pitch));
                        sums[row][part] = old.first_lanes(overlap, sums[row][part]);
                    }
                }
                for row in 0..ROWS {
                    sums[row][part].store(corners[part].byte_add(row * pitch));
                }
            }
        }
        true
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
