//! Emits a nest with a product, as its [schedule](crate::matmul::MatmulSchedule) says.
//!
//! The depth goes into the partitions of both operands, and the rows into those of the result. The
//! banks of a block stay in PSUM for the whole depth; the rest of the nest then takes them from
//! there. A convolution needs no padded copy and no patch matrix: each tap is a product over just
//! the positions at which it falls on the input.

use opentrn_backend::ir::{Dim, Dtype, View};
use opentrn_hlo::Result;

use super::Tiler;
use super::double_row::Accumulation;
use super::feed::{Fed, Feeder};
use super::patch::{Chunk, PARTITIONS, Patch, dim, dtype};
use super::pattern::{Tile, has_long_step, in_patterns, packed};
use super::select::Selector;
use crate::matmul::{Arranged, MatmulSchedule, Multiplicand, Newcomer, Quote, Setting, Site};
use crate::nest::{Access, Nest, PerAxis};

/// A bank of PSUM.
struct Sum {
    chunk: Chunk,
    patch: Patch,
    tile: Tile,
    /// The first point of each product that it holds, and its offset in the tile.
    products: Vec<(PerAxis<usize>, i64)>,
    accumulation: Accumulation,
}

impl Tiler<'_> {
    pub(super) fn product(&mut self, nest: &Nest) -> Result<()> {
        let setting = self.setting(nest);
        let (schedule, quote) = self.search.best(nest, &setting);
        let arranged = Arranged::new(nest, schedule.arrangement);
        let origin = nest.nodes[arranged.node].origin;
        self.check_size(arranged.matmuls(&schedule.bank), origin)?;
        self.kernel.resume(origin);
        match schedule.keeps_results {
            true => self.admit_beside(&arranged.nest, arranged.result_rows(), quote.working_bytes),
            false => self.make_room(quote.working_bytes),
        }
        self.first_own_tile = self.kernel.kernel().buffers.len();
        self.panels(&arranged, &schedule, &quote)?;
        let name = &self.kernel.kernel().origin(origin).name;
        self.search.note(name, &arranged, (schedule, quote));
        Ok(())
    }

    fn setting(&self, nest: &Nest) -> Setting {
        let site = |(n, access): (usize, &Access)| {
            let buffer = access.buffer;
            let depth = self.wanted_depths[buffer];
            let is_new = n < nest.stores.len() && self.wants_room(nest, access, true);
            Site {
                place: self.memory.place(buffer),
                fetched: self.memory.fetched(buffer).map(|it| it.shape.clone()),
                newcomer: is_new.then(|| Newcomer {
                    bytes: self.program.buffers[buffer].bytes,
                    largest_footprint: self.memory.largest_footprint(),
                    wanted_step: (depth.map(|it| it.step)).or(self.wanted_rows[buffer]),
                    wanted_lanes: depth.map_or(1, |it| it.lanes),
                }),
            }
        };
        let [free, room] = self.memory.room(nest);
        Setting {
            chip: self.kernel.chip(),
            free,
            room,
            cores: self.search.cores,
            sites: nest.accesses().enumerate().map(site).collect(),
        }
    }

    fn panels(
        &mut self,
        arranged: &Arranged,
        schedule: &MatmulSchedule,
        quote: &Quote,
    ) -> Result<()> {
        let nest = &arranged.nest;
        let origin = nest.nodes[arranged.node].origin;
        let mut feeders = Multiplicand::BOTH.map(|side| {
            let keeps = quote.holds_whole[side as usize]
                && self
                    .memory
                    .is_multiplied_later(arranged.operand(side).buffer);
            Feeder::new(arranged, schedule, side, keeps)
        });
        let mut selector = Selector::new(nest);
        let has_gaps = arranged.has_gaps();
        let order = [
            &arranged.batch[..],
            arranged.own(schedule.held),
            arranged.own(schedule.held.other()),
        ]
        .concat();
        let stacked_rows = arranged.stacked_rows(&schedule.bank);
        let whole = Arranged::first(&arranged.sizes());
        let reduced = Arranged::cut(&whole, &arranged.steps(), &arranged.reduced, None);
        for panel in Arranged::cut(&whole, &schedule.panel, &order, None) {
            feeders.iter_mut().for_each(Feeder::start_panel);
            let strips = Arranged::cut(&panel, &schedule.strip, &order, None);
            let blocks = strips
                .iter()
                .flat_map(|it| Arranged::cut(it, &schedule.block, &order, stacked_rows));
            for block in blocks {
                self.kernel.resume(origin);
                self.check_size(0, origin)?;
                let mut sums = self.banks(arranged, schedule, &block);
                for sum in sums.iter_mut().filter(|_| has_gaps) {
                    self.clear(sum, dtype(arranged.product().element()));
                }
                for step in &reduced {
                    sums.iter_mut()
                        .for_each(|sum| self.add_products(arranged, &mut feeders, step, sum));
                }
                for sum in &mut sums {
                    sum.accumulation.finish(self.kernel);
                }
                for sum in sums {
                    selector.begin(sum.patch, |_| true);
                    selector.define(self, arranged.node, sum.tile, true);
                    for id in nest.nodes.indices().filter(|&id| id != arranged.node) {
                        selector.evaluate(self, id);
                    }
                    selector.finish(self);
                }
            }
        }
        for (side, feeder) in Multiplicand::BOTH.into_iter().zip(feeders) {
            if let Some(fetched) = feeder.fetched.filter(|it| it.bytes > 0) {
                self.memory.keep(arranged.operand(side).buffer, fetched);
            }
        }
        Ok(())
    }

    fn banks(&mut self, arranged: &Arranged, schedule: &MatmulSchedule, block: &Chunk) -> Vec<Sum> {
        let axes = [&arranged.stacked[..], arranged.columns()].concat();
        let chunks = Arranged::cut(block, &schedule.bank, &axes, arranged.rows);
        let steps = arranged.steps();
        let bank = |(number, chunk): (usize, Chunk)| {
            let patch = arranged.result_patch(&chunk);
            let shape: Vec<Dim> = patch.free.iter().map(|span| dim(span.count, 1)).collect();
            let (dims, elements) = packed(&shape);
            let rows = patch.partitions() as u32;
            let height = if schedule.bands > 1 {
                PARTITIONS as u32
            } else {
                rows
            };
            let first = number % schedule.bands * PARTITIONS / schedule.bands;
            let tile = self.kernel.psum(Dtype::F32, height, elements as u32);
            let products = Arranged::cut(&chunk, &steps, &arranged.stacked, None);
            let each = (elements / products.len()) as i64;
            let firsts = products
                .iter()
                .map(|it| it.iter().map(|&(first, _)| first).collect());
            Sum {
                products: firsts.zip((0..).map(|n| n * each)).collect(),
                chunk,
                patch,
                tile: tile.rows(first as u32, rows).with_dims(dims),
                accumulation: Accumulation::default(),
            }
        };
        chunks.into_iter().enumerate().map(bank).collect()
    }

    /// Starts a sum with a product of zeros.
    fn clear(&mut self, sum: &mut Sum, dtype: Dtype) {
        let elements = sum.tile.elements() as u32;
        let zeros = self.splat(dtype, 0, 1, &[]);
        let [weights, moving] = [sum.tile.partitions.into(), elements]
            .map(|count| zeros.strided(0, [Dim::new(count, 0)]));
        sum.accumulation
            .add(self.kernel, [sum.tile.run(0, elements), weights, moving]);
    }

    /// Adds one step of the depth and the taps to each product of a bank.
    fn add_products(
        &mut self,
        arranged: &Arranged,
        feeders: &mut [Feeder; 2],
        step: &Chunk,
        sum: &mut Sum,
    ) {
        let [stationary, moving] = feeders;
        let columns = arranged.columns();
        let in_bank = &sum.tile.dims[arranged.stacked.len()..];
        for (point, offset) in &mut sum.products {
            arranged
                .reduced
                .iter()
                .for_each(|&axis| point[axis] = step[axis].0);
            let Some((fed, start)) = moving.at(self, point) else {
                continue;
            };
            let loop_of = |&axis: &usize| dim(sum.chunk[axis].1, fed.steps[axis]);
            let mut source = start.with_dims(columns.iter().map(loop_of).collect::<PerAxis<_>>());
            let mut target = sum
                .tile
                .with_dims(PerAxis::from_slice(in_bank))
                .advanced(*offset);
            if trim(arranged, fed, &sum.chunk, point, &mut source, &mut target).is_none() {
                continue;
            }
            let (fed, start) = stationary.at(self, point).expect("weights have no padding");
            let step = arranged.rows.map_or(0, |axis| fed.steps[axis]);
            let weights = start.strided(0, [dim(sum.tile.partitions.into(), step)]);
            match (&target.dims[..], &source.dims[..]) {
                (&[to], &[from]) if !has_long_step(&from) => {
                    let [dst, moving] = [target.strided(0, [to]), source.strided(0, [from])];
                    sum.accumulation.add(self.kernel, [dst, weights, moving]);
                }
                _ => {
                    let [target, source] =
                        [target, source].map(|it| it.with_dims(it.dims.to_vec()));
                    in_patterns([&target, &source], 3, |[dst, moving]| {
                        sum.accumulation.add(self.kernel, [dst, weights, moving])
                    });
                }
            }
        }
    }
}

/// Narrows a product to the positions at which the taps of `point` fall on the input, if any do.
fn trim(
    arranged: &Arranged,
    fed: &Fed,
    bank: &Chunk,
    point: &[usize],
    source: &mut View<PerAxis<Dim>>,
    target: &mut View<PerAxis<Dim>>,
) -> Option<()> {
    for (n, slide) in arranged.product().slides.iter().enumerate() {
        let [column, tap] = arranged.slide_axes(n);
        let place = arranged.columns().iter().position(|&axis| axis == column)?;
        let hits = slide.hits(bank[column], point[tap])?;
        let narrow = |view: &mut View<PerAxis<Dim>>, step: i64, skipped: usize, apart: usize| {
            view.offset = view.column(0).advanced(skipped as i64 * step).offset;
            view.dims[place] = dim(hits.count, apart as i64 * step);
        };
        narrow(
            source,
            fed.steps[column],
            hits.first_input - fed.starts[n],
            hits.input_step,
        );
        let step = target.dims[place].step.into();
        narrow(
            target,
            step,
            hits.first_position - bank[column].0,
            hits.position_step,
        );
    }
    Some(())
}
