//! Conversions. The core converts to an integer only a value that is exact in both that type and
//! f32.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::expand::parts_of;
use super::value::V;
use super::{small, stored, wide};

impl V<'_> {
    /// Converts a float that the caller knows a core type to hold exactly.
    pub fn exactly(self, to: ElementType) -> Self {
        self.graph
            .emit_core(Op::Convert, self.shape().with_element(to), &[self])
    }

    /// An element's bits, as a u32.
    pub fn bits(self) -> Self {
        self.bitcast(self.element().unsigned()).convert(U32)
    }

    /// With its [`stored`] shape.
    pub fn as_stored(self) -> Self {
        match self.element().bits() {
            4 => self.operand(0),
            _ => self.bitcast(stored(self.shape()).element),
        }
    }

    /// Undoes [`V::as_stored`].
    pub fn restored(self, element: ElementType) -> Self {
        match element.bits() {
            4 => self.convert(U4).bitcast(element),
            _ => self.bitcast(element),
        }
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
        (S4 | U4, _) => small::decode_integer(x).convert(to),
        _ if from.fp8().is_some() => {
            let wide = if matches!(to, Bf16 | F16) { to } else { F32 };
            let typed = x
                .graph
                .push(Op::BitcastConvert, x.shape().clone(), &[x.operand(0)]);
            typed.exactly(wide).convert(to)
        }
        _ if from.is_small_float() => small::decode_float(x).convert(to),
        _ if to.is_small_float() => small::encode_float(x.f32(), to),
        (_, S4 | U4) => small::encode_integer(x, to),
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
        _ if from.bits() == 4 && to.bits() > 4 => small::packed(x, shape),
        _ if from.bits() > 4 && to.bits() == 4 => small::unpacked(x, shape),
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
