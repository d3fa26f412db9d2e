//! Cholesky factors and triangular solves, by halving the matrix until it is one element. They stay
//! in f32 whatever `--auto-cast` says.

use opentrn_hlo::ElementType::F32;
use opentrn_hlo::*;

use super::value::V;

/// The program has a few nests for each row, so this keeps compiling to seconds.
const SIZE: usize = 1024;

/// A batch of matrices as `[batch, rows, columns]`.
fn matrices(x: V) -> V {
    let [.., rows, columns] = *x.dims() else {
        unreachable!("verified")
    };
    x.f32()
        .reshape(&[x.count() / (rows * columns), rows, columns])
}

fn flip(x: V, transposed: bool) -> V {
    if transposed {
        x.transpose(&[0, 2, 1])
    } else {
        x
    }
}

/// `c - a b`
fn less_product<'a>(c: V<'a>, a: V<'a>, b: V<'a>) -> V<'a> {
    let dims = DotDims {
        lhs_batch: vec![0],
        rhs_batch: vec![0],
        lhs_contracting: vec![2],
        rhs_contracting: vec![1],
    };
    c - c.graph.emit(
        Op::Dot(Box::new(dims)),
        c.shape().with_element(F32),
        &[a, b],
    )
}

/// The top left, bottom left and bottom right quarters.
fn quarters(a: V) -> [V; 3] {
    let first = 0..a.dims()[1] / 2;
    let second = a.dims()[1] / 2..a.dims()[1];
    [(&first, &first), (&second, &first), (&second, &second)]
        .map(|(rows, columns)| a.slice(1, rows.clone()).slice(2, columns.clone()))
}

/// Solves `a x = b`, reading only the lower triangle.
fn solve_lower<'a>(a: V<'a>, b: V<'a>, unit_diagonal: bool) -> V<'a> {
    let size = a.dims()[1];
    if size == 1 {
        return if unit_diagonal {
            b
        } else {
            b / a.broadcast(b.dims(), &[0, 1, 2])
        };
    }
    let [top, below, corner] = quarters(a);
    let first = solve_lower(top, b.slice(1, 0..size / 2), unit_diagonal);
    let second = solve_lower(
        corner,
        less_product(b.slice(1, size / 2..size), below, first),
        unit_diagonal,
    );
    a.graph.concatenate(&[first, second], 1)
}

fn factor_lower(a: V) -> V {
    if a.dims()[1] == 1 {
        return a.sqrt();
    }
    let [top, below, corner] = quarters(a);
    let top = factor_lower(top);
    let beside = solve_lower(top, flip(below, true), false);
    let corner = factor_lower(less_product(corner, flip(beside, true), beside));
    let bottom = a.graph.concatenate(&[flip(beside, true), corner], 2);
    a.graph
        .concatenate(&[top.pad_dim(2, 0, corner.dims()[2] as i64, 0), bottom], 1)
}

fn too_large<'a>(a: V<'a>, result: V<'a>) -> Option<V<'a>> {
    (a.dims()[a.rank() - 1] > SIZE).then(|| {
        a.graph
            .refuse(format!("matrices of more than {SIZE} rows"), result.shape())
    })
}

pub fn cholesky(a: V, lower: bool) -> V {
    too_large(a, a).unwrap_or_else(|| {
        flip(factor_lower(flip(matrices(a), !lower)), !lower)
            .reshape(a.dims())
            .convert(a.element())
    })
}

pub fn triangular_solve<'a>(a: V<'a>, b: V<'a>, solve: TriangularSolve) -> V<'a> {
    too_large(a, b).unwrap_or_else(|| {
        // x a = b is a' x' = b', and an upper triangle is a lower one backwards.
        let transposed = solve.transpose_a == solve.left_side;
        let backwards = |x: V<'a>, dims: &[usize]| {
            if solve.lower == transposed {
                x.reverse(dims)
            } else {
                x
            }
        };
        let a = backwards(flip(matrices(a), transposed), &[1, 2]);
        let right = backwards(flip(matrices(b), !solve.left_side), &[1]);
        flip(
            backwards(solve_lower(a, right, solve.unit_diagonal), &[1]),
            !solve.left_side,
        )
        .reshape(b.dims())
        .convert(b.element())
    })
}
