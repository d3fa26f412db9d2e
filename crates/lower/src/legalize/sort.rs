//! Sorting and top-k.
//!
//! Where a comparator comes down to one key of 32 bits, the keys are [ranked](super::top_k), and
//! the arrays follow by their positions. Any other goes through [`super::network`].

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;
use opentrn_isa::rules::GATHER_TABLE_ENTRIES;

use super::along::take_along;
use super::control::switch;
use super::network::{self, interleaved};
use super::order::{self, Order};
use super::reduce::each;
use super::top_k::{Ranking, descending, largest};
use super::value::V;
use crate::ranking::LONGEST_NETWORK;

/// How a result of a sort came about, for a slice that needs only one end of it.
#[derive(Clone, Copy)]
pub struct Sorted {
    dimension: usize,
    /// Matrices with a row for each list: the elements, and keys that descend in the result.
    elements: InstructionId,
    keys: InstructionId,
}

/// The order that puts `dimension` last.
fn with_last(rank: usize, dimension: usize) -> Vec<usize> {
    [&other_dims(rank, &[&[dimension]])[..], &[dimension]].concat()
}

/// A matrix with a row for each list along `dimension`.
fn as_rows(x: V, dimension: usize) -> V {
    let length = x.dims()[dimension];
    x.transpose(&with_last(x.rank(), dimension))
        .reshape(&[x.count() / length, length])
}

/// Undoes [`as_rows`], for an array that had `dims`. The lists may have another length.
fn from_rows<'a>(rows: V<'a>, dims: &[usize], dimension: usize) -> V<'a> {
    let order = with_last(dims.len(), dimension);
    let mut dims = dims.to_vec();
    dims[dimension] = rows.dims()[1];
    rows.reshape(&pick(&dims, &order))
        .transpose(&inverse(&order))
}

/// Sorts a vector of s32 or s64 stably. Gives it, and the position that each element had.
pub fn sort_keys(keys: V) -> (V, V) {
    let row = as_rows(keys, 0);
    let ranked = || largest(row.reversed_if(true), Ranking::of_keys(false), keys.count());
    let sorted = match (keys.element() == S32).then(ranked).flatten() {
        Some(found) => vec![found.keys.reversed_if(true), found.positions],
        None => network::first(row, keys.count(), false),
    };
    (
        sorted[0].reshape(keys.dims()),
        sorted[1].reshape(keys.dims()),
    )
}

pub fn top_k<'a>(x: V<'a>, k: usize, is_largest: bool, index_type: ElementType) -> Vec<V<'a>> {
    let last = x.rank() - 1;
    let rows = as_rows(x, last);
    let key = |x: V<'a>| x.key(Order::Total).reversed_if(!is_largest);
    let ranking = Ranking {
        key: &key,
        prefers_later: false,
    };
    let found = x.has_key().then(|| largest(rows, ranking, k)).flatten();
    let results = match found {
        Some(found) => {
            let values = found.keys.reversed_if(!is_largest).unkeyed(rows);
            let values = values.unwrap_or_else(|| take_along(rows, found.positions));
            vec![values, found.positions]
        }
        None => network::first(rows, k, is_largest),
    };
    let results = [results[0], results[1].convert(index_type)];
    each(&results, |result| from_rows(result, x.dims(), last))
}

pub fn sort<'a>(
    arrays: &[V<'a>],
    dimension: usize,
    stable: bool,
    comparator: ComputationId,
) -> Vec<V<'a>> {
    let graph = arrays[0].graph;
    let dims = arrays[0].dims();
    let length = dims[dimension];
    if length == 1 {
        return arrays.to_vec();
    }
    let rows = each(arrays, |x| as_rows(x, dimension));
    let known = order::of_comparator(&rows, comparator).filter(|_| rows[0].has_key());
    let keys = match known {
        Some((order, descends)) => Some(rows[0].key(order).reversed_if(!descends)),
        None => key_of(&rows, comparator),
    };
    let found = keys.and_then(|keys| largest(keys, Ranking::of_keys(false), length));
    let (Some(keys), Some(found)) = (keys, found) else {
        let sorted = network::sort(&rows, keys, stable, comparator);
        return each(&sorted, |x| from_rows(x, dims, dimension));
    };
    let first = known.and_then(|(order, descends)| match order {
        Order::Total => {
            let keys = if rows.len() == 1 {
                descending(keys)
            } else {
                found.keys
            };
            keys.reversed_if(!descends).unkeyed(rows[0])
        }
        Order::Numeric if rows.len() == 1 && length < LONGEST_NETWORK => {
            Some(sort_numbers(rows[0], descends))
        }
        Order::Numeric => None,
    });
    let result = |(n, &x): (usize, &V<'a>)| {
        let sorted = first.filter(|_| n == 0);
        let sorted = sorted.unwrap_or_else(|| take_along(x, found.positions));
        let sorted = from_rows(sorted, dims, dimension);
        let how = Sorted {
            dimension,
            elements: x.id(),
            keys: keys.id(),
        };
        graph.sorted.borrow_mut().insert(sorted.id(), how);
        sorted
    };
    rows.iter().enumerate().map(result).collect()
}

/// Sorts rows of floats stably in the numeric order, with no positions beside them.
///
/// Equal floats differ only if they are zeros or NaNs. So those get keys of their own, made of the
/// position and the sign, for which the NaNs' other bits make room. Those are fetched again
/// afterwards. In long rows that takes longer than the sort, so a branch does it only if there are any.
fn sort_numbers<'a>(x: V<'a>, descends: bool) -> V<'a> {
    let element = x.element();
    let length = x.dims()[1];
    let room = 2 * length as i128;
    let infinity = i128::from(element.encode(f64::INFINITY));
    let own = x.order_key();
    let position = x.graph.iota(S32, x.dims(), 1);
    let position = match descends {
        true => position.fill(length - 1) - position,
        false => position,
    };
    let mark = position * 2 + (own >> 31);
    let keys = (own + x.gt(0).convert(S32) * room)
        .replace(x.equals(0), mark)
        .replace(x.differs(x), mark + first_nan(x))
        .bounded(-infinity - 1, first_nan(x) + room);

    let keys = descending(keys.reversed_if(!descends)).reversed_if(!descends);
    if length <= GATHER_TABLE_ENTRIES as usize {
        return with_nans(keys, x, descends);
    }
    let greatest = keys.index(1, if descends { 0 } else { length - 1 });
    let has_nans = greatest.ge(first_nan(x)).reduce(BinaryOp::Or, &[0]);
    let shapes = [x.shape().clone()];
    switch(
        has_nans.convert(S32),
        2,
        &[keys, x],
        &shapes,
        |branch, _, given| match branch {
            0 => vec![numbers(given[0], given[1])],
            _ => vec![with_nans(given[0], given[1], descends)],
        },
    )[0]
}

/// The least key that [`sort_numbers`] gives to a NaN of `x`.
fn first_nan(x: V) -> i128 {
    i128::from(x.element().encode(f64::INFINITY)) + 1 + 2 * x.dims()[1] as i128
}

/// The elements of `x` that have these keys of [`sort_numbers`], wherever they are no NaNs.
fn numbers<'a>(keys: V<'a>, x: V<'a>) -> V<'a> {
    let room = 2 * x.dims()[1];
    // All ones for a mark with a sign, which is the key of -0.
    let zeros = (keys << 31).shr_signed(31);
    let own = (keys - room)
        .replace(keys.lt(room), zeros)
        .replace(keys.lt(0), keys);
    own.unkeyed(x).expect("only plain floats have this order")
}

/// The same, with each NaN fetched from the position that its key has.
fn with_nans<'a>(keys: V<'a>, x: V<'a>, descends: bool) -> V<'a> {
    let last = x.dims()[1] - 1;
    let marks = keys.max(first_nan(x)) - first_nan(x);
    let places = (marks >> 1).bounded(0, last as i128);
    let positions = match descends {
        true => places.fill(last) - places,
        false => places,
    };
    numbers(keys, x).replace(keys.ge(first_nan(x)), take_along(x, positions))
}

/// A slice of a sort's result, if it takes so little of one end that a top-k is quicker.
pub fn end_of_sorted<'a>(x: V<'a>, slices: &[SliceDim]) -> Option<V<'a>> {
    let graph = x.graph;
    let sorted = graph.sorted.borrow().get(&x.id()).copied();
    let Some(sorted) = sorted else {
        return end_of_derived(x, slices);
    };
    let length = x.dims()[sorted.dimension];
    let SliceDim { start, limit, .. } = slices[sorted.dimension];
    let from_end = length - start < limit;
    let kept = if from_end { length - start } else { limit };
    if 4 * kept > length {
        return None;
    }
    let keys = graph.value(sorted.keys).reversed_if(from_end);
    let positions = largest(keys, Ranking::of_keys(from_end), kept)?.positions;
    let mut end = take_along(graph.value(sorted.elements), positions);
    let mut slices = slices.to_vec();
    if from_end {
        end = end.reverse(&[1]);
        slices[sorted.dimension].start = 0;
        slices[sorted.dimension].limit = limit - start;
    }
    Some(from_rows(end, x.dims(), sorted.dimension).slices(slices))
}

/// The same, through what frameworks put between a sort and a slice.
fn end_of_derived<'a>(x: V<'a>, slices: &[SliceDim]) -> Option<V<'a>> {
    match x.op() {
        Op::Reverse { dimensions } => {
            let mut mirrored = slices.to_vec();
            for &dim in dimensions {
                let SliceDim {
                    start,
                    limit,
                    stride,
                } = slices[dim];
                let last = start + (limit - start - 1) / stride * stride;
                mirrored[dim].start = x.dims()[dim] - 1 - last;
                mirrored[dim].limit = x.dims()[dim] - start;
            }
            Some(end_of_sorted(x.operand(0), &mirrored)?.reverse(dimensions))
        }
        op @ (Op::Convert | Op::BitcastConvert) if x.operand(0).dims() == x.dims() => {
            let end = end_of_sorted(x.operand(0), slices)?;
            let shape = end.shape().with_element(x.element());
            Some(x.graph.emit_core(op.clone(), shape, &[end]))
        }
        Op::Tuple if x.element().bytes() == 8 && x.operand(1).splat() == Some(0) => {
            let low = end_of_sorted(x.operand(0), slices)?;
            Some(x.graph.assemble(x.element(), &[low, low.fill(0)]))
        }
        _ => None,
    }
}

/// If the comparator is `f(a) < f(b)` or `f(a) > f(b)` in a total order: keys from f of the arrays,
/// which descend as the result does.
fn key_of<'a>(arrays: &[V<'a>], comparator: ComputationId) -> Option<V<'a>> {
    let graph = arrays[0].graph;
    let computation = &graph.context.source[comparator];
    let root = &computation[computation.root];
    let Op::Compare {
        direction: direction @ (Direction::Lt | Direction::Gt),
        total_order,
    } = root.op
    else {
        return None;
    };
    // For each instruction: bit 0 if it depends on the first element, and bit 1 if on the second.
    let mut sides = Vec::new();
    for instruction in &computation.instructions {
        sides.push(match instruction.op {
            Op::Parameter(number) => 1 << (number % 2),
            _ => instruction
                .operands
                .iter()
                .fold(0, |union, id| union | sides[id.index()]),
        });
    }
    if root.operands.iter().map(|id| sides[id.index()]).ne([1, 2]) {
        return None;
    }
    // Given the same arrays on both sides, the same function gives the same node.
    let values = graph.run_all(
        comparator,
        &interleaved(arrays, arrays),
        Some(arrays[0].dims()),
    );
    let [left, right] = [0, 1].map(|n| values[root.operands[n].index()][0]);
    let usable = left == right && left.has_key() && (total_order || !left.element().is_float());
    usable.then(|| {
        left.key(Order::Total)
            .reversed_if(direction == Direction::Lt)
    })
}
