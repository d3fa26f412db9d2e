//! `rng`, and `rng-bit-generator` with the bits of XLA's CPU back end. The generators are
//! Threefry-2x32-20 and Philox-4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1,
//! 2, 3" (2011).

use std::f64::consts::{PI, TAU};

use opentrn_num::Xorwow;

use crate::{ArrayShape, Literal, RngAlgorithm, RngDistribution};

pub const THREEFRY_ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
pub const THREEFRY_PARITY: u32 = 0x1bd1_1bda;
pub const PHILOX_MULTIPLIERS: [u32; 2] = [0xd251_1f53, 0xcd9e_8d57];
pub const PHILOX_WEYL: [u32; 2] = [0x9e37_79b9, 0xbb67_ae85];

fn halves(word: u64) -> [u32; 2] {
    [word as u32, (word >> 32) as u32]
}

fn threefry(key: u64, counter: u64) -> [u32; 2] {
    let [k0, k1] = halves(key);
    let [a, b] = halves(counter);
    let keys = [k0, k1, k0 ^ k1 ^ THREEFRY_PARITY];
    let mut a = a.wrapping_add(k0);
    let mut b = b.wrapping_add(k1);
    for group in 1..=5 {
        for rotation in THREEFRY_ROTATIONS[(group - 1) % 2] {
            a = a.wrapping_add(b);
            b = b.rotate_left(rotation) ^ a;
        }
        (a, b) = (
            a.wrapping_add(keys[group % 3]),
            b.wrapping_add(keys[(group + 1) % 3])
                .wrapping_add(group as u32),
        );
    }
    [a, b]
}

fn philox(key: u64, counter: u128) -> [u32; 4] {
    let mut key = halves(key);
    let mut x = [0, 32, 64, 96].map(|shift| (counter >> shift) as u32);
    for _ in 0..10 {
        let [p, q] = [0, 1].map(|n| halves(u64::from(x[2 * n]) * u64::from(PHILOX_MULTIPLIERS[n])));
        x = [q[1] ^ x[1] ^ key[0], q[0], p[1] ^ x[3] ^ key[1], p[0]];
        key = [0, 1].map(|n| key[n].wrapping_add(PHILOX_WEYL[n]));
    }
    x
}

/// Threefry's two words go to neighbours along one dimension: the first even one, or else the first
/// longest. Returns the sizes before, of and after that dimension.
pub fn threefry_split(dims: &[usize]) -> [usize; 3] {
    let even = dims.iter().position(|size| size % 2 == 0);
    match even.or_else(|| dims.iter().position(|size| Some(size) == dims.iter().max())) {
        Some(dim) => [
            dims[..dim].iter().product(),
            dims[dim],
            dims[dim + 1..].iter().product(),
        ],
        None => [1, 1, 1],
    }
}

/// The state is a key and a counter. A narrow element is the low end of a 32-bit word.
pub(super) fn bits(algorithm: RngAlgorithm, state: &Literal, shape: &ArrayShape) -> Vec<Literal> {
    let words = state.as_slice::<u64>();
    let count = shape.count();
    let wide = shape.element.bytes() == 8;
    // With no third word, the key is also the counter's high half.
    let key = words[0];
    let counter = u128::from(words[1]) | u128::from(words[2 % words.len()]) << 64;
    let block = |n: usize| threefry(key, words[1].wrapping_add(n as u64));
    let (stream, blocks): (Vec<u32>, usize) = match algorithm {
        RngAlgorithm::ThreeFry if wide => ((0..count).flat_map(block).collect(), count),
        RngAlgorithm::ThreeFry => {
            let [before, size, after] = threefry_split(&shape.dims);
            let word = |at: usize| {
                let outer = at / (size * after);
                let index = at / after % size;
                block((outer * size.div_ceil(2) + index / 2) * after + at % after)[index % 2]
            };
            (
                (0..count).map(word).collect(),
                before * size.div_ceil(2) * after,
            )
        }
        _ => {
            let blocks = count.div_ceil(if wide { 2 } else { 4 });
            (
                (0..blocks)
                    .flat_map(|n| philox(key, counter.wrapping_add(n as u128)))
                    .collect(),
                blocks,
            )
        }
    };
    let next = counter.wrapping_add(blocks as u128);
    let elements = stream.chunks(if wide { 2 } else { 1 }).map(|parts| {
        parts
            .iter()
            .rfold(0, |bits, &part| bits << 32 | u64::from(part))
    });
    vec![
        Literal::from_bits(
            state.shape().clone(),
            [key, next as u64, (next >> 64) as u64],
        ),
        Literal::from_bits(shape.clone(), elements),
    ]
}

/// XLA leaves the values open. Here element `n` is made of Threefry's two words for the counter
/// `n`.
pub(super) fn draw(
    distribution: RngDistribution,
    key: u64,
    a: &Literal,
    b: &Literal,
    shape: &ArrayShape,
) -> Literal {
    let element = shape.element;
    let fraction = |word: u32, bits: u32| f64::from(word >> (32 - bits)) / f64::from(1u32 << bits);
    let value = |[first, second]: [u32; 2]| match distribution {
        // The Box-Muller transform.
        RngDistribution::Normal => {
            let radius = (-2.0 * (1.0 - fraction(first, 24)).ln()).sqrt();
            element.encode(
                a.f64_at(0) + b.f64_at(0) * radius * (TAU * fraction(second, 24) - PI).sin(),
            )
        }
        RngDistribution::Uniform if element.is_float() => {
            let [low, high] = [a, b].map(|bound| bound.f64_at(0) as f32);
            let share = fraction(first, element.mantissa_bits().min(23)) as f32;
            let bits = element.encode((low + share * (high - low)).into());
            if element.decode(bits) as f32 >= high {
                a.bits_at(0)
            } else {
                bits
            }
        }
        RngDistribution::Uniform => {
            let word = if element.bytes() == 8 {
                u64::from(second) << 32 | u64::from(first)
            } else {
                first.into()
            };
            let range = b.bits_at(0).wrapping_sub(a.bits_at(0)) & element.mask();
            a.bits_at(0).wrapping_add(word % range.max(1))
        }
    };
    Literal::from_bits(
        shape.clone(),
        (0..).map(|counter| value(threefry(key, counter))),
    )
}

/// The Vector Engine's generator as it starts in partition 0. The tests of `rng` fail if the
/// emulator's differs.
pub(super) fn vector_engine_generator() -> Xorwow {
    /// The emulator seeds each generator with the address of its state.
    const STATE_ADDRESS: u64 = 2752;
    Xorwow::resume([0; 6], STATE_ADDRESS << 8)
}
