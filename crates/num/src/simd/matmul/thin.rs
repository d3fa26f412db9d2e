//! Matmuls with so few rows that they are bound by memory, as in decoding one token.
//!
//! The wide operand is read once, where it lies, and widened in registers. [`down`] takes it row by
//! row. [`across`] takes one that lies transposed, such as weights in PyTorch's `[out, in]` order.

#![allow(
    clippy::needless_range_loop,
    reason = "constant indices keep the sums in registers"
)]

use super::operand::{Bf16, F32, Format, by_format};
use super::task::{Strip, Task};
use super::tiles::Panels;
use super::{ARRAY, RUN, Stretch};
use crate::simd::Grid;
use crate::simd::cache::{LINE, prefetch};
use crate::simd::vector::{Columns, Vector};
use crate::{Buffer, Element};

const RUNS: usize = ARRAY / RUN;
/// The rows that [`down`] adds to a sum while it is in a register.
const GROUP: usize = 4;
/// The strips whose sums [`down`] keeps at once, which is 16 KiB of them at most.
const MOST_STRIPS: usize = 64;
/// How far ahead the wide operand is fetched. Chosen by `benches/tensor.rs` on Zen 3.
const BYTES_AHEAD: usize = 4096;
/// With more rows, it is faster to transpose the wide operand once, by the same benchmark.
const MOST_ROWS_ACROSS: usize = 4;

/// A column of the narrow operand.
pub(super) type Factors = [f32; ARRAY];

/// Those of each row of each task.
pub(super) fn factors<'a>(tasks: &[Task], buffer: &'a mut Buffer) -> &'a [Factors] {
    let factors = buffer.take(tasks.iter().map(Task::rows).sum());
    let rows = tasks
        .iter()
        .flat_map(|task| (0..task.rows()).map(move |row| (task, row)));
    for ((task, row), factors) in rows.zip(&mut *factors) {
        task.narrow.read_column(task.simd, row, factors);
    }
    factors
}

/// Adds the sums of as many runs as `depth` rows have.
#[inline(always)]
unsafe fn tree<V: Vector>([a, b, c, d]: [V; RUNS], depth: usize) -> V {
    // SAFETY: the caller's processor has `V`.
    unsafe {
        match depth.div_ceil(RUN) {
            1 => a,
            2 => a.add(b),
            3 => a.add(b).add(c),
            _ => a.add(b).add(c.add(d)),
        }
    }
}

/// # Safety
/// As for [`super::Kernels::run`], and the wide operand is plain.
pub(super) unsafe fn down<V: Vector>(task: &Task, factors: &[Factors], panels: &mut Panels) {
    Strip::cut(task.stretches, V::LANES, &mut panels.strips);
    let depth = task.wide.depth();
    for strips in panels.strips.chunks(MOST_STRIPS) {
        for (row, factors) in factors.iter().enumerate() {
            let in_run = strips.len() * V::LANES;
            let sums = panels.wide.take::<f32>(RUNS * in_run);
            sums.fill(0.0);
            let sums = sums.as_mut_ptr();
            // SAFETY: the caller's promise, and `sums` has a vector for each run of each strip.
            unsafe {
                by_format!(task.wide.element(), F => V::apart(
                    #[inline(always)]
                    || sum_runs::<V, F>(task.wide.grid, strips, factors, sums),
                ));
                V::apart(
                    #[inline(always)]
                    || {
                        for (number, &strip) in strips.iter().enumerate() {
                            let mut runs = [V::splat(0.0); RUNS];
                            for run in 0..RUNS {
                                runs[run] = V::load(sums.add(run * in_run + number * V::LANES));
                            }
                            task.finish(tree(runs, depth), row, strip);
                        }
                    },
                );
            }
        }
    }
}

#[inline(always)]
unsafe fn sum_runs<V: Vector, F: Format>(
    wide: Grid,
    strips: &[Strip],
    factors: &Factors,
    sums: *mut f32,
) {
    let [depth, _] = wide.sides();
    let in_run = strips.len() * V::LANES;
    let rows_ahead = (BYTES_AHEAD / (in_run * F::BYTES)).clamp(GROUP, RUN);
    let whole = depth / GROUP * GROUP;
    // SAFETY: as for `down`.
    unsafe {
        for row in (0..whole).step_by(GROUP) {
            let ahead = wide.at((row + rows_ahead).min(depth - GROUP), 0);
            let sums = sums.add(row / RUN * in_run);
            add_rows::<V, F, GROUP>(wide, row, ahead, strips, factors, sums);
        }
        for row in whole..depth {
            let sums = sums.add(row / RUN * in_run);
            add_rows::<V, F, 1>(wide, row, wide.at(row, 0), strips, factors, sums);
        }
    }
}

/// Adds `ROWS` rows to the sums of their run, and fetches as many from `ahead` on.
#[inline(always)]
unsafe fn add_rows<V: Vector, F: Format, const ROWS: usize>(
    wide: Grid,
    first: usize,
    ahead: *const u8,
    strips: &[Strip],
    factors: &Factors,
    sums: *mut f32,
) {
    let pitch = wide.pitch();
    let lines = ROWS * V::LANES * F::BYTES / LINE;
    // SAFETY: as for `down`.
    unsafe {
        let mut splats = [V::splat(0.0); ROWS];
        for n in 0..ROWS {
            splats[n] = V::splat(factors[first + n]);
        }
        for (number, strip) in strips.iter().enumerate() {
            let byte = F::BYTES * strip.from;
            // The strips within one line share out the rows that are to be fetched.
            for n in 0..lines {
                prefetch(ahead.wrapping_add((number * lines + n) % ROWS * pitch + byte));
            }
            let place = sums.add(number * V::LANES);
            let mut sum = V::load(place);
            for n in 0..ROWS {
                sum = sum.add_product(splats[n], F::load(wide.at(first + n, byte)));
            }
            sum.store(place);
        }
    }
}

/// Whether [`across`] can do a task, and should.
pub(super) fn goes_across(task: &Task) -> bool {
    let wide = &task.wide;
    wide.is_transposed
        && wide.change.is_done_in_registers(wide.element())
        && wide.element() != Element::F16
        && wide.width() >= Stretch::SHORTEST
        && task.rows() <= MOST_ROWS_ACROSS
}

/// Takes each strip through all the tasks, which is along the rows of memory if they are the parts
/// of one long sum.
///
/// # Safety
/// As for [`super::Kernels::run`]. Each task [goes across](goes_across), and has the same output
/// and stretches.
pub(super) unsafe fn across<V: Columns>(tasks: &[Task], factors: &[Factors], panels: &mut Panels) {
    let Some(first) = tasks.first() else { return };
    Strip::cut(first.stretches, V::LANES, &mut panels.strips);
    let strips = &panels.strips;
    let blocks = || {
        let each_task = |strip| (0..tasks.len()).map(move |number| (strip, number));
        strips.iter().copied().flat_map(each_task)
    };
    let block_bytes = V::LANES * first.wide.depth() * first.wide.element().bytes();
    let mut later = blocks().skip(BYTES_AHEAD.div_ceil(block_bytes));
    // SAFETY: the caller's promise.
    unsafe {
        V::apart(
            #[inline(always)]
            || {
                for (strip, number) in blocks() {
                    let (later_strip, later_number) = later.next().unwrap_or((strip, number));
                    let task = &tasks[number];
                    let block = Block {
                        start: task.wide.grid.at(strip.from, 0),
                        ahead: tasks[later_number].wide.grid.at(later_strip.from, 0),
                        pitch: task.wide.grid.pitch(),
                        depth: task.wide.depth(),
                    };
                    for row in 0..task.rows() {
                        let factors = &factors[number * task.rows() + row];
                        let sums: V = match task.wide.element() {
                            Element::Bf16 => block.sums::<V, Bf16>(factors),
                            _ => block.sums::<V, F32>(factors),
                        };
                        task.finish(sums, row, strip);
                    }
                }
            },
        );
    }
}

/// One strip of an operand that lies transposed: a row of memory for each lane.
struct Block {
    start: *const u8,
    /// The start of the block that is to be fetched.
    ahead: *const u8,
    pitch: usize,
    depth: usize,
}

impl Block {
    /// What [`Columns::load_columns`] reads of each row.
    const PIECE: usize = 16;

    /// The runs take turns, since each alone is one chain of dependent operations.
    #[inline(always)]
    unsafe fn sums<V: Columns, F: Format>(&self, factors: &Factors) -> V {
        let depth = self.depth;
        let in_piece = Block::PIECE / F::BYTES;
        let lines = V::LANES * Block::PIECE / LINE;
        // SAFETY: as for `across`.
        unsafe {
            let mut sums = [V::splat(0.0); RUNS];
            for piece in 0..RUN / in_piece {
                // The pieces within one line share out the rows that are to be fetched.
                let ahead = (self.ahead).wrapping_add(piece * lines % V::LANES * self.pitch);
                for run in 0..RUNS {
                    let first = run * RUN + piece * in_piece;
                    if first + in_piece <= depth {
                        let byte = F::BYTES * first;
                        for n in 0..lines {
                            prefetch(ahead.wrapping_add(n * self.pitch + byte));
                        }
                        let words = V::load_columns(self.start.add(byte), self.pitch);
                        sums[run] = add_words::<V, F>(sums[run], words, &factors[first..]);
                    }
                }
            }
            let whole = depth / in_piece * in_piece;
            for run in 0..RUNS {
                if whole < depth && whole / RUN == run {
                    let mut rest = [[0u8; Block::PIECE]; Stretch::SHORTEST];
                    self.copy_ends(F::BYTES * whole..F::BYTES * depth, &mut rest[..V::LANES]);
                    let words = V::load_columns(rest.as_ptr().cast(), Block::PIECE);
                    sums[run] = add_words::<V, F>(sums[run], words, &factors[whole..depth]);
                }
            }
            tree(sums, depth)
        }
    }

    /// Copies the last `bytes` of each row, which are less than a piece.
    #[inline(never)]
    unsafe fn copy_ends(&self, bytes: std::ops::Range<usize>, to: &mut [[u8; Block::PIECE]]) {
        for (row, to) in to.iter_mut().enumerate() {
            // SAFETY: as for `across`.
            let from = unsafe {
                let from = self.start.add(row * self.pitch + bytes.start);
                std::slice::from_raw_parts(from, bytes.len())
            };
            to[..from.len()].copy_from_slice(from);
        }
    }
}

/// Adds the products of a piece's elements, as far as there are factors.
#[inline(always)]
unsafe fn add_words<V: Columns, F: Format>(mut sums: V, words: [V; 4], factors: &[f32]) -> V {
    let in_word = size_of::<f32>() / F::BYTES;
    // SAFETY: the caller's processor has `V`.
    unsafe {
        for word in 0..words.len() {
            let values = match in_word {
                1 => [words[word]; 2],
                _ => words[word].split_bf16(),
            };
            for n in 0..in_word {
                if let Some(&factor) = factors.get(word * in_word + n) {
                    sums = sums.add_product(V::splat(factor), values[n]);
                }
            }
        }
    }
    sums
}
