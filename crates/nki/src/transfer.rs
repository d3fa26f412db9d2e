//! DMA between any two views, cut into the pieces that a descriptor or a DGE instruction describes.
//!
//! A side of a transfer is a [`Walk`], in which partitions, and the rows that a vector of indices
//! chooses, are loops like any other: one of them is a step of [`PITCH`]. The loops of both sides
//! are matched into one nest, and as few as need be are taken out of it and unrolled. Sides that
//! share no nest meet in a contiguous tensor in HBM, which shares one with any view.

use std::borrow::Cow;

use opentrn_backend::ir::{Op, Region};
use opentrn_isa::{Chip, Engine, rules};

use crate::fit::Start;
use crate::indirect::step_and_limit;
use crate::layout::{Paired, largest_factor, matched, merged, offsets, product, reach, split_long};
use crate::types::{self, DType};
use crate::{Axes, Axis, IndexKind, Memory, Result, Shape, Tensor, Trace};

/// A step of one partition, or of one index, among steps that count elements: above any of those.
const PITCH: i64 = 1 << 48;
const MOST_RUN_BYTES: i64 = rules::MOST_DGE_RUN_BYTES as i64;
const PARTITIONS: i64 = Chip::PARTITIONS as i64;
/// Every choice among this many loops of a nest is tried: 65,536 of them, which takes a few
/// milliseconds.
const MOST_LOOPS: usize = 16;

/// The verifier's limit for one transfer. Only a view that repeats its elements can pass it.
const MOST_ELEMENTS: i64 = 1 << 35;

/// What a transfer does beside copying.
#[derive(Clone, Copy, Default)]
pub(crate) struct Manner {
    /// Leaves out what a run-time index puts out of bounds.
    pub skip: bool,
    /// Adds to the destination. Only with a vector of indices.
    pub add: bool,
    pub engine: Option<Engine>,
}

impl Manner {
    fn skipping(skip: bool) -> Manner {
        Manner {
            skip,
            ..Manner::default()
        }
    }
}

#[derive(Clone)]
struct Walk<'a> {
    tensor: &'a Tensor,
    start: i64,
    loops: Axes,
}

impl<'a> Walk<'a> {
    fn of(tensor: &'a Tensor) -> Walk<'a> {
        let mut axes = tensor.axes.clone();
        if tensor.has_vector() {
            axes[0].step = PITCH;
        } else if tensor.on_chip() {
            axes[0].step = axes[0].step.saturating_mul(PITCH);
        }
        Walk {
            tensor,
            start: (tensor.partition.saturating_mul(PITCH)).saturating_add(tensor.start),
            loops: merged(axes),
        }
    }

    fn with(&self, loops: Axes, moved: i64) -> Walk<'a> {
        Walk {
            tensor: self.tensor,
            start: self.start.saturating_add(moved),
            loops,
        }
    }

    /// Whether its partitions are consecutive, and its outermost loop.
    fn is_regular(&self) -> bool {
        let suits = |(position, axis): (usize, &Axis)| {
            axis.step.unsigned_abs() < PITCH as u64 || (position == 0 && axis.step == PITCH)
        };
        self.loops.iter().enumerate().all(suits)
    }

    /// With a run that DGE can move as the last loop.
    fn around_a_run(&self) -> Walk<'a> {
        let mut loops = self.loops.clone();
        let count = match loops.last() {
            Some(&Axis { count, step: 1 }) => {
                loops.pop();
                count
            }
            _ => 1,
        };
        let run = largest_factor(count, MOST_RUN_BYTES / self.tensor.type_size());
        loops.extend((run < count).then_some(Axis::new(count / run, run)));
        loops.push(Axis::run(run));
        self.with(loops, 0)
    }

    /// Whether one DGE instruction can make it.
    fn is_describable(&self) -> bool {
        let loops = self.around_a_run().loops;
        let outer = &loops[..loops.len() - 1];
        self.is_regular()
            && outer.len() <= rules::MOST_DGE_LOOPS
            && outer
                .iter()
                .all(|axis| axis.count <= rules::MOST_COUNT.into())
    }
}

/// A transfer as few usable ones: the two sides of the first, and the loops that repeat it.
fn pieces<'a>(
    sides: [Walk<'a>; 2],
    is_usable: fn(&Walk<'a>) -> bool,
) -> Option<([Walk<'a>; 2], Vec<Paired>)> {
    if sides.iter().all(is_usable) {
        return Some((sides, Vec::new()));
    }
    let nest = matched(&sides[0].loops, &sides[1].loops)?;
    // A choice has a bit for each of the innermost loops, which is set if that loop is taken out.
    // Any further loops are always taken out.
    let nest = &nest;
    let loops = |choice: u32, is_out: bool| {
        let positions = (0..nest.len()).rev().zip(nest);
        let chosen =
            positions.filter(move |&(n, _)| (n >= MOST_LOOPS || choice >> n & 1 == 1) == is_out);
        chosen.map(|(_, each)| *each)
    };
    let inside = |choice| {
        [0, 1].map(|side| {
            sides[side].with(merged(loops(choice, false).map(|each| each.side(side))), 0)
        })
    };
    let choices = 0..1u32 << nest.len().min(MOST_LOOPS);
    let best = choices
        .filter(|&choice| inside(choice).iter().all(is_usable))
        .min_by_key(|&choice| product(loops(choice, true).map(|each| each.count)))?;
    Some((inside(best), loops(best, true).collect()))
}

/// Whether a static descriptor takes it as it is.
fn is_ordinary(tensor: &Tensor) -> bool {
    tensor.is_direct() && (!tensor.on_chip() || tensor.axes[0].step == 1)
}

fn is_plain(tensor: &Tensor) -> bool {
    tensor.is_direct() && Walk::of(tensor).is_regular()
}

impl Trace {
    fn walked(&mut self, walk: &Walk) -> Result<Region> {
        // To the nearest partition, so that a pattern that starts before its row is seen to.
        let partition = walk.start.saturating_add(PITCH / 2).div_euclid(PITCH);
        let (partitions, loops) = match &walk.loops[..] {
            [Axis { count, step: PITCH }, inner @ ..] => (*count, inner),
            all => (1, all),
        };
        let start = Start {
            partition,
            partitions,
            element: walk.start.saturating_sub(partition.saturating_mul(PITCH)),
        };
        self.region_from(walk.tensor, start, loops)
    }

    /// All of a view that has no run-time index, and consecutive partitions.
    pub fn whole(&mut self, tensor: &Tensor) -> Result<Region> {
        let mut loops = merged(tensor.free_axes().iter().copied());
        split_long(&mut loops, u32::MAX.into(), i32::MAX.into());
        self.region(tensor, &loops)
    }

    /// Copies between any two views of the same size, in HBM or SBUF.
    pub fn transfer(&mut self, dst: &Tensor, src: &Tensor) -> Result<()> {
        self.transfer_in(Manner::default(), dst, src)
    }

    /// As [`Trace::transfer`], but leaves out what a run-time index puts out of bounds.
    pub fn transfer_within_bounds(&mut self, dst: &Tensor, src: &Tensor) -> Result<()> {
        self.transfer_in(Manner::skipping(true), dst, src)
    }

    /// Adds `src` to `dst`, where one of them has a vector of indices.
    pub fn add_indexed(&mut self, dst: &Tensor, src: &Tensor, skip: bool) -> Result<()> {
        let manner = Manner {
            add: true,
            ..Manner::skipping(skip)
        };
        self.transfer_in(manner, dst, src)
    }

    pub(crate) fn transfer_in(&mut self, manner: Manner, dst: &Tensor, src: &Tensor) -> Result<()> {
        if dst.dtype != src.dtype {
            self.note_e4m3(&[dst, src])?;
        }
        self.note_written(dst)?;
        ensure!(
            dst.size() <= MOST_ELEMENTS,
            "it moves more than any chip holds"
        );
        if is_ordinary(dst) && is_ordinary(src) {
            let op = Op::Dma {
                dst: self.whole(dst)?,
                src: self.whole(src)?,
            };
            return self.emit(op, manner.engine);
        }
        let moved = if dst.is_direct() { src } else { dst };
        match moved.indirection.as_deref() {
            Some(_) if !dst.is_direct() && !src.is_direct() => self.through_hbm(manner, dst, src),
            None => self.transfer_strided(manner, dst, src),
            Some(own) => match own.kind {
                IndexKind::Scalar => self.transfer_displaced(manner, dst, src, &own.index),
                IndexKind::Vector => self.transfer_indexed(manner, dst, src, &own.index),
                IndexKind::Elements => {
                    refuse!("DMA cannot use `.indirect()`; use `.vector_select()`")
                }
            },
        }
    }

    /// One side skips partitions, or takes them backwards.
    fn transfer_strided(&mut self, manner: Manner, dst: &Tensor, src: &Tensor) -> Result<()> {
        let Some(([to, from], repeats)) = pieces([dst, src].map(Walk::of), Walk::is_regular) else {
            return self.through_hbm(manner, dst, src);
        };
        for [in_dst, in_src] in offsets(&repeats) {
            let op = Op::Dma {
                dst: self.walked(&to.with(to.loops.clone(), in_dst))?,
                src: self.walked(&from.with(from.loops.clone(), in_src))?,
            };
            self.emit(op, manner.engine)?;
        }
        Ok(())
    }

    /// One side has a run-time offset.
    fn transfer_displaced(
        &mut self,
        manner: Manner,
        dst: &Tensor,
        src: &Tensor,
        index: &Tensor,
    ) -> Result<()> {
        let Some((sides, repeats)) = pieces([dst, src].map(Walk::of), Walk::is_describable) else {
            return self.through_hbm(manner, dst, src);
        };
        let on_dst = !dst.is_direct();
        let moved = if on_dst { dst } else { src };
        let index = self.word(index)?;
        ensure!(
            moved.home.bytes < u32::MAX.into(),
            "a tensor with a run-time offset must be smaller than 4 GiB"
        );
        let (step, limit) = step_and_limit(moved, reach(moved.free_axes().iter().copied()).1)?;
        let [to, from] = sides.map(|side| side.around_a_run());
        for [in_dst, in_src] in offsets(&repeats) {
            let op = Op::DynamicDma {
                dst: self.walked(&to.with(to.loops.clone(), in_dst))?,
                src: self.walked(&from.with(from.loops.clone(), in_src))?,
                index: self.view(&index, &[])?,
                step,
                limit,
                on_dst,
                skip: manner.skip,
            };
            self.emit_verified(op, manner.engine)?;
        }
        Ok(())
    }

    /// One side is rows of a table in HBM, each chosen by an index.
    fn transfer_indexed(
        &mut self,
        manner: Manner,
        dst: &Tensor,
        src: &Tensor,
        index: &Tensor,
    ) -> Result<()> {
        let on_dst = !dst.is_direct();
        let [table, data] = if on_dst { [dst, src] } else { [src, dst] }.map(Walk::of);
        let Some(nest) = matched(&table.loops, &data.loops) else {
            return self.through_hbm(manner, dst, src);
        };
        let (across, mut inner): (Vec<Paired>, _) =
            nest.into_iter().partition(|each| each.steps[0] >= PITCH);
        let mut data_loops = merged(across.iter().map(|each| each.side(1)));
        if data_loops.len() > rules::MOST_DGE_LOOPS
            || !data.with(data_loops.clone(), 0).is_regular()
        {
            return self.through_hbm(manner, dst, src);
        }
        let mut run = 1;
        if let Some(last) = inner.last_mut().filter(|last| last.steps == [1, 1]) {
            run = largest_factor(
                last.count,
                MOST_RUN_BYTES / dst.type_size().max(src.type_size()),
            );
            last.count /= run;
            last.steps = [run; 2];
        }
        data_loops.push(Axis::run(run));
        let indices = self.indices(index, table.tensor.rows())?;
        let (step, _) = step_and_limit(table.tensor, 0)?;
        for [in_table, in_data] in offsets(&inner) {
            let far = self.walked(&table.with(Axes::from_slice(&[Axis::run(run)]), in_table))?;
            let near = self.walked(&data.with(data_loops.clone(), in_data))?;
            let (dst, src) = if on_dst { (far, near) } else { (near, far) };
            let op = Op::IndexedDma {
                dst,
                src,
                indices: self.view(&indices, &[Axis::run(indices.elements())])?,
                step,
                on_dst,
                skip: manner.skip,
                add: manner.add,
            };
            self.emit_verified(op, None)?;
        }
        Ok(())
    }

    /// Indices for so many rows, as contiguous words in consecutive partitions.
    fn indices(&mut self, index: &Tensor, count: i64) -> Result<Tensor> {
        ensure!(
            count <= index.size() && index.rows() <= PARTITIONS,
            "the access pattern has {count} rows, but `vector_offset` has shape {}",
            index.shape()
        );
        let mut index = match index.is_direct() && count < index.rows() {
            true => index.part(0, 0, count),
            false => index.clone(),
        };
        if !is_ordinary(&index) || !index.is_contiguous() {
            let gathered = self.tile(&index.shape(), index.dtype, 0)?;
            self.transfer(&gathered, &index)?;
            index = gathered;
        }
        if types::is_word(index.dtype) {
            return Ok(index);
        }
        let words = self.tile(&index.shape(), DType::I32, 0)?;
        match rules::may_start_at(index.first_partition() as u32, index.rows() as u32) {
            true => self.copy(&words, &index, None)?,
            false => self.transfer(&words, &index)?,
        }
        Ok(words)
    }

    fn through_hbm(&mut self, manner: Manner, dst: &Tensor, src: &Tensor) -> Result<()> {
        let between = self.scratch(&[src.size()], dst.dtype)?;
        let manner = Manner {
            engine: None,
            ..manner
        };
        if manner.add && dst.is_direct() {
            self.transfer(&between, dst)?;
            self.transfer_in(manner, &between, src)?;
            return self.transfer(dst, &between);
        }
        let skipping = Manner::skipping(manner.skip);
        if manner.skip && !src.is_direct() {
            self.transfer_in(skipping, &between, dst)?;
        }
        self.transfer_in(skipping, &between, src)?;
        self.transfer_in(manner, dst, &between)
    }

    /// The tensor if it is one run, in HBM or in each of consecutive partitions. Or else a stand-in
    /// in `memory`, which gets the tensor's values if it `is_read`.
    pub fn as_one_run<'a>(
        &mut self,
        tensor: &'a Tensor,
        memory: Memory,
        is_read: bool,
    ) -> Result<Cow<'a, Tensor>> {
        if is_ordinary(tensor) && tensor.is_contiguous() {
            return Ok(Cow::Borrowed(tensor));
        }
        let stand_in = self.allocate(&tensor.shape(), tensor.dtype, memory, "", None)?;
        if is_read {
            self.transfer(&stand_in, tensor)?;
        }
        Ok(Cow::Owned(stand_in))
    }

    /// `dst` = the sum of `sources`, in one transfer.
    pub fn add_up(&mut self, dst: &Tensor, sources: &[&Tensor]) -> Result<()> {
        if !is_plain(dst) {
            let sum = self.scratch(&dst.shape(), dst.dtype)?;
            self.add_up(&sum, sources)?;
            return self.transfer(dst, &sum);
        }
        let mut regions = Vec::new();
        for &source in sources {
            let plain = match is_plain(source) {
                true => Cow::Borrowed(source),
                false => self.as_one_run(source, Memory::PrivateHbm, true)?,
            };
            regions.push(self.walked(&Walk::of(&plain))?);
        }
        self.note_written(dst)?;
        let op = Op::DmaSum {
            dst: self.walked(&Walk::of(dst))?,
            sources: regions,
        };
        self.emit(op, None)
    }

    /// Into SBUF, with the first and the last of two or more dimensions swapped.
    pub fn transfer_transposed(&mut self, dst: &Tensor, src: &Tensor, skip: bool) -> Result<()> {
        let last = src.rank() - 1;
        if !is_ordinary(src) {
            let memory = match skip || src.rows() > PARTITIONS {
                true => Memory::PrivateHbm,
                false => Memory::Sbuf,
            };
            let plain = self.allocate(&src.shape(), src.dtype, memory, "", None)?;
            if skip {
                let mut order = Shape::from_iter(0..=last as i64);
                order.0.swap(0, last);
                self.transfer(&plain.permute(&order)?, dst)?;
            }
            self.transfer_in(Manner::skipping(skip), &plain, src)?;
            return self.transfer_transposed(dst, &plain, false);
        }
        if !is_ordinary(dst) {
            let plain = self.tile(&dst.shape(), dst.dtype, 0)?;
            self.transfer_transposed(&plain, src, false)?;
            return self.transfer(dst, &plain);
        }
        // A plane is the partitions by the last loop, or in HBM the last two loops.
        let mut loops = Axes::from_slice(&src.axes[1..]);
        if !src.on_chip() {
            loops.insert(last - 1, src.axes[0]);
        }
        let op = Op::DmaTranspose {
            dst: self.region(dst, dst.free_axes())?,
            src: self.region(src, &loops)?,
        };
        self.emit(op, None)
    }
}
