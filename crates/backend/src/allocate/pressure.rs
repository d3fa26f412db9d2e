//! How much of a memory the live tiles ask for at each position, and the account of an overflow.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::scan::Scan;
use crate::ir::*;
use crate::liveness::{Construct, Interval};
use crate::program::Position;
use crate::{LiveTiles, Overflow};

/// In granules.
pub(super) struct Pressure {
    demand: Vec<i64>,
    room: i64,
}

impl Pressure {
    pub fn of(scan: &Scan) -> Pressure {
        let mut demand = vec![0; scan.liveness.length() + 1];
        let mut add = |interval: Interval, granules: usize| {
            demand[interval.first.index()] += granules as i64;
            demand[interval.last.index() + 1] -= granules as i64;
        };
        for (id, tile) in scan
            .tiles
            .iter_enumerated()
            .filter(|(_, tile)| tile.size > 0)
        {
            add(scan.liveness.lifetime(id), tile.size.into());
        }
        for (lease, granules) in scan.pins.leases() {
            add(lease, granules.len());
        }
        (1..demand.len()).for_each(|position| demand[position] += demand[position - 1]);
        let room = scan.memory.granules as i64;
        Pressure { demand, room }
    }

    /// By how much the construct overflows at its worst; negative if it has room to spare.
    pub fn excess(&self, construct: &Construct) -> i64 {
        let inside = &self.demand[construct.open.index()..=construct.close.index()];
        inside.iter().max().unwrap_or(&0) - self.room
    }

    pub fn too_full_from(&self, start: Position) -> Option<Position> {
        let is_too_full = |&position: &usize| self.demand[position] > self.room;
        let first = (start.index()..self.demand.len()).find(is_too_full);
        first.map(Position::new)
    }

    /// The first position with the most demand, if that is too much.
    pub fn fullest(&self) -> Option<Position> {
        let most = self.demand.iter().max().filter(|&&most| most > self.room)?;
        let first = self.demand.iter().position(|demand| demand == most);
        first.map(Position::new)
    }
}

impl Scan<'_, '_> {
    pub(super) fn overflow(&self, position: Position, is_spilled: bool) -> Overflow {
        let kernel = &self.program.kernel;
        let granule = u64::from(self.memory.granule);
        let origin_at = |at: Position| self.program.statement(self.order[at.index()]).origin;
        let mut kinds = BTreeMap::new();
        for (id, tile, life) in self.liveness.lifetimes(kernel, self.memory.space()) {
            if life.contains(position) {
                let first_use = self.liveness.mentioned(id).unwrap_or(life).first;
                let origin = match kernel.label(id).origin {
                    origin if origin == OriginId::default() => origin_at(first_use),
                    made_at => made_at,
                };
                let bytes = tile.bytes.next_multiple_of(granule);
                *kinds
                    .entry((Reverse(bytes), origin, tile.label))
                    .or_insert(0) += 1;
            }
        }
        let describe = |((Reverse(bytes), origin, label), count): ((_, _, LabelId), _)| {
            let label = &kernel.labels[label.index()];
            LiveTiles {
                count,
                bytes,
                name: label.name.clone(),
                dtype: label.dtype.clone(),
                shape: label.shape.clone(),
                origin: kernel.origin(origin).clone(),
            }
        };
        Overflow {
            chip: kernel.chip,
            memory: self.memory.kind,
            origin: kernel.origin(origin_at(position)).clone(),
            room: self.memory.granules as u32 * self.memory.granule,
            needed: self.pressure().demand[position.index()] as u64 * granule,
            is_spilled,
            tiles: kinds.into_iter().map(describe).collect(),
        }
    }
}
