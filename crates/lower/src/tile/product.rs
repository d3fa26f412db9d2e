//! Nests with a product, on the tensor engine.
//!
//! The depth goes into the partitions of both operands, and the rows into those of the result. A
//! tile of columns and up to four tiles of rows stay in PSUM for the whole depth; the rest of the
//! nest then takes them from there. A convolution needs no padded copy and no patch matrix: each
//! tap is a product over just the positions at which it falls on the input.

use opentrn_backend::ir::{Dim, Dtype, Op};
use opentrn_hlo::Result;

use super::Tiler;
use super::blocking::{Tiling, trim};
use super::patch::{Chunk, PARTITIONS, Patch, Span, chunks, dim, dtype, pieces, points};
use super::pattern::{Tile, has_long_step, in_patterns, packed, view};
use super::select::Selector;
use super::transfer::Kept;
use crate::nest::{Nest, NodeId, PerAxis};

/// Room in each partition for each operand's tiles that will be used again. The number is a guess.
const KEPT_BYTES: usize = 32 << 10;

/// A tile of the result in PSUM, and whether a product has been put there.
struct Sum {
    tile: Tile,
    begun: bool,
}

impl Tiler<'_> {
    pub(super) fn product(&mut self, nest: &Nest) -> Result<()> {
        let mut nest = nest.clone();
        let depth = self.split_depth(&mut nest);
        let Some((node, product)) = nest.product() else {
            return Ok(());
        };
        let tiling = Tiling::new(&nest, product, depth);
        self.check_size(tiling.matmuls(), nest.nodes[node].origin)?;
        self.tiled_product(&tiling, node)
    }

    /// An operand whose depth is contiguous must be transposed. Making taps of the depth's pieces
    /// lets one transfer bring several, and one copy take them from PSUM. Returns the axis of a
    /// piece.
    fn split_depth(&self, nest: &mut Nest) -> Option<usize> {
        let reduced: PerAxis<usize> = (0..nest.axes.len())
            .filter(|&axis| nest.axes[axis].is_reduced())
            .collect();
        let (_, product) = nest.product()?;
        let [depth] = reduced[..] else {
            return None;
        };
        let size = nest.axes[depth].size;
        let pieces = size.div_ceil(PARTITIONS)..=size / (PARTITIONS * 3 / 4);
        let pieces = pieces
            .take(PARTITIONS)
            .find(|&pieces| pieces > 1 && size.is_multiple_of(pieces))?;
        let operands = [&product.stationary, &product.moving];
        let contiguous = operands.map(|access| access.at.strides[depth] == 1);
        // One that has its depth in the partitions already would no longer be found there.
        let free = (0..2)
            .all(|side| contiguous[side] || self.memory.layout(operands[side].buffer).is_none());
        (free && contiguous.contains(&true)).then(|| {
            nest.split(depth, size / pieces);
            depth
        })
    }

    fn tiled_product(&mut self, tiling: &Tiling, node: NodeId) -> Result<()> {
        let nest = tiling.nest;
        let product = tiling.product;
        self.kernel.resume(nest.nodes[node].origin);
        self.admit(
            nest,
            tiling
                .rows
                .map(|axis| Span::new(axis, tiling.size(tiling.rows))),
        );
        self.first_own_tile = self.kernel.kernel().buffers.len();
        let row_blocks: Vec<_> = pieces(tiling.size(tiling.rows), tiling.block_rows).collect();
        let column_tiles = chunks(&tiling.sizes(&tiling.columns), &tiling.column_chunk);

        // The operand of the inner loop is fetched again on each round of the outer one, unless it
        // can all be kept.
        let depth_bytes =
            tiling.size(tiling.depth).div_ceil(PARTITIONS) * product.moving.element.bytes();
        let taps: usize = tiling.sizes(&tiling.taps).iter().product();
        let stationary_fits = tiling.size(tiling.rows) * taps * depth_bytes <= KEPT_BYTES;
        let rows_outside = !stationary_fits && row_blocks.len() > 1;
        let rounds = if rows_outside {
            [row_blocks.len(), column_tiles.len()]
        } else {
            [column_tiles.len(), row_blocks.len()]
        };
        let room = |rounds: usize| Kept::new(if rounds > 1 { KEPT_BYTES } else { 0 });

        let mut selector = Selector::new(nest);
        let gaps = tiling.has_gaps();
        let zero = Patch {
            origin: PerAxis::from_elem(0, nest.axes.len()),
            rows: None,
            free: PerAxis::new(),
        };
        for point in points(&tiling.sizes(&tiling.batch)) {
            let origin = tiling.patch(&zero, (None, (0, 1)), &[(&tiling.batch, &point)]);
            let mut inner_kept = room(rounds[0]);
            for outer in 0..rounds[0] {
                let mut outer_kept = room(rounds[1]);
                for inner in 0..rounds[1] {
                    let (rows, columns, kept) = match rows_outside {
                        true => (
                            row_blocks[outer],
                            &column_tiles[inner],
                            [&mut outer_kept, &mut inner_kept],
                        ),
                        false => (
                            row_blocks[inner],
                            &column_tiles[outer],
                            [&mut inner_kept, &mut outer_kept],
                        ),
                    };
                    self.kernel.resume(nest.nodes[node].origin);
                    self.check_size(0, nest.nodes[node].origin)?;
                    let sums = self.sum_block(tiling, &origin, rows, columns, kept, gaps);
                    for ((first, count), sum) in pieces(rows.1, PARTITIONS).zip(sums) {
                        selector.begin(
                            tiling.patch(
                                &origin,
                                (tiling.rows, (rows.0 + first, count)),
                                &[(&tiling.columns, columns)],
                            ),
                            |_| true,
                        );
                        selector.define(self, node, sum.tile, true);
                        nest.nodes
                            .indices()
                            .filter(|&id| id != node)
                            .for_each(|id| selector.evaluate(self, id));
                        selector.finish(self);
                    }
                }
            }
        }
        Ok(())
    }

    /// Sums a block of rows and a tile of columns over the whole depth.
    fn sum_block(
        &mut self,
        tiling: &Tiling,
        origin: &Patch,
        rows: (usize, usize),
        columns: &Chunk,
        [stationary_kept, moving_kept]: [&mut Kept; 2],
        gaps: bool,
    ) -> Vec<Sum> {
        let (dims, elements) = packed(
            &columns
                .iter()
                .map(|&(_, count)| dim(count, 1))
                .collect::<Vec<_>>(),
        );
        let bank = |(_, count): (usize, usize)| {
            self.kernel
                .psum(Dtype::F32, count as u32, elements as u32)
                .with_dims(dims.clone())
        };
        let mut sums: Vec<Sum> = pieces(rows.1, PARTITIONS)
            .map(bank)
            .map(|tile| Sum { tile, begun: false })
            .collect();
        for sum in sums.iter_mut().filter(|_| gaps) {
            let zeros = self.splat(dtype(tiling.product.moving.element), 0, 1, &dims);
            let weights = zeros.with_dims(vec![Dim::new(sum.tile.partitions.into(), 0)]);
            let tile = sum.tile.clone();
            self.matmul(sum, &tile, &weights, &zeros);
        }
        let row_axes = tiling.rows.as_slice();
        for depth in pieces(tiling.size(tiling.depth), PARTITIONS) {
            for taps in chunks(&tiling.sizes(&tiling.taps), &tiling.tap_chunk) {
                let patch = tiling.patch(
                    origin,
                    (tiling.depth, depth),
                    &[(&tiling.columns, columns), (&tiling.taps, &taps)],
                );
                let Some((window, starts)) = tiling.moving_window(&patch, columns, &taps) else {
                    continue;
                };
                let moving = self.fetch_kept(window, moving_kept);
                let patch = tiling.patch(
                    origin,
                    (tiling.depth, depth),
                    &[(&tiling.taps, &taps), (row_axes, &[rows])],
                );
                let mut stationary =
                    self.fetch_kept(patch.window(&tiling.product.stationary), stationary_kept);
                stationary.dims.resize(taps.len() + 1, dim(1, 0));
                if has_long_step(&stationary.dims[taps.len()]) {
                    stationary = self.packed_copy(&stationary, stationary.dtype);
                }
                for point in points(&taps.iter().map(|&(_, count)| count).collect::<Vec<_>>()) {
                    let shift = |dims: &[Dim]| {
                        point
                            .iter()
                            .zip(dims)
                            .map(|(&(index, _), dim)| index as i64 * i64::from(dim.step))
                            .sum()
                    };
                    let source = moving
                        .with_dims(moving.dims[..columns.len()].to_vec())
                        .advanced(shift(&moving.dims[columns.len()..]));
                    let tap = |place: usize| taps[place].0 + point[place].0;
                    let Some((source, target)) = trim(tiling, source, &dims, columns, &starts, tap)
                    else {
                        continue;
                    };
                    let step = stationary.dims[taps.len()].step;
                    for ((first, count), sum) in pieces(rows.1, PARTITIONS).zip(&mut sums) {
                        let start = shift(&stationary.dims) + first as i64 * i64::from(step);
                        let weights = stationary
                            .with_dims(vec![Dim::new(count as u32, step)])
                            .advanced(start);
                        let dst = sum.tile.with_dims(target.1.clone()).advanced(target.0);
                        self.matmul(sum, &dst, &weights, &source);
                    }
                }
            }
        }
        sums
    }

    fn matmul(&mut self, sum: &mut Sum, dst: &Tile, weights: &Tile, moving: &Tile) {
        let weights = view(weights, &weights.dims);
        in_patterns([dst, moving], 3, |[dst, moving]| {
            self.kernel.push(Op::Matmul {
                dst,
                weights,
                moving,
                begin: !std::mem::replace(&mut sum.begun, true),
                double_row: false,
                scales: Vec::new(),
            });
        });
    }
}
