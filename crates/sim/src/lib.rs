//! The emulated machine: memories, five engines a core, DMA and semaphores. Internal: no stability
//! promise.
//!
//! [`Program::load`] decodes a NEFF once into bounds-checked operations (`decode`, `operation`).
//! [`Program::run`] steps through each engine's stream in order, one whole instruction at a time,
//! and blocks on semaphores (`schedule`). Threads never change that order: they only share the
//! partitions of one instruction (`team`).

mod decode;
mod error;
mod evidence;
mod execute;
mod gpsimd;
mod machine;
mod memory;
pub mod observer;
mod operation;
mod program;
mod rounding;
mod schedule;
mod semaphores;
mod sequence;
mod shares;
mod team;
mod variables;

pub use error::{Error, ErrorKind, Place};
pub use program::{Allocation, Arithmetic, Fp32Passes, Options, Program, Summary};
pub use rounding::RoundingStream;
pub use semaphores::{Semaphores, cleared, mask_of};
