//! The GPSIMD engine's eight Xtensa cores. Internal: no stability promise.
//!
//! An ELF file is an [`Image`], which can be listed. One that `toolchain` built becomes a
//! [`Library`], whose operators run on the cluster. Only scalar instructions execute: the layouts
//! of the Vision-Q7's bundles are not public. Guest code reaches nothing but the slices in a
//! [`Call`], and this crate has no `unsafe`.

#![forbid(unsafe_code)]

mod bundle;
mod cluster;
mod core;
mod image;
mod instruction;
mod library;
mod listing;
pub mod map;
mod memory;
mod print;
mod stop;
pub mod toolchain;
mod trace;

pub use cluster::{Call, Outcome, Storage, Tensor};
pub use image::{Image, Refusal, is_elf};
pub use library::Library;
pub use listing::{Listing, Share};
pub use memory::{Bytes, Sbuf, Window};
pub use stop::{Cause, Stop};
pub use trace::{Extent, Race, Touch, Trace};

/// Cores in the cluster.
pub const CORES: usize = 8;
