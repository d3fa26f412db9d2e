//! Sums of products that pass fp32's range on the way.
//!
//! The Tensor Engine keeps 24 significant bits of a partial sum, but more exponent than fp32 has:
//! on Trainium3, 2^128 - 2^128 + 1 is 1. The kernels sum in fp32, and hand over each sum that did
//! not come out finite.

use super::task::Task;
use super::{ARRAY, RUN};

impl Task<'_> {
    /// Works out again those of a row's `sums` that overflowed. They start at the wide operand's
    /// column `first`.
    #[cold]
    #[inline(never)]
    pub(super) fn mend(&self, row: usize, first: usize, sums: &mut [f32]) {
        if !*self.can_overflow.get_or_init(|| self.is_large()) {
            return;
        }
        let depth = self.wide.depth();
        let [mut narrow, mut wide] = [[0.0; ARRAY]; 2];
        self.narrow.read_column(self.simd, row, &mut narrow);
        for (column, sum) in (first..).zip(sums).filter(|(_, sum)| !sum.is_finite()) {
            self.wide.read_column(self.simd, column, &mut wide);
            let [a, b, c, d] = [0, 1, 2, 3].map(|run| {
                (run * RUN..depth.min((run + 1) * RUN))
                    .map(|k| f64::from(narrow[k]) * f64::from(wide[k]))
                    .fold(0.0, add)
            });
            *sum = add(add(a, b), add(c, d)) as f32;
        }
    }

    fn is_large(&self) -> bool {
        let stretches = self.stretches.iter();
        let wide = stretches
            .map(|each| self.wide.columns(each.moving..each.moving + each.len))
            .map(|columns| columns.largest(self.simd))
            .fold(0.0, f32::max);
        let product = f64::from(self.narrow.largest(self.simd)) * f64::from(wide);
        // The factor of two is more than all the roundings can add.
        2.0 * product * self.wide.depth() as f64 > f32::MAX.into()
    }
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
