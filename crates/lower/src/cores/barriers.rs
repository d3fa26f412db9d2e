//! Orders the cores' accesses to shared buffers, with as few barriers as their order allows.
//!
//! Afterwards a barrier lies on every path between two accesses of different cores to one byte, if
//! either writes it. A barrier is put off until a step needs it, so that it serves all that came
//! before. One that the steps of a loop or a branch need for what came before it stands outside.
//!
//! The accesses through a window are ordered among themselves as those of any buffer. Towards the
//! memory under it, its `open` stands for them before, and its `close` after.
//!
//! A barrier does not wait for a collective until the other core needs its memory.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::footprint::{BufferTouch, Trail, touches};
use super::lives::{ends, lives, private_bytes, reuse_memory};
use super::sharing::CoreProgram;
use crate::nest::{Home, NestBufferId, ProgramStep, SharedHome};

/// How far back a barrier may move, to stay out of a chain of steps that scheduling could fuse.
const MOST_STEPS_BACK: usize = 32;
/// It moves only to get past so many bytes of private values, since an earlier barrier serves fewer
/// steps. It is the size of the scores of a small head.
const LEAST_BYTES_AVOIDED: i64 = 1 << 20;
/// Bounds the work for each step. It is two collectives in the most pieces.
const MOST_IN_FLIGHT: usize = 16;

pub fn insert(cores: &mut [CoreProgram; 2]) {
    let ends = ends(&cores[0].steps);
    let lives = lives(cores, &ends);
    let private = private_bytes(&cores[0], &lives);
    let place = |cores: &[CoreProgram; 2]| Placer::new(cores, &ends, &private).run();
    let mut placed = place(cores);
    if reuse_memory(cores, &lives, &placed.barriers) {
        placed = place(cores);
    }
    for (at, count) in placed.passed {
        if let Some(ProgramStep::Exchange(exchange)) = &mut cores[0].steps[at] {
            exchange.barriers_passed = count as u32;
        }
    }
    for core in cores {
        let mut barriers = placed.barriers.iter().peekable();
        let steps = std::mem::take(&mut core.steps).into_iter().enumerate();
        let with_barrier = |(at, step)| {
            [
                barriers.next_if_eq(&&at).map(|_| ProgramStep::Barrier),
                step,
            ]
        };
        core.steps = steps.flat_map(with_barrier).collect();
    }
}

#[derive(Default)]
struct Placed {
    /// The steps before which a barrier stands, in order.
    barriers: Vec<usize>,
    /// Each collective's position, and how many barriers need not wait for it.
    passed: Vec<(usize, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Memory {
    Shared(SharedHome),
    Window(NestBufferId),
}

/// One core's access to memory that the other may reach.
struct SharedTouch {
    core: usize,
    memory: Memory,
    touch: BufferTouch,
}

impl SharedTouch {
    fn conflicts_with(&self, other: &SharedTouch) -> bool {
        self.core != other.core
            && self.memory == other.memory
            && (self.touch.writes || other.touch.writes)
            && self.touch.footprint.overlaps(&other.touch.footprint)
    }
}

fn shared_touches(
    cores: &[CoreProgram; 2],
    core: usize,
    at: usize,
) -> impl Iterator<Item = SharedTouch> {
    let CoreProgram { program, steps, .. } = &cores[core];
    let opened = match &steps[at] {
        Some(ProgramStep::Open(opening) | ProgramStep::Close(opening)) => {
            Some(opening.window.buffer)
        }
        _ => None,
    };
    steps[at]
        .iter()
        .flat_map(touches)
        .filter_map(move |mut touch| {
            let memory = match program.buffers[touch.buffer].home {
                Home::Shared(home) => Memory::Shared(home),
                Home::Window if opened != Some(touch.buffer) => Memory::Window(touch.buffer),
                _ => return None,
            };
            if !touch.writes {
                touch.footprint = touch.footprint.loaded();
            }
            Some(SharedTouch {
                core,
                memory,
                touch,
            })
        })
}

struct Placer<'a> {
    /// The first core's, which has every loop, branch, window and collective.
    steps: &'a [Option<ProgramStep>],
    ends: &'a [Option<usize>],
    private_bytes: &'a [i64],
    touches: Vec<Vec<SharedTouch>>,
    /// By the memory, the core, and whether it writes.
    trails: FxHashMap<(Memory, usize, bool), Trail>,
    /// On every path to here, a barrier follows all the steps before this one, except those in
    /// flight.
    fenced: usize,
    /// The collectives of this block for which no barrier has waited.
    in_flight: Vec<usize>,
    /// The first step after the last loop's or branch's own.
    block: usize,
    placed: Placed,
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
        let of_step = |at| {
            (0..2)
                .flat_map(|core| shared_touches(cores, core, at))
                .collect()
        };
        Placer {
            steps: &cores[0].steps,
            ends,
            private_bytes,
            touches: (0..ends.len()).map(of_step).collect(),
            trails: FxHashMap::default(),
            fenced: 0,
            in_flight: Vec::new(),
            block: 0,
            placed: Placed::default(),
        }
    }

    fn run(mut self) -> Placed {
        let mut open: Vec<Construct> = Vec::new();
        let steps = self.steps;
        for (at, step) in steps.iter().enumerate() {
            if step.as_ref().is_some_and(ProgramStep::is_control) {
                self.land(self.in_flight.len());
            }
            let coming = match (step, open.last()) {
                (Some(ProgramStep::End), Some(it))
                    if steps[it.start] == Some(ProgramStep::Loop) =>
                {
                    it.start..it.barrier.unwrap_or(at)
                }
                _ => at..self.ends[at].unwrap_or(at) + 1,
            };
            if let (Some(position), Some(construct)) =
                (self.order_before(at, coming), open.last_mut())
            {
                construct.barrier.get_or_insert(position);
            }
            self.record(at);
            match (step, open.last_mut()) {
                (Some(ProgramStep::Loop | ProgramStep::If(_)), _) => open.push(Construct {
                    start: at,
                    fenced: self.fenced,
                    barrier: None,
                }),
                (Some(ProgramStep::While(_)), Some(construct)) => construct.fenced = self.fenced,
                // It is left only at its end.
                (Some(ProgramStep::Rounds(_)), Some(construct)) => construct.fenced = usize::MAX,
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
        for at in std::mem::take(&mut self.in_flight) {
            self.placed.passed.push((at, self.barriers_after(at)));
        }
        self.placed
    }

    fn record(&mut self, at: usize) {
        let (window, is_exchange) = match &self.steps[at] {
            Some(ProgramStep::Open(opening)) => (Some(opening), false),
            step => (None, matches!(step, Some(ProgramStep::Exchange(_)))),
        };
        let is_under =
            |buffer| window.is_some_and(|it| it.under().iter().any(|start| start.buffer == buffer));
        for SharedTouch {
            core,
            memory,
            touch,
        } in &self.touches[at]
        {
            if !is_under(touch.buffer) {
                let trail = self
                    .trails
                    .entry((*memory, *core, touch.writes))
                    .or_default();
                trail.add(touch.footprint.clone(), at);
            }
        }
        self.in_flight.extend(is_exchange.then_some(at));
        self.land(self.in_flight.len().saturating_sub(MOST_IN_FLIGHT));
    }

    fn barriers_after(&self, at: usize) -> usize {
        let barriers = &self.placed.barriers;
        barriers.len() - barriers.partition_point(|&position| position <= at)
    }

    /// Makes the last barrier wait for so many of the collectives in flight, or the next if none
    /// has come since.
    fn land(&mut self, count: usize) {
        for at in self.in_flight.drain(..count).collect::<Vec<_>>() {
            self.placed
                .passed
                .push((at, self.barriers_after(at).saturating_sub(1)));
        }
    }

    /// Puts a barrier before `at` if the coming steps need one, and returns its position.
    fn order_before(&mut self, at: usize, coming: Range<usize>) -> Option<usize> {
        let coming = coming.filter(|&at| !matches!(self.steps[at], Some(ProgramStep::Close(_))));
        let coming = coming.flat_map(|at| &self.touches[at]);
        let conflicts = coming.clone().flat_map(|it| {
            let kinds = [true].into_iter().chain(it.touch.writes.then_some(false));
            let trails =
                kinds.filter_map(|writes| self.trails.get(&(it.memory, 1 - it.core, writes)));
            trails.filter_map(|trail| trail.last_overlap(&it.touch.footprint))
        });
        let last = conflicts.max()?;
        let awaited = self.in_flight.iter().rposition(|&exchange| {
            let mut own = self.touches[exchange].iter();
            own.any(|own| coming.clone().any(|it| it.conflicts_with(own)))
        });
        if last < self.fenced && awaited.is_none() {
            return None;
        }
        let after = self
            .placed
            .barriers
            .last()
            .map_or(0, |previous| previous + 1);
        let earliest = (last + 1)
            .max(after)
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
        self.placed.barriers.push(position);
        self.fenced = position;
        self.land(awaited.map_or(0, |place| place + 1));
        Some(position)
    }
}
