//! The debugger. Internal: no stability promise.
//!
//! It is an observer that reads commands from inside the emulator's callbacks, where the machine is
//! at rest. `docs/debug.md` describes the commands.

mod breakpoint;
mod commands;
mod residents;
mod session;
mod show;
mod tile;

use std::path::Path;

pub use self::session::{Debugger, Ending};

/// Where commands come from and answers go.
pub trait Console {
    /// `None` at the end of the input.
    fn read(&mut self) -> Option<String>;

    fn write(&mut self, line: &str);

    /// The last command was wrong. Returns whether to go on.
    fn complain(&mut self, cause: &str) -> bool;

    /// The files that must not be overwritten.
    fn inputs(&self) -> Vec<&Path>;
}

/// The cause is for the user.
type Outcome<T> = Result<T, String>;

/// Decimal or hexadecimal.
fn number<T: TryFrom<i64>>(text: &str) -> Outcome<T> {
    opentrn_isa::parse_integer(text)
        .filter(|value| value.abs() >> 48 == 0)
        .and_then(|value| T::try_from(value as i64).ok())
        .ok_or(format!("{text:?} is not a number in range"))
}
