//! The types of at most 8 bits that the engines do not compute in: the 4-bit integers and every
//! small float. Each is held as a byte, with a 4-bit type in its low half and zeros above.
//! Arithmetic decodes to 32 bits and encodes the result, with the same bits as the evaluator.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::value::V;

/// The f32 bits of 2^-127, the least scale, which is subnormal.
const LEAST_SCALE: u32 = 1 << 22;

/// Whether it is a small float that no chip computes with, whose bits follow rules of their own.
pub fn is_rare(element: ElementType) -> bool {
    element.is_small_float() && element.fp8().is_none()
}

/// As an s32.
pub fn decode_integer(x: V) -> V {
    let (least, greatest) = x.element().integer_range();
    let low = x.operand(0).convert(S32) & 0xf;
    ((low ^ -least) - -least).bounded(least, greatest)
}

/// An integer wraps, and a float saturates.
pub fn encode_integer(x: V, to: ElementType) -> V {
    let (least, greatest) = to.integer_range();
    let whole = match x.element().is_float() {
        true => x.convert(S8).convert(S32).max(least).min(greatest),
        false => x.convert(S32),
    };
    x.graph.assemble(to, &[(whole & 0xf).convert(U8)])
}

/// `bitcast-convert` from a 4-bit type to a wider one.
pub fn packed<'a>(x: V<'a>, shape: &ArrayShape) -> V<'a> {
    let pairs = x.bits().reshape(&[x.count() / 2, 2]);
    let bytes = (pairs.index(1, 0) + (pairs.index(1, 1) << 4)).convert(U8);
    let grouped = bytes.reshape(&byte_dims(shape));
    grouped.bitcast(shape.element)
}

/// The dimensions of an array's bytes.
fn byte_dims(shape: &ArrayShape) -> Vec<usize> {
    let width = Some(shape.element.bytes()).filter(|&bytes| bytes > 1);
    [&shape.dims[..], width.as_slice()].concat()
}

/// `bitcast-convert` to a 4-bit type from a wider one.
pub fn unpacked<'a>(x: V<'a>, shape: &ArrayShape) -> V<'a> {
    let bytes = x.bitcast(U8).convert(U32);
    let halves = x.graph.stack(&[bytes, bytes >> 4]);
    halves.reshape(&shape.dims).as_bits_of(shape.element)
}

/// The fields of a float with a sign.
struct Fields {
    sign: u32,
    /// What turns its exponent into an f32's, in the place that an f32 has it.
    rebias: u32,
    /// The mantissa bits that f32 has more of.
    shift: u32,
}

impl Fields {
    fn of(element: ElementType) -> Self {
        let exponent_bits = element.bits() - 1 - element.mantissa_bits();
        let bias = element
            .fnuz_bias()
            .unwrap_or((1 << (exponent_bits - 1)) - 1);
        Self {
            sign: 1 << (element.bits() - 1),
            rebias: ((127 - bias) as u32) << 23,
            shift: 23 - element.mantissa_bits(),
        }
    }
}

/// A [rare](is_rare) type, as an f32.
pub fn decode_float(x: V) -> V {
    let element = x.element();
    let code = x.bits();
    if element == F8E8M0Fnu {
        let scale = (code << 23).replace(code.equals(0), LEAST_SCALE);
        return scale.bitcast(F32).replace(code.equals(0xff), f64::NAN);
    }
    let Fields {
        sign,
        rebias,
        shift,
    } = Fields::of(element);
    let magnitude = code & (sign - 1);
    let normal = ((magnitude << shift) + rebias).bitcast(F32);
    let value = normal.replace(
        magnitude.lt(1 << element.mantissa_bits()),
        magnitude.f32() * element.decode(1),
    );
    let signed = (value.bits() + ((code & sign) << (32 - element.bits()))).bitcast(F32);
    match element.fnuz_bias() {
        Some(_) => signed.replace(code.equals(FNUZ_NAN), f64::NAN),
        None => signed,
    }
}

/// From an f32.
pub fn encode_float(x: V, to: ElementType) -> V {
    let bits = x.bits() & 0x7fff_ffff;
    if to == F8E8M0Fnu {
        // Ties round up. Between the two least scales, the tie is a subnormal's.
        let code = ((bits + LEAST_SCALE) >> 23).min(0xff);
        let code = code.replace(bits.lt(LEAST_SCALE / 2 * 3), 0);
        return code.replace(x.bitcast(S32).le(0), 0xff).as_bits_of(to);
    }
    let Fields {
        sign,
        rebias,
        shift,
    } = Fields::of(to);
    // For a `fnuz` format this is its NaN, one past its greatest magnitude.
    let overflow = to.encode(f64::INFINITY);
    let magnitude = x.abs();
    let rounded = bits + ((1 << (shift - 1)) - 1) + ((bits >> shift) & 1);
    let normal = ((rounded - rebias) >> shift).min(overflow);
    // Adding 2^23 steps rounds to a whole step, and leaves the count in the low bits.
    let subnormal = (magnitude + to.decode(1) * f64::from(1 << 23)).bits() & 0x7f;
    let code = normal
        .replace(magnitude.lt(to.decode(1 << to.mantissa_bits())), subnormal)
        .replace(x.differs(x), to.encode(f64::NAN));
    let signed = code + ((x.bits() >> (32 - to.bits())) & sign);
    match to.fnuz_bias() {
        Some(_) => signed.replace((code & (sign - 1)).equals(0), code),
        None if to == F4E2M1Fn => signed.replace(x.differs(x), code),
        None => signed,
    }
    .as_bits_of(to)
}
