//! HLO from proto and text, its builder, its verifier and its reference evaluator. Internal: no
//! stability promise.

pub mod builder;
mod custom;
mod decompose;
mod dims;
mod element;
mod error;
pub mod eval;
mod infer;
mod leaves;
pub mod limits;
mod literal;
mod module;
mod op;
mod ranks;
mod read;
mod resize;
mod shape;
mod text;
mod verify;

pub use builder::formulas::{ArrayValue, Emit, Operand};
pub use custom::{KnownCall, setting};
pub use decompose::{Factorisation, decomposed};
pub use dims::*;
pub use element::{ElementType, FNUZ_NAN};
pub use error::{Error, Fault, Result};
pub use leaves::LeafRanges;
pub use literal::Literal;
pub use module::*;
pub use op::*;
pub use ranks::broadcast_pairs;
pub use read::{is_textproto, parse, read};
pub use resize::Sampling;
pub use shape::*;
pub use verify::{result_shape, verify};

/// Declares a plain enum together with XLA's spelling of each variant.
macro_rules! spelled {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $variant:ident = $text:literal),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name { $($(#[$note])* $variant),* }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $($name::$variant => $text),* }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($text => Some($name::$variant),)* _ => None }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}
use spelled;
