//! Element types, rounding and the SIMD kernels. Internal: no stability promise.
//!
//! Every kernel gives the same bits at every [`simd::Level`]: the order of each sum is fixed,
//! nothing is fused except where a chip fuses it, and each NaN that reaches memory is the one quiet
//! NaN of its type.

pub mod activation;
mod buffer;
mod convert;
mod dtype;
mod element;
mod float_format;
mod float_ops;
pub mod fold;
pub mod fp8;
mod integer_ops;
mod lane;
mod random;
pub mod simd;
mod stochastic;

pub use buffer::Buffer;
pub use dtype::{DType, TypeKind};
pub use element::Element;
pub use float_format::{FloatFormat, Specials};
pub use float_ops::FloatOp;
pub use integer_ops::{IntegerKind, IntegerOp};
pub use lane::Lane;
pub use random::{SplitMix, Xorwow, split_mix};
pub use stochastic::Noise;
