//! Seeded properties of the types and kernels, against `half`, `f64`, Rust's integers and search.

mod conversions;
mod operations;
mod rows;
mod transposes;
mod types;

use opentrn_num::simd::{Level, Simd};
use opentrn_num::split_mix;

/// Every level that this processor has.
fn levels() -> impl Iterator<Item = Simd> {
    Level::ALL.iter().copied().filter_map(Simd::new)
}

fn random_words(mut seed: u64) -> impl Iterator<Item = u64> {
    std::iter::repeat_with(move || split_mix(&mut seed))
}

/// Any two NaNs are the same, and the two zeros are not.
fn is_same(left: f64, right: f64) -> bool {
    left.to_bits() == right.to_bits() || left.is_nan() && right.is_nan()
}

#[test]
fn split_mix_gives_its_published_stream() {
    let expected = [
        0xe220_a839_7b1d_cdaf,
        0x6e78_9e6a_a1b9_65f4,
        0x06c4_5d18_8009_454f,
    ];
    assert_eq!(Vec::from_iter(random_words(0).take(3)), expected);
}
