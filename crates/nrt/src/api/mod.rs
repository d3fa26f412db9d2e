//! The exported functions. `/include/nrt` documents each, and a test holds the two to one list.

mod asynchronous;
mod collectives;
mod execution;
mod hardware;
mod lifecycle;
mod models;
mod profile;
mod send_receive;
mod sys_trace;
mod tensor_sets;
mod tensors;
mod ucode;
mod unpublished;

/// Declares functions that only log that `$what` is not supported. They read no argument, so none
/// is declared.
macro_rules! not_supported {
    ($what:literal: $($name:ident),* $(,)?) => {
        $crate::export::export! {
            $(fn $name() -> $crate::status::Status { $crate::status::unsupported($what) })*
        }
    };
}
use not_supported;
