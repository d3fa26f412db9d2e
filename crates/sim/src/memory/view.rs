//! On-chip memories, and operands in them.

use std::ops::Range;

use opentrn_isa::Chip;
use opentrn_num::simd::Simd;
use opentrn_num::{Element, Lane, Noise};

use super::{Buffer, ByteStream, Loop, Region, Rows};

/// The memories of one core. Each has a row for each of the 128 partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Sbuf,
    Psum,
    /// What the engines keep between instructions; see [`crate::operation::state`].
    State,
    /// Copies of weights that the Tensor Engine cannot read in SBUF, one after another.
    Weights,
    /// What passes between the parts of one instruction; see [`crate::sequence`].
    Staging,
}

impl Space {
    pub const ALL: [Space; 5] = [
        Space::Sbuf,
        Space::Psum,
        Space::State,
        Space::Weights,
        Space::Staging,
    ];
    /// In each row: twice a partition of SBUF.
    pub const STAGING_BYTES: usize = 512 << 10;
    pub const WEIGHT_COPIES: usize = 128;

    /// Bytes between rows on the host. The padding spreads one column over the cache's sets.
    pub const fn stride(self) -> usize {
        match self {
            Space::Sbuf => (256 << 10) + 4672,
            Space::Psum => (16 << 10) + 1088,
            Space::Staging => Space::STAGING_BYTES + 4672,
            Space::State => 2880,
            Space::Weights => Buffer::pitch(4 * Chip::PARTITIONS),
        }
    }

    pub const fn bytes(self) -> usize {
        Chip::PARTITIONS
            * self.stride()
            * if matches!(self, Space::Weights) {
                Space::WEIGHT_COPIES
            } else {
                1
            }
    }
}

// An address has room for no more, and `Used` has a bit for each KiB of that.
const _: () = {
    let mut chip = 0;
    while chip < Chip::ALL.len() {
        assert!(
            Chip::ALL[chip].sbuf_bytes <= 256 << 10,
            "a partition of SBUF has at most 256 KiB"
        );
        chip += 1;
    }
};

/// One core's memories, in the order of [`Space::ALL`], and the instructions with which to reach
/// them.
#[derive(Clone, Copy)]
pub(crate) struct OnChip<'a> {
    pub regions: [Region<'a>; Space::ALL.len()],
    pub simd: Simd,
    /// What the instruction rounds its results with, in place of to nearest even.
    pub noise: Option<Noise>,
    pub saturates_fp8: bool,
}

impl OnChip<'_> {
    #[inline]
    pub fn narrowing(self) -> Narrowing {
        Narrowing {
            simd: self.simd,
            saturates_fp8: self.saturates_fp8,
        }
    }
}

/// How every engine and every transfer turns lanes into elements.
#[derive(Clone, Copy)]
pub(crate) struct Narrowing {
    pub simd: Simd,
    pub saturates_fp8: bool,
}

impl Narrowing {
    /// Rounds results to their element, in the program's fp8 mode.
    #[inline]
    pub fn narrow<L: Lane>(
        self,
        element: Element,
        noise: Option<Noise>,
        values: &[L],
        bytes: &mut [u8],
    ) {
        L::narrow_with(self.simd, element, noise, values, bytes);
        if self.saturates_fp8 {
            L::saturate_fp8(element, values, bytes);
        }
    }
}

/// The same elements in each of several rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct View {
    pub space: Space,
    pub element: Element,
    pub partition: u8,
    pub offset: u32,
    /// Elements in one row.
    pub len: u32,
    /// Counts, and steps in elements. Innermost first.
    pub loops: [(u16, i16); 4],
}

impl View {
    pub fn row(space: Space, element: Element, offset: u32, len: u16) -> View {
        View {
            space,
            element,
            partition: 0,
            offset,
            len: len.into(),
            loops: [(len, 1), (1, 0), (1, 0), (1, 0)],
        }
    }

    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn raw(self) -> View {
        View {
            element: self.element.raw(),
            ..self
        }
    }

    #[inline]
    pub fn byte_loops(&self) -> [Loop; 4] {
        let size = self.element.bytes() as isize;
        let mut loops = [Loop::ONCE; 4];
        for (each, &(count, step)) in loops.iter_mut().zip(&self.loops) {
            each.count = count.into();
            each.step = isize::from(step) * size;
        }
        loops
    }

    /// From the lowest byte of a row that it touches to past the highest.
    #[inline]
    pub fn extent(&self) -> Range<i64> {
        let size = self.element.bytes() as i64;
        let mut extent = i64::from(self.offset)..i64::from(self.offset) + size;
        for &(count, step) in &self.loops {
            let reach = i64::from(count.saturating_sub(1)) * i64::from(step) * size;
            extent.start += reach.min(0);
            extent.end += reach.max(0);
        }
        extent
    }

    /// Its one element, if it has no other.
    #[inline]
    pub fn as_column(&self) -> Option<View> {
        let stands_still = |&(count, step): &(u16, i16)| count == 1 || step == 0;
        self.loops.iter().all(stands_still).then(|| View {
            partition: self.partition,
            ..View::row(self.space, self.element, self.offset, 1)
        })
    }

    /// Whether the elements of a row follow each other.
    #[inline]
    pub fn is_dense(&self) -> bool {
        let mut run = 1;
        self.loops.iter().all(|&(count, step)| {
            let follows = count == 1 || i64::from(step) == run;
            run *= i64::from(count);
            follows
        })
    }

    /// Where the given rows, counted from the view's first, lie on the host.
    #[inline]
    pub fn stream(&self, rows: Range<usize>) -> ByteStream {
        let pitch = self.space.stride();
        self.stream_from(self.start() + rows.start * pitch, pitch, rows.len())
    }

    /// Where the first row starts in its memory.
    #[inline]
    pub fn start(&self) -> usize {
        usize::from(self.partition) * self.space.stride() + self.offset as usize
    }

    #[inline]
    pub(super) fn stream_from(&self, start: usize, pitch: usize, rows: usize) -> ByteStream {
        let loops = self.byte_loops().into_iter().chain([Loop {
            count: rows,
            step: pitch as isize,
        }]);
        ByteStream::new(start, self.element.bytes(), loops).expect("five loops fit")
    }

    /// Row `n` goes to `out[n * stride..]`.
    pub fn read<L: Lane>(
        &self,
        chip: OnChip,
        rows: Range<usize>,
        out: &mut [L],
        stride: usize,
        staging: &mut Buffer,
    ) {
        Rows::of(chip, self).read(self, chip.simd, rows, out, stride, staging);
    }

    /// The instruction's noise for the elements of these rows, which is the same however the rows
    /// are shared out.
    pub fn noise(&self, chip: OnChip, rows: &Range<usize>) -> Option<Noise> {
        chip.noise.map(|noise| noise.after(rows.start * self.len()))
    }

    /// `values` holds the rows one after another.
    pub fn write<L: Lane>(
        &self,
        chip: OnChip,
        rows: Range<usize>,
        values: &[L],
        staging: &mut Buffer,
    ) {
        Rows::of(chip, self).write(self, chip, rows, values, staging);
    }
}
