//! Decides which buffers come into SBUF, and which leave to make room.

use opentrn_backend::ir::{Dtype, bytes_of};

use super::Resident;
use crate::nest::{Access, Nest, NestBufferId};
use crate::tile::Tiler;
use crate::tile::layout::Layout;
use crate::tile::patch::{PARTITIONS, Span, pieces};
use crate::tile::plan::working_bytes;

impl Tiler<'_> {
    /// Whether a buffer that is not resident is worth having, if this access has a layout for it.
    pub(in crate::tile) fn wants_room(&self, nest: &Nest, access: &Access, writes: bool) -> bool {
        let state = &self.memory.states[access.buffer];
        let bytes = self.program.buffers[access.buffer].bytes;
        let whole = nest.reach(&access.at) * access.element.bytes() == bytes;
        let read_later = self.memory.is_read_later(access.buffer);
        // The pieces of a result are gathered here, and leave in long runs.
        let assembled =
            writes && !whole && state.last_write > self.memory.step || state.blank.is_some();
        if state.is_shared || state.resident.is_some() || !(read_later || assembled) {
            return false;
        }
        let read_now = || nest.loads().any(|load| load.buffer == access.buffer);
        state.blank.is_some() || writes && !state.written || whole && !(writes && read_now())
    }

    /// The layout in which a buffer would be admitted for this access, if it is worth having.
    pub(in crate::tile) fn would_admit(
        &self,
        nest: &Nest,
        access: &Access,
        writes: bool,
        rows: Option<Span>,
    ) -> Option<Layout> {
        self.wants_room(nest, access, writes).then_some(())?;
        let layout = Layout::for_access(self.program.buffers[access.buffer].bytes, access, rows)?;
        let is_loaded = !writes && self.memory.states[access.buffer].blank.is_none();
        let has_runs = layout.outer == 1 || layout.inner >= 64;
        ((has_runs || !is_loaded) && layout.footprint() <= self.memory.largest_footprint())
            .then_some(layout)
    }

    /// Makes residents leave, of those that this step does not reach, until so many bytes of each
    /// partition are free.
    pub(in crate::tile) fn make_room(&mut self, bytes: usize) {
        let step = self.memory.step;
        self.program.steps[step]
            .for_each_access(|access, _| self.memory.schedule(access.buffer, step));
        for buffer in self.memory.leaving(bytes, step).0 {
            self.evict(buffer);
        }
    }

    /// Makes resident what a nest reaches and later steps will need, if they need it sooner than
    /// what must leave.
    pub(in crate::tile) fn admit(&mut self, nest: &Nest, rows: Option<Span>) {
        let working = working_bytes(nest, rows).min(self.memory.capacity / 2);
        self.admit_beside(nest, rows, working);
    }

    /// As `admit`, for a nest whose own tiles take so many bytes of each partition.
    pub(in crate::tile) fn admit_beside(
        &mut self,
        nest: &Nest,
        rows: Option<Span>,
        working: usize,
    ) {
        self.make_room(working);
        let stores = nest.stores.iter().map(|store| (&store.to, true));
        let loads = nest.loads().filter(|_| nest.product().is_none());
        for (access, writes) in stores.chain(loads.map(|load| (load, false))) {
            let Some(layout) = self.would_admit(nest, access, writes, rows) else {
                continue;
            };
            let next_use = self.memory.next_use(access.buffer);
            if let (leaving, true) = self.memory.leaving(working + layout.footprint(), next_use) {
                for buffer in leaving {
                    self.evict(buffer);
                }
                self.allocate(access.buffer, layout, writes);
            }
        }
    }

    fn allocate(&mut self, buffer: NestBufferId, layout: Layout, writes: bool) {
        let blank = self.memory.states[buffer].blank.take();
        let source = (!writes && blank.is_none()).then(|| self.saved(buffer).typed(layout.dtype));
        let mut blocks = Vec::new();
        for (_, rows) in pieces(layout.rows as usize, layout.group() * PARTITIONS) {
            let bytes = layout.block_bytes();
            let partitions = rows.min(PARTITIONS) as u32;
            let all = rows.div_ceil(PARTITIONS) * bytes;
            let tile = self.kernel.sbuf(Dtype::U8, partitions, all as u32);
            blocks.extend(pieces(rows, PARTITIONS).enumerate().map(|(n, (_, count))| {
                tile.run((n * bytes) as u64, bytes as u32)
                    .rows(0, count as u32)
            }));
        }
        let missing = if source.is_some() { 0 } else { layout.bytes };
        self.memory.states[buffer].resident = Some(Resident {
            layout,
            blocks,
            missing,
            unsaved: Vec::new(),
        });
        self.memory.taken += layout.footprint();
        self.memory.schedule(buffer, self.memory.step);
        if let Some((dtype, bits)) = blank {
            let blocks = self.memory.states[buffer]
                .resident
                .iter()
                .flat_map(|resident| &resident.blocks);
            for block in blocks {
                let elements = block.elements() / bytes_of(dtype);
                pieces(elements as usize, 1 << 15).for_each(|(first, count)| {
                    self.kernel
                        .memset(block.typed(dtype).run(first as u64, count as u32), bits);
                });
            }
            layout
                .cover(buffer)
                .into_iter()
                .for_each(|window| self.memory.wrote(window));
        }
        for (hbm, window) in source.into_iter().flat_map(|hbm| {
            layout
                .cover(buffer)
                .into_iter()
                .map(move |window| (hbm, window))
        }) {
            for (_, tile) in self.memory.parts(&window) {
                let dims = [window.rows].into_iter().chain(window.free.iter().copied());
                self.transfer(
                    &tile,
                    &hbm.region(window.offset as u64, dims.collect::<Vec<_>>()),
                );
            }
        }
    }
}
