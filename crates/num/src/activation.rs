//! Piecewise-cubic functions, as the activation engine evaluates them.

use std::sync::Arc;

use crate::simd::Simd;

/// `d[0] + d[1] t + d[2] t² + d[3] t³`, where `t = x - x0`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C, align(32))]
pub struct Bucket {
    pub d: [f32; 4],
    pub x0: f32,
}

impl Bucket {
    const IDENTITY: Bucket = Bucket {
        d: [0.0, 1.0, 0.0, 0.0],
        x0: 0.0,
    };

    #[inline(always)]
    fn at(&self, x: f32) -> f32 {
        let t = x - self.x0;
        ((self.d[3] * t + self.d[2]) * t + self.d[1]) * t + self.d[0]
    }
}

/// The buckets of one sign and exponent: the bucket is `first + (mantissa >> shift)`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Octave {
    pub first: u16,
    pub shift: u16,
}

/// Only one sign is stored, and the other is its reflection.
#[derive(Clone, Copy, Debug)]
pub struct Symmetry {
    pub stores_negative: bool,
    pub negates: bool,
    pub offset: f32,
}

#[derive(Clone, Debug)]
pub struct Function {
    /// Never empty. An index past the end takes the last.
    pub buckets: Arc<[Bucket]>,
    /// By the top nine bits of the argument.
    pub octaves: Box<[Octave; 512]>,
    /// For each sign, the magnitude bits from which one bucket serves, and that bucket.
    pub large: [(u32, u32); 2],
    pub symmetry: Option<Symmetry>,
    pub at_zero: f32,
    pub at_nan: f32,
    pub at_infinity: [f32; 2],
}

/// Replaces each `x` by `x * scale + bias`, as measured on Trainium2: rounded once, with a
/// subnormal product as zero.
///
/// A scale of 1 or -1 leaves a subnormal `x` as it is; the measurement did not cover that.
pub fn scale_and_bias(simd: Simd, values: &mut [f32], scale: f32, bias: f32) {
    let least_product = if scale.abs() == 1.0 {
        0.0
    } else {
        f32::MIN_POSITIVE
    };
    simd.run(
        #[inline(always)]
        || {
            for x in values {
                *x = if (*x * scale).abs() < least_product {
                    bias
                } else {
                    x.mul_add(scale, bias)
                };
            }
        },
    );
}

const SIGN: u32 = 1 << 31;

/// [`Symmetry`] as masks, so that applying it takes no branch.
#[derive(Clone, Copy)]
pub(crate) struct Reflection {
    /// The argument is `bits & keep | force`; the result is reflected where that changed the sign.
    pub keep: u32,
    pub force: u32,
    pub flip: u32,
    pub offset: f32,
}

impl Function {
    /// Replaces each value by the function's.
    pub fn apply(&self, simd: Simd, values: &mut [f32]) {
        simd.run(
            #[inline(always)]
            || {
                if self.is_identity() {
                    // Only -0 changes, to the +0 that the table gives.
                    values.iter_mut().for_each(|x| *x += 0.0);
                } else if self.large.iter().all(|&(from, _)| from <= 1) {
                    let [positive, negative] = self.large.map(|(_, bucket)| *self.bucket(bucket));
                    self.map(values, |x| {
                        if x.is_sign_negative() {
                            negative.at(x)
                        } else {
                            positive.at(x)
                        }
                    });
                } else {
                    let done = simd.look_up(self, values);
                    self.map(&mut values[done..], |x| {
                        self.bucket(self.index(x.to_bits())).at(x)
                    });
                }
            },
        );
    }

    fn is_identity(&self) -> bool {
        self.symmetry.is_none()
            && self
                .large
                .iter()
                .all(|&(from, bucket)| from <= 1 && *self.bucket(bucket) == Bucket::IDENTITY)
            && self.at_zero.to_bits() == 0
            && self.at_nan.is_nan()
            && self.at_infinity == [f32::INFINITY, f32::NEG_INFINITY]
    }

    #[inline(always)]
    fn bucket(&self, index: u32) -> &Bucket {
        &self.buckets[(index as usize).min(self.buckets.len() - 1)]
    }

    #[inline(always)]
    fn index(&self, bits: u32) -> u32 {
        let octave = self.octaves[bits as usize >> 23];
        let (from, large) = self.large[bits as usize >> 31];
        if bits & !SIGN >= from {
            large
        } else {
            u32::from(octave.first) + ((bits & 0x7f_ffff) >> octave.shift)
        }
    }

    pub(crate) fn reflection(&self) -> Reflection {
        let sign_if = |holds| if holds { SIGN } else { 0 };
        self.symmetry.map_or(
            Reflection {
                keep: !0,
                force: 0,
                flip: 0,
                offset: 0.0,
            },
            |symmetry| Reflection {
                keep: !SIGN,
                force: sign_if(symmetry.stores_negative),
                flip: sign_if(symmetry.negates),
                offset: symmetry.offset,
            },
        )
    }

    /// Wraps the function of the stored side in the reflection and the special values.
    #[inline(always)]
    fn map(&self, values: &mut [f32], stored: impl Fn(f32) -> f32) {
        let Reflection {
            keep,
            force,
            flip,
            offset,
        } = self.reflection();
        let Function {
            at_zero,
            at_nan,
            at_infinity: [at_positive, at_negative],
            ..
        } = *self;
        for value in values {
            let x = *value;
            let folded = value.to_bits() & keep | force;
            let y = stored(f32::from_bits(folded));
            let y = if folded == x.to_bits() {
                y
            } else {
                f32::from_bits(y.to_bits() ^ flip) + offset
            };
            let y = if x == 0.0 { at_zero } else { y };
            let y = if x == f32::INFINITY { at_positive } else { y };
            let y = if x == f32::NEG_INFINITY {
                at_negative
            } else {
                y
            };
            *value = if x.is_nan() { at_nan } else { y };
        }
    }
}
