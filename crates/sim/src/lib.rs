//! The emulated machine: memories, five engines a core, DMA and semaphores. Internal: no stability
//! promise.
//!
//! [`Program::load`] decodes a NEFF once into bounds-checked operations (`decode`, `operation`).
//! [`Program::run`] steps through each engine's stream in order, one whole instruction at a time,
//! and blocks on semaphores (`schedule`). The chip's state is in `machine`, and `emulator` applies
//! each operation to it. That is the reference, in which threads only share the partitions of one
//! instruction (`host`). A run that nobody observes hands its work on memory to `plan`, which gives
//! the same bits sooner.

mod decode;
mod emulator;
mod error;
mod evidence;
mod execute;
mod gpsimd;
mod host;
mod machine;
mod memory;
pub mod observer;
mod operation;
mod options;
mod plan;
mod program;
mod rounding;
mod run;
mod schedule;
mod semaphores;
mod sequence;
mod variables;

pub use error::{Error, ErrorKind, Place};
pub use options::{Arithmetic, Fp32Passes, Options, Route};
pub use program::{Allocation, Program};
pub use rounding::RoundingStream;
pub use run::Summary;
pub use semaphores::{Semaphores, cleared, mask_of};
