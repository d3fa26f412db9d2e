//! What each activation function is, where it needs buckets, and how well they must fit.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, FRAC_PI_2, LN_2, PI};

use libm::{atan, erf, erfc, exp, log, log1p, sin, sqrt, tanh};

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

const RECIPROCAL: Function = Function {
    positive: side(-43, 8.8e12, constant(0.0)),
    negative: None,
    special: [INFINITY, 0.0, -0.0],
    budget: |octave| (4.0 * TIGHT, if (-32..32).contains(&octave) { 4 } else { 3 }),
    ..fitted("Reciprocal", "reciprocal", 129, |x| 1.0 / x)
};

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + exp(-x))
}

fn silu_slope(x: f64) -> f64 {
    sigmoid(x) * (1.0 + x * sigmoid(-x))
}

/// A function that is zero below `-ends[0]`, and the polynomial `beyond` above `ends[1]`.
const fn ramp(function: Function, ends: [f32; 2], beyond: [f32; 3], at_zero: f32) -> Function {
    Function {
        positive: side(-6, ends[1], beyond),
        negative: Some(side(-6, ends[0], constant(0.0))),
        special: [at_zero, if beyond[1] == 0.0 { beyond[0] } else { INFINITY }, 0.0],
        budget: |_| (2.0 * TIGHT, 6),
        ..function
    }
}

const SOFTPLUS: Function = ramp(fitted("Softplus", "softplus", 9, |x| log1p(exp(x))), [64.0, 16.0], LINE, LN_2 as f32);
const MISH: Function = ramp(fitted("Mish", "mish", 24, |x| x * tanh(log1p(exp(x)))), [64.0, 10.0], LINE, 0.0);
const GELU_TANH: Function = {
    let exact = |x| x * sigmoid(FRAC_2_SQRT_PI / FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x));
    ramp(fitted("GeluTanh", "gelu_apprx_tanh", 25, exact), [8.0, 5.5], LINE, 0.0)
};
const GELU_SIGMOID: Function =
    ramp(fitted("GeluSigmoid", "gelu_apprx_sigmoid", 26, |x| x * sigmoid(1.702 * x)), [32.0, 11.0], LINE, 0.0);
const ERF_SLOPE: Function = {
    let function = fitted("ErfSlope", "derivative_erf", 22, |x| FRAC_2_SQRT_PI * exp(-x * x));
    ramp(function, [8.0, 8.0], constant(0.0), FRAC_2_SQRT_PI as f32)
};
const GELU_SLOPE: Function = {
    let exact = |x: f64| 0.5 * (erfc(-x * FRAC_1_SQRT_2) + x * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * exp(-0.5 * x * x));
    ramp(fitted("GeluSlope", "derivative_gelu", 32, exact), [8.0, 6.5], constant(1.0), 0.5)
};
const GELU_SIGMOID_SLOPE: Function = {
    let function = fitted("GeluSigmoidSlope", "derivative_gelu_apprx_sigmoid", 38, |x| silu_slope(1.702 * x));
    ramp(function, [32.0, 13.0], constant(1.0), 0.5)
};
const SILU_SLOPE: Function =
    ramp(fitted("SiluSlope", "derivative_silu", 37, silu_slope), [64.0, 22.0], constant(1.0), 0.5);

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
    ("opentrn_reciprocal", &[RECIPROCAL]),
    ("opentrn_softplus", &[SOFTPLUS, MISH]),
    ("opentrn_gelu_approximations", &[GELU_TANH, GELU_SIGMOID]),
    ("opentrn_erf_slopes", &[ERF_SLOPE, GELU_SLOPE]),
    ("opentrn_sigmoid_slopes", &[GELU_SIGMOID_SLOPE, SILU_SLOPE]),
];
