//! What a step costs one core, and what it costs to pass a buffer to the other.
//!
//! A step takes as long as the busiest of the Tensor Engine, the other engines and DMA. A temporary
//! that fits SBUF counts as staying there, unless it crosses between the cores.

use index_vec::index_vec;
use opentrn_backend::cost::Prices;
use opentrn_backend::ir::Chip;

use super::Cut;
use super::footprint::{Footprint, touches};
use super::halve::Use;
use super::propose::axes_of;
use crate::nest::{
    Affine, Axis, AxisKind, Buffer, Home, Nest, NestBufferId, NodeOp, PerAxis, PerBuffer, Program,
    ProgramStep, QUAD, RowWork, Rows,
};
use crate::ranking::{self, Search};

/// In nanoseconds.
pub type Time = f64;

/// Work that other work hides still counts for this share. So of two choices that take about as
/// long, the one with less work wins, which is also compiled and emulated sooner.
pub const HIDDEN_SHARE: f64 = 0.125;
/// The elements that one instruction takes of each partition, as the tiler cuts them.
const TILE_ELEMENTS: usize = 2048;
/// The Vector and Scalar Engine share the work.
const ENGINES: f64 = 2.0;
/// A large temporary is priced as going through HBM anyway. If it crosses, this share of that is
/// added, since fusion can no longer keep it on the chip. A guess.
const LOST_FUSION_SHARE: f64 = 0.25;

/// What it adds to deal an axis out in blocks, which leaves a matmul fewer schedules. A guess, which
/// settles ties.
const BLOCKS_SHARE: f64 = 0.02;

/// Whether each core's half of a buffer of so many bytes takes at most a third of its SBUF.
pub fn fits_on_chip(chip: &Chip, bytes: usize) -> bool {
    bytes <= chip.sbuf_bytes as usize * Chip::PARTITIONS * 2 / 3
}

pub struct Pricer<'a> {
    program: &'a Program,
    prices: Prices,
    /// Whether it is a mask, or another function of indices alone.
    from_indices: PerBuffer<bool>,
}

impl<'a> Pricer<'a> {
    pub fn new(program: &'a Program, chip: &'static Chip) -> Pricer<'a> {
        let mut writes: PerBuffer<usize> = index_vec![0; program.buffers.len()];
        for step in &program.steps {
            step.for_each_access(|access, is_write| writes[access.buffer] += usize::from(is_write));
        }
        let mut from_indices = index_vec![false; program.buffers.len()];
        for step in &program.steps {
            if let ProgramStep::Nest(nest) = step
                && nest.loads().all(|load| from_indices[load.buffer])
            {
                for buffer in nest.stores.iter().map(|store| store.to.buffer) {
                    from_indices[buffer] = writes[buffer] == 1;
                }
            }
        }
        Pricer {
            program,
            prices: Prices(chip),
            from_indices,
        }
    }

    /// Each core makes its own of such a buffer, since scheduling must see how it is made.
    pub fn is_from_indices(&self, buffer: NestBufferId) -> bool {
        self.from_indices[buffer]
    }

    /// The axes of a mask that a step applies. The blocks that it hides are skipped later, if
    /// it has several along two axes.
    pub fn masked_axes(&self, step: &ProgramStep) -> PerAxis<usize> {
        let ProgramStep::Nest(nest) = step else {
            return PerAxis::new();
        };
        let indices: Vec<&Affine> = (nest.nodes.iter())
            .filter_map(|node| match &node.op {
                NodeOp::Iota(at) => Some(at),
                NodeOp::Load(load) if self.from_indices[load.buffer] => Some(&load.at),
                _ => None,
            })
            .collect();
        let is_masked = |&axis: &usize| {
            nest.axes[axis].size > Chip::PARTITIONS
                && indices.iter().any(|at| at.strides[axis] != 0)
        };
        let axes: PerAxis<usize> = (0..nest.axes.len()).filter(is_masked).collect();
        let has_data = nest.loads().any(|load| !self.from_indices[load.buffer]);
        if has_data && axes.len() > 1 {
            axes
        } else {
            PerAxis::new()
        }
    }

    /// How much longer than its half's price a step takes under a cut. Of a mask's triangle, one core
    /// has more than half.
    pub fn unevenness(&self, step: &ProgramStep, cut: Cut) -> f64 {
        let axis = axes_of(step)[cut.axis];
        let share = cut.period as f64 / axis.size as f64;
        let is_matmul = matches!(step, ProgramStep::Nest(nest) if nest.product().is_some());
        match self.masked_axes(step).contains(&cut.axis) {
            // The cores must meet before the result is used, so the next pass cannot join this one.
            false if axis.is_reduced() && !is_matmul => 1.0 + LOST_FUSION_SHARE,
            true => 1.0 + 0.5 * share,
            false if share < 1.0 => 1.0 + BLOCKS_SHARE,
            false => 1.0,
        }
    }

    /// The step may name buffers that the program does not have yet.
    pub fn step(&self, step: &ProgramStep) -> Time {
        let is_in_hbm = |buffer: &&Buffer| {
            buffer.home != Home::Temporary || !fits_on_chip(self.prices.0, buffer.bytes)
        };
        let mut times = [0.0; 3];
        let [tensor, vector, transfers] = &mut times;
        match step {
            ProgramStep::Nest(nest) => {
                *tensor = self.matmuls(nest);
                *vector = self.arithmetic(nest);
            }
            ProgramStep::Rows(step) => *vector = self.rows(step),
            ProgramStep::Microscaled(step) => {
                // A quad takes as long as one value of bf16.
                let [batch, rows, columns] = step.sizes;
                *tensor = batch as Time
                    * self.prices.product([rows, columns, step.depth / QUAD], 2) as Time;
            }
            ProgramStep::Gather(indexed) | ProgramStep::Scatter(indexed) => {
                return self.runs(indexed.count, indexed.length * indexed.runs.element.bytes());
            }
            _ => return 0.0,
        }
        for touch in touches(step) {
            if let Some(buffer) = self.program.buffers.get(touch.buffer).filter(is_in_hbm) {
                *transfers += self.transfer(&touch.footprint, touch.writes, buffer.bytes);
            }
        }
        overlapped(&times)
    }

    /// From one core's store to the other's load of it.
    pub fn crossing(&self, read: &Use, buffer_bytes: usize) -> Time {
        let loads = read.cores.iter().flatten();
        let loads = loads.map(|footprint| self.transfer(footprint, false, buffer_bytes));
        let share = if fits_on_chip(self.prices.0, buffer_bytes) {
            1.0
        } else {
            LOST_FUSION_SHARE
        };
        self.meeting() + share * 2.0 * loads.fold(0.0, Time::max)
    }

    pub fn meeting(&self) -> Time {
        self.prices.meeting() as Time
    }

    fn transfer(&self, footprint: &Footprint, writes: bool, buffer_bytes: usize) -> Time {
        let (runs, bytes) = match writes {
            true => footprint.runs(buffer_bytes),
            false => footprint.loaded().runs(buffer_bytes),
        };
        self.runs(runs, bytes)
    }

    /// A few long runs are cut, so that all partitions take part.
    fn runs(&self, runs: usize, run_bytes: usize) -> Time {
        let pieces = (Chip::PARTITIONS / runs.max(1)).clamp(1, run_bytes.div_ceil(256).max(1));
        let partitions = (runs * pieces).clamp(1, Chip::PARTITIONS);
        let each = (runs * pieces).div_ceil(partitions);
        self.prices
            .dma(partitions, each, run_bytes.div_ceil(pieces)) as Time
    }

    /// With the better of its two operands stationary.
    fn matmuls(&self, nest: &Nest) -> Time {
        let Some((_, product)) = nest.product() else {
            return 0.0;
        };
        let extent = |kind| nest.extent(|axis| axis.kind == kind);
        let reduced = nest
            .axes
            .iter()
            .filter(|axis| axis.is_reduced() && axis.slide.is_none());
        let depth = reduced.map(|axis| axis.size).max().unwrap_or(1);
        let repeats = extent(AxisKind::Plain) * (extent(AxisKind::Reduced) / depth);
        let time = |stationary, moving| {
            let sizes = [extent(stationary), extent(moving), depth];
            self.prices.product(sizes, product.moving.element.bytes())
        };
        let best = time(AxisKind::Row, AxisKind::Column).min(time(AxisKind::Column, AxisKind::Row));
        repeats as Time * best as Time
    }

    fn rows(&self, step: &Rows) -> Time {
        let longest = step.operands().map(|&(_, length)| length).max();
        (match step.work {
            RowWork::Rounds | RowWork::Network => Search::of(step).best().1,
            // A scan or a look-up takes two cycles for each element.
            _ => ranking::tiles(step.rows) * ranking::sweep(2 * longest.unwrap_or(1)),
        }) as Time
    }

    fn arithmetic(&self, nest: &Nest) -> Time {
        let results = nest.extent(|axis: &Axis| !axis.is_reduced());
        let points = if nest.product().is_some() {
            results
        } else {
            nest.extent(|_| true)
        };
        let rows = if nest.revisits_reduced_axes() {
            results
        } else {
            points
        };
        let elements = points.div_ceil(rows.min(Chip::PARTITIONS));
        let tiles = elements.div_ceil(TILE_ELEMENTS);
        let instructions = nest
            .nodes
            .iter()
            .filter(|node| !node.operands.is_empty())
            .count();
        let each = self.prices.vector(elements.div_ceil(tiles)) as Time;
        (instructions.max(1) * tiles) as Time * each / ENGINES
    }
}

/// The time of pieces of work that go on at once.
pub fn overlapped(times: &[Time]) -> Time {
    let longest = times.iter().copied().fold(0.0, Time::max);
    longest + HIDDEN_SHARE * (times.iter().sum::<Time>() - longest)
}
