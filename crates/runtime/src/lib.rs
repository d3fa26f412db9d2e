//! Loads and runs programs for Trainium and Inferentia2 on any CPU.
//!
//! A [`Model`] is decoded once, and may then be executed any number of times, from any number of
//! threads.
//!
//! ```no_run
//! use opentrn_runtime::{Model, Options, Tensors};
//!
//! let model = Model::load("model.neff")?;
//! let inputs = Tensors::read("in.safetensors", model.inputs())?;
//! let (outputs, execution) = model.run(&inputs, &Options::default())?;
//! outputs.write("out.safetensors")?;
//! println!("{}", model.report(&execution).to_json());
//! # Ok::<(), opentrn_runtime::Error>(())
//! ```
//!
//! [`Model::execute`] does the same on buffers that the caller owns, and [`compile`] makes a NEFF
//! of HLO.
//!
//! What these pages show is stable: later versions only add to it, which is why options and enums
//! are `non_exhaustive`. Items that are hidden from them serve opentrn's own crates, and may change
//! in any version.

#![warn(missing_docs)]

mod bind;
mod check;
mod compile;
mod conditions;
mod error;
mod float_mode;
mod foreign;
#[doc(hidden)]
pub mod framework;
mod load;
mod logical_core;
mod model;
mod nan;
mod options;
#[doc(hidden)]
pub mod profile;
mod random;
mod ranks;
mod report;
mod rounding;
#[doc(hidden)]
pub mod settings;
mod streams;
mod tensors;
mod times;

pub use check::Findings;
#[doc(hidden)]
pub use compile::auto_cast_of;
pub use compile::{CompileOptions, Compiled, compile};
#[doc(hidden)]
pub use error::catching_panics;
pub use error::{Error, Fault};
#[doc(hidden)]
pub use float_mode::in_default_float_mode;
#[doc(hidden)]
pub use load::{Content, Loaded, Precompiled, Source, is_mlir, parse_with};
#[doc(hidden)]
pub use logical_core::{check_logical_core_size, lnc_of};
pub use model::{Execution, Model};
#[doc(hidden)]
pub use nan::refuse_nan;
pub use opentrn_collectives::{Algorithm, Settings as JobOptions};
pub use opentrn_isa::Generation as Target;
pub use opentrn_lower::AutoCast;
#[doc(hidden)]
pub use opentrn_lower::{legalize::BEYOND_F32, legalize::overflows_f32, portability};
pub use opentrn_neff::{DType, Tensor as TensorSpec};
pub use opentrn_num::simd::Level as Simd;
#[doc(hidden)]
pub use opentrn_sanitize::keep_source;
pub use options::{Fallback, Options};
pub use ranks::Rank;
#[doc(hidden)]
pub use ranks::job_secret;
pub use report::Report;
pub use rounding::Rounding;
pub use tensors::Tensors;
