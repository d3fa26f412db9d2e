//! The element-wise operations on complex numbers, with the branch cuts of C99. No formula squares
//! what may be large or subtracts what may be close. The roots, the tangents and the inverse
//! functions are Kahan's, from "Branch Cuts for Complex Elementary Functions" (1987).

use std::f64::consts::{LN_2, LOG2_E};

use super::number::Number;
use crate::builder::Value;
use crate::*;

/// Beyond this, tanh is 1 to the last bit of an f64.
const SATURATED: f64 = 20.0;

pub fn unary(op: UnaryOp, z: Number) -> Number {
    use UnaryOp::*;
    let one = Number::from(z.re.fill(1));
    match op {
        Real => z.re.into(),
        Imag => z.imag().into(),
        Abs => abs(z).into(),
        Negate => -z,
        Sign => (z / abs(z)).replace(abs(z).equals(0), z),
        Exp => exp(z),
        Exp2 => exp(z.map(|part| part * LN_2)),
        Expm1 => {
            let half_sine = sin(z.imag() * 0.5);
            let re = z.re.exp_m1() * cos(z.imag()) - half_sine * half_sine * 2;
            Number::new(re, exp(z).imag())
        }
        Log => ln(z),
        Log1p => ln_1p(z),
        Log2 => ln(z).map(|part| part * LOG2_E),
        Logistic => one / (exp(-z) + one),
        Sqrt => sqrt(z),
        Rsqrt => one / sqrt(z),
        Cbrt => polar(abs(z).unary(Cbrt), angle(z) / 3),
        Sin => sinh(z.times_i()).over_i(),
        Cos => cosh(z.times_i()),
        Tan => tanh(z.times_i()).over_i(),
        Sinh => sinh(z),
        Cosh => cosh(z),
        Tanh => tanh(z),
        Asin => asin(z),
        Asinh => asin(z.times_i()).over_i(),
        Acos => {
            let below = sqrt(shifted(-z, 1.0));
            let above = sqrt(shifted(z, 1.0));
            Number::new(
                below.re.atan2(above.re) * 2,
                (above.conj() * below).imag().unary(Asinh),
            )
        }
        Acosh => {
            let below = sqrt(shifted(z, -1.0));
            let above = sqrt(shifted(z, 1.0));
            Number::new(
                (below.conj() * above).re.unary(Asinh),
                below.imag().atan2(above.re) * 2,
            )
        }
        Atanh => (ln_1p(z) - ln_1p(-z)).map(|part| part * 0.5),
        _ => unreachable!("the verifier lets no complex number into `{op}`"),
    }
}

pub fn binary<'a>(op: BinaryOp, x: Number<'a>, y: Number<'a>) -> Number<'a> {
    match op {
        BinaryOp::Complex => Number::new(x.re, y.re),
        BinaryOp::Add => x + y,
        BinaryOp::Subtract => x - y,
        BinaryOp::Multiply => x * y,
        BinaryOp::Divide => x / y,
        BinaryOp::Maximum => y.replace(compare(Direction::Ge, x, y) | is_nan(x), x),
        BinaryOp::Minimum => y.replace(compare(Direction::Le, x, y) | is_nan(x), x),
        BinaryOp::Power => {
            let is_one = y.largest_part().equals(0) | (x.re.equals(1) & x.imag().equals(0));
            exp(y * ln(x))
                .replace(x.largest_part().equals(0) & y.re.gt(0), x.re.fill(0))
                .replace(is_one, x.re.fill(1))
        }
        BinaryOp::Atan2 => ln((y + x.times_i()) / sqrt(x * x + y * y)).over_i(),
        _ => unreachable!("the verifier lets no complex number into `{op}`"),
    }
}

/// By the real parts, and then by the imaginary ones.
pub fn compare<'a>(direction: Direction, x: Number<'a>, y: Number<'a>) -> Value<'a> {
    let second = x.imag().compare(direction, y.imag());
    x.re.compare(direction, y.re)
        .replace(x.re.equals(y.re), second)
}

fn is_nan(z: Number) -> Value {
    z.re.differs(z.re) | z.imag().differs(z.imag())
}

fn sin(x: Value) -> Value {
    x.unary(UnaryOp::Sin)
}

fn cos(x: Value) -> Value {
    x.unary(UnaryOp::Cos)
}

/// Adds a real number, and so leaves the sign of an imaginary zero as it is.
fn shifted(z: Number, by: f64) -> Number {
    Number::new(z.re + by, z.imag())
}

/// A product in which a zero `factor` wins over an infinity.
fn scaled<'a>(x: Value<'a>, factor: Value<'a>) -> Value<'a> {
    (x * factor).replace(factor.equals(0) & x.abs().equals(f64::INFINITY), factor)
}

/// The greater part's magnitude, and the lesser part's as a share of it.
fn proportions(z: Number) -> [Value; 2] {
    let greater = z.largest_part();
    let lesser = z.re.abs().min(z.imag().abs());
    [
        greater,
        (lesser / greater).replace(lesser.equals(greater), 1),
    ]
}

fn abs(z: Number) -> Value {
    let [greater, share] = proportions(z);
    let is_infinite = z.re.abs().equals(f64::INFINITY) | z.imag().abs().equals(f64::INFINITY);
    (greater * (share * share + 1).sqrt()).replace(is_infinite, f64::INFINITY)
}

fn angle(z: Number) -> Value {
    z.imag().atan2(z.re)
}

fn polar<'a>(radius: Value<'a>, angle: Value<'a>) -> Number<'a> {
    Number::new(radius * cos(angle), scaled(radius, sin(angle)))
}

fn exp(z: Number) -> Number {
    let radius = z.re.exp();
    // A part may be finite although the radius is not.
    let root = (z.re * 0.5).exp();
    let in_halves = polar(root, z.imag()).map(|part| scaled(root, part));
    polar(radius, z.imag()).replace(radius.equals(f64::INFINITY), in_halves)
}

fn ln(z: Number) -> Number {
    let [greater, share] = proportions(z);
    let lesser = z.re.abs().min(z.imag().abs());
    let near_one = ((greater - 1) * (greater + 1) + lesser * lesser).ln_1p() * 0.5;
    let elsewhere = greater.ln() + (share * share).ln_1p() * 0.5;
    Number::new(
        elsewhere.replace(greater.gt(0.5) & greater.lt(2), near_one),
        angle(z),
    )
}

fn ln_1p(z: Number) -> Number {
    let whole = ln(shifted(z, 1.0));
    let near_zero = (z.re * (z.re + 2) + z.imag() * z.imag()).ln_1p() * 0.5;
    Number::new(
        whole.re.replace(z.largest_part().lt(0.5), near_zero),
        whole.imag(),
    )
}

fn sqrt(z: Number) -> Number {
    let height = z.imag().abs();
    // Scaling by a square keeps the sum within range at both ends.
    let factor = z.re.fill(2).replace(z.largest_part().gt(1), 0.5);
    let moderate = z * (factor * factor);
    let greater = ((moderate.re.abs() + abs(moderate)) * 0.5).sqrt() / factor;
    let lesser = (height / (greater * 2))
        .replace(greater.equals(0), 0)
        .replace(height.equals(f64::INFINITY), height);
    let is_left = z.re.lt(0);
    let im = lesser.replace(is_left, greater);
    Number::new(
        greater.replace(is_left, lesser),
        im.negated_where(z.imag().is_negative()),
    )
}

fn sinh(z: Number) -> Number {
    Number::new(
        z.re.unary(UnaryOp::Sinh) * cos(z.imag()),
        scaled(z.re.unary(UnaryOp::Cosh), sin(z.imag())),
    )
}

fn cosh(z: Number) -> Number {
    Number::new(
        z.re.unary(UnaryOp::Cosh) * cos(z.imag()),
        scaled(z.re.unary(UnaryOp::Sinh), sin(z.imag())),
    )
}

fn tanh(z: Number) -> Number {
    let rise = z.re.unary(UnaryOp::Sinh);
    let cosine = cos(z.imag());
    let wave = sin(z.imag()) * cosine;
    let near =
        Number::new(rise * z.re.unary(UnaryOp::Cosh), wave) / (rise * rise + cosine * cosine);
    let far = Number::new(
        z.re.unary(UnaryOp::Sign),
        wave * 4 * (z.re.abs() * -2).exp(),
    );
    near.replace(z.re.abs().gt(SATURATED), far)
}

fn asin(z: Number) -> Number {
    let below = sqrt(shifted(-z, 1.0));
    let above = sqrt(shifted(z, 1.0));
    Number::new(
        z.re.atan2((below * above).re),
        (below.conj() * above).imag().unary(UnaryOp::Asinh),
    )
}
