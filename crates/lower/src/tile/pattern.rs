//! Tiles of any rank, and how they become the few loops that an engine walks.

use opentrn_backend::ir::{Dim, Dims, Dtype, Region, View, bytes_of};

use super::Tiler;
use super::patch::dim;

/// Elements on the chip, with one loop for each free span of a patch. Step 0 repeats an element.
pub type Tile = Region;

/// A shorter loop is not made the innermost one. A guess.
const LEAST_RUN: u32 = 16;

pub fn moves(dim: &Dim) -> bool {
    dim.count > 1 && dim.step != 0
}

pub fn has_long_step(dim: &Dim) -> bool {
    dim.count > 1 && i16::try_from(dim.step).is_err()
}

/// The same stream, in as few loops as can be.
pub fn merged(dims: impl IntoIterator<Item = Dim>) -> Vec<Dim> {
    let mut merged: Vec<Dim> = Vec::new();
    for dim in dims.into_iter().filter(|dim| dim.count > 1) {
        match merged.last_mut() {
            Some(outer)
                if i64::from(outer.step) == i64::from(dim.step) * i64::from(dim.count)
                    && outer.count.checked_mul(dim.count).is_some() =>
            {
                *outer = Dim::new(outer.count * dim.count, dim.step);
            }
            _ => merged.push(dim),
        }
    }
    merged
}

/// Calls `emit` with views of at most `most` loops that together cover tiles of one shape. The
/// first tile is the destination: loops along which it stays put run once.
pub fn in_patterns<const N: usize>(
    tiles: [&Tile; N],
    most: usize,
    mut emit: impl FnMut([View; N]),
) {
    let live = (0..tiles[0].dims.len())
        .filter(|&place| moves(&tiles[0].dims[place]))
        .collect();
    peel(tiles, live, [0; N], most, &mut emit);
}

/// The same for element-wise work, which may take its loops in any order. A narrow element that is
/// not written beside the last one takes over twice as long as a read of that kind.
pub fn in_any_order<const N: usize>(
    tiles: [&Tile; N],
    most: usize,
    mut emit: impl FnMut([View; N]),
) {
    let dst = tiles[0];
    let mut live = Vec::from_iter((0..dst.dims.len()).filter(|&place| moves(&dst.dims[place])));
    let is_run = |&place: &usize| dst.dims[place].step == 1 && dst.dims[place].count >= LEAST_RUN;
    if let Some(run) = live.iter().position(is_run)
        && bytes_of(dst.dtype) < 4
        && live.len() <= most
    {
        live[run..].rotate_left(1);
    }
    peel(tiles, live, [0; N], most, &mut emit);
}

fn peel<const N: usize>(
    tiles: [&Tile; N],
    mut live: Vec<usize>,
    offsets: [i64; N],
    most: usize,
    emit: &mut impl FnMut([View; N]),
) {
    let loops = tiles.map(|tile| merged(live.iter().map(|&place| tile.dims[place])));
    let too_long = live
        .iter()
        .position(|&place| tiles.iter().any(|tile| has_long_step(&tile.dims[place])));
    if too_long.is_none() && loops.iter().all(|loops| loops.len() <= most) {
        return emit(std::array::from_fn(|n| {
            view(tiles[n], &loops[n]).advanced(offsets[n])
        }));
    }
    let shortest = || (0..live.len()).min_by_key(|&n| tiles[0].dims[live[n]].count);
    let place = live.remove(too_long.or_else(shortest).unwrap_or(0));
    for index in 0..i64::from(tiles[0].dims[place].count) {
        let offsets =
            std::array::from_fn(|n| offsets[n] + index * i64::from(tiles[n].dims[place].step));
        peel(tiles, live.clone(), offsets, most, emit);
    }
}

/// `loops` are few enough for an engine.
pub fn view(tile: &Tile, loops: &[Dim]) -> View {
    let loops = if loops.is_empty() {
        &[Dim::new(1, 1)]
    } else {
        loops
    };
    tile.with_dims(Dims::new(loops).expect("at most four loops"))
}

/// Row-major steps for the loops that move, and how many elements that takes.
pub fn packed(shape: &[Dim]) -> (Vec<Dim>, usize) {
    let mut dims = shape.to_vec();
    let mut elements = 1;
    for one in dims.iter_mut().rev() {
        let count = one.count as usize;
        (*one, elements) = if moves(one) {
            (dim(count, elements as i64), elements * count)
        } else {
            (dim(count, 0), elements)
        };
    }
    (dims, elements)
}

impl Tiler<'_> {
    /// A new tile with room for each loop of `shape` that moves.
    pub(super) fn tile(&mut self, dtype: Dtype, partitions: usize, shape: &[Dim]) -> Tile {
        let (dims, elements) = packed(shape);
        self.kernel
            .sbuf(dtype, partitions as u32, elements as u32)
            .with_dims(dims)
    }

    /// Converts if the types differ.
    pub(super) fn copy(&mut self, dst: &Tile, src: &Tile) {
        in_any_order([dst, src], 4, |[dst, src]| self.kernel.copy(dst, src));
    }

    pub(super) fn fill(&mut self, dst: &Tile, bits: u32) {
        in_any_order([dst], 4, |[dst]| self.kernel.memset(dst, bits));
    }

    pub(super) fn packed_copy(&mut self, src: &Tile, dtype: Dtype) -> Tile {
        let dst = self.tile(dtype, src.partitions.into(), &src.dims);
        self.copy(&dst, src);
        dst
    }

    /// One constant, repeated in the shape given.
    pub(super) fn splat(
        &mut self,
        dtype: Dtype,
        bits: u32,
        partitions: usize,
        shape: &[Dim],
    ) -> Tile {
        let column = *self.splats.entry((dtype, bits)).or_insert_with(|| {
            let column = self.kernel.sbuf(dtype, super::PARTITIONS as u32, 1);
            self.kernel.memset(column, bits);
            column
        });
        column
            .rows(0, partitions as u32)
            .with_dims(shape.iter().map(|dim| Dim::new(dim.count, 0)).collect())
    }
}
