//! A piece of work on memory, as plain data: what it touches, what it costs, and doing a part of
//! it.

use std::cell::Cell;
use std::ops::Range;

use opentrn_num::{Element, Noise};
use opentrn_tensors::poison::POISON;
use smallvec::{SmallVec, smallvec};

use super::chain::Chain;
use super::footprint::{Footprint, RowSet, Touch, Use, row_ranges};
use super::matrix::Matrix;
use super::products::Products;
use crate::Program;
use crate::execute::{Job, Scratch};
use crate::host::Share;
use crate::memory::{Cursor, Narrowing, OnChip, Region, Space, View};
use crate::operation::{
    AcrossRows, AlongRows, Computation, Compute, Exchange, Operand, Side, Transfer, TransferKind,
    state,
};
use crate::program::TableId;
use crate::variables::{REGIONS_PER_CORE, Span};

/// A part of less work than this saves less than it costs to meet another thread.
const LEAST_PART_CYCLES: usize = 6_000;
/// About 20 times what it takes to start a part of the longest chain.
const CHAIN_PART_CYCLES: usize = 500_000;
/// One thread copies about 20 GB a second from beyond its own cache.
pub(super) const COPIED_BYTES_PER_CYCLE: usize = 8;
/// What each run of a copy costs beyond its bytes.
const RUN_CYCLES: usize = 8;
/// A converting transfer goes through its bytes three or four times.
const CONVERTING_PASSES: usize = 3;

pub(super) type Touches = SmallVec<[Touch; 6]>;

/// The memories of a run, as every thread sees them.
pub(super) struct Site<'run> {
    pub program: &'run Program,
    pub regions: Vec<Cell<Region<'run>>>,
    pub cores: usize,
    pub narrowing: Narrowing,
}

impl<'run> Site<'run> {
    #[inline]
    pub fn region(&self, number: usize) -> Region<'run> {
        self.regions[number].get()
    }

    /// `None` in HBM.
    #[inline]
    pub fn space(&self, region: usize) -> Option<Space> {
        let space = Space::ALL.get(region % REGIONS_PER_CORE);
        space.copied().filter(|_| self.is_of_a_core(region))
    }

    /// Whether it is on the chip, or a core's scratch area.
    #[inline]
    pub fn is_of_a_core(&self, region: usize) -> bool {
        region < self.cores * REGIONS_PER_CORE
    }

    /// The logarithm of the bytes by which lists of a region's footprints are cut: a bank of PSUM
    /// on the chip, and about a large tile in HBM.
    #[inline]
    pub fn stretch_shift(&self, region: usize) -> u32 {
        if self.space(region).is_some() { 11 } else { 20 }
    }

    #[inline]
    pub fn may_change(&self, footprint: &Footprint) -> bool {
        self.region(footprint.region).is_writable()
    }

    pub fn footprint(&self, span: &Span) -> Footprint {
        Footprint::of_span(span, self.space(span.region))
    }

    pub fn on_chip(&self, core: usize) -> OnChip<'run> {
        OnChip {
            regions: std::array::from_fn(|space| self.region(core * REGIONS_PER_CORE + space)),
            simd: self.narrowing.simd,
            noise: None,
            saturates_fp8: self.narrowing.saturates_fp8,
        }
    }
}

/// One of some equal parts.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub index: usize,
    pub count: usize,
}

impl Part {
    pub const WHOLE: Part = Part { index: 0, count: 1 };

    /// It starts at a multiple of `unit`, and may be empty.
    pub fn of(self, total: usize, unit: usize) -> Range<usize> {
        let border = |n: usize| (total.div_ceil(unit) * n / self.count * unit).min(total);
        border(self.index)..border(self.index + 1)
    }
}

#[derive(Clone)]
#[allow(
    clippy::large_enum_variant,
    reason = "work that is done at once must not allocate"
)]
pub(crate) enum Work {
    Compute(Computing),
    Transfer(Transfer),
    Runs(Box<Runs>),
    Products(Products),
    Chain(Chain),
    /// `rows` rows of `width` bytes. Those of `to` are contiguous, and apart from all others.
    Block {
        from: Matrix,
        to: Matrix,
        rows: usize,
        width: usize,
    },
    /// From registers, or from an instruction. The span says how many of the bytes count.
    Bytes {
        to: Span,
        bytes: [u8; Exchange::MAX_BYTES],
    },
    Poison {
        region: usize,
        rows: RowSet,
        bytes: Range<usize>,
    },
}

/// A computation, with what its core held as it was issued.
#[derive(Clone, Copy)]
pub(crate) struct Computing {
    pub core: usize,
    pub compute: Compute,
    pub noise: Option<Noise>,
    pub table: Option<TableId>,
    pub selectors: [u8; 32],
}

/// An indirect transfer whose indices have been read.
#[derive(Clone)]
pub(crate) struct Runs {
    /// Of one run. Its last source is the one that moves; an earlier one is the destination.
    pub transfer: Transfer,
    /// For each run, where it is read and where it is written.
    pub starts: Vec<[usize; 2]>,
    /// All runs of a side that has no indices, skipped or not. The other sides are in HBM.
    pub sides: [Option<Span>; 2],
    pub skips_some: bool,
}

impl Computing {
    pub fn job<'run>(&self, chip: OnChip<'run>, program: &'run Program) -> Job<'run> {
        Job::Compute {
            compute: self.compute,
            chip: OnChip {
                noise: self.noise,
                ..chip
            },
            table: self.table.map(|id| program.table(id)),
            selectors: self.selectors,
        }
    }

    /// What it keeps in the engines' state, beside its operands.
    pub(super) fn state_touch(&self) -> Option<Touch> {
        let (offset, words) = match self.compute.computation {
            Computation::Activate {
                reset, accumulate, ..
            } if reset || accumulate => (state::ACCUMULATOR, 1),
            Computation::Along(AlongRows::Random { state } | AlongRows::Dropout { state, .. }) => {
                (state, 6)
            }
            Computation::Along(along) if along.writes_accumulator() => {
                (state::VECTOR_ACCUMULATOR, 1)
            }
            _ => return None,
        };
        let region = self.core * REGIONS_PER_CORE + Space::State as usize;
        let bytes = offset as usize..offset as usize + 4 * words;
        Some((Footprint::solid(region, RowSet::MAX, bytes), Use::Update))
    }

    pub(super) fn input(&self, view: &View) -> Touch {
        let rows = self.compute.input_rows();
        (Footprint::of_view(self.core, view, rows), Use::Read)
    }

    pub(super) fn result(&self) -> Touch {
        let compute = &self.compute;
        let (rows, keeps) = match compute.computation {
            Computation::Across(across) => match across {
                AcrossRows::LaneReduceFloats { .. } | AcrossRows::LaneReduceIntegers(_) => {
                    (1, false)
                }
                AcrossRows::Transpose { masked } => (compute.partitions, masked),
                AcrossRows::Shuffle | AcrossRows::Nonzero => (compute.partitions, true),
                AcrossRows::LocalGather { .. } => (compute.partitions, false),
            },
            Computation::Matmul(product) | Computation::MatmulMx(product) => {
                (compute.partitions, product.adds)
            }
            Computation::Select { .. } | Computation::Gather { keep_on_miss: true } => {
                (compute.partitions, true)
            }
            _ => (compute.partitions, false),
        };
        let usage = if keeps { Use::Update } else { Use::Overwrite };
        (Footprint::of_view(self.core, &compute.dst, rows), usage)
    }

    fn touches(&self) -> Touches {
        let mut touches = Touches::new();
        for view in self.compute.inputs.iter().filter_map(Operand::view) {
            touches.push(self.input(view));
        }
        touches.extend(self.state_touch());
        touches.push(self.result());
        touches
    }
}

impl Runs {
    fn moved(&self) -> [&Side; 2] {
        let Transfer { sources, dst, .. } = &self.transfer;
        [&sources[sources.len() - 1], dst]
    }

    fn touches(&self, site: &Site) -> Touches {
        let [from, to] = [0, 1].map(|side| match &self.sides[side] {
            Some(all) => site.footprint(all),
            None => {
                let Span { region, stream, .. } = self.moved()[side].span;
                let starts = self.starts.iter().map(|starts| starts[side]);
                let first = starts.clone().min().unwrap_or(0);
                let last = starts.max().unwrap_or(0);
                let hull = Footprint::solid(region, 1, first..last + stream.run);
                if first == last { hull } else { hull.inexact() }
            }
        });
        let keeps = self.skips_some || self.transfer.sources.len() > 1;
        let usage = if keeps { Use::Update } else { Use::Overwrite };
        smallvec![(from, Use::Read), (to, usage)]
    }

    fn run(&self, site: &Site, scratch: &mut Scratch) {
        let [from, to] = self.moved().map(|side| site.region(side.span.region));
        let mut transfer = self.transfer.clone();
        let run = self.moved()[0].span.stream.run;
        for (n, &[read, written]) in self.starts.iter().enumerate() {
            if let Some(&[later, _]) = self.starts.get(n + Region::RUNS_AHEAD) {
                from.prefetch(later, run.min(Region::PREFETCHED_BYTES));
            }
            if matches!(transfer.kind, TransferKind::Copy) {
                from.copy_runs((read, 0), to, (written, 0), 1, run);
                continue;
            }
            transfer.dst.span.stream.start = written;
            for (source, start) in transfer.sources.iter_mut().rev().zip([read, written]) {
                source.span.stream.start = start;
            }
            transfer.run(|number| site.region(number), site.narrowing, scratch);
        }
    }
}

impl Transfer {
    fn cycles(&self) -> usize {
        let streams = self.sources.iter().chain([&self.dst]);
        let runs = streams.map(|side| side.span.stream.runs()).max();
        let passes = match self.kind {
            TransferKind::Copy => 1,
            _ => CONVERTING_PASSES,
        };
        passes * self.dst.span.stream.bytes() / COPIED_BYTES_PER_CYCLE
            + RUN_CYCLES * runs.unwrap_or(0)
    }
}

impl Work {
    /// The reads come first.
    pub(super) fn touches(&self, site: &Site) -> Touches {
        match self {
            Work::Compute(computing) => computing.touches(),
            Work::Transfer(Transfer { sources, dst, .. }) => {
                let reads = sources.iter().map(|side| (side, Use::Read));
                let sides = reads.chain([(dst, Use::Overwrite)]);
                sides
                    .map(|(side, usage)| (site.footprint(&side.span), usage))
                    .collect()
            }
            Work::Runs(runs) => runs.touches(site),
            Work::Products(_) | Work::Chain(_) => unreachable!("they were listed as it was made"),
            Work::Bytes { to, .. } => smallvec![(site.footprint(to), Use::Overwrite)],
            &Work::Block {
                from,
                to,
                rows,
                width,
            } => smallvec![
                (from.footprint(rows, width), Use::Read),
                (site.footprint(&to.span(rows, width)), Use::Overwrite)
            ],
            Work::Poison {
                region,
                rows,
                bytes,
            } => smallvec![(
                Footprint::solid(*region, *rows, bytes.clone()),
                Use::Overwrite
            )],
        }
    }

    /// For a transfer: spans that have all that it writes.
    pub(super) fn written(&self) -> impl Iterator<Item = Span> {
        let (first, starts) = match self {
            Work::Transfer(transfer) => (&transfer.dst.span, None),
            Work::Runs(runs) => match &runs.sides[1] {
                Some(all) => (all, None),
                None => (&runs.transfer.dst.span, Some(&runs.starts)),
            },
            _ => unreachable!("it is a transfer"),
        };
        (0..starts.map_or(1, Vec::len)).map(move |n| {
            let mut span = *first;
            span.stream.start = starts.map_or(span.stream.start, |starts| starts[n][1]);
            span
        })
    }

    /// A rough cost on the host.
    pub(super) fn cycles(&self) -> usize {
        match self {
            Work::Compute(computing) => computing.compute.cycles(),
            Work::Transfer(transfer) => transfer.cycles(),
            Work::Runs(runs) => runs.starts.len() * (runs.transfer.cycles() + RUN_CYCLES),
            Work::Products(products) => products.cycles,
            Work::Chain(chain) => chain.cycles(),
            Work::Bytes { to, .. } => RUN_CYCLES * to.stream.runs(),
            Work::Block { rows, width, .. } => rows * (width / COPIED_BYTES_PER_CYCLE + RUN_CYCLES),
            Work::Poison { rows, bytes, .. } => {
                rows.count_ones() as usize * (bytes.len() / COPIED_BYTES_PER_CYCLE + RUN_CYCLES)
            }
        }
    }

    /// Of the host's memory.
    pub(super) fn bytes_held(&self) -> usize {
        let elsewhere = match self {
            Work::Transfer(Transfer { sources, .. }) if sources.spilled() => {
                size_of_val(&sources[..])
            }
            Work::Runs(runs) => size_of::<Runs>() + size_of_val(&runs.starts[..]),
            Work::Products(products) => products.bytes_held(),
            Work::Chain(chain) => chain.bytes_held(),
            _ => 0,
        };
        size_of::<Work>() + elsewhere
    }

    /// As the reference's threads would share it.
    fn job<'run>(&self, site: &Site<'run>) -> Option<Job<'run>> {
        match self {
            Work::Compute(computing) => {
                Some(computing.job(site.on_chip(computing.core), site.program))
            }
            Work::Transfer(transfer) => transfer.job(|number| site.region(number)),
            _ => None,
        }
    }

    /// A chain can last milliseconds and loses nothing by being cut, so it has parts for the
    /// threads that become idle meanwhile.
    pub(super) fn least_parts(&self) -> usize {
        match self {
            Work::Chain(chain) => chain.cycles() / CHAIN_PART_CYCLES,
            _ => 1,
        }
    }

    /// Into how many parts to cut it, of which none touches a byte that another writes.
    pub(super) fn parts(&self, site: &Site, most: usize, at_any_cost: bool) -> usize {
        let worth = match at_any_cost {
            true => most,
            false => most.min(self.cycles() / LEAST_PART_CYCLES),
        };
        let can_be_cut = || match self {
            Work::Products(_) | Work::Chain(_) | Work::Block { .. } | Work::Poison { .. } => true,
            _ => self.job(site).is_some_and(|job| job.has_separate_shares()),
        };
        if worth > 1 && can_be_cut() { worth } else { 1 }
    }

    pub(super) fn run(&self, site: &Site, part: Part, scratch: &mut Scratch) {
        if let Some(job) = self.job(site) {
            return job.run(Share::nth(part.index, part.count), scratch);
        }
        match self {
            Work::Compute(_) => unreachable!("it has a job"),
            Work::Transfer(transfer) => {
                transfer.run(|number| site.region(number), site.narrowing, scratch)
            }
            Work::Runs(runs) => runs.run(site, scratch),
            Work::Products(products) => products.run(site, part, scratch),
            Work::Chain(chain) => chain.run(site, part, scratch),
            Work::Bytes { to, bytes } => {
                Cursor::new(site.region(to.region), to.stream).write(&bytes[..to.stream.bytes()])
            }
            &Work::Block {
                from,
                to,
                rows,
                width,
            } => copy_block(site, [from, to], part.of(rows, 16), width),
            Work::Poison {
                region,
                rows,
                bytes,
            } => {
                let stride = site.space(*region).map_or(0, Space::stride);
                let own = part.of(bytes.len(), 64);
                for row in row_ranges(*rows).flatten() {
                    let start = row * stride + bytes.start + own.start;
                    site.region(*region)
                        .write(start, own.len(), |bytes| bytes.fill(POISON));
                }
            }
        }
    }
}

fn copy_block(site: &Site, sides: [Matrix; 2], rows: Range<usize>, width: usize) {
    if rows.is_empty() {
        return;
    }
    let [source, target] = sides.map(|matrix| site.region(matrix.region));
    let [from, to] = sides.map(|matrix| matrix.start + rows.start * matrix.row_step);
    let Matrix {
        row_step,
        size,
        step,
        ..
    } = sides[0];
    let pitch = sides[1].row_step;
    if sides[0].has_contiguous_rows() {
        let to = (to, pitch as isize);
        source.copy_runs((from, row_step as isize), target, to, rows.len(), width);
    } else {
        let element = [Element::U8, Element::U16, Element::U32][size.ilog2() as usize];
        let columns = width / size;
        site.narrowing.simd.transpose(
            source.grid(from, step, [columns, rows.len()], element),
            target.grid(to, pitch, [rows.len(), columns], element),
        );
    }
}
