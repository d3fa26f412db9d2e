//! Matmuls that read an operand in HBM, and thin ones, whose time is that of reading their wide
//! operand once.
//!
//! The thin matmuls of one sum become one task, so that the kernel can follow a row of HBM through
//! all of them. Sums may take turns.

use smallvec::SmallVec;

use super::Plan;
use super::footprint::{Touch, Use};
use super::matrix::Matrix;
use super::work::{COPIED_BYTES_PER_CYCLE, Computing, Part, Site, Work};
use crate::execute::{Placed, Scratch, multiply};
use crate::host::Share;
use crate::memory::{Rows, View};
use crate::operation::{Computation, Compute};

/// With at most so many columns on one side, each element of the other is used so seldom that a
/// copy of it on the chip costs more than it saves.
const THIN: usize = 16;
/// A sum is cut after this many matmuls, so that a task stays within about 200 microseconds.
const MAX_CHAIN: usize = 32;
/// Compilers keep up to 16 sums side by side in a bank, and work on two banks.
const MAX_OPEN_SUMS: usize = 32;

#[derive(Clone)]
pub(crate) struct Products {
    core: usize,
    /// Each with the operands that it reads in HBM. All have one destination.
    chain: Vec<(Compute, [Option<Matrix>; 2])>,
    pub(super) cycles: usize,
}

/// Products that more may join.
pub(super) struct Sum {
    products: Products,
    /// Of the memories that may change.
    reads: Vec<Touch>,
    result: Touch,
}

impl Products {
    pub(super) fn bytes_held(&self) -> usize {
        size_of_val(&self.chain[..])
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
        let Computation::Matmul(product) = computing.compute.computation else {
            return false;
        };
        let core = computing.core;
        let compute = computing.compute;
        // Of the moving operand and of the weights.
        let widths = [compute.dst.len(), compute.partitions];
        let is_plain = compute.inputs[2].view().is_none() && computing.noise.is_none();
        if widths[0].min(widths[1]) > THIN || !is_plain {
            return false;
        }
        let mut sources = [None; 2];
        if widths[0] > THIN {
            sources[0] = self.source_of(core, compute.factors()[0], product.depth);
        } else if widths[1] > THIN {
            sources[1] = self.source_of(core, compute.factors()[1], product.depth);
        }
        let mut cycles = compute.cycles();
        let mut touches = [computing.result(); 3];
        for (n, view) in compute.factors().into_iter().enumerate() {
            let width = view.len() * view.element.bytes();
            touches[n] = match sources[n] {
                Some(matrix) => (matrix.footprint(product.depth, width), Use::Read),
                None => computing.input(view),
            };
            cycles += product.depth * width / COPIED_BYTES_PER_CYCLE;
        }
        self.prepare(&touches);

        let site = self.site;
        let sum = self.sum_for(core, &compute, product.adds, touches[2]);
        sum.products.chain.push((compute, sources));
        sum.products.cycles += cycles;
        for read in touches[..2].iter().filter(|read| site.may_change(&read.0)) {
            let is_on_chip = site.space(read.0.region).is_some();
            let mut latest = sum.reads.iter_mut().rev().take(2);
            if !(is_on_chip && latest.any(|earlier| earlier.0.take_in(&read.0))) {
                sum.reads.push(*read);
            }
        }
        true
    }

    /// The open sum that a matmul continues, or a new one.
    fn sum_for(&mut self, core: usize, compute: &Compute, adds: bool, result: Touch) -> &mut Sum {
        let sums = &self.open_sums;
        let near = sums.iter().position(|sum| sum.result.0.overlaps(&result.0));
        let continued = near.filter(|&position| {
            let chain = &sums[position].products.chain;
            let first = &chain[0].0;
            (first.dst, first.partitions) == (compute.dst, compute.partitions)
                && adds
                && chain.len() < MAX_CHAIN
        });
        if let Some(position) = continued {
            return &mut self.open_sums[position];
        }
        if near.is_some() || sums.len() == MAX_OPEN_SUMS {
            self.close_sums();
        }
        let products = Products {
            core,
            chain: Vec::with_capacity(MAX_CHAIN / 4),
            cycles: 0,
        };
        self.open_sums.push_mut(Sum {
            products,
            reads: Vec::new(),
            result,
        })
    }

    #[inline]
    pub(super) fn close_sums(&mut self) {
        if self.open_sums.is_empty() {
            return;
        }
        for sum in self.open_sums.drain(..) {
            let mut touches = sum.reads;
            touches.push(sum.result);
            self.dispatcher
                .dispatch(Work::Products(sum.products), &touches, false);
        }
    }
}
