//! Products and transposes into PSUM, and the bits that say which of its cells are written.

use std::ops::Range;

use opentrn_isa::Chip;
use opentrn_num::simd::{self, COLUMN_SLACK, Simd, WEIGHT_STRIDE};
use opentrn_num::{Element, FloatOp, Lane};

use super::{Portion, Scratch};
use crate::error::{Result, ensure};
use crate::memory::{Buffer, OnChip, Space, View};
use crate::operation::{Product, state};

const CELL_BYTES: usize = 4;
const WORDS: usize = Chip::PSUM_BYTES as usize / CELL_BYTES / 64;
const BANK_WORDS: usize = Chip::PSUM_BANK_BYTES as usize / CELL_BYTES / 64;

/// The cells that a destination covers in each of its partitions.
struct Cells {
    mask: [u64; WORDS],
    words: Range<usize>,
    /// The words that are cleared first.
    fresh: Range<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Written {
    None,
    All,
    Some,
}

impl Cells {
    fn new(dst: &View, fresh_banks: usize) -> Cells {
        let mut mask = [0; WORDS];
        let stream = View {
            partition: 0,
            ..*dst
        }
        .stream(0..1);
        stream.for_each_run(|at| {
            let first = at / CELL_BYTES;
            let end = (at + stream.run).div_ceil(CELL_BYTES);
            for (word, bits) in mask
                .iter_mut()
                .enumerate()
                .take(end.div_ceil(64))
                .skip(first / 64)
            {
                let from = first.saturating_sub(64 * word);
                let to = (end - 64 * word).min(64);
                *bits |= u64::MAX >> (64 - (to - from)) << from;
            }
        });
        let extent = dst.extent();
        let words = extent.start as usize / CELL_BYTES / 64
            ..(extent.end as usize).div_ceil(CELL_BYTES * 64);
        let region = fresh_banks * BANK_WORDS;
        let first = (dst.offset as usize / CELL_BYTES / 64)
            .checked_div(region)
            .unwrap_or(0)
            * region;
        Cells {
            mask,
            words,
            fresh: first..first + region,
        }
    }

    fn with_bits<R>(
        chip: OnChip,
        partition: usize,
        user: impl FnOnce(&mut [u64]) -> R + Send,
    ) -> R {
        let at = partition * Space::State.stride() + state::WRITTEN as usize;
        chip.regions[Space::State as usize]
            .write(at, 8 * WORDS, |bytes| user(bytemuck::cast_slice_mut(bytes)))
    }

    /// Starts the instruction in these partitions, and says which of its cells hold a sum.
    fn begin(&self, chip: OnChip, partitions: Range<usize>) -> Written {
        let mut held = 0;
        let mut missing = 0;
        for partition in partitions {
            Cells::with_bits(chip, partition, |bits| {
                bits[self.fresh.clone()].fill(0);
                for (bits, mask) in bits[self.words.clone()]
                    .iter()
                    .zip(&self.mask[self.words.clone()])
                {
                    held |= bits & mask;
                    missing |= !bits & mask;
                }
            });
        }
        match (held, missing) {
            (0, _) => Written::None,
            (_, 0) => Written::All,
            _ => Written::Some,
        }
    }

    fn finish(&self, chip: OnChip, partitions: Range<usize>) {
        for partition in partitions {
            Cells::with_bits(chip, partition, |bits| {
                self.words
                    .clone()
                    .for_each(|word| bits[word] |= self.mask[word])
            });
        }
    }
}

/// An odd number of cache lines between rows of floats, so that a panel's rows fall in different
/// sets.
pub(super) fn padded_row(columns: usize) -> usize {
    (columns.div_ceil(16) | 1) * 16
}

impl Portion<'_> {
    pub(super) fn matmul(
        self,
        Product {
            depth,
            part,
            fresh_banks,
            always_add,
            zero_point,
            pairs,
        }: Product,
    ) {
        let Portion {
            compute,
            chip,
            rows,
            scratch:
                Scratch {
                    lanes: [a, b, c],
                    staging,
                },
        } = self;
        let dst = &compute.dst;
        let columns = compute.dst.len();
        let [src, weights] =
            [0, 1].map(|n| compute.inputs[n].view().expect("a matmul has two operands"));

        let moving_stride = padded_row(columns);
        let plane = depth * moving_stride;
        let moving = a.take::<f32>(plane * (1 + usize::from(pairs.is_some())) + COLUMN_SLACK);
        src.read(chip, 0..depth, moving, moving_stride, staging);
        if let Some(second) = compute.inputs[2].view() {
            second.read(chip, 0..depth, &mut moving[plane..], moving_stride, staging);
        }
        if zero_point != 0 {
            moving.iter_mut().for_each(|x| *x -= f32::from(zero_point));
        }
        if let Some(part) = part {
            f32::combine(chip.simd, part, moving, b.take(moving.len()));
        }
        let first_weight = weights.stream(0..1).start + 4 * rows.start;
        let weight_bytes = 4 * ((depth - 1) * WEIGHT_STRIDE + rows.len());
        let weights = chip.regions[Space::Weights as usize].part(first_weight, weight_bytes);
        let simd = chip.simd;
        let multiply = |weights: &[u8], out: &mut [f32], out_stride: usize, accumulate: bool| {
            if let Some(element) = pairs {
                let planes = [&moving[..plane], &moving[plane..]];
                for (row, out) in out.chunks_mut(out_stride).take(rows.len()).enumerate() {
                    let column = weight_pairs(simd, element, &weights[CELL_BYTES * row..], depth);
                    simd.matmul_pairs(&column[..depth], planes, moving_stride, &mut out[..columns]);
                }
                return;
            }
            simd.matmul(simd::Product {
                weights: bytemuck::cast_slice(weights),
                moving,
                moving_stride,
                out,
                out_stride,
                depth,
                rows: rows.len(),
                columns,
                accumulate,
            });
        };

        let cells = Cells::new(dst, fresh_banks);
        let partitions =
            usize::from(dst.partition) + rows.start..usize::from(dst.partition) + rows.end;
        let written = cells.begin(chip, partitions.clone());
        let written = if always_add { Written::All } else { written };
        let first_row = dst.stream(rows.start..rows.start + 1);
        if dst.element == Element::F32
            && first_row.runs() == 1
            && written != Written::Some
            && pairs.is_none()
        {
            // The slack lies in the rows' own padding at worst, so no other thread touches it.
            let stride = Space::Psum.stride();
            let bytes = (rows.len() - 1) * stride + 4 * (columns + COLUMN_SLACK);
            let sums = chip.regions[Space::Psum as usize].part(first_row.start, bytes);
            weights.read_and_write(sums, |weights, out| {
                multiply(
                    weights,
                    bytemuck::cast_slice_mut(out),
                    stride / 4,
                    written == Written::All,
                );
            });
        } else {
            let count = rows.len() * columns;
            let sums = b.take::<f32>(count + COLUMN_SLACK);
            weights.read(0, weight_bytes, |weights| {
                multiply(weights, sums, columns, false)
            });
            let merge = Merge {
                chip,
                dst,
                rows: rows.clone(),
                written,
            };
            if dst.element.is_float() {
                merge.store(&mut sums[..count], c, staging, |sums, old| {
                    f32::combine(chip.simd, FloatOp::Add, sums, old)
                });
            } else {
                // 128 products of bytes stay below 2^24, so their fp32 sums are exact. With
                // quantisation offsets they may be negative, and wrap.
                let integers = a.take::<i64>(count);
                integers
                    .iter_mut()
                    .zip(&*sums)
                    .for_each(|(integer, &sum)| *integer = sum as i64);
                merge.store(integers, c, staging, |sums, old| {
                    sums.iter_mut().zip(old).for_each(|(sum, old)| *sum += old)
                });
            }
        }
        if written != Written::All || always_add {
            cells.finish(chip, partitions);
        }
    }
}

/// The two weights of each cell in one column of the array, which starts at the first byte of
/// `cells`.
fn weight_pairs(
    simd: Simd,
    element: Element,
    cells: &[u8],
    depth: usize,
) -> [[f32; 2]; Chip::PARTITIONS] {
    let mut bytes = [[0; 2]; Chip::PARTITIONS];
    for (pair, cell) in bytes
        .iter_mut()
        .zip(cells.chunks(Space::Weights.stride()))
        .take(depth)
    {
        *pair = [cell[0], cell[1]];
    }
    let mut pairs = [[0.0; 2]; Chip::PARTITIONS];
    f32::widen(
        simd,
        element,
        bytes.as_flattened(),
        pairs.as_flattened_mut(),
    );
    pairs
}

/// Takes the finished sums of some of a matmul's rows into PSUM.
pub(super) fn add_to_psum(
    chip: OnChip,
    dst: &View,
    rows: Range<usize>,
    product: Product,
    sums: &mut [f32],
    spare: &mut Buffer,
    staging: &mut Buffer,
) {
    let cells = Cells::new(dst, product.fresh_banks);
    let partitions = usize::from(dst.partition) + rows.start..usize::from(dst.partition) + rows.end;
    let written = cells.begin(chip, partitions.clone());
    let written = if product.always_add {
        Written::All
    } else {
        written
    };
    let add = |sums: &mut [f32], old: &[f32]| f32::combine(chip.simd, FloatOp::Add, sums, old);
    Merge {
        chip,
        dst,
        rows,
        written,
    }
    .store(sums, spare, staging, add);
    cells.finish(chip, partitions);
}

/// Sums that cannot go straight into PSUM.
struct Merge<'a> {
    chip: OnChip<'a>,
    dst: &'a View,
    rows: Range<usize>,
    written: Written,
}

impl Merge<'_> {
    fn store<L: Lane>(
        self,
        sums: &mut [L],
        spare: &mut Buffer,
        staging: &mut Buffer,
        add: impl Fn(&mut [L], &[L]),
    ) {
        let Merge {
            chip,
            dst,
            rows,
            written,
        } = self;
        if written != Written::None {
            let old = spare.take::<L>(sums.len());
            dst.read(chip, rows.clone(), old, dst.len(), staging);
            if written == Written::Some {
                // No sum is -0, since each starts from +0. So adding zero changes nothing.
                let stream = View {
                    partition: 0,
                    ..*dst
                }
                .stream(0..1);
                let size = dst.element.bytes();
                let mut old = old.iter_mut();
                for row in rows.clone() {
                    Cells::with_bits(chip, usize::from(dst.partition) + row, |bits| {
                        stream.for_each_run(|at| {
                            for (cell, old) in (at..at + stream.run)
                                .step_by(size)
                                .map(|at| at / CELL_BYTES)
                                .zip(&mut old)
                            {
                                *old = if bits[cell / 64] >> (cell % 64) & 1 == 1 {
                                    *old
                                } else {
                                    L::default()
                                };
                            }
                        });
                    });
                }
            }
            add(sums, old);
        }
        dst.write(chip, rows, sums, staging);
    }
}

/// Moves the loaded weights' bits: each column of the moving operand picks one of their rows.
pub(super) fn transpose(
    chip: OnChip,
    [dst, moving, weights]: [&View; 3],
    Product {
        depth, fresh_banks, ..
    }: Product,
    Scratch {
        lanes: [a, b, c],
        staging,
    }: &mut Scratch,
) -> Result {
    let columns = dst.len();
    let partitions = weights.len();
    let selection = a.take::<f32>(depth * columns);
    let picks = b.take::<[u32; 2]>(columns);
    moving.read(chip, 0..depth, selection, columns, staging);
    picks.fill([0, 0]);
    chip.simd.run(
        #[inline(always)]
        || {
            for (row, values) in selection.chunks(columns).enumerate() {
                for ([count, picked], &value) in picks.iter_mut().zip(values) {
                    *count += u32::from(value != 0.0);
                    *picked += if value != 0.0 { row as u32 } else { 0 };
                }
            }
        },
    );
    let selects = picks.iter().all(|&[count, _]| count == 1);
    ensure!(
        selects,
        Unsupported,
        "a transpose whose moving operand is not an identity or a permutation"
    );

    let values = a.take::<i64>(depth * partitions);
    let moved = c.take::<i64>(partitions * columns);
    weights.read(chip, 0..depth, values, partitions, staging);
    for (partition, moved) in moved.chunks_mut(columns).enumerate() {
        moved
            .iter_mut()
            .zip(&*picks)
            .for_each(|(out, &[_, row])| *out = values[row as usize * partitions + partition]);
    }
    let cells = Cells::new(dst, fresh_banks);
    let first = usize::from(dst.partition);
    cells.begin(chip, first..first + partitions);
    dst.write(chip, 0..partitions, moved, staging);
    cells.finish(chip, first..first + partitions);
    Ok(())
}
