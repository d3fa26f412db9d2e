//! Cumulative sums, products, maxima and minima.
//!
//! The Vector Engine runs along a partition at an element a cycle. So a long row is cut into
//! segments that fill the partitions, and each is then combined with the total of those before it.

use opentrn_backend::cost::Nanoseconds;
use opentrn_hlo::BinaryOp::*;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::products::{digits, from_digits};
use super::reduce::Combiner;
use super::value::V;
use super::window;
use crate::core::{SHORTEST_RUNNING, running_window};
use crate::ranking::{LONGEST_ROW, TRIP_THROUGH_HBM, sweep, tiles};

/// If a window makes a cumulative reduction: along which dimension, and whether from its end.
pub fn of_window(dims: &[usize], window: &[WindowDim]) -> Option<(usize, bool)> {
    let mut active = (0..dims.len()).filter(|&dim| window[dim] != WindowDim::of_size(1));
    let (Some(dim), None) = (active.next(), active.next()) else {
        return None;
    };
    let backwards = [false, true]
        .into_iter()
        .find(|&backwards| window[dim] == running_window(dims[dim], backwards))?;
    Some((dim, backwards))
}

/// `None` if the list is short, or the engine's fp32 cannot give the exact result.
pub fn running<'a>(x: V<'a>, dim: usize, op: BinaryOp, backwards: bool) -> Option<V<'a>> {
    let length = x.dims()[dim];
    let element = x.element();
    let facts = x.facts();
    let order = [&other_dims(x.rank(), &[&[dim]])[..], &[dim]].concat();
    let on_floats = |terms: V<'a>| {
        let terms = terms.transpose(&order);
        let rows = terms.reshape(&[terms.count() / length, length]);
        along_rows(rows, op, backwards)
            .reshape(terms.dims())
            .transpose(&inverse(&order))
    };
    Some(match (op, element) {
        _ if length < SHORTEST_RUNNING => return None,
        (Add | Multiply | Maximum | Minimum, F32 | Bf16 | F16) => {
            on_floats(x.f32()).convert(element)
        }
        _ if !element.is_integer() => return None,
        (Maximum | Minimum, _) if facts.is_exact() => {
            let extremes = on_floats(x.f32()).exactly(S32);
            extremes
                .bounded(facts.least, facts.greatest)
                .convert(element)
        }
        (Add, _) => {
            let bits = 24u32.checked_sub(length.next_power_of_two().ilog2());
            let digits = digits(x, bits.filter(|bits| *bits >= 4)?, element).into_iter();
            let sums = digits.map(|(digit, shift)| (on_floats(digit), shift));
            let [least, greatest] = [facts.least, facts.greatest].map(|x| [x, x * length as i128]);
            from_digits(sums, element).bounded(least[0].min(least[1]), greatest[0].max(greatest[1]))
        }
        _ => return None,
    })
}

/// The last step of `lax.associative_scan`, if this is one, as the cumulative reduction that it is.
///
/// That combines neighbours, scans those, works out the places between, and interleaves the two by
/// adding them padded with zeros. The scan within has come here already, and equal operations are
/// one node. So it is enough to spell one level again, and see whether that gives these operands.
pub fn of_interleaving<'a>(evens: V<'a>, odds: V<'a>) -> Option<V<'a>> {
    let (Op::Pad(padding), Op::Pad(_)) = (evens.op(), odds.op()) else {
        return None;
    };
    let dim = padding.iter().position(|edge| edge.interior == 1)?;
    let parts = evens.operand(0);
    let (Op::Concatenate { .. }, &[first, between]) = (parts.op(), &parts.operands()[..]) else {
        return None;
    };
    let (Op::Slice(_), &Op::Binary(op)) = (first.op(), between.op()) else {
        return None;
    };
    let x = first.operand(0);
    let length = evens.dims()[dim];
    (x.shape() == evens.shape() && length > 2 * SHORTEST_RUNNING).then_some(())?;
    let scanned = odds.operand(0);
    let pairs = (x.every(dim, 0, 2, length / 2)).binary(op, x.every(dim, 1, 2, length / 2));
    let expected = match length / 2 > 2 * SHORTEST_RUNNING {
        true => running(pairs, dim, op, false)?,
        false => by_halves(pairs, dim, op),
    };
    (scanned == expected && interleaved(x, scanned, dim, op) == [evens, odds])
        .then(|| running(x, dim, op, false))?
}

/// With its limit just past its last element, so that equal slices are one node. It is not empty.
pub fn tightened(slice: &SliceDim) -> SliceDim {
    let reach = (slice.limit - slice.start - 1) / slice.stride * slice.stride;
    SliceDim {
        limit: slice.start + reach + 1,
        ..*slice
    }
}

/// The two terms of a scan of `x`, from the scan of its pairs, as JAX spells them.
fn interleaved<'a>(x: V<'a>, scanned: V<'a>, dim: usize, op: BinaryOp) -> [V<'a>; 2] {
    let length = x.dims()[dim];
    let count = (length - 1) / 2;
    let between = (scanned.slice(dim, 0..count)).binary(op, x.every(dim, 2, 2, count));
    let evens = x.graph.concatenate(&[x.slice(dim, 0..1), between], dim);
    [(evens, 0), (scanned, 1)].map(|(part, low)| {
        let mut padding = vec![PadDim::default(); x.rank()];
        padding[dim] = PadDim {
            low,
            high: (length as i64 - low - 1) % 2,
            interior: 1,
        };
        part.pad(padding, 0)
    })
}

/// A scan as JAX spells it, which is how a short one stays.
fn by_halves(x: V, dim: usize, op: BinaryOp) -> V {
    let half = x.dims()[dim] / 2;
    if half == 0 {
        return x;
    }
    let pairs = x
        .every(dim, 0, 2, half)
        .binary(op, x.every(dim, 1, 2, half));
    let [evens, odds] = interleaved(x, by_halves(pairs, dim, op), dim, op);
    evens + odds
}

/// The length of the segments that rows are best cut into.
fn segment(rows: usize, length: usize) -> usize {
    let price = |&segment: &usize| -> Nanoseconds {
        let pass = tiles(rows * length.div_ceil(segment)) * sweep(segment);
        // Totals go to their row's partition and back. Padding is two more passes.
        match segment {
            _ if segment == length => pass,
            _ if length.is_multiple_of(segment) => 2 * pass + 2 * TRIP_THROUGH_HBM,
            _ => 4 * pass + 4 * TRIP_THROUGH_HBM,
        }
    };
    let segments = (SHORTEST_RUNNING..=length.min(LONGEST_ROW)).rev();
    let fitting = segments.filter(|&one| length.is_multiple_of(one) || one.is_power_of_two());
    fitting.min_by_key(price).unwrap_or(length)
}

fn along_rows<'a>(x: V<'a>, op: BinaryOp, backwards: bool) -> V<'a> {
    let &[rows, length] = x.dims() else {
        unreachable!("the callers pass a matrix")
    };
    let combiner = Combiner::Binary(op);
    let (_, identity) = combiner.with_identity(x).expect("these four have one");
    let reducer = combiner.core(x).expect("the core has these four");
    let segment = segment(rows, length);
    let within = |segments: V<'a>| {
        let turned: &[usize] = if backwards { &[1] } else { &[] };
        let span = vec![WindowDim::of_size(1), running_window(segment, false)];
        window::core(segments.reverse(turned), identity, span, reducer).reverse(turned)
    };
    if segment == length {
        return within(x);
    }
    let count = length.div_ceil(segment);
    let padded = x.pad_dim(1, 0, (count * segment - length) as i64, identity);
    let own = within(padded.reshape(&[rows * count, segment]));
    let totals = own.index(1, if backwards { 0 } else { segment - 1 });
    let totals = along_rows(totals.reshape(&[rows, count]), op, backwards);
    let shift = if backwards { -1 } else { 1 };
    let earlier = totals.pad_dim(1, shift, -shift, identity);
    let earlier = earlier.reshape(&[rows * count]).broadcast(own.dims(), &[0]);
    let all = earlier.binary(op, own).reshape(padded.dims());
    all.slice(1, 0..length)
}
