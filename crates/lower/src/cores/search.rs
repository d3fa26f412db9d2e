//! Finds the choices that cost least together.
//!
//! The cost is a sum over steps, and over pairs of a step that writes a buffer and one that reads
//! it. Sequential tree-reweighted message passing (Kolmogorov, 2006) minimises such a sum in time
//! that is linear in the pairs. It is exact for chains and trees of steps, and close elsewhere.

use std::borrow::Cow;
use std::hash::BuildHasher;

use index_vec::index_vec;
use opentrn_backend::ir::Chip;
use rustc_hash::FxBuildHasher;

use super::halve::{Use, pieces};
use super::price::{Pricer, Time, overlapped};
use super::propose::{self, Cuts};
use super::{Choice, Split, is_paired};
use crate::nest::{Home, NestBufferId, PerBuffer, Program, ProgramStep};

/// A second core must save this much, and this share of the whole. Less is within the error of
/// the prices, and would still be slower to compile and to emulate.
const LEAST_GAIN: Time = 5000.0;
const LEAST_SHARE: f64 = 0.1;
/// A step that gains less is cut only to agree with a neighbour. It is about one instruction.
const LEAST_STEP_GAIN: Time = 100.0;
/// The rounds of a loop that does not know them. A guess, which weighs its steps against others.
const ROUNDS: f64 = 8.0;
/// A greater weight changes no choice, and would swamp `FORBIDDEN`.
const MOST_WEIGHT: f64 = 1e5;
/// A read is paired with so many of the last writes, which keeps the pairs linear in the steps.
const PAIRED_WRITES: usize = 4;
/// On the layers of a language model, the choices stay the same after the second.
const SWEEPS: usize = 4;
const FORBIDDEN: Time = 1e18;

/// A step under one choice.
struct Candidate {
    choice: Choice,
    time: Time,
    uses: Vec<Use>,
}

/// What two steps cost together, beyond their own times.
struct Pair {
    /// The earlier first.
    steps: [usize; 2],
    /// With a row for each candidate of the earlier.
    table: Vec<Time>,
    /// What each has told the other of the other's candidates.
    messages: [Vec<Time>; 2],
}

/// Where a step is among loops and branches.
#[derive(Clone, Copy)]
struct Place {
    /// How often it is taken to run.
    weight: f64,
    /// The step that holds the condition of the innermost construct around it.
    condition: Option<usize>,
}

pub fn best(program: &Program, chip: &'static Chip, seed: Option<u64>) -> Option<Vec<Choice>> {
    let pricer = Pricer::new(program, chip);
    let places = places(&program.steps);
    let is_forced = seed.is_some() || program.steps.iter().any(is_paired);
    let alone: Vec<Time> = program.steps.iter().map(|step| pricer.step(step)).collect();
    let total: Time = alone
        .iter()
        .zip(&places)
        .map(|(time, place)| time * place.weight)
        .sum();
    let needed = if is_forced {
        Time::MIN
    } else {
        LEAST_GAIN.max(LEAST_SHARE * total)
    };
    if total / 2.0 < needed {
        return None;
    }

    let mut cuts = Vec::new();
    let mut most_gain = 0.0;
    for (at, step) in program.steps.iter().enumerate() {
        let mut own = propose::own_cuts(step, &pricer.masked_axes(step));
        if seed.is_none() {
            let gain = best_gain(program, &pricer, step, &own, alone[at]);
            own.truncate(if gain < LEAST_STEP_GAIN {
                0
            } else {
                usize::MAX
            });
            most_gain += gain * places[at].weight;
        }
        cuts.push(own);
    }
    if most_gain < needed {
        return None;
    }
    propose::spread(program, &mut cuts);

    let mut search = Search::new(program, &pricer, &cuts, &places, seed);
    let (picks, time) = search.solve();
    let choices = search
        .candidates
        .iter()
        .zip(picks)
        .map(|(all, pick)| all[pick].choice);
    (total - time >= needed).then(|| choices.collect())
}

/// If nothing had to cross between the cores.
fn best_gain(
    program: &Program,
    pricer: &Pricer,
    step: &ProgramStep,
    cuts: &Cuts,
    alone: Time,
) -> Time {
    if alone < 2.0 * LEAST_STEP_GAIN {
        return 0.0;
    }
    let halved = cuts
        .iter()
        .map(|&cut| candidate(program, pricer, step, Split::Along(cut).into()).time);
    alone - halved.fold(alone, Time::min)
}

fn places(steps: &[ProgramStep]) -> Vec<Place> {
    // The position of each construct's condition, at the position of its first step.
    let mut conditions = vec![0; steps.len()];
    let mut open = Vec::new();
    for (at, step) in steps.iter().enumerate() {
        match step {
            ProgramStep::Loop => open.push(at),
            ProgramStep::While(_) | ProgramStep::Rounds(_) => {
                conditions[open.pop().expect("verified")] = at
            }
            _ => conditions[at] = at,
        }
    }
    let mut around = Vec::new();
    let mut current = Place {
        weight: 1.0,
        condition: None,
    };
    let place = |(at, step): (usize, &ProgramStep)| {
        let outside = current;
        match step {
            ProgramStep::Loop | ProgramStep::If(_) => {
                around.push(current);
                current.condition = Some(conditions[at]);
                let rounds = match (step, &steps[conditions[at]]) {
                    (ProgramStep::If(_), _) => 1.0,
                    (_, ProgramStep::Rounds(count)) => f64::from(*count),
                    _ => ROUNDS,
                };
                current.weight = MOST_WEIGHT.min(current.weight * rounds);
            }
            ProgramStep::While(_) | ProgramStep::Rounds(_) => {
                let condition = around.last().and_then(|place| place.condition);
                return Place {
                    condition,
                    ..current
                };
            }
            ProgramStep::End => current = around.pop().expect("verified"),
            _ => {}
        }
        outside
    };
    steps.iter().enumerate().map(place).collect()
}

fn candidate(program: &Program, pricer: &Pricer, step: &ProgramStep, choice: Choice) -> Candidate {
    let part = program.buffers.next_idx();
    let mut part_bytes = 0;
    let mut times = [0.0; 2];
    let mut uses = Vec::new();
    let declare = |bytes| {
        part_bytes = bytes;
        part
    };
    for piece in pieces(Cow::Borrowed(step), choice, declare) {
        let halves = piece.halves();
        for (time, half) in times.iter_mut().zip(&halves) {
            *time += half.as_ref().map_or(0.0, |half| pricer.step(half));
        }
        uses.extend(piece.uses(&halves));
    }
    let mut time = match choice.split {
        Split::Repeated => overlapped(&times),
        _ => times[0].max(times[1]),
    };
    let mut parts = uses
        .iter()
        .filter(|read| read.buffer == part && !read.writes);
    time += parts
        .next()
        .map_or(0.0, |read| pricer.crossing(read, part_bytes));
    uses.retain(|each| each.buffer != part);
    let along = if let Split::Along(cut) = choice.split {
        Some(cut)
    } else {
        None
    };
    time *= (choice.sum.or(along)).map_or(1.0, |cut| pricer.unevenness(step, cut));
    Candidate { choice, time, uses }
}

struct Search {
    candidates: Vec<Vec<Candidate>>,
    pairs: Vec<Pair>,
    /// For each step, the pairs in which it is the earlier, and those in which it is the later.
    sides: Vec<[Vec<usize>; 2]>,
}

impl Search {
    fn new(
        program: &Program,
        pricer: &Pricer,
        cuts: &[Cuts],
        places: &[Place],
        seed: Option<u64>,
    ) -> Search {
        let rounded = propose::rounded(program);
        let candidates = program.steps.iter().enumerate().map(|(at, step)| {
            let choices = propose::choices(step, &cuts[at], &rounded).into_iter();
            let priced = choices.enumerate().map(|(number, choice)| {
                let mut candidate = candidate(program, pricer, step, choice);
                candidate.time = match seed {
                    Some(seed) => drawn(seed, at, number, choice) * pricer.meeting(),
                    None => candidate.time * places[at].weight,
                };
                candidate
            });
            priced.collect()
        });
        let mut search = Search {
            candidates: candidates.collect(),
            pairs: Vec::new(),
            sides: vec![Default::default(); program.steps.len()],
        };
        for (buffer, writer, reader) in dependences(program, places) {
            let weight = places[writer].weight.min(places[reader].weight);
            let is_mask =
                pricer.is_from_indices(buffer) && program.buffers[buffer].home == Home::Temporary;
            let factor = weight
                * if is_mask && seed.is_none() {
                    100.0
                } else {
                    1.0
                };
            let bytes = program.buffers[buffer].bytes;
            let is_in_hbm = program.buffers[buffer].home != Home::Temporary
                || [writer, reader]
                    .iter()
                    .any(|&at| works_in_hbm(&program.steps[at]));
            let cost = |read: &Use| {
                if is_in_hbm {
                    pricer.meeting()
                } else {
                    pricer.crossing(read, bytes)
                }
            };
            search.pair(writer, reader, |writer, reader| {
                let crossing = uses_of(reader, buffer, false)
                    .find(|read| uses_of(writer, buffer, true).any(|write| write.crosses_to(read)));
                crossing.map_or(0.0, |read| factor * cost(read))
            });
        }
        // A core that works in a loop or a branch needs its condition.
        let is_alone = |candidate: &Candidate| candidate.choice == Split::Alone(0).into();
        for (at, place) in places.iter().enumerate() {
            if let Some(condition) = place.condition {
                search.pair(at, condition, |step, condition| {
                    if is_alone(condition) && !is_alone(step) {
                        FORBIDDEN
                    } else {
                        0.0
                    }
                });
            }
        }
        search
    }

    fn pair(&mut self, one: usize, other: usize, cost: impl Fn(&Candidate, &Candidate) -> Time) {
        let steps = [one.min(other), one.max(other)];
        let [rows, columns] = steps.map(|at| &self.candidates[at]);
        let cells = rows
            .iter()
            .flat_map(|row| columns.iter().map(move |column| (row, column)));
        let table: Vec<Time> = cells
            .map(|(a, b)| if one < other { cost(a, b) } else { cost(b, a) })
            .collect();
        if table.iter().any(|&cell| cell > 0.0) {
            self.sides[steps[0]][0].push(self.pairs.len());
            self.sides[steps[1]][1].push(self.pairs.len());
            let messages = [columns, rows].map(|told| vec![0.0; told.len()]);
            self.pairs.push(Pair {
                steps,
                table,
                messages,
            });
        }
    }

    /// A candidate for each step, and their cost.
    fn solve(&mut self) -> (Vec<usize>, Time) {
        let count = self.candidates.len();
        let mut best = (Vec::new(), Time::INFINITY);
        for _ in 0..SWEEPS {
            (0..count).rev().for_each(|at| self.tell(at, 1));
            let found = self.pick();
            if found.1 < best.1 {
                best = found;
            }
            (0..count).for_each(|at| self.tell(at, 0));
        }
        best
    }

    /// Renews a step's messages in the pairs in which it is on this side.
    fn tell(&mut self, at: usize, side: usize) {
        let mut beliefs: Vec<Time> = self.candidates[at].iter().map(|it| it.time).collect();
        for (own_side, pairs) in self.sides[at].iter().enumerate() {
            for &pair in pairs {
                let told = &self.pairs[pair].messages[1 - own_side];
                beliefs
                    .iter_mut()
                    .zip(told)
                    .for_each(|(belief, told)| *belief += told);
            }
        }
        let chains = self.sides[at][0].len().max(self.sides[at][1].len()) as f64;
        for &pair in &self.sides[at][side] {
            let pair = &mut self.pairs[pair];
            let least = |theirs| {
                let heard = beliefs.iter().zip(&pair.messages[1 - side]).enumerate();
                let totals = heard.map(|(ours, (belief, heard))| {
                    belief / chains - heard + pair.cell(side, ours, theirs)
                });
                totals.fold(Time::INFINITY, Time::min)
            };
            let message: Vec<Time> = (0..pair.messages[side].len()).map(least).collect();
            let floor = message.iter().copied().fold(Time::INFINITY, Time::min);
            pair.messages[side] = message.into_iter().map(|time| time - floor).collect();
        }
    }

    /// Takes the steps in order, each with what the earlier ones have picked and what the later
    /// ones have told.
    fn pick(&self) -> (Vec<usize>, Time) {
        let mut picks: Vec<usize> = Vec::with_capacity(self.candidates.len());
        let mut total = 0.0;
        for (candidates, sides) in self.candidates.iter().zip(&self.sides) {
            let [onwards, back] = sides
                .each_ref()
                .map(|side| side.iter().map(|&pair| &self.pairs[pair]));
            let known = |ours: usize| {
                let cells = back
                    .clone()
                    .map(|pair| pair.cell(1, ours, picks[pair.steps[0]]));
                candidates[ours].time + cells.sum::<Time>()
            };
            let expected = |ours| {
                known(ours)
                    + onwards
                        .clone()
                        .map(|pair| pair.messages[1][ours])
                        .sum::<Time>()
            };
            let all = (0..candidates.len()).map(|ours| (expected(ours), ours));
            let (_, pick) = all
                .min_by(|a, b| a.0.total_cmp(&b.0))
                .expect("each step has a choice");
            total += known(pick);
            picks.push(pick);
        }
        (picks, total)
    }
}

impl Pair {
    /// `ours` is a candidate of the step on this side.
    fn cell(&self, side: usize, ours: usize, theirs: usize) -> Time {
        let (row, column) = if side == 0 {
            (ours, theirs)
        } else {
            (theirs, ours)
        };
        self.table[row * self.messages[0].len() + column]
    }
}

/// Whether its buffers pass through HBM on one core too, so that crossing costs only a meeting.
fn works_in_hbm(step: &ProgramStep) -> bool {
    use ProgramStep::*;
    matches!(
        step,
        Exchange(_) | Message(_) | Kernel(_) | Operator(_) | Open(_) | Close(_) | Microscaled(_)
    )
}

fn uses_of(
    candidate: &Candidate,
    buffer: NestBufferId,
    writes: bool,
) -> impl Iterator<Item = &Use> {
    (candidate.uses.iter()).filter(move |each| each.buffer == buffer && each.writes == writes)
}

/// (buffer, a step that writes it, another that may read that).
fn dependences(program: &Program, places: &[Place]) -> Vec<(NestBufferId, usize, usize)> {
    let mut writers: PerBuffer<Vec<usize>> = index_vec![Vec::new(); program.buffers.len()];
    for (at, step) in program.steps.iter().enumerate() {
        step.for_each_access(|access, writes| writers[access.buffer].extend(writes.then_some(at)));
    }
    // How many of its writes have been paired.
    let mut paired: PerBuffer<usize> = index_vec![0; program.buffers.len()];
    let mut found = Vec::new();
    for (at, step) in program.steps.iter().enumerate() {
        step.for_each_access(|access, writes| {
            if writes {
                return;
            }
            let all = &writers[access.buffer];
            let before = all.partition_point(|&writer| writer < at);
            let unpaired = std::mem::replace(&mut paired[access.buffer], before);
            let recent = &all[unpaired.min(before.saturating_sub(PAIRED_WRITES))..before];
            let in_a_loop = |at: usize| places[at].weight > 1.0;
            let last_round = all
                .last()
                .filter(|&&last| last > at && in_a_loop(at) && in_a_loop(last));
            found.extend(
                recent
                    .iter()
                    .chain(last_round)
                    .map(|&writer| (access.buffer, writer, at)),
            );
        });
    }
    found.sort_unstable();
    found.dedup();
    found
}

/// A time at random, in meetings of the cores. Under an odd seed it is small, so that neighbours
/// mostly agree; under an even one it outweighs them.
fn drawn(seed: u64, step: usize, number: usize, choice: Choice) -> f64 {
    let fraction = (FxBuildHasher.hash_one((seed, step, number, seed)) % 1024) as f64 / 1024.0;
    let is_whole = choice.sum.is_none() && !matches!(choice.split, Split::Along(_));
    let handicap = if is_whole { 0.3 } else { 0.0 };
    (fraction + handicap) * if seed.is_multiple_of(2) { 50.0 } else { 2.0 }
}
