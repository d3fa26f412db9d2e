//! What each activation function is, where it needs buckets, and how well they must fit.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, PI};

use libm::{atan, erf, erfc, exp, log, sin, sqrt, tanh};

const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;
/// About one unit in the last place.
const TIGHT: f64 = 1.0e-7;

/// The inputs of one sign.
#[derive(Clone, Copy)]
pub struct Side {
    /// Buckets cover the magnitudes from two to this power; one more serves those below.
    pub first_octave: i32,
    /// From this magnitude on, the value is `beyond`: a polynomial about zero.
    pub end: f32,
    pub beyond: [f32; 3],
}

const fn side(first_octave: i32, end: f32, beyond: [f32; 3]) -> Side {
    Side { first_octave, end, beyond }
}

const fn polynomial(coefficients: [f32; 3]) -> Side {
    side(-127, 0.0, coefficients)
}

const fn constant(value: f32) -> [f32; 3] {
    [value, 0.0, 0.0]
}

const LINE: [f32; 3] = [0.0, 1.0, 0.0];
const EVERY_OCTAVE: Side = side(-127, INFINITY, constant(INFINITY));
const UNDEFINED: Option<Side> = Some(polynomial(constant(NAN)));

#[derive(Clone, Copy)]
pub struct Function {
    /// In `ir::Function`.
    pub variant: &'static str,
    /// The vendor's name and id.
    pub name: &'static str,
    pub id: u8,
    pub exact: fn(f64) -> f64,
    pub positive: Side,
    /// `None` for an odd function.
    pub negative: Option<Side>,
    /// At zero, plus infinity and minus infinity.
    pub special: [f32; 3],
    /// A zero of the function besides 0.
    pub root: Option<f64>,
    /// For an octave: the relative error to aim for, and the most mantissa bits that may select a bucket.
    pub budget: fn(i32) -> (f64, u32),
}

/// A polynomial on each side, which needs no fitting.
const fn simple(
    variant: &'static str,
    name: &'static str,
    id: u8,
    sides: [[f32; 3]; 2],
    infinite: [f32; 2],
) -> Function {
    Function {
        variant,
        name,
        id,
        exact: |x| x,
        positive: polynomial(sides[0]),
        negative: Some(polynomial(sides[1])),
        special: [0.0, infinite[0], infinite[1]],
        root: None,
        budget: |_| (TIGHT, 8),
    }
}

const IDENTITY: Function = simple("Identity", "identity", 1, [LINE; 2], [INFINITY, -INFINITY]);

/// Every set has these.
pub const SIMPLE: [Function; 6] = [
    IDENTITY,
    simple("Copy", "copy", 128, [LINE; 2], [INFINITY, -INFINITY]),
    simple("Relu", "relu", 2, [LINE, constant(0.0)], [INFINITY, 0.0]),
    simple("Abs", "abs", 33, [LINE, [0.0, -1.0, 0.0]], [INFINITY; 2]),
    simple("Sign", "sign", 31, [constant(1.0), constant(-1.0)], [1.0, -1.0]),
    simple("Square", "square", 30, [[0.0, 0.0, 1.0]; 2], [INFINITY; 2]),
];

const fn fitted(variant: &'static str, name: &'static str, id: u8, exact: fn(f64) -> f64) -> Function {
    Function { variant, name, id, exact, ..IDENTITY }
}

/// An odd function that tends to `limit`.
const fn saturating(function: Function, end: f32, limit: f32) -> Function {
    Function { positive: side(-6, end, constant(limit)), negative: None, special: [0.0, limit, -limit], ..function }
}

/// Tight for ordinary inputs, and looser in a tail that falls exponentially.
const fn with_tail(octave: i32, tail_from: i32) -> (f64, u32) {
    (if octave < tail_from { 1.2 * TIGHT } else { 2.0e-6 }, 9)
}

const EXP: Function = Function {
    positive: side(-6, 88.72284, constant(INFINITY)),
    negative: Some(side(-6, 104.0, constant(0.0))),
    special: [1.0, INFINITY, 0.0],
    budget: |octave| with_tail(octave, 5),
    ..fitted("Exp", "exp", 7, exp)
};
const TANH: Function = saturating(fitted("Tanh", "tanh", 6, tanh), 9.25, 1.0);
const ERF: Function = saturating(fitted("Erf", "erf", 21, erf), 4.0, 1.0);
const ARCTAN: Function = saturating(fitted("Arctan", "arctan", 28, atan), 67_108_864.0, FRAC_PI_2 as f32);
const SIN: Function = Function {
    positive: side(-6, 4.0, constant(NAN)),
    negative: None,
    special: [0.0, NAN, NAN],
    root: Some(PI),
    ..fitted("Sin", "sin", 19, sin)
};
const SIGMOID: Function = Function {
    positive: side(-6, 18.0, constant(1.0)),
    negative: Some(side(-6, 104.0, constant(0.0))),
    special: [0.5, 1.0, 0.0],
    budget: |octave| with_tail(octave, 4),
    ..fitted("Sigmoid", "sigmoid", 5, |x| 1.0 / (1.0 + exp(-x)))
};
const SILU: Function = Function {
    positive: side(-6, 18.0, LINE),
    negative: Some(side(-6, 109.0, constant(0.0))),
    special: [0.0, INFINITY, 0.0],
    budget: |octave| with_tail(octave, 4),
    ..fitted("Silu", "silu", 36, |x| x / (1.0 + exp(-x)))
};
const GELU: Function = Function {
    positive: side(-6, 5.75, LINE),
    negative: Some(side(-6, 14.5, constant(0.0))),
    special: [0.0, INFINITY, 0.0],
    budget: |octave| with_tail(octave, 2),
    ..fitted("Gelu", "gelu", 23, |x| 0.5 * x * erfc(-x * FRAC_1_SQRT_2))
};

// Far from 1, the higher coefficients of these three leave the range of fp32, and more buckets would help little.
const LN: Function = Function {
    positive: EVERY_OCTAVE,
    negative: UNDEFINED,
    special: [-INFINITY, INFINITY, NAN],
    root: Some(1.0),
    budget: |octave| match octave {
        -24..24 => (1.5 * TIGHT, 6),
        -74..-62 | 62..74 => (TIGHT, 3),
        _ => (1.5 * TIGHT, 2),
    },
    ..fitted("Ln", "ln", 10, log)
};
const SQRT: Function = Function {
    positive: EVERY_OCTAVE,
    negative: UNDEFINED,
    special: [0.0, INFINITY, NAN],
    budget: |octave| (TIGHT, if (-54..54).contains(&octave) { 3 } else { 2 }),
    ..fitted("Sqrt", "sqrt", 8, sqrt)
};
const RSQRT: Function = Function {
    positive: EVERY_OCTAVE,
    negative: UNDEFINED,
    special: [INFINITY, 0.0, NAN],
    budget: |octave| match octave {
        -16..16 => (TIGHT, 4),
        -52..52 => (TIGHT, 3),
        -86..86 => (TIGHT, 2),
        _ => (TIGHT, 0),
    },
    ..fitted("Rsqrt", "reciprocal_sqrt", 29, |x| 1.0 / sqrt(x))
};

/// The smallest comes first, for programs that need only the simple functions.
pub const SETS: &[(&str, &[Function])] = &[
    ("opentrn_small", &[]),
    ("opentrn_trig", &[SIN, ARCTAN, ERF, TANH]),
    ("opentrn_exp", &[EXP, TANH, ERF]),
    ("opentrn_sigmoid", &[SIGMOID, SILU]),
    ("opentrn_gelu", &[GELU, TANH, ERF]),
    ("opentrn_ln", &[LN]),
    ("opentrn_sqrt", &[SQRT]),
    ("opentrn_rsqrt", &[RSQRT]),
];
