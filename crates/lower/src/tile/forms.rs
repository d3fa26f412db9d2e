//! Finds the nodes of a nest that one instruction computes together with their operands.

use index_vec::index_vec;
use opentrn_backend::ir::Function;
use opentrn_hlo::{BinaryOp, ElementType, UnaryOp};

use crate::nest::{Conditions, Nest, Node, NodeId, NodeOp, PerNode, negated};

/// Fewer elements do not repay loading the activation tables. The number is a guess.
const LEAST_SQUARED: usize = 4096;

#[derive(Clone)]
pub enum Form {
    /// A product that is one activation function of a node.
    Function(Function, NodeId),
    /// A node where the indices pass some tests, and elsewhere a constant.
    Masked(Conditions, NodeId, f32),
}

pub struct Forms {
    pub of: PerNode<Option<Form>>,
    /// For each node, its users among the stores, and among the nodes in their forms.
    pub users: PerNode<u32>,
    /// For a function that is only summed and converted, the conversion. The instruction that
    /// writes that can take the sum too, since it sums before it rounds.
    pub conversions: PerNode<Option<NodeId>>,
    /// Whether it divides by a value that goes through all its points. Those reciprocals keep the
    /// Vector Engine so busy that the other work had better stay in forms that GpSimd can take.
    pub divides: bool,
}

impl Forms {
    pub fn new(nest: &Nest) -> Forms {
        let mut forms = Forms {
            of: index_vec![None; nest.nodes.len()],
            users: PerNode::new(),
            conversions: index_vec![None; nest.nodes.len()],
            divides: divides(nest),
        };
        forms.count_users(nest);
        let of = nest
            .nodes
            .indices()
            .map(|id| forms.function(nest, id).or_else(|| masked(nest, id)));
        forms.of = of.collect();
        if forms.of.iter().any(Option::is_some) {
            forms.count_users(nest);
        }
        for sum in nest
            .nodes
            .iter()
            .filter(|it| it.op == NodeOp::Reduce(BinaryOp::Add))
        {
            let terms = sum.operands[0];
            let node = &nest.nodes[terms];
            if node.op == NodeOp::Unary(UnaryOp::Exp)
                && node.element == ElementType::F32
                && forms.users[terms] == 2
                && let Some(conversion) = (nest.nodes).position(|it| {
                    it.op == NodeOp::Convert && it.operands[0] == terms && it.element.is_float()
                })
            {
                forms.conversions[terms] = Some(conversion);
                forms.users[terms] = 1;
            }
        }
        forms
    }

    pub fn operands<'a>(&'a self, nest: &'a Nest, id: NodeId) -> &'a [NodeId] {
        match &self.of[id] {
            Some(Form::Function(_, x) | Form::Masked(_, x, _)) => std::slice::from_ref(x),
            None => &nest.nodes[id].operands,
        }
    }

    fn count_users(&mut self, nest: &Nest) {
        let mut users: PerNode<u32> = index_vec![0; nest.nodes.len()];
        nest.stores.iter().for_each(|store| users[store.value] += 1);
        for id in nest.nodes.indices().rev() {
            if users[id] > 0 {
                self.operands(nest, id)
                    .iter()
                    .for_each(|&it| users[it] += 1);
            }
        }
        self.users = users;
    }

    fn function(&self, nest: &Nest, id: NodeId) -> Option<Form> {
        let node = &nest.nodes[id];
        let (NodeOp::Binary(BinaryOp::Multiply), &[a, b]) = (&node.op, &node.operands[..]) else {
            return None;
        };
        if a == b && node.element.is_float() && nest.extent(|_| true) >= LEAST_SQUARED {
            return Some(Form::Function(Function::Square, a));
        }
        let is_gated = |&[x, gate]: &[NodeId; 2]| {
            let node = &nest.nodes[gate];
            node.op == NodeOp::Unary(UnaryOp::Logistic)
                && node.operands[0] == x
                && self.users[gate] == 1
        };
        let [x, _] = [[a, b], [b, a]].into_iter().find(is_gated)?;
        Some(Form::Function(Function::Silu, x))
    }
}

/// Whether a node's value has been through the engines' arithmetic, so that one more pass through
/// fp32 changes no bit of it, not even of a NaN.
pub fn is_computed(nest: &Nest, id: NodeId) -> bool {
    let node = &nest.nodes[id];
    match node.op {
        NodeOp::Constant(bits) => !node.element.decode(bits.into()).is_nan(),
        NodeOp::Load(_) | NodeOp::Bitcast | NodeOp::Select | NodeOp::Unary(UnaryOp::Abs) => false,
        _ => true,
    }
}

fn divides(nest: &Nest) -> bool {
    let is_division = |node: &&Node| node.op == NodeOp::Binary(BinaryOp::Divide);
    let mut divisors = nest
        .nodes
        .iter()
        .filter(is_division)
        .map(|node| node.operands[1]);
    divisors.any(|divisor| {
        let sources = nest.needed([divisor], |node| matches!(node.op, NodeOp::Reduce(_)));
        let mut sources = sources.indices().filter(|&id| sources[id]);
        sources.any(|id| {
            (nest.nodes[id].loads()).any(|it| nest.reach(&it.at) == nest.extent(|_| true))
        })
    })
}

fn masked(nest: &Nest, id: NodeId) -> Option<Form> {
    let node = &nest.nodes[id];
    let (NodeOp::Select, &[predicate, yes, no]) = (&node.op, &node.operands[..]) else {
        return None;
    };
    let constant = |id: NodeId| match nest.nodes[id].op {
        NodeOp::Constant(bits) => Some(node.element.decode(bits.into()) as f32),
        _ => None,
    };
    let are_plain = node.element.is_float() && is_computed(nest, yes) && is_computed(nest, no);
    let conditions = are_plain.then(|| nest.conditions(predicate))??;
    match (constant(yes), constant(no)) {
        (_, Some(fill)) => Some(Form::Masked(conditions, yes, fill)),
        (Some(fill), None) => Some(Form::Masked(negated(&conditions)?, no, fill)),
        (None, None) => None,
    }
}
