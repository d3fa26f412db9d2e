//! Changes to a nest's axes that keep its meaning, and what its nodes depend on.

use std::cmp::Reverse;

use index_vec::index_vec;

use super::{Access, Affine, Axis, MOST_COUNTED, Nest, Node, NodeId, NodeOp, PerAxis, PerNode};

impl Nest {
    pub fn for_each_affine_mut(&mut self, mut visit: impl FnMut(&mut Affine)) {
        self.accesses_mut().for_each(|access| visit(&mut access.at));
        for node in &mut self.nodes {
            if let NodeOp::Iota(at) = &mut node.op {
                visit(at);
            }
        }
    }

    fn affines(&self) -> impl Iterator<Item = &Affine> {
        let iotas = self.nodes.iter().filter_map(|node| {
            if let NodeOp::Iota(at) = &node.op {
                Some(at)
            } else {
                None
            }
        });
        self.accesses().map(|access| &access.at).chain(iotas)
    }

    /// Leaves `inner`, which divides its size, to `axis`, and appends an axis for the rest. Returns
    /// the new axis.
    pub fn split(&mut self, axis: usize, inner: usize) -> usize {
        self.axes.push(Axis {
            size: self.axes[axis].size / inner,
            ..self.axes[axis]
        });
        self.axes[axis].size = inner;
        self.for_each_affine_mut(|at| at.strides.push(at.strides[axis] * inner as i64));
        self.axes.len() - 1
    }

    /// Moves to other axes. `sources` names the old axis behind each; nothing depends on those that
    /// have none.
    pub fn rearrange(&mut self, axes: PerAxis<Axis>, sources: &[Option<usize>]) {
        self.axes = axes;
        self.for_each_affine_mut(|at| {
            at.strides = sources
                .iter()
                .map(|source| source.map_or(0, |axis| at.strides[axis]))
                .collect();
        });
    }

    /// Joins axes that every access walks as one, drops those of size 1, and puts the outermost in
    /// memory first.
    pub fn simplify_axes(&mut self) {
        let count = self.axes.len();
        let mut pairs: Vec<_> = (0..count)
            .flat_map(|outer| (0..count).map(move |inner| (outer, inner)))
            .collect();
        pairs.retain(|&(outer, inner)| {
            outer != inner && self.axes[outer].kind == self.axes[inner].kind
        });
        while let Some(&(outer, inner)) = pairs
            .iter()
            .find(|&&(outer, inner)| self.joins(outer, inner))
        {
            self.axes[inner].size *= std::mem::replace(&mut self.axes[outer].size, 1);
        }
        let mut order: PerAxis<usize> = (0..count)
            .filter(|&axis| self.axes[axis].size != 1 || self.axes[axis].slide.is_some())
            .collect();
        if let Some(lead) = self
            .accesses()
            .min_by_key(|access| Reverse(self.reach(&access.at)))
        {
            order.sort_by_key(|&axis| Reverse(lead.at.strides[axis].abs()));
        }
        if !order.iter().copied().eq(0..count) {
            let sources: PerAxis<_> = order.iter().copied().map(Some).collect();
            self.rearrange(
                order.iter().map(|&axis| self.axes[axis]).collect(),
                &sources,
            );
        }
    }

    fn joins(&self, outer: usize, inner: usize) -> bool {
        [outer, inner]
            .iter()
            .all(|&axis| self.axes[axis].size > 1 && self.axes[axis].slide.is_none())
            && self.axes[outer].size.saturating_mul(self.axes[inner].size) <= MOST_COUNTED
            && self
                .affines()
                .all(|at| at.strides[outer] == at.strides[inner] * self.axes[inner].size as i64)
    }

    /// For each node, whether it comes after a reduction, and whether it depends on a reduced axis.
    pub fn phases(&self) -> PerNode<Phase> {
        let mut phases: PerNode<Phase> = PerNode::with_capacity(self.nodes.len());
        for node in &self.nodes {
            phases.push(match &node.op {
                NodeOp::Load(Access { at, .. }) | NodeOp::Iota(at) => Phase {
                    late: false,
                    sweeps: self.sweeps(at),
                },
                NodeOp::Reduce(_) | NodeOp::Product(_) => Phase {
                    late: true,
                    sweeps: false,
                },
                _ => Phase {
                    late: node.operands.iter().any(|&operand| phases[operand].late),
                    sweeps: node.operands.iter().any(|&operand| phases[operand].sweeps),
                },
            });
        }
        phases
    }

    /// Whether an access moves along a reduced axis.
    pub fn sweeps(&self, at: &Affine) -> bool {
        self.axes
            .iter()
            .zip(&at.strides)
            .any(|(axis, &stride)| axis.is_reduced() && stride != 0)
    }

    /// Whether a reduction's result meets the reduced axes again, as in softmax. A tile must then
    /// hold them whole.
    pub fn revisits_reduced_axes(&self) -> bool {
        let phases = self.phases();
        phases.iter().any(|phase| phase.late && phase.sweeps)
            || self
                .nodes
                .iter()
                .any(|node| matches!(node.op, NodeOp::Reduce(_)) && phases[node.operands[0]].late)
            || self
                .stores
                .iter()
                .any(|store| phases[store.value].late && self.sweeps(&store.to.at))
    }

    /// For each node, whether one of `roots` depends on it without passing a node for which `stop`
    /// holds.
    pub fn needed(
        &self,
        roots: impl IntoIterator<Item = NodeId>,
        stop: impl Fn(&Node) -> bool,
    ) -> PerNode<bool> {
        let mut needed = index_vec![false; self.nodes.len()];
        roots.into_iter().for_each(|root| needed[root] = true);
        for (id, node) in self.nodes.iter_enumerated().rev() {
            if needed[id] && !stop(node) {
                node.operands
                    .iter()
                    .for_each(|&operand| needed[operand] = true);
            }
        }
        needed
    }

    /// Drops the nodes on which no store depends.
    pub fn drop_unused_nodes(&mut self) {
        let needed = self.needed(self.stores.iter().map(|store| store.value), |_| false);
        let mut new_ids = PerNode::with_capacity(needed.len());
        for (mut node, needed) in std::mem::take(&mut self.nodes).into_iter().zip(needed) {
            new_ids.push(self.nodes.next_idx());
            if needed {
                (node.operands.iter_mut()).for_each(|operand| *operand = new_ids[*operand]);
                self.nodes.push(node);
            }
        }
        (self.stores.iter_mut()).for_each(|store| store.value = new_ids[store.value]);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Phase {
    pub late: bool,
    pub sweeps: bool,
}
