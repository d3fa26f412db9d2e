//! Kernels that move values between partitions.

use opentrn_num::Lane;

use super::{Scratch, Work, load};

/// The vector engine moves values only within groups of this many partitions.
const GROUP: usize = 32;
/// The selector of a partition that is left as it is.
const KEEP: u8 = 0xff;

impl Work<'_> {
    pub(super) fn shuffle(self, selectors: &[u8; GROUP]) {
        let Work { compute, chip, rows, scratch: Scratch { lanes: [a, ..], staging } } = self;
        let width = compute.dst.len();
        let values = a.take::<i64>(rows.len() * width);
        load(&compute.inputs[0], chip, rows.clone(), width, values, staging);
        for row in rows.filter(|row| selectors[row % GROUP] != KEEP) {
            let source = row / GROUP * GROUP + usize::from(selectors[row % GROUP]) % GROUP;
            compute.dst.write(chip, row..row + 1, &values[source * width..][..width], staging);
        }
    }

    /// Transposes each 32 by 32 block. A shorter destination takes the first elements.
    pub(super) fn transpose(self, mask: Option<&[u8; GROUP]>) {
        let Work { compute, chip, rows, scratch: Scratch { lanes: [a, b, _], staging } } = self;
        let (width, kept) = (compute.inputs[0].len(), compute.dst.len());
        let (values, transposed) = (a.take::<i64>(rows.len() * width), b.take(rows.len() * kept));
        load(&compute.inputs[0], chip, rows.clone(), width, values, staging);
        for (row, out) in transposed.chunks_mut(kept).enumerate() {
            let first = row / GROUP * GROUP * width + row % GROUP;
            for (column, out) in out.iter_mut().enumerate() {
                *out = values[first + column % GROUP * width + column / GROUP * GROUP];
            }
        }
        let Some(mask) = mask else { return compute.dst.write(chip, rows, transposed, staging) };
        for row in rows.filter(|row| mask[row % GROUP] != KEEP) {
            compute.dst.write(chip, row..row + 1, &transposed[row * kept..][..kept], staging);
        }
    }

    /// Combines the partitions in order and then, for a single result, the elements in order.
    pub(super) fn lane_reduce<L: Lane>(self, op: L::Op, finish: impl Fn(L) -> L) {
        let Work { compute, chip, rows, scratch: Scratch { lanes: [a, b, _], staging } } = self;
        let width = compute.inputs[0].len();
        let (totals, next) = (a.take::<L>(width), b.take(width));
        load(&compute.inputs[0], chip, 0..1, width, totals, staging);
        for row in rows.skip(1) {
            load(&compute.inputs[0], chip, row..row + 1, width, next, staging);
            L::combine(chip.simd, op, totals, next);
        }
        let results = &mut next[..compute.dst.len()];
        L::fold(chip.simd, op, totals, width / results.len(), results, false);
        results.iter_mut().for_each(|result| *result = finish(*result));
        compute.dst.write(chip, 0..1, results, staging);
    }
}
