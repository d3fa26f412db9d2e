//! Batch normalisation, linear algebra and the custom calls. Each is computed in f64 and rounded
//! once.

use std::cmp::Ordering;
use std::f64::consts::{SQRT_2, TAU};

use super::layout::transpose;
use super::reduce::{rows, top_k};
use super::{convert, scalar};
use crate::*;

fn wide(x: &Literal) -> Literal {
    convert(x, ElementType::F64)
}

fn narrow(values: impl IntoIterator<Item = f64>, shape: &ArrayShape) -> Literal {
    match shape.element {
        ElementType::F32 => {
            Literal::from_iter(shape.clone(), values.into_iter().map(|value| value as f32))
        }
        element => Literal::from_bits(
            shape.clone(),
            values.into_iter().map(|value| element.encode(value)),
        ),
    }
}

pub fn batch_norm(op: &Op, norm: BatchNorm, operands: &[Literal]) -> Vec<Literal> {
    let x = &operands[0];
    let shape = operands[0].shape();
    let features = shape.dims[norm.feature_index];
    let run = shape.strides()[norm.feature_index];
    // The runs of positions that share a feature.
    let runs = || (0..shape.count() / run.max(1)).map(|n| (n % features, n * run..(n + 1) * run));
    let count = (shape.count() / features) as f64;
    let sums = |term: &dyn Fn(usize, usize) -> f64| {
        let mut sums = vec![0.0; features];
        runs().for_each(|(f, run)| sums[f] += run.map(|at| term(f, at)).sum::<f64>());
        sums
    };
    let means = |term: &dyn Fn(usize, usize) -> f64| {
        sums(term)
            .into_iter()
            .map(|sum| sum / count)
            .collect::<Vec<_>>()
    };
    let whole = |value: &dyn Fn(usize, usize) -> f64| {
        narrow(
            runs().flat_map(|(f, run)| run.map(move |at| value(f, at))),
            shape,
        )
    };
    let vector = |values: Vec<f64>| narrow(values, &ArrayShape::new(shape.element, [features]));
    let given = |position: usize| wide(&operands[position]).as_slice::<f64>().to_vec();

    let (mean, variance) = match op {
        Op::BatchNormTraining(_) => {
            let mean = means(&|_, at| x.f64_at(at));
            (
                mean.clone(),
                means(&|f, at| (x.f64_at(at) - mean[f]).powi(2)),
            )
        }
        Op::BatchNormInference(_) => (given(3), given(4)),
        _ => (given(2), given(3)),
    };
    let scale = given(1);
    let spread = variance
        .iter()
        .map(|v| (v + f64::from(norm.epsilon())).sqrt().recip())
        .collect::<Vec<_>>();
    let normal = |f: usize, at| (x.f64_at(at) - mean[f]) * spread[f];
    if let Op::BatchNormGrad(_) = op {
        let dy = &operands[4];
        let dscale = sums(&|f, at| dy.f64_at(at) * normal(f, at));
        let doffset = sums(&|_, at| dy.f64_at(at));
        let dx = whole(&|f, at| {
            scale[f]
                * spread[f]
                * (dy.f64_at(at) - (doffset[f] + normal(f, at) * dscale[f]) / count)
        });
        return vec![dx, vector(dscale), vector(doffset)];
    }
    let offset = given(2);
    let y = whole(&|f, at| normal(f, at) * scale[f] + offset[f]);
    if let Op::BatchNormTraining(_) = op {
        vec![y, vector(mean), vector(variance)]
    } else {
        vec![y]
    }
}

/// Each matrix of a batch, transposed if asked.
fn matrices(x: &Literal, transposed: bool) -> Literal {
    let mut order: Vec<_> = (0..x.shape().rank()).collect();
    order[x.shape().rank() - 2..].rotate_left(transposed.into());
    transpose(x, &order)
}

/// The other triangle is zero. A matrix that is not positive definite gives NaNs.
pub fn cholesky(a: &Literal, lower: bool) -> Literal {
    let mut l = wide(&matrices(a, !lower));
    let n = a.shape().dims[a.shape().rank() - 1];
    for l in l.as_mut_slice::<f64>().chunks_mut(n * n) {
        for (row, column) in (0..n * n).map(|at| (at / n, at % n)) {
            let rest = || {
                l[row * n + column]
                    - (0..column)
                        .map(|k| l[row * n + k] * l[column * n + k])
                        .sum::<f64>()
            };
            l[row * n + column] = match column.cmp(&row) {
                Ordering::Less => rest() / l[column * n + column],
                Ordering::Equal => rest().sqrt(),
                Ordering::Greater => 0.0,
            };
        }
    }
    matrices(&convert(&l, a.shape().element), !lower)
}

pub fn triangular_solve(a: &Literal, b: &Literal, solve: TriangularSolve) -> Literal {
    // x a = b is a' x' = b'.
    let flipped = solve.transpose_a == solve.left_side;
    let a = wide(&matrices(a, flipped));
    let mut x = wide(&matrices(b, !solve.left_side));
    let [.., n, m] = x.shape().dims[..] else {
        unreachable!("verified")
    };
    let order: Vec<_> = if solve.lower != flipped {
        (0..n).collect()
    } else {
        (0..n).rev().collect()
    };
    for (a, x) in a
        .as_slice::<f64>()
        .chunks(n * n)
        .zip(x.as_mut_slice::<f64>().chunks_mut(n * m))
    {
        for (solved, &row) in order.iter().enumerate() {
            for column in 0..m {
                let known: f64 = order[..solved]
                    .iter()
                    .map(|&k| a[row * n + k] * x[k * m + column])
                    .sum();
                x[row * m + column] = (x[row * m + column] - known)
                    / if solve.unit_diagonal {
                        1.0
                    } else {
                        a[row * n + row]
                    };
            }
        }
    }
    matrices(&convert(&x, b.shape().element), !solve.left_side)
}

pub fn custom_call(
    call: KnownCall,
    mut operands: Vec<Literal>,
    shapes: &[&ArrayShape],
) -> Vec<Literal> {
    if let KnownCall::Identity | KnownCall::Print = call {
        operands.truncate(shapes.len());
        return operands;
    }
    let x = &operands[0];
    let shape = shapes[0];
    let each = |function: fn(f64) -> f64| {
        narrow((0..shape.count()).map(|at| function(x.f64_at(at))), shape)
    };
    let by_row = |dimension, function: &dyn Fn(Vec<f64>) -> Vec<f64>| {
        let mut y = vec![0.0; shape.count()];
        for row in rows(shape, dimension) {
            row.iter()
                .zip(function(row.iter().map(|&at| x.f64_at(at)).collect()))
                .for_each(|(&at, value)| y[at] = value);
        }
        narrow(y, shape)
    };
    vec![match call {
        KnownCall::Identity | KnownCall::Print => unreachable!("handled above"),
        KnownCall::TopK { k } => return top_k(x, k, true, shapes[1]),
        KnownCall::ArgExtreme { dimension, largest } => {
            let wanted = if largest {
                Ordering::Greater
            } else {
                Ordering::Less
            };
            let beats = |a, b| {
                scalar::order(x.shape().element, false, x.bits_at(a), x.bits_at(b))
                    .map_or(!x.f64_at(b).is_nan(), |order| order == wanted)
            };
            let best = |row: Vec<usize>| {
                (0..row.len()).fold(0, |best, next| {
                    if beats(row[next], row[best]) {
                        next
                    } else {
                        best
                    }
                }) as u64
            };
            Literal::from_bits(shape.clone(), rows(x.shape(), dimension).map(best))
        }
        KnownCall::RmsNorm { dimension } => by_row(dimension, &|row| {
            let root = (row.iter().map(|value| value * value).sum::<f64>() / row.len() as f64
                + operands[2].f64_at(0))
            .sqrt();
            row.iter()
                .enumerate()
                .map(|(index, value)| value / root * operands[1].f64_at(index))
                .collect()
        }),
        KnownCall::Softmax { dimension } => by_row(dimension, &|row| {
            let greatest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let total: f64 = row.iter().map(|value| (value - greatest).exp()).sum();
            row.iter()
                .map(|value| (value - greatest).exp() / total)
                .collect()
        }),
        KnownCall::Silu => each(|x| x * scalar::logistic(x)),
        KnownCall::Gelu => each(|x| x * libm::erfc(-x / SQRT_2) / 2.0),
        KnownCall::GeluTanh => each(|x| {
            let [linear, cubic] = KnownCall::GELU_TANH_FACTORS;
            x * scalar::logistic(x * (linear + cubic * x * x))
        }),
        KnownCall::GeluSlope => {
            each(|x| libm::erfc(-x / SQRT_2) / 2.0 + x * (-x * x / 2.0).exp() / TAU.sqrt())
        }
        KnownCall::SiluSlope => each(|x| scalar::logistic(x) * (1.0 + x * scalar::logistic(-x))),
        KnownCall::SoftmaxGrad { dimension } => {
            let y = &operands[1];
            let mut dx = vec![0.0; shape.count()];
            for row in rows(shape, dimension) {
                let mean: f64 = row.iter().map(|&at| x.f64_at(at) * y.f64_at(at)).sum();
                row.into_iter()
                    .for_each(|at| dx[at] = y.f64_at(at) * (x.f64_at(at) - mean));
            }
            narrow(dx, shape)
        }
        KnownCall::ResizeBilinear(sampling) => {
            let resized = [1, 2].into_iter().fold(wide(x), |x, dim| {
                interpolate(&x, dim, shape.dims[dim], sampling)
            });
            convert(&resized, shape.element)
        }
        KnownCall::Erf => each(libm::erf),
        KnownCall::ResizeNearest(sampling) => {
            let x = convert(x, shape.element);
            Literal::from_bits(
                shape.clone(),
                nearest(x.shape(), shape, sampling).map(|at| x.bits_at(at)),
            )
        }
        KnownCall::ResizeNearestGrad(sampling) => {
            let mut dx = vec![0.0; shape.count()];
            nearest(shape, x.shape(), sampling)
                .enumerate()
                .for_each(|(from, to)| dx[to] += x.f64_at(from));
            narrow(dx, shape)
        }
    }]
}

/// For each element of the resized image, its position in the original.
fn nearest(
    original: &ArrayShape,
    resized: &ArrayShape,
    sampling: Sampling,
) -> impl Iterator<Item = usize> + use<> {
    let (&[_, h, w, channels], &[batch, rows, columns, _]) =
        (&original.dims[..], &resized.dims[..])
    else {
        unreachable!("verified")
    };
    (0..batch * rows * columns).flat_map(move |pixel| {
        let image = pixel / (rows * columns);
        let row = pixel / columns % rows;
        let column = pixel % columns;
        let start = ((image * h + sampling.nearest(row, h, rows)) * w
            + sampling.nearest(column, w, columns))
            * channels;
        start..start + channels
    })
}

/// Resizes one dimension linearly.
fn interpolate(x: &Literal, dim: usize, to: usize, sampling: Sampling) -> Literal {
    let from = x.shape().dims[dim];
    let run = x.shape().strides()[dim];
    let mut shape = x.shape().clone();
    shape.dims[dim] = to;
    let value = |at: usize| {
        let (neighbours, share) = sampling.between(at / run % to, from, to);
        let [first, second] =
            neighbours.map(|index| x.f64_at((at / run / to * from + index) * run + at % run));
        first * (1.0 - share) + second * share
    };
    narrow((0..shape.count()).map(value), &shape)
}
