//! The vector engine's exponential. The chip's table is not public, so this is the function itself,
//! within 2 ulp.

use std::f32::consts::LOG2_E;

/// The logarithm of 2 in two parts, of which the first has so few bits that its multiples are
/// exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// Adding this rounds to an integer, and leaves that in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
/// The Taylor coefficients from degree 7 down to 2. The next term is below 2^-27 for arguments up
/// to half of ln 2.
const TAYLOR: [f32; 6] = [
    1.0 / 5040.0,
    1.0 / 720.0,
    1.0 / 120.0,
    1.0 / 24.0,
    1.0 / 6.0,
    0.5,
];

/// Has no branch and no fused operation, so that it vectorises and gives the same bits on every
/// host.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Past these, every result is 0 or infinite.
    let x = x.clamp(-104.0, 89.0);
    let rounded = x * LOG2_E + ROUNDER;
    let doublings = rounded - ROUNDER;
    let rest = x - doublings * LN_2[0] - doublings * LN_2[1];
    let tail = TAYLOR
        .iter()
        .fold(0.0, |sum, coefficient| sum * rest + coefficient);
    // In two factors, since one power of two does not reach the subnormals or the last binade.
    let exponent = rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    (tail * rest * rest + rest + 1.0) * power(exponent >> 1) * power(exponent - (exponent >> 1))
}
