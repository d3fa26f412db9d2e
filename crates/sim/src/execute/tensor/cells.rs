//! Products in which each cell of the array holds several weights: two of fp8 in double-row mode,
//! or four that are microscaled.

use std::array::from_fn;

use opentrn_num::simd::{CELL_COLUMNS, Simd};

use super::multiply::store_sums;
use crate::execute::{Portion, Scratch};
use crate::memory::{Buffer, View};
use crate::operation::{Computation, Product, QUAD};

/// One row of sums from the cells of one column, and the planes of the other operand.
type Kernel<const N: usize> = fn(Simd, &[[f32; N]], [&[f32]; N], usize, &mut [f32]);

/// Plane `n` of a staged operand: the nth of the four values of each of its elements.
pub(crate) fn plane(operand: &View, n: usize) -> View {
    let len = operand.loops[0].0;
    let step = operand.loops[1].1;
    let offset = operand.offset + 4 * n as u32 * step as u32;
    View {
        partition: operand.partition,
        ..View::row(operand.space, operand.element, offset, len)
    }
}

impl Portion<'_> {
    pub(in crate::execute) fn by_cells(self) {
        let factors = self.compute.factors();
        match self.compute.computation {
            Computation::MatmulMx(product) => {
                let planes = factors.map(|operand| from_fn(|n| plane(operand, n)));
                self.sum_cells::<QUAD>(product, planes, Simd::matmul_quads);
            }
            Computation::Matmul(product) => {
                let second = |n: usize| *self.compute.inputs[2 + n].view().expect("it has planes");
                let planes = [0, 1].map(|n| [*factors[n], second(n)]);
                self.sum_cells(product, planes, Simd::matmul_pairs);
            }
            _ => unreachable!("only a product has cells"),
        }
    }

    /// A cell is the same whichever operand is which, so vectors lie along the wider one.
    fn sum_cells<const N: usize>(
        self,
        Product { depth, adds, .. }: Product,
        [moving, weights]: [[View; N]; 2],
        kernel: Kernel<N>,
    ) where
        [f32; N]: bytemuck::Pod,
    {
        let Portion {
            compute,
            chip,
            rows,
            scratch,
        } = self;
        let Scratch {
            lanes: [a, b, c],
            staging,
            ..
        } = scratch;
        let columns = compute.dst.len();
        let weights = weights.map(|plane| {
            let offset = plane.offset + (rows.start * plane.element.bytes()) as u32;
            View {
                partition: plane.partition,
                ..View::row(plane.space, plane.element, offset, rows.len() as u16)
            }
        });
        let is_swapped = columns < CELL_COLUMNS && columns < rows.len();
        let ([narrow, wide], [narrow_step, wide_step]) = match is_swapped {
            true => ([moving, weights], [1, columns]),
            false => ([weights, moving], [columns, 1]),
        };

        let count = narrow[0].len();
        let cells = c.take::<[f32; N]>(count * depth);
        for (n, plane) in narrow.iter().enumerate() {
            let values = a.take::<f32>(depth * count);
            plane.read(chip, 0..depth, values, count, staging);
            for (column, cells) in cells.chunks_mut(depth).enumerate() {
                let values = values[column..].iter().step_by(count);
                cells
                    .iter_mut()
                    .zip(values)
                    .for_each(|(cell, x)| cell[n] = *x);
            }
        }
        let width = wide[0].len();
        let stride = Buffer::pitch(4 * width) / 4;
        let values = a.take::<f32>(N * depth * stride);
        for (plane, values) in wide.iter().zip(values.chunks_mut(depth * stride)) {
            plane.read(chip, 0..depth, values, stride, staging);
        }

        // A few columns at a time, so that they stay in the first-level cache.
        let sums = b.take::<f32>(rows.len() * columns);
        for first in (0..width).step_by(CELL_COLUMNS) {
            let planes = from_fn(|n| &values[n * depth * stride + first..]);
            let out = &mut [0.0; CELL_COLUMNS][..CELL_COLUMNS.min(width - first)];
            for (number, cells) in cells.chunks(depth).enumerate() {
                kernel(chip.simd, cells, planes, stride, out);
                for (column, &sum) in (first..).zip(&*out) {
                    sums[number * narrow_step + column * wide_step] = sum;
                }
            }
        }
        store_sums(chip, &compute.dst, rows, adds, sums, [a, c, staging]);
    }
}
