//! A gather of a few elements of a large array that is computed element by element.
//!
//! Only those elements are computed: the gather goes to the operands. So a cross-entropy takes its
//! labels' logits, and never makes the logarithms of all the other probabilities.

use opentrn_hlo::ElementType::S32;
use opentrn_hlo::*;

use super::indexing::read_runs;
use super::value::V;

/// One gathered element costs about as much as computing this many, by the rates of the GpSimd and
/// the Vector Engine.
const LEAST_SPARSENESS: usize = 512;
/// A smaller array stays in SBUF, and takes less time than one more gather.
const LEAST_ELEMENTS: usize = 1 << 18;
/// How far back it looks. A log-softmax is 4 operations deep.
const DEEPEST: usize = 8;

/// The elements of `x` at `places`, which has for each dimension a vector of indices in range.
/// `None` if they are as well gathered from `x` itself.
pub fn elements<'a>(x: V<'a>, count: usize, places: impl FnOnce() -> Vec<V<'a>>) -> Option<V<'a>> {
    let is_sparse = x.count() >= LEAST_ELEMENTS.max(count.saturating_mul(LEAST_SPARSENESS));
    let mut sources = Vec::new();
    (is_sparse && count > 0 && is_elementwise(x))
        .then(|| large_sources(x, DEEPEST, &mut sources))?;
    (sources.len() <= 1 && x.count() < 1 << 30).then(|| picked(x, &places(), count, DEEPEST))
}

fn is_elementwise(x: V) -> bool {
    let is_alike = |operand: &V| operand.dims() == x.dims() && *operand.op() != Op::Tuple;
    matches!(
        x.op(),
        Op::Unary(_) | Op::Binary(_) | Op::Compare { .. } | Op::Select | Op::Convert
    ) && x.operands().iter().all(is_alike)
}

/// Those that would be gathered from at the full size. It stops at the second.
fn large_sources<'a>(x: V<'a>, depth: usize, sources: &mut Vec<V<'a>>) {
    if sources.len() > 1 || matches!(x.op(), Op::Broadcast { .. }) || sources.contains(&x) {
        return;
    }
    match depth.checked_sub(1).filter(|_| is_elementwise(x)) {
        Some(depth) => (x.operands().into_iter()).for_each(|it| large_sources(it, depth, sources)),
        None => sources.push(x),
    }
}

fn picked<'a>(x: V<'a>, places: &[V<'a>], count: usize, depth: usize) -> V<'a> {
    match (x.op(), depth.checked_sub(1)) {
        _ if x.count() == 1 => x.reshape(&[]).broadcast(&[count], &[]),
        (Op::Broadcast { dimensions }, _) => {
            let places: Vec<V> = dimensions.iter().map(|&dim| places[dim]).collect();
            picked(x.operand(0), &places, count, 0)
        }
        (op, Some(depth)) if is_elementwise(x) => {
            let operands = x.operands().into_iter();
            let operands: Vec<V> = operands
                .map(|it| picked(it, places, count, depth))
                .collect();
            let shape = ArrayShape::new(x.element(), [count]);
            x.graph.emit_core(op.clone(), shape, &operands)
        }
        _ => {
            let zeros = x.graph.splat(&ArrayShape::new(S32, [count]), 0);
            let steps = (places.iter().zip(x.shape().strides())).zip(x.dims());
            let offsets = (steps.filter(|(_, size)| **size > 1))
                .fold(zeros, |sum, ((&place, stride), _)| sum + place * stride);
            read_runs(x, offsets, 1).reshape(&[count])
        }
    }
}
