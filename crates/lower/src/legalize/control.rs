//! Branches, and the edges of [loops](super::loops). A branch that a constant decides is written
//! out. Any other is legalised as a computation of its own, and what crosses its edges is a flat
//! tuple of core arrays.

use opentrn_hlo::*;

use super::expand::parts_of;
use super::graph::{Context, Graph};
use super::value::V;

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

pub fn shapes_of(values: &[V]) -> Vec<ArrayShape> {
    values.iter().map(|value| value.shape().clone()).collect()
}

/// Legalises a branch.
fn separate(context: &Context, id: ComputationId, arguments: &[ArrayShape]) -> ComputationId {
    let graph = Graph::new(context);
    let parameter = graph.push(Op::Parameter(0), packed(arguments), &[]);
    let results = graph.run(id, &unpack(parameter, arguments), None);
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
        .map(|(&id, argument)| separate(graph.context, id, &shapes_of(argument)))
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
