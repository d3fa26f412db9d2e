//! Formats that no element type stands for: those of under eight bits, and the scales of
//! microscaling.

use super::rows::Block;
use crate::memory::Buffer;

/// Values lie from the low bits of the first byte on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packed {
    E2m1,
    E2m3,
    Int4,
    /// A power of two.
    E8m0,
}

impl Packed {
    pub fn bits(self) -> usize {
        match self {
            Packed::E2m1 | Packed::Int4 => 4,
            Packed::E2m3 => 6,
            Packed::E8m0 => 8,
        }
    }

    fn value(self, code: u32) -> f32 {
        match (self, code) {
            (Packed::Int4, _) => ((code as i32) << 28 >> 28) as f32,
            (Packed::E8m0, 0) => f32::MIN_POSITIVE / 2.0,
            (Packed::E8m0, 255) => f32::NAN,
            (Packed::E8m0, _) => f32::from_bits(code << 23),
            // A sign, two bits of exponent with a bias of 1, and the mantissa.
            (Packed::E2m1 | Packed::E2m3, _) => {
                let one = 1 << (self.bits() - 3);
                let exponent = code / one % 4;
                let mantissa = code % one;
                let steps = if exponent == 0 {
                    mantissa
                } else {
                    (one + mantissa) << (exponent - 1)
                };
                steps as f32 / one as f32 * if code / one >= 4 { -1.0 } else { 1.0 }
            }
        }
    }
}

impl Block<'_> {
    /// The input is bytes.
    pub fn unpack(&mut self, format: Packed, a: &mut Buffer, b: &mut Buffer) {
        let bytes = self.input::<i64>(0, self.compute.inputs[0].len(), a);
        let values = b.take::<f32>(self.rows.len() * self.compute.dst.len());
        let bits = format.bits();
        for (n, value) in values.iter_mut().enumerate() {
            let first = n * bits;
            let window = bytes[first / 8] | bytes[(first + bits - 1) / 8] << 8;
            *value = format.value(window as u32 >> (first % 8) & ((1 << bits) - 1));
        }
        self.store(values);
    }
}
