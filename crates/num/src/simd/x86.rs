//! AVX2 and AVX-512.

use std::arch::x86_64::*;

use super::matmul::{Product, Vector, multiply, vector};
use crate::activation::{Function, Reflection};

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

/// [`Function::apply`], for whole vectors.
#[target_feature(enable = "avx2")]
pub(super) fn look_up(function: &Function, values: &mut [f32]) -> usize {
    const BLOCK: usize = 256;
    let done = values.len() / 8 * 8;
    let mut indices = [0u32; BLOCK];
    // Two passes, so that the loads of buckets do not wait for the stores of their indices.
    for block in values[..done].chunks_mut(BLOCK) {
        for (vector, indices) in block
            .as_chunks()
            .0
            .iter()
            .zip(indices.as_chunks_mut::<8>().0)
        {
            *indices = bytemuck::cast(bucket_indices(
                function,
                bytemuck::cast::<[f32; 8], _>(*vector),
            ));
        }
        for (vector, indices) in block
            .as_chunks_mut::<8>()
            .0
            .iter_mut()
            .zip(indices.as_chunks().0)
        {
            // SAFETY: `bucket_indices` keeps each index below the number of buckets.
            *vector =
                bytemuck::cast(unsafe { evaluate(function, bytemuck::cast(*vector), indices) });
        }
    }
    done
}

#[inline]
#[target_feature(enable = "avx2")]
fn splat(bits: u32) -> __m256 {
    _mm256_set1_ps(f32::from_bits(bits))
}

#[inline]
#[target_feature(enable = "avx2")]
fn fold(function: &Function, x: __m256) -> __m256 {
    let Reflection { keep, force, .. } = function.reflection();
    _mm256_or_ps(_mm256_and_ps(x, splat(keep)), splat(force))
}

#[inline]
#[target_feature(enable = "avx2")]
fn bucket_indices(function: &Function, x: __m256) -> __m256i {
    let folded = fold(function, x);
    let bits = _mm256_castps_si256(folded);
    let masked = |value, mask: u32| _mm256_and_si256(value, _mm256_set1_epi32(mask as i32));
    // SAFETY: nine bits index 512 octaves of four bytes each.
    let octaves = unsafe {
        _mm256_i32gather_epi32::<4>(
            function.octaves.as_ptr().cast(),
            _mm256_srli_epi32::<23>(bits),
        )
    };
    let within = _mm256_srlv_epi32(masked(bits, 0x7f_ffff), _mm256_srli_epi32::<16>(octaves));
    let by_sign = |positive, negative| {
        _mm256_castps_si256(_mm256_blendv_ps(splat(positive), splat(negative), folded))
    };
    let [positive, negative] = function
        .large
        .map(|(from, bucket)| (from.min(i32::MAX as u32), bucket));
    let ordinary = _mm256_cmpgt_epi32(
        by_sign(positive.0, negative.0),
        masked(bits, i32::MAX as u32),
    );
    let index = _mm256_add_epi32(masked(octaves, 0xffff), within);
    let index = _mm256_blendv_epi8(by_sign(positive.1, negative.1), index, ordinary);
    let last = function
        .buckets
        .len()
        .checked_sub(1)
        .expect("a function has buckets");
    _mm256_min_epu32(index, _mm256_set1_epi32(last.min(i32::MAX as usize) as i32))
}

/// # Safety
/// Each index is below the number of buckets.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn evaluate(function: &Function, x: __m256, indices: &[u32; 8]) -> __m256 {
    // SAFETY: the caller's promise.
    let bucket = |lane: usize| unsafe { function.buckets.get_unchecked(indices[lane] as usize) };
    let pair = |lane: usize| {
        _mm256_setr_m128(
            bytemuck::cast(bucket(lane).d),
            bytemuck::cast(bucket(lane + 4).d),
        )
    };
    let a = pair(0);
    let b = pair(1);
    let c = pair(2);
    let d = pair(3);
    let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
    let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
    let x0: [f32; 8] = std::array::from_fn(|lane| bucket(lane).x0);

    let folded = fold(function, x);
    let t = _mm256_sub_ps(folded, bytemuck::cast(x0));
    let horner = |y, coefficient| _mm256_add_ps(_mm256_mul_ps(y, t), coefficient);
    let y = horner(
        _mm256_shuffle_ps::<0xee>(high[0], high[1]),
        _mm256_shuffle_ps::<0x44>(high[0], high[1]),
    );
    let y = horner(
        horner(y, _mm256_shuffle_ps::<0xee>(low[0], low[1])),
        _mm256_shuffle_ps::<0x44>(low[0], low[1]),
    );

    let Reflection { flip, offset, .. } = function.reflection();
    let reflected = _mm256_add_ps(_mm256_xor_ps(y, splat(flip)), _mm256_set1_ps(offset));
    let y = _mm256_blendv_ps(y, reflected, _mm256_xor_ps(x, folded));
    let at = |y, point: f32, value: f32| {
        _mm256_blendv_ps(
            y,
            _mm256_set1_ps(value),
            _mm256_cmp_ps::<_CMP_EQ_OQ>(x, _mm256_set1_ps(point)),
        )
    };
    let y = at(y, 0.0, function.at_zero);
    let y = at(
        at(y, f32::INFINITY, function.at_infinity[0]),
        f32::NEG_INFINITY,
        function.at_infinity[1],
    );
    _mm256_blendv_ps(
        y,
        _mm256_set1_ps(function.at_nan),
        _mm256_cmp_ps::<_CMP_UNORD_Q>(x, x),
    )
}
