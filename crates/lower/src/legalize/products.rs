//! Dots and convolutions of any types. Integers are multiplied a few bits at a time, so that f32
//! sums stay exact.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::value::V;
use crate::AutoCast;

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

pub fn product<'a>(op: &Op, shape: &ArrayShape, a: V<'a>, b: V<'a>) -> V<'a> {
    let graph = a.graph;
    let element = shape.element;
    if a.count() == 0 || b.count() == 0 {
        return graph.splat(shape, 0);
    }
    let core = |a: V<'a>, b: V<'a>, from, to| {
        graph.emit(
            op.clone(),
            shape.with_element(to),
            &[a.convert(from), b.convert(from)],
        )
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
