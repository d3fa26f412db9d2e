//! Keys that order as elements do, and what a comparator or a reducer means.
//!
//! Each framework spells "less, with NaN last" and "the first greatest" in its own way. So they are
//! known by what they do. A computation that only compares and selects sees nothing of two numbers
//! but how they lie to each other and to zero, and which are NaN. Trying it on one pair of each
//! kind therefore proves what it does on all.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::graph::Graph;
use super::value::V;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// XLA's total order, in which different bits are never equal. Integers have no other.
    Total,
    /// NumPy's: the two zeros are equal, and so are all NaNs, which are greater than any number.
    Numeric,
}

/// Whether the bits of its elements are IEEE 754's.
fn is_plain_float(element: ElementType) -> bool {
    matches!(element, F32 | Bf16 | F16)
}

impl V<'_> {
    /// Whether [`V::key`] can be had.
    pub fn has_key(self) -> bool {
        self.element().bytes() <= 4 || self.facts().fits(S32)
    }

    /// An s32 that orders as this array does.
    pub fn key(self, order: Order) -> Self {
        let element = self.element();
        match order {
            Order::Numeric if element.is_float() => {
                let nan = self.fill(f64::INFINITY).order_key() + 1;
                let key = self.order_key().replace(self.equals(0), 0);
                key.replace(self.differs(self), nan)
            }
            _ if element.is_float() => self.order_key(),
            _ if self.facts().fits(S32) => self.convert(S32),
            _ => (self ^ i32::MIN).bitcast(S32),
        }
    }

    /// The elements of `like` that have these keys in the total order, if the keys tell.
    pub fn unkeyed(self, like: Self) -> Option<Self> {
        let element = like.element();
        let facts = like.facts();
        Some(match element {
            _ if is_plain_float(element) => {
                let signed = self.flipped_if_negative(element.signed());
                signed.convert(element.signed()).bitcast(element)
            }
            _ if element.is_float() => return None,
            _ if facts.fits(S32) => self.bounded(facts.least, facts.greatest).convert(element),
            _ => (self ^ i32::MIN).bitcast(element),
        })
    }

    /// A key that orders the other way, if `reverses`.
    pub fn reversed_if(self, reverses: bool) -> Self {
        let facts = self.facts();
        let is_reversed =
            *self.op() == Op::Binary(BinaryOp::Xor) && self.operand(1).integer() == Some(-1);
        match reverses {
            true if is_reversed => self.operand(0),
            true => (self ^ -1).bounded(!facts.greatest, !facts.least),
            false => self,
        }
    }
}

/// Whether a computation only compares and selects, and never compares elements of two arrays.
/// `array_of` gives a bit for the array of each parameter. No comparison may see those in `unseen`.
fn only_compares(computation: &Computation, array_of: impl Fn(usize) -> u8, unseen: u8) -> bool {
    use BinaryOp::*;
    let mut arrays: Vec<u8> = Vec::new();
    for instruction in &computation.instructions {
        let operands = instruction.operands.iter();
        let used = operands.fold(0, |used, id| used | arrays[id.index()]);
        let is_comparable = used.count_ones() <= 1 && used & unseen == 0;
        let element = instruction.shape.as_array().map(|shape| shape.element);
        arrays.push(match &instruction.op {
            Op::Parameter(number) => array_of(*number),
            Op::Constant(_) if element == Some(Pred) => 0,
            Op::Constant(literal)
                if element.is_some_and(ElementType::is_float)
                    && literal.shape().count() == 1
                    && (literal.f64_at(0) == 0.0 || literal.f64_at(0).is_nan()) =>
            {
                0
            }
            Op::Compare { .. } if is_comparable => 0,
            Op::Binary(Maximum | Minimum) if is_comparable => used,
            Op::Binary(And | Or | Xor) | Op::Unary(UnaryOp::Not) if element == Some(Pred) => used,
            Op::Select | Op::Tuple if used & unseen == 0 => used,
            _ => return false,
        });
    }
    arrays[computation.root.index()] & unseen == 0
}

/// Two constants that hold a pair of each kind.
fn samples<'a>(graph: &'a Graph<'a>, element: ElementType) -> Option<[V<'a>; 2]> {
    let values = match element {
        _ if is_plain_float(element) => {
            let nan = element.encode(f64::NAN);
            let numbers = [0.0, 1.0, 2.0, f64::INFINITY].map(|value| element.encode(value));
            let positive = [&numbers[..], &[nan, nan + 1]].concat();
            let negative = positive.iter().map(|bits| bits ^ 1 << (element.bits() - 1));
            Vec::from_iter(negative.chain(positive.iter().copied()))
        }
        Pred => vec![0, 1],
        _ if element.is_float() || element.bits() < 8 => return None,
        _ => vec![1, 2, 3],
    };
    let count = values.len();
    Some([count, 1].map(|repeat| {
        let bits = (0..count * count).map(|n| values[n / repeat % count]);
        let shape = ArrayShape::new(element, [count * count]);
        graph.constant(Literal::from_bits(shape, bits))
    }))
}

/// If a sort goes by its first array alone: in which order, and whether that is descending.
pub fn of_comparator(arrays: &[V], comparator: ComputationId) -> Option<(Order, bool)> {
    let graph = arrays[0].graph;
    let array_of = |number| if number < 2 { 1 } else { 2 };
    only_compares(&graph.context.source[comparator], array_of, 2).then_some(())?;
    let [a, b] = samples(graph, arrays[0].element())?;
    let others = arrays[1..].iter();
    let others = others.flat_map(|x| [x.scalar(0).broadcast(a.dims(), &[]); 2]);
    let arguments = Vec::from_iter([a, b].into_iter().chain(others));
    let before = graph.run(comparator, &arguments, Some(a.dims()))[0];
    [(a, b, false), (b, a, true)]
        .into_iter()
        .find_map(|(a, b, descends)| {
            let is_by = |order: &Order| before == a.key(*order).lt(b.key(*order));
            let order = [Order::Total, Order::Numeric].into_iter().find(is_by);
            // A plain comparison is no order where there are NaNs, so any place for them will do.
            let order = order.or((before == a.lt(b)).then_some(Order::Numeric));
            order.map(|order| (order, descends))
        })
}

/// If a reducer of values and positions picks the first extreme value, with NaN the most extreme:
/// whether that is the greatest.
pub fn of_reducer(values: V, positions: V, reducer: ComputationId) -> Option<bool> {
    let graph = values.graph;
    let array_of = |number: usize| 1 << (number % 2);
    only_compares(&graph.context.source[reducer], array_of, 0).then_some(())?;
    let [a, b] = samples(graph, values.element())?;
    let [earlier, later] = [1, 2].map(|at| positions.scalar(at).broadcast(a.dims(), &[]));
    let picked = graph.run(reducer, &[a, earlier, b, later], Some(a.dims()));
    let is_true = |x: V| x.splat() == Some(1);
    [true, false].into_iter().find(|&greatest| {
        let keeps = if greatest { a.ge(b) } else { a.le(b) } | a.differs(a);
        let [got, wanted] = [picked[0], b.replace(keeps, a)].map(|x| x.key(Order::Numeric));
        is_true(got.equals(wanted) & picked[1].equals(later.replace(keeps, earlier)))
    })
}
