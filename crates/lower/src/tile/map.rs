//! Nests without a product: element-wise work, copies and reductions.
//!
//! The patches come in groups that add to the same results. Within a group, what sweeps the reduced
//! axes is computed on each patch as the sums grow, and what needs the finished sums is computed
//! once after the last. A nest that goes back over its reduced axes has them whole in each patch,
//! or else [across the partitions](super::across).

use index_vec::index_vec;
use opentrn_hlo::Result;

use super::Tiler;
use super::operations::float_op;
use super::patch::{PARTITIONS, Patch, Span, dim, dtype};
use super::plan::MOST_TILE_ELEMENTS;
use super::select::Selector;
use crate::nest::{Access, Nest, Node, NodeId, NodeOp, Store};

/// Shorter runs are better rearranged on the chip. The number is a guess.
const LONG_RUN_BYTES: usize = 256;
/// With fewer patches, an engine would only wait for a slower one that took over its work. A guess.
const LEAST_BALANCED_PATCHES: usize = 4;

impl Tiler<'_> {
    pub(super) fn map(&mut self, nest: &Nest) -> Result<()> {
        let origin = nest
            .nodes
            .last()
            .map_or(Default::default(), |node| node.origin);
        self.kernel.resume(origin);
        if self.fill_whole(nest) || self.copy_within_hbm(nest) {
            return Ok(());
        }
        let points = nest
            .axes
            .iter()
            .fold(1, |points, axis| axis.size.saturating_mul(points));
        self.check_size(
            (points / PARTITIONS / MOST_TILE_ELEMENTS).saturating_mul(nest.nodes.len()),
            origin,
        )?;
        let plan = self.plan(nest);
        self.admit(nest, plan.rows);
        self.first_own_tile = self.kernel.kernel().buffers.len();

        let is_sum = |node: &Node| matches!(node.op, NodeOp::Reduce(_));
        let sums: Vec<NodeId> = nest
            .nodes
            .indices()
            .filter(|&id| is_sum(&nest.nodes[id]))
            .collect();
        let whole = sums.is_empty() || nest.revisits_reduced_axes();
        let is_early = |store: &Store| whole || nest.sweeps(&store.to.at);
        let values = |early: bool| {
            nest.stores
                .iter()
                .filter(move |store| is_early(store) == early)
                .map(|store| store.value)
        };
        let early = nest.needed(values(true).chain(sums.iter().copied()), |_| false);
        let late = nest.needed(values(false), is_sum);

        let mut selector = Selector::new(nest);
        let first_statement = self.kernel.kernel().statements.len();
        let groups = plan.groups();
        let patches: usize = groups.iter().map(Vec::len).sum();
        for group in groups {
            if plan.is_across {
                self.check_size(0, origin)?;
                self.across(nest, &group);
                continue;
            }
            let first = group[0].clone();
            let mut totals = index_vec![None; nest.nodes.len()];
            for patch in group {
                self.check_size(0, origin)?;
                selector.begin(patch, is_early);
                for (id, node) in nest.nodes.iter_enumerated().filter(|(id, _)| early[*id]) {
                    let NodeOp::Reduce(op) = node.op else {
                        selector.evaluate(self, id);
                        continue;
                    };
                    let total = selector.reduce(self, id, float_op(op), totals[id].take());
                    if whole {
                        selector.define(self, id, total.clone(), false);
                    }
                    totals[id] = Some(total);
                }
                selector.finish(self);
            }
            if !whole {
                let results = without_reduced_axes(nest, first);
                selector.begin(results.clone(), |store| !is_early(store));
                for (id, node) in nest.nodes.iter_enumerated().filter(|(id, _)| late[*id]) {
                    let (NodeOp::Reduce(op), Some(mut total)) = (&node.op, totals[id].take())
                    else {
                        selector.evaluate(self, id);
                        continue;
                    };
                    self.kernel.resume(node.origin);
                    total
                        .dims
                        .iter_mut()
                        .zip(&results.free)
                        .for_each(|(dim, span)| dim.count = span.count as u32);
                    if usize::from(total.partitions) > results.partitions() {
                        total = self.reduce_partitions(float_op(*op), &total);
                    }
                    selector.define(self, id, total, false);
                }
                selector.finish(self);
            }
        }
        if patches >= LEAST_BALANCED_PATCHES {
            // A chain of operations on results for rows is quickest on one engine.
            self.balance(first_statement, 16);
        }
        Ok(())
    }

    fn fill_whole(&mut self, nest: &Nest) -> bool {
        let (
            [
                Node {
                    op: NodeOp::Constant(bits),
                    ..
                },
            ],
            [Store { to, .. }],
        ) = (&nest.nodes.raw[..], &nest.stores[..])
        else {
            return false;
        };
        let whole =
            nest.reach(&to.at) * to.element.bytes() == self.program.buffers[to.buffer].bytes;
        if whole {
            self.blank(to.buffer, dtype(to.element), *bits);
        }
        whole
    }

    /// One transfer does a copy in long runs that has no reason to pass through SBUF.
    fn copy_within_hbm(&mut self, nest: &Nest) -> bool {
        let Some((from, to)) = nest.as_copy() else {
            return false;
        };
        let run = nest.axes.last().map_or(1, |axis| axis.size);
        let in_runs = |access: &Access| {
            let forwards = access.at.strides.iter().all(|&stride| stride >= 0);
            forwards
                && access.at.strides.last().is_none_or(|&stride| stride == 1)
                && self.memory.layout(access.buffer).is_none()
        };
        let long = nest.axes.len() <= 1 || run * to.element.bytes() >= LONG_RUN_BYTES;
        let kept = self.memory.is_read_later(to.buffer)
            && self.program.buffers[to.buffer].bytes <= self.memory.largest_resident();
        if !long || kept || !in_runs(from) || !in_runs(to) {
            return false;
        }
        let [src, dst] = [from, to].map(|access| {
            let dims = nest
                .axes
                .iter()
                .zip(&access.at.strides)
                .map(|(axis, &stride)| dim(axis.size, stride));
            self.saved(access.buffer)
                .typed(dtype(access.element))
                .region(access.at.offset as u64, dims.collect::<Vec<_>>())
        });
        self.transfer(&dst, &src);
        true
    }
}

/// The patch of a group's results.
fn without_reduced_axes(nest: &Nest, mut patch: Patch) -> Patch {
    let spans = patch.rows.iter_mut().chain(&mut patch.free);
    spans
        .filter(|span| nest.axes[span.axis].is_reduced())
        .for_each(|span: &mut Span| span.count = 1);
    patch
}
