//! Copies on the chip in which one side has a run-time index.

use std::borrow::Cow;

use opentrn_backend::ir::Op;
use opentrn_isa::rules;

use crate::layout::reach;
use crate::types::{self, DType};
use crate::{Result, Tensor, Trace, check};

const GPSIMD_PARTITIONS: i64 = rules::GPSIMD_PARTITIONS as i64;

/// The step of a view's run-time offset in bytes, and how many indices keep the view inside its
/// allocation, when its last element is `highest` further on.
pub(crate) fn step_and_limit(tensor: &Tensor, highest: i64) -> Result<(u32, u32)> {
    let step_bytes = tensor.indirection.as_ref().map_or(0, |own| own.step_bytes);
    let Ok(step) = u32::try_from(step_bytes) else {
        refuse!("a run-time index cannot take a step of {step_bytes} bytes");
    };
    let end =
        (tensor.start.saturating_add(highest).saturating_add(1)).saturating_mul(tensor.type_size());
    let limit = match step {
        0 => 1,
        _ => tensor.home.bytes.saturating_sub(end).div_euclid(step_bytes) + 1,
    };
    Ok((step, limit.clamp(0, u32::MAX.into()) as u32))
}

impl Trace {
    pub(crate) fn copy_indirect(&mut self, dst: &Tensor, src: &Tensor) -> Result<()> {
        let on_dst = !dst.is_direct();
        if on_dst && !src.is_direct() {
            let plain = self.copied(src, None, None)?;
            return self.copy_indirect(dst, &plain);
        }
        let moved = if on_dst { dst } else { src };
        let Some(index) = moved.index() else {
            return self.copy(dst, src, None);
        };
        if dst.is_listed() {
            return self.scatter(dst, src, index);
        }
        if src.is_listed() {
            let values = self.gather(src, GPSIMD_PARTITIONS)?;
            return self.copy(dst, &values, None);
        }
        let loops = moved.loops();
        let index = self.word(index)?;
        ensure!(
            crate::fit::fits(&loops, 4),
            "a view with a run-time offset can have at most four free dimensions, of 16 bits each"
        );
        let (step, limit) = step_and_limit(moved, reach(loops).1)?;
        let op = Op::DynamicCopy {
            src: self.source(&src.direct(), 4)?,
            dst: self.target(&dst.direct(), 4)?,
            index: self.view(&index, &[])?,
            step,
            limit,
            on_dst,
        };
        self.emit(op, None)
    }

    /// The offsets of an `.indirect()` view as u16, listed down each 16 partitions. The kernel lists
    /// them down each `group`.
    fn offsets(&mut self, listed: &Tensor, index: &Tensor, group: i64) -> Result<Tensor> {
        check::on_chip(named![index])?;
        let rows = index.rows();
        let columns = index.elements();
        ensure!(
            rows % group == 0
                && listed.elements() <= group * columns
                && types::is_integer(index.dtype),
            "`.indirect()` needs whole groups of {group} partitions, each with {} integer offsets",
            listed.elements()
        );
        ensure!(
            listed.elements() <= rules::MOST_COUNT.into(),
            "`.indirect()` takes at most {} offsets",
            rules::MOST_COUNT
        );
        // The chip reads the offsets from the partitions that they index.
        let first = listed.first_partition();
        let index = match index.dtype {
            DType::U16 if index.first_partition() == first => self.packed(index)?.into_owned(),
            _ => self.copied(index, Some(DType::U16), Some(first))?,
        };
        if group == GPSIMD_PARTITIONS {
            return Ok(index);
        }
        let halves = self.tile(&[rows, columns, 2], DType::U16, index.first_partition())?;
        for half in 0..2 {
            let op = Op::Shuffle {
                src: self.source(&index, 4)?,
                dst: self.target(&halves.part(2, half, 1), 4)?,
                selectors: std::array::from_fn(|row| (16 * half as usize + row % 16) as u8),
            };
            self.emit(op, None)?;
        }
        Ok(halves)
    }

    /// The values of an `.indirect()` view, or else the tile itself. The Tensor Engine lists offsets
    /// down groups of 32 partitions, and the others down 16.
    pub fn gather<'a>(&mut self, tile: &'a Tensor, group: i64) -> Result<Cow<'a, Tensor>> {
        let Some(index) = tile.index().filter(|_| tile.is_listed()) else {
            return Ok(Cow::Borrowed(tile));
        };
        let offsets = self.offsets(tile, index, group)?;
        let values = self.tile(&tile.shape(), tile.dtype, tile.first_partition())?;
        let op = Op::ListedCopy {
            indices: self.source(&offsets, 1)?,
            src: self.source(&tile.table(), 4)?,
            dst: self.target(&values, 4)?,
            on_dst: false,
        };
        self.emit(op, None)?;
        Ok(Cow::Owned(values))
    }

    fn scatter(&mut self, dst: &Tensor, src: &Tensor, index: &Tensor) -> Result<()> {
        let offsets = self.offsets(dst, index, GPSIMD_PARTITIONS)?;
        let op = Op::ListedCopy {
            indices: self.source(&offsets, 1)?,
            src: self.source(src, 4)?,
            dst: self.updated(&dst.table(), 4)?,
            on_dst: true,
        };
        self.emit(op, None)
    }
}
