//! Gives every buffer an address.

mod lifetimes;
mod pinned;
mod ring;
mod tiles;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use opentrn_isa::Generation;

use self::lifetimes::{Lifetime, lifetimes};
use crate::Error;
use crate::ir::*;
use crate::program::Program;

const SCRATCH_ALIGNMENT: u64 = 4096;

/// The bytes of each partition that tiles may use. From trn2 on, the runtime keeps the last few.
pub fn usable_sbuf(chip: &Chip) -> u32 {
    chip.sbuf_bytes
        - if chip.generation == Generation::Trn1 {
            0
        } else {
            tiles::SBUF_GRANULE
        }
}

#[derive(Clone, Default)]
struct Place {
    address: u64,
    previous: Range<u32>,
}

#[derive(Default)]
pub(crate) struct Layout {
    places: Vec<Place>,
    previous: Vec<BufferId>,
    /// The copies in HBM of tiles that a loop carries. Their own mentions may not show that.
    carried: Vec<BufferId>,
    pub spilled_bytes: u64,
    pub scratch_bytes: u64,
}

impl Layout {
    /// The offset in each partition, or in the scratch area.
    pub fn address(&self, buffer: BufferId) -> u64 {
        self.places[buffer.index()].address
    }

    /// The buffers that last had any of its bytes.
    pub fn previous(&self, buffer: BufferId) -> &[BufferId] {
        let Range { start, end } = self.places[buffer.index()].previous;
        &self.previous[start as usize..end as usize]
    }

    fn place(&mut self, buffer: BufferId, take: impl FnOnce(&mut Vec<BufferId>) -> u64) {
        let start = self.previous.len() as u32;
        let address = take(&mut self.previous);
        self.places
            .resize(self.places.len().max(buffer.index() + 1), Place::default());
        self.places[buffer.index()] = Place {
            address,
            previous: start..self.previous.len() as u32,
        };
    }
}

pub(crate) fn allocate(program: &mut Program) -> Result<Layout, Error> {
    let mut layout = Layout::default();
    tiles::place(program, &mut layout)?;
    layout
        .places
        .resize(program.kernel.buffers.len(), Place::default());
    place_scratch(program, &mut layout);
    let needed = layout.scratch_bytes;
    let limit = opentrn_neff::limits::MAX_BYTES;
    if needed > limit {
        return Err(Error::too_large(format!(
            "it needs {needed} bytes of HBM at once, past the limit of {limit}"
        )));
    }
    Ok(layout)
}

/// Rounds up to one of four sizes an octave, so that a freed slot soon fits another buffer.
fn size_class(bytes: u64) -> u64 {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(SCRATCH_ALIGNMENT))
}

fn place_scratch(program: &Program, layout: &mut Layout) {
    let buffers = &program.kernel.buffers;
    if !buffers.iter().any(|buffer| buffer.space == Space::Scratch) {
        return;
    }
    let mut lifetimes = lifetimes(program);
    for home in &layout.carried {
        lifetimes[home.index()] = Lifetime {
            first: 0,
            last: u32::MAX,
            carried: true,
        };
    }
    // A buffer is born before another dies at the same position.
    let mut events = Vec::new();
    for (id, (buffer, life)) in (0..).zip(buffers.iter().zip(&lifetimes)) {
        if buffer.space == Space::Scratch && life.first <= life.last {
            events.extend([
                (life.first, false, BufferId(id)),
                (life.last, true, BufferId(id)),
            ]);
        }
    }
    events.sort_unstable();
    let mut dead: BTreeMap<u64, VecDeque<BufferId>> = BTreeMap::new();
    for (_, dies, buffer) in events {
        let size = size_class(buffers[buffer.index()].bytes);
        let slots = dead.entry(size).or_default();
        if dies {
            slots.push_back(buffer);
            continue;
        }
        let last = slots.pop_front();
        let address = last.map_or(layout.scratch_bytes, |last| layout.address(last));
        layout.scratch_bytes = layout.scratch_bytes.max(address + size);
        layout.place(buffer, |previous| {
            previous.extend(last);
            address
        });
    }
}
