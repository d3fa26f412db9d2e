//! Transposes on the Vector Engine, for a chip whose Tensor Engine moves only a byte at a time.
//!
//! The Vector Engine transposes squares of 32 partitions by 32 elements, each where it lies. So the
//! load puts each square into the partitions that it is to end up in. Its runs are then only 32
//! rows of the window long, which is why this suits rows that have several neighbouring elements:
//! a matmul's depth in lanes.

use opentrn_backend::ir::{Chip, Dim, Op};

use super::Tiler;
use super::patch::{PARTITIONS, Window, dim, unsigned};
use super::pattern::{Tile, in_patterns, moves, packed};

const SIDE: usize = 32;
/// The bytes in each partition of a step of the depth, from the best on. They give runs of 512 and
/// 256 bytes, which move at 84% and 72% of HBM's rate.
const LANE_BYTES: [usize; 2] = [16, 8];

/// In how many lanes a contiguous depth of this size would best go this way, if it can.
pub fn lanes(chip: &Chip, size: usize, element_bytes: usize) -> Option<usize> {
    let mut all = LANE_BYTES.into_iter().map(|bytes| bytes / element_bytes);
    all.find(|lanes| !chip.transpose_mode && size.is_multiple_of(lanes * PARTITIONS))
}

/// A window whose rows follow one another in HBM, cut into squares.
pub struct Squares {
    /// The bytes that are moved as one, and how many such words a row has.
    pub word_bytes: usize,
    pub words: usize,
    /// The window's loops, within the tile that it arrives in.
    pub dims: Vec<Dim>,
    /// Those that lead from square to square, in HBM and in elements.
    far: Vec<Dim>,
    /// How many there are in each group of partitions.
    pub count: usize,
}

impl Squares {
    /// The free loop at `place` is in the partitions on the way.
    pub fn of(window: &Window, place: usize) -> Option<Squares> {
        let lanes = window.rows.step;
        let is_lane = |one: &Dim| moves(one) && *one == Dim::new(lanes as u32, 1);
        let lane = window.free.iter().position(is_lane);
        let turned = window.free[place];
        let is_whole = |one: Dim| one.step > 0 && (one.count as usize).is_multiple_of(SIDE);
        (is_whole(window.rows) && is_whole(turned) && lane != Some(place)).then_some(())?;
        (lane.is_some() || lanes == 1).then_some(())?;
        let mut order = Vec::from_iter(0..window.free.len());
        order.sort_by_key(|&n| (Some(n) == lane, n == place));
        let (packed, elements) = packed(&Vec::from_iter(order.iter().map(|&n| window.free[n])));
        let mut dims = packed.clone();
        (order.iter().zip(packed)).for_each(|(&n, one)| dims[n] = one);
        let others = order.iter().filter(|&&n| n != place && Some(n) != lane);
        let mut far = Vec::from_iter(others.map(|&n| window.free[n]).filter(moves));
        let step = turned.step.checked_mul(SIDE as i32)?;
        far.push(dim(turned.count as usize / SIDE, step.into()));
        let row_bytes = lanes as usize * window.width() as usize;
        let word_bytes = 1 << row_bytes.trailing_zeros().min(2);
        Some(Squares {
            word_bytes,
            words: row_bytes / word_bytes,
            dims,
            far,
            count: elements / lanes as usize / SIDE,
        })
    }

    /// In each square's partitions.
    pub fn run_words(&self) -> usize {
        SIDE * self.words
    }
}

impl Tiler<'_> {
    pub(super) fn fetch_in_squares(&mut self, window: &Window, place: usize) -> Tile {
        let squares = Squares::of(window, place).expect("the router has chosen this way");
        let partitions = window.rows.count;
        let run = SIDE * window.rows.step as usize;
        let elements = (squares.count * run) as u32;
        let [loaded, tile] = [(); 2].map(|()| self.kernel.sbuf(window.dtype, partitions, elements));
        let groups = dim(partitions as usize / SIDE, run as i64);
        let within = dim(SIDE, window.free[place].step.into());
        let far = [&[groups, within], &squares.far[..], &[dim(run, 1)]].concat();
        let hbm = self.saved(window.buffer).typed(window.dtype);
        self.transfer(&loaded.into(), &hbm.region(window.offset as u64, far));

        let loops = vec![
            dim(squares.count, squares.run_words() as i64),
            dim(squares.words, 1),
            dim(SIDE, squares.words as i64),
        ];
        let word = unsigned(squares.word_bytes as u64);
        let [dst, src] = [tile, loaded].map(|it| it.typed(word).with_dims(loops.clone()));
        in_patterns([&dst, &src], 4, |[dst, src]| {
            self.kernel.push(Op::BlockTranspose { dst, src })
        });
        tile.with_dims(squares.dims)
    }
}
