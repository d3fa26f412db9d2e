//! Decides which element-wise operations and movements are core, and who expands the others.
//!
//! An array of a type that the core lacks is held as parts of a type that it has. Whatever only
//! moves elements moves each part, and so keeps every bit.

use opentrn_hlo::*;

use super::graph::Graph;
use super::simplify::moves;
use super::value::V;
use super::{convert, float, integer};

/// The type of a part, and how many there are, for a type that the core lacks.
pub fn parts_of(element: ElementType) -> Option<(ElementType, usize)> {
    match element {
        ElementType::S64 | ElementType::U64 => Some((ElementType::U32, 2)),
        _ if element.is_small_float() || element.bits() == 4 => Some((ElementType::U8, 1)),
        _ => None,
    }
}

/// `None` if the operation is core.
pub fn expand<'a>(graph: &'a Graph<'a>, op: &Op, shape: &ArrayShape, x: &[V<'a>]) -> Option<V<'a>> {
    use ElementType::*;
    match op {
        Op::Iota { .. } if matches!(shape.element, S32 | U32 | F32) => None,
        Op::Iota { dimension } => Some(
            graph
                .iota(U32, &shape.dims, *dimension)
                .convert(shape.element),
        ),
        Op::Convert => convert::convert(x[0], shape.element),
        Op::BitcastConvert => convert::bitcast(x[0], shape),
        Op::Clamp => {
            let whole = |bound: V<'a>| {
                if bound.rank() == 0 {
                    bound.broadcast(&shape.dims, &[])
                } else {
                    bound
                }
            };
            Some(x[1].max(whole(x[0])).min(whole(x[2])))
        }
        _ if moves(op)
            || matches!(
                op,
                Op::Constant(_)
                    | Op::Select
                    | Op::Gather(_)
                    | Op::Scatter(_)
                    | Op::DynamicSlice
                    | Op::DynamicUpdateSlice
            ) =>
        {
            by_parts(graph, op, shape, x)
        }
        _ if !op.is_elementwise() => None,
        _ if x[0].element().is_float() => float::expand(op, shape, x),
        _ => integer::expand(op, x),
    }
}

/// Moves each part on its own.
fn by_parts<'a>(graph: &'a Graph<'a>, op: &Op, shape: &ArrayShape, x: &[V<'a>]) -> Option<V<'a>> {
    let (element, count) = parts_of(shape.element)?;
    let part = |n: usize| {
        let mut op = op.clone();
        let part_shape = shape.with_element(element);
        match &mut op {
            Op::Constant(whole) => {
                *whole = Literal::from_bits(
                    part_shape.clone(),
                    (0..shape.count()).map(|at| whole.bits_at(at) >> (32 * n)),
                )
            }
            Op::Scatter(scatter) => scatter.combiner = graph.context.reducer(None, element),
            _ => {}
        }
        let operands: Vec<_> = x
            .iter()
            .map(|&x| {
                if x.element() == shape.element {
                    x.operand(n)
                } else {
                    x
                }
            })
            .collect();
        graph.emit(op, part_shape, &operands)
    };
    let source = |x: &V<'a>| {
        x.float_source()
            .or_else(|| x.facts().is_exact().then(|| x.f32()))
    };
    let has_source = moves(op) && x.iter().any(|x| x.float_source().is_some());
    let sources = has_source
        .then(|| x.iter().map(source).collect::<Option<Vec<_>>>())
        .flatten();
    let source = sources
        .map(|sources| graph.emit(op.clone(), shape.with_element(ElementType::F32), &sources));
    Some(
        graph
            .assemble(shape.element, &(0..count).map(part).collect::<Vec<_>>())
            .with_float_source(source),
    )
}
