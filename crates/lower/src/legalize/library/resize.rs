//! Resizing images, in NHWC order, one dimension at a time.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use crate::legalize::value::V;
use crate::legalize::{indexing, products};

/// Each row and column has an entry in a table. No image has as many.
const MOST_POSITIONS: usize = 1 << 24;

pub fn nearest<'a>(x: V<'a>, dims: &[usize], sampling: Sampling) -> V<'a> {
    [2, 1].into_iter().fold(x, |x, dim| {
        let from = x.dims()[dim];
        let to = dims[dim];
        if repeats(from, to, sampling) {
            let repeated = x.spread(&replaced(x.dims(), dim, &[from, to / from]), &[dim + 1]);
            return repeated.reshape(&replaced(x.dims(), dim, &[to]));
        }
        take(
            x,
            dim,
            table(x, S32, to, |at| sampling.nearest(at, from, to) as f64),
        )
    })
}

pub fn nearest_gradient<'a>(dy: V<'a>, dims: &[usize], sampling: Sampling) -> V<'a> {
    [1, 2].into_iter().fold(dy, |dy, dim| {
        let from = dims[dim];
        let to = dy.dims()[dim];
        if repeats(from, to, sampling) {
            return dy
                .reshape(&replaced(dy.dims(), dim, &[from, to / from]))
                .reduce(BinaryOp::Add, &[dim + 1]);
        }
        let sources = table(dy, S32, to, |at| sampling.nearest(at, from, to) as f64);
        let hits = sources
            .broadcast(&[to, from], &[0])
            .equals(dy.graph.iota(S32, &[to, from], 1));
        let dot = DotDims {
            lhs_contracting: vec![dim],
            rhs_contracting: vec![0],
            ..DotDims::default()
        };
        let order = [&other_dims(dy.rank(), &[&[dim]])[..], &[dim]].concat();
        let shape = ArrayShape::new(F32, pick(&replaced(dy.dims(), dim, &[from]), &order));
        products::product(&Op::Dot(Box::new(dot)), &shape, dy, hits).transpose(&inverse(&order))
    })
}

pub fn bilinear<'a>(x: V<'a>, dims: &[usize], sampling: Sampling) -> V<'a> {
    [2, 1].into_iter().fold(x, |x, dim| {
        let to = dims[dim];
        let between = |at| sampling.between(at, x.dims()[dim], to);
        let [first, second] =
            [0, 1].map(|side| take(x, dim, table(x, S32, to, |at| between(at).0[side] as f64)));
        let share = table(x, F32, to, |at| between(at).1);
        let whole = |weights: V<'a>| weights.broadcast(first.dims(), &[dim]);
        first * whole(-share + 1) + second * whole(share)
    })
}

/// Whether each pixel is just repeated.
fn repeats(from: usize, to: usize, sampling: Sampling) -> bool {
    from == to || (to.is_multiple_of(from) && sampling != Sampling::AlignedCorners)
}

/// `dims` with one dimension replaced by others.
fn replaced(dims: &[usize], dim: usize, with: &[usize]) -> Vec<usize> {
    [&dims[..dim], with, &dims[dim + 1..]].concat()
}

/// A constant vector in the graph of `x`.
fn table(x: V, element: ElementType, length: usize, entry: impl Fn(usize) -> f64) -> V {
    let shape = ArrayShape::new(element, [length]);
    if length > MOST_POSITIONS {
        return x.graph.refuse(
            format!("an image of more than {MOST_POSITIONS} rows or columns"),
            &shape,
        );
    }
    x.graph.constant(Literal::from_bits(
        shape,
        (0..length).map(|at| element.encode(entry(at))),
    ))
}

fn take<'a>(x: V<'a>, dim: usize, indices: V<'a>) -> V<'a> {
    let dims = IndexDims {
        window_dims: other_dims(x.rank(), &[&[dim]]),
        collapsed_dims: vec![dim],
        index_map: vec![dim],
        index_vector_dim: 1,
        ..IndexDims::default()
    };
    let shape = ArrayShape::new(x.element(), replaced(x.dims(), dim, indices.dims()));
    indexing::gather(
        x,
        indices,
        &Gather {
            dims,
            slice_sizes: replaced(x.dims(), dim, &[1]),
        },
        &shape,
    )
}
