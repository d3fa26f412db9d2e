//! Computations that move values between partitions.

use opentrn_num::Lane;

use super::{Portion, Scratch, load};
use crate::operation::AcrossRows;

/// The vector engine moves values only within groups of this many partitions.
const GROUP: usize = 32;
/// Each of GPSIMD's eight cores serves this many partitions.
const CORE_ROWS: usize = 16;
/// The selector of a partition that is left as it is.
const KEEP: u8 = 0xff;

impl Portion<'_> {
    pub(super) fn across(self, computation: AcrossRows, selectors: &[u8; GROUP]) {
        match computation {
            AcrossRows::LocalGather { run } => self.local_gather(run),
            AcrossRows::Nonzero => self.nonzero(),
            AcrossRows::Shuffle => self.shuffle(selectors),
            AcrossRows::Transpose { masked } => {
                self.transpose_blocks(|row| !masked || selectors[row % GROUP] != KEEP)
            }
            AcrossRows::LaneReduceFloats { op, scale } => self.lane_reduce(op, |x: f32| x * scale),
            AcrossRows::LaneReduceIntegers(op) => self.lane_reduce(op, |x: i64| x),
        }
    }

    fn shuffle(self, selectors: &[u8; GROUP]) {
        let Portion {
            compute,
            chip,
            rows,
            scratch:
                Scratch {
                    lanes: [a, ..],
                    staging,
                    ..
                },
        } = self;
        let width = compute.dst.len();
        let values = a.take::<i64>(rows.len() * width);
        load(
            &compute.inputs[0],
            chip,
            rows.clone(),
            width,
            values,
            staging,
        );
        for row in rows.filter(|row| selectors[row % GROUP] != KEEP) {
            let source = row / GROUP * GROUP + usize::from(selectors[row % GROUP]) % GROUP;
            compute.dst.write(
                chip,
                row..row + 1,
                &values[source * width..][..width],
                staging,
            );
        }
    }

    /// Indices are numbered down the 16 partitions first. One past the source's end gives zero.
    fn local_gather(self, run: usize) {
        let Portion {
            compute,
            chip,
            rows,
            scratch:
                Scratch {
                    lanes: [a, b, c],
                    staging,
                    ..
                },
        } = self;
        let size = compute.inputs[0].len();
        let columns = compute.inputs[1].len();
        let width = compute.dst.len();
        let values = a.take::<i64>(rows.len() * size);
        let indices = b.take::<i64>(rows.len() * columns);
        load(
            &compute.inputs[0],
            chip,
            rows.clone(),
            size,
            values,
            staging,
        );
        load(
            &compute.inputs[1],
            chip,
            rows.clone(),
            columns,
            indices,
            staging,
        );
        let gathered = c.take(rows.len() * width);
        for (row, (out, values)) in gathered
            .chunks_mut(width)
            .zip(values.chunks(size))
            .enumerate()
        {
            let indices = &indices[row / CORE_ROWS * CORE_ROWS * columns..];
            for (column, out) in out.iter_mut().enumerate() {
                let index =
                    indices[column / run % CORE_ROWS * columns + column / run / CORE_ROWS] as usize;
                *out = values.get(index + column % run).copied().unwrap_or(0);
            }
        }
        compute.dst.write(chip, rows, gathered, staging);
    }

    /// The positions of the elements that are not zero, then padding, then their number.
    fn nonzero(self) {
        let Portion {
            compute,
            chip,
            rows,
            scratch:
                Scratch {
                    lanes: [a, b, _],
                    staging,
                    ..
                },
        } = self;
        let width = compute.inputs[0].len();
        for row in rows.step_by(CORE_ROWS).map(|row| row..row + 1) {
            let values = a.take::<f32>(width);
            let out = b.take::<i64>(width + 1);
            let mut scalars = [[0i64]; 2];
            load(
                &compute.inputs[0],
                chip,
                row.clone(),
                width,
                values,
                staging,
            );
            for (operand, scalar) in compute.inputs[1..].iter().zip(&mut scalars) {
                load(operand, chip, row.clone(), 1, scalar, staging);
            }
            let [[offset], [padding]] = scalars;
            out.fill(padding);
            let positions = (0..width).filter(|&position| values[position] != 0.0);
            out[width] = positions.clone().count() as i64;
            out.iter_mut()
                .zip(positions)
                .for_each(|(out, position)| *out = offset + position as i64);
            compute.dst.write(chip, row, out, staging);
        }
    }

    /// Combines the partitions in order and then, for a single result, the elements in order.
    fn lane_reduce<L: Lane>(self, op: L::Op, finish: impl Fn(L) -> L) {
        let Portion {
            compute,
            chip,
            rows,
            scratch:
                Scratch {
                    lanes: [a, b, _],
                    staging,
                    ..
                },
        } = self;
        let width = compute.inputs[0].len();
        let totals = a.take::<L>(width);
        let next = b.take(width);
        load(&compute.inputs[0], chip, 0..1, width, totals, staging);
        for row in rows.skip(1) {
            load(&compute.inputs[0], chip, row..row + 1, width, next, staging);
            L::combine(chip.simd, op, totals, next);
        }
        let results = &mut next[..compute.dst.len()];
        L::fold(chip.simd, op, totals, width / results.len(), results, false);
        results
            .iter_mut()
            .for_each(|result| *result = finish(*result));
        compute.dst.write(chip, 0..1, results, staging);
    }
}
