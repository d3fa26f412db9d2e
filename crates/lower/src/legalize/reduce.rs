//! Reductions of any type, with any reducer.

use opentrn_hlo::BinaryOp::*;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::along::Counting;
use super::order;
use super::products::{digits, from_digits};
use super::top_k::first_extreme;
use super::value::V;

/// A reducer or a scatter's combiner, applied to whole arrays.
#[derive(Clone, Copy)]
pub enum Combiner {
    Binary(BinaryOp),
    Source(ComputationId),
}

impl Combiner {
    pub fn of(module: &Module, id: ComputationId) -> Self {
        module[id]
            .as_binary()
            .map_or(Self::Source(id), Self::Binary)
    }

    pub fn apply<'a>(self, left: &[V<'a>], right: &[V<'a>]) -> Vec<V<'a>> {
        match self {
            Self::Binary(op) => vec![left[0].binary(op, right[0])],
            Self::Source(id) => {
                left[0]
                    .graph
                    .run(id, &[left, right].concat(), Some(left[0].dims()))
            }
        }
    }

    /// Whether that is plain to see. HLO promises it of a reducer, but not in a scatter.
    pub fn is_associative(self) -> bool {
        matches!(
            self,
            Self::Binary(Add | Multiply | Maximum | Minimum | And | Or | Xor)
        )
    }

    /// The operation, and the scalar that it leaves any `x` unchanged with.
    pub fn with_identity(self, x: V) -> Option<(BinaryOp, V)> {
        let (Self::Binary(op), element) = (self, x.element()) else {
            return None;
        };
        let (least, greatest) = element.integer_range();
        let identity = match op {
            _ if element.is_small_float() => return None,
            Add | Or | Xor => x.scalar(0),
            Multiply => x.scalar(1),
            And => x.scalar(if element.is_signed() { -1 } else { greatest }),
            Maximum if element.is_float() => x.scalar(f64::NEG_INFINITY),
            Minimum if element.is_float() => x.scalar(f64::INFINITY),
            Maximum => x.scalar(least),
            Minimum => x.scalar(greatest),
            _ => return None,
        };
        Some((op, identity))
    }

    /// The reducer that the core has for this one, if any.
    pub fn core(self, x: V) -> Option<ComputationId> {
        let op = match (self, x.element()) {
            (Self::Binary(op @ (Add | Multiply | Maximum | Minimum)), F32 | Bf16 | F16) => op,
            (Self::Binary(op @ (Maximum | Minimum)), S8 | U8 | S16 | U16) => op,
            (Self::Binary(Or | Add | Maximum), Pred) => Or,
            (Self::Binary(And | Multiply | Minimum), Pred) => And,
            _ => return None,
        };
        Some(x.graph.context.reducer(Some(op), x.element()))
    }
}

/// Applies `f` to each array.
pub fn each<'a>(arrays: &[V<'a>], f: impl Fn(V<'a>) -> V<'a>) -> Vec<V<'a>> {
    arrays.iter().copied().map(f).collect()
}

impl V<'_> {
    /// Reduces with an operation that has an identity.
    pub fn reduce(self, op: BinaryOp, dimensions: &[usize]) -> Self {
        let (_, identity) = Combiner::Binary(op)
            .with_identity(self)
            .expect("the operation has an identity");
        reduce(&[self, identity], dimensions, Combiner::Binary(op))[0]
    }
}

/// `operands` is N arrays, then N initial values.
pub fn reduce<'a>(operands: &[V<'a>], dimensions: &[usize], combiner: Combiner) -> Vec<V<'a>> {
    let (arrays, initial) = operands.split_at(operands.len() / 2);
    let x = operands[0];
    let kept = other_dims(x.rank(), &[dimensions]);
    let dims = pick(x.dims(), &kept);
    let count = pick(x.dims(), dimensions).iter().product::<usize>();
    if x.count() == 0 {
        return each(initial, |initial| initial.broadcast(&dims, &[]));
    }
    if let Some(reducer) = combiner.core(x).filter(|_| count > 1) {
        let op = Op::Reduce {
            dimensions: other_dims(x.rank(), &[&kept]),
            reducer,
        };
        return vec![
            x.graph
                .emit(op, ArrayShape::new(x.element(), dims), operands),
        ];
    }
    let reduced = through_floats(x, dimensions, count, combiner)
        .map(|reduced| vec![reduced])
        .or_else(|| position_of_extreme(arrays, dimensions, combiner))
        .unwrap_or_else(|| {
            let order = [&kept[..], &other_dims(x.rank(), &[&kept])].concat();
            let rows = each(arrays, |x| {
                x.transpose(&order).reshape(&[&dims[..], &[count]].concat())
            });
            each(&fold_pairs(rows, combiner), |x| x.reshape(&dims))
        });
    combiner.apply(
        &each(initial, |initial| initial.broadcast(&dims, &[])),
        &reduced,
    )
}

/// A reduction of values beside their positions, if it is how JAX spells argmax or argmin.
fn position_of_extreme<'a>(
    arrays: &[V<'a>],
    dimensions: &[usize],
    combiner: Combiner,
) -> Option<Vec<V<'a>>> {
    let (&[values, positions], &[dim], Combiner::Source(reducer)) = (arrays, dimensions, combiner)
    else {
        return None;
    };
    (positions.counting()? == Counting::along(values.dims(), dim)).then_some(())?;
    let greatest = order::of_reducer(values, positions, reducer)?;
    let [value, position] = first_extreme(values, dim, greatest);
    Some(vec![value, position.convert(positions.element())])
}

/// Reduces integers exactly with the core's float reductions, a few bits at a time.
fn through_floats<'a>(
    x: V<'a>,
    dimensions: &[usize],
    count: usize,
    combiner: Combiner,
) -> Option<V<'a>> {
    let element = x.element();
    let facts = x.facts();
    let (Combiner::Binary(op), true) = (combiner, element.is_integer() && count > 1) else {
        return None;
    };
    match op {
        Add => {
            let bits = 24u32
                .checked_sub(count.next_power_of_two().ilog2())
                .filter(|bits| *bits >= 4)?;
            let sums = digits(x, bits, element)
                .into_iter()
                .map(|(digit, shift)| (digit.reduce(Add, dimensions), shift));
            Some(
                from_digits(sums, element)
                    .bounded(facts.least * count as i128, facts.greatest * count as i128),
            )
        }
        Maximum | Minimum if let Some(source) = x.float_source() => {
            Some(source.reduce(op, dimensions).convert(element))
        }
        Maximum | Minimum if facts.is_exact() => {
            let extreme = x.f32().reduce(op, dimensions).exactly(S32);
            Some(
                extreme
                    .bounded(facts.least, facts.greatest)
                    .convert(element),
            )
        }
        // The high 24 bits give the best that the winner can be. It differs from that in fewer bits
        // than any other element does.
        Maximum | Minimum if element.bytes() == 4 => {
            let high = if element == S32 {
                x.shr_signed(8)
            } else {
                x >> 8
            };
            let high = high.f32().reduce(op, dimensions).exactly(element);
            let best = (high << 8) | if op == Maximum { 0xff } else { 0 };
            let differences = (x ^ best.spread(x.dims(), dimensions)).bitcast(U32);
            let least = differences.f32().reduce(Minimum, dimensions);
            Some((best ^ least.exactly(element)).bounded(facts.least, facts.greatest))
        }
        // The winner of the leading digit is found first, and only its equals compete for the next.
        Maximum | Minimum => {
            let mut out = None;
            let mut winners = Vec::new();
            for (digit, shift) in digits(x, 23, element).into_iter().rev() {
                let digit = out.map_or(digit, |out| {
                    digit.replace(out, if op == Maximum { -1 } else { 1 << 24 })
                });
                let winner = digit.reduce(op, dimensions);
                out = Some(digit.differs(winner.spread(x.dims(), dimensions)));
                winners.push((winner, shift));
            }
            Some(from_digits(winners, element).bounded(facts.least, facts.greatest))
        }
        _ => None,
    }
}

/// Reduces the last dimension to size 1 by combining neighbours, which keeps their order.
fn fold_pairs(rows: Vec<V>, combiner: Combiner) -> Vec<V> {
    let last = rows[0].rank() - 1;
    let size = rows[0].dims()[last];
    if size == 1 {
        return rows;
    }
    let [even, odd] = [0, 1].map(|start| each(&rows, |x| x.every(last, start, 2, size / 2)));
    let folded = fold_pairs(combiner.apply(&even, &odd), combiner);
    if size.is_multiple_of(2) {
        folded
    } else {
        combiner.apply(&folded, &each(&rows, |x| x.slice(last, size - 1..size)))
    }
}
