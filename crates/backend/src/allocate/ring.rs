//! Which tile has each granule of a memory, or had it last, and where the holes are.
//!
//! The granules are cut into extents, each with one owner. A search takes the granules that are
//! `barred` to it besides those that living tiles have.

use std::collections::VecDeque;
use std::ops::Range;

use crate::bits::Bits;
use crate::ir::BufferId;

pub(super) struct Ring {
    /// For the first granule of each extent.
    owners: Vec<Option<BufferId>>,
    starts: Bits,
    /// The granules of living tiles.
    taken: Bits,
    /// Where the last tile of the rotation ends.
    pub cursor: usize,
    /// What was freed lately, the oldest first, up to half of the memory. Then its size and its
    /// granules.
    freed: VecDeque<Range<usize>>,
    freed_size: usize,
    warm: Bits,
}

impl Ring {
    pub fn new(granules: usize) -> Ring {
        let mut starts = Bits::new(granules);
        starts.insert(0..1);
        Ring {
            owners: vec![None; granules],
            starts,
            taken: Bits::new(granules),
            cursor: 0,
            freed: VecDeque::new(),
            freed_size: 0,
            warm: Bits::new(granules),
        }
    }

    fn length(&self) -> usize {
        self.owners.len()
    }

    /// The lowest hole from `start` on.
    pub fn first_fit(&self, start: usize, size: usize, barred: &Bits) -> Option<usize> {
        self.first_fit_beside(start, size, &[&self.taken, barred])
    }

    fn first_fit_beside(&self, mut start: usize, size: usize, sets: &[&Bits]) -> Option<usize> {
        while start + size <= self.length() {
            let blocked = sets
                .iter()
                .find_map(|set| Some((set, set.last(start..start + size)?)));
            match blocked {
                Some((set, granule)) => start = set.first_missing(granule..self.length())?,
                None => return Some(start),
            }
        }
        None
    }

    /// The next hole after the last one that was found, so that the address just freed is the last
    /// to be used again. A long-lived tile can end just ahead of the rotation, so what was freed
    /// lately is passed over while there is any other hole.
    pub fn next_fit(&mut self, size: usize, barred: &Bits) -> Option<usize> {
        loop {
            let sets = [&self.taken, &self.warm, barred];
            let mut holes = [self.cursor, 0].into_iter();
            if let Some(start) = holes.find_map(|from| self.first_fit_beside(from, size, &sets)) {
                self.cursor = start + size;
                return Some(start);
            }
            self.freed.front()?;
            self.cool_to(self.freed_size.saturating_sub(size));
        }
    }

    /// Forgets the oldest of what was freed, until so many granules are left.
    fn cool_to(&mut self, size: usize) {
        while self.freed_size > size
            && let Some(granules) = self.freed.pop_front()
        {
            self.freed_size -= granules.len();
            self.warm.remove(granules);
        }
    }

    /// The highest hole.
    pub fn last_fit(&self, size: usize, barred: &Bits) -> Option<usize> {
        let mut end = self.length();
        loop {
            let start = end.checked_sub(size)?;
            match self.taken.first(start..end).or(barred.first(start..end)) {
                Some(granule) => end = granule,
                None => return Some(start),
            }
        }
    }

    /// Makes an extent start here.
    fn cut(&mut self, at: usize) {
        if at < self.length() {
            self.owners[at] = self.owners[self.starts.last(0..at + 1).unwrap_or(0)];
            self.starts.insert(at..at + 1);
        }
    }

    /// Adds the tiles that were there before to `previous`.
    pub fn take(&mut self, granules: Range<usize>, tile: BufferId, previous: &mut Vec<BufferId>) {
        let Range { start, end } = granules;
        self.cut(start);
        self.cut(end);
        let mut next = Some(start);
        while let Some(extent) = next {
            previous.extend(self.owners[extent]);
            next = self.starts.first(extent + 1..end);
        }
        self.starts.remove(start + 1..end);
        self.owners[start] = Some(tile);
        self.taken.insert(granules);
    }

    pub fn free(&mut self, granules: Range<usize>) {
        self.taken.remove(granules.clone());
        self.warm.insert(granules.clone());
        self.freed_size += granules.len();
        self.freed.push_back(granules);
        self.cool_to(self.length() / 2);
    }

    /// The living tiles that have any of these granules, by address.
    pub fn tiles(&self, granules: Range<usize>) -> Vec<(BufferId, Range<usize>)> {
        let mut tiles = Vec::new();
        let mut at = granules.start;
        while let Some(granule) = self.taken.first(at..granules.end) {
            let start = self.starts.last(0..granule + 1).unwrap_or(0);
            let next = self.starts.first(granule + 1..self.length());
            at = next.unwrap_or(self.length());
            tiles.extend(self.owners[start].map(|tile| (tile, start..at)));
        }
        tiles
    }

    /// Where a hole can be made for the least total cost of the tiles that must leave. A cost of
    /// `None` keeps a tile where it is.
    pub fn cheapest_hole(
        &self,
        size: usize,
        barred: &Bits,
        cost: impl Fn(BufferId) -> Option<u64>,
    ) -> Option<usize> {
        let mut barred = barred.clone();
        // The tiles that may leave, each with the total cost of those up to it.
        let mut movable = Vec::new();
        let mut total = 0;
        for (tile, granules) in self.tiles(0..self.length()) {
            match cost(tile) {
                Some(cost) => {
                    total += cost;
                    movable.push((granules, total));
                }
                None => _ = barred.insert(granules),
            }
        }
        let cost_of_first = |count: usize| count.checked_sub(1).map_or(0, |last| movable[last].1);
        let price = |start: usize| {
            let before = movable.partition_point(|(granules, _)| granules.end <= start);
            let until = movable.partition_point(|(granules, _)| granules.start < start + size);
            cost_of_first(until) - cost_of_first(before)
        };
        // A hole loses nothing by sliding down to the end of a tile or of a barred run.
        let open_runs = std::iter::successors(barred.first_missing(0..self.length()), |&open| {
            barred.first_missing(barred.first(open..self.length())?..self.length())
        });
        open_runs
            .chain(movable.iter().map(|(granules, _)| granules.end))
            .filter(|&start| start + size <= self.length() && !barred.has_any(start..start + size))
            .min_by_key(|&start| (price(start), start))
    }
}
