//! Keeps buffers in SBUF between nests.
//!
//! SBUF acts as a write-back cache of whole buffers. One is admitted in the layout of the nest that
//! first reaches it, and goes to HBM only when it must: it is a result, room is short, a nest needs
//! another layout, or control flow intervenes. So a poor guess costs time, and never changes a
//! value.

use std::collections::BTreeSet;

use opentrn_backend::ir::{Dim, Dtype, View, bytes_of};

use super::Tiler;
use super::layout::{Layout, Located};
use super::patch::{PARTITIONS, Span, Window, dim, pieces};
use super::pattern::Tile;
use crate::nest::{Access, Home, Nest, NestBufferId, PerBuffer, Program, ProgramStep};

#[derive(Default)]
struct State {
    /// The steps that reach it, in order.
    uses: Vec<usize>,
    last_read: usize,
    last_write: usize,
    /// The last step at which its contents matter, loops included.
    needed_until: usize,
    /// The other core reaches it too, so it is never resident, and never counts as whole.
    is_shared: bool,
    /// Whether anything has been put in it.
    written: bool,
    /// Whether every byte has a value in HBM, or will when its constant is written there.
    whole: bool,
    /// A constant that fills it, and has not been written anywhere yet.
    blank: Option<(Dtype, u32)>,
    hbm: Option<View>,
    resident: Option<Resident>,
}

struct Resident {
    layout: Layout,
    blocks: Vec<View>,
    /// How many bytes of the blocks hold nothing yet.
    missing: i64,
    /// What HBM lacks.
    unsaved: Vec<Window>,
    next_use: usize,
}

pub struct Memory {
    states: PerBuffer<State>,
    /// The resident buffers, by next use.
    residents: BTreeSet<(usize, NestBufferId)>,
    blanks: Vec<NestBufferId>,
    /// In bytes of each partition.
    room: usize,
    capacity: usize,
    step: usize,
}

impl Memory {
    pub fn new(program: &Program, capacity: usize) -> Memory {
        let state = |home: &Home| State {
            written: !matches!(home, Home::Temporary | Home::Output(_)),
            is_shared: matches!(home, Home::Shared(_)),
            ..State::default()
        };
        let mut states: PerBuffer<State> = program
            .buffers
            .iter()
            .map(|buffer| state(&buffer.home))
            .collect();
        // For each open loop or branch: where it starts if it is a loop, and the older buffers that
        // it reaches.
        let mut open: Vec<(Option<usize>, Vec<NestBufferId>)> = Vec::new();
        for (at, step) in program.steps.iter().enumerate() {
            step.for_each_access(|access, writes| {
                let state = &mut states[access.buffer];
                let born = if state.written {
                    0
                } else {
                    state.uses.first().map_or(at, |first| *first)
                };
                if let Some((_, older)) = open
                    .iter_mut()
                    .find(|(start, _)| start.is_some_and(|start| start >= born))
                {
                    older.push(access.buffer);
                }
                state
                    .uses
                    .extend((state.uses.last() != Some(&at)).then_some(at));
                *(if writes {
                    &mut state.last_write
                } else {
                    &mut state.last_read
                }) = at;
                state.needed_until = at;
            });
            match step {
                ProgramStep::Loop | ProgramStep::If(_) => {
                    open.push(((*step == ProgramStep::Loop).then_some(at), Vec::new()))
                }
                ProgramStep::End => open
                    .pop()
                    .into_iter()
                    .flat_map(|(_, older)| older)
                    .for_each(|id| states[id].needed_until = at + 1),
                _ => {}
            }
        }
        Memory {
            states,
            residents: BTreeSet::new(),
            blanks: Vec::new(),
            room: capacity,
            capacity,
            step: 0,
        }
    }

    pub fn bind(&mut self, buffer: NestBufferId, hbm: View) {
        self.states[buffer].hbm = Some(hbm);
    }

    pub fn layout(&self, buffer: NestBufferId) -> Option<&Layout> {
        self.states[buffer]
            .resident
            .as_ref()
            .map(|resident| &resident.layout)
    }

    /// No buffer of more bytes is ever resident.
    pub fn largest_resident(&self) -> usize {
        self.capacity * 2 / 3 * PARTITIONS
    }

    /// The bits of each element of a window, if its buffer is still one constant.
    pub fn constant(&self, window: &Window) -> Option<u32> {
        self.states[window.buffer]
            .blank
            .filter(|(dtype, _)| *dtype == window.dtype)
            .map(|(_, bits)| bits)
    }

    pub fn is_whole(&self, buffer: NestBufferId) -> bool {
        self.states[buffer].whole
    }

    pub fn is_unsaved(&self, buffer: NestBufferId) -> bool {
        self.states[buffer]
            .resident
            .as_ref()
            .is_some_and(|resident| !resident.unsaved.is_empty())
    }

    pub fn is_read_later(&self, buffer: NestBufferId) -> bool {
        self.states[buffer].last_read > self.step
    }

    fn next_use(&self, buffer: NestBufferId) -> usize {
        let uses = &self.states[buffer].uses;
        uses.get(uses.partition_point(|&at| at <= self.step))
            .copied()
            .unwrap_or(usize::MAX)
    }

    /// The parts of a resident window in each block, with the row of the window at which each
    /// starts.
    pub fn parts(&self, window: &Window) -> Vec<(usize, Tile)> {
        let Some(Resident { layout, blocks, .. }) = &self.states[window.buffer].resident else {
            return Vec::new();
        };
        let Some(Located {
            first_row,
            column,
            free,
        }) = layout.locate(window)
        else {
            return Vec::new();
        };
        let mut parts = Vec::new();
        let mut done = 0;
        while done < window.rows.count as usize {
            let block = blocks[(first_row + done) / PARTITIONS];
            let partition = (first_row + done) % PARTITIONS;
            let count = (window.rows.count as usize - done).min(PARTITIONS - partition);
            let start = View {
                offset: column,
                ..block
            }
            .typed(window.dtype)
            .rows(partition as u32, count as u32);
            parts.push((done, start.with_dims(free.clone())));
            done += count;
        }
        parts
    }

    /// The window itself, if engines can reach it where it is.
    pub fn in_place(&self, window: &Window) -> Option<Tile> {
        self.parts(window)
            .into_iter()
            .next()
            .map(|(_, tile)| tile)
            .filter(|tile| tile.first_partition == 0)
    }

    /// Notes that a window of a resident buffer has been written.
    pub fn wrote(&mut self, window: Window) {
        if let Some(resident) = &mut self.states[window.buffer].resident {
            resident.missing -=
                window.elements() as i64 * i64::from(window.rows.count) * window.width();
            resident.unsaved.push(window);
        }
    }

    fn forget(&mut self, buffer: NestBufferId) {
        if let Some(resident) = self.states[buffer].resident.take() {
            self.residents.remove(&(resident.next_use, buffer));
            self.room += resident.layout.footprint();
        }
    }

    fn schedule(&mut self, buffer: NestBufferId, next_use: usize) {
        if let Some(resident) = &mut self.states[buffer].resident {
            self.residents
                .remove(&(std::mem::replace(&mut resident.next_use, next_use), buffer));
            self.residents.insert((next_use, buffer));
        }
    }
}

impl Tiler<'_> {
    pub(super) fn begin_step(&mut self, at: usize) {
        self.memory.step = at;
    }

    /// Saves the results that are final, and lets go of what is no longer needed.
    pub(super) fn end_step(&mut self) {
        let program = self.program;
        let at = self.memory.step;
        program.steps[at].for_each_access(|&Access { buffer, .. }, writes| {
            self.memory.states[buffer].written |= writes;
            if program.buffers[buffer].home.is_result()
                && self.memory.states[buffer].last_write <= at
            {
                self.saved(buffer);
            }
        });
        program.steps[at].for_each_access(|&Access { buffer, .. }, _| {
            match self.memory.states[buffer].needed_until > at {
                true => self.memory.schedule(buffer, self.memory.next_use(buffer)),
                false => self.memory.forget(buffer),
            }
        });
    }

    /// Leaves everything in HBM, which is the one state that all paths agree on.
    pub(super) fn evict_all(&mut self) {
        while let Some(buffer) = self
            .memory
            .residents
            .first()
            .map(|&(_, buffer)| buffer)
            .or_else(|| self.memory.blanks.pop())
        {
            self.evict(buffer);
        }
    }

    /// The buffer in HBM, which is then its only place.
    pub(super) fn evict(&mut self, buffer: NestBufferId) -> View {
        let hbm = self.saved(buffer);
        self.memory.forget(buffer);
        hbm
    }

    /// The buffer in HBM, brought up to date.
    pub(super) fn saved(&mut self, buffer: NestBufferId) -> View {
        let state = &mut self.memory.states[buffer];
        let declared = &self.program.buffers[buffer];
        let hbm = *state.hbm.get_or_insert_with(|| match &declared.home {
            Home::Constant(literal) => self.kernel.constant(Dtype::U8, literal.bytes().to_vec()),
            _ => self.kernel.scratch(Dtype::U8, declared.bytes as u64),
        });
        let mut unsaved = Vec::new();
        if let Some(resident) = state
            .resident
            .as_mut()
            .filter(|resident| !resident.unsaved.is_empty())
        {
            unsaved = std::mem::take(&mut resident.unsaved);
            if resident.missing <= 0 {
                unsaved = resident.layout.cover(buffer);
            }
        }
        if let Some((dtype, bits)) = state.blank.take() {
            self.fill_hbm(
                hbm.typed(dtype),
                declared.bytes / bytes_of(dtype) as usize,
                bits,
            );
        }
        for window in unsaved {
            for (first, tile) in self.memory.parts(&window) {
                let step = i64::from(window.rows.step);
                let count = usize::from(tile.partitions);
                let part = Window {
                    offset: window.offset + first as i64 * step,
                    rows: dim(count, step),
                    ..window.clone()
                };
                self.store_in_hbm(hbm, &part, &tile);
            }
        }
        hbm
    }

    fn fill_hbm(&mut self, hbm: View, elements: usize, bits: u32) {
        let run = elements.div_ceil(PARTITIONS).clamp(elements.min(256), 2048);
        let tile = self.kernel.sbuf(
            hbm.dtype,
            (elements / run).min(PARTITIONS) as u32,
            run as u32,
        );
        self.kernel.memset(tile, bits);
        for (first, rows) in pieces(elements / run, PARTITIONS) {
            let dims = [Dim::new(rows as u32, run as i32), Dim::new(run as u32, 1)];
            self.kernel.dma(
                hbm.strided((first * run) as u64, dims),
                tile.rows(0, rows as u32),
            );
        }
        if let rest @ 1.. = (elements % run) as u32 {
            self.kernel.dma(
                hbm.run(elements as u64 - u64::from(rest), rest),
                tile.rows(0, 1).run(0, rest),
            );
        }
    }

    /// Fills a buffer with a constant, once it is known where.
    pub(super) fn blank(&mut self, buffer: NestBufferId, dtype: Dtype, bits: u32) {
        self.memory.forget(buffer);
        self.memory.states[buffer].blank = Some((dtype, bits));
        if self.memory.states[buffer].is_shared {
            self.saved(buffer);
            return;
        }
        self.memory.states[buffer].whole = true;
        self.memory.blanks.push(buffer);
    }

    /// The layout in which a buffer would be admitted for this access, if it is worth having.
    pub(super) fn would_admit(
        &self,
        nest: &Nest,
        access: &Access,
        writes: bool,
        rows: Option<Span>,
    ) -> Option<Layout> {
        let state = &self.memory.states[access.buffer];
        let bytes = self.program.buffers[access.buffer].bytes;
        let whole = nest.reach(&access.at) * access.element.bytes() == bytes;
        let read_later = self.memory.is_read_later(access.buffer);
        // The pieces of a result are gathered here, and leave in long runs.
        let assembled =
            writes && !whole && state.last_write > self.memory.step || state.blank.is_some();
        if state.is_shared || state.resident.is_some() || !(read_later || assembled) {
            return None;
        }
        let layout = Layout::for_access(bytes, access, rows)?;
        let read_now = || nest.loads().any(|load| load.buffer == access.buffer);
        let possible = state.blank.is_some()
            || if writes {
                !state.written || whole && !read_now()
            } else {
                whole && (layout.outer == 1 || layout.inner >= 64)
            };
        (possible && layout.footprint() <= self.memory.capacity * 2 / 3).then_some(layout)
    }

    /// Makes resident what a nest reaches and later steps will need, if they need it sooner than
    /// what must leave.
    pub(super) fn admit(&mut self, nest: &Nest, rows: Option<Span>) {
        nest.accesses()
            .for_each(|access| self.memory.schedule(access.buffer, self.memory.step));
        let loads = nest
            .loads()
            .filter(|_| nest.product().is_none())
            .map(|load| (load, false));
        for (access, writes) in nest
            .stores
            .iter()
            .map(|store| (&store.to, true))
            .chain(loads)
        {
            let Some(layout) = self.would_admit(nest, access, writes, rows) else {
                continue;
            };
            let later = self.memory.residents.range(
                (
                    self.memory.next_use(access.buffer).saturating_add(1),
                    NestBufferId::new(0),
                )..,
            );
            let mut room = self.memory.room;
            let mut leaving = Vec::new();
            for &(_, buffer) in later.rev() {
                if room >= layout.footprint() {
                    break;
                }
                room += self.memory.layout(buffer).map_or(0, Layout::footprint);
                leaving.push(buffer);
            }
            if room >= layout.footprint() {
                leaving
                    .into_iter()
                    .for_each(|buffer| _ = self.evict(buffer));
                self.allocate(access.buffer, layout, writes);
            }
        }
    }

    fn allocate(&mut self, buffer: NestBufferId, layout: Layout, writes: bool) {
        let blank = self.memory.states[buffer].blank.take();
        let source = (!writes && blank.is_none()).then(|| self.saved(buffer).typed(layout.dtype));
        let block = |(_, rows): (usize, usize)| {
            self.kernel
                .sbuf(Dtype::U8, rows as u32, (layout.outer * layout.inner) as u32)
        };
        let blocks = pieces(layout.rows as usize, PARTITIONS)
            .map(block)
            .collect();
        let missing = if source.is_some() { 0 } else { layout.bytes };
        self.memory.states[buffer].resident = Some(Resident {
            layout,
            blocks,
            missing,
            unsaved: Vec::new(),
            next_use: 0,
        });
        self.memory.room -= layout.footprint();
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
