//! Orders the cores' accesses to shared buffers, with as few barriers as their order allows.
//!
//! Afterwards a barrier lies on every path between two accesses of different cores to one byte, if
//! either writes it. A barrier is put off until a step needs it, so that it serves all that came
//! before. One that the steps of a loop or a branch need for what came before it stands outside.
//!
//! Shared memory is never reused by the back end, so temporaries take each other's place here,
//! where a barrier already lies between them.

use std::collections::BTreeSet;
use std::ops::Range;

use index_vec::index_vec;
use opentrn_backend::ir::SharedId;
use rustc_hash::FxHashMap;

use super::footprint::{Touch, Trail, touches};
use super::sharing::CoreProgram;
use crate::nest::{Home, NestBufferId, PerBuffer, ProgramStep, SharedHome};

/// How far back a barrier may move, to stay out of a chain of steps that scheduling could fuse.
const MOST_STEPS_BACK: usize = 32;
/// It moves only to get past so many bytes of private values, since an earlier barrier serves fewer
/// steps. It is the size of the scores of a small head.
const LEAST_BYTES_AVOIDED: i64 = 1 << 20;

pub fn insert(cores: &mut [CoreProgram; 2]) {
    let ends = ends(&cores[0].steps);
    let lives = lives(cores, &ends);
    let private = private_bytes(&cores[0], &lives);
    let place = |cores: &[CoreProgram; 2]| Placer::new(cores, &ends, &private).run();
    let mut barriers = place(cores);
    if reuse_memory(cores, &lives, &barriers) {
        barriers = place(cores);
    }
    for core in cores {
        let steps = std::mem::take(&mut core.steps).into_iter().zip(&barriers);
        let with_barrier =
            |(step, &is_due): (_, &bool)| [is_due.then_some(ProgramStep::Barrier), step];
        core.steps = steps.flat_map(with_barrier).collect();
    }
}

/// At the position of each loop or branch, that of its end. The first core has them all.
fn ends(steps: &[Option<ProgramStep>]) -> Vec<Option<usize>> {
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
fn lives(cores: &[CoreProgram; 2], ends: &[Option<usize>]) -> PerBuffer<Option<Range<usize>>> {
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
fn private_bytes(core: &CoreProgram, lives: &PerBuffer<Option<Range<usize>>>) -> Vec<i64> {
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

/// Returns whether any two temporaries now have one slot.
fn reuse_memory(
    cores: &mut [CoreProgram; 2],
    lives: &PerBuffer<Option<Range<usize>>>,
    barriers: &[bool],
) -> bool {
    let buffers = &cores[0].program.buffers;
    let is_slot = |id: NestBufferId| matches!(buffers[id].home, Home::Shared(SharedHome::Slot(_)));
    let mut wanted: Vec<_> = (lives.iter_enumerated())
        .filter_map(|(id, life)| is_slot(id).then_some((life.clone()?, id)))
        .collect();
    wanted.sort_by_key(|(life, _)| life.start);
    let barriers: Vec<usize> = (0..barriers.len()).filter(|&at| barriers[at]).collect();
    // By the size's octave, the barrier from which a slot is free, and its number.
    let mut free: BTreeSet<(u32, usize, usize)> = BTreeSet::new();
    let mut sizes: Vec<usize> = Vec::new();
    let mut slots = Vec::new();
    for (life, id) in wanted {
        let bytes = buffers[id].bytes;
        let octave = bytes.max(1).ilog2();
        let found = free
            .range((octave, 0, 0)..(octave, life.start + 1, 0))
            .next()
            .copied();
        let slot = found
            .inspect(|key| _ = free.remove(key))
            .map_or(sizes.len(), |key| key.2);
        sizes.resize(sizes.len().max(slot + 1), 0);
        sizes[slot] = sizes[slot].max(bytes);
        if let Some(&next) = barriers.get(barriers.partition_point(|&at| at < life.end)) {
            free.insert((octave, next, slot));
        }
        slots.push((id, slot));
    }
    for core in cores {
        for &(id, slot) in &slots {
            let buffer = &mut core.program.buffers[id];
            buffer.home = Home::Shared(SharedHome::Slot(SharedId::new(core.first_slot + slot)));
            buffer.bytes = sizes[slot];
        }
    }
    sizes.len() < slots.len()
}

/// One core's access to shared memory.
struct SharedTouch {
    core: usize,
    home: SharedHome,
    touch: Touch,
}

struct Placer<'a> {
    controls: &'a [Option<ProgramStep>],
    ends: &'a [Option<usize>],
    private_bytes: &'a [i64],
    touches: Vec<Vec<SharedTouch>>,
    /// By the memory, the core, and whether it writes.
    trails: FxHashMap<(SharedHome, usize, bool), Trail>,
    /// Whether a barrier stands before each step.
    barriers: Vec<bool>,
    /// On every path to here, a barrier follows all the steps before this one.
    fenced: usize,
    /// The first step after the last loop's or branch's own.
    block: usize,
}

/// A loop or a branch that has not ended.
struct Construct {
    start: usize,
    /// What `fenced` is on the other path: the one that leaves the loop, or takes the other arm.
    fenced: usize,
    /// The first barrier of a loop that each round passes.
    barrier: Option<usize>,
}

impl<'a> Placer<'a> {
    fn new(
        cores: &'a [CoreProgram; 2],
        ends: &'a [Option<usize>],
        private_bytes: &'a [i64],
    ) -> Self {
        let buffers = &cores[0].program.buffers;
        let shared = |core: usize, at: usize| {
            let all = cores[core].steps[at].iter().flat_map(touches);
            all.filter_map(move |mut touch| {
                let Home::Shared(home) = buffers[touch.buffer].home else {
                    return None;
                };
                if !touch.writes {
                    touch.footprint = touch.footprint.loaded();
                }
                Some(SharedTouch { core, home, touch })
            })
        };
        Placer {
            controls: &cores[0].steps,
            ends,
            private_bytes,
            touches: (0..ends.len())
                .map(|at| shared(0, at).chain(shared(1, at)).collect())
                .collect(),
            trails: FxHashMap::default(),
            barriers: vec![false; ends.len()],
            fenced: 0,
            block: 0,
        }
    }

    fn run(mut self) -> Vec<bool> {
        let mut open: Vec<Construct> = Vec::new();
        let controls = self.controls;
        for (at, step) in controls.iter().enumerate() {
            let coming = match (step, open.last()) {
                (Some(ProgramStep::End), Some(it))
                    if controls[it.start] == Some(ProgramStep::Loop) =>
                {
                    it.start..it.barrier.unwrap_or(at)
                }
                _ => at..self.ends[at].unwrap_or(at) + 1,
            };
            if let Some(position) = self.order_before(at, coming) {
                open.last_mut()
                    .map(|construct| construct.barrier.get_or_insert(position));
            }
            for SharedTouch { core, home, touch } in &self.touches[at] {
                let trail = self.trails.entry((*home, *core, touch.writes)).or_default();
                trail.add(touch.footprint.clone(), at);
            }
            match (step, open.last_mut()) {
                (Some(ProgramStep::Loop | ProgramStep::If(_)), _) => open.push(Construct {
                    start: at,
                    fenced: self.fenced,
                    barrier: None,
                }),
                (Some(ProgramStep::While(_)), Some(construct)) => construct.fenced = self.fenced,
                (Some(ProgramStep::Else), Some(construct)) => {
                    std::mem::swap(&mut construct.fenced, &mut self.fenced);
                }
                (Some(ProgramStep::End), Some(construct)) => {
                    self.fenced = self.fenced.min(construct.fenced);
                    open.pop();
                }
                _ => continue,
            }
            self.block = at + 1;
        }
        self.barriers
    }

    /// Puts a barrier before `at` if the coming steps need one, and returns its position.
    fn order_before(&mut self, at: usize, coming: Range<usize>) -> Option<usize> {
        let conflicts = self.touches[coming].iter().flatten().flat_map(|it| {
            let kinds = [true].into_iter().chain(it.touch.writes.then_some(false));
            let trails =
                kinds.filter_map(|writes| self.trails.get(&(it.home, 1 - it.core, writes)));
            trails.filter_map(|trail| trail.last_overlap(&it.touch.footprint))
        });
        let last = conflicts.max().filter(|&last| last >= self.fenced)?;
        let earliest = (last + 1)
            .max(self.block)
            .max(at.saturating_sub(MOST_STEPS_BACK));
        let live = |position: usize| self.private_bytes[position];
        let position = (earliest..at).rev().fold(at, |best, position| {
            if live(position) + LEAST_BYTES_AVOIDED <= live(best) {
                position
            } else {
                best
            }
        });
        self.barriers[position] = true;
        self.fenced = position;
        Some(position)
    }
}
