//! `reduce-window` and `select-and-scatter`. A window is taken one dimension at a time where that
//! gives the same result, so that the cost is the sum of its sizes and not their product.

use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::reduce::{Combiner, each};
use super::running::{self, running};
use super::value::V;

/// Beyond this many taps for each step of the window, doubling beats the core's one pass for each
/// tap.
const DIRECT_TAPS: usize = 24;
/// The most taps of a `select-and-scatter` that are written out: a window of 64 by 64, far above
/// any pooling layer's.
const SELECTED_TAPS: usize = 4096;

/// The window in one dimension alone.
fn only(window: &[WindowDim], dim: usize) -> Vec<WindowDim> {
    (0..window.len())
        .map(|other| {
            if other == dim {
                window[dim]
            } else {
                WindowDim::of_size(1)
            }
        })
        .collect()
}

/// The dimensions in which the window does anything, last first: that keeps the taps in row-major
/// order.
fn active(window: &[WindowDim]) -> Vec<usize> {
    (0..window.len())
        .rev()
        .filter(|&dim| window[dim] != WindowDim::of_size(1))
        .collect()
}

fn positions(w: &WindowDim, size: usize) -> usize {
    w.padding()
        .size(size)
        .checked_sub((w.size - 1) * w.window_dilation + 1)
        .map_or(0, |room| room / w.stride + 1)
}

pub fn core<'a>(x: V<'a>, initial: V<'a>, window: Vec<WindowDim>, reducer: ComputationId) -> V<'a> {
    let dims: Vec<_> = window
        .iter()
        .zip(x.dims())
        .map(|(w, &size)| positions(w, size))
        .collect();
    x.graph.emit(
        Op::ReduceWindow { window, reducer },
        ArrayShape::new(x.element(), dims),
        &[x, initial],
    )
}

/// `operands` is N arrays, then N initial values.
pub fn reduce_window<'a>(
    operands: &[V<'a>],
    window: &[WindowDim],
    combiner: Combiner,
) -> Vec<V<'a>> {
    let (arrays, initial) = operands.split_at(operands.len() / 2);
    let x = operands[0];
    if let Combiner::Binary(op) = combiner
        && let Some((dim, backwards)) = running::of_window(x.dims(), window)
        && let Some(totals) = running(x, dim, op, backwards)
    {
        return combiner.apply(&[initial[0].broadcast(x.dims(), &[])], &[totals]);
    }
    let is_long = |w: &WindowDim| w.size > DIRECT_TAPS * w.stride;
    let overlap = || window.iter().map(|w| w.size.div_ceil(w.stride));
    let is_small =
        !window.iter().any(is_long) && overlap().fold(1, usize::saturating_mul) <= DIRECT_TAPS;
    if is_small && let Some(reducer) = combiner.core(x) {
        return vec![core(x, initial[0], window.to_vec(), reducer)];
    }
    if matches!(
        (combiner, x.element()),
        (
            Combiner::Binary(BinaryOp::Add | BinaryOp::Multiply),
            Bf16 | F16
        )
    ) {
        return vec![
            reduce_window(&each(operands, V::f32), window, combiner)[0].convert(x.element()),
        ];
    }
    let padding = combiner
        .with_identity(x)
        .map_or(initial.to_vec(), |(_, identity)| vec![identity]);
    let reduced = active(window)
        .into_iter()
        .fold(arrays.to_vec(), |arrays, dim| match combiner.core(x) {
            Some(reducer) if !is_long(&window[dim]) => {
                vec![core(arrays[0], padding[0], only(window, dim), reducer)]
            }
            _ => by_doubling(&arrays, &padding, only(window, dim), dim, combiner),
        });
    combiner.apply(
        &each(initial, |initial| initial.broadcast(reduced[0].dims(), &[])),
        &reduced,
    )
}

/// Combines runs of 1, 2, 4, ... taps, and joins those that the binary digits of the window's size
/// call for.
fn by_doubling<'a>(
    arrays: &[V<'a>],
    padding: &[V<'a>],
    window: Vec<WindowDim>,
    dim: usize,
    combiner: Combiner,
) -> Vec<V<'a>> {
    let w = window[dim];
    let count = positions(&window[dim], arrays[0].dims()[dim]);
    let mut runs: Vec<_> = arrays
        .iter()
        .zip(padding)
        .map(|(x, &value)| x.pad(window.iter().map(WindowDim::padding).collect(), value))
        .collect();
    let (mut total, mut covered): (Option<Vec<_>>, _) = (None, 0);
    for length in (0..=w.size.ilog2()).map(|bit| 1 << bit) {
        if length > 1 {
            let reach = length / 2 * w.window_dilation;
            let size = runs[0].dims()[dim];
            runs = combiner.apply(
                &each(&runs, |x| x.slice(dim, 0..size - reach)),
                &each(&runs, |x| x.slice(dim, reach..size)),
            );
        }
        if w.size & length != 0 {
            let next = each(&runs, |x| {
                x.every(dim, covered * w.window_dilation, w.stride, count)
            });
            total = Some(total.map_or(next.clone(), |total| combiner.apply(&total, &next)));
            covered += length;
        }
    }
    total.expect("a window has a tap")
}

/// `operands` is the array, the source and the initial value.
pub fn select_and_scatter<'a>(
    operands: &[V<'a>],
    window: &[WindowDim],
    select: ComputationId,
    scatter: Combiner,
) -> V<'a> {
    let mut x = operands[0];
    let source = operands[1];
    let initial = operands[2].broadcast(operands[0].dims(), &[]);
    let chooser = &x.graph.context.source[select];
    let is_order = matches!(chooser[chooser.root].op, Op::Compare { direction, .. } if direction > Direction::Ne)
        && chooser[chooser.root].operands == chooser.parameters;
    let identity = scatter.with_identity(x).map(|(_, identity)| identity);
    // The first best element is the first best in the first row that has one.
    let steps = match identity {
        Some(_) if is_order => active(window)
            .into_iter()
            .map(|dim| only(window, dim))
            .collect(),
        _ => vec![window.to_vec()],
    };
    let taps = |window: &Vec<WindowDim>| {
        window
            .iter()
            .fold(1usize, |taps, w| taps.saturating_mul(w.size))
    };
    if steps
        .iter()
        .any(|window| taps(window) > SELECTED_TAPS || window.iter().any(|w| w.base_dilation > 1))
    {
        return x.graph.refuse(
            format!("a window with a dilated base, or of more than {SELECTED_TAPS} taps"),
            x.shape(),
        );
    }
    if source.count() == 0 {
        return initial;
    }
    let mut choices = Vec::new();
    for window in &steps {
        let (best, choice) = choose(x, window, select);
        choices.push((window, choice, x.dims()));
        x = best;
    }
    let Some(identity) = identity else {
        return distribute(source, choices[0].1, window, initial, scatter, None);
    };
    let back = |source, (window, choice, dims): (&Vec<_>, _, _)| {
        distribute(
            source,
            choice,
            window,
            identity.broadcast(dims, &[]),
            scatter,
            Some(identity),
        )
    };
    scatter.apply(&[initial], &[choices.into_iter().rev().fold(source, back)])[0]
}

/// Each tap's offset in each dimension, in row-major order.
fn taps(window: &[WindowDim]) -> Vec<Vec<usize>> {
    window.iter().fold(vec![Vec::new()], |taps, w| {
        taps.iter()
            .flat_map(|tap| {
                (0..w.size).map(|index| [&tap[..], &[index * w.window_dilation]].concat())
            })
            .collect()
    })
}

/// The chosen element of each window, and the number of its tap: -1 if the window is all padding.
fn choose<'a>(x: V<'a>, window: &[WindowDim], select: ComputationId) -> (V<'a>, V<'a>) {
    let dims: Vec<_> = window
        .iter()
        .zip(x.dims())
        .map(|(w, &size)| positions(w, size))
        .collect();
    let padded = x.pad(window.iter().map(WindowDim::padding).collect(), 0);
    let mut best = x.scalar(0).broadcast(&dims, &[]);
    let mut choice = x.f32().scalar(-1).broadcast(&dims, &[]);
    let mut started = choice.ge(0);
    for (number, tap) in taps(window).into_iter().enumerate() {
        let mut next = padded;
        let mut inside = started.fill(1);
        for dim in active(window) {
            let at = x.graph.iota(S32, &[dims[dim]], 0) * window[dim].stride
                + (tap[dim] as i128 - i128::from(window[dim].pad_low));
            inside = inside & (at.ge(0) & at.lt(x.dims()[dim])).broadcast(&dims, &[dim]);
            next = next.every(dim, tap[dim], window[dim].stride, dims[dim]);
        }
        let keep = (started & x.graph.run(select, &[best, next], Some(&dims))[0]) | !inside;
        (best, choice, started) = (
            next.replace(keep, best),
            choice.fill(number).replace(keep, choice),
            started | inside,
        );
    }
    (best, choice)
}

/// Combines each element of `source` into `target` at its chosen tap.
fn distribute<'a>(
    source: V<'a>,
    choice: V<'a>,
    window: &[WindowDim],
    target: V<'a>,
    scatter: Combiner,
    identity: Option<V<'a>>,
) -> V<'a> {
    // The last tap to reach an element belongs to the first window that covers it.
    taps(window)
        .into_iter()
        .enumerate()
        .rev()
        .fold(target, |target, (number, tap)| {
            let place = |dim: usize| {
                let inner = PadDim {
                    low: tap[dim] as i64 - window[dim].pad_low,
                    high: 0,
                    interior: window[dim].stride - 1,
                };
                PadDim {
                    high: target.dims()[dim] as i64
                        - inner.low
                        - PadDim { low: 0, ..inner }.size(source.dims()[dim]) as i64,
                    ..inner
                }
            };
            let padding: Vec<_> = (0..window.len()).map(place).collect();
            match identity {
                Some(identity) => {
                    let chosen = identity
                        .broadcast(source.dims(), &[])
                        .replace(choice.equals(number), source);
                    scatter.apply(&[target], &[chosen.pad(padding, identity)])[0]
                }
                None => target.replace(
                    choice.equals(number).pad(padding.clone(), 0),
                    scatter.apply(&[target], &[source.pad(padding, 0)])[0],
                ),
            }
        })
}
