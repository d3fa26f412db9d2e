//! Tensor files: safetensors, npz and folders of npy. Internal: no stability promise.

mod dtype;
pub mod npy;

pub use dtype::DType;
