//! Constant folding and algebraic simplification. Floats are never reassociated: expansions rely on
//! each rounding.

use opentrn_hlo::eval::{self, Evaluator};
use opentrn_hlo::*;

use super::facts::Facts;
use super::graph::Graph;
use super::value::V;

/// The largest array that folding reads or makes. A folded array is stored in the NEFF and loaded
/// by DMA, so only small ones gain. The size is not measured.
const FOLDED_ELEMENTS: usize = 1024;

pub fn simplify<'a>(
    graph: &'a Graph<'a>,
    op: &Op,
    shape: &ArrayShape,
    x: &[V<'a>],
    facts: Facts,
) -> Option<V<'a>> {
    match op {
        Op::Constant(_) if shape.rank() == 0 => None,
        Op::Broadcast { dimensions } if dimensions.is_empty() && shape.rank() > 0 => None,
        _ if shape.count() == 0 => Some(graph.splat(shape, 0)),
        Op::Constant(literal) => literal
            .splat()
            .map(|value| graph.splat(shape, value.bits_at(0))),
        _ if !shape.element.is_float() && facts.least == facts.greatest => {
            Some(graph.splat(shape, facts.least as u64))
        }
        Op::Iota { .. } => None,
        _ => fold(graph, op, shape, x)
            .or_else(|| movement(op, shape, x))
            .or_else(|| arithmetic(op, shape, x)),
    }
}

fn is_constant(x: V) -> bool {
    match x.op() {
        Op::Constant(_) | Op::Iota { .. } => true,
        Op::Broadcast { .. } | Op::Tuple => x.operands().into_iter().all(is_constant),
        _ => false,
    }
}

fn evaluate(graph: &Graph, op: &Op, shape: &ArrayShape, operands: Vec<Literal>) -> Option<Literal> {
    let instruction = graph
        .context
        .instruction()
        .derive(op.clone(), shape.clone(), Vec::new());
    let computations = graph.context.computations.borrow();
    Evaluator::new(&computations)
        .instruction(
            &Computation::default(),
            &instruction,
            operands,
            &mut |_, _, _| {},
        )
        .ok()?
        .pop()
}

fn literal(x: V) -> Option<Literal> {
    let operands = x
        .operands()
        .into_iter()
        .map(literal)
        .collect::<Option<Vec<_>>>()?;
    let joined = |at| {
        operands
            .iter()
            .rfold(0, |bits, part| bits << 32 | part.bits_at(at))
    };
    match x.op() {
        Op::Tuple => Some(Literal::from_bits(
            x.shape().clone(),
            (0..x.count()).map(joined),
        )),
        op => evaluate(x.graph, op, x.shape(), operands),
    }
}

pub fn fold<'a>(graph: &'a Graph<'a>, op: &Op, shape: &ArrayShape, x: &[V<'a>]) -> Option<V<'a>> {
    // A product's sum depends on the host's vector instructions, and the output must not.
    if !x.iter().all(|&x| is_constant(x)) || matches!(op, Op::Dot(_) | Op::Convolution(_)) {
        return None;
    }
    if let Some(bits) = x.iter().map(|x| x.splat()).collect::<Option<Vec<_>>>() {
        let from = x[x.len() - 1].element();
        if op.is_elementwise() || (*op == Op::BitcastConvert && from.bits() == shape.element.bits())
        {
            return Some(graph.splat(
                shape,
                eval::scalar::apply(
                    op,
                    from,
                    shape.element,
                    [0, 1, 2].map(|n| bits[n % bits.len()]),
                ),
            ));
        }
        if moves(op) && bits.iter().all(|&other| other == bits[0]) {
            return Some(graph.splat(shape, bits[0]));
        }
    }
    let small = shape.count() <= FOLDED_ELEMENTS && x.iter().all(|x| x.count() <= FOLDED_ELEMENTS);
    if !small || matches!(op, Op::Broadcast { .. }) {
        return None;
    }
    evaluate(
        graph,
        op,
        shape,
        x.iter().map(|&x| literal(x)).collect::<Option<_>>()?,
    )
    .map(|literal| graph.constant(literal))
}

/// Whether each element of the result is an element of an operand, chosen by position alone.
pub fn moves(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        Broadcast { .. }
            | Reshape
            | Transpose { .. }
            | Reverse { .. }
            | Slice(_)
            | Pad(_)
            | Concatenate { .. }
    )
}

fn movement<'a>(op: &Op, shape: &ArrayShape, operands: &[V<'a>]) -> Option<V<'a>> {
    let x = operands[0];
    let dims = &shape.dims[..];
    let long = |list: &[usize]| {
        list.iter()
            .copied()
            .filter(|&dim| x.dims()[dim] != 1)
            .collect::<Vec<_>>()
    };
    Some(match (op, x.op()) {
        (Op::Reshape | Op::Slice(_), _) if dims == x.dims() => x,
        (Op::Reshape, Op::Reshape) => x.operand(0).reshape(dims),
        (Op::Broadcast { dimensions }, _)
            if dimensions.is_sorted() && shape.count() == x.count() =>
        {
            x.reshape(dims)
        }
        (Op::Broadcast { dimensions }, _) if x.dims().contains(&1) => {
            let kept = long(&other_dims(x.rank(), &[]));
            x.reshape(&pick(x.dims(), &kept))
                .broadcast(dims, &pick(dimensions, &kept))
        }
        (Op::Broadcast { dimensions }, Op::Broadcast { dimensions: inner }) => {
            x.operand(0).broadcast(dims, &pick(dimensions, inner))
        }
        (Op::Transpose { permutation }, _) if long(permutation).is_sorted() => x.reshape(dims),
        (Op::Transpose { permutation }, Op::Transpose { permutation: inner }) => {
            x.operand(0).transpose(&pick(inner, permutation))
        }
        (Op::Reverse { dimensions }, _) if long(dimensions).is_empty() => x,
        (Op::Reverse { .. }, inner) if inner == op => x.operand(0),
        (Op::Slice(outer), Op::Slice(inner)) => {
            let composed = |((outer, inner), &size): ((&SliceDim, &SliceDim), &usize)| {
                let start = inner.start + outer.start * inner.stride;
                let stride = if size > 1 {
                    outer.stride * inner.stride
                } else {
                    1
                };
                SliceDim {
                    start,
                    limit: start + (size - 1) * stride + 1,
                    stride,
                }
            };
            x.operand(0)
                .slices(outer.iter().zip(inner).zip(dims).map(composed).collect())
        }
        (Op::Slice(slices), Op::Concatenate { dimension }) => {
            return slice_of_parts(x, *dimension, slices);
        }
        (Op::Pad(_), _) if x.count() == 0 => operands[1].broadcast(dims, &[]),
        (Op::Pad(padding), _)
            if dims == x.dims() && padding.iter().all(|pad| pad.low == 0 && pad.high == 0) =>
        {
            x
        }
        (Op::Concatenate { .. }, _) if operands.len() == 1 => x,
        (Op::Concatenate { dimension }, Op::Unary(_) | Op::Slice(_))
            if operands.len() == 2
                && shape.count() > 0
                && operands[0].dims() == operands[1].dims() =>
        {
            return super::halves::exchanged(operands, *dimension);
        }
        (Op::Concatenate { dimension }, _) if operands.iter().any(|part| part.count() == 0) => {
            x.graph.concatenate(
                &operands
                    .iter()
                    .copied()
                    .filter(|part| part.count() > 0)
                    .collect::<Vec<_>>(),
                *dimension,
            )
        }
        _ => return None,
    })
}

/// A slice of a concatenation that lies in one part, or that is a run of whole parts, needs only
/// those.
fn slice_of_parts<'a>(whole: V<'a>, dim: usize, slices: &[SliceDim]) -> Option<V<'a>> {
    let starts = whole.node.part_starts.get_or_init(|| {
        let start =
            |end: &mut usize, part: V| Some(std::mem::replace(end, *end + part.dims()[dim]));
        whole.operands().into_iter().scan(0, start).collect()
    });
    let wanted = slices[dim];
    let mut slices = slices.to_vec();
    let parts = starts.partition_point(|&start| start <= wanted.start) - 1
        ..starts.partition_point(|&start| start < wanted.limit);
    let start = starts[parts.start];
    let end = starts.get(parts.end).copied().unwrap_or(whole.dims()[dim]);
    let whole_parts = (wanted.start, wanted.limit, wanted.stride) == (start, end, 1)
        && parts.len() < starts.len();
    slices[dim] = SliceDim {
        start: wanted.start - start,
        limit: wanted.limit - start,
        ..wanted
    };
    match parts.len() {
        1 => Some(whole.operand(parts.start).slices(slices)),
        _ if whole_parts => Some(
            whole
                .graph
                .concatenate(&Vec::from_iter(parts.map(|n| whole.operand(n))), dim)
                .slices(slices),
        ),
        _ => None,
    }
}

/// Whether `to` holds every value of `x`.
fn holds(to: ElementType, x: V) -> bool {
    match (x.element(), to) {
        // Only a conversion takes fp8 in that form.
        (from, _) if from.is_small_float() => false,
        (from, ElementType::F32) if from.is_float() => true,
        (from, _) if from.is_float() => false,
        _ if to.is_float() => x.facts().bits() <= to.mantissa_bits() + 1 && !to.is_small_float(),
        _ => x.facts().fits(to),
    }
}

fn arithmetic<'a>(op: &Op, shape: &ArrayShape, operands: &[V<'a>]) -> Option<V<'a>> {
    let x = operands[0];
    let element = shape.element;
    Some(match (op, x.op(), operands) {
        (Op::Convert | Op::BitcastConvert, ..) if x.element() == element => x,
        (Op::Convert, Op::Convert, _)
            if holds(x.element(), x.operand(0))
                && (element.is_float() || !x.element().is_float()) =>
        {
            x.operand(0).convert(element)
        }
        (Op::BitcastConvert, Op::BitcastConvert, _)
            if x.operand(0).dims() == x.dims() && x.dims() == shape.dims =>
        {
            x.operand(0).bitcast(element)
        }
        (Op::Unary(UnaryOp::Negate | UnaryOp::Not), inner, _) if inner == op => x.operand(0),
        (Op::Unary(UnaryOp::Abs), inner, _)
            if inner == op || (!element.is_float() && x.facts().least >= 0) =>
        {
            x
        }
        (Op::Select, _, &[_, yes, no]) if yes == no => yes,
        (Op::Select, _, &[_, yes, no]) if x.splat().is_some() => {
            [no, yes][usize::from(x.splat() != Some(0))]
        }
        (Op::Select, Op::Unary(UnaryOp::Not), &[_, yes, no]) => yes.replace(x.operand(0), no),
        (Op::Select, _, &[_, yes, no]) if x.dims() != shape.dims => {
            no.replace(x.broadcast(&shape.dims, &[]), yes)
        }
        (
            &Op::Compare {
                direction,
                total_order,
            },
            _,
            &[_, y],
        ) if x.splat().is_some() => x.graph.emit(
            Op::Compare {
                direction: direction.mirrored(),
                total_order,
            },
            shape.clone(),
            &[y, x],
        ),
        (&Op::Compare { direction, .. }, _, &[_, y]) if x == y && !x.element().is_float() => {
            x.graph.splat(
                shape,
                direction.holds(Some(std::cmp::Ordering::Equal)).into(),
            )
        }
        (Op::Binary(BinaryOp::Divide), _, &[_, y])
            if matches!(element, ElementType::Bf16 | ElementType::F16)
                && x.float() == Some(1.0) =>
        {
            return logistic_argument(y).map(|x| x.unary(UnaryOp::Logistic));
        }
        (&Op::Binary(op), _, &[_, y]) if op.commutes() && x.splat().is_some() => y.binary(op, x),
        (&Op::Binary(op), _, &[_, y]) if element.is_float() => {
            return float_binary(op, x, y.float()?);
        }
        (&Op::Binary(op), _, &[_, y]) => return integer_binary(op, x, y),
        _ => return None,
    })
}

/// The `x` of `exp(-x) + 1`, whose reciprocal is how JAX spells the logistic function. In 16 bits,
/// the table is nearer the truth than those four roundings.
fn logistic_argument(divisor: V) -> Option<V> {
    let is_sum =
        *divisor.op() == Op::Binary(BinaryOp::Add) && divisor.operand(1).float() == Some(1.0);
    [UnaryOp::Exp, UnaryOp::Negate]
        .into_iter()
        .try_fold(is_sum.then(|| divisor.operand(0))?, |x, op| {
            (*x.op() == Op::Unary(op)).then(|| x.operand(0))
        })
}

/// As in XLA, `x + 0` is `x` even for -0, and a division by a constant becomes a product.
fn float_binary(op: BinaryOp, x: V, y: f64) -> Option<V> {
    use BinaryOp::*;
    match (op, y) {
        (Add | Subtract, 0.0)
        | (Multiply | Divide, 1.0)
        | (Maximum, f64::NEG_INFINITY)
        | (Minimum, f64::INFINITY) => Some(x),
        (Divide, _) if x.element() == ElementType::F32 && (y.recip() as f32).is_normal() => {
            Some(x * y.recip())
        }
        _ => None,
    }
}

fn integer_binary<'a>(op: BinaryOp, x: V<'a>, y: V<'a>) -> Option<V<'a>> {
    use BinaryOp::*;
    let a = x.facts();
    let b = y.facts();
    match (op, y.splat()) {
        (
            Add | Subtract | Or | Xor | ShiftLeft | ShiftRightLogical | ShiftRightArithmetic,
            Some(0),
        ) => Some(x),
        (Multiply | Divide, Some(1)) => Some(x),
        (And, Some(mask)) if a.ones & !mask == 0 => Some(x),
        (Or, Some(mask)) if a.ones & !mask == 0 => Some(y),
        (And | Or | Maximum | Minimum, _) if x == y => Some(x),
        (Subtract | Xor, _) if x == y => Some(x.fill(0)),
        (Maximum | Minimum, _) if a.least >= b.greatest => Some(if op == Maximum { x } else { y }),
        (Maximum | Minimum, _) if a.greatest <= b.least => Some(if op == Maximum { y } else { x }),
        _ => None,
    }
}
