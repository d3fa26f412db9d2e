//! The schedules that a matmul could have.
//!
//! A schedule is an arrangement and a setting of each [`Knob`]. Any setting gives a schedule that
//! is right, and whose single statements fit SBUF. Most knobs are relative to those before them, so
//! that turning one alone still gives a sensible schedule.

use opentrn_backend::ir::Chip;

use super::arranged::{Arranged, owner};
use super::schedule::{Across, Arrangement, Extents, Feed, MatmulSchedule, Multiplicand};
use super::setting::Setting;
use crate::nest::{Access, Nest, PerAxis};
use crate::tile::patch::{PARTITIONS, largest_chunk};
use crate::tile::route::Way;
use crate::tile::squares;

const BANK_ELEMENTS: usize = Chip::PSUM_BANK_BYTES as usize / 4;
/// The partitions of the narrowest band of the array.
const BAND: usize = 32;

/// The most columns of a bank, and the least that it keeps of the result's innermost axis, where
/// that is not the operand's.
const WIDTHS: [(usize, usize); 5] = [(512, 1), (256, 1), (128, 1), (512, 32), (512, 128)];
/// The most products that a bank holds side by side.
const STACKS: [usize; 5] = [16, 1, 4, 64, BANK_ELEMENTS];
/// The banks of a block: along the stacked axes, and along the columns.
const BLOCKS: [[usize; 2]; 8] = [
    [2, 2],
    [4, 1],
    [1, 4],
    [2, 1],
    [1, 2],
    [1, 1],
    [4, 2],
    [2, 4],
];
/// The blocks that a cell spans along the operand's own axes. 0 is as little as can be.
const SPANS: [usize; 6] = [1, 0, 2, 4, 8, 16];
/// The bytes of each partition up to which a cell then takes in depth, taps and batch.
const CELL_BYTES: [usize; 6] = [8 << 10, 0, 2 << 10, 4 << 10, 16 << 10, 32 << 10];
const WAYS: [[Way; 2]; 5] = [
    [Way::Cheapest; 2],
    [Way::TransposingDma; 2],
    [Way::TensorEngine; 2],
    [Way::Plain; 2],
    [Way::TransposingDma, Way::TensorEngine],
];
/// The eighths of the room in SBUF that the held operand's panel may take.
const PANEL_EIGHTHS: [usize; 7] = [4, 1 << 20, 6, 3, 2, 1, 0];

#[derive(Clone, Copy, PartialEq)]
pub enum Knob {
    Bands,
    Way(Multiplicand),
    Held,
    Block,
    Stack,
    Span(Multiplicand),
    CellBytes(Multiplicand),
    Panel,
    Width,
    KeepsResults,
}

impl Knob {
    /// Those whose settings pay only once others have followed them.
    pub const LEADING: [Knob; 4] = [
        Knob::Way(Multiplicand::Stationary),
        Knob::Way(Multiplicand::Moving),
        Knob::Width,
        Knob::Held,
    ];

    /// In the order in which a search turns them: those that matter most come first.
    pub const ALL: [Knob; 13] = {
        use Multiplicand::*;
        [
            Knob::Bands,
            Knob::Way(Stationary),
            Knob::Way(Moving),
            Knob::Held,
            Knob::Block,
            Knob::Stack,
            Knob::Span(Stationary),
            Knob::Span(Moving),
            Knob::CellBytes(Stationary),
            Knob::CellBytes(Moving),
            Knob::Panel,
            Knob::Width,
            Knob::KeepsResults,
        ]
    };
}

/// For each knob, the number of its setting. All zeros is a fair start.
#[derive(Clone, Copy, Default)]
pub struct Choices {
    bands: usize,
    ways: [usize; 2],
    held: usize,
    block: usize,
    stack: usize,
    spans: [usize; 2],
    cell_bytes: [usize; 2],
    panel: usize,
    width: usize,
    keeps_results: usize,
}

impl Choices {
    /// A knob's setting, and how many it has.
    pub fn knob(&mut self, knob: Knob) -> (&mut usize, usize) {
        match knob {
            Knob::Bands => (&mut self.bands, 2),
            Knob::Way(side) => (&mut self.ways[side as usize], WAYS.len()),
            Knob::Held => (&mut self.held, 2),
            Knob::Block => (&mut self.block, BLOCKS.len()),
            Knob::Stack => (&mut self.stack, STACKS.len()),
            Knob::Span(side) => (&mut self.spans[side as usize], SPANS.len()),
            Knob::CellBytes(side) => (&mut self.cell_bytes[side as usize], CELL_BYTES.len()),
            Knob::Panel => (&mut self.panel, PANEL_EIGHTHS.len()),
            Knob::Width => (&mut self.width, WIDTHS.len()),
            Knob::KeepsResults => (&mut self.keeps_results, 2),
        }
    }
}

pub fn arrangements(nest: &Nest, setting: &Setting) -> Vec<Arrangement> {
    let (_, product) = nest.product().expect("the nest has a product");
    let size = |axis: usize| nest.axes[axis].size;
    // The longest axis, and another that would fill a band of the array.
    let longest = |test: &dyn Fn(usize) -> bool| {
        let axes = (0..nest.axes.len()).filter(|&axis| nest.axes[axis].slide.is_none());
        let mut axes: PerAxis<usize> = axes.filter(|&axis| test(axis)).collect();
        axes.sort_by_key(|&axis| size(axis));
        let first = axes.pop();
        first
            .into_iter()
            .chain(axes.pop().filter(|&axis| size(axis) >= BAND))
    };
    // The lanes in which these accesses' buffers lie in SBUF.
    let resident = |axis: usize, test: &dyn Fn(&Access) -> bool| {
        let sites = nest
            .accesses()
            .zip(&setting.sites)
            .filter(|(access, _)| test(access));
        let lanes = sites.filter_map(|(access, site)| {
            let step = access.at.strides[axis] * access.element.bytes() as i64;
            let inner = site.place.layout?.inner;
            (step > 0 && inner % step == 0).then(|| (inner / step) as usize)
        });
        lanes.collect::<PerAxis<_>>()
    };
    let in_lanes = |axis: usize, mut lanes: PerAxis<usize>| {
        let fills = |lanes: usize| lanes == 1 || size(axis) / lanes >= BAND;
        lanes.push(1);
        lanes.retain(|lanes| *lanes > 0 && size(axis).is_multiple_of(*lanes) && fills(*lanes));
        lanes.sort_unstable();
        lanes.dedup();
        lanes
            .into_iter()
            .map(move |lanes| Some(Across { axis, lanes }))
    };
    // Each partition takes one run of the axis, and nearly all of them have one.
    let spread = |axis: usize| {
        let mut counts = (PARTITIONS * 3 / 4..=PARTITIONS).rev();
        counts
            .find(|&count| size(axis).is_multiple_of(count))
            .map(|count| size(axis) / count)
    };
    let or_none = |all: Vec<Option<Across>>| if all.is_empty() { vec![None] } else { all };

    let depths = longest(&|axis| nest.axes[axis].is_reduced()).flat_map(|axis| {
        let mut lanes = resident(axis, &|access| nest.sweeps(&access.at));
        lanes.extend(spread(axis));
        // Neighbours that make a word together are transposed as one.
        let operands = [&product.stationary, &product.moving].into_iter();
        let contiguous = operands.filter(|it| it.at.strides[axis] == 1);
        for bytes in contiguous.map(|it| it.element.bytes()) {
            lanes.push(4 / bytes);
            lanes.extend(squares::lanes(setting.chip, size(axis), bytes));
        }
        in_lanes(axis, lanes)
    });
    let depths = or_none(depths.collect());

    let mut all = Vec::new();
    let sides = if product.slides.is_empty() { 2 } else { 1 };
    for side in Multiplicand::BOTH.into_iter().take(sides) {
        let is_of = |axis: usize, side| owner(nest, product, axis) == Some(side);
        let columns = (0..nest.axes.len()).filter(|&axis| is_of(axis, side.other()));
        let has_few_columns = columns.map(size).product::<usize>() <= BAND;
        let rows = longest(&|axis| is_of(axis, side)).flat_map(|axis| {
            let mut lanes = resident(axis, &|access| !nest.sweeps(&access.at));
            lanes.extend(
                nest.accesses()
                    .zip(&setting.sites)
                    .filter_map(|(to, site)| {
                        let step = to.at.strides[axis] * to.element.bytes() as i64;
                        let newcomer = site.newcomer.filter(|it| it.wanted_step == Some(step))?;
                        Some(newcomer.wanted_lanes)
                    }),
            );
            // With few columns, only lanes give the result long runs.
            if has_few_columns {
                lanes.push(1 << size(axis).trailing_zeros().min(4));
                lanes.extend(spread(axis).filter(|&lanes| lanes <= BANK_ELEMENTS / 8));
            }
            in_lanes(axis, lanes)
        });
        for rows in or_none(rows.collect()) {
            all.extend(depths.iter().map(|&depth| Arrangement {
                is_swapped: side == Multiplicand::Moving,
                depth,
                rows,
            }));
        }
    }
    all
}

#[derive(Clone, Copy)]
pub struct Proposer<'a> {
    pub arranged: &'a Arranged,
    pub arrangement: Arrangement,
    pub setting: &'a Setting,
}

impl Proposer<'_> {
    /// Where a search should begin. An operand whose depth is contiguous wants long cells and so
    /// narrow ones, and bands want wide blocks, which no single knob leads to.
    pub fn starts(&self) -> impl Iterator<Item = Choices> + use<> {
        let spans = Multiplicand::BOTH.map(|side| {
            let strides = &self.arranged.operand(side).at.strides;
            let has_runs = self.arranged.reduced.iter().any(|&axis| strides[axis] == 1);
            usize::from(has_runs && self.arranged.product().slides.is_empty())
        });
        let plain = Choices {
            spans,
            ..Choices::default()
        };
        let banded = Choices { bands: 1, ..plain };
        let columns = self
            .arranged
            .columns()
            .iter()
            .map(|&axis| self.arranged.size(axis));
        let gains = self.most_bands() > 1 && columns.product::<usize>() > BANK_ELEMENTS;
        [plain].into_iter().chain(gains.then_some(banded))
    }

    fn most_bands(&self) -> usize {
        let rows = self
            .arranged
            .rows
            .map_or(1, |axis| self.arranged.size(axis));
        (PARTITIONS / rows.next_power_of_two().max(BAND)).max(1)
    }

    pub fn schedule(&self, choices: &Choices) -> MatmulSchedule {
        let arranged = self.arranged;
        let sizes = arranged.sizes();
        let bank = self.bank(WIDTHS[choices.width], STACKS[choices.stack]);
        let bands = [1, self.most_bands()][choices.bands];
        let block = self.block(&bank, BLOCKS[choices.block], bands);
        let feeds = Multiplicand::BOTH.map(|side| {
            let n = side as usize;
            let bytes = CELL_BYTES[choices.cell_bytes[n]];
            Feed {
                cell: self.cell(side, [&bank, &block], SPANS[choices.spans[n]], bytes),
                ways: WAYS[choices.ways[n]],
            }
        });

        let [stationary, moving] = Multiplicand::BOTH.map(|side| self.bytes(side, &sizes));
        let smaller = Multiplicand::BOTH[usize::from(moving < stationary)];
        let held = [smaller, smaller.other()][choices.held];
        let mut strip = block.clone();
        for side in Multiplicand::BOTH {
            for &axis in arranged.batch.iter().chain(arranged.own(side)) {
                strip[axis] = strip[axis].max(feeds[side as usize].cell[axis]);
            }
        }
        let most = self.setting.room / 8 * PANEL_EIGHTHS[choices.panel];
        self.fill(&mut strip, arranged.own(held), |it| {
            self.bytes(held, it) <= most
        });
        let mut panel = strip.clone();
        for &axis in arranged.own(held.other()) {
            panel[axis] = sizes[axis];
        }
        MatmulSchedule {
            arrangement: self.arrangement,
            feeds,
            held,
            panel,
            strip,
            block,
            bank,
            bands,
            keeps_results: choices.keeps_results == 0,
        }
    }

    /// What an operand's part of a box takes of each partition.
    fn bytes(&self, side: Multiplicand, extents: &[usize]) -> usize {
        let elements = self.arranged.cell_elements(side, extents);
        elements.saturating_mul(self.arranged.fed_bytes(side, self.setting.chip))
    }

    /// A statement names up to four tiles, which must all fit.
    fn largest_cell(&self) -> usize {
        self.setting.chip.sbuf_bytes as usize / 6
    }

    /// Doubles the innermost of `axes` that is not whole, for as long as the result `fits`.
    fn double(
        &self,
        extents: &mut Extents,
        axes: &[usize],
        mut fits: impl FnMut(&[usize]) -> bool,
    ) {
        for &axis in axes.iter().rev() {
            while extents[axis] < self.arranged.size(axis) {
                let before = extents[axis];
                extents[axis] = self.arranged.size(axis).min(2 * before);
                if !fits(extents) {
                    extents[axis] = before;
                    return;
                }
            }
        }
    }

    /// Makes the extents on `axes` the largest multiples of what they are that `fit`: whole in the
    /// inner ones, and cut evenly in one.
    fn fill(&self, extents: &mut Extents, axes: &[usize], fits: impl Fn(&[usize]) -> bool) {
        let size = |axis: usize| self.arranged.size(axis);
        let counts: PerAxis<_> = axes
            .iter()
            .map(|&it| size(it).div_ceil(extents[it]))
            .collect();
        let times = |counts: &[usize]| {
            let mut larger = extents.clone();
            for (&axis, count) in axes.iter().zip(counts) {
                larger[axis] = size(axis).min(extents[axis] * count);
            }
            larger
        };
        *extents = times(&largest_chunk(&counts, |counts| fits(&times(counts))));
    }

    fn bank(&self, (width, run): (usize, usize), stack: usize) -> Extents {
        let arranged = self.arranged;
        let columns = arranged.columns();
        let steps = arranged.steps();
        let volume = |extents: &[usize]| columns.iter().map(|&it| extents[it]).product::<usize>();
        let fits = |extents: &[usize]| {
            volume(extents) <= width
                && self.bytes(Multiplicand::Moving, extents) <= self.largest_cell() / 2
        };
        let mut bank = steps.clone();
        // Pieces of 128 stay in line with the partitions of what is transposed, or resident.
        let innermost = columns.last().map(|&axis| (axis, PARTITIONS));
        let stores = &arranged.nest.stores;
        let in_runs = |&&axis: &&usize| stores.iter().any(|it| it.to.at.strides[axis] == 1);
        let stored = columns.iter().find(in_runs).map(|&axis| (axis, run));
        for (axis, least) in stored.filter(|_| run > 1).into_iter().chain(innermost) {
            let before = bank[axis];
            bank[axis] = before.max(least.min(arranged.size(axis)));
            if !fits(&bank) {
                bank[axis] = before;
            }
        }
        self.fill(&mut bank, columns, fits);

        let most = stack.min(BANK_ELEMENTS / volume(&bank));
        let stacked = &arranged.stacked;
        let products = |it: &[usize]| Arranged::count(it, &steps, stacked.iter().copied());
        self.double(&mut bank, stacked, |it| products(it) <= most);
        bank
    }

    fn block(&self, bank: &Extents, [stacks, columns]: [usize; 2], bands: usize) -> Extents {
        let arranged = self.arranged;
        // A transpose needs a bank too. Only a plain sum can leave PSUM half-way to make room.
        let is_plain = arranged.product().slides.is_empty()
            && arranged
                .stacked
                .iter()
                .all(|&axis| bank[axis] == arranged.step(axis));
        let most = (stacks * columns)
            .max(bands)
            .min(if is_plain { 8 } else { 4 });
        let banks = |extents: &[usize]| Arranged::count(extents, bank, 0..bank.len());
        let mut block = bank.clone();
        let columns = columns.max(bands).min(most);
        self.double(&mut block, arranged.columns(), |it| banks(it) <= columns);
        self.double(&mut block, &arranged.stacked, |it| banks(it) <= most);
        for &axis in &arranged.reduced {
            block[axis] = arranged.size(axis);
        }
        block
    }

    fn cell(
        &self,
        side: Multiplicand,
        [bank, block]: [&Extents; 2],
        span: usize,
        bytes: usize,
    ) -> Extents {
        let arranged = self.arranged;
        let own = arranged.own(side);
        let mut cell = arranged.steps();
        if side == Multiplicand::Moving {
            own.iter().for_each(|&axis| cell[axis] = bank[axis]);
        }
        let fits = |extents: &[usize]| self.bytes(side, extents) <= self.largest_cell();
        if span > 0 {
            for &axis in own.iter().rev() {
                self.double(&mut cell, &[axis], |it| it[axis] <= block[axis] && fits(it));
            }
            let blocks = |it: &[usize]| Arranged::count(it, block, own.iter().copied());
            self.double(&mut cell, own, |it| blocks(it) <= span && fits(it));
        }
        let most = bytes.min(self.largest_cell());
        let fits = |extents: &[usize]| self.bytes(side, extents) <= most;
        if arranged.product().slides.is_empty() {
            self.double(&mut cell, &arranged.reduced, fits);
        } else {
            self.fill(&mut cell, &arranged.reduced, fits);
        }
        let is_whole = |&axis: &usize| cell[axis] == arranged.size(axis);
        if own.iter().chain(&arranged.reduced).all(is_whole) {
            self.double(&mut cell, &arranged.batch, fits);
        }
        cell
    }
}
