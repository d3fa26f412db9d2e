//! AVX2 and AVX-512.

use std::arch::x86_64::*;

use super::matmul::{Product, Vector, multiply, vector};

pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

pub(super) fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
pub(super) fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}

const NAN: f32 = f32::from_bits(0x7fc0_0000);

vector! { __m256, 8,
    splat(value: f32) -> Self = _mm256_set1_ps(value);
    load(from: *const f32) -> Self = _mm256_loadu_ps(from);
    store(self, to: *mut f32) = _mm256_storeu_ps(to, self);
    add(self, other: Self) -> Self = _mm256_add_ps(self, other);
    add_product(self, a: Self, b: Self) -> Self = _mm256_fmadd_ps(a, b, self);
    canonical(self) -> Self =
        _mm256_blendv_ps(self, _mm256_set1_ps(NAN), _mm256_cmp_ps::<_CMP_UNORD_Q>(self, self));
    has_nan(self) -> bool = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(self, self)) != 0;
    first_lanes(self, count: usize, other: Self) -> Self = {
        let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        let live = _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lanes);
        _mm256_blendv_ps(other, self, _mm256_castsi256_ps(live))
    };
}

vector! { __m512, 16,
    splat(value: f32) -> Self = _mm512_set1_ps(value);
    load(from: *const f32) -> Self = _mm512_loadu_ps(from);
    store(self, to: *mut f32) = _mm512_storeu_ps(to, self);
    add(self, other: Self) -> Self = _mm512_add_ps(self, other);
    add_product(self, a: Self, b: Self) -> Self = _mm512_fmadd_ps(a, b, self);
    canonical(self) -> Self =
        _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self, self),
            self, _mm512_set1_ps(NAN));
    has_nan(self) -> bool = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self, self) != 0;
    first_lanes(self, count: usize, other: Self) -> Self =
        _mm512_mask_blend_ps(((1u32 << count) - 1) as u16, other, self);
}

/// # Safety
/// `product` passed its check.
#[target_feature(enable = "avx2,fma")]
pub(super) unsafe fn matmul_avx2(product: Product) {
    // SAFETY: the caller's promise.
    unsafe { multiply::<__m256, 2>(product) }
}

/// # Safety
/// `product` passed its check.
#[target_feature(enable = "avx512f")]
pub(super) unsafe fn matmul_avx512(product: Product) {
    // SAFETY: the caller's promise.
    unsafe { multiply::<__m512, 2>(product) }
}

/// Does every value, if there are eight or more: the last step overlaps the one before.
#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(super) fn widen_f16(bytes: &[u8], out: &mut [f32]) -> usize {
    let count = out.len().min(bytes.len() / 2);
    let Some(last) = count.checked_sub(8) else {
        return 0;
    };
    // SAFETY: `at + 8` is at most `count`.
    let mut step = |at: usize| unsafe {
        _mm256_cvtph_ps(_mm_loadu_si128(bytes.as_ptr().add(2 * at).cast()))
            .store(out.as_mut_ptr().add(at));
    };
    (0..count / 8).for_each(|n| step(8 * n));
    step(last);
    count
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
pub(super) fn narrow_f16(values: &[f32], bytes: &mut [u8]) -> usize {
    let count = values.len().min(bytes.len() / 2);
    let Some(last) = count.checked_sub(8) else {
        return 0;
    };
    // SAFETY: `at + 8` is at most `count`.
    let mut step = |at: usize| unsafe {
        let halves = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(
            __m256::load(values.as_ptr().add(at)).canonical(),
        );
        _mm_storeu_si128(bytes.as_mut_ptr().add(2 * at).cast(), halves);
    };
    (0..count / 8).for_each(|n| step(8 * n));
    step(last);
    count
}
