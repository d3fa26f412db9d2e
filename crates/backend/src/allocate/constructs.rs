//! Tiles that live through a loop or a branch.
//!
//! All paths into a block must agree on where each tile is. So as a construct opens, each tile that
//! is alive there becomes one of two kinds until it closes:
//!
//! - a held tile stays at one address, and is not spilled;
//! - a loose tile is in its home at each of the construct's control statements, and comes and goes
//!   between them like any other.
//!
//! Every tile is held if the construct's tiles fit together. Otherwise those that it does not use
//! are let loose, and then the largest of the rest, until they do.

use std::cmp::Reverse;
use std::iter::Peekable;
use std::vec;

use opentrn_isa::Memory;

use super::scan::{NoRoom, Scan};
use crate::ir::*;
use crate::liveness::{Construct, ControlPoint, Mention};
use crate::program::Position;

pub(super) struct Nesting {
    may_hold: bool,
    /// The tiles that will be alive at some control statement, by their start.
    unborn: Peekable<vec::IntoIter<(Position, BufferId)>>,
    /// Those of them that have started, and were alive at the last control statement.
    alive: Vec<BufferId>,
    /// For each open construct, its loose tiles.
    loose: Vec<Vec<BufferId>>,
}

impl Nesting {
    pub fn new(scan: &Scan, may_hold: bool) -> Nesting {
        let liveness = scan.liveness;
        let mut crossing = Vec::new();
        for (id, _) in scan
            .tiles
            .iter_enumerated()
            .filter(|(_, tile)| tile.size > 0)
        {
            let life = liveness.lifetime(id);
            if liveness.block_at(life.first) != liveness.block_at(life.last) {
                crossing.push((life.first, id));
            }
        }
        crossing.sort_unstable();
        Nesting {
            may_hold,
            unborn: crossing.into_iter().peekable(),
            alive: Vec::new(),
            loose: Vec::new(),
        }
    }

    /// `own` is the statement's condition, if that is in this memory.
    pub fn control(
        &mut self,
        scan: &mut Scan,
        control: &ControlPoint,
        own: &[Mention],
    ) -> Result<(), NoRoom> {
        let liveness = scan.liveness;
        let now = scan.now;
        let construct = &liveness.constructs[control.construct];
        while let Some((_, tile)) = self.unborn.next_if(|(first, _)| *first <= now) {
            self.alive.push(tile);
        }
        if now == construct.open {
            let loose = self.enter(scan, construct)?;
            self.loose.push(loose);
        }
        let loose = self.loose.last().map_or(&[][..], Vec::as_slice);
        loose.iter().for_each(|&tile| scan.evict(tile));
        scan.statement(own)?;
        // The condition has only been read, so this adds no statement.
        for condition in own.iter().filter(|own| loose.contains(&own.buffer)) {
            scan.evict(condition.buffer);
        }
        if now == construct.close {
            self.loose.pop();
        }
        let has_ended = |tile: &mut BufferId| liveness.lifetime(*tile).last <= now;
        (self.alive.extract_if(.., has_ended)).for_each(|tile| scan.release(tile));
        Ok(())
    }

    /// Puts each held tile in its place and each loose one in its home. Returns the loose ones.
    fn enter(&self, scan: &mut Scan, construct: &Construct) -> Result<Vec<BufferId>, NoRoom> {
        let is_used = |scan: &Scan, tile: BufferId| scan.tiles[tile].next_use <= construct.close;
        let mut undecided: Vec<BufferId> = (self.alive.iter().copied())
            .filter(|&tile| scan.liveness.lifetime(tile).last > scan.now && !scan.is_held(tile))
            .collect();
        // Those that cannot be held come first, since they make room whatever else is decided.
        let cannot_be_held = |scan: &Scan, id: BufferId| {
            let tile = scan.tiles[id];
            match scan.memory.kind {
                Memory::Psum => tile.home.is_some(),
                Memory::Sbuf => tile.resident.is_none() && !is_used(scan, id),
            }
        };
        undecided.sort_by_key(|&tile| {
            let size = Reverse(scan.tiles[tile].size);
            (!cannot_be_held(scan, tile), is_used(scan, tile), size)
        });
        let mut excess = scan.pressure().excess(construct);
        let mut has_room_for_one = false;
        let mut loose = Vec::new();
        let mut held = Vec::new();
        for tile in undecided {
            let must_go = cannot_be_held(scan, tile) || excess > 0 || !self.may_hold;
            if !must_go || !scan.can_spill(tile) {
                held.push(tile);
                continue;
            }
            // Loose tiles that are used take turns in the room of one.
            if !is_used(scan, tile) || std::mem::replace(&mut has_room_for_one, true) {
                excess -= i64::from(scan.tiles[tile].size);
            }
            scan.evict(tile);
            loose.push(tile);
        }
        let leased = scan.leased_until(construct.close);
        let mut absent = Vec::new();
        for &tile in &held {
            let resident = scan.tiles[tile].resident;
            if resident.is_some_and(|buffer| !leased.has_any(scan.granules_of(buffer))) {
                hold(scan, tile, construct);
            } else {
                scan.evict(tile);
                absent.push(tile);
            }
        }
        for tile in absent {
            if !cannot_be_held(scan, tile) && scan.bring_in(tile, true, construct.close).is_ok() {
                hold(scan, tile, construct);
            } else if scan.can_spill(tile) {
                loose.push(tile);
            } else {
                return Err(NoRoom);
            }
        }
        // Even one that has nothing yet may be left something by an earlier round.
        loose.iter().for_each(|&tile| _ = scan.home(tile));
        Ok(loose)
    }
}

fn hold(scan: &mut Scan, tile: BufferId, construct: &Construct) {
    scan.tiles[tile].held_before = construct.close + 1;
    // Some path through the construct may write it.
    scan.tiles[tile].is_dirty = true;
}
