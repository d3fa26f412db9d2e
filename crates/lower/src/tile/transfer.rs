//! Brings windows into tiles, and puts tiles into windows.

use opentrn_backend::ir::{Dim, Op, Region, View, bytes_of};
use rustc_hash::FxHashMap;

use super::Tiler;
use super::patch::{PARTITIONS, Window, dim, pieces};
use super::pattern::{Tile, in_patterns, merged, moves};
use super::route::{Route, Runs, Way, packed_along};

/// Tiles that were fetched and will be wanted again, up to a size.
pub struct Kept {
    tiles: FxHashMap<Window, Tile>,
    /// In bytes of each partition.
    room: u64,
}

impl Kept {
    pub fn new(room: usize) -> Kept {
        Kept {
            tiles: FxHashMap::default(),
            room: room as u64,
        }
    }
}

/// A part of one loop of a tile.
fn part(tile: &Tile, place: usize, first: usize, count: usize) -> Tile {
    let mut part = tile
        .clone()
        .advanced(first as i64 * i64::from(tile.dims[place].step));
    part.dims[place].count = count as u32;
    part
}

impl Tiler<'_> {
    pub(super) fn fetch_kept(&mut self, window: Window, kept: &mut Kept) -> Tile {
        if let Some(tile) = kept.tiles.get(&window) {
            return tile.clone();
        }
        let older = self.kernel.kernel().buffers.len();
        let tile = self.fetch(&window);
        let bytes = if tile.buffer.index() < older {
            0
        } else {
            self.kernel.kernel().buffer(tile.buffer).bytes
        };
        if let Some(room) = kept.room.checked_sub(bytes) {
            kept.room = room;
            kept.tiles.insert(window, tile.clone());
        }
        tile
    }

    /// The window's elements, from partition 0. The tile may be the buffer itself, and must not be
    /// written.
    pub(super) fn fetch(&mut self, window: &Window) -> Tile {
        self.fetch_by(window, Way::Cheapest)
    }

    pub(super) fn fetch_by(&mut self, window: &Window, way: Way) -> Tile {
        if let Some(bits) = self.memory.constant(window) {
            return self.splat(window.dtype, bits, window.rows.count as usize, &window.free);
        }
        // Transfers run forwards and bring each element once; the engines' patterns do the rest.
        let mut plain = Window {
            free: Vec::new(),
            ..window.clone()
        };
        let mut places = Vec::new();
        for one in &window.free {
            let step = one.step.abs();
            let place = plain
                .free
                .iter()
                .position(|other| other.step == step)
                .unwrap_or(plain.free.len());
            plain
                .free
                .extend((place == plain.free.len()).then_some(Dim::new(1, step)));
            plain.free[place].count += if moves(one) { one.count - 1 } else { 0 };
            plain.offset += i64::from(one.step.min(0)) * i64::from(one.count - 1);
            places.push(place);
        }
        let fetched = if plain.rows.step < 0 {
            self.fetch_upside_down(&plain)
        } else {
            self.fetch_plain(plain, way)
        };
        let mut tile = fetched.with_dims(Vec::new());
        for (one, place) in window.free.iter().zip(places) {
            let step = i64::from(fetched.dims[place].step * one.step.signum());
            tile = tile.advanced(-step.min(0) * i64::from(one.count - 1));
            tile.dims.push(dim(one.count as usize, step));
        }
        tile
    }

    fn fetch_plain(&mut self, window: Window, way: Way) -> Tile {
        match self.router(&window).route(&window, false, way).0 {
            Route::Transposed(place) => {
                let window = window.with_spare_loop();
                let tile = self.tile_along(&window, place);
                for (first, count) in pieces(window.free[place].count as usize, PARTITIONS) {
                    let swapped = self.fetch_directly(&window.swapped(place, first, count));
                    self.transpose(&part(&tile, place, first, count), &swapped, place);
                }
                tile
            }
            Route::TransposingDma(place) => {
                let tile = self.tile_along(&window, place);
                let planes = |dims: &[Dim]| {
                    let mut dims = dims.to_vec();
                    dims[place..].rotate_left(1);
                    dims.retain(moves);
                    dims
                };
                let mut far = planes(&window.free);
                far.push(window.rows);
                let hbm = self.saved(window.buffer).typed(window.dtype);
                self.kernel.push(Op::DmaTranspose {
                    dst: tile.with_dims(planes(&tile.dims)),
                    src: hbm.region(window.offset as u64, far),
                });
                tile
            }
            Route::InSquares(place) => self.fetch_in_squares(&window, place),
            Route::InPlace | Route::Shifted | Route::Dma => self.fetch_directly(&window),
        }
    }

    /// A new tile for a window, with the loop at `place` innermost.
    fn tile_along(&mut self, window: &Window, place: usize) -> Tile {
        let (dims, elements) = packed_along(&window.free, place);
        let tile = (self.kernel).sbuf(window.dtype, window.rows.count, elements as u32);
        tile.with_dims(dims)
    }

    fn fetch_directly(&mut self, window: &Window) -> Tile {
        let mut parts = self.memory.parts(window);
        if let [(_, tile)] = &parts[..]
            && tile.first_partition == 0
        {
            return parts.swap_remove(0).1;
        }
        let runs = Runs::new(
            parts.first().map_or(&window.free, |(_, tile)| &tile.dims),
            window.width(),
            false,
        );
        let tile = self
            .kernel
            .sbuf(window.dtype, window.rows.count, runs.elements() as u32);
        if let Some(source) = parts
            .is_empty()
            .then(|| self.regrouped(window, &runs))
            .flatten()
        {
            self.transfer(&tile.into(), &source);
        } else if parts.is_empty() {
            let hbm = self.saved(window.buffer);
            self.transfer(&tile.into(), &far_side(hbm, window, &runs));
        }
        for (first, source) in parts {
            self.transfer(
                &tile.rows(first as u32, source.partitions.into()).into(),
                &source.with_dims(runs.far.clone()),
            );
        }
        tile.with_dims(runs.near)
    }

    /// DMA cannot step backwards, so the vector engine turns each group of 32 partitions over.
    fn fetch_upside_down(&mut self, window: &Window) -> Tile {
        let rows = window.rows.count as usize;
        let step = i64::from(window.rows.step);
        let tile = self.tile(window.dtype, rows.next_multiple_of(32), &window.free);
        for (first, count) in pieces(rows, 32) {
            let offset = window.offset + (first + count - 1) as i64 * step;
            let upright = Window {
                offset,
                rows: dim(count, -step),
                ..window.clone()
            };
            let mut group = self.fetch_plain(upright, Way::Cheapest);
            group.dims.truncate(window.free.len());
            if count < 32 {
                let whole = self.tile(window.dtype, 32, &group.dims);
                self.fill(&whole, 0);
                self.copy(&whole.clone().rows(0, count as u32), &group);
                group = whole;
            }
            let selectors = std::array::from_fn(|lane| count.saturating_sub(lane + 1) as u8);
            in_patterns(
                [&tile.clone().rows(first as u32, 32), &group],
                4,
                |[dst, src]| {
                    self.kernel.push(Op::Shuffle {
                        dst,
                        src,
                        selectors,
                    });
                },
            );
        }
        tile.rows(0, rows as u32)
    }

    /// Along loops where the window stays put, the tile's first element is stored.
    pub(super) fn store(&mut self, window: &Window, tile: &Tile) {
        let mut window = window.clone();
        let mut tile = tile.clone();
        if window.rows.step == 0 {
            window.rows.count = 1;
            tile.partitions = 1;
        }
        for (to, from) in window
            .free
            .iter_mut()
            .zip(&mut tile.dims)
            .filter(|(to, _)| !moves(to))
        {
            *to = dim(1, 0);
            *from = dim(1, 0);
        }
        match self.route(&window, true).0 {
            Route::Transposed(place) => {
                self.store_transposed(&window, &tile, place, Self::store_directly)
            }
            _ => self.store_directly(&window, &tile),
        }
    }

    /// Stores past the resident copy.
    pub(super) fn store_in_hbm(&mut self, hbm: View, window: &Window, tile: &Tile) {
        let store =
            |tiler: &mut Self, window: &Window, tile: &Tile| tiler.store_runs(hbm, window, tile);
        match self.hbm_route(window, true).0 {
            Route::Transposed(place) if tile.first_partition == 0 => {
                self.store_transposed(window, tile, place, store)
            }
            _ => store(self, window, tile),
        }
    }

    fn store_transposed(
        &mut self,
        window: &Window,
        tile: &Tile,
        place: usize,
        store: impl Fn(&mut Self, &Window, &Tile),
    ) {
        let window = window.with_spare_loop();
        let mut tile = tile.clone();
        tile.dims.push(dim(1, 0));
        for (first, count) in pieces(window.free[place].count as usize, PARTITIONS) {
            let swapped = window.swapped(place, first, count);
            let runs = Runs::new(&swapped.free, window.width(), true);
            let turned = self
                .kernel
                .sbuf(window.dtype, count as u32, runs.elements() as u32)
                .with_dims(runs.near);
            self.transpose(&turned, &part(&tile, place, first, count), place);
            store(self, &swapped, &turned);
        }
    }

    fn store_directly(&mut self, window: &Window, tile: &Tile) {
        let parts = self.memory.parts(window);
        match &parts[..] {
            [] => {
                let hbm = self.evict(window.buffer);
                return self.store_runs(hbm, window, tile);
            }
            [(_, place)] if place.first_partition == 0 => self.copy(place, tile),
            [(_, place), ..] => {
                let runs = Runs::new(&place.dims, window.width(), true);
                let source = self.laid_out(tile, &runs);
                for (first, place) in &parts {
                    let rows = source.clone().rows(*first as u32, place.partitions.into());
                    self.transfer(&place.with_dims(runs.far.clone()), &rows);
                }
            }
        }
        self.memory.wrote(window.clone());
    }

    fn store_runs(&mut self, hbm: View, window: &Window, tile: &Tile) {
        if let Some(runs) = self
            .router(window)
            .patched_runs(window)
            .filter(|_| tile.first_partition == 0)
        {
            let whole = self
                .kernel
                .sbuf(window.dtype, window.rows.count, runs.elements() as u32);
            let far = far_side(hbm, window, &runs);
            self.transfer(&whole.into(), &far);
            self.copy(&whole.with_dims(runs.near), tile);
            return self.transfer(&far, &whole.into());
        }
        let runs = Runs::new(&window.free, window.width(), true);
        let source = self.laid_out(tile, &runs);
        self.transfer(&far_side(hbm, window, &runs), &source);
    }

    /// The tile as a stream in the order of `runs`: itself if that keeps the runs whole, and
    /// otherwise a copy.
    pub(super) fn laid_out(&mut self, tile: &Tile, runs: &Runs) -> Region {
        let mut order: Vec<usize> = (0..runs.near.len())
            .filter(|&place| moves(&runs.near[place]))
            .collect();
        order.sort_by_key(|&place| std::cmp::Reverse(runs.near[place].step));
        let stream = merged(order.iter().map(|&place| tile.dims[place]));
        let run = runs.run() as u32;
        let whole = run == 1
            || stream
                .last()
                .is_some_and(|inner| inner.step == 1 && inner.count % run == 0);
        if tile.first_partition != 0 || whole && stream.iter().all(|dim| dim.step > 0) {
            return tile.with_dims(stream);
        }
        let copy = self
            .kernel
            .sbuf(tile.dtype, tile.partitions.into(), runs.elements() as u32);
        self.copy(&copy.with_dims(runs.near.clone()), tile);
        copy.into()
    }

    pub(super) fn transfer(&mut self, dst: &Region, src: &Region) {
        debug_assert_eq!(bytes_of(dst.dtype), bytes_of(src.dtype));
        let [dst, src] = [dst, src].map(|side| {
            side.with_dims(merged(side.dims.iter().copied()))
                .typed(dst.dtype)
        });
        self.kernel.dma(dst, src);
    }
}

fn far_side(hbm: View, window: &Window, runs: &Runs) -> Region {
    let dims: Vec<Dim> = [window.rows]
        .into_iter()
        .chain(runs.far.iter().copied())
        .collect();
    hbm.typed(window.dtype).region(window.offset as u64, dims)
}
