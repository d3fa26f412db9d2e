//! What each activation function is, where it needs buckets, and how well they must fit.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, FRAC_PI_2, LN_2, PI};

use libm::{atan, erf, erfc, exp, log, log1p, sin, sqrt, tanh};

use crate::fit::Bucket;

const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;
/// About one unit in the last place.
const TIGHT: f64 = 1.0e-7;

/// The inputs of one sign.
#[derive(Clone, Copy)]
pub struct Side {
    /// Buckets cover the magnitudes from two to this power; one more serves those below.
    pub first_octave: i32,
    /// The value below them, if it is not to be fitted.
    pub below: Option<f32>,
    /// From this magnitude on, the value is `beyond`.
    pub end: f32,
    pub beyond: Bucket,
}

/// `beyond` is a polynomial about zero.
const fn side(first_octave: i32, end: f32, beyond: [f32; 3]) -> Side {
    Side {
        first_octave,
        below: None,
        end,
        beyond: Bucket::about_zero(beyond),
    }
}

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

/// The SDK's valid range, from two to one power up to and including two to another.
///
/// A chip's results outside it are documented only as invalid. They are NaN here, so that no test
/// passes on them.
const fn valid_range(least: i32, most: i32) -> Side {
    Side {
        below: Some(NAN),
        ..side(least, power_of_two(most).next_up(), constant(NAN))
    }
}

const fn polynomial(coefficients: [f32; 3]) -> Side {
    side(-127, 0.0, coefficients)
}

const fn constant(value: f32) -> [f32; 3] {
    [value, 0.0, 0.0]
}

/// The largest bf16, which a chip's reciprocals give for zero.
const HUGE: f32 = f32::from_bits(0x7f7f_0000);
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
    /// For an octave: the relative error to aim for, and the most mantissa bits that may select a
    /// bucket.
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
    simple(
        "Sign",
        "sign",
        31,
        [constant(1.0), constant(-1.0)],
        [1.0, -1.0],
    ),
    simple("Square", "square", 30, [[0.0, 0.0, 1.0]; 2], [INFINITY; 2]),
];

const fn fitted(
    variant: &'static str,
    name: &'static str,
    id: u8,
    exact: fn(f64) -> f64,
) -> Function {
    Function {
        variant,
        name,
        id,
        exact,
        ..IDENTITY
    }
}

/// An odd function that tends to `limit`.
const fn saturating(function: Function, end: f32, limit: f32) -> Function {
    Function {
        positive: side(-6, end, constant(limit)),
        negative: None,
        special: [0.0, limit, -limit],
        ..function
    }
}

/// Tight for ordinary inputs, and looser in a tail that falls exponentially.
const fn with_tail(octave: i32, tail_from: i32) -> (f64, u32) {
    (
        if octave < tail_from {
            1.2 * TIGHT
        } else {
            2.0e-6
        },
        9,
    )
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
/// Valid up to pi / 2.
const ARCTAN: Function = saturating(
    fitted("Arctan", "arctan", 28, atan),
    (FRAC_PI_2 as f32).next_up(),
    NAN,
);
/// Valid up to pi. Past that, the SDK says, a chip goes on along a cubic, and its sin(9) of 27.65
/// is Taylor's about pi.
const SIN: Function = Function {
    positive: Side {
        beyond: Bucket {
            d: [(PI - PI as f32 as f64) as f32, -1.0, 0.0, 1.0 / 6.0],
            x0: PI as f32,
        },
        ..side(-6, (PI as f32).next_up(), constant(NAN))
    },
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

// Far from 1, the higher coefficients of logarithms, roots and reciprocals leave the range of fp32,
// and more buckets help little. The budgets of those that NKI uses keep each band within 1.5 times
// the error measured on Trainium2.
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
const BOUNDED_LN: Function = Function {
    variant: "BoundedLn",
    positive: valid_range(-64, 64),
    ..LN
};
const BOUNDED_SQRT: Function = Function {
    variant: "BoundedSqrt",
    positive: valid_range(-116, 118),
    budget: |octave| (TIGHT, if (-84..54).contains(&octave) { 3 } else { 2 }),
    ..SQRT
};
const RSQRT: Function = Function {
    positive: valid_range(-87, 97),
    negative: UNDEFINED,
    special: [HUGE, 0.0, NAN],
    budget: |octave| match octave {
        ..-64 => (2.0e-2, 4),
        -8..8 => (TIGHT, 4),
        _ => (TIGHT, 3),
    },
    ..fitted("Rsqrt", "reciprocal_sqrt", 29, |x| 1.0 / sqrt(x))
};
/// Outside its valid range it has the fixed values that the SDK documents for
/// `nki.language.reciprocal`.
const RECIPROCAL: Function = Function {
    positive: Side {
        below: Some(1.0e7),
        beyond: Bucket::about_zero(constant(0.0)),
        ..valid_range(-42, 42)
    },
    negative: None,
    special: [HUGE, 0.0, 0.0],
    budget: |_| (4.0 * TIGHT, 4),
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
        special: [
            at_zero,
            if beyond[1] == 0.0 {
                beyond[0]
            } else {
                INFINITY
            },
            0.0,
        ],
        budget: |_| (2.0 * TIGHT, 6),
        ..function
    }
}

const SOFTPLUS: Function = ramp(
    fitted("Softplus", "softplus", 9, |x| log1p(exp(x))),
    [64.0, 16.0],
    LINE,
    LN_2 as f32,
);
const MISH: Function = ramp(
    fitted("Mish", "mish", 24, |x| x * tanh(log1p(exp(x)))),
    [64.0, 10.0],
    LINE,
    0.0,
);
const GELU_TANH: Function = {
    let exact = |x| x * sigmoid(FRAC_2_SQRT_PI / FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x));
    ramp(
        fitted("GeluTanh", "gelu_apprx_tanh", 25, exact),
        [8.0, 5.5],
        LINE,
        0.0,
    )
};
const GELU_SIGMOID: Function = ramp(
    fitted("GeluSigmoid", "gelu_apprx_sigmoid", 26, |x| {
        x * sigmoid(1.702 * x)
    }),
    [32.0, 11.0],
    LINE,
    0.0,
);
const ERF_SLOPE: Function = {
    let function = fitted("ErfSlope", "derivative_erf", 22, |x| {
        FRAC_2_SQRT_PI * exp(-x * x)
    });
    ramp(function, [8.0, 8.0], constant(0.0), FRAC_2_SQRT_PI as f32)
};
const GELU_SLOPE: Function = {
    let exact = |x: f64| {
        0.5 * (erfc(-x * FRAC_1_SQRT_2) + x * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * exp(-0.5 * x * x))
    };
    ramp(
        fitted("GeluSlope", "derivative_gelu", 32, exact),
        [8.0, 6.5],
        constant(1.0),
        0.5,
    )
};
const GELU_SIGMOID_SLOPE: Function = {
    let function = fitted(
        "GeluSigmoidSlope",
        "derivative_gelu_apprx_sigmoid",
        38,
        |x| silu_slope(1.702 * x),
    );
    ramp(function, [32.0, 13.0], constant(1.0), 0.5)
};
const SILU_SLOPE: Function = ramp(
    fitted("SiluSlope", "derivative_silu", 37, silu_slope),
    [64.0, 22.0],
    constant(1.0),
    0.5,
);

/// The smallest comes first, for programs that need only the simple functions.
pub const SETS: &[(&str, &[Function])] = &[
    ("opentrn_small", &[]),
    ("opentrn_trig", &[SIN, ARCTAN, ERF, TANH]),
    ("opentrn_exp", &[EXP, TANH, ERF]),
    ("opentrn_sigmoid", &[SIGMOID, SILU]),
    ("opentrn_gelu", &[GELU, TANH, ERF]),
    ("opentrn_ln", &[LN]),
    ("opentrn_sqrt", &[SQRT]),
    ("opentrn_bounded_ln", &[BOUNDED_LN]),
    ("opentrn_bounded_sqrt", &[BOUNDED_SQRT]),
    ("opentrn_rsqrt", &[RSQRT]),
    ("opentrn_reciprocal", &[RECIPROCAL]),
    ("opentrn_softplus", &[SOFTPLUS, MISH]),
    ("opentrn_gelu_approximations", &[GELU_TANH, GELU_SIGMOID]),
    ("opentrn_erf_slopes", &[ERF_SLOPE, GELU_SLOPE]),
    ("opentrn_sigmoid_slopes", &[GELU_SIGMOID_SLOPE, SILU_SLOPE]),
];
