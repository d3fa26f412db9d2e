//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;

use super::{Columns, Vector, methods};

/// Two registers, so that a tile's sums take 24 of the 32.
pub(in crate::simd) type Neon = [float32x4_t; 2];

const NAN: f32 = f32::from_bits(0x7fc0_0000);
const LANE_NUMBERS: [[u32; 4]; 2] = [[0, 1, 2, 3], [4, 5, 6, 7]];

/// Both registers, each from the expression with `$n` as its number.
macro_rules! both {
    ($n:ident => $register:expr) => {
        [
            {
                let $n = 0;
                $register
            },
            {
                let $n = 1;
                $register
            },
        ]
    };
}

/// Done twice, this transposes four words of four rows.
#[inline]
#[target_feature(enable = "neon")]
fn zipped([a, b, c, d]: [float32x4_t; 4]) -> [float32x4_t; 4] {
    [
        vzip1q_f32(a, c),
        vzip2q_f32(a, c),
        vzip1q_f32(b, d),
        vzip2q_f32(b, d),
    ]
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
        load_bf16(from: *const u8) -> Self = both!(n => vreinterpretq_f32_u32(
            vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(from.add(8 * n))))));
        load_f16(from: *const u8) -> Self =
            both!(n => vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from.add(8 * n)))));
        split_bf16(self) -> [Self; 2] = {
            let words = both!(n => vreinterpretq_u32_f32(self[n]));
            [
                both!(n => vreinterpretq_f32_u32(vshlq_n_u32::<16>(words[n]))),
                both!(n => vreinterpretq_f32_u32(vandq_u32(words[n], vdupq_n_u32(0xffff_0000)))),
            ]
        };
        store(self, to: *mut f32) = to.cast::<Self>().write_unaligned(self);
        add(self, other: Self) -> Self = both!(n => vaddq_f32(self[n], other[n]));
        add_product(self, a: Self, b: Self) -> Self = both!(n => vfmaq_f32(self[n], a[n], b[n]));
        canonical(self) -> Self =
            both!(n => vbslq_f32(vceqq_f32(self[n], self[n]), self[n], vdupq_n_f32(NAN)));
        has_nan(self) -> bool = vmaxvq_f32(vmaxq_f32(self[0], self[1])).is_nan();
        first_lanes(self, count: usize, other: Self) -> Self = both!(n => {
            let first = vcltq_u32(vld1q_u32(LANE_NUMBERS[n].as_ptr()), vdupq_n_u32(count as u32));
            vbslq_f32(first, self[n], other[n])
        });
    }
}

impl Columns for Neon {
    methods! {
        load_columns(from: *const u8, pitch: usize) -> [Self; 4] = {
            let row = |n: usize| vreinterpretq_f32_u8(vld1q_u8(from.add(n * pitch)));
            let [[a, b, c, d], [e, f, g, h]] = both!(n =>
                zipped(zipped([row(4 * n), row(4 * n + 1), row(4 * n + 2), row(4 * n + 3)])));
            [[a, e], [b, f], [c, g], [d, h]]
        };
    }
}
