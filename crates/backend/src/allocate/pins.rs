//! When pinned tiles need each address, so that other tiles can have it in between.
//!
//! The ends of the pinned tiles cut a memory into segments, and each segment has leases: intervals
//! in which it is taken. A pinned tile leases its segments for its lifetime. But pinned tiles that
//! overlap are the same memory, so one that may be read before it is written inherits whatever any
//! of them left. Its lease reaches back to the segment's first, and through every loop around it.

use std::ops::Range;

use index_vec::IndexVec;
use opentrn_isa::Memory;

use super::OnChip;
use crate::bits::Bits;
use crate::ir::*;
use crate::liveness::{Interval, Liveness};
use crate::program::Position;

pub(super) struct Segment {
    pub granules: Range<usize>,
    /// In order, and apart.
    pub leases: Vec<Interval>,
}

impl Segment {
    /// The place in `leases` of the first that has not ended before this position.
    pub fn lease_from(&self, position: Position) -> usize {
        self.leases.partition_point(|lease| lease.last < position)
    }

    fn lease(&mut self, mut interval: Interval) {
        while let Some(met) = self.leases.pop_if(|last| last.last >= interval.first) {
            interval.first = interval.first.min(met.first);
            interval.last = interval.last.max(met.last);
        }
        self.leases.push(interval);
    }
}

/// Granules that a pinned tile may read before any has written them.
pub(crate) struct Inherited {
    pub granules: Range<usize>,
    /// Where their first lease starts.
    pub from: Position,
    pub reader: BufferId,
}

pub(crate) struct Pins {
    pub(super) segments: Vec<Segment>,
    /// The granules that have any lease.
    pub(super) ever: Bits,
    pub inherited: Vec<Inherited>,
}

impl Pins {
    /// `suspects` says which of the pinned tiles may be read before they are written.
    pub fn of(
        kernel: &Kernel,
        liveness: &Liveness,
        memory: &OnChip,
        suspects: &IndexVec<BufferId, bool>,
    ) -> Pins {
        let mut tiles = Vec::new();
        let mut cuts = Vec::new();
        let mut ever = Bits::new(memory.granules);
        for (id, tile, life) in liveness.lifetimes(kernel, memory.space()) {
            if let Some(address) = tile.address {
                let granules = memory.granules_of(address.into(), tile.bytes);
                cuts.extend([granules.start, granules.end]);
                ever.insert(granules.clone());
                tiles.push((life, id, granules));
            }
        }
        // Each bank is a segment, at its own number.
        if memory.kind == Memory::Psum && !tiles.is_empty() {
            cuts.extend(0..=memory.granules);
        }
        cuts.sort_unstable();
        cuts.dedup();
        let unleased = |ends: &[usize]| Segment {
            granules: ends[0]..ends[1],
            leases: Vec::new(),
        };
        let mut segments: Vec<_> = cuts.windows(2).map(unleased).collect();
        let mut readers = vec![None; segments.len()];
        tiles.sort_unstable_by_key(|(life, id, _)| (life.first, *id));
        for (life, id, granules) in tiles {
            let segment_at = |granule| cuts.partition_point(|&cut| cut < granule);
            for n in segment_at(granules.start)..segment_at(granules.end) {
                let mut lease = life;
                if suspects[id] {
                    lease.first = segments[n].leases.first().unwrap_or(&life).first;
                    lease = liveness.outside_constructs(lease);
                    readers[n].get_or_insert(id);
                }
                segments[n].lease(lease);
            }
        }
        let mut inherited: Vec<Inherited> = Vec::new();
        for (segment, reader) in segments.iter().zip(readers) {
            let Some(reader) = reader else { continue };
            let from = segment.leases[0].first;
            let granules = segment.granules.clone();
            match inherited.last_mut() {
                Some(last) if last.from == from && last.granules.end == granules.start => {
                    last.granules.end = granules.end
                }
                _ => inherited.push(Inherited {
                    granules,
                    from,
                    reader,
                }),
            }
        }
        Pins {
            segments,
            ever,
            inherited,
        }
    }

    /// The granules that are leased at some time in the interval.
    pub(super) fn during(&self, interval: Interval, memory: &OnChip) -> Bits {
        let mut leased = Bits::new(memory.granules);
        for segment in &self.segments {
            let next = segment.leases.get(segment.lease_from(interval.first));
            if next.is_some_and(|lease| lease.first <= interval.last) {
                leased.insert(segment.granules.clone());
            }
        }
        leased
    }

    pub(super) fn leases(&self) -> impl Iterator<Item = (Interval, &Range<usize>)> {
        self.segments.iter().flat_map(|segment| {
            let leases = segment.leases.iter();
            leases.map(|&lease| (lease, &segment.granules))
        })
    }
}
