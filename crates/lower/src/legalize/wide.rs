//! 64-bit integers, as a low and a high u32.

use opentrn_hlo::BinaryOp::*;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::facts::Facts;
use super::value::V;

const WORD: f64 = 4_294_967_296.0;

fn words(x: V) -> (V, V) {
    (x.operand(0), x.operand(1))
}

impl V<'_> {
    /// For an s64, an f32 without NaNs whose conversion it is. Frameworks often make indices that
    /// way, and a use that can take the f32 saves the long conversion.
    pub fn float_source(self) -> Option<Self> {
        self.node.float_source.get().map(|id| self.graph.value(id))
    }

    pub fn with_float_source(self, source: Option<Self>) -> Self {
        self.node
            .float_source
            .set(source.or(self.float_source()).map(V::id));
        self
    }

    /// An f32 that truncates to this 64-bit integer from 0 to 2^24, and elsewhere lies outside on
    /// the same side.
    pub fn roughly(self) -> Self {
        let (low, high) = words(self);
        let high = high.bitcast(if self.element() == S64 { S32 } else { U32 });
        self.float_source()
            .unwrap_or_else(|| high.f32() * (2.0 * WORD) + low.f32())
    }
}

/// From a narrower integer or `pred`.
pub fn widen(x: V, to: ElementType) -> V {
    let low = x.convert(U32);
    x.graph.assemble(
        to,
        &[
            low,
            if x.facts().least < 0 {
                low.shr_signed(31)
            } else {
                low.fill(0)
            },
        ],
    )
}

/// To any other type but `pred`.
pub fn narrow(x: V, to: ElementType) -> V {
    let (low, high) = words(x);
    match to {
        S64 | U64 => x.bitcast(to),
        _ if to.is_integer() => low.convert(to),
        _ if x.facts().fits(S32) => x.convert(S32).convert(to),
        _ if x.facts().least >= 0 => nearest_f32(low, high).convert(to),
        _ => {
            let magnitude = x.abs().bitcast(U64).f32();
            magnitude.replace(x.lt(0), -magnitude).convert(to)
        }
    }
}

/// An unsigned number as the sum of two floats that are exact, so that it is rounded once.
fn nearest_f32<'a>(low: V<'a>, high: V<'a>) -> V<'a> {
    let below_48_bits = ((high << 8) + (low >> 24)).f32() * 2f64.powi(24) + (low & 0xff_ffff).f32();
    // From 48 bits on, the lowest 16 can only break a tie, which one bit does for them.
    let middle = ((high & 0xff) << 16) + (low >> 16);
    let middle = middle.replace((low & 0xffff).differs(0), middle | 1);
    below_48_bits.replace(
        high.ge(1 << 16),
        (high >> 8).f32() * 2f64.powi(40) + middle.f32() * 2f64.powi(16),
    )
}

/// The floor of an f32 that is in range, and not negative.
pub fn from_magnitude(x: V, to: ElementType) -> V {
    let high = (x / WORD).floor_of_magnitude();
    x.graph.assemble(
        to,
        &[
            (x.floor_of_magnitude() - high * WORD).exactly(U32),
            high.exactly(U32),
        ],
    )
}

/// The high word of the product of two u32.
pub fn multiply_high<'a>(x: V<'a>, y: V<'a>) -> V<'a> {
    let a = x >> 16;
    let b = x & 0xffff;
    let c = y >> 16;
    let d = y & 0xffff;
    let first = a * d + ((b * d) >> 16);
    let second = b * c + (first & 0xffff);
    a * c + (first >> 16) + (second >> 16)
}

/// `None` where the expansion for any width will do. For a unary operation, `y` is `x`.
pub fn expand<'a>(op: &Op, x: V<'a>, y: V<'a>) -> Option<V<'a>> {
    let element = x.element();
    let (low, high) = words(x);
    let (other_low, other_high) = words(y);
    let join = |low, high| x.graph.assemble(element, &[low, high]);
    let small = x.facts().fits(S32) && y.facts().fits(S32);
    Some(match (op, y.splat()) {
        (&Op::Compare { direction, .. }, _) if small => {
            x.convert(S32).compare(direction, y.convert(S32))
        }
        (
            Op::Compare {
                direction: Direction::Eq,
                ..
            },
            _,
        ) => low.equals(other_low) & high.equals(other_high),
        (
            Op::Compare {
                direction: Direction::Ne,
                ..
            },
            _,
        ) => low.differs(other_low) | high.differs(other_high),
        (&Op::Compare { direction, .. }, _) => {
            let signedness = if element == S64 { S32 } else { U32 };
            let by_high = high
                .bitcast(signedness)
                .compare(direction, other_high.bitcast(signedness));
            let by_low = low.compare(direction, other_low);
            let decided =
                by_low.splat() == Some(direction.holds(Some(std::cmp::Ordering::Equal)).into());
            if decided {
                by_high
            } else {
                by_high.replace(high.equals(other_high), by_low)
            }
        }
        (
            &Op::Binary(op @ (Add | Subtract | Multiply | Divide | Remainder | Maximum | Minimum)),
            _,
        ) if small && Facts::of(&Op::Binary(op), x.shape(), &[x, y]).fits(S32) => {
            x.convert(S32).binary(op, y.convert(S32)).convert(element)
        }
        (Op::Binary(Add), _) => {
            let may_carry = low.facts().greatest + other_low.facts().greatest > u32::MAX.into();
            let carry = if may_carry {
                (low + other_low).lt(other_low).convert(U32)
            } else {
                low.fill(0)
            };
            join(low + other_low, high + other_high + carry)
        }
        (Op::Binary(Subtract), _) => join(
            low - other_low,
            high - other_high - low.lt(other_low).convert(U32),
        ),
        (Op::Binary(Multiply), _) => join(
            low * other_low,
            multiply_high(low, other_low) + low * other_high + high * other_low,
        ),
        (&Op::Binary(op @ (And | Or | Xor)), _) => {
            join(low.binary(op, other_low), high.binary(op, other_high))
        }
        (Op::Binary(Maximum), _) => x.replace(x.lt(y), y),
        (Op::Binary(Minimum), _) => x.replace(x.gt(y), y),
        (Op::Binary(ShiftLeft), Some(by @ ..32)) => {
            join(low << by, (high << by) | (low >> (32 - by)))
        }
        (Op::Binary(ShiftLeft), Some(by @ ..64)) => join(low.fill(0), low << (by - 32)),
        (Op::Binary(ShiftRightLogical), Some(by @ ..32)) => {
            join((low >> by) | (high << (32 - by)), high >> by)
        }
        (Op::Binary(ShiftRightLogical), Some(by @ ..64)) => join(high >> (by - 32), low.fill(0)),
        (Op::Binary(ShiftRightArithmetic), Some(by @ ..32)) => {
            join(words(x >> by).0, high.shr_signed(by))
        }
        (Op::Binary(ShiftRightArithmetic), Some(by)) => {
            join(high.shr_signed((by - 32).min(31)), high.shr_signed(31))
        }
        (&Op::Unary(op @ UnaryOp::Popcount), _) => {
            (low.unary(op) + high.unary(op)).convert(element)
        }
        (&Op::Unary(op @ UnaryOp::CountLeadingZeros), _) => high
            .unary(op)
            .replace(high.equals(0), low.unary(op) + 32)
            .convert(element),
        _ => return None,
    })
}
