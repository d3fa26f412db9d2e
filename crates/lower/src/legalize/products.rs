//! Dots and convolutions of any types. Integers are multiplied a few bits at a time, so that f32
//! sums stay exact.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::value::V;
use crate::AutoCast;
use crate::tile::double_row::has_double_row;

/// Splits integers into f32 digits of at most `bits` bits, lowest first, each with its shift. The
/// last holds the sign. Digits that `result` has no room for are left out.
pub fn digits(x: V, bits: u32, result: ElementType) -> Vec<(V, u32)> {
    let x = if x.element().bytes() < 4 || x.facts().fits(S32) {
        x.convert(S32)
    } else {
        x
    };
    let significant = (128 - x.facts().greatest.max(-1 - x.facts().least).leading_zeros()).max(1);
    let digit = |shift: u32| {
        let rest = if x.element().is_signed() && shift + bits >= significant {
            x.shr_signed(shift)
        } else {
            (x >> shift) & ((1u64 << bits) - 1)
        };
        (rest.f32(), shift)
    };
    (0..significant.min(result.bits()))
        .step_by(bits as usize)
        .map(digit)
        .collect()
}

/// Sums whole f32 of at most 2^24 in magnitude, each shifted, in a type that wraps.
pub fn from_digits<'a>(
    digits: impl IntoIterator<Item = (V<'a>, u32)>,
    element: ElementType,
) -> V<'a> {
    let sum = if element.bytes() == 8 { element } else { S32 };
    let terms = digits.into_iter().map(|(digit, shift)| {
        digit.exactly(S32).bounded(-(1 << 24), 1 << 24).convert(sum) << shift
    });
    terms
        .reduce(|a, b| a + b)
        .expect("there is a digit")
        .convert(element)
}

/// Quantised values, times a scale that is broadcast.
struct Scaled<'a> {
    /// Already in a float type, which holds them exactly.
    values: V<'a>,
    scale: V<'a>,
    /// For each dimension of the scale, that of the values.
    dimensions: Vec<usize>,
}

impl<'a> Scaled<'a> {
    fn of(x: V<'a>, element: ElementType) -> Option<Scaled<'a>> {
        match x.op() {
            Op::Convert if x.operand(0).element().is_float() => Scaled::of(x.operand(0), element),
            Op::Transpose { permutation } => {
                let inner = Scaled::of(x.operand(0), element)?;
                Some(Scaled {
                    values: inner.values.transpose(permutation),
                    dimensions: pick(&inverse(permutation), &inner.dimensions),
                    ..inner
                })
            }
            Op::Binary(BinaryOp::Multiply) => [[0, 1], [1, 0]].into_iter().find_map(|order| {
                let [values, scale] = order.map(|n| x.operand(n));
                let Op::Broadcast { dimensions } = scale.op() else {
                    return None;
                };
                let is_quantised = *values.op() == Op::Convert
                    && values.operand(0).element().bytes() == 1
                    && values.operand(0).element() != F8E8M0Fnu;
                is_quantised.then(|| Scaled {
                    values: values.operand(0).convert(element),
                    scale: scale.operand(0),
                    dimensions: dimensions.to_vec(),
                })
            }),
            _ => None,
        }
    }
}

/// Unscaled values are below 2^16, and a sum has under 2^24 terms. So with the other operand below
/// 2^(127 - this), no sum overflows.
const HEADROOM: i32 = 40;

/// A dot of floats with operands whose scales are the same along the whole sum. The sum is scaled
/// in their place, so that the Tensor Engine can take the quantised values as they come.
///
/// That sum can be far larger than the scaled one. So those rows of a plain operand that have a huge
/// element are scaled down first. If that operand is large, it is less work to widen the other.
fn scaled_dot<'a>(dims: &DotDims, shape: &ArrayShape, mut operands: [V<'a>; 2]) -> Option<V<'a>> {
    let batches = [&dims.lhs_batch, &dims.rhs_batch];
    let summed = [&dims.lhs_contracting, &dims.rhs_contracting];
    let free = [0, 1].map(|n| other_dims(operands[n].rank(), &[batches[n], summed[n]]));
    // Puts a scale over some dimensions of an operand in the result's shape.
    let in_result = |side: usize, scale: V<'a>, dimensions: &[usize]| {
        let before = batches[side].len() + side * free[0].len();
        let place = |dim: &usize| {
            let among = |list: &[usize]| list.iter().position(|other| other == dim);
            among(batches[side]).or(among(&free[side]).map(|place| before + place))
        };
        let places = dimensions.iter().map(place).collect::<Option<Vec<_>>>()?;
        Some(scale.f32().broadcast(&shape.dims, &places))
    };
    let scales = [0, 1].map(|side| {
        let x = Some(operands[side]).filter(|it| matches!(it.element(), Bf16 | F16 | F32))?;
        let scaled = Scaled::of(x, x.element())?;
        let scale = in_result(side, scaled.scale, &scaled.dimensions)?;
        operands[side] = scaled.values;
        Some((scale, scaled))
    });
    let mut factors = match &scales {
        [None, None] => return None,
        [Some((scale, _)), None] | [None, Some((scale, _))] => vec![*scale],
        // One instruction takes two scalars. Where `joined` overflows, so does any sum but 0.
        [Some((_, first)), Some((_, second))]
            if first.scale.count() * second.scale.count() == 1 =>
        {
            let [first, second] = [first, second].map(|it| it.scale.f32().reshape(&[]));
            let [moderate, rest] = moderated(first);
            let most = f64::from(f32::MAX);
            let joined = (second * rest).min(most).max(-most);
            let factors = [
                moderate,
                second.replace(second.abs().lt(f64::INFINITY), joined),
            ];
            factors.map(|it| it.broadcast(&shape.dims, &[])).into()
        }
        [Some((_, first)), Some((second, _))] => {
            let [moderate, rest] =
                moderated(first.scale.f32()).map(|part| in_result(0, part, &first.dimensions));
            vec![moderate?, *second, rest?]
        }
    };
    if let Some(side) = (0..2).find(|&side| scales[side].is_none() && can_be_huge(operands[side])) {
        let x = operands[side];
        (2 * x.count() <= operands[1 - side].count()).then_some(())?;
        let is_huge = x.abs().gt(2f64.powi(127 - HEADROOM));
        let has_huge = is_huge.reduce(BinaryOp::Or, summed[side]);
        let factor = has_huge.factor(HEADROOM);
        let inverse = factor.fill(1).replace(has_huge, 2f64.powi(-HEADROOM));
        operands[side] = x * inverse.convert(x.element()).spread(x.dims(), summed[side]);
        let kept = other_dims(x.rank(), &[summed[side]]);
        factors.push(in_result(side, factor, &kept)?);
    }
    let op = Op::Dot(Box::new(dims.clone()));
    let sum = product(&op, &shape.with_element(F32), operands[0], operands[1]);
    let scaled = factors.into_iter().fold(sum, |sum, factor| sum * factor);
    Some(scaled.convert(shape.element))
}

/// Two factors of a scale. The product of two scales can leave f32's range where the scaled sum does
/// not. So the other scale goes between these: the first keeps any sum of unscaled products in range,
/// and the second is a power of two, which is 1 unless the scale is extreme.
fn moderated(scale: V) -> [V; 2] {
    // Such a sum is 0, or between 2^-32 and 2^56.
    let is_huge = scale.abs().gt(2f64.powi(70));
    let is_tiny = scale.abs().lt(2f64.powi(-90));
    let power = |shift: i32| {
        let if_huge = scale.fill(1).replace(is_huge, 2f64.powi(shift));
        if_huge.replace(is_tiny, 2f64.powi(-shift))
    };
    [scale * power(-HEADROOM), power(HEADROOM)]
}

fn can_be_huge(x: V) -> bool {
    let is_widened = *x.op() == Op::Convert && !can_be_huge(x.operand(0));
    matches!(x.element(), Bf16 | F32 | F8E8M0Fnu) && !is_widened
}

/// The fp8 that a 16-bit operand was widened from, if the chip multiplies that at the double rate.
fn before_widening(x: V) -> Option<V> {
    let is_widened = *x.op() == Op::Convert && x.element().bytes() == 2;
    let narrow = is_widened.then(|| x.operand(0))?;
    has_double_row(narrow.element(), x.graph.context.chip).then_some(narrow)
}

pub fn product<'a>(op: &Op, shape: &ArrayShape, a: V<'a>, b: V<'a>) -> V<'a> {
    let graph = a.graph;
    let element = shape.element;
    if a.count() == 0 || b.count() == 0 {
        return graph.splat(shape, 0);
    }
    if let Op::Dot(dims) = op
        && element.is_float()
        && let Some(result) = scaled_dot(dims, shape, [a, b])
    {
        return result;
    }
    let core = |a: V<'a>, b: V<'a>, from, to| {
        let wide = [a, b].map(|x| x.convert(from));
        match (op, wide.map(before_widening)) {
            (Op::Dot(_), [Some(a), Some(b)]) => {
                graph.emit_core(op.clone(), shape.with_element(to), &[a, b])
            }
            _ => graph.emit(op.clone(), shape.with_element(to), &wide),
        }
    };
    if [a.element(), b.element(), element]
        .iter()
        .any(|element| element.is_float())
    {
        let [left, right] = [a, b].map(|x| {
            if x.element().is_small_float() {
                Bf16
            } else {
                x.element()
            }
        });
        let from = match graph.context.auto_cast() {
            _ if left == right && matches!(left, Bf16 | F16) => left,
            AutoCast::None => F32,
            _ => Bf16,
        };
        return core(
            a,
            b,
            from,
            if matches!(element, Bf16 | F16) {
                element
            } else {
                F32
            },
        )
        .convert(element);
    }
    let terms = match op {
        Op::Convolution(c) => b.count() / b.dims()[c.kernel_output_feature],
        Op::Dot(d) => pick(a.dims(), &d.lhs_contracting).iter().product(),
        _ => unreachable!("only products come here"),
    };
    // bf16 holds 8 bits.
    let bits = (24u32.saturating_sub(terms.next_power_of_two().ilog2()) / 2).min(8);
    if bits == 0 {
        return graph.refuse("an integer product that sums more than 2^22 terms", shape);
    }
    let sum = if element == Pred { S32 } else { element };
    let left = digits(a, bits, sum);
    let right = digits(b, bits, sum);
    let pairs = left
        .iter()
        .flat_map(|&(a, i)| right.iter().map(move |&(b, j)| (a, b, i + j)));
    from_digits(
        pairs
            .filter(|pair| pair.2 < sum.bits())
            .map(|(a, b, shift)| (core(a, b, Bf16, F32), shift)),
        sum,
    )
    .convert(element)
}
