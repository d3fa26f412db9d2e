//! How much of SBUF holds data that is still to be read.

use crate::{Plan, Timeline};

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
pub(super) fn peak_bytes(plan: &Plan, timeline: &Timeline) -> u32 {
    let slices = 4 * timeline.events.len();
    let scale = slices as f64 / timeline.total_ns().max(1.0);
    let slice = |time: f64| ((time * scale) as usize).min(slices) as u32;
    let peak_of = |core: usize| {
        let touching = timeline.events.iter().filter(|event| {
            usize::from(event.core) == core
                && !plan.step(event).touches.is_empty()
                && event.is_transfer == plan.transfer(event).is_some()
        });
        let mut events: Vec<_> = touching.map(|event| (slice(event.busy.0), event)).collect();
        events.sort_by_key(|(from, _)| *from);
        let mut changes = vec![0i32; slices + 2];
        let mut close = |life: Life| {
            changes[life.from as usize] += 1;
            changes[life.to as usize + 1] -= 1;
        };
        let mut lives: Vec<Option<Life>> =
            vec![None; plan.chip.sbuf_bytes.div_ceil(GRANULE_BYTES) as usize];
        for (from, event) in events {
            let to = slice(event.busy.1).max(from);
            let touches = &plan.step(event).touches;
            for touch in &plan.touches[touches.start as usize..touches.end as usize] {
                let first = touch.bytes.start / GRANULE_BYTES;
                let end = touch.bytes.end.div_ceil(GRANULE_BYTES);
                for life in lives.iter_mut().take(end as usize).skip(first as usize) {
                    let was_read = !touch.writes;
                    match life {
                        Some(old) if touch.writes && old.was_read && old.to < from => {
                            close(std::mem::replace(old, Life { from, to, was_read }));
                        }
                        Some(old) => (old.to, old.was_read) = (old.to.max(to), was_read),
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
    (0..plan.cores()).map(peak_of).max().unwrap_or(0) as u32 * GRANULE_BYTES
}
