//! Vectors of AVX2 and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Columns, Vector, methods};

const NAN: f32 = f32::from_bits(0x7fc0_0000);
/// For `vpshufb`: word `n` takes two zeros, and then half `n`.
const TO_HIGH_HALVES: [u32; 8] = [
    0x0100_8080,
    0x0302_8080,
    0x0504_8080,
    0x0706_8080,
    0x0908_8080,
    0x0b0a_8080,
    0x0d0c_8080,
    0x0f0e_8080,
];

#[inline]
#[target_feature(enable = "avx")]
fn settled(mut vector: __m256) -> __m256 {
    // SAFETY: it has no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) vector, options(nostack, preserves_flags)) };
    vector
}

impl Vector for __m256 {
    const LANES: usize = 8;

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn apart<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        splat(value: f32) -> Self = _mm256_set1_ps(value);
        load(from: *const f32) -> Self = _mm256_loadu_ps(from);
        load_bf16(from: *const u8) -> Self = {
            // One shuffle, where extending and shifting would be two operations.
            let both = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
            _mm256_castsi256_ps(_mm256_shuffle_epi8(both, bytemuck::cast(TO_HIGH_HALVES)))
        };
        load_f16(from: *const u8) -> Self = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        split_bf16(self) -> [Self; 2] = [
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(self))),
            _mm256_and_ps(self, _mm256_set1_ps(f32::from_bits(0xffff_0000))),
        ];
        store(self, to: *mut f32) = _mm256_storeu_ps(to, self);
        add(self, other: Self) -> Self = _mm256_add_ps(self, other);
        settled(self) -> Self = settled(self);
        add_product(self, a: Self, b: Self) -> Self = _mm256_fmadd_ps(a, b, self);
        canonical(self) -> Self =
            _mm256_blendv_ps(self, _mm256_set1_ps(NAN), _mm256_cmp_ps::<_CMP_UNORD_Q>(self, self));
        has_nan(self) -> bool = _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(self, self)) != 0;
        first_lanes(self, count: usize, other: Self) -> Self = {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            let first = _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lanes);
            _mm256_blendv_ps(other, self, _mm256_castsi256_ps(first))
        };
    }
}

impl Columns for __m256 {
    methods! {
        load_columns(from: *const u8, pitch: usize) -> [Self; 4] = {
            let below = from.add(4 * pitch);
            let a = _mm256_loadu2_m128(below.cast(), from.cast());
            let b = _mm256_loadu2_m128(below.add(pitch).cast(), from.add(pitch).cast());
            let c = _mm256_loadu2_m128(below.add(2 * pitch).cast(), from.add(2 * pitch).cast());
            let d = _mm256_loadu2_m128(below.add(3 * pitch).cast(), from.add(3 * pitch).cast());
            let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
            let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
            [
                _mm256_shuffle_ps::<0x44>(low[0], low[1]),
                _mm256_shuffle_ps::<0xee>(low[0], low[1]),
                _mm256_shuffle_ps::<0x44>(high[0], high[1]),
                _mm256_shuffle_ps::<0xee>(high[0], high[1]),
            ]
        };
    }
}

impl Vector for __m512 {
    const LANES: usize = 16;

    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn apart<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        splat(value: f32) -> Self = _mm512_set1_ps(value);
        load(from: *const f32) -> Self = _mm512_loadu_ps(from);
        load_bf16(from: *const u8) -> Self = _mm512_castsi512_ps(
            _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))));
        load_f16(from: *const u8) -> Self = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        split_bf16(self) -> [Self; 2] = [
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_castps_si512(self))),
            _mm512_and_ps(self, _mm512_set1_ps(f32::from_bits(0xffff_0000))),
        ];
        store(self, to: *mut f32) = _mm512_storeu_ps(to, self);
        add(self, other: Self) -> Self = _mm512_add_ps(self, other);
        add_product(self, a: Self, b: Self) -> Self = _mm512_fmadd_ps(a, b, self);
        canonical(self) -> Self = _mm512_mask_blend_ps(
            _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self, self), self, _mm512_set1_ps(NAN));
        has_nan(self) -> bool = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self, self) != 0;
        first_lanes(self, count: usize, other: Self) -> Self =
            _mm512_mask_blend_ps(((1u32 << count) - 1) as u16, other, self);
    }
}
