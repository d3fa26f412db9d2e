//! Passes over the loop IR.

mod fuse;
mod in_place;
mod merge;

use crate::nest::Program;

pub type Pass = fn(&mut Program);

/// In the order in which they run.
pub const PASSES: [(&str, Pass); 2] = [("in-place", in_place::run), ("fuse", fuse::run)];
