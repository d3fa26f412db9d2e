//! PJRT's C interface, version 0.104. Names, order and layouts are those of OpenXLA's
//! `pjrt_c_api.h`.
//!
//! Each function takes one structure, of which only the fields up to the last that we use are
//! declared. A field that the caller fills is a reference or a `Box`; one that we fill is a raw
//! pointer or a number.
#![allow(unsafe_code, reason = "a C interface")]

mod analysis;
mod buffer;
mod channels;
mod client;
mod entries;
mod executable;
mod property;
mod status;

use std::ffi::c_void;
use std::sync::LazyLock;

use opentrn_runtime::framework::Bridge;
use opentrn_runtime::{Error, catching_panics, in_default_float_mode};

use crate::machine::Machine;
use crate::{host, unsupported};

const VERSION: [i32; 2] = [0, 104];

/// Gives null, or an error that the caller owns.
type Function = unsafe extern "C" fn(*mut Header) -> *mut Error;

/// The start of every structure.
#[repr(C)]
struct Header {
    size: usize,
    extensions: usize,
}

impl Header {
    fn of_size(size: usize) -> Header {
        Header {
            size,
            extensions: 0,
        }
    }
}

#[repr(C)]
struct Table {
    header: Header,
    version_header: Header,
    version: [i32; 2],
    functions: [Function; entries::COUNT],
}

/// A pointer and then a count.
#[repr(C)]
struct List<T> {
    start: *const T,
    length: usize,
}

impl<T> List<T> {
    fn of(items: &[T]) -> List<T> {
        List {
            start: items.as_ptr(),
            length: items.len(),
        }
    }

    /// # Safety
    /// The caller filled it with a valid list.
    unsafe fn get<'a>(&self) -> &'a [T] {
        if self.length == 0 {
            &[]
        } else {
            // SAFETY: the caller's promise.
            unsafe { std::slice::from_raw_parts(self.start, self.length) }
        }
    }
}

fn owned<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// # Safety
/// `header` starts an `A`, or a shorter structure that says so.
unsafe fn enter<A>(header: *mut Header, body: fn(&mut A) -> Result<(), Error>) -> *mut Error {
    // SAFETY: the caller's promise. A size leaves out the padding after the last field.
    if unsafe { (*header).size }.next_multiple_of(align_of::<A>()) < size_of::<A>() {
        return owned(unsupported(
            "a PJRT client this old; upgrade jax or torch_xla",
        ));
    }
    // SAFETY: it is long enough.
    let arguments = unsafe { &mut *header.cast::<A>() };
    let outcome = catching_panics(|| in_default_float_mode(|| body(arguments)));
    outcome.map_or_else(owned, |()| std::ptr::null_mut())
}

/// Declares functions as `Entry | Entry (arguments: { fields }) { body }`. A body may use `?`.
macro_rules! functions {
    ($(
        $($entry:ident)|+ ($arguments:ident: { $($field:ident: $type:ty),* $(,)? }) $body:block
    )*) => {
        pub(super) const FUNCTIONS: &[(&[super::entries::Entry], super::Function)] = &[$((
            &[$(super::entries::Entry::$entry),+],
            {
                #[repr(C)]
                struct Arguments { header: super::Header, $($field: $type),* }

                fn body($arguments: &mut Arguments) -> Result<(), opentrn_runtime::Error> {
                    $body
                    Ok(())
                }

                unsafe extern "C" fn entry(header: *mut super::Header) -> *mut super::Error {
                    // SAFETY: PJRT passes this structure to the functions of these names.
                    unsafe { super::enter(header, body) }
                }
                entry
            },
        )),*];
    };
}
use functions;

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let mut functions = entries::MISSING;
    let declared = [
        status::FUNCTIONS,
        client::FUNCTIONS,
        buffer::FUNCTIONS,
        executable::FUNCTIONS,
        analysis::FUNCTIONS,
        channels::FUNCTIONS,
    ];
    for (entries, function) in declared.concat() {
        for &entry in entries {
            functions[entry as usize] = function;
        }
    }
    Table {
        header: Header::of_size(size_of::<Table>()),
        version_header: Header::of_size(size_of::<Header>() + size_of_val(&VERSION)),
        version: VERSION,
        functions,
    }
});

/// Gives the `PJRT_Api`.
#[unsafe(no_mangle)]
extern "C" fn GetPjrtApi() -> *const c_void {
    std::ptr::from_ref::<Table>(&TABLE).cast()
}

/// For `opentrn._pjrt`, before the first client.
#[unsafe(no_mangle)]
extern "C" fn OpentrnAttachHost(host: Bridge) {
    host::attach(host);
}

/// For `opentrn._pjrt`, as Python exits.
#[unsafe(no_mangle)]
extern "C" fn OpentrnLeave() {
    host::end_compiles();
    // The other processes may still need this one. If they have failed, they have said so.
    if let Some(rank) = Machine::if_started().and_then(|machine| machine.job.as_ref()) {
        let _ = catching_panics(|| rank.conclude(|_| Ok(())));
    }
}
