//! Leaving copies out: loads from HBM are deferred, and copies of their bytes are deferred in turn
//! or go straight from HBM to HBM.

use smallvec::SmallVec;

use super::Plan;
use super::deferred::{Deferred, Due, widen};
use super::footprint::{Footprint, Touch, Use, row_and_offset, row_ranges, row_set};
use super::matrix::{Blocks, Matrix};
use super::work::{Computing, Work};
use crate::memory::{ByteStream, Space, View};
use crate::operation::{Computation, Transfer, TransferKind};
use crate::variables::{REGIONS_PER_CORE, Span};

/// A smaller block is copied in about the time that it takes to keep track of it.
const LEAST_LOADED_BYTES: usize = 8192;
/// The same for a block of a deferred tile. It is lower, since copying that carries out all of the
/// tile.
const LEAST_MOVED_BYTES: usize = 256;

/// Parts of a block from left to right: the first byte of each in the block, its bytes in a row,
/// and where it lies in HBM.
type Sources = SmallVec<[(usize, usize, Matrix); 2]>;

impl Plan<'_, '_> {
    /// Carries out the deferred copies that stand in the way, or drops what is overwritten of them.
    #[inline]
    pub(super) fn make_real(&mut self, (footprint, usage): &Touch) {
        let region = footprint.region;
        let sources = &self.source_hulls[region];
        if *usage != Use::Read && sources.start < footprint.end && footprint.start < sources.end {
            self.carry_out_copies_from(Some(footprint));
        }
        let deferred = self.deferred.get_mut(region);
        let Some(deferred) = deferred.filter(|deferred| !deferred.is_empty()) else {
            return;
        };
        let mut due = Due::new();
        let (pieces, is_exact) = footprint.pieces();
        let overwrites = is_exact && *usage == Use::Overwrite;
        pieces.for_each(|bytes| deferred.remove(footprint.rows, &bytes, overwrites, &mut due));
        if !due.is_empty() {
            self.carry_out(region, due);
        }
    }

    /// Those whose sources have any of these bytes, or else all.
    pub(super) fn carry_out_copies_from(&mut self, written: Option<&Footprint>) {
        let mut left = 0..0;
        for region in 0..self.deferred.len() {
            let mut due = Due::new();
            self.deferred[region].remove_from(written, &mut left, &mut due);
            self.carry_out(region, due);
        }
        if let Some(written) = written {
            self.source_hulls[written.region] = left;
        }
    }

    fn carry_out(&mut self, region: usize, due: Due) {
        let stride = self.site.space(region).map_or(0, Space::stride);
        for copy in due {
            for rows in row_ranges(copy.rows) {
                let to = Matrix::of_rows(region, rows.start * stride + copy.bytes.start, stride);
                self.copy_block(
                    copy.source_from(rows.start),
                    to,
                    rows.len(),
                    copy.bytes.len(),
                );
            }
        }
    }

    /// No deferred copy has its source or its bytes on the chip in `to`.
    fn copy_block(&mut self, from: Matrix, to: Matrix, rows: usize, width: usize) {
        let work = Work::Block {
            from,
            to,
            rows,
            width,
        };
        let touches = work.touches(self.site);
        touches.iter().for_each(|touch| self.make_known(touch));
        self.dispatch(work, &touches);
    }

    /// Where a block on the chip lies in HBM, if all of it is deferred.
    fn sources(&self, block: Matrix, rows: usize, width: usize) -> Option<Sources> {
        let stride = self.site.space(block.region)?.stride();
        let (row, offset) = row_and_offset(block.start, stride);
        let deferred = &self.deferred[block.region];
        if block.has_contiguous_rows() && (block.row_step == stride || rows == 1) {
            let parts = deferred.find(row_set(row, rows), &(offset..offset + width))?;
            let placed = |part: &Deferred| {
                (
                    part.bytes.start - offset,
                    part.bytes.len(),
                    part.source_from(row),
                )
            };
            return Some(parts.iter().map(placed).collect());
        }
        if block.has_contiguous_rows() || block.step != stride {
            return None;
        }
        let bytes = offset..offset + rows * block.size;
        let [whole] = &deferred.find(row_set(row, width / block.size), &bytes)?[..] else {
            return None;
        };
        let source = whole.source_from(row).transposed(block.size)?;
        Some(Sources::from_slice(&[(0, width, source)]))
    }

    /// Where a dense operand lies in HBM, if all of it is deferred and is best read there.
    pub(super) fn source_of(&mut self, core: usize, view: &View, rows: usize) -> Option<Matrix> {
        let deferred = &mut self.deferred[core * REGIONS_PER_CORE + view.space as usize];
        if deferred.is_empty() || !view.is_dense() {
            return None;
        }
        let size = view.element.bytes();
        let bytes = view.offset as usize..view.offset as usize + size * view.len();
        let rows = row_set(view.partition.into(), rows);
        let [whole] = &deferred.find(rows, &bytes)?[..] else {
            return None;
        };
        let source = whole.source_from(view.partition.into());
        let has_whole_elements = source.has_contiguous_rows() || source.size == size;
        (has_whole_elements && deferred.count_read(rows, &bytes)).then_some(source)
    }

    /// Returns whether the blocks' copy to `region` is deferred.
    pub(super) fn defer(&mut self, region: usize, stride: usize, blocks: &Blocks) -> bool {
        let mut copies = SmallVec::<[Deferred; 8]>::new();
        for &(position, far) in &blocks.places {
            let sources = match self.site.space(far.region) {
                None => Sources::from_slice(&[(0, blocks.width, far)]),
                Some(_) => match self.sources(far, blocks.rows, blocks.width) {
                    Some(sources) => sources,
                    None => return false,
                },
            };
            let (row, offset) = row_and_offset(position, stride);
            for &(first, width, source) in &sources {
                let read = source.hull(blocks.rows, width);
                widen(&mut self.source_hulls[source.region], read);
                let start = offset + first;
                copies.push(Deferred::new(
                    row,
                    blocks.rows,
                    start..start + width,
                    source,
                ));
            }
        }
        for copy in copies.drain(..) {
            let written = Footprint::solid(region, copy.rows, copy.bytes.clone());
            self.make_real(&(written, Use::Overwrite));
            self.deferred[region].insert(copy);
        }
        true
    }

    /// Whether a copy from these bytes may be one from HBM.
    fn may_be_in_hbm(&self, region: usize, footprint: impl FnOnce() -> Footprint) -> bool {
        let deferred = self
            .deferred
            .get(region)
            .filter(|_| self.site.space(region).is_some());
        deferred.is_none_or(|deferred| !deferred.is_empty() && deferred.has_start_of(&footprint()))
    }

    fn least(&self, bytes: usize) -> usize {
        if self.dispatcher.is_shuffled() {
            0
        } else {
            bytes
        }
    }

    fn defer_copy(
        &mut self,
        (region, to): (usize, &ByteStream),
        from: (usize, &ByteStream),
        kind: TransferKind,
    ) -> bool {
        let Some(stride) = self.site.space(region).map(Space::stride) else {
            return false;
        };
        let is_load = self.site.space(from.0).is_none();
        let least = self.least(if is_load {
            LEAST_LOADED_BYTES
        } else {
            LEAST_MOVED_BYTES
        });
        to.bytes() >= least
            && to.is_disjoint()
            && Blocks::of(to, stride, from, kind)
                .filter(|blocks| blocks.rows * blocks.width >= least)
                .is_some_and(|blocks| self.defer(region, stride, &blocks))
    }

    /// Returns whether the computation only moves deferred bytes, and has been deferred too.
    pub(super) fn forward_result(&mut self, computing: &Computing) -> bool {
        let compute = &computing.compute;
        let region = |view: &View| computing.core * REGIONS_PER_CORE + view.space as usize;
        let (n, transposes) = match compute.computation {
            Computation::Move => (0, false),
            Computation::Transposition {
                is_identity: true, ..
            } => (1, true),
            _ => return false,
        };
        let Some(src) = compute.inputs[n].view() else {
            return false;
        };
        let dst = &compute.dst;
        let size = dst.element.bytes();
        let is_small = compute.partitions * size * dst.len() < self.least(LEAST_MOVED_BYTES);
        if is_small || !self.may_be_in_hbm(region(src), || computing.input(src).0) {
            return false;
        }
        if !transposes {
            let [from, to] = [src, dst].map(|view| view.stream(0..compute.partitions));
            return self.defer_copy((region(dst), &to), (region(src), &from), TransferKind::Copy);
        }
        let read = Matrix::of_rows(region(src), src.start(), src.space.stride());
        let is_plain = src.is_dense() && dst.is_dense() && src.element.bytes() == size;
        let Some(read) = read.transposed(size).filter(|_| is_plain) else {
            return false;
        };
        let blocks = Blocks {
            rows: compute.partitions,
            width: size * dst.len(),
            places: SmallVec::from_slice(&[(dst.start(), read)]),
        };
        self.defer(region(dst), dst.space.stride(), &blocks)
    }

    /// Returns whether the transfer has been deferred, or replaced by one from HBM.
    pub(super) fn forward_transfer(&mut self, transfer: &Transfer) -> bool {
        let site = self.site;
        let from = &transfer.sources[0].span;
        let to = &transfer.dst.span;
        if !self.may_be_in_hbm(from.region, || site.footprint(from)) {
            return false;
        }
        match (
            site.space(from.region),
            site.space(to.region),
            transfer.kind,
        ) {
            (Some(space), None, TransferKind::Copy) => self.store(from, space, to).is_some(),
            // Within one memory, a later byte may be read after an earlier one has replaced it.
            _ if from.region == to.region && site.footprint(from).overlaps(&site.footprint(to)) => {
                false
            }
            (_, _, kind) => {
                self.defer_copy((to.region, &to.stream), (from.region, &from.stream), kind)
            }
        }
    }

    fn store(&mut self, from: &Span, space: Space, to: &Span) -> Option<()> {
        let far = (to.region, &to.stream);
        let blocks = Blocks::of(&from.stream, space.stride(), far, TransferKind::Copy)?;
        if !blocks.places[0].1.has_contiguous_rows() || !to.stream.is_disjoint() {
            return None;
        }
        // So no source that is found below is among the bytes that are written.
        let written = (self.site.footprint(to), Use::Overwrite);
        self.make_real(&written);
        let mut copies = SmallVec::<[_; 8]>::new();
        for &(position, target) in &blocks.places {
            let block = Matrix::of_rows(from.region, position, space.stride());
            for (first, width, source) in self.sources(block, blocks.rows, blocks.width)? {
                let target = Matrix::of_rows(to.region, target.start + first, target.row_step);
                // A transpose needs one side to lie wholly before the other.
                copies.push((source.region != to.region).then_some((source, target, width))?);
            }
        }
        self.make_known(&written);
        for (source, target, width) in copies {
            self.copy_block(source, target, blocks.rows, width);
        }
        Some(())
    }
}
