//! The Vector Engine's searches for eight values.
//!
//! Few elements of a row are among the eight. So a row is tested in stretches, which compiles to
//! vector comparisons, and only a stretch that passes is gone through element by element.

use std::hint::select_unpredictable;

use opentrn_num::simd::Simd;

/// Two AVX2 registers. With more, too many stretches of a row of a few hundred would pass.
const STRETCH: usize = 16;

/// Whether any element passes. It does not stop early, so that it needs no branch.
#[inline(always)]
fn any(stretch: &[f32], passes: impl Fn(f32) -> bool) -> bool {
    stretch
        .iter()
        .fold(false, |any, &value| any | passes(value))
}

/// The eight largest, from the smallest of them. A NaN never counts.
pub(super) fn max8(simd: Simd, row: &[f32]) -> [f32; 8] {
    simd.run(
        #[inline(always)]
        || largest_eight(row),
    )
}

#[inline(always)]
fn largest_eight(row: &[f32]) -> [f32; 8] {
    let mut largest = [f32::NEG_INFINITY; 8];
    let (stretches, rest) = row.as_chunks::<STRETCH>();
    for stretch in stretches {
        if any(stretch, |value| value > largest[0]) {
            insert(&mut largest, stretch);
        }
    }
    insert(&mut largest, rest);
    largest
}

#[inline(always)]
fn insert(largest: &mut [f32; 8], values: &[f32]) {
    for &value in values {
        if value > largest[0] {
            let kept = *largest;
            for n in 0..7 {
                let own = select_unpredictable(value > kept[n], value, kept[n]);
                largest[n] = select_unpredictable(value > kept[n + 1], kept[n + 1], own);
            }
            largest[7] = select_unpredictable(value > kept[7], value, kept[7]);
        }
    }
}

/// Where each key first occurs. An element matches one key at most, and of equal keys the last
/// takes it first.
pub(super) fn matches(simd: Simd, row: &[f32], keys: &[f32]) -> [Option<usize>; 8] {
    simd.run(
        #[inline(always)]
        || first_matches(row, keys),
    )
}

#[inline(always)]
fn first_matches(row: &[f32], keys: &[f32]) -> [Option<usize>; 8] {
    let least = keys.iter().copied().fold(f32::INFINITY, f32::min);
    let mut found = [None; 8];
    let (stretches, rest) = row.as_chunks::<STRETCH>();
    for (n, stretch) in stretches.iter().enumerate() {
        if any(stretch, |value| value >= least) {
            take_matches(&mut found, keys, least, n * STRETCH, stretch);
        }
    }
    take_matches(&mut found, keys, least, row.len() - rest.len(), rest);
    found
}

/// `values` start at position `first`, and no key is below `least`.
#[inline(always)]
fn take_matches(
    found: &mut [Option<usize>; 8],
    keys: &[f32],
    least: f32,
    first: usize,
    values: &[f32],
) {
    for (position, &value) in (first..).zip(values) {
        if value >= least
            && let Some(key) = (0..8).rfind(|&key| keys[key] == value && found[key].is_none())
        {
            found[key] = Some(position);
        }
    }
}
