//! The kernel IR, and its compilation to a NEFF. Internal: no stability promise.

mod error;
pub mod ir;

pub use error::Error;
