//! Makes a loop of steps that repeat, such as the layers of a model that is written out.
//!
//! Each round of the loop is a call of one function, so the later stages compile one layer and the
//! NEFF holds one. The engines meet between calls and nothing stays in SBUF, so this is done only
//! where rounds are long and much is saved.
//!
//! | File | Does |
//! |---|---|
//! | `find` | finds a run of steps that differ only in their buffers and offsets |
//! | `setup` | moves what the first round makes for all of them out of its way |
//! | `body` | writes one round, with windows for the buffers that change |
//! | `shifted` | reaches an array of which each round updates a part |
//! | `masks` | makes again in each round what follows from indices |

mod body;
mod find;
mod masks;
mod setup;
mod shifted;

use std::ops::Range;

use rustc_hash::FxHashMap;

use self::find::{Run, Survey};
use crate::legalize::size;
use crate::nest::{Axis, NestBufferId, Program, ProgramStep};

/// In instructions of the engines.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    /// The least size of a round.
    pub round: usize,
    /// The least that a loop must save.
    pub saved: usize,
}

impl Default for Thresholds {
    /// Such a round runs for about 0.2 ms, of which the meeting takes a few percent. The saving is
    /// about 0.2 s of compiling.
    fn default() -> Thresholds {
        Thresholds {
            round: 2000,
            saved: 50_000,
        }
    }
}

/// A step's loads, stores and first instruction.
const LEAST_STEP_SIZE: usize = 4;
/// Bounds the work in a program that has many different runs. A training step has two.
const MOST_ATTEMPTS: usize = 32;

/// About how many instructions a step takes.
fn size_of(step: &ProgramStep) -> usize {
    LEAST_STEP_SIZE
        + match step {
            ProgramStep::Nest(nest) => {
                let points = |all: usize, axis: &Axis| all.saturating_mul(axis.size);
                let points = nest.axes.iter().fold(1, points);
                match nest.product() {
                    Some((_, product)) => {
                        let operands = [&product.stationary, &product.moving];
                        size::of_product(points, operands.map(|it| nest.reach(&it.at)).iter().sum())
                    }
                    None => size::of_elements(points),
                }
            }
            ProgramStep::Gather(indexed) | ProgramStep::Scatter(indexed) => {
                size::of_elements(indexed.count * indexed.length)
            }
            ProgramStep::Kernel(call) => call.kernel.statements.len(),
            _ => 0,
        }
}

/// Numbers the steps so that two have the same number if they differ only in their buffers and
/// offsets.
fn kinds(steps: &[ProgramStep]) -> Vec<usize> {
    let mut known = FxHashMap::default();
    let kind = |step: &ProgramStep| {
        let mut step = step.clone();
        step.for_each_access_mut(|access| {
            access.buffer = NestBufferId::new(0);
            access.at.offset = 0;
        });
        let next = known.len();
        *known.entry(step.to_string()).or_insert(next)
    };
    steps.iter().map(kind).collect()
}

pub fn run(program: &mut Program, thresholds: Thresholds) {
    if program.steps.iter().map(size_of).sum::<usize>() <= thresholds.saved {
        return;
    }
    let mut survey = Survey::new(program, kinds(&program.steps));
    let mut pending = vec![Range {
        start: 0,
        end: program.steps.len(),
    }];
    let mut loops: Vec<(Run, Vec<ProgramStep>)> = Vec::new();
    for _ in 0..MOST_ATTEMPTS {
        let Some(within) = pending.pop() else { break };
        let Some(mut repetition) = survey.repetition(within.clone()) else {
            continue;
        };
        if let Some(order) = setup::first(program, within.start, &repetition) {
            survey.reorder(program, repetition.steps.start - order.len(), &order);
            repetition = survey.repetition(within.clone()).unwrap_or(repetition);
        }
        let runs = survey.run(&repetition, thresholds).into_iter();
        let mut runs = runs.flat_map(Run::and_shorter);
        let rolled = runs.find_map(|run| Some((run, body::rolled(program, &survey, run)?)));
        let taken = rolled
            .as_ref()
            .map_or(repetition.steps, |(run, _)| run.steps());
        pending.extend([within.start..taken.start, taken.end..within.end]);
        loops.extend(rolled);
    }
    loops.sort_by_key(|(run, _)| std::cmp::Reverse(run.start));
    for (run, steps) in loops {
        program.steps.splice(run.steps(), steps);
    }
}
