//! Where an operand's rows lie on the host, and reading and writing them as lanes.

use std::ops::Range;

use opentrn_num::Lane;
use opentrn_num::simd::{Grid, Simd};

use super::{Buffer, ByteStream, Cursor, OnChip, Region, View};

/// Shorter runs are gathered first and converted together. The number is a guess.
const DIRECT_RUN_ELEMENTS: usize = 16;

/// A view gives the type and the pattern within a row. Its rows may be in its own memory, or
/// wherever the same bytes are.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub region: Region<'a>,
    /// Of the first element of row 0. It may have wrapped, if only later rows exist.
    pub start: usize,
    pub pitch: usize,
}

impl<'a> Rows<'a> {
    /// In the view's own memory.
    #[inline]
    pub fn of(chip: OnChip<'a>, view: &View) -> Rows<'a> {
        Rows {
            region: chip.regions[view.space as usize],
            start: view.start(),
            pitch: view.space.stride(),
        }
    }

    #[inline]
    fn start_of(&self, row: usize) -> usize {
        self.start.wrapping_add(row * self.pitch)
    }

    #[inline]
    pub fn stream(&self, view: &View, rows: Range<usize>) -> ByteStream {
        view.stream_from(self.start_of(rows.start), self.pitch, rows.len())
    }

    pub fn cursor(&self, view: &View, rows: Range<usize>) -> Cursor<'a> {
        Cursor::new(self.region, self.stream(view, rows))
    }

    /// `None` unless the view is dense.
    #[inline]
    pub fn grid(&self, view: &View, rows: Range<usize>) -> Option<Grid<'a>> {
        let shape = [rows.len(), view.len()];
        let start = self.start_of(rows.start);
        view.is_dense()
            .then(|| self.region.grid(start, self.pitch, shape, view.element))
    }

    /// Rows lie too far apart for the processor to guess the next, and are too short to hide the
    /// wait.
    #[inline(always)]
    fn look_ahead(&self, at: usize, run: usize) {
        self.region.prefetch(at + 6 * self.pitch, run.min(1024));
    }

    /// Row `n` goes to `out[n * stride..]`.
    pub fn read<L: Lane>(
        &self,
        view: &View,
        simd: Simd,
        rows: Range<usize>,
        out: &mut [L],
        stride: usize,
        staging: &mut Buffer,
    ) {
        let element = view.element;
        let size = element.bytes();
        let len = view.len();
        if len == 1 && element == L::ELEMENT {
            for (n, row) in rows.enumerate() {
                let at = self.start_of(row);
                out[n * stride] =
                    self.region
                        .read(at, size_of::<L>(), bytemuck::pod_read_unaligned);
            }
            return;
        }
        let stream = self.stream(view, rows.clone());
        let run = stream.run / size;
        if stride == len && stream.runs() == 1 {
            return self.region.read(stream.start, stream.run, |bytes| {
                L::widen(simd, element, bytes, &mut out[..run])
            });
        }
        if (DIRECT_RUN_ELEMENTS..=len).contains(&run) && len.is_multiple_of(run) {
            let mut row = 0;
            let mut column = 0;
            return stream.for_each_run(|at| {
                let out = &mut out[row + column..][..run];
                self.look_ahead(at, stream.run);
                self.region
                    .read(at, stream.run, |bytes| L::widen(simd, element, bytes, out));
                column += run;
                if column == len {
                    row += stride;
                    column = 0;
                }
            });
        }
        let bytes = staging.take(rows.len() * len * size);
        Cursor::new(self.region, stream)
            .copy_to(&mut Cursor::over(Region::exclusive(bytes)), stream.bytes());
        if stride == len {
            L::widen(simd, element, bytes, &mut out[..rows.len() * len]);
        } else {
            for (bytes, out) in bytes.chunks(len * size).zip(out.chunks_mut(stride)) {
                L::widen(simd, element, bytes, &mut out[..len]);
            }
        }
    }

    /// `values` holds the rows one after another.
    pub fn write<L: Lane>(
        &self,
        view: &View,
        chip: OnChip,
        rows: Range<usize>,
        mut values: &[L],
        staging: &mut Buffer,
    ) {
        let narrowing = chip.narrowing();
        let mut noise = view.noise(chip, &rows);
        let element = view.element;
        let stream = self.stream(view, rows);
        let run = stream.run / element.bytes();
        if run >= DIRECT_RUN_ELEMENTS || stream.runs() == 1 {
            return stream.for_each_run(|at| {
                self.look_ahead(at, stream.run);
                self.region.write(at, stream.run, |bytes| {
                    narrowing.narrow(element, noise, &values[..run], bytes)
                });
                noise = noise.map(|noise| noise.after(run));
                values = &values[run..];
            });
        }
        let bytes = staging.take(stream.bytes());
        let values = &values[..stream.bytes() / element.bytes()];
        narrowing.narrow(element, noise, values, bytes);
        Cursor::new(self.region, stream).write(bytes);
    }
}
