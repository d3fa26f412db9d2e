//! The custom calls that factor matrices, and the factorisations that take a fixed number of steps.
//!
//! QR and LU follow LAPACK's conventions, so their factors are those of `geqrf` and `getrf`. A
//! complex triangular solve or Cholesky factor is the real one of twice the size, in which each
//! element is a 2 by 2 block.

use super::jacobi;
use super::matrix::{COLUMNS, ROWS, count};
use super::number::Number;
use crate::Direction::{Eq, Ge, Gt, Lt};
use crate::builder::Value;
use crate::*;

/// Columns that QR reflects one by one, before matmuls apply them to the rest. Each reflection
/// passes over the whole panel, and 64 columns fill half of the Tensor Engine.
const PANEL: usize = 64;
/// The most for a matrix's shorter side. The program for QR grows with it, as a triangular solve's
/// does, and the emulator's time for Jacobi's method with its cube.
const SHORTER_SIDE: usize = 4096;

/// Each takes a batch of m by n matrices, real or complex, and k is the lesser of m and n.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factorisation {
    /// (a) -> (R with the reflectors below it, their k factors)
    Qr,
    /// (reflectors, factors) -> the first n columns of their product
    Householder,
    /// (a) -> (vectors as columns, values in ascending order), from one triangle
    Eigh { lower: bool },
    /// (a) -> (values in descending order), or (values, U, V^H) with k or all vectors
    Svd,
    /// (a) -> (L and U, k pivots, the order of the rows)
    Lu,
}

impl Factorisation {
    /// The targets are XLA's, where it has one.
    pub fn of(op: &Op) -> Option<Self> {
        let Op::CustomCall(call) = op else {
            return None;
        };
        Some(match call.target.as_str() {
            "Qr" => Self::Qr,
            "ProductOfElementaryHouseholderReflectors" => Self::Householder,
            "Eigh" => Self::Eigh {
                lower: !call.backend_config.starts_with(b"0"),
            },
            "OpentrnSvd" => Self::Svd,
            "LuDecomposition" => Self::Lu,
            _ => return None,
        })
    }

    fn accepts(self, operands: &[&ArrayShape], results: &[&ArrayShape]) -> bool {
        let Some((&a, others)) = operands.split_first() else {
            return false;
        };
        let [ref batch @ .., m, n] = a.dims[..] else {
            return false;
        };
        let k = m.min(n);
        let is = |x: &ArrayShape, element, dims: &[usize]| {
            *x == ArrayShape::new(element, [batch, dims].concat())
        };
        let part = a.element.part();
        let fits = match (self, others, results) {
            (Self::Qr, &[], &[packed, taus]) => packed == a && is(taus, a.element, &[k]),
            (Self::Householder, &[taus], &[q]) => {
                let given = taus.dims.last().copied().unwrap_or(0);
                q == a && given <= n && n <= m && is(taus, a.element, &[given])
            }
            (Self::Eigh { .. }, &[], &[vectors, values]) => {
                m == n && vectors == a && is(values, part, &[n])
            }
            (Self::Svd, &[], &[values]) => is(values, part, &[k]),
            (Self::Svd, &[], &[values, u, vh]) => {
                let has = |[left, right]: [usize; 2]| {
                    is(u, a.element, &[m, left]) && is(vh, a.element, &[right, n])
                };
                is(values, part, &[k]) && (has([k, k]) || has([m, n]))
            }
            (Self::Lu, &[], &[packed, pivots, order]) => {
                let index = ElementType::S32;
                packed == a && is(pivots, index, &[k]) && is(order, index, &[m])
            }
            _ => false,
        };
        fits && part.is_float()
    }

    /// The arrays of `result`.
    pub(super) fn apply<'a>(
        self,
        x: &[Number<'a>],
        operands: &[&Shape],
        result: &Shape,
        widest: ElementType,
    ) -> Result<Vec<Number<'a>>> {
        let results = result.leaves();
        let arrays: Option<Vec<_>> = operands.iter().map(|shape| shape.as_array()).collect();
        if !arrays.is_some_and(|arrays| self.accepts(&arrays, &results)) {
            return Err(Error::malformed(
                "these are not the operands and results of the factorisation",
            ));
        }
        let a = x[0].as_matrices();
        if a.rows().min(a.columns()) > SHORTER_SIDE || a.rows().max(a.columns()) > 1 << 24 {
            return Err(Error::unsupported(format!(
                "factoring a matrix whose sides both exceed {SHORTER_SIDE}, or one of them 2^24"
            )));
        }
        let bits = a.re.element().mantissa_bits().min(widest.mantissa_bits());
        let epsilon = 0.5f64.powi(bits as i32);
        let factors = match self {
            _ if a.re.count() == 0 => results.iter().map(|shape| of_nothing(a, shape)).collect(),
            Self::Qr => qr(a).to_vec(),
            Self::Householder => {
                let taus = x[1].reshape(&[a.dims()[0], 1, x[1].re.count() / a.dims()[0]]);
                vec![householder(a, taus.as_matrices(), a.columns())]
            }
            Self::Eigh { lower } => jacobi::eigh(a.hermitian(lower), epsilon).to_vec(),
            Self::Svd => {
                let has_all = results.iter().skip(1).all(|vectors| {
                    vectors.dims[vectors.rank() - 2] == vectors.dims[vectors.rank() - 1]
                });
                jacobi::svd(a, (results.len() > 1).then_some(has_all), epsilon)
            }
            Self::Lu => lu(a).to_vec(),
        };
        let fitted = |(x, shape): (Number<'a>, &ArrayShape)| {
            let converted = x.map(|part| part.convert(shape.element.part()));
            converted.reshape(&shape.dims).of_kind(shape.element)
        };
        Ok(factors.into_iter().zip(results).map(fitted).collect())
    }
}

/// A factor of matrices with no elements: empty, an identity, or the rows in their order.
fn of_nothing<'a>(a: Number<'a>, shape: &ArrayShape) -> Number<'a> {
    let builder = a.re.graph();
    match shape.dims[..] {
        _ if shape.count() == 0 => builder
            .splat(&ArrayShape::new(ElementType::F32, [0]), 0)
            .into(),
        [.., rows, columns] if !shape.element.is_integer() => a.identity(rows, columns),
        _ => builder
            .iota(shape.element, &shape.dims, shape.rank() - 1)
            .into(),
    }
}

/// Gives R with the reflectors below it, and their factors as a row.
pub fn qr(a: Number) -> [Number; 2] {
    let width = PANEL.min(a.rows()).min(a.columns());
    let state = [a.slice(COLUMNS, 0..width), a.zeros(1, width)];
    let [panel, taus] = count(width, state, reflect_column);
    if width == a.columns() {
        return [panel, taus];
    }
    let right = reflected(a.slice(COLUMNS, width..a.columns()), panel, taus, true);
    if width == a.rows() {
        return [Number::concatenate(&[panel, right], COLUMNS), taus];
    }
    let [corner, later] = qr(right.slice(ROWS, width..a.rows()));
    let right = Number::concatenate(&[right.slice(ROWS, 0..width), corner], ROWS);
    [[panel, right], [taus, later]].map(|halves| Number::concatenate(&halves, COLUMNS))
}

/// Clears column `k` below the diagonal with `I - tau v v^H`, and keeps `v` there.
fn reflect_column<'a>(k: Value<'a>, [panel, taus]: [Number<'a>; 2]) -> [Number<'a>; 2] {
    let column = panel.at(COLUMNS, k);
    let is_head = column.lies(ROWS, Eq, k);
    let active = column.only(column.lies(ROWS, Ge, k));
    let scale = active.scale(&[ROWS]);
    let scaled = active / scale;
    let head = scaled.at(ROWS, k);
    let tail = scaled.only(!is_head);
    let rest = tail.abs_squared().sum(ROWS);
    let norm = (head.abs_squared() + rest).sqrt();
    let is_clear = rest.equals(0) & head.imag().equals(0);
    // The sign is the one that cannot cancel in `gap`.
    let beta = norm.negated_where(head.re.ge(0)).replace(is_clear, head.re);
    let gap = head - beta;
    let tau = (-gap / beta).only(!is_clear);
    let v = tail * (gap.conj() / gap.abs_squared()).only(!is_clear);
    let v = v.replace(is_head, beta.fill(1));
    let updated = panel - v * (tau.conj() * (v.conj() * panel).sum(ROWS));
    let stored = v
        .replace(is_head, beta * scale)
        .replace(column.lies(ROWS, Lt, k), column);
    [
        panel
            .replace(panel.lies(COLUMNS, Gt, k), updated)
            .replace(panel.lies(COLUMNS, Eq, k), stored),
        taus.replace(taus.lies(COLUMNS, Eq, k), tau),
    ]
}

/// `Q c`, or `Q^H c`, where Q is the product of a panel's reflectors. With them as the columns of V
/// and their factors on the diagonal of D, `Q = I - V (I + D triu(V^H V, 1))^-1 D V^H`.
fn reflected<'a>(c: Number<'a>, panel: Number<'a>, taus: Number<'a>, adjoint: bool) -> Number<'a> {
    let v = panel
        .identity(panel.rows(), panel.columns())
        .replace(panel.triangle(Gt), panel);
    let factors = if adjoint {
        taus.adjoint()
    } else {
        taus.transposed()
    };
    let overlaps = factors * v.conj().transposed_matmul(v);
    c - v.matmul(solve_unit(
        overlaps,
        factors * v.conj().transposed_matmul(c),
        adjoint,
    ))
}

/// The first `columns` of the product of the reflectors that [`qr`] gives.
pub fn householder<'a>(packed: Number<'a>, taus: Number<'a>, columns: usize) -> Number<'a> {
    let rows = packed.rows();
    let mut q = packed.identity(rows, columns);
    for start in (0..taus.columns()).step_by(PANEL).rev() {
        let span = start..taus.columns().min(start + PANEL);
        let panel = packed.slice(ROWS, start..rows).slice(COLUMNS, span.clone());
        let below = reflected(
            q.slice(ROWS, start..rows),
            panel,
            taus.slice(COLUMNS, span),
            false,
        );
        q = Number::concatenate(&[q.slice(ROWS, 0..start), below], ROWS);
    }
    q
}

/// With partial pivoting. The pivots are a row and the order a column, both of f32.
fn lu(a: Number) -> [Number; 3] {
    let steps = a.rows().min(a.columns());
    let pivots = a.zeros(1, steps).position(COLUMNS);
    let order = a.zeros(a.rows(), 1).position(ROWS);
    count(steps, [a, pivots.into(), order.into()], eliminate_column)
}

fn eliminate_column<'a>(k: Value<'a>, [a, pivots, order]: [Number<'a>; 3]) -> [Number<'a>; 3] {
    let column = a.at(COLUMNS, k);
    let is_open = column.lies(ROWS, Ge, k);
    let size = column.only(is_open).re.abs() + column.only(is_open).imag().abs();
    let wins =
        (size.equals(size.greatest(&[ROWS]).over(size.dims())) | size.differs(size)) & is_open;
    // Counted from the end, the first winner is the greatest.
    let from_end = -column.position(ROWS) + a.rows();
    let pivot = -from_end.replace(!wins, 0).greatest(&[ROWS]) + a.rows();
    let swapped = |x: Number<'a>| {
        x.replace(x.lies(ROWS, Eq, k), x.at(ROWS, pivot))
            .replace(x.lies(ROWS, Eq, pivot), x.at(ROWS, k))
    };
    let head = column.at(ROWS, pivot);
    let factors = swapped(column) / head.replace(head.largest_part().equals(0), head.re.fill(1));
    let upper = a.at(ROWS, pivot);
    let a = swapped(a);
    let is_below = a.lies(ROWS, Gt, k);
    [
        a.replace(is_below & a.lies(COLUMNS, Gt, k), a - factors * upper)
            .replace(is_below & a.lies(COLUMNS, Eq, k), factors),
        pivots.replace(pivots.lies(COLUMNS, Eq, k), pivot),
        swapped(order),
    ]
}

/// Alternates the rows, or the columns, of two batches.
fn woven<'a>(first: Value<'a>, second: Value<'a>, dim: usize) -> Value<'a> {
    let mut dims = first.dims().to_vec();
    let mut apart = dims.clone();
    apart.insert(dim + 1, 1);
    dims[dim] *= 2;
    let halves = [first, second].map(|half| half.reshape(&apart));
    first.graph().concatenate(&halves, dim + 1).reshape(&dims)
}

/// Each row becomes its real part and then its imaginary part.
fn as_real_rows(x: Number) -> Value {
    woven(x.re, x.imag(), ROWS)
}

fn from_real_rows(x: Value) -> Number {
    let [re, im] = [0, 1].map(|start| x.every(ROWS, start, 2, x.dims()[ROWS] / 2));
    Number::new(re, im)
}

/// The real matrices that act on [`as_real_rows`] as these act on complex ones.
fn as_real_blocks(a: Number) -> Value {
    woven(as_real_rows(a), as_real_rows(a.times_i()), COLUMNS)
}

/// Solves `a x = b`, taking the diagonal as ones and reading only one triangle.
fn solve_unit<'a>(a: Number<'a>, b: Number<'a>, lower: bool) -> Number<'a> {
    let op = Op::TriangularSolve(TriangularSolve {
        left_side: true,
        lower,
        unit_diagonal: true,
        transpose_a: false,
        conjugate_a: false,
    });
    let solve = |a: Value<'a>, b: Value<'a>| a.graph().emit(op, b.array_shape().clone(), &[a, b]);
    if a.im.is_none() && b.im.is_none() {
        return solve(a.re, b.re).into();
    }
    let strict = a.only(a.triangle(if lower { Gt } else { Lt }));
    from_real_rows(solve(as_real_blocks(strict), as_real_rows(b)))
}

pub fn triangular_solve<'a>(a: Number<'a>, b: Number<'a>, solve: TriangularSolve) -> Number<'a> {
    let flipped = |x: Number<'a>, flips: bool| if flips { x.transposed() } else { x };
    // x a = b is a' x' = b'.
    let is_transposed = solve.transpose_a == solve.left_side;
    let left = if solve.conjugate_a { a.conj() } else { a };
    let left = flipped(left.as_matrices(), is_transposed);
    let right = flipped(b.as_matrices(), !solve.left_side);
    let [left, right] = match solve.unit_diagonal {
        true => [left, right],
        false => [left, right].map(|x| x / left.diagonal()),
    };
    let x = solve_unit(left, right, solve.lower != is_transposed);
    flipped(x, !solve.left_side).reshape(b.dims())
}

pub fn cholesky(a: Number, lower: bool) -> Number {
    let whole = a.as_matrices().hermitian(lower);
    let blocks = as_real_blocks(whole);
    let op = Op::Cholesky { lower: true };
    let factor = blocks
        .graph()
        .emit(op, blocks.array_shape().clone(), &[blocks]);
    let factor = from_real_rows(factor.every(COLUMNS, 0, 2, whole.columns()));
    let factor = factor.replace(factor.triangle(Eq), factor.re);
    if lower { factor } else { factor.adjoint() }.reshape(a.dims())
}
