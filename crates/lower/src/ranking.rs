//! The two ways to find the largest keys of each row, and what each costs.
//!
//! - **Rounds.** The Vector Engine takes eight keys from a partition in three passes over it. That
//!   suits few keys, or many rows, since a row has to lie in one partition.
//! - **A bitonic network.** Its stages are element-wise, so one row can fill all partitions. Each
//!   [`Pass`] brings elements that are to meet into the same partition, by way of HBM.
//!
//! Legalisation and the builder serve every chip, so they choose by trn2's prices.

use opentrn_backend::cost::{Nanoseconds, Prices};
use opentrn_backend::ir::Chip;
use opentrn_hlo::ElementType;
use opentrn_isa::Generation;

use crate::nest::{RowWork, Rows};

/// The keys that one round finds.
pub const ROUND: usize = 8;
/// The longest row that is held whole in a partition. Rounds keep five tiles of it, which is then a
/// little over a third of SBUF.
pub const LONGEST_ROW: usize = 4096;
/// The longest row of a network: a position shares the 24 bits of an f32 with three of its key.
pub const LONGEST_NETWORK: usize = 1 << 21;
/// A stage of a network keeps six tiles of up to so many elements.
pub const LONGEST_SEGMENT: usize = 2048;
/// Below this, the overhead of a stage's instructions is more than its work.
const SHORTEST_SEGMENT: usize = 256;
/// A pass gathers at most 2^5 runs into a segment, so that none is shorter than HBM's burst.
const MOST_GATHERED_BITS: u32 = 5;

/// In percent. A network does some twenty times the work of rounds, on more partitions, and has to
/// be emulated. So it is taken only where it is clearly quicker.
const NETWORK_HANDICAP: Nanoseconds = 130;

/// From the start of a store until a load has brought its data back: the sum of their latencies in
/// the cost table.
pub const TRIP_THROUGH_HBM: Nanoseconds = 4000;
/// From the end of an instruction to the start of one that needs its result, by the same table.
const DEPENDENCE: Nanoseconds = 130;

/// An instruction over so many elements of each partition, for which the next one waits.
pub fn sweep(elements: usize) -> Nanoseconds {
    Prices(Chip::of(Generation::Trn2)).vector(elements) + DEPENDENCE
}

/// The tiles that so many rows take.
pub fn tiles(rows: usize) -> Nanoseconds {
    rows.div_ceil(Chip::PARTITIONS) as Nanoseconds
}

#[derive(Clone, Copy, Debug)]
pub struct Search {
    pub rows: usize,
    pub length: usize,
    pub kept: usize,
    /// Whether the keys have more bits than f32 holds.
    pub is_wide: bool,
    pub has_positions: bool,
}

/// Each compares the elements of a segment in pairs, and puts the larger first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Pairs elements so far apart.
    Apart(usize),
    /// Pairs the opposite ends of two sorted runs of this length.
    Mirrored(usize),
    /// The same, and keeps only the larger.
    Halving(usize),
}

/// One visit of all keys to SBUF. Keys that are to be sorted upwards are held turned over, as their
/// complements, so that every stage sorts downwards.
#[derive(Clone, Debug, Default)]
pub struct Pass {
    /// The length of a row before the pass, and of the segments that it is cut into.
    pub length: usize,
    pub segment: usize,
    /// If a segment is not contiguous: the runs that it has, and the elements from one to the next.
    pub gathered: Option<(usize, usize)>,
    pub stages: Vec<Stage>,
    /// Before the stages and after them, a segment is turned over once for each of these bits that
    /// is set in its number.
    pub turns: [Vec<u32>; 2],
}

impl Pass {
    /// The elements that are left of a segment.
    pub fn kept(&self) -> usize {
        let halves = |stage: &&Stage| matches!(stage, Stage::Halving(_));
        self.segment >> self.stages.iter().filter(halves).count()
    }
}

/// The stages that sort a bitonic run of `length` units of `unit` elements.
fn merging(length: usize, unit: usize) -> impl Iterator<Item = Stage> {
    let bits = (0..length.ilog2()).rev();
    bits.map(move |bit| Stage::Apart(unit << bit))
}

fn sorting(length: usize) -> impl Iterator<Item = Stage> {
    let runs = (0..length.ilog2()).map(|bit| 1 << bit);
    runs.flat_map(|run| [Stage::Mirrored(run)].into_iter().chain(merging(run, 1)))
}

impl Search {
    pub fn of(step: &Rows) -> Search {
        let (input, length) = &step.inputs[0];
        Search {
            rows: step.rows,
            length: *length,
            kept: step.outputs[0].1,
            is_wide: input.element == ElementType::S32,
            has_positions: step.outputs.len() > 1,
        }
    }

    pub fn best(self) -> (RowWork, Nanoseconds) {
        let network = (RowWork::Network, self.price_of_network());
        let rounds =
            (self.length <= LONGEST_ROW).then(|| (RowWork::Rounds, self.price_of_rounds()));
        rounds
            .filter(|rounds| rounds.1 <= network.1)
            .unwrap_or(network)
    }

    /// With the lengths that `work` takes.
    pub fn padded(self, work: RowWork) -> Search {
        let (length, kept) = if work == RowWork::Rounds {
            let kept = self.kept.next_multiple_of(ROUND);
            (self.length.max(kept), kept)
        } else {
            let length = self.length.next_power_of_two();
            match self.kept.next_power_of_two() {
                kept if 2 * kept <= LONGEST_SEGMENT => (length, kept),
                _ => (length, length),
            }
        };
        Search {
            length,
            kept,
            ..self
        }
    }

    /// The instructions are counted as `tile/rows/rounds.rs` makes them.
    fn price_of_rounds(self) -> Nanoseconds {
        let Search { length, kept, .. } = self.padded(RowWork::Rounds);
        let rounds = (kept / ROUND) as Nanoseconds;
        let each = if self.is_wide {
            (5 * rounds + 4) * sweep(length) + (3 * rounds + 6) * sweep(kept)
        } else {
            ((2 + Nanoseconds::from(self.has_positions)) * rounds - 1) * sweep(length)
        };
        tiles(self.rows) * each
    }

    fn price_of_network(self) -> Nanoseconds {
        // The Vector Engine's instructions in a stage, or the GpSimd Engine's two at half its rate.
        let instructions = match self {
            _ if self.has_positions => 6,
            _ if self.is_wide => 4,
            _ => 2,
        };
        let price = |pass: &Pass| {
            let mut width = pass.segment * tiles(self.rows * pass.length / pass.segment) as usize;
            let stages = pass.stages.iter().map(|stage| {
                let pairs = width / 2;
                width >>= u32::from(matches!(stage, Stage::Halving(_)));
                instructions * (sweep(pairs) - DEPENDENCE) + DEPENDENCE
            });
            stages.sum::<Nanoseconds>() + TRIP_THROUGH_HBM
        };
        let passes = self.padded(RowWork::Network).passes();
        passes.iter().map(price).sum::<Nanoseconds>() * NETWORK_HANDICAP / 100
    }

    /// A segment that fills the partitions with rows of `length`, and has at least `least` elements.
    fn segment(self, length: usize, least: usize) -> usize {
        let share = (self.rows * length).div_ceil(Chip::PARTITIONS);
        let share = share.next_power_of_two().min(LONGEST_SEGMENT);
        share.max(least).max(SHORTEST_SEGMENT).min(length)
    }

    /// The network for a search that is [padded](Search::padded).
    pub fn passes(self) -> Vec<Pass> {
        if self.kept == self.length {
            return self.passes_that_sort();
        }
        let mut passes: Vec<Pass> = Vec::new();
        let mut length = self.length;
        while length > self.kept {
            let is_first = passes.is_empty();
            let segment = self.segment(length, self.kept << u32::from(!is_first));
            let halving = [Stage::Halving(self.kept)].into_iter();
            let halving = Vec::from_iter(halving.chain(merging(self.kept, 1)));
            let mut stages = Vec::from_iter(sorting(if is_first { self.kept } else { 1 }));
            stages.extend(halving.repeat((segment / self.kept).ilog2() as usize));
            passes.push(Pass {
                length,
                segment,
                stages,
                ..Pass::default()
            });
            length /= segment / self.kept;
        }
        passes
    }

    /// Level `n` merges runs of 2^n segments, and those with bit `n` of their number set go upwards.
    fn passes_that_sort(self) -> Vec<Pass> {
        let length = self.length;
        let segment = self.segment(length, 1);
        let levels = (length / segment).ilog2();
        let bits = |first: u32, count: u32| Vec::from_iter(first..levels.min(first + count));
        let pass = |stages: Vec<Stage>, gathered, turns| Pass {
            length,
            segment,
            gathered,
            stages,
            turns,
        };
        let turns = [bits(0, 1), bits(0, 2)];
        let mut passes = vec![pass(sorting(segment).collect(), None, turns)];
        for level in 1..=levels {
            for low in (0..level).step_by(MOST_GATHERED_BITS as usize).rev() {
                let runs = 1 << (level - low).min(MOST_GATHERED_BITS);
                let stages = merging(runs, segment / runs).collect();
                let gathered = Some((runs, segment << low));
                passes.push(pass(stages, gathered, Default::default()));
            }
            let turns = [Vec::new(), bits(level, 2)];
            passes.push(pass(merging(segment, 1).collect(), None, turns));
        }
        passes
    }
}
