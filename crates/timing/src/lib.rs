//! Modelled time on the chip, hardware traces, and reports of both. Internal: no stability promise.
//!
//! A [`Workload`] says what work each instruction is, whatever that costs. [`Workload::time`] plays
//! it against a table of costs (`model`) and gives a [`Timeline`]. [`Trace::join`] gives one from a
//! chip's own records (`ntff`), and [`Coverage`] says what the traces of the fit have shown. A
//! [`Report`] shows either timeline, and a [`Diff`] what changed between two reports.

mod coverage;
mod error;
mod ids;
mod model;
mod ntff;
mod report;
mod timeline;
mod workload;

pub use coverage::Coverage;
pub use error::Error;
pub use ids::EventId;
pub use ntff::Trace;
pub use report::{Diff, Report, Summary};
pub use timeline::{Event, Timeline};
pub use workload::{Needs, Recorder, Workload};
