//! The product of microscaled operands.

use opentrn_isa::Chip;

use super::matmul::{add_to_psum, padded_row};
use super::{Portion, Scratch};
use crate::memory::View;
use crate::operation::{Product, QUAD};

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
    pub(super) fn matmul_mx(self, product: Product) {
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
        let depth = product.depth;
        let columns = compute.dst.len();
        let [src, weights] =
            [0, 1].map(|n| compute.inputs[n].view().expect("a matmul has two operands"));

        let stride = padded_row(columns);
        let moving = a.take::<f32>(QUAD * depth * stride);
        for (n, values) in moving.chunks_mut(depth * stride).enumerate() {
            plane(src, n).read(chip, 0..depth, values, stride, staging);
        }
        let planes = std::array::from_fn(|n| &moving[n * depth * stride..]);
        let all_weights = c.take::<f32>(depth * weights.len());
        weights.read(chip, 0..depth, all_weights, weights.len(), staging);

        let sums = b.take::<f32>(rows.len() * columns);
        for (column, out) in rows.clone().zip(sums.chunks_mut(columns)) {
            let mut cells = [[0.0; QUAD]; Chip::PARTITIONS];
            for (cell, row) in cells.iter_mut().zip(all_weights.chunks(weights.len())) {
                *cell = std::array::from_fn(|n| row[n * compute.partitions + column]);
            }
            chip.simd.matmul_quads(&cells[..depth], planes, stride, out);
        }
        add_to_psum(chip, &compute.dst, rows, product, sums, c, staging);
    }
}
