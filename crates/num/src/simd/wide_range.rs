//! Sums of products that pass fp32's range on the way.
//!
//! The tensor engine keeps 24 significant bits of a partial sum, but more exponent than fp32 has:
//! on Trainium3, 2^128 - 2^128 + 1 is 1. The fast kernel sums in fp32, and hands over each sum that
//! did not come out finite.

use super::matmul::{Product, RUN, WEIGHT_STRIDE};

/// Works out again those sums of one product that overflowed.
#[derive(Default)]
pub(super) struct WideRange {
    /// Whether the operands are large enough for that. If not, the infinities and NaNs are their
    /// own.
    can_overflow: Option<bool>,
}

impl WideRange {
    /// `sums` holds rows of `width`, and starts at the product's `first_row` and `first_column`.
    #[cold]
    #[inline(never)]
    pub fn mend(
        &mut self,
        product: &Product,
        [first_row, first_column]: [usize; 2],
        sums: &mut [f32],
        width: usize,
    ) {
        if !*self
            .can_overflow
            .get_or_insert_with(|| can_overflow(product))
        {
            return;
        }
        for (row, sums) in (first_row..).zip(sums.chunks_mut(width)) {
            for (column, sum) in (first_column..product.columns)
                .zip(sums)
                .filter(|(_, sum)| !sum.is_finite())
            {
                *sum = wide_sum(product, row, column);
            }
        }
    }
}

fn can_overflow(product: &Product) -> bool {
    let largest_finite = |values: &[f32], stride: usize, width: usize| {
        let rows = values.chunks(stride).take(product.depth);
        let magnitude = |value: &f32| {
            if value.is_finite() {
                value.abs().to_bits()
            } else {
                0
            }
        };
        let bits = rows
            .map(|row| row[..width].iter().map(magnitude).fold(0, u32::max))
            .fold(0, u32::max);
        f64::from(f32::from_bits(bits))
    };
    let weight = largest_finite(product.weights, WEIGHT_STRIDE, product.rows);
    let moving = largest_finite(product.moving, product.moving_stride, product.columns);
    // The factor of two is more than all the roundings can add.
    2.0 * weight * moving * product.depth as f64 > f32::MAX.into()
}

fn wide_sum(product: &Product, row: usize, column: usize) -> f32 {
    let term = |k: usize| {
        f64::from(product.weights[k * WEIGHT_STRIDE + row])
            * f64::from(product.moving[k * product.moving_stride + column])
    };
    let [a, b, c, d] = [0, 1, 2, 3].map(|run| {
        (run * RUN..product.depth.min((run + 1) * RUN))
            .map(term)
            .fold(0.0, add)
    });
    add(add(a, b), add(c, d)) as f32
}

/// The sum, rounded once to fp32's significant bits, ties to even.
fn add(a: f64, b: f64) -> f64 {
    const DROPPED: u32 = f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS;
    let sum = a + b;
    if !sum.is_finite() {
        return sum;
    }
    // Knuth's two-sum gives what f64's own rounding lost, which decides what would otherwise look
    // like a tie.
    let from_b = sum - a;
    let lost = (a - (sum - from_b)) + (b - from_b);
    let tie_goes_up = if lost == 0.0 {
        sum.to_bits() >> DROPPED & 1 == 1
    } else {
        (lost > 0.0) == (sum > 0.0)
    };
    f64::from_bits(
        (sum.to_bits() + (1 << (DROPPED - 1)) - 1 + u64::from(tie_goes_up)) >> DROPPED << DROPPED,
    )
}
