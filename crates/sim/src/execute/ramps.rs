//! The GpSimd Engine's computations on an element's position.

use opentrn_isa::AffineTest;

use super::rows::Block;
use crate::memory::Buffer;
use crate::operation::Ramp;

impl Block<'_> {
    pub fn iota(&mut self, ramp: Ramp, a: &mut Buffer, b: &mut Buffer) {
        let values = self.ramp(ramp, a);
        if !self.compute.dst.element.is_float() {
            return self.store(values);
        }
        let floats = b.take(values.len());
        self.chip.simd.run(
            #[inline(always)]
            || {
                for (float, &value) in floats.iter_mut().zip(&*values) {
                    *float = value as f32;
                }
            },
        );
        self.store(floats);
    }

    pub fn affine_select(&mut self, ramp: Ramp, test: AffineTest, [a, b, c]: [&mut Buffer; 3]) {
        let width = self.compute.dst.len();
        let values = self.input::<f32>(0, width, a);
        let fills = self.input::<f32>(1, width, b);
        let affines = self.ramp(ramp, c);
        let keeps_negative = test == AffineTest::Ne;
        let keeps_zero = matches!(test, AffineTest::Ge | AffineTest::Eq);
        let keeps_positive = test != AffineTest::Eq;
        self.chip.simd.run(
            #[inline(always)]
            || {
                for ((value, &fill), &affine) in values.iter_mut().zip(&*fills).zip(&*affines) {
                    let keep = (affine < 0) & keeps_negative
                        | (affine == 0) & keeps_zero
                        | (affine > 0) & keeps_positive;
                    *value = std::hint::select_unpredictable(keep, *value, fill);
                }
            },
        );
        self.store(values);
    }

    fn ramp<'b>(&self, ramp: Ramp, buffer: &'b mut Buffer) -> &'b mut [i32] {
        let width = self.compute.dst.len();
        let values = buffer.take(self.rows.len() * width);
        let row_offset = ramp.partition_step.wrapping_mul(self.rows.start as i32);
        values[0] = ramp.base.wrapping_add(row_offset);
        let within_row = ramp
            .pattern
            .loops()
            .map(|(count, step)| (usize::from(count), i32::from(step)));
        self.chip.simd.run(
            #[inline(always)]
            || {
                let mut filled = 1;
                for (count, step) in within_row
                    .into_iter()
                    .chain([(self.rows.len(), ramp.partition_step)])
                {
                    repeat(&mut values[..filled * count], filled, step);
                    filled *= count;
                }
            },
        );
        values
    }
}

/// Fills `values` with its first `period`, each time `step` further on. The filled part doubles.
#[inline(always)]
fn repeat(values: &mut [i32], period: usize, mut step: i32) {
    let mut filled = period;
    while filled < values.len() {
        let (done, rest) = values.split_at_mut(filled);
        for (next, value) in rest.iter_mut().zip(&*done) {
            *next = value.wrapping_add(step);
        }
        filled *= 2;
        step = step.wrapping_mul(2);
    }
}
