//! The functions of `nki.isa` and `nki.language` that kernels call most, and the parts from which
//! Python composes the rest. Each has its function's name and parameters.

mod activation;
mod arithmetic;
mod dma;
mod language;
mod matmul;
mod moves;
mod reduce;

pub use activation::Activation;
pub use arithmetic::{AluStage, StepOperator};
pub use dma::{Descriptors, DmaOptions};
pub use matmul::{MatmulOptions, Mode, Tiling};
