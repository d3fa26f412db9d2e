//! Errors and events.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};

use opentrn_runtime::{Error, Fault};

use super::{List, functions};

const INVALID_ARGUMENT: i32 = 3;
const ABORTED: i32 = 10;
const UNIMPLEMENTED: i32 = 12;
const INTERNAL: i32 = 13;

/// Every event is ready and has succeeded, so it needs no memory.
pub const READY: *mut c_void = NonNull::<u64>::dangling().as_ptr().cast();

functions! {
    Error_Destroy(a: { error: Option<Box<Error>> }) { drop(a.error.take()); }
    Error_Message(a: { error: &'static Error, message: List<u8> }) {
        a.message = List::of(a.error.message().as_bytes());
    }
    Error_GetCode(a: { error: &'static Error, code: i32 }) {
        a.code = match a.error.fault() {
            Fault::Input => INVALID_ARGUMENT,
            Fault::Unsupported => UNIMPLEMENTED,
            Fault::Program => ABORTED,
            _ => INTERNAL,
        };
    }
    Error_ForEachPayload | Plugin_Initialize | Event_Destroy | Event_Error | Event_Await(_a: {}) {}
    Event_IsReady(a: { event: usize, is_ready: bool }) { a.is_ready = true; }
    Event_OnReady(a: { event: usize, callback: extern "C" fn(*mut Error, usize), context: usize }) {
        (a.callback)(null_mut(), a.context);
    }
}
