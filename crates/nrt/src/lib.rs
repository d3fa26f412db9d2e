//! `libnrt.so.1`. The public surface is the C ABI in `/include/nrt`, which `docs/runtime.md`
//! describes.
//!
//! `api` holds the exported functions, which only convert arguments; the other modules do the work.

mod api;
mod cast;
mod execute;
mod export;
mod handles;
mod links;
mod linux;
mod log;
mod model;
mod pointers;
mod profile;
mod queue;
mod ranks;
mod session;
mod status;
mod storage;
mod tensor;
mod trace;
mod ucode;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[global_allocator]
static ALLOCATOR: opentrn_tensors::heap::Allocator = opentrn_tensors::heap::Allocator;

/// A panic has already been reported as a failure of its own call, and must not fail every later
/// one.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
