//! Computations that treat each partition on its own.

use std::ops::Range;

use opentrn_isa::Chip;
use opentrn_num::fold::ROWS_AT_ONCE;
use opentrn_num::{FloatOp, Lane};

use super::searches::{matches, max8};
use super::{Portion, Scratch, load_from};
use crate::decode::Table;
use crate::memory::{Buffer, OnChip, Rows};
use crate::operation::{AlongRows, Computation, Compute, Operand};

/// Lanes in a block of rows, so that a few buffers stay in the first-level cache. The number is a
/// guess.
const BLOCK_LANES: usize = 2048;

/// Where the operands of a computation lie.
#[derive(Clone, Copy)]
pub(crate) struct Places<'a> {
    pub dst: Rows<'a>,
    pub inputs: [Rows<'a>; 4],
}

impl<'a> Places<'a> {
    /// The inputs, then the destination.
    #[inline]
    pub fn operands(&mut self) -> impl Iterator<Item = &mut Rows<'a>> {
        self.inputs.iter_mut().chain([&mut self.dst])
    }

    pub fn on_chip(compute: &Compute, chip: OnChip<'a>) -> Places<'a> {
        Places {
            dst: Rows::of(chip, &compute.dst),
            inputs: std::array::from_fn(|n| compute.inputs[n].place(chip)),
        }
    }
}

impl Compute {
    /// How many rows are best taken at once.
    pub(super) fn block_rows(&self) -> usize {
        let fitting = (BLOCK_LANES / self.width()).max(1);
        match self.computation {
            _ if self.whole => self.partitions,
            Computation::Move => self.partitions,
            // Most scans go column by column.
            Computation::Along(AlongRows::Scan(_) | AlongRows::Cumulative(..)) => {
                fitting.next_multiple_of(4 * ROWS_AT_ONCE)
            }
            _ if self.folds() => fitting.next_multiple_of(ROWS_AT_ONCE),
            _ => fitting,
        }
    }

    /// Whether each element waits for the one before, so that several rows should go at once.
    pub fn folds(&self) -> bool {
        match self.computation {
            Computation::ReduceFloats { op, .. } => !matches!(op, FloatOp::Max | FloatOp::Min),
            Computation::Activate { accumulate, .. } => accumulate,
            Computation::Along(_) => true,
            _ => false,
        }
    }

    /// Whether lanes of 32 bits hold every operand.
    pub(super) fn fits_words(&self) -> bool {
        let mut views = self
            .inputs
            .iter()
            .filter_map(Operand::view)
            .chain([&self.dst]);
        views.all(|view| view.element.bytes() <= size_of::<i32>())
    }
}

impl Portion<'_> {
    pub(super) fn each_block(self, table: Option<&Table>) {
        let Portion { compute, chip, .. } = self;
        let places = Places::on_chip(compute, chip);
        run_rows(compute, &chip, &places, self.rows, table, self.scratch);
    }
}

/// Carries out some rows of a computation that treats each on its own.
pub(crate) fn run_rows(
    compute: &Compute,
    chip: &OnChip,
    places: &Places,
    rows: Range<usize>,
    table: Option<&Table>,
    scratch: &mut Scratch,
) {
    let block_rows = compute.block_rows();
    let mut first = rows.start;
    while first < rows.end {
        Block {
            compute,
            chip,
            places,
            rows: first..rows.end.min(first + block_rows),
            staging: &mut scratch.staging,
        }
        .run(&mut scratch.lanes, table);
        first += block_rows;
    }
}

pub(super) struct Block<'a> {
    pub compute: &'a Compute,
    pub chip: &'a OnChip<'a>,
    pub places: &'a Places<'a>,
    pub rows: Range<usize>,
    pub staging: &'a mut Buffer,
}

impl Block<'_> {
    fn run(mut self, [a, b, c]: &mut [Buffer; 3], table: Option<&Table>) {
        let Compute {
            computation,
            dst,
            inputs,
            ..
        } = self.compute;
        let simd = self.chip.simd;
        let width = dst.len();
        let source_width = inputs[0].len();
        match *computation {
            Computation::Move => {
                let src = inputs[0].view().expect("a move has a source");
                self.places.inputs[0]
                    .cursor(src, self.rows.clone())
                    .copy_to(
                        &mut self.places.dst.cursor(dst, self.rows.clone()),
                        self.rows.len() * width * dst.element.bytes(),
                    );
            }
            Computation::Floats(stages) => self.arithmetic::<f32>(stages, [a, b, c]),
            Computation::Integers(stages) => {
                let are_narrow = stages.iter().flatten().all(|stage| stage.op.bits <= 32);
                if are_narrow && self.compute.fits_words() {
                    self.arithmetic::<i32>(stages, [a, b, c]);
                } else {
                    self.arithmetic::<i64>(stages, [a, b, c]);
                }
            }
            Computation::Activate {
                reset, accumulate, ..
            } => {
                let table = table.expect("the machine found the function");
                self.activate(table, reset, accumulate, [a, b, c]);
            }
            Computation::ReduceFloats { op, scale } => {
                let totals = b.take(self.rows.len() * width);
                f32::fold(
                    simd,
                    op,
                    self.input(0, source_width, a),
                    source_width / width,
                    totals,
                    false,
                );
                totals.iter_mut().for_each(|total| *total *= scale);
                self.store(totals);
            }
            Computation::ReduceIntegers(op) => {
                let totals = b.take(self.rows.len() * width);
                i64::fold(
                    simd,
                    op,
                    self.input(0, source_width, a),
                    source_width / width,
                    totals,
                    false,
                );
                self.store(totals);
            }
            Computation::Select { when } if self.compute.fits_words() => {
                self.select::<i32>(when, [a, b, c])
            }
            Computation::Select { when } => self.select::<i64>(when, [a, b, c]),
            Computation::Iota(ramp) => self.iota(ramp, a, b),
            Computation::AffineSelect(ramp, test) => self.affine_select(ramp, test, [a, b, c]),
            Computation::ConcatenateFloats => self.concatenate::<f32>(a, b),
            Computation::ConcatenateIntegers => self.concatenate::<i64>(a, b),
            Computation::Max8 => {
                let largest = b.take::<[f32; 8]>(self.rows.len());
                largest
                    .iter_mut()
                    .zip(self.input(0, source_width, a).chunks(source_width))
                    .for_each(|(out, row)| *out = max8(simd, row));
                self.store(largest.as_flattened());
            }
            Computation::FindIndex8 => {
                let values = self.input(0, source_width, a);
                let keys = self.input(1, 8, b);
                let found = c.take::<[i64; 8]>(self.rows.len());
                for ((found, row), keys) in found
                    .iter_mut()
                    .zip(values.chunks(source_width))
                    .zip(keys.chunks(8))
                {
                    *found = matches(simd, row, keys)
                        .map(|position| position.map_or(-1, |position| position as i64));
                }
                self.store(found.as_flattened());
            }
            Computation::MatchReplace8 => {
                let values = self.input(0, width, a);
                let keys = self.input(1, 8, b);
                let replacement = self.input(2, 1, c)[0];
                for (row, keys) in values.chunks_mut(width).zip(keys.chunks(8)) {
                    matches(simd, row, keys)
                        .into_iter()
                        .flatten()
                        .for_each(|position| row[position] = replacement);
                }
                self.store(values);
            }
            Computation::GradientSums => self.gradient_sums(a, b, c),
            Computation::BatchNormBackward => {
                let xs = self.input::<f32>(0, width, a);
                let dys = self.input::<f32>(1, width, b);
                let loaded = self.input::<f32>(2, 5, c);
                for ((xs, dys), &[scale, dy_sum, slope, mean, count]) in xs
                    .chunks_mut(width)
                    .zip(dys.chunks(width))
                    .zip(loaded.as_chunks().0)
                {
                    xs.iter_mut().zip(dys).for_each(|(x, dy)| {
                        *x = (dy * count - ((*x - mean) * slope + dy_sum)) * scale
                    });
                }
                self.store(xs);
            }
            Computation::Gather { keep_on_miss } => {
                let table_width = inputs[1].len();
                let indices = self.input::<i64>(0, width, a);
                let tables = self.input::<i64>(1, table_width, b);
                let values = if keep_on_miss {
                    self.destination(c)
                } else {
                    self.input(2, width, c)
                };
                for ((values, indices), table) in values
                    .chunks_mut(width)
                    .zip(indices.chunks(width))
                    .zip(tables.chunks(table_width))
                {
                    let first = table[0];
                    let mask = table[1];
                    let entries = &table[2..];
                    for (value, index) in values
                        .iter_mut()
                        .zip(indices)
                        .filter(|(_, index)| *index & !mask == first)
                    {
                        *value = entries[(index & mask) as usize];
                    }
                }
                self.store(values);
            }
            Computation::Along(computation) => self.stream(computation, a, b, c),
            Computation::Across(_)
            | Computation::Matmul(_)
            | Computation::MatmulMx(_)
            | Computation::Transposition { .. } => {
                unreachable!("these cross partitions")
            }
        }
    }

    /// The rows of input `n`, with `width` lanes in each.
    pub fn input<'b, L: Lane>(
        &mut self,
        n: usize,
        width: usize,
        buffer: &'b mut Buffer,
    ) -> &'b mut [L] {
        let lanes = buffer.take(self.rows.len() * width);
        load_from(
            &self.compute.inputs[n],
            self.places.inputs[n],
            self.chip.simd,
            self.rows.clone(),
            width,
            lanes,
            self.staging,
        );
        lanes
    }

    /// What the destination holds now.
    pub fn destination<'b, L: Lane>(&mut self, buffer: &'b mut Buffer) -> &'b mut [L] {
        let dst = &self.compute.dst;
        let lanes = buffer.take(self.rows.len() * dst.len());
        let rows = self.rows.clone();
        self.places
            .dst
            .read(dst, self.chip.simd, rows, lanes, dst.len(), self.staging);
        lanes
    }

    pub fn store<L: Lane>(&mut self, values: &[L]) {
        let rows = self.rows.clone();
        self.places
            .dst
            .write(&self.compute.dst, *self.chip, rows, values, self.staging);
    }

    fn concatenate<L: Lane>(&mut self, a: &mut Buffer, b: &mut Buffer) {
        let width = self.compute.dst.len();
        let joined = a.take::<L>(self.rows.len() * width);
        let mut at = 0;
        for (n, operand) in self.compute.inputs.iter().enumerate() {
            if at < width {
                let len = operand.len();
                for (row, piece) in joined
                    .chunks_mut(width)
                    .zip(self.input(n, len, b).chunks(len))
                {
                    row[at..at + len].copy_from_slice(piece);
                }
                at += len;
            }
        }
        self.store(joined);
    }

    fn gradient_sums(&mut self, a: &mut Buffer, b: &mut Buffer, c: &mut Buffer) {
        let width = self.compute.inputs[0].len();
        let count = self.rows.len();
        let xs = self.input::<f32>(0, width, a);
        let dys = self.input::<f32>(1, width, b);
        let means = &mut [0.0; Chip::PARTITIONS][..count];
        let sums = &mut [[0.0f32; 3]; Chip::PARTITIONS][..count];
        means.copy_from_slice(self.input(2, 1, c));
        let factors = self.input::<f32>(3, 1, c);
        for (n, (xs, dys)) in xs.chunks(width).zip(dys.chunks(width)).enumerate() {
            sums[n] = xs
                .iter()
                .zip(dys)
                .fold([0.0; 3], |[first, second, third], (x, dy)| {
                    let term = (x - means[n]) * dy * factors[n];
                    [first + dy, second + term * factors[n], third + term]
                });
        }
        self.store(sums.as_flattened());
    }
}
