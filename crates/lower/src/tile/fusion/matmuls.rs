//! The matmuls of a fusion.
//!
//! An operand that lies along `long` is fetched in slabs of one bank's length, each once for all the
//! tiles of rows that share it. The places that a mask lets a tile skip have one weight for each
//! row, which meets the sum of their operands.

use std::cmp::Reverse;
use std::ops::Range;

use opentrn_backend::ir::{AluOp, Dim, Dtype, Op, Scalar};

use super::super::patch::{PARTITIONS, Patch, Span, chunks, dim, dtype};
use super::super::pattern::{Tile, has_long_step, merged, view};
use super::super::route::Way;
use super::super::value::{Link, Value};
use super::{Column, Emitter, Position, cut, overlap, slice};
use crate::nest::{Access, PerAxis, Product};
use crate::schedule::{BANK_ELEMENTS, Role, Stage};

/// A part of the operand of a matmul that all rows share.
struct Shared<'s> {
    stage: &'s Stage,
    access: &'s Access,
    /// The matmul's depth or width, and the part of it.
    axis: usize,
    range: Range<usize>,
    /// Whether that is in the partitions, and not `long`.
    is_deep: bool,
}

fn operands(stage: &Stage) -> &Product {
    stage.nest.product().expect("its role is a matmul's").1
}

/// Each is whole blocks, or else the short block at the end.
fn slabs(section: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let whole = section.end - section.len() % PARTITIONS;
    let short = (whole < section.end).then_some(whole..section.end);
    cut(&(section.start..whole), BANK_ELEMENTS).chain(short)
}

impl Emitter<'_, '_> {
    fn matmul(&mut self, dst: &Tile, weights: &Tile, moving: &Tile, begin: bool) {
        let [dst, weights, moving] =
            [dst, weights, moving].map(|tile| view(tile, &merged(tile.dims.iter().copied())));
        self.tiler.kernel.push(Op::Matmul {
            dst,
            weights,
            moving,
            begin,
            double_row: false,
            scales: Vec::new(),
        });
    }

    fn psum(&mut self, partitions: usize, elements: usize) -> Tile {
        let tile = (self.tiler.kernel).psum(Dtype::F32, partitions as u32, elements as u32);
        tile.with_dims(vec![dim(elements, 1)])
    }

    /// An operand of a stage's matmul, in the type in which that multiplies.
    fn operand(&mut self, stage: &Stage, access: &Access, patch: &Patch, at: &Position) -> Tile {
        let wanted = dtype(operands(stage).element());
        let mut window = patch.window(access);
        let own = std::mem::replace(&mut window.dtype, wanted);
        let key = (Self::round_of(access, at), window, stage.halvings);
        if let Some(known) = self.operands.get(&key) {
            return known.clone();
        }
        // The Scalar and Vector Engines set the pace, and would have to copy a transpose from PSUM.
        let is_in_hbm = self.tiler.memory.layout(access.buffer).is_none();
        let way = match is_in_hbm && access.element.bytes() == 2 {
            true => Way::TransposingDma,
            false => Way::Cheapest,
        };
        let mut tile = self.fetch_by(way, access, patch, at);
        if own != wanted || tile.dims.iter().any(has_long_step) {
            let copy = self.tiler.tile(wanted, tile.partitions.into(), &tile.dims);
            let numbers = self.tiler.numbers(tile, access.element);
            self.tiler.compute(&copy, &numbers);
            tile = copy;
        }
        if stage.halvings > 0 {
            let share = 0.5f32.powi(stage.halvings as i32);
            let halved = self.tiler.tile(wanted, tile.partitions.into(), &tile.dims);
            let links = [Link::new(AluOp::Multiply, share.into())][..].into();
            self.tiler.compute(&halved, &Value::Chain(tile, links));
            tile = halved;
        }
        self.operands.insert(key, tile.clone());
        tile
    }

    /// Of `range`, which is a slab or else stands for a sum over some.
    fn slab_patch(shared: &Shared, long: usize, range: &Range<usize>, at: &Position) -> Patch {
        let mut origin = at.origin.clone();
        origin[long] = range.start;
        origin[shared.axis] = shared.range.start;
        let blocks = Span {
            axis: long,
            count: range.len().div_ceil(PARTITIONS),
            scale: PARTITIONS,
        };
        let block = Span::new(long, range.len().min(PARTITIONS));
        let across = Span::new(shared.axis, shared.range.len());
        let [rows, inner] = if shared.is_deep {
            [across, block]
        } else {
            [block, across]
        };
        Patch {
            origin,
            rows: Some(rows),
            free: [blocks, inner][..].into(),
        }
    }

    /// The blocks of a slab that make up `part`, in the outer of two loops.
    fn blocks(
        &mut self,
        shared: &Shared,
        slab: &Range<usize>,
        part: &Range<usize>,
        at: &Position,
    ) -> Tile {
        let patch = Self::slab_patch(shared, self.fusion.long, slab, at);
        let mut tile = self.operand(shared.stage, shared.access, &patch, at);
        let step = i64::from(tile.dims[0].step);
        tile.dims[0] = dim(part.len().div_ceil(PARTITIONS), step);
        tile.advanced(((part.start - slab.start) / PARTITIONS) as i64 * step)
    }

    /// The operand's parts, each of which one matmul can take.
    fn shared<'s>(&self, stage: &'s Stage) -> Vec<Shared<'s>> {
        let axis = self.fusion.width(stage);
        let is_deep = stage.role == Role::Spread;
        let most = if is_deep { PARTITIONS } else { BANK_ELEMENTS };
        let part = |range| Shared {
            stage,
            access: &operands(stage).moving,
            axis,
            range,
            is_deep,
        };
        cut(&(0..self.fusion.sizes[axis]), most).map(part).collect()
    }

    fn weights(&mut self, stage: &Stage, depth: &Shared, at: &Position) -> Tile {
        let rows = self.row_range(at);
        let patch = self.patch(at, [(depth.axis, &depth.range), (self.fusion.rows, &rows)]);
        self.operand(stage, &operands(stage).stationary, &patch, at)
    }

    /// The result over `live`, which is part of one chunk, in PSUM.
    pub(super) fn spread(&mut self, stage: &Stage, live: &Range<usize>, at: &Position) -> Tile {
        let outer = self.tiler.kernel.resume(stage.nest.nodes[0].origin);
        let section = self.section(at);
        let first = live.start - (live.start - section.start) % BANK_ELEMENTS;
        let result = self.psum(self.row_count(at), live.end - first);
        for (number, depth) in self.shared(stage).iter().enumerate() {
            let weights = self.weights(stage, depth, at);
            for slab in slabs(&section) {
                let Some(part) = overlap(&slab, live) else {
                    continue;
                };
                let moving = self.blocks(depth, &slab, &part, at);
                let opens_bank =
                    part.start == live.start || (part.start - first).is_multiple_of(BANK_ELEMENTS);
                let dst = slice(&result, first, &part);
                self.matmul(&dst, &weights, &moving, number == 0 && opens_bank);
            }
        }
        self.tiler.kernel.resume(outer);
        slice(&result, first, live)
    }

    /// The result for the mean of the operand's skipped places.
    pub(super) fn spread_on_mean(&mut self, stage: &Stage, at: &Position) -> Tile {
        let share = 1.0 / self.cover(at).skipped_count() as f32;
        let mut pairs = Vec::new();
        for depth in self.shared(stage) {
            let total = self.skipped_total(&depth, at);
            let mean = (self.tiler).tile(
                dtype(operands(stage).element()),
                depth.range.len(),
                &total.dims,
            );
            let links = [Link::new(AluOp::Multiply, share.into())][..].into();
            self.tiler.compute(&mean, &Value::Chain(total, links));
            pairs.push((self.weights(stage, &depth, at), mean));
        }
        let result = self.psum(self.row_count(at), 1);
        for (number, (weights, mean)) in pairs.iter().enumerate() {
            self.matmul(&result, weights, mean, number == 0);
        }
        result
    }

    /// The sum of an operand over the places that this tile skips: one column if it `is_deep`, and
    /// otherwise one row, in every partition.
    fn skipped_total(&mut self, shared: &Shared, at: &Position) -> Tile {
        let [before, after] = self.cover(at).ends();
        match [(before, false), (after, true)]
            .map(|(end, is_after)| self.total(shared, end, is_after, at))
        {
            [Some(before), Some(after)] => self.added(&before, &after),
            [before, after] => before.or(after).expect("something is skipped"),
        }
    }

    fn added(&mut self, a: &Tile, b: &Tile) -> Tile {
        let sum = self.tiler.tile(Dtype::F32, a.partitions.into(), &a.dims);
        self.tiler.tensor_tensor(AluOp::Add, &sum, a, b);
        sum
    }

    /// Over a range that reaches the section's start or, if it `is_after`, its end. It is one
    /// slab's share plus the total of the slabs beyond, which other tiles need too.
    fn total(
        &mut self,
        shared: &Shared,
        range: Range<usize>,
        is_after: bool,
        at: &Position,
    ) -> Option<Tile> {
        let section = self.section(at);
        let mut parts = slabs(&section).filter_map(|slab| Some((overlap(&slab, &range)?, slab)));
        let (part, slab) = if is_after { parts.next() } else { parts.last() }?;
        let whole = Self::slab_patch(shared, self.fusion.long, &range, at);
        let key = (
            Self::round_of(shared.access, at),
            whole.window(shared.access),
            shared.stage.halvings,
        );
        if let Some(known) = self.totals.get(&key) {
            return Some(known.clone());
        }
        let rest = if is_after {
            part.end..range.end
        } else {
            range.start..part.start
        };
        let beyond = self.total(shared, rest, is_after, at);
        let blocks = self.blocks(shared, &slab, &part, at);
        let own = if shared.is_deep {
            let sum = self.tiler.reduce(AluOp::Add, &blocks, &[true, true]);
            sum.with_dims(vec![dim(1, 0)])
        } else {
            let one = operands(shared.stage).element().encode(1.0) as u32;
            let all = [Dim::new(PARTITIONS as u32, 0)];
            let ones = (self.tiler).splat(blocks.dtype, one, blocks.partitions.into(), &all);
            let sum = self.psum(PARTITIONS, shared.range.len());
            for number in 0..blocks.dims[0].count as usize {
                self.matmul(&sum, &ones, &block(&blocks, number), number == 0);
            }
            sum
        };
        let total = match beyond {
            Some(beyond) => self.added(&own, &beyond),
            None if shared.is_deep => own,
            None => self.tiler.packed_copy(&own, Dtype::F32),
        };
        self.totals.insert(key, total.clone());
        Some(total)
    }

    /// Gets ready what a stage's matmul will load into the array.
    pub(super) fn prepare(&mut self, stage: &Stage, at: &Position) {
        match stage.role {
            Role::Spread if !self.cover(at).live.is_empty() => {
                for depth in self.shared(stage) {
                    self.weights(stage, &depth, at);
                }
            }
            Role::Along => {
                let blocks = self.turn(stage, at);
                self.turned
                    .insert(self.part(&stage.nest.stores[0].to, at), blocks);
            }
            _ => {}
        }
    }

    /// The blocks of a large value, each with its places in the partitions.
    fn turn(&mut self, stage: &Stage, at: &Position) -> Vec<Tile> {
        let large = self.large[&self.part(&operands(stage).stationary, at)].clone();
        let live = self.cover(at).live;
        let rows = usize::from(large.tile.partitions);
        let whole = live.len() / PARTITIONS;
        // A transfer takes longer to arrive, so it has the blocks that are needed last.
        let by_dma = (whole * stage.by_dma + Stage::SHARES / 2) / Stage::SHARES;
        let by_dma = if rows == PARTITIONS { by_dma } else { 0 };
        let [middle, end] = [whole - by_dma, whole].map(|blocks| live.start + blocks * PARTITIONS);
        let mut blocks = Vec::new();
        for (part, is_dma) in [
            (live.start..middle, false),
            (middle..end, true),
            (end..live.end, false),
        ] {
            if part.is_empty() {
                continue;
            }
            let count = part.len().div_ceil(PARTITIONS);
            let length = part.len().min(PARTITIONS);
            let src = slice(&large.tile, large.first, &part);
            let src = src.with_dims(vec![dim(count, PARTITIONS as i64), dim(length, 1)]);
            let dst = (self.tiler).tile(src.dtype, length, &[dim(count, 1), dim(rows, 1)]);
            blocks.extend((0..count).map(|number| block(&dst, number)));
            match is_dma {
                true => self.tiler.kernel.push(Op::DmaTranspose { dst, src }),
                false => self.tiler.transpose(&dst, &src, 1),
            }
        }
        blocks
    }

    pub(super) fn along(&mut self, stage: &Stage, at: &Position) {
        let local = &operands(stage).stationary;
        let large = self.large[&self.part(local, at)].clone();
        let cover = self.cover(at);
        let rows = self.row_count(at);
        let weights = self.turned.remove(&self.part(&stage.nest.stores[0].to, at));
        let weights = weights.unwrap_or_else(|| self.turn(stage, at));
        let weight: Option<Scalar> = large.skipped.map(|value| match value {
            Value::Constant(bits) => (local.element.decode(bits.into()) as f32).into(),
            // Only with a sum to add it to can a scale be narrow.
            Value::Ready(tile) if cover.live.is_empty() && at.section.is_none_or(|it| it == 0) => {
                self.tiler.packed_copy(&tile, Dtype::F32).column(0).into()
            }
            Value::Ready(tile) => tile.column(0).into(),
            _ => unreachable!("it is settled"),
        });
        let part = self.carried(&stage.nest.stores[0].to, at);
        let factor = self.factor(stage, at).map(|it| it.column(0).into());
        let earlier = self.rows.get(&part).cloned();
        let widths = self.shared(stage);
        let stays_in_psum = widths.len() == 1 && at.section.is_none() && weight.is_none();
        let size = self.fusion.sizes[widths[0].axis];
        let mut result = earlier.clone();
        for width in &widths {
            let mut sum = None;
            for slab in slabs(&cover.section) {
                let Some(live) = overlap(&slab, &cover.live) else {
                    continue;
                };
                let moving = self.blocks(width, &slab, &live, at);
                let first = (live.start - cover.live.start) / PARTITIONS;
                for number in 0..moving.dims[0].count as usize {
                    let begin = sum.is_none();
                    let dst = sum.get_or_insert_with(|| self.psum(rows, width.range.len()));
                    self.matmul(
                        dst,
                        &weights[first + number],
                        &block(&moving, number),
                        begin,
                    );
                }
            }
            if stays_in_psum {
                result = sum;
                break;
            }
            let whole =
                result.get_or_insert_with(|| self.tiler.tile(Dtype::F32, rows, &[dim(size, 1)]));
            let dst = slice(whole, 0, &width.range);
            let carried = earlier.as_ref().map(|_| (dst.clone(), factor));
            let skipped =
                weight.map(|it| (self.skipped_total(width, at).rows(0, rows as u32), Some(it)));
            let mut terms = carried.into_iter().chain(skipped).peekable();
            if let (None, Some(sum)) = (terms.peek(), &sum) {
                self.tiler.copy(&dst, sum);
            }
            for (term, scale) in terms {
                let link = scale.map(|scale| Link::new(AluOp::Multiply, scale));
                let value = match (link, sum.replace(dst.clone())) {
                    (Some(link), Some(sum)) => Value::Triple(term, link, AluOp::Add, sum, false),
                    (None, Some(sum)) => Value::Pair(AluOp::Add, term, sum),
                    (Some(link), None) => Value::Chain(term, [link][..].into()),
                    (None, None) => continue,
                };
                self.tiler.compute(&dst, &value);
            }
        }
        self.rows.extend(result.map(|result| (part, result)));
    }

    /// The tiles of rows that a matmul sums down at once.
    fn batch(&self, stage: &Stage, at: &Position) -> Vec<Position> {
        let most =
            (stage.nest.axes.iter().enumerate()).map(|(number, axis)| match axis.is_reduced() {
                true if number == self.fusion.rows => PARTITIONS,
                true => 1,
                false => at.counts[number],
            });
        let tiles = chunks(&at.counts, &most.collect::<PerAxis<_>>());
        let position = |chunk: &PerAxis<(usize, usize)>| Position {
            origin: (at.origin.iter().zip(chunk))
                .map(|(start, it)| start + it.0)
                .collect(),
            counts: chunk.iter().map(|it| it.1).collect(),
            ..at.clone()
        };
        tiles.iter().map(position).collect()
    }

    /// The result lies turned, with `long` in each partition: so the large value moves, and needs no
    /// transpose.
    pub(super) fn down(&mut self, stage: &Stage, at: &Position) {
        let fusion = self.fusion;
        let product = operands(stage);
        let axis = fusion.width(stage);
        let width = 0..fusion.sizes[axis];
        let section = self.section(at);
        let mut tiles = Vec::new();
        for at in self.batch(stage, at) {
            let patch = self.patch(&at, [(fusion.rows, &self.row_range(&at)), (axis, &width)]);
            let weights = self.operand(stage, &product.moving, &patch, &at);
            let large = self.large[&self.part(&product.stationary, &at)].clone();
            tiles.push((self.cover(&at), large, weights));
        }
        tiles.sort_by_key(|(cover, ..)| Reverse(cover.live.len()));
        let part = self.part(&stage.nest.stores[0].to, at);
        let mut columns = self.columns.remove(&part).unwrap_or_default();
        for (number, rows) in cut(&width, PARTITIONS).enumerate() {
            if number == columns.len() {
                let tile = (self.tiler).tile(Dtype::F32, rows.len(), &[dim(section.len(), 1)]);
                self.tiler.fill(&tile, 0);
                let owed = Vec::new();
                columns.push(Column { tile, owed });
            }
            let column = &mut columns[number];
            for slab in cut(&section, BANK_ELEMENTS) {
                let mut sum = None;
                let mut written: Vec<Range<usize>> = Vec::new();
                for (cover, large, weights) in &tiles {
                    let Some(live) = overlap(&slab, &cover.live) else {
                        continue;
                    };
                    let sum = sum.get_or_insert_with(|| self.psum(rows.len(), slab.len()));
                    let dst = slice(sum, slab.start, &live);
                    let moving = slice(&large.tile, large.first, &live);
                    self.matmul(&dst, &slice(weights, 0, &rows), &moving, written.is_empty());
                    written.push(live);
                }
                written.sort_by_key(|range| range.start);
                written.dedup_by(|next, run| {
                    let meets = next.start <= run.end;
                    run.end = if meets {
                        run.end.max(next.end)
                    } else {
                        run.end
                    };
                    meets
                });
                for (run, sum) in written.iter().flat_map(|run| Some((run, sum.as_ref()?))) {
                    let dst = slice(&column.tile, section.start, run);
                    (self.tiler).tensor_tensor(
                        AluOp::Add,
                        &dst,
                        &dst,
                        &slice(sum, slab.start, run),
                    );
                }
            }
            let skipping = tiles.iter().filter(|(cover, ..)| cover.skipped.is_some());
            let skipping: Vec<_> = skipping.collect();
            if skipping.is_empty() {
                continue;
            }
            let terms = self.psum(rows.len(), skipping.len());
            for (number, (_, large, weights)) in skipping.iter().enumerate() {
                let moving = match large.skipped.clone() {
                    Some(Value::Constant(bits)) => {
                        let rows = large.tile.partitions.into();
                        self.tiler.splat(large.tile.dtype, bits, rows, &[dim(1, 0)])
                    }
                    Some(Value::Ready(tile)) => tile,
                    _ => unreachable!("its stage has skipped as much"),
                };
                let dst = slice(&terms, 0, &(number..number + 1));
                self.matmul(&dst, &slice(weights, 0, &rows), &moving, number == 0);
            }
            let terms = self.tiler.packed_copy(&terms, Dtype::F32);
            for (number, (cover, ..)) in skipping.iter().enumerate() {
                let term = slice(&terms, 0, &(number..number + 1));
                let ends = cover.ends().into_iter().filter(|end| !end.is_empty());
                column.owed.extend(ends.map(|end| (end, term.clone())));
            }
        }
        self.columns.insert(part, columns);
    }

    /// Adds to a sum down the rows what its skipped places are owed. The ranges at each end of the
    /// section lie within one another, so a running sum serves each place once.
    pub(super) fn settle(&mut self, local: &Access, at: &Position) {
        let section = self.section(at);
        let part = self.part(local, at);
        let mut columns = self.columns.remove(&part).unwrap_or_default();
        for column in &mut columns {
            let owed = std::mem::take(&mut column.owed).into_iter();
            let (after, before): (Vec<_>, Vec<_>) = owed.partition(|(it, _)| it.end == section.end);
            for (mut owed, is_after) in [(before, false), (after, true)] {
                owed.sort_by_key(|(range, _)| Reverse(range.len()));
                let mut running: Option<Tile> = None;
                for (number, (range, term)) in owed.iter().enumerate() {
                    let sum = running.map_or_else(|| term.clone(), |it| self.added(&it, term));
                    let own = match owed.get(number + 1) {
                        Some((next, _)) if is_after => range.start..next.start,
                        Some((next, _)) => next.end..range.end,
                        None => range.clone(),
                    };
                    if !own.is_empty() {
                        let dst = slice(&column.tile, section.start, &own);
                        let links = [Link::new(AluOp::Add, sum.column(0).into())][..].into();
                        self.tiler.compute(&dst, &Value::Chain(dst.clone(), links));
                    }
                    running = Some(sum);
                }
            }
        }
        self.columns.insert(part, columns);
    }
}

/// One round of the outer of a tile's two loops.
fn block(tile: &Tile, number: usize) -> Tile {
    let inner = tile.with_dims(vec![tile.dims[1]]);
    inner.advanced(number as i64 * i64::from(tile.dims[0].step))
}
