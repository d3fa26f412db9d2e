//! Transposes on the Tensor Engine, which move the weights' bits: each column of the moving operand
//! picks one of their rows.

use crate::error::{Result, ensure};
use crate::execute::{Portion, Scratch};
use crate::memory::{Cursor, OnChip, Region, Rows, View};

/// What one column of the moving operand holds.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(in crate::execute) struct Pick {
    /// How many values that are not zero.
    count: u32,
    pub row: u32,
}

/// The row that each column picks, in the second of the scratch's buffers.
pub(in crate::execute) fn picks<'a>(
    chip: OnChip,
    moving: &View,
    depth: usize,
    scratch: &'a mut Scratch,
) -> Result<&'a [Pick]> {
    let [a, b, _] = &mut scratch.lanes;
    let columns = moving.len();
    let selection = a.take::<f32>(depth * columns);
    let picks = b.take::<Pick>(columns);
    moving.read(chip, 0..depth, selection, columns, &mut scratch.staging);
    picks.fill(Pick { count: 0, row: 0 });
    chip.simd.run(
        #[inline(always)]
        || {
            for (row, values) in (0..).zip(selection.chunks(columns)) {
                for (pick, &value) in picks.iter_mut().zip(values) {
                    pick.count += u32::from(value != 0.0);
                    pick.row += if value != 0.0 { row } else { 0 };
                }
            }
        },
    );
    ensure!(
        picks.iter().all(|pick| pick.count == 1),
        Unsupported,
        "a transpose whose moving operand is not an identity or a permutation"
    );
    Ok(picks)
}

impl Portion<'_> {
    pub(in crate::execute) fn transposition(self, depth: usize, is_identity: bool) {
        let Portion {
            compute,
            chip,
            rows,
            scratch,
        } = self;
        let dst = &compute.dst;
        let weights = compute.inputs[1].view().expect("a transpose has weights");
        let size = weights.element.bytes();
        let sides = [dst.len(), rows.len()];
        let bytes = dst.len() * rows.len() * size;
        let place = Rows::of(chip, weights);
        let start = place.start + rows.start * size;
        let picked = (!is_identity).then(|| {
            let [moving, _] = compute.factors();
            let picks = picks(chip, moving, depth, scratch).expect("the operand was checked");
            Vec::from_iter(picks.iter().map(|pick| pick.row as usize))
        });
        let from = match picked {
            None => (place.region).grid(start, place.pitch, sides, weights.element),
            Some(picked) => {
                let copy = Region::exclusive(scratch.lanes[0].take(bytes));
                let run = rows.len() * size;
                for (n, row) in picked.into_iter().enumerate() {
                    let at = start + row * place.pitch;
                    (place.region).copy_runs((at, 0), copy, (n * run, 0), 1, run);
                }
                copy.grid(0, run, sides, weights.element)
            }
        };
        let target = Rows::of(chip, dst);
        if let Some(to) = target.grid(dst, rows.clone()) {
            return chip.simd.transpose(from, to);
        }
        let copy = Region::exclusive(scratch.staging.take(bytes));
        let to = copy.grid(0, dst.len() * size, [rows.len(), dst.len()], dst.element);
        chip.simd.transpose(from, to);
        Cursor::over(copy).copy_to(&mut target.cursor(dst, rows), bytes);
    }
}
