//! Batch normalisation and the custom calls. Floats are computed in f32 and rounded once.

mod resize;

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use opentrn_hlo::BinaryOp::*;
use opentrn_hlo::*;

use super::reduce::each;
use super::sort;
use super::top_k::first_extreme;
use super::value::V;

pub fn batch_norm<'a>(op: &Op, norm: BatchNorm, operands: &[V<'a>]) -> Vec<V<'a>> {
    let element = operands[0].element();
    let operands = each(operands, V::f32);
    let x = operands[0];
    let scale = operands[1];
    let others = other_dims(operands[0].rank(), &[&[norm.feature_index]]);
    let sum = |x: V<'a>| x.reduce(Add, &others);
    let whole = |vector: V<'a>| vector.spread(x.dims(), &others);
    let count = x.count() / scale.count();
    let (mean, variance) = match op {
        Op::BatchNormTraining(_) => {
            let shortfall = whole(sum(x) / count) - x;
            (sum(x) / count, sum(shortfall * shortfall) / count)
        }
        Op::BatchNormInference(_) => (operands[3], operands[4]),
        _ => (operands[2], operands[3]),
    };
    let spread = (variance + f64::from(norm.epsilon())).rsqrt();
    // Each pass over `x` spells its distance from the mean in its own way, or that would be stored.
    let normalised = || (x + whole(-mean)) * whole(scale * spread) + whole(operands[2]);
    let results = match op {
        Op::BatchNormTraining(_) => vec![normalised(), mean, variance],
        Op::BatchNormInference(_) => vec![normalised()],
        _ => {
            let dy = operands[4];
            let dscale = sum(dy * (x - whole(mean))) * spread;
            let doffset = sum(dy);
            vec![
                (dy - whole(doffset / count) + (-x + whole(mean)) * whole(dscale * spread / count))
                    * whole(scale * spread),
                dscale,
                doffset,
            ]
        }
    };
    each(&results, |result| result.convert(element))
}

pub fn custom_call<'a>(call: KnownCall, operands: &[V<'a>], shapes: &[ArrayShape]) -> Vec<V<'a>> {
    if let KnownCall::Identity | KnownCall::Print = call {
        return operands[..shapes.len()].to_vec();
    }
    let given = operands[0];
    let shape = &shapes[0];
    if shape.count() == 0 {
        return shapes
            .iter()
            .map(|shape| given.graph.splat(shape, 0))
            .collect();
    }
    let x = given.f32();
    let along = |x: V<'a>, op, dim| x.reduce(op, &[dim]).spread(x.dims(), &[dim]);
    let result = match call {
        KnownCall::Identity | KnownCall::Print => unreachable!("handled above"),
        KnownCall::TopK { k } => return sort::top_k(given, k, true, shapes[1].element),
        KnownCall::ArgExtreme { dimension, largest } => {
            first_extreme(given, dimension, largest)[1].reshape(&shape.dims)
        }
        KnownCall::RmsNorm { dimension } => {
            let squares = (x * x).reduce(Add, &[dimension]);
            let size = x.dims()[dimension];
            let scale = (squares / size
                + operands[2]
                    .f32()
                    .reshape(&[])
                    .broadcast(squares.dims(), &[]))
            .rsqrt();
            x * scale.spread(x.dims(), &[dimension])
                * operands[1]
                    .f32()
                    .reshape(&[size])
                    .broadcast(x.dims(), &[dimension])
        }
        KnownCall::Softmax { dimension } => {
            let weights = (x - along(x, Maximum, dimension)).exp();
            weights / along(weights, Add, dimension)
        }
        KnownCall::Silu => x * x.unary(UnaryOp::Logistic),
        KnownCall::SiluSlope => {
            x.unary(UnaryOp::Logistic) * (x * (-x).unary(UnaryOp::Logistic) + 1)
        }
        KnownCall::Gelu => x * normal_distribution(x),
        KnownCall::GeluSlope => {
            normal_distribution(x) + x * (x * x * -0.5).exp() * TAU.sqrt().recip()
        }
        KnownCall::GeluTanh => {
            let [linear, cubic] = KnownCall::GELU_TANH_FACTORS;
            x * (x * (x * x * cubic + linear)).unary(UnaryOp::Logistic)
        }
        KnownCall::SoftmaxGrad { dimension } => {
            let y = operands[1].f32();
            y * (x - along(x * y, Add, dimension))
        }
        KnownCall::Erf => x.unary(UnaryOp::Erf),
        KnownCall::ResizeNearest(sampling) => resize::nearest(given, &shape.dims, sampling),
        KnownCall::ResizeNearestGrad(sampling) => {
            resize::nearest_gradient(x, &shape.dims, sampling)
        }
        KnownCall::ResizeBilinear(sampling) => resize::bilinear(x, &shape.dims, sampling),
    };
    vec![result.convert(shape.element)]
}

/// The cumulative one.
fn normal_distribution(x: V) -> V {
    ((x * FRAC_1_SQRT_2).unary(UnaryOp::Erf) + 1) / 2
}
