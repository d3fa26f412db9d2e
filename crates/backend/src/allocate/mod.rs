//! The allocator: gives every tile and every scratch buffer an address.
//!
//! It is a linear scan over [lifetimes](crate::liveness), once for each memory, from the smallest.
//! What PSUM spills becomes tiles of SBUF, and what SBUF spills becomes scratch.
//!
//! | Module | Job |
//! |---|---|
//! | `scan` | the scan of one on-chip memory: where a tile goes, and what leaves to make room |
//! | `constructs` | which tiles stay on the chip through a loop or a branch |
//! | `pins` | when pinned tiles need each address |
//! | `sbuf`, `psum` | how a tile leaves each memory, and how it is used afterwards |
//! | `scratch` | HBM |
//! | `banks` | lets the scheduler move tiles to other banks of PSUM |
//! | `checker` | proves the result right, and shares no reasoning with the rest |
//!
//! Afterwards each buffer has one address, so a tile that comes back from a spill is a new buffer,
//! and no two buffers whose lifetimes meet share a byte unless both are pinned.

mod banks;
mod checker;
mod constructs;
mod pins;
mod pressure;
mod psum;
mod ring;
mod sbuf;
mod scan;
mod scratch;
mod sums;

use std::ops::Range;

use index_vec::IndexVec;
use opentrn_isa::{Generation, Memory};

pub(crate) use self::banks::{Admission, Banks};
pub(crate) use self::checker::check;
pub(crate) use self::pins::Pins;
use self::scan::Scan;
use crate::ir::*;
use crate::liveness::Liveness;
use crate::program::KernelProgram;
use crate::unwritten::reads_old_data;
use crate::{Error, Overflow};

/// Tiles in SBUF start at multiples of this, as in the vendor's programs.
const SBUF_GRANULE: u32 = 32;

/// The bytes of each partition that tiles may use. From trn2 on, the runtime keeps the last few.
pub fn usable_sbuf(chip: &Chip) -> u32 {
    match chip.generation {
        Generation::Trn1 => chip.sbuf_bytes,
        _ => chip.sbuf_bytes - SBUF_GRANULE,
    }
}

/// An on-chip memory, as a row of granules that go across all partitions.
#[derive(Clone, Copy)]
pub(crate) struct OnChip {
    pub kind: Memory,
    /// In bytes. That of PSUM is a bank.
    pub granule: u32,
    pub granules: usize,
}

impl OnChip {
    pub const PSUM: OnChip = OnChip {
        kind: Memory::Psum,
        granule: Chip::PSUM_BANK_BYTES,
        granules: (Chip::PSUM_BYTES / Chip::PSUM_BANK_BYTES) as usize,
    };

    /// PSUM, then SBUF.
    pub fn both(chip: &Chip) -> [OnChip; 2] {
        let sbuf = OnChip {
            kind: Memory::Sbuf,
            granule: SBUF_GRANULE,
            granules: (usable_sbuf(chip) / SBUF_GRANULE) as usize,
        };
        [OnChip::PSUM, sbuf]
    }

    pub fn space(&self) -> Space {
        match self.kind {
            Memory::Psum => Space::Psum,
            Memory::Sbuf => Space::Sbuf,
        }
    }

    /// The granules that these bytes reach.
    pub fn granules_of(&self, address: u64, bytes: u64) -> Range<usize> {
        let granule = u64::from(self.granule);
        (address / granule) as usize..(address + bytes).div_ceil(granule) as usize
    }
}

#[derive(Clone, Default)]
struct Place {
    address: u64,
    /// In the layout's `previous`.
    previous: Range<u32>,
    borrows: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Layout {
    places: IndexVec<BufferId, Place>,
    previous: Vec<BufferId>,
    pub spilled_bytes: u64,
    pub scratch_bytes: u64,
    pub overflows: Vec<Overflow>,
}

impl Layout {
    /// The offset in each partition, or in the scratch area.
    pub fn address(&self, buffer: BufferId) -> u64 {
        self.places[buffer].address
    }

    /// The buffers that last had any of its bytes, but for pinned ones. In PSUM, where the
    /// scheduler has the last word, there are none.
    pub fn previous(&self, buffer: BufferId) -> &[BufferId] {
        let Range { start, end } = self.places[buffer].previous;
        &self.previous[start as usize..end as usize]
    }

    /// Whether a tile lies in SBUF that pinned tiles use at other times.
    pub fn borrows(&self, buffer: BufferId) -> bool {
        self.places[buffer].borrows
    }

    fn place(&mut self, buffer: BufferId, address: u64, previous: &[BufferId]) -> &mut Place {
        let start = self.previous.len() as u32;
        self.previous.extend(previous);
        if buffer >= self.places.next_idx() {
            self.places.resize_with(buffer.index() + 1, Place::default);
        }
        let place = &mut self.places[buffer];
        place.address = address;
        place.previous = start..self.previous.len() as u32;
        place
    }
}

/// When each address of a memory is needed by pinned tiles.
fn pins_of(program: &KernelProgram, liveness: &Liveness, memory: &OnChip) -> Pins {
    let space = memory.space();
    let is_pinned = |buffer: &Buffer| buffer.address.is_some() && buffer.space == space;
    let suspects = match program.kernel.buffers.iter().any(is_pinned) {
        true => reads_old_data(program, liveness, is_pinned),
        false => IndexVec::default(),
    };
    Pins::of(&program.kernel, liveness, memory, &suspects)
}

/// Keeps `liveness` true.
pub(crate) fn allocate(
    program: &mut KernelProgram,
    liveness: &mut Liveness,
) -> Result<Layout, Error> {
    let pinned = |buffer: &Buffer| Place {
        address: buffer.address.unwrap_or(0).into(),
        ..Place::default()
    };
    let mut layout = Layout {
        places: program.kernel.buffers.iter().map(pinned).collect(),
        ..Layout::default()
    };
    for memory in OnChip::both(program.kernel.chip) {
        let pins = pins_of(program, liveness, &memory);
        let buffers = program.kernel.buffers.len();
        // Tiles that are held through a construct can cut up the rest of the memory so that some
        // statement does not fit. The second attempt holds none.
        let untouched = (!liveness.controls.is_empty()).then(|| (program.clone(), layout.clone()));
        let scanned = Scan::new(program, &mut layout, liveness, &pins, memory).run(true);
        match (scanned, untouched) {
            (Err(_), Some(untouched)) => {
                (*program, layout) = untouched;
                Scan::new(program, &mut layout, liveness, &pins, memory).run(false)?;
            }
            (scanned, _) => scanned?,
        }
        if program.kernel.buffers.len() > buffers {
            (layout.places).resize_with(program.kernel.buffers.len(), Place::default);
            *liveness = Liveness::of(program);
        }
    }
    scratch::place(&program.kernel, liveness, &mut layout)?;
    Ok(layout)
}
