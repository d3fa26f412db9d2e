//! Modelled time on the chip, hardware traces, and reports of both. Internal: no stability promise.
//!
//! A [`Plan`] says what work each instruction is, whatever that costs. [`Plan::time`] plays it
//! against a table of costs (`model`) and gives a [`Timeline`]. [`Trace::join`] gives one from a
//! chip's own records (`ntff`). A [`Report`] shows either.

mod error;
mod model;
mod ntff;
mod plan;
mod report;
mod timeline;

pub use error::Error;
pub use ntff::Trace;
pub use plan::{Needs, Plan, Recorder};
pub use report::{Report, is_calibrated};
pub use timeline::{Event, Timeline};
