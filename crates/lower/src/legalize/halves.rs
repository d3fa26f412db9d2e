//! Two halves that change places, as in a rotary embedding.
//!
//! A concatenation is a buffer that two nests write, so nothing fuses across it. But halves that
//! change places are one array with a dimension of two reversed, which is only a stride. If one of
//! them is negated, the whole is multiplied by a row of signs.

use opentrn_hlo::*;

use super::value::V;

/// The concatenation of `parts`, if they are the upper and the lower half of one array.
pub fn exchanged<'a>(parts: &[V<'a>], dimension: usize) -> Option<V<'a>> {
    let parts: [V; 2] = parts.try_into().ok()?;
    let is_negated = parts.map(|part| *part.op() == Op::Unary(UnaryOp::Negate));
    let halves = [0, 1].map(|n| {
        if is_negated[n] {
            parts[n].operand(0)
        } else {
            parts[n]
        }
    });
    let [Op::Slice(upper), Op::Slice(lower)] = halves.map(V::op) else {
        return None;
    };
    let x = halves[0].operand(0);
    let half = parts[0].dims()[dimension];
    let mut dims = parts[0].dims().to_vec();
    dims[dimension] *= 2;
    let is_half = |slice: &SliceDim, start| {
        (slice.start, slice.limit, slice.stride) == (start, start + half, 1)
    };
    if x != halves[1].operand(0)
        || x.dims() != dims
        || !(is_half(&upper[dimension], half) && is_half(&lower[dimension], 0))
        || is_negated[0] == is_negated[1]
        || !matches!(
            x.element(),
            ElementType::F32 | ElementType::Bf16 | ElementType::F16
        )
    {
        return None;
    }
    let mut split = dims.clone();
    split.splice(dimension..=dimension, [2, half]);
    let pairs = x.reshape(&split);
    let dimensions = vec![dimension];
    let reversed = (x.graph).emit(Op::Reverse { dimensions }, pairs.shape().clone(), &[pairs]);
    let places = x.graph.iota(ElementType::F32, &[2 * half], 0);
    let first = if is_negated[0] { -1 } else { 1 };
    let signs = places.fill(-first).replace(places.lt(half), first);
    Some(reversed.reshape(&dims) * signs.convert(x.element()).broadcast(&dims, &[dimension]))
}
