//! Finds steps that repeat, and where to cut them into rounds.

use std::cmp::Reverse;
use std::ops::Range;

use index_vec::index_vec;
use opentrn_backend::ir::MOST_CALLS;
use rustc_hash::FxHashMap;

use super::{Thresholds, size_of};
use crate::nest::{Home, PerBuffer, Program};
use crate::passes::flow::Flow;

/// A period is looked for between the steps of one kind. So many kinds are tried, the heaviest
/// first, and each may come so often in a period. A mixture of 64 experts has 128 equal matmuls in
/// a layer.
const KINDS_TRIED: usize = 4;
const MOST_IN_A_PERIOD: usize = 256;

/// Each of these steps is of the same kind as the one a period later, if that is among them.
pub struct Repetition {
    pub steps: Range<usize>,
    pub period: usize,
}

/// The steps that become a loop.
#[derive(Clone, Copy)]
pub struct Run {
    pub start: usize,
    /// Of each round.
    pub length: usize,
    pub rounds: usize,
}

impl Run {
    pub fn steps(self) -> Range<usize> {
        self.start..self.start + self.length * self.rounds
    }

    /// Itself, and then without its first round, its last, or both. Those meet the rest of the
    /// program, whose buffers may be unlike the others'.
    pub fn and_shorter(self) -> impl Iterator<Item = Run> {
        let without = move |(first, last): (usize, usize)| Run {
            start: self.start + first * self.length,
            rounds: self.rounds - first - last,
            ..self
        };
        let runs = [(0, 0), (1, 0), (0, 1), (1, 1)].into_iter().map(without);
        runs.filter(|run| run.rounds > 1)
    }

    pub fn round(self, round: usize) -> Range<usize> {
        let start = self.start + round * self.length;
        start..start + self.length
    }
}

/// What is known of a program's steps, in their present order.
pub struct Survey {
    kinds: Vec<usize>,
    /// Of all the steps before each position.
    sizes: Vec<usize>,
    /// From each buffer's first step to its last.
    pub lives: PerBuffer<Range<usize>>,
    /// The bytes of each temporary, and for each window more than any.
    weights: PerBuffer<i64>,
    flow: Flow,
}

impl Survey {
    pub fn new(program: &Program, kinds: Vec<usize>) -> Survey {
        let mut lives: PerBuffer<Range<usize>> = index_vec![0..0; program.buffers.len()];
        let mut sizes = vec![0];
        for (at, step) in program.steps.iter().enumerate() {
            sizes.push(sizes[at] + size_of(step));
            step.for_each_access(|access, _| {
                let life = &mut lives[access.buffer];
                *life = if life.end == 0 { at } else { life.start }..at + 1;
            });
        }
        let weights = program.buffers.iter().map(|buffer| match buffer.home {
            Home::Temporary => buffer.bytes as i64,
            Home::Window => 1 << 44,
            _ => 0,
        });
        Survey {
            kinds,
            sizes,
            lives,
            weights: weights.collect(),
            flow: Flow::of(&program.steps),
        }
    }

    /// Puts the steps at the positions of `order` in that order, from `start` on.
    pub fn reorder(&mut self, program: &mut Program, start: usize, order: &[usize]) {
        let places = start..start + order.len();
        let steps = Vec::from_iter(order.iter().map(|&at| program.steps[at].clone()));
        program.steps.splice(places.clone(), steps);
        let mut kinds = self.kinds.clone();
        kinds.splice(places, order.iter().map(|&at| self.kinds[at]));
        *self = Survey::new(program, kinds);
    }

    fn size(&self, steps: Range<usize>) -> usize {
        self.sizes[steps.end] - self.sizes[steps.start]
    }

    /// The one among these steps that would save most.
    pub fn repetition(&self, within: Range<usize>) -> Option<Repetition> {
        let mut by_kind: FxHashMap<usize, Vec<usize>> = FxHashMap::default();
        for at in within.clone() {
            by_kind.entry(self.kinds[at]).or_default().push(at);
        }
        let mut kinds = Vec::from_iter(by_kind.into_values().filter(|all| all.len() > 1));
        kinds.sort_by_key(|all| (Reverse(all.len() * self.size(all[0]..all[0] + 1)), all[0]));
        let mut best: Option<(usize, Repetition)> = None;
        for positions in kinds.iter().take(KINDS_TRIED) {
            // From the middle and from a quarter, since the middle of a training step is its turn.
            for from in [2, 4].map(|part| (positions.len() - 1) / part) {
                let first = positions[from];
                for &next in positions[from + 1..].iter().take(MOST_IN_A_PERIOD) {
                    let period = next - first;
                    let is_known = best.as_ref().is_some_and(|(_, best)| {
                        period.is_multiple_of(best.period)
                            && best.steps.contains(&first)
                            && best.steps.contains(&next)
                    });
                    if is_known {
                        continue;
                    }
                    let repeats = |&at: &usize| self.kinds[at] == self.kinds[at + period];
                    let start = first - (within.start..first).rev().take_while(repeats).count();
                    let end = first + (first..within.end - period).take_while(repeats).count();
                    let saved = self.size(start..end);
                    if end - start >= period && best.as_ref().is_none_or(|best| saved > best.0) {
                        let steps = start..end + period;
                        best = Some((saved, Repetition { steps, period }));
                    }
                }
            }
        }
        best.map(|(_, repetition)| repetition)
    }

    /// The bytes of short-lived temporaries that are alive before each step of a period.
    fn crossing(&self, period: Range<usize>) -> Vec<i64> {
        let mut changes = vec![0; period.len() + 1];
        let place = |at: usize| at.clamp(period.start, period.end) - period.start;
        for (life, weight) in self.lives.iter().zip(&self.weights) {
            if (2..=2 * period.len()).contains(&life.len()) {
                changes[place(life.start + 1)] += weight;
                changes[place(life.end)] -= weight;
            }
        }
        let running = |alive: &mut i64, change: &i64| {
            *alive += change;
            Some(*alive)
        };
        changes[..period.len()].iter().scan(0, running).collect()
    }

    /// Cuts where little passes from round to round, since that goes through HBM and cannot fuse.
    /// Of such places it takes the one that leaves the most rounds.
    pub fn run(&self, repetition: &Repetition, thresholds: Thresholds) -> Option<Run> {
        let &Repetition { ref steps, period } = repetition;
        let crossing = self.crossing(steps.start + period..steps.start + 2 * period);
        let shifts = (0..period).filter(|shift| self.flow.is_outermost(steps.start + shift));
        let shifts = shifts.filter(|shift| self.flow.is_outermost(steps.start + period + shift));
        let least = shifts.clone().map(|shift| crossing[shift]).min()?;
        let periods = |shift: usize| (steps.len() - shift) / period;
        let shift = (shifts.filter(|&shift| crossing[shift] <= 2 * least))
            .min_by_key(|&shift| (Reverse(periods(shift)), crossing[shift]))?;

        let size = self.size(steps.start..steps.start + period);
        let fewest = (thresholds.round.div_ceil(size))
            .max(periods(shift).div_ceil(MOST_CALLS as usize))
            .max(1);
        let saved = |each: usize| (periods(shift) / each).saturating_sub(1) * each * size;
        let each = (fewest..2 * fewest).max_by_key(|&each| saved(each))?;
        (saved(each) > thresholds.saved).then_some(Run {
            start: steps.start + shift,
            length: each * period,
            rounds: periods(shift) / each,
        })
    }
}
