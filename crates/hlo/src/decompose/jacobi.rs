//! Eigenvalues and singular values by Jacobi's method, which needs no branches and is accurate
//! whatever the rank or the gaps between values.
//!
//! The indices form two halves. A step rotates each index of one half with its partner in the
//! other, all at once, and then moves all but the first one place round the ring. A sweep of n - 1
//! steps meets every pair, and restores the order. An odd size gains a zero row and column, which
//! no rotation touches. The input is scaled so that its largest element is 1.

use super::factorisations::{householder, qr};
use super::matrix::{COLUMNS, ROWS, count, repeat};
use super::number::Number;
use crate::Direction::{Eq, Le, Lt, Ne};
use crate::builder::Value;
use crate::*;

/// Convergence is quadratic, and takes about 10 sweeps. LAPACK's `gesvj` also stops at 30.
const MOST_SWEEPS: usize = 30;

/// When an element off the diagonal counts as zero.
#[derive(Clone, Copy)]
struct Tolerance {
    /// Beside the geometric mean of its two diagonal elements.
    relative: f64,
    absolute: f64,
}

impl Tolerance {
    /// For elements that are sums of so many terms, whose rounding errors add up as the root of
    /// that. The absolute bound is the least whose square is a normal f32.
    fn new(epsilon: f64, terms: usize) -> Self {
        Self {
            relative: epsilon * (2.0 + (terms as f64).sqrt()),
            absolute: epsilon.powi(2) * epsilon.sqrt() / 4.0,
        }
    }

    fn is_exceeded<'a>(self, first: Value<'a>, second: Value<'a>, link: Number<'a>) -> Value<'a> {
        let bound = (first * second).abs().sqrt() * self.relative;
        link.largest_part().gt(bound.max(self.absolute))
    }

    /// Whether another sweep is needed, and allowed.
    fn goes_on<'a>(self, sweeps: Value<'a>, a: Number<'a>) -> Value<'a> {
        let diagonal = a.diagonal();
        let [first, second] = [diagonal, diagonal.transposed()].map(|x| x.re.over(a.dims()));
        let is_open = self.is_exceeded(first, second, a) & a.triangle(Ne);
        is_open
            .f32()
            .greatest(&[0, ROWS, COLUMNS])
            .reshape(&[])
            .gt(0)
            & sweeps.lt(MOST_SWEEPS)
    }
}

/// One for each pair.
#[derive(Clone, Copy)]
struct Rotation<'a> {
    sine: Number<'a>,
    /// 1 minus the cosine. A cosine that rounded to 1 would lengthen the vectors each time.
    versine: Number<'a>,
}

impl<'a> Rotation<'a> {
    /// The lesser rotation that diagonalises `[[first, link], [conj(link), second]]`.
    fn clearing(
        first: Value<'a>,
        second: Value<'a>,
        link: Number<'a>,
        tolerance: Tolerance,
    ) -> Self {
        // Stricter than the test that ends the sweeps, so that rounding cannot set the two at odds.
        let strict = Tolerance {
            relative: tolerance.relative / 4.0,
            absolute: tolerance.absolute / 2.0,
        };
        let half = (second - first) * 0.5;
        let reach = half.abs() + (half * half + link.abs_squared()).sqrt();
        let tangent = link / reach.negated_where(half.lt(0));
        let tangent = tangent.only(strict.is_exceeded(first, second, link));
        let square = tangent.abs_squared();
        let secant = (square + 1).sqrt();
        Self {
            sine: tangent / secant,
            versine: (square / (secant * (secant + 1))).into(),
        }
    }

    fn map(self, f: impl Fn(Number<'a>) -> Number<'a>) -> Self {
        Self {
            sine: f(self.sine),
            versine: f(self.versine),
        }
    }

    fn apply(self, [p, q]: [Number<'a>; 2]) -> [Number<'a>; 2] {
        [
            p - (p * self.versine + q * self.sine.conj()),
            q + (p * self.sine - q * self.versine),
        ]
    }
}

fn halves(x: Number, dim: usize) -> [Number; 2] {
    let half = x.dims()[dim] / 2;
    [x.slice(dim, 0..half), x.slice(dim, half..2 * half)]
}

/// Gives each index its next partner.
fn moved_on<'a>([p, q]: [Number<'a>; 2], dim: usize) -> [Number<'a>; 2] {
    let half = p.dims()[dim];
    if half == 1 {
        return [p, q];
    }
    [
        Number::concatenate(
            &[
                p.slice(dim, 0..1),
                q.slice(dim, 0..1),
                p.slice(dim, 1..half - 1),
            ],
            dim,
        ),
        Number::concatenate(&[q.slice(dim, 1..half), p.slice(dim, half - 1..half)], dim),
    ]
}

/// The matrices that put a column of values in order, when its transpose is multiplied by them.
fn sorting(values: Number) -> Number {
    let grid = values.zeros(values.rows(), values.rows());
    let own = values.re.over(grid.dims());
    let other = values.transposed().re.over(grid.dims());
    let is_after = own.gt(other) | (own.equals(other) & !grid.triangle(Le));
    let place = is_after.f32().sum(COLUMNS);
    grid.lies(COLUMNS, Eq, place)
        .convert(values.re.element())
        .into()
}

/// The vectors, and the values as a row.
pub fn eigh(a: Number, epsilon: f64) -> [Number; 2] {
    let size = a.rows();
    let scale = a.scale(&[ROWS, COLUMNS]);
    let a = a / scale;
    let even = a.padded(ROWS, [0, size % 2]).padded(COLUMNS, [0, size % 2]);
    let tolerance = Tolerance::new(epsilon, 0);
    let [_, vectors] = repeat(
        [even, even.identity(even.rows(), size)],
        |sweeps, [a, _]| tolerance.goes_on(sweeps, a),
        |_, state| two_sided_sweep(state, tolerance),
    );
    let vectors = vectors.slice(ROWS, 0..size);
    // The diagonal has been rounded at every step, and Rayleigh's quotients only once.
    let weights = (vectors.conj() * vectors.matmul(a.transposed())).re;
    let values = Number::from(weights.sum(COLUMNS) / vectors.abs_squared().sum(COLUMNS));
    let order = sorting(values);
    [
        vectors.transposed_matmul(order),
        values.transposed_matmul(order) * scale,
    ]
}

/// The vectors are rows.
fn two_sided_sweep<'a>([a, vectors]: [Number<'a>; 2], tolerance: Tolerance) -> [Number<'a>; 2] {
    let [[first, link], [mirror, second]] = halves(a, ROWS).map(|half| halves(half, COLUMNS));
    let [p, q] = halves(vectors, ROWS);
    let [first, link, mirror, second, p, q] = count(
        a.rows() - 1,
        [first, link, mirror, second, p, q],
        |_, [first, link, mirror, second, p, q]| {
            let rotation = Rotation::clearing(
                first.diagonal().re,
                second.diagonal().re,
                link.diagonal(),
                tolerance,
            );
            let of_rows = rotation.map(Number::conj);
            let of_columns = rotation.map(Number::transposed);
            let [first, mirror] = of_rows.apply([first, mirror]);
            let [link, second] = of_rows.apply([link, second]);
            let [first, link] = of_columns.apply([first, link]);
            let [mirror, second] = of_columns.apply([mirror, second]);
            let [link, mirror] = [link, mirror].map(|x| x.only(x.triangle(Ne)));
            let [first, link] = moved_on([first, link], COLUMNS);
            let [mirror, second] = moved_on([mirror, second], COLUMNS);
            let [first, mirror] = moved_on([first, mirror], ROWS);
            let [link, second] = moved_on([link, second], ROWS);
            let [p, q] = moved_on(rotation.apply([p, q]), ROWS);
            [first, link, mirror, second, p, q]
        },
    );
    let rows = [[first, link], [mirror, second]].map(|half| Number::concatenate(&half, COLUMNS));
    // The two triangles round apart, and only one of them steers the rotations.
    let a = Number::concatenate(&rows, ROWS).hermitian(false);
    [a, Number::concatenate(&[p, q], ROWS)]
}

/// The values as a row and, if `vectors` says whether all of them are wanted, U and V^H.
pub fn svd(a: Number, vectors: Option<bool>, epsilon: f64) -> Vec<Number> {
    let size = a.columns();
    if a.rows() < size {
        let mut factors = svd(a.adjoint(), vectors, epsilon);
        if let [_, u, vh] = &mut factors[..] {
            [*u, *vh] = [vh.adjoint(), u.adjoint()];
        }
        return factors;
    }
    let scale = a.scale(&[ROWS, COLUMNS]);
    let a = a / scale;
    // R has the same values and right vectors. From twice the height on, it halves the work.
    let short = match a.rows() >= 2 * size {
        true => {
            let r = qr(a)[0].slice(ROWS, 0..size);
            r.only(r.triangle(Le))
        }
        false => a,
    };
    // Each row holds a column of the matrix and then, if it is wanted, that of V.
    let length = short.rows();
    let carried = a.identity(size, if vectors.is_some() { size } else { 0 });
    let rows = Number::concatenate(&[short.transposed(), carried], COLUMNS);
    let tolerance = Tolerance::new(epsilon, length);
    let [rows] = repeat(
        [rows.padded(ROWS, [0, size % 2])],
        |sweeps, [rows]| {
            let columns = rows.slice(COLUMNS, 0..length);
            tolerance.goes_on(sweeps, columns.matmul(columns.adjoint()))
        },
        |_, [rows]| [one_sided_sweep(rows, length, tolerance)],
    );
    let rows = rows.slice(ROWS, 0..size);
    let norms = Number::from(
        rows.slice(COLUMNS, 0..length)
            .abs_squared()
            .sum(COLUMNS)
            .sqrt(),
    );
    let order = sorting(-norms);
    let values = norms.transposed_matmul(order) * scale;
    let Some(has_all) = vectors else {
        return vec![values];
    };
    // A V has orthogonal columns, so its Q is U but for signs, and stays unitary where they vanish.
    let v = rows
        .slice(COLUMNS, length..length + size)
        .transposed_matmul(order);
    let [packed, taus] = qr(a.matmul(v));
    let u = householder(packed, taus, if has_all { a.rows() } else { size });
    let diagonal = packed.slice(ROWS, 0..size).diagonal().transposed();
    let is_negated = diagonal
        .padded(COLUMNS, [0, u.columns() - size])
        .re
        .compare(Lt, 0);
    vec![values, u.replace(is_negated, -u), v.adjoint()]
}

/// Makes the first `length` elements of the rows more nearly orthogonal.
fn one_sided_sweep(rows: Number, length: usize, tolerance: Tolerance) -> Number {
    let last = count(rows.rows() - 1, halves(rows, ROWS), |_, pair| {
        let [p, q] = pair.map(|half| half.slice(COLUMNS, 0..length));
        let [first, second] = [p, q].map(|half| half.abs_squared().sum(COLUMNS));
        let link = (p.conj() * q).sum(COLUMNS);
        moved_on(
            Rotation::clearing(first, second, link, tolerance).apply(pair),
            ROWS,
        )
    });
    Number::concatenate(&last, ROWS)
}
