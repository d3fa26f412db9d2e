//! The rules of transfers that do more than copy, and of barriers.

use opentrn_isa::rules;

use super::Checked;
use super::operations::{Rules, contiguous};
use super::scans::one_word;
use crate::ir::*;

pub(super) fn moves_memory(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        DmaSum { .. }
            | DmaTranspose { .. }
            | DynamicDma { .. }
            | IndexedDma { .. }
            | CoreBarrier { .. }
    )
}

fn total(view: &Region) -> u64 {
    view.elements().saturating_mul(view.partitions.into())
}

fn same_total(dst: &Region, src: &Region) -> Checked {
    ensure!(
        total(dst) == total(src),
        "it writes {} elements but reads {}",
        total(dst),
        total(src)
    );
    Ok(())
}

/// The elements in a run of a side that one DGE instruction can describe.
fn described_run(view: &Region) -> Result<u64, String> {
    let (run, loops) = view
        .dims
        .split_last()
        .filter(|(run, _)| run.step == 1)
        .ok_or("a side must end in a run")?;
    let size = bytes_of(view.dtype);
    ensure!(
        u64::from(run.count) * size <= rules::MOST_DGE_RUN_BYTES.into(),
        "a run has at most 65,536 bytes"
    );
    ensure!(
        loops.len() + usize::from(view.partitions > 1) <= rules::MOST_DGE_LOOPS,
        "a side has at most two loops around its run"
    );
    let fits = |dim: &Dim| {
        dim.count <= rules::MOST_COUNT && u64::from(dim.step.unsigned_abs()) * size < 1 << 31
    };
    ensure!(
        loops.iter().all(fits) && view.offset < 1 << 32,
        "counts must fit 16 bits, and steps and offsets 32"
    );
    Ok(run.count.into())
}

impl Rules<'_> {
    /// Rows and columns.
    fn plane(&self, view: &Region) -> Option<(u32, u32)> {
        let (columns, outer) = view.dims.split_last()?;
        let rows = if self.0.space(view).on_chip() {
            view.partitions.into()
        } else {
            outer.last()?.count
        };
        Some((rows, columns.count))
    }

    pub(super) fn transfer(&self, op: &Op) -> Checked {
        match op {
            Op::DmaSum { dst, sources } => {
                ensure!(
                    (1..=rules::MOST_SUMMED_SOURCES).contains(&sources.len()),
                    "it takes 1 to 16 sources"
                );
                sources
                    .iter()
                    .try_for_each(|source| same_total(dst, source))
            }
            Op::DmaTranspose { dst, src } => {
                let swapped = self.plane(dst).map(|(rows, columns)| (columns, rows));
                ensure!(
                    swapped.is_some() && swapped == self.plane(src),
                    "the planes must be each other's transposes"
                );
                ensure!(
                    dst.dtype == src.dtype,
                    "the operands must have the same type"
                );
                same_total(dst, src)
            }
            Op::DynamicDma {
                dst,
                src,
                index,
                limit,
                on_dst,
                ..
            } => {
                ensure!(
                    *self.0.space(index) == Space::Sbuf,
                    "the index must be in SBUF"
                );
                let (moved, other) = if *on_dst { (dst, src) } else { (src, dst) };
                // Without a limit, the displaced side's offset is in registers of 64 bits.
                let offset = if *limit == NO_LIMIT { 0 } else { moved.offset };
                let moved = Region {
                    offset,
                    ..moved.clone()
                };
                described_run(&moved).and(described_run(other))?;
                one_word(index).and(same_total(dst, src))
            }
            Op::IndexedDma {
                dst,
                src,
                indices,
                step,
                on_dst,
                ..
            } => {
                let (table, data) = if *on_dst { (dst, src) } else { (src, dst) };
                ensure!(
                    !self.0.space(table).on_chip() && table.dims.len() == 1,
                    "the table is one run in HBM"
                );
                let words = matches!(indices.dtype, Dtype::I32 | Dtype::U32)
                    && *self.0.space(indices) == Space::Sbuf;
                ensure!(
                    words && *step < 1 << 31,
                    "the indices are words in SBUF, and their step is under 2 GiB"
                );
                let run = described_run(data)?;
                let most = indices.elements() * u64::from(indices.partitions);
                ensure!(
                    described_run(table)? == run
                        && total(data) / run <= most.min(rules::MOST_COUNT.into()),
                    "each run needs an index"
                );
                contiguous(indices)
            }
            _ => {
                ensure!(
                    self.0.chip.max_cores > 1,
                    "{} has one core in a logical core",
                    self.0.chip.name
                );
                Ok(())
            }
        }
    }
}
