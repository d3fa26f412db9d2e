//! Where each instruction's fields lie in its 64 bytes. Several opcodes can share a layout.
//!
//! `partitions` is how many partitions take part, from the one in each operand's own address.
//! After `=>` stands a field's role: a method of `roles::Roles`, with the other fields that it needs.

mod collective;
mod control;
mod dma;
mod gpsimd;
mod tensor;
mod vector;

pub use collective::*;
pub use control::*;
pub use dma::*;
pub use gpsimd::*;
pub use tensor::*;
pub use vector::*;
