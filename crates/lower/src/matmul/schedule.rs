//! A matmul's schedule: everything that is chosen about it, and nothing that follows from that.
//!
//! ```text
//! for each panel                  the held operand's part of it is fetched once
//!   for each strip of the panel   the other operand's part of it is fetched once
//!     for each block of the strip its banks stay in PSUM for the whole depth
//!       for each 128 of the depth, and each tap
//!         a matmul for each 128 rows of each bank
//!       the rest of the nest, on each bank
//! ```
//!
//! Each of those is a box with an extent on every axis of the [arranged](super::Arranged) nest, as
//! is the cell in which an operand is fetched. All boxes lie on grids that start at 0. A cell's
//! extents on the depth and the rows are multiples of 128, and on the columns multiples of a
//! bank's, unless they take the axis whole. So each matmul finds its operands in one cell each.

use std::fmt;

use crate::nest::PerAxis;
use crate::tile::route::Way;

/// For each axis, how many of its indices a box takes.
pub type Extents = PerAxis<usize>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Multiplicand {
    Stationary,
    Moving,
}

impl Multiplicand {
    pub const BOTH: [Multiplicand; 2] = [Multiplicand::Stationary, Multiplicand::Moving];

    pub fn other(self) -> Multiplicand {
        Multiplicand::BOTH[1 - self as usize]
    }
}

/// An axis in the partitions. Each holds `lanes` neighbouring indices, which become an axis of
/// their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Across {
    pub axis: usize,
    pub lanes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrangement {
    /// Whether the nest's moving operand is the stationary one.
    pub is_swapped: bool,
    /// In the operands' partitions.
    pub depth: Option<Across>,
    /// In the result's.
    pub rows: Option<Across>,
}

/// How an operand reaches SBUF.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Feed {
    pub cell: Extents,
    /// The cells take these in turn, which can share transposes between two units.
    pub ways: [Way; 2],
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatmulSchedule {
    pub arrangement: Arrangement,
    /// Of the stationary operand, then the moving one.
    pub feeds: [Feed; 2],
    pub held: Multiplicand,
    pub panel: Extents,
    pub strip: Extents,
    pub block: Extents,
    pub bank: Extents,
    /// Into how many bands of columns the array is cut. The banks of a block take them in turn.
    pub bands: usize,
    /// Whether results that are read later stay in SBUF.
    pub keeps_results: bool,
}

impl fmt::Display for MatmulSchedule {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Arrangement {
            is_swapped,
            depth,
            rows,
        } = self.arrangement;
        write!(out, "{}", if is_swapped { "swapped" } else { "as written" })?;
        for (name, across) in [("depth", depth), ("rows", rows)] {
            if let Some(Across { axis, lanes }) = across {
                write!(out, ", {name} axis {axis} in {lanes} lanes")?;
            }
        }
        writeln!(out, "\n  panel {:?} strip {:?}", self.panel, self.strip)?;
        write!(
            out,
            "  block {:?} bank {:?} bands {}",
            self.block, self.bank, self.bands
        )?;
        writeln!(
            out,
            "{}",
            if self.keeps_results {
                ", kept in SBUF"
            } else {
                ""
            }
        )?;
        for (side, Feed { cell, ways }) in Multiplicand::BOTH.into_iter().zip(&self.feeds) {
            let held = if side == self.held { ", held" } else { "" };
            let ways = &ways[..1 + usize::from(ways[0] != ways[1])];
            writeln!(out, "  {side:?} in cells of {cell:?} by {ways:?}{held}")?;
        }
        Ok(())
    }
}
