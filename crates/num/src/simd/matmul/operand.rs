//! A matmul's operands, and the copies of them that a kernel needs when it cannot read them where
//! they lie.

use std::ops::Range;

use super::{ARRAY, ROWS_AHEAD, Stretch};

use crate::simd::vector::Vector;
use crate::simd::{Grid, Simd};
use crate::{Buffer, Element, FloatOp, Lane};

/// An operand, with a row for each row of the array that takes part.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub grid: Grid<'a>,

    /// Whether the grid's rows are the operand's columns.
    pub is_transposed: bool,
    pub change: Change,
}

/// What happens to each element on its way into the array.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Change {
    #[default]
    None,
    /// Only for `u8`.
    Subtract(u8),
    /// Only for fp32: an operation of one operand.
    Part(FloatOp),
    /// Only for fp32, each of whose elements is then two of bf16: the first (0) or the second (1).
    Half(u8),
    /// The same, for two of fp16.
    HalfOfF16(u8),
}

impl Change {
    /// Whether kernels widen such elements in their registers.
    pub(super) fn is_done_in_registers(self, element: Element) -> bool {
        use Element::{Bf16, F16, F32, F32R};
        matches!(
            (self, element),
            (Change::None, Bf16 | F16 | F32 | F32R) | (Change::Half(_), F32)
        )
    }
}

/// An element that kernels widen in their registers.
pub(super) trait Format {
    const BYTES: usize;
    /// # Safety
    /// As for [`Vector`].
    unsafe fn load<V: Vector>(from: *const u8) -> V;
}

macro_rules! formats {
    ($($name:ident, $bytes:literal, $from:ident => $vector:expr;)*) => {$(
        pub(super) struct $name;

        impl Format for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            unsafe fn load<V: Vector>($from: *const u8) -> V {
                // SAFETY: the trait's contract.
                unsafe { $vector }
            }
        }
    )*};
}
formats! {
    Bf16, 2, from => V::load_bf16(from);
    F16, 2, from => V::load_f16(from);
    F32, 4, from => V::load(from.cast());
    FirstHalf, 4, from => V::load(from.cast()).split_bf16()[0];
    SecondHalf, 4, from => V::load(from.cast()).split_bf16()[1];
}

/// Expands to `$body` with `$format` as the [`Format`] of a plain operand.
macro_rules! by_format {
    ($matrix:expr, $format:ident => $body:expr) => {
        by_format!($matrix, $format => $body,
            (_, $crate::simd::Change::Half(0)) => FirstHalf,
            (_, $crate::simd::Change::Half(_)) => SecondHalf,
            ($crate::Element::Bf16, _) => Bf16,
            ($crate::Element::F16, _) => F16,
            _ => F32)
    };
    ($matrix:expr, $format:ident => $body:expr, $($case:pat => $name:ident),*) => {
        match ($matrix.element(), $matrix.change) {
            $($case => {
                type $format = $crate::simd::matmul::operand::$name;
                $body
            })*
        }
    };
}
pub(super) use by_format;

impl<'a> Matrix<'a> {
    pub fn new(grid: Grid<'a>) -> Matrix<'a> {
        Matrix {
            grid,
            is_transposed: false,
            change: Change::None,
        }
    }

    /// Whether vectors can be read along its rows as they are.
    pub fn is_plain(&self) -> bool {
        !self.is_transposed && self.change.is_done_in_registers(self.element())
    }

    pub(super) fn element(&self) -> Element {
        self.grid.element()
    }

    /// Whether a plain operand's values are bf16.
    pub(super) fn holds_bf16(&self) -> bool {
        self.element() == Element::Bf16 || matches!(self.change, Change::Half(_))
    }

    pub(super) fn depth(&self) -> usize {
        self.grid.sides()[usize::from(self.is_transposed)]
    }

    pub(super) fn width(&self) -> usize {
        self.grid.sides()[usize::from(!self.is_transposed)]
    }

    pub fn columns(self, columns: Range<usize>) -> Matrix<'a> {
        let grid = match self.is_transposed {
            true => self.grid.part(columns, 0..self.depth()),
            false => self.grid.part(0..self.depth(), columns),
        };
        Matrix { grid, ..self }
    }

    /// Fills `values` with those of one of the grid's rows.
    fn widen(&self, simd: Simd, row: usize, values: &mut [f32]) {
        let element = self.element();
        (self.grid).read(row, |bytes| f32::widen(simd, element, bytes, values));
        match self.change {
            Change::None => {}
            Change::Subtract(zero) => values.iter_mut().for_each(|x| *x -= f32::from(zero)),
            Change::Half(half) => {
                for value in values {
                    *value = f32::from_bits(u32::from(half_of(value.to_bits(), half)) << 16);
                }
            }
            Change::HalfOfF16(half) => {
                for values in values.chunks_mut(ARRAY) {
                    let halves = &mut [0; ARRAY][..values.len()];
                    convert(bytemuck::cast_slice(values), halves, |word| {
                        half_of(u32::from_le_bytes(word), half)
                    });
                    f32::widen(simd, Element::F16, bytemuck::cast_slice(halves), values);
                }
            }
            Change::Part(op) => {
                for values in values.chunks_mut(ARRAY) {
                    f32::combine(simd, op, values, &[0.0; ARRAY][..values.len()]);
                }
            }
        }
    }

    /// Fills as many of `values` as it has rows.
    pub(super) fn read_column(&self, simd: Simd, column: usize, values: &mut [f32; ARRAY]) {
        let values = &mut values[..self.depth()];
        if self.is_transposed {
            return self.widen(simd, column, values);
        }
        let bytes = &mut [0; ARRAY * size_of::<u64>()];
        let grid = Grid::over_mut(bytes, 0, [1, values.len()], self.element());
        simd.transpose(self.columns(column..column + 1).grid, grid);
        Matrix { grid, ..*self }.widen(simd, 0, values);
    }

    /// The largest finite magnitude.
    pub(super) fn largest(&self, simd: Simd) -> f32 {
        let magnitude = |value: &f32| match value.is_finite() {
            true => value.abs().to_bits(),
            false => 0,
        };
        let [rows, len] = self.grid.sides();
        let mut values = vec![0.0; len];
        let mut largest = 0;
        for row in 0..rows {
            self.widen(simd, row, &mut values);
            largest = simd.run(
                #[inline(always)]
                || values.iter().map(magnitude).fold(largest, u32::max),
            );
        }
        f32::from_bits(largest)
    }

    /// The same values, [plain](Self::is_plain), and padded with zeros to the width of any vector.
    pub(super) fn made_plain(mut self, simd: Simd, buffers: &'a mut [Buffer; 2]) -> Matrix<'a> {
        let [first, second] = buffers;
        if !self.change.is_done_in_registers(self.element()) {
            self = self.converted(simd, first);
        }
        if self.is_transposed || self.width() < Stretch::SHORTEST {
            self = self.upright(simd, second);
        }
        self
    }

    /// Every 8-bit value is one of bf16 too.
    fn converted(self, simd: Simd, buffer: &'a mut Buffer) -> Matrix<'a> {
        let [rows, len] = self.grid.sides();
        let element = match (self.element(), self.change) {
            (Element::U8, Change::None | Change::Subtract(_)) => Element::Bf16,
            (Element::Fp8(_), Change::None) => Element::Bf16,
            (Element::F32, Change::HalfOfF16(_)) => Element::F16,
            _ => Element::F32,
        };
        let pitch = Buffer::pitch(len * element.bytes());
        let copy = buffer.take::<u8>(rows * pitch);
        for (row, out) in copy.chunks_mut(pitch).enumerate() {
            self.grid.prefetch_row(row + ROWS_AHEAD);
            match element {
                Element::F32 => self.widen(simd, row, &mut bytemuck::cast_slice_mut(out)[..len]),
                _ => self.row_to_16_bits(simd, row, bytemuck::cast_slice_mut(out)),
            }
        }
        Matrix {
            is_transposed: self.is_transposed,
            ..Matrix::new(Grid::over(copy, pitch, [rows, len], element))
        }
    }

    fn row_to_16_bits(&self, simd: Simd, row: usize, out: &mut [u16]) {
        let element = self.element();
        let change = self.change;
        self.grid.read(row, |bytes| {
            simd.run(
                #[inline(always)]
                || match (element, change) {
                    (_, Change::HalfOfF16(half)) => convert(bytes, out, move |word| {
                        half_of(u32::from_le_bytes(word), half)
                    }),
                    (Element::Fp8(form), _) => convert(bytes, out, move |[x]| form.to_bf16(x)),
                    (_, Change::Subtract(zero)) => convert(bytes, out, move |[x]| less(x, zero)),
                    _ => convert(bytes, out, |[x]| less(x, 0)),
                },
            );
        });
    }

    fn upright(self, simd: Simd, buffer: &'a mut Buffer) -> Matrix<'a> {
        let element = self.element();
        let sides @ [depth, width] = [self.depth(), self.width()];
        let padded = width.max(Stretch::SHORTEST);
        let pitch = Buffer::pitch(padded * element.bytes());
        let copy = buffer.take(depth * pitch);
        if width < padded {
            copy.fill(0);
        }
        if self.is_transposed {
            simd.transpose(self.grid, Grid::over_mut(copy, pitch, sides, element));
        } else {
            for (row, out) in copy.chunks_mut(pitch).enumerate() {
                (self.grid).read(row, |bytes| out[..bytes.len()].copy_from_slice(bytes));
            }
        }
        Matrix {
            change: self.change,
            ..Matrix::new(Grid::over(copy, pitch, [depth, padded], element))
        }
    }
}

#[inline(always)]
fn convert<const N: usize>(bytes: &[u8], out: &mut [u16], to_bits: impl Fn([u8; N]) -> u16) {
    let (bytes, _) = bytes.as_chunks();
    for (out, &bytes) in out.iter_mut().zip(bytes) {
        *out = to_bits(bytes);
    }
}

#[inline(always)]
fn half_of(word: u32, half: u8) -> u16 {
    (word >> (16 * (half & 1))) as u16
}

/// The difference, in bf16.
#[inline(always)]
fn less(byte: u8, zero: u8) -> u16 {
    ((f32::from(byte) - f32::from(zero)).to_bits() >> 16) as u16
}
