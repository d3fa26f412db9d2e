//! Matmuls with so few rows that they are bound by memory, as in decoding one token.
//!
//! The wide operand is read once, where it lies, and widened in registers. [`down`] takes it row by
//! row. [`across`] takes one that lies transposed, such as weights in PyTorch's `[out, in]` order.

#![allow(
    clippy::needless_range_loop,
    reason = "constant indices keep the sums in registers"
)]

use std::ops::Range;

use super::operand::{Format, by_format};
use super::task::{Strip, Task};
use super::tiles::Panels;
use super::{ARRAY, Change, Matrix, RUN, Stretch};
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
const BYTES_AHEAD: usize = 8192;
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
    let are_neighbours = |a: &Strip, b: &Strip| a.from + V::LANES == b.from;
    let series = panels.strips.chunk_by(are_neighbours);
    for strips in series.flat_map(|series| series.chunks(MOST_STRIPS)) {
        let columns = strips.len() * V::LANES;
        let wide = (task.wide.grid).part(0..depth, strips[0].from..strips[0].from + columns);
        for (row, factors) in factors.iter().enumerate() {
            let sums = panels.wide.take::<f32>(RUNS * columns);
            sums.fill(0.0);
            let sums = sums.as_mut_ptr();
            // SAFETY: the caller's promise, and `sums` has a lane for each run of each column.
            unsafe {
                by_format!(task.wide, F => V::apart(
                    #[inline(always)]
                    || sum_runs::<V, F>(wide, factors, sums),
                ));
                V::apart(
                    #[inline(always)]
                    || {
                        for (number, &strip) in strips.iter().enumerate() {
                            let mut runs = [V::splat(0.0); RUNS];
                            for run in 0..RUNS {
                                runs[run] = V::load(sums.add(run * columns + number * V::LANES));
                            }
                            task.finish(tree(runs, depth), row, strip);
                        }
                    },
                );
            }
        }
    }
}

/// Adds each row of `wide`, which is whole vectors, to the sums of its run.
#[inline(always)]
unsafe fn sum_runs<V: Vector, F: Format>(wide: Grid, factors: &Factors, sums: *mut f32) {
    let [depth, columns] = wide.sides();
    let rows_ahead = (BYTES_AHEAD / (columns * F::BYTES)).clamp(GROUP, RUN);
    let whole = depth / GROUP * GROUP;
    // SAFETY: as for `down`.
    unsafe {
        for row in (0..whole).step_by(GROUP) {
            let ahead = rows_ahead.min(depth - GROUP - row) * wide.pitch();
            add_rows::<V, F, GROUP>(wide, row, ahead, factors, sums.add(row / RUN * columns));
        }
        for row in whole..depth {
            add_rows::<V, F, 1>(wide, row, 0, factors, sums.add(row / RUN * columns));
        }
    }
}

/// Adds `ROWS` rows to `sums`, a cache line of each at a time, and fetches what lies `ahead` bytes
/// further on.
#[inline(always)]
unsafe fn add_rows<V: Vector, F: Format, const ROWS: usize>(
    wide: Grid,
    first: usize,
    ahead: usize,
    factors: &Factors,
    sums: *mut f32,
) {
    let [_, columns] = wide.sides();
    let in_line = LINE / F::BYTES;
    // SAFETY: as for `down`.
    unsafe {
        let mut splats = [V::splat(0.0); ROWS];
        for n in 0..ROWS {
            splats[n] = V::splat(factors[first + n]);
        }
        let rows = Rows::<V, ROWS> {
            start: wide.at(first, 0),
            pitch: wide.pitch(),
            splats,
            sums,
        };
        let mut column = 0;
        while column + in_line <= columns {
            rows.fetch(F::BYTES * column + ahead);
            for part in 0..in_line / V::LANES {
                rows.add::<F>(column + part * V::LANES);
            }
            column += in_line;
        }
        // A row may end in one more line.
        rows.fetch(F::BYTES * (columns - 1) + ahead);
        while column < columns {
            rows.add::<F>(column);
            column += V::LANES;
        }
    }
}

/// Some rows of the wide operand, each with its factor, and the sums that they go to.
struct Rows<V, const ROWS: usize> {
    start: *const u8,
    pitch: usize,
    splats: [V; ROWS],
    sums: *mut f32,
}

impl<V: Vector, const ROWS: usize> Rows<V, ROWS> {
    #[inline(always)]
    fn fetch(&self, byte: usize) {
        for n in 0..ROWS {
            prefetch(self.start.wrapping_add(n * self.pitch + byte));
        }
    }

    #[inline(always)]
    unsafe fn add<F: Format>(&self, column: usize) {
        // SAFETY: as for `down`.
        unsafe {
            let mut sum = V::load(self.sums.add(column));
            for n in 0..ROWS {
                let values = F::load(self.start.add(n * self.pitch + F::BYTES * column));
                sum = sum.add_product(self.splats[n], values);
            }
            sum.store(self.sums.add(column));
        }
    }
}

/// What the words of an operand that lies transposed hold.
#[derive(Clone, Copy, PartialEq)]
enum Words {
    /// One row each.
    Fp32,
    /// Two rows each.
    Bf16,
    /// One row each of two operands.
    Halves,
}

impl Words {
    fn of(matrix: &Matrix) -> Option<Words> {
        match (matrix.element(), matrix.change) {
            (Element::F32 | Element::F32R, Change::None) => Some(Words::Fp32),
            (Element::Bf16, Change::None) => Some(Words::Bf16),
            (Element::F32, Change::Half(_)) => Some(Words::Halves),
            _ => None,
        }
    }

    /// The bytes of each row of the operand.
    #[inline(always)]
    fn step(self) -> usize {
        if self == Words::Bf16 { 2 } else { 4 }
    }
}

/// Whether [`across`] can do a task, and should.
pub(super) fn goes_across(task: &Task) -> bool {
    let wide = &task.wide;
    wide.is_transposed
        && Words::of(wide).is_some()
        && wide.width() >= Stretch::SHORTEST
        && task.rows() <= MOST_ROWS_ACROSS
}

/// Whether two tasks take the first and then the second halves of the same words.
fn share_words(first: &Task, second: &Task) -> bool {
    let place = |task: &Task| {
        let grid = task.wide.grid;
        (grid.at(0, 0), grid.pitch(), grid.sides())
    };
    [first, second].map(|task| task.wide.change) == [Change::Half(0), Change::Half(1)]
        && place(first) == place(second)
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
    let rows = first.rows();
    // The tasks that one reading of a block serves.
    let passes = Vec::from_iter(tasks.chunk_by(share_words));
    let block_bytes = V::LANES * first.wide.depth() * first.wide.element().bytes();
    let distance = BYTES_AHEAD.div_ceil(block_bytes);
    for (number, &strip) in panels.strips.iter().enumerate() {
        let mut factors = factors;
        for (position, pass) in passes.iter().enumerate() {
            let later = position + distance;
            let later_strip = panels.strips.get(number + later / passes.len());
            let later_grid = passes[later % passes.len()][0].wide.grid;
            let wide = &pass[0].wide;
            let block = Block {
                start: wide.grid.at(strip.from, 0),
                ahead: later_grid.at(later_strip.unwrap_or(&strip).from, 0),
                pitch: wide.grid.pitch(),
            };
            let words = Words::of(wide).expect("the task goes across");
            for row in 0..rows {
                let both = [&factors[row], &factors[(pass.len() - 1) * rows + row]];
                // SAFETY: the caller's promise.
                unsafe {
                    V::apart(
                        #[inline(always)]
                        || {
                            let sums = block.sums::<V>(words, both, wide.depth());
                            for task in *pass {
                                let is_second = task.wide.change == Change::Half(1);
                                task.finish(sums[usize::from(is_second)], row, strip);
                            }
                        },
                    );
                }
            }
            factors = &factors[pass.len() * rows..];
        }
    }
}

/// One strip of an operand that lies transposed: a row of memory for each lane.
struct Block {
    start: *const u8,
    /// The start of the block that is to be fetched.
    ahead: *const u8,
    pitch: usize,
}

impl Block {
    /// What [`Columns::load_columns`] reads of each row.
    const PIECE: usize = 16;

    /// The second factors and sums are those of the second halves.
    #[inline(always)]
    unsafe fn sums<V: Columns>(
        &self,
        words: Words,
        factors: [&Factors; 2],
        depth: usize,
    ) -> [V; 2] {
        // SAFETY: as for `across`. Each arm has constants, which take the tests out of its loop.
        unsafe {
            match (words, depth) {
                (Words::Fp32, ARRAY) => self.sums_of(Words::Fp32, factors, ARRAY),
                (Words::Fp32, _) => self.sums_of(Words::Fp32, factors, depth),
                (Words::Bf16, ARRAY) => self.sums_of(Words::Bf16, factors, ARRAY),
                (Words::Bf16, _) => self.sums_of(Words::Bf16, factors, depth),
                (Words::Halves, ARRAY) => self.sums_of(Words::Halves, factors, ARRAY),
                (Words::Halves, _) => self.sums_of(Words::Halves, factors, depth),
            }
        }
    }

    /// The runs take turns, since each alone is one chain of dependent operations.
    #[inline(always)]
    unsafe fn sums_of<V: Columns>(
        &self,
        words: Words,
        factors: [&Factors; 2],
        depth: usize,
    ) -> [V; 2] {
        let in_piece = Block::PIECE / words.step();
        let lines = V::LANES * Block::PIECE / LINE;
        // SAFETY: as for `across`.
        unsafe {
            let mut sums = [[V::splat(0.0); 2]; RUNS];
            for piece in 0..RUN / in_piece {
                // The pieces within one line share out the rows that are to be fetched.
                let ahead = (self.ahead).wrapping_add(piece * lines % V::LANES * self.pitch);
                for run in 0..RUNS {
                    let first = run * RUN + piece * in_piece;
                    if first + in_piece <= depth {
                        let byte = words.step() * first;
                        for n in 0..lines {
                            prefetch(ahead.wrapping_add(n * self.pitch + byte));
                        }
                        let columns = V::load_columns(self.start.add(byte), self.pitch);
                        sums[run] = add_piece(sums[run], words, columns, factors, first, in_piece);
                    }
                }
            }
            let whole = depth / in_piece * in_piece;
            if whole < depth {
                let mut rest = [[0u8; Block::PIECE]; Stretch::SHORTEST];
                self.copy_ends(
                    words.step() * whole..words.step() * depth,
                    &mut rest[..V::LANES],
                );
                let columns = V::load_columns(rest.as_ptr().cast(), Block::PIECE);
                for run in 0..RUNS {
                    if run == whole / RUN {
                        sums[run] =
                            add_piece(sums[run], words, columns, factors, whole, depth - whole);
                    }
                }
            }
            let [a, b, c, d] = sums;
            [
                tree([a[0], b[0], c[0], d[0]], depth),
                tree([a[1], b[1], c[1], d[1]], depth),
            ]
        }
    }

    /// Copies the last `bytes` of each row, which are less than a piece.
    #[inline(never)]
    unsafe fn copy_ends(&self, bytes: Range<usize>, to: &mut [[u8; Block::PIECE]]) {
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

/// Adds the products of `count` rows of the operand, from row `first` on.
///
/// # Safety
/// The processor has `V`, and the rows lie within the array.
#[inline(always)]
unsafe fn add_piece<V: Columns>(
    mut sums: [V; 2],
    words: Words,
    columns: [V; 4],
    factors: [&Factors; 2],
    first: usize,
    count: usize,
) -> [V; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        for n in 0..Block::PIECE / words.step() {
            if n < count {
                let values = match words {
                    Words::Fp32 => [columns[n]; 2],
                    Words::Bf16 => [columns[n / 2].split_bf16()[n % 2]; 2],
                    Words::Halves => columns[n].split_bf16(),
                };
                for half in 0..1 + usize::from(words == Words::Halves) {
                    let factor = V::splat(*factors[half].get_unchecked(first + n));
                    sums[half] = sums[half].add_product(factor, values[half]);
                }
            }
        }
    }
    sums
}
