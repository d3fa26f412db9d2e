//! Tensors, which are strided views of a buffer.
//!
//! A tensor is a plain value, with every fact about its buffer that cannot change, so that a view is
//! made without the trace. On the chip, axis 0 runs over partitions, and its step counts partitions.
//! Every other step counts elements. Only a pattern can leave its buffer, so only patterns have their
//! bounds checked where they are used.

mod indexing;
mod patterns;
mod reshaping;

use std::fmt;
use std::sync::Arc;

pub use indexing::Indexer;
use opentrn_backend::ir::BufferId;
pub use patterns::RunTimeOffset;

use crate::layout::{dense, merged, rounds};
use crate::trace::TraceId;
use crate::types::{self, DType};
use crate::{Axes, Axis, Result, Shape};

/// Where a tensor lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    Sbuf,
    Psum,
    PrivateHbm,
    SharedHbm,
}

impl Memory {
    pub const ALL: [Memory; 4] = [
        Memory::Sbuf,
        Memory::Psum,
        Memory::PrivateHbm,
        Memory::SharedHbm,
    ];

    /// As in `nl.sbuf`.
    pub const fn name(self) -> &'static str {
        match self {
            Memory::Sbuf => "sbuf",
            Memory::Psum => "psum",
            Memory::PrivateHbm => "private_hbm",
            Memory::SharedHbm => "shared_hbm",
        }
    }

    pub const fn on_chip(self) -> bool {
        matches!(self, Memory::Sbuf | Memory::Psum)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name().to_uppercase())
    }
}

/// What all views of one allocation have in common.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Home {
    pub trace: TraceId,
    pub buffer: BufferId,
    /// In each partition.
    pub bytes: i64,
    /// Where in the buffer the tensor starts: its partition, and its byte.
    pub first_partition: u8,
    pub shift: u16,
    /// The partitions that it was made with.
    pub partitions: u8,
    pub dtype: DType,
    pub has_address: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexKind {
    /// One offset for the whole view.
    Scalar,
    /// One for each row of a tensor in HBM.
    Vector,
    /// One for each element, by `.indirect()`.
    Elements,
}

/// The part of a view's address that only the running program knows.
#[derive(Debug)]
pub(crate) struct Indirection {
    pub kind: IndexKind,
    pub index: Tensor,
    pub step_bytes: i64,
}

#[derive(Clone, Debug)]
pub struct Tensor {
    pub(crate) home: Home,
    pub(crate) memory: Memory,
    pub(crate) dtype: DType,
    pub(crate) axes: Axes,
    pub(crate) partition: i64,
    /// In elements, within a partition.
    pub(crate) start: i64,
    pub(crate) indirection: Option<Arc<Indirection>>,
    pub(crate) is_pattern: bool,
    /// Whether `.view()` gave it another type than its allocation's.
    pub(crate) is_recast: bool,
}

impl Tensor {
    /// One that has a shape and no memory, so that no instruction takes it.
    pub fn described(shape: &[i64], dtype: DType, memory: Memory) -> Result<Tensor> {
        let on_chip = usize::from(memory.on_chip());
        ensure!(
            shape.len() >= on_chip && shape.iter().all(|&size| size >= 0),
            "a tensor cannot have the shape {shape:?}"
        );
        Ok(Tensor::over(shape, dtype, memory))
    }

    /// All of an allocation that is yet to be made.
    pub(crate) fn over(shape: &[i64], dtype: DType, memory: Memory) -> Tensor {
        let mut axes = dense(shape, 1);
        let mut partitions = 1;
        if memory.on_chip() {
            axes[0].step = 1;
            partitions = u8::try_from(shape[0]).unwrap_or(u8::MAX);
        }
        let row = rounds(&axes[usize::from(memory.on_chip())..]);
        Tensor {
            home: Home {
                trace: TraceId::NONE,
                buffer: BufferId::default(),
                bytes: row.saturating_mul(types::size(dtype)),
                first_partition: 0,
                shift: 0,
                partitions,
                dtype,
                has_address: false,
            },
            memory,
            dtype,
            axes,
            partition: 0,
            start: 0,
            indirection: None,
            is_pattern: false,
            is_recast: false,
        }
    }

    pub fn memory(&self) -> Memory {
        self.memory
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    pub fn shape(&self) -> Shape {
        self.axes.iter().map(|axis| axis.count).collect()
    }

    pub fn rank(&self) -> usize {
        self.axes.len()
    }

    pub fn size(&self) -> i64 {
        rounds(&self.axes)
    }

    /// The size of dimension 0.
    pub fn rows(&self) -> i64 {
        self.axes.first().map_or(1, |axis| axis.count)
    }

    /// In each of those rows.
    pub fn elements(&self) -> i64 {
        rounds(self.axes.get(1..).unwrap_or_default())
    }

    pub fn on_chip(&self) -> bool {
        self.memory.on_chip()
    }

    pub(crate) fn in_sbuf(&self) -> bool {
        self.memory == Memory::Sbuf
    }

    pub(crate) fn in_psum(&self) -> bool {
        self.memory == Memory::Psum
    }

    pub(crate) fn type_name(&self) -> &'static str {
        types::name(self.dtype)
    }

    pub(crate) fn type_size(&self) -> i64 {
        types::size(self.dtype)
    }

    /// The chip's partition at which it starts.
    pub fn first_partition(&self) -> i64 {
        i64::from(self.home.first_partition) + self.partition
    }

    /// The partitions that its allocation has from the view's first one on.
    pub fn partitions_left(&self) -> i64 {
        i64::from(self.home.partitions) - self.partition
    }

    /// Where in its buffer's partitions it starts, in bytes.
    pub(crate) fn first_byte(&self) -> i64 {
        i64::from(self.home.shift) + self.start * self.type_size()
    }

    /// Elements in one partition of the allocation.
    pub(crate) fn row(&self) -> i64 {
        self.home.bytes / self.type_size()
    }

    /// The axes within a partition, which in HBM are all.
    pub(crate) fn free_axes(&self) -> &[Axis] {
        &self.axes[usize::from(self.on_chip())..]
    }

    /// In elements, as if the partitions lay one after another.
    pub fn strides(&self) -> Shape {
        let mut strides: Shape = self.axes.iter().map(|axis| axis.step).collect();
        if self.on_chip() {
            strides.0[0] = strides[0].saturating_mul(self.row());
        }
        strides
    }

    pub fn offset(&self) -> i64 {
        self.partition.saturating_mul(self.row()) + self.start
    }

    /// `[stride, count]` pairs.
    pub fn pattern(&self) -> Vec<[i64; 2]> {
        let strides = self.strides();
        let pair = |(&stride, axis): (&i64, &Axis)| [stride, axis.count];
        strides.iter().zip(&self.axes).map(pair).collect()
    }

    pub fn is_contiguous(&self) -> bool {
        matches!(
            merged(self.free_axes().iter().copied())[..],
            [] | [Axis { step: 1, .. }]
        )
    }

    pub fn index_kind(&self) -> Option<IndexKind> {
        self.indirection.as_ref().map(|each| each.kind)
    }

    pub fn index(&self) -> Option<&Tensor> {
        self.indirection.as_ref().map(|each| &each.index)
    }

    pub fn is_direct(&self) -> bool {
        self.indirection.is_none()
    }

    /// Whether it is an `.indirect()` view.
    pub fn is_listed(&self) -> bool {
        self.index_kind() == Some(IndexKind::Elements)
    }

    pub fn has_vector(&self) -> bool {
        self.index_kind() == Some(IndexKind::Vector)
    }

    /// Whether dimension 0 must stay apart from the others.
    pub(crate) fn keeps_first(&self) -> bool {
        self.on_chip() || self.has_vector()
    }

    /// Whether they walk the same elements, given the same run-time values.
    pub fn is_same_view(&self, other: &Tensor) -> bool {
        let place = |tensor: &Tensor| {
            let kept = usize::from(tensor.keeps_first());
            let loops = [&tensor.axes[..kept], &tensor.axes[kept..]];
            (
                tensor.home.trace,
                tensor.home.buffer,
                tensor.partition,
                tensor.start,
                loops.map(|axes| merged(axes.iter().copied())),
            )
        };
        place(self) == place(other)
            && match (self.index(), other.index()) {
                (Some(ours), Some(theirs)) => ours.is_same_view(theirs),
                (ours, theirs) => ours.is_none() && theirs.is_none(),
            }
    }

    /// The same first element, with other axes.
    pub(crate) fn with_axes(&self, axes: Axes) -> Tensor {
        Tensor {
            axes,
            indirection: self.indirection.clone(),
            ..*self
        }
    }

    /// The same rows, consecutive, with other loops in each, from `moved` elements further on.
    pub fn with_loops(&self, loops: &[Axis], moved: i64) -> Tensor {
        let mut axes = Axes::from_slice(if loops.is_empty() {
            &[Axis::UNIT]
        } else {
            loops
        });
        axes.insert(0, Axis::run(self.rows()));
        let mut view = self.with_axes(axes);
        view.start += moved;
        view
    }

    /// The view at index 0.
    pub(crate) fn direct(&self) -> Tensor {
        Tensor {
            axes: self.axes.clone(),
            indirection: None,
            ..*self
        }
    }

    /// Everything that the offsets of an `.indirect()` view can reach.
    pub fn table(&self) -> Tensor {
        self.direct()
            .with_loops(&[Axis::run(self.row() - self.start)], 0)
    }

    /// A part of one dimension, which the caller knows to exist.
    pub(crate) fn part(&self, dim: usize, first: i64, count: i64) -> Tensor {
        let mut view = self.clone();
        let moved = first * view.axes[dim].step;
        view.axes[dim].count = count;
        if dim == 0 && view.on_chip() {
            view.partition += moved;
        } else {
            view.start += moved;
        }
        view
    }

    /// Gives it a run-time index, each unit of which is `step` elements.
    pub(crate) fn indexed(mut self, kind: IndexKind, index: &Tensor, step: i64) -> Result<Tensor> {
        ensure!(
            self.is_direct(),
            "the view has a run-time index already, and can have only one"
        );
        ensure!(
            index.in_sbuf(),
            "a run-time index must be in SBUF, not in {}",
            index.memory
        );
        self.indirection = Some(Arc::new(Indirection {
            kind,
            index: index.clone(),
            step_bytes: step.saturating_mul(self.type_size()),
        }));
        Ok(self)
    }

    /// The position of a dimension, counted as Python does, among `extra` more than it has.
    pub fn dimension(&self, dim: i64, extra: usize) -> Result<usize> {
        let rank = (self.rank() + extra) as i64;
        ensure!(
            (-rank..rank).contains(&dim),
            "a tensor of shape {} has no dimension {dim}",
            self.shape()
        );
        Ok(dim.rem_euclid(rank) as usize)
    }

    /// As [`Tensor::dimension`], for a change that partitions cannot undergo.
    fn free_dimension(&self, dim: i64, extra: usize) -> Result<usize> {
        let position = self.dimension(dim, extra)?;
        ensure!(
            position > 0 || !self.keeps_first(),
            "dimension 0 runs over partitions, and cannot be changed in this way"
        );
        Ok(position)
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "NkiTensor(shape={}, dtype={}, buffer={})",
            self.shape(),
            self.type_name(),
            self.memory.name()
        )
    }
}
