//! Shape inference: the shapes that operands and attributes fix. The verifier and the builder both
//! take them from here.
//!
//! These functions check nothing and never panic. Where the verifier would refuse the operation,
//! the shape that they give means nothing.

use crate::{ArrayShape, BinaryOp, DotDims, ElementType, Op, PadDim, SliceDim, UnaryOp};

/// For an element-wise operation other than `convert`, whose data has the shape `x`.
pub fn elementwise(op: &Op, x: &ArrayShape) -> ArrayShape {
    x.with_element(match op {
        Op::Compare { .. } | Op::Unary(UnaryOp::IsFinite) => ElementType::Pred,
        Op::Unary(UnaryOp::Abs | UnaryOp::Real | UnaryOp::Imag) => x.element.part(),
        Op::Binary(BinaryOp::Complex) => x.element.complex().unwrap_or(x.element),
        _ => x.element,
    })
}

pub fn bitcast(x: &ArrayShape, to: ElementType) -> ArrayShape {
    let mut shape = x.with_element(to);
    let from = x.element;
    if from.bits() > to.bits() {
        shape.dims.push((from.bits() / to.bits()) as usize);
    } else if from.bits() < to.bits() {
        shape.dims.pop();
    }
    shape
}

pub fn transposed(x: &ArrayShape, permutation: &[usize]) -> ArrayShape {
    let size = |&dim: &usize| x.dims.get(dim).copied().unwrap_or(0);
    ArrayShape::new(x.element, Vec::from_iter(permutation.iter().map(size)))
}

pub fn sliced(x: &ArrayShape, slices: &[SliceDim]) -> ArrayShape {
    let size = |slice: &SliceDim| {
        let span = slice.limit.saturating_sub(slice.start);
        span.div_ceil(slice.stride.max(1))
    };
    ArrayShape::new(x.element, Vec::from_iter(slices.iter().map(size)))
}

pub fn padded(x: &ArrayShape, padding: &[PadDim]) -> ArrayShape {
    let sizes = padding.iter().zip(&x.dims);
    let sizes = sizes.map(|(pad, &size)| pad.size(size));
    ArrayShape::new(x.element, Vec::from_iter(sizes))
}

pub fn concatenated<'a>(
    first: &ArrayShape,
    others: impl Iterator<Item = &'a ArrayShape>,
    dimension: usize,
) -> ArrayShape {
    let mut shape = first.clone();
    if let Some(size) = shape.dims.get_mut(dimension) {
        let sizes = others.filter_map(|part| part.dims.get(dimension));
        *size = sizes.fold(*size, |sum, &size| sum.saturating_add(size));
    }
    shape
}

/// The sizes of the batch, then of the free dimensions on the left, then of those on the right.
pub fn dot(lhs: &[usize], rhs: &[usize], d: &DotDims) -> Vec<usize> {
    let left = d.lhs_batch.iter().copied().chain(d.lhs_free(lhs.len()));
    let right = d.rhs_free(rhs.len()).into_iter().map(|dim| rhs[dim]);
    left.filter_map(|dim| lhs.get(dim).copied())
        .chain(right)
        .collect()
}
