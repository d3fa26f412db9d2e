//! One window of an array, at a place that the run decides. Both operations are core, with starts
//! that are `s32` scalars and in range.
//!
//! A start is written as `base * times + plus`. So the slices that the rounds of an unrolled loop
//! take show the one index that they share, and a slice of what was just written is seen to be
//! that.

use opentrn_hlo::*;

use super::value::V;

/// A block is spliced into an array of up to so many times its size. Splicing copies the rest of
/// the array, but lets it fold. The number is a guess.
const MOST_SPLICED_RATIO: usize = 64;
/// So many elements are one short instruction, whether they are copied or not.
const SMALL_ELEMENTS: usize = 4096;

/// Whether the place of a window is one 32-bit index, in steps of some whole number of elements.
pub fn is_displaceable(whole: &ArrayShape, starts: &[V]) -> bool {
    let moving = starts.iter().filter(|start| start.splat().is_none());
    let moves_in_rows = starts.last().is_some_and(|last| last.splat().is_some());
    whole.count() <= i32::MAX as usize || moving.count() <= 1 || moves_in_rows
}

/// A sum, difference or product with a constant, as its operand, a factor and an addend.
fn peeled(x: V) -> Option<(V, i32, i32)> {
    let Op::Binary(op) = *x.op() else {
        return None;
    };
    let constant = |n| x.operand(n).splat().map(|bits| bits as i32);
    Some(match (op, constant(0), constant(1)) {
        (BinaryOp::Add, _, Some(by)) => (x.operand(0), 1, by),
        (BinaryOp::Subtract, _, Some(by)) => (x.operand(0), 1, by.wrapping_neg()),
        (BinaryOp::Subtract, Some(from), _) => (x.operand(1), -1, from),
        (BinaryOp::Multiply, _, Some(by)) => (x.operand(0), by, 0),
        _ => return None,
    })
}

fn canonical<'a>(starts: &[V<'a>]) -> Vec<V<'a>> {
    let start = |&start: &V<'a>| {
        let mut base = start;
        let mut times = 1i32;
        let mut plus = 0i32;
        while let Some((inner, factor, addend)) = peeled(base) {
            base = inner;
            plus = plus.wrapping_add(times.wrapping_mul(addend));
            times = times.wrapping_mul(factor);
        }
        base * times + plus
    };
    starts.iter().map(start).collect()
}

/// The slices, if every start is a constant.
fn constant(starts: &[V], sizes: &[usize]) -> Option<Vec<SliceDim>> {
    let slice = |(start, size): (&V, &usize)| {
        let start = start.splat()? as usize;
        Some(SliceDim {
            start,
            limit: start + size,
            stride: 1,
        })
    };
    starts.iter().zip(sizes).map(slice).collect()
}

pub fn read<'a>(x: V<'a>, starts: &[V<'a>], sizes: &[usize]) -> V<'a> {
    let shape = ArrayShape::new(x.element(), sizes);
    let starts = canonical(starts);
    if let Some(bits) = x.splat() {
        return x.graph.splat(&shape, bits);
    }
    if *x.op() == Op::DynamicUpdateSlice
        && x.operand(1).dims() == sizes
        && x.operands()[2..] == starts
    {
        return x.operand(1);
    }
    match constant(&starts, sizes) {
        Some(slices) => x.slices(slices),
        None => (x.graph).emit(Op::DynamicSlice, shape, &[&[x], &starts[..]].concat()),
    }
}

pub fn write<'a>(x: V<'a>, update: V<'a>, starts: &[V<'a>]) -> V<'a> {
    let starts = canonical(starts);
    let is_assembled = x.splat().is_some() || matches!(x.op(), Op::Concatenate { .. });
    let is_spliced = x.count() <= SMALL_ELEMENTS.max(update.count())
        || is_assembled && x.count() <= MOST_SPLICED_RATIO * update.count();
    match constant(&starts, update.dims()).filter(|_| is_spliced) {
        Some(block) => splice(x, update, &block, 0),
        None => {
            let operands = [&[x, update], &starts[..]].concat();
            (x.graph).emit(Op::DynamicUpdateSlice, x.shape().clone(), &operands)
        }
    }
}

/// Replaces a block of `x`, which is cut down to the block already in the dimensions before `dim`.
fn splice<'a>(x: V<'a>, update: V<'a>, block: &[SliceDim], dim: usize) -> V<'a> {
    let Some(&SliceDim { start, limit, .. }) = block.get(dim) else {
        return update;
    };
    let middle = splice(x.slice(dim, start..limit), update, block, dim + 1);
    let whole = |side: V<'a>| {
        if *side.op() == (Op::Concatenate { dimension: dim }) {
            side.operands()
        } else {
            vec![side]
        }
    };
    x.graph.concatenate(
        &[
            whole(x.slice(dim, 0..start)),
            vec![middle],
            whole(x.slice(dim, limit..x.dims()[dim])),
        ]
        .concat(),
        dim,
    )
}
