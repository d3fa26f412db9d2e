//! Exact integer operations from the few that the core has: on 32 bits, sums, products, bitwise
//! operations and shifts by constants; and whatever is exact in f32.

use opentrn_hlo::BinaryOp::*;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::facts::EXACT;
use super::value::V;
use super::wide;

/// `None` if the operation is core.
pub fn expand<'a>(op: &Op, operands: &[V<'a>]) -> Option<V<'a>> {
    let x = operands[0];
    let y = operands[operands.len() - 1];
    match (op, x.element().bytes()) {
        (Op::Binary(Add), _) if x.element() == Pred => Some(x | y),
        (Op::Binary(Multiply), _) if x.element() == Pred => Some(x & y),
        _ if x.element() == Pred => None,
        (Op::Compare { .. } | Op::Binary(Maximum | Minimum), 1 | 2) if x.element().bits() > 4 => {
            None
        }
        (&Op::Compare { direction, .. }, 1) => {
            Some(x.convert(S32).compare(direction, y.convert(S32)))
        }
        (_, 8) if let Some(result) = wide::expand(op, x, y) => Some(result),
        (
            &Op::Compare {
                direction,
                total_order,
            },
            _,
        ) => compare(direction, x, y).or(total_order.then(|| x.compare(direction, y))),
        (&Op::Unary(op), _) => unary(op, x),
        (&Op::Binary(op), 1 | 2) => Some(narrow_binary(op, x, y)),
        (&Op::Binary(op), _) => binary(op, x, y),
        _ => None,
    }
}

fn narrow_binary<'a>(op: BinaryOp, x: V<'a>, y: V<'a>) -> V<'a> {
    let widened = match op {
        ShiftLeft | ShiftRightLogical => x.bits().binary(op, y.bits()),
        ShiftRightArithmetic => x
            .bitcast(x.element().signed())
            .convert(S32)
            .shr_signed(y.bits().convert(S32)),
        _ => x.convert(S32).binary(op, y.convert(S32)),
    };
    widened.convert(x.element())
}

/// An f32 with the sign of `x - y`, that is 0 or at least 1 in magnitude.
pub fn difference<'a>(x: V<'a>, y: V<'a>) -> V<'a> {
    let a = x.facts();
    let b = y.facts();
    if a.is_exact() && b.is_exact() {
        return x.f32() - y.f32();
    }
    let wrapped = (x - y).bitcast(S32).f32();
    // Where the subtraction wraps, the rounded difference is so large that it decides.
    if (a.greatest - b.least).max(b.greatest - a.least) < 1 << 31 {
        wrapped
    } else {
        (x.f32() - y.f32()) * 4 + wrapped
    }
}

fn compare<'a>(direction: Direction, x: V<'a>, y: V<'a>) -> Option<V<'a>> {
    Some(match direction {
        _ if y.integer().is_some_and(|y| y.abs() < EXACT) => return None,
        _ if x.facts().is_exact() || y.facts().is_exact() => x.f32().compare(direction, y.f32()),
        Direction::Eq | Direction::Ne => (x - y).compare(direction, 0),
        _ => difference(x, y).compare(direction, 0),
    })
}

fn unary(op: UnaryOp, x: V) -> Option<V> {
    let element = x.element();
    let bytes = x.element().bytes();
    Some(match op {
        UnaryOp::Not if bytes == 4 => return None,
        UnaryOp::Not => x ^ -1,
        UnaryOp::Negate => x.fill(0) - x,
        UnaryOp::Abs => x.replace(x.lt(0), -x),
        UnaryOp::Sign => x.min(1).max(if element.is_signed() { -1 } else { 0 }),
        UnaryOp::Popcount => {
            let x = x.bits();
            let pairs = x - ((x >> 1) & 0x5555_5555);
            let nibbles = (pairs & 0x3333_3333) + ((pairs >> 2) & 0x3333_3333);
            ((((nibbles + (nibbles >> 4)) & 0x0f0f_0f0f) * 0x0101_0101) >> 24).convert(element)
        }
        // Each half is exact in f32, whose exponent then gives the leading bit.
        UnaryOp::CountLeadingZeros => {
            let leading = ((x.bits() >> 16).f32() * 65536)
                .max((x.bits() & 0xffff).f32())
                .max(0.5)
                .bits()
                >> 23;
            (leading.fill(126 + element.bits()) - leading).convert(element)
        }
        _ => x
            .graph
            .refuse(format!("compiling `{op}` of {element}"), x.shape()),
    })
}

/// On 32 bits, or on 64 where `wide` has no better way.
fn binary<'a>(op: BinaryOp, x: V<'a>, y: V<'a>) -> Option<V<'a>> {
    let element = x.element();
    let a = x.facts();
    let b = y.facts();
    Some(match op {
        Add | Subtract | Multiply | Atan2 | Complex => return None,
        And | Or | Xor => return None,
        Maximum | Minimum if a.is_exact() && b.is_exact() => {
            x.f32().binary(op, y.f32()).exactly(element)
        }
        Maximum => x.replace(x.lt(y), y),
        Minimum => x.replace(x.gt(y), y),
        ShiftLeft | ShiftRightLogical | ShiftRightArithmetic => return shift(op, x, y),
        Divide | Remainder => divide(x, y)[usize::from(op == Remainder)],
        Power => power(x, y),
    })
}

fn shift<'a>(op: BinaryOp, x: V<'a>, amount: V<'a>) -> Option<V<'a>> {
    let element = x.element();
    let width = u64::from(x.element().bits());
    let sign = 1u64 << (width - 1);
    Some(match (op, amount.splat()) {
        (ShiftRightArithmetic, _) if x.facts().ones & sign == 0 => x >> amount,
        (ShiftRightArithmetic, Some(by)) if by >= width => x.shr_signed(width - 1),
        (_, Some(by)) if by >= width => x.fill(0),
        (_, Some(_)) => return None,
        (_, None) => {
            let amount = amount.bitcast(element.unsigned());
            let steps = (0..width.ilog2()).map(|bit| 1u64 << bit);
            let shifted = steps.fold(x, |x, by| {
                x.replace((amount.convert(U32) & by).differs(0), x.binary(op, by))
            });
            shifted.replace(amount.ge(width), x.binary(op, width))
        }
    })
}

/// The quotient and the remainder. Division by zero gives all ones and the dividend.
fn divide<'a>(x: V<'a>, y: V<'a>) -> [V<'a>; 2] {
    let element = x.element();
    let magnitude = |x: V<'a>| x.abs().bitcast(element.unsigned());
    let [quotient, remainder] =
        divide_unsigned(magnitude(x), magnitude(y).max(1)).map(|part| part.bitcast(element));
    let quotient = quotient.replace(x.lt(0) ^ y.lt(0), -quotient);
    let remainder = remainder.replace(x.lt(0), -remainder);
    [
        quotient.replace(y.equals(0), -1),
        remainder.replace(y.equals(0), x),
    ]
}

fn divide_unsigned<'a>(x: V<'a>, y: V<'a>) -> [V<'a>; 2] {
    if let Some(divisor) = y.splat().filter(|divisor| divisor.is_power_of_two()) {
        return [x >> divisor.ilog2(), x & (divisor - 1)];
    }
    // Each estimate in f32 is a little short on purpose, and settles at least 18 more bits.
    let reciprocal = y.f32().fill(1.0 - 0.5f64.powi(20)) / y.f32();
    let mut quotient = x.fill(0);
    let mut remainder = x;
    for _ in 0..(x.facts().bits() + 1).div_ceil(18) {
        let estimate = remainder.f32() * reciprocal;
        let estimate = match x.element() {
            U64 => wide::from_magnitude(estimate, U64),
            _ => estimate.floor_of_magnitude().exactly(U32),
        };
        quotient = quotient + estimate;
        remainder = (remainder - estimate * y).bounded(0, x.facts().greatest);
    }
    let short = remainder.ge(y);
    [
        quotient + short.convert(x.element()),
        remainder.replace(short, remainder - y),
    ]
}

fn power<'a>(x: V<'a>, exponent: V<'a>) -> V<'a> {
    let odd = |bit: u32| ((exponent >> bit) & 1).differs(0);
    let mut result = x.fill(1);
    let mut square = x;
    for bit in 0..64 - exponent.facts().ones.leading_zeros() {
        (result, square) = (result.replace(odd(bit), result * square), square * square);
    }
    result.replace(exponent.lt(0) & x.abs().differs(1), 0)
}
