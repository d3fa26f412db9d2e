//! The element-wise operations, on one element's bits. Floats are computed in f64 and rounded once.

use std::cmp::Ordering;

use crate::{BinaryOp, Direction, ElementType, Op, UnaryOp};

/// Applies an element-wise operation or a same-width `bitcast-convert`. `from` is the last
/// operand's type.
#[inline]
pub fn apply(op: &Op, from: ElementType, to: ElementType, [a, b, c]: [u64; 3]) -> u64 {
    match op {
        Op::Unary(op) => unary(*op, from, a),
        Op::Binary(op) => binary(*op, from, a, b),
        Op::Compare {
            direction,
            total_order,
        } => direction.holds(order(from, *total_order, a, b)).into(),
        Op::Select => [c, b][usize::from(a != 0)],
        Op::Clamp => binary(
            BinaryOp::Minimum,
            from,
            binary(BinaryOp::Maximum, from, a, b),
            c,
        ),
        Op::Fma => multiply_add(from, [a, b, c]),
        Op::Convert => convert(from, to, a),
        Op::ReducePrecision {
            exponent_bits,
            mantissa_bits,
        } => reduce_precision(from, *exponent_bits, *mantissa_bits, a),
        _ => a,
    }
}

fn multiply_add(element: ElementType, operands: [u64; 3]) -> u64 {
    let [a, b, c] = operands.map(|bits| element.decode(bits));
    element.encode(match element {
        // By way of f64 it would be rounded twice.
        ElementType::F32 => (a as f32).mul_add(b as f32, c as f32).into(),
        _ => a.mul_add(b, c),
    })
}

impl Direction {
    /// Whether two values that are ordered so, or not at all, satisfy the comparison.
    pub fn holds(self, order: Option<Ordering>) -> bool {
        order.map_or(self == Direction::Ne, |order| match self {
            Direction::Eq => order.is_eq(),
            Direction::Ne => order.is_ne(),
            Direction::Lt => order.is_lt(),
            Direction::Le => order.is_le(),
            Direction::Gt => order.is_gt(),
            Direction::Ge => order.is_ge(),
        })
    }
}

#[inline]
pub fn order(element: ElementType, total: bool, a: u64, b: u64) -> Option<Ordering> {
    let key = |bits: u64| {
        if bits >> (element.bits() - 1) == 0 {
            bits as i64
        } else {
            !(bits & element.mask() >> 1) as i64
        }
    };
    match element.is_float() {
        true if total && element.is_small_float() && element.fp8().is_none() => {
            Some(element.decode(a).total_cmp(&element.decode(b)))
        }
        true if total => Some(key(a).cmp(&key(b))),
        true => element.decode(a).partial_cmp(&element.decode(b)),
        false => Some(element.integer(a).cmp(&element.integer(b))),
    }
}

#[inline]
pub fn convert(from: ElementType, to: ElementType, bits: u64) -> u64 {
    match to {
        _ if from == to => bits,
        _ if from.is_float() || to == ElementType::F64 => to.encode(from.decode(bits)),
        _ if to.is_integer() => from.integer(bits) as u64 & to.mask(),
        _ if from.is_signed() => to.encode((from.integer(bits) as i64 as f32).into()),
        _ => to.encode((bits as f32).into()),
    }
}

fn unary(op: UnaryOp, element: ElementType, bits: u64) -> u64 {
    use UnaryOp::*;
    let sign = 1 << (element.bits() - 1);
    let mask = element.mask();
    if !element.is_float() {
        let x = element.integer(bits);
        let y = match op {
            Abs => x.abs(),
            Negate => -x,
            Sign => x.signum(),
            Not if element == ElementType::Pred => x ^ 1,
            Not => !x,
            Popcount => bits.count_ones().into(),
            CountLeadingZeros => (bits.leading_zeros() + element.bits() - 64).into(),
            _ => unreachable!("the verifier lets only floats into `{op}`"),
        };
        return y as u64 & mask;
    }
    let x = element.decode(bits);
    element.encode(match op {
        Abs if element.has_signed_zeros() => return bits & !sign,
        Negate if element.has_signed_zeros() => return bits ^ sign,
        Abs => x.abs(),
        Negate => -x,
        IsFinite => return x.is_finite().into(),
        Acos => x.acos(),
        Acosh if x < 1.0 => f64::NAN,
        Acosh => libm::acosh(x),
        Asin => x.asin(),
        Asinh => libm::asinh(x),
        Atanh => libm::atanh(x),
        Cbrt => x.cbrt(),
        Ceil => x.ceil(),
        Cos => x.cos(),
        Cosh => x.cosh(),
        Erf => libm::erf(x),
        Exp => x.exp(),
        Exp2 => x.exp2(),
        Expm1 => x.exp_m1(),
        Floor => x.floor(),
        Imag => 0.0,
        Log => x.ln(),
        Log1p => x.ln_1p(),
        Log2 => x.log2(),
        Logistic => logistic(x),
        RoundNearestAfz => x.round(),
        RoundNearestEven => x.round_ties_even(),
        Rsqrt => x.sqrt().recip(),
        Sign if x != 0.0 => x.signum(),
        Sin => x.sin(),
        Sinh => x.sinh(),
        Sqrt => x.sqrt(),
        Tan => x.tan(),
        Tanh => x.tanh(),
        Sign | Real | Not | Popcount | CountLeadingZeros => x,
    })
}

#[inline]
pub fn logistic(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

#[inline]
pub fn binary(op: BinaryOp, element: ElementType, a: u64, b: u64) -> u64 {
    use BinaryOp::*;
    if !element.is_float() {
        return integer_binary(op, element, a, b);
    }
    let x = element.decode(a);
    let y = element.decode(b);
    element.encode(match op {
        Add => x + y,
        Subtract => x - y,
        Multiply => x * y,
        Divide => x / y,
        Remainder => x % y,
        Power => x.powf(y),
        Atan2 => x.atan2(y),
        Maximum | Minimum => {
            return if x.is_nan() || (!y.is_nan() && x.total_cmp(&y).is_gt() == (op == Maximum)) {
                a
            } else {
                b
            };
        }
        And | Or | Xor | ShiftLeft | ShiftRightArithmetic | ShiftRightLogical | Complex => {
            return a;
        }
    })
}

fn integer_binary(op: BinaryOp, element: ElementType, a: u64, b: u64) -> u64 {
    use BinaryOp::*;
    let x = element.integer(a);
    let y = element.integer(b);
    let width = u64::from(element.bits());
    let result = match op {
        Add if element == ElementType::Pred => x | y,
        Add => x + y,
        Subtract => x - y,
        Multiply => x.wrapping_mul(y),
        Divide => x.checked_div(y).unwrap_or(-1),
        Remainder => x.checked_rem(y).unwrap_or(x),
        Power if y < 0 && x.abs() != 1 => 0,
        Power => (0..64).rev().fold(1i128, |power, bit| {
            power
                .wrapping_mul(power)
                .wrapping_mul(if b >> bit & 1 == 1 { x } else { 1 })
        }),
        Maximum => x.max(y),
        Minimum => x.min(y),
        And => x & y,
        Or => x | y,
        Xor | Atan2 | Complex => x ^ y,
        ShiftLeft => x << b.min(width),
        ShiftRightLogical => i128::from(a) >> b.min(width),
        ShiftRightArithmetic => element.signed().integer(a) >> b.min(width),
    };
    result as u64 & element.mask()
}

/// Rounds the mantissa to nearest even, then turns exponents out of range into infinity or zero.
fn reduce_precision(
    element: ElementType,
    exponent_bits: u32,
    mantissa_bits: u32,
    original: u64,
) -> u64 {
    if element.decode(original).is_nan() {
        return original;
    }
    if element.is_small_float() && element.fp8().is_none() {
        let wide = convert(element, ElementType::F32, original);
        let reduced = reduce_precision(ElementType::F32, exponent_bits, mantissa_bits, wide);
        return convert(ElementType::F32, element, reduced);
    }
    let mantissa = element.mantissa_bits();
    let sign = 1 << (element.bits() - 1);
    let exponent = element.bits() - 1 - mantissa;
    let mut bits = original & !sign;
    if let Some(dropped @ 1..) = mantissa.checked_sub(mantissa_bits) {
        bits = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped << dropped;
    }
    if exponent_bits < exponent {
        let bias = (1 << (exponent - 1)) - 1;
        let reach = (1 << (exponent_bits - 1)) - 1;
        if bits >> mantissa > bias + reach {
            bits = element.encode(f64::INFINITY);
        } else if bits >> mantissa <= bias - reach {
            bits = 0;
        }
    }
    bits | original & sign
}
