//! The kernels that go over rows, against one element at a time.

use opentrn_num::activation::{Activation, Arguments, Bucket, Function, Octave, Symmetry};
use opentrn_num::fold::Scan;
use opentrn_num::simd::{Grid, Source};
use opentrn_num::{FloatOp, IntegerKind, IntegerOp, Lane};

use crate::{levels, random_words};

const SPECIALS: [f32; 8] = [
    0.0,
    -0.0,
    f32::INFINITY,
    f32::NEG_INFINITY,
    f32::NAN,
    -f32::NAN,
    1e-45,
    f32::MAX,
];

/// Mostly of a moderate size, with one in `rarity` special or made of random bits.
fn floats(seed: u64, len: usize, rarity: u64) -> Vec<f32> {
    let value = |word: u64| match word % (2 * rarity) {
        0 => SPECIALS[(word >> 32) as usize % SPECIALS.len()],
        1 => f32::from_bits((word >> 32) as u32),
        _ => (word >> 32) as i32 as f32 / (1 << 28) as f32,
    };
    random_words(seed).take(len).map(value).collect()
}

/// With every NaN the same.
fn bits(values: &[f32]) -> Vec<u32> {
    let of = |value: &f32| {
        if value.is_nan() {
            1 << 31 | 1
        } else {
            value.to_bits()
        }
    };
    values.iter().map(of).collect()
}

#[test]
fn rows_of_any_width_combine_in_place_with_columns_and_constants() {
    for (simd, width) in levels().flat_map(|simd| (1..70).map(move |width| (simd, width))) {
        let before = floats(width as u64, 3 * width, 8);
        let column = floats(7, 3, 100);
        let mut values = before.clone();
        let grid = Grid::of_mut(&mut values, width);
        let own = Source::Grid(grid);
        f32::combine_rows(simd, FloatOp::Subtract, grid, Source::Column(&column), own);
        f32::combine_rows(simd, FloatOp::Multiply, grid, own, own);
        f32::combine_rows(simd, FloatOp::Add, grid, own, Source::Constant(0.1));
        let expected = before.iter().enumerate().map(|(at, value)| {
            let difference = column[at / width] - value;
            difference * difference + 0.1
        });
        assert_eq!(bits(&values), bits(&Vec::from_iter(expected)), "{width}");
    }
}

#[test]
fn words_compute_as_wide_lanes_do() {
    use IntegerKind::*;
    let kinds = [
        Add, Subtract, Multiply, Divide, Mod, Max, Min, Eq, Ne, Gt, Ge, Lt, Le, Abs, AbsDiff,
        AbsMax, AbsMin, Not, And, Or, Xor, LogicalAnd, LogicalOr, LogicalXor, ShiftLeft,
        ShiftRight,
    ];
    let word = |word: u64| match word % 4 {
        0 => [0, -1, i32::MIN, i32::MAX, 31, 32, 33, 64][(word >> 32) as usize % 8],
        1 => (word >> 32) as i32 % 40,
        _ => (word >> 32) as i32,
    };
    let [left, right] = [1, 2].map(|seed| Vec::from_iter(random_words(seed).take(1001).map(word)));
    let widen = |words: &[i32]| Vec::from_iter(words.iter().copied().map(i64::from));
    for (simd, kind) in levels().flat_map(|simd| kinds.map(|kind| (simd, kind))) {
        for (signed, bits) in [(false, 8), (true, 16), (false, 32), (true, 32)] {
            let op = IntegerOp { kind, signed, bits };
            let mut narrow = left.clone();
            let mut wide = widen(&left);
            i32::combine(simd, op, &mut narrow, &right);
            i64::combine(simd, op, &mut wide, &widen(&right));
            assert!(
                narrow.into_iter().eq(wide.iter().map(|&lane| lane as i32)),
                "{op:?}"
            );
        }
    }
}

#[test]
fn extremes_of_long_groups_are_those_of_one_value_after_another() {
    for (seed, group) in (1..).zip([32, 33, 63, 64, 100, 257]) {
        let mut values = floats(seed, 40 * group, 300);
        values[..group].fill(-0.0);
        values[group / 2] = 0.0;
        let seeds = floats(seed + 10, 40, 20);
        for (simd, op) in levels().flat_map(|simd| [(simd, FloatOp::Max), (simd, FloatOp::Min)]) {
            for seeded in [false, true] {
                let mut totals = seeds.clone();
                f32::fold(simd, op, &values, group, &mut totals, seeded);
                let expected = values.chunks(group).zip(&seeds).map(|(row, &seed)| {
                    let mut total = [if seeded { seed } else { row[0] }];
                    row.iter()
                        .for_each(|&value| f32::combine(simd, op, &mut total, &[value]));
                    total[0]
                });
                assert_eq!(
                    bits(&totals),
                    bits(&Vec::from_iter(expected)),
                    "{op:?} {group}"
                );
            }
        }
    }
}

#[test]
fn a_linear_recurrence_rounds_each_step() {
    const ROWS: usize = 11;
    const WIDTH: usize = 13;
    let [decays, inputs] = [1, 2].map(|seed| floats(seed, ROWS * WIDTH, 50));
    let starts = floats(3, ROWS, 50);
    let mut values = decays.clone();
    let mut carried = starts.clone();
    let scan = Scan {
        values: &mut values,
        others: &inputs,
        width: WIDTH,
        carried: &mut carried,
    };
    assert!(scan.run_common(FloatOp::Multiply, Some(FloatOp::Add)));
    for (row, &start) in starts.iter().enumerate() {
        let mut state = start;
        for at in row * WIDTH..(row + 1) * WIDTH {
            state = decays[at] * state + inputs[at];
            assert_eq!(bits(&[values[at]]), bits(&[state]));
        }
        assert_eq!(bits(&[carried[row]]), bits(&[state]));
    }
}

/// Octaves of 1 to 64 buckets each, between ends that fall inside buckets.
fn random_function(seed: u64) -> Function {
    let mut words = random_words(seed);
    let mut next = move |limit: u64| words.next().unwrap() % limit;
    let coefficients = floats(seed, 5 * 700, 1000);
    let buckets = coefficients.as_chunks().0.iter();
    let mut octaves = Box::new(
        [Octave {
            first: 3,
            shift: 23,
        }; 512],
    );
    for sign in [0, 256] {
        for octave in &mut octaves[sign + next(3) as usize * 60..sign + 255] {
            octave.first = next(700) as u16;
            octave.shift = 23 - next(7) as u16;
        }
    }
    let ends = [
        0,
        5.3f32.to_bits(),
        4f32.to_bits(),
        f32::INFINITY.to_bits(),
        256 << 23,
    ];
    Function {
        buckets: buckets
            .map(|&[a, b, c, d, x0]| Bucket::new([a, b, c, d], x0))
            .collect(),
        octaves,
        large: [1, 2].map(|bucket| (ends[next(5) as usize], bucket)),
        symmetry: (next(2) == 0).then(|| Symmetry {
            stores_negative: next(2) == 0,
            negates: next(2) == 0,
            offset: next(2) as f32,
        }),
        at_zero: 7.0,
        at_nan: 8.0,
        at_infinity: [9.0, 10.0],
    }
}

#[test]
fn a_table_gives_many_values_what_it_gives_each_alone() {
    for seed in 0..40 {
        let activation = Activation::new(random_function(seed));
        let arguments = floats(seed + 100, 2003, 4);
        let mut expected = arguments.clone();
        for simd in levels() {
            let mut values = arguments.clone();
            if simd == opentrn_num::simd::Simd::PORTABLE {
                expected
                    .chunks_mut(1)
                    .for_each(|one| activation.apply(simd, one));
            }
            activation.apply(simd, &mut values);
            assert_eq!(bits(&values), bits(&expected), "seed {seed}, {simd:?}");
        }
    }
}

#[test]
fn simple_functions_give_what_their_tables_do() {
    let line = Bucket::new([0.0, 1.0, 0.0, 0.0], 0.0);
    let parabola = Bucket::new([0.0, 0.0, 1.0, 0.0], 0.0);
    let tables = [
        ([line; 2], f32::NEG_INFINITY),
        ([line, Bucket::new([0.0; 4], 0.0)], 0.0),
        ([parabola; 2], f32::INFINITY),
    ];
    for (simd, (sides, below)) in levels().flat_map(|simd| tables.map(|table| (simd, table))) {
        let activation = Activation::new(Function {
            buckets: sides.into(),
            large: [(0, 0), (0, 1)],
            symmetry: None,
            at_zero: 0.0,
            at_nan: f32::NAN,
            at_infinity: [f32::INFINITY, below],
            ..random_function(0)
        });
        let source = floats(5, 3 * 333, 3);
        let arguments = Arguments {
            source: Source::Grid(Grid::of(&source, 333)),
            scales: &[1.0, -1.0, 0.37],
            biases: &[-0.0, 0.0, 2.0],
        };
        let mut values = source.clone();
        let mut expected = source.clone();
        activation.apply_simple(simd, Grid::of_mut(&mut values, 333), arguments);
        arguments.write(simd, Grid::of_mut(&mut expected, 333));
        activation.apply(simd, &mut expected);
        assert_eq!(bits(&values), bits(&expected));
    }
}
