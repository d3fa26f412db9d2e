//! The GPSIMD engine's eight Xtensa cores. Internal: no stability promise.
//!
//! An ELF file is an [`Image`], which can be listed. Admitted, it is a [`Library`], whose operators
//! run on the cluster: one that `toolchain` built, one from the vendor's compiler for trn1, or one
//! of trn3's [`Kernels`]. Guest code reaches nothing but the slices in a [`Call`], and this crate
//! has no `unsafe`.

#![forbid(unsafe_code)]

mod allowance;
mod bundle;
mod cluster;
mod code;
mod core;
mod devices;
mod firmware;
mod image;
mod instruction;
mod kernels;
mod library;
mod listing;
pub mod map;
mod memory;
mod print;
mod stop;
mod tensor;
pub mod toolchain;
mod trace;
mod vector;

pub use cluster::{Call, Outcome};
pub use image::{Image, Refusal, is_elf};
pub use kernels::{Kernels, Site};
pub use library::Library;
pub use listing::{Listing, Share};
pub use memory::{Bytes, Mapping, Sbuf, Window};
pub use stop::{Cause, Stop};
pub use tensor::{Payload, Storage, Tensor};
pub use trace::{Extent, Race, Touch, Trace};

/// Cores in the cluster.
pub const CORES: usize = 8;
