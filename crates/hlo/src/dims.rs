//! The attributes that say what an operation does with each dimension.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SliceDim {
    pub start: usize,
    pub limit: usize,
    pub stride: usize,
}

/// Negative edges cut elements off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PadDim {
    pub low: i64,
    pub high: i64,
    pub interior: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowDim {
    pub size: usize,
    pub stride: usize,
    pub pad_low: i64,
    pub pad_high: i64,
    /// Spreads the input (`lhs_dilate`).
    pub base_dilation: usize,
    /// Spreads the window (`rhs_dilate`).
    pub window_dilation: usize,
    pub reversed: bool,
}

impl PadDim {
    /// The padded size of a dimension.
    pub fn size(&self, size: usize) -> usize {
        (self.low + (size + size.saturating_sub(1) * self.interior) as i64 + self.high).max(0)
            as usize
    }

    /// The elements of a dimension that negative edges leave.
    pub fn kept(&self, size: usize) -> std::ops::Range<usize> {
        let cut = |edge: i64| (edge.min(0).unsigned_abs() as usize).div_ceil(self.interior + 1);
        cut(self.low)..size.saturating_sub(cut(self.high))
    }
}

impl WindowDim {
    /// What happens to the input before the window slides over it.
    pub fn padding(&self) -> PadDim {
        PadDim {
            low: self.pad_low,
            high: self.pad_high,
            interior: self.base_dilation - 1,
        }
    }

    /// Stride 1, with no padding or dilation.
    pub fn of_size(size: usize) -> Self {
        Self {
            size,
            stride: 1,
            pad_low: 0,
            pad_high: 0,
            base_dilation: 1,
            window_dilation: 1,
            reversed: false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct DotDims {
    pub lhs_batch: Vec<usize>,
    pub rhs_batch: Vec<usize>,
    pub lhs_contracting: Vec<usize>,
    pub rhs_contracting: Vec<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// One for each spatial dimension.
    pub window: Vec<WindowDim>,
    pub input_batch: usize,
    pub input_feature: usize,
    pub input_spatial: Vec<usize>,
    pub kernel_input_feature: usize,
    pub kernel_output_feature: usize,
    pub kernel_spatial: Vec<usize>,
    pub output_batch: usize,
    pub output_feature: usize,
    pub output_spatial: Vec<usize>,
    pub feature_groups: usize,
    pub batch_groups: usize,
}

/// How gather and scatter pair a window of the operand with each index vector.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct IndexDims {
    /// The dimensions of the result (gather's `offset_dims`) or updates (`update_window_dims`) that
    /// span a window.
    pub window_dims: Vec<usize>,
    /// The operand's dimensions that the window lacks (`collapsed_slice_dims`,
    /// `inserted_window_dims`).
    pub collapsed_dims: Vec<usize>,
    /// The operand's dimension for each part of an index vector (`start_index_map`,
    /// `scatter_dims_to_operand_dims`).
    pub index_map: Vec<usize>,
    pub operand_batching_dims: Vec<usize>,
    pub indices_batching_dims: Vec<usize>,
    /// May equal the rank of the indices, for vectors of one element.
    pub index_vector_dim: usize,
}

impl DotDims {
    pub fn lhs_free(&self, rank: usize) -> Vec<usize> {
        other_dims(rank, &[&self.lhs_batch, &self.lhs_contracting])
    }

    pub fn rhs_free(&self, rank: usize) -> Vec<usize> {
        other_dims(rank, &[&self.rhs_batch, &self.rhs_contracting])
    }
}

impl Convolution {
    /// Batch, feature, then the spatial dimensions.
    pub fn input_order(&self) -> Vec<usize> {
        [
            &[self.input_batch, self.input_feature],
            &self.input_spatial[..],
        ]
        .concat()
    }

    /// Output feature, input feature, then the spatial dimensions.
    pub fn kernel_order(&self) -> Vec<usize> {
        [
            &[self.kernel_output_feature, self.kernel_input_feature],
            &self.kernel_spatial[..],
        ]
        .concat()
    }

    /// Batch, feature, then the spatial dimensions.
    pub fn output_order(&self) -> Vec<usize> {
        [
            &[self.output_batch, self.output_feature],
            &self.output_spatial[..],
        ]
        .concat()
    }
}

impl IndexDims {
    /// The operand's dimension for each of `window_dims`.
    pub fn spanned_dims(&self, operand_rank: usize) -> Vec<usize> {
        other_dims(
            operand_rank,
            &[&self.collapsed_dims, &self.operand_batching_dims],
        )
    }
}

/// The sizes or strides of the dimensions that `which` names.
pub fn pick<T: Copy>(values: &[T], which: &[usize]) -> Vec<T> {
    which.iter().map(|&dim| values[dim]).collect()
}

/// The permutation that undoes `permutation`.
pub fn inverse(permutation: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; permutation.len()];
    permutation
        .iter()
        .enumerate()
        .for_each(|(position, &dim)| inverse[dim] = position);
    inverse
}

/// The dimensions below `rank` that none of the lists names, in order.
pub fn other_dims(rank: usize, lists: &[&[usize]]) -> Vec<usize> {
    (0..rank)
        .filter(|dim| !lists.iter().any(|list| list.contains(dim)))
        .collect()
}
