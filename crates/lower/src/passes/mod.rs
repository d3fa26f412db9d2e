//! Passes over the loop IR.
//!
//! Each takes a program that `nest::verify` accepts and leaves one, with the same values in its
//! outputs. `in-place` comes first, since a copy that it takes back no longer stands between two
//! nests that `fuse` could join. `roll` comes before `fuse` has blurred the edges of layers, and ends by
//! closing the windows that are still open.

mod close;
mod flow;
mod fuse;
mod in_place;
mod merge;
pub(crate) mod reshape;
pub mod roll;
mod widen;

use crate::Options;
use crate::nest::Program;
pub(crate) use merge::MOST_REVISITED;

pub type Pass = fn(&mut Program, &Options);

/// In the order in which they run.
pub const PASSES: [(&str, Pass); 3] = [
    ("in-place", |program, _| in_place::run(program)),
    ("roll", |program, options| {
        roll::run(program, options.roll);
        close::run(program);
    }),
    ("fuse", |program, _| {
        fuse::run(program);
        widen::run(program);
    }),
];
