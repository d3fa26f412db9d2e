//! The custom calls whose meaning is known.

use crate::{ArrayShape, CustomCall, ElementType, Error, Result, Shape};

/// A custom call, decoded from its target and configuration. Results are converted to the declared types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KnownCall {
    /// (x) -> x
    Identity,
    /// (x) -> (values, indices), along the last dimension, largest first.
    TopK { k: usize },
    /// (x) -> the first position of the greatest or least element, where NaN wins.
    ArgExtreme { dimension: usize, largest: bool },
    /// (x, weight, epsilon) -> x * weight / sqrt(mean(x * x) + epsilon)
    RmsNorm { dimension: usize },
    /// (x) -> x * logistic(x)
    Silu,
    /// (x) -> x * (1 + erf(x / sqrt(2))) / 2
    Gelu,
    /// (x) -> erf(x)
    Erf,
    /// (x) -> exp(x) / sum(exp(x))
    Softmax { dimension: usize },
    /// (x) -> x resized, in NHWC order: row `i` of the result is row `i * from / to` of x.
    ResizeNearest,
    /// (dy) -> the gradient of `ResizeNearest`.
    ResizeNearestGrad,
}

impl CustomCall {
    /// Decodes the call and checks its shapes. Gives "not supported" for any other target.
    pub fn known(&self, operands: &[&Shape], result: &Shape) -> Result<KnownCall> {
        use KnownCall::*;
        let config = String::from_utf8_lossy(&self.backend_config);
        let config = config.trim().trim_matches('"');
        let first = operands.first().and_then(|shape| shape.as_array());
        let dimension = || {
            let rank = first.map_or(0, ArrayShape::rank) as i64;
            let dimension = config.parse::<i64>().ok().filter(|dimension| (-rank..rank).contains(dimension));
            let problem =
                || format!("the backend_config of {} must be a dimension of its operand, not {config:?}", self.target);
            dimension.map(|dimension| dimension.rem_euclid(rank) as usize).ok_or_else(|| Error::malformed(problem()))
        };
        let call = match self.target.as_str() {
            "AwsNeuronTransferWithStaticRing" | "Sharding" => Identity,
            "AwsNeuronTopK" | "TopK" => {
                let k = result.leaves().first().and_then(|values| values.dims.last().copied()).unwrap_or(0);
                if config.parse().is_ok_and(|given: usize| given != k) {
                    return Err(Error::malformed(format!(
                        "k is {config} in the backend_config, but {k} in the result"
                    )));
                }
                TopK { k }
            }
            "AwsNeuronArgMax" => ArgExtreme { dimension: dimension()?, largest: true },
            "AwsNeuronArgMin" => ArgExtreme { dimension: dimension()?, largest: false },
            "AwsNeuronRmsNorm" => RmsNorm { dimension: dimension()? },
            "AwsNeuronSoftmax" => Softmax { dimension: dimension()? },
            "AwsNeuronSilu" => Silu,
            "AwsNeuronGelu" => Gelu,
            "AwsNeuronErf" => Erf,
            "ResizeNearest" | "ResizeNearestGrad" if config.contains('1') => {
                return Err(Error::unsupported(format!("{} with aligned corners or half-pixel centres", self.target)));
            }
            "ResizeNearest" => ResizeNearest,
            "ResizeNearestGrad" => ResizeNearestGrad,
            target => return Err(Error::unsupported(format!("the custom call {target:?}"))),
        };
        match call.accepts(operands, result) {
            true => Ok(call),
            false => Err(Error::malformed(format!("these are not the operands and result of {}", self.target))),
        }
    }
}

impl KnownCall {
    fn accepts(self, operands: &[&Shape], result: &Shape) -> bool {
        use KnownCall::*;
        let arrays: Option<Vec<_>> = operands.iter().map(|shape| shape.as_array()).collect();
        let maps = |x: &ArrayShape, y: &ArrayShape| x.dims == y.dims && x.element.is_float() && y.element.is_float();
        match (self, arrays.as_deref().unwrap_or_default(), result) {
            (Identity, ..) => operands == [result],
            (TopK { k }, [x], Shape::Tuple(parts)) => match (&parts[..], x.dims.split_last()) {
                ([Shape::Array(values), Shape::Array(indices)], Some((&size, outer))) => {
                    let dims = [outer, &[k]].concat();
                    k <= size
                        && indices.dims == dims
                        && indices.element.is_integer()
                        && *values == ArrayShape::new(x.element, dims)
                }
                _ => false,
            },
            (ArgExtreme { dimension, .. }, [x], Shape::Array(y)) => {
                y.element.is_integer() && x.dims[dimension] > 0 && y.count() * x.dims[dimension] == x.count()
            }
            (RmsNorm { dimension }, [x, weight, epsilon], Shape::Array(y)) => {
                maps(x, y) && weight.count() == x.dims[dimension] && epsilon.count() == 1
            }
            (Silu | Gelu | Erf | Softmax { .. }, [x], Shape::Array(y)) => maps(x, y),
            (ResizeNearest | ResizeNearestGrad, [x], Shape::Array(y)) => match (&x.dims[..], &y.dims[..]) {
                (&[n, h, w, c], &[m, rows, columns, d]) => {
                    (n, c) == (m, d) && h.min(w).min(rows).min(columns) > 0 && y.element != ElementType::Pred
                }
                _ => false,
            },
            _ => false,
        }
    }
}
