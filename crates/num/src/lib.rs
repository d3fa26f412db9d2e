//! Element types, rounding and the SIMD kernels. Internal: no stability promise.

pub mod fp8;

mod element;
pub use element::Element;
