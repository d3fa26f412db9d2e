//! Keeps a loop's small state in SBUF.
//!
//! A buffer in HBM is promoted if the loop reaches it only by plain transfers, of which any two
//! move the same part to or from as many partitions, or parts that lie apart. Each part gets a
//! tile, which is loaded before the loop and stored after it, and the transfers become copies.

use std::collections::BTreeMap;

use opentrn_backend::ir::{
    Buffer, BufferId, Dim, Dims, Op, Region, Role, Space, Statement, View, bytes_of,
};
use opentrn_backend::usable_sbuf;
use opentrn_isa::rules::is_countable;

use super::Loop;

/// The share of SBUF that the state may take.
const SHARE: u64 = 8;
/// In each partition. The Vector Engine copies more than this no sooner than DMA moves it.
const MOST_PART_BYTES: u64 = 8 << 10;

/// Some bytes of a buffer, in the order in which they fill so many partitions.
#[derive(Clone, PartialEq)]
struct Part {
    far: View,
    partitions: u8,
}

impl Part {
    fn bytes_in_a_partition(&self) -> u64 {
        self.far.elements() / u64::from(self.partitions) * bytes_of(self.far.dtype)
    }
}

#[derive(Default)]
struct Candidate {
    parts: Vec<Part>,
    is_written: bool,
    is_refused: bool,
}

/// The loops as an engine can walk them.
fn walked(region: &Region) -> Option<View> {
    let mut moving = Vec::from_iter(region.dims.iter().copied().filter(|dim| dim.count > 1));
    moving.extend(moving.is_empty().then_some(Dim::new(1, 1)));
    let dims = Dims::new(&moving)?;
    let merged = Some(dims.merged()).filter(|merged| !merged.is_empty());
    Some(region.with_dims(merged.unwrap_or(dims)))
}

impl Loop<'_> {
    /// The part of HBM that a transfer moves, its tile, and whether it stores, if a copy could do
    /// it.
    fn transfer(&self, op: &Op) -> Option<(Part, View, bool)> {
        let Op::Dma { dst, src } = op else {
            return None;
        };
        let stores = self.kernel.space(src).on_chip();
        let (far, near) = if stores { (dst, src) } else { (src, dst) };
        let tile = walked(near)?;
        let part = Part {
            far: walked(far)?,
            partitions: tile.partitions,
        };
        let is_plain = self.kernel.space(dst).on_chip() != stores
            && dst.dtype == src.dtype
            && tile.first_partition == 0
            && (tile.dims.iter()).all(|dim| is_countable(dim.count.into(), dim.step.into()))
            && tile.dims.len() < Dims::MAX
            && part.bytes_in_a_partition() <= MOST_PART_BYTES;
        is_plain.then_some((part, tile, stores))
    }

    /// Those of the buffers that the loop writes.
    fn candidates(&self) -> BTreeMap<BufferId, Candidate> {
        let mut candidates: BTreeMap<BufferId, Candidate> = BTreeMap::new();
        for statement in &self.body {
            let transfer = self.transfer(&statement.op);
            statement.op.for_each_operand(|role, view| {
                if self.kernel.space(&view).on_chip() {
                    return;
                }
                let candidate = candidates.entry(view.buffer).or_default();
                candidate.is_written |= role != Role::Read;
                match &transfer {
                    Some((part, ..)) if candidate.parts.contains(part) => {}
                    Some((part, ..)) if !candidate.is_refused => {
                        let (low, high) = part.far.span();
                        let mut spans = candidate.parts.iter().map(|other| other.far.span());
                        candidate.is_refused = spans.any(|other| other.0 < high && low < other.1);
                        candidate.parts.push(part.clone());
                    }
                    _ => candidate.is_refused = true,
                }
            });
        }
        let has_barrier = self.has_barrier();
        candidates.retain(|&buffer, it| {
            it.is_written && !it.is_refused && !self.is_volatile(buffer, has_barrier)
        });
        candidates
    }

    pub(super) fn promote(&mut self) {
        let mut room = u64::from(usable_sbuf(self.kernel.chip)) / SHARE;
        let mut tiles: BTreeMap<BufferId, Vec<(Part, View)>> = BTreeMap::new();
        for (buffer, Candidate { parts, .. }) in self.candidates() {
            let bytes = parts.iter().map(Part::bytes_in_a_partition).sum();
            if let Some(left) = room.checked_sub(bytes) {
                room = left;
                let with_tile = |part: Part| (part.clone(), self.tile_for(&part));
                tiles.insert(buffer, parts.into_iter().map(with_tile).collect());
            }
        }
        for at in 0..self.body.len() {
            let Some((part, own, stores)) = self.transfer(&self.body[at].op) else {
                continue;
            };
            let mut of_buffer = tiles.get(&part.far.buffer).into_iter().flatten();
            if let Some(&(_, kept)) = of_buffer.find(|(other, _)| *other == part) {
                let [dst, src] = if stores { [kept, own] } else { [own, kept] };
                self.body[at] = Statement::new(Op::Copy { dst, src }, self.body[at].origin);
                // Only a part that the loop stores goes back, since the other core may have the
                // rest.
                let back = Op::Dma {
                    dst: part.far.into(),
                    src: kept.into(),
                };
                let is_new = self.after.iter().all(|known| known.op != back);
                if stores && is_new && self.is_known_outside(part.far.buffer) {
                    self.after.push(Statement::new(back, self.body[at].origin));
                }
            }
        }
    }

    /// Whether a buffer's contents can matter before the loop or after it.
    fn is_known_outside(&self, buffer: BufferId) -> bool {
        let mentions = &self.mentions[buffer.index()];
        self.kernel.buffer(buffer).space != Space::Scratch
            || mentions.start() < self.positions.start()
            || mentions.end() > self.positions.end()
    }

    /// A new tile, which has the part when the loop starts.
    fn tile_for(&mut self, part: &Part) -> View {
        let buffer = Buffer {
            loops_before: self.number,
            ..Buffer::new(
                Space::Sbuf,
                part.partitions.into(),
                part.bytes_in_a_partition(),
            )
        };
        let tile = self.kernel.add_buffer(buffer, part.far.dtype);
        if self.is_known_outside(part.far.buffer) {
            let load = Op::Dma {
                dst: tile.into(),
                src: part.far.into(),
            };
            self.before.push(Statement::new(load, self.body[0].origin));
        }
        tile
    }
}
