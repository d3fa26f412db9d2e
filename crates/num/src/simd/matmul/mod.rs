//! The Tensor Engine's matrix product, in the order measured on Trainium3.
//!
//! Products are exact. Each run of 32 rows is summed in order, which is a chain of fused
//! multiply-adds; the runs are added as a balanced tree; and the result is added to the output.
//! Every lane of a vector is a sum of its own, so neither a vector's width nor the choice of kernel
//! changes a bit.
//!
//! Vectors lie along one operand, the *wide* one, and the elements of the *narrow* one are
//! broadcast. The moving operand is the wide one unless it has few columns; then the two change
//! places, and the sums are transposed on their way in and out. [`thin`] streams a wide operand
//! past a few columns, straight from memory. [`tiles`] does the rest, from packed panels.
//!
//! No kernel touches a byte outside its operands, or keeps anything from one call to the next.

#[cfg(any(test, target_arch = "x86_64"))]
mod bf16_dot;
mod operand;
mod task;
#[cfg(test)]
mod tests;
mod thin;
mod tiles;
#[cfg(any(test, target_arch = "x86_64"))]
mod trial;
mod wide_range;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use self::operand::{Change, Matrix};
use self::task::Task;
use self::thin::Factors;
use self::tiles::{Fused, Panels};
use super::vector::{Columns, Vector};
use super::{Grid, Level, Simd};
use crate::{Buffer, Element};

/// The rows that are summed in order.
const RUN: usize = 32;
/// The array's rows, and its columns.
const ARRAY: usize = 4 * RUN;
const SUM_BYTES: usize = size_of::<f32>();
/// How many rows ahead an operand is fetched as it is copied. Chosen by `benches/tensor.rs` on
/// Zen 3.
const ROWS_AHEAD: usize = 8;

/// `out[m][n] (+)= sum over k of weights[k][m] * moving[k][n]`, for each of some matmuls in turn.
pub struct Product<'a> {
    /// The weights and the moving operand of each. Each after the first adds to the output.
    pub terms: &'a [[Matrix<'a>; 2]],
    /// Of fp32. It has a row for each column of the weights.
    pub out: Grid<'a>,
    /// Where the columns `n` lie. If there are several, each has at least [`Stretch::SHORTEST`],
    /// and the moving operands are [plain](Matrix::is_plain).
    pub stretches: &'a [Stretch],
    pub accumulate: bool,
}

/// Columns that are neighbours both in the moving operand and in the output.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    /// The first, in elements of the moving operand.
    pub moving: usize,
    /// The first, in elements of the output.
    pub out: usize,
    pub len: usize,
}

impl Stretch {
    /// The lanes of the widest vector.
    pub const SHORTEST: usize = 16;

    /// The first `len` columns of both.
    pub const fn whole(len: usize) -> Stretch {
        Stretch {
            moving: 0,
            out: 0,
            len,
        }
    }
}

/// One thread's working memory for matmuls.
#[derive(Default)]
pub struct Workspace {
    /// For the sums of a product with few columns.
    sums: Buffer,
    inner: Inner,
}

#[derive(Default)]
struct Inner {
    /// For the narrow operand and for the wide one.
    copies: [[Buffer; 2]; 2],
    factors: Buffer,
    panels: Panels,
}

/// Does a task from a given vector of columns on, and returns the first that it could not do.
type Tiled = unsafe fn(&Task, usize, &mut Panels) -> Option<usize>;

/// The kernels of one instruction set. The three tiled ones have vectors of the same width.
#[derive(Clone, Copy)]
struct Kernels {
    /// Up to this many rows, streaming beats tiles, most of whose rows would be idle.
    few_rows: usize,
    down: unsafe fn(&Task, &[Factors], &mut Panels),
    across: unsafe fn(&[Task], &[Factors], &mut Panels),
    fused: Tiled,
    /// For two operands of bf16.
    bf16: Option<Tiled>,
    /// For two operands of bf16 that hold integers of nine bits.
    integers: Option<Tiled>,
}

impl Simd {
    /// Computes the product in the Tensor Engine's order of summation.
    pub fn matmul(self, product: Product, workspace: &mut Workspace) {
        // SAFETY: the processor has the level.
        unsafe { self.kernels().multiply(self, product, workspace) }
    }

    fn kernels(self) -> &'static Kernels {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => &x86::AVX2,
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => x86::avx512(self),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => &const { Kernels::of::<super::vector::Neon, super::vector::Neon, 4>() },
            _ => &const { Kernels::of::<[f32; 8], [f32; 8], 4>() },
        }
    }
}

impl Product<'_> {
    fn check(&self) {
        let [rows, width] = self.out.sides();
        assert!(self.out.is_writable() && self.out.element().bytes() == SUM_BYTES);
        assert!((1..=ARRAY).contains(&rows));
        let has_one_stretch = self.stretches.len() == 1;
        let shortest = if has_one_stretch {
            1
        } else {
            Stretch::SHORTEST
        };
        for [weights, moving] in self.terms {
            assert!((1..=ARRAY).contains(&weights.depth()) && weights.depth() == moving.depth());
            assert!(weights.width() == rows && (has_one_stretch || moving.is_plain()));
            for stretch in self.stretches {
                let fits = |first: usize, width| first.saturating_add(stretch.len) <= width;
                assert!(fits(stretch.moving, moving.width()));
                assert!(fits(stretch.out, width) && stretch.len >= shortest);
            }
        }
    }
}

impl Kernels {
    /// With tiles of `ROWS` rows of `V`, and `C` for operands that lie transposed.
    const fn of<V: Vector, C: Columns, const ROWS: usize>() -> Kernels {
        Kernels {
            few_rows: ROWS / 2,
            down: thin::down::<V>,
            across: thin::across::<C>,
            fused: tiles::multiply::<Fused<V>, ROWS>,
            bf16: None,
            integers: None,
        }
    }

    /// # Safety
    /// The processor has the kernels' instructions.
    unsafe fn multiply(&self, simd: Simd, product: Product, workspace: &mut Workspace) {
        product.check();
        let Product {
            terms, accumulate, ..
        } = product;
        let Workspace { sums, inner } = workspace;
        let mut sum = |operands: &dyn Fn(usize) -> _, out: Grid, stretches: &[Stretch]| {
            let task = |n| Task::new(simd, operands(n), out, stretches, accumulate || n > 0);
            // SAFETY: the caller's promise, and the product was checked. An operand that is
            // narrower than a vector is padded in `run`, and its sums have a padded buffer.
            unsafe { self.chain(terms.len(), task, inner) }
        };
        let &[stretch] = product.stretches else {
            return sum(&|n| terms[n], product.out, product.stretches);
        };
        let [rows, _] = product.out.sides();
        let columns = stretch.len;
        let moving = |n: usize| terms[n][1].columns(stretch.moving..stretch.moving + columns);
        let out = (product.out).part(0..rows, stretch.out..stretch.out + columns);
        if columns > Stretch::SHORTEST {
            return sum(
                &|n| [terms[n][0], moving(n)],
                out,
                &[Stretch::whole(columns)],
            );
        }

        let pitch = Buffer::pitch(SUM_BYTES * ARRAY);
        let sides = [columns, rows.max(Stretch::SHORTEST)];
        let padded = Grid::over_mut(sums.take(columns * pitch), pitch, sides, Element::F32);
        let swapped = padded.part(0..columns, 0..rows);
        if accumulate {
            simd.transpose(out, swapped);
        }
        sum(
            &|n| [moving(n), terms[n][0]],
            padded,
            &[Stretch::whole(rows)],
        );
        simd.transpose(swapped, out);
    }

    /// Does `count` tasks with the same output, in order.
    ///
    /// # Safety
    /// As for [`Kernels::run`].
    unsafe fn chain<'a>(&self, count: usize, task: impl Fn(usize) -> Task<'a>, inner: &mut Inner) {
        // SAFETY: the caller's promise.
        unsafe {
            if !(0..count).all(|n| thin::goes_across(&task(n))) {
                return (0..count).for_each(|n| self.run(task(n), inner));
            }
            let tasks = Vec::from_iter((0..count).map(task));
            let factors = thin::factors(&tasks, &mut inner.factors);
            (self.across)(&tasks, factors, &mut inner.panels);
        }
    }

    /// # Safety
    /// The processor has the kernels' instructions. The task's stretches lie within its wide
    /// operand and its output, whose rows have room for [`Stretch::SHORTEST`] sums. The narrow
    /// operand has a column for each row of the output, and both are equally deep.
    unsafe fn run(&self, task: Task, inner: &mut Inner) {
        let [narrow_copies, wide_copies] = &mut inner.copies;
        let panels = &mut inner.panels;
        let are_integers = [task.narrow, task.wide].map(|x| x.element()) == [Element::U8; 2];
        let mut task = task.with_wide(wide_copies);
        // SAFETY: the caller's promise, and what a kernel reads in vectors has been made plain.
        unsafe {
            if task.rows() <= self.few_rows {
                let factors = thin::factors(std::slice::from_ref(&task), &mut inner.factors);
                return (self.down)(&task, factors, panels);
            }
            task.narrow = task.narrow.made_plain(task.simd, narrow_copies);
            let are_bf16 = task.narrow.holds_bf16() && task.wide.holds_bf16();
            let faster = self.integers.filter(|_| are_integers).or(self.bf16);
            let left = match faster {
                Some(faster) if are_bf16 => faster(&task, 0, panels),
                _ => Some(0),
            };
            if let Some(first) = left {
                (self.fused)(&task, first, panels);
            }
        }
    }
}
