//! Views by explicit strides, and views with a tile of indices.

use super::{IndexKind, Tensor};
use crate::types::{self, DType};
use crate::{Axes, Axis, Result};

/// More elements than any memory has, and few enough that sums of them cannot overflow.
const MOST_IN_A_PATTERN: u64 = 1 << 44;

/// The run-time part of a pattern.
pub struct RunTimeOffset<'a> {
    pub kind: IndexKind,
    pub index: &'a Tensor,
    /// The dimension whose step each unit of the index takes.
    pub dim: i64,
}

impl Tensor {
    /// `.ap()`. Also gives advice, if the pattern breaks a rule that public kernels break too.
    pub fn access_pattern(
        &self,
        axes: Axes,
        offset: i64,
        dtype: Option<DType>,
        run_time: Option<RunTimeOffset>,
    ) -> Result<(Tensor, Option<String>)> {
        let numbers = axes.iter().flat_map(|axis| [axis.count, axis.step]);
        ensure!(
            (numbers.chain([offset])).all(|number| number.unsigned_abs() <= MOST_IN_A_PATTERN),
            "the access pattern has a stride, a count or an offset that is past any memory"
        );
        let mut view = self.with_axes(axes);
        view.is_pattern = true;
        if let Some(dtype) = dtype {
            let bytes = self.start * self.type_size();
            ensure!(
                bytes % types::size(dtype) == 0,
                "the view does not start at a whole element of {}",
                types::name(dtype)
            );
            view.dtype = dtype;
            view.start = bytes / types::size(dtype);
        }
        let mut advice = None;
        if self.on_chip() {
            advice = self.across_partitions(&mut view, offset)?;
        } else {
            view.start += offset;
        }
        if let Some(RunTimeOffset { kind, index, dim }) = run_time {
            ensure!(
                kind == IndexKind::Scalar || (!self.on_chip() && dim == 0),
                "`vector_offset` indexes dimension 0 of a tensor in HBM"
            );
            let dim = match self.on_chip() {
                true => self.free_dimension(dim, 0)?,
                false => self.dimension(dim, 0)?,
            };
            let step = self.axes[dim].step;
            view.indirection = self.clone().indexed(kind, index, step)?.indirection;
            if kind == IndexKind::Vector {
                // The index alone chooses each row, so the first stride is ignored, even if it is 0.
                view.axes[0].step = step.max(1);
            }
        }
        Ok((view, advice))
    }

    /// Turns the first stride and the offset of a pattern, which count elements, into partitions.
    fn across_partitions(&self, view: &mut Tensor, offset: i64) -> Result<Option<String>> {
        let Axis {
            count,
            step: stride,
        } = view.axes[0];
        // A pattern on a slice may count that slice's own elements in each partition.
        let own = self.elements().saturating_mul(self.type_size()) / view.type_size();
        let row = if stride == own && own > 0 {
            own
        } else {
            view.row()
        };
        ensure!(
            row != 0 && (stride % row == 0 || count == 1),
            "the first stride is {stride}, but must be the {row} elements that each partition has"
        );
        if offset >= 0 {
            view.partition += offset / row;
            view.start += offset % row;
        } else {
            view.start += offset;
        }
        view.axes[0].step = match count {
            1 => 1,
            _ => (stride / row).saturating_mul(self.axes[0].step),
        };
        Ok((stride != row && count > 1).then(|| {
            format!(
                "the first stride is {stride}, but an access pattern takes consecutive \
                 partitions, so it must be {row}"
            )
        }))
    }

    /// For each partition of `index`, the row that it names.
    pub fn vector_select(&self, dim: i64, index: &Tensor) -> Result<Tensor> {
        ensure!(
            dim == 0 && !self.on_chip() && self.rank() > 0,
            "it selects along dimension 0 of a tensor in HBM"
        );
        let step = self.axes[0].step;
        let mut view = self.clone().indexed(IndexKind::Vector, index, step)?;
        view.axes[0].count = index.rows();
        Ok(view)
    }

    pub fn is_recast(&self) -> bool {
        self.is_recast
    }

    /// The elements at offsets that are listed down each group of partitions of `index`.
    pub fn indirect(&self, index: &Tensor, count: Option<i64>) -> Result<Tensor> {
        let view = self.clone().indexed(IndexKind::Elements, index, 1)?;
        ensure!(
            self.on_chip() && index.rank() == 2 && index.rows() == self.rows(),
            "the tensor must be on the chip, and the index have two dimensions and as many \
             partitions"
        );
        let count = count.unwrap_or(index.size());
        ensure!(count >= 1, "`num_elem` must be positive, not {count}");
        Ok(view.with_loops(&[Axis::run(count)], 0))
    }
}
