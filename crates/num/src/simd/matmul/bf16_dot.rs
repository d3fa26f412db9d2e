//! Runs of bf16 on a dot product of pairs, such as `vdpbf16ps`, which is twice as fast as fused
//! multiply-adds.
//!
//! The instruction is two of those in a row, the high half of a lane first, except that it takes
//! subnormal inputs and results as zero. So it is used only where none can arise. A normal bf16
//! with exponent `e` is a multiple of 2^(e - 7). If the operands' smallest exponents are `a` and
//! `b`, every product is a multiple of 2^(a + b - 14). A run starts from zero, and neither adding
//! nor rounding gives anything finer, so every partial sum is such a multiple too: zero or normal,
//! if a + b - 14 is at least -126. The runs and the output are added by ordinary additions.
//!
//! An odd last row is paired with zeros, which change only a sum of -0. Only an underflow gives
//! that.

use std::marker::PhantomData;

use super::tiles::Method;
use crate::simd::vector::{Vector, methods};

const MANTISSA_BITS: u32 = 7;
const BIAS: u32 = 127;
/// Of the two smallest exponents, as they are stored.
pub(super) const LEAST_EXPONENT_SUM: u32 = 2 * BIAS + 2 * MANTISSA_BITS - 126;

/// A vector whose lanes can hold two bf16 each.
///
/// # Safety
/// As for [`Vector`].
pub(super) trait Pairs: Vector {
    /// As [`Vector::apart`], with the dot product among the features.
    unsafe fn apart_with_dot<R>(work: impl FnOnce() -> R) -> R;
    /// The high half of each lane of `self`, over that of `low`. Their low halves are zero.
    unsafe fn over(self, low: Self) -> Self;
    /// `self + a.high * b.high + a.low * b.low`
    unsafe fn add_dot(self, a: Self, b: Self) -> Self;
    /// In each half, the smaller of `self` and the bits of a magnitude less one, which wrap.
    unsafe fn least_below(self, pairs: Self) -> Self;
}

pub(super) struct Dot<V>(PhantomData<V>);

impl<V: Pairs> Method for Dot<V> {
    type V = V;
    const ROWS_IN_CELL: usize = 2;

    #[inline(always)]
    unsafe fn apart<R>(work: impl FnOnce() -> R) -> R {
        // SAFETY: the trait's contract.
        unsafe { V::apart_with_dot(work) }
    }

    methods! {
        cells(first: V, second: V) -> V = first.over(second);
        step(sums: V, narrow: V, wide: V) -> V = sums.add_dot(narrow, wide);
        note(summary: V, cells: V) -> V = summary.least_below(cells);
        is_exact(summaries: [&[u16]; 2]) -> bool = {
            let [a, b] = summaries.map(smallest_exponent);
            a > 0 && b > 0 && a + b >= LEAST_EXPONENT_SUM
        };
    }
}

/// That of the values which are not zero, or more than any if there are none.
fn smallest_exponent(summary: &[u16]) -> u32 {
    let below = summary.iter().copied().fold(u16::MAX, u16::min);
    (u32::from(below) + 1) >> MANTISSA_BITS
}
