//! Strided streams of bytes, and copies between two of any shapes.

use super::Region;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Loop {
    pub count: usize,
    /// In bytes.
    pub step: isize,
}

impl Loop {
    pub const ONCE: Loop = Loop { count: 1, step: 0 };

    /// How far the loop reaches below and above its start.
    #[inline]
    pub fn reach(self) -> (i128, i128) {
        let span = self.step as i128 * self.count.saturating_sub(1) as i128;
        (span.min(0), span.max(0))
    }
}

/// A contiguous run, repeated by nested loops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ByteStream {
    pub start: usize,
    pub run: usize,
    /// Innermost first, and merged where possible. The unused ones come last.
    pub loops: [Loop; ByteStream::MAX_LOOPS],
}

impl ByteStream {
    pub const MAX_LOOPS: usize = 6;

    pub fn contiguous(start: usize, run: usize) -> ByteStream {
        ByteStream {
            start,
            run,
            loops: [Loop::ONCE; ByteStream::MAX_LOOPS],
        }
    }

    /// `None` if more than [`ByteStream::MAX_LOOPS`] remain after merging.
    #[inline]
    pub fn new(
        start: usize,
        run: usize,
        loops: impl IntoIterator<Item = Loop>,
    ) -> Option<ByteStream> {
        let mut stream = ByteStream::contiguous(start, run);
        let mut used = 0;
        for next in loops.into_iter().filter(|next| next.count != 1) {
            match stream.loops[..used].last_mut() {
                _ if next.count == 0 => return Some(ByteStream::contiguous(start, 0)),
                None if next.step == stream.run as isize => stream.run *= next.count,
                Some(last) if last.step * last.count as isize == next.step => {
                    last.count *= next.count
                }
                _ => {
                    *stream.loops.get_mut(used)? = next;
                    used += 1;
                }
            }
        }
        Some(stream)
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.loops
            .iter()
            .fold(self.run, |bytes, each| bytes * each.count)
    }

    #[inline]
    pub fn runs(&self) -> usize {
        self.loops.iter().map(|each| each.count).product()
    }

    /// From the lowest byte to past the highest.
    #[inline]
    pub fn hull(&self) -> std::ops::Range<usize> {
        self.loops.iter().map(|each| each.reach()).fold(
            self.start..self.start + self.run,
            |hull, (below, above)| {
                hull.start.wrapping_add_signed(below as isize)..hull.end + above as usize
            },
        )
    }

    /// True only if no byte occurs twice. Some interleaved streams without repeats give false too.
    pub fn is_disjoint(&self) -> bool {
        let mut loops = self.loops;
        let mut span = self.run;
        loops.sort_unstable_by_key(|each| each.step.unsigned_abs());
        loops.iter().filter(|each| each.count > 1).all(|each| {
            let clear = each.step.unsigned_abs() >= span;
            span += each.step.unsigned_abs() * (each.count - 1);
            clear
        })
    }

    /// Calls `visit` with the position of each run.
    #[inline(always)]
    pub fn for_each_run(&self, mut visit: impl FnMut(usize)) {
        let mut at = self.start;
        let mut indices = [0; ByteStream::MAX_LOOPS];
        for _ in 0..self.runs() {
            visit(at);
            self.next_run(&mut at, &mut indices);
        }
    }

    #[inline(always)]
    fn next_run(&self, at: &mut usize, indices: &mut [usize; ByteStream::MAX_LOOPS]) {
        for (index, each) in indices.iter_mut().zip(&self.loops) {
            if *index + 1 < each.count {
                *index += 1;
                *at = at.wrapping_add_signed(each.step);
                return;
            }
            *at = at.wrapping_add_signed(-each.step * *index as isize);
            *index = 0;
        }
    }
}

/// A position in a stream.
pub(crate) struct Cursor<'a> {
    region: Region<'a>,
    stream: ByteStream,
    indices: [usize; ByteStream::MAX_LOOPS],
    run_start: usize,
    within_run: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(region: Region<'a>, stream: ByteStream) -> Cursor<'a> {
        Cursor {
            region,
            stream,
            indices: [0; ByteStream::MAX_LOOPS],
            run_start: stream.start,
            within_run: 0,
        }
    }

    pub fn over(region: Region<'a>) -> Cursor<'a> {
        Cursor::new(region, ByteStream::contiguous(0, region.len()))
    }

    /// Starts `skipped` bytes in, which must be less than the stream's length.
    pub fn after(region: Region<'a>, stream: ByteStream, skipped: usize) -> Cursor<'a> {
        let mut cursor = Cursor {
            within_run: skipped % stream.run,
            ..Cursor::new(region, stream)
        };
        let mut runs = skipped / stream.run;
        for (index, each) in cursor.indices.iter_mut().zip(stream.loops) {
            *index = runs % each.count;
            runs /= each.count;
            cursor.run_start = cursor
                .run_start
                .wrapping_add_signed(each.step * *index as isize);
        }
        cursor
    }

    /// Moves the next `bytes` of this stream to `target`, and advances both.
    pub fn copy_to(&mut self, target: &mut Cursor, mut bytes: usize) {
        while bytes > 0 {
            let piece = self.left_in_run().min(target.left_in_run()).min(bytes);
            let (from_count, from_step) = self.pieces(piece);
            let (to_count, to_step) = target.pieces(piece);
            let mut count = from_count.min(to_count);
            if count * piece > bytes {
                count = bytes / piece;
            }
            let from = self.run_start + self.within_run;
            let to = target.run_start + target.within_run;
            self.region.copy_runs(
                (from, from_step),
                target.region,
                (to, to_step),
                count,
                piece,
            );
            self.advance(piece, count);
            target.advance(piece, count);
            bytes -= count * piece;
        }
    }

    /// Moves `bytes` to the next bytes of this stream.
    pub fn write(&mut self, bytes: &[u8]) {
        Cursor::over(Region::shared(bytes)).copy_to(self, bytes.len());
    }

    fn left_in_run(&self) -> usize {
        self.stream.run - self.within_run
    }

    /// How many pieces follow at one step, and that step: whole runs of the inner loop, or parts of
    /// this run.
    #[inline(always)]
    fn pieces(&self, piece: usize) -> (usize, isize) {
        let inner = self.stream.loops[0];
        if piece == self.stream.run {
            (inner.count - self.indices[0], inner.step)
        } else {
            (self.left_in_run() / piece, piece as isize)
        }
    }

    #[inline(always)]
    fn advance(&mut self, piece: usize, count: usize) {
        if piece == self.stream.run {
            self.indices[0] += count - 1;
            self.run_start = self
                .run_start
                .wrapping_add_signed(self.stream.loops[0].step * (count - 1) as isize);
        } else {
            self.within_run += piece * count;
            if self.within_run < self.stream.run {
                return;
            }
            self.within_run = 0;
        }
        self.stream.next_run(&mut self.run_start, &mut self.indices);
    }
}
