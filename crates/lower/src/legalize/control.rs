//! Branches, and the edges of [loops](super::loops). A branch that a constant decides is written
//! out. Any other is legalised as a computation of its own, and what crosses its edges is a flat
//! tuple of core arrays.

use opentrn_hlo::*;

use super::expand::parts_of;
use super::graph::{Context, Graph};
use super::simplify::moves;
use super::value::V;

/// The most operations of a value that is made again inside a loop or branch. An additive causal
/// mask has 9.
const REMADE_OPERATIONS: usize = 16;

pub fn pack<'a>(graph: &'a Graph<'a>, values: &[V<'a>]) -> V<'a> {
    graph.tuple(
        &values
            .iter()
            .flat_map(|value| value.parts())
            .collect::<Vec<_>>(),
    )
}

pub fn unpack<'a>(tuple: V<'a>, shapes: &[ArrayShape]) -> Vec<V<'a>> {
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

pub fn packed(shapes: &[ArrayShape]) -> Shape {
    let parts = |shape: &ArrayShape| {
        let (part, count) = parts_of(shape.element).unwrap_or((shape.element, 1));
        vec![shape.with_element(part).into(); count]
    };
    Shape::Tuple(shapes.iter().flat_map(parts).collect())
}

/// The arrays that a loop's or a branch's own graph is given.
pub fn parameters<'a>(graph: &'a Graph<'a>, shapes: &[ArrayShape]) -> Vec<V<'a>> {
    unpack(graph.push(Op::Parameter(0), packed(shapes), &[]), shapes)
}

pub fn shapes_of(values: &[V]) -> Vec<ArrayShape> {
    values.iter().map(|value| value.shape().clone()).collect()
}

/// Whether a value is a few cheap operations on constants and indices.
pub fn is_cheap(x: V) -> bool {
    is_cheap_within(x, &mut 0)
}

/// Counts in `operations`.
fn is_cheap_within(x: V, operations: &mut usize) -> bool {
    *operations += 1;
    let is_simple = match x.op() {
        Op::Constant(_) => x.rank() == 0,
        Op::Iota { .. } | Op::Compare { .. } | Op::Select | Op::Convert | Op::Tuple => true,
        Op::Binary(op) => *op != BinaryOp::Divide,
        Op::Unary(op) => *op == UnaryOp::Not,
        op => moves(op),
    };
    let mut operands = x.operands().into_iter();
    is_simple
        && *operations <= REMADE_OPERATIONS
        && operands.all(|it| is_cheap_within(it, operations))
}

/// The same value in another graph.
pub fn remade<'b>(x: V, graph: &'b Graph<'b>) -> V<'b> {
    let operands = Vec::from_iter(x.operands().into_iter().map(|it| remade(it, graph)));
    match x.op() {
        Op::Tuple => graph.assemble(x.element(), &operands),
        op => graph.emit_core(op.clone(), x.shape().clone(), &operands),
    }
}

/// Legalises a branch, which still knows its constant arguments and the ranges of the others.
fn separate(context: &Context, id: ComputationId, arguments: &[V]) -> ComputationId {
    let graph = Graph::new(context);
    let shapes = shapes_of(arguments);
    let mut own = parameters(&graph, &shapes);
    for (own, &outer) in own.iter_mut().zip(arguments) {
        match outer.splat() {
            Some(_) => *own = remade(outer, &graph),
            None => own.learn(outer.facts()),
        }
    }
    let results = graph.run(id, &own, None);
    let root = pack(&graph, &results).id();
    graph.finish(&context.source[id].name, root)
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
        .map(|(&id, argument)| separate(graph.context, id, argument))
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
        let arguments = parameters(&own, &given);
        let root = pack(&own, &build(number, &own, &arguments)).id();
        own.finish("branch", root)
    };
    let operands = [vec![selector], vec![pack(graph, x); branches]].concat();
    let op = Op::Conditional {
        branches: (0..branches).map(branch).collect(),
    };
    unpack(graph.push(op, packed(shapes), &operands), shapes)
}

/// A loop that the source does not have. Each closure is given its own graph's view of the state.
pub fn repeat_while<'a>(
    state: &[V<'a>],
    goes_on: impl for<'b> Fn(&[V<'b>]) -> V<'b>,
    next: impl for<'b> Fn(&[V<'b>]) -> Vec<V<'b>>,
) -> Vec<V<'a>> {
    let graph = state[0].graph;
    let shapes = shapes_of(state);
    let [condition, body] = [(); 2].map(|()| Graph::new(graph.context));
    let test = goes_on(&parameters(&condition, &shapes)).id();
    let later = pack(&body, &next(&parameters(&body, &shapes))).id();
    let op = Op::While {
        condition: condition.finish("condition", test),
        body: body.finish("body", later),
    };
    let last = graph.push(op, packed(&shapes), &[pack(graph, state)]);
    unpack(last, &shapes)
}
