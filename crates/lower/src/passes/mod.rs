//! Passes over the loop IR.
//!
//! Each takes a program that `nest::verify` accepts and leaves one, with the same values in its
//! outputs. `in-place` comes first, since a copy that it takes back no longer stands between two
//! nests that `fuse` could join.

mod fuse;
mod in_place;
mod merge;
mod widen;

use crate::nest::Program;

pub type Pass = fn(&mut Program);

/// In the order in which they run.
pub const PASSES: [(&str, Pass); 2] = [
    ("in-place", in_place::run),
    ("fuse", |program| {
        fuse::run(program);
        widen::run(program);
    }),
];
