//! Shape rules for the operations that move elements.

use super::require;
use super::rules::{Operands, array, distinct, one_or_tuple, same_dims};
use crate::*;

pub fn step(value: usize, what: &str) -> Result<()> {
    require!(value as i64 >= 1, "{what} must be at least 1");
    if value > limits::STEP {
        Err(Error::unsupported(format!("{what} above {}", limits::STEP)))
    } else {
        Ok(())
    }
}

/// A dimension's size once it is spread out and padded.
pub fn padded_size(size: usize, low: i64, high: i64, spacing: usize) -> Result<i128> {
    let spread = if size == 0 {
        0
    } else {
        (size as i128 - 1) * spacing as i128 + 1
    };
    if [spread, low.into(), high.into()]
        .iter()
        .any(|part| part.unsigned_abs() > limits::ELEMENTS as u128)
    {
        return Err(Error::unsupported("padding of more than 2^40 elements"));
    }
    Ok(spread + i128::from(low) + i128::from(high))
}

pub fn rearranged(op: &Op, x: &ArrayShape, declared: &Shape) -> Result<ArrayShape> {
    let one_each = |count: usize| {
        require!(
            count == x.rank(),
            "{count} dimension(s) are listed for an operand of rank {}",
            x.rank()
        );
        Ok(())
    };
    let dims = match op {
        Op::Broadcast { dimensions } => {
            let dims = &array(declared)?.dims;
            one_each(dimensions.len())?;
            distinct(&[dimensions], dims.len())?;
            for (from, (&size, &to)) in x.dims.iter().zip(dimensions).enumerate() {
                require!(
                    size == dims[to] || size == 1,
                    "dimension {from}, of size {size}, cannot become dimension {to}, of size {}",
                    dims[to]
                );
            }
            dims.clone()
        }
        Op::Transpose { permutation } => {
            one_each(permutation.len())?;
            distinct(&[permutation], x.rank())?;
            return Ok(infer::transposed(x, permutation));
        }
        Op::Reverse { dimensions } => distinct(&[dimensions], x.rank()).map(|()| x.dims.clone())?,
        Op::Slice(slices) => {
            one_each(slices.len())?;
            for (slice, &size) in slices.iter().zip(&x.dims) {
                step(slice.stride, "a stride")?;
                require!(
                    slice.start <= slice.limit && slice.limit <= size,
                    "[{}:{}] does not lie in a dimension of size {size}",
                    slice.start as i64,
                    slice.limit as i64
                );
            }
            return Ok(infer::sliced(x, slices));
        }
        _ => {
            let y = array(declared)?;
            require!(
                x.count() == y.count(),
                "the operand has {} elements and the result {}",
                x.count(),
                y.count()
            );
            y.dims.clone()
        }
    };
    Ok(ArrayShape::new(x.element, dims))
}

pub fn pad(operands: &Operands, padding: &[PadDim]) -> Result<ArrayShape> {
    let [x, value] = operands.arrays()?;
    require!(
        *value == ArrayShape::scalar(x.element),
        "the padding value must be {}[]",
        x.element
    );
    require!(
        padding.len() == x.rank(),
        "the padding has {} dimension(s), not {}",
        padding.len(),
        x.rank()
    );
    for (pad, &size) in padding.iter().zip(&x.dims) {
        step(pad.interior.wrapping_add(1), "interior padding plus 1")?;
        let size = padded_size(size, pad.low, pad.high, pad.interior + 1)?;
        require!(size >= 0, "the padding removes more than there is");
    }
    Ok(infer::padded(x, padding))
}

pub fn concatenate(operands: &Operands, dimension: usize) -> Result<ArrayShape> {
    let arrays = operands.all_arrays()?;
    let first = arrays[0];
    distinct(&[&[dimension]], first.rank())?;
    for part in &arrays[1..] {
        let fits = part.rank() == first.rank()
            && (0..part.rank()).all(|dim| dim == dimension || part.dims[dim] == first.dims[dim]);
        require!(
            fits && part.element == first.element,
            "{first} and {part} may differ only in dimension {dimension}"
        );
    }
    Ok(infer::concatenated(
        first,
        arrays[1..].iter().copied(),
        dimension,
    ))
}

/// A `dynamic-slice` of the given shape, or else a `dynamic-update-slice`.
pub fn dynamic_slice(operands: &Operands, slice: Option<&ArrayShape>) -> Result<ArrayShape> {
    let arrays = operands.all_arrays()?;
    let x = arrays[0];
    let leading = if slice.is_some() { 1 } else { 2 };
    require!(
        arrays.len() == leading + x.rank(),
        "it takes one start for each of {} dimension(s)",
        x.rank()
    );
    require!(
        arrays[leading..]
            .iter()
            .all(|start| start.rank() == 0 && start.element.is_integer()),
        "each start must be a scalar integer"
    );
    let part = slice.unwrap_or_else(|| arrays[1]);
    let fits = part.rank() == x.rank()
        && part
            .dims
            .iter()
            .zip(&x.dims)
            .all(|(part, whole)| part <= whole);
    require!(
        fits && part.element == x.element,
        "{part} does not fit in {x}"
    );
    Ok(slice.unwrap_or(x).clone())
}

/// Checks what gather and scatter share. Returns the sizes that index vectors are arranged in, and
/// the operand's dimensions that a window spans.
fn index_dims(
    d: &IndexDims,
    x: &ArrayShape,
    indices: &ArrayShape,
) -> Result<(Vec<usize>, Vec<usize>)> {
    require!(indices.element.is_integer(), "the indices must be integers");
    require!(
        d.index_vector_dim <= indices.rank(),
        "index_vector_dim exceeds the rank of the indices"
    );
    let length = indices.dims.get(d.index_vector_dim).copied().unwrap_or(1);
    require!(
        d.index_map.len() == length,
        "index vectors have {length} element(s), but {} are mapped to the operand",
        d.index_map.len()
    );
    distinct(&[&d.index_map, &d.operand_batching_dims], x.rank())?;
    distinct(&[&d.collapsed_dims, &d.operand_batching_dims], x.rank())?;
    distinct(&[&d.indices_batching_dims], indices.rank())?;
    let paired =
        pick(&x.dims, &d.operand_batching_dims) == pick(&indices.dims, &d.indices_batching_dims);
    require!(
        paired && !d.indices_batching_dims.contains(&d.index_vector_dim),
        "the batching dimensions do not pair up"
    );
    let batch = pick(
        &indices.dims,
        &other_dims(indices.rank(), &[&[d.index_vector_dim]]),
    );
    let spanned = d.spanned_dims(x.rank());
    require!(
        d.window_dims.len() == spanned.len(),
        "a window has {} dimension(s), but {} are listed",
        spanned.len(),
        d.window_dims.len()
    );
    require!(
        d.window_dims.is_sorted(),
        "the window's dimensions must be in order"
    );
    distinct(&[&d.window_dims], batch.len() + spanned.len())?;
    Ok((batch, spanned))
}

pub fn gather(operands: &Operands, gather: &Gather) -> Result<ArrayShape> {
    let [x, indices] = operands.arrays()?;
    let sizes = &gather.slice_sizes;
    let (mut dims, spanned) = index_dims(&gather.dims, x, indices)?;
    require!(
        sizes.len() == x.rank() && sizes.iter().zip(&x.dims).all(|(part, whole)| part <= whole),
        "the slice sizes {sizes:?} do not fit in {x}"
    );
    require!(
        (0..x.rank()).all(|dim| spanned.contains(&dim) || sizes[dim] <= 1),
        "a collapsed dimension's slice size must be 1"
    );
    gather
        .dims
        .window_dims
        .iter()
        .zip(spanned)
        .for_each(|(&at, dim)| dims.insert(at, sizes[dim]));
    Ok(ArrayShape::new(x.element, dims))
}

pub fn scatter(operands: &Operands, scatter: &Scatter) -> Result<Shape> {
    let arrays = operands.all_arrays()?;
    let d = &scatter.dims;
    require!(
        arrays.len() >= 3 && arrays.len() % 2 == 1,
        "it takes N arrays, indices and N updates"
    );
    let (targets, rest) = arrays.split_at(arrays.len() / 2);
    let x = targets[0];
    let updates = &rest[1..];
    same_dims(targets)?;
    same_dims(updates)?;
    require!(
        targets
            .iter()
            .zip(updates)
            .all(|(x, update)| x.element == update.element),
        "an update's type is not its array's"
    );
    let (batch, spanned) = index_dims(d, x, rest[0])?;
    let given = &updates[0].dims;
    let one_each = given.len() == batch.len() + spanned.len()
        && pick(given, &other_dims(given.len(), &[&d.window_dims])) == batch;
    require!(
        one_each,
        "the updates must hold one window for each of the {batch:?} index vectors"
    );
    require!(
        d.window_dims
            .iter()
            .zip(spanned)
            .all(|(&at, dim)| given[at] <= x.dims[dim]),
        "an update's window does not fit in {x}"
    );
    operands.expect_reducer(scatter.combiner, targets)?;
    Ok(one_or_tuple(
        targets.iter().map(|&x| x.clone().into()).collect(),
    ))
}
