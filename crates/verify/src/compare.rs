//! How far one array is from another.

use opentrn_hlo::Literal;
use serde::Serialize;

/// Keeps the error finite where the expected array is all zeros.
const LEAST_NORM: f64 = 1e-6;

#[derive(Serialize)]
pub struct Comparison {
    pub name: String,
    pub shape: String,
    /// For floats the relative L2 error, and for the rest the share of elements that differ. It is infinite (null in
    /// JSON) if a NaN or an infinity is on one side only.
    pub error: f64,
    pub tolerance: f64,
    pub matches: bool,
    /// The element that is furthest off, if any is.
    pub worst: Option<Element>,
}

#[derive(Serialize)]
pub struct Element {
    pub index: Vec<usize>,
    pub actual: String,
    pub expected: String,
}

impl Comparison {
    pub(crate) fn new(name: &str, actual: &Literal, expected: &Literal, tolerance: f64) -> Comparison {
        let (shape, (error, worst)) = (expected.shape(), distance(actual, expected));
        let worst = worst.map(|at| {
            let shown = |array: &Literal| match shape.element.is_float() {
                true => format!("{:?}", array.f64_at(at) as f32),
                false => array.integer_at(at).to_string(),
            };
            let index = shape.strides().iter().zip(&shape.dims).map(|(stride, size)| at / stride % size).collect();
            Element { index, actual: shown(actual), expected: shown(expected) }
        });
        Comparison { name: name.into(), shape: shape.to_string(), error, tolerance, matches: error <= tolerance, worst }
    }
}

/// The error, and the position of the element that is furthest off.
pub(crate) fn distance(actual: &Literal, expected: &Literal) -> (f64, Option<usize>) {
    let count = expected.shape().count();
    if !expected.shape().element.is_float() {
        let differing = (0..count).filter(|&at| actual.bits_at(at) != expected.bits_at(at));
        return (differing.clone().count() as f64 / count.max(1) as f64, differing.into_iter().next());
    }
    let (mut gaps, mut squares, mut worst) = (0.0, 0.0, (0.0, None));
    for at in 0..count {
        let (got, wanted) = (actual.f64_at(at), expected.f64_at(at));
        if got.is_finite() && wanted.is_finite() {
            let gap = (got - wanted).powi(2);
            (gaps, squares) = (gaps + gap, squares + wanted * wanted);
            worst = if gap > worst.0 { (gap, Some(at)) } else { worst };
        } else if got != wanted && !(got.is_nan() && wanted.is_nan()) {
            return (f64::INFINITY, Some(at));
        }
    }
    (f64::sqrt(gaps) / f64::sqrt(squares).max(LEAST_NORM), worst.1)
}
