//! From a matmul's access patterns to the kernel's matrices.
//!
//! The kernel takes columns in stretches of neighbours. Patterns whose runs are long enough are
//! read and written where they lie. Otherwise the moving operand is gathered first, or the sums go
//! through a buffer.

use std::ops::Range;

use opentrn_num::simd::{self, Change, Grid, Matrix, Stretch};
use opentrn_num::{Element, FloatOp, Lane};
use smallvec::SmallVec;

use crate::execute::transpose::gathered;
use crate::execute::{Portion, Scratch};
use crate::host::Share;
use crate::memory::{Buffer, OnChip, Rows, View};
use crate::operation::{Computation, Compute, Product};

/// The rows of the tallest tile of any kernel.
const TILE_ROWS: usize = 8;

/// Where an operand of a matmul lies, which need not be where its view says.
#[derive(Clone, Copy)]
pub(crate) struct Placed<'a> {
    pub rows: Rows<'a>,
    /// Whether each of `rows` is a column of the operand, whose view is then dense.
    pub is_transposed: bool,
}

impl<'a> Placed<'a> {
    /// In the view's own memory.
    pub fn of(chip: OnChip<'a>, view: &View) -> Placed<'a> {
        Placed {
            rows: Rows::of(chip, view),
            is_transposed: false,
        }
    }

    /// All the elements from the view's lowest to its highest.
    fn matrix(self, view: &View, depth: usize, change: Change) -> Matrix<'a> {
        let mut grid_sides = [depth, span(view)];
        grid_sides.rotate_left(self.is_transposed.into());
        let Rows {
            region,
            start,
            pitch,
        } = self.rows;
        let lowest = start - lead(view) * view.element.bytes();
        Matrix {
            grid: region.grid(lowest, pitch, grid_sides, view.element),
            is_transposed: self.is_transposed,
            change,
        }
    }
}

/// The elements from a view's lowest to past its highest.
fn span(view: &View) -> usize {
    let reach = |&(count, step): &(u16, i16)| usize::from(count - 1) * step.unsigned_abs() as usize;
    1 + view.loops.iter().map(reach).sum::<usize>()
}

/// The elements from a view's lowest to its first.
fn lead(view: &View) -> usize {
    let reach = |&(count, step): &(u16, i16)| usize::from(count - 1) * (-step.min(0)) as usize;
    view.loops.iter().map(reach).sum()
}

/// The elements from a view's lowest to its `n`th.
fn position(view: &View, mut n: usize) -> usize {
    let mut position = lead(view);
    for &(count, step) in view.loops.iter().filter(|&&(count, _)| count > 1) {
        let index = n % usize::from(count);
        position = position.wrapping_add_signed(index as isize * isize::from(step));
        n /= usize::from(count);
    }
    position
}

/// How many of a view's elements are neighbours.
fn run(view: &View) -> usize {
    let mut run = 1;
    for &(count, step) in view.loops.iter().filter(|&&(count, _)| count > 1) {
        if isize::from(step) != run as isize {
            break;
        }
        run *= usize::from(count);
    }
    run
}

impl Compute {
    /// The moving operand and the weights.
    pub(crate) fn factors(&self) -> [&View; 2] {
        [0, 1].map(|n| self.inputs[n].view().expect("a matmul has two operands"))
    }

    /// The product, if its cells hold one weight each.
    fn plain_product(&self) -> Option<Product> {
        match self.computation {
            Computation::Matmul(product) if self.inputs[2].view().is_none() => Some(product),
            _ => None,
        }
    }

    /// Each thread packs all of the operand that is not cut, so that should be the smaller one.
    pub(crate) fn is_cut_by_columns(&self) -> bool {
        self.plain_product().is_some()
            && self.dst.element == Element::F32
            && self.dst.len() > self.partitions
            && self.factors()[0].is_dense()
            && self.dst.is_dense()
    }

    /// The rows and columns of a matmul's destination that a share has.
    pub(crate) fn part_of_matmul(&self, share: Share) -> [Range<usize>; 2] {
        let cut = |total: usize, unit: usize| {
            let units = share.of(total.div_ceil(unit));
            total.min(unit * units.start)..total.min(unit * units.end)
        };
        match self.is_cut_by_columns() {
            true => [0..self.partitions, cut(self.dst.len(), Stretch::SHORTEST)],
            false => [cut(self.partitions, TILE_ROWS), 0..self.dst.len()],
        }
    }
}

impl Portion<'_> {
    pub(in crate::execute) fn matmul(self, columns: Range<usize>) {
        let places = (self.compute.factors()).map(|view| Placed::of(self.chip, view));
        let chain = [(*self.compute, places)];
        multiply(&chain, self.chip, self.rows, columns, self.scratch);
    }
}

/// Does a part of some matmuls that have the same destination, in order. Each comes with the places
/// of its moving operand and its weights.
///
/// Where a pattern has gaps, the part with the first column does all of them. So all parts of a
/// chain must be taken as writing all of its columns.
pub(crate) fn multiply(
    chain: &[(Compute, [Placed; 2])],
    chip: OnChip,
    rows: Range<usize>,
    columns: Range<usize>,
    scratch: &mut Scratch,
) {
    if rows.is_empty() || columns.is_empty() {
        return;
    }
    let is_dense = |compute: &Compute| {
        compute.dst.element == Element::F32
            && compute.dst.is_dense()
            && compute.factors()[0].is_dense()
    };
    let mut terms = SmallVec::<[[Matrix; 2]; 8]>::new();
    for (number, (compute, places)) in chain.iter().enumerate() {
        let product = compute.plain_product().filter(|_| is_dense(compute));
        let Some(product) = product.filter(|product| number == 0 || product.adds) else {
            break;
        };
        let views = compute.factors();
        let [moving, weights] =
            [0, 1].map(|n| places[n].matrix(views[n], product.depth, product.changes[n]));
        terms.push([weights.columns(rows.clone()), moving]);
    }
    match chain {
        [(first, _), ..] if terms.len() == chain.len() => {
            let product = simd::Product {
                terms: &terms,
                out: sums_in_psum(chip, &first.dst, rows),
                stretches: &[Stretch {
                    moving: columns.start,
                    out: columns.start,
                    len: columns.len(),
                }],
                accumulate: first.plain_product().is_some_and(|product| product.adds),
            };
            chip.simd.matmul(product, &mut scratch.matmul);
        }
        _ if columns.start > 0 => {}
        _ => {
            for (compute, places) in chain {
                let portion = Portion {
                    compute,
                    chip,
                    rows: rows.clone(),
                    scratch,
                };
                match compute.plain_product() {
                    Some(product) => portion.in_stretches(product, *places),
                    None => portion.by_cells(),
                }
            }
        }
    }
}

fn sums_in_psum<'a>(chip: OnChip<'a>, dst: &View, rows: Range<usize>) -> Grid<'a> {
    let all = Placed::of(chip, dst).matrix(dst, rows.end, Change::None);
    all.grid.part(rows, 0..span(dst))
}

impl Portion<'_> {
    fn in_stretches(self, product: Product, places: [Placed; 2]) {
        let Portion {
            compute,
            chip,
            rows,
            scratch,
        } = self;
        let Product {
            depth,
            changes,
            adds,
        } = product;
        let [a, b, c] = &mut scratch.lanes;
        let dst = &compute.dst;
        let len = dst.len();
        let [src, weights] = compute.factors();
        let mut moving = places[0].matrix(src, depth, changes[0]);
        let suits = |run: usize| run == len || run >= Stretch::SHORTEST && moving.is_plain();
        let is_direct = dst.element == Element::F32 && suits(run(dst));
        let sums_run = if is_direct { run(dst) } else { len };
        let is_nested = run(src).is_multiple_of(sums_run) || sums_run.is_multiple_of(run(src));
        let is_in_place = suits(run(src)) && is_nested;
        let each = if is_in_place {
            sums_run.min(run(src))
        } else {
            sums_run
        };
        if !is_in_place {
            moving.grid = gathered(places[0].rows, src, depth, a);
        }

        let stretches = (0..len).step_by(each).map(|first| Stretch {
            moving: if is_in_place {
                position(src, first)
            } else {
                first
            },
            out: if is_direct {
                position(dst, first)
            } else {
                first
            },
            len: each,
        });
        let weights = places[1].matrix(weights, depth, changes[1]);
        let sums = b.take::<f32>(if is_direct { 0 } else { rows.len() * len });
        let product = simd::Product {
            terms: &[[weights.columns(rows.clone()), moving]],
            out: match is_direct {
                true => sums_in_psum(chip, dst, rows.clone()),
                false => Grid::of_mut(sums, len),
            },
            stretches: &SmallVec::<[_; 16]>::from_iter(stretches),
            accumulate: is_direct && adds,
        };
        chip.simd.matmul(product, &mut scratch.matmul);
        if !is_direct {
            let buffers = [a, c, &mut scratch.staging];
            store_sums(chip, dst, rows, adds, sums, buffers);
        }
    }
}

/// Takes sums that could not go straight to PSUM there.
pub(super) fn store_sums(
    chip: OnChip,
    dst: &View,
    rows: Range<usize>,
    adds: bool,
    sums: &mut [f32],
    [integers, old, staging]: [&mut Buffer; 3],
) {
    if dst.element.is_float() {
        if adds {
            let old = old.take(sums.len());
            dst.read(chip, rows.clone(), old, dst.len(), staging);
            f32::combine(chip.simd, FloatOp::Add, sums, old);
        }
        return dst.write(chip, rows, sums, staging);
    }
    let integers = integers.take::<i32>(sums.len());
    match adds {
        true => dst.read(chip, rows.clone(), integers, dst.len(), staging),
        false => integers.fill(0),
    }
    // 128 products of bytes stay below 2^24, so their fp32 sums are exact. With quantisation
    // offsets they may be negative, and wrap.
    chip.simd.run(
        #[inline(always)]
        || {
            for (integer, &sum) in integers.iter_mut().zip(&*sums) {
                *integer = integer.wrapping_add(sum as i32);
            }
        },
    );
    dst.write(chip, rows, integers, staging);
}
