//! What a mask that follows from the indices saves a fusion.
//!
//! In each block of rows by 128 places along `long`, some of the values that the indices decide are
//! constant. A wide stage then runs in a variant that has them folded in, so a block that is wholly
//! unmasked pays for no mask.
//!
//! Blocks that are wholly masked, at either end of a section, are skipped. They are not taken to
//! add nothing, for that is false of a row that is all masked, and of an infinity times zero.
//! Rather, all their places have the same weight, so one place stands in for them, with the sum or
//! the mean of their operands. A finite mask that is added leaves each place a weight of its own, which
//! shows if the row is all masked, so it skips nothing.

use std::ops::Range;
use std::rc::Rc;

use opentrn_backend::ir::Chip;
use opentrn_hlo::{BinaryOp, ElementType, UnaryOp};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::bounds::{bounds, fixed};
use super::{Fusion, Role, Stage};
use crate::nest::{Buffer, Nest, NestBufferId, NodeId, NodeOp, PerAxis, PerBuffer, PerNode};

pub const BLOCK: usize = Chip::PARTITIONS;
/// The place that stands in costs about as much as two blocks.
const LEAST_SKIPPED: usize = 2 * BLOCK;
/// A score this low is taken to be that of a masked place. It is below 1e4, as bf16 rounds that.
const MASKED: f64 = -8192.0;

index_vec::define_index_type! {
    /// Blocks of one sort have the same constants.
    pub struct SortId = u32;
}

/// The bits of each value that the indices decide and other values take, where it is constant.
type Constants = SmallVec<[Option<u32>; 4]>;

struct Sort {
    constants: Constants,
    /// For each wide stage.
    variants: Vec<Rc<Nest>>,
    can_be_skipped: bool,
}

/// A section, as one tile of rows meets it.
#[derive(Clone)]
pub struct Cover {
    pub section: Range<usize>,
    /// What is not skipped.
    pub live: Range<usize>,
    /// These make up `live`.
    pub runs: SmallVec<[(Range<usize>, SortId); 3]>,
    pub skipped: Option<SortId>,
}

impl Cover {
    /// What is skipped before `live`, and after it.
    pub fn ends(&self) -> [Range<usize>; 2] {
        [
            self.section.start..self.live.start,
            self.live.end..self.section.end,
        ]
    }

    pub fn skipped_count(&self) -> usize {
        self.section.len() - self.live.len()
    }
}

pub struct Masks<'a> {
    fusion: &'a Fusion,
    buffers: &'a PerBuffer<Buffer>,
    /// The wide stages, each with its values that make up [`Constants`].
    wide: Vec<(&'a Stage, Vec<NodeId>)>,
    /// For each axis, whether any of those values moves along it.
    matters: PerAxis<bool>,
    sorts: index_vec::IndexVec<SortId, Sort>,
    covers: FxHashMap<PerAxis<usize>, Cover>,
}

impl<'a> Masks<'a> {
    pub fn new(fusion: &'a Fusion, buffers: &'a PerBuffer<Buffer>) -> Masks<'a> {
        let mut matters = PerAxis::from_elem(false, fusion.sizes.len());
        matters[fusion.long] = true;
        matters[fusion.rows] = true;
        let mut wide = Vec::new();
        for stage in fusion
            .stages()
            .into_iter()
            .filter(|it| it.role == Role::Wide)
        {
            let nodes = &stage.nest.nodes;
            let fixed = fixed(&stage.nest, buffers);
            let users = nodes.indices().filter(|&id| !fixed[id]);
            let taken = users.flat_map(|id| nodes[id].operands.iter().copied());
            let mut taken: Vec<NodeId> = taken
                .chain(stage.nest.stores.iter().map(|store| store.value))
                .filter(|&id| fixed[id] && !matches!(nodes[id].op, NodeOp::Constant(_)))
                .collect();
            taken.sort_unstable();
            taken.dedup();
            for id in nodes.indices().filter(|&id| fixed[id]) {
                let strides = match &nodes[id].op {
                    NodeOp::Iota(at) => &at.strides,
                    NodeOp::Load(load) => &load.at.strides,
                    _ => continue,
                };
                (matters.iter_mut().zip(strides)).for_each(|(it, &stride)| *it |= stride != 0);
            }
            wide.push((stage, taken));
        }
        Masks {
            fusion,
            buffers,
            wide,
            matters,
            sorts: Default::default(),
            covers: FxHashMap::default(),
        }
    }

    /// A wide stage's nest, for blocks of one sort.
    pub fn variant(&self, stage: &Stage, sort: SortId) -> Rc<Nest> {
        let place = self.wide.iter().position(|it| std::ptr::eq(it.0, stage));
        self.sorts[sort].variants[place.expect("it is a wide stage of the fusion")].clone()
    }

    /// For the tile of so many `rows` at `origin`, and the `length` of the section there.
    pub fn cover(&mut self, origin: &[usize], rows: usize, length: usize) -> Cover {
        let mut origin: PerAxis<usize> = (origin.iter().zip(&self.matters))
            .map(|(&index, &matters)| if matters { index } else { 0 })
            .collect();
        if let Some(known) = self.covers.get(&origin) {
            return known.clone();
        }
        let key = origin.clone();
        let long = self.fusion.long;
        let section = origin[long]..origin[long] + length;
        let mut counts = PerAxis::from_elem(1, origin.len());
        counts[self.fusion.rows] = rows;
        let has_masks = self.wide.iter().any(|(_, taken)| !taken.is_empty());
        let step = if has_masks { BLOCK } else { length };
        let mut runs: SmallVec<[(Range<usize>, SortId); 3]> = SmallVec::new();
        let mut scratch = PerNode::new();
        for first in section.clone().step_by(step) {
            origin[long] = first;
            counts[long] = step.min(section.end - first);
            let mut constants = Constants::new();
            for (Stage { nest, .. }, taken) in self.wide.iter().filter(|it| !it.1.is_empty()) {
                bounds(nest, self.buffers, [&origin, &counts], &mut scratch);
                constants.extend(taken.iter().map(|&id| {
                    let [low, _] = scratch[id].filter(|[low, high]| low == high)?;
                    Some(nest.nodes[id].element.encode(low) as u32)
                }));
            }
            let sort = self.sort(constants);
            match runs.last_mut() {
                Some((run, last)) if *last == sort => run.end += counts[long],
                _ => runs.push((first..first + counts[long], sort)),
            }
        }
        let ends = [&runs[runs.len() - 1], &runs[0]].map(|&(_, sort)| sort);
        let skipped = ends
            .into_iter()
            .find(|&it| has_masks && self.sorts[it].can_be_skipped);
        let mut live = runs.clone();
        if Some(ends[0]) == skipped {
            live.pop();
        }
        if Some(ends[1]) == skipped && !live.is_empty() {
            live.remove(0);
        }
        let mut cover = Cover {
            live: match (live.first(), live.last()) {
                (Some((first, _)), Some((last, _))) => first.start..last.end,
                _ => section.start..section.start,
            },
            section,
            runs: live,
            skipped,
        };
        if cover.skipped_count() < LEAST_SKIPPED {
            cover.live = cover.section.clone();
            cover.runs = runs;
            cover.skipped = None;
        }
        self.covers.insert(key, cover.clone());
        cover
    }

    /// The share of the large values that is computed, by a few tiles of rows.
    pub fn live_share(mut self) -> f64 {
        let Fusion { rows, long, .. } = *self.fusion;
        let sizes = &self.fusion.sizes;
        let tiles = sizes[rows].div_ceil(BLOCK);
        let samples = (tiles / 8..tiles).step_by(tiles.div_ceil(4));
        let count = samples.len();
        let live = samples.map(|tile| {
            let mut origin = PerAxis::from_elem(0, sizes.len());
            origin[rows] = tile * BLOCK;
            let cover = self.cover(&origin, BLOCK.min(sizes[rows] - tile * BLOCK), sizes[long]);
            cover.live.len() + cover.skipped.map_or(0, |_| LEAST_SKIPPED)
        });
        live.sum::<usize>() as f64 / (count * sizes[long]) as f64
    }

    fn sort(&mut self, constants: Constants) -> SortId {
        if let Some(known) = self.sorts.position(|it| it.constants == constants) {
            return known;
        }
        let mut rest = constants.iter().copied();
        let variant = |(stage, taken): &(&Stage, Vec<NodeId>)| {
            let mut nest = stage.nest.clone();
            for (&id, bits) in taken.iter().zip(&mut rest) {
                if let Some(bits) = bits {
                    nest.nodes[id].op = NodeOp::Constant(bits);
                    nest.nodes[id].operands.clear();
                }
            }
            let is_inner = nest
                .stores
                .iter()
                .all(|it| self.fusion.is_local(it.to.buffer));
            fold(&mut nest, is_inner);
            Rc::new(nest)
        };
        let variants: Vec<_> = self.wide.iter().map(variant).collect();
        self.sorts.push(Sort {
            constants,
            can_be_skipped: can_be_skipped(self.fusion, &variants),
            variants,
        })
    }
}

/// Takes out the operations that constants decide. Unless `is_inner`, zeros keep their signs.
fn fold(nest: &mut Nest, is_inner: bool) {
    let mut same: PerNode<NodeId> = nest.nodes.indices().collect();
    for id in same.indices() {
        let node = &mut nest.nodes[id];
        (node.operands.iter_mut()).for_each(|operand| *operand = same[*operand]);
        let node = &nest.nodes[id];
        let constant = |id: NodeId| match nest.nodes[id].op {
            NodeOp::Constant(bits) => Some(nest.nodes[id].element.decode(bits.into())),
            _ => None,
        };
        let is_pred = node.element == ElementType::Pred;
        let beside = |op: BinaryOp, x: NodeId, known: NodeId| match (op, constant(known)?) {
            (BinaryOp::And, value) if is_pred => Some(if value == 0.0 { known } else { x }),
            (BinaryOp::Or, value) if is_pred => Some(if value == 0.0 { x } else { known }),
            (BinaryOp::Add, 0.0) if is_inner => Some(x),
            (BinaryOp::Multiply, 1.0) => Some(x),
            _ => None,
        };
        let found = match (&node.op, &node.operands[..]) {
            (NodeOp::Select, &[test, yes, no]) => {
                constant(test).map(|test| if test == 0.0 { no } else { yes })
            }
            (NodeOp::Binary(BinaryOp::Subtract), &[a, b]) => {
                (is_inner && constant(b) == Some(0.0)).then_some(a)
            }
            (&NodeOp::Binary(op), &[a, b]) => beside(op, a, b).or_else(|| beside(op, b, a)),
            _ => None,
        };
        same[id] = found.unwrap_or(id);
        if let (NodeOp::Unary(UnaryOp::Not), true) = (&node.op, is_pred)
            && let Some(value) = constant(node.operands[0])
        {
            nest.nodes[id].op = NodeOp::Constant((value == 0.0).into());
            nest.nodes[id].operands.clear();
        }
    }
    (nest.stores.iter_mut()).for_each(|store| store.value = same[store.value]);
    nest.drop_unused();
}

/// How a value goes along `long`, within one row of a stretch that might be skipped.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Course {
    /// Zero or NaN.
    Zero,
    /// `-inf` or NaN.
    Never,
    /// The same everywhere, and from the score of a masked place.
    Masked,
    /// The same everywhere, and zero unless all the row is masked.
    Faint,
    /// The same everywhere.
    Level,
    /// `Faint` times `Linear`: the mean operand gives its mean.
    FaintLinear,
    /// Affine in one operand of a matmul.
    Linear,
    Any,
    /// It can be infinite or NaN at some places and not at others, though its operands are finite.
    Unbounded,
    /// Loaded, so that no one place speaks for the others.
    Loaded,
}

/// Whether each sum can take its terms from one place that stands in for many.
fn can_be_skipped(fusion: &Fusion, variants: &[Rc<Nest>]) -> bool {
    let mut locals: FxHashMap<NestBufferId, Course> = FxHashMap::default();
    let mut variants = variants.iter();
    fusion.stages().into_iter().all(|stage| match stage.role {
        Role::Rows | Role::Columns => true,
        Role::Spread => {
            locals.insert(stage.nest.stores[0].to.buffer, Course::Linear);
            true
        }
        Role::Along | Role::Down => {
            let mut operands = stage.nest.loads().filter_map(|it| locals.get(&it.buffer));
            operands.all(|&course| course <= Course::Level)
        }
        Role::Wide => {
            let nest = variants.next().expect("each wide stage has one");
            let courses = courses(nest, fusion.long, &locals);
            nest.stores.iter().all(|store| {
                let node = &nest.nodes[store.value];
                match node.op {
                    NodeOp::Reduce(BinaryOp::Add) => {
                        courses[node.operands[0]] <= Course::FaintLinear
                    }
                    NodeOp::Reduce(BinaryOp::Multiply) => false,
                    NodeOp::Reduce(_) => courses[node.operands[0]] <= Course::Level,
                    _ => {
                        locals.insert(store.to.buffer, courses[store.value]);
                        fusion.is_local(store.to.buffer)
                    }
                }
            })
        }
    })
}

fn courses(nest: &Nest, long: usize, locals: &FxHashMap<NestBufferId, Course>) -> PerNode<Course> {
    use {BinaryOp::*, Course::*};
    let mut courses: PerNode<Course> = PerNode::with_capacity(nest.nodes.len());
    for node in &nest.nodes {
        let operands = || node.operands.iter().map(|&it| courses[it]);
        let least = operands().min().unwrap_or(Level);
        let most = operands().max().unwrap_or(Level);
        let first = operands().next().unwrap_or(Level);
        let last = operands().next_back().unwrap_or(Level);
        courses.push(match &node.op {
            NodeOp::Load(load) if load.at.strides[long] == 0 => Level,
            NodeOp::Load(load) => locals.get(&load.buffer).copied().unwrap_or(Loaded),
            NodeOp::Iota(at) if at.strides[long] != 0 => Any,
            &NodeOp::Constant(bits) => match node.element.decode(bits.into()) {
                _ if !node.element.is_float() => Level,
                0.0 => Zero,
                f64::NEG_INFINITY => Never,
                ..=MASKED => Masked,
                _ => Level,
            },
            _ if most >= Unbounded => most,
            NodeOp::Convert if node.element.is_float() => most,
            NodeOp::Unary(UnaryOp::Exp) if most == Never => Zero,
            NodeOp::Unary(UnaryOp::Exp) if most == Masked => Faint,
            NodeOp::Unary(UnaryOp::Negate) if !matches!(most, Never | Masked) => most,
            NodeOp::Binary(Add) if operands().any(|it| it == Never) => Never,
            NodeOp::Binary(Add) if least == Masked && most <= Level => Masked,
            NodeOp::Binary(Add | Subtract) if most == Linear && least != FaintLinear => Linear,
            NodeOp::Binary(Multiply) => match (least, most) {
                (Zero, _) => Zero,
                (Never | Masked, Level) => Masked,
                (Faint, Faint | Level) => Faint,
                (Faint, Linear) | (Faint | Level, FaintLinear) => FaintLinear,
                (Level, Linear) => Linear,
                _ if most <= Level => Level,
                _ => Any,
            },
            NodeOp::Binary(Divide) if last == Level => match first {
                Never => Masked,
                _ => first,
            },
            _ if most <= Level => Level,
            NodeOp::Unary(UnaryOp::Exp | UnaryOp::Log | UnaryOp::Sqrt)
            | NodeOp::Binary(Divide | Power) => Unbounded,
            _ => Any,
        });
    }
    courses
}
