//! Element-wise arithmetic and selection.
//!
//! A kernel reads a dense operand of a common type where it lies, and writes such a result in
//! place. Any other goes through lanes in a buffer.

use opentrn_num::Lane;
use opentrn_num::simd::{Grid, Source};

use super::constant;
use super::rows::Block;
use crate::memory::Buffer;
use crate::operation::{Operand, Stage};

impl<'a> Block<'a> {
    /// The destination, if the kernel of `op` can write it.
    pub fn target<L: Lane>(&self, op: Option<L::Op>) -> Option<Grid<'a>> {
        let dst = &self.compute.dst;
        let is_plain = self.chip.noise.is_none() && L::takes(op, dst.element);
        is_plain.then(|| self.places.dst.grid(dst, self.rows.clone()))?
    }

    /// Input `n`, as the kernel of `op` can read it while it writes `target`.
    pub fn source<'b, L: Lane>(
        &mut self,
        n: usize,
        op: Option<L::Op>,
        target: Option<Grid>,
        buffer: &'b mut Buffer,
    ) -> Source<'b, L>
    where
        'a: 'b,
    {
        let width = self.compute.dst.len();
        let view = match &self.compute.inputs[n] {
            Operand::Constant(bits) => return Source::Constant(constant(*bits)),
            Operand::View(view) => view,
        };
        if let Some(column) = view.as_column().filter(|_| width > 1) {
            let values = buffer.take(self.rows.len());
            let rows = self.rows.clone();
            self.places.inputs[n].read(&column, self.chip.simd, rows, values, 1, self.staging);
            return Source::Column(values);
        }
        let in_place = self.places.inputs[n]
            .grid(view, self.rows.clone())
            .filter(|grid| L::takes(op, view.element) && target.is_none_or(|dst| dst.spares(grid)));
        Source::Grid(in_place.unwrap_or_else(|| Grid::of(self.input::<L>(n, width, buffer), width)))
    }

    pub fn arithmetic<L: Lane>(
        &mut self,
        stages: [Option<Stage<L::Op>>; 2],
        [a, b, c]: [&mut Buffer; 3],
    ) {
        let simd = self.chip.simd;
        let width = self.compute.dst.len();
        let mut ops = stages.iter().flatten().map(|stage| stage.op);
        let first_op = ops.clone().next();
        let target = self.target::<L>(ops.next_back());
        if target.is_none() && first_op.is_none() {
            let values = self.input::<L>(0, width, a);
            return self.store(values);
        }
        let lanes = c.take::<L>(self.rows.len() * width);
        let between = Grid::of_mut(lanes, width);
        let result = target.unwrap_or(between);
        let mut value = self.source::<L>(0, first_op, target, a);
        if first_op.is_none() {
            L::copy_rows(simd, result, value);
        }
        for (n, stage) in stages.iter().enumerate() {
            let Some(Stage { op, reversed }) = *stage else {
                continue;
            };
            let dst = if n == 0 && stages[1].is_some() {
                between
            } else {
                result
            };
            let other = self.source::<L>(n + 1, Some(op), target, b);
            let [left, right] = if reversed {
                [other, value]
            } else {
                [value, other]
            };
            L::combine_rows(simd, op, dst, left, right);
            value = Source::Grid(dst);
        }
        if target.is_none() {
            self.store(lanes);
        }
    }

    pub fn select<L: Lane>(&mut self, when: bool, [a, b, c]: [&mut Buffer; 3]) {
        let width = self.compute.dst.len();
        let predicates = self.input::<L>(0, width, a);
        let values = self.input::<L>(1, width, b);
        let kept = self.destination::<L>(c);
        self.chip.simd.run(
            #[inline(always)]
            || {
                for ((kept, &predicate), &value) in kept.iter_mut().zip(&*predicates).zip(&*values)
                {
                    let is_taken = (predicate != L::default()) == when;
                    *kept = std::hint::select_unpredictable(is_taken, value, *kept);
                }
            },
        );
        self.store(kept);
    }
}
