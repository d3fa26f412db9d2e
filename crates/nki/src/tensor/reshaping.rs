//! Views with other dimensions, or another type.

use std::ops::Range;

use super::Tensor;
use crate::layout::{dense, regrouped, rounds};
use crate::types::{self, DType};
use crate::{Axes, Axis, Result, Shape};

impl Tensor {
    fn replaced(&self, dims: Range<usize>, axes: &[Axis]) -> Tensor {
        let mut all = Axes::from_slice(&self.axes[..dims.start]);
        all.extend_from_slice(axes);
        all.extend_from_slice(&self.axes[dims.end..]);
        self.with_axes(all)
    }

    pub fn slice(&self, dim: i64, start: i64, end: i64, step: i64) -> Result<Tensor> {
        let dim = self.dimension(dim, 0)?;
        ensure!(
            0 <= start && start < end && end <= self.axes[dim].count && step >= 1,
            "{start}:{end}:{step} is out of range for dimension {dim} of shape {}",
            self.shape()
        );
        let mut indexer = self.indexer();
        indexer.skip_to(dim);
        indexer.slice(start, (end - start - 1) / step + 1, step)?;
        indexer.finish()
    }

    pub fn permute(&self, dims: &Shape) -> Result<Tensor> {
        let rank = self.rank() as i64;
        ensure!(
            dims.len() == self.rank() && (0..rank).all(|dim| dims.contains(&dim)),
            "{dims} is not an order of the dimensions of shape {}",
            self.shape()
        );
        if dims.first().is_some_and(|&first| first != 0) {
            self.free_dimension(0, 0)?;
        }
        Ok(self.with_axes(dims.iter().map(|&dim| self.axes[dim as usize]).collect()))
    }

    pub fn broadcast(&self, dim: i64, size: i64) -> Result<Tensor> {
        let dim = self.free_dimension(dim, 0)?;
        ensure!(
            self.axes[dim].count == 1 && size >= 1,
            "dimension {dim} of shape {} cannot be broadcast to {size}",
            self.shape()
        );
        Ok(self.replaced(dim..dim + 1, &[Axis::new(size, 0)]))
    }

    pub fn expand_dim(&self, dim: i64) -> Result<Tensor> {
        let dim = self.free_dimension(dim, 1)?;
        let step = self.axes.get(dim).map_or(1, |inner| inner.extent());
        Ok(self.replaced(dim..dim, &[Axis::new(1, step)]))
    }

    pub fn squeeze_dim(&self, dim: i64) -> Result<Tensor> {
        let dim = self.free_dimension(dim, 0)?;
        ensure!(
            self.axes[dim].count == 1,
            "dimension {dim} of shape {} does not have size 1",
            self.shape()
        );
        Ok(self.replaced(dim..dim + 1, &[]))
    }

    pub fn reshape_dim(&self, dim: i64, shape: Shape) -> Result<Tensor> {
        let dim = match shape.len() {
            1 => self.dimension(dim, 0)?,
            _ => self.free_dimension(dim, 0)?,
        };
        let shape = shape.inferred(self.axes[dim].count)?;
        Ok(self.replaced(dim..dim + 1, &dense(&shape, self.axes[dim].step)))
    }

    /// Both dimensions are included.
    pub fn flatten_dims(&self, first: i64, last: i64) -> Result<Tensor> {
        let first = self.free_dimension(first, 0)?;
        let last = self.dimension(last, 0)?;
        let axes = self.axes.get(first..=last).filter(|axes| !axes.is_empty());
        let Some(flat) = axes.and_then(|axes| regrouped(axes, &[rounds(axes)])) else {
            refuse!(
                "dimensions {first} to {last} of the access pattern {:?} are not contiguous",
                self.pattern()
            );
        };
        Ok(self.replaced(first..last + 1, &flat))
    }

    pub fn reshape(&self, shape: Shape) -> Result<Tensor> {
        let shape = shape.inferred(self.size())?;
        let kept = usize::from(self.keeps_first());
        ensure!(
            kept == 0 || shape.first() == Some(&self.rows()),
            "{} cannot become {shape}: dimension 0 runs over partitions, and must stay as it is",
            self.shape()
        );
        let Some(axes) = regrouped(&self.axes[kept..], &shape[kept..]) else {
            refuse!(
                "the access pattern {:?} cannot take the shape {shape} without a copy",
                self.pattern()
            );
        };
        Ok(self.replaced(kept..self.rank(), &axes))
    }

    /// The same bits as another type, under the rules of `.view()`.
    pub fn view(&self, dtype: DType) -> Result<Tensor> {
        ensure!(
            self.is_direct(),
            "a view with a run-time index cannot change its type; call .view() before indexing"
        );
        ensure!(
            self.ends_in_a_run(),
            "the last dimension of the access pattern {:?} must be contiguous",
            self.pattern()
        );
        let mut view = self.recast(dtype)?;
        view.is_recast = dtype != self.home.dtype;
        Ok(view)
    }

    fn ends_in_a_run(&self) -> bool {
        let last = self.free_axes().last();
        last.is_none_or(|axis| axis.step == 1 || axis.count <= 1)
    }

    /// [`Tensor::view`] for our own use: a type of the same size suits any pattern.
    pub fn recast(&self, dtype: DType) -> Result<Tensor> {
        let mut view = self.clone();
        view.dtype = dtype;
        if view.free_axes().is_empty() {
            view.axes.push(Axis::UNIT);
        }
        let old = self.type_size();
        let new = types::size(dtype);
        if old == new {
            return Ok(view);
        }
        ensure!(
            self.is_direct() && self.ends_in_a_run(),
            "the last dimension must be contiguous, and the view have no run-time index"
        );
        let mut is_whole = true;
        let mut rescale = |amount: &mut i64, matters: bool| {
            let bytes = amount.saturating_mul(old);
            is_whole &= !matters || bytes % new == 0;
            *amount = bytes.div_euclid(new);
        };
        rescale(&mut view.start, true);
        if let [outer @ .., last] = &mut view.axes[usize::from(self.on_chip())..] {
            for axis in outer {
                rescale(&mut axis.step, axis.count > 1);
            }
            rescale(&mut last.count, true);
            last.step = 1;
        }
        ensure!(
            is_whole,
            "the access pattern {:?} at offset {} is not whole elements of {}",
            self.pattern(),
            self.offset(),
            types::name(dtype)
        );
        Ok(view)
    }
}
