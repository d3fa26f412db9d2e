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
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let (radix, digits) = digits
        .strip_prefix("0x")
        .or(digits.strip_prefix("0X"))
        .map_or((10, digits), |rest| (16, rest));
    let value = u64::from_str_radix(digits, radix)
        .ok()
        .filter(|value| value >> 48 == 0);
    value
        .and_then(|value| T::try_from(sign * value as i64).ok())
        .ok_or(format!("{text:?} is not a number in range"))
}
