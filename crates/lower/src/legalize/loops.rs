//! Loops. One that constants decide is written out if that keeps it small, so that its contents
//! fold and fuse with their surroundings. Any other gets a body of its own, which still knows what
//! it can of the state: constants and masks are made again inside it, and counters have their
//! ranges.
//!
//! Where the rounds can be counted, the loop that remains has a new counter as its last leaf, which
//! goes from 0 in steps of 1. The engines meet between rounds, so a small body is repeated in each.

use opentrn_hlo::ElementType::{Pred, S32};
use opentrn_hlo::*;

use super::control::{is_cheap, pack, packed, parameters, remade, shapes_of, unpack};
use super::facts::EXACT;
use super::graph::Graph;
use super::size::{self, OPERATION};
use super::value::V;
use crate::rounds;

/// A loop is written out up to this [size](size), which takes about 50 ms to compile.
const UNROLLED_SIZE: usize = 1000 * OPERATION;
/// Or up to so many times the size of its body. ThreeFry's five rounds are within it, and shift by
/// constants only when they are written out.
const UNROLLED_GROWTH: usize = 4;
/// A round takes in more of the source's up to this size, and up to so many. The engines' meeting
/// takes about as long as ten small operations.
const ROUND_SIZE: usize = 128 * OPERATION;
const MOST_REPEATS: usize = 16;

/// How a leaf of the source's state reaches the body.
#[derive(Clone, Copy, PartialEq)]
enum Leaf {
    Carried,
    Invariant,
    Remade,
    /// It follows from the round's number.
    Counter {
        first: u64,
        step: u64,
    },
}

struct Loop<'a, 'b> {
    graph: &'a Graph<'a>,
    condition: ComputationId,
    body: ComputationId,
    initial: &'b [V<'a>],
    leaves: Vec<Leaf>,
    rounds: Option<usize>,
}

/// What a round of the source comes to, as a body of its own.
#[derive(Clone, Copy)]
pub struct Measure {
    size: usize,
    has_control: bool,
}

pub fn repeat<'a>(
    graph: &'a Graph<'a>,
    condition: ComputationId,
    body: ComputationId,
    initial: &[V<'a>],
) -> Vec<V<'a>> {
    let whole = Loop::new(graph, condition, body, initial);
    if let Some(rounds @ ..=1) = whole.rounds {
        return whole.run(graph, initial.to_vec(), rounds);
    }
    // Trying a long loop only once keeps nested loops from taking exponential time.
    let known = graph.context.long_loops.borrow().get(&body).copied();
    if let Some(measure) = known {
        return whole.rolled(measure);
    }
    if let Some(state) = whole.unrolled(UNROLLED_SIZE) {
        return state;
    }
    let measure = whole.measure();
    let budget = UNROLLED_GROWTH * measure.size;
    let unrolled = (budget > UNROLLED_SIZE).then(|| whole.unrolled(budget));
    unrolled.flatten().unwrap_or_else(|| {
        graph.context.long_loops.borrow_mut().insert(body, measure);
        whole.rolled(measure)
    })
}

impl<'a, 'b> Loop<'a, 'b> {
    fn new(
        graph: &'a Graph<'a>,
        condition: ComputationId,
        body: ComputationId,
        initial: &'b [V<'a>],
    ) -> Self {
        let source = graph.context.source;
        let steps = rounds::steps(source, body);
        let number = |x: &V| {
            x.splat()
                .filter(|_| x.rank() == 0 && x.element().is_integer())
        };
        let first = Vec::from_iter(initial.iter().map(number));
        let rounds = rounds::counted(source, condition, &steps, &first)
            .filter(|counted| i128::from(counted.rounds) < EXACT)
            .map(|counted| counted.rounds as usize);
        let leaf = |leaf: usize| match (steps[leaf], first[leaf], rounds) {
            (Some(0), ..) if is_cheap(initial[leaf]) => Leaf::Remade,
            (Some(0), ..) => Leaf::Invariant,
            (Some(step), Some(first), Some(_)) => Leaf::Counter { first, step },
            _ => Leaf::Carried,
        };
        Loop {
            graph,
            condition,
            body,
            initial,
            leaves: (0..initial.len()).map(leaf).collect(),
            rounds,
        }
    }

    fn run<'c>(&self, graph: &'c Graph<'c>, state: Vec<V<'c>>, rounds: usize) -> Vec<V<'c>> {
        (0..rounds).fold(state, |state, _| graph.run(self.body, &state, None))
    }

    /// The last state, and the number of rounds, if the condition folds each time and the rounds
    /// together stay within the budget.
    fn unroll<'c>(
        &self,
        graph: &'c Graph<'c>,
        mut state: Vec<V<'c>>,
        budget: usize,
    ) -> Option<(Vec<V<'c>>, usize)> {
        let mut size = 0;
        for round in 0.. {
            let length = graph.len();
            if graph.run(self.condition, &state, None)[0].splat()? == 0 {
                return Some((state, round));
            }
            state = graph.run(self.body, &state, None);
            // Even a round that folds away takes time here.
            let last = graph.size_since(length).max(OPERATION);
            size += last;
            // The first round also makes what all share, so it says little of the others.
            let to_come = self.rounds.filter(|_| round > 0);
            let to_come = to_come.map_or(0, |rounds| rounds.saturating_sub(round + 1));
            if size + to_come * last > budget {
                break;
            }
        }
        None
    }

    /// An effect stays in a graph even if unrolling then fails, so the rounds of a loop that has
    /// one are first counted in a graph of their own.
    fn unrolled(&self, budget: usize) -> Option<Vec<V<'a>>> {
        let graph = self.graph;
        let mut state = self.initial.to_vec();
        if !graph.context.instruction().has_effect {
            return self.unroll(graph, state, budget).map(|(state, _)| state);
        }
        let trial = Graph::new(graph.context);
        let shapes = shapes_of(self.initial);
        let unknown = parameters(&trial, &shapes);
        let known = (self.initial.iter().zip(unknown))
            .map(|(x, other)| x.splat().map_or(other, |bits| trial.splat(x.shape(), bits)));
        let (_, rounds) = self.unroll(&trial, known.collect(), budget)?;
        graph.run(self.condition, &state, None);
        for _ in 0..rounds {
            state = graph.run(self.body, &state, None);
            graph.run(self.condition, &state, None);
        }
        Some(state)
    }

    fn measure(&self) -> Measure {
        let body = self.body(1);
        let computations = self.graph.context.computations.borrow();
        let body = &computations[body.index()];
        let is_control =
            |it: &Instruction| matches!(it.op, Op::While { .. } | Op::Conditional { .. });
        Measure {
            size: size::of_computation(body, &computations),
            has_control: body.instructions.iter().any(is_control),
        }
    }

    /// The leaves that cross the edges of the new loop, and then its counter if it has one.
    fn passed<'c>(&self, state: &[V<'c>], counter: Option<V<'c>>) -> Vec<V<'c>> {
        let leaves = state.iter().zip(&self.leaves);
        let passed = leaves.filter(|(_, leaf)| matches!(leaf, Leaf::Carried | Leaf::Invariant));
        passed.map(|(&x, _)| x).chain(counter).collect()
    }

    fn first_state(&self) -> Vec<V<'a>> {
        let zero = |_| self.graph.splat(&ArrayShape::scalar(S32), 0);
        self.passed(self.initial, self.rounds.map(zero))
    }

    /// The source's state inside a computation of the new loop, and the new counter.
    fn enter<'c>(&self, graph: &'c Graph<'c>, repeats: usize) -> (Vec<V<'c>>, Option<V<'c>>) {
        let shapes = shapes_of(&self.first_state());
        let mut passed = parameters(graph, &shapes);
        let counter = self.rounds.and_then(|rounds| {
            let last = (rounds / repeats) as i128 - 1;
            Some(passed.pop()?.bounded(0, last))
        });
        let mut passed = passed.into_iter();
        let mut next = || passed.next().expect("a value for each leaf that is passed");
        let value = |(&outer, &leaf): (&V, &Leaf)| match (leaf, counter) {
            (Leaf::Remade, _) => remade(outer, graph),
            (Leaf::Counter { first, step }, Some(counter)) => {
                counter.convert(outer.element()) * step.wrapping_mul(repeats as u64) + first
            }
            (Leaf::Invariant, _) => {
                let inner = next();
                inner.learn(outer.facts());
                inner
            }
            _ => next(),
        };
        let state = self.initial.iter().zip(&self.leaves).map(value).collect();
        (state, counter)
    }

    /// So many rounds of the source, as a computation.
    fn body(&self, repeats: usize) -> ComputationId {
        let graph = Graph::new(self.graph.context);
        let (state, counter) = self.enter(&graph, repeats);
        let state = self.run(&graph, state, repeats);
        // The counter's range holds only within a round, so nothing may fold this sum by it.
        let next = counter.map(|counter| {
            let operands = [counter, counter.fill(1)];
            graph.push(
                Op::Binary(BinaryOp::Add),
                counter.shape().clone(),
                &operands,
            )
        });
        let root = pack(&graph, &self.passed(&state, next)).id();
        graph.finish(&self.graph.context.source[self.body].name, root)
    }

    fn condition(&self, repeats: usize) -> ComputationId {
        let graph = Graph::new(self.graph.context);
        let (state, counter) = self.enter(&graph, repeats);
        let root = match counter.zip(self.rounds) {
            Some((counter, rounds)) => {
                let less = Op::Compare {
                    direction: Direction::Lt,
                    total_order: false,
                };
                let operands = [counter, counter.fill(rounds / repeats)];
                graph.push(less, ArrayShape::scalar(Pred), &operands).id()
            }
            None => graph.run(self.condition, &state, None)[0].id(),
        };
        graph.finish(&self.graph.context.source[self.condition].name, root)
    }

    /// How many rounds of the source to put in one. A divisor leaves none over.
    fn repeats(&self, measure: Measure) -> usize {
        let Some(rounds) = self.rounds.filter(|_| !measure.has_control) else {
            return 1;
        };
        let most = (ROUND_SIZE / measure.size).clamp(1, MOST_REPEATS.min(rounds / 2));
        let mut candidates = (most.div_ceil(2)..=most).rev();
        let divisor = candidates.find(|&repeats| rounds.is_multiple_of(repeats));
        divisor.unwrap_or(most)
    }

    fn rolled(&self, measure: Measure) -> Vec<V<'a>> {
        let graph = self.graph;
        let repeats = self.repeats(measure);
        let left_over = self.rounds.map_or(0, |rounds| rounds % repeats);
        let done = (self.rounds.unwrap_or(0) - left_over) as u64;
        let op = Op::While {
            condition: self.condition(repeats),
            body: self.body(repeats),
        };
        let first = self.first_state();
        let shapes = shapes_of(&first);
        let last = graph.push(op, packed(&shapes), &[pack(graph, &first)]);
        let mut passed = unpack(last, &shapes).into_iter();
        let value = |(&outer, &leaf): (&V<'a>, &Leaf)| match leaf {
            Leaf::Remade => outer,
            Leaf::Counter { first, step } => {
                outer.fill(first.wrapping_add(step.wrapping_mul(done)))
            }
            Leaf::Invariant => passed.next().map_or(outer, |_| outer),
            Leaf::Carried => passed.next().unwrap_or(outer),
        };
        let state = self.initial.iter().zip(&self.leaves).map(value).collect();
        self.run(graph, state, left_over)
    }
}
