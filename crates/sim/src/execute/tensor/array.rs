//! Which weights the array holds, and where their bytes are.

use std::ops::Range;

use opentrn_isa::Chip;
use smallvec::SmallVec;

use crate::error::{Result, ensure, error};
use crate::memory::{Space, View};
use crate::operation::{ArrayTile, LoadWeights};

/// The side of a block of the array.
const GROUP: usize = 32;
const GROUPS: usize = Chip::PARTITIONS / GROUP;

/// A bit for each block.
type Blocks = u16;
/// The first plane, and in double-row mode the second.
pub(super) type Planes = [Option<View>; 2];

pub(super) struct Loaded {
    pub load: LoadWeights,
    /// Where its values are now.
    pub planes: Planes,
    /// Their copy in [`Space::Weights`], unless they are still in SBUF.
    copy: Option<usize>,
    /// Those that no later load has taken.
    blocks: Blocks,
}

#[derive(Default)]
pub(crate) struct Array {
    /// No two have a block in common.
    loads: SmallVec<[Loaded; 2]>,
    /// How many columns of microscaled weights each 32 rows hold instead.
    microscaled: [usize; GROUPS],
}

fn groups(range: &Range<usize>) -> Range<usize> {
    range.start / GROUP..range.end.div_ceil(GROUP)
}

fn blocks_of(tile: &ArrayTile) -> Blocks {
    let in_a_row: Blocks = groups(&tile.columns).map(|group| 1 << group).sum();
    let rows = groups(&tile.rows);
    rows.map(|group| in_a_row << (GROUPS * group)).sum()
}

impl Loaded {
    pub fn new(load: &LoadWeights) -> Loaded {
        Loaded {
            load: load.clone(),
            planes: [Some(load.src), load.second_plane],
            copy: None,
            blocks: blocks_of(&load.tile),
        }
    }

    /// The bytes of a partition from which it was loaded.
    pub fn source(&self) -> Range<u32> {
        let first = self.load.src.extent();
        let second = (self.load.second_plane).map_or(first.clone(), |plane| plane.extent());
        first.start.min(second.start) as u32..first.end.max(second.end) as u32
    }

    /// Notes that its values are now in a copy, where each row has the planes end to end.
    pub fn move_to(&mut self, copy: usize) {
        let View { element, len, .. } = self.load.src;
        let mut offset = copy * Chip::PARTITIONS * Space::Weights.stride();
        for plane in self.planes.iter_mut().flatten() {
            *plane = View::row(Space::Weights, element, offset as u32, len as u16);
            offset += Chip::PARTITIONS * element.bytes();
        }
        self.copy = Some(copy);
    }
}

impl Array {
    pub fn is_held(&self, copy: usize) -> bool {
        self.loads.iter().any(|loaded| loaded.copy == Some(copy))
    }

    pub(super) fn clear(&mut self, tile: &ArrayTile) {
        let taken = blocks_of(tile);
        self.loads.retain(|loaded| {
            loaded.blocks &= !taken;
            loaded.blocks != 0
        });
        self.microscaled[groups(&tile.rows)].fill(0);
    }

    /// Its blocks have been cleared.
    pub(super) fn hold(&mut self, loaded: Loaded) {
        self.loads.push(loaded);
    }

    /// Takes out a load whose values are still in some of these bytes of SBUF.
    #[inline]
    pub(super) fn take_from_sbuf(&mut self, bytes: &Range<u32>) -> Option<Loaded> {
        let is_there = |loaded: &Loaded| {
            let source = loaded.source();
            loaded.copy.is_none() && source.start < bytes.end && bytes.start < source.end
        };
        let position = self.loads.iter().position(is_there)?;
        Some(self.loads.swap_remove(position))
    }

    /// Microscaled weights take all column groups, so they displace whatever their rows held.
    pub fn hold_microscaled(&mut self, tile: &ArrayTile) {
        self.clear(&ArrayTile {
            rows: tile.rows.clone(),
            columns: 0..Chip::PARTITIONS,
        });
        self.microscaled[groups(&tile.rows)].fill(tile.columns.end);
    }

    pub fn require_microscaled(&self, ArrayTile { rows, columns }: &ArrayTile) -> Result {
        let are_held = self.microscaled[groups(rows)]
            .iter()
            .all(|&held| held >= columns.end);
        ensure!(
            are_held,
            Illegal,
            "no microscaled weights are loaded in rows {rows:?} and columns {columns:?}"
        );
        Ok(())
    }

    /// The load that covers `tile`, its weights there, and in double-row mode their second plane.
    pub fn weights(&self, tile: &ArrayTile) -> Result<(&LoadWeights, View, Option<View>)> {
        let missing = || {
            error!(
                Illegal,
                "no weights are loaded in rows {:?} and columns {:?}", tile.rows, tile.columns
            )
        };
        let wanted = blocks_of(tile);
        let covers = |blocks: Blocks| blocks & wanted == wanted;
        let Some(loaded) = self.loads.iter().find(|loaded| covers(loaded.blocks)) else {
            let all = self.loads.iter().map(|loaded| loaded.blocks).sum();
            ensure!(
                !covers(all),
                Unsupported,
                "a matmul over several loads of weights"
            );
            return Err(missing());
        };
        let whole = &loaded.load.tile;
        if tile.rows.end > whole.rows.end || tile.columns.end > whole.columns.end {
            return Err(missing());
        }
        let part = |plane: View| {
            // What was not copied is dense, or has every other element.
            let step = if plane.is_dense() { 1 } else { 2 };
            let columns = tile.columns.len() as u16;
            let skipped = (tile.columns.start - whole.columns.start) * step * plane.element.bytes();
            let offset = plane.offset + skipped as u32;
            View {
                partition: plane.partition + (tile.rows.start - whole.rows.start) as u8,
                loops: [(columns, step as i16), (1, 0), (1, 0), (1, 0)],
                ..View::row(plane.space, plane.element, offset, columns)
            }
        };
        let [first, second] = loaded.planes.map(|plane| plane.map(part));
        Ok((
            &loaded.load,
            first.expect("a load has a first plane"),
            second,
        ))
    }
}
