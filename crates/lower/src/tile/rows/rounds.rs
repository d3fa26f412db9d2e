//! The largest keys of each row, eight at a time, with `max8`, `find_index8` and `match_replace8`.
//!
//! Those compare in fp32, which holds only the high 24 bits of an s32. So wide keys take three
//! searches, each on numbers that are exact:
//!
//! 1. The high bits alone give the threshold: those of the last key that will be kept.
//! 2. The low bits decide only among keys at the threshold. So a search on the distance from it,
//!    plus the low bits where that is zero, finds the right keys, in the order of their high bits.
//! 3. Among those few, a count of the changes in the high bits stands for them, and leaves room for
//!    the low bits.

use opentrn_backend::ir::{AluOp, Dim, Dtype, Op, Scalar, View};

use super::{Batch, Tiler};
use crate::nest::Rows;
use crate::ranking::ROUND;

/// The bits of a wide key that fp32 has no room for.
const LOW_BITS: u32 = 0xff;

/// In a tile for each, the keys that a search found and where they were.
struct Found {
    keys: View,
    positions: Option<View>,
}

fn backwards(eight: View) -> View {
    eight.strided(ROUND as u64 - 1, [Dim::new(ROUND as u32, -1)])
}

impl Tiler<'_> {
    pub(super) fn rounds(&mut self, step: &Rows, batch: Batch) {
        let (input, length) = &step.inputs[0];
        let kept = step.outputs[0].1;
        let keys = self.fetch_run(&batch.window(input, 0, *length));
        let has_positions = step.outputs.len() > 1;
        let found = match keys.dtype {
            Dtype::F32 => self.search(batch, keys, kept, has_positions),
            _ => self.search_wide(batch, keys, kept, has_positions),
        };
        let results = [found.keys].into_iter().chain(found.positions);
        for ((output, _), result) in step.outputs.iter().zip(results) {
            self.store_run(&batch.window(output, 0, kept), result);
        }
    }

    /// On keys that fp32 holds.
    fn search(&mut self, batch: Batch, keys: View, kept: usize, has_positions: bool) -> Found {
        let mut results = |dtype| {
            let elements = (batch.each * kept) as u32;
            self.kernel.sbuf(dtype, keys.partitions.into(), elements)
        };
        let found = Found {
            keys: results(Dtype::F32),
            positions: has_positions.then(|| results(Dtype::U32)),
        };
        for n in 0..batch.each {
            let mut src = batch.row(keys, n);
            for first in (0..kept).step_by(ROUND) {
                let eight = |tile| batch.row(tile, n).run(first as u64, ROUND as u32);
                let values = eight(found.keys);
                self.kernel.push(Op::Max8 { dst: values, src });
                if let Some(positions) = found.positions {
                    // The instruction gives the first match to the last of equal values.
                    self.kernel.push(Op::FindIndex8 {
                        dst: backwards(eight(positions)),
                        src,
                        values: backwards(values),
                    });
                }
                if first + ROUND < kept {
                    let dst = self.tile_like(Dtype::F32, src);
                    self.kernel.push(Op::MatchReplace8 {
                        dst,
                        src,
                        values,
                        fill: f32::MIN.into(),
                    });
                    src = dst;
                }
            }
        }
        found
    }

    fn search_wide(&mut self, batch: Batch, keys: View, kept: usize, has_positions: bool) -> Found {
        let only = |bits| [(AluOp::And, Scalar::bits(bits))];
        let high = self.on_bits(keys, &only(!LOW_BITS));
        let low = self.on_bits(keys, &only(LOW_BITS));
        let highest = self.search(batch, high, kept, false).keys;

        let length = keys.elements() as u32 / batch.each as u32;
        let by_rows = [
            Dim::new(batch.each as u32, kept as i32),
            Dim::new(length, 0),
        ];
        let thresholds = highest.strided(kept as u64 - 1, by_rows);
        let distance = self.combined(Dtype::F32, AluOp::Subtract, high, thresholds);
        let deciding = self.combined_twice(distance, (AluOp::Eq, 0.0), (AluOp::Multiply, low));
        let nearness = self.combined(Dtype::F32, AluOp::Add, distance, deciding);
        let positions = self.search(batch, nearness, kept, true).positions;
        let positions = positions.expect("they were asked for");
        let chosen = self.looked_up(batch, keys, positions);

        // The count runs on from one row of a partition to the next, which changes no row's order.
        let count = chosen.elements() as u32;
        let changes = self.tile_like(Dtype::F32, chosen);
        self.kernel.memset(changes.run(0, 1), 0);
        let [later, earlier] = [1, 0].map(|start| highest.run(start, count - 1));
        self.kernel
            .tensor_tensor(AluOp::Ne, changes.run(1, count - 1), later, earlier);
        let classes = self.tile_like(Dtype::F32, chosen);
        self.accumulate_along(AluOp::Add, classes, changes, -((LOW_BITS + 1) as f32));
        let low = self.on_bits(chosen, &only(LOW_BITS));
        let ranks = self.combined(Dtype::F32, AluOp::Add, classes, low);
        let order = self.search(batch, ranks, kept, true).positions;
        let order = order.expect("they were asked for");
        Found {
            keys: self.looked_up(batch, chosen, order),
            positions: has_positions.then(|| self.looked_up(batch, positions, order)),
        }
    }
}
