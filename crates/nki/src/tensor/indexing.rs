//! `tensor[...]`, one part of the key at a time.

use super::{IndexKind, Tensor};
use crate::{Axes, Axis, Result};

pub struct Indexer<'a> {
    source: &'a Tensor,
    /// The source's dimension to which the next part applies.
    dim: usize,
    /// The result, with the axes that it has so far.
    view: Tensor,
    /// A run-time index, and its step.
    run_time: Option<(Box<Tensor>, i64)>,
}

impl Tensor {
    pub fn indexer(&self) -> Indexer<'_> {
        Indexer {
            source: self,
            dim: 0,
            view: self.with_axes(Axes::new()),
            run_time: None,
        }
    }
}

impl Indexer<'_> {
    /// The size of the dimension to which the next part applies.
    pub fn size(&self) -> Result<i64> {
        match self.source.axes.get(self.dim) {
            Some(axis) => Ok(axis.count),
            None => refuse!(
                "a tensor of shape {} takes at most {} indices",
                self.source.shape(),
                self.source.rank()
            ),
        }
    }

    /// Takes whole dimensions up to this one.
    pub fn skip_to(&mut self, dim: usize) {
        let skipped = self.source.axes.get(self.dim..dim).unwrap_or_default();
        self.view.axes.extend_from_slice(skipped);
        self.dim += skipped.len();
    }

    /// `...`, which so many parts that each take a dimension follow.
    pub fn ellipsis(&mut self, following: usize) {
        self.skip_to(self.source.rank().saturating_sub(following));
    }

    /// `None`
    pub fn new_axis(&mut self) -> Result<()> {
        if self.view.axes.is_empty() {
            self.source.free_dimension(0, 1)?;
        }
        self.view.axes.push(Axis::new(1, 0));
        Ok(())
    }

    /// A slice, which has been clipped to [`Indexer::size`] as Python does.
    pub fn slice(&mut self, start: i64, count: i64, stride: i64) -> Result<()> {
        self.take(start, Some(count), stride)
    }

    /// An integer.
    pub fn at(&mut self, position: i64) -> Result<()> {
        let size = self.size()?;
        if !(-size..size).contains(&position) {
            return self.out_of_range(&position.to_string());
        }
        self.take(position.rem_euclid(size), None, 1)
    }

    /// `nl.ds`
    pub fn span(&mut self, start: i64, count: i64) -> Result<()> {
        if start < 0 || count < 0 || start.saturating_add(count) > self.size()? {
            return self.out_of_range(&format!("nl.ds({start}, {count})"));
        }
        self.take(start, Some(count), 1)
    }

    /// A run-time value as the position, or with a `count` as the start of `nl.ds`.
    pub fn at_run_time(&mut self, index: &Tensor, count: Option<i64>) -> Result<()> {
        self.size()?;
        ensure!(
            self.run_time.is_none(),
            "a view can have only one run-time index"
        );
        let dim = self.source.free_dimension(self.dim as i64, 0)?;
        self.run_time = Some((Box::new(index.clone()), self.source.axes[dim].step));
        match count {
            Some(count) => self.span(0, count),
            None => self.at(0),
        }
    }

    pub fn finish(mut self) -> Result<Tensor> {
        self.skip_to(self.source.rank());
        if self.view.rank() <= usize::from(self.view.on_chip()) {
            self.view.axes.push(Axis::UNIT);
        }
        match self.run_time {
            Some((index, step)) => self.view.indexed(IndexKind::Scalar, &index, step),
            None => Ok(self.view),
        }
    }

    fn out_of_range(&self, part: &str) -> Result<()> {
        refuse!(
            "{part} is out of range for dimension {} of shape {}",
            self.dim,
            self.source.shape()
        )
    }

    /// With no `count` the dimension goes, unless it is that of the partitions.
    fn take(&mut self, start: i64, mut count: Option<i64>, stride: i64) -> Result<()> {
        let source = self.source;
        let axis = source.axes[self.dim];
        let follows_index = source.is_listed() || (source.has_vector() && self.dim == 0);
        ensure!(
            !follows_index || (count == Some(axis.count) && (stride == 1 || axis.count == 1)),
            "dimension {} follows a run-time index, and cannot be sliced",
            self.dim
        );
        let moved = start.saturating_mul(axis.step);
        if self.dim == 0 && source.on_chip() {
            self.view.partition = self.view.partition.saturating_add(moved);
            count = count.or(Some(1));
        } else {
            self.view.start = self.view.start.saturating_add(moved);
        }
        if let Some(count) = count {
            let step = axis.step.saturating_mul(stride);
            self.view.axes.push(Axis::new(count, step));
        }
        self.dim += 1;
        Ok(())
    }
}
