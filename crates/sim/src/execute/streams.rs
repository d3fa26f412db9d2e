//! Computations that walk along each partition, most of them with a value that they carry.

use opentrn_isa::Chip;
use opentrn_num::fold::Scan;
use opentrn_num::{Element, FloatOp, Lane, Xorwow};

use super::exponential::exp;
use super::rows::Block;
use crate::memory::{Buffer, Space, View};
use crate::operation::{Accumulation, AlongRows, Stage, state};

/// One value for each row of a block.
type Column = [f32; Chip::PARTITIONS];

impl Block<'_> {
    pub fn stream(
        &mut self,
        computation: AlongRows,
        a: &mut Buffer,
        b: &mut Buffer,
        c: &mut Buffer,
    ) {
        let width = self.compute.dst.len();
        let count = self.rows.len();
        match computation {
            AlongRows::ScalarReduce(stage, fold) => {
                let values = self.input(0, width, a);
                let scalars = self.input(1, width, b);
                self.apply(stage, values, scalars);
                self.store_and_fold(values, Accumulation(Some(fold)), 2, b);
            }
            AlongRows::Cumulative(stage, fold) => {
                let values = self.input(0, width, a);
                let scalars = self.input(1, width, b);
                self.apply(stage, values, scalars);
                let mut carried = self.column(2, c);
                self.scan([Some(fold), None], values, scalars, &mut carried);
                self.store(values);
                self.set_accumulator(&carried);
            }
            AlongRows::Scan(stages) => {
                let values = self.input(0, width, a);
                let others = self.input(1, width, b);
                let mut carried = self.column(2, c);
                self.scan(stages, values, others, &mut carried);
                self.store(values);
            }
            AlongRows::SelectReduce { when, fold } => {
                let values = self.input::<f32>(1, width, a);
                let predicates = self.input::<f32>(0, width, b);
                let others = self.input(2, width, c);
                self.chip.simd.run(
                    #[inline(always)]
                    || {
                        for ((value, &predicate), &other) in
                            values.iter_mut().zip(&*predicates).zip(&*others)
                        {
                            let is_kept = (predicate != 0.0) == when;
                            *value = std::hint::select_unpredictable(is_kept, *value, other);
                        }
                    },
                );
                self.store_and_fold(values, fold, 3, b);
            }
            AlongRows::RangeSelect {
                tests,
                base,
                fill,
                fold,
            } => {
                let values = self.input::<f32>(0, width, a);
                for (n, test) in tests.into_iter().enumerate() {
                    let passes = b.take::<f32>(values.len());
                    for row in passes.chunks_mut(width) {
                        row.iter_mut()
                            .enumerate()
                            .for_each(|(position, index)| *index = base + position as f32);
                    }
                    f32::combine(self.chip.simd, test, passes, self.input(1 + n, width, c));
                    values.iter_mut().zip(&*passes).for_each(|(value, &pass)| {
                        *value = if pass != 0.0 { *value } else { fill }
                    });
                }
                self.store_and_fold(values, fold, 3, b);
            }
            AlongRows::CastSelect => {
                let element = self.compute.dst.element;
                let simd = self.chip.simd;
                let bytes = b.take::<u8>(count * width * element.bytes());
                let cast = c.take::<i64>(count * width);
                let noise = self.compute.dst.noise(*self.chip, &self.rows);
                self.chip
                    .narrowing()
                    .narrow::<f32>(element, noise, self.input(1, width, a), bytes);
                i64::widen(simd, element, bytes, cast);
                let predicates = self.input::<i64>(0, width, a);
                let kept = self.input::<i64>(2, width, b);
                for ((kept, &predicate), &value) in kept.iter_mut().zip(&*predicates).zip(&*cast) {
                    *kept = if predicate != 0 { value } else { *kept };
                }
                self.store(kept);
            }
            AlongRows::Statistics => self.summarise(a, b, |row| {
                [0, 1].map(|first| moments(row.iter().skip(first).step_by(2)))
            }),
            AlongRows::Exponential(fold) => {
                let values = self.input::<f32>(0, width, a);
                for (row, &shift) in values.chunks_mut(width).zip(&self.column(1, b)) {
                    self.chip.simd.run(
                        #[inline(always)]
                        || row.iter_mut().for_each(|x| *x = exp(*x - shift)),
                    );
                }
                self.store_and_fold(values, fold, 2, b);
            }
            AlongRows::RunningFloats { op, group } => self.running::<f32>(op, group, a, b),
            AlongRows::RunningIntegers { op, group } => self.running::<i64>(op, group, a, b),
            AlongRows::Sort {
                element,
                descending,
            } => self.sort(element, descending, [a, b, c]),
            AlongRows::SequenceBounds => self.sequence_bounds(a, b),
            AlongRows::Unpack(format) => self.unpack(format, a, b),
            AlongRows::Aggregate => self.summarise(a, b, mean_and_variance),
            AlongRows::Random { state } => {
                let bits = self.draw(state, a);
                self.store(bits);
            }
            AlongRows::Dropout { state, keep_rate } => {
                let values = self.input::<i64>(0, width, a);
                let bits = self.draw(state, b);
                let rates = self.input::<f32>(1, width, c);
                for ((value, &bits), &rate) in values.iter_mut().zip(&*bits).zip(&*rates) {
                    let below_rate = ((bits >> 8) as f32 / (1 << 24) as f32) < rate;
                    *value = if below_rate == keep_rate { *value } else { 0 };
                }
                self.store(values);
            }
        }
    }

    /// `values = values op other`, or the other way round, which spoils `other`.
    fn apply(&self, stage: Option<Stage<FloatOp>>, values: &mut [f32], other: &mut [f32]) {
        let Some(Stage { op, reversed }) = stage else {
            return;
        };
        if reversed {
            values.swap_with_slice(other);
        }
        f32::combine(self.chip.simd, op, values, other);
    }

    /// Each value becomes `(value first carried) second other`, and is carried to the next.
    fn scan(
        &self,
        [first, second]: [Option<Stage<FloatOp>>; 2],
        values: &mut [f32],
        others: &[f32],
        carried: &mut Column,
    ) {
        let width = self.compute.dst.len();
        let count = self.rows.len();
        let scan = Scan {
            values,
            others,
            width,
            carried: &mut carried[..count],
        };
        if first.is_some_and(|first| scan.run_common(first.op, second.map(|stage| stage.op))) {
            return;
        }
        for position in 0..width {
            let mut next = pick(values, position, width);
            let mut other = pick(others, position, width);
            self.apply(first, &mut next[..count], &mut carried[..count]);
            self.apply(second, &mut next[..count], &mut other[..count]);
            *carried = next;
            place(carried, values, position, width);
        }
    }

    fn column(&mut self, input: usize, buffer: &mut Buffer) -> Column {
        pick(self.input(input, 1, buffer), 0, 1)
    }

    fn set_accumulator(&mut self, totals: &Column) {
        let accumulator = View::row(Space::State, Element::F32, state::VECTOR_ACCUMULATOR, 1);
        accumulator.write(*self.chip, self.rows.clone(), totals, self.staging);
    }

    /// `start` is the input from which the fold starts.
    fn store_and_fold(
        &mut self,
        values: &[f32],
        Accumulation(fold): Accumulation,
        start: usize,
        spare: &mut Buffer,
    ) {
        if let Some(op) = fold {
            let mut totals = self.column(start, spare);
            f32::fold(
                self.chip.simd,
                op,
                values,
                self.compute.dst.len(),
                &mut totals[..self.rows.len()],
                true,
            );
            self.set_accumulator(&totals);
        }
        self.store(values);
    }

    fn summarise<R: bytemuck::Pod>(
        &mut self,
        a: &mut Buffer,
        b: &mut Buffer,
        summary: impl Fn(&[f32]) -> R,
    ) {
        let width = self.compute.inputs[0].len();
        let results = b.take::<R>(self.rows.len());
        results
            .iter_mut()
            .zip(self.input(0, width, a).chunks(width))
            .for_each(|(result, row)| *result = summary(row));
        self.store::<f32>(bytemuck::cast_slice(results));
    }

    /// 32 random bits for each element of the destination.
    fn draw<'b>(&mut self, state: u32, buffer: &'b mut Buffer) -> &'b mut [i64] {
        let view = View::row(Space::State, Element::U32, state, 6);
        let width = self.compute.dst.len();
        let bits = buffer.take::<i64>(self.rows.len() * width);
        for (row, bits) in self.rows.clone().zip(bits.chunks_mut(width)) {
            let mut words = [0i64; 6];
            view.read(*self.chip, row..row + 1, &mut words, 6, self.staging);
            let mut generator = Xorwow::resume(
                words.map(|word| word as u32),
                u64::from(state) << 8 | row as u64,
            );
            bits.fill_with(|| generator.draw().into());
            view.write(
                *self.chip,
                row..row + 1,
                &generator.0.map(i64::from),
                self.staging,
            );
        }
        bits
    }
}

fn pick(values: &[f32], position: usize, width: usize) -> Column {
    let mut column = [0.0; Chip::PARTITIONS];
    column
        .iter_mut()
        .zip(values.chunks(width))
        .for_each(|(out, row)| *out = row[position]);
    column
}

fn place(column: &Column, values: &mut [f32], position: usize, width: usize) {
    values
        .chunks_mut(width)
        .zip(column)
        .for_each(|(row, &value)| row[position] = value);
}

/// Count, mean and sum of squared deviations, by Welford's method.
fn moments<'a>(values: impl Iterator<Item = &'a f32>) -> [f32; 3] {
    values.fold([0.0; 3], |[count, mean, squares], &x| {
        let next = mean + (x - mean) / (count + 1.0);
        [count + 1.0, next, squares + (x - next) * (x - mean)]
    })
}

/// Merges triples of [`moments`] by Chan's method. The variance is the population's.
fn mean_and_variance(triples: &[f32]) -> [f32; 2] {
    let counted = triples
        .as_chunks()
        .0
        .iter()
        .filter(|[count, _, _]| *count != 0.0);
    let [count, mean, squares] = counted.fold(
        [0.0f32; 3],
        |[count, mean, squares], &[n, other_mean, other_squares]| {
            let share = n / (count + n);
            let gap = other_mean - mean;
            [
                count + n,
                mean + gap * share,
                squares + other_squares + gap * gap * count * share,
            ]
        },
    );
    [mean, squares / count]
}
