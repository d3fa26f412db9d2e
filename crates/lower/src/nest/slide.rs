//! Where a convolution's taps fall on its input.

use super::Slide;

/// The evenly spaced positions at which one tap falls on the input, and where it falls.
#[derive(Debug, PartialEq, Eq)]
pub struct Hits {
    pub count: usize,
    pub first_position: usize,
    pub position_step: usize,
    pub first_input: usize,
    pub input_step: usize,
}

/// (first, count)
type Range = (usize, usize);

impl Slide {
    /// Counted in the dilated input, from its first element.
    fn place(&self, position: usize, tap: usize) -> i64 {
        (position * self.window.stride + tap * self.window.window_dilation) as i64
            - self.window.pad_low
    }

    /// The most elements of input that so many neighbouring positions and taps reach.
    pub fn reach(&self, positions: usize, taps: usize) -> usize {
        let spread = (self.place(positions - 1, taps - 1) - self.place(0, 0)) as usize;
        (spread / self.window.base_dilation + 1).min(self.size)
    }

    /// The stretch of input that some positions and taps reach, if any.
    pub fn inputs(&self, positions: Range, taps: Range) -> Option<Range> {
        let dilation = self.window.base_dilation as i64;
        let first = (self.place(positions.0, taps.0).max(0) + dilation - 1) / dilation;
        let last = self
            .place(positions.0 + positions.1 - 1, taps.0 + taps.1 - 1)
            .div_euclid(dilation);
        let count = last.min(self.size as i64 - 1) - first + 1;
        (count > 0).then_some((first as usize, count as usize))
    }

    pub fn hits(&self, (first, count): Range, tap: usize) -> Option<Hits> {
        let stride = self.window.stride;
        let dilation = self.window.base_dilation;
        let position_step = (1..dilation)
            .find(|step| (step * stride).is_multiple_of(dilation))
            .unwrap_or(dilation);
        let start = self.place(0, tap);
        let low = ((-start).max(0) as usize).div_ceil(stride).max(first);
        let high = (usize::try_from(((self.size - 1) * dilation) as i64 - start).ok()? / stride)
            .min(first + count - 1);
        let on_element = |position: &usize| self.place(*position, tap) % dilation as i64 == 0;
        let first_position = (low..=high).take(position_step).find(on_element)?;
        Some(Hits {
            count: (high - first_position) / position_step + 1,
            first_position,
            position_step,
            first_input: self.place(first_position, tap) as usize / dilation,
            input_step: position_step * stride / dilation,
        })
    }
}
