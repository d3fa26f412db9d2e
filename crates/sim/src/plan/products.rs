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
use crate::operation::{Computation, Compute, Operand, Product};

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
    /// All have its destination.
    first: Compute,
    chain: Vec<Term>,
    pub(super) cycles: usize,
}

/// What differs among the matmuls of a sum. It is small, since a recording is mostly these.
#[derive(Clone, Copy)]
struct Term {
    product: Product,
    factors: [View; 2],
    /// Where the wide operand lies, if it is read in HBM.
    source: Option<Matrix>,
}

/// Which of a thin matmul's factors is not thin, if either is.
fn wide_factor(compute: &Compute) -> Option<usize> {
    widths(compute).iter().position(|&width| width > THIN)
}

/// Of the moving operand and of the weights.
fn widths(compute: &Compute) -> [usize; 2] {
    [compute.dst.len(), compute.partitions]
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
        let wide = wide_factor(&self.first);
        let placed = |term: &Term| {
            let mut compute = self.first;
            compute.computation = Computation::Matmul(term.product);
            compute.inputs[..2].copy_from_slice(&term.factors.map(Operand::View));
            let source = |n: usize| term.source.filter(|_| wide == Some(n));
            (compute, [0, 1].map(|n| place(&term.factors[n], source(n))))
        };
        let chain: SmallVec<[_; 8]> = self.chain.iter().map(placed).collect();
        let share = Share::nth(part.index, part.count);
        let [rows, columns] = self.first.part_of_matmul(share);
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
        let is_plain = compute.inputs[2].view().is_none() && computing.noise.is_none();
        if widths(&compute).iter().all(|&width| width > THIN) || !is_plain {
            return false;
        }
        let wide = wide_factor(&compute);
        let source = wide.and_then(|n| self.source_of(core, compute.factors()[n], product.depth));
        let mut cycles = compute.cycles();
        let mut touches = [computing.result(); 3];
        for (n, view) in compute.factors().into_iter().enumerate() {
            let width = view.len() * view.element.bytes();
            touches[n] = match source.filter(|_| wide == Some(n)) {
                Some(matrix) => (matrix.footprint(product.depth, width), Use::Read),
                None => computing.input(view),
            };
            cycles += product.depth * width / COPIED_BYTES_PER_CYCLE;
        }
        self.prepare(&touches);

        let site = self.site;
        let sum = self.sum_for(core, &compute, product.adds, touches[2]);
        sum.products.chain.push(Term {
            product,
            factors: compute.factors().map(|view| *view),
            source,
        });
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
            let Products { first, chain, .. } = &sums[position].products;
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
            first: *compute,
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
