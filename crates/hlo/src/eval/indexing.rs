//! The operations whose positions are run-time values.

use super::Evaluator;
use super::function::Function;
use super::layout::{View, copy};
use crate::*;

/// The view of `x` from the nearest start at which a window of `dims` fits.
fn clamped(x: &ArrayShape, dims: &[usize], starts: impl IntoIterator<Item = i128>) -> View {
    let mut view = View::of(x);
    for (dim, start) in starts.into_iter().enumerate() {
        view.step(
            dim,
            start.clamp(0, (x.dims[dim] - dims[dim]) as i128) as usize,
            1,
        );
    }
    view
}

pub fn dynamic_slice(x: &Literal, starts: &[Literal], shape: &ArrayShape) -> Literal {
    clamped(
        x.shape(),
        &shape.dims,
        starts.iter().map(|start| start.integer_at(0)),
    )
    .read(x, &shape.dims)
}

pub fn dynamic_update_slice(mut x: Literal, update: &Literal, starts: &[Literal]) -> Literal {
    let dims = &update.shape().dims;
    let to = clamped(
        x.shape(),
        dims,
        starts.iter().map(|start| start.integer_at(0)),
    );
    copy(&mut x, &to, update, &View::of(update.shape()), dims);
    x
}

/// Visits each index vector as a start in every dimension of the operand, with the view of its
/// window in `windows`: a gather's result or a scatter's updates.
fn each_start(
    d: &IndexDims,
    rank: usize,
    indices: &Literal,
    windows: &ArrayShape,
    mut visit: impl FnMut(&[i128], &View),
) {
    let shape = indices.shape();
    let strides = indices.shape().strides();
    let batch = other_dims(shape.rank(), &[&[d.index_vector_dim]]);
    let batch_dims = pick(&shape.dims, &batch);
    let vectors = View::of(shape).pick(&batch).positions(&batch_dims);
    let places = View::of(windows)
        .pick(&other_dims(windows.rank(), &[&d.window_dims]))
        .positions(&batch_dims);
    let mut window = View::of(windows).pick(&d.window_dims);
    let mut start = vec![0; rank];
    let part_stride = strides.get(d.index_vector_dim).copied().unwrap_or(0);
    let batch_strides = ArrayShape::new(shape.element, batch_dims).strides();
    for (number, (vector, place)) in vectors.into_iter().zip(places).enumerate() {
        for (part, &dim) in d.index_map.iter().enumerate() {
            start[dim] = indices.integer_at(vector + part * part_stride);
        }
        for (&dim, &paired) in d.operand_batching_dims.iter().zip(&d.indices_batching_dims) {
            let stride = batch_strides[paired - usize::from(paired > d.index_vector_dim)];
            start[dim] = (number / stride % shape.dims[paired]) as i128;
        }
        window.offset = place as isize;
        visit(&start, &window);
    }
}

pub fn gather(x: &Literal, indices: &Literal, gather: &Gather, shape: &ArrayShape) -> Literal {
    let mut y = Literal::zeros(shape.clone());
    let rank = x.shape().rank();
    let spanned = gather.dims.spanned_dims(rank);
    let dims = pick(&shape.dims, &gather.dims.window_dims);
    if !gather.slice_sizes.contains(&0) {
        each_start(&gather.dims, rank, indices, shape, |start, to| {
            copy(
                &mut y,
                to,
                x,
                &clamped(x.shape(), &gather.slice_sizes, start.iter().copied()).pick(&spanned),
                &dims,
            );
        });
    }
    y
}

impl Evaluator<'_> {
    pub(super) fn scatter(&self, mut x: Vec<Literal>, scatter: &Scatter) -> Result<Vec<Literal>> {
        let rest = x.split_off(x.len() / 2);
        let shape = x[0].shape().clone();
        let updates = &rest[1..];
        let d = &scatter.dims;
        let spanned = d.spanned_dims(shape.rank());
        let dims = pick(&updates[0].shape().dims, &d.window_dims);
        let mut extent = vec![1; shape.rank()];
        spanned
            .iter()
            .zip(&dims)
            .for_each(|(&dim, &size)| extent[dim] = size);
        let mut combiner = Function::new(self, scatter.combiner);
        each_start(
            d,
            shape.rank(),
            &rest[0],
            updates[0].shape(),
            |start, window| {
                if (0..shape.rank())
                    .all(|dim| (0..=(shape.dims[dim] - extent[dim]) as i128).contains(&start[dim]))
                {
                    let targets = clamped(&shape, &extent, start.iter().copied())
                        .pick(&spanned)
                        .positions(&dims);
                    for (to, from) in targets.into_iter().zip(window.positions(&dims)) {
                        let results = combiner.call(
                            x.iter()
                                .map(|x| x.bits_at(to))
                                .chain(updates.iter().map(|u| u.bits_at(from))),
                        );
                        x.iter_mut()
                            .zip(results)
                            .for_each(|(x, &bits)| x.set_bits(to, bits));
                    }
                }
            },
        );
        combiner.finish(x)
    }
}
