//! The custom calls whose meaning is known.

use crate::{ArrayShape, CustomCall, ElementType, Error, Result, Sampling, Shape};

/// A custom call, decoded from its target and configuration. Results are converted to the declared
/// types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KnownCall {
    /// (x, ...) -> the same arrays. A marker, or a hint to the vendor's compiler.
    Identity,
    /// (x, ...) -> no array, or the same ones. On a chip it also prints them.
    Print,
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
    /// (x) -> x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2
    GeluTanh,
    /// (x) -> the derivative of `Gelu` at x
    GeluSlope,
    /// (x) -> the derivative of `Silu` at x
    SiluSlope,
    /// (x) -> erf(x)
    Erf,
    /// (x) -> exp(x) / sum(exp(x))
    Softmax { dimension: usize },
    /// (dy, y) -> y * (dy - sum(dy * y)), where y is what `Softmax` gave.
    SoftmaxGrad { dimension: usize },
    /// (x) -> x resized, in NHWC order.
    ResizeNearest(Sampling),
    /// (dy) -> the gradient of `ResizeNearest`.
    ResizeNearestGrad(Sampling),
    /// (x) -> x resized, in NHWC order.
    ResizeBilinear(Sampling),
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
            let dimension = config
                .parse::<i64>()
                .ok()
                .filter(|dimension| (-rank..rank).contains(dimension));
            let problem = || {
                format!(
                    "the backend_config of {} must be a dimension of its operand, not {config:?}",
                    self.target
                )
            };
            dimension
                .map(|dimension| dimension.rem_euclid(rank) as usize)
                .ok_or_else(|| Error::malformed(problem()))
        };
        // torch-xla writes a digit for `align_corners`, and one for `half_pixel_centers`.
        let sampling = || match config {
            "10" => Ok(Sampling::AlignedCorners),
            "01" => Ok(Sampling::HalfPixel),
            _ if !config.contains('1') && !config.contains("true") => Ok(Sampling::Scaled),
            _ => Err(Error::unsupported(format!(
                "{} with the backend_config {config:?}",
                self.target
            ))),
        };
        let call = match self.target.as_str() {
            "AwsNeuronTransferWithStaticRing"
            | "AwsNeuronLNCShardingConstraint"
            | "AwsNeuronModuleMarkerStart-Forward"
            | "AwsNeuronModuleMarkerStart-Backward"
            | "AwsNeuronModuleMarkerEnd-Forward"
            | "AwsNeuronModuleMarkerEnd-Backward"
            | "NeuronBoundaryMarker-Start"
            | "NeuronBoundaryMarker-End"
            | "Sharding" => Identity,
            "AwsNeuronTopK" | "TopK" => {
                let k = result
                    .leaves()
                    .first()
                    .and_then(|values| values.dims.last().copied())
                    .unwrap_or(0);
                if config.parse().is_ok_and(|given: usize| given != k) {
                    return Err(Error::malformed(format!(
                        "k is {config} in the backend_config, but {k} in the result"
                    )));
                }
                TopK { k }
            }
            "AwsNeuronArgMax" => ArgExtreme {
                dimension: dimension()?,
                largest: true,
            },
            "AwsNeuronArgMin" => ArgExtreme {
                dimension: dimension()?,
                largest: false,
            },
            "AwsNeuronRmsNorm" => RmsNorm {
                dimension: dimension()?,
            },
            "AwsNeuronSoftmax" => Softmax {
                dimension: dimension()?,
            },
            "AwsNeuronSilu" => Silu,
            "AwsNeuronGelu" => Gelu,
            "AwsNeuronErf" => Erf,
            "AwsNeuronGeluApprxTanh" => GeluTanh,
            "AwsNeuronGeluBackward" => GeluSlope,
            "AwsNeuronSiluBackward" => SiluSlope,
            "AwsNeuronSoftmaxBackward" => SoftmaxGrad {
                dimension: dimension()?,
            },
            "ResizeNearest" => ResizeNearest(sampling()?),
            "ResizeNearestGrad" => ResizeNearestGrad(sampling()?),
            "ResizeBilinear" => ResizeBilinear(sampling()?),
            "AwsNeuronDevicePrint" => Print,
            target @ "AwsNeuronCustomNativeKernel" => {
                let why = "whose kernel is in a private form of the vendor's; call the NKI kernel \
                     through opentrn";
                return Err(Error::unsupported(format!(
                    "the custom call {target:?}, {why}"
                )));
            }
            target @ ("AwsNeuronDropoutMaskV1" | "AwsNeuronIntMatmult") => {
                return Err(Error::unsupported(format!(
                    "the custom call {target:?}, whose operands are not documented"
                )));
            }
            target @ "AwsNeuronRmsNormBackward" => {
                return Err(Error::unsupported(format!(
                    "the custom call {target:?}, whose operands do not determine the gradient: \
                     they have the norm's result, but not its input"
                )));
            }
            target => return Err(Error::unsupported(format!("the custom call {target:?}"))),
        };
        match call.accepts(operands, result) {
            true => Ok(call),
            false => Err(Error::malformed(format!(
                "these are not the operands and result of {}",
                self.target
            ))),
        }
    }
}

/// The value of `key` in a configuration such as `a=1,b=2` or `a=1;b=2;`.
pub fn setting<'a>(config: &'a str, key: &str) -> Option<&'a str> {
    let separator = if config.contains(';') { ';' } else { ',' };
    config
        .trim_matches('"')
        .split(separator)
        .find_map(|entry| entry.trim().strip_prefix(key)?.strip_prefix('='))
}

impl KnownCall {
    /// The factors of `x` and of `x^3` in the logistic function that gives `GeluTanh`.
    pub const GELU_TANH_FACTORS: [f64; 2] = {
        let slope = std::f64::consts::FRAC_2_SQRT_PI * std::f64::consts::SQRT_2;
        [slope, 0.044715 * slope]
    };

    fn accepts(self, operands: &[&Shape], result: &Shape) -> bool {
        use KnownCall::*;
        let arrays: Option<Vec<_>> = operands.iter().map(|shape| shape.as_array()).collect();
        let maps = |x: &ArrayShape, y: &ArrayShape| {
            x.dims == y.dims && x.element.is_float() && y.element.is_float()
        };
        match (self, arrays.as_deref().unwrap_or_default(), result) {
            (Print, ..) if result.leaf_count() == 0 => true,
            (Identity | Print, ..) => operands
                .iter()
                .flat_map(|shape| shape.leaves())
                .eq(result.leaves()),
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
                y.element.is_integer()
                    && x.dims[dimension] > 0
                    && y.count() * x.dims[dimension] == x.count()
            }
            (RmsNorm { dimension }, [x, weight, epsilon], Shape::Array(y)) => {
                maps(x, y) && weight.count() == x.dims[dimension] && epsilon.count() == 1
            }
            (
                Silu | SiluSlope | Gelu | GeluTanh | GeluSlope | Erf | Softmax { .. },
                [x],
                Shape::Array(y),
            ) => maps(x, y),
            (SoftmaxGrad { .. }, [dy, y], Shape::Array(dx)) => maps(dy, dx) && maps(y, dx),
            (ResizeNearest(_) | ResizeNearestGrad(_) | ResizeBilinear(_), [x], Shape::Array(y)) => {
                match (&x.dims[..], &y.dims[..]) {
                    (&[n, h, w, c], &[m, rows, columns, d]) => {
                        (n, c) == (m, d)
                            && h.min(w).min(rows).min(columns) > 0
                            && y.element != ElementType::Pred
                    }
                    _ => false,
                }
            }
            _ => false,
        }
    }
}
