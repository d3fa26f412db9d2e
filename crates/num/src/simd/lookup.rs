//! Activation tables with AVX2, which AVX-512 uses too: loads limit it, not arithmetic.
//!
//! A gather instruction is slower than eight loads on most processors, so there is none.

use std::arch::x86_64::*;

use crate::activation::{Bucket, Function, Reflection};

const MAGNITUDE: u32 = i32::MAX as u32;
const INFINITY: u32 = f32::INFINITY.to_bits();
/// No more cells than this in an octave. The vendor's tables and ours have at most 256.
const MOST_CELL_BITS: u32 = 10;
/// A cell counts in eighths of a cache line, which an address can be scaled by for nothing.
const CELL_UNIT: usize = 8;

/// The bucket of an argument in one load. Each octave is cut into as many cells as the finest has
/// buckets.
#[derive(Clone, Debug)]
pub(crate) struct Cells {
    /// Each is the place of one of the function's buckets.
    places: Vec<u16>,
    /// A magnitude's key is its bits without this many, or `least` if that is more.
    shift: u32,
    least: u32,
    sides: [Side; 2],
}

/// The cells of one sign.
#[derive(Clone, Copy, Debug)]
struct Side {
    /// What a key must be raised by to give its cell.
    base: u32,
    /// The magnitude from which the cell `large` serves.
    end: u32,
    large: u32,
}

impl Cells {
    /// `None` for a table that is too fine or too long.
    pub(crate) fn of(function: &Function) -> Option<Cells> {
        let shifts = function.octaves.iter().map(|octave| octave.shift.into());
        let shift = shifts.fold(23, u32::min);
        let bucket_units = size_of::<Bucket>() / CELL_UNIT;
        if 23 - shift > MOST_CELL_BITS || function.buckets.len() * bucket_units > 1 << 16 {
            return None;
        }
        let ends = function.large.map(|(from, _)| from.min(INFINITY));
        // The lowest octaves of each sign share one bucket.
        let is_flat = |exponent: &usize| {
            [0, 256].iter().zip(ends).all(|(&sign, end)| {
                let octave = function.octaves[sign + exponent];
                end == 0 || octave.shift == 23 && octave.first == function.octaves[sign].first
            })
        };
        let flat_octaves = (0..255).take_while(is_flat).count() as u32;
        let least = (flat_octaves << 23 >> shift).saturating_sub(1);
        let place =
            |index: u32| ((index as usize).min(function.buckets.len() - 1) * bucket_units) as u16;
        let mut places = Vec::new();
        let sides = [0, 1].map(|sign| {
            let base = (places.len() as u32).wrapping_sub(least);
            let keys = least..=least.max(ends[sign] >> shift);
            let bits = keys.map(|key| (sign as u32) << 31 | key << shift);
            places.extend(bits.map(|bits| place(function.index_in_octave(bits))));
            places.push(place(function.large[sign].1));
            Side {
                base,
                end: ends[sign],
                large: places.len() as u32 - 1,
            }
        });
        Some(Cells {
            places,
            shift,
            least,
            sides,
        })
    }

    /// Each is below the number of places: a magnitude below its side's end has a key that the side
    /// has a cell for.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn of_arguments(&self, folded: __m256) -> __m256i {
        let [positive, negative] = self.sides;
        let by_sign = |positive, negative| {
            _mm256_castps_si256(_mm256_blendv_ps(splat(positive), splat(negative), folded))
        };
        let magnitude = _mm256_castps_si256(_mm256_and_ps(folded, splat(MAGNITUDE)));
        let key = _mm256_max_epu32(
            _mm256_srlv_epi32(magnitude, _mm256_set1_epi32(self.shift as i32)),
            _mm256_set1_epi32(self.least as i32),
        );
        _mm256_blendv_epi8(
            by_sign(positive.large, negative.large),
            _mm256_add_epi32(key, by_sign(positive.base, negative.base)),
            _mm256_cmpgt_epi32(by_sign(positive.end, negative.end), magnitude),
        )
    }
}

/// [`Function::apply`] for whole vectors. Returns how many values it did.
///
/// # Safety
/// `cells` are those of `function`, as it is now.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn look_up(function: &Function, cells: &Cells, values: &mut [f32]) -> usize {
    const BLOCK_VECTORS: usize = 32;
    let reflection = function.reflection();
    let fold = |x| {
        _mm256_or_ps(
            _mm256_and_ps(x, splat(reflection.keep)),
            splat(reflection.force),
        )
    };
    let buckets = function.buckets.as_ptr();
    let places = cells.places.as_ptr();
    let vectors = values.as_chunks_mut::<8>().0;
    let mut found = [[0u32; 8]; BLOCK_VECTORS];
    // Two passes, so that the loads of buckets do not wait for the stores of their cells.
    for block in vectors.chunks_mut(BLOCK_VECTORS) {
        for (vector, found) in block.iter().zip(&mut found) {
            *found = bytemuck::cast(cells.of_arguments(fold(bytemuck::cast(*vector))));
        }
        for (vector, found) in block.iter_mut().zip(&found) {
            // SAFETY: each cell exists, and holds the place of a bucket.
            let bucket = |lane: usize| unsafe {
                let place = usize::from(*places.add(found[lane] as usize));
                &*buckets.byte_add(place * CELL_UNIT)
            };
            let x = bytemuck::cast(*vector);
            let folded = fold(x);
            let pair = |lane: usize| [bucket(lane), bucket(lane + 4)];
            let y = cubic([pair(0), pair(1), pair(2), pair(3)], folded);
            *vector = bytemuck::cast(finish(function, reflection, x, folded, y));
        }
    }
    vectors.len() * 8
}

#[inline]
#[target_feature(enable = "avx2")]
fn splat(bits: u32) -> __m256 {
    _mm256_set1_ps(f32::from_bits(bits))
}

/// `pairs[n]` has the buckets of lanes `n` and `n + 4`.
#[inline]
#[target_feature(enable = "avx2")]
fn cubic(pairs: [[&Bucket; 2]; 4], x: __m256) -> __m256 {
    let half = |lane: usize, which: usize| {
        let [low, high] = pairs[lane];
        let of = |bucket: &Bucket| bytemuck::cast::<_, [__m128; 2]>(*bucket)[which];
        _mm256_setr_m128(of(low), of(high))
    };
    let first = |which| {
        [
            _mm256_unpacklo_ps(half(0, which), half(1, which)),
            _mm256_unpacklo_ps(half(2, which), half(3, which)),
        ]
    };
    let even = |[a, b]: [__m256; 2]| _mm256_shuffle_ps::<0x44>(a, b);
    let odd = |[a, b]: [__m256; 2]| _mm256_shuffle_ps::<0xee>(a, b);
    let low = first(0);
    let high = [
        _mm256_unpackhi_ps(half(0, 0), half(1, 0)),
        _mm256_unpackhi_ps(half(2, 0), half(3, 0)),
    ];
    let t = _mm256_sub_ps(x, even(first(1)));
    let horner = |y, coefficient| _mm256_add_ps(_mm256_mul_ps(y, t), coefficient);
    horner(horner(horner(odd(high), even(high)), odd(low)), even(low))
}

/// Reflects `y`, the value at `folded`, to that at `x`, and gives the special arguments theirs.
#[inline]
#[target_feature(enable = "avx2")]
fn finish(
    function: &Function,
    Reflection { flip, offset, .. }: Reflection,
    x: __m256,
    folded: __m256,
    y: __m256,
) -> __m256 {
    let reflected = _mm256_add_ps(_mm256_xor_ps(y, splat(flip)), _mm256_set1_ps(offset));
    let y = _mm256_blendv_ps(y, reflected, _mm256_xor_ps(x, folded));
    let at = |y, point: f32, value: f32| {
        let is_there = _mm256_cmp_ps::<_CMP_EQ_OQ>(x, _mm256_set1_ps(point));
        _mm256_blendv_ps(y, _mm256_set1_ps(value), is_there)
    };
    let y = at(y, 0.0, function.at_zero);
    let magnitude = _mm256_and_ps(x, splat(MAGNITUDE));
    if _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NLT_UQ>(magnitude, splat(INFINITY))) == 0 {
        return y;
    }
    let [at_positive, at_negative] = function.at_infinity;
    let y = at(y, f32::INFINITY, at_positive);
    let y = at(y, f32::NEG_INFINITY, at_negative);
    let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(x, x);
    _mm256_blendv_ps(y, _mm256_set1_ps(function.at_nan), is_nan)
}
