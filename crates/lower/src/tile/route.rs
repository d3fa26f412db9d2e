//! The ways between a buffer and a tile, and what each costs.

use opentrn_backend::cost::Nanoseconds;
use opentrn_backend::ir::Dim;

use super::Tiler;
use super::patch::{PARTITIONS, Window};
use super::pattern::moves;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Engines reach it where it is.
    InPlace,
    /// It is in SBUF, but starts at another partition.
    Shifted,
    Dma,
    /// This free loop is moved as the partitions, and the tensor engine exchanges the two. One past
    /// the last loop stands for a loop that runs once.
    Transposed(usize),
}

/// A partition's share of a window, as contiguous runs laid end to end in a tile.
pub struct Runs {
    /// The loops on the far side, outermost first. The last is the run.
    pub far: Vec<Dim>,
    /// The window's own loops, within the tile.
    pub near: Vec<Dim>,
}

/// A load reads through gaps up to this size, since a new run would cost more. The number is a
/// guess.
const SMALL_GAP_BYTES: i64 = 128;
/// Shorter runs are not worth a descriptor each. A guess.
const SHORT_RUN_BYTES: i64 = 32;
/// What a tile may take of each partition once its runs take in gaps. A guess.
const MOST_PADDED_BYTES: i64 = 24 << 10;

impl Runs {
    /// No step is negative. Unless `exact`, runs may take in elements that the window skips.
    pub fn new(free: &[Dim], width: i64, exact: bool) -> Runs {
        let mut order: Vec<usize> = (0..free.len())
            .filter(|&place| moves(&free[place]))
            .collect();
        order.sort_by_key(|&place| free[place].step);
        let mut rest: i64 = order
            .iter()
            .map(|&place| i64::from(free[place].count))
            .product();
        let most = (2 * rest).max(MOST_PADDED_BYTES / width);
        let mut near = free.to_vec();
        let mut far = Vec::new();
        let mut run = 1;
        let mut elements = 1;
        for place in order {
            let count = i64::from(free[place].count);
            let step = i64::from(free[place].step);
            let longer = run + (count - 1) * step;
            rest /= count;
            if far.is_empty()
                && (step == run
                    || !exact && (step - run) * width <= SMALL_GAP_BYTES && longer * rest <= most)
            {
                run = longer;
                elements = longer;
            } else {
                far.insert(0, free[place]);
                near[place].step = elements as i32;
                elements *= count;
            }
        }
        far.push(Dim::new(run as u32, 1));
        Runs { far, near }
    }

    pub fn run(&self) -> usize {
        self.far.last().map_or(1, |run| run.count as usize)
    }

    pub fn elements(&self) -> usize {
        self.far.iter().map(|dim| dim.count as usize).product()
    }
}

pub fn forwards(free: &[Dim]) -> Vec<Dim> {
    free.iter()
        .map(|dim| Dim::new(dim.count, dim.step.abs()))
        .collect()
}

impl Tiler<'_> {
    fn dma_cost(&self, window: &Window, writes: bool) -> Nanoseconds {
        let runs = Runs::new(&forwards(&window.free), window.width(), writes);
        let run = runs.run();
        let partitions = if writes && window.rows.step == 0 {
            1
        } else {
            window.rows.count as usize
        };
        self.prices.dma(
            partitions,
            runs.elements() / run,
            run * window.width() as usize,
        )
    }

    pub(super) fn route(&self, window: &Window, writes: bool) -> (Route, Nanoseconds) {
        let on_chip = self.best_route(window, |window| self.resident_route(window, writes));
        if let Some(best @ (Route::InPlace | Route::Shifted, _)) = on_chip {
            return best;
        }
        let (route, cost) = self.hbm_route(window, writes);
        let cost = if self.memory.is_unsaved(window.buffer) {
            3 * cost
        } else {
            cost
        };
        // Both are rough, and HBM adds latency.
        on_chip
            .filter(|(_, on_chip)| *on_chip <= 2 * cost)
            .unwrap_or((route, cost))
    }

    pub(super) fn hbm_route(&self, window: &Window, writes: bool) -> (Route, Nanoseconds) {
        let cost = |window: &Window| match writes && self.patched_runs(window).is_some() {
            true => 2 * self.dma_cost(window, false) + self.prices.vector(window.elements()),
            false => self.dma_cost(window, writes),
        };
        self.best_route(window, |window| Some((Route::Dma, cost(window))))
            .unwrap_or((Route::Dma, 0))
    }

    /// Runs that take in a store's gaps, if it is quicker to load them, change them and store them
    /// whole.
    pub(super) fn patched_runs(&self, window: &Window) -> Option<Runs> {
        if !self.memory.is_whole(window.buffer) {
            return None;
        }
        let [exact, padded] =
            [true, false].map(|exact| Runs::new(&forwards(&window.free), window.width(), exact));
        let mut loops: Vec<Dim> = padded
            .far
            .iter()
            .copied()
            .chain([window.rows])
            .filter(moves)
            .collect();
        loops.sort_by_key(|dim| dim.step);
        let extent = |extent: i64, dim: &Dim| {
            (i64::from(dim.step) >= extent)
                .then(|| extent + i64::from(dim.step) * i64::from(dim.count - 1))
        };
        let apart = loops.iter().try_fold(1, extent).is_some();
        (apart
            && exact.run() as i64 * window.width() < SHORT_RUN_BYTES
            && padded.run() >= 8 * exact.run())
        .then_some(padded)
    }

    pub(super) fn resident_route(
        &self,
        window: &Window,
        writes: bool,
    ) -> Option<(Route, Nanoseconds)> {
        let aligned =
            self.memory.layout(window.buffer)?.locate(window)?.first_row % PARTITIONS == 0;
        Some(if aligned {
            (Route::InPlace, 0)
        } else {
            (Route::Shifted, self.dma_cost(window, writes))
        })
    }

    /// The cheapest of `direct`, and `direct` with a transpose.
    fn best_route(
        &self,
        window: &Window,
        direct: impl Fn(&Window) -> Option<(Route, Nanoseconds)>,
    ) -> Option<(Route, Nanoseconds)> {
        let mut best = direct(window);
        let least = self.prices.dma(1, 1, 0) + self.prices.vector(0);
        if best.is_some_and(|(_, cost)| cost <= least)
            || window.rows.step == 0 && window.rows.count > 1
        {
            return best;
        }
        let mut window = window.clone();
        window.free.push(Dim::new(1, 0));
        for (place, one) in window
            .free
            .iter()
            .enumerate()
            .filter(|(place, one)| moves(one) || place + 1 == window.free.len())
        {
            let count = one.count as usize;
            let step = i64::from(one.step);
            let mut swapped = window.swapped(place, 0, count.min(PARTITIONS));
            swapped.offset += step.min(0) * (count as i64 - 1);
            swapped.rows.step = swapped.rows.step.abs();
            let Some((_, moving)) = direct(&swapped) else {
                continue;
            };
            let exchange = self.prices.transpose(count.min(PARTITIONS), window.width());
            let cost = count.div_ceil(PARTITIONS) as Nanoseconds
                * (moving + (window.elements() / count) as Nanoseconds * exchange);
            if best.is_none_or(|(_, best)| cost < best) {
                best = Some((Route::Transposed(place), cost));
            }
        }
        best
    }
}
