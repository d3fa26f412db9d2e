//! What JAX, PyTorch and NKI need beyond a [`Model`](crate::Model): compiling through a cache,
//! arrays that are donated, and work that Ctrl-C can end. For opentrn's own crates; no stability
//! promise.

#![allow(missing_docs, reason = "hidden from the public pages")]

mod abandon;
mod bridge;
mod cache;
mod donation;
mod graph;
mod process;
mod signals;
pub mod stablehlo;

pub use crate::times::append_line;
pub use abandon::{Abandoned, abandonable};
pub use bridge::{Bridge, Host, Question, Stop};
pub use cache::Cache;
pub(crate) use donation::fit_to_arrays;
pub use graph::{Built, Graph, Note, file_stem, save};
pub use opentrn_driver::is_main_thread;
pub use process::this_library;
pub use signals::Signals;
