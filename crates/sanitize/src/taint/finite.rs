//! A quick look for NaNs and infinities.

use opentrn_num::Element;
use opentrn_num::simd::Simd;

/// Shorter runs are not worth a change of instruction set. The number is a guess.
const SHORT: usize = 32;

#[inline]
pub fn is_finite(simd: Simd, element: Element, bytes: &[u8]) -> bool {
    match bytes.len() {
        ..SHORT => scan(element, bytes),
        _ => simd.run(
            #[inline(always)]
            || scan(element, bytes),
        ),
    }
}

/// Adding one to an exponent carries into the sign's place only if all its bits are set.
#[inline(always)]
fn scan(element: Element, bytes: &[u8]) -> bool {
    match element {
        Element::F32 | Element::F32R => {
            let words = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&word| u32::from_le_bytes(word));
            words.fold(0, |carries, word| {
                carries | ((word & 0x7f80_0000) + 0x80_0000)
            }) >> 31
                == 0
        }
        Element::Bf16 => halves(bytes, 0x7f80, 0x80),
        Element::F16 => halves(bytes, 0x7c00, 0x400),
        Element::Fp8(format) => format
            .decode(bytes.iter().fold(0, |most, byte| most.max(byte & 0x7f)))
            .is_finite(),
        _ => true,
    }
}

#[inline(always)]
fn halves(bytes: &[u8], exponent: u16, one: u16) -> bool {
    let words = bytes
        .as_chunks()
        .0
        .iter()
        .map(|&word| u16::from_le_bytes(word));
    words.fold(0, |carries, word| carries | ((word & exponent) + one)) >> 15 == 0
}
