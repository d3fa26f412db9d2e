//! Loops and branches. One that constants decide is written out, so that its contents fold and fuse
//! with their surroundings. Any other is legalised as a computation of its own, and what crosses
//! its edges is a flat tuple of core arrays.

use opentrn_hlo::*;

use super::expand::parts_of;
use super::graph::{Context, Graph};
use super::value::V;

/// A loop whose condition folds each time is unrolled, if it ends within both limits. Neither is
/// measured. This one covers a scan over the layers of most models, and ThreeFry's rounds.
const UNROLLED_ITERATIONS: usize = 64;
/// This one bounds the work that is thrown away when a loop proves too long.
const UNROLLED_INSTRUCTIONS: usize = 4000;

fn pack<'a>(graph: &'a Graph<'a>, values: &[V<'a>]) -> V<'a> {
    graph.tuple(
        &values
            .iter()
            .flat_map(|value| value.parts())
            .collect::<Vec<_>>(),
    )
}

fn unpack<'a>(tuple: V<'a>, shapes: &[ArrayShape]) -> Vec<V<'a>> {
    let mut indices = 0..;
    let mut next = |shape: ArrayShape| {
        tuple.graph.push(
            Op::GetTupleElement(indices.next().unwrap_or(0)),
            shape,
            &[tuple],
        )
    };
    let value = |shape: &ArrayShape| match parts_of(shape.element) {
        Some((part, count)) => tuple.graph.assemble(
            shape.element,
            &(0..count)
                .map(|_| next(shape.with_element(part)))
                .collect::<Vec<_>>(),
        ),
        None => next(shape.clone()),
    };
    shapes.iter().map(value).collect()
}

fn packed(shapes: &[ArrayShape]) -> Shape {
    let parts = |shape: &ArrayShape| {
        let (part, count) = parts_of(shape.element).unwrap_or((shape.element, 1));
        vec![shape.with_element(part).into(); count]
    };
    Shape::Tuple(shapes.iter().flat_map(parts).collect())
}

fn shapes_of(values: &[V]) -> Vec<ArrayShape> {
    values.iter().map(|value| value.shape().clone()).collect()
}

/// Legalises a computation of its own. A condition returns its one array bare.
fn separate(
    context: &Context,
    id: ComputationId,
    arguments: &[ArrayShape],
    is_condition: bool,
) -> ComputationId {
    let graph = Graph::new(context);
    let results = graph.run(
        id,
        &unpack(
            graph.push(Op::Parameter(0), packed(arguments), &[]),
            arguments,
        ),
        None,
    );
    let root = if is_condition {
        results[0]
    } else {
        pack(&graph, &results)
    }
    .id();
    graph.finish(&context.source[id].name, root)
}

/// The last state, and the number of rounds.
fn unroll<'a>(
    graph: &'a Graph<'a>,
    condition: ComputationId,
    body: ComputationId,
    initial: &[V<'a>],
) -> Option<(Vec<V<'a>>, usize)> {
    let mut state = initial.to_vec();
    let start = graph.len();
    for rounds in 0..=UNROLLED_ITERATIONS {
        if graph.run(condition, &state, None)[0].splat()? == 0 {
            return Some((state, rounds));
        }
        if graph.len() - start > UNROLLED_INSTRUCTIONS {
            break;
        }
        state = graph.run(body, &state, None);
    }
    None
}

/// An effect stays in a graph even if unrolling then fails, so the rounds are first counted in a
/// graph of their own.
fn unroll_with_effects<'a>(
    graph: &'a Graph<'a>,
    condition: ComputationId,
    body: ComputationId,
    initial: &[V<'a>],
) -> Option<Vec<V<'a>>> {
    let trial = Graph::new(graph.context);
    let shapes = shapes_of(initial);
    let unknown = unpack(trial.push(Op::Parameter(0), packed(&shapes), &[]), &shapes);
    let known = initial
        .iter()
        .zip(unknown)
        .map(|(x, other)| x.splat().map_or(other, |bits| trial.splat(x.shape(), bits)));
    let (_, rounds) = unroll(&trial, condition, body, &Vec::from_iter(known))?;
    let mut state = initial.to_vec();
    graph.run(condition, &state, None);
    for _ in 0..rounds {
        state = graph.run(body, &state, None);
        graph.run(condition, &state, None);
    }
    Some(state)
}

pub fn repeat<'a>(
    graph: &'a Graph<'a>,
    condition: ComputationId,
    body: ComputationId,
    initial: &[V<'a>],
) -> Vec<V<'a>> {
    let context = graph.context;
    let shapes = shapes_of(initial);
    // Trying a loop only once keeps nested loops from taking exponential time.
    let is_long = context.long_loops.borrow().contains(&body);
    let unrolled = match context.instruction().has_effect {
        _ if is_long => None,
        true => unroll_with_effects(graph, condition, body, initial),
        false => unroll(graph, condition, body, initial).map(|(state, _)| state),
    };
    if let Some(state) = unrolled {
        return state;
    }
    context.long_loops.borrow_mut().insert(body);
    let op = Op::While {
        condition: separate(context, condition, &shapes, true),
        body: separate(context, body, &shapes, false),
    };
    unpack(
        graph.push(op, packed(&shapes), &[pack(graph, initial)]),
        &shapes,
    )
}

/// `operands` is the selector, then each branch's argument.
pub fn branch<'a>(
    graph: &'a Graph<'a>,
    branches: &[ComputationId],
    operands: &[&[V<'a>]],
    shapes: &[ArrayShape],
) -> Vec<V<'a>> {
    let selector = operands[0][0];
    let arguments = &operands[1..];
    if let Some(bits) = selector.splat().or((branches.len() == 1).then_some(0)) {
        let chosen = eval::chosen_branch(
            &Literal::from_bits(selector.shape().clone(), [bits]),
            branches.len(),
        );
        return graph.run(branches[chosen], arguments[chosen], None);
    }
    let branches = branches
        .iter()
        .zip(arguments)
        .map(|(&id, argument)| separate(graph.context, id, &shapes_of(argument), false))
        .collect();
    let operands: Vec<_> = [selector]
        .into_iter()
        .chain(arguments.iter().map(|argument| pack(graph, argument)))
        .collect();
    unpack(
        graph.push(Op::Conditional { branches }, packed(shapes), &operands),
        shapes,
    )
}

/// A conditional that the source does not have. `build` is given a branch's number, its graph and
/// its view of `x`.
pub fn switch<'a>(
    selector: V<'a>,
    branches: usize,
    x: &[V<'a>],
    shapes: &[ArrayShape],
    build: impl for<'b> Fn(usize, &'b Graph<'b>, &[V<'b>]) -> Vec<V<'b>>,
) -> Vec<V<'a>> {
    let graph = selector.graph;
    let given = shapes_of(x);
    let branch = |number| {
        let own = Graph::new(graph.context);
        let arguments = unpack(own.push(Op::Parameter(0), packed(&given), &[]), &given);
        let root = pack(&own, &build(number, &own, &arguments)).id();
        own.finish("branch", root)
    };
    let operands = [vec![selector], vec![pack(graph, x); branches]].concat();
    let op = Op::Conditional {
        branches: (0..branches).map(branch).collect(),
    };
    unpack(graph.push(op, packed(shapes), &operands), shapes)
}
