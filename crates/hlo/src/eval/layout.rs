//! Moving elements. Everything here is a copy between two strided views.

use bytemuck::Pod;

use crate::{ArrayShape, Layout, Literal, PadDim, SliceDim, inverse, pick};

/// So many lines fit the first-level cache and its TLB.
const STRIP: isize = 32;

/// Where an array's elements lie in a buffer, counted in elements.
#[derive(Clone, Debug)]
pub(super) struct View {
    pub offset: isize,
    pub strides: Vec<isize>,
}

impl View {
    pub fn of(shape: &ArrayShape) -> Self {
        Self {
            offset: 0,
            strides: shape
                .strides()
                .into_iter()
                .map(|stride| stride as isize)
                .collect(),
        }
    }

    pub fn pick(&self, dims: &[usize]) -> Self {
        Self {
            offset: self.offset,
            strides: pick(&self.strides, dims),
        }
    }

    /// Makes index `start` of a dimension the first, and takes every `step`th from there.
    pub fn step(&mut self, dim: usize, start: usize, step: isize) {
        self.offset += start as isize * self.strides[dim];
        self.strides[dim] *= step;
    }

    /// Visits each element's position, in row-major order.
    pub fn each(&self, dims: &[usize], visit: &mut impl FnMut(usize)) {
        fn walk(offset: isize, dims: &[usize], strides: &[isize], visit: &mut impl FnMut(usize)) {
            match dims {
                [] => visit(offset as usize),
                [size] => {
                    (0..*size as isize).for_each(|i| visit((offset + i * strides[0]) as usize))
                }
                [size, inner @ ..] => (0..*size as isize)
                    .for_each(|i| walk(offset + i * strides[0], inner, &strides[1..], visit)),
            }
        }
        if !dims.contains(&0) {
            walk(self.offset, dims, &self.strides, visit);
        }
    }

    pub fn positions(&self, dims: &[usize]) -> Vec<usize> {
        let mut positions = Vec::with_capacity(dims.iter().product());
        self.each(dims, &mut |position| positions.push(position));
        positions
    }

    /// The viewed elements as an array of their own.
    pub fn read(&self, x: &Literal, dims: &[usize]) -> Literal {
        let mut y = Literal::zeros(ArrayShape::new(x.shape().element, dims));
        let whole = View::of(y.shape());
        copy(&mut y, &whole, x, self, dims);
        y
    }
}

pub(super) fn copy(target: &mut Literal, to: &View, source: &Literal, from: &View, dims: &[usize]) {
    if dims.contains(&0) {
        return;
    }
    // Neighbouring dimensions that are contiguous on both sides become one loop.
    let mut loops: Vec<(isize, isize, isize)> = vec![(1, 0, 0)];
    for (dim, &size) in dims.iter().enumerate().filter(|(_, size)| **size > 1) {
        let size = size as isize;
        let to = to.strides[dim];
        let from = from.strides[dim];
        match loops.last_mut() {
            Some(outer) if (outer.1, outer.2) == (to * size, from * size) => {
                *outer = (outer.0 * size, to, from)
            }
            _ => loops.push((size, to, from)),
        }
    }
    match source.shape().element.bytes() {
        1 => copy_loops::<u8>(
            target.as_mut_slice(),
            to.offset,
            source.as_slice(),
            from.offset,
            &loops,
        ),
        2 => copy_loops::<u16>(
            target.as_mut_slice(),
            to.offset,
            source.as_slice(),
            from.offset,
            &loops,
        ),
        4 => copy_loops::<u32>(
            target.as_mut_slice(),
            to.offset,
            source.as_slice(),
            from.offset,
            &loops,
        ),
        8 => copy_loops::<u64>(
            target.as_mut_slice(),
            to.offset,
            source.as_slice(),
            from.offset,
            &loops,
        ),
        _ => copy_loops::<[u64; 2]>(
            target.as_mut_slice(),
            to.offset,
            source.as_slice(),
            from.offset,
            &loops,
        ),
    }
}

fn copy_loops<T: Pod>(
    target: &mut [T],
    to: isize,
    source: &[T],
    from: isize,
    loops: &[(isize, isize, isize)],
) {
    match *loops {
        [] => {}
        [(size, 1, 1)] => target[to as usize..][..size as usize]
            .copy_from_slice(&source[from as usize..][..size as usize]),
        [(size, 1, 0)] => target[to as usize..][..size as usize].fill(source[from as usize]),
        [(size, to_step, from_step)] => {
            (0..size).for_each(|i| {
                target[(to + i * to_step) as usize] = source[(from + i * from_step) as usize]
            });
        }
        // A transposition, in strips whose lines of the source stay in the cache.
        [outer @ (_, _, 1), (size, 1, from_step)] if size > STRIP && from_step > 1 => {
            for first in (0..size).step_by(STRIP as usize) {
                let strip = (STRIP.min(size - first), 1, from_step);
                copy_loops(
                    target,
                    to + first,
                    source,
                    from + first * from_step,
                    &[outer, strip],
                );
            }
        }
        [(size, to_step, from_step), ref inner @ ..] => {
            (0..size).for_each(|i| {
                copy_loops(
                    target,
                    to + i * to_step,
                    source,
                    from + i * from_step,
                    inner,
                )
            });
        }
    }
}

pub fn broadcast(x: &Literal, dimensions: &[usize], dims: &[usize]) -> Literal {
    let mut view = View {
        offset: 0,
        strides: vec![0; dims.len()],
    };
    for ((&to, &size), stride) in dimensions
        .iter()
        .zip(&x.shape().dims)
        .zip(View::of(x.shape()).strides)
    {
        view.strides[to] = if size == 1 { 0 } else { stride };
    }
    view.read(x, dims)
}

pub fn transpose(x: &Literal, permutation: &[usize]) -> Literal {
    if permutation.is_sorted() {
        return x.clone();
    }
    View::of(x.shape())
        .pick(permutation)
        .read(x, &pick(&x.shape().dims, permutation))
}

/// An array of the same shape whose bytes are `x` laid out as `layout` says.
pub fn to_memory(x: &Literal, layout: &Layout) -> Literal {
    transpose(x, &layout.major_to_minor()).reinterpreted(x.shape().clone())
}

/// Undoes [`to_memory`].
pub fn from_memory(memory: &Literal, layout: &Layout) -> Literal {
    let shape = memory.shape();
    let order = layout.major_to_minor();
    transpose(
        &memory.reinterpreted(ArrayShape::new(shape.element, pick(&shape.dims, &order))),
        &inverse(&order),
    )
}

pub(super) fn reverse(x: &Literal, dimensions: &[usize]) -> Literal {
    let mut view = View::of(x.shape());
    let dims = &x.shape().dims;
    dimensions
        .iter()
        .for_each(|&dim| view.step(dim, dims[dim].saturating_sub(1), -1));
    view.read(x, dims)
}

pub(super) fn slice(x: &Literal, slices: &[SliceDim]) -> Literal {
    let mut view = View::of(x.shape());
    slices
        .iter()
        .enumerate()
        .for_each(|(dim, slice)| view.step(dim, slice.start, slice.stride as isize));
    view.read(
        x,
        &slices
            .iter()
            .map(|slice| (slice.limit - slice.start).div_ceil(slice.stride))
            .collect::<Vec<_>>(),
    )
}

/// Part `n` of `count` equal parts of a dimension.
pub(super) fn chunk(x: &Literal, dimension: usize, n: usize, count: usize) -> Literal {
    let mut dims = x.shape().dims.clone();
    dims[dimension] /= count;
    let mut view = View::of(x.shape());
    view.step(dimension, n * dims[dimension], 1);
    view.read(x, &dims)
}

pub(super) fn pad(x: &Literal, value: &Literal, padding: &[PadDim], dims: &[usize]) -> Literal {
    let mut y = broadcast(value, &[], dims);
    let mut from = View::of(x.shape());
    let mut to = View::of(y.shape());
    let mut kept = Vec::new();
    for (dim, pad) in padding.iter().enumerate() {
        let range = pad.kept(x.shape().dims[dim]);
        if range.is_empty() {
            return y;
        }
        from.step(dim, range.start, 1);
        to.step(
            dim,
            (pad.low + (range.start * (pad.interior + 1)) as i64) as usize,
            pad.interior as isize + 1,
        );
        kept.push(range.len());
    }
    copy(&mut y, &to, x, &from, &kept);
    y
}

pub(super) fn concatenate(parts: &[Literal], dimension: usize, shape: &ArrayShape) -> Literal {
    let mut y = Literal::zeros(shape.clone());
    let mut to = View::of(shape);
    for part in parts {
        copy(
            &mut y,
            &to,
            part,
            &View::of(part.shape()),
            &part.shape().dims,
        );
        to.step(dimension, part.shape().dims[dimension], 1);
    }
    y
}
