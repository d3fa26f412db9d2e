//! The PJRT plugin, through which JAX and `torch_xla` run on the emulator. Its interface is the C
//! function `GetPjrtApi`; the Rust items are internal.
//!
//! It compiles HLO, and links no MLIR: jaxlib converts and partitions StableHLO for it (`host`).
//! Every call finishes before it returns, so every event is ready when it is made.

mod analysis;
mod api;
mod array;
mod configured;
mod execute;
mod host;
mod machine;
pub mod options;
mod program;
mod routine;

use opentrn_runtime::{Error, Fault};

#[global_allocator]
static ALLOCATOR: opentrn_tensors::heap::Allocator = opentrn_tensors::heap::Allocator;

fn unsupported(what: &str) -> Error {
    Error::new(Fault::Unsupported, format!("not supported: {what}"))
}
