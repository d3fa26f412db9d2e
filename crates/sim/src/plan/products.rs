//! Matmuls that read an operand in HBM, and thin ones, whose time is that of reading their wide
//! operand once.
//!
//! The thin matmuls of one sum become one task, so that the kernel can follow a row of HBM through
//! all of them.

use smallvec::SmallVec;

use super::Plan;
use super::footprint::{Touch, Use};
use super::matrix::Matrix;
use super::work::{Computing, Part, Site, Touches, Work};
use crate::execute::{Placed, Scratch, multiply};
use crate::host::Share;
use crate::memory::{Rows, View};
use crate::operation::{Computation, Compute};

/// With at most so many columns on one side, each element of the other is used so seldom that a
/// copy of it on the chip costs more than it saves.
const THIN: usize = 16;
/// A sum is cut after this many matmuls, so that a task stays within about 200 microseconds.
const MAX_CHAIN: usize = 32;

pub(crate) struct Products {
    core: usize,
    /// Each with the operands that it reads in HBM. All have one destination.
    chain: Vec<(Compute, [Option<Matrix>; 2])>,
    pub(super) touches: Touches,
}

impl Products {
    pub(super) fn cycles(&self) -> usize {
        self.chain.iter().map(|(compute, _)| compute.cycles()).sum()
    }

    pub(super) fn run(&self, site: &Site, part: Part, scratch: &mut Scratch) {
        let chip = site.on_chip(self.core);
        let place = |view: &View, source: Option<Matrix>| {
            let Some(matrix) = source else {
                return Placed::of(chip, view);
            };
            let is_transposed = !matrix.has_contiguous_rows();
            let rows = Rows {
                region: site.region(matrix.region),
                start: matrix.start,
                pitch: if is_transposed {
                    matrix.step
                } else {
                    matrix.row_step
                },
            };
            Placed {
                rows,
                is_transposed,
            }
        };
        let placed = |(compute, sources): &(Compute, [Option<Matrix>; 2])| {
            (
                *compute,
                [0, 1].map(|n| place(compute.factors()[n], sources[n])),
            )
        };
        let chain: SmallVec<[_; 8]> = self.chain.iter().map(placed).collect();
        let [rows, columns] = chain[0]
            .0
            .part_of_matmul(Share::nth(part.index, part.count));
        multiply(&chain, chip, rows, columns, scratch);
    }
}

impl Plan<'_, '_> {
    /// Returns whether the computation is a thin matmul, and has been taken.
    pub(super) fn multiply(&mut self, computing: &Computing) -> bool {
        let Computing { core, compute, .. } = *computing;
        let Computation::Matmul(product) = compute.computation else {
            return false;
        };
        // Of the moving operand and of the weights.
        let widths = [compute.dst.len(), compute.partitions];
        let is_plain = compute.inputs[2].view().is_none() && computing.noise.is_none();
        if widths[0].min(widths[1]) > THIN || !is_plain {
            return false;
        }
        let mut touches = Touches::new();
        let sources = [0, 1].map(|n| {
            let view = compute.factors()[n];
            let is_wide = widths[n] > THIN;
            let source = is_wide.then(|| self.source_of(core, view, product.depth));
            let source = source.flatten();
            let width = view.len() * view.element.bytes();
            touches.push(match source {
                Some(matrix) => (matrix.footprint(product.depth, width), Use::Read),
                None => computing.input(view),
            });
            source
        });
        touches.push(computing.result());
        self.prepare(&touches);
        touches.retain(|touch: &mut Touch| self.site.may_change(&touch.0));

        let continues = |sum: &Products| {
            let first = &sum.chain[0].0;
            (sum.core, first.dst, first.partitions) == (core, compute.dst, compute.partitions)
                && product.adds
                && sum.chain.len() < MAX_CHAIN
        };
        if let Some(sum) = self.open_sum.as_mut().filter(|sum| continues(sum)) {
            sum.chain.push((compute, sources));
            // The result stays last.
            touches.pop();
            sum.touches.insert_many(0, touches);
        } else {
            self.close_sum();
            self.open_sum = Some(Products {
                core,
                chain: vec![(compute, sources)],
                touches,
            });
        }
        true
    }

    #[inline]
    pub(super) fn close_sum(&mut self) {
        if let Some(mut sum) = self.open_sum.take() {
            let touches = std::mem::take(&mut sum.touches);
            self.dispatcher.dispatch(Work::Products(sum), &touches);
        }
    }
}
