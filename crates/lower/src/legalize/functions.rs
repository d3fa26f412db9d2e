//! The transcendental functions that have no activation table, in f32, from those that have.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, PI, SQRT_2, TAU};

use opentrn_hlo::ElementType::*;
use opentrn_hlo::{ArrayValue, BinaryOp, Op, UnaryOp};

use super::value::V;
use super::wide::multiply_high;

/// Below this, the square of an angle is lost beside 1.
const FLAT: f64 = 1.0 / 4096.0;

/// Lowest power first.
pub fn polynomial(x: V, coefficients: impl DoubleEndedIterator<Item = f64>) -> V {
    coefficients
        .map(|c| x.fill(c))
        .rev()
        .reduce(|sum, c| sum * x + c)
        .unwrap_or(x)
}

pub fn unary(op: UnaryOp, x: V) -> V {
    let one = x.fill(1);
    let magnitude = x.abs();
    // e^x / 2, which is finite for a little longer than e^x.
    let half_exp = || (magnitude - LN_2).exp();
    match op {
        UnaryOp::Exp2 => (x * LN_2).exp(),
        UnaryOp::Log2 => x.ln() * LOG2_E,
        UnaryOp::Expm1 => {
            let series = (1..=7).map(|n| (1..=n).map(f64::from).product::<f64>().recip());
            (x.exp() - 1).replace(magnitude.lt(0.4), polynomial(x, series) * x)
        }
        // The rounding of 1 + x cancels in log(u) / (u - 1).
        UnaryOp::Log1p => {
            let u = x + 1;
            u.ln()
                .replace(magnitude.lt(0.5), u.ln() * (x / (u - 1)))
                .replace(u.equals(1), x)
        }
        UnaryOp::Sin => {
            let angle = angle(x, 0).replace(magnitude.lt(1), magnitude) * one.with_sign_of(x);
            sine(x, angle).replace(magnitude.lt(FLAT), x)
        }
        UnaryOp::Cos => sine(
            x,
            angle(x, 1).replace(magnitude.lt(1), x.fill(FRAC_PI_2) - magnitude),
        ),
        UnaryOp::Tan => x.unary(UnaryOp::Sin) / x.unary(UnaryOp::Cos),
        UnaryOp::Asin => x.atan2(((one - x) * (one + x)).sqrt()),
        UnaryOp::Acos => ((one - x) * (one + x)).sqrt().atan2(x),
        UnaryOp::Sinh => {
            let near_zero = (magnitude.exp_m1() - (-magnitude).exp_m1()) / 2;
            (half_exp() - x.fill(0.25) / half_exp())
                .replace(magnitude.lt(1), near_zero)
                .abs()
                .with_sign_of(x)
        }
        UnaryOp::Cosh => half_exp() + x.fill(0.25) / half_exp(),
        UnaryOp::Asinh => {
            let moderate = (magnitude + x * x / ((x * x + 1).sqrt() + 1)).ln_1p();
            moderate
                .replace(magnitude.gt(1e9), magnitude.ln() + LN_2)
                .with_sign_of(x)
        }
        UnaryOp::Acosh => (x - 1 + (x - 1).sqrt() * (x + 1).sqrt())
            .ln_1p()
            .replace(x.gt(1e9), x.ln() + LN_2),
        UnaryOp::Atanh => (x.ln_1p() - (-x).ln_1p()) / 2,
        UnaryOp::Cbrt => {
            let root = (magnitude.ln() / 3).exp();
            let refined = (root * 2 + magnitude / (root * root)) / 3;
            root.replace(magnitude.gt(0) & magnitude.lt(f64::INFINITY), refined)
                .with_sign_of(x)
        }
        _ => x.graph.refuse(format!("compiling `{op}`"), x.shape()),
    }
}

/// Whether this is some `x - ln(2)`, whose exponential is a term of sinh or cosh. XLA's front ends
/// write them so too.
pub fn is_halving(exponent: V) -> bool {
    let is_ln_2 =
        |term: V| term.splat().is_some() && term.abs().splat() == Some(term.element().encode(LN_2));
    matches!(
        exponent.op(),
        Op::Binary(BinaryOp::Add | BinaryOp::Subtract)
    ) && exponent.operands().into_iter().any(is_ln_2)
}

/// The core's sine of a reduced angle, or NaN if `x` is not finite.
fn sine<'a>(x: V<'a>, angle: V<'a>) -> V<'a> {
    // The table's peak is not quite 1.
    let sine = angle.core_unary(UnaryOp::Sin).replace(
        angle.abs().gt(FRAC_PI_2 - FLAT),
        x.fill(1).with_sign_of(angle),
    );
    sine.replace(!x.abs().lt(f64::INFINITY), f64::NAN)
}

/// An angle within a quarter turn of 0 that has the sine of `|x|` plus some quarter turns, for any
/// `|x| >= 1`.
///
/// With |x| = m 2^e for whole m, only 64 bits of 1 / 2pi decide the fraction of a turn: earlier
/// ones give whole turns.
fn angle(x: V, quarters: u32) -> V {
    const TURNS_PER_RADIAN: [u32; 6] = [
        0x28be_60db,
        0x9391_054a,
        0x7f09_d5f4,
        0x7d4d_3770,
        0x36d8_a566,
        0x4f10_e410,
    ];
    let bit = |n: usize| u64::from(TURNS_PER_RADIAN[n / 32] >> (31 - n % 32) & 1);
    // The exponent's low three bits go into m, which leaves 16 windows to choose from.
    let exponent = (x.bits() >> 23) - 127;
    let m = ((x.bits() & 0x7f_ffff) + (((exponent & 7) + 150) << 23))
        .bitcast(F32)
        .exactly(U32);
    let word = |shift: u32| {
        let mut choices: Vec<_> = (0..16)
            .map(|window| {
                m.fill((0..41 + 8 * window).fold(0, |bits, n| bits << 1 | bit(n)) >> shift)
            })
            .collect();
        for mask in [8, 16, 32, 64] {
            choices = choices
                .chunks(2)
                .map(|pair| pair[0].replace((exponent & mask).differs(0), pair[1]))
                .collect();
        }
        choices[0]
    };
    let turn = (m * word(32) + multiply_high(m, word(0)) + (quarters << 30)).bitcast(S32);
    let mirrored = turn.replace((turn + (1 << 30)).lt(0), turn.fill(i32::MIN) - turn);
    mirrored.f32() * (TAU / 2f64.powi(32))
}

pub fn atan2<'a>(y: V<'a>, x: V<'a>) -> V<'a> {
    let small = x.abs().min(y.abs());
    let large = x.abs().max(y.abs());
    // Neither 0 / 0 nor inf / inf may give NaN.
    let ratio = (small / large).replace(small.equals(large), large.gt(0).f32());
    let past_eighth = ratio.gt(SQRT_2 - 1.0);
    let t = ratio.replace(past_eighth, (ratio - 1) / (ratio + 1));
    let angle = polynomial(
        t * t,
        (0..8).map(|n| (-1f64).powi(n) / f64::from(2 * n + 1)),
    ) * t
        + past_eighth.f32() * FRAC_PI_4;
    let angle = angle.replace(y.abs().gt(x.abs()), x.fill(FRAC_PI_2) - angle);
    angle
        .replace(x.has_sign_bit(), x.fill(PI) - angle)
        .with_sign_of(y)
}

/// From the square root, whose table is far more accurate than that for rsqrt.
pub fn rsqrt<'a>(x: V<'a>, root: V<'a>) -> V<'a> {
    // The table takes -0 as 0. A sum with a constant, the usual argument, is never -0.
    let is_shifted = *x.op() == Op::Binary(BinaryOp::Add) && x.operand(1).splat().is_some();
    x.fill(1).core_divide(if is_shifted {
        root
    } else {
        root.replace(x.equals(0), x)
    })
}

/// Whether a power with this constant exponent is a few products.
pub fn is_multiplied_out(exponent: f64) -> bool {
    exponent.abs() <= 16.0 && exponent.fract() == 0.0
}

pub fn power<'a>(x: V<'a>, y: V<'a>) -> V<'a> {
    match y.float() {
        Some(0.0) => x.fill(1),
        Some(1.0) => x,
        Some(0.5) => half_power(x, x.sqrt()),
        Some(n @ ..0.0) if is_multiplied_out(n) => power(x.fill(1) / x, y.fill(-n)),
        Some(n) if is_multiplied_out(n) => {
            power(x, y.fill((n / 2.0).floor())) * power(x, y.fill((n / 2.0).ceil()))
        }
        _ => signed_power(x, y, (y * x.abs().ln()).exp()),
    }
}

/// x^0.5 from the square root, which differs at -0 and -inf.
pub fn half_power<'a>(x: V<'a>, root: V<'a>) -> V<'a> {
    root.abs()
        .replace(x.equals(f64::NEG_INFINITY), f64::INFINITY)
}

/// x^y from |x|^y, which need not hold where y is 0 or |x| is 1.
pub fn signed_power<'a>(x: V<'a>, y: V<'a>, magnitude: V<'a>) -> V<'a> {
    let is_whole = |value: V<'a>| value.abs().floor_of_magnitude().equals(value.abs());
    let magnitude = magnitude.replace(y.equals(0) | x.equals(1) | (x.equals(-1) & is_whole(y)), 1);
    let signed = magnitude.replace(
        x.has_sign_bit() & is_whole(y) & !is_whole(y / 2),
        -magnitude,
    );
    signed.replace(x.lt(0) & x.gt(f64::NEG_INFINITY) & !is_whole(y), f64::NAN)
}
