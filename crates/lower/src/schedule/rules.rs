//! Rewrites that take away a pass along the long axis. Both change only how results are rounded.

use opentrn_hlo::{BinaryOp, ElementType, UnaryOp};

use super::Role;
use super::graph::Graph;
use crate::nest::{NodeId, NodeOp};

/// `exp(x + bias)`, where the bias for each row comes of the row's largest `x`.
#[derive(Clone, Copy)]
struct Shifted {
    exponential: NodeId,
    sum: NodeId,
    x: NodeId,
    bias: NodeId,
    largest: NodeId,
}

/// A sum whose terms have the factor `exp(shift)`.
pub struct Running {
    pub sum: NodeId,
    pub shift: NodeId,
}

fn operands_of(graph: &Graph, id: NodeId, op: BinaryOp) -> Option<[NodeId; 2]> {
    let node = graph.node(id);
    (node.op == NodeOp::Binary(op)).then(|| [node.operands[0], node.operands[1]])
}

fn shifted(graph: &Graph, exponential: NodeId) -> Option<Shifted> {
    let node = graph.node(exponential);
    (node.op == NodeOp::Unary(UnaryOp::Exp)).then_some(())?;
    let sum = graph.unconverted(node.operands[0]);
    let [x, bias] = operands_of(graph, sum, BinaryOp::Add)?;
    let sources = graph.needed([bias], |id| graph.sums_along(id));
    let is_largest = |&id: &NodeId| {
        let node = graph.node(id);
        sources[id]
            && node.op == NodeOp::Reduce(BinaryOp::Maximum)
            && graph.unconverted(node.operands[0]) == graph.unconverted(x)
    };
    let largest = sources.indices().find(is_largest)?;
    (!graph.is_long(bias)).then_some(Shifted {
        exponential,
        sum,
        x,
        bias,
        largest,
    })
}

/// Whether a value is a row's `largest` itself, wherever that is finite.
fn is_same_if_finite(graph: &Graph, id: NodeId, largest: NodeId) -> bool {
    let is_infinity = |&id: &NodeId| {
        let node = graph.node(id);
        matches!(node.op, NodeOp::Constant(bits) if node.element.decode(bits.into()).is_infinite())
    };
    let has_infinity = |id: NodeId| graph.node(id).operands.iter().any(is_infinity);
    let id = graph.unconverted(id);
    let node = graph.node(id);
    let choices = match node.op {
        NodeOp::Binary(BinaryOp::Maximum) if has_infinity(id) => &node.operands[..],
        NodeOp::Select if has_infinity(node.operands[0]) => &node.operands[1..],
        _ => return id == largest,
    };
    (choices.iter()).any(|&it| is_same_if_finite(graph, it, largest))
}

impl Shifted {
    /// Whether each row's largest exponential is 1, so that even fp16 holds those that matter.
    fn peaks_at_one(&self, graph: &Graph) -> bool {
        let bias = graph.node(graph.unconverted(self.bias));
        bias.op == NodeOp::Unary(UnaryOp::Negate)
            && is_same_if_finite(graph, bias.operands[0], self.largest)
    }
}

/// `e` and `r`, if the weights of a matmul are `e * r`, where `r` is one value for each row and `e`
/// is a shifted exponential that the matmul's type holds.
fn scaled_powers(graph: &Graph, weights: NodeId) -> Option<[NodeId; 2]> {
    let [powers, scale] = operands_of(graph, graph.unconverted(weights), BinaryOp::Multiply)?;
    let powers = graph.unconverted(powers);
    let found = shifted(graph, powers).filter(|_| !graph.is_long(scale))?;
    let is_held = graph.node(weights).element != ElementType::F16 || found.peaks_at_one(graph);
    is_held.then_some([powers, scale])
}

/// `(e * r) @ v` becomes `(e @ v) * r`. The matmul then need not wait for the row's sum.
///
/// There, in an online softmax and over skipped places, `v` is summed with weights of up to 1 that
/// are scaled down later. So that no such sum overflows, `v` is divided by a power of two that is
/// at least its length, and the result multiplied by it.
pub fn scale_after_matmuls(old: &Graph) -> Graph {
    let replace = |graph: &mut Graph, id: NodeId, operands: &[NodeId]| {
        (old.role(id) == Role::Along).then_some(())?;
        let origin = old.node(id).origin;
        let mut weights = operands[0];
        let mut values = operands[1];
        let mut factors = Vec::new();
        if let Some([powers, scale]) = scaled_powers(graph, weights) {
            weights = graph.convert(powers, graph.node(weights).element, origin);
            factors.push(graph.convert(scale, ElementType::F32, origin));
        }
        let sources = graph.needed([weights], |_| false);
        let is_weighing = |id: NodeId| {
            let is_mask = graph.traits[id].is_fixed && graph.is_long(id);
            sources[id] && (is_mask || graph.node(id).op == NodeOp::Unary(UnaryOp::Exp))
        };
        let element = graph.node(values).element;
        if matches!(element, ElementType::Bf16 | ElementType::F32)
            && sources.indices().any(is_weighing)
        {
            let length = graph.size(graph.long).next_power_of_two() as f64;
            let share = graph.constant(length.recip(), element, origin);
            values = graph.binary(BinaryOp::Multiply, [values, share], origin);
            factors.push(graph.constant(length, ElementType::F32, origin));
        }
        let summed = old.traits[id].summed;
        let sum = graph.sum(BinaryOp::Add, &[weights, values], summed, origin);
        let times = |sum, factor| graph.binary(BinaryOp::Multiply, [sum, factor], origin);
        Some(factors.into_iter().fold(sum, times))
    };
    old.rebuilt(&old.nest.stores, |_| false, replace)
}

/// The load that an operand of a matmul is, and how many times [`scale_after_matmuls`] halves it.
pub fn halved(graph: &Graph, operand: NodeId) -> (NodeId, u32) {
    let Some([load, share]) = operands_of(graph, operand, BinaryOp::Multiply) else {
        return (operand, 0);
    };
    let NodeOp::Constant(bits) = graph.node(share).op else {
        unreachable!("only that rule computes the operand that all rows share")
    };
    let share = graph.node(share).element.decode(bits.into());
    (load, (share.recip() as u64).ilog2())
}

/// The online softmax. A sum of terms with the factor `exp(x + bias)` is taken with a shift of our
/// own, the negated maximum so far, and put right by `exp(bias - shift)` at the end. So it shares
/// a pass with the maximum.
///
/// The shift is kept finite. Then a stretch of `-inf` adds nothing, and the last factor makes of a
/// row that is all `-inf`, or has `+inf`, whatever the source's own bias makes of it.
pub fn shift_as_they_run(old: &Graph) -> (Graph, Vec<Running>) {
    let mut running = Vec::new();
    let replace = |graph: &mut Graph, id: NodeId, operands: &[NodeId]| {
        let is_sum = old.sums_along(id) && old.node(id).op == NodeOp::Reduce(BinaryOp::Add);
        let (path, found) = factor(graph, *operands.first().filter(|_| is_sum)?, DEEPEST_FACTOR)?;
        let origin = old.node(id).origin;
        let element = graph.node(found.x).element;
        let greatest = element.decode(element.encode(f64::INFINITY) - 1);
        let largest = graph.convert(found.largest, element, origin);
        let mut shift = graph.unary(UnaryOp::Negate, largest, origin);
        for (op, bound) in [
            (BinaryOp::Minimum, greatest),
            (BinaryOp::Maximum, -greatest),
        ] {
            let bound = graph.constant(bound, element, origin);
            shift = graph.binary(op, [shift, bound], origin);
        }
        let mut replaced = found.sum;
        let mut terms = graph.binary(BinaryOp::Add, [found.x, shift], origin);
        for user in path {
            let mut node = graph.node(user).clone();
            let place = node.operands.iter().position(|&it| it == replaced)?;
            node.operands[place] = terms;
            terms = graph.elementwise(node);
            replaced = user;
        }
        let operands = [&[terms], &operands[1..]].concat();
        let sum = graph.sum(BinaryOp::Add, &operands, old.traits[id].summed, origin);
        running.push(Running { sum, shift });
        let both = [found.bias, shift].map(|it| graph.convert(it, ElementType::F32, origin));
        let excess = graph.binary(BinaryOp::Subtract, both, origin);
        let correction = graph.unary(UnaryOp::Exp, excess, origin);
        Some(graph.binary(BinaryOp::Multiply, [sum, correction], origin))
    };
    let graph = old.rebuilt(&old.nest.stores, |_| false, replace);
    (graph, running)
}

/// Products may share operands, so without a bound the search for a factor could be exponential.
const DEEPEST_FACTOR: usize = 6;

/// A shifted exponential that is a factor of `terms`, and the nodes that lead from its argument up
/// to `terms`.
///
/// The other factors must be constants or masks. Until the maximum is met, a masked place can have
/// the weight 1, and its score times that could overflow the sum for good.
fn factor(graph: &Graph, terms: NodeId, depth: usize) -> Option<(Vec<NodeId>, Shifted)> {
    let node = graph.node(terms);
    if let Some(found) = shifted(graph, terms) {
        let mut path = vec![found.exponential];
        while let Some(&user) = path.first()
            && let operand = graph.node(user).operands[0]
            && operand != found.sum
        {
            path.insert(0, operand);
        }
        return Some((path, found));
    }
    let is_zero = |id: NodeId| graph.node(id).op == NodeOp::Constant(0);
    let is_bounded = |&id: &NodeId| {
        let node = graph.node(graph.unconverted(id));
        match node.op {
            NodeOp::Convert => graph.node(node.operands[0]).element == ElementType::Pred,
            _ => matches!(node.op, NodeOp::Constant(_)),
        }
    };
    let factors = match node.op {
        NodeOp::Convert => &node.operands[..],
        NodeOp::Binary(BinaryOp::Multiply) if node.operands.iter().any(is_bounded) => {
            &node.operands[..]
        }
        NodeOp::Select if is_zero(node.operands[2]) => &node.operands[1..2],
        _ => return None,
    };
    let depth = depth.checked_sub(1).filter(|_| node.element.is_float())?;
    let (mut path, found) = factors.iter().find_map(|&it| factor(graph, it, depth))?;
    path.push(terms);
    Some((path, found))
}
