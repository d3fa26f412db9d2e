//! The matmul of microscaled values, in which each cell of the array holds four weights.
//!
//! As measured on Trainium3, a cell rounds the sum of each two products to 11 bits, and then the
//! sum of the two sums. In each quadrant of 32 rows, the first and third group of 8 rows are summed
//! in order, and so are the second and fourth. These eight runs are summed as a balanced tree.

use super::Simd;
use super::pairs::{CELL_COLUMNS, round_to_cell};

/// The rows that share a scale.
const GROUP: usize = 8;

impl Simd {
    /// One row of results. `weights` has four for each row of the array. Row `k` of each plane of
    /// the moving operand starts at `k * stride`, and can be read for a multiple of 16 columns. All
    /// values have been scaled.
    pub fn matmul_quads(
        self,
        weights: &[[f32; 4]],
        planes: [&[f32]; 4],
        stride: usize,
        out: &mut [f32],
    ) {
        self.run(
            #[inline(always)]
            || {
                for (panel, out) in out.chunks_mut(CELL_COLUMNS).enumerate() {
                    let mut runs = [[0.0f32; CELL_COLUMNS]; 8];
                    for (group, weights) in weights.chunks(GROUP).enumerate() {
                        let sums = &mut runs[group / 4 * 2 + group % 2];
                        for (row, &[w0, w1, w2, w3]) in (group * GROUP..).zip(weights) {
                            let at = row * stride + panel * CELL_COLUMNS;
                            let [x0, x1, x2, x3] =
                                planes.map(|plane| &plane[at..at + CELL_COLUMNS]);
                            for lane in 0..CELL_COLUMNS {
                                let first = round_to_cell(w0 * x0[lane] + w1 * x1[lane]);
                                let second = round_to_cell(w2 * x2[lane] + w3 * x3[lane]);
                                sums[lane] += round_to_cell(first + second);
                            }
                        }
                    }
                    for (lane, out) in out.iter_mut().enumerate() {
                        let quadrant = |n: usize| runs[2 * n][lane] + runs[2 * n + 1][lane];
                        *out = (quadrant(0) + quadrant(1)) + (quadrant(2) + quadrant(3));
                    }
                }
            },
        );
    }
}
