//! When each buffer lives, and which shared temporaries can take each other's memory.
//!
//! The back end never reuses shared memory. Here a temporary takes the slot of one that has died,
//! if a barrier already lies between them.

use std::collections::BTreeSet;
use std::ops::Range;

use index_vec::index_vec;
use opentrn_backend::ir::SharedId;

use super::sharing::CoreProgram;
use crate::nest::{Home, NestBufferId, PerBuffer, ProgramStep, SharedHome};

/// At the position of each loop or branch, that of its end. The first core has them all.
pub fn ends(steps: &[Option<ProgramStep>]) -> Vec<Option<usize>> {
    let mut ends = vec![None; steps.len()];
    let mut open = Vec::new();
    for (at, step) in steps.iter().enumerate() {
        match step {
            Some(ProgramStep::Loop | ProgramStep::If(_)) => open.push(at),
            Some(ProgramStep::End) => ends[open.pop().expect("verified")] = Some(at),
            _ => {}
        }
    }
    ends
}

/// The steps from each buffer's first access to its last, with all of each loop or branch that it
/// enters or leaves.
pub fn lives(cores: &[CoreProgram; 2], ends: &[Option<usize>]) -> PerBuffer<Option<Range<usize>>> {
    let mut lives: PerBuffer<Option<Range<usize>>> =
        index_vec![None; cores[0].program.buffers.len()];
    // For each step, the start of the innermost construct around it.
    let mut around: Vec<Option<usize>> = Vec::with_capacity(ends.len());
    let mut open: Vec<usize> = Vec::new();
    for at in 0..ends.len() {
        around.push(open.last().copied());
        open.extend(ends[at].map(|_| at));
        open.pop_if(|start| ends[*start] == Some(at));
        for step in cores.iter().filter_map(|core| core.steps[at].as_ref()) {
            step.for_each_access(|access, _| {
                lives[access.buffer].get_or_insert(at..at).end = at + 1
            });
        }
    }
    for life in lives.iter_mut().flatten() {
        let own = life.clone();
        for at in [own.start, own.end - 1] {
            for start in std::iter::successors(around[at], |&start| around[start]) {
                let end = ends[start].expect("it starts a construct") + 1;
                if start > own.start || end < own.end {
                    *life = life.start.min(start)..life.end.max(end);
                }
            }
        }
    }
    lives
}

/// The bytes of the private temporaries that are live before each step.
pub fn private_bytes(core: &CoreProgram, lives: &PerBuffer<Option<Range<usize>>>) -> Vec<i64> {
    let mut changes = vec![0; core.steps.len() + 1];
    for (buffer, life) in core.program.buffers.iter().zip(lives) {
        if let (Home::Temporary, Some(life)) = (&buffer.home, life) {
            changes[life.start + 1] += buffer.bytes as i64;
            changes[life.end] -= buffer.bytes as i64;
        }
    }
    let running = |live: &mut i64, change: i64| {
        *live += change;
        Some(*live)
    };
    changes.into_iter().scan(0, running).collect()
}

/// `barriers` are the steps before which one stands. Returns whether any two temporaries now have one slot.
pub fn reuse_memory(
    cores: &mut [CoreProgram; 2],
    lives: &PerBuffer<Option<Range<usize>>>,
    barriers: &[usize],
) -> bool {
    let buffers = &cores[0].program.buffers;
    let is_slot = |id: NestBufferId| matches!(buffers[id].home, Home::Shared(SharedHome::Slot(_)));
    let mut wanted: Vec<_> = (lives.iter_enumerated())
        .filter_map(|(id, life)| is_slot(id).then_some((life.clone()?, id)))
        .collect();
    wanted.sort_by_key(|(life, _)| life.start);
    // By its size, the barrier from which a slot is free, and its number. The size is exact, since a
    // scatter drops what passes its table's end.
    let mut free: BTreeSet<(usize, usize, usize)> = BTreeSet::new();
    let mut count = 0;
    let mut slots = Vec::new();
    for (life, id) in wanted {
        let bytes = buffers[id].bytes;
        let fitting = (bytes, 0, 0)..(bytes, life.start + 1, 0);
        let found = free.extract_if(fitting, |_| true).next();
        let slot = found.map_or(count, |(.., slot)| slot);
        count = count.max(slot + 1);
        if let Some(&next) = barriers.get(barriers.partition_point(|&at| at < life.end)) {
            free.insert((bytes, next, slot));
        }
        slots.push((id, slot));
    }
    for core in cores {
        for &(id, slot) in &slots {
            let slot = SharedId::new(core.first_slot + slot);
            core.program.buffers[id].home = Home::Shared(SharedHome::Slot(slot));
        }
    }
    count < slots.len()
}
