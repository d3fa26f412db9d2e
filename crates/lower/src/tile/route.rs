//! The routes between a buffer and a tile, and what each costs.
//!
//! A [`Router`] knows of a buffer only its [`Place`], so a search can ask it about a state that
//! the tiler is not in yet. Every route gives the same bits.

use opentrn_backend::cost::{Busy, Nanoseconds, Prices, Stretch};
use opentrn_backend::ir::Dim;
use opentrn_isa::cost::{Side, VectorKind};
use opentrn_isa::{Generation, Memory};

use super::Tiler;
use super::layout::Layout;
use super::patch::{PARTITIONS, Window};
use super::pattern::{moves, packed};
use super::squares::Squares;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Engines reach it where it is.
    InPlace,
    /// It is in SBUF, but starts at another partition.
    Shifted,
    Dma,
    /// This free loop is moved as the partitions, and the Tensor Engine exchanges the two. One past
    /// the last loop stands for a loop that runs once.
    Transposed(usize),
    /// The DMA engines exchange the partitions with this free loop, as they read HBM.
    TransposingDma(usize),
    /// The Vector Engine does, [in squares](super::squares) that come from HBM.
    InSquares(usize),
}

/// A kind of route that a schedule asks for. A window that cannot go that way takes its cheapest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    /// What takes least if nothing overlaps it. That is never a transposing DMA, which pays only
    /// while the DMA engines have time to spare.
    Cheapest,
    Plain,
    TensorEngine,
    TransposingDma,
}

/// Where a buffer is, as far as the routes to it depend on that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Place {
    /// If it is in SBUF.
    pub layout: Option<Layout>,
    /// Whether HBM lacks some of what is there.
    pub is_unsaved: bool,
    /// Whether every byte has a value.
    pub is_whole: bool,
    /// Whether only the run knows its address in HBM.
    pub is_displaced: bool,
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

fn forwards(free: &[Dim]) -> Vec<Dim> {
    free.iter()
        .map(|dim| Dim::new(dim.count, dim.step.abs()))
        .collect()
}

/// `shape`, packed with the loop at `place` innermost, as a transpose leaves it.
pub fn packed_along(shape: &[Dim], place: usize) -> (Vec<Dim>, usize) {
    let mut shape = shape.to_vec();
    shape[place..].rotate_left(1);
    let (mut dims, elements) = packed(&shape);
    dims[place..].rotate_right(1);
    (dims, elements)
}

/// By the Trainium2 architecture guide, the DMA engines transpose so many rows at a time, of
/// elements of two or four bytes.
const TRANSPOSED_ROWS: u32 = 16;
/// The loops that a descriptor has around its plane.
const MOST_PLANE_LOOPS: usize = 2;

#[derive(Clone, Copy)]
pub struct Router {
    pub prices: Prices,
    pub place: Place,
    /// How many share HBM.
    pub cores: usize,
}

/// So many runs in each of so many partitions.
fn side(in_hbm: bool, partitions: usize, runs: usize, run_bytes: usize, step_bytes: i64) -> Side {
    let across = (partitions as u64, Memory::Sbuf.stride().into());
    Side::new(
        in_hbm,
        run_bytes as u64,
        [(runs as u64, step_bytes), across],
    )
}

impl Router {
    /// The same buffer, past its resident copy.
    pub fn in_hbm(mut self) -> Router {
        self.place.layout = None;
        self
    }

    pub fn route(&self, window: &Window, writes: bool, way: Way) -> (Route, Busy) {
        let direct = self.direct(window, writes);
        let is_small =
            direct.1.dma <= self.transfer(1, 1, 1, true).dma && self.place.layout.is_none();
        let is_repeated = window.rows.step == 0 && window.rows.count > 1;
        if matches!(direct.0, Route::InPlace | Route::Shifted) || is_repeated || way == Way::Plain {
            return direct;
        }
        let asked = match way {
            Way::TransposingDma if !writes => self.by_transposing_dma(window),
            Way::TensorEngine => self.by_tensor_engine(window, writes),
            _ => None,
        };
        let other = || {
            let squares = (!is_small && !writes).then(|| self.in_squares(window));
            let transposed = (!is_small).then(|| self.by_tensor_engine(window, writes))?;
            let transposed = cheapest(transposed.into_iter().chain(squares.flatten()))?;
            (transposed.1.in_turn() < direct.1.in_turn()).then_some(transposed)
        };
        asked.or_else(other).unwrap_or(direct)
    }

    /// The loops of the tile that a route brings, and the elements of SBUF that it takes: for good,
    /// and on the way.
    pub fn arrival(&self, window: &Window, route: Route) -> (Vec<Dim>, [usize; 2]) {
        let located = || self.place.layout?.locate(window).map(|it| it.free);
        let in_runs = |free: &[Dim]| Runs::new(&forwards(free), window.width(), false);
        match route {
            Route::InPlace => (located().unwrap_or_default(), [0; 2]),
            Route::Shifted | Route::Dma => {
                let runs = in_runs(&located().unwrap_or(window.free.clone()));
                let elements = runs.elements();
                (runs.near, [elements, 0])
            }
            Route::TransposingDma(place) => {
                let (dims, elements) = packed_along(&window.free, place);
                (dims, [elements, 0])
            }
            Route::InSquares(place) => {
                let squares = Squares::of(window, place);
                let dims = squares.map(|it| it.dims).unwrap_or_default();
                (dims, [window.elements(); 2])
            }
            Route::Transposed(place) => {
                let window = window.with_spare_loop();
                let (mut dims, elements) = packed_along(&window.free, place);
                dims.pop();
                let swapped = first_swapped(&window, place);
                let [passing, _] = self.arrival(&swapped, self.direct(&swapped, false).0).1;
                (dims, [elements, passing])
            }
        }
    }

    fn transfer(&self, partitions: usize, runs: usize, run_bytes: usize, from_hbm: bool) -> Busy {
        let [from, to] = [from_hbm, false].map(|it| side(it, partitions, runs, run_bytes, 0));
        self.prices.moving(from, to, false, self.cores)
    }

    fn load(&self, window: &Window, from_hbm: bool) -> Busy {
        let runs = Runs::new(&forwards(&window.free), window.width(), false);
        let run_bytes = runs.run() * window.width() as usize;
        let partitions = window.rows.count as usize;
        self.transfer(
            partitions,
            runs.elements() / runs.run(),
            run_bytes,
            from_hbm,
        )
    }

    fn store(&self, window: &Window, to_hbm: bool) -> Busy {
        let runs = Runs::new(&forwards(&window.free), window.width(), true);
        let partitions = if moves(&window.rows) {
            window.rows.count
        } else {
            1
        } as usize;
        let count = runs.elements() / runs.run();
        let run_bytes = runs.run() * window.width() as usize;
        let next = runs.far.iter().rev().nth(1).unwrap_or(&window.rows);
        let from = side(false, partitions, count, run_bytes, 0);
        let to = Side {
            step_bytes: u64::from(next.step.unsigned_abs()) * window.width() as u64,
            ..side(to_hbm, partitions, count, run_bytes, 0)
        };
        self.prices.moving(from, to, false, self.cores)
    }

    /// With no transpose.
    fn direct(&self, window: &Window, writes: bool) -> (Route, Busy) {
        let moved = |in_hbm| match writes {
            true => self.store(window, in_hbm),
            false => self.load(window, in_hbm),
        };
        match self.place.layout.and_then(|layout| layout.locate(window)) {
            Some(at) if at.first_row % PARTITIONS == 0 => return (Route::InPlace, Busy::default()),
            Some(_) => return (Route::Shifted, moved(false)),
            None => {}
        }
        let mut busy = match writes && self.patched_runs(window).is_some() {
            true => {
                self.load(window, true) * 2
                    + self.prices.computing(VectorKind::Serial, window.elements())
            }
            false => moved(true),
        };
        if self.place.is_displaced {
            busy.dma = busy.dma.max(self.prices.describing());
        }
        (Route::Dma, busy * self.detour())
    }

    /// How much dearer HBM is for a buffer that is in SBUF. It must be saved first, a store makes
    /// it leave, and both add latency. The numbers are guesses.
    fn detour(&self) -> usize {
        match (self.place.layout, self.place.is_unsaved) {
            (None, _) => 1,
            (Some(_), false) => 2,
            (Some(_), true) => 6,
        }
    }

    fn by_tensor_engine(&self, window: &Window, writes: bool) -> Option<(Route, Busy)> {
        let window = window.with_spare_loop();
        let loops = window.free.iter().enumerate();
        let places = loops.filter(|(place, one)| moves(one) || place + 1 == window.free.len());
        let routes = places.map(|(place, one)| {
            let count = one.count as usize;
            let swapped = first_swapped(&window, place);
            let [mut rows, mut columns] = [&swapped, &window].map(|it| it.rows.count as usize);
            if writes {
                std::mem::swap(&mut rows, &mut columns);
            }
            let block = Stretch::packed(columns, window.width() as usize);
            let each = self.direct(&swapped, writes).1
                + (self.prices).transposing(block, rows, window.elements() / count);
            (Route::Transposed(place), each * count.div_ceil(PARTITIONS))
        });
        cheapest(routes)
    }

    fn in_squares(&self, window: &Window) -> Option<(Route, Busy)> {
        (!self.prices.0.transpose_mode && !self.place.is_displaced).then_some(())?;
        let routes = (0..window.free.len()).filter_map(|place| {
            let squares = Squares::of(window, place)?;
            let run_bytes = squares.run_words() * squares.word_bytes;
            let load = self.transfer(window.rows.count as usize, squares.count, run_bytes, true);
            let turning = self.prices.turning_squares(Stretch {
                elements: squares.count * squares.run_words(),
                element_bytes: squares.word_bytes,
                step: squares.words as i32,
            });
            Some((Route::InSquares(place), load * self.detour() + turning))
        });
        cheapest(routes)
    }

    fn by_transposing_dma(&self, window: &Window) -> Option<(Route, Busy)> {
        let width = window.width() as usize;
        let loops = window.free.iter().filter(|one| moves(one)).count();
        let is_possible = self.prices.0.generation >= Generation::Trn2
            && matches!(width, 2 | 4)
            && window.rows.step == 1
            && loops <= 1 + MOST_PLANE_LOOPS
            && !self.place.is_displaced;
        let places = window.free.iter().enumerate();
        let places =
            places.filter(|(_, one)| is_possible && moves(one) && one.count >= TRANSPOSED_ROWS);
        let routes = places.map(|(place, one)| {
            let [rows, columns] = [one.count, window.rows.count].map(|count| count as usize);
            let planes = window.elements() / rows;
            let from = side(true, 1, planes * rows, columns * width, 0);
            let to = side(false, columns, planes, rows * width, 0);
            let busy = self.prices.moving(from, to, true, self.cores);
            (Route::TransposingDma(place), busy * self.detour())
        });
        cheapest(routes)
    }

    /// Runs that take in a store's gaps, if it is quicker to load them, change them and store them
    /// whole.
    pub fn patched_runs(&self, window: &Window) -> Option<Runs> {
        if !self.place.is_whole {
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
}

fn cheapest(routes: impl Iterator<Item = (Route, Busy)>) -> Option<(Route, Busy)> {
    routes.min_by(|a, b| a.1.in_turn().total_cmp(&b.1.in_turn()))
}

/// The first of the windows, with its rows running forwards, that are transposed at `place`.
fn first_swapped(window: &Window, place: usize) -> Window {
    let Dim { count, step } = window.free[place];
    let mut swapped = window.swapped(place, 0, PARTITIONS.min(count as usize));
    swapped.offset += i64::from(step.min(0)) * i64::from(count - 1);
    swapped.rows.step = swapped.rows.step.abs();
    swapped
}

impl Tiler<'_> {
    pub(super) fn router(&self, window: &Window) -> Router {
        Router {
            prices: self.prices,
            place: self.memory.place(window.buffer),
            cores: self.search.cores,
        }
    }

    /// The cheapest route, and its time if nothing overlaps it.
    pub(super) fn route(&self, window: &Window, writes: bool) -> (Route, Nanoseconds) {
        let (route, busy) = self.router(window).route(window, writes, Way::Cheapest);
        (route, busy.in_turn() as Nanoseconds)
    }

    pub(super) fn hbm_route(&self, window: &Window, writes: bool) -> (Route, Nanoseconds) {
        let (route, busy) = (self.router(window).in_hbm()).route(window, writes, Way::Cheapest);
        (route, busy.in_turn() as Nanoseconds)
    }
}
