//! How a product is cut into the tensor engine's tiles.

use std::cmp::Reverse;

use opentrn_backend::ir::{Chip, Dim};

use super::patch::{Chunk, PARTITIONS, Patch, Span, Window, dim, largest_chunk};
use super::pattern::Tile;
use crate::nest::{AxisKind, Nest, PerAxis, Product};

/// Axes, and the start and length of a chunk of each.
type Chunks<'a> = (&'a [usize], &'a [(usize, usize)]);

const BANK_ELEMENTS: usize = Chip::PSUM_BANK_BYTES as usize / 4;
/// Half of PSUM, so that one block can leave while the next is summed.
const BLOCK_BANKS: usize = 4;
/// The most that one fetch of an operand takes of each partition. The number is a guess.
const FETCH_BYTES: usize = 16 << 10;
/// The columns that a chunk keeps of its innermost axis. A guess.
const LEAST_RUN: usize = 32;

/// Which axis goes where, and in what chunks.
pub struct Tiling<'n> {
    pub nest: &'n Nest,
    pub product: &'n Product,
    /// The axes in the partitions: of the operands, and of the result.
    pub depth: Option<usize>,
    pub rows: Option<usize>,
    /// Taken one index at a time.
    pub batch: PerAxis<usize>,
    pub columns: PerAxis<usize>,
    /// The other reduced axes, such as a window's. Each index is a product of its own.
    pub taps: PerAxis<usize>,
    pub column_chunk: PerAxis<usize>,
    pub tap_chunk: PerAxis<usize>,
    pub block_rows: usize,
}

impl<'n> Tiling<'n> {
    /// Unless it is given, the depth is the longest reduced axis.
    pub fn new(nest: &'n Nest, product: &'n Product, depth: Option<usize>) -> Tiling<'n> {
        let all = |kind| (0..nest.axes.len()).filter(move |&axis| nest.axes[axis].kind == kind);
        let longest = |kind| {
            all(kind)
                .filter(|&axis| nest.axes[axis].slide.is_none())
                .max_by_key(|&axis| nest.axes[axis].size)
        };
        let depth = depth.or(longest(AxisKind::Reduced));
        let rows = longest(AxisKind::Row);
        let mut columns: PerAxis<usize> = all(AxisKind::Column).collect();
        let mut taps: PerAxis<usize> = all(AxisKind::Reduced)
            .filter(|&axis| Some(axis) != depth)
            .collect();
        let stride = |axis: usize| {
            nest.axes[axis]
                .slide
                .map_or(product.moving.at.strides[axis], |n| {
                    product.slides[usize::from(n)].stride
                })
        };
        columns.sort_by_key(|&axis| Reverse(stride(axis).abs()));
        taps.sort_by_key(|&axis| Reverse(stride(axis).abs()));
        let batch = all(AxisKind::Plain)
            .chain(all(AxisKind::Row))
            .filter(|&axis| Some(axis) != rows)
            .collect();
        let column_chunk = PerAxis::from_elem(1, columns.len());
        let tap_chunk = PerAxis::new();
        let mut tiling = Tiling {
            nest,
            product,
            depth,
            rows,
            batch,
            columns,
            taps,
            column_chunk,
            tap_chunk,
            block_rows: 0,
        };

        let most = FETCH_BYTES / product.moving.element.bytes();
        let tile_rows = tiling.size(rows).min(PARTITIONS);
        let volume = |chunk: &[usize]| chunk.iter().product::<usize>();
        let least_columns = volume(&tiling.sizes(&tiling.columns)).min(BANK_ELEMENTS);
        let slides = tiling
            .taps
            .iter()
            .any(|&axis| nest.axes[axis].slide.is_some());
        tiling.tap_chunk = largest_chunk(&tiling.sizes(&tiling.taps), |taps| {
            volume(taps)
                * if slides {
                    tile_rows
                } else {
                    tile_rows.max(least_columns)
                }
                <= most
                && tiling.moving_elements(&tiling.column_chunk, taps) <= most
        });
        tiling.column_chunk = tiling.choose_columns(most);
        tiling.block_rows =
            PARTITIONS * (most / (volume(&tiling.tap_chunk) * PARTITIONS)).clamp(1, BLOCK_BANKS);
        tiling
    }

    /// The most columns that a bank holds, for which the moving operand takes at most `most`
    /// elements.
    fn choose_columns(&self, most: usize) -> PerAxis<usize> {
        let sizes = self.sizes(&self.columns);
        let fits = |columns: &[usize]| {
            columns.iter().product::<usize>() <= BANK_ELEMENTS
                && self.moving_elements(columns, &self.tap_chunk) <= most
        };
        let chunk = largest_chunk(&sizes, fits);
        // Where the result's innermost axis is not the operand's, a tile still takes enough of it
        // to store in runs.
        let in_runs = |&axis: &usize| {
            self.nest
                .stores
                .iter()
                .any(|store| store.to.at.strides[axis] == 1)
        };
        let Some(place) = self.columns.iter().position(in_runs) else {
            return chunk;
        };
        let widened = |columns: &[usize]| {
            let mut columns = PerAxis::from_slice(columns);
            columns[place] = sizes[place].min(LEAST_RUN);
            columns
        };
        let wider = widened(&largest_chunk(&sizes, |columns| fits(&widened(columns))));
        if chunk[place] < wider[place] && fits(&wider) {
            wider
        } else {
            chunk
        }
    }

    pub fn size(&self, axis: Option<usize>) -> usize {
        axis.map_or(1, |axis| self.nest.axes[axis].size)
    }

    pub fn sizes(&self, axes: &[usize]) -> PerAxis<usize> {
        axes.iter().map(|&axis| self.nest.axes[axis].size).collect()
    }

    /// How many matmul instructions it takes, at most.
    pub fn matmuls(&self) -> usize {
        let tiles = [self.rows, self.depth].map(|axis| self.size(axis).div_ceil(PARTITIONS));
        let columns = self
            .sizes(&self.columns)
            .into_iter()
            .zip(&self.column_chunk)
            .map(|(size, most)| size.div_ceil(*most));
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
        let counts = self
            .columns
            .iter()
            .zip(columns)
            .chain(self.taps.iter().zip(taps));
        let plain: usize = counts
            .filter(|(axis, _)| self.nest.axes[**axis].slide.is_none())
            .map(|(_, count)| count)
            .product();
        self.product
            .slides
            .iter()
            .enumerate()
            .fold(plain, |elements, (n, slide)| {
                elements
                    * slide.reach(
                        columns[self.place(&self.columns, n)],
                        taps[self.place(&self.taps, n)],
                    )
            })
    }

    /// `origin`, with a piece of one axis in the partitions and chunks of others in the free loops.
    pub fn patch(
        &self,
        origin: &Patch,
        rows: (Option<usize>, (usize, usize)),
        free: &[Chunks],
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

    /// The moving operand for a patch of columns and taps. For each slide, its column loop is
    /// replaced by the stretch of input that the patch reaches, whose start is also returned.
    /// `None` if it is all padding.
    pub fn moving_window(
        &self,
        patch: &Patch,
        columns: &Chunk,
        taps: &Chunk,
    ) -> Option<(Window, PerAxis<usize>)> {
        let mut window = patch.window(&self.product.moving);
        let mut starts = PerAxis::new();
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
    pub fn has_gaps(&self) -> bool {
        self.product.slides.iter().enumerate().any(|(n, slide)| {
            let [positions, taps] = [&self.columns, &self.taps]
                .map(|axes| self.nest.axes[axes[self.place(axes, n)]].size);
            (0..positions)
                .any(|position| (0..taps).all(|tap| slide.hits((position, 1), tap).is_none()))
        })
    }
}

/// Narrows a product to the positions at which one tap falls on the input. Returns the moving
/// operand, and the offset and loops within the result's tile.
pub fn trim(
    tiling: &Tiling,
    mut moving: Tile,
    result: &[Dim],
    columns: &Chunk,
    starts: &[usize],
    tap: impl Fn(usize) -> usize,
) -> Option<(Tile, (i64, Vec<Dim>))> {
    let mut offset = 0;
    let mut result = result.to_vec();
    for (n, slide) in tiling.product.slides.iter().enumerate() {
        let place = tiling.place(&tiling.columns, n);
        let hits = slide.hits(columns[place], tap(tiling.place(&tiling.taps, n)))?;
        let [input_step, result_step] =
            [moving.dims[place].step, result[place].step].map(i64::from);
        moving = moving.advanced((hits.first_input - starts[n]) as i64 * input_step);
        moving.dims[place] = dim(hits.count, hits.input_step as i64 * input_step);
        offset += (hits.first_position - columns[place].0) as i64 * result_step;
        result[place] = dim(hits.count, hits.position_step as i64 * result_step);
    }
    Some((moving, (offset, result)))
}
