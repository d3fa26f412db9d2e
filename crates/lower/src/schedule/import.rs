//! Brings nests into a [`Graph`].
//!
//! A nest's axes are found among the graph's by an access that both have, which may split an axis
//! of the graph. A load of what the graph has already becomes that value. A load of another large
//! value pulls in the nest that writes it, if it can be computed again from smaller ones.

use std::cmp::Reverse;

use opentrn_backend::ir::OriginId;
use opentrn_hlo::ElementType::{Bf16, F16, F32, S8};
use opentrn_hlo::{BinaryOp, ElementType, Literal};

use super::Role;
use super::graph::{AXES, AxisSet, Graph, Traits};
use super::steps::Steps;
use crate::nest::{
    Access, Affine, Buffer, EXACT_INTEGERS, Home, Nest, NestBufferId, Node, NodeId, NodeOp,
    PerAxis, PerBuffer, PerNode, ProgramStep, SharedHome, Store,
};

/// Keeps the search for equal nodes short. Attention with its gradient has about 60.
const MOST_NODES: usize = 256;
/// A longer nest, such as a round of random bits, is dearer to compute again than to load. A guess.
const MOST_PULLED_NODES: usize = 40;

#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub buffers: &'a PerBuffer<Buffer>,
    pub steps: &'a Steps,
    /// The nests that are not to be pulled.
    pub kept: &'a [usize],
}

/// The nest that a store of the graph comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    /// The graph does all its work.
    Member(usize),
    /// The graph computes again what it needs of it.
    Pulled(usize),
}

#[derive(Clone)]
pub struct Importer<'a> {
    source: Source<'a>,
    pub graph: Graph,
    /// For each store of the graph.
    pub writers: Vec<Writer>,
    /// From this step on, something that the graph loads may have changed.
    expires: usize,
    /// The same of the operands that are only summed, which no later group loads again.
    operands_expire: usize,
}

enum Refusal {
    /// It would fit if this axis had only so many indices, and another the rest.
    Split(usize, usize),
    Unfit,
}

type Imported<T> = Result<T, Refusal>;

/// Each axis of a nest, in the graph's axes.
type AxisMap = PerAxis<Affine>;

fn fit(holds: bool) -> Imported<()> {
    holds.then_some(()).ok_or(Refusal::Unfit)
}

impl Source<'_> {
    /// The one step that writes a temporary.
    pub fn only_writer(&self, buffer: NestBufferId) -> Option<usize> {
        match (&self.buffers[buffer].home, self.steps.writers(buffer)) {
            (Home::Temporary, &[writer]) => Some(writer),
            _ => None,
        }
    }

    /// Whether indices and constants alone decide what a nest stores.
    fn is_fixed(&self, nest: &Nest, depth: usize) -> bool {
        let is_fixed = |load: &Access| {
            matches!(self.buffers[load.buffer].home, Home::Constant(_))
                || (self.only_writer(load.buffer))
                    .and_then(|writer| self.steps.nest(writer))
                    .is_some_and(|nest| depth > 0 && self.is_fixed(nest, depth - 1))
        };
        !nest.axes.iter().any(|axis| axis.is_reduced()) && nest.loads().all(is_fixed)
    }

    /// The first step from `at` on at which a buffer may no longer hold what it holds at `at`.
    fn expiry(&self, buffer: NestBufferId, at: usize) -> usize {
        let written = self.steps.writers(buffer).iter().find(|&&it| it >= at);
        let written = written.map_or(usize::MAX, |&it| it);
        let home = &self.buffers[buffer].home;
        if !matches!(home, Home::Shared(_)) {
            return written;
        }
        // After its last reader, either core may put something else there.
        let takes_over = |later: &usize| {
            self.steps.get(*later).is_some_and(|step| {
                let mut takes_over = *step == ProgramStep::Barrier;
                step.for_each_access(|access, writes| {
                    takes_over |= writes && self.buffers[access.buffer].home == *home;
                });
                takes_over
            })
        };
        let last = match home {
            Home::Shared(SharedHome::Slot(_)) => self.steps.readers(buffer).last(),
            _ => None,
        };
        let mut after = last.map_or(at, |&last| last)..self.steps.count().min(written);
        after.find(takes_over).unwrap_or(written)
    }
}

impl<'a> Importer<'a> {
    /// Starts with a nest that has one reduced axis, and the axes along which `large` moves.
    pub fn seeded(source: Source<'a>, at: usize, large: &Affine) -> Option<Importer<'a>> {
        let nest = source.steps.nest(at)?;
        let mut graph = Graph::new();
        let mut anchor = Affine::constant(large.offset, AXES);
        for (axis, &stride) in nest.axes.iter().zip(&large.strides) {
            if stride != 0 && axis.size > 1 {
                let own = graph.new_axis(axis.size)?;
                anchor.strides[own] = stride;
                graph.long = if axis.is_reduced() { own } else { graph.long };
            }
        }
        graph.field = AxisSet::of(&anchor);
        // Held as an iota, it follows the splits of axes.
        let anchor = graph.leaf(NodeOp::Iota(anchor), ElementType::S32, OriginId::default());
        let importer = Importer {
            source,
            graph,
            writers: Vec::new(),
            expires: source.steps.end_of_run(at),
            operands_expire: usize::MAX,
        };
        importer.with_splits(|importer| {
            let NodeOp::Iota(anchor) = importer.graph.node(anchor).op.clone() else {
                unreachable!("it was made as one")
            };
            importer.member(at, nest, &anchor, large)
        })
    }

    /// With a nest that reads one of the graph's values, if it fits.
    pub fn joined(&self, at: usize) -> Option<Importer<'a>> {
        let nest = self.source.steps.nest(at)?;
        self.clone().with_splits(|importer| {
            let graph = &importer.graph;
            let stores = graph.nest.stores.iter().map(|store| &store.to);
            let large = (graph.nest.loads()).filter(|load| AxisSet::of(&load.at) == graph.field);
            let pairs = stores.chain(large).flat_map(|known| {
                let same = nest.loads().filter(|load| load.buffer == known.buffer);
                same.map(move |load| (known, load))
            });
            let (known, load) = pairs
                .min_by_key(|(known, _)| {
                    let spans = AxisSet::of(&known.at);
                    Reverse((spans == graph.field, graph.extent(spans)))
                })
                .ok_or(Refusal::Unfit)?;
            fit(known.element.bytes() == load.element.bytes())?;
            importer.member(at, nest, &known.at.clone(), &load.at)
        })
    }

    /// The present group must run before this step.
    pub fn deadline(&self) -> usize {
        self.expires.min(self.operands_expire)
    }

    pub fn begin_group(&mut self) {
        self.operands_expire = usize::MAX;
    }

    fn with_splits(mut self, attempt: impl Fn(&mut Self) -> Imported<()>) -> Option<Self> {
        loop {
            let mut trial = self.clone();
            match attempt(&mut trial) {
                Ok(()) => return Some(trial),
                Err(Refusal::Split(axis, inner)) => self.graph.split(axis, inner)?,
                Err(Refusal::Unfit) => return None,
            }
        }
    }

    /// `known`, on the graph's axes, and `own`, on the nest's, are the same places.
    fn member(&mut self, at: usize, nest: &Nest, known: &Affine, own: &Affine) -> Imported<()> {
        let map = self.axis_map(known, nest, own)?;
        for (axis, index) in nest.axes.iter().zip(&map) {
            let mut parts: PerAxis<usize> = AxisSet::of(index).iter().collect();
            parts.sort_by_key(|&part| index.strides[part]);
            let covered = parts.iter().try_fold(1, |covered, &part| {
                (index.strides[part] == covered as i64).then(|| covered * self.graph.size(part))
            });
            fit(index.offset == 0 && covered == Some(axis.size))?;
        }
        let is_read =
            |store: &Store| (self.graph.nest.loads()).any(|it| it.buffer == store.to.buffer);
        fit(!nest.stores.iter().any(is_read))?;
        self.nest(nest, &map, Writer::Member(at))?;
        fit(at < self.deadline())
    }

    /// Axes along which `own` does not move become new axes of the graph.
    fn axis_map(&mut self, known: &Affine, nest: &Nest, own: &Affine) -> Imported<AxisMap> {
        let size = |axis: usize| nest.axes[axis].size as i64;
        let mut digits: PerAxis<usize> = (0..nest.axes.len())
            .filter(|&axis| own.strides[axis] != 0 && size(axis) > 1)
            .collect();
        digits.sort_by_key(|&axis| Reverse(own.strides[axis]));
        let mut map = AxisMap::from_elem(Affine::constant(0, AXES), nest.axes.len());
        let mut rest = known.offset - own.offset;
        for &digit in &digits {
            fit(own.strides[digit] > 0 && rest >= 0)?;
            map[digit].offset = rest / own.strides[digit];
            rest %= own.strides[digit];
        }
        fit(rest == 0)?;
        for axis in AxisSet::of(known).iter() {
            let stride = known.strides[axis];
            let count = self.graph.size(axis) as i64;
            let digit = digits.iter().find(|&&digit| own.strides[digit] <= stride);
            let &digit = digit.ok_or(Refusal::Unfit)?;
            fit(stride % own.strides[digit] == 0)?;
            let step = stride / own.strides[digit];
            if step * (count - 1) >= size(digit) {
                let inner = size(digit) / step;
                fit(self.graph.row_axes().has(axis) && inner > 1 && count % inner == 0)?;
                return Err(Refusal::Split(axis, inner as usize));
            }
            map[digit].strides[axis] = step;
        }
        let sizes: PerAxis<usize> = (0..AXES).map(|axis| self.graph.size(axis)).collect();
        for (axis, index) in map.iter_mut().enumerate() {
            fit(index.bounds(&[0; AXES], &sizes)[1] < size(axis))?;
            if !digits.contains(&axis) && size(axis) > 1 {
                // A fusion pays only if its large values are larger than what it holds of each row.
                fit(2 * nest.axes[axis].size <= self.graph.size(self.graph.long))?;
                let new = self.graph.new_axis(nest.axes[axis].size);
                index.strides[new.ok_or(Refusal::Unfit)?] = 1;
            }
        }
        Ok(map)
    }

    fn nest(&mut self, nest: &Nest, map: &AxisMap, writer: Writer) -> Imported<()> {
        let (Writer::Member(at) | Writer::Pulled(at)) = writer;
        let moved = |own: &Affine| {
            let start = Affine::constant(own.offset, AXES);
            (map.iter().zip(&own.strides)).fold(start, |sum, (index, &by)| sum.plus(index, by))
        };
        let moved_access = |own: &Access| Access {
            at: moved(&own.at),
            ..own.clone()
        };
        let reduced = (nest.axes.iter().zip(map)).filter(|(axis, _)| axis.is_reduced());
        let summed = reduced.fold(AxisSet::default(), |set, (_, it)| set.with(AxisSet::of(it)));
        let mut ids: PerNode<NodeId> = PerNode::with_capacity(nest.nodes.len());
        for node in &nest.nodes {
            let Node {
                element, origin, ..
            } = *node;
            let id = match &node.op {
                NodeOp::Load(access) => self.load(moved_access(access), at, origin)?,
                NodeOp::Iota(at) => self.graph.leaf(NodeOp::Iota(moved(at)), element, origin),
                NodeOp::Constant(_) => self.graph.leaf(node.op.clone(), element, origin),
                NodeOp::Product(product) => {
                    fit(product.slides.is_empty())?;
                    let operands = [&product.stationary, &product.moving].map(moved_access);
                    self.product(operands, summed, at, origin)?
                }
                &NodeOp::Reduce(op) => {
                    let terms = ids[node.operands[0]];
                    fit(summed == AxisSet::one(self.graph.long) && self.is_large(terms))?;
                    self.graph.sum(op, &[terms], summed, origin)
                }
                _ => self.graph.elementwise(Node {
                    operands: node.operands.iter().map(|&it| ids[it]).collect(),
                    ..node.clone()
                }),
            };
            ids.push(id);
        }
        fit(self.graph.nest.nodes.len() <= MOST_NODES)?;
        for Store { value, to } in &nest.stores {
            let store = Store {
                value: ids[*value],
                to: moved_access(to),
            };
            self.check_store(&store)?;
            self.graph.nest.stores.push(store);
            self.writers.push(writer);
        }
        Ok(())
    }

    /// Whether a value can lie in tiles of rows by a part of `long`.
    fn is_large(&self, id: NodeId) -> bool {
        let graph = &self.graph;
        graph.is_long(id)
            && graph.spans(id).is_within(graph.field)
            && !graph.traits[id].is_of_columns
    }

    /// A tile has two dimensions: rows and `long`, rows and a width, or a width and `long`.
    fn check_store(&self, Store { value, to }: &Store) -> Imported<()> {
        let graph = &self.graph;
        let spans = AxisSet::of(&to.at).with(graph.spans(*value));
        let widths = spans.without(graph.field).iter().count();
        if !graph.traits[*value].is_of_columns {
            return fit(widths <= usize::from(!spans.has(graph.long)));
        }
        let is_sum = |id: NodeId| !graph.traits[id].summed.is_empty();
        let needed = graph.needed([*value], is_sum);
        let mut sums = needed.indices().filter(|&id| needed[id] && is_sum(id));
        fit(widths <= 1
            && sums.all(|id| graph.role(id) == Role::Down && !graph.traits[id].summed.meets(spans)))
    }

    fn product(
        &mut self,
        mut operands: [Access; 2],
        summed: AxisSet,
        at: usize,
        origin: OriginId,
    ) -> Imported<NodeId> {
        let Graph { field, long, .. } = self.graph;
        let spans = |access: &Access| AxisSet::of(&access.at);
        fit(!summed.is_empty() && operands.iter().all(|it| summed.is_within(spans(it))))?;
        let spreads = !summed.meets(field);
        // First comes the operand that goes into the array: that of the rows, or the large one.
        operands.sort_by_key(|it| match spreads {
            true => (spans(it).has(long), Reverse(0)),
            false => (
                !(spans(it).is_within(field) && spans(it).has(long)),
                Reverse(self.graph.extent(spans(it))),
            ),
        });
        let [first, second] = operands.each_ref().map(spans);
        let is_one_axis = |set: AxisSet| set.iter().count() == 1;
        if spreads {
            let all = first.with(second).without(summed);
            fit(is_one_axis(summed)
                && all.is_within(field)
                && !first.has(long)
                && second.has(long))?;
        } else {
            let mut earlier = self.graph.traits.iter().map(|it| it.summed);
            let is_down = summed.is_within(self.graph.row_axes())
                && !second.has(long)
                && earlier.all(|it| it == summed || !it.meets(self.graph.row_axes()));
            fit((summed == AxisSet::one(long) || is_down)
                && second.without(field).iter().count() <= 1)?;
        }
        let is_plain =
            |it: &Access| matches!(it.element, F32 | Bf16 | F16 | S8) || it.element.fp8().is_some();
        fit(operands.iter().all(is_plain))?;
        let [first, second] = operands;
        let widest = std::cmp::max_by_key(first.element, second.element, |it| it.bytes());
        let widest = if widest.bytes() == 1 { Bf16 } else { widest };
        let first = match spreads {
            true => self.plain_load(first, at, origin)?,
            false => {
                let large = self.load(first, at, origin)?;
                self.graph.convert(large, widest, origin)
            }
        };
        fit(spreads || self.is_large(first))?;
        // With no width of its own, a later sum over the changed operand would pass for this one.
        let second = if spreads || spans(&second).is_within(field) {
            self.plain_load(second, at, origin)?
        } else {
            let expiry = self.source.expiry(second.buffer, at);
            self.operands_expire = self.operands_expire.min(expiry);
            let element = second.element;
            self.graph.leaf(NodeOp::Load(second), element, origin)
        };
        Ok(self
            .graph
            .sum(BinaryOp::Add, &[first, second], summed, origin))
    }

    fn load(&mut self, access: Access, at: usize, origin: OriginId) -> Imported<NodeId> {
        let mut value = self.known(&access);
        if value.is_none()
            && let Some((writer, nest, to)) = self.pullable(&access, at)
        {
            let mut trial = self.clone();
            let pulled = (trial.axis_map(&access.at, nest, &to.at))
                .and_then(|map| trial.nest(nest, &map, Writer::Pulled(writer)));
            match pulled {
                Ok(()) if trial.expires > at => *self = trial,
                Err(split @ Refusal::Split(..)) => return Err(split),
                _ => {}
            }
            value = self.known(&access);
        }
        match (value, &self.source.buffers[access.buffer].home) {
            (Some(value), _) if self.graph.node(value).element == access.element => Ok(value),
            (Some(value), _) => Ok(self.graph.elementwise(Node {
                op: NodeOp::Bitcast,
                element: access.element,
                operands: [value][..].into(),
                origin,
            })),
            (None, Home::Constant(literal)) => Ok(self.constant(literal, access, origin)),
            (None, _) => self.plain_load(access, at, origin),
        }
    }

    fn known(&self, access: &Access) -> Option<NodeId> {
        self.source.only_writer(access.buffer)?;
        let mut stores = self.graph.nest.stores.iter();
        stores.find_map(|store| store.to.coincides(access).then_some(store.value))
    }

    fn plain_load(&mut self, access: Access, at: usize, origin: OriginId) -> Imported<NodeId> {
        self.expires = self.expires.min(self.source.expiry(access.buffer, at));
        let element = access.element;
        Ok(self.graph.leaf(NodeOp::Load(access), element, origin))
    }

    /// Short iotas have been folded into constants, and are made iotas again.
    fn constant(&mut self, literal: &Literal, access: Access, origin: OriginId) -> NodeId {
        let element = access.element;
        if let Some([start, step]) = progression(literal, element) {
            let at = Affine::constant(start, AXES).plus(&access.at, step);
            return self.graph.leaf(NodeOp::Iota(at), element, origin);
        }
        let traits = Traits {
            spans: AxisSet::of(&access.at),
            is_fixed: true,
            ..Traits::default()
        };
        let load = Node {
            op: NodeOp::Load(access),
            element,
            operands: Default::default(),
            origin,
        };
        self.graph.insert(load, traits)
    }

    /// The place of the nest that writes what a load reads, the nest, and its store.
    fn pullable(&self, access: &Access, at: usize) -> Option<(usize, &'a Nest, &'a Access)> {
        let Source { steps, kept, .. } = self.source;
        let writer = self.source.only_writer(access.buffer)?;
        let nest = steps.nest(writer)?;
        let mut stores = nest.stores.iter().map(|store| &store.to);
        let to = stores.find(|to| to.buffer == access.buffer)?;
        let reduces = |node: &Node| matches!(node.op, NodeOp::Reduce(_));
        let spans = AxisSet::of(&access.at);
        if writer >= at
            || kept.contains(&writer)
            || self.writers.contains(&Writer::Member(writer))
            || nest.nodes.len() > MOST_PULLED_NODES
            || nest.nodes.iter().any(reduces)
            || to.element.bytes() != access.element.bytes()
            || !spans.is_within(self.graph.field)
        {
            return None;
        }
        // A mask is a few nests deep.
        let is_fixed = |nest: &Nest| self.source.is_fixed(nest, 3);
        let is_light = |load: &Access| {
            let writer = self.source.only_writer(load.buffer);
            2 * nest.reach(&load.at) <= nest.reach(&to.at)
                || writer.and_then(|it| steps.nest(it)).is_some_and(is_fixed)
        };
        let is_mask = spans.has(self.graph.long)
            && spans.meets(self.own_rows())
            && nest.product().is_none()
            && nest.loads().all(is_light);
        let is_near = steps.end_of_run(writer) == steps.end_of_run(at);
        (is_fixed(nest) || is_near && (spans == self.graph.field || is_mask))
            .then_some((writer, nest, to))
    }

    /// The axes of rows that share their matmuls' operands along `long`.
    fn own_rows(&self) -> AxisSet {
        let graph = &self.graph;
        let products = graph.nest.nodes.indices();
        let products = products.filter(|&id| matches!(graph.role(id), Role::Spread | Role::Along));
        products.fold(graph.row_axes(), |rows, id| {
            rows.without(graph.spans(graph.node(id).operands[1]))
        })
    }
}

/// The first element and the step, if the elements are whole numbers that an iota can count.
fn progression(literal: &Literal, element: ElementType) -> Option<[i64; 2]> {
    let is_word = matches!(
        element,
        ElementType::S32 | ElementType::U32 | ElementType::F32
    );
    let (words, _) = literal.bytes().as_chunks::<4>();
    let value = |word: &[u8; 4]| element.decode(u32::from_le_bytes(*word).into());
    let start = value(words.first().filter(|_| is_word)?) as i64;
    let step = (value(words.get(1)?) as i64).checked_sub(start)?;
    let is_next = |(n, word): (usize, &[u8; 4])| {
        let expected = start + n as i64 * step;
        expected.abs() < EXACT_INTEGERS
            && element.encode(expected as f64) == u64::from(u32::from_le_bytes(*word))
    };
    let is_small = start.unsigned_abs() < EXACT_INTEGERS as u64 && step.unsigned_abs() == 1;
    (is_small && words.iter().enumerate().all(is_next)).then_some([start, step])
}
