//! Stochastic rounding: a value goes to either neighbour, with a chance in proportion to how near
//! that one is.
//!
//! The random bits of an element are a hash of its position, so they do not depend on who rounds
//! it, or when.

use crate::simd::Simd;
use crate::{Element, Lane, split_mix};

/// Random bits for each position of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Noise {
    key: u64,
    first: u32,
}

impl Noise {
    /// The sequence that these numbers name. Any other list names an unrelated one.
    pub fn of(name: &[u64]) -> Noise {
        Noise {
            key: name
                .iter()
                .fold(0, |key, part| split_mix(&mut (key ^ part))),
            first: 0,
        }
    }

    /// The same sequence, from `count` positions on.
    pub fn after(self, count: usize) -> Noise {
        Noise {
            first: self.first.wrapping_add(count as u32),
            ..self
        }
    }

    /// Wellons's `lowbias32` hash, with half of the key before each of its multiplications.
    #[inline(always)]
    fn at(self, position: usize) -> u32 {
        let x = self.after(position).first.wrapping_add(self.key as u32);
        let x = (x ^ x >> 16).wrapping_mul(0x7feb_352d) ^ (self.key >> 32) as u32;
        let x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
        x ^ x >> 16
    }
}

/// The values of a float type that is narrower than fp32.
#[derive(Clone, Copy)]
struct Grid {
    /// The mantissa bits of an fp32 that it lacks.
    dropped: u32,
    /// Below this, its values are evenly spaced. Zero if it has fp32's exponents.
    least_normal: f32,
}

impl Grid {
    fn of(element: Element) -> Option<Grid> {
        let format = element
            .dtype()
            .float_format()
            .filter(|_| element.is_narrow_float())?;
        let least_normal = format.least_normal() as f32;
        Some(Grid {
            dropped: f32::MANTISSA_DIGITS - 1 - format.mantissa_bits,
            least_normal: if least_normal == f32::MIN_POSITIVE {
                0.0
            } else {
                least_normal
            },
        })
    }

    #[inline(always)]
    fn round(self, value: f32, random: u32) -> f32 {
        let magnitude = value.abs();
        let rounded = if magnitude < self.least_normal {
            let spacing = self.least_normal / (1 << (23 - self.dropped)) as f32;
            let steps = magnitude / spacing;
            let chance = (random >> 8) as f32 / (1 << 24) as f32;
            (steps.floor()
                + if chance < steps - steps.floor() {
                    1.0
                } else {
                    0.0
                })
                * spacing
        } else {
            f32::from_bits(
                (magnitude.to_bits() + (random >> (32 - self.dropped))) >> self.dropped
                    << self.dropped,
            )
        };
        if value.is_finite() {
            rounded.copysign(value)
        } else {
            value
        }
    }
}

/// Rounds stochastically to a narrow float, and as usual to any other element.
pub(crate) fn narrow_floats(
    simd: Simd,
    element: Element,
    noise: Noise,
    values: &[f32],
    bytes: &mut [u8],
) {
    const CHUNK: usize = 256;
    let Some(grid) = Grid::of(element) else {
        return f32::narrow(simd, element, values, bytes);
    };
    let mut rounded = [0.0; CHUNK];
    for (n, (values, bytes)) in values
        .chunks(CHUNK)
        .zip(bytes.chunks_mut(CHUNK * element.bytes()))
        .enumerate()
    {
        let noise = noise.after(n * CHUNK);
        simd.run(
            #[inline(always)]
            || {
                for (position, (rounded, &value)) in rounded.iter_mut().zip(values).enumerate() {
                    *rounded = grid.round(value, noise.at(position));
                }
            },
        );
        f32::narrow(simd, element, &rounded[..values.len()], bytes);
    }
}
