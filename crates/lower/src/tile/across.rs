//! A nest that goes back over its reduced axis, as a norm does, with that axis in the partitions.
//!
//! The patches of a group are all under way at once. A matmul with ones sums their terms and leaves
//! the sum in every partition, so nothing is transposed. What follows from sums alone is computed
//! once for the group, and the patches then go on with it.

use opentrn_backend::ir::{AluOp, Dim, Dtype, Op};
use opentrn_hlo::{BinaryOp, ElementType};

use super::Tiler;
use super::patch::{Patch, dtype};
use super::pattern::{Tile, in_patterns, packed, view};
use super::select::Selector;
use crate::nest::{Nest, NodeId, NodeOp, PerNode};

/// The nest's one reduced axis, if it can be in the partitions.
pub fn summed_axis(nest: &Nest) -> Option<usize> {
    let mut reduced = (0..nest.axes.len()).filter(|&axis| nest.axes[axis].is_reduced());
    let only_sums = nest.nodes.iter().all(|node| match node.op {
        NodeOp::Reduce(op) => op == BinaryOp::Add,
        _ => true,
    });
    (reduced.next()).filter(|_| only_sums && reduced.next().is_none())
}

/// For each node, how many sums are taken one after another for it.
fn levels(nest: &Nest) -> PerNode<usize> {
    let mut levels: PerNode<usize> = PerNode::with_capacity(nest.nodes.len());
    for node in &nest.nodes {
        let after = node.operands.iter().map(|&it| levels[it]).max();
        levels.push(after.unwrap_or(0) + usize::from(matches!(node.op, NodeOp::Reduce(_))));
    }
    levels
}

/// A tile that stays put along the reduced axis, as one patch takes it.
fn fitted(tile: &Tile, patch: &Patch) -> Tile {
    let loops = tile.dims.iter().zip(&patch.free);
    let dims = loops.map(|(one, span)| Dim::new(span.count as u32, one.step));
    (tile.with_dims(dims.collect())).rows(0, patch.partitions() as u32)
}

/// The type of a tile that a matmul can take as it is.
fn float_of(stored: Dtype) -> Option<ElementType> {
    let floats = [ElementType::F32, ElementType::Bf16, ElementType::F16];
    floats.into_iter().find(|&float| dtype(float) == stored)
}

impl Tiler<'_> {
    pub(super) fn across(&mut self, nest: &Nest, group: &[Patch]) {
        let levels = levels(nest);
        let phases = nest.phases();
        let is_common = |id: NodeId| phases[id].late && !phases[id].sweeps;
        let is_sum = |id: NodeId| matches!(nest.nodes[id].op, NodeOp::Reduce(_));
        let sums = Vec::from_iter(nest.nodes.indices().filter(|&id| is_sum(id)));
        let mut in_patches: PerNode<bool> = levels.iter().map(|_| false).collect();
        let mut in_common: PerNode<bool> = levels.indices().map(is_common).collect();
        for store in &nest.stores {
            match nest.sweeps(&store.to.at) {
                true => in_patches[store.value] = true,
                false => in_common[store.value] = true,
            }
        }
        for (id, node) in nest.nodes.iter_enumerated().rev() {
            for &operand in &node.operands {
                in_patches[operand] |= is_sum(id) || in_patches[id] && !is_common(id);
                in_common[operand] |= in_common[id] && !is_sum(id);
            }
        }

        let mut results = group[0].clone();
        let spans = results.free.iter_mut();
        (spans.filter(|span| nest.axes[span.axis].is_reduced())).for_each(|span| span.count = 1);
        let mut common = Selector::new(nest);
        common.begin(results.clone(), |store| !nest.sweeps(&store.to.at));
        let mut selectors = Vec::from_iter(group.iter().map(|patch| {
            let mut selector = Selector::new(nest);
            selector.begin(patch.clone(), |store| nest.sweeps(&store.to.at));
            selector
        }));
        let mut totals: PerNode<Option<Tile>> = levels.iter().map(|_| None).collect();
        let last = levels.iter().copied().max().unwrap_or(0);
        for level in 0..=last {
            let ids = || levels.indices().filter(|&id| levels[id] == level);
            for id in ids().filter(|&id| in_common[id]) {
                match totals[id].take() {
                    Some(total) => common.define(self, id, fitted(&total, &results), true),
                    None => common.evaluate(self, id),
                }
                // A later step may take the place of a tile that has one user.
                if in_patches[id] && is_common(id) && common.is_used(id) {
                    common.tile(self, id);
                }
            }
            for (selector, patch) in selectors.iter_mut().zip(group) {
                for id in ids().filter(|&id| in_patches[id]) {
                    if !is_common(id) {
                        selector.evaluate(self, id);
                    } else if common.is_used(id) {
                        let tile = fitted(&common.tile(self, id), patch);
                        selector.define(self, id, tile, false);
                    }
                }
                for &id in sums.iter().filter(|&&id| levels[id] == level + 1) {
                    let terms = selector.operand(self, nest.nodes[id].operands[0]);
                    self.kernel.resume(nest.nodes[id].origin);
                    let terms = self.summed_in_partitions(nest, patch, terms);
                    self.sum_partitions(&mut totals[id], &terms, results.partitions());
                }
                if level == last {
                    selector.finish(self);
                }
            }
        }
        common.finish(self);
    }

    /// A patch's terms, as floats, with each partition's own added up.
    fn summed_in_partitions(&mut self, nest: &Nest, patch: &Patch, terms: Tile) -> Tile {
        let spans = patch.free.iter();
        let reduced = Vec::from_iter(spans.map(|span| nest.axes[span.axis].is_reduced()));
        match float_of(terms.dtype).is_some() && !reduced.contains(&true) {
            true => terms,
            false => self.accumulate(AluOp::Add, None, &terms, &reduced),
        }
    }

    /// Adds the sum of the partitions of `terms` to each of so many `partitions` of a tile in PSUM.
    fn sum_partitions(&mut self, total: &mut Option<Tile>, terms: &Tile, partitions: usize) {
        let mut begin = total.is_none();
        let total = total.get_or_insert_with(|| {
            let (dims, elements) = packed(&terms.dims);
            let bank = (self.kernel).psum(Dtype::F32, partitions as u32, elements as u32);
            bank.with_dims(dims)
        });
        let one = float_of(terms.dtype).expect("they are floats").encode(1.0);
        let columns = [Dim::new(partitions as u32, 0)];
        let ones = self.splat(terms.dtype, one as u32, terms.partitions.into(), &columns);
        in_patterns([total, terms], 3, |[dst, moving]| {
            self.kernel.push(Op::Matmul {
                dst,
                weights: view(&ones, &columns),
                moving,
                begin: std::mem::take(&mut begin),
                double_row: false,
                scales: Vec::new(),
            })
        });
    }
}
