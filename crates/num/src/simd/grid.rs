//! Rows of elements that lie a pitch apart, and the one loop that goes over them.
//!
//! The loop takes a strip of each operand into registers, widens it, computes, narrows and stores.
//! It reads a strip before it writes it, so a result may take the place of an operand. No slice
//! ever spans two rows, since other threads may be at work on the bytes between.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use bytemuck::Pod;

use crate::{Element, Lane};

/// The lanes of one AVX-512 register, or two of AVX2.
const STRIP: usize = 16;

/// Like a slice of `Cell`s, it may be copied and overlap others, and stays on its thread.
#[derive(Clone, Copy, Debug)]
pub struct Grid<'a> {
    start: *mut u8,
    pitch: usize,
    rows: usize,
    width: usize,
    element: Element,
    is_writable: bool,
    owner: PhantomData<&'a [Cell<u8>]>,
}

impl<'a> Grid<'a> {
    /// `rows` rows of `width` elements, each `pitch` bytes after the one before.
    ///
    /// # Safety
    /// For `'a` the rows may be read, and written if `is_writable`. While a kernel is given the
    /// grid, no slice of its bytes is alive and no other thread writes them, nor reads what the
    /// kernel writes.
    pub unsafe fn new(
        start: *mut u8,
        pitch: usize,
        [rows, width]: [usize; 2],
        element: Element,
        is_writable: bool,
    ) -> Grid<'a> {
        Grid {
            start,
            pitch,
            rows,
            width,
            element,
            is_writable,
            owner: PhantomData,
        }
    }

    /// The rows of `width` lanes that follow each other in `lanes`.
    pub fn of<L: Lane>(lanes: &'a [L], width: usize) -> Grid<'a> {
        Grid {
            start: lanes.as_ptr().cast_mut().cast(),
            pitch: width * size_of::<L>(),
            rows: lanes.len().checked_div(width).unwrap_or(0),
            width,
            element: L::ELEMENT,
            is_writable: false,
            owner: PhantomData,
        }
    }

    pub fn of_mut<L: Lane>(lanes: &'a mut [L], width: usize) -> Grid<'a> {
        let shape = Grid::of(lanes, width);
        Grid {
            pitch: shape.pitch,
            rows: shape.rows,
            width,
            element: L::ELEMENT,
            is_writable: true,
            start: lanes.as_mut_ptr().cast(),
            owner: PhantomData,
        }
    }

    pub fn element(&self) -> Element {
        self.element
    }

    fn row_bytes(&self) -> usize {
        self.width * self.element.bytes()
    }

    /// Whether writing `self` strip by strip changes nothing of `source` before it is read.
    pub fn spares(&self, source: &Grid) -> bool {
        let hull = |grid: &Grid| {
            let last_row = grid.start.addr() + grid.rows.saturating_sub(1) * grid.pitch;
            grid.start.addr()..last_row + grid.row_bytes()
        };
        let written = hull(self);
        let read = hull(source);
        if written.end <= read.start || read.end <= written.start {
            return true;
        }
        if self.pitch != source.pitch || self.pitch == 0 {
            return false;
        }
        let shift = read.start.wrapping_sub(written.start) as isize;
        let column = shift.rem_euclid(self.pitch as isize) as usize;
        let is_in_place = shift == 0 && source.element.bytes() >= self.element.bytes();
        let fits = column + source.row_bytes() <= self.pitch;
        fits && (is_in_place || column >= self.row_bytes())
    }
}

/// An operand of an element-wise kernel.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a, L> {
    Grid(Grid<'a>),
    /// One value for each row.
    Column(&'a [L]),
    Constant(L),
}

impl<L: Lane> Source<'_, L> {
    /// The type in which a kernel finds it.
    pub(crate) fn element(&self) -> Element {
        match self {
            Source::Grid(grid) => grid.element,
            _ => L::ELEMENT,
        }
    }

    /// Panics unless it has `S`s for all of `dst`.
    #[inline(always)]
    fn check<S>(&self, dst: &Grid) {
        let covers = match self {
            Source::Grid(grid) => grid.rows >= dst.rows && grid.width >= dst.width,
            Source::Column(values) => values.len() >= dst.rows,
            Source::Constant(_) => true,
        };
        assert!(covers && self.element().bytes() == size_of::<S>());
    }

    /// Where a row starts, and a mask for positions in it. A single value is spread over `spread`,
    /// and then every position is 0.
    #[inline(always)]
    fn row<S>(&self, row: usize, spread: &mut [L; STRIP]) -> (*const S, usize) {
        *spread = match *self {
            Source::Grid(grid) => {
                return (grid.start.wrapping_add(row * grid.pitch).cast(), usize::MAX);
            }
            Source::Column(values) => [values[row]; STRIP],
            Source::Constant(value) => [value; STRIP],
        };
        (spread.as_ptr().cast(), 0)
    }
}

/// A way to keep a lane in memory.
pub(crate) trait Stored<L>: Pod {
    fn to_lane(self) -> L;
    fn from_lane(lane: L) -> Self;
}

/// `dst = function(left, right)`, where `function_for` gives the function of each row.
#[inline(always)]
pub(crate) fn zip<L, Left, Right, Dst, Function>(
    dst: Grid,
    left: Source<L>,
    right: Source<L>,
    function_for: impl Fn(usize) -> Function,
) where
    L: Lane,
    Left: Stored<L>,
    Right: Stored<L>,
    Dst: Stored<L>,
    Function: Fn(L, L) -> L,
{
    assert!(dst.is_writable && dst.element.bytes() == size_of::<Dst>());
    left.check::<Left>(&dst);
    right.check::<Right>(&dst);
    let mut left_spread = [L::default(); STRIP];
    let mut right_spread = [L::default(); STRIP];
    for row in 0..dst.rows {
        let operands = Operands {
            left: left.row::<Left>(row, &mut left_spread),
            right: right.row::<Right>(row, &mut right_spread),
        };
        let out = dst.start.wrapping_add(row * dst.pitch).cast::<Dst>();
        let function = function_for(row);
        // SAFETY: every strip lies within the row, which the checks found in each operand.
        unsafe {
            let Some(last) = dst.width.checked_sub(STRIP) else {
                for at in 0..dst.width {
                    let [result] = operands.strip::<L, Dst, 1>(at, &function);
                    out.add(at).write_unaligned(result);
                    keep_rounds_apart();
                }
                continue;
            };
            // The last strip may overlap the one before, so it is read before that is written.
            let tail = operands.strip::<L, Dst, STRIP>(last, &function);
            let mut at = 0;
            while at < last {
                let results = operands.strip::<L, Dst, STRIP>(at, &function);
                out.add(at).cast::<[Dst; STRIP]>().write_unaligned(results);
                at += STRIP;
                keep_rounds_apart();
            }
            out.add(last).cast::<[Dst; STRIP]>().write_unaligned(tail);
        }
    }
}

/// Emits nothing. It keeps the optimiser from vectorising across a loop's rounds, which would take
/// each strip apart again.
#[inline(always)]
fn keep_rounds_apart() {
    compiler_fence(Ordering::SeqCst);
}

/// One row of two operands, as [`Source::row`] gives them.
struct Operands<Left, Right> {
    left: (*const Left, usize),
    right: (*const Right, usize),
}

impl<Left, Right> Operands<Left, Right> {
    /// # Safety
    /// Both rows have `N` elements from `at` on, and `N` is at most [`STRIP`].
    #[inline(always)]
    unsafe fn strip<L, Dst, const N: usize>(
        &self,
        at: usize,
        function: &impl Fn(L, L) -> L,
    ) -> [Dst; N]
    where
        Left: Stored<L>,
        Right: Stored<L>,
        Dst: Stored<L>,
    {
        let mut results = [Dst::zeroed(); N];
        let left = self.left.0.wrapping_add(at & self.left.1);
        let right = self.right.0.wrapping_add(at & self.right.1);
        let mut lane = 0;
        while lane < N {
            // SAFETY: the caller's promise.
            let (a, b) = unsafe {
                (
                    left.add(lane).read_unaligned(),
                    right.add(lane).read_unaligned(),
                )
            };
            results[lane] = Dst::from_lane(function(a.to_lane(), b.to_lane()));
            lane += 1;
        }
        results
    }
}

/// What the Tensor Engine's kernels need.
impl<'a> Grid<'a> {
    /// `rows` rows of `width` elements in `bytes`, each `pitch` bytes after the one before.
    pub fn over(bytes: &'a [u8], pitch: usize, sides: [usize; 2], element: Element) -> Grid<'a> {
        // SAFETY: the rows are found to lie in the slice, which nothing writes for `'a`.
        unsafe { Grid::new(bytes.as_ptr().cast_mut(), pitch, sides, element, false) }
            .within(bytes.len())
    }

    /// [`Grid::over`], for writing.
    pub fn over_mut(
        bytes: &'a mut [u8],
        pitch: usize,
        sides: [usize; 2],
        element: Element,
    ) -> Grid<'a> {
        // SAFETY: the rows are found to lie in the slice, which nothing else reaches for `'a`.
        unsafe { Grid::new(bytes.as_mut_ptr(), pitch, sides, element, true) }.within(bytes.len())
    }

    fn within(self, bytes: usize) -> Grid<'a> {
        let last_row = self.rows.saturating_sub(1).saturating_mul(self.pitch);
        let row_bytes = self.width.saturating_mul(self.element.bytes());
        assert!(last_row.saturating_add(row_bytes) <= bytes);
        self
    }

    /// How many rows it has, and how many elements in each.
    #[inline]
    pub fn sides(&self) -> [usize; 2] {
        [self.rows, self.width]
    }

    /// Some elements of some rows.
    #[inline]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Grid<'a> {
        assert!(rows.end <= self.rows && columns.end <= self.width);
        Grid {
            start: self.at(rows.start, columns.start * self.element.bytes()),
            rows: rows.len(),
            width: columns.len(),
            ..self
        }
    }

    /// Whether they have no byte in common.
    pub fn is_apart(&self, other: &Grid) -> bool {
        self.start != other.start && self.spares(other)
    }

    #[inline(always)]
    pub(super) fn pitch(&self) -> usize {
        self.pitch
    }

    #[inline(always)]
    pub(super) fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// An address that need not be in bounds.
    #[inline(always)]
    pub(super) fn at(&self, row: usize, byte: usize) -> *mut u8 {
        self.start
            .wrapping_add(row.wrapping_mul(self.pitch).wrapping_add(byte))
    }

    /// Lends a row to a closure that is `Send`, and so holds no grid through which to write it.
    #[inline]
    pub(super) fn read<R>(&self, row: usize, reader: impl FnOnce(&[u8]) -> R + Send) -> R {
        assert!(row < self.rows);
        // SAFETY: the row exists, and nothing writes it meanwhile.
        reader(unsafe { std::slice::from_raw_parts(self.at(row, 0), self.row_bytes()) })
    }
}
