//! What the vendor's kernel driver does, in user space. Internal: no stability promise.
//!
//! A [`Machine`] is an instance type and a way to group its cores. A process takes some of those
//! cores with a [`Claim`], which is a record in a folder that one user's processes share. The
//! record holds the counters that monitors read, and counts only while its process holds a lock on
//! it, so the system frees a dead process's cores.

mod claim;
mod counters;
mod instance;
mod key;
mod linux;
mod machine;
mod record;
mod system;

pub use claim::{Charge, Claim};
pub use counters::{Counter, Counters, now_ns};
pub use instance::Instance;
pub use key::user_key;
pub use linux::{is_main_thread, thread_id};
pub use machine::{Machine, Wanted};
pub use record::{Owner, Process, StateFolder, processes};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// What was asked for does not suit the machine.
    #[error("{0}")]
    Setting(String),
    /// Cores or memory are taken.
    #[error("{0}")]
    Exhausted(String),
    /// The shared folder cannot be used.
    #[error("{0}")]
    System(String),
}
