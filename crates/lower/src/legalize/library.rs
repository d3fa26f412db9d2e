//! Batch normalisation and the custom calls. Floats are computed in f32 and rounded once.

use std::f64::consts::FRAC_1_SQRT_2;

use opentrn_hlo::BinaryOp::*;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::reduce::each;
use super::value::V;
use super::{indexing, products, sort};

pub fn batch_norm<'a>(op: &Op, norm: BatchNorm, operands: &[V<'a>]) -> Vec<V<'a>> {
    let (element, operands) = (operands[0].element(), each(operands, V::f32));
    let (x, scale, others) = (operands[0], operands[1], other_dims(operands[0].rank(), &[&[norm.feature_index]]));
    let (sum, whole) = (|x: V<'a>| x.reduce(Add, &others), |vector: V<'a>| vector.spread(x.dims(), &others));
    let count = x.count() / scale.count();
    let (mean, variance) = match op {
        Op::BatchNormTraining(_) => {
            let centred = x - whole(sum(x) / count);
            (sum(x) / count, sum(centred * centred) / count)
        }
        Op::BatchNormInference(_) => (operands[3], operands[4]),
        _ => (operands[2], operands[3]),
    };
    let (centred, spread) = (x - whole(mean), (variance + f64::from(norm.epsilon())).rsqrt());
    // Spelt apart from `centred`, which would otherwise be stored between the two passes over `x`.
    let normalised = || (x + whole(-mean)) * whole(scale * spread) + whole(operands[2]);
    let results = match op {
        Op::BatchNormTraining(_) => vec![normalised(), mean, variance],
        Op::BatchNormInference(_) => vec![normalised()],
        _ => {
            let dy = operands[4];
            let (dscale, doffset) = (sum(dy * centred) * spread, sum(dy));
            vec![
                (dy - whole(doffset / count) - centred * whole(dscale * spread / count)) * whole(scale * spread),
                dscale,
                doffset,
            ]
        }
    };
    each(&results, |result| result.convert(element))
}

pub fn custom_call<'a>(call: KnownCall, operands: &[V<'a>], shapes: &[ArrayShape]) -> Vec<V<'a>> {
    if call == KnownCall::Identity {
        return operands.to_vec();
    }
    let (given, shape) = (operands[0], &shapes[0]);
    if shape.count() == 0 {
        return shapes.iter().map(|shape| given.graph.splat(shape, 0)).collect();
    }
    let (x, along) = (given.f32(), |x: V<'a>, op, dim| x.reduce(op, &[dim]).spread(x.dims(), &[dim]));
    let result = match call {
        KnownCall::Identity => unreachable!("handled above"),
        KnownCall::TopK { k } => return sort::top_k(given, k, true, shapes[1].element),
        KnownCall::ArgExtreme { dimension, largest } => {
            let (x, size) = (if given.element().is_float() { x } else { given }, x.dims()[dimension]);
            let wins = x.equals(along(x, if largest { Maximum } else { Minimum }, dimension)) | x.differs(x);
            x.graph
                .iota(S32, x.dims(), dimension)
                .replace(!wins, size - 1)
                .reduce(Minimum, &[dimension])
                .reshape(&shape.dims)
        }
        KnownCall::RmsNorm { dimension } => {
            let (squares, size) = ((x * x).reduce(Add, &[dimension]), x.dims()[dimension]);
            let scale = (squares / size + operands[2].f32().reshape(&[]).broadcast(squares.dims(), &[])).rsqrt();
            x * scale.spread(x.dims(), &[dimension])
                * operands[1].f32().reshape(&[size]).broadcast(x.dims(), &[dimension])
        }
        KnownCall::Softmax { dimension } => {
            let weights = (x - along(x, Maximum, dimension)).exp();
            weights / along(weights, Add, dimension)
        }
        KnownCall::Silu => x * x.unary(UnaryOp::Logistic),
        KnownCall::Gelu => x * (((x * FRAC_1_SQRT_2).unary(UnaryOp::Erf) + 1) / 2),
        KnownCall::Erf => x.unary(UnaryOp::Erf),
        KnownCall::ResizeNearest => [2, 1].into_iter().fold(given, |x, dim| resize(x, dim, shape.dims[dim])),
        KnownCall::ResizeNearestGrad => [1, 2].into_iter().fold(x, |dy, dim| resize_gradient(dy, dim, shape.dims[dim])),
    };
    vec![result.convert(shape.element)]
}

/// `dims` with one dimension replaced by others.
fn replaced(dims: &[usize], dim: usize, with: &[usize]) -> Vec<usize> {
    [&dims[..dim], with, &dims[dim + 1..]].concat()
}

/// For each of `to` positions, the nearest of `from`.
fn nearest(x: V, from: usize, to: usize) -> V {
    (x.graph.iota(U64, &[to], 0) * from / to).convert(S32)
}

fn resize(x: V, dim: usize, to: usize) -> V {
    let (from, shape) = (x.dims()[dim], ArrayShape::new(x.element(), replaced(x.dims(), dim, &[to])));
    if to.is_multiple_of(from) {
        return x.spread(&replaced(x.dims(), dim, &[from, to / from]), &[dim + 1]).reshape(&shape.dims);
    }
    let window_dims = other_dims(x.rank(), &[&[dim]]);
    let dims = IndexDims {
        window_dims,
        collapsed_dims: vec![dim],
        index_map: vec![dim],
        index_vector_dim: 1,
        ..IndexDims::default()
    };
    indexing::gather(x, nearest(x, from, to), &Gather { dims, slice_sizes: replaced(x.dims(), dim, &[1]) }, &shape)
}

fn resize_gradient(dy: V, dim: usize, from: usize) -> V {
    let to = dy.dims()[dim];
    if to.is_multiple_of(from) {
        return dy.reshape(&replaced(dy.dims(), dim, &[from, to / from])).reduce(Add, &[dim + 1]);
    }
    let hits = nearest(dy, from, to).broadcast(&[to, from], &[0]).equals(dy.graph.iota(S32, &[to, from], 1));
    let op = Op::Dot(Box::new(DotDims { lhs_contracting: vec![dim], rhs_contracting: vec![0], ..DotDims::default() }));
    let order = [&other_dims(dy.rank(), &[&[dim]])[..], &[dim]].concat();
    let shape = ArrayShape::new(F32, pick(&replaced(dy.dims(), dim, &[from]), &order));
    products::product(&op, &shape, dy, hits).transpose(&inverse(&order))
}
