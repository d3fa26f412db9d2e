//! Places scratch buffers in HBM.
//!
//! HBM is plentiful, so this only keeps the area from growing with the program: a buffer takes the
//! slot of its size class that has been free for longest, or else a new one.

use std::collections::{BTreeMap, VecDeque};

use opentrn_neff::limits::MAX_BYTES;

use super::Layout;
use crate::Error;
use crate::ir::*;
use crate::liveness::Liveness;

/// A page, as in the vendor's programs.
const ALIGNMENT: u64 = 4096;

/// Rounds up to one of four sizes an octave, so that a freed slot soon fits another buffer.
fn size_class(bytes: u64) -> u64 {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(ALIGNMENT))
}

pub(super) fn place(
    kernel: &Kernel,
    liveness: &Liveness,
    layout: &mut Layout,
) -> Result<(), Error> {
    // A buffer is born before another dies at the same position.
    let mut events = Vec::new();
    for (buffer, _, life) in liveness.lifetimes(kernel, Space::Scratch) {
        events.extend([(life.first, false, buffer), (life.last, true, buffer)]);
    }
    events.sort_unstable();
    let mut dead: BTreeMap<u64, VecDeque<BufferId>> = BTreeMap::new();
    for (_, dies, buffer) in events {
        let size = size_class(kernel.buffer(buffer).bytes);
        let slots = dead.entry(size).or_default();
        if dies {
            slots.push_back(buffer);
            continue;
        }
        let last = slots.pop_front();
        let address = last.map_or(layout.scratch_bytes, |last| layout.address(last));
        layout.scratch_bytes = layout.scratch_bytes.max(address + size);
        layout.place(buffer, address, last.as_slice());
    }
    match layout.scratch_bytes {
        ..=MAX_BYTES => Ok(()),
        needed => Err(Error::too_large(format!(
            "it needs {needed} bytes of HBM at once, past the limit of {MAX_BYTES}"
        ))),
    }
}
