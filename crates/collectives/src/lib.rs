//! Collective operations between ranks. Internal: no stability promise.
//!
//! `compose` turns a [`Call`] into one rank's schedule of transfers and sums, `cost` prices a
//! schedule and `execute` carries it out. A [`Communicator`] first makes sure that the whole group
//! asks for the same thing (`mail`), and leaves it to a [`transport`] to move the bytes. The
//! schedule alone fixes the order of every sum, so no transport can change a bit of the result.

mod call;
mod communicator;
mod compose;
mod cost;
mod error;
mod execute;
mod fabric;
mod mail;
mod reduce;
pub mod transport;
mod variable;

pub use call::{Call, Kind};
pub use communicator::{Communicator, Settings, Usage};
pub use compose::Algorithm;
pub use error::{Error, ErrorKind};
pub use fabric::Fabric;
pub use reduce::Reduction;
pub use variable::Portion;

/// Well above the largest cluster in use.
pub const MAX_RANKS: usize = 1 << 20;
