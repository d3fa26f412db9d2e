//! Every element-wise operation on every type, with extreme values.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::{Random, assert_same, assert_same_on_the_emulator, legal};

const RANDOM_ELEMENTS: usize = 400;

fn special(element: ElementType) -> Vec<u64> {
    if element.is_float() {
        let values = [
            0.0,
            1e-30,
            1e-4,
            0.5,
            1.0,
            1.5,
            2.0,
            2.5,
            3.0,
            127.5,
            255.0,
            8388609.0,
            2147483648.0,
            1e19,
            3e38,
        ];
        values
            .into_iter()
            .chain([f64::INFINITY, f64::NAN])
            .flat_map(|x| [x, -x])
            .map(|x| element.encode(x))
            .collect()
    } else {
        let (least, greatest) = element.integer_range();
        let values = [
            0,
            1,
            2,
            3,
            7,
            8,
            31,
            32,
            33,
            63,
            64,
            (1 << 24) + 1,
            1 << 31,
            (1 << 32) - 1,
            1 << 32,
            least,
            greatest,
        ];
        values
            .into_iter()
            .flat_map(|x| [x, -x])
            .map(|x| x as u64 & element.mask())
            .collect()
    }
}

/// Two arrays that hold each pair of special values, then random ones.
fn operands(element: ElementType) -> [Literal; 2] {
    let special = special(element);
    let mut random = Random(element as u64);
    let pairs = special.len().pow(2);
    [1, special.len()].map(|period| {
        let value = |at: usize| match element {
            Pred => random.below(2),
            _ if at < pairs => special[at / period % special.len()],
            _ if element.is_float() && at.is_multiple_of(2) => {
                element.encode(random.below(20_000) as f64 / 2999.0 - 3.0)
            }
            _ if element.is_float() => random.next(),
            _ => random.integer(),
        };
        Literal::from_bits(
            ArrayShape::new(element, [pairs + RANDOM_ELEMENTS]),
            (0..pairs + RANDOM_ELEMENTS).map(value),
        )
    })
}

/// Checks `operation`, which may use `x`, `y` and the constant `c`. Does nothing if HLO does not
/// allow it on the type.
fn check(
    element: ElementType,
    result: ElementType,
    operation: &str,
    constant: u64,
    relative: f64,
    floor: f64,
) -> bool {
    let inputs = operands(element);
    let constant = Literal::from_bits(ArrayShape::scalar(element), [constant]);
    let shape = inputs[0].shape();
    let text = format!(
        "e {{ x = {shape} parameter(0)  y = {shape} parameter(1)  k = {element}[] constant({constant})
             c = {shape} broadcast(k), dimensions={{}}  r = {} {operation} }}",
        shape.with_element(result)
    );
    let source = match parse(&text) {
        Err(error) if error.message.contains("does not take") => return false,
        source => source.unwrap(),
    };
    assert_same(
        &source,
        &legal(&source, &Default::default()),
        &inputs,
        relative,
        floor,
    );
    // There are thousands of cases with a constant, so only some of those.
    if !operation.contains(" c)") && !operation.contains("(c,") || text.len().is_multiple_of(5) {
        assert_same_on_the_emulator(&source, &inputs, relative, floor);
    }
    true
}

fn types() -> impl Iterator<Item = ElementType> {
    ElementType::ALL
        .iter()
        .copied()
        .filter(|element| *element != F64 && !element.is_complex())
}

#[test]
fn unary_operations() {
    use UnaryOp::*;
    for &op in UnaryOp::ALL {
        let (relative, floor) = match op {
            Sin | Cos => (1e-6, 1e-2),
            Tan => (1e-5, 1e-2),
            Acos | Acosh | Asin | Asinh | Atanh | Cbrt | Exp2 | Expm1 | Log1p | Log2 => {
                (1e-6, 1e-37)
            }
            Cosh | Sinh => (1e-5, 1e-37),
            _ if op == Abs || op == Negate || op == Sign || op == Floor || op == Ceil => (0.0, 0.0),
            RoundNearestAfz | RoundNearestEven => (0.0, 0.0),
            _ => (1e-7, 1e-37),
        };
        let checked = types().filter(|&t| {
            check(
                t,
                if op == IsFinite { Pred } else { t },
                &format!("{op}(x)"),
                0,
                relative,
                floor,
            )
        });
        assert!(checked.count() >= 7, "{op}");
    }
}

fn real_operations() -> impl Iterator<Item = &'static BinaryOp> {
    BinaryOp::ALL.iter().filter(|&&op| op != BinaryOp::Complex)
}

#[test]
fn binary_operations() {
    for &op in real_operations() {
        let relative = match op {
            BinaryOp::Power => 2e-5,
            BinaryOp::Atan2 => 1e-6,
            _ => 0.0,
        };
        // A scale has no zero, so a result that underflows in f32 is NaN. The tables decide where.
        let is_defined = |&t: &ElementType| t != F8E8M0Fnu || relative == 0.0;
        let checked = types()
            .filter(is_defined)
            .filter(|&t| check(t, t, &format!("{op}(x, y)"), 0, relative, 1e-37));
        assert!(checked.count() >= 7, "{op}");
    }
}

#[test]
fn binary_operations_with_a_constant() {
    for element in [S8, S32, U32, S64, U64, F32] {
        for (&op, constant) in real_operations()
            .flat_map(|op| special(element).into_iter().map(move |bits| (op, bits)))
        {
            let relative = if op == BinaryOp::Power { 2e-5 } else { 1e-6 };
            check(
                element,
                element,
                &format!("{op}(x, c)"),
                constant,
                relative,
                1e-37,
            );
        }
    }
}

#[test]
fn comparisons() {
    for (element, direction) in types().flat_map(|element| {
        Direction::ALL
            .iter()
            .map(move |direction| (element, direction))
    }) {
        let total = if element.is_float() {
            ", type=TOTALORDER"
        } else {
            ""
        };
        assert!(check(
            element,
            Pred,
            &format!("compare(x, y), direction={direction}"),
            0,
            0.0,
            0.0
        ));
        assert!(check(
            element,
            Pred,
            &format!("compare(x, y), direction={direction}{total}"),
            0,
            0.0,
            0.0
        ));
        for constant in special(element)
            .into_iter()
            .filter(|_| element.bytes() >= 4)
        {
            assert!(check(
                element,
                Pred,
                &format!("compare(c, x), direction={direction}"),
                constant,
                0.0,
                0.0
            ));
        }
    }
}

#[test]
fn conversions() {
    for (from, to) in types().flat_map(|from| types().map(move |to| (from, to))) {
        let relative = if from.bytes() == 8 { 2e-7 } else { 0.0 };
        assert!(check(from, to, "convert(x)", 0, relative, 0.0));
        if from.bits() == to.bits() && from != Pred && to != Pred {
            assert!(check(from, to, "bitcast-convert(x)", 0, 0.0, 0.0));
        }
    }
}

#[test]
fn clamping_and_reduced_precision() {
    for element in types() {
        assert!(check(element, element, "clamp(k, x, y)", 1, 0.0, 0.0));
        for (exponent, mantissa) in [(8, 7), (5, 10), (4, 3), (2, 0), (11, 52)] {
            let operation =
                format!("reduce-precision(x), exponent_bits={exponent}, mantissa_bits={mantissa}");
            assert_eq!(
                check(element, element, &operation, 0, 0.0, 0.0),
                element.is_float()
            );
        }
    }
}
