//! Orders the steps of each block by playing them against their prices.
//!
//! The steps keep their order, with two exceptions. A collective starts as soon as only a few light
//! steps stand before it. And a step that needs a collective which has not ended lets the next
//! steps that do not pass it. No step passes one with which it shares a buffer that either writes.

use std::collections::{BTreeSet, VecDeque};

use opentrn_backend::ir::{Chip, CollectiveKind};
use rustc_hash::FxHashMap;

use super::time_of;
use crate::cores::price::{Pricer, Time};
use crate::nest::{NestBufferId, Program, ProgramStep};

/// So many all-gathers may start before their turn. One hides behind the present work, and the next
/// keeps the links busy; more would only hold more gathered weights in HBM.
const MOST_EARLY_GATHERS: usize = 2;
/// So many steps may move up with a collective. They slice, convert and pack its operand.
const MOST_PULLED: usize = 8;
/// How far ahead work is sought while a collective runs. It is a few layers, and keeps results from
/// being made long before their use.
const MOST_STEPS_AHEAD: usize = 128;

pub fn run(program: &mut Program, chip: &'static Chip, cores: usize) {
    let pricer = Pricer::new(program, chip);
    let times = Vec::from_iter(program.steps.iter().map(|step| match step {
        ProgramStep::Exchange(exchange) => time_of(exchange, 1, chip),
        _ => pricer.step(step) / cores as Time,
    }));
    let mut order = Vec::with_capacity(times.len());
    for block in program
        .steps
        .chunk_by(|a, b| !a.is_control() && !b.is_control())
    {
        let first = order.len();
        let own = Player::new(block, &times[first..]).play();
        order.extend(own.into_iter().map(|at| first + at));
    }
    let mut steps = Vec::from_iter(program.steps.drain(..).map(Some));
    program.steps = order
        .into_iter()
        .filter_map(|at| steps[at].take())
        .collect();
}

/// Whether it does more than its accesses say, and so keeps its order with the others that do.
fn has_effects(step: &ProgramStep) -> bool {
    use ProgramStep::*;
    matches!(
        step,
        Exchange(_) | Message(_) | Kernel(_) | Operator(_) | Random(..)
    )
}

/// For each step, the earlier ones that it must follow.
fn predecessors(steps: &[ProgramStep]) -> Vec<Vec<usize>> {
    // For each buffer, its last writer and the readers since.
    let mut buffers: FxHashMap<NestBufferId, (Option<usize>, Vec<usize>)> = FxHashMap::default();
    let mut last_effect = None;
    let of_step = |(at, step): (usize, &ProgramStep)| {
        let mut before = Vec::new();
        step.for_each_access(|access, writes| {
            let (writer, readers) = buffers.entry(access.buffer).or_default();
            before.extend(*writer);
            if writes {
                before.append(readers);
                *writer = Some(at);
            } else {
                readers.push(at);
            }
        });
        if has_effects(step) {
            before.extend(last_effect.replace(at));
        }
        before.retain(|&earlier| earlier != at);
        before.sort_unstable();
        before.dedup();
        before
    };
    steps.iter().enumerate().map(of_step).collect()
}

struct Player<'a> {
    steps: &'a [ProgramStep],
    times: &'a [Time],
    predecessors: Vec<Vec<usize>>,
    /// When each step that has started ends.
    ends: Vec<Option<Time>>,
    left: BTreeSet<usize>,
    /// The collectives among those.
    exchanges: VecDeque<usize>,
    /// The all-gathers that have started.
    gathers: Vec<usize>,
    /// When the engines are free, and when the last collective ends.
    now: Time,
    links_free: Time,
    order: Vec<usize>,
}

impl<'a> Player<'a> {
    fn new(steps: &'a [ProgramStep], times: &'a [Time]) -> Player<'a> {
        let is_exchange = |&at: &usize| matches!(steps[at], ProgramStep::Exchange(_));
        Player {
            steps,
            times,
            predecessors: predecessors(steps),
            ends: vec![None; steps.len()],
            left: (0..steps.len()).collect(),
            exchanges: (0..steps.len()).filter(is_exchange).collect(),
            gathers: Vec::new(),
            now: 0.0,
            links_free: 0.0,
            order: Vec::new(),
        }
    }

    fn play(mut self) -> Vec<usize> {
        while let Some(&first) = self.left.first() {
            if let Some(steps) = self.next_collective(first) {
                steps.into_iter().for_each(|at| self.start(at));
                continue;
            }
            let near = self.left.range(..first + MOST_STEPS_AHEAD).copied();
            let mut others = near.filter(|&at| at == first || !has_effects(&self.steps[at]));
            let free = others.find(|&at| self.ready_at(at).is_some_and(|time| time <= self.now));
            self.start(free.unwrap_or(first));
        }
        self.order
    }

    /// `None` while a predecessor has not started.
    fn ready_at(&self, at: usize) -> Option<Time> {
        let mut ends = self.predecessors[at]
            .iter()
            .map(|&before| self.ends[before]);
        ends.try_fold(0.0, |latest: Time, end| Some(latest.max(end?)))
    }

    /// The next collective, after the steps that it still needs, if they may all start now.
    fn next_collective(&self, first: usize) -> Option<BTreeSet<usize>> {
        let next = *self.exchanges.front()?;
        let early = self
            .gathers
            .iter()
            .rev()
            .take_while(|&&gather| gather > first)
            .count();
        if self.is_gather(next) && early >= MOST_EARLY_GATHERS {
            return None;
        }
        let mut pulled = BTreeSet::from([next]);
        let mut pending = vec![next];
        while let Some(at) = pending.pop() {
            for &before in &self.predecessors[at] {
                let step = &self.steps[before];
                let is_heavy = has_effects(step)
                    || matches!(step, ProgramStep::Nest(nest) if nest.product().is_some());
                match self.ends[before] {
                    Some(end) if at == next || end <= self.now => {}
                    None if !is_heavy && pulled.len() <= MOST_PULLED => {
                        pending.extend(pulled.insert(before).then_some(before));
                    }
                    _ => return None,
                }
            }
        }
        Some(pulled)
    }

    fn is_gather(&self, at: usize) -> bool {
        matches!(&self.steps[at], ProgramStep::Exchange(it) if it.kind == CollectiveKind::AllGather)
    }

    fn start(&mut self, at: usize) {
        let begin = self
            .ready_at(at)
            .expect("its predecessors have started")
            .max(self.now);
        if self.exchanges.pop_front_if(|next| *next == at).is_some() {
            self.links_free = self.links_free.max(begin) + self.times[at];
            self.ends[at] = Some(self.links_free);
            self.gathers.extend(self.is_gather(at).then_some(at));
        } else {
            self.now = begin + self.times[at];
            self.ends[at] = Some(self.now);
        }
        self.left.remove(&at);
        self.order.push(at);
    }
}
