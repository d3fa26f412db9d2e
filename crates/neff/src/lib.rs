//! The NEFF file format, read and written. Internal: no stability promise.
//!
//! There are two layers. [`Package`] is the container: a header and named members. [`Neff`] is the
//! program that the members describe, as plain data with every name resolved.

mod activation;
mod debug_info;
mod dma;
mod error;
mod header;
pub mod limits;
mod model;
mod package;
mod read;
mod schema;
mod tensor_names;
mod triggers;
mod validate;
mod write;

pub use activation::{ActivationFunction, ActivationSet};
pub use bytes::Bytes;
pub use debug_info::{DebugInfo, Location, Provenance};
pub use dma::{Access, Descriptor, DmaBlock, DmaOp, Queue, Source};
pub use error::Error;
pub use header::{Header, feature};
pub use model::{
    Core, Fp8Config, GpsimdKernel, HbmWindow, Neff, Origin, Saved, Tensor, UcodeFunction, UcodeLib,
    Variable, VariableKind,
};
pub use opentrn_isa::Engine;
pub use opentrn_tensors::DType;
pub use package::{Member, Package};
pub use tensor_names::{TensorLabel, TensorNames, TileUse};
pub use triggers::Triggers;
