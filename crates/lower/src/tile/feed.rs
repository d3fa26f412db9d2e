//! Brings a matmul's operands into SBUF, each cell when it is first needed.
//!
//! A cell is remembered until its panel ends. The back end frees its tile after the last use, so
//! what a schedule does not use again takes no room.

use opentrn_backend::ir::{Dim, View};
use rustc_hash::FxHashMap;

use super::Tiler;
use super::memory::Fetched;
use super::narrow::multiplied_as;
use super::patch::{Chunk, PARTITIONS, Window};
use super::pattern::{Tile, has_long_step};
use super::route::Way;
use crate::matmul::{Arranged, Cell, Feed, MatmulSchedule, Multiplicand};
use crate::nest::PerAxis;

/// A cell in SBUF.
pub struct Fed {
    /// Its first element, in all its partitions.
    start: View<()>,
    chunk: Chunk,
    /// For each axis, the step in the tile: for the depth, that of 128 indices, and for a slide's
    /// column, that of the input.
    pub steps: PerAxis<i64>,
    /// For each slide, the first element of input.
    pub starts: PerAxis<usize>,
}

pub struct Feeder<'a> {
    arranged: &'a Arranged,
    side: Multiplicand,
    feed: &'a Feed,
    /// The axes that lead from one cell to another, and those that are followed within one.
    cut: PerAxis<usize>,
    followed: PerAxis<usize>,
    /// Those on which what is left over from 128 has cells of its own.
    across: [Option<usize>; 2],
    /// By the position of their first point. `None` is all padding.
    cells: FxHashMap<usize, Option<Fed>>,
    /// All that was fetched, if it is to be kept.
    pub fetched: Option<Fetched>,
}

impl<'a> Feeder<'a> {
    pub fn new(
        arranged: &'a Arranged,
        schedule: &'a MatmulSchedule,
        side: Multiplicand,
        keeps: bool,
    ) -> Self {
        let feed = &schedule.feeds[side as usize];
        let across = [arranged.depth, arranged.stacked_rows(&schedule.bank)];
        let is_cut =
            |&axis: &usize| feed.cell[axis] < arranged.size(axis) || across.contains(&Some(axis));
        let slides = |&axis: &usize| {
            side == Multiplicand::Moving && arranged.nest.axes[axis].slide.is_some()
        };
        Feeder {
            arranged,
            side,
            feed,
            cut: arranged.axes_of(side).filter(is_cut).collect(),
            followed: arranged.axes_of(side).filter(|it| !slides(it)).collect(),
            across,
            cells: FxHashMap::default(),
            fetched: keeps.then(Fetched::default),
        }
    }

    pub fn start_panel(&mut self) {
        self.cells.clear();
    }

    /// The cell that holds a point, and the point's element in it, where slides count as at their
    /// start.
    pub fn at(&mut self, tiler: &mut Tiler, point: &[usize]) -> Option<(&Fed, View<()>)> {
        let arranged = self.arranged;
        let range = |axis: usize| {
            let across = self.across.contains(&Some(axis));
            arranged.cell_range(&self.feed.cell, axis, point[axis], across)
        };
        let position =
            (self.cut.iter()).fold(0, |at, &axis| at * arranged.size(axis) + range(axis).0);
        if !self.cells.contains_key(&position) {
            let mut chunk = Chunk::from_elem((0, 1), point.len());
            arranged
                .axes_of(self.side)
                .for_each(|axis| chunk[axis] = range(axis));
            let fed = self.fetch(tiler, chunk);
            self.cells.insert(position, fed);
        }
        let fed = self.cells[&position].as_ref()?;
        let offset = self.followed.iter().map(|&axis| {
            let scale = if Some(axis) == arranged.depth {
                PARTITIONS
            } else {
                1
            };
            ((point[axis] - fed.chunk[axis].0) / scale) as i64 * fed.steps[axis]
        });
        Some((fed, fed.start.advanced(offset.sum())))
    }

    fn fetch(&mut self, tiler: &mut Tiler, chunk: Chunk) -> Option<Fed> {
        let Cell {
            window,
            axes,
            starts,
        } = self.arranged.cell(self.side, &chunk)?;
        let element = self.arranged.operand(self.side).element;
        let wide = self.arranged.product().element();
        let wanted = multiplied_as(element, wide, tiler.kernel.chip());
        let known = tiler
            .memory
            .fetched(window.buffer)
            .and_then(|it| it.tiles.get(&(window.clone(), element)));
        let mut tile = match known.filter(|it| it.dtype == wanted).cloned() {
            Some(tile) => tile,
            None => {
                let older = tiler.kernel.kernel().buffers.len();
                let tile = tiler.fetch_in_words(&window, self.feed.ways[self.cells.len() % 2]);
                let tile = tiler.widened(&tile, element, wide);
                let is_new = tile.buffer.index() >= older;
                if let Some(fetched) = self.fetched.as_mut().filter(|_| is_new) {
                    let bytes = tiler.kernel.kernel().buffer(tile.buffer).bytes;
                    fetched.add(window, element, tile.clone(), bytes as usize);
                }
                tile
            }
        };
        // Weights load in one loop.
        let rows = self
            .arranged
            .rows
            .filter(|_| self.side == Multiplicand::Stationary);
        if let Some(place) = axes.iter().position(|&axis| Some(axis) == rows)
            && has_long_step(&tile.dims[place])
        {
            tile.dims[place..].rotate_left(1);
            tile = tiler.packed_copy(&tile, tile.dtype);
            tile.dims[place..].rotate_right(1);
        }
        let mut steps = PerAxis::from_elem(0, chunk.len());
        for (axis, one) in axes.into_iter().zip(&tile.dims) {
            steps[axis] = one.step.into();
        }
        Some(Fed {
            start: tile.with_dims(()),
            chunk,
            steps,
            starts,
        })
    }
}

impl Tiler<'_> {
    /// As `fetch_by`, with neighbours that make a word together moved as one.
    fn fetch_in_words(&mut self, window: &Window, way: Way) -> Tile {
        let is_moved = way != Way::Plain && self.memory.constant(window).is_none();
        let Some((wide, place)) = window.widened().filter(|_| is_moved) else {
            return self.fetch_by(window, way);
        };
        let parts = window.free[place].count;
        let mut tile = self.fetch_by(&wide, way).typed(window.dtype);
        tile.dims
            .iter_mut()
            .for_each(|one| one.step *= parts as i32);
        tile.dims[place] = Dim::new(parts, 1);
        tile
    }
}
