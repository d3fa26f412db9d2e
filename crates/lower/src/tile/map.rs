//! Nests without a product: element-wise work, copies and reductions.
//!
//! The patches come in groups that add to the same results. Within a group, what sweeps the reduced
//! axes is computed on each patch as the sums grow, and what needs the finished sums is computed
//! once after the last. A nest that goes back over its reduced axes has them whole in each patch.

use index_vec::index_vec;
use opentrn_backend::ir::{AluOp, Dim, Dtype, LaneReduceOp, Op};
use opentrn_hlo::Result;

use super::Tiler;
use super::patch::{PARTITIONS, Patch, Span, dim, dtype};
use super::pattern::{Tile, has_long_step, merged, moves, view};
use super::plan::MOST_TILE_ELEMENTS;
use super::select::{Selector, float_op};
use crate::nest::{Access, Nest, Node, NodeId, NodeOp, Store};

/// Shorter runs are better rearranged on the chip. The number is a guess.
const LONG_RUN_BYTES: usize = 256;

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
        for group in plan.groups() {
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
                    let terms = selector.operand(self, node.operands[0]);
                    self.kernel.resume(node.origin);
                    let reduced: Vec<bool> = selector
                        .patch()
                        .free
                        .iter()
                        .map(|span| nest.axes[span.axis].is_reduced())
                        .collect();
                    let total = self.accumulate(float_op(op), totals[id].take(), &terms, &reduced);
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

    /// Reduces the free loops marked in `reduced`, and combines the result with the `total` so far.
    fn accumulate(
        &mut self,
        op: AluOp,
        total: Option<Tile>,
        terms: &Tile,
        reduced: &[bool],
    ) -> Tile {
        let sums_nothing = terms
            .dims
            .iter()
            .zip(reduced)
            .all(|(dim, &reduced)| !reduced || dim.count == 1);
        let part = match (sums_nothing, &total) {
            (true, Some(_)) => terms.clone(),
            (true, None) => self.packed_copy(terms, Dtype::F32),
            (false, _) => self.reduce(op, terms, reduced),
        };
        let Some(total) = total else { return part };
        let rows = total.clone().rows(0, part.partitions.into());
        self.tensor_tensor(op, &rows, &rows, &part);
        total
    }

    /// The reduced loops are the last ones.
    fn reduce(&mut self, op: AluOp, terms: &Tile, reduced: &[bool]) -> Tile {
        let (kept, summed) = terms
            .dims
            .split_at(reduced.iter().filter(|reduced| !**reduced).count());
        let outer = merged(kept.iter().copied().filter(moves));
        let inner = merged(summed.iter().copied());
        if outer.len() + inner.len() > 4 || terms.dims.iter().any(has_long_step) {
            let shape = kept
                .iter()
                .copied()
                .chain(summed.iter().map(|dim| Dim::new(dim.count, 1)));
            let packed = self.tile(
                terms.dtype,
                terms.partitions.into(),
                &shape.collect::<Vec<_>>(),
            );
            self.copy(&packed, terms);
            return self.reduce(op, &packed, reduced);
        }
        let shape: Vec<Dim> = kept
            .iter()
            .copied()
            .chain(summed.iter().map(|dim| Dim::new(dim.count, 0)))
            .collect();
        let result = self.tile(Dtype::F32, terms.partitions.into(), &shape);
        let dst = flat(&result);
        let src = view(terms, &[&outer[..], &inner[..]].concat());
        // The activation engine can sum what it has just made, for nothing.
        let sums_all = op == AluOp::Add && outer.is_empty() && terms.dtype == Dtype::F32;
        match self.kernel.last_mut() {
            Some(last)
                if sums_all
                    && let Op::Activate {
                        function,
                        dst: made,
                        src: x,
                        scale,
                        bias,
                    } = *last
                    && made == src =>
            {
                *last = Op::ActivateSum {
                    function,
                    dst: made,
                    sum: dst,
                    src: x,
                    scale,
                    bias,
                };
            }
            _ => self.kernel.push(Op::Reduce {
                op,
                dst,
                src,
                dims: inner.len() as u32,
                negate: false,
            }),
        }
        result
    }

    fn reduce_partitions(&mut self, op: AluOp, total: &Tile) -> Tile {
        if op == AluOp::Add {
            let result = self.tile(Dtype::F32, 1, &total.dims);
            self.kernel.push(Op::LaneReduce {
                op: LaneReduceOp::Add,
                dst: flat(&result),
                src: flat(total),
            });
            return result;
        }
        let place = total.dims.len();
        let with_loop = |dim: Dim| total.dims.iter().copied().chain([dim]).collect::<Vec<_>>();
        let turned = self.tile(
            Dtype::F32,
            1,
            &with_loop(Dim::new(total.partitions.into(), 1)),
        );
        self.transpose(&turned, &total.with_dims(with_loop(dim(1, 0))), place);
        let mut result = self.reduce(
            op,
            &turned,
            &(0..=place).map(|n| n == place).collect::<Vec<_>>(),
        );
        result.dims.pop();
        result
    }
}

/// A packed tile as one run.
fn flat(tile: &Tile) -> opentrn_backend::ir::View {
    view(tile, &merged(tile.dims.iter().copied().filter(moves)))
}

/// The patch of a group's results.
fn without_reduced_axes(nest: &Nest, mut patch: Patch) -> Patch {
    let spans = patch.rows.iter_mut().chain(&mut patch.free);
    spans
        .filter(|span| nest.axes[span.axis].is_reduced())
        .for_each(|span: &mut Span| span.count = 1);
    patch
}
