//! The tensor engine's matrix product, in the order measured on Trainium3.
//!
//! Products are exact. Each run of 32 rows is summed in order, which is a chain of fused
//! multiply-adds; the runs are added as a balanced tree; and the result is added to the output.
//! Vectors lie along the columns, so their width has no effect on any sum. [`WideRange`] takes over
//! the rare sum that overflows.

use std::mem::MaybeUninit;

use super::wide_range::WideRange;
use crate::convert::canonical_bits;

/// Floats between rows of weights: 128, padded so that a column's rows fall in different cache
/// sets.
pub const WEIGHT_STRIDE: usize = 144;
/// Rows of `moving` and `out` must be accessible this far past their last column. Those values do
/// not change.
pub const COLUMN_SLACK: usize = 64;

pub(super) const RUN: usize = 32;
/// Six rows of two vectors leave four of AVX2's 16 registers for the operands.
const TILE_ROWS: usize = 6;

/// `out[m][n] (+)= sum over k of weights[k][m] * moving[k][n]`
pub struct Product<'a> {
    pub weights: &'a [f32],
    pub moving: &'a [f32],
    pub moving_stride: usize,
    pub out: &'a mut [f32],
    pub out_stride: usize,
    /// The range of `k`, at most 128.
    pub depth: usize,
    pub rows: usize,
    pub columns: usize,
    pub accumulate: bool,
}

impl Product<'_> {
    pub(super) fn check(&self) {
        let reach = |rows: usize, stride: usize, width: usize| {
            (rows - 1).saturating_mul(stride).saturating_add(width)
        };
        let width = self.columns.saturating_add(COLUMN_SLACK);
        assert!((1..=4 * RUN).contains(&self.depth) && self.rows > 0);
        assert!(self.weights.len() >= reach(self.depth, WEIGHT_STRIDE, self.rows));
        assert!(self.moving.len() >= reach(self.depth, self.moving_stride, width));
        assert!(self.out.len() >= reach(self.rows, self.out_stride, width));
    }
}

/// # Safety
/// Each method needs its type's processor features, and `LANES` accessible floats behind a pointer.
pub(super) trait Vector: Copy {
    const LANES: usize;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    /// `self + a * b`, rounded once.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    /// With every NaN the same.
    unsafe fn canonical(self) -> Self;
    unsafe fn has_nan(self) -> bool;
    /// The first `count` lanes of `self`, and the rest of `other`.
    unsafe fn first_lanes(self, count: usize, other: Self) -> Self;
}

/// Implements [`Vector`] from one expression for each method.
macro_rules! vector {
    ($type:ty, $lanes:literal,
     $($name:ident($($argument:tt)*) $(-> $result:ty)? = $body:expr;)*) => {
        impl $crate::simd::matmul::Vector for $type {
            const LANES: usize = $lanes;
            $(
                #[inline(always)]
                #[allow(unused_unsafe, reason = "some bodies are safe")]
                unsafe fn $name($($argument)*) $(-> $result)? {
                    // SAFETY: the trait's contract.
                    unsafe { $body }
                }
            )*
        }
    };
}
#[allow(
    unused_imports,
    reason = "some processors have only the portable level"
)]
pub(super) use vector;

vector! { f32, 1,
    splat(value: f32) -> Self = value;
    load(from: *const f32) -> Self = *from;
    store(self, to: *mut f32) = *to = self;
    add(self, other: Self) -> Self = self + other;
    add_product(self, a: Self, b: Self) -> Self = a.mul_add(b, self);
    canonical(self) -> Self = f32::from_bits(canonical_bits(self));
    has_nan(self) -> bool = self.is_nan();
    first_lanes(self, count: usize, other: Self) -> Self = if count > 0 { self } else { other };
}

/// The part of a product that stays in registers.
#[derive(Clone, Copy)]
struct Tile {
    weights: *const f32,
    moving: *const f32,
    out: *mut f32,
    /// Its first row and column in the product.
    corner: [usize; 2],
    /// From this tile's first to the product's last.
    columns: usize,
}

/// # Safety
/// `product` passed its check, and the processor has `V`.
#[inline(always)]
pub(super) unsafe fn multiply<V: Vector, const WIDTH: usize>(product: Product) {
    const { assert!(WIDTH * V::LANES <= COLUMN_SLACK) };
    let weights = product.weights.as_ptr();
    let moving = product.moving.as_ptr();
    let out = product.out.as_mut_ptr();
    let wide = &mut WideRange::default();
    for column in (0..product.columns).step_by(WIDTH * V::LANES) {
        let mut row = 0;
        while row < product.rows {
            let left = product.rows - row;
            // Two tiles of four keep more sums in flight than one of six and one of two.
            let rows = if left == 8 || left / 2 == 2 {
                4
            } else {
                [1, 1, 2, 2, 4, 4, TILE_ROWS][left.min(TILE_ROWS)]
            };
            // SAFETY: the tile lies within the checked rows, and within the columns and their
            // slack.
            unsafe {
                let tile = Tile {
                    weights: weights.add(row),
                    moving: moving.add(column),
                    out: out.add(row * product.out_stride + column),
                    corner: [row, column],
                    columns: product.columns - column,
                };
                match (rows, tile.columns <= V::LANES) {
                    (TILE_ROWS, false) => tile.compute::<V, TILE_ROWS, WIDTH>(&product, wide),
                    (TILE_ROWS, true) => tile.compute::<V, TILE_ROWS, 1>(&product, wide),
                    (4, _) => tile.compute::<V, 4, WIDTH>(&product, wide),
                    (2, _) => tile.compute::<V, 2, WIDTH>(&product, wide),
                    _ => tile.compute::<V, 1, WIDTH>(&product, wide),
                }
            }
            row += rows;
        }
    }
}

#[allow(
    clippy::needless_range_loop,
    reason = "constant indices keep the sums in registers"
)]
impl Tile {
    #[inline(always)]
    unsafe fn compute<V: Vector, const ROWS: usize, const WIDTH: usize>(
        self,
        product: &Product,
        wide: &mut WideRange,
    ) {
        // SAFETY: as for `multiply`. A pair is read only after an earlier run wrote it.
        unsafe {
            // The sums of each pair of runs wait in memory. Kept in variables, they would crowd the
            // loop's registers.
            let mut pairs = [const { MaybeUninit::uninit() }; 2];
            let mut run = 0;
            let mut sums = loop {
                let mut sums = self.run::<V, ROWS, WIDTH>(product, run * RUN);
                let pair: &mut MaybeUninit<_> = &mut pairs[run / 2 % 2];
                if run % 2 == 1 {
                    sums = add(sums, pair.assume_init_ref());
                }
                run += 1;
                if run * RUN >= product.depth {
                    break sums;
                }
                pair.write(sums);
            };
            if run > 2 {
                sums = add(sums, pairs[0].assume_init_ref());
            }
            if !self.are_finite(&sums) {
                // A copy, so that the sums themselves can stay in registers. A vector is its lanes,
                // end to end.
                let mut spilled = sums;
                let lanes = std::slice::from_raw_parts_mut(
                    spilled.as_mut_ptr().cast(),
                    ROWS * WIDTH * V::LANES,
                );
                wide.mend(product, self.corner, lanes, WIDTH * V::LANES);
                sums = spilled;
            }
            // Spelled out case by case, so that each is short enough to unroll.
            match (self.columns >= WIDTH * V::LANES, product.accumulate) {
                (true, true) => self.store(
                    product,
                    &sums,
                    #[inline(always)]
                    |sum, old, _| old.add(sum).canonical(),
                ),
                (true, false) => self.store(
                    product,
                    &sums,
                    #[inline(always)]
                    |sum, _, _| sum.canonical(),
                ),
                (false, true) => self.store(
                    product,
                    &sums,
                    #[inline(always)]
                    |sum, old, live| old.add(sum).canonical().first_lanes(live, old),
                ),
                (false, false) => self.store(
                    product,
                    &sums,
                    #[inline(always)]
                    |sum, old, live| sum.canonical().first_lanes(live, old),
                ),
            }
        }
    }

    /// Whether the sums that belong to the product are. It may say no of sums that are merely
    /// large.
    #[inline(always)]
    unsafe fn are_finite<V: Vector, const ROWS: usize, const WIDTH: usize>(
        self,
        sums: &[[V; WIDTH]; ROWS],
    ) -> bool {
        // SAFETY: the caller's processor has `V`.
        unsafe {
            let zero = V::splat(0.0);
            let mut probe = zero;
            for part in 0..WIDTH {
                let mut total = sums[0][part];
                for row in 1..ROWS {
                    total = total.add(sums[row][part]);
                }
                if self.columns < WIDTH * V::LANES {
                    total = total.first_lanes(self.live_lanes::<V>(part), zero);
                }
                // Zero times anything but a finite number is NaN.
                probe = probe.add_product(total, zero);
            }
            !probe.has_nan()
        }
    }

    /// How many lanes of a row's vector belong to the product.
    #[inline(always)]
    fn live_lanes<V: Vector>(self, part: usize) -> usize {
        self.columns.saturating_sub(part * V::LANES).min(V::LANES)
    }

    /// `merge` takes a sum, what the output holds, and how many of their lanes belong to the
    /// product.
    #[inline(always)]
    unsafe fn store<V: Vector, const ROWS: usize, const WIDTH: usize>(
        self,
        product: &Product,
        sums: &[[V; WIDTH]; ROWS],
        merge: impl Fn(V, V, usize) -> V,
    ) {
        for row in 0..ROWS {
            for part in 0..WIDTH {
                // SAFETY: as for `multiply`.
                unsafe {
                    let out = self.out.add(row * product.out_stride + part * V::LANES);
                    merge(sums[row][part], V::load(out), self.live_lanes::<V>(part)).store(out);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn run<V: Vector, const ROWS: usize, const WIDTH: usize>(
        self,
        product: &Product,
        first: usize,
    ) -> [[V; WIDTH]; ROWS] {
        // SAFETY: as for `multiply`.
        unsafe {
            let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
            // At least one row, which spares the code for an empty run.
            for k in first..first + (product.depth - first).clamp(1, RUN) {
                let mut moving = [V::splat(0.0); WIDTH];
                for part in 0..WIDTH {
                    moving[part] =
                        V::load(self.moving.add(k * product.moving_stride + part * V::LANES));
                }
                for row in 0..ROWS {
                    let weight = V::splat(*self.weights.add(k * WEIGHT_STRIDE + row));
                    for part in 0..WIDTH {
                        sums[row][part] = sums[row][part].add_product(weight, moving[part]);
                    }
                }
            }
            sums
        }
    }
}

#[inline(always)]
unsafe fn add<V: Vector, const ROWS: usize, const WIDTH: usize>(
    mut sums: [[V; WIDTH]; ROWS],
    others: &[[V; WIDTH]; ROWS],
) -> [[V; WIDTH]; ROWS] {
    for (sum, &other) in sums
        .as_flattened_mut()
        .iter_mut()
        .zip(others.as_flattened())
    {
        // SAFETY: the caller's processor has `V`.
        *sum = unsafe { sum.add(other) };
    }
    sums
}
