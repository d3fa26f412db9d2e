//! What a matmul's schedule costs.
//!
//! Each different shape of cell and of bank is priced once, by the routes that emission would take,
//! and counted. That gives the work of each unit, which overlap. To this comes what cannot overlap:
//! the first cells and the last block, a panel or strip that has no room to load ahead, and what
//! the schedule does to the residents and to the readers of its results.

use opentrn_backend::cost::{Busy, Prices, Stretch};
use opentrn_hlo::{BinaryOp, UnaryOp};
use opentrn_isa::cost::VectorKind;
use opentrn_isa::rules::planes_fit;
use rustc_hash::FxHashMap;

use super::arranged::{Arranged, in_partitions};
use super::schedule::{Extents, Feed, MatmulSchedule, Multiplicand};
use super::setting::{Setting, Site};
use crate::nest::{Access, Nest, NodeOp};
use crate::tile::double_row::has_double_row;
use crate::tile::layout::Layout;
use crate::tile::narrow::engine_fp8;
use crate::tile::patch::{Chunk, PARTITIONS};
use crate::tile::route::{Place, Router, Way};

/// The share of a matmul's start and end, and of the work that it makes for others, that its
/// neighbours do not hide. A guess.
const UNHIDDEN: f64 = 0.5;
/// How many times over the back end moves bytes that do not fit. A guess, which need only be large.
const SPILLS: f64 = 64.0;
/// The Vector Engine's passes over an fp8 type that it does not have, at its highest rate.
const DECODING_PASSES: usize = 5;
/// The banks that may be summed while as many leave.
const HALF_OF_PSUM: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct Quote {
    pub nanoseconds: f64,
    /// In each partition, for its own tiles.
    pub working_bytes: usize,
    pub statements: usize,
    /// For each operand, whether all of it is in SBUF at once.
    pub holds_whole: [bool; 2],
}

/// The instructions after the product, by kind.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Epilogue {
    plain: usize,
    functions: usize,
    divisions: usize,
}

impl Epilogue {
    pub fn of(nest: &Nest) -> Epilogue {
        let mut epilogue = Epilogue::default();
        for node in &nest.nodes {
            match node.op {
                NodeOp::Load(_) | NodeOp::Constant(_) | NodeOp::Bitcast => {}
                // The one conversion that is not part of another instruction empties PSUM.
                NodeOp::Convert | NodeOp::Product(_) => {}
                NodeOp::Unary(UnaryOp::Negate | UnaryOp::Abs | UnaryOp::Not) => epilogue.plain += 1,
                NodeOp::Unary(_) => epilogue.functions += 1,
                NodeOp::Binary(BinaryOp::Divide) => epilogue.divisions += 1,
                _ => epilogue.plain += 1,
            }
        }
        epilogue
    }
}

/// Fetching all of an operand once.
#[derive(Clone, Default)]
struct Fetching {
    busy: Busy,
    /// Of each partition: what a whole cell takes, what it passes through, and what all cells take.
    cell_bytes: usize,
    passing_bytes: usize,
    all_bytes: usize,
    /// For each axis, the step in a cell's tile.
    steps: Vec<i32>,
}

/// All that follows the sums.
#[derive(Clone, Copy, Default)]
struct Draining {
    busy: Busy,
    /// Of the results that stay in SBUF.
    footprint: usize,
    /// What the results' readers lose by where they find them.
    later: f64,
}

pub struct Pricer<'a> {
    arranged: &'a Arranged,
    setting: &'a Setting,
    prices: Prices,
    sizes: Extents,
    fetchings: FxHashMap<(Multiplicand, Feed), Fetching>,
    drainings: FxHashMap<(Extents, bool), Draining>,
    is_swapped: bool,
}

impl<'a> Pricer<'a> {
    pub fn new(arranged: &'a Arranged, setting: &'a Setting, is_swapped: bool) -> Self {
        Pricer {
            arranged,
            setting,
            prices: Prices(setting.chip),
            sizes: arranged.sizes(),
            fetchings: FxHashMap::default(),
            drainings: FxHashMap::default(),
            is_swapped,
        }
    }

    pub fn quote(&mut self, schedule: &MatmulSchedule) -> Quote {
        let arranged = self.arranged;
        let MatmulSchedule {
            feeds,
            panel,
            strip,
            block,
            bank,
            ..
        } = schedule;
        let held = schedule.held;
        let keys = Multiplicand::BOTH.map(|side| (side, feeds[side as usize].clone()));
        for key in &keys {
            if !self.fetchings.contains_key(key) {
                self.fetchings
                    .insert(key.clone(), self.fetching(key.0, &key.1));
            }
        }
        let key = (bank.clone(), schedule.keeps_results);
        if !self.drainings.contains_key(&key) {
            self.drainings
                .insert(key.clone(), self.draining(bank, key.1));
        }
        let draining = self.drainings[&key];
        let fetchings = keys.each_ref().map(|key| &self.fetchings[key]);

        let sizes = &self.sizes;
        let own = |side| arranged.own(side).iter().copied();
        let kept = || arranged.stacked.iter().chain(arranged.columns()).copied();
        let banks = Arranged::count(block, bank, kept());
        let mut multiplying = self.multiplying(bank, fetchings, schedule.bands.min(banks));
        if self.takes_double_rows(schedule, fetchings) {
            multiplying = multiplying.halved();
        }
        let passes = Multiplicand::BOTH.map(|side| match side == held {
            true => 1,
            false => Arranged::count(sizes, panel, own(held)),
        });
        let fed: Busy = (0..2).map(|n| fetchings[n].busy * passes[n]).sum();
        let busy = self.prices.throttled(multiplying + draining.busy + fed);
        let pipeline = busy.overlapped();
        let blocks = Arranged::count(sizes, block, kept()) as f64;
        let drain = draining.busy.elementwise() / blocks;
        let mut stalls = UNHIDDEN * (drain + draining.busy.dma / blocks) + draining.later;
        if banks > HALF_OF_PSUM {
            let transposes = fed.tensor + draining.busy.tensor > 0.0;
            stalls += blocks * drain * if transposes { SPILLS } else { UNHIDDEN };
        }

        // The box of each operand whose cells are in SBUF together.
        let live = Multiplicand::BOTH.map(|side| {
            let cell = &feeds[side as usize].cell;
            let scope = if side == held { panel } else { strip };
            let mut spanned = arranged.batch.iter().copied().chain(own(side));
            let mut live = block.clone();
            if Arranged::count(scope, block, own(side.other())) > 1 {
                live.clone_from(scope);
            } else if !spanned.any(|axis| cell[axis] > block[axis]) {
                arranged.reduced.iter().for_each(|&axis| live[axis] = 1);
            }
            Arranged::count(&live, cell, arranged.axes_of(side))
                * fetchings[side as usize].cell_bytes
        });
        let live = [0, 1].map(|n| live[n].min(fetchings[n].all_bytes));
        let ahead = fetchings
            .iter()
            .zip(live)
            .map(|(it, live)| (2 * it.cell_bytes).min(it.all_bytes - live) + 2 * it.passing_bytes);
        let bank_bytes = 4 * Arranged::count(bank, &arranged.steps(), kept());
        let working_bytes = live[0] + live[1] + ahead.sum::<usize>() + (banks + 2) * bank_bytes;
        let needed = working_bytes + draining.footprint;
        let [evicted, spilled] =
            [self.setting.free, self.setting.room].map(|it| needed.saturating_sub(it));
        stalls += 2.0 * self.prices.streaming(evicted) + SPILLS * self.prices.streaming(spilled);

        // While DMA sets the pace anyway, the Tensor Engine catches up after a wait.
        let binds = (busy.tensor / pipeline).powi(4);
        let spare = self.setting.room.saturating_sub(needed);
        let mut first_block = 0.0;
        let mut first_strip = 0.0;
        for side in Multiplicand::BOTH {
            let n = side as usize;
            let Fetching {
                cell_bytes,
                all_bytes,
                ..
            } = *fetchings[n];
            if all_bytes == 0 {
                continue;
            }
            let each_byte = fetchings[n].busy.dma / all_bytes as f64;
            let cell = &feeds[n].cell;
            let loading = |cells: usize| each_byte * (cells * cell_bytes).min(all_bytes) as f64;
            // Work starts with the first of a block's cells, and needs them all before long.
            let together = Arranged::count(block, cell, own(side));
            stalls += UNHIDDEN * (loading(1) + loading(together)) / 2.0;
            first_block += loading(Arranged::count(block, cell, arranged.axes_of(side)));
            first_strip += loading(Arranged::count(strip, cell, arranged.axes_of(side)));
            // What stays is fetched during its first use, and as the last use of what it replaces
            // makes room.
            let scope = if side == held { panel } else { strip };
            let uses = Arranged::count(scope, block, own(side.other()));
            let rounds = (all_bytes * passes[n]) as f64 / live[n] as f64;
            let first_use = multiplying.tensor / rounds / uses as f64;
            let late = live[n].saturating_sub(spare + 2 * cell_bytes);
            stalls += binds * (rounds - 1.0) * (each_byte * late as f64 - first_use).max(0.0);
        }
        let each_block = busy.tensor / blocks;
        let each_strip = each_block * Arranged::count(strip, block, kept()) as f64;
        stalls += binds
            * UNHIDDEN
            * (first_block - each_block)
                .max(first_strip - each_strip)
                .max(0.0);
        Quote {
            nanoseconds: pipeline + stalls,
            working_bytes,
            statements: busy.statements as usize,
            holds_whole: [0, 1].map(|n| live[n] == fetchings[n].all_bytes && passes[n] == 1),
        }
    }

    /// Whether the pieces of the depth go in pairs: each operand's cells must have two, as planes.
    fn takes_double_rows(&self, schedule: &MatmulSchedule, fetchings: [&Fetching; 2]) -> bool {
        let has_planes = |side: Multiplicand, depth: usize| {
            has_double_row(self.arranged.operand(side).element, self.setting.chip)
                && schedule.feeds[side as usize].cell[depth] >= 2 * PARTITIONS
                && planes_fit(fetchings[side as usize].steps[depth].into())
        };
        let in_both = |depth| {
            Multiplicand::BOTH
                .iter()
                .all(|&side| has_planes(side, depth))
        };
        schedule.bands == 1 && self.arranged.depth.is_some_and(in_both)
    }

    fn router(&self, place: Place) -> Router {
        Router {
            prices: self.prices,
            place,
            cores: self.setting.cores,
        }
    }

    /// The sites are in the order of the nest as it was written.
    fn site(&self, side: Multiplicand) -> &'a Site {
        let nest = &self.arranged.nest;
        let earlier = nest.nodes.iter().take(self.arranged.node.index());
        let before = nest.stores.len() + earlier.flat_map(|node| node.loads()).count();
        &self.setting.sites[before + (side as usize ^ usize::from(self.is_swapped))]
    }

    /// A box of each shape that these extents cut along `axes`, and how many have that shape.
    fn shapes(
        &self,
        extents: &[usize],
        axes: impl Iterator<Item = usize>,
        across: Option<usize>,
    ) -> Vec<(Chunk, usize)> {
        let mut shapes = vec![(Arranged::first(extents), 1)];
        for axis in axes {
            let whole = self.sizes[axis] / extents[axis];
            let rest = (whole * extents[axis], self.sizes[axis] % extents[axis]);
            let is_across = Some(axis) == across;
            let ranges = [((0, extents[axis]), whole), (rest, 1)].into_iter();
            let ranges = ranges.flat_map(|(range, times)| {
                in_partitions(range, is_across).map(move |it| (it, times))
            });
            let cut = |(chunk, count): &(Chunk, usize), (range, times): ((usize, usize), usize)| {
                let mut chunk = chunk.clone();
                chunk[axis] = range;
                (chunk, count.saturating_mul(times))
            };
            shapes = (shapes.iter())
                .flat_map(|shape| ranges.clone().map(move |range| cut(shape, range)))
                .collect();
        }
        shapes
    }

    fn fetching(&self, side: Multiplicand, feed: &Feed) -> Fetching {
        let arranged = self.arranged;
        let site = self.site(side);
        let router = self.router(site.place);
        let mut fetching = Fetching {
            steps: vec![1; self.sizes.len()],
            ..Fetching::default()
        };
        let shapes = self.shapes(&feed.cell, arranged.axes_of(side), arranged.depth);
        for (number, (mut chunk, count)) in shapes.into_iter().enumerate() {
            // The first taps and positions may fall on padding, and those in the middle do not.
            for axis in (0..chunk.len()).filter(|&it| arranged.nest.axes[it].slide.is_some()) {
                chunk[axis].0 = (self.sizes[axis] - chunk[axis].1) / 2;
            }
            // The first cell may start at partition 0 where the next ones do not.
            for axis in arranged
                .axes_of(side)
                .filter(|&it| Some(it) != arranged.depth)
            {
                let (first, count) = chunk[axis];
                if first == 0
                    && 2 * count <= self.sizes[axis]
                    && arranged.nest.axes[axis].slide.is_none()
                {
                    chunk[axis].0 = count;
                }
            }
            let Some(cell) = arranged.cell(side, &chunk) else {
                continue;
            };
            let is_there = number == 0 && site.fetched == Some(cell.window.shape());
            let (window, parts) = match cell.window.widened() {
                Some((wide, place)) if feed.ways[0] != Way::Plain => (wide, Some(place)),
                _ => (cell.window.clone(), None),
            };
            let (route, mut busy) = router.route(&window, false, feed.ways[1]);
            if feed.ways[0] != feed.ways[1] {
                busy = (busy + router.route(&window, false, feed.ways[0]).1).halved();
            }
            let (dims, elements) = router.arrival(&window, route);
            let [mut bytes, mut passing] = elements.map(|it| it * window.width() as usize);
            let element = arranged.operand(side).element;
            let [narrow, wide] = [element.bytes(), arranged.fed_bytes(side, self.setting.chip)]
                .map(|bytes| Stretch::packed(cell.window.elements(), bytes));
            if narrow.element_bytes < wide.element_bytes {
                busy += self.prices.copy(narrow, false, wide);
                passing += bytes;
                bytes = wide.elements * wide.element_bytes;
                if element.fp8().is_some() && engine_fp8(element, self.setting.chip).is_none() {
                    busy += self.prices.computing(VectorKind::Map, wide.elements) * DECODING_PASSES;
                    passing += 2 * wide.elements;
                }
            }
            if number == 0 {
                let lanes = parts.map_or(1, |place| cell.window.free[place].count as i32);
                for (place, (&axis, one)) in cell.axes.iter().zip(dims).enumerate() {
                    fetching.steps[axis] = if parts == Some(place) {
                        1
                    } else {
                        one.step * lanes
                    };
                }
            }
            if is_there {
                return fetching;
            }
            fetching.busy += busy * count;
            fetching.cell_bytes = fetching.cell_bytes.max(bytes);
            fetching.passing_bytes = fetching.passing_bytes.max(passing);
            fetching.all_bytes += bytes * count;
        }
        fetching
    }

    fn multiplying(&self, bank: &[usize], fetchings: [&Fetching; 2], abreast: usize) -> Busy {
        let arranged = self.arranged;
        let steps = arranged.steps();
        let others = arranged.stacked.iter().chain(&arranged.reduced).copied();
        let others = Arranged::count(
            &self.sizes,
            &steps,
            others.filter(|&it| Some(it) != arranged.rows),
        );
        let mut extents = Extents::from_slice(bank);
        arranged
            .rows
            .into_iter()
            .for_each(|axis| extents[axis] = steps[axis]);
        let axes = arranged
            .rows
            .into_iter()
            .chain(arranged.columns().iter().copied());
        let price = |(chunk, count): (Chunk, usize)| {
            let [weights, moving] = Multiplicand::BOTH.map(|side| {
                let axes = match side {
                    Multiplicand::Stationary => arranged.rows.as_slice(),
                    Multiplicand::Moving => arranged.columns(),
                };
                let step = |axis: usize| {
                    let slide = arranged.nest.axes[axis].slide.map(usize::from);
                    let stride = slide.map_or(1, |n| arranged.product().slides[n].window.stride);
                    fetchings[side as usize].steps[axis].saturating_mul(stride as i32)
                };
                let innermost = axes.iter().rfind(|&&axis| chunk[axis].1 > 1);
                Stretch {
                    elements: axes.iter().map(|&axis| chunk[axis].1).product(),
                    element_bytes: arranged.fed_bytes(side, self.setting.chip),
                    step: innermost.map_or(1, |&axis| step(axis)),
                }
            });
            // An instruction walks three loops.
            let loops = arranged
                .columns()
                .iter()
                .map(|&axis| chunk[axis].1)
                .filter(|&it| it > 1);
            let parts: usize = loops.rev().skip(3).product();
            let moving = Stretch {
                elements: moving.elements / parts,
                ..moving
            };
            let mut busy = self.prices.multiplying(weights, moving, abreast);
            // The emulator gathers a strided operand first, so a tie goes to a dense one.
            busy.statements += f64::from(u8::from(weights.step.max(moving.step) > 1));
            busy * count * others * parts
        };
        self.shapes(&extents, axes, None)
            .into_iter()
            .map(price)
            .sum()
    }

    fn draining(&self, bank: &[usize], keeps_results: bool) -> Draining {
        let arranged = self.arranged;
        let nest = &arranged.nest;
        let mut draining = Draining::default();
        let mut routed: Vec<(&Access, bool, Place)> = Vec::new();
        for (n, (access, site)) in nest.accesses().zip(&self.setting.sites).enumerate() {
            let is_operand = Multiplicand::BOTH
                .iter()
                .any(|&it| std::ptr::eq(arranged.operand(it), access));
            if !is_operand {
                let place = self.result_place(access, site, keeps_results, &mut draining);
                routed.push((access, n < nest.stores.len(), place));
            }
        }
        let Epilogue {
            plain,
            functions,
            divisions,
        } = Epilogue::of(nest);
        let axes = arranged.stacked.iter().chain(arranged.columns()).copied();
        for (chunk, count) in self.shapes(bank, axes, arranged.rows) {
            let patch = arranged.result_patch(&chunk);
            let elements = patch.elements();
            let sums = Stretch::packed(elements, 4);
            let mut busy = self.prices.copy(sums, true, sums)
                + self.prices.computing(VectorKind::Serial, elements) * plain
                + self.prices.computing(VectorKind::Function, elements) * functions
                + self.prices.computing(VectorKind::Divide, elements) * divisions;
            for &(access, writes, place) in &routed {
                busy += self
                    .router(place)
                    .route(&patch.window(access), writes, Way::Cheapest)
                    .1;
            }
            draining.busy += busy * count;
        }
        draining
    }

    /// Where an access finds its buffer. For a result that is read later, adds what that place
    /// takes, and what its readers lose by it.
    fn result_place(
        &self,
        access: &Access,
        site: &Site,
        keeps: bool,
        draining: &mut Draining,
    ) -> Place {
        let Some(newcomer) = site.newcomer else {
            return site.place;
        };
        let layout = Layout::for_access(newcomer.bytes, access, self.arranged.result_rows());
        let Some(layout) =
            layout.filter(|it| keeps && it.footprint() <= newcomer.largest_footprint)
        else {
            let loading = self.prices.streaming(newcomer.bytes / PARTITIONS);
            draining.later += loading + 2.0 * self.prices.load_latency();
            return site.place;
        };
        draining.footprint += layout.footprint();
        let width = access.element.bytes();
        let elements = layout.block_bytes() / width;
        // With lanes, the partitions still hold the axis that is wanted.
        let rows = self.arranged.own(Multiplicand::Stationary).iter();
        let mut steps = rows.map(|&axis| access.at.strides[axis] * width as i64);
        let suits = match newcomer.wanted_step {
            Some(wanted) if newcomer.wanted_lanes > 1 => {
                wanted * newcomer.wanted_lanes as i64 == layout.inner
            }
            Some(wanted) => {
                wanted == layout.inner
                    || layout.rows > 1
                        && layout.inner % wanted.max(1) == 0
                        && steps.any(|it| it == wanted)
            }
            None => layout.outer == 1,
        };
        let mut reading = self
            .prices
            .computing(VectorKind::Serial, layout.footprint() / width);
        if !suits {
            let block = Stretch::packed(elements.min(PARTITIONS), width);
            let partitions = PARTITIONS.min(layout.rows as usize);
            let blocks = elements.div_ceil(PARTITIONS);
            reading += self.prices.transposing(block, partitions, blocks) * layout.blocks() * 2;
        }
        draining.later += UNHIDDEN * reading.in_turn();
        Place {
            layout: Some(layout),
            is_unsaved: true,
            ..site.place
        }
    }
}
