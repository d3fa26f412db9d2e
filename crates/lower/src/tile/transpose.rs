//! Exchanges the partitions with a free loop, on the tensor engine, bit for bit.
//!
//! trn1 has no transpose mode, and a product with a float identity would spread infinities and
//! round integers. So there each byte of an element goes through an integer product of its own.

use opentrn_backend::ir::{AluOp, Chip, Dim, Dtype, Op, View, bytes_of};

use super::Tiler;
use super::patch::{PARTITIONS, pieces, points};
use super::pattern::{Tile, has_long_step, moves, view};
use crate::nest::{Access, Nest};

/// A smaller array may be resident, in a layout that its own axes describe. This is a sixth of SBUF.
const LEAST_BLOCKED_BYTES: usize = 4 << 20;
/// A run of this length moves at four fifths of HBM's rate.
const BLOCK_RUN_BYTES: usize = 512;

/// A large copy that transposes, with both of its axes cut into blocks. A tile can then be many
/// blocks one above another, which are loaded in short runs, and stored side by side in long ones.
pub(super) fn in_blocks(nest: &Nest) -> Option<Nest> {
    let (from, to) = nest.as_copy()?;
    let innermost = |access: &Access| access.at.strides.iter().position(|&stride| stride == 1);
    let [down, across] = [innermost(to)?, innermost(from)?];
    let bytes = to.element.bytes();
    let cuts = [(across, BLOCK_RUN_BYTES / bytes), (down, PARTITIONS)];
    let is_cut = |&(axis, block): &(usize, usize)| {
        nest.axes[axis].size > block && nest.axes[axis].size.is_multiple_of(block)
    };
    let is_large = nest.extent(|_| true) * bytes >= LEAST_BLOCKED_BYTES;
    (down != across && is_large && cuts.iter().all(is_cut)).then_some(())?;
    let mut blocked = nest.clone();
    let blocks = cuts.map(|(axis, block)| blocked.split(axis, block));
    let others = (0..nest.axes.len()).filter(|axis| ![down, across].contains(axis));
    let order: Vec<usize> = others.chain(blocks).chain([down, across]).collect();
    let axes = order.iter().map(|&axis| blocked.axes[axis]).collect();
    blocked.rearrange(axes, &Vec::from_iter(order.into_iter().map(Some)));
    Some(blocked)
}

impl Tiler<'_> {
    /// Loop `place` of each tile counts the partitions of the other.
    pub(super) fn transpose(&mut self, dst: &Tile, src: &Tile, place: usize) {
        let by_bytes = !self.kernel.chip().transpose_mode;
        let width = bytes_of(src.dtype) as usize;
        let (dst, mut src) = match (by_bytes, width) {
            (true, _) => (as_bytes(dst), as_bytes(src)),
            (false, 1) => (
                dst.clone().typed(Dtype::U8),
                self.packed_copy(&src.clone().typed(Dtype::U8), Dtype::Bf16),
            ),
            (false, _) => [dst, src]
                .map(|tile| {
                    tile.clone()
                        .typed(if width == 2 { Dtype::Bf16 } else { Dtype::F32 })
                })
                .into(),
        };
        if has_long_step(&src.dims[place]) {
            src.dims[place..].rotate_left(1);
            src = self.packed_copy(&src, src.dtype);
            src.dims[place..].rotate_right(1);
        }
        let rows = u32::from(src.partitions);
        let columns = u32::from(dst.partitions);
        let identity = self.identity(src.dtype).rows(0, rows).run(0, rows);

        // The blocks along the longest other loop, and their bytes, share a bank and leave it
        // together.
        let cell = if by_bytes { Dtype::U32 } else { src.dtype };
        let planes = if by_bytes { width } else { 1 };
        let slot = rows.next_multiple_of(2) as usize;
        let others = dst.dims.len() - usize::from(by_bytes);
        let mut sizes: Vec<usize> = (0..others)
            .map(|n| {
                if n != place && moves(&dst.dims[n]) {
                    dst.dims[n].count as usize
                } else {
                    1
                }
            })
            .collect();
        let along = (0..others).max_by_key(|&n| sizes[n]).unwrap_or(place);
        let blocks = std::mem::replace(&mut sizes[along], 1);
        let per_bank = Chip::PSUM_BANK_BYTES as usize / (planes * slot * bytes_of(cell) as usize);
        for point in points(&sizes) {
            for (first, count) in pieces(blocks, per_bank) {
                let start = |tile: &Tile, block: usize| {
                    let offset: i64 = point
                        .iter()
                        .zip(&tile.dims)
                        .map(|(&(index, _), dim)| index as i64 * i64::from(dim.step))
                        .sum();
                    tile.with_dims(Vec::new()).advanced(
                        offset + (first + block) as i64 * i64::from(tile.dims[along].step),
                    )
                };
                let bank = self
                    .kernel
                    .psum(cell, columns, (count * planes * slot) as u32);
                for n in 0..count * planes {
                    let block = view(&start(&src, n / planes), &[src.dims[place]])
                        .advanced((n % planes) as i64);
                    let dst = bank.run((n * slot) as u64, rows);
                    self.kernel.push(match by_bytes {
                        true => Op::Matmul {
                            dst,
                            weights: block,
                            moving: identity,
                            begin: n == 0,
                            double_row: false,
                            scales: Vec::new(),
                        },
                        false => Op::Transpose {
                            dst,
                            src: block,
                            identity,
                        },
                    });
                }
                let loops = |steps: [i32; 3]| -> Vec<Dim> {
                    [count as u32, planes as u32, rows]
                        .into_iter()
                        .zip(steps)
                        .map(|(count, step)| Dim::new(count, step))
                        .collect()
                };
                let to = start(&dst, 0).with_dims(loops([
                    dst.dims[along].step,
                    1,
                    dst.dims[place].step,
                ]));
                self.copy(
                    &to,
                    &bank.with_dims(loops([(planes * slot) as i32, slot as i32, 1])),
                );
            }
        }
    }

    fn identity(&mut self, dtype: Dtype) -> View {
        *self.identities.entry(dtype).or_insert_with(|| {
            let size = PARTITIONS as u32;
            let [distance, identity] =
                [Dtype::I32, dtype].map(|dtype| self.kernel.sbuf(dtype, size, size));
            self.kernel.push(Op::Iota {
                dst: distance,
                base: 0,
                partition_step: -1,
                ramp: distance.dims,
            });
            self.kernel
                .tensor_scalar(AluOp::Eq, identity, distance, 0.0);
            identity
        })
    }
}

/// With one more loop, the last, over each element's bytes.
fn as_bytes(tile: &Tile) -> Tile {
    let width = bytes_of(tile.dtype) as i32;
    let dims = tile
        .dims
        .iter()
        .map(|dim| Dim::new(dim.count, dim.step * width))
        .chain([Dim::new(width as u32, 1)]);
    tile.with_dims(dims.collect()).typed(Dtype::U8)
}
