//! The 8-bit floating-point formats.

use std::hint::select_unpredictable;

use crate::{DType, FloatFormat};

/// One 8-bit format. The names are those of ml_dtypes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fp8 {
    /// Largest finite value 15.5.
    E3M4,
    /// Largest finite value 240, with infinities: the chips' E4M3.
    E4M3,
    /// Largest finite value 448, without infinities.
    E4M3Fn,
    /// Largest finite value 57,344.
    E5M2,
}

/// Looks `$fact` up in a table that is made at compile time, so that it costs a loop nothing.
macro_rules! tabulated {
    ($form:expr, $format:ident => $fact:expr) => {{
        const FACTS: [u32; 4] = {
            let mut facts = [0; 4];
            let mut n = 0;
            while n < facts.len() {
                let $format = Fp8::ALL[n].format();
                facts[n] = $fact;
                n += 1;
            }
            facts
        };
        FACTS[$form as usize]
    }};
}

impl Fp8 {
    pub const ALL: [Fp8; 4] = [Fp8::E3M4, Fp8::E4M3, Fp8::E4M3Fn, Fp8::E5M2];

    #[inline]
    pub const fn dtype(self) -> DType {
        match self {
            Fp8::E3M4 => DType::F8E3M4,
            Fp8::E4M3 => DType::F8E4M3,
            Fp8::E4M3Fn => DType::F8E4M3Fn,
            Fp8::E5M2 => DType::F8E5M2,
        }
    }

    pub const fn format(self) -> FloatFormat {
        self.dtype().float_format().expect("each is a float")
    }

    #[inline]
    const fn mantissa_bits(self) -> u32 {
        tabulated!(self, format => format.mantissa_bits)
    }

    #[inline]
    const fn bias(self) -> u32 {
        tabulated!(self, format => format.bias() as u32)
    }

    /// The first magnitude that is not finite: infinity, or NaN where there is none.
    #[inline]
    const fn overflow(self) -> u32 {
        tabulated!(self, format => format.largest_bits() as u32 + 1)
    }

    #[inline]
    const fn nan(self) -> u32 {
        self.overflow() | 1 << (self.mantissa_bits() - 1)
    }

    /// Exact.
    pub const fn decode(self, byte: u8) -> f32 {
        let width = self.mantissa_bits();
        let magnitude = byte as u32 & 0x7f;
        let value = if magnitude > self.overflow() || magnitude == self.nan() {
            f32::NAN
        } else if magnitude == self.overflow() {
            f32::INFINITY
        } else if magnitude >> width == 0 {
            magnitude as f32 / (1u32 << (self.bias() - 1 + width)) as f32
        } else {
            f32::from_bits((magnitude << (23 - width)) + ((127 - self.bias()) << 23))
        };
        f32::from_bits(value.to_bits() | (byte as u32 & 0x80) << 24)
    }

    /// The bits of the same value in bf16. A loop of this vectorises, in lanes of 16 bits.
    #[inline(always)]
    pub(crate) fn to_bf16(self, byte: u8) -> u16 {
        const MOST_MANTISSA_BITS: u32 = 4;
        let width = self.mantissa_bits();
        let magnitude = u16::from(byte & 0x7f);
        // The bits are linear in the magnitude among the normal values, and among the subnormal
        // ones of each octave. Each of those lines lies below the others in its own range.
        let mut bits = 0x7f80;
        for octave in 0..MOST_MANTISSA_BITS + 1 {
            let octave = octave.min(width);
            let start = (127 - self.bias() - width + octave) << 7;
            bits = u16::min(bits, (magnitude << (7 - octave)) + start as u16);
        }
        let overflow = self.overflow() as u16;
        let bits = if magnitude == 0 { 0 } else { bits };
        let bits = if magnitude == overflow { 0x7f80 } else { bits };
        let is_nan = (magnitude > overflow) | (magnitude == self.nan() as u16);
        u16::from(byte & 0x80) << 8 | if is_nan { 0x7fc0 } else { bits }
    }

    /// Rounds to nearest, ties to even. Overflow does not saturate.
    #[inline]
    pub fn encode(self, value: f32) -> u8 {
        self.encoder()(value)
    }

    /// [`Fp8::encode`] with no branch and no table, so that a loop of it vectorises.
    #[inline(always)]
    pub(crate) fn encoder(self) -> impl Fn(f32) -> u8 {
        let dropped = 23 - self.mantissa_bits();
        let smallest_normal = (128 - self.bias()) << 23;
        let rebias = (127 - self.bias()) << 23;
        // Adding it rounds at the subnormal spacing and leaves the count in the low bits.
        let magic = f32::from_bits(smallest_normal + (dropped << 23));
        let overflow = self.overflow();
        let nan = self.nan();
        #[inline(always)]
        move |value| {
            let bits = value.abs().to_bits();
            let subnormal = (value.abs() + magic)
                .to_bits()
                .wrapping_sub(magic.to_bits());
            let rounded = bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1);
            let normal = (rounded.wrapping_sub(rebias) >> dropped).min(overflow);
            let number = select_unpredictable(bits < smallest_normal, subnormal, normal);
            let magnitude = select_unpredictable(value.is_nan(), nan, number);
            (magnitude | value.to_bits() >> 24 & 0x80) as u8
        }
    }

    /// Gives the largest finite value to each of `encoded` whose finite source overflowed.
    pub fn saturate(self, sources: &[f32], encoded: &mut [u8]) {
        for (byte, source) in encoded.iter_mut().zip(sources) {
            *byte -= u8::from(source.is_finite() && u32::from(*byte & 0x7f) == self.overflow());
        }
    }
}
