//! The kernels of AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::sync::OnceLock;

use super::bf16_dot::{Dot, Pairs};
use super::tiles::{self, Method};
use super::{Kernels, trial};
use crate::simd::Simd;
use crate::simd::vector::methods;

pub(super) static AVX2: Kernels = Kernels {
    integers: Some(tiles::multiply::<Integers, 4>),
    ..Kernels::of::<__m256, __m256, 4>()
};

/// An operand that lies transposed is bound by its loads of 16 bytes, so wider vectors gain
/// nothing.
pub(super) static AVX512: Kernels = Kernels::of::<__m512, __m256, 8>();

pub(super) static AVX512_BF16: Kernels = Kernels {
    bf16: Some(tiles::multiply::<Dot<__m512>, 8>),
    ..Kernels::of::<__m512, __m256, 8>()
};

/// The dot product is known to be faster than fused multiply-adds only on AMD's processors.
pub(super) fn has_fast_bf16_dot() -> bool {
    let vendor = __cpuid(0);
    let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
    is_x86_feature_detected!("avx512bf16") && name.as_flattened() == b"AuthenticAMD"
}

/// The fastest kernels that give AVX2's bits on this processor. `simd` is AVX-512.
pub(super) fn avx512(simd: Simd) -> &'static Kernels {
    static CHOSEN: OnceLock<&Kernels> = OnceLock::new();
    CHOSEN.get_or_init(|| {
        let candidates = [has_fast_bf16_dot().then_some(&AVX512_BF16), Some(&AVX512)];
        // SAFETY: the processor has each candidate's instructions, and AVX-512 includes AVX2.
        let passes = |kernels: &&Kernels| unsafe { trial::agree(simd, [kernels, &AVX2]) };
        let mut candidates = candidates.into_iter().flatten();
        candidates.find(passes).unwrap_or(&AVX2)
    })
}

impl Pairs for __m512 {
    #[inline(never)]
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
    unsafe fn apart_with_dot<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        over(self, low: Self) -> Self = _mm512_castsi512_ps(_mm512_or_si512(
            _mm512_castps_si512(self), _mm512_srli_epi32::<16>(_mm512_castps_si512(low))));
        add_dot(self, a: Self, b: Self) -> Self = _mm512_dpbf16_ps(self,
            std::mem::transmute::<Self, __m512bh>(a), std::mem::transmute::<Self, __m512bh>(b));
        least_below(self, pairs: Self) -> Self = {
            let sizes = _mm512_and_si512(_mm512_castps_si512(pairs), _mm512_set1_epi16(i16::MAX));
            let below = _mm512_sub_epi16(sizes, _mm512_set1_epi16(1));
            _mm512_castsi512_ps(_mm512_min_epu16(_mm512_castps_si512(self), below))
        };
    }
}

/// Pairs of 16-bit integers, on `vpmaddwd`. A run of products of bytes stays below 2^24, so its
/// sum in fp32 is exact as well.
struct Integers;

impl Method for Integers {
    type V = __m256;
    const ROWS_IN_CELL: usize = 2;
    /// A step needs a register for its products.
    const WIDTH: usize = 2;

    methods! {
        cells(first: __m256, second: __m256) -> __m256 = {
            let high = _mm256_slli_epi32::<16>(_mm256_cvttps_epi32(second));
            _mm256_castsi256_ps(_mm256_blend_epi16::<0xaa>(_mm256_cvttps_epi32(first), high))
        };
        step(sums: __m256, narrow: __m256, wide: __m256) -> __m256 = {
            let pairs = _mm256_madd_epi16(_mm256_castps_si256(narrow), _mm256_castps_si256(wide));
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums), pairs))
        };
        values(sums: __m256) -> __m256 = _mm256_cvtepi32_ps(_mm256_castps_si256(sums));
    }
}
