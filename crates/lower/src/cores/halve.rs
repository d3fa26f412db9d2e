//! What each core does of a step.

use std::borrow::Cow;
use std::cmp::Reverse;

use opentrn_hlo::{BinaryOp, ElementType};
use smallvec::{SmallVec, smallvec};

use super::footprint::{Footprint, touches};
use super::{Choice, Cut, Split};
use crate::nest::{
    Access, Affine, Axis, AxisKind, Indexed, Nest, NestBufferId, NodeId, NodeOp, PerAxis, PerNode,
    ProgramStep, Store,
};

/// A step and the cores that do it.
pub struct Piece<'a> {
    pub step: Cow<'a, ProgramStep>,
    pub split: Split,
}

/// One access of a piece, as each core makes it.
pub struct Use {
    pub buffer: NestBufferId,
    pub writes: bool,
    /// Both cores write the same values.
    pub is_repeated: bool,
    pub cores: [Option<Footprint>; 2],
}

impl Use {
    /// Whether a core reads in `read` what only the other has written in this.
    pub fn crosses_to(&self, read: &Use) -> bool {
        let mut pairs = self.cores.iter().zip(read.cores.iter().rev());
        !self.is_repeated && pairs.any(|pair| matches!(pair, (Some(a), Some(b)) if a.overlaps(b)))
    }
}

impl Cut {
    /// The first index and the count of a core's part of each period.
    fn part(self, core: usize) -> (usize, usize) {
        [(0, self.first), (self.first, self.period - self.first)][core]
    }
}

/// The step under a choice. A sum needs buffers for its parts, which `declare` makes from their
/// bytes.
pub fn pieces<'a>(
    step: Cow<'a, ProgramStep>,
    Choice { sum, split }: Choice,
    declare: impl FnMut(usize) -> NestBufferId,
) -> SmallVec<[Piece<'a>; 1]> {
    let (Some(cut), ProgramStep::Nest(nest)) = (sum, &*step) else {
        return smallvec![Piece { step, split }];
    };
    let splits = [Split::Alone(0), Split::Alone(1), split];
    let piece = |(nest, split)| Piece {
        step: Cow::Owned(ProgramStep::Nest(nest)),
        split,
    };
    summed(nest, cut, declare)
        .into_iter()
        .zip(splits)
        .map(piece)
        .collect()
}

impl Piece<'_> {
    /// What a core does, if anything.
    pub fn half(&self, core: usize) -> Option<Cow<'_, ProgramStep>> {
        let cut = match self.split {
            Split::Alone(only) if only != core => return None,
            Split::Along(cut) => cut,
            _ => return Some(Cow::Borrowed(&self.step)),
        };
        Some(Cow::Owned(match &*self.step {
            ProgramStep::Nest(nest) => ProgramStep::Nest(half_of_nest(nest, cut, core)),
            ProgramStep::Gather(indexed) => ProgramStep::Gather(half_of_runs(indexed, cut, core)),
            ProgramStep::Scatter(indexed) => ProgramStep::Scatter(half_of_runs(indexed, cut, core)),
            other => half_of_box(other, cut, core),
        }))
    }

    pub fn halves(&self) -> [Option<Cow<'_, ProgramStep>>; 2] {
        [self.half(0), self.half(1)]
    }

    /// `halves` are its own.
    pub fn uses(&self, halves: &[Option<Cow<ProgramStep>>; 2]) -> Vec<Use> {
        let mut uses: Vec<Use> = Vec::new();
        for (core, half) in halves.iter().enumerate() {
            for (place, touch) in half.iter().flat_map(|half| touches(half)).enumerate() {
                if place == uses.len() {
                    uses.push(Use {
                        buffer: touch.buffer,
                        writes: touch.writes,
                        is_repeated: touch.writes && self.split == Split::Repeated,
                        cores: [None, None],
                    });
                }
                uses[place].cores[core] = Some(touch.footprint);
            }
        }
        uses
    }
}

fn half_of_nest(nest: &Nest, cut: Cut, core: usize) -> Nest {
    part_of_nest(nest, cut.axis, cut.period, cut.part(core))
}

/// The nest on `count` indices from `first`, of each period of an axis.
pub fn part_of_nest(
    nest: &Nest,
    axis: usize,
    period: usize,
    (first, count): (usize, usize),
) -> Nest {
    let mut part = nest.clone();
    if period < nest.axes[axis].size {
        part.split(axis, period);
    }
    part.axes[axis].size = count;
    part.for_each_affine_mut(|at| at.offset += first as i64 * at.strides[axis]);
    for node in &mut part.nodes {
        if let (NodeOp::Product(product), Some(slide)) = (&mut node.op, nest.axes[axis].slide) {
            let window = &mut product.slides[usize::from(slide)].window;
            window.pad_low -= (first * window.stride) as i64;
        }
    }
    part
}

/// Of a step all of whose accesses start with the axes that may be cut.
fn half_of_box(step: &ProgramStep, cut: Cut, core: usize) -> ProgramStep {
    let (first, count) = cut.part(core);
    let mut half = step.clone();
    half.for_each_access_mut(|access| {
        access.at.offset += first as i64 * access.at.strides[cut.axis]
    });
    match &mut half {
        ProgramStep::Rows(step) => step.rows = count,
        ProgramStep::Microscaled(step) => step.sizes[cut.axis] = count,
        _ => unreachable!("no cut is proposed for another step"),
    }
    half
}

/// Axis 0 counts the runs, and axis 1 lies along each.
fn half_of_runs(indexed: &Indexed, cut: Cut, core: usize) -> Indexed {
    let (first, count) = cut.part(core);
    let mut half = indexed.clone();
    half.runs.at.offset += first as i64 * half.runs.at.strides[cut.axis];
    if cut.axis == 0 {
        half.count = count;
        half.starts.at.offset += first as i64 * half.starts.at.strides[0];
    } else {
        half.length = count;
        half.table.at.offset += first as i64;
    }
    half
}

/// Each sum of a nest, with the operation that combines two parts of it.
pub fn sums(nest: &Nest) -> impl Iterator<Item = (NodeId, BinaryOp)> {
    nest.nodes
        .iter_enumerated()
        .filter_map(|(id, node)| match node.op {
            NodeOp::Reduce(op) => Some((id, op)),
            NodeOp::Product(_) => Some((id, BinaryOp::Add)),
            _ => None,
        })
}

/// The nest that sums each core's part in fp32, and the one that combines the parts and does all
/// that comes after the sums. The nest does not go back over its reduced axes.
fn summed(nest: &Nest, cut: Cut, mut declare: impl FnMut(usize) -> NestBufferId) -> [Nest; 3] {
    let (early, late): (Vec<Store>, Vec<Store>) =
        (nest.stores.iter().cloned()).partition(|store| nest.sweeps(&store.to.at));
    let mut halves = [0, 1].map(|core| {
        let stores = early.clone();
        half_of_nest(
            &Nest {
                stores,
                ..nest.clone()
            },
            cut,
            core,
        )
    });
    let mut rest = Nest {
        axes: nest.axes.iter().map(after_the_sum).collect(),
        nodes: PerNode::new(),
        stores: Vec::new(),
    };
    let packed = packed_like(&rest, late.first());
    let bytes = rest.extent(|_| true) * ElementType::F32.bytes();
    let mut new_ids = PerNode::with_capacity(nest.nodes.len());
    let mut sums = sums(nest).peekable();
    for (id, node) in nest.nodes.iter_enumerated() {
        let Some((_, op)) = sums.next_if(|&(sum, _)| sum == id) else {
            let mut node = node.clone();
            node.operands
                .iter_mut()
                .for_each(|operand| *operand = new_ids[*operand]);
            new_ids.push(rest.nodes.push(node));
            continue;
        };
        let parts = halves.each_mut().map(|half| {
            let part = Access {
                buffer: declare(bytes),
                element: node.element,
                at: packed.clone(),
            };
            let mut to = part.clone();
            to.at.strides.resize(half.axes.len(), 0);
            half.stores.push(Store { value: id, to });
            rest.push(NodeOp::Load(part), node.element, &[], node.origin)
        });
        new_ids.push(rest.push(NodeOp::Binary(op), node.element, &parts, node.origin));
    }
    let renamed = |store: Store| Store {
        value: new_ids[store.value],
        ..store
    };
    rest.stores = late.into_iter().map(renamed).collect();
    let [first, second] = halves;
    [first, second, rest].map(|mut nest| {
        nest.drop_unused_nodes();
        nest
    })
}

fn after_the_sum(axis: &Axis) -> Axis {
    Axis::new(
        if axis.is_reduced() { 1 } else { axis.size },
        AxisKind::Plain,
    )
}

/// Every point of a nest, with no gaps, and in the order of a store.
fn packed_like(nest: &Nest, store: Option<&Store>) -> Affine {
    let mut order: PerAxis<usize> = (0..nest.axes.len()).collect();
    order.sort_by_key(|&axis| Reverse(store.map(|store| store.to.at.strides[axis])));
    let mut strides = PerAxis::from_elem(0, order.len());
    let mut run = 1;
    for &axis in order.iter().rev().filter(|&&axis| nest.axes[axis].size > 1) {
        strides[axis] = run;
        run *= nest.axes[axis].size as i64;
    }
    Affine { offset: 0, strides }
}
