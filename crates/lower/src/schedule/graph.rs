//! The values of several nests as one graph, on common axes and with no buffers between them.
//!
//! The large values lie over the `field`: the axis `long`, and axes that count rows. Every other
//! axis belongs to a matmul, as its depth or as the width of its result. A matmul is written as a
//! `reduce` of two operands. Equal nodes are made once, and a value for each row meets a large one
//! only by addition or multiplication from the right, which is what the engines take as a scalar.

use opentrn_backend::ir::OriginId;
use opentrn_hlo::{BinaryOp, ElementType, UnaryOp};

use super::Role;
use crate::nest::{Affine, Axis, AxisKind, Nest, Node, NodeId, NodeOp, PerNode, Store};

/// Every graph has so many, of which those that are not in use have size 1.
pub const AXES: usize = u16::BITS as usize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AxisSet(u16);

impl AxisSet {
    pub fn one(axis: usize) -> AxisSet {
        AxisSet(1 << axis)
    }

    /// Those along which a place moves.
    pub fn of(at: &Affine) -> AxisSet {
        let moving = (0..at.strides.len()).filter(|&axis| at.strides[axis] != 0);
        moving.fold(AxisSet(0), |set, axis| set.with(AxisSet::one(axis)))
    }

    pub fn has(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    pub fn with(self, other: AxisSet) -> AxisSet {
        AxisSet(self.0 | other.0)
    }

    pub fn without(self, other: AxisSet) -> AxisSet {
        AxisSet(self.0 & !other.0)
    }

    pub fn is_within(self, other: AxisSet) -> bool {
        self.without(other).is_empty()
    }

    pub fn meets(self, other: AxisSet) -> bool {
        self.0 & other.0 != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        (0..AXES).filter(move |&axis| self.has(axis))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traits {
    /// The axes on which the value depends.
    pub spans: AxisSet,
    /// Those that the node itself sums over.
    pub summed: AxisSet,
    /// Whether the indices and the program's constants decide it.
    pub is_fixed: bool,
    /// Whether it comes of a sum down the rows.
    pub is_of_columns: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub nest: Nest,
    pub traits: PerNode<Traits>,
    pub field: AxisSet,
    pub long: usize,
}

impl Graph {
    pub fn new() -> Graph {
        let mut graph = Graph::default();
        (graph.nest.axes).resize(AXES, Axis::new(1, AxisKind::Plain));
        graph
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nest.nodes[id]
    }

    pub fn size(&self, axis: usize) -> usize {
        self.nest.axes[axis].size
    }

    pub fn extent(&self, axes: AxisSet) -> usize {
        (axes.iter()).fold(1, |extent, axis| extent.saturating_mul(self.size(axis)))
    }

    pub fn spans(&self, id: NodeId) -> AxisSet {
        self.traits[id].spans
    }

    /// The field but for `long`.
    pub fn row_axes(&self) -> AxisSet {
        self.field.without(AxisSet::one(self.long))
    }

    pub fn is_long(&self, id: NodeId) -> bool {
        self.spans(id).has(self.long)
    }

    /// That of the stage which would compute the node.
    pub fn role(&self, id: NodeId) -> Role {
        let Traits { summed, .. } = self.traits[id];
        let is_product = !summed.is_empty() && self.node(id).operands.len() == 2;
        match is_product {
            true if summed.has(self.long) => Role::Along,
            true if summed.is_within(self.field) => Role::Down,
            true => Role::Spread,
            false if self.traits[id].is_of_columns => Role::Columns,
            false if self.is_long(id) || !summed.is_empty() => Role::Wide,
            false => Role::Rows,
        }
    }

    /// Whether the node has a result for each row only once all of `long` has been passed.
    pub fn sums_along(&self, id: NodeId) -> bool {
        self.traits[id].summed.has(self.long)
    }

    /// The last axis is never given out. It stands in wherever an axis is missing.
    pub fn new_axis(&mut self, size: usize) -> Option<usize> {
        let axis = (0..AXES - 1).find(|&axis| self.size(axis) == 1)?;
        self.nest.axes[axis].size = size;
        Some(axis)
    }

    /// Leaves `inner`, which divides its size, to an axis, and gives the rest to a new one.
    pub fn split(&mut self, axis: usize, inner: usize) -> Option<()> {
        let outer = self.new_axis(self.size(axis) / inner)?;
        self.nest.axes[axis].size = inner;
        (self.nest).for_each_affine_mut(|at| at.strides[outer] = at.strides[axis] * inner as i64);
        let sets = (self.traits.iter_mut()).flat_map(|it| [&mut it.spans, &mut it.summed]);
        for set in sets.chain([&mut self.field]).filter(|set| set.has(axis)) {
            *set = set.with(AxisSet::one(outer));
        }
        Some(())
    }

    /// `traits` has what the node does not inherit from its operands.
    pub fn insert(&mut self, node: Node, mut traits: Traits) -> NodeId {
        traits.is_fixed |= !node.operands.is_empty() && traits.summed.is_empty();
        for &operand in &node.operands {
            traits.spans = traits.spans.with(self.spans(operand));
            traits.is_fixed &= self.traits[operand].is_fixed;
            traits.is_of_columns |= self.traits[operand].is_of_columns;
        }
        traits.spans = traits.spans.without(traits.summed);
        traits.is_of_columns |= traits.summed.meets(self.row_axes());
        let is_same = |&id: &NodeId| {
            let other = self.node(id);
            (other.element, &other.operands) == (node.element, &node.operands)
                && other.op == node.op
                && self.traits[id] == traits
        };
        self.nest.nodes.indices().find(is_same).unwrap_or_else(|| {
            self.traits.push(traits);
            self.nest.nodes.push(node)
        })
    }

    /// A load, a constant or an iota.
    pub fn leaf(&mut self, op: NodeOp, element: ElementType, origin: OriginId) -> NodeId {
        let traits = Traits {
            spans: match &op {
                NodeOp::Load(access) => AxisSet::of(&access.at),
                NodeOp::Iota(at) => AxisSet::of(at),
                _ => AxisSet::default(),
            },
            is_fixed: !matches!(op, NodeOp::Load(_)),
            ..Traits::default()
        };
        self.insert(node(op, element, &[], origin), traits)
    }

    pub fn constant(&mut self, value: f64, element: ElementType, origin: OriginId) -> NodeId {
        let bits = element.encode(value) as u32;
        self.leaf(NodeOp::Constant(bits), element, origin)
    }

    /// A reduction of one operand, or a matmul of two.
    pub fn sum(
        &mut self,
        op: BinaryOp,
        operands: &[NodeId],
        summed: AxisSet,
        origin: OriginId,
    ) -> NodeId {
        let traits = Traits {
            summed,
            ..Traits::default()
        };
        let sum = node(NodeOp::Reduce(op), ElementType::F32, operands, origin);
        self.insert(sum, traits)
    }

    pub fn convert(&mut self, x: NodeId, element: ElementType, origin: OriginId) -> NodeId {
        if self.node(x).element == element {
            return x;
        }
        self.elementwise(node(NodeOp::Convert, element, &[x], origin))
    }

    pub fn unary(&mut self, op: UnaryOp, x: NodeId, origin: OriginId) -> NodeId {
        self.elementwise(node(NodeOp::Unary(op), self.node(x).element, &[x], origin))
    }

    pub fn binary(&mut self, op: BinaryOp, [a, b]: [NodeId; 2], origin: OriginId) -> NodeId {
        let element = self.node(a).element;
        self.elementwise(node(NodeOp::Binary(op), element, &[a, b], origin))
    }

    pub fn elementwise(&mut self, node: Node) -> NodeId {
        let Node {
            element, origin, ..
        } = node;
        let is_by_row = |a: NodeId, b: NodeId| {
            element.is_float()
                && self.is_long(a)
                && !self.is_long(b)
                && !self.traits[a].is_of_columns
                && !self.traits[b].is_fixed
        };
        match (&node.op, &node.operands[..]) {
            (&NodeOp::Binary(op @ (BinaryOp::Add | BinaryOp::Multiply)), &[a, b])
                if is_by_row(b, a) =>
            {
                self.binary(op, [b, a], origin)
            }
            (NodeOp::Binary(BinaryOp::Subtract), &[a, b]) if is_by_row(a, b) => {
                let negated = self.unary(UnaryOp::Negate, b, origin);
                self.binary(BinaryOp::Add, [a, negated], origin)
            }
            // The engines would do the same, but for each tile of the row.
            (NodeOp::Binary(BinaryOp::Divide), &[a, b]) if is_by_row(a, b) => {
                let [a, b] = [a, b].map(|x| self.convert(x, ElementType::F32, origin));
                let one = self.constant(1.0, ElementType::F32, origin);
                let inverse = self.binary(BinaryOp::Divide, [one, b], origin);
                let quotient = self.binary(BinaryOp::Multiply, [a, inverse], origin);
                self.convert(quotient, element, origin)
            }
            _ => self.insert(node, Traits::default()),
        }
    }

    /// A graph of what these stores need. `replace` is asked for each node, with its operands in the
    /// new graph, and those of a node for which `is_cut` holds are left out.
    pub fn rebuilt(
        &self,
        stores: &[Store],
        is_cut: impl Fn(NodeId) -> bool,
        mut replace: impl FnMut(&mut Graph, NodeId, &[NodeId]) -> Option<NodeId>,
    ) -> Graph {
        let mut graph = Graph {
            field: self.field,
            long: self.long,
            ..Graph::default()
        };
        graph.nest.axes.clone_from(&self.nest.axes);
        let needed = self.needed(stores.iter().map(|store| store.value), is_cut);
        let mut new_ids: PerNode<NodeId> = self.nest.nodes.indices().collect();
        for id in needed.indices().filter(|&id| needed[id]) {
            let mut node = self.node(id).clone();
            for operand in &mut node.operands {
                *operand = new_ids[*operand];
            }
            let own = match node.operands.is_empty() {
                true => self.traits[id],
                false => Traits {
                    summed: self.traits[id].summed,
                    ..Traits::default()
                },
            };
            new_ids[id] =
                replace(&mut graph, id, &node.operands).unwrap_or_else(|| graph.insert(node, own));
        }
        let moved = |store: &Store| Store {
            value: new_ids[store.value],
            to: store.to.clone(),
        };
        graph.nest.stores = stores.iter().map(moved).collect();
        graph
    }

    /// For each node, whether one of `roots` depends on it without passing one that `is_cut`.
    pub fn needed(
        &self,
        roots: impl IntoIterator<Item = NodeId>,
        is_cut: impl Fn(NodeId) -> bool,
    ) -> PerNode<bool> {
        let mut needed: PerNode<bool> = self.traits.iter().map(|_| false).collect();
        roots.into_iter().for_each(|root| needed[root] = true);
        for id in needed.indices().rev() {
            if needed[id] && !is_cut(id) {
                (self.node(id).operands.iter()).for_each(|&operand| needed[operand] = true);
            }
        }
        needed
    }

    /// The value that this one is a conversion of, from float to float, or else itself. It is never
    /// fp8, which nothing but a conversion can read.
    pub fn unconverted(&self, mut id: NodeId) -> NodeId {
        while let (NodeOp::Convert, &[x]) = (&self.node(id).op, &self.node(id).operands[..])
            && self.node(id).element.is_float()
            && self.node(x).element.is_float()
            && !self.node(x).element.is_small_float()
        {
            id = x;
        }
        id
    }
}

fn node(op: NodeOp, element: ElementType, operands: &[NodeId], origin: OriginId) -> Node {
    Node {
        op,
        element,
        operands: operands.into(),
        origin,
    }
}
