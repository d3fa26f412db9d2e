//! AVX2 and AVX-512.

use std::arch::x86_64::*;

use super::vector::Vector;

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
