//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;
use std::array::from_fn;

use super::{Columns, Vector, methods};

/// Two registers, so that a tile's sums take 24 of the 32.
pub(in crate::simd) type Neon = [float32x4_t; 2];

const NAN: f32 = f32::from_bits(0x7fc0_0000);

/// # Safety
/// Four elements can be read.
#[inline(always)]
unsafe fn load_halves(from: *const u8) -> uint16x4_t {
    // SAFETY: the caller's promise.
    unsafe { vreinterpret_u16_u8(vld1_u8(from)) }
}

impl Vector for Neon {
    const LANES: usize = 8;

    #[inline(never)]
    unsafe fn apart<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        splat(value: f32) -> Self = [vdupq_n_f32(value); 2];
        load(from: *const f32) -> Self = from.cast::<Self>().read_unaligned();
        load_bf16(from: *const u8) -> Self =
            from_fn(|n| vreinterpretq_f32_u32(vshll_n_u16::<16>(load_halves(from.add(8 * n)))));
        load_f16(from: *const u8) -> Self =
            from_fn(|n| vcvt_f32_f16(vreinterpret_f16_u16(load_halves(from.add(8 * n)))));
        store(self, to: *mut f32) = to.cast::<Self>().write_unaligned(self);
        add(self, other: Self) -> Self = from_fn(|n| vaddq_f32(self[n], other[n]));
        add_product(self, a: Self, b: Self) -> Self = from_fn(|n| vfmaq_f32(self[n], a[n], b[n]));
        canonical(self) -> Self = self.map(|x| vbslq_f32(vceqq_f32(x, x), x, vdupq_n_f32(NAN)));
        has_nan(self) -> bool = self.iter().any(|&x| vminvq_u32(vceqq_f32(x, x)) == 0);
        first_lanes(self, count: usize, other: Self) -> Self = from_fn(|n| {
            let lanes = vld1q_u32([[0, 1, 2, 3], [4, 5, 6, 7]][n].as_ptr());
            vbslq_f32(vcltq_u32(lanes, vdupq_n_u32(count as u32)), self[n], other[n])
        });
    }
}

impl Columns for Neon {
    methods! {
        load_columns(from: *const u8, pitch: usize) -> [Self; 4] = {
            let zipped = |[a, b, c, d]: [float32x4_t; 4]| {
                [vzip1q_f32(a, c), vzip2q_f32(a, c), vzip1q_f32(b, d), vzip2q_f32(b, d)]
            };
            let row = |n: usize| vreinterpretq_f32_u8(vld1q_u8(from.add(n * pitch)));
            let [upper, lower] = [0, 4].map(|first| zipped(zipped(from_fn(|n| row(first + n)))));
            from_fn(|word| [upper[word], lower[word]])
        };
        split_bf16(self) -> [Self; 2] = {
            let words = self.map(|x| vreinterpretq_u32_f32(x));
            [
                words.map(|x| vreinterpretq_f32_u32(vshlq_n_u32::<16>(x))),
                words.map(|x| vreinterpretq_f32_u32(vandq_u32(x, vdupq_n_u32(0xffff_0000)))),
            ]
        };
    }
}
