//! Putting elements that lie in another order into C order.

/// One dimension of the result, and the distance in `data` from one of its elements to the next.
struct Axis {
    count: usize,
    stride_bytes: usize,
    index: usize,
}

/// The array of `shape` whose element `i` lies at `i · strides` in `data`. `None` if one would lie
/// outside it, or if the array is larger than `data`.
pub fn gather(
    data: &[u8],
    element_size: usize,
    shape: &[usize],
    strides: &[usize],
) -> Option<Vec<u8>> {
    let length = shape
        .iter()
        .try_fold(element_size, |bytes, &count| bytes.checked_mul(count))?;
    if length == 0 {
        return Some(Vec::new());
    }
    if length > data.len() || shape.len() != strides.len() {
        return None;
    }
    let mut axes = Vec::new();
    let mut end = element_size;
    for (&count, &stride) in shape.iter().zip(strides).filter(|(count, _)| **count > 1) {
        let stride_bytes = stride.checked_mul(element_size)?;
        end = end
            .checked_add(stride_bytes.checked_mul(count - 1)?)
            .filter(|&end| end <= data.len())?;
        axes.push(Axis {
            count,
            stride_bytes,
            index: 0,
        });
    }
    let mut run = element_size;
    while let Some(axis) = axes.pop_if(|axis| axis.stride_bytes == run) {
        run *= axis.count;
    }
    let mut ordered = Vec::with_capacity(length);
    let mut at = 0;
    while ordered.len() < length {
        ordered.extend_from_slice(&data[at..at + run]);
        for axis in axes.iter_mut().rev() {
            axis.index += 1;
            at += axis.stride_bytes;
            if axis.index < axis.count {
                break;
            }
            axis.index = 0;
            at -= axis.stride_bytes * axis.count;
        }
    }
    Some(ordered)
}

/// The strides, in elements, of an array in C order.
pub fn c_strides(shape: &[usize]) -> Vec<usize> {
    let elements = |counts: &[usize]| {
        counts
            .iter()
            .fold(1usize, |product, &count| product.saturating_mul(count))
    };
    (1..=shape.len())
        .map(|next| elements(&shape[next..]))
        .collect()
}

/// The data is taken as an array of `shape`, whose dimension `permutation[i]` becomes dimension
/// `i`.
#[derive(Clone, Debug, PartialEq)]
pub struct Transpose {
    pub shape: Vec<usize>,
    pub permutation: Vec<usize>,
}

impl Transpose {
    fn permuted(&self, values: &[usize]) -> Vec<usize> {
        self.permutation.iter().map(|&from| values[from]).collect()
    }

    /// `data` is a whole array of the shape, with elements of any size.
    pub fn apply(&self, data: &[u8]) -> Vec<u8> {
        let element_size = data
            .len()
            .checked_div(self.shape.iter().product())
            .unwrap_or(0);
        gather(
            data,
            element_size,
            &self.permuted(&self.shape),
            &self.permuted(&c_strides(&self.shape)),
        )
        .expect("a permutation stays inside its array")
    }

    pub fn inverse(&self) -> Transpose {
        let mut permutation = vec![0; self.permutation.len()];
        self.permutation
            .iter()
            .enumerate()
            .for_each(|(to, &from)| permutation[from] = to);
        Transpose {
            shape: self.permuted(&self.shape),
            permutation,
        }
    }
}
