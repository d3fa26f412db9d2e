use opentrn_num::simd::{COLUMN_SLACK, Product, WEIGHT_STRIDE};
use opentrn_num::{FloatOp, IntegerKind, IntegerOp, Lane};

use crate::{is_same, levels, random_words};

/// An `f64` has more than twice the bits of an `f32`, so rounding its result again does no harm.
#[test]
fn float_operations_round_once() {
    type Reference = fn(f64, f64) -> f64;
    let rows: [(FloatOp, Reference); 6] = [
        (FloatOp::Add, |a, b| a + b),
        (FloatOp::Subtract, |a, b| a - b),
        (FloatOp::Multiply, |a, b| a * b),
        (FloatOp::Divide, |a, b| a / b),
        (FloatOp::Ge, |a, b| f64::from(a >= b)),
        (FloatOp::Max, |a, b| {
            if (a + b).is_nan() { f64::NAN } else { a.max(b) }
        }),
    ];
    let [left, right] = [4, 5].map(|seed| {
        Vec::from_iter(
            random_words(seed)
                .take(4099)
                .map(|word| f32::from_bits(word as u32)),
        )
    });
    for simd in levels() {
        for (op, reference) in rows {
            let mut results = left.clone();
            f32::combine(simd, op, &mut results, &right);
            for ((&a, &b), got) in left.iter().zip(&right).zip(results) {
                let expected = reference(a.into(), b.into()) as f32;
                assert!(
                    is_same(got.into(), expected.into()),
                    "{op:?} of {a:e} and {b:e}"
                );
            }
        }
    }
}

/// Every pair of bytes, with rubbish in the lanes' other bits.
macro_rules! byte_operations {
    ($test:ident, $type:ty, $signed:literal) => {
        #[test]
        fn $test() {
            type Reference = fn($type, $type) -> $type;
            let rows: [(IntegerKind, Reference); 8] = [
                (IntegerKind::Add, <$type>::wrapping_add),
                (IntegerKind::Multiply, <$type>::wrapping_mul),
                (IntegerKind::Divide, |a, b| {
                    if b == 0 { !0 } else { a.wrapping_div(b) }
                }),
                (
                    IntegerKind::Mod,
                    |a, b| if b == 0 { a } else { a.wrapping_rem(b) },
                ),
                (IntegerKind::Min, Ord::min),
                (IntegerKind::Lt, |a, b| (a < b).into()),
                (IntegerKind::ShiftLeft, |a, b| {
                    a.unbounded_shl(b.to_le_bytes()[0].into())
                }),
                (IntegerKind::ShiftRight, |a, b| {
                    a.unbounded_shr(b.to_le_bytes()[0].into())
                }),
            ];
            let [left, right] = [0, 8].map(|shift| {
                let pairs = (0..1 << 16).zip(random_words(shift));
                Vec::from_iter(pairs.map(|(n, word)| (word << 8 | n >> shift & 0xff) as i64))
            });
            for simd in levels() {
                for (kind, reference) in rows {
                    let mut results = left.clone();
                    let op = IntegerOp {
                        kind,
                        signed: $signed,
                        bits: 8,
                    };
                    i64::combine(simd, op, &mut results, &right);
                    for ((&a, &b), got) in left.iter().zip(&right).zip(results) {
                        let expected = reference(a as $type, b as $type);
                        assert_eq!(got, expected.into(), "{kind:?} of {a:#x} and {b:#x}");
                    }
                }
            }
        }
    };
}
byte_operations!(signed_bytes_compute_as_rust_does, i8, true);
byte_operations!(unsigned_bytes_compute_as_rust_does, u8, false);

#[test]
fn matmuls_are_near_the_exact_product_and_the_same_at_every_level() {
    let mut words = random_words(6);
    let mut next = move |limit: usize| words.next().unwrap() as usize % limit;
    for _ in 0..40 {
        let [depth, rows, columns] = [128, 20, 90].map(|most| 1 + next(most));
        let stride = columns + COLUMN_SLACK;
        let accumulate = next(2) == 1;
        let [weights, moving, before] = [depth * WEIGHT_STRIDE, depth * stride, rows * stride]
            .map(|len| Vec::from_iter((0..len).map(|_| next(2001) as f32 / 1000.0 - 1.0)));
        let results = Vec::from_iter(levels().map(|simd| {
            let mut out = before.clone();
            simd.matmul(Product {
                weights: &weights,
                moving: &moving,
                moving_stride: stride,
                out: &mut out,
                out_stride: stride,
                depth,
                rows,
                columns,
                accumulate,
            });
            out
        }));
        assert!(results.iter().all(|each| *each == results[0]));
        for (at, (&got, &old)) in results[0].iter().zip(&before).enumerate() {
            let row = at / stride;
            let column = at % stride;
            if column >= columns {
                assert_eq!(got, old, "the slack changed");
                continue;
            }
            let term = |k: usize| {
                f64::from(weights[k * WEIGHT_STRIDE + row]) * f64::from(moving[k * stride + column])
            };
            let start = if accumulate { old.into() } else { 0.0 };
            let exact = start + (0..depth).map(term).sum::<f64>();
            // At most 35 roundings follow each other, each of a sum below `depth + 1`.
            let bound = 35.0 * f64::from(f32::EPSILON) * (depth + 1) as f64;
            assert!(
                (f64::from(got) - exact).abs() <= bound,
                "{got} is not {exact}"
            );
        }
    }
}
