//! The stages of a fusion that are not matmuls. Each is the selector's work on some patches, whose
//! locals are given to it as tiles.

use std::ops::Range;

use opentrn_backend::ir::{AluOp, Dtype, Function, Space};
use opentrn_hlo::BinaryOp;

use super::super::operations::float_op;
use super::super::patch::{PARTITIONS, Patch, dim, dtype};
use super::super::pattern::Tile;
use super::super::select::Selector;
use super::super::value::{Link, Value};
use super::{Emitter, Large, Position, cut, overlap, slice};
use crate::nest::{Access, Nest, NestBufferId, NodeId, NodeOp, Store};
use crate::schedule::{BANK_ELEMENTS, Stage};

/// The places along `long` that a wide stage is run on.
pub(super) struct Stretch<'s> {
    /// The matmuls that are spread for it, and their results so far.
    spreads: &'s [&'s Stage],
    made: Vec<(NestBufferId, Tile)>,
    /// The chunk, and the part of it that is not skipped.
    chunk: Range<usize>,
    live: Range<usize>,
    /// For the one place that stands in for the skipped ones, how many they are.
    stands_for: Option<usize>,
}

fn is_sum(nest: &Nest, store: &Store) -> bool {
    matches!(nest.nodes[store.value].op, NodeOp::Reduce(_))
}

impl Emitter<'_, '_> {
    /// `stages` ends with the wide one.
    pub(super) fn wide(&mut self, stages: &[&Stage], chunk: usize, at: &Position) {
        let (&stage, spreads) = stages.split_last().expect("it has the wide stage");
        let fusion = self.fusion;
        let cover = self.cover(at);
        let factor = self.factor(stage, at);
        let nest = &stage.nest;
        for store in nest
            .stores
            .iter()
            .filter(|it| fusion.is_local(it.to.buffer))
        {
            if !is_sum(nest, store) {
                let shape = [dim(cover.live.len().max(1), 1)];
                let large = Large {
                    tile: (self.tiler).tile(dtype(store.to.element), self.row_count(at), &shape),
                    first: cover.live.start,
                    skipped: None,
                };
                self.large.insert(self.part(&store.to, at), large);
            } else if let Some(factor) = &factor {
                let total = &self.rows[&self.carried(&store.to, at)];
                self.tiler
                    .tensor_tensor(AluOp::Multiply, total, total, factor);
            }
        }
        for chunk in cut(&cover.section, chunk) {
            let Some(live) = overlap(&chunk, &cover.live) else {
                continue;
            };
            // Neighbouring blocks that differ only for other stages are one piece for this one.
            let mut pieces: Vec<(Range<usize>, std::rc::Rc<Nest>)> = Vec::new();
            for (run, sort) in &cover.runs {
                let variant = self.masks.variant(stage, *sort);
                match (overlap(run, &live), pieces.last_mut()) {
                    (Some(run), Some((last, same))) if *same == variant => last.end = run.end,
                    (run, _) => pieces.extend(run.map(|run| (run, variant))),
                }
            }
            let mut stretch = Stretch {
                spreads,
                made: Vec::new(),
                chunk,
                live,
                stands_for: None,
            };
            for (piece, variant) in pieces {
                self.piece(&variant, &piece, &mut stretch, at);
            }
        }
        if let Some(sort) = cover.skipped {
            let end = cover.ends().into_iter().find(|end| !end.is_empty());
            let first = end.expect("something is skipped").start;
            let place = first..first + 1;
            let mut stretch = Stretch {
                spreads,
                made: Vec::new(),
                chunk: place.clone(),
                live: place.clone(),
                stands_for: Some(cover.skipped_count()),
            };
            self.piece(&self.masks.variant(stage, sort), &place, &mut stretch, at);
        }
    }

    /// By how much what a stage has carried from the earlier sections must shrink.
    pub(super) fn factor(&mut self, stage: &Stage, at: &Position) -> Option<Tile> {
        let stages = stage.shift.map(|_| self.fusion.stages())?;
        let mut stores = stages.iter().flat_map(|stage| &stage.nest.stores);
        let shift = &stores.find(|it| Some(it.to.buffer) == stage.shift)?.to;
        let part = self.part(shift, at);
        if let Some(known) = self.factors.get(&part) {
            return known.clone();
        }
        let new = self.row_local(shift, 1, at);
        let old = self.shifts.insert(self.carried(shift, at), new.clone());
        let factor = old.map(|old| {
            let factor = self.tiler.tile(Dtype::F32, self.row_count(at), &old.dims);
            let bias = new.column(0).into();
            let shrinking = Value::Function(Function::Exp, old, (-1.0).into(), bias);
            self.tiler.compute(&factor, &shrinking);
            factor
        });
        self.factors.insert(part, factor.clone());
        factor
    }

    fn piece(&mut self, nest: &Nest, range: &Range<usize>, stretch: &mut Stretch, at: &Position) {
        let fusion = self.fusion;
        let rows = self.row_range(at);
        let mut selector = Selector::new(nest);
        selector.begin(
            self.patch(at, [(fusion.rows, &rows), (fusion.long, range)]),
            |store| !fusion.is_local(store.to.buffer),
        );
        let kept =
            || (nest.stores.iter()).filter(|it| fusion.is_local(it.to.buffer) && !is_sum(nest, it));
        let place = |emitter: &Self, store: &Store| {
            let large = &emitter.large[&emitter.part(&store.to, at)];
            slice(&large.tile, large.first, range)
        };
        for store in kept().filter(|_| stretch.stands_for.is_none()) {
            selector.aim(store.value, place(self, store));
        }
        for (id, node) in nest.nodes.iter_enumerated() {
            match &node.op {
                NodeOp::Load(load) if selector.is_used(id) => {
                    self.tiler.kernel.resume(node.origin);
                    let value = self.load(load, range, stretch, at);
                    self.bind(&mut selector, id, value);
                }
                NodeOp::Reduce(_) => self.reduce(&mut selector, id, stretch.stands_for, at),
                _ => selector.evaluate(self.tiler, id),
            }
        }
        for store in kept() {
            if stretch.stands_for.is_none() {
                let place = place(self, store);
                selector.deliver(self.tiler, store.value, &place);
                continue;
            }
            let value = selector.settled(self.tiler, store.value);
            let part = self.part(&store.to, at);
            self.large
                .entry(part)
                .and_modify(|it| it.skipped = Some(value));
        }
        selector.finish(self.tiler);
    }

    fn bind(&mut self, selector: &mut Selector, id: NodeId, value: Value) {
        match value {
            Value::Ready(tile) => {
                let in_psum = *self.tiler.kernel.kernel().space(&tile) == Space::Psum;
                selector.define(self.tiler, id, tile, in_psum);
            }
            constant => selector.assume(id, constant),
        }
    }

    fn load(
        &mut self,
        load: &Access,
        range: &Range<usize>,
        stretch: &mut Stretch,
        at: &Position,
    ) -> Value {
        let fusion = self.fusion;
        let is_long = load.at.strides[fusion.long] != 0;
        if !fusion.is_local(load.buffer) {
            // What all rows share is fetched alike for each, however much of it they skip.
            let fetched = match load.at.strides[fusion.rows] {
                _ if !is_long => range.start..range.start + 1,
                0 => stretch.chunk.clone(),
                _ => stretch.live.clone(),
            };
            let patch = self.patch(
                at,
                [(fusion.rows, &self.row_range(at)), (fusion.long, &fetched)],
            );
            return Value::Ready(slice(&self.fetch(load, &patch, at), fetched.start, range));
        }
        if !is_long {
            return Value::Ready(self.row_local(load, range.len(), at));
        }
        let mut spreads = stretch.spreads.iter();
        let Some(spread) = spreads.find(|it| it.nest.stores[0].to.buffer == load.buffer) else {
            let large = &self.large[&self.part(load, at)];
            return match stretch.stands_for {
                Some(_) => large
                    .skipped
                    .clone()
                    .expect("its stage has skipped as much"),
                None => Value::Ready(slice(&large.tile, large.first, range)),
            };
        };
        if stretch.stands_for.is_some() {
            return Value::Ready(self.spread_on_mean(spread, at));
        }
        let known = stretch.made.iter().find(|(local, _)| *local == load.buffer);
        let tile = match known {
            Some((_, tile)) => tile.clone(),
            None => {
                let tile = self.spread(spread, &stretch.live, at);
                stretch.made.push((load.buffer, tile.clone()));
                tile
            }
        };
        Value::Ready(slice(&tile, stretch.live.start, range))
    }

    /// Repeated `count` times, if it has one value for each row.
    fn row_local(&self, local: &Access, count: usize, at: &Position) -> Tile {
        let own = self.rows.get(&self.part(local, at));
        let tile = own.unwrap_or_else(|| &self.rows[&self.carried(local, at)]);
        tile.with_dims(vec![dim(count, tile.dims[0].step.into())])
    }

    /// Adds a piece's terms to a sum along the rows.
    fn reduce(&mut self, selector: &mut Selector, id: NodeId, times: Option<usize>, at: &Position) {
        let nest = selector.nest;
        let store = nest.stores.iter().find(|store| store.value == id);
        let part = self.carried(&store.expect("a stage leaves its sums in locals").to, at);
        let total = self.rows.remove(&part);
        let node = &nest.nodes[id];
        let mut total = match (times, &node.op) {
            (Some(times), NodeOp::Reduce(BinaryOp::Add)) => {
                let term = selector.terms(self.tiler, node.operands[0]);
                let all = Link::new(AluOp::Multiply, (times as f32).into());
                let value = match &total {
                    Some(total) => Value::Triple(term, all, AluOp::Add, total.clone(), false),
                    None => Value::Chain(term, [all][..].into()),
                };
                let rows = self.row_count(at);
                let total =
                    total.unwrap_or_else(|| self.tiler.tile(Dtype::F32, rows, &[dim(1, 0)]));
                self.tiler.compute(&total, &value);
                total
            }
            (Some(_), &NodeOp::Reduce(op))
                if let Some(total) = &total
                    && let Some(term) = selector.constant(node.operands[0])
                    && self.tiler.combine_also(float_op(op), total, term) =>
            {
                total.clone()
            }
            (_, &NodeOp::Reduce(op)) => selector.reduce(self.tiler, id, float_op(op), total),
            _ => unreachable!("it is a reduction"),
        };
        total.dims = vec![dim(1, 0)];
        self.rows.insert(part, total);
    }

    pub(super) fn for_rows(&mut self, stage: &Stage, at: &Position) {
        let fusion = self.fusion;
        let width = fusion.width(stage);
        let size = fusion.sizes[width];
        let patch = self.patch(
            at,
            [(fusion.rows, &self.row_range(at)), (width, &(0..size))],
        );
        let local = |emitter: &Self, load: &Access| emitter.row_local(load, size, at);
        let mut selector = self.evaluate(&stage.nest, patch, at, local);
        for store in stage
            .nest
            .stores
            .iter()
            .filter(|it| fusion.is_local(it.to.buffer))
        {
            let tile = selector.tile(self.tiler, store.value);
            self.rows.insert(self.part(&store.to, at), tile);
        }
        selector.finish(self.tiler);
    }

    pub(super) fn for_columns(&mut self, stage: &Stage, at: &Position) {
        let fusion = self.fusion;
        let width = fusion.width(stage);
        let section = self.section(at);
        for load in stage.nest.loads().filter(|it| fusion.is_local(it.buffer)) {
            self.settle(load, at);
        }
        for (number, rows) in cut(&(0..fusion.sizes[width]), PARTITIONS).enumerate() {
            for range in cut(&section, BANK_ELEMENTS) {
                let local = |emitter: &Self, load: &Access| {
                    let column = &emitter.columns[&emitter.part(load, at)][number];
                    slice(&column.tile, section.start, &range)
                };
                let patch = self.patch(at, [(width, &rows), (fusion.long, &range)]);
                self.evaluate(&stage.nest, patch, at, local)
                    .finish(self.tiler);
            }
        }
    }

    /// Takes a nest with no sums up to its stores.
    fn evaluate<'n>(
        &mut self,
        nest: &'n Nest,
        patch: Patch,
        at: &Position,
        local: impl Fn(&Self, &Access) -> Tile,
    ) -> Selector<'n> {
        let fusion = self.fusion;
        let mut selector = Selector::new(nest);
        selector.begin(patch.clone(), |store| !fusion.is_local(store.to.buffer));
        for (id, node) in nest.nodes.iter_enumerated() {
            match &node.op {
                NodeOp::Load(load) if selector.is_used(id) => {
                    self.tiler.kernel.resume(node.origin);
                    let tile = match fusion.is_local(load.buffer) {
                        true => local(self, load),
                        false => self.fetch(load, &patch, at),
                    };
                    self.bind(&mut selector, id, Value::Ready(tile));
                }
                _ => selector.evaluate(self.tiler, id),
            }
        }
        selector
    }
}
