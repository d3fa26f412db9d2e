//! Transposes by DMA and on the Vector Engine. Each moves bits from where they lie if its rows lie
//! evenly apart, and through a buffer otherwise.

use opentrn_num::Element;
use opentrn_num::simd::{Grid, Simd};

use super::{Portion, Scratch};
use crate::memory::{Buffer, ByteStream, Cursor, Loop, Region, Rows, View};

/// The side of the Vector Engine's blocks.
const BLOCK: usize = 32;
/// A copy of fewer elements at a time costs more to start than to do. The number is a guess.
const SHORT_LOOP: usize = 16;

/// A copy of a view's first `rows` rows, in which the elements of each lie side by side.
pub(super) fn gathered<'a>(
    place: Rows,
    view: &View,
    rows: usize,
    buffer: &'a mut Buffer,
) -> Grid<'a> {
    let size = view.element.bytes();
    let pitch = Buffer::pitch(view.len() * size);
    let mut dense_step = size as isize;
    let mut loops = [[Loop::ONCE; 2]; 5];
    for (both, &(count, step)) in loops.iter_mut().zip(&view.loops) {
        let count = usize::from(count);
        *both = [isize::from(step) * size as isize, dense_step].map(|step| Loop { count, step });
        dense_step *= count as isize;
    }
    loops[4] = [place.pitch, pitch].map(|pitch| Loop {
        count: rows,
        step: pitch as isize,
    });
    // The order of a copy does not matter, so a long loop goes innermost.
    if let Some(long) = loops.iter().position(|[each, _]| each.count >= SHORT_LOOP) {
        loops[..=long].rotate_right(1);
    }
    let [from, to] = [(place.start, 0), (0, 1)].map(|(start, side)| {
        ByteStream::new(start, size, loops.map(|both| both[side])).expect("five loops fit")
    });
    let copy = Region::exclusive(buffer.take(rows * pitch));
    Cursor::new(place.region, from).copy_to(&mut Cursor::new(copy, to), to.bytes());
    copy.grid(0, pitch, [rows, view.len()], view.element)
}

impl Portion<'_> {
    /// Transposes each 32 by 32 block, into the rows for which `is_written`. A shorter destination
    /// takes the first elements.
    pub(super) fn transpose_blocks(self, is_written: impl Fn(usize) -> bool) {
        let Portion {
            compute,
            chip,
            rows,
            scratch: Scratch {
                lanes: [a, b, _], ..
            },
        } = self;
        let dst = &compute.dst;
        let src = compute.inputs[0].view().expect("a transpose has a source");
        let width = src.len();
        let target = Rows::of(chip, dst);
        let is_whole = dst.len() == width && rows.clone().all(&is_written);
        let direct = target.grid(dst, rows.clone()).filter(|_| is_whole);
        let source = Rows::of(chip, src);
        let from = (source.grid(src, rows.clone()))
            .filter(|from| direct.is_none_or(|to| to.is_apart(from)))
            .unwrap_or_else(|| gathered(source, src, rows.len(), a));
        let pitch = width * src.element.bytes();
        let copy = Region::exclusive(b.take(if direct.is_some() {
            0
        } else {
            rows.len() * pitch
        }));
        let to = direct.unwrap_or_else(|| copy.grid(0, pitch, [rows.len(), width], src.element));
        for row in (0..rows.len()).step_by(BLOCK) {
            for column in (0..width).step_by(BLOCK) {
                let [from, to] =
                    [from, to].map(|grid| grid.part(row..row + BLOCK, column..column + BLOCK));
                chip.simd.transpose(from, to);
            }
        }
        if direct.is_none() {
            let kept = dst.len() * dst.element.bytes();
            for row in rows.filter(|&row| is_written(row)) {
                let mut from = Cursor::over(copy.part(row * pitch, kept));
                from.copy_to(&mut target.cursor(dst, row..row + 1), kept);
            }
        }
    }
}

/// One side of a transposing transfer.
struct Planes<'a> {
    region: Region<'a>,
    /// The rows of a plane, and the elements in each.
    sides: [usize; 2],
    element: Element,
    /// The bytes between a plane's rows, and where each plane starts, if the rows lie evenly apart.
    even: Option<(usize, Vec<usize>)>,
}

impl<'a> Planes<'a> {
    fn new(
        (region, stream): (Region<'a>, ByteStream),
        sides: [usize; 2],
        element: Element,
    ) -> Self {
        let rows = sides[0];
        let row_bytes = sides[1] * element.bytes();
        let inner = stream.loops[0];
        let mut starts = Vec::with_capacity(stream.bytes() / (rows * row_bytes));
        let pitch = if stream.run.is_multiple_of(rows * row_bytes) {
            stream
                .for_each_run(|at| starts.extend((at..at + stream.run).step_by(rows * row_bytes)));
            Some(row_bytes)
        } else if stream.run == row_bytes
            && inner.count.is_multiple_of(rows)
            && inner.step >= row_bytes as isize
        {
            let mut firsts = stream;
            firsts.loops[0] = Loop {
                count: inner.count / rows,
                step: inner.step * rows as isize,
            };
            firsts.for_each_run(|at| starts.push(at));
            Some(inner.step as usize)
        } else {
            None
        };
        Planes {
            region,
            sides,
            element,
            even: pitch.map(|pitch| (pitch, starts)),
        }
    }

    fn in_place(&self, number: usize) -> Option<Grid<'a>> {
        let (pitch, starts) = self.even.as_ref()?;
        Some((self.region).grid(starts[number], *pitch, self.sides, self.element))
    }

    fn in_copy<'b>(&self, copy: Region<'b>) -> Grid<'b> {
        let pitch = self.sides[1] * self.element.bytes();
        copy.grid(0, pitch, self.sides, self.element)
    }
}

/// Takes the source as one plane of `rows` by `columns` after another, and writes the transpose of
/// each. A plane is read before any of it is written.
pub(crate) fn transpose_planes(
    simd: Simd,
    from: (Region, ByteStream),
    to: (Region, ByteStream),
    [rows, columns]: [usize; 2],
    element_bytes: usize,
    staging: &mut Buffer,
) {
    let size = rows * columns * element_bytes;
    let copies = Region::exclusive(staging.take(2 * size));
    let [read, written] = [0, size].map(|at| copies.part(at, size));
    let mut raw = Element::ALL.into_iter().map(Element::raw);
    let Some(element) = raw.find(|element| element.bytes() == element_bytes) else {
        // A descriptor may name a size that no type has.
        let loops = [(rows, columns), (columns, 1)].map(|(count, step)| Loop {
            count,
            step: (step * element_bytes) as isize,
        });
        let by_columns = ByteStream::new(0, element_bytes, loops).expect("two loops fit");
        let [mut source, mut target] = [Cursor::new(from.0, from.1), Cursor::new(to.0, to.1)];
        for _ in 0..to.1.bytes() / size {
            source.copy_to(&mut Cursor::over(read), size);
            Cursor::new(read, by_columns).copy_to(&mut target, size);
        }
        return;
    };
    let sources = Planes::new(from, [rows, columns], element);
    let targets = Planes::new(to, [columns, rows], element);
    for number in 0..to.1.bytes() / size {
        let target = targets.in_place(number);
        let source = (sources.in_place(number))
            .filter(|source| target.is_none_or(|target| target.is_apart(source)))
            .unwrap_or_else(|| {
                Cursor::after(from.0, from.1, number * size).copy_to(&mut Cursor::over(read), size);
                sources.in_copy(read)
            });
        simd.transpose(source, target.unwrap_or(targets.in_copy(written)));
        if target.is_none() {
            Cursor::over(written).copy_to(&mut Cursor::after(to.0, to.1, number * size), size);
        }
    }
}
