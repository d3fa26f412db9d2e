//! Values that follow from a nest's indices alone.

use opentrn_backend::ir::AffineTest;
use opentrn_hlo::{BinaryOp, Direction, ElementType, UnaryOp};
use smallvec::{SmallVec, smallvec};

use super::{Affine, Nest, NodeId, NodeOp, PerAxis, PerNode};

/// Up to here, every whole number is an f32.
pub const EXACT_INTEGERS: i64 = 1 << 24;
/// How far back an expression is followed. Masks are a few operations deep, and without a bound,
/// shared operands would be visited exponentially often.
const DEEPEST: usize = 8;

/// Tests of affine values against zero, all of which must hold.
pub type Conditions = SmallVec<[(Affine, AffineTest); 2]>;

impl Affine {
    pub fn constant(offset: i64, axes: usize) -> Affine {
        Affine {
            offset,
            strides: PerAxis::from_elem(0, axes),
        }
    }

    /// `self + other * factor`
    pub fn plus(mut self, other: &Affine, factor: i64) -> Affine {
        self.offset += other.offset * factor;
        for (own, other) in self.strides.iter_mut().zip(&other.strides) {
            *own += other * factor;
        }
        self
    }

    /// The least and the greatest value in a box.
    pub fn bounds(&self, origin: &[usize], counts: &[usize]) -> [i64; 2] {
        let mut bounds = [self.offset; 2];
        for ((&stride, &first), &count) in self.strides.iter().zip(origin).zip(counts) {
            let ends = [first, first + count - 1].map(|index| index as i64 * stride);
            bounds[0] += ends[0].min(ends[1]);
            bounds[1] += ends[0].max(ends[1]);
        }
        bounds
    }
}

impl Nest {
    /// A predicate as the tests that `affine_select` can make.
    pub fn conditions(&self, predicate: NodeId) -> Option<Conditions> {
        self.conditions_within(predicate, DEEPEST)
    }

    fn conditions_within(&self, predicate: NodeId, depth: usize) -> Option<Conditions> {
        let depth = depth.checked_sub(1)?;
        let node = &self.nodes[predicate];
        let is_constant = |id: NodeId, bits| self.nodes[id].op == NodeOp::Constant(bits);
        match (&node.op, &node.operands[..]) {
            (NodeOp::Compare(direction), &[a, b]) => {
                let [a, b] = [self.affine(a, DEEPEST)?, self.affine(b, DEEPEST)?];
                Some(smallvec![match direction {
                    Direction::Eq => (a.plus(&b, -1), AffineTest::Eq),
                    Direction::Ne => (a.plus(&b, -1), AffineTest::Ne),
                    Direction::Ge => (a.plus(&b, -1), AffineTest::Ge),
                    Direction::Gt => (a.plus(&b, -1), AffineTest::Gt),
                    Direction::Le => (b.plus(&a, -1), AffineTest::Ge),
                    Direction::Lt => (b.plus(&a, -1), AffineTest::Gt),
                }])
            }
            (NodeOp::Binary(BinaryOp::And), &[a, b]) => {
                let mut all = self.conditions_within(a, depth)?;
                for condition in self.conditions_within(b, depth)? {
                    if !all.contains(&condition) {
                        all.push(condition);
                    }
                }
                Some(all)
            }
            (NodeOp::Unary(UnaryOp::Not), &[a]) => negated(&self.conditions_within(a, depth)?),
            (NodeOp::Select, &[a, yes, no]) if is_constant(yes, 1) && is_constant(no, 0) => {
                self.conditions_within(a, depth)
            }
            _ => None,
        }
    }

    /// The node's exact value, if it is a whole number that is affine in the indices.
    fn affine(&self, id: NodeId, depth: usize) -> Option<Affine> {
        let depth = depth.checked_sub(1)?;
        let node = &self.nodes[id];
        let zero = || Affine::constant(0, self.axes.len());
        let value = match (&node.op, &node.operands[..]) {
            (NodeOp::Iota(at), _) => at.clone(),
            (&NodeOp::Constant(bits), _) => {
                let value = node.element.decode(bits.into());
                let is_whole = value.fract() == 0.0 && value.abs() < EXACT_INTEGERS as f64;
                Affine::constant(is_whole.then_some(value as i64)?, self.axes.len())
            }
            (NodeOp::Convert, &[x]) => self.affine(x, depth)?,
            (NodeOp::Bitcast, &[x])
                if !node.element.is_float() && !self.nodes[x].element.is_float() =>
            {
                self.affine(x, depth)?
            }
            (NodeOp::Binary(op), &[a, b]) => {
                let [a, b] = [self.affine(a, depth)?, self.affine(b, depth)?];
                match op {
                    BinaryOp::Add => a.plus(&b, 1),
                    BinaryOp::Subtract => a.plus(&b, -1),
                    BinaryOp::Multiply if b.strides == zero().strides => zero().plus(&a, b.offset),
                    _ => return None,
                }
            }
            _ => return None,
        };
        let least = match node.element {
            ElementType::F32 | ElementType::S32 => -EXACT_INTEGERS,
            ElementType::U32 => 0,
            _ => return None,
        };
        let sizes: PerAxis<usize> = self.axes.iter().map(|axis| axis.size).collect();
        let [low, high] = value.bounds(&PerAxis::from_elem(0, sizes.len()), &sizes);
        let are_steps_small = value.strides.iter().all(|step| step.abs() < EXACT_INTEGERS);
        (low >= least && high < EXACT_INTEGERS && are_steps_small).then_some(value)
    }

    /// Drops the nodes that no store needs.
    pub fn drop_unused(&mut self) {
        let needed = self.needed(self.stores.iter().map(|store| store.value), |_| false);
        let mut new_ids = PerNode::with_capacity(needed.len());
        for (mut node, needed) in std::mem::take(&mut self.nodes).into_iter().zip(needed) {
            new_ids.push(self.nodes.next_idx());
            if needed {
                for operand in &mut node.operands {
                    *operand = new_ids[*operand];
                }
                self.nodes.push(node);
            }
        }
        for store in &mut self.stores {
            store.value = new_ids[store.value];
        }
    }
}

/// Only a single test has an opposite of the same form.
pub fn negated(conditions: &Conditions) -> Option<Conditions> {
    let [(value, test)] = &conditions[..] else {
        return None;
    };
    let opposite = || Affine::constant(0, value.strides.len()).plus(value, -1);
    Some(smallvec![match test {
        AffineTest::Eq => (value.clone(), AffineTest::Ne),
        AffineTest::Ne => (value.clone(), AffineTest::Eq),
        AffineTest::Ge => (opposite(), AffineTest::Gt),
        AffineTest::Gt => (opposite(), AffineTest::Ge),
    }])
}
