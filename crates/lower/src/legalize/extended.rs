//! Logarithms and powers in about 28 bits, so that one rounding gives the result exactly wherever
//! f32 holds it.
//!
//! The Vector Engine has no fused multiply-add, but the product of two floats of 12 bits is exact.
//! A number is held as such a head and a small tail, whose own roundings are too small to matter.

use std::f64::consts::{LN_2, SQRT_2};

use opentrn_hlo::ArrayValue;
use opentrn_hlo::ElementType::*;

use super::functions::polynomial;
use super::value::V;

/// Keeps the first 12 of an f32's 24 bits.
const HEAD: u32 = 0xffff_f000;
/// Adding this rounds a smaller f32 of either sign to a whole number.
const ROUNDER: f64 = 12_582_912.0;
/// Any power of two beyond this is 0 or infinite in f32, and half of it is within the range.
const FAR: f64 = 200.0;

#[derive(Clone, Copy)]
pub struct Split<'a> {
    pub head: V<'a>,
    pub tail: V<'a>,
}

impl<'a> Split<'a> {
    pub fn of(x: V<'a>) -> Self {
        Self {
            head: head(x),
            tail: x - head(x),
        }
    }

    pub fn constant(like: V<'a>, value: f64) -> Self {
        let head = f64::from(f32::from_bits((value as f32).to_bits() & HEAD));
        Self {
            head: like.fill(head),
            tail: like.fill(value - head),
        }
    }

    /// The sum of an exact term and a smaller one.
    fn sum((lead, rest): (V<'a>, V<'a>)) -> Self {
        Self {
            head: head(lead + rest),
            tail: lead - head(lead + rest) + rest,
        }
    }

    pub fn weighted_sum(terms: [V<'a>; 2], weights: [V<'a>; 2]) -> Self {
        let [(a, a_rest), (b, b_rest)] =
            [0, 1].map(|n| Self::of(terms[n]).times(Self::of(weights[n])));
        Self::sum((a + b, error_of_sum(a, b) + a_rest + b_rest))
    }

    /// The product, as an exact term and a smaller one.
    fn times(self, other: Self) -> (V<'a>, V<'a>) {
        (
            self.head * other.head,
            self.head * other.tail + self.tail * other.rounded(),
        )
    }

    fn rounded(self) -> V<'a> {
        self.head + self.tail
    }

    pub fn rounded_product(self, other: Self) -> V<'a> {
        let (lead, rest) = self.times(other);
        lead + rest
    }

    pub fn rounded_quotient(self, other: Self) -> V<'a> {
        let inverse = other.head.fill(1).core_divide(other.rounded());
        let estimate = head(self.rounded() * inverse);
        estimate + (self.head - estimate * other.head + self.tail - estimate * other.tail) * inverse
    }
}

/// What rounding takes from `a + b`, whichever is larger. This is Knuth's sum of two.
pub fn error_of_sum<'a>(a: V<'a>, b: V<'a>) -> V<'a> {
    let b_rounded = a + b - a;
    a - (a + b - b_rounded) + (b - b_rounded)
}

fn head(x: V) -> V {
    (x.bits() & HEAD).bitcast(F32)
}

/// Where [`log2`] holds.
pub fn has_logarithm(x: V) -> V {
    x.gt(0) & x.lt(f64::INFINITY)
}

pub fn log2(x: V) -> Split {
    // x = m 2^e, with m within a factor of sqrt(2) of 1.
    let is_subnormal = x.lt(f64::from(f32::MIN_POSITIVE));
    let bits = (x * is_subnormal.factor(24)).bits();
    let mantissa = ((bits & 0x7f_ffff) | 1f32.to_bits()).bitcast(F32);
    let is_high = mantissa.gt(SQRT_2);
    let m = mantissa.replace(is_high, mantissa * 0.5);
    let e = (bits >> 23).f32() - 127 + is_high.f32() - is_subnormal.f32() * 24;

    // ln(m) / 2 = s + s^3 / 3 + s^5 / 5 + ..., for s = (m - 1) / (m + 1).
    let inverse = x.fill(1) / (m + 1);
    let s_head = head((m - 1) * inverse);
    let m_parts = Split::of(m);
    let s_tail = (m - 1 - s_head - s_head * m_parts.head - s_head * m_parts.tail) * inverse;
    let s = s_head + s_tail;
    let series = polynomial(s * s, (1..=5).map(|n| f64::from(2 * n + 1).recip())) * (s * s) * s;
    let (lead, rest) = Split {
        head: s_head,
        tail: s_tail + series,
    }
    .times(Split::constant(x, 2.0 / LN_2));

    let head = head(e + (lead + rest));
    Split {
        head,
        tail: e - head + lead + rest,
    }
}

/// x^y for an x that is not negative. `otherwise` is for 0, infinity, NaN and results far out of
/// range.
pub fn power<'a>(x: V<'a>, y: Split<'a>, otherwise: V<'a>) -> V<'a> {
    let (lead, rest) = log2(x).times(y);
    let whole = nearest_exponent(lead + rest);
    let fraction = Split::sum((lead - whole, rest));
    let z = Split::sum(fraction.times(Split::constant(x, LN_2)));

    // e^z = 1 + z + z^2 / 2 + z^3 (1 / 3! + z / 4! + ...)
    let factorials = (3..=8).map(|n| (1..=n).map(f64::from).product::<f64>().recip());
    let series = polynomial(z.rounded(), factorials) * z.rounded() * (z.rounded() * z.rounded());
    let small = z.tail + z.tail * (z.head + z.tail * 0.5) + series;
    let first = z.head + 1;
    let mantissa = first + (z.head - (first - 1) + small + z.head * z.head * 0.5);
    otherwise.replace(
        has_logarithm(x) & (lead + rest).abs().lt(FAR),
        scaled(mantissa, whole),
    )
}

/// 2^y, which is exact for a whole y.
pub fn exp2(y: V) -> V {
    let whole = nearest_exponent(y);
    scaled(((y - whole) * LN_2).exp(), whole)
}

/// The nearest whole number, up to [`FAR`].
pub fn nearest_exponent(y: V) -> V {
    y.max(-FAR).min(FAR) + ROUNDER - ROUNDER
}

/// x 2^n, for a whole n up to [`FAR`]. Only the second of the two products can round.
fn scaled<'a>(x: V<'a>, n: V<'a>) -> V<'a> {
    // The sum leaves the biased exponent in the low bits.
    let power_of_two = |n: V<'a>| ((n + (ROUNDER + 127.0)).bits() << 23).bitcast(F32);
    let half = n * 0.5 + ROUNDER - ROUNDER;
    x * power_of_two(half) * power_of_two(n - half)
}
