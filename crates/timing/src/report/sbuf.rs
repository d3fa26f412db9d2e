//! How much of SBUF holds data that is still to be read.
//!
//! A NEFF has addresses and no tiles, so lifetimes are rebuilt from the accesses: in each granule, a
//! write that follows a read begins a new value.

use crate::{Timeline, Workload};

/// About a thousandth of a partition, which is as fine as the report prints.
const GRANULE_BYTES: u32 = 256;

/// A value in one granule of all partitions. Times are counted in slices of the run.
#[derive(Clone, Copy)]
struct Life {
    from: u32,
    to: u32,
    was_read: bool,
}

/// The most bytes of a partition that are live at once, on any core: written, and to be read before
/// they are written again. An operand counts from its first byte to its last, in all partitions.
pub(super) fn peak_bytes(workload: &Workload, timeline: &Timeline) -> u32 {
    let slices = 4 * timeline.events.len();
    let scale = slices as f64 / timeline.total_ns().max(1.0);
    let slice = |time: f64| ((time * scale) as usize).min(slices) as u32;
    let peak_of = |core: usize| {
        let touching = timeline.events.iter().filter(|event| {
            usize::from(event.core) == core
                && !workload.touches(event).is_empty()
                && event.is_transfer == workload.transfer(event).is_some()
        });
        let mut events: Vec<_> = touching.map(|event| (slice(event.busy.0), event)).collect();
        events.sort_by_key(|(from, _)| *from);
        let mut changes = vec![0i32; slices + 2];
        let mut close = |life: Life| {
            changes[life.from as usize] += 1;
            changes[life.to as usize + 1] -= 1;
        };
        let mut lives: Vec<Option<Life>> =
            vec![None; workload.chip.sbuf_bytes.div_ceil(GRANULE_BYTES) as usize];
        for (from, event) in events {
            let to = slice(event.busy.1).max(from);
            for touch in workload.touches(event) {
                let first = touch.bytes.start / GRANULE_BYTES;
                let end = touch.bytes.end.div_ceil(GRANULE_BYTES);
                for life in lives.iter_mut().take(end as usize).skip(first as usize) {
                    let was_read = !touch.writes;
                    match life {
                        Some(old) if touch.writes && old.was_read && old.to < from => {
                            close(std::mem::replace(old, Life { from, to, was_read }));
                        }
                        Some(old) => {
                            old.to = old.to.max(to);
                            old.was_read = was_read;
                        }
                        None => *life = Some(Life { from, to, was_read }),
                    }
                }
            }
        }
        lives.into_iter().flatten().for_each(&mut close);
        changes
            .into_iter()
            .fold((0, 0), |(live, peak), change| {
                (live + change, peak.max(live + change))
            })
            .1
    };
    (0..workload.cores()).map(peak_of).max().unwrap_or(0) as u32 * GRANULE_BYTES
}
