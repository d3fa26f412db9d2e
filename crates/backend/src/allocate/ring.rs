//! One on-chip memory, handed out in rotation so that the address just freed is the last to be used
//! again.

use std::ops::Range;

use crate::ir::BufferId;

#[derive(Clone, Copy, Default)]
struct Granule {
    /// The tile that has it, or had it last.
    owner: Option<BufferId>,
    /// The granules of that tile, while it is alive.
    start: u16,
    end: u16,
}

impl Granule {
    fn is_free(&self) -> bool {
        self.end == 0
    }
}

pub(super) struct Ring {
    granules: Vec<Granule>,
    granule_bytes: u32,
    /// The address of the first granule.
    base: u32,
    cursor: usize,
}

impl Ring {
    pub fn new(addresses: Range<u32>, granule_bytes: u32) -> Ring {
        let base = addresses.start.next_multiple_of(granule_bytes);
        let granules =
            vec![Granule::default(); (addresses.end.saturating_sub(base) / granule_bytes) as usize];
        Ring {
            granules,
            granule_bytes,
            base,
            cursor: 0,
        }
    }

    pub fn granules_for(&self, bytes: u64) -> usize {
        bytes.div_ceil(self.granule_bytes.into()) as usize
    }

    fn fit_from(&self, mut start: usize, size: usize) -> Option<usize> {
        loop {
            match self
                .granules
                .get(start..start + size)?
                .iter()
                .find(|granule| !granule.is_free())
            {
                Some(taken) => start = taken.end.into(),
                None => return Some(start),
            }
        }
    }

    /// The next hole after the last one that was found.
    pub fn next_fit(&mut self, size: usize) -> Option<usize> {
        let start = self
            .fit_from(self.cursor, size)
            .or_else(|| self.fit_from(0, size))?;
        self.cursor = start + size;
        Some(start)
    }

    /// The highest hole, for a tile that would otherwise cut the ring in two for a long time.
    pub fn last_fit(&self, size: usize) -> Option<usize> {
        let mut end = self.granules.len();
        loop {
            let start = end.checked_sub(size)?;
            match self.granules[start..end]
                .iter()
                .rfind(|granule| !granule.is_free())
            {
                Some(taken) => end = taken.start.into(),
                None => return Some(start),
            }
        }
    }

    pub fn rewind(&mut self) {
        self.cursor = 0;
    }

    /// Returns the address, and adds the tiles that were there before to `previous`.
    pub fn take(
        &mut self,
        start: usize,
        size: usize,
        tile: BufferId,
        previous: &mut Vec<BufferId>,
    ) -> u64 {
        let mut last = None;
        for granule in &mut self.granules[start..start + size] {
            if granule.owner != last {
                last = granule.owner;
                previous.extend(last);
            }
            *granule = Granule {
                owner: Some(tile),
                start: start as u16,
                end: (start + size) as u16,
            };
        }
        u64::from(self.base) + start as u64 * u64::from(self.granule_bytes)
    }

    pub fn free(&mut self, address: u64) {
        let start = ((address - u64::from(self.base)) / u64::from(self.granule_bytes)) as usize;
        let end = self.granules[start].end.into();
        self.granules[start..end]
            .iter_mut()
            .for_each(|granule| granule.end = 0);
    }

    /// The living tiles, by address.
    pub fn tiles(&self) -> Vec<(BufferId, Range<usize>)> {
        let mut tiles = Vec::new();
        let mut at = 0;
        while let Some(taken) = self.granules[at..]
            .iter()
            .find(|granule| !granule.is_free())
        {
            at = taken.end.into();
            tiles.extend(taken.owner.map(|tile| (tile, taken.start.into()..at)));
        }
        tiles
    }

    /// The tiles whose removal makes a hole at the least total cost. A cost of `None` keeps a tile
    /// where it is.
    pub fn cheapest_victims(
        &self,
        size: usize,
        cost: impl Fn(BufferId) -> Option<u64>,
    ) -> Option<Vec<BufferId>> {
        const PINNED: u64 = 1 << 48;
        let tiles = self.tiles();
        let costs: Vec<u64> = tiles
            .iter()
            .map(|(tile, _)| cost(*tile).unwrap_or(PINNED))
            .collect();
        let mut best = None;
        let mut least = PINNED;
        let mut end = 0;
        let mut total = 0;
        for first in 0..tiles.len() {
            let hole_end = first.checked_sub(1).map_or(0, |before| tiles[before].1.end) + size;
            while end <= first
                || tiles
                    .get(end)
                    .is_some_and(|(_, granules)| granules.start < hole_end)
            {
                total += costs[end];
                end += 1;
            }
            if hole_end <= self.granules.len() && total < least {
                (best, least) = (Some(first..end), total);
            }
            total -= costs[first];
        }
        Some(tiles[best?].iter().map(|(tile, _)| *tile).collect())
    }
}
