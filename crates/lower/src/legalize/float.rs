//! The float operations that have exact results: rounding, remainder, sign and order.

use std::f64::consts::LN_2;

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::value::V;
use super::{exact, functions, range, small};

/// From here on every f32 is whole, so adding it rounds.
const WHOLE: f64 = 8_388_608.0;

/// `None` if the operation is core.
pub fn expand<'a>(op: &Op, shape: &ArrayShape, operands: &[V<'a>]) -> Option<V<'a>> {
    use {BinaryOp::*, UnaryOp::*};
    let x = operands[0];
    let y = operands[operands.len() - 1];
    let is_core = matches!(
        op,
        Op::Compare { .. }
            | Op::Binary(Add | Subtract | Multiply | Divide | Maximum | Minimum)
            | Op::Unary(Negate | Abs | Exp | Log | Tanh | Logistic | Sqrt | Erf)
    );
    Some(match *op {
        Op::Compare {
            direction,
            total_order: true,
        } => x.order_key().compare(direction, y.order_key()),
        Op::ReducePrecision {
            exponent_bits,
            mantissa_bits,
        } if !small::is_rare(x.element()) => reduce_precision(x, exponent_bits, mantissa_bits),
        Op::Unary(Exp) if functions::is_halving(x) => {
            x.core_unary(Exp).replace(x.equals(-LN_2), 0.5)
        }
        _ if is_core && !x.element().is_small_float() && range::is_within(op, y) => return None,
        _ if x.element() != F32 => {
            let inner = shape.with_element(if shape.element == Pred { Pred } else { F32 });
            x.graph
                .emit(
                    op.clone(),
                    inner,
                    &operands.iter().map(|x| x.f32()).collect::<Vec<_>>(),
                )
                .convert(shape.element)
        }
        Op::Binary(Divide) => range::divide(x, y),
        Op::Unary(Log) => range::ln(x),
        Op::Unary(Sqrt) => range::sqrt(x, |x| x.core_unary(Sqrt)),
        Op::Unary(Rsqrt) => functions::rsqrt(x, x.sqrt()),
        Op::Unary(Real) => x,
        Op::Unary(Imag) => x.fill(0),
        Op::Unary(IsFinite) => x.abs().lt(f64::INFINITY),
        Op::Unary(Sign) => x.replace(x.gt(0), 1).replace(x.lt(0), -1),
        Op::Unary(RoundNearestEven) => x.abs().round_magnitude().with_sign_of(x),
        Op::Unary(RoundNearestAfz) => {
            let floor = x.abs().floor_of_magnitude();
            (floor + (x.abs() - floor).ge(0.5).f32()).with_sign_of(x)
        }
        Op::Unary(Floor) => {
            let nearest = x.unary(RoundNearestEven);
            nearest - nearest.gt(x).f32()
        }
        Op::Unary(Ceil) => -(-x).unary(Floor),
        Op::Unary(op) => functions::unary(op, x),
        Op::Fma => exact::multiply_add(x, operands[1], y),
        Op::Binary(Remainder) => remainder(x, y),
        Op::Binary(Atan2) => functions::atan2(x, y),
        Op::Binary(Power) => functions::power(x, y),
        _ => x.graph.refuse(format!("compiling `{}`", op.name()), shape),
    })
}

impl V<'_> {
    /// Gives an f32 magnitude the sign of `other`.
    pub fn with_sign_of(self, other: Self) -> Self {
        (self.bits() + (other.bits() & 0x8000_0000u32)).bitcast(F32)
    }

    pub fn has_sign_bit(self) -> Self {
        self.bitcast(S32).lt(0)
    }

    fn round_magnitude(self) -> Self {
        self.replace(self.lt(WHOLE), self + WHOLE - WHOLE)
    }

    /// The floor of an f32 that is not negative.
    pub fn floor_of_magnitude(self) -> Self {
        self.round_magnitude() - self.round_magnitude().gt(self).f32()
    }

    /// The floor of an f32 from 0 to 2^23.
    pub fn floor_of_small(self) -> Self {
        let nearest = self + WHOLE - WHOLE;
        nearest - nearest.gt(self).f32()
    }

    pub fn truncated(self) -> Self {
        self.abs().floor_of_magnitude().with_sign_of(self)
    }

    /// An integer that orders as this array does in XLA's total order.
    pub fn order_key(self) -> Self {
        if !self.element().is_float() {
            return self;
        }
        if small::is_rare(self.element()) {
            return self.f32().order_key();
        }
        let bits = self.bitcast(self.element().signed()).convert(S32);
        bits.flipped_if_negative(self.element().signed())
    }

    /// Turns an s32 that holds a `signed` from sign and magnitude into an order, or back.
    pub fn flipped_if_negative(self, signed: ElementType) -> Self {
        let (least, greatest) = signed.integer_range();
        (self ^ (self.shr_signed(31) & greatest)).bounded(least, greatest)
    }
}

fn reduce_precision(x: V, exponent_bits: u32, mantissa_bits: u32) -> V {
    let element = x.element();
    let mantissa = element.mantissa_bits();
    let sign = 1u32 << (element.bits() - 1);
    let exponent = element.bits() - 1 - mantissa;
    let mut bits = x.bits() & (sign - 1);
    if let Some(dropped @ 1..) = mantissa.checked_sub(mantissa_bits) {
        bits =
            (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) & (u32::MAX << dropped);
    }
    if exponent_bits < exponent {
        let bias = (1 << (exponent - 1)) - 1;
        let reach = (1 << (exponent_bits - 1)) - 1;
        let field = bits >> mantissa;
        bits = bits
            .replace(field.gt(bias + reach), element.encode(f64::INFINITY))
            .replace(field.le(bias - reach), 0);
    }
    (bits + (x.bits() & sign))
        .as_bits_of(element)
        .replace(x.differs(x), x)
}

/// With x = a 2^i and y = m 2^j for whole a and m, the remainder is (a 2^(i-j) mod m) 2^j. The
/// power is taken by squaring, so the cost is the same for any quotient.
fn remainder<'a>(x: V<'a>, y: V<'a>) -> V<'a> {
    let split = |x: V<'a>| {
        let bits = x.bitcast(S32) & 0x7fff_ffff;
        let exponent = (bits >> 23).max(1);
        (
            (bits - ((exponent - 1) << 23)).bounded(0, (1 << 24) - 1),
            exponent,
        )
    };
    let power_of_two = |biased: V<'a>| (biased << 23).bitcast(F32);
    let (a, i) = split(x);
    let (m, j) = split(y);
    let m = m.max(1);
    let distance = (i - j).max(0);
    let reciprocal = m.f32().fill(1) / m.f32();
    // Takes away about `estimate / m` multiples of m. Adding `coarse` rounds the quotient to a
    // whole number.
    let reduce = |exact: V<'a>, estimate: V<'a>, coarse: f64| {
        exact - (estimate * reciprocal + coarse - coarse).exactly(S32) * m
    };
    // The product wraps, but what is left of it is small, and so right.
    let times = |p: V<'a>, q: V<'a>| {
        let near = reduce(p * q, p.f32() * q.f32(), 12.0 * WHOLE);
        reduce(near, near.f32(), 1.5 * WHOLE)
    };
    let first = power_of_two((distance >> 4) + 127);
    let squared = |p: V<'a>, bit: u32| times(p, p * (((distance >> bit) & 1) + 1));
    let power = (0..4)
        .rev()
        .fold(reduce(first.exactly(S32), first, 1.5 * WHOLE), squared);
    let left = times(a, power);
    let magnitude = left.replace(left.lt(0), left + m).f32() / WHOLE * power_of_two(j);
    let defined = x.abs().lt(f64::INFINITY) & y.abs().gt(0);
    magnitude
        .with_sign_of(x)
        .replace(x.abs().lt(y.abs()), x)
        .replace(!defined, f64::NAN)
}
