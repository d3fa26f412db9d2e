//! Makes one nest of two that run one after the other.
//!
//! The nests are put on the same axes, by splitting axes until an access that they share takes the
//! same steps in both. The second's nodes are then appended, and each load of what the first stores
//! becomes the stored value. The result keeps every store of both, has at most one product, and
//! reads no element that another of its points writes.

use std::cmp::Reverse;

use crate::nest::{Access, Axis, AxisKind, Nest, Node, NodeOp, PerAxis, PerNode, Store};
use crate::schedule::BANK_ELEMENTS;

/// Bounds the work of one merge, and so keeps the pass linear. The number is a guess.
const MOST_NODES: usize = 96;
/// The most elements of each partition that a tile can hold whole. The number is a guess.
pub const MOST_REVISITED: usize = 4096;
/// A run of fp32 that is no longer than this is a read-modify-write of HBM.
const MOST_TAPS: usize = 7;

/// `None` if the result would differ, or could not be tiled well.
pub fn merge(first: &Nest, second: &Nest) -> Option<Nest> {
    if first.nodes.len() + second.nodes.len() > MOST_NODES {
        return None;
    }
    let (mut first, second) = align(first, second)?;
    append(&mut first, second)?;
    let sums = first
        .nodes
        .iter()
        .filter(|node| matches!(node.op, NodeOp::Reduce(_) | NodeOp::Product(_)))
        .count();
    let fits = match first.product() {
        Some(_) => sums == 1 && !wastes_partitions(&first) && !cuts_runs(&first),
        None => first.extent(Axis::is_reduced) <= MOST_REVISITED || !first.revisits_reduced_axes(),
    };
    (fits && first.updates_safely()).then(|| {
        first.simplify_axes();
        first
    })
}

/// What follows a product runs on only as many partitions as the product has rows. With few rows
/// and other large operands, it is quicker on its own. The two bounds are guesses.
fn wastes_partitions(nest: &Nest) -> bool {
    let rows = nest.extent(|axis| axis.kind == AxisKind::Row);
    let results = nest.extent(|axis| !axis.is_reduced());
    let is_large =
        |node: &&Node| matches!(&node.op, NodeOp::Load(load) if nest.reach(&load.at) == results);
    rows <= 64 && results >= 1 << 18 && nest.nodes.iter().filter(is_large).count() > 1
}

/// Whether a bank would hold only single elements of the runs that a nest stores, as in the
/// gradient of a convolution's kernel. A result that stays in SBUF loses nothing by that, but one
/// that is stored by the same nest may be in HBM.
fn cuts_runs(nest: &Nest) -> bool {
    let is_tap = |store: &Store| {
        let mut axes = nest.axes.iter().zip(&store.to.at.strides);
        axes.any(|(axis, &stride)| {
            let is_column = axis.kind == AxisKind::Column && axis.slide.is_none();
            stride == 1 && is_column && axis.size <= MOST_TAPS
        })
    };
    nest.extent(|axis| axis.kind == AxisKind::Column) > BANK_ELEMENTS
        && nest.stores.iter().any(is_tap)
}

/// Puts both nests on the same axes, by the largest part of a buffer that both reach.
fn align(first: &Nest, second: &Nest) -> Option<(Nest, Nest)> {
    let anchors = first.accesses().enumerate().flat_map(|(a, one)| {
        let same_start = move |other: &Access| {
            (one.buffer, one.at.offset, one.element.bytes())
                == (other.buffer, other.at.offset, other.element.bytes())
        };
        second
            .accesses()
            .enumerate()
            .filter(move |(_, other)| same_start(other))
            .filter_map(move |(b, other)| {
                let reach = first.reach(&one.at);
                (reach == second.reach(&other.at)).then_some((reach, a, b))
            })
    });
    let (_, a, b) = anchors.min_by_key(|&(reach, ..)| Reverse(reach))?;
    let mut nests = [first.clone(), second.clone()];
    let pairs = pair_axes(&mut nests, [a, b])?;

    // Only reduced axes may be left over, and only in one nest: the other is then computed once for
    // each sum.
    let left_over = [0, 1].map(|side| -> PerAxis<usize> {
        (0..nests[side].axes.len())
            .filter(|axis| pairs.iter().all(|pair| pair[side] != *axis))
            .collect()
    });
    let wide = usize::from(!left_over[1].is_empty());
    let mut axes = nests[wide].axes.clone();
    let mut sources = vec![None; axes.len()];
    let wide_sums = has_sum(&nests[wide]);
    let narrow_sums = has_sum(&nests[1 - wide]);
    for pair in &pairs {
        let axis = &mut axes[pair[wide]];
        let other = nests[1 - wide].axes[pair[1 - wide]];
        if wide_sums && narrow_sums && *axis != other {
            return None;
        }
        *axis = if narrow_sums { other } else { *axis };
        sources[pair[wide]] = Some(pair[1 - wide]);
    }
    let spare = |axis: usize| axes[axis].is_reduced() || axes[axis].size == 1;
    let has_product = nests.iter().any(|nest| nest.product().is_some());
    if !left_over[1 - wide].is_empty()
        || !left_over[wide]
            .iter()
            .all(|&axis| spare(axis) && !narrow_sums)
        || has_product
            && axes
                .iter()
                .zip(&sources)
                .any(|(axis, source)| axis.is_reduced() && source.is_some())
    {
        return None;
    }
    nests[wide].axes.clone_from(&axes);
    nests[1 - wide].rearrange(axes, &sources);
    Some(nests.into())
}

fn has_sum(nest: &Nest) -> bool {
    nest.nodes
        .iter()
        .any(|node| matches!(node.op, NodeOp::Reduce(_) | NodeOp::Product(_)))
}

/// Splits axes until an access of each nest takes the same steps, and returns the axes that take
/// them together.
fn pair_axes(nests: &mut [Nest; 2], anchors: [usize; 2]) -> Option<Vec<[usize; 2]>> {
    let mut pairs: Vec<[usize; 2]> = Vec::new();
    loop {
        let next = [0, 1].map(|side| {
            let nest = &nests[side];
            let taken = |axis: usize| pairs.iter().any(|pair| pair[side] == axis);
            let strides = nest
                .accesses()
                .nth(anchors[side])?
                .at
                .strides
                .iter()
                .copied()
                .enumerate();
            let open = strides
                .filter(|&(axis, stride)| stride != 0 && nest.axes[axis].size > 1 && !taken(axis));
            open.min_by_key(|&(_, stride)| stride.abs())
        });
        let pair = match next {
            [None, None] => return Some(pairs),
            [Some((a, stride)), Some((b, other_stride))] if stride == other_stride => [a, b],
            _ => return None,
        };
        let size = nests[0].axes[pair[0]].size.min(nests[1].axes[pair[1]].size);
        for (nest, axis) in nests.iter_mut().zip(pair) {
            let Axis {
                size: whole,
                kind,
                slide,
            } = nest.axes[axis];
            if whole != size {
                // Splitting a product's rows would leave partitions idle.
                if whole % size != 0
                    || slide.is_some()
                    || kind == AxisKind::Row && !size.is_multiple_of(128)
                {
                    return None;
                }
                nest.split(axis, size);
            }
        }
        pairs.push(pair);
    }
}

/// Adds `second`'s nodes to `first`, with loads of what `first` stores or loads replaced by the
/// values.
fn append(first: &mut Nest, second: Nest) -> Option<()> {
    let mut new_ids = PerNode::with_capacity(second.nodes.len());
    for mut node in second.nodes {
        let stored = first
            .stores
            .iter()
            .find(|store| node.loads().any(|load| load.buffer == store.to.buffer));
        let known = match (&node.op, stored) {
            (NodeOp::Load(load), Some(store)) if same_places(first, load, &store.to) => {
                Some(store.value)
            }
            (_, Some(_)) => return None,
            (NodeOp::Load(_) | NodeOp::Constant(_) | NodeOp::Iota(_), None) => first
                .nodes
                .position(|other| other.op == node.op && other.element == node.element),
            _ => None,
        };
        new_ids.push(match known {
            Some(value) if first.nodes[value].element == node.element => value,
            Some(value) => first.push(NodeOp::Bitcast, node.element, &[value], node.origin),
            None => {
                node.operands
                    .iter_mut()
                    .for_each(|operand| *operand = new_ids[*operand]);
                first.nodes.push(node)
            }
        });
    }
    first
        .stores
        .extend(second.stores.into_iter().map(|store| Store {
            value: new_ids[store.value],
            ..store
        }));
    Some(())
}

fn same_places(nest: &Nest, a: &Access, b: &Access) -> bool {
    let mut strides = nest.axes.iter().zip(a.at.strides.iter().zip(&b.at.strides));
    (a.at.offset, a.element.bytes()) == (b.at.offset, b.element.bytes())
        && strides.all(|(axis, (a, b))| axis.size == 1 || a == b)
}
