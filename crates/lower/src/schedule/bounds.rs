//! The least and the greatest value of a node within a box of indices, where the indices and the
//! program's constants decide it.

use opentrn_hlo::{BinaryOp, Direction, ElementType, Literal, UnaryOp};

use crate::nest::{Access, Buffer, Home, Nest, Node, NodeOp, PerBuffer, PerNode};

/// Neither is NaN.
pub type Bounds = [f64; 2];

/// For each node, whether the indices and the constants decide it.
pub fn fixed(nest: &Nest, buffers: &PerBuffer<Buffer>) -> PerNode<bool> {
    let mut fixed: PerNode<bool> = PerNode::with_capacity(nest.nodes.len());
    for node in &nest.nodes {
        fixed.push(match &node.op {
            NodeOp::Load(load) => matches!(buffers[load.buffer].home, Home::Constant(_)),
            NodeOp::Reduce(_) | NodeOp::Product(_) => false,
            _ => node.operands.iter().all(|&operand| fixed[operand]),
        });
    }
    fixed
}

/// Fills `all` with the bounds of each node that has them.
pub fn bounds(
    nest: &Nest,
    buffers: &PerBuffer<Buffer>,
    [origin, counts]: [&[usize]; 2],
    all: &mut PerNode<Option<Bounds>>,
) {
    all.clear();
    for node in &nest.nodes {
        let exact = match &node.op {
            &NodeOp::Constant(bits) => Some([node.element.decode(bits.into()); 2]),
            NodeOp::Iota(at) => Some(at.bounds(origin, counts).map(|end| end as f64)),
            NodeOp::Load(load) => match &buffers[load.buffer].home {
                Home::Constant(literal) => scanned(literal, load, origin, counts),
                _ => None,
            },
            _ => computed(nest, node, all),
        };
        all.push(exact.and_then(|exact| rounded(exact, node.element)));
    }
}

/// Rounding keeps the order. An integer that may wrap has no bounds.
fn rounded(exact: Bounds, element: ElementType) -> Option<Bounds> {
    if exact.iter().any(|end| end.is_nan()) {
        return None;
    }
    if element.is_float() {
        // Some types of 8 bits overflow to NaN.
        let ends = exact.map(|end| element.decode(element.encode(end)));
        return ends.iter().all(|end| !end.is_nan()).then_some(ends);
    }
    let (least, greatest) = match element {
        ElementType::Pred => (0, 1),
        _ => element.integer_range(),
    };
    let fits = |end: &f64| (least as f64..=greatest as f64).contains(end) && end.fract() == 0.0;
    exact.iter().all(fits).then_some(exact)
}

fn scanned(literal: &Literal, load: &Access, origin: &[usize], counts: &[usize]) -> Option<Bounds> {
    let width = load.element.bytes();
    let strides = &load.at.strides;
    let mut moving = (0..counts.len()).filter(|&axis| counts[axis] > 1 && strides[axis] != 0);
    let [outer, inner] =
        [(); 2].map(|()| moving.next().map_or((1, 0), |it| (counts[it], strides[it])));
    let start = load.at.bounds(origin, &vec![1; origin.len()])[0];
    let mut last = None;
    let mut ends = [f64::INFINITY, f64::NEG_INFINITY];
    for first in (0..outer.0 as i64).map(|n| start + n * outer.1) {
        for at in (0..inner.0 as i64).map(|n| (first + n * inner.1) as usize * width) {
            let bytes = literal.bytes()[at..at + width].iter();
            let bits = bytes.rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
            if last.replace(bits) != Some(bits) {
                let value = Some(load.element.decode(bits)).filter(|value| !value.is_nan())?;
                ends = [ends[0].min(value), ends[1].max(value)];
            }
        }
    }
    moving.next().is_none().then_some(ends)
}

fn computed(nest: &Nest, node: &Node, all: &PerNode<Option<Bounds>>) -> Option<Bounds> {
    let operand = |n: usize| all[node.operands[n]];
    let is_pred = node.element == ElementType::Pred;
    let truth = |always: bool, ever: bool| [always, ever].map(f64::from);
    let [low, high] = operand(0)?;
    Some(match node.op {
        NodeOp::Convert => [low, high],
        NodeOp::Bitcast if node.element.is_float() => return None,
        NodeOp::Bitcast if nest.nodes[node.operands[0]].element.is_float() => return None,
        NodeOp::Bitcast => [low, high],
        NodeOp::Unary(UnaryOp::Negate) => [-high, -low],
        NodeOp::Unary(UnaryOp::Abs) => [low.max(-high).max(0.0), high.max(-low)],
        NodeOp::Unary(UnaryOp::Not) if is_pred => [1.0 - high, 1.0 - low],
        NodeOp::Select if low == high => operand(if low == 1.0 { 1 } else { 2 })?,
        NodeOp::Select => {
            let [yes, no] = [operand(1)?, operand(2)?];
            [yes[0].min(no[0]), yes[1].max(no[1])]
        }
        NodeOp::Compare(direction) => {
            let [least, most] = operand(1)?;
            let is_one = low == high && least == most && low == least;
            let meet = low <= most && least <= high;
            match direction {
                Direction::Lt => truth(high < least, low < most),
                Direction::Le => truth(high <= least, low <= most),
                Direction::Gt => truth(low > most, high > least),
                Direction::Ge => truth(low >= most, high >= least),
                Direction::Eq => truth(is_one, meet),
                Direction::Ne => truth(!meet, !is_one),
            }
        }
        NodeOp::Binary(op) => {
            let [least, most] = operand(1)?;
            // Where an infinity can meet its opposite or a zero, the result may be NaN.
            let are_finite = [low, high, least, most].iter().all(|end| end.is_finite());
            let are_single = low == high && least == most;
            match op {
                BinaryOp::Minimum => [low.min(least), high.min(most)],
                BinaryOp::Maximum => [low.max(least), high.max(most)],
                BinaryOp::And if is_pred => [low.min(least), high.min(most)],
                BinaryOp::Or if is_pred => [low.max(least), high.max(most)],
                _ if !are_finite && !are_single => return None,
                BinaryOp::Add => [low + least, high + most],
                BinaryOp::Subtract => [low - most, high - least],
                BinaryOp::Multiply => {
                    let corners = [low * least, low * most, high * least, high * most];
                    [f64::min, f64::max].map(|pick| corners.into_iter().fold(corners[0], pick))
                }
                BinaryOp::ShiftRightLogical if low >= 0.0 && least == most => {
                    [low, high].map(|end| (end / least.exp2()).floor())
                }
                _ => return None,
            }
        }
        _ => return None,
    })
}
