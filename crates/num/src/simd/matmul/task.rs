//! One matmul as its kernels see it, and how its sums reach the output.

use std::cell::OnceCell;

use super::{Matrix, SUM_BYTES, Stretch};
use crate::Buffer;
use crate::simd::vector::Vector;
use crate::simd::{Grid, Simd};

/// `out[m][n] (+)= sum over k of narrow[k][m] * wide[k][n]`
pub(super) struct Task<'a> {
    pub simd: Simd,
    pub narrow: Matrix<'a>,
    pub wide: Matrix<'a>,
    out: Grid<'a>,
    pub stretches: &'a [Stretch],
    pub accumulate: bool,
    /// Whether the operands are large enough for a sum to overflow. If not, the infinities and
    /// NaNs are their own.
    pub can_overflow: OnceCell<bool>,
}

/// One vector of columns. The last of a stretch ends where the stretch does, so that it may overlap
/// the one before.
#[derive(Clone, Copy)]
pub(super) struct Strip {
    /// Its first column in the operand.
    pub from: usize,
    /// Its first column in the output.
    pub to: usize,
    /// How many of its first lanes belong to the strip before.
    pub overlap: usize,
}

impl Strip {
    /// Replaces `strips` with those of `stretches`. A stretch that is shorter than a vector has
    /// been padded.
    pub fn cut(stretches: &[Stretch], lanes: usize, strips: &mut Vec<Strip>) {
        strips.clear();
        for stretch in stretches {
            strips.extend((0..stretch.len).step_by(lanes).map(|column| {
                let first = column.min(stretch.len.saturating_sub(lanes));
                Strip {
                    from: stretch.moving + first,
                    to: stretch.out + first,
                    overlap: column - first,
                }
            }));
        }
    }
}

impl<'a> Task<'a> {
    pub fn new(
        simd: Simd,
        [narrow, wide]: [Matrix<'a>; 2],
        out: Grid<'a>,
        stretches: &'a [Stretch],
        accumulate: bool,
    ) -> Task<'a> {
        Task {
            simd,
            narrow,
            wide,
            out,
            stretches,
            accumulate,
            can_overflow: OnceCell::new(),
        }
    }

    /// The same, with a wide operand that is plain.
    pub fn with_wide(self, copies: &'a mut [Buffer; 2]) -> Task<'a> {
        Task {
            wide: self.wide.made_plain(self.simd, copies),
            ..self
        }
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.out.sides()[0]
    }

    #[inline(always)]
    pub fn out_pitch(&self) -> usize {
        self.out.pitch()
    }

    /// The address of a sum.
    #[inline(always)]
    pub fn out(&self, row: usize, column: usize) -> *mut f32 {
        self.out.at(row, SUM_BYTES * column).cast()
    }

    /// Takes any vector of sums to the output.
    ///
    /// # Safety
    /// The processor has `V`, and the strip of that row lies within the output.
    #[inline(always)]
    pub unsafe fn finish<V: Vector>(&self, mut sums: V, row: usize, strip: Strip) {
        // SAFETY: the caller's promise, and no vector has more lanes than the array.
        unsafe {
            if !sums.is_finite() {
                let mut lanes = [0.0; Stretch::SHORTEST];
                sums.store(lanes.as_mut_ptr());
                self.mend(row, strip.from, &mut lanes[..V::LANES]);
                sums = V::load(lanes.as_ptr());
            }
            let out = self.out(row, strip.to);
            let old = V::load(out);
            let new = if self.accumulate { old.add(sums) } else { sums };
            old.first_lanes(strip.overlap, new.canonical()).store(out);
        }
    }
}
