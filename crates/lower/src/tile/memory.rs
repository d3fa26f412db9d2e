//! Keeps buffers in SBUF between nests.
//!
//! SBUF acts as a write-back cache of whole buffers. One is admitted in the layout of the nest that
//! first reaches it, and goes to HBM only when it must: it is a result, room is short, a nest needs
//! another layout, or control flow intervenes. So a poor guess costs time, and never changes a
//! value.
//!
//! The residents have what the present nest does not need for its own tiles, and those that are
//! needed last leave first. The windows that a matmul has fetched of an operand can be kept in the
//! same way, for the next matmul that reads it. They are only copies, and a write drops them.

mod admit;

use std::collections::BTreeSet;

use opentrn_backend::ir::{Dim, Dtype, View, bytes_of};
use opentrn_hlo::ElementType;
use rustc_hash::FxHashMap;

use super::Tiler;
use super::layout::{Layout, Located};
use super::patch::{PARTITIONS, Window, dim, pieces};
use super::pattern::Tile;
use super::route::Place;
use crate::nest::{Access, Home, Nest, NestBufferId, PerBuffer, Program, ProgramStep};

#[derive(Default)]
struct State {
    /// The steps that reach it, in order.
    uses: Vec<usize>,
    last_read: usize,
    last_multiplied: usize,
    last_write: usize,
    /// The last step at which its contents matter, loops included.
    needed_until: usize,
    /// The other core reaches it too, so it is never resident, and never counts as whole.
    is_shared: bool,
    /// Only the run knows where in HBM it is.
    is_displaced: bool,
    /// Whether anything has been put in it.
    written: bool,
    /// Whether every byte has a value in HBM, or will when its constant is written there.
    whole: bool,
    /// A constant that fills it, and has not been written anywhere yet.
    blank: Option<(Dtype, u32)>,
    hbm: Option<View>,
    resident: Option<Resident>,
    fetched: Option<Box<Fetched>>,
    /// Its key among the residents.
    next_use: usize,
}

impl State {
    /// The bytes that it takes of each partition.
    fn footprint(&self) -> usize {
        let resident = self.resident.as_ref().map(|it| it.layout.footprint());
        resident.unwrap_or(0) + self.fetched.as_ref().map_or(0, |it| it.bytes)
    }
}

/// An operand as a matmul has fetched it.
#[derive(Default)]
pub struct Fetched {
    /// That of the first window.
    pub shape: Vec<Dim>,
    /// By the type that each was widened from too, since a window of any fp8 is one of bytes.
    pub tiles: FxHashMap<(Window, ElementType), Tile>,
    /// In each partition.
    pub bytes: usize,
}

impl Fetched {
    pub fn add(&mut self, window: Window, element: ElementType, tile: Tile, bytes: usize) {
        if self.tiles.is_empty() {
            self.shape = window.shape();
        }
        self.tiles.insert((window, element), tile);
        self.bytes += bytes;
    }
}

struct Resident {
    layout: Layout,
    blocks: Vec<View>,
    /// How many bytes of the blocks hold nothing yet.
    missing: i64,
    /// What HBM lacks.
    unsaved: Vec<Window>,
}

pub struct Memory {
    states: PerBuffer<State>,
    /// The resident buffers, by next use.
    residents: BTreeSet<(usize, NestBufferId)>,
    blanks: Vec<NestBufferId>,
    /// In bytes of each partition.
    taken: usize,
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
            if let ProgramStep::Nest(nest) = step
                && let Some((_, product)) = nest.product()
            {
                states[product.stationary.buffer].last_multiplied = at;
                states[product.moving.buffer].last_multiplied = at;
            }
            match step {
                ProgramStep::Loop | ProgramStep::If(_) => {
                    open.push(((*step == ProgramStep::Loop).then_some(at), Vec::new()))
                }
                ProgramStep::Open(opening) => {
                    let mut under = opening.under().iter();
                    states[opening.window.buffer].is_shared =
                        under.any(|start| states[start.buffer].is_shared);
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
            taken: 0,
            capacity,
            step: 0,
        }
    }

    pub fn bind(&mut self, buffer: NestBufferId, hbm: View) {
        self.states[buffer].hbm = Some(hbm);
    }

    pub fn displace(&mut self, buffer: NestBufferId) {
        self.states[buffer].is_displaced = true;
    }

    pub fn layout(&self, buffer: NestBufferId) -> Option<&Layout> {
        self.states[buffer]
            .resident
            .as_ref()
            .map(|resident| &resident.layout)
    }

    /// No buffer of more bytes is ever resident.
    pub fn largest_resident(&self) -> usize {
        self.largest_footprint() * PARTITIONS
    }

    /// What is left is for the tiles of the nests that make it and use it.
    pub fn largest_footprint(&self) -> usize {
        self.capacity * 2 / 3
    }

    /// The bits of each element of a window, if its buffer is still one constant.
    pub fn constant(&self, window: &Window) -> Option<u32> {
        self.states[window.buffer]
            .blank
            .filter(|(dtype, _)| *dtype == window.dtype)
            .map(|(_, bits)| bits)
    }

    pub fn place(&self, buffer: NestBufferId) -> Place {
        let state = &self.states[buffer];
        let resident = state.resident.as_ref();
        Place {
            layout: resident.map(|it| it.layout),
            is_unsaved: resident.is_some_and(|it| !it.unsaved.is_empty()),
            is_whole: state.whole,
            is_displaced: state.is_displaced,
        }
    }

    pub fn fetched(&self, buffer: NestBufferId) -> Option<&Fetched> {
        self.states[buffer].fetched.as_deref()
    }

    /// Whether a later matmul could use what this one fetches of it.
    pub fn is_multiplied_later(&self, buffer: NestBufferId) -> bool {
        self.states[buffer].last_multiplied > self.step && !self.states[buffer].is_shared
    }

    pub fn keep(&mut self, buffer: NestBufferId, fetched: Fetched) {
        self.drop_fetched(buffer);
        self.taken += fetched.bytes;
        self.states[buffer].fetched = Some(Box::new(fetched));
        self.schedule(buffer, self.step);
    }

    pub fn drop_fetched(&mut self, buffer: NestBufferId) {
        let state = &mut self.states[buffer];
        self.taken -= state.fetched.take().map_or(0, |it| it.bytes);
        if state.resident.is_none() {
            self.residents.remove(&(state.next_use, buffer));
        }
    }

    /// The bytes of each partition that are free, and that could be made so while `nest` runs.
    pub fn room(&self, nest: &Nest) -> [usize; 2] {
        let own: BTreeSet<_> = nest.accesses().map(|access| access.buffer).collect();
        let own = own.into_iter().map(|it| self.states[it].footprint()).sum();
        [self.taken, own].map(|taken| self.capacity.saturating_sub(taken))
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
                offset: block.offset + column,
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
        let resident = self.states[buffer].resident.take();
        self.taken -= resident.map_or(0, |it| it.layout.footprint());
        self.drop_fetched(buffer);
    }

    fn schedule(&mut self, buffer: NestBufferId, next_use: usize) {
        let state = &mut self.states[buffer];
        if state.resident.is_some() || state.fetched.is_some() {
            self.residents
                .remove(&(std::mem::replace(&mut state.next_use, next_use), buffer));
            self.residents.insert((next_use, buffer));
        }
    }

    /// The residents that would leave to make so many bytes free, of those that are not needed
    /// until `after`, and whether they are enough.
    fn leaving(&self, bytes: usize, after: usize) -> (Vec<NestBufferId>, bool) {
        let later = (after.saturating_add(1), NestBufferId::new(0))..;
        let mut taken = self.taken;
        let mut leaving = Vec::new();
        for &(_, buffer) in self.residents.range(later).rev() {
            if taken + bytes <= self.capacity {
                break;
            }
            taken -= self.states[buffer].footprint();
            leaving.push(buffer);
        }
        (leaving, taken + bytes <= self.capacity)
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
            if writes || !self.memory.is_multiplied_later(buffer) {
                self.memory.drop_fetched(buffer);
            }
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
}
