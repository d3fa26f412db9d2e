//! How far one array is from another, and whether that shows anything.

use opentrn_hlo::Literal;
use serde::Serialize;

/// Keeps the errors finite where the expected array is all zeros. The number is a guess.
const LEAST_NORM: f64 = 1e-6;
/// With a tolerance past this, an output of zeros would come close to passing.
const LOOSEST: f64 = 0.5;
/// An output with a larger share of NaNs shows nothing. The logarithm of a difference has half. The
/// number is a guess.
const MOST_NANS: f64 = 0.9;
/// Fewer elements than this may well be all ones, or if they are integers, all zeros. The number is
/// a guess.
const FEW: usize = 16;
/// Integers that rounding moved are taken to move by small steps if jumps to anywhere would be this
/// unlikely to. The number is a guess.
const UNLIKELY: f64 = 1e-3;
/// An output that is this much smaller than another may be only rounding, as the gradient of an
/// attention key's bias is. bf16 rounds by up to 1/256.
const NEGLIGIBLE: f64 = 1.0 / 64.0;

/// Two measures of a difference, or the most that each may be.
#[derive(Clone, Copy, Default)]
pub struct Errors {
    /// For floats the relative L2 error, and for the rest the share of elements that differ.
    pub overall: f64,
    /// The largest error of one element. A float's is over the sum of its own magnitude and the
    /// array's typical one.
    pub element: f64,
}

/// Why an output that matches is no evidence.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Blank {
    NotFinite,
    AllZeros,
    /// As a comparison that always holds gives, or a function that has saturated.
    AllOnes,
    OnlyRounding,
}

#[derive(Serialize)]
pub struct Comparison {
    pub name: String,
    pub shape: String,
    /// As in [`Errors`]. Both are infinite (null in JSON) if a NaN or an infinity is on one side
    /// only.
    pub error: f64,
    pub tolerance: f64,
    pub element_error: f64,
    pub element_tolerance: f64,
    pub matches: bool,
    pub blank: Option<Blank>,
    /// The element that is furthest off, if any is.
    pub worst: Option<Element>,
    #[serde(skip)]
    contents: Contents,
}

#[derive(Serialize)]
pub struct Element {
    pub index: Vec<usize>,
    pub actual: String,
    pub expected: String,
}

/// What an expected array holds.
#[derive(Clone, Copy)]
struct Contents {
    /// The median magnitude of its finite floats that are not zero, rounded down to a power of two;
    /// or else 0.
    typical: f64,
    blank: Option<Blank>,
    is_constant: bool,
}

impl Contents {
    fn of(array: &Literal, is_constant: bool) -> Contents {
        let count = array.shape().count();
        let is_all = |value: f64| count >= FEW && (0..count).all(|at| array.f64_at(at) == value);
        let ones = is_all(1.0).then_some(Blank::AllOnes);
        if !array.shape().element.is_float() {
            return Contents {
                typical: 0.0,
                blank: is_all(0.0).then_some(Blank::AllZeros).or(ones),
                is_constant,
            };
        }
        let mut by_exponent = vec![0usize; 1 << 11];
        let mut nans = 0;
        for at in 0..count {
            let value = array.f64_at(at);
            nans += usize::from(value.is_nan());
            by_exponent[(value.abs().to_bits() >> 52) as usize] += 1;
        }
        let [zeros, ref others @ .., not_finite] = by_exponent[..] else {
            unreachable!("there are 2,048")
        };
        let half = (count - zeros - not_finite) / 2;
        let mut seen = 0;
        let median = others.iter().position(|here| {
            seen += here;
            seen > half
        });
        let blank = match median {
            _ if nans as f64 > MOST_NANS * count as f64 => Some(Blank::NotFinite),
            None if zeros == count => Some(Blank::AllZeros),
            // Zeros among infinities are a mask.
            None if zeros == 0 || nans > 0 => Some(Blank::NotFinite),
            _ => ones,
        };
        let typical = median.map_or(0.0, |position| f64::from_bits((position as u64 + 1) << 52));
        Contents {
            typical,
            blank,
            is_constant: is_constant && nans == 0,
        }
    }
}

impl Comparison {
    /// A constant output without NaNs is never blank, since no inputs would show more of it.
    pub(crate) fn new(
        name: &str,
        actual: &Literal,
        expected: &Literal,
        is_constant: bool,
    ) -> Comparison {
        let shape = expected.shape();
        let contents = Contents::of(expected, is_constant);
        let difference = Difference::between(actual, expected, contents.typical);
        let errors = match difference.one_sided {
            Some(_) => Errors {
                overall: f64::INFINITY,
                element: f64::INFINITY,
            },
            None => difference.errors,
        };
        let worst = difference.one_sided.or(difference.worst).map(|at| {
            let shown = |array: &Literal| match shape.element.is_float() {
                true => format!("{:?}", array.f64_at(at) as f32),
                false => array.integer_at(at).to_string(),
            };
            let index = shape
                .strides()
                .iter()
                .zip(&shape.dims)
                .map(|(stride, size)| at / stride % size)
                .collect();
            Element {
                index,
                actual: shown(actual),
                expected: shown(expected),
            }
        });
        Comparison {
            name: name.into(),
            shape: shape.to_string(),
            error: errors.overall,
            tolerance: 0.0,
            element_error: errors.element,
            element_tolerance: 0.0,
            matches: false,
            blank: None,
            worst,
            contents,
        }
    }

    /// Raises the tolerances to `limits`. Those that the user chose are never taken for too loose.
    pub(crate) fn allow(&mut self, limits: Errors, is_chosen: bool) {
        self.tolerance = self.tolerance.max(limits.overall);
        self.element_tolerance = self.element_tolerance.max(limits.element);
        self.matches = self.error <= self.tolerance && self.element_error <= self.element_tolerance;
        let rounding = (self.tolerance > LOOSEST && !is_chosen).then_some(Blank::OnlyRounding);
        self.blank = self
            .contents
            .blank
            .or(rounding)
            .filter(|_| self.matches && !self.contents.is_constant);
    }

    /// How far `other` is from the array that was expected here, where both are finite.
    pub(crate) fn drift(&self, other: &Literal, expected: &Literal) -> Errors {
        let mut errors = Difference::between(other, expected, self.contents.typical).errors;
        if !expected.shape().element.is_float() && errors.overall > 0.0 {
            errors.element = integer_reach(errors, expected);
        }
        errors
    }
}

/// How far rounding may move one integer, given how far it moved some. A quantised value goes to a
/// neighbour, but a position, such as an argmax, may go anywhere, however short the jumps that were
/// seen.
fn integer_reach(moved: Errors, expected: &Literal) -> f64 {
    let count = expected.shape().count();
    let values = (0..count).map(|at| expected.integer_at(at));
    let spread = (values.clone().max().unwrap_or(0) - values.min().unwrap_or(0)) as f64;
    let chance = (2.0 * moved.element / spread).powf(moved.overall * count as f64);
    if chance < UNLIKELY {
        moved.element
    } else {
        spread.max(moved.element)
    }
}

/// The output that keeps a set of matching outputs from being a pass, if there is one.
///
/// Beside an output that shows something, one of ones is let go, and so is one that is negligible.
pub fn first_unproven<'a>(outputs: impl Iterator<Item = &'a Comparison> + Clone) -> Option<usize> {
    let varying = outputs
        .clone()
        .filter(|output| output.blank.is_none() && !output.contents.is_constant);
    let largest = varying
        .map(|output| output.contents.typical)
        .reduce(f64::max);
    outputs.into_iter().position(|output| match output.blank {
        None => false,
        Some(Blank::NotFinite) => true,
        Some(Blank::AllOnes) => largest.is_none(),
        Some(_) => largest.is_none_or(|largest| output.contents.typical > NEGLIGIBLE * largest),
    })
}

#[derive(Default)]
struct Difference {
    /// Of the elements that are finite on both sides.
    errors: Errors,
    worst: Option<usize>,
    /// The first element that is not finite on one side, and something else on the other.
    one_sided: Option<usize>,
}

impl Difference {
    fn between(actual: &Literal, expected: &Literal, typical: f64) -> Difference {
        let count = expected.shape().count();
        let mut difference = Difference::default();
        if !expected.shape().element.is_float() {
            let differing = (0..count).filter(|&at| actual.bits_at(at) != expected.bits_at(at));
            let gap = |&at: &usize| actual.integer_at(at).abs_diff(expected.integer_at(at));
            difference.errors.overall = differing.clone().count() as f64 / count.max(1) as f64;
            // Of equals, this takes the last that it meets.
            difference.worst = differing.rev().max_by_key(gap);
            difference.errors.element = difference.worst.as_ref().map_or(0, gap) as f64;
            return difference;
        }
        let typical = if typical > 0.0 { typical } else { LEAST_NORM };
        let mut squared_gaps = 0.0;
        let mut squares = 0.0;
        for at in 0..count {
            let got = actual.f64_at(at);
            let wanted = expected.f64_at(at);
            if got.is_finite() && wanted.is_finite() {
                squared_gaps += (got - wanted).powi(2);
                squares += wanted * wanted;
                let error = (got - wanted).abs() / (wanted.abs() + typical);
                if error > difference.errors.element {
                    difference.errors.element = error;
                    difference.worst = Some(at);
                }
            } else if got != wanted && !(got.is_nan() && wanted.is_nan()) {
                difference.one_sided.get_or_insert(at);
            }
        }
        difference.errors.overall = f64::sqrt(squared_gaps) / f64::sqrt(squares).max(typical);
        difference
    }
}
