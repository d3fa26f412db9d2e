//! Nests with a product, on the tensor engine.
//!
//! The depth goes into the partitions of both operands, and the rows into those of the result. A tile of columns
//! and up to four tiles of rows stay in PSUM for the whole depth; the rest of the nest then takes them from there.
//! A convolution needs no padded copy and no patch matrix: each tap is a product over just the positions at which
//! it falls on the input.

use std::cmp::Reverse;

use opentrn_backend::ir::{Chip, Dim, Dtype, Op};
use opentrn_hlo::Result;

use super::Tiler;
use super::patch::{Chunk, PARTITIONS, Patch, Span, Window, chunks, dim, dtype, largest_chunk, pieces, points};
use super::pattern::{Tile, has_long_step, in_patterns, packed, view};
use super::select::Selector;
use super::transfer::Kept;
use crate::nest::{AxisKind, Nest, NodeId, PerAxis, Product};

const BANK_ELEMENTS: usize = Chip::PSUM_BANK_BYTES as usize / 4;
/// Half of PSUM, so that one block can leave while the next is summed.
const BLOCK_BANKS: usize = 4;
/// The most that one fetch of an operand takes of each partition.
const FETCH_BYTES: usize = 16 << 10;
/// Room in each partition for each operand's tiles that will be used again.
const KEPT_BYTES: usize = 32 << 10;
const LEAST_RUN: usize = 32;

/// Which axis goes where, and in what chunks.
pub struct Tiling<'n> {
    nest: &'n Nest,
    product: &'n Product,
    /// The axes in the partitions: of the operands, and of the result.
    depth: Option<usize>,
    rows: Option<usize>,
    /// Taken one index at a time.
    batch: PerAxis<usize>,
    columns: PerAxis<usize>,
    /// The other reduced axes, such as a window's. Each index is a product of its own.
    taps: PerAxis<usize>,
    column_chunk: PerAxis<usize>,
    tap_chunk: PerAxis<usize>,
    block_rows: usize,
}

impl<'n> Tiling<'n> {
    pub fn new(nest: &'n Nest, product: &'n Product) -> Tiling<'n> {
        let all = |kind| (0..nest.axes.len()).filter(move |&axis| nest.axes[axis].kind == kind);
        let longest =
            |kind| all(kind).filter(|&axis| nest.axes[axis].slide.is_none()).max_by_key(|&axis| nest.axes[axis].size);
        let (depth, rows) = (longest(AxisKind::Reduced), longest(AxisKind::Row));
        let mut columns: PerAxis<usize> = all(AxisKind::Column).collect();
        let mut taps: PerAxis<usize> = all(AxisKind::Reduced).filter(|&axis| Some(axis) != depth).collect();
        let stride = |axis: usize| {
            nest.axes[axis].slide.map_or(product.moving.at.strides[axis], |n| product.slides[usize::from(n)].stride)
        };
        columns.sort_by_key(|&axis| Reverse(stride(axis).abs()));
        taps.sort_by_key(|&axis| Reverse(stride(axis).abs()));
        let batch = all(AxisKind::Plain).chain(all(AxisKind::Row)).filter(|&axis| Some(axis) != rows).collect();
        let (column_chunk, tap_chunk) = (PerAxis::from_elem(1, columns.len()), PerAxis::new());
        let mut tiling =
            Tiling { nest, product, depth, rows, batch, columns, taps, column_chunk, tap_chunk, block_rows: 0 };

        let (most, tile_rows) = (FETCH_BYTES / product.moving.element.bytes(), tiling.size(rows).min(PARTITIONS));
        let volume = |chunk: &[usize]| chunk.iter().product::<usize>();
        let least_columns = volume(&tiling.sizes(&tiling.columns)).min(BANK_ELEMENTS);
        let slides = tiling.taps.iter().any(|&axis| nest.axes[axis].slide.is_some());
        tiling.tap_chunk = largest_chunk(&tiling.sizes(&tiling.taps), |taps| {
            volume(taps) * if slides { tile_rows } else { tile_rows.max(least_columns) } <= most
                && tiling.moving_elements(&tiling.column_chunk, taps) <= most
        });
        tiling.column_chunk = tiling.choose_columns(most);
        tiling.block_rows = PARTITIONS * (most / (volume(&tiling.tap_chunk) * PARTITIONS)).clamp(1, BLOCK_BANKS);
        tiling
    }

    /// The most columns that a bank holds, for which the moving operand takes at most `most` elements.
    fn choose_columns(&self, most: usize) -> PerAxis<usize> {
        let sizes = self.sizes(&self.columns);
        let fits = |columns: &[usize]| {
            columns.iter().product::<usize>() <= BANK_ELEMENTS && self.moving_elements(columns, &self.tap_chunk) <= most
        };
        let chunk = largest_chunk(&sizes, fits);
        // Where the result's innermost axis is not the operand's, a tile still takes enough of it to store in runs.
        let in_runs = |&axis: &usize| self.nest.stores.iter().any(|store| store.to.at.strides[axis] == 1);
        let Some(place) = self.columns.iter().position(in_runs) else { return chunk };
        let widened = |columns: &[usize]| {
            let mut columns = PerAxis::from_slice(columns);
            columns[place] = sizes[place].min(LEAST_RUN);
            columns
        };
        let wider = widened(&largest_chunk(&sizes, |columns| fits(&widened(columns))));
        if chunk[place] < wider[place] && fits(&wider) { wider } else { chunk }
    }

    fn size(&self, axis: Option<usize>) -> usize {
        axis.map_or(1, |axis| self.nest.axes[axis].size)
    }

    fn sizes(&self, axes: &[usize]) -> PerAxis<usize> {
        axes.iter().map(|&axis| self.nest.axes[axis].size).collect()
    }

    /// How many matmul instructions it takes, at most.
    pub fn matmuls(&self) -> usize {
        let tiles = [self.rows, self.depth].map(|axis| self.size(axis).div_ceil(PARTITIONS));
        let columns =
            self.sizes(&self.columns).into_iter().zip(&self.column_chunk).map(|(size, most)| size.div_ceil(*most));
        tiles
            .into_iter()
            .chain(columns)
            .chain(self.sizes(&self.batch))
            .chain(self.sizes(&self.taps))
            .fold(1, usize::saturating_mul)
    }

    /// The place among `axes` of the one that belongs to a slide.
    fn place(&self, axes: &[usize], slide: usize) -> usize {
        axes.iter()
            .position(|&axis| self.nest.axes[axis].slide == Some(slide as u8))
            .expect("a slide has both its axes")
    }

    fn moving_elements(&self, columns: &[usize], taps: &[usize]) -> usize {
        let counts = self.columns.iter().zip(columns).chain(self.taps.iter().zip(taps));
        let plain: usize =
            counts.filter(|(axis, _)| self.nest.axes[**axis].slide.is_none()).map(|(_, count)| count).product();
        self.product.slides.iter().enumerate().fold(plain, |elements, (n, slide)| {
            elements * slide.reach(columns[self.place(&self.columns, n)], taps[self.place(&self.taps, n)])
        })
    }

    /// `origin`, with a piece of one axis in the partitions and chunks of others in the free loops.
    fn patch(
        &self,
        origin: &Patch,
        rows: (Option<usize>, (usize, usize)),
        free: &[(&[usize], &[(usize, usize)])],
    ) -> Patch {
        let mut patch = origin.clone();
        let mut span = |axis: usize, (first, count): (usize, usize)| {
            patch.origin[axis] = first;
            Span::new(axis, count)
        };
        patch.rows = rows.0.map(|axis| span(axis, rows.1));
        patch.free = free
            .iter()
            .flat_map(|(axes, chunk)| axes.iter().zip(*chunk))
            .map(|(&axis, &piece)| span(axis, piece))
            .collect();
        patch
    }

    /// The moving operand for a patch of columns and taps. For each slide, its column loop is replaced by the
    /// stretch of input that the patch reaches, whose start is also returned. `None` if it is all padding.
    fn moving_window(&self, patch: &Patch, columns: &Chunk, taps: &Chunk) -> Option<(Window, PerAxis<usize>)> {
        let (mut window, mut starts) = (patch.window(&self.product.moving), PerAxis::new());
        for (n, slide) in self.product.slides.iter().enumerate() {
            let place = self.place(&self.columns, n);
            let (first, count) = slide.inputs(columns[place], taps[self.place(&self.taps, n)])?;
            window.offset += first as i64 * slide.stride;
            window.free[place] = dim(count, slide.stride);
            starts.push(first);
        }
        Some((window, starts))
    }

    /// Whether some position meets nothing but padding, so that no product would write it.
    fn has_gaps(&self) -> bool {
        self.product.slides.iter().enumerate().any(|(n, slide)| {
            let [positions, taps] =
                [&self.columns, &self.taps].map(|axes| self.nest.axes[axes[self.place(axes, n)]].size);
            (0..positions).any(|position| (0..taps).all(|tap| slide.hits((position, 1), tap).is_none()))
        })
    }
}

/// A tile of the result in PSUM, and whether a product has been put there.
struct Sum {
    tile: Tile,
    begun: bool,
}

impl Tiler<'_> {
    pub(super) fn product(&mut self, tiling: &Tiling, node: NodeId) -> Result<()> {
        let (nest, product) = (tiling.nest, tiling.product);
        self.kernel.resume(nest.nodes[node].origin);
        self.admit(nest, tiling.rows.map(|axis| Span::new(axis, tiling.size(tiling.rows))));
        self.first_own_tile = self.kernel.kernel().buffers.len();
        let row_blocks: Vec<_> = pieces(tiling.size(tiling.rows), tiling.block_rows).collect();
        let column_tiles = chunks(&tiling.sizes(&tiling.columns), &tiling.column_chunk);

        // The operand of the inner loop is fetched again on each round of the outer one, unless it can all be kept.
        let depth_bytes = tiling.size(tiling.depth).div_ceil(PARTITIONS) * product.moving.element.bytes();
        let taps: usize = tiling.sizes(&tiling.taps).iter().product();
        let stationary_fits = tiling.size(tiling.rows) * taps * depth_bytes <= KEPT_BYTES;
        let rows_outside = !stationary_fits && row_blocks.len() > 1;
        let rounds =
            if rows_outside { [row_blocks.len(), column_tiles.len()] } else { [column_tiles.len(), row_blocks.len()] };
        let room = |rounds: usize| Kept::new(if rounds > 1 { KEPT_BYTES } else { 0 });

        let (mut selector, gaps) = (Selector::new(nest), tiling.has_gaps());
        let zero = Patch { origin: PerAxis::from_elem(0, nest.axes.len()), rows: None, free: PerAxis::new() };
        for point in points(&tiling.sizes(&tiling.batch)) {
            let origin = tiling.patch(&zero, (None, (0, 1)), &[(&tiling.batch, &point)]);
            let mut inner_kept = room(rounds[0]);
            for outer in 0..rounds[0] {
                let mut outer_kept = room(rounds[1]);
                for inner in 0..rounds[1] {
                    let (rows, columns, kept) = match rows_outside {
                        true => (row_blocks[outer], &column_tiles[inner], [&mut outer_kept, &mut inner_kept]),
                        false => (row_blocks[inner], &column_tiles[outer], [&mut inner_kept, &mut outer_kept]),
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
                        (0..nest.nodes.len()).filter(|&id| id != node).for_each(|id| selector.evaluate(self, id));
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
        let (dims, elements) = packed(&columns.iter().map(|&(_, count)| dim(count, 1)).collect::<Vec<_>>());
        let bank = |(_, count): (usize, usize)| {
            self.kernel.psum(Dtype::F32, count as u32, elements as u32).with_dims(dims.clone())
        };
        let mut sums: Vec<Sum> = pieces(rows.1, PARTITIONS).map(bank).map(|tile| Sum { tile, begun: false }).collect();
        for sum in sums.iter_mut().filter(|_| gaps) {
            let zeros = self.splat(dtype(tiling.product.moving.element), 0, 1, &dims);
            let (weights, tile) = (zeros.with_dims(vec![Dim::new(sum.tile.partitions.into(), 0)]), sum.tile.clone());
            self.matmul(sum, &tile, &weights, &zeros);
        }
        let row_axes = tiling.rows.as_slice();
        for depth in pieces(tiling.size(tiling.depth), PARTITIONS) {
            for taps in chunks(&tiling.sizes(&tiling.taps), &tiling.tap_chunk) {
                let patch =
                    tiling.patch(origin, (tiling.depth, depth), &[(&tiling.columns, columns), (&tiling.taps, &taps)]);
                let Some((window, starts)) = tiling.moving_window(&patch, columns, &taps) else { continue };
                let moving = self.fetch_kept(window, moving_kept);
                let patch = tiling.patch(origin, (tiling.depth, depth), &[(&tiling.taps, &taps), (row_axes, &[rows])]);
                let mut stationary = self.fetch_kept(patch.window(&tiling.product.stationary), stationary_kept);
                stationary.dims.resize(taps.len() + 1, dim(1, 0));
                if has_long_step(&stationary.dims[taps.len()]) {
                    stationary = self.packed_copy(&stationary, stationary.dtype);
                }
                for point in points(&taps.iter().map(|&(_, count)| count).collect::<Vec<_>>()) {
                    let shift = |dims: &[Dim]| {
                        point.iter().zip(dims).map(|(&(index, _), dim)| index as i64 * i64::from(dim.step)).sum()
                    };
                    let source = moving
                        .with_dims(moving.dims[..columns.len()].to_vec())
                        .advanced(shift(&moving.dims[columns.len()..]));
                    let tap = |place: usize| taps[place].0 + point[place].0;
                    let Some((source, target)) = trim(tiling, source, &dims, columns, &starts, tap) else { continue };
                    let step = stationary.dims[taps.len()].step;
                    for ((first, count), sum) in pieces(rows.1, PARTITIONS).zip(&mut sums) {
                        let start = shift(&stationary.dims) + first as i64 * i64::from(step);
                        let weights = stationary.with_dims(vec![Dim::new(count as u32, step)]).advanced(start);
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
            self.kernel.push(Op::Matmul { dst, weights, moving, begin: !std::mem::replace(&mut sum.begun, true) });
        });
    }
}

/// Narrows a product to the positions at which one tap falls on the input. Returns the moving operand, and the
/// offset and loops within the result's tile.
fn trim(
    tiling: &Tiling,
    mut moving: Tile,
    result: &[Dim],
    columns: &Chunk,
    starts: &[usize],
    tap: impl Fn(usize) -> usize,
) -> Option<(Tile, (i64, Vec<Dim>))> {
    let (mut offset, mut result) = (0, result.to_vec());
    for (n, slide) in tiling.product.slides.iter().enumerate() {
        let place = tiling.place(&tiling.columns, n);
        let hits = slide.hits(columns[place], tap(tiling.place(&tiling.taps, n)))?;
        let [input_step, result_step] = [moving.dims[place].step, result[place].step].map(i64::from);
        moving = moving.advanced((hits.first_input - starts[n]) as i64 * input_step);
        moving.dims[place] = dim(hits.count, hits.input_step as i64 * input_step);
        offset += (hits.first_position - columns[place].0) as i64 * result_step;
        result[place] = dim(hits.count, hits.position_step as i64 * result_step);
    }
    Some((moving, (offset, result)))
}
