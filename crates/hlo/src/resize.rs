//! Where a resized image takes its pixels from, as in TensorFlow's and torch-xla's resize
//! operations.

/// How positions along one dimension of the result map to the original's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sampling {
    /// Position `i` lies at `i * from / to`.
    Scaled,
    /// The first and last pixels of both coincide.
    AlignedCorners,
    /// The outer edges of both coincide, and a pixel is its centre.
    HalfPixel,
}

impl Sampling {
    /// The pixel that position `at` of `to` is a copy of, among `from`.
    pub fn nearest(self, at: usize, from: usize, to: usize) -> usize {
        let (numerator, denominator) = self.place(at, from, to);
        let rounding = if self == Self::Scaled {
            0
        } else {
            denominator / 2
        };
        ((numerator + rounding) / denominator) as usize
    }

    /// The two pixels that a position lies between, and the share of the second.
    pub fn between(self, at: usize, from: usize, to: usize) -> ([usize; 2], f64) {
        let (numerator, denominator) = self.place(at, from, to);
        let first = (numerator / denominator) as usize;
        (
            [first, (first + 1).min(from - 1)],
            (numerator % denominator) as f64 / denominator as f64,
        )
    }

    /// A fraction with an even denominator, kept within the original.
    fn place(self, at: usize, from: usize, to: usize) -> (u128, u128) {
        let [at, from, to] = [at, from, to].map(|n| n as u128);
        let (numerator, denominator) = match self {
            Self::Scaled => (2 * at * from, 2 * to),
            Self::AlignedCorners => (2 * at * (from - 1), 2 * (to - 1).max(1)),
            Self::HalfPixel => (((2 * at + 1) * from).saturating_sub(to), 2 * to),
        };
        (numerator.min((from - 1) * denominator), denominator)
    }
}
