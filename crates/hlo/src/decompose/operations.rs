//! What becomes of each instruction.

use super::number::Number;
use super::{
    Convention, Factorisation, Pass, as_interleaved, as_part, as_tuples, elementwise,
    factorisations, fft, interleaved, packed, separated, unpacked,
};
use crate::builder::{Builder, Value};
use crate::*;

/// The name under which an instruction says that `--auto-cast` must leave it alone.
const KEEPS_PRECISION: &str = "opentrn_keeps_precision";

impl Instruction {
    /// Whether it is a step of a transform or a factorisation, which bf16 would spoil.
    pub fn keeps_precision(&self) -> bool {
        self.frontend_attribute(KEEPS_PRECISION).is_some()
    }
}

impl Pass<'_> {
    /// A value that is no complex array is the real part of its `Number`, and a tuple holds its
    /// complex arrays [`packed`].
    pub(super) fn instruction<'a>(
        &mut self,
        builder: &'a Builder,
        computation: &Computation,
        instruction: &Instruction,
        x: &[Number<'a>],
    ) -> Result<Number<'a>> {
        let Instruction { op, shape, .. } = instruction;
        let operands = instruction.operands.iter();
        let shapes: Vec<_> = operands.map(|&id| &computation[id].shape).collect();
        if let Some(kind) = Factorisation::of(op) {
            builder.add_frontend_attribute(KEEPS_PRECISION, "true");
            return joined(builder, &kind.apply(x, &shapes, shape, self.widest)?, shape);
        }
        let is_complex = shape.has_complex() || shapes.iter().any(|shape| shape.has_complex());
        Ok(match op {
            Op::Tuple
            | Op::GetTupleElement(_)
            | Op::Copy
            | Op::OptimizationBarrier
            | Op::AddDependency
            | Op::AfterAll
            | Op::Call(_)
            | Op::Fusion(_)
            | Op::While { .. }
            | Op::Conditional { .. } => {
                let op = self.calling(op, Convention::Tuples)?;
                let operands = x.iter().map(|&x| packed(x)).collect::<Result<Vec<_>>>()?;
                unpacked(builder.add(op, &as_tuples(shape), &operands)?, shape)
            }
            _ if !is_complex => {
                let op = self.calling(op, Convention::Tuples)?;
                builder.add(op, shape, &flat(x))?.into()
            }
            Op::CustomCall(_) | Op::Collective(_) | Op::Send(_) | Op::Receive(_) => {
                let op = self.on_bytes(builder, op, &shapes)?;
                let operands = x
                    .iter()
                    .zip(&shapes)
                    .map(|(&x, shape)| interleaved(x, shape));
                let operands = operands.collect::<Result<Vec<_>>>()?;
                separated(builder.add(op, &as_interleaved(shape), &operands)?, shape)?
            }
            Op::Reduce { .. } | Op::ReduceWindow { .. } | Op::Scatter(_)
                if shape.as_array().is_some()
                    && let Some(op) = self.on_each_part(builder, op, x[0].re.element())? =>
            {
                by_parts(builder, &op, instruction.array(), x)?
            }
            Op::Reduce { .. } | Op::ReduceWindow { .. } | Op::Scatter(_) | Op::Sort { .. } => {
                let op = match op {
                    Op::Sort { .. } => self.calling(op, Convention::Compared)?,
                    _ => self.calling(op, Convention::Flat)?,
                };
                let mut parts = builder
                    .parts(builder.infer(op, shape, &flat(x))?)
                    .into_iter();
                let mut next = || parts.next().expect("each part has a result");
                let number = |leaf: &ArrayShape| Number {
                    re: next(),
                    im: leaf.element.is_complex().then(&mut next),
                };
                joined(
                    builder,
                    &Vec::from_iter(shape.leaves().into_iter().map(number)),
                    shape,
                )?
            }
            Op::Map(_) => {
                let own = Shape::from(as_part(instruction.array()));
                let mut part = |imaginary| {
                    builder.add(
                        self.calling(op, Convention::Part { imaginary })?,
                        &own,
                        &flat(x),
                    )
                };
                Number {
                    re: part(false)?,
                    im: shape.has_complex().then(|| part(true)).transpose()?,
                }
            }
            _ => match shape {
                Shape::Array(array) => on_arrays(builder, op, array, x)?,
                _ => return Err(no_form(op)),
            },
        })
    }

    fn calling(&mut self, op: &Op, convention: Convention) -> Result<Op> {
        let mut op = op.clone();
        for callee in op.called_mut() {
            *callee = self.computation(*callee, convention)?;
        }
        Ok(op)
    }

    /// The operation for either part alone, if its reducer only adds or replaces.
    fn on_each_part(&self, builder: &Builder, op: &Op, part: ElementType) -> Result<Option<Op>> {
        let mut op = op.clone();
        for callee in op.called_mut() {
            let reducer = &self.source[*callee];
            *callee = match reducer.as_binary() {
                Some(BinaryOp::Add) => builder.reducer(Some(BinaryOp::Add), part)?,
                _ if reducer.parameters.get(1) == Some(&reducer.root) => {
                    builder.reducer(None, part)?
                }
                _ => return Ok(None),
            };
        }
        Ok(Some(op))
    }

    /// The operation for interleaved parts.
    fn on_bytes(&mut self, builder: &Builder, op: &Op, shapes: &[&Shape]) -> Result<Op> {
        let first = shapes.iter().flat_map(|shape| shape.leaves()).next();
        match (op, first) {
            (Op::Collective(_), Some(first)) => self
                .on_each_part(builder, op, first.element.part())?
                .ok_or_else(|| {
                    Error::unsupported("among ranks, a reduction of complex numbers that is no sum")
                }),
            _ => self.calling(op, Convention::Tuples),
        }
    }
}

fn no_form(op: &Op) -> Error {
    Error::unsupported(format!("`{}` of complex numbers", op.name()))
}

fn flat<'a>(x: &[Number<'a>]) -> Vec<Value<'a>> {
    x.iter().flat_map(|x| x.parts()).collect()
}

/// The value of this shape, which is an array or a tuple of them.
fn joined<'a>(builder: &'a Builder, arrays: &[Number<'a>], shape: &Shape) -> Result<Number<'a>> {
    if shape.as_array().is_some() {
        return Ok(arrays[0]);
    }
    let parts = arrays.iter().map(|&x| packed(x));
    Ok(builder.tuple(&parts.collect::<Result<Vec<_>>>()?)?.into())
}

/// Applies `op` to the real parts and to the imaginary parts. Both share any real operand.
fn by_parts<'a>(
    builder: &'a Builder,
    op: &Op,
    shape: &ArrayShape,
    x: &[Number<'a>],
) -> Result<Number<'a>> {
    let shape = Shape::from(as_part(shape));
    let re = Vec::from_iter(x.iter().map(|x| x.re));
    let im = Vec::from_iter(x.iter().map(|x| x.im.unwrap_or(x.re)));
    Ok(Number::new(
        builder.add(op.clone(), &shape, &re)?,
        builder.add(op.clone(), &shape, &im)?,
    ))
}

/// An operation that gives one array and calls nothing, with something complex about it.
fn on_arrays<'a>(
    builder: &'a Builder,
    op: &Op,
    shape: &ArrayShape,
    x: &[Number<'a>],
) -> Result<Number<'a>> {
    let part = as_part(shape);
    if let Op::Fft(_) | Op::Cholesky { .. } | Op::TriangularSolve(_) = op {
        builder.add_frontend_attribute(KEEPS_PRECISION, "true");
    }
    let result = match op {
        _ if shape.count() == 0 => builder.splat(&part, 0).into(),
        Op::Constant(literal) => {
            let [re, im] = literal.complex_parts();
            Number::new(builder.constant(re), builder.constant(im))
        }
        Op::Iota { dimension } => builder.iota(part.element, &part.dims, *dimension).into(),
        Op::Convert if shape.element == ElementType::Pred => {
            (x[0].re.differs(0) | x[0].imag().differs(0)).into()
        }
        Op::Convert => x[0].map(|x| x.convert(part.element)),
        Op::BitcastConvert => bitcast(x[0], shape)?,
        Op::Bitcast { .. } if x[0].re.element() != part.element => return Err(no_form(op)),
        Op::Broadcast { .. }
        | Op::Reshape
        | Op::Transpose { .. }
        | Op::Reverse { .. }
        | Op::Slice(_)
        | Op::Pad(_)
        | Op::Concatenate { .. }
        | Op::DynamicSlice
        | Op::DynamicUpdateSlice
        | Op::Gather(_)
        | Op::Select => by_parts(builder, op, shape, x)?,
        Op::Bitcast { .. } if x[0].im.is_some() && shape.element.is_complex() => {
            by_parts(builder, op, shape, x)?
        }
        Op::Dot(_) | Op::Convolution(_) => {
            x[0].bilinear(x[1], |a, b| builder.emit(op.clone(), part.clone(), &[a, b]))
        }
        Op::Unary(op) => elementwise::unary(*op, x[0]),
        Op::Binary(op) => elementwise::binary(*op, x[0], x[1]),
        Op::Compare { direction, .. } => elementwise::compare(*direction, x[0], x[1]).into(),
        Op::Clamp => {
            let bound = |bound: Number<'a>| bound.map(|part| part.over(&shape.dims));
            let raised = elementwise::binary(BinaryOp::Maximum, x[1], bound(x[0]));
            elementwise::binary(BinaryOp::Minimum, raised, bound(x[2]))
        }
        Op::Fft(transform) => fft::transform(transform, x[0])?,
        Op::Cholesky { lower } => factorisations::cholesky(x[0], *lower),
        Op::TriangularSolve(solve) => factorisations::triangular_solve(x[0], x[1], *solve),
        _ => return Err(no_form(op)),
    };
    Ok(result.of_kind(shape.element))
}

fn bitcast<'a>(x: Number<'a>, shape: &ArrayShape) -> Result<Number<'a>> {
    let to = shape.interleaved();
    let words = match x.im {
        Some(im) => x.re.graph().stack(&[x.re, im]),
        None => x.re,
    };
    let words = match (to.element.bits() / words.element().bits()) as usize {
        0 | 1 => words,
        together => words.reshape(&[to.count(), together]),
    };
    separated(
        words.bitcast(to.element).reshape(&to.dims),
        &shape.clone().into(),
    )
}
