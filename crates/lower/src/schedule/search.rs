//! Proposes blockings for a family's groups, and keeps the cheapest that fits the chip.

use std::hash::BuildHasher;

use opentrn_backend::ir::Chip;
use rustc_hash::FxBuildHasher;

use super::arrange::{Blocking, RowAxes, arrange, temporary};
use super::family::Family;
use super::graph::Graph;
use super::{BANK_ELEMENTS, Fusion, price, rules};
use crate::nest::{Buffer, NodeId, NodeOp, PerBuffer, PerNode, Store};

#[derive(Clone, Copy)]
pub struct Target {
    pub chip: &'static Chip,
    /// See [`Options::fusion_seed`](crate::Options::fusion_seed).
    pub seed: Option<u64>,
}

impl Target {
    fn takes(self, fusion: &Fusion, blocking: Blocking) -> bool {
        let Blocking {
            section,
            chunk,
            tiles,
        } = blocking;
        let is_drawn = |seed| FxBuildHasher.hash_one((seed, section, chunk, tiles)) % 5 == 0;
        let fits = fusion.footprint() <= crate::matmul::sbuf_room(self.chip);
        match self.seed {
            Some(seed) => section <= BANK_ELEMENTS || fits && is_drawn(seed),
            None => fits,
        }
    }
}

/// For each group, the fusions that do its work, and what all of them take.
pub fn best(
    family: &Family,
    target: Target,
    buffers: &mut PerBuffer<Buffer>,
) -> Option<(Vec<Vec<Fusion>>, f64)> {
    let rows = RowAxes::of(&family.graph)?.rows;
    let stores = family.groups.iter().map(|it| it.stores.clone()).collect();
    let group_of = |id: NodeId| (family.groups).partition_point(|it| it.nodes <= id.index());
    let mut all = Vec::new();
    let mut total = 0.0;
    for graph in parted(&family.graph, stores, group_of, rows, buffers) {
        let (fusions, time) = of_group(&rules::scale_after_matmuls(&graph), target, buffers)?;
        all.push(fusions);
        total += time;
    }
    Some((all, total))
}

/// A graph for each list of stores. The sums along the rows and down them are each taken by the
/// part that is their `owner`, which stores them for the later parts. All else is computed again.
fn parted(
    graph: &Graph,
    mut stores: Vec<Vec<Store>>,
    owner: impl Fn(NodeId) -> usize,
    rows: usize,
    buffers: &mut PerBuffer<Buffer>,
) -> Vec<Graph> {
    let mut places: PerNode<_> = graph.traits.iter().map(|_| None).collect();
    let mut parts = Vec::new();
    while let Some(own) = stores.pop() {
        let part = stores.len();
        let is_cut = |id: NodeId| graph.traits[id].summed.meets(graph.field) && owner(id) < part;
        let replace = |new: &mut Graph, id: NodeId, _: &[NodeId]| {
            is_cut(id).then_some(())?;
            let place = places[id].get_or_insert_with(|| {
                let spans = graph.spans(id);
                let innermost = spans.without(graph.field).iter().next().unwrap_or(rows);
                let to = temporary(graph, id, spans, innermost, buffers);
                stores[owner(id)].push(Store {
                    value: id,
                    to: to.clone(),
                });
                to
            });
            let node = graph.node(id);
            Some(new.leaf(NodeOp::Load(place.clone()), node.element, node.origin))
        };
        parts.push(graph.rebuilt(&own, is_cut, replace));
    }
    parts.reverse();
    parts
}

fn of_group(
    graph: &Graph,
    target: Target,
    buffers: &mut PerBuffer<Buffer>,
) -> Option<(Vec<Fusion>, f64)> {
    if graph.nest.stores.is_empty() {
        return Some((Vec::new(), 0.0));
    }
    let axes = RowAxes::of(graph)?;
    let length = graph.size(graph.long);
    if let Some((fusion, time)) = first_that_fits(graph, &[], &axes, length, target, buffers) {
        return Some((vec![fusion], time));
    }
    // A sum down the rows is complete with its section, and one along them with its rows. So in
    // sections they need loops of their own.
    let is_of_columns = |store: &Store| graph.traits[store.value].is_of_columns;
    let (down, along) = graph.nest.stores.iter().cloned().partition(is_of_columns);
    let owner = |id: NodeId| usize::from(!graph.sums_along(id));
    let mut fusions = Vec::new();
    let mut total = 0.0;
    for part in parted(graph, vec![along, down], owner, axes.rows, buffers) {
        if part.nest.stores.is_empty() {
            continue;
        }
        let (part, running) = rules::shift_as_they_run(&part);
        let axes = RowAxes::of(&part)?;
        // Each has about three quarters of the last one's length, and parts `long` evenly.
        let shorter = |&section: &usize| {
            let count = length.div_ceil(section * 3 / 4).max(2);
            let even = length.div_ceil(count).next_multiple_of(BANK_ELEMENTS);
            Some(even.min((section - 1) / BANK_ELEMENTS * BANK_ELEMENTS)).filter(|&it| it > 0)
        };
        let (fusion, time) =
            std::iter::successors(shorter(&length), shorter).find_map(|section| {
                first_that_fits(&part, &running, &axes, section, target, buffers)
            })?;
        fusions.push(fusion);
        total += time;
    }
    Some((fusions, total))
}

/// Larger tiles and more of them never cost more, so the first blocking that fits is the cheapest.
fn first_that_fits(
    graph: &Graph,
    running: &[rules::Running],
    axes: &RowAxes,
    section: usize,
    target: Target,
    buffers: &mut PerBuffer<Buffer>,
) -> Option<(Fusion, f64)> {
    let tiles = graph.size(axes.rows).div_ceil(Chip::PARTITIONS);
    let is_shared = |id: NodeId| {
        matches!(graph.node(id).op, NodeOp::Load(_))
            && graph.is_long(id)
            && !graph.spans(id).has(axes.rows)
    };
    let heads: usize = axes.inner.iter().map(|&axis| graph.size(axis)).product();
    let counts = if graph.traits.iter().any(|it| it.is_of_columns) {
        // By then, adding a matmul's result costs the Vector Engine less than making it.
        vec![4, 2, 1]
    } else if section < graph.size(graph.long) && graph.traits.indices().any(is_shared) {
        // Fewer tiles than these would not repay a section's loads.
        let least = tiles.min(8usize.div_ceil(heads));
        let halved = |&count: &usize| (count / 2 >= least).then_some(count.div_ceil(2));
        std::iter::successors(Some(tiles), halved).collect()
    } else {
        vec![1]
    };
    let whole = section.next_multiple_of(BANK_ELEMENTS);
    let quarter = (whole / 4).next_multiple_of(BANK_ELEMENTS);
    let count = buffers.len();
    for tiles in counts {
        for chunk in [whole, quarter] {
            let blocking = Blocking {
                section,
                chunk,
                tiles,
            };
            let mut fusion = arrange(graph, running, axes, blocking, buffers);
            if target.takes(&fusion, blocking) {
                let time = price::settle(&mut fusion, buffers, target.chip);
                return Some((fusion, time));
            }
            buffers.truncate(count);
        }
    }
    None
}
