//! Reductions, windows and sorting.

use std::cmp::Ordering;

use super::function::Function;
use super::layout::{self, View};
use super::{Evaluator, scalar};
use crate::*;

/// Folds sets of elements of N arrays with a reducer, in the order that they are visited.
struct Fold<'a> {
    inputs: &'a [Literal],
    initial: Vec<u64>,
    reducer: Function<'a>,
    /// Sums of floats are kept in f64: XLA leaves their order open, and a reference should not add
    /// error of its own.
    sums: bool,
    state: Vec<u64>,
    outputs: Vec<Literal>,
    done: usize,
}

impl<'a> Fold<'a> {
    fn new(
        evaluator: &'a Evaluator<'a>,
        x: &'a [Literal],
        reducer: ComputationId,
        shapes: &[&ArrayShape],
    ) -> Self {
        let (inputs, initial) = x.split_at(shapes.len());
        let initial: Vec<_> = initial.iter().map(|value| value.bits_at(0)).collect();
        let sums = shapes[0].element.is_float()
            && evaluator.computations[reducer.index()].as_binary() == Some(BinaryOp::Add);
        let outputs = shapes
            .iter()
            .map(|&shape| Literal::zeros(shape.clone()))
            .collect();
        Self {
            inputs,
            state: initial.clone(),
            initial,
            reducer: Function::new(evaluator, reducer),
            sums,
            outputs,
            done: 0,
        }
    }

    /// Produces the next element of each output.
    fn next(&mut self, view: &View, dims: &[usize]) {
        let Self {
            inputs,
            reducer,
            state,
            ..
        } = self;
        state.copy_from_slice(&self.initial);
        if self.sums {
            let element = inputs[0].shape().element;
            let mut sum = element.decode(state[0]);
            view.each(dims, &mut |at| sum += inputs[0].f64_at(at));
            state[0] = element.encode(sum);
        } else if let [x] = inputs {
            view.each(dims, &mut |at| {
                state[0] = reducer.call([state[0], x.bits_at(at)])[0]
            });
        } else {
            view.each(dims, &mut |at| {
                let results = reducer.call(
                    state
                        .iter()
                        .copied()
                        .chain(inputs.iter().map(|x| x.bits_at(at))),
                );
                state.copy_from_slice(results);
            });
        }
        self.outputs
            .iter_mut()
            .zip(state)
            .for_each(|(output, bits)| output.set_bits(self.done, *bits));
        self.done += 1;
    }
}

/// Visits the window at each position, in row-major order, as the elements of `x` that it covers.
fn each_window(
    x: &ArrayShape,
    window: &[WindowDim],
    positions: &ArrayShape,
    mut visit: impl FnMut(&View, &[usize]),
) {
    // For each dimension and position: the first element covered, the step to the next, and how
    // many there are.
    let covered = |((w, &size), &positions): ((&WindowDim, &usize), &usize)| {
        let at = |position: usize| {
            let start = (position * w.stride) as i64 - w.pad_low;
            let spread = w.base_dilation as i64;
            let dilation = w.window_dilation as i64;
            let inside = ((dilation - 1 - start).div_euclid(dilation)).max(0)..w.size as i64;
            let inside = inside
                .map(|tap| start + tap * dilation)
                .take_while(|at| *at <= (size as i64 - 1) * spread);
            let mut hits = inside
                .filter(|at| at % spread == 0)
                .map(|at| (at / spread) as isize);
            match (hits.next(), hits.next()) {
                (Some(first), Some(second)) => (first, second - first, 2 + hits.count()),
                (first, _) => (first.unwrap_or(0), 0, usize::from(first.is_some())),
            }
        };
        (0..positions).map(at).collect::<Vec<_>>()
    };
    let table: Vec<_> = window
        .iter()
        .zip(&x.dims)
        .zip(&positions.dims)
        .map(covered)
        .collect();
    let whole = View::of(x);
    let strides = positions.strides();
    let mut view = whole.clone();
    let mut dims = x.dims.clone();
    for position in 0..positions.count() {
        view.offset = 0;
        for (dim, table) in table.iter().enumerate() {
            let (first, step, count) = table[position / strides[dim] % table.len()];
            view.offset += first * whole.strides[dim];
            (view.strides[dim], dims[dim]) = (step * whole.strides[dim], count);
        }
        visit(&view, &dims);
    }
}

impl Evaluator<'_> {
    pub(super) fn reduce(
        &self,
        x: &[Literal],
        dimensions: &[usize],
        reducer: ComputationId,
        shapes: &[&ArrayShape],
    ) -> Result<Vec<Literal>> {
        let mut fold = Fold::new(self, x, reducer, shapes);
        let shape = x[0].shape();
        let kept = other_dims(shape.rank(), &[dimensions]);
        let reduced = other_dims(shape.rank(), &[&kept]);
        let mut inner = View::of(shape).pick(&reduced);
        let dims = pick(&shape.dims, &reduced);
        View::of(shape)
            .pick(&kept)
            .each(&shapes[0].dims, &mut |start| {
                inner.offset = start as isize;
                fold.next(&inner, &dims);
            });
        fold.reducer.finish(fold.outputs)
    }

    pub(super) fn reduce_window(
        &self,
        x: &[Literal],
        window: &[WindowDim],
        reducer: ComputationId,
        shapes: &[&ArrayShape],
    ) -> Result<Vec<Literal>> {
        let mut fold = Fold::new(self, x, reducer, shapes);
        each_window(x[0].shape(), window, shapes[0], |view, dims| {
            fold.next(view, dims)
        });
        fold.reducer.finish(fold.outputs)
    }

    pub(super) fn select_and_scatter(
        &self,
        operands: &[Literal],
        window: &[WindowDim],
        select: ComputationId,
        scatter: ComputationId,
    ) -> Result<Literal> {
        let x = &operands[0];
        let source = &operands[1];
        let mut select = Function::new(self, select);
        let mut scatter = Function::new(self, scatter);
        let mut y = layout::broadcast(&operands[2], &[], &x.shape().dims);
        let mut next = 0;
        each_window(x.shape(), window, source.shape(), |view, dims| {
            let mut chosen = None;
            view.each(dims, &mut |at| {
                if chosen.is_none_or(|best| select.call([x.bits_at(best), x.bits_at(at)])[0] == 0) {
                    chosen = Some(at);
                }
            });
            if let Some(at) = chosen {
                y.set_bits(at, scatter.call([y.bits_at(at), source.bits_at(next)])[0]);
            }
            next += 1;
        });
        select.finish(()).and(scatter.finish(y))
    }

    pub(super) fn map(
        &self,
        x: &[Literal],
        callee: ComputationId,
        shape: &ArrayShape,
    ) -> Result<Literal> {
        let mut function = Function::new(self, callee);
        let y = Literal::from_bits(
            shape.clone(),
            (0..shape.count()).map(|at| function.call(x.iter().map(|x| x.bits_at(at)))[0]),
        );
        function.finish(y)
    }

    /// Always stable.
    pub(super) fn sort(
        &self,
        x: &[Literal],
        dimension: usize,
        comparator: ComputationId,
    ) -> Result<Vec<Literal>> {
        let mut less = Function::new(self, comparator);
        let mut y = x.to_vec();
        for row in rows(x[0].shape(), dimension) {
            let sorted = merge_sort(&row, &mut |a, b| {
                less.call(x.iter().flat_map(|x| [x.bits_at(a), x.bits_at(b)]))[0] != 0
            });
            for (x, y) in x.iter().zip(&mut y) {
                row.iter()
                    .zip(&sorted)
                    .for_each(|(&to, &from)| y.set_bits(to, x.bits_at(from)));
            }
        }
        less.finish(y)
    }
}

/// The positions in each line of an array along a dimension.
pub(super) fn rows(
    shape: &ArrayShape,
    dimension: usize,
) -> impl Iterator<Item = Vec<usize>> + use<> {
    let others = other_dims(shape.rank(), &[&[dimension]]);
    let size = shape.dims[dimension];
    let stride = shape.strides()[dimension];
    let starts = View::of(shape)
        .pick(&others)
        .positions(&pick(&shape.dims, &others));
    starts
        .into_iter()
        .map(move |start| (0..size).map(|index| start + index * stride).collect())
}

/// The standard sort may panic on a comparator that is no order, such as `<` with NaNs.
fn merge_sort(items: &[usize], less: &mut impl FnMut(usize, usize) -> bool) -> Vec<usize> {
    if items.len() < 2 {
        return items.to_vec();
    }
    let (left, right) = items.split_at(items.len() / 2);
    let left = merge_sort(left, less);
    let right = merge_sort(right, less);
    let mut merged = Vec::with_capacity(items.len());
    let mut i = 0;
    let mut j = 0;
    while i < left.len() && j < right.len() {
        let (from, next) = if less(right[j], left[i]) {
            (&right, &mut j)
        } else {
            (&left, &mut i)
        };
        merged.push(from[*next]);
        *next += 1;
    }
    merged.extend(left[i..].iter().chain(&right[j..]));
    merged
}

pub(super) fn top_k(x: &Literal, k: usize, largest: bool, indices: &ArrayShape) -> Vec<Literal> {
    let element = x.shape().element;
    let last = x.shape().rank() - 1;
    let mut chosen = Vec::new();
    for mut row in rows(x.shape(), last) {
        row.sort_by(|&a, &b| {
            let order =
                scalar::order(element, true, x.bits_at(a), x.bits_at(b)).unwrap_or(Ordering::Equal);
            if largest { order.reverse() } else { order }
        });
        chosen.extend_from_slice(&row[..k]);
    }
    vec![
        Literal::from_bits(
            indices.with_element(element),
            chosen.iter().map(|&at| x.bits_at(at)),
        ),
        Literal::from_bits(
            indices.clone(),
            chosen.iter().map(|at| (at % x.shape().dims[last]) as u64),
        ),
    ]
}
