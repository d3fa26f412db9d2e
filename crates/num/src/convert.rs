//! Conversions between elements in memory and lanes. The loops are branch-free so that they
//! vectorise.

use crate::Element;

use crate::simd::{Saturating, Simd, Stored};

#[inline(always)]
fn read<const N: usize, T>(bytes: &[u8], out: &mut [T], convert: impl Fn([u8; N]) -> T) {
    for (out, &bytes) in out.iter_mut().zip(bytes.as_chunks().0) {
        *out = convert(bytes);
    }
}

#[inline(always)]
fn write<const N: usize, T: Copy>(values: &[T], bytes: &mut [u8], convert: impl Fn(T) -> [u8; N]) {
    for (bytes, &value) in bytes.as_chunks_mut().0.iter_mut().zip(values) {
        *bytes = convert(value);
    }
}

/// Expands to `$integer` for each integer element, with `$type` as its Rust type, and to `$arms`
/// for the rest.
macro_rules! by_element {
    ($element:expr, $type:ident => $integer:expr, $($arms:tt)*) => {
        match $element {
            Element::I8 => { type $type = i8; $integer }
            Element::U8 => { type $type = u8; $integer }
            Element::I16 => { type $type = i16; $integer }
            Element::U16 => { type $type = u16; $integer }
            Element::I32 => { type $type = i32; $integer }
            Element::U32 => { type $type = u32; $integer }
            Element::I64 => { type $type = i64; $integer }
            Element::U64 => { type $type = u64; $integer }
            $($arms)*
        }
    };
}

/// The bits of `value`, with every NaN the same.
#[inline(always)]
pub(crate) fn canonical_bits(value: f32) -> u32 {
    if value.is_nan() {
        0x7fc0_0000
    } else {
        value.to_bits()
    }
}

/// Rounds to nearest even and clears the low `dropped` bits.
#[inline(always)]
fn round_bits(bits: u32, dropped: u32) -> u32 {
    (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped
}

#[inline(always)]
fn from_f16(half: u16) -> f32 {
    let sign = u32::from(half & 0x8000) << 16;
    let magnitude = u32::from(half & 0x7fff);
    let bits = match magnitude {
        0..0x400 => (magnitude as f32 / (1 << 24) as f32).to_bits(),
        0x400..0x7c00 => (magnitude << 13) + (112 << 23),
        _ => magnitude << 13 | 0x7f80_0000,
    };
    f32::from_bits(sign | bits)
}

#[inline(always)]
fn to_f16(value: f32) -> u16 {
    let bits = value.abs().to_bits();
    let magnitude = if bits < 113 << 23 {
        // Adding a half rounds at fp16's subnormal spacing and leaves the count in the low bits.
        (value.abs() + 0.5).to_bits() - 0.5f32.to_bits()
    } else {
        ((round_bits(bits, 13) - (112 << 23)) >> 13).min(0x7c00)
    };
    if value.is_nan() {
        0x7e00
    } else {
        (magnitude | value.to_bits() >> 16 & 0x8000) as u16
    }
}

#[inline(always)]
fn from_bf16(half: u16) -> f32 {
    f32::from_bits(u32::from(half) << 16)
}

#[inline(always)]
fn to_bf16(value: f32) -> u16 {
    (round_bits(canonical_bits(value), 16) >> 16) as u16
}

/// The bits of a bf16.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(crate) struct Bf16(u16);

impl Stored<f32> for Bf16 {
    #[inline(always)]
    fn to_lane(self) -> f32 {
        from_bf16(self.0)
    }

    #[inline(always)]
    fn from_lane(lane: f32) -> Bf16 {
        Bf16(to_bf16(lane))
    }
}

impl Stored<f32> for f32 {
    #[inline(always)]
    fn to_lane(self) -> f32 {
        self
    }

    #[inline(always)]
    fn from_lane(lane: f32) -> f32 {
        f32::from_bits(canonical_bits(lane))
    }
}

#[inline(always)]
pub(crate) fn widen_floats(simd: Simd, element: Element, bytes: &[u8], out: &mut [f32]) {
    by_element! { element, T => read(bytes, out, |b| T::from_le_bytes(b) as f32),
        Element::Fp8(form) => {
            read(bytes, out, move |[byte]| from_bf16(form.to_bf16(byte)))
        }
        Element::Bf16 => read(bytes, out, |b| from_bf16(u16::from_le_bytes(b))),
        Element::F16 => {
            let done = simd.widen_f16(bytes, out);
            read(&bytes[2 * done..], &mut out[done..], |b| from_f16(u16::from_le_bytes(b)));
        }
        Element::F32 | Element::F32R => read(bytes, out, f32::from_le_bytes),
    }
}

/// Rounds to nearest even. Integers saturate, and NaN becomes 0.
#[inline(always)]
pub(crate) fn narrow_floats(simd: Simd, element: Element, values: &[f32], bytes: &mut [u8]) {
    by_element! { element, T => write(values, bytes, |x| T::nearest(x).to_le_bytes()),
        Element::Fp8(form) => {
            let encode = form.encoder();
            write(values, bytes, |x| [encode(f32::from_bits(canonical_bits(x)))])
        }
        Element::Bf16 => write(values, bytes, |x| to_bf16(x).to_le_bytes()),
        Element::F16 => {
            let done = simd.narrow_f16(values, bytes);
            write(&values[done..], &mut bytes[2 * done..], |x| to_f16(x).to_le_bytes());
        }
        Element::F32 => write(values, bytes, |x| canonical_bits(x).to_le_bytes()),
        Element::F32R => write(values, bytes, |x| round_bits(canonical_bits(x), 12).to_le_bytes()),
    }
}

/// Extends by the element's sign. A float gives its bits.
#[inline(always)]
#[allow(clippy::unnecessary_cast, reason = "one of the types is i64 itself")]
pub(crate) fn widen_integers<L>(
    element: Element,
    bytes: &[u8],
    out: &mut [L],
    to_lane: impl Fn(i64) -> L,
) {
    by_element! { if element.is_float() { element.raw() } else { element },
        T => read(bytes, out, |b| to_lane(T::from_le_bytes(b) as i64)),
        _ => unreachable!("raw elements are integers"),
    }
}

/// Keeps the low bits.
#[inline(always)]
#[allow(clippy::unnecessary_cast, reason = "one of the types is i64 itself")]
pub(crate) fn narrow_integers<L: Copy + Into<i64>>(
    element: Element,
    values: &[L],
    bytes: &mut [u8],
) {
    by_element! { element.raw(), T => write(values, bytes, |x| (x.into() as T).to_le_bytes()),
        _ => unreachable!("raw elements are integers"),
    }
}
