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
    0 Error_Destroy(a: { error: Option<Box<Error>> }) { drop(a.error.take()); }
    1 Error_Message(a: { error: &'static Error, message: List<u8> }) { a.message = List::of(a.error.message().as_bytes()); }
    2 Error_GetCode(a: { error: &'static Error, code: i32 }) {
        a.code = match a.error.fault() {
            Fault::Input => INVALID_ARGUMENT,
            Fault::Unsupported => UNIMPLEMENTED,
            Fault::Program => ABORTED,
            _ => INTERNAL,
        };
    }
    // Plugin_Initialize, Event_Destroy, Event_Error, Event_Await and Error_ForEachPayload have
    // nothing to do.
    3 | 5 | 7 | 8 | 132 Succeed(_a: {}) {}
    6 Event_IsReady(a: { event: usize, is_ready: bool }) { a.is_ready = true; }
    9 Event_OnReady(a: { event: usize, callback: extern "C" fn(*mut Error, usize), context: usize }) {
        (a.callback)(null_mut(), a.context);
    }
}
