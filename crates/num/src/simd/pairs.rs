//! The matmul of fp8's double-row mode, in which each cell of the array holds two weights.
//!
//! As measured on Trainium3, a cell adds its two exact products and rounds them to 11 bits. The
//! cells' results are then summed as in any matmul: each run of 32 rows in order, and the four runs
//! as a balanced tree.

use super::Simd;

const RUN: usize = 32;
/// The columns that are summed side by side.
pub const CELL_COLUMNS: usize = 16;
/// The mantissa bits of fp32 that a cell drops.
const DROPPED_BITS: u32 = 13;

#[inline(always)]
pub(super) fn round_to_cell(sum: f32) -> f32 {
    let bits = sum.to_bits();
    let half_to_even = (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1);
    f32::from_bits(bits.wrapping_add(half_to_even) >> DROPPED_BITS << DROPPED_BITS)
}

impl Simd {
    /// One row of results. `weights` has a pair for each row of the array. Row `k` of each plane of
    /// the moving operand starts at `k * stride`, and can be read for a multiple of 16 columns. All
    /// values are those of fp8.
    pub fn matmul_pairs(
        self,
        weights: &[[f32; 2]],
        [first, second]: [&[f32]; 2],
        stride: usize,
        out: &mut [f32],
    ) {
        self.run(
            #[inline(always)]
            || {
                for (panel, out) in out.chunks_mut(CELL_COLUMNS).enumerate() {
                    let mut runs = [[0.0f32; CELL_COLUMNS]; 4];
                    for (number, (sums, weights)) in
                        runs.iter_mut().zip(weights.chunks(RUN)).enumerate()
                    {
                        for (row, &[w0, w1]) in (number * RUN..).zip(weights) {
                            let at = row * stride + panel * CELL_COLUMNS;
                            let x0 = &first[at..at + CELL_COLUMNS];
                            let x1 = &second[at..at + CELL_COLUMNS];
                            for lane in 0..CELL_COLUMNS {
                                // Where fp32 rounds this sum, one product is too small to change
                                // the cell's result.
                                sums[lane] += round_to_cell(w0 * x0[lane] + w1 * x1[lane]);
                            }
                        }
                    }
                    for (lane, out) in out.iter_mut().enumerate() {
                        *out = (runs[0][lane] + runs[1][lane]) + (runs[2][lane] + runs[3][lane]);
                    }
                }
            },
        );
    }
}
