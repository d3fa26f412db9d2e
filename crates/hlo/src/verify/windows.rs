//! Shape rules for products, reductions and transforms.

use super::indexing::{padded_size, step};
use super::require;
use super::rules::{Operands, distinct, one_or_tuple, same_dims, scalar};
use crate::*;

/// How many positions a window takes in each dimension.
pub fn slide(dims: &[usize], window: &[WindowDim]) -> Result<Vec<usize>> {
    require!(
        window.len() == dims.len(),
        "the window has {} dimension(s), not {}",
        window.len(),
        dims.len()
    );
    let positions = |(&size, w): (&usize, &WindowDim)| {
        require!(w.size as i64 >= 1, "a window's size must be at least 1");
        step(w.stride, "a stride")?;
        step(w.base_dilation, "a dilation")?;
        step(w.window_dilation, "a dilation")?;
        let room = padded_size(size, w.pad_low, w.pad_high, w.base_dilation)?
            - padded_size(w.size, 0, 0, w.window_dilation)?;
        Ok(usize::try_from(room).map_or(0, |room| room / w.stride + 1))
    };
    dims.iter().zip(window).map(positions).collect()
}

pub fn dot(operands: &Operands, d: &DotDims) -> Result<Vec<usize>> {
    let [lhs, rhs] = operands.arrays()?;
    distinct(&[&d.lhs_batch, &d.lhs_contracting], lhs.rank())?;
    distinct(&[&d.rhs_batch, &d.rhs_contracting], rhs.rank())?;
    for (kind, left, right) in [
        ("batch", &d.lhs_batch, &d.rhs_batch),
        ("contracting", &d.lhs_contracting, &d.rhs_contracting),
    ] {
        let left = pick(&lhs.dims, left);
        let right = pick(&rhs.dims, right);
        require!(
            left == right,
            "the {kind} dimensions have sizes {left:?} on the left and {right:?} on the right"
        );
    }
    Ok(infer::dot(&lhs.dims, &rhs.dims, d))
}

pub fn convolution(operands: &Operands, c: &Convolution) -> Result<Vec<usize>> {
    let [x, kernel] = operands.arrays()?;
    let rank = c.window.len() + 2;
    require!(
        x.rank() == rank && kernel.rank() == rank,
        "with this window, both operands must have rank {rank}"
    );
    for order in [c.input_order(), c.kernel_order(), c.output_order()] {
        require!(
            order.len() == rank,
            "the labels must name {rank} dimensions"
        );
        distinct(&[&order], rank)?;
    }
    let sizes = c.window.iter().map(|w| w.size).collect::<Vec<_>>();
    let spatial = pick(&kernel.dims, &c.kernel_spatial);
    require!(
        sizes == spatial,
        "the window is {sizes:?}, but the kernel is {spatial:?}"
    );
    step(c.feature_groups, "a group count")?;
    step(c.batch_groups, "a group count")?;
    require!(
        c.feature_groups == 1 || c.batch_groups == 1,
        "features and batch cannot both be grouped"
    );
    let features = x.dims[c.input_feature];
    let wanted = kernel.dims[c.kernel_input_feature].saturating_mul(c.feature_groups);
    require!(
        features == wanted,
        "the input has {features} features, but the kernel takes {wanted}"
    );
    let batch = x.dims[c.input_batch];
    let outputs = kernel.dims[c.kernel_output_feature];
    let divides = batch % c.batch_groups == 0 && outputs % (c.feature_groups * c.batch_groups) == 0;
    require!(
        divides,
        "the group count does not divide the batch or the output features"
    );
    let sizes = [batch / c.batch_groups, outputs]
        .into_iter()
        .chain(slide(&pick(&x.dims, &c.input_spatial), &c.window)?);
    let mut dims = vec![0; rank];
    c.output_order()
        .into_iter()
        .zip(sizes)
        .for_each(|(dim, size)| dims[dim] = size);
    Ok(dims)
}

pub fn reduction(
    operands: &Operands,
    reducer: ComputationId,
    reduced: impl Fn(&[usize]) -> Result<Vec<usize>>,
) -> Result<Shape> {
    let arrays = operands.all_arrays()?;
    require!(
        arrays.len() % 2 == 0,
        "it takes N arrays and N initial values"
    );
    let (inputs, initial) = arrays.split_at(arrays.len() / 2);
    same_dims(inputs)?;
    for (x, initial) in inputs.iter().zip(initial) {
        require!(
            **initial == ArrayShape::scalar(x.element),
            "the initial value for {x} must be {}[]",
            x.element
        );
    }
    operands.expect_reducer(reducer, inputs)?;
    let dims = reduced(&inputs[0].dims)?;
    Ok(one_or_tuple(
        inputs
            .iter()
            .map(|x| Shape::array(x.element, dims.clone()))
            .collect(),
    ))
}

pub fn select_and_scatter(
    operands: &Operands,
    window: &[WindowDim],
    select: ComputationId,
    scatter: ComputationId,
) -> Result<Shape> {
    let [x, source, initial] = operands.arrays()?;
    let wanted = ArrayShape::new(x.element, slide(&x.dims, window)?);
    require!(*source == wanted, "the source must be {wanted}");
    require!(
        *initial == ArrayShape::scalar(x.element),
        "the initial value must be {}[]",
        x.element
    );
    operands.expect_call(select, &[&scalar(x.element); 2], &scalar(ElementType::Pred))?;
    operands
        .expect_reducer(scatter, &[x])
        .map(|()| x.clone().into())
}

pub fn fft(x: &ArrayShape, fft: &Fft) -> Result<ArrayShape> {
    let Some(&last) = fft.lengths.last().filter(|_| fft.lengths.len() <= x.rank()) else {
        return Err(Error::malformed(format!(
            "it must have at least one length, and at most {}",
            x.rank()
        )));
    };
    let part = x.element.part();
    let Some(complex) = part.complex() else {
        return Err(Error::malformed(format!("fft does not take {part}")));
    };
    let side = |element, size: usize| {
        let mut dims = [&x.dims[..x.rank() - fft.lengths.len()], &fft.lengths].concat();
        dims[x.rank() - 1] = size;
        ArrayShape::new(element, dims)
    };
    let half = if last == 0 { 0 } else { last / 2 + 1 };
    let [operand, result] = match fft.kind {
        FftKind::Forward | FftKind::Inverse => [side(complex, last), side(complex, last)],
        FftKind::FromReal => [side(part, last), side(complex, half)],
        FftKind::ToReal => [side(complex, half), side(part, last)],
    };
    require!(
        *x == operand,
        "with these lengths, the operand must be {operand}"
    );
    Ok(result)
}
