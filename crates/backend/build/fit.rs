//! Fits cubics. Only IEEE arithmetic and the `libm` crate are used, so every host gets the same
//! bits.

use std::f64::consts::PI;

use crate::functions::Function;

/// `d0 + d1 t + d2 t^2 + d3 t^3`, where `t = x - x0`.
#[derive(Clone, Copy, Default)]
pub struct Bucket {
    pub d: [f32; 4],
    pub x0: f32,
}

impl Bucket {
    pub const fn about_zero([d0, d1, d2]: [f32; 3]) -> Bucket {
        Bucket {
            d: [d0, d1, d2, 0.0],
            x0: 0.0,
        }
    }

    /// The largest relative error between `near` and `far`, before any rounding of the evaluation.
    fn error(&self, function: &Function, near: f64, far: f64) -> f64 {
        let at = |n: u32| {
            let x = near + (far - near) * (f64::from(n) + 0.5) / 24.0;
            let value = self
                .d
                .iter()
                .rev()
                .fold(0.0, |sum, &d| sum * (x - f64::from(self.x0)) + f64::from(d));
            let exact = (function.exact)(x);
            // Rounding `d0` costs the same however many buckets there are.
            let rounding = f64::from(self.d[0]) - (function.exact)(self.x0.into());
            ((value - rounding - exact) / exact.abs().max(f32::MIN_POSITIVE.into())).abs()
        };
        (0..24).map(at).fold(0.0, |worst, error| {
            if error.is_nan() {
                f64::INFINITY
            } else {
                error.max(worst)
            }
        })
    }
}

/// The polynomial that passes through the function at `x0` and at `nodes`.
fn interpolate(function: &Function, x0: f32, nodes: &[f64]) -> Bucket {
    let origin = f64::from(x0);
    let d0 = (function.exact)(x0.into());
    let t: Vec<f64> = nodes.iter().map(|x| x - origin).collect();
    // Newton's divided differences of the slope from `x0`, then multiplied out.
    let mut c: Vec<f64> = nodes
        .iter()
        .zip(&t)
        .map(|(&x, t)| ((function.exact)(x) - d0) / t)
        .collect();
    for order in 1..c.len() {
        (order..c.len())
            .rev()
            .for_each(|n| c[n] = (c[n] - c[n - 1]) / (t[n] - t[n - order]));
    }
    for first in (0..c.len().saturating_sub(1)).rev() {
        (first..c.len() - 1).for_each(|n| c[n] -= t[first] * c[n + 1]);
    }
    Bucket { d: std::array::from_fn(|n| if n == 0 { d0 } else { c.get(n - 1).copied().unwrap_or(0.0) } as f32), x0 }
}

/// The best bucket from `near`, the end nearer to zero, to `far`; and its error.
///
/// It is exact at a root, if there is one, which keeps the relative error small. Otherwise it is
/// exact at `near`, so that round inputs get correctly rounded results.
pub fn bucket(function: &Function, near: f64, far: f64) -> (Bucket, f64) {
    let root = function.root.filter(|root| (near..=far).contains(root));
    let at_zero = near == 0.0 && (function.exact)(0.0) == 0.0;
    let of_degree = |degree: u32| {
        let chebyshev = |n: u32, count: u32| {
            (1.0 - libm::cos(PI * (f64::from(n) + 0.5) / f64::from(count))) / 2.0
        };
        let node = |n: u32| match root.is_some() || at_zero {
            true => chebyshev(n, degree),
            false => {
                (chebyshev(n + 1, degree + 1) - chebyshev(0, degree + 1))
                    / (1.0 - chebyshev(0, degree + 1))
            }
        };
        let x0 = if degree == 0 {
            (near + far) / 2.0
        } else {
            root.unwrap_or(near)
        };
        let nodes: Vec<f64> = (0..degree).map(|n| near + (far - near) * node(n)).collect();
        let bucket = interpolate(function, x0 as f32, &nodes);
        (bucket, bucket.error(function, near, far))
    };
    // A lower degree wins where the higher coefficients do not fit fp32.
    (0..3).rev().map(of_degree).fold(
        of_degree(3),
        |best, other| if other.1 < best.1 { other } else { best },
    )
}

/// The fewest equal buckets that meet the octave's budget, up to the magnitude `end`; and the bits
/// that select one.
pub fn octave(function: &Function, sign: f64, octave: i32, end: f64) -> (Vec<Bucket>, u32) {
    let high = libm::ldexp(1.0, octave + 1);
    let low = if octave == -127 { 0.0 } else { high / 2.0 };
    let (tolerance, most_bits) = (function.budget)(octave);
    let mut bits = 0;
    loop {
        let width = (high - low) / f64::from(1 << bits);
        let starts = (0..1 << bits)
            .map(|n| low + f64::from(n) * width)
            .filter(|&start| start < end);
        let fits: Vec<_> = starts
            .map(|start| bucket(function, sign * start, sign * (start + width).min(end)))
            .collect();
        if bits == most_bits || fits.iter().all(|(_, error)| *error <= tolerance) {
            return (fits.into_iter().map(|(bucket, _)| bucket).collect(), bits);
        }
        bits += 1;
    }
}
