//! What is known of an integer array's values. The engines compute in fp32, so an integer that is
//! known to be small needs one instruction where any other needs many.

use opentrn_hlo::*;

use super::value::V;

/// Every integer up to this magnitude is exact in f32.
pub const EXACT: i128 = 1 << 24;

/// Holds for every element. Means nothing for floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Facts {
    pub least: i128,
    pub greatest: i128,
    /// The bits that may be set.
    pub ones: u64,
}

impl Facts {
    pub fn any(element: ElementType) -> Self {
        let (least, greatest) = element.integer_range();
        Self {
            least,
            greatest,
            ones: greatest as u64 | least as u64 & element.mask(),
        }
    }

    /// Values between the bounds or, if the type cannot hold those, any.
    pub fn between(element: ElementType, least: i128, greatest: i128) -> Self {
        let any = Self::any(element);
        let ones = match least {
            _ if least == greatest => least as u64 & element.mask(),
            0.. => u64::MAX.unbounded_shr((greatest as u64).leading_zeros()),
            _ => any.ones,
        };
        if any.least <= least && greatest <= any.greatest {
            Self {
                least,
                greatest,
                ones,
            }
        } else {
            any
        }
    }

    fn with_ones(element: ElementType, ones: u64) -> Self {
        let any = Self::any(element);
        let ones = ones & element.mask();
        if i128::from(ones) <= any.greatest {
            Self {
                least: 0,
                greatest: ones.into(),
                ones,
            }
        } else {
            Self { ones, ..any }
        }
    }

    fn both(self, other: Self) -> Self {
        Self {
            least: self.least.max(other.least),
            greatest: self.greatest.min(other.greatest),
            ones: self.ones & other.ones,
        }
    }

    fn either(self, other: Self) -> Self {
        Self {
            least: self.least.min(other.least),
            greatest: self.greatest.max(other.greatest),
            ones: self.ones | other.ones,
        }
    }

    pub fn fits(self, element: ElementType) -> bool {
        let (least, greatest) = element.integer_range();
        least <= self.least && self.greatest <= greatest
    }

    pub fn magnitude(self) -> i128 {
        self.greatest.max(-self.least)
    }

    pub fn is_exact(self) -> bool {
        self.magnitude() < EXACT
    }

    /// The bits that the largest magnitude takes.
    pub fn bits(self) -> u32 {
        128 - self.magnitude().leading_zeros()
    }

    /// The facts about an operation's result.
    pub fn of(op: &Op, shape: &ArrayShape, x: &[V]) -> Self {
        let element = shape.element;
        let any = Self::any(shape.element);
        let between = |least, greatest| Self::between(element, least, greatest);
        let union = |values: &[V]| {
            values
                .iter()
                .map(|value| value.facts())
                .reduce(Self::either)
                .unwrap_or(any)
        };
        match op {
            _ if element.is_float() || shape.count() == 0 => any,
            Op::Constant(literal) => (0..shape.count())
                .map(|at| literal.integer_at(at))
                .map(|value| between(value, value))
                .reduce(Self::either)
                .unwrap_or(any),
            Op::Iota { dimension } => between(0, shape.dims[*dimension] as i128 - 1),
            Op::Broadcast { .. }
            | Op::Reshape
            | Op::Transpose { .. }
            | Op::Reverse { .. }
            | Op::Slice(_)
            | Op::DynamicSlice
            | Op::Gather(_) => x[0].facts(),
            Op::DynamicUpdateSlice => union(&x[..2]),
            Op::Pad(_) | Op::Concatenate { .. } => union(x),
            Op::Select => union(&x[1..]),
            Op::Scatter(_) => union(&[x[0], x[2]]),
            Op::Convert if !x[0].element().is_float() => {
                between(x[0].facts().least, x[0].facts().greatest)
            }
            Op::BitcastConvert
                if x[0].element().is_integer() && x[0].element().bits() == element.bits() =>
            {
                between(x[0].facts().least, x[0].facts().greatest)
                    .both(Self::with_ones(element, x[0].facts().ones))
            }
            Op::Compare { direction, .. } if !x[0].element().is_float() => {
                let a = x[0].facts();
                let b = x[1].facts();
                let lowest = a.least.cmp(&b.greatest);
                let highest = a.greatest.cmp(&b.least);
                let outcomes = [
                    lowest,
                    lowest.max(std::cmp::Ordering::Equal).min(highest),
                    highest,
                ]
                .map(|order| direction.holds(Some(order)));
                between(
                    (!outcomes.contains(&false)).into(),
                    outcomes.contains(&true).into(),
                )
            }
            Op::Unary(UnaryOp::Negate) => between(-x[0].facts().greatest, -x[0].facts().least),
            Op::Unary(UnaryOp::Abs) => between(0, x[0].facts().magnitude()),
            Op::Unary(UnaryOp::Popcount | UnaryOp::CountLeadingZeros) => {
                between(0, element.bits().into())
            }
            Op::Binary(op) => Self::binary(*op, element, x[0].facts(), x[1].facts()).unwrap_or(any),
            _ => any,
        }
    }

    fn binary(op: BinaryOp, element: ElementType, a: Self, b: Self) -> Option<Self> {
        use BinaryOp::*;
        let between = |least, greatest| Self::between(element, least, greatest);
        let shift = (b.least == b.greatest && (0..element.bits().into()).contains(&b.least))
            .then_some(b.least as u32);
        Some(match op {
            Add if a.ones & b.ones == 0 => between(a.least + b.least, a.greatest + b.greatest)
                .both(Self::with_ones(element, a.ones | b.ones)),
            Add => between(a.least + b.least, a.greatest + b.greatest),
            Subtract => between(a.least - b.greatest, a.greatest - b.least),
            Multiply => {
                let corners = [a.least, a.greatest]
                    .map(|a| [b.least, b.greatest].map(|b| a.saturating_mul(b)))
                    .concat();
                between(*corners.iter().min()?, *corners.iter().max()?)
            }
            Maximum => between(a.least.max(b.least), a.greatest.max(b.greatest)),
            Minimum => between(a.least.min(b.least), a.greatest.min(b.greatest)),
            Divide if a.least >= 0 && b.least > 0 => {
                between(a.least / b.greatest, a.greatest / b.least)
            }
            Divide if b.least > 0 => between(-a.magnitude() / b.least, a.magnitude() / b.least),
            Remainder if b.least > 0 => {
                between(if a.least < 0 { 1 - b.greatest } else { 0 }, b.greatest - 1)
            }
            And => Self::with_ones(element, a.ones & b.ones),
            Or | Xor => Self::with_ones(element, a.ones | b.ones),
            ShiftLeft => Self::with_ones(element, a.ones << shift?),
            ShiftRightLogical => Self::with_ones(element, a.ones >> shift?),
            ShiftRightArithmetic if element.is_signed() => {
                between(a.least >> shift?, a.greatest >> shift?)
            }
            _ => return None,
        })
    }
}

impl V<'_> {
    pub fn facts(self) -> Facts {
        self.node.facts.get()
    }

    pub fn learn(self, facts: Facts) {
        self.node.facts.set(self.facts().both(facts));
    }

    /// Records bounds that hold for every element.
    pub fn bounded(self, least: i128, greatest: i128) -> Self {
        self.learn(Facts::between(self.element(), least, greatest));
        self
    }
}
