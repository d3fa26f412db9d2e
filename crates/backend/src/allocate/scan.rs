//! The scan of one on-chip memory, in program order.
//!
//! A tile gets its place at its first mention and keeps it to the end of its lifetime. It takes the
//! first of these that there is:
//!
//! 1. a hole that no pinned tile needs during its lifetime;
//! 2. a hole that none needs yet, which it leaves when one does;
//! 3. the place of other tiles, which are spilled: after Belady, those needed last.
//!
//! A spilled tile has a home in the next larger memory. At every statement, a tile's data is in its
//! resident buffer if it has one, and also in its home unless it is dirty.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Range;

use index_vec::{IndexVec, index_vec};
use opentrn_isa::Memory;

use super::constructs::Nesting;
use super::pressure::Pressure;
use super::psum::PartialSum;
use super::ring::Ring;
use super::sums::Sums;
use super::{Layout, OnChip, Pins};
use crate::Error;
use crate::bits::Bits;
use crate::ir::*;
use crate::liveness::{Interval, Liveness, Mention, NEVER};
use crate::program::{KernelProgram, Position};

/// Long-lived tiles up to this size, such as constants and columns, stay out of SBUF's rotation.
/// One in its way wastes as much as the tile that does not fit before it.
const SMALL_BYTES: u64 = 1024;
/// What starting a transfer costs, as bytes in each partition: about 200 ns at HBM's rate.
const TRANSFER_BYTES: u64 = 256;

/// A buffer of the program as it was before the scan.
#[derive(Clone, Copy, Default)]
pub(super) struct Tile {
    /// In granules; 0 for a buffer that this scan does not place.
    pub size: u16,
    was_placed: bool,
    pub is_dirty: bool,
    /// The buffer that stands for it in this memory now.
    pub resident: Option<BufferId>,
    pub home: Option<BufferId>,
    pub next_use: Position,
    /// It stays where it is before this position.
    pub held_before: Position,
}

/// No spill makes room for a tile.
pub(super) struct NoRoom;

pub(super) struct Scan<'a, 'k> {
    pub program: &'a mut KernelProgram<'k>,
    pub layout: &'a mut Layout,
    pub liveness: &'a Liveness,
    pub pins: &'a Pins,
    pub memory: OnChip,
    /// The program's order before the scan, which builds it anew.
    pub order: Vec<StatementId>,
    pub now: Position,
    pub tiles: IndexVec<BufferId, Tile>,
    ring: Ring,
    /// For each buffer that the scan adds, the tile that it stands for.
    stands_for: Vec<BufferId>,
    /// For each position, the granules of all tiles that are born up to it.
    born_by: Vec<u64>,
    previous: Vec<BufferId>,
    first_spill: Option<Position>,
    pressure: OnceCell<Pressure>,
    pub sums: OnceCell<Sums>,
    /// For each spilled tile of PSUM whose resident buffer has only the latest products.
    pub parts: HashMap<BufferId, PartialSum>,
}

impl<'a, 'k> Scan<'a, 'k> {
    pub fn new(
        program: &'a mut KernelProgram<'k>,
        layout: &'a mut Layout,
        liveness: &'a Liveness,
        pins: &'a Pins,
        memory: OnChip,
    ) -> Self {
        let mut tiles = index_vec![Tile::default(); program.kernel.buffers.len()];
        let mut born_by = vec![0; liveness.length()];
        for (id, buffer, life) in liveness.lifetimes(&program.kernel, memory.space()) {
            if buffer.address.is_none() {
                let size = memory.granules_of(0, buffer.bytes).end;
                tiles[id].size = size as u16;
                tiles[id].next_use = liveness.mentioned(id).map_or(NEVER, |ends| ends.first);
                born_by[life.first.index()] += size as u64;
            }
        }
        (1..born_by.len()).for_each(|position| born_by[position] += born_by[position - 1]);
        let order = Vec::with_capacity(program.order.len());
        Scan {
            order: std::mem::replace(&mut program.order, order),
            program,
            layout,
            liveness,
            pins,
            memory,
            now: Position::new(0),
            tiles,
            ring: Ring::new(memory.granules),
            stands_for: Vec::new(),
            born_by,
            previous: Vec::new(),
            first_spill: None,
            pressure: OnceCell::new(),
            sums: OnceCell::new(),
            parts: HashMap::new(),
        }
    }

    /// Without `may_hold`, tiles cross the edges of constructs in their homes.
    pub fn run(mut self, may_hold: bool) -> Result<(), Error> {
        if self.all_statements(may_hold).is_err() {
            // A tile that cannot be spilled fails where it is born, if its place is needed later.
            let own = self.liveness.mentions(self.now).iter();
            let until = own.map(|it| self.liveness.lifetime(it.buffer).last).max();
            let crowded = self.pressure().too_full_from(self.now);
            let position = crowded.filter(|&at| Some(at) <= until).unwrap_or(self.now);
            let overflow = self.overflow(position, false);
            return Err(Error::Overflow(Box::new(overflow)));
        }
        if let Some(first_spill) = self.first_spill {
            let crowded = match self.memory.kind {
                Memory::Sbuf => self.pressure().fullest(),
                // A spill from PSUM can change how a sum is rounded, so each is reported.
                Memory::Psum => self
                    .pressure()
                    .too_full_from(Position::new(0))
                    .or(Some(first_spill)),
            };
            let overflow = crowded.map(|position| self.overflow(position, true));
            self.layout.overflows.extend(overflow);
        }
        Ok(())
    }

    fn all_statements(&mut self, may_hold: bool) -> Result<(), NoRoom> {
        let liveness = self.liveness;
        let mut leases = Vec::from_iter(self.pins.leases());
        leases.sort_unstable_by_key(|(lease, granules)| (lease.first, granules.start));
        let mut leases = leases.into_iter().peekable();
        let mut controls = liveness.controls.iter().peekable();
        let mut nesting = Nesting::new(self, may_hold);
        let mut own = Vec::new();
        for now in (0..self.order.len()).map(Position::new) {
            self.now = now;
            while let Some((_, granules)) = leases.next_if(|(lease, _)| lease.first == now) {
                self.clear(granules.clone());
            }
            own.clear();
            let is_ours = |mention: &&Mention| self.tiles[mention.buffer].size > 0;
            own.extend(liveness.mentions(now).iter().filter(is_ours));
            match controls.next_if(|control| control.position == now) {
                Some(control) => nesting.control(self, control, &own)?,
                None => self.statement(&own)?,
            }
        }
        Ok(())
    }

    pub fn current(&self) -> StatementId {
        self.order[self.now.index()]
    }

    /// Makes the current statement's tiles usable, and adds it to the new order.
    pub fn statement(&mut self, own: &[Mention]) -> Result<(), NoRoom> {
        if own.is_empty() {
            self.program.order.push(self.current());
            return Ok(());
        }
        match self.memory.kind {
            Memory::Sbuf => self.sbuf_statement(own)?,
            Memory::Psum => self.psum_statement(own)?,
        }
        for mention in own {
            self.tiles[mention.buffer].next_use = mention.next;
            if self.liveness.lifetime(mention.buffer).last == self.now {
                self.release(mention.buffer);
            }
        }
        Ok(())
    }

    /// Makes the current statement name each tile's resident buffer, and adds it to the new order.
    pub fn emit(&mut self, own: &[Mention]) {
        let mut is_renamed = false;
        for mention in own {
            let tile = &mut self.tiles[mention.buffer];
            tile.is_dirty |= mention.writes && tile.resident.is_some();
            is_renamed |= tile.resident != Some(mention.buffer);
        }
        let id = self.current();
        if is_renamed {
            rename(self.program.op_mut(id), &self.tiles);
        }
        self.program.order.push(id);
    }

    /// Adds a move before the current statement.
    pub fn push(&mut self, engine: Engine, op: Op) {
        let origin = self.program.statement(self.current()).origin;
        self.program.push(engine, op, origin);
    }

    fn tile_of(&self, resident: BufferId) -> BufferId {
        let added = resident.index().checked_sub(self.tiles.len());
        added.map_or(resident, |added| self.stands_for[added])
    }

    /// Declares a buffer that stands for the tile from this position on.
    fn stand_in(&mut self, tile: BufferId, buffer: Buffer, from: Position) -> BufferId {
        self.stands_for.push(tile);
        let buffer = Buffer {
            label: self.program.kernel.buffer(tile).label,
            loops_before: self.liveness.loops_before(from),
            ..buffer
        };
        self.program.kernel.add_buffer(buffer, Dtype::U8).buffer
    }

    /// The tile's home, which it is given if it has none.
    pub fn home(&mut self, tile: BufferId) -> BufferId {
        if let Some(home) = self.tiles[tile].home {
            return home;
        }
        let buffer = self.program.kernel.buffer(tile);
        let partitions = u32::from(buffer.partitions);
        let buffer = match self.memory.kind {
            Memory::Psum => Buffer::new(Space::Sbuf, partitions, buffer.bytes),
            Memory::Sbuf => Buffer::new(Space::Scratch, 1, u64::from(partitions) * buffer.bytes),
        };
        let home = self.stand_in(tile, buffer, self.liveness.lifetime(tile).first);
        self.first_spill.get_or_insert(self.now);
        *self.tiles[tile].home.insert(home)
    }

    /// The granules of a buffer that has been placed.
    pub fn granules_of(&self, resident: BufferId) -> Range<usize> {
        let bytes = self.program.kernel.buffer(resident).bytes;
        (self.memory).granules_of(self.layout.address(resident), bytes)
    }

    /// Gives the tile a resident buffer of so many bytes, with nothing in it, where no pinned tile
    /// comes up to `until`.
    pub fn admit(&mut self, id: BufferId, bytes: u64, until: Position) -> Result<BufferId, NoRoom> {
        let size = self.memory.granules_of(0, bytes).end;
        let start = self.make_room(id, size, until).ok_or(NoRoom)?;
        let tile = self.tiles[id];
        let resident = if tile.was_placed || tile.home.is_some() {
            let partitions = self.program.kernel.buffer(id).partitions.into();
            let buffer = Buffer::new(self.memory.space(), partitions, bytes);
            self.stand_in(id, buffer, self.now)
        } else {
            id
        };
        self.previous.clear();
        (self.ring).take(start..start + size, resident, &mut self.previous);
        let address = start as u64 * u64::from(self.memory.granule);
        match self.memory.kind {
            Memory::Psum => _ = self.layout.place(resident, address, &[]),
            Memory::Sbuf => {
                let place = self.layout.place(resident, address, &self.previous);
                place.borrows = self.pins.ever.has_any(start..start + size);
            }
        }
        let tile = &mut self.tiles[id];
        tile.resident = Some(resident);
        tile.was_placed = true;
        tile.is_dirty = false;
        Ok(resident)
    }

    fn make_room(&mut self, tile: BufferId, size: usize, mut until: Position) -> Option<usize> {
        let pins = self.pins;
        let last = self.liveness.lifetime(tile).last;
        // Addresses that are never pinned come first, since they tie the tile to no pinned one.
        if let Some(start) = self.hole(size, last, &pins.ever) {
            return Some(start);
        }
        if let Some(start) = self.hole(size, last, &self.leased_until(last)) {
            return Some(start);
        }
        if !self.can_spill(tile) {
            until = last;
        }
        let barred = self.leased_until(until);
        if let Some(start) = self.hole(size, last, &barred) {
            return Some(start);
        }
        let cost = |resident| self.cost_of_spilling(self.tile_of(resident));
        let start = self.ring.cheapest_hole(size, &barred, cost)?;
        self.clear(start..start + size);
        self.ring.cursor = start + size;
        Some(start)
    }

    pub fn leased_until(&self, last: Position) -> Bits {
        let first = self.now;
        self.pins.during(Interval { first, last }, &self.memory)
    }

    /// For a tile that lives until `last`.
    fn hole(&mut self, size: usize, last: Position, barred: &Bits) -> Option<usize> {
        let born_meanwhile = self.born_by[last.index()] - self.born_by[self.now.index()];
        let outlives_a_turn = born_meanwhile > self.memory.granules as u64;
        let is_small = size as u64 * u64::from(self.memory.granule) <= SMALL_BYTES;
        match self.memory.kind {
            // The fewer banks are spoken for, the more the scheduler has to hand out.
            Memory::Psum => self.ring.first_fit(0, size, barred),
            Memory::Sbuf if is_small && outlives_a_turn => self.ring.last_fit(size, barred),
            // In rotation, so that the next tiles' loads overlap this tile's work.
            Memory::Sbuf => self.ring.next_fit(size, barred),
        }
    }

    pub fn is_held(&self, tile: BufferId) -> bool {
        self.now < self.tiles[tile].held_before
    }

    /// The traffic that a spill makes, over the time for which it frees the place.
    fn cost_of_spilling(&self, id: BufferId) -> Option<u64> {
        /// Keeps the quotient's fraction.
        const SCALE: u64 = 1 << 16;
        /// More than any quotient: a finished product moves bit for bit, so it leaves first.
        const UNFINISHED: u64 = 1 << 40;
        if self.is_held(id) || !self.can_spill(id) {
            return None;
        }
        let tile = self.tiles[id];
        let bytes = self.program.kernel.buffer(tile.resident?).bytes;
        let traffic = (bytes + TRANSFER_BYTES) << u8::from(tile.is_dirty);
        let cost = (traffic * SCALE).checked_div((tile.next_use.raw() - self.now.raw()).into())?;
        Some(cost + if self.is_summing(id) { UNFINISHED } else { 0 })
    }

    /// Spills the tiles that have any of these granules.
    fn clear(&mut self, granules: Range<usize>) {
        for (resident, _) in self.ring.tiles(granules) {
            self.evict(self.tile_of(resident));
        }
    }

    /// Spills every tile that may leave, the current statement's too.
    pub fn clear_all(&mut self) {
        for (resident, _) in self.ring.tiles(0..self.memory.granules) {
            let tile = self.tile_of(resident);
            if !self.is_held(tile) && self.can_spill(tile) {
                self.evict(tile);
            }
        }
        self.ring.cursor = 0;
    }

    /// Leaves the tile's data in its home alone.
    pub fn evict(&mut self, id: BufferId) {
        let tile = self.tiles[id];
        let Some(resident) = tile.resident else {
            return;
        };
        match self.memory.kind {
            Memory::Sbuf if tile.is_dirty => self.store(id, resident),
            Memory::Sbuf => {}
            Memory::Psum => self.drain(id, resident),
        }
        self.release(id);
    }

    /// Frees the tile's place, and forgets what is there.
    pub fn release(&mut self, tile: BufferId) {
        if let Some(resident) = self.tiles[tile].resident.take() {
            self.ring.free(self.granules_of(resident));
        }
    }

    pub fn pressure(&self) -> &Pressure {
        self.pressure.get_or_init(|| Pressure::of(self))
    }
}

/// Names each tile's resident buffer, or else its home.
pub(super) fn rename(op: &mut Op, tiles: &IndexVec<BufferId, Tile>) {
    op.for_each_buffer_mut(|_, buffer| {
        if let Some(tile) = tiles.get(*buffer) {
            *buffer = tile.resident.or(tile.home).unwrap_or(*buffer);
        }
    });
}
