//! Conversions. The core converts to an integer only a value that is exact in both that type and
//! f32.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::expand::parts_of;
use super::value::V;
use super::wide;

impl V<'_> {
    /// Converts a float that the caller knows to be a whole number in the range of a core type.
    pub fn exactly(self, to: ElementType) -> Self {
        self.graph
            .emit_core(Op::Convert, self.shape().with_element(to), &[self])
    }

    /// An element's bits, as a u32.
    pub fn bits(self) -> Self {
        self.bitcast(self.element().unsigned()).convert(U32)
    }

    /// Undoes [`V::bits`].
    pub fn as_bits_of(self, element: ElementType) -> Self {
        self.convert(element.unsigned()).bitcast(element)
    }
}

pub fn convert(x: V, to: ElementType) -> Option<V> {
    let from = x.element();
    let facts = x.facts();
    Some(match (from, to) {
        _ if from.fp8().is_some() => decode_fp8(x).convert(to),
        _ if to.fp8().is_some() => encode_fp8(x.f32(), to),
        (_, Pred) => x.differs(0),
        (S64 | U64, _) => wide::narrow(x, to),
        _ if to.is_float() => return None,
        _ if from.is_float() => to_integer(x.f32(), to),
        (_, S64 | U64) => wide::widen(x, to),
        _ if from != Pred && from.bytes() == to.bytes() => x.bitcast(to),
        _ if facts.fits(to) => return None,
        (_, U32) => x.convert(S32).bitcast(U32),
        _ => {
            let low = x.convert(S32) & to.mask();
            let sign = -to.integer_range().0;
            ((low ^ sign) - sign).convert(to)
        }
    })
}

/// Truncates, saturates and takes NaN as 0.
fn to_integer(x: V, to: ElementType) -> V {
    let (least, greatest) = to.integer_range();
    let limit = (greatest + 1) as f64;
    let largest = f64::from((limit as f32).next_down());
    let number = x.replace(x.differs(x), 0);
    let y = match to {
        U64 => wide::from_magnitude(number.max(0).min(largest), to),
        S64 => {
            let magnitude = wide::from_magnitude(number.abs().min(limit), U64).bitcast(to);
            magnitude.replace(x.lt(0), -magnitude)
        }
        _ => number.max(least).min(largest).truncated().exactly(to),
    };
    let y = if largest < greatest as f64 {
        y.replace(x.ge(limit), greatest)
    } else {
        y
    };
    y.with_float_source((to == S64).then_some(number))
}

pub fn bitcast<'a>(x: V<'a>, shape: &ArrayShape) -> Option<V<'a>> {
    let from = x.element();
    let to = shape.element;
    Some(match (parts_of(from), parts_of(to)) {
        (None, None) => return None,
        (Some(a), Some(b)) if a == b => x.graph.assemble(to, &x.parts()),
        (Some((U8, _)), _) => x.operand(0).bitcast(to),
        (_, Some((U8, _))) => x.graph.assemble(to, &[x.bitcast(U8)]),
        (Some(_), _) => x.graph.stack(&x.parts()).bitcast(to).reshape(&shape.dims),
        (_, Some(_)) => {
            let within_word = (from.bytes() < 4).then(|| 4 / from.bytes());
            let words = x
                .reshape(&[&shape.dims[..], &[2], within_word.as_slice()].concat())
                .bitcast(U32);
            x.graph
                .assemble(to, &[0, 1].map(|word| words.index(shape.rank(), word)))
        }
    })
}

/// An fp8 format's exponent bias, the mantissa bits that f32 has more of, and its first magnitude
/// that is not finite.
fn fp8_format(element: ElementType) -> (i32, u32, u64) {
    let mantissa = element.mantissa_bits();
    (
        (1 << (6 - mantissa)) - 1,
        23 - mantissa,
        element.encode(f64::INFINITY),
    )
}

fn decode_fp8(x: V) -> V {
    let element = x.element();
    let byte = x.bits();
    let (bias, shift, overflow) = fp8_format(element);
    let magnitude = byte & 0x7f;
    let normal = ((magnitude << shift) + ((127 - bias) << 23)).bitcast(F32);
    let finite = normal.replace(
        magnitude.lt(1 << element.mantissa_bits()),
        magnitude.f32() * element.decode(1),
    );
    let value = finite
        .replace(magnitude.equals(overflow), element.decode(overflow))
        .replace(magnitude.gt(overflow), f64::NAN);
    (value.bits() + ((byte & 0x80) << 24)).bitcast(F32)
}

fn encode_fp8(x: V, to: ElementType) -> V {
    let (bias, shift, overflow) = fp8_format(to);
    let magnitude = x.abs();
    let bits = x.bits() & 0x7fff_ffff;
    let rounded = bits + ((1 << (shift - 1)) - 1) + ((bits >> shift) & 1);
    let normal = ((rounded - ((127 - bias) << 23)) >> shift).min(overflow);
    // Adding 2^23 steps rounds to a whole step, and leaves the count in the low bits.
    let subnormal = (magnitude + to.decode(1) * f64::from(1 << 23)).bits() & 0x7f;
    let code = normal
        .replace(magnitude.lt(to.decode(1 << to.mantissa_bits())), subnormal)
        .replace(x.differs(x), to.encode(f64::NAN));
    (code + ((x.bits() >> 24) & 0x80)).as_bits_of(to)
}
