//! Dots and convolutions, as matrix products. Sums are kept in f32, in f64, or in 64-bit integers
//! that wrap.

use std::num::Wrapping;

use bytemuck::Pod;
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, Axis, LinalgScalar, Slice};

use super::layout::{self, View, copy, transpose};
use super::{convert, fits};
use crate::*;

/// The elements of a convolution's input that are gathered at a time.
const PATCH_ELEMENTS: usize = 1 << 19;
/// The elements of a narrow second operand that are widened at a time, so that a model's weights
/// never are whole.
const BLOCK_ELEMENTS: usize = 1 << 18;
/// With fewer, the matrix product spends its time on loading its sums.
const LEAST_BLOCK_ROWS: usize = 64;

pub fn product(op: &Op, x: &[Literal], shape: &ArrayShape, bf16: bool) -> Result<Literal> {
    let elements = [x[0].shape().element, x[1].shape().element, shape.element];
    let sum = match elements {
        _ if elements.contains(&ElementType::F64) => ElementType::F64,
        _ if elements.iter().any(|element| element.is_float()) => ElementType::F32,
        _ => ElementType::S64,
    };
    let [a, b] = [&x[0], &x[1]].map(|x| match x.shape().element {
        ElementType::F32 | ElementType::F64 if bf16 => convert(x, ElementType::Bf16),
        _ => x.clone(),
    });
    let y = match op {
        _ if a.shape().count() == 0 || b.shape().count() == 0 => Literal::zeros(shape.clone()),
        Op::Dot(dims) => dot(&a, &b, dims, sum).reinterpreted(shape.with_element(sum)),
        Op::Convolution(c) => convolution(&convert(&a, sum), &convert(&b, sum), c, &shape.dims)?,
        _ => unreachable!("only products come here"),
    };
    Ok(convert(&y, shape.element))
}

/// `[batch, m, k]` by `[batch, k, n]`, or by `[batch, n, k]` if `transposed`. Sums have the type of
/// `a`.
fn matmul(a: &Literal, b: &Literal, [batch, m, k, n]: [usize; 4], transposed: bool) -> Literal {
    fn typed<T: Pod + LinalgScalar>(
        a: &Literal,
        b: &Literal,
        y: &mut Literal,
        [m, k, n]: [usize; 3],
        transposed: bool,
    ) {
        let [rows, columns] = if transposed { [n, k] } else { [k, n] };
        let is_wide = b.shape().element == a.shape().element;
        let block_rows = if is_wide {
            rows
        } else {
            (BLOCK_ELEMENTS / columns).max(LEAST_BLOCK_ROWS)
        };
        let matrices = a
            .as_slice::<T>()
            .chunks(m * k)
            .zip(y.as_mut_slice::<T>().chunks_mut(m * n));
        for (number, (left, y)) in matrices.enumerate() {
            let left = ArrayView2::from_shape((m, k), left).expect("a whole chunk");
            let mut y = ArrayViewMut2::from_shape((m, n), y).expect("a whole chunk");
            for first in (0..rows).step_by(block_rows) {
                let span = first..rows.min(first + block_rows);
                let start = (number * rows + first) * columns;
                let widened;
                let block = if is_wide {
                    &b.as_slice::<T>()[start..][..span.len() * columns]
                } else {
                    let block = View {
                        offset: start as isize,
                        strides: vec![1],
                    }
                    .read(b, &[span.len() * columns]);
                    widened = convert(&block, a.shape().element);
                    widened.as_slice()
                };
                let block =
                    ArrayView2::from_shape((span.len(), columns), block).expect("whole rows");
                let span = Slice::from(span);
                if transposed {
                    general_mat_mul(
                        T::one(),
                        &left,
                        &block.t(),
                        T::zero(),
                        &mut y.slice_axis_mut(Axis(1), span),
                    );
                } else {
                    general_mat_mul(
                        T::one(),
                        &left.slice_axis(Axis(1), span),
                        &block,
                        T::one(),
                        &mut y,
                    );
                }
            }
        }
    }
    let mut y = Literal::zeros(ArrayShape::new(a.shape().element, [batch, m, n]));
    match a.shape().element {
        ElementType::F32 => typed::<f32>(a, b, &mut y, [m, k, n], transposed),
        ElementType::F64 => typed::<f64>(a, b, &mut y, [m, k, n], transposed),
        _ => typed::<Wrapping<i64>>(a, b, &mut y, [m, k, n], transposed),
    }
    y
}

/// Gives `[batch, lhs free, rhs free]`. Only the smaller operand is widened whole.
fn dot(a: &Literal, b: &Literal, d: &DotDims, sum: ElementType) -> Literal {
    if a.shape().count() > b.shape().count() && a.shape().count() > BLOCK_ELEMENTS {
        let DotDims {
            lhs_batch,
            rhs_batch,
            lhs_contracting,
            rhs_contracting,
        } = d.clone();
        let mirrored = DotDims {
            lhs_batch: rhs_batch,
            rhs_batch: lhs_batch,
            lhs_contracting: rhs_contracting,
            rhs_contracting: lhs_contracting,
        };
        return transpose(&dot(b, a, &mirrored, sum), &[0, 2, 1]);
    }
    let left = d.lhs_free(a.shape().rank());
    let right = d.rhs_free(b.shape().rank());
    let size = |x: &Literal, dims: &[usize]| pick(&x.shape().dims, dims).iter().product();
    let sizes = [
        size(a, &d.lhs_batch),
        size(a, &left),
        size(a, &d.lhs_contracting),
        size(b, &right),
    ];
    let a = convert(
        &transpose(a, &[&d.lhs_batch[..], &left, &d.lhs_contracting].concat()),
        sum,
    );
    if [&d.rhs_batch[..], &right, &d.rhs_contracting]
        .concat()
        .is_sorted()
    {
        return matmul(&a, b, sizes, true);
    }
    matmul(
        &a,
        &transpose(b, &[&d.rhs_batch[..], &d.rhs_contracting, &right].concat()),
        sizes,
        false,
    )
}

/// Once the input is spread and padded, the elements under each tap of the kernel are a strided
/// view of it.
fn convolution(
    x: &Literal,
    kernel: &Literal,
    c: &Convolution,
    output_dims: &[usize],
) -> Result<Literal> {
    let element = x.shape().element;
    let x = padded(transpose(x, &c.input_order()), &c.window)?;
    let reversed: Vec<_> = (0..c.window.len())
        .filter(|&dim| c.window[dim].reversed)
        .map(|dim| dim + 2)
        .collect();
    let kernel = layout::reverse(&transpose(kernel, &c.kernel_order()), &reversed);
    let mut y = Literal::zeros(ArrayShape::new(
        element,
        pick(output_dims, &c.output_order()),
    ));
    let groups = c.feature_groups * c.batch_groups;
    let batch = y.shape().dims[0];
    let outputs = kernel.shape().dims[0] / groups;
    let tap_dims = &kernel.shape().dims[1..];

    let input = View::of(x.shape()).strides;
    let output = View::of(y.shape()).strides;
    let group_stride = if c.batch_groups > 1 {
        batch as isize * input[0]
    } else {
        tap_dims[0] as isize * input[1]
    };
    let spatial = |step: fn(&WindowDim) -> usize| {
        c.window
            .iter()
            .zip(&input[2..])
            .map(move |(w, stride)| step(w) as isize * stride)
    };
    let tap_strides: Vec<_> = [input[1]]
        .into_iter()
        .chain(spatial(|w| w.window_dilation))
        .collect();
    let place_strides: Vec<_> = [input[0]]
        .into_iter()
        .chain(spatial(|w| w.stride))
        .collect();
    let place_dims = [&[batch], &y.shape().dims[2..]].concat();
    let taps: usize = tap_dims.iter().product();

    // A weight gradient has long rows of taps and few places; copies are fastest along the longer.
    let transposed = tap_dims.last() > place_dims.last();
    let split = usize::from(!transposed && place_dims.len() > 1);
    let slab = place_dims.iter().product::<usize>() / place_dims[split];
    fits(&ArrayShape::new(element, [groups, taps, slab]))?;
    let chunk = (PATCH_ELEMENTS / (groups * taps * slab)).max(256usize.div_ceil(slab));
    for first in (0..place_dims[split]).step_by(chunk) {
        let mut places = place_dims.clone();
        places[split] = chunk.min(place_dims[split] - first);
        let mut parts = [(tap_dims, &tap_strides[..]), (&places, &place_strides)];
        parts.rotate_left(transposed.into());
        let patches = View {
            offset: first as isize * place_strides[split],
            strides: [&[group_stride], parts[0].1, parts[1].1].concat(),
        };
        let patches = patches.read(&x, &[&[groups], parts[0].0, parts[1].0].concat());
        let sums = matmul(
            &kernel,
            &patches,
            [groups, outputs, taps, slab * places[split]],
            transposed,
        );

        let dims = [&[groups * outputs], &places[..]].concat();
        let mut to = View {
            offset: 0,
            strides: [&[output[1], output[0]], &output[2..]].concat(),
        };
        to.step(split + 1, first, 1);
        copy(
            &mut y,
            &to,
            &sums,
            &View::of(&ArrayShape::new(element, &dims[..])),
            &dims,
        );
    }
    Ok(transpose(&y, &inverse(&c.output_order())))
}

fn padded(x: Literal, window: &[WindowDim]) -> Result<Literal> {
    let padding: Vec<_> = [PadDim::default(); 2]
        .into_iter()
        .chain(window.iter().map(WindowDim::padding))
        .collect();
    if padding.iter().all(|pad| *pad == PadDim::default()) {
        return Ok(x);
    }
    let shape = ArrayShape::new(
        x.shape().element,
        padding
            .iter()
            .zip(&x.shape().dims)
            .map(|(pad, &size)| pad.size(size))
            .collect::<Vec<_>>(),
    );
    fits(&shape).map(|()| {
        layout::pad(
            &x,
            &Literal::scalar(shape.element, 0.0),
            &padding,
            &shape.dims,
        )
    })
}
