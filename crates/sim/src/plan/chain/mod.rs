//! Chains: consecutive work that treats each partition on its own, done a few rows at a time.
//!
//! A kernel's results go round all of SBUF, which is larger than a core's cache, so an element-wise
//! instruction that runs alone waits for memory. In a chain each step finds its operands in the
//! cache. A loaded tile is read in HBM, and a result that nothing outside the chain reads never
//! reaches SBUF. Nothing is reordered, since no step looks at another row.
//!
//! `window` holds work back until it is known who reads each result, `step` says what can be in a
//! chain, and `link` makes one from the front of the window.

mod link;
mod step;
mod window;

use opentrn_num::fold::ROWS_AT_ONCE;

pub(super) use self::window::Window;
use super::matrix::Matrix;
use super::work::{Computing, Part, Site};
use crate::execute::{Places, Scratch, run_rows};
use crate::memory::{OnChip, Region, Rows};

/// A computation's four inputs, and then its destination.
const OPERANDS: usize = 5;
const DST: usize = 4;

#[derive(Clone, Copy)]
enum Place {
    /// Where its view says.
    Chip,
    Hbm(Matrix),
    /// In the thread's own memory, which has only the rows of one block.
    Scratch {
        start: usize,
        pitch: usize,
    },
}

impl Place {
    /// `None` on the chip. `own` is the thread's memory, while the block from `first` on is in it.
    fn rows<'a, 'run: 'a>(
        self,
        site: &Site<'run>,
        own: Region<'a>,
        first: usize,
    ) -> Option<Rows<'a>> {
        match self {
            Place::Chip => None,
            Place::Hbm(matrix) => Some(Rows {
                region: site.region(matrix.region),
                start: matrix.start,
                pitch: matrix.row_step,
            }),
            Place::Scratch { start, pitch } => Some(Rows {
                region: own,
                start: start.wrapping_sub(first * pitch),
                pitch,
            }),
        }
    }

    /// So many bytes further on in each row.
    fn after(self, bytes: usize) -> Place {
        match self {
            Place::Chip => Place::Chip,
            Place::Hbm(matrix) => Place::Hbm(Matrix {
                start: matrix.start + bytes,
                ..matrix
            }),
            Place::Scratch { start, pitch } => Place::Scratch {
                start: start + bytes,
                pitch,
            },
        }
    }
}

#[derive(Clone)]
pub(crate) struct Chain {
    steps: Vec<(Computing, [Place; OPERANDS])>,
    /// The most partitions of a step.
    rows: usize,
    block_rows: usize,
    scratch_bytes: usize,
}

impl Chain {
    pub(super) fn bytes_held(&self) -> usize {
        size_of_val(&self.steps[..])
    }

    pub(super) fn cycles(&self) -> usize {
        let computes = self.steps.iter().map(|(step, _)| &step.compute);
        computes.map(|compute| compute.cycles()).sum()
    }

    pub(super) fn run(&self, site: &Site, part: Part, scratch: &mut Scratch) {
        let mut results = std::mem::take(&mut scratch.results);
        let own = Region::exclusive(results.take(self.scratch_bytes));
        let rows = part.of(self.rows, ROWS_AT_ONCE);
        let located = self.steps.iter().map(|(step, places)| {
            let chip = OnChip {
                noise: step.noise,
                ..site.on_chip(step.core)
            };
            let mut found = Places::on_chip(&step.compute, chip);
            for (operand, place) in found.operands().zip(places) {
                *operand = place.rows(site, own, rows.start).unwrap_or(*operand);
            }
            (chip, found)
        });
        let mut located = Vec::from_iter(located);
        for first in rows.clone().step_by(self.block_rows) {
            let end = rows.end.min(first + self.block_rows);
            for ((step, places), (chip, found)) in self.steps.iter().zip(&mut located) {
                let rows = first..end.min(step.compute.partitions);
                let table = step.table.map(|id| site.program.table(id));
                run_rows(&step.compute, chip, found, rows, table, scratch);
                for (operand, place) in found.operands().zip(places) {
                    if let Place::Scratch { pitch, .. } = place {
                        operand.start = operand.start.wrapping_sub(self.block_rows * pitch);
                    }
                }
            }
        }
        scratch.results = results;
    }
}
