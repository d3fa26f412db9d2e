//! Moving the bytes of one transfer. Any thread may do it.

use opentrn_num::{FloatOp, Lane};
use smallvec::SmallVec;

use super::transpose::transpose_planes;
use super::{Job, Scratch};
use crate::memory::{Cursor, Narrowing, Region};
use crate::operation::{Side, Transfer, TransferKind};

/// Elements that a converting transfer holds at once. The number is a guess.
const CHUNK: usize = 4096;

impl Transfer {
    /// A plain copy, which threads can share. `region` gives each by its number.
    pub fn job<'a>(&self, region: impl Fn(usize) -> Region<'a>) -> Option<Job<'a>> {
        let side = |side: &Side| (region(side.span.region), side.span.stream);
        matches!(self.kind, TransferKind::Copy).then(|| Job::Copy {
            from: side(&self.sources[0]),
            to: side(&self.dst),
        })
    }

    pub fn run<'a>(
        &self,
        region: impl Fn(usize) -> Region<'a>,
        narrowing: Narrowing,
        scratch: &mut Scratch,
    ) {
        let cursor = |side: &Side| Cursor::new(region(side.span.region), side.span.stream);
        let bytes = self.dst.span.stream.bytes();
        let mut to = cursor(&self.dst);
        match self.kind {
            TransferKind::Copy => cursor(&self.sources[0]).copy_to(&mut to, bytes),
            TransferKind::Transpose {
                rows,
                columns,
                element_bytes,
            } => {
                let [from, to] = [&self.sources[0], &self.dst]
                    .map(|side| (region(side.span.region), side.span.stream));
                let staging = &mut scratch.staging;
                transpose_planes(
                    narrowing.simd,
                    from,
                    to,
                    [rows, columns],
                    element_bytes,
                    staging,
                );
            }
            TransferKind::Combine(op) => {
                let mut readers: SmallVec<[_; 2]> = self.sources.iter().map(cursor).collect();
                self.combine(op, &mut readers, to, narrowing, scratch);
            }
        }
    }

    fn combine(
        &self,
        op: FloatOp,
        readers: &mut [Cursor],
        mut writer: Cursor,
        narrowing: Narrowing,
        scratch: &mut Scratch,
    ) {
        let Transfer { sources, dst, .. } = self;
        let simd = narrowing.simd;
        let [a, b, ..] = &mut scratch.lanes;
        let staging = &mut scratch.staging;
        let total = dst.span.stream.bytes() / dst.element.bytes();
        for count in (0..total)
            .step_by(CHUNK)
            .map(|done| CHUNK.min(total - done))
        {
            let totals = a.take::<f32>(count);
            let next = b.take::<f32>(count);
            for (n, (reader, &Side { element, scale, .. })) in
                readers.iter_mut().zip(sources).enumerate()
            {
                let bytes = staging.take(count * element.bytes());
                let values = if n == 0 { &mut *totals } else { &mut *next };
                reader.copy_to(
                    &mut Cursor::over(Region::exclusive(bytes)),
                    count * element.bytes(),
                );
                f32::widen(simd, element, bytes, values);
                if scale != 1.0 {
                    values.iter_mut().for_each(|value| *value *= scale);
                }
                if n > 0 {
                    f32::combine(simd, op, totals, next);
                }
            }
            let bytes = staging.take(count * dst.element.bytes());
            narrowing.narrow(dst.element, None, totals, bytes);
            writer.write(bytes);
        }
    }
}
