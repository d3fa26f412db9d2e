use half::{bf16, f16};
use opentrn_num::{DType, Element};

use crate::{is_same, random_words};

#[test]
fn limits_of_floats() {
    // The largest value, the least normal one and epsilon. The last six rows are `ml_dtypes.finfo`.
    let rows: [(DType, [f64; 3]); 10] = [
        (DType::F64, [f64::MAX, f64::MIN_POSITIVE, f64::EPSILON]),
        (
            DType::F32,
            [f32::MAX, f32::MIN_POSITIVE, f32::EPSILON].map(f64::from),
        ),
        (
            DType::F16,
            [f16::MAX, f16::MIN_POSITIVE, f16::EPSILON].map(f64::from),
        ),
        (
            DType::Bf16,
            [bf16::MAX, bf16::MIN_POSITIVE, bf16::EPSILON].map(f64::from),
        ),
        (DType::F8E3M4, [15.5, 0.25, 0.0625]),
        (DType::F8E4M3, [240.0, 0.015625, 0.125]),
        (DType::F8E4M3Fn, [448.0, 0.015625, 0.125]),
        (DType::F8E5M2, [57344.0, 1.0 / 16384.0, 0.25]),
        (DType::F4E2M1Fn, [6.0, 1.0, 0.5]),
        (DType::F8E8M0Fnu, [2f64.powi(127), 2f64.powi(-127), 1.0]),
    ];
    for (dtype, limits) in rows {
        let format = dtype.float_format().unwrap();
        assert_eq!(
            [format.largest(), format.least_normal(), format.epsilon()],
            limits,
            "{dtype}"
        );
        let power = 2f64.powi(format.max_exponent());
        assert!((1.0..2.0).contains(&(limits[0] / power)), "{dtype}");
    }
}

#[test]
fn limits_of_integers() {
    assert_eq!(
        DType::I64.integer_range(),
        Some((i64::MIN.into(), i64::MAX.into()))
    );
    assert_eq!(DType::U64.integer_range(), Some((0, u64::MAX.into())));
    assert_eq!(
        DType::I8.integer_range(),
        Some((i8::MIN.into(), i8::MAX.into()))
    );
    assert_eq!(DType::I4.integer_range(), Some((-8, 7)));
    assert_eq!(DType::F32.integer_range(), None);
}

#[test]
fn bits_decode_to_their_values() {
    let words = (0..1 << 16).chain(random_words(1).take(1 << 16));
    for word in words {
        let rows = [
            (DType::F16, f16::from_bits(word as u16).into()),
            (DType::Bf16, bf16::from_bits(word as u16).into()),
            (DType::F32, f32::from_bits(word as u32).into()),
            (DType::F32r, f32::from_bits(word as u32).into()),
            (DType::F64, f64::from_bits(word)),
            (DType::F8E5M2, f16::from_bits((word as u16) << 8).into()),
            (DType::I16, (word as i16).into()),
            (DType::U32, (word as u32).into()),
        ];
        for (dtype, value) in rows {
            assert!(
                is_same(dtype.decode(word).unwrap(), value),
                "{dtype} {word:#x}"
            );
        }
    }
    assert_eq!(DType::C128.decode(0), None);
}

#[test]
fn names_and_elements_lead_back_to_their_types() {
    for dtype in DType::all() {
        assert_eq!(DType::from_name(dtype.name()), Some(dtype));
    }
    for element in Element::ALL {
        assert_eq!(element.dtype().element(), Some(element));
    }
    assert_eq!(DType::from_name("complex64"), None);
}
