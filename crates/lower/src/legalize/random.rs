//! `rng-bit-generator`, with the same bits as the evaluator and XLA's CPU back end.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::eval::{PHILOX_MULTIPLIERS, PHILOX_WEYL, THREEFRY_PARITY, THREEFRY_ROTATIONS, threefry_split};
use opentrn_hlo::*;

use super::value::V;
use super::wide::multiply_high;

fn threefry<'a>(key: &[V<'a>], counter: &[V<'a>]) -> Vec<V<'a>> {
    let keys = [key[0], key[1], key[0] ^ key[1] ^ THREEFRY_PARITY];
    let (mut a, mut b) = (counter[0] + keys[0], counter[1] + keys[1]);
    for group in 1..=5 {
        for rotation in THREEFRY_ROTATIONS[(group - 1) % 2] {
            a = a + b;
            b = ((b << rotation) | (b >> (32 - rotation))) ^ a;
        }
        (a, b) = (a + keys[group % 3], b + (keys[(group + 1) % 3] + group));
    }
    vec![a, b]
}

fn philox<'a>(key: &[V<'a>], counter: Vec<V<'a>>) -> Vec<V<'a>> {
    (0..10u32).fold(counter, |x, round| {
        let high = |n: usize| multiply_high(x[2 * n], x[0].fill(PHILOX_MULTIPLIERS[n]));
        let key = |n: usize| key[n] + PHILOX_WEYL[n].wrapping_mul(round);
        vec![
            high(1) ^ x[1] ^ key(0),
            x[2] * PHILOX_MULTIPLIERS[1],
            high(0) ^ x[3] ^ key(1),
            x[0] * PHILOX_MULTIPLIERS[0],
        ]
    })
}

/// The next state, and the bits.
pub fn bits<'a>(algorithm: RngAlgorithm, state: V<'a>, shape: &ArrayShape) -> Vec<V<'a>> {
    let (graph, count, is_wide) = (state.graph, shape.count(), shape.element.bytes() == 8);
    let [key, low, high] = [0, 1, 2].map(|word| state.index(0, word % state.count()));
    let [before, size, after] = threefry_split(&shape.dims);
    let blocks = match algorithm {
        RngAlgorithm::ThreeFry if is_wide => count,
        RngAlgorithm::ThreeFry => before * size.div_ceil(2) * after,
        _ => count.div_ceil(if is_wide { 2 } else { 4 }),
    };
    // Adds to the 128-bit counter.
    let advance = |by: V<'a>| {
        let low = low.broadcast(by.dims(), &[]) + by;
        [low, high.broadcast(by.dims(), &[]) + low.lt(by).convert(U64)]
    };
    let (keys, counters) =
        (key.broadcast(&[blocks], &[]).parts(), advance(graph.iota(U64, &[blocks], 0)).map(V::parts).concat());
    let words = graph.stack(&if algorithm == RngAlgorithm::ThreeFry {
        threefry(&keys, &counters)
    } else {
        philox(&keys, counters)
    });
    let elements = match algorithm {
        _ if is_wide => words.reshape(&[words.count() / 2, 2]).bitcast(U64).slice(0, 0..count),
        RngAlgorithm::ThreeFry => {
            let pairs = words.reshape(&[before, size.div_ceil(2), after, 2]).transpose(&[0, 1, 3, 2]);
            pairs.reshape(&[before, size.next_multiple_of(2), after]).slice(1, 0..size)
        }
        _ => words.reshape(&[words.count()]).slice(0, 0..count),
    };
    let [low, high] = advance(low.fill(blocks));
    vec![graph.stack(&[key, low, high][..state.count()]), elements.reshape(&shape.dims).as_bits_of(shape.element)]
}
