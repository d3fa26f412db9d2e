//! Computations that treat each partition on its own.

use std::ops::Range;

use opentrn_isa::{AffineTest, Chip};
use opentrn_num::activation::scale_and_bias;
use opentrn_num::{Element, FloatOp, Lane};

use super::{Portion, load};
use crate::decode::Table;
use crate::memory::{Buffer, Cursor, OnChip, Space, View};
use crate::operation::{AlongRows, Computation, Compute, Operand, Ramp, Stage, state};

/// Lanes in a block of rows, so that a few buffers stay in the first-level cache. The number is a
/// guess.
const BLOCK_LANES: usize = 2048;

impl Portion<'_> {
    pub(super) fn each_block(self, table: Option<&Table>) {
        let Portion { compute, chip, .. } = self;
        let block_rows = match compute.computation {
            _ if compute.whole => self.rows.len(),
            // A scan goes column by column.
            Computation::Move
            | Computation::Along(AlongRows::Scan(_) | AlongRows::Cumulative(..)) => self.rows.len(),
            // A fold needs several rows at once to hide its latency.
            Computation::ReduceFloats { .. }
            | Computation::Activate {
                accumulate: true, ..
            } => (BLOCK_LANES / compute.width()).max(1).next_multiple_of(8),
            _ => (BLOCK_LANES / compute.width()).max(1),
        };
        for first in self.rows.clone().step_by(block_rows) {
            let rows = first..self.rows.end.min(first + block_rows);
            Block {
                compute,
                chip,
                rows,
                staging: &mut self.scratch.staging,
            }
            .run(&mut self.scratch.lanes, table);
        }
    }
}

pub(super) struct Block<'a> {
    pub compute: &'a Compute,
    pub chip: OnChip<'a>,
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
                let cursor = |view: &View| {
                    Cursor::new(
                        self.chip.regions[view.space as usize],
                        view.stream(self.rows.clone()),
                    )
                };
                cursor(src).copy_to(
                    &mut cursor(dst),
                    self.rows.len() * width * dst.element.bytes(),
                );
            }
            Computation::Floats(stages) => self.chain::<f32>(stages, a, b),
            Computation::Integers(stages) => self.chain::<i64>(stages, a, b),
            Computation::Activate {
                reset, accumulate, ..
            } => {
                let values = self.activate(table.expect("the machine found the function"), a, b, c);
                self.accumulate(values, reset, accumulate);
                self.store(values);
            }
            Computation::ReduceFloats { op, scale } => {
                let totals = b.take(self.rows.len() * width);
                f32::fold(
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
                    op,
                    self.input(0, source_width, a),
                    source_width / width,
                    totals,
                    false,
                );
                self.store(totals);
            }
            Computation::Select { when } => {
                let predicates = self.input::<i64>(0, width, a);
                let values = self.input::<i64>(1, width, b);
                let kept = self.load(&Operand::View(*dst), width, c);
                simd.run(
                    #[inline(always)]
                    || {
                        for ((kept, &predicate), &value) in
                            kept.iter_mut().zip(&*predicates).zip(&*values)
                        {
                            *kept = if (predicate != 0) == when {
                                value
                            } else {
                                *kept
                            };
                        }
                    },
                );
                self.store(kept);
            }
            Computation::Iota(ramp) => {
                let values = self.ramp(ramp, a);
                if dst.element.is_float() {
                    let floats = b.take(values.len());
                    floats
                        .iter_mut()
                        .zip(&*values)
                        .for_each(|(float, &value)| *float = value as f32);
                    self.store(floats);
                } else {
                    self.store(values);
                }
            }
            Computation::AffineSelect(ramp, test) => {
                let values = self.input::<f32>(0, width, a);
                let fills = self.input::<f32>(1, width, b);
                for ((value, &fill), &affine) in
                    values.iter_mut().zip(&*fills).zip(&*self.ramp(ramp, c))
                {
                    let keep = match test {
                        AffineTest::Gt => affine > 0,
                        AffineTest::Ge => affine >= 0,
                        AffineTest::Eq => affine == 0,
                        AffineTest::Ne => affine != 0,
                    };
                    *value = if keep { *value } else { fill };
                }
                self.store(values);
            }
            Computation::ConcatenateFloats => self.concatenate::<f32>(a, b),
            Computation::ConcatenateIntegers => self.concatenate::<i64>(a, b),
            Computation::Max8 => {
                let largest = b.take::<[f32; 8]>(self.rows.len());
                largest
                    .iter_mut()
                    .zip(self.input(0, source_width, a).chunks(source_width))
                    .for_each(|(out, row)| *out = max8(row));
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
                    *found = first_matches(row, keys)
                        .map(|position| position.map_or(-1, |position| position as i64));
                }
                self.store(found.as_flattened());
            }
            Computation::MatchReplace8 => {
                let values = self.input(0, width, a);
                let keys = self.input(1, 8, b);
                let replacement = self.input(2, 1, c)[0];
                for (row, keys) in values.chunks_mut(width).zip(keys.chunks(8)) {
                    first_matches(row, keys)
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
                let values = self.load(
                    &if keep_on_miss {
                        Operand::View(*dst)
                    } else {
                        inputs[2]
                    },
                    width,
                    c,
                );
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
            Computation::Across(_) | Computation::Matmul(_) | Computation::MatmulMx(_) => {
                unreachable!("these cross partitions")
            }
        }
    }

    fn load<'b, L: Lane>(
        &mut self,
        operand: &Operand,
        width: usize,
        buffer: &'b mut Buffer,
    ) -> &'b mut [L] {
        let lanes = buffer.take(self.rows.len() * width);
        load(
            operand,
            self.chip,
            self.rows.clone(),
            width,
            lanes,
            self.staging,
        );
        lanes
    }

    pub fn input<'b, L: Lane>(
        &mut self,
        n: usize,
        width: usize,
        buffer: &'b mut Buffer,
    ) -> &'b mut [L] {
        self.load(&self.compute.inputs[n], width, buffer)
    }

    pub fn store<L: Lane>(&mut self, values: &[L]) {
        self.compute
            .dst
            .write(self.chip, self.rows.clone(), values, self.staging);
    }

    fn chain<L: Lane>(
        &mut self,
        stages: [Option<Stage<L::Op>>; 2],
        a: &mut Buffer,
        b: &mut Buffer,
    ) {
        let width = self.compute.dst.len();
        let mut values = self.input::<L>(0, width, a);
        let mut other = b.take(values.len());
        for (stage, operand) in stages.iter().zip(&self.compute.inputs[1..]) {
            let Some(Stage { op, reversed }) = *stage else {
                continue;
            };
            load(
                operand,
                self.chip,
                self.rows.clone(),
                width,
                other,
                self.staging,
            );
            if reversed {
                std::mem::swap(&mut values, &mut other);
            }
            L::combine(self.chip.simd, op, values, other);
        }
        self.store(values);
    }

    fn activate<'b>(
        &mut self,
        table: &Table,
        a: &'b mut Buffer,
        b: &mut Buffer,
        c: &mut Buffer,
    ) -> &'b mut [f32] {
        let width = self.compute.dst.len();
        let simd = self.chip.simd;
        let values = self.input::<f32>(0, width, a);
        let scales = self.input::<f32>(1, 1, b);
        let biases = self.input::<f32>(2, 1, c);
        for ((row, &scale), &bias) in values.chunks_mut(width).zip(&*scales).zip(&*biases) {
            // A table does not tell -0 from +0, so this leaves the result as it is.
            if (scale, bias) != (1.0, 0.0) {
                scale_and_bias(simd, row, scale, bias);
            }
        }
        if !table.parametric {
            table.function.apply(simd, values);
            return values;
        }
        let arguments = b.take(values.len());
        let slopes = self.input::<f32>(3, width, c);
        arguments.copy_from_slice(values);
        table.function.apply(simd, values);
        for ((value, &x), slope) in values.iter_mut().zip(&*arguments).zip(&*slopes) {
            *value = if x < 0.0 && x.is_finite() {
                x * slope
            } else {
                *value
            };
        }
        values
    }

    fn accumulate(&mut self, values: &[f32], reset: bool, add: bool) {
        if !reset && !add {
            return;
        }
        let accumulator = View::row(Space::State, Element::F32, state::ACCUMULATOR, 1);
        let totals = &mut [0.0; Chip::PARTITIONS][..self.rows.len()];
        if !reset {
            accumulator.read(self.chip, self.rows.clone(), totals, 1, self.staging);
        }
        if add {
            f32::fold(FloatOp::Add, values, self.compute.dst.len(), totals, true);
        }
        accumulator.write(self.chip, self.rows.clone(), totals, self.staging);
    }

    fn ramp<'b>(
        &self,
        Ramp {
            base,
            partition_step,
            pattern,
        }: Ramp,
        buffer: &'b mut Buffer,
    ) -> &'b mut [i64] {
        let width = self.compute.dst.len();
        let values = buffer.take(self.rows.len() * width);
        for (row, values) in self.rows.clone().zip(values.chunks_mut(width)) {
            values[0] = base
                .wrapping_add(partition_step.wrapping_mul(row as i32))
                .into();
            // Each loop repeats what the inner ones made, one step further on.
            let mut filled = 1;
            for (count, step) in pattern.loops() {
                for n in filled..filled * usize::from(count) {
                    values[n] = i64::from((values[n - filled] as i32).wrapping_add(step.into()));
                }
                filled *= usize::from(count);
            }
        }
        values
    }

    fn concatenate<L: Lane>(&mut self, a: &mut Buffer, b: &mut Buffer) {
        let width = self.compute.dst.len();
        let joined = a.take::<L>(self.rows.len() * width);
        let mut at = 0;
        for operand in &self.compute.inputs {
            if at < width {
                let len = operand.len();
                for (row, piece) in joined
                    .chunks_mut(width)
                    .zip(self.load(operand, len, b).chunks(len))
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

/// The eight largest, from the smallest of them. A NaN never counts.
fn max8(row: &[f32]) -> [f32; 8] {
    let mut largest = [f32::NEG_INFINITY; 8];
    for &value in row {
        if value > largest[0] {
            let place = largest.iter().rposition(|&kept| value > kept).unwrap_or(0);
            largest.copy_within(1..=place, 0);
            largest[place] = value;
        }
    }
    largest
}

/// Where each key first occurs. An element matches one key at most, and of equal keys the last
/// takes it first.
fn first_matches(row: &[f32], keys: &[f32]) -> [Option<usize>; 8] {
    let mut found = [None; 8];
    for (position, value) in row
        .iter()
        .enumerate()
        .filter(|(_, value)| keys.contains(value))
    {
        if let Some(key) = (0..8).rfind(|&key| found[key].is_none() && keys[key] == *value) {
            found[key] = Some(position);
        }
    }
    found
}
