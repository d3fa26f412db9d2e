//! Places tiles in SBUF and PSUM, in program order, and spills SBUF to HBM when it is full.
//!
//! A tile that comes back from HBM is a new buffer, so that each buffer has one address. Control
//! statements empty SBUF, which makes every path into a block agree on where the tiles are.

use super::lifetimes::{Lifetime, lifetimes};
use super::pinned::place_pinned;
use super::ring::Ring;
use super::{Layout, usable_sbuf};
use crate::Error;
use crate::ir::*;
use crate::program::Program;
use crate::select::dma_engine;

pub(super) const SBUF_GRANULE: u32 = 32;
/// Long-lived tiles up to this size stay out of the rotation.
const SMALL_BYTES: u64 = 1024;

/// A buffer of the kernel as it was before this pass.
#[derive(Clone, Copy, Default)]
struct Tile {
    /// The buffer that stands for it on the chip now.
    resident: Option<BufferId>,
    /// Its copy in HBM.
    home: Option<BufferId>,
    placed_before: bool,
    /// Whether it was written since it was last stored.
    dirty: bool,
    /// The position in `mentions` of its next one.
    next: u32,
}

#[derive(Clone, Copy)]
struct Mention {
    tile: BufferId,
    position: u32,
    /// The position in `mentions` of the same tile's next one.
    next: u32,
    writes: bool,
    /// Whether the statement needs any of what the tile held before.
    keeps: bool,
}

struct Placer<'a> {
    program: &'a mut Program,
    layout: &'a mut Layout,
    lifetimes: Vec<Lifetime>,
    tiles: Vec<Tile>,
    mentions: Vec<Mention>,
    /// For each buffer that this pass adds, the tile that it stands for.
    stands_for: Vec<BufferId>,
    /// For each position, the bytes of all SBUF tiles born before it.
    born_before: Vec<u64>,
    sbuf: Ring,
    psum: Ring,
    now: u32,
    origin: OriginId,
}

pub(super) fn place(program: &mut Program, layout: &mut Layout) -> Result<(), Error> {
    let lifetimes = lifetimes(program);
    let (tiles, mentions) = mentions(program);
    let mut born_before = vec![0; program.order.len() + 2];
    for (buffer, life) in program.kernel.buffers.iter().zip(&lifetimes) {
        if buffer.space == Space::Sbuf && life.first <= life.last {
            born_before[life.first as usize + 1] += buffer.bytes;
        }
    }
    (1..born_before.len()).for_each(|position| born_before[position] += born_before[position - 1]);
    let order = std::mem::take(&mut program.order);
    let sbuf = Ring::new(
        place_pinned(
            &program.kernel,
            Space::Sbuf,
            usable_sbuf(program.kernel.chip),
            layout,
        ),
        SBUF_GRANULE,
    );
    let psum = Ring::new(
        place_pinned(&program.kernel, Space::Psum, Chip::PSUM_BYTES, layout),
        Chip::PSUM_BANK_BYTES,
    );
    let stands_for = Vec::new();
    let mut placer = Placer {
        program,
        layout,
        lifetimes,
        tiles,
        mentions,
        stands_for,
        born_before,
        sbuf,
        psum,
        now: 0,
        origin: OriginId::default(),
    };
    let mut next = 0;
    let mut own = Vec::new();
    for (now, index) in (0..).zip(order) {
        own.clear();
        own.extend(
            placer.mentions[next..]
                .iter()
                .take_while(|mention| mention.position == now),
        );
        next += own.len();
        placer.now = now;
        placer.statement(index, &own)?;
    }
    Ok(())
}

/// Each statement's tiles, once each, chained by tile.
fn mentions(program: &Program) -> (Vec<Tile>, Vec<Mention>) {
    let kernel = &program.kernel;
    let mut mentions: Vec<Mention> = Vec::with_capacity(program.order.len() * 3);
    for (position, statement) in (0..).zip(program.statements()) {
        let start = mentions.len();
        statement.op.for_each_operand(|role, view| {
            let buffer = kernel.buffer(view.buffer);
            if !buffer.space.on_chip() || kernel.pin(view.buffer).is_some() {
                return;
            }
            let whole = matches!(view.dims, [Dim { step: 1, .. }] | [])
                && view.partitions == buffer.partitions
                && view.elements() * bytes_of(view.dtype) == buffer.bytes;
            let writes = role != Role::Read;
            let keeps = !(role == Role::Write && whole);
            match mentions[start..]
                .iter_mut()
                .find(|mention| mention.tile == view.buffer)
            {
                Some(same) => {
                    (same.writes, same.keeps) = (same.writes | writes, same.keeps | keeps)
                }
                None => mentions.push(Mention {
                    tile: view.buffer,
                    position,
                    next: 0,
                    writes,
                    keeps,
                }),
            }
        });
    }
    let mut tiles = vec![
        Tile {
            next: u32::MAX,
            ..Tile::default()
        };
        kernel.buffers.len()
    ];
    for (index, mention) in mentions.iter_mut().enumerate().rev() {
        mention.next = std::mem::replace(&mut tiles[mention.tile.index()].next, index as u32);
    }
    (tiles, mentions)
}

impl Placer<'_> {
    fn statement(&mut self, index: u32, own: &[Mention]) -> Result<(), Error> {
        let statement = &self.program.kernel.statements[index as usize];
        let is_control = statement.op.is_control();
        self.origin = statement.origin;
        if let Err(tile) = own.iter().try_for_each(|mention| self.bring_in(mention)) {
            // The statement's own tiles may be what splits the free space, so start again from
            // nothing.
            if self.program.kernel.buffer(tile).space == Space::Sbuf {
                self.empty_sbuf();
                self.sbuf.rewind();
            }
            own.iter()
                .try_for_each(|mention| self.bring_in(mention))
                .map_err(|tile| self.overflow(index, tile))?;
        }
        let tiles = &mut self.tiles;
        self.program.kernel.statements[index as usize]
            .op
            .for_each_buffer_mut(|_, buffer| {
                *buffer = tiles[buffer.index()].resident.unwrap_or(*buffer);
            });
        for mention in own {
            let tile = &mut self.tiles[mention.tile.index()];
            (tile.next, tile.dirty) = (mention.next, tile.dirty | mention.writes);
            if self.lifetimes[mention.tile.index()].last == self.now {
                self.release(mention.tile);
            }
        }
        if is_control {
            self.empty_sbuf();
        }
        self.program.order.push(index);
        Ok(())
    }

    fn tile_of(&self, resident: BufferId) -> BufferId {
        resident
            .index()
            .checked_sub(self.tiles.len())
            .map_or(resident, |added| self.stands_for[added])
    }

    fn add_buffer(&mut self, tile: BufferId, buffer: Buffer) -> BufferId {
        self.stands_for.push(tile);
        self.program.kernel.buffers.push(buffer);
        BufferId(self.program.kernel.buffers.len() as u32 - 1)
    }

    /// Fails with the tile if there is no room for it.
    fn bring_in(&mut self, mention: &Mention) -> Result<(), BufferId> {
        let id = mention.tile;
        let tile = self.tiles[mention.tile.index()];
        if tile.resident.is_some() {
            return Ok(());
        }
        let buffer = self.program.kernel.buffer(id).clone();
        let in_psum = buffer.space == Space::Psum;
        let size = if in_psum { &self.psum } else { &self.sbuf }.granules_for(buffer.bytes);
        let start = if in_psum {
            self.psum.next_fit(size)
        } else {
            self.sbuf_hole(id, buffer.bytes, size)
        }
        .ok_or(id)?;
        let resident = if tile.placed_before {
            self.add_buffer(id, buffer)
        } else {
            id
        };
        let ring = if in_psum {
            &mut self.psum
        } else {
            &mut self.sbuf
        };
        self.layout.place(resident, |previous| {
            ring.take(start, size, resident, previous)
        });
        self.tiles[id.index()] = Tile {
            resident: Some(resident),
            placed_before: true,
            dirty: false,
            ..tile
        };
        // A tile that is alive before its first mention comes round from an earlier iteration.
        if mention.keeps
            && (tile.home.is_some()
                || (!tile.placed_before && self.lifetimes[id.index()].first < self.now))
        {
            self.transfer(id, resident, false);
        }
        Ok(())
    }

    fn sbuf_hole(&mut self, tile: BufferId, bytes: u64, size: usize) -> Option<usize> {
        let born_by = |position: u32| self.born_before[position as usize];
        let outlives_a_turn = born_by(self.lifetimes[tile.index()].last) - born_by(self.now)
            > u64::from(usable_sbuf(self.program.kernel.chip));
        let hole = if outlives_a_turn && bytes <= SMALL_BYTES {
            self.sbuf.last_fit(size)
        } else {
            self.sbuf.next_fit(size)
        };
        if hole.is_some() {
            return hole;
        }
        // Prefer few bytes, not written since their last store, and not needed for long.
        let victims = self.sbuf.cheapest_victims(size, |resident| {
            let tile = self.tiles[self.tile_of(resident).index()];
            let needed_in = self
                .mentions
                .get(tile.next as usize)
                .map_or(u32::MAX, |next| next.position - self.now);
            let traffic =
                (self.program.kernel.buffer(resident).bytes + 256) << u8::from(tile.dirty);
            (traffic << 16).checked_div(needed_in.into())
        })?;
        victims.into_iter().for_each(|victim| self.evict(victim));
        self.sbuf.next_fit(size)
    }

    fn empty_sbuf(&mut self) {
        self.sbuf
            .tiles()
            .into_iter()
            .for_each(|(resident, _)| self.evict(resident));
    }

    fn evict(&mut self, resident: BufferId) {
        let tile = self.tile_of(resident);
        if self.tiles[tile.index()].dirty {
            self.transfer(tile, resident, true);
        }
        self.release(tile);
    }

    fn release(&mut self, tile: BufferId) {
        let Some(resident) = self.tiles[tile.index()].resident.take() else {
            return;
        };
        let in_psum = self.program.kernel.buffer(tile).space == Space::Psum;
        if in_psum {
            &mut self.psum
        } else {
            &mut self.sbuf
        }
        .free(self.layout.address(resident));
    }

    fn transfer(&mut self, tile: BufferId, resident: BufferId, store: bool) {
        let Buffer {
            partitions, bytes, ..
        } = *self.program.kernel.buffer(tile);
        let total = u64::from(partitions) * bytes;
        let home = match self.tiles[tile.index()].home {
            Some(home) => home,
            None => self.add_buffer(tile, Buffer::new(Space::Scratch, 1, total)),
        };
        self.tiles[tile.index()].home = Some(home);
        let whole = |buffer, partitions, bytes: u64| Region {
            buffer,
            dtype: Dtype::U8,
            partitions,
            dims: vec![Dim::new(bytes as u32, 1)],
            ..Region::default()
        };
        let on_chip = whole(resident, partitions, bytes);
        let in_hbm = whole(home, 1, total);
        let (dst, src) = if store {
            (in_hbm, on_chip)
        } else {
            (on_chip, in_hbm)
        };
        let engine = dma_engine(self.program.kernel.space(&src));
        self.layout.spilled_bytes += if store { total } else { 0 };
        self.layout
            .carried
            .extend((self.lifetimes[tile.index()].carried).then_some(home));
        self.program.push(engine, Op::Dma { dst, src }, self.origin);
    }

    fn overflow(&self, index: u32, tile: BufferId) -> Error {
        let kernel = &self.program.kernel;
        let Buffer { space, bytes, .. } = kernel.buffer(tile);
        let (name, ring) = if *space == Space::Psum {
            ("PSUM", &self.psum)
        } else {
            ("SBUF", &self.sbuf)
        };
        let mut text = format!(
            "{name} has no room for %{} ({bytes} bytes a partition) beside:",
            tile.0
        );
        for (resident, _) in ring.tiles() {
            let other = self.tile_of(resident);
            text += &format!(" %{} ({} bytes)", other.0, kernel.buffer(other).bytes);
        }
        Error::TooLarge(crate::Diagnostic::new(
            text,
            kernel.origin(kernel.statements[index as usize].origin),
        ))
    }
}
