//! What a matmul's price depends on, besides its nest.

use opentrn_backend::ir::{Chip, Dim};
use opentrn_backend::usable_sbuf;

use crate::tile::route::Place;

/// The bytes of each partition that the compiler plans with. Tiles of different lifetimes cut up
/// SBUF, and the eighth that is left to that is a guess.
pub fn sbuf_room(chip: &Chip) -> usize {
    usable_sbuf(chip) as usize / 8 * 7
}

#[derive(Clone, Debug)]
pub struct Setting {
    pub chip: &'static Chip,
    /// The bytes of each partition that no resident holds.
    pub free: usize,
    /// The same, once all have left that the nest does not reach.
    pub room: usize,
    /// How many share HBM.
    pub cores: usize,
    /// For each of the nest's accesses.
    pub sites: Vec<Site>,
}

/// The buffer of one access.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Site {
    pub place: Place,
    /// If an earlier matmul has left it in SBUF: the rows and then the free loops of its first cell.
    pub fetched: Option<Vec<Dim>>,
    pub newcomer: Option<Newcomer>,
}

/// A result that could stay in SBUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Newcomer {
    pub bytes: usize,
    pub largest_footprint: usize,
    /// The bytes from one index to the next along the axis that its reader wants in the partitions,
    /// and how many indices in each.
    pub wanted_step: Option<i64>,
    pub wanted_lanes: usize,
}
