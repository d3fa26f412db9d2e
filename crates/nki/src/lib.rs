//! The tracer of NKI, without Python. Internal: no stability promise.
//!
//! A kernel's function runs once for each core, and each call that it makes becomes a method of that
//! core's [`Trace`]. A call goes through three steps:
//!
//! 1. [`check`] refuses what the documentation or the chip does not allow, in the user's words.
//! 2. `fit` and `transfer` turn [`Tensor`]s into views that one instruction can walk. What it cannot
//!    walk goes through a temporary tile, or is cut into pieces.
//! 3. The statement is pushed to the back end's builder, with the line that made the call.
//!
//! [`link`] then joins the cores' traces into a module. The invariant is that a call which is not
//! refused leaves statements that the back end's verifier accepts. So a failure there is our fault.

/// Returns a [`Refusal`] with this message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Refusal(format!($($message)*)))
    };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            refuse!($($message)*);
        }
    }};
}

/// Operands under the names of their variables, which are those of the API's parameters.
macro_rules! named {
    ($($tensor:ident),*) => {
        &[$((stringify!($tensor), $tensor)),*]
    };
}

mod accumulation;
pub mod check;
mod control;
mod digest;
mod fit;
mod indirect;
mod instructions;
mod layout;
mod link;
mod look;
mod storage;
mod tensor;
mod trace;
mod transfer;
pub mod types;
mod value;

pub use control::LoopId;
pub use fit::countable;
pub use instructions::{
    Activation, AluStage, Descriptors, DmaOptions, MatmulOptions, Mode, StepOperator, Tiling,
};
pub use layout::{Axes, Axis, Shape};
pub use link::{Linked, Notice, Print, link};
pub use look::Look;
pub use storage::addressable_bytes;
pub use tensor::{IndexKind, Indexer, Memory, RunTimeOffset, Tensor};
pub use trace::Trace;
pub use value::{Number, NumberKind, Value};

/// Why a call is not allowed. The caller adds the kernel's line and the function's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal(pub String);

pub type Result<T> = std::result::Result<T, Refusal>;
