//! `rng-bit-generator`, with the same bits as the evaluator and XLA's CPU back end, and `rng`,
//! whose key is drawn from the Vector Engine's generator each time that it runs.

use std::f64::consts::{PI, TAU};

use opentrn_hlo::ElementType::*;
use opentrn_hlo::eval::{
    PHILOX_MULTIPLIERS, PHILOX_WEYL, THREEFRY_PARITY, THREEFRY_ROTATIONS, threefry_split,
};
use opentrn_hlo::*;

use super::graph::Graph;
use super::value::V;
use super::wide::multiply_high;

fn threefry<'a>(key: &[V<'a>], counter: &[V<'a>]) -> Vec<V<'a>> {
    let keys = [key[0], key[1], key[0] ^ key[1] ^ THREEFRY_PARITY];
    let mut a = counter[0] + keys[0];
    let mut b = counter[1] + keys[1];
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
    let graph = state.graph;
    let count = shape.count();
    let is_wide = shape.element.bytes() == 8;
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
        [
            low,
            high.broadcast(by.dims(), &[]) + low.lt(by).convert(U64),
        ]
    };
    let keys = key.broadcast(&[blocks], &[]).parts();
    let counters = advance(graph.iota(U64, &[blocks], 0))
        .map(V::parts)
        .concat();
    let words = graph.stack(&if algorithm == RngAlgorithm::ThreeFry {
        threefry(&keys, &counters)
    } else {
        philox(&keys, counters)
    });
    let elements = match algorithm {
        _ if is_wide => words
            .reshape(&[words.count() / 2, 2])
            .bitcast(U64)
            .slice(0, 0..count),
        RngAlgorithm::ThreeFry => {
            let pairs = words
                .reshape(&[before, size.div_ceil(2), after, 2])
                .transpose(&[0, 1, 3, 2]);
            pairs
                .reshape(&[before, size.next_multiple_of(2), after])
                .slice(1, 0..size)
        }
        _ => words.reshape(&[words.count()]).slice(0, 0..count),
    };
    let [low, high] = advance(low.fill(blocks));
    vec![
        graph.stack(&[key, low, high][..state.count()]),
        elements.reshape(&shape.dims).as_bits_of(shape.element),
    ]
}

pub fn state<'a>(graph: &'a Graph<'a>, shape: &ArrayShape) -> V<'a> {
    let words = graph.push(Op::RngState, ArrayShape::new(U32, [shape.bytes() / 4]), &[]);
    if shape.element == U64 {
        words.reshape(&[shape.count(), 2]).bitcast(U64)
    } else {
        words
    }
}

/// `a` and `b` are scalars: the bounds, or the mean and the deviation.
pub fn draw<'a>(distribution: RngDistribution, a: V<'a>, b: V<'a>, shape: &ArrayShape) -> V<'a> {
    let ArrayShape { element, ref dims } = *shape;
    let graph = a.graph;
    let key = state(graph, &ArrayShape::new(U32, [2]));
    if shape.count() == 0 {
        return graph.splat(shape, 0);
    }
    let whole = |scalar: V<'a>| scalar.broadcast(dims, &[]);
    let counters = graph.iota(U32, &[shape.count()], 0).reshape(dims);
    let words = threefry(
        &[0, 1].map(|n| whole(key.index(0, n))),
        &[counters, counters.fill(0)],
    );
    let fraction = |word: V<'a>, bits: u32| (word >> (32 - bits)).f32() * 0.5f64.powi(bits as i32);
    match distribution {
        // The Box-Muller transform. The table's logarithm of 1 may be a little above 0.
        RngDistribution::Normal => {
            let radius = ((-fraction(words[0], 24) + 1).ln() * -2).max(0).sqrt();
            let normal = radius * (fraction(words[1], 24) * TAU - PI).unary(UnaryOp::Sin);
            (whole(a.f32()) + whole(b.f32()) * normal).convert(element)
        }
        // Rounding can reach the upper bound, which is not in the range.
        RngDistribution::Uniform if element.is_float() => {
            let share = fraction(words[0], element.mantissa_bits());
            let value = (whole(a.f32()) + share * whole(b.f32() - a.f32())).convert(element);
            value.replace(value.f32().ge(whole(b.f32())), whole(a))
        }
        RngDistribution::Uniform => {
            let word = if element.bytes() == 8 {
                graph.assemble(U64, &words)
            } else {
                words[0]
            };
            let [low, high] = [a, b].map(|bound| bound.convert(word.element()));
            let range = ((high - low) & element.mask()).max(1);
            (whole(low) + word % whole(range)).convert(element)
        }
    }
}
