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
