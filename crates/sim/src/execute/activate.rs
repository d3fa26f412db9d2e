//! The Scalar Engine's activations, and its accumulator.

use opentrn_isa::Chip;
use opentrn_num::activation::Arguments;
use opentrn_num::simd::Grid;
use opentrn_num::{Element, FloatOp, Lane};

use super::rows::Block;
use crate::decode::Table;
use crate::memory::{Buffer, Space, View};
use crate::operation::state;

impl Block<'_> {
    pub fn activate(&mut self, table: &Table, reset: bool, add: bool, [a, b, c]: [&mut Buffer; 3]) {
        let simd = self.chip.simd;
        let width = self.compute.dst.len();
        let function = &table.function;
        let is_simple = function.is_simple() && !table.parametric;
        let target = self.target::<f32>(None).filter(|_| is_simple && !add);
        let (scales, biases) = b
            .take::<f32>(2 * self.rows.len())
            .split_at_mut(self.rows.len());
        scales.copy_from_slice(self.input(1, 1, c));
        biases.copy_from_slice(self.input(2, 1, c));
        let arguments = Arguments {
            source: self.source(0, None, target, a),
            scales,
            biases,
        };
        if let Some(target) = target {
            function.apply_simple(simd, target, arguments);
            return self.accumulate(&[], reset, false);
        }
        let values = c.take::<f32>(self.rows.len() * width);
        if is_simple {
            function.apply_simple(simd, Grid::of_mut(values, width), arguments);
        } else {
            arguments.write(simd, Grid::of_mut(values, width));
            if table.parametric {
                self.apply_with_slopes(table, values, a, b);
            } else {
                function.apply(simd, values);
            }
        }
        self.accumulate(values, reset, add);
        self.store(values);
    }

    /// Negative arguments are multiplied by the instruction's parameter instead.
    fn apply_with_slopes(
        &mut self,
        table: &Table,
        values: &mut [f32],
        a: &mut Buffer,
        b: &mut Buffer,
    ) {
        let arguments = a.take(values.len());
        let slopes = self.input::<f32>(3, self.compute.dst.len(), b);
        arguments.copy_from_slice(values);
        table.function.apply(self.chip.simd, values);
        for ((value, &x), slope) in values.iter_mut().zip(&*arguments).zip(&*slopes) {
            *value = if x < 0.0 && x.is_finite() {
                x * slope
            } else {
                *value
            };
        }
    }

    fn accumulate(&mut self, values: &[f32], reset: bool, add: bool) {
        if !reset && !add {
            return;
        }
        let accumulator = View::row(Space::State, Element::F32, state::ACCUMULATOR, 1);
        let totals = &mut [0.0; Chip::PARTITIONS][..self.rows.len()];
        if !reset {
            accumulator.read(*self.chip, self.rows.clone(), totals, 1, self.staging);
        }
        if add {
            let width = self.compute.dst.len();
            f32::fold(self.chip.simd, FloatOp::Add, values, width, totals, true);
        }
        accumulator.write(*self.chip, self.rows.clone(), totals, self.staging);
    }
}
