//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;

use super::matmul::vector;

vector! { float32x4_t, 4,
    splat(value: f32) -> Self = vdupq_n_f32(value);
    load(from: *const f32) -> Self = vld1q_f32(from);
    store(self, to: *mut f32) = vst1q_f32(to, self);
    add(self, other: Self) -> Self = vaddq_f32(self, other);
    add_product(self, a: Self, b: Self) -> Self = vfmaq_f32(self, a, b);
    canonical(self) -> Self =
        vbslq_f32(vceqq_f32(self, self), self, vdupq_n_f32(f32::from_bits(0x7fc0_0000)));
    has_nan(self) -> bool = vminvq_u32(vceqq_f32(self, self)) == 0;
    first_lanes(self, count: usize, other: Self) -> Self =
        vbslq_f32(vcltq_u32(vld1q_u32([0, 1, 2, 3].as_ptr()), vdupq_n_u32(count as u32)),
            self, other);
}
