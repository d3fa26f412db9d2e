//! PJRT's C interface, version 0.104. Names, slots and layouts are those of OpenXLA's
//! `pjrt_c_api.h`.
//!
//! Each function takes one structure, of which only the fields up to the last that we use are
//! declared. A field that the caller fills is a reference or a `Box`; one that we fill is a raw
//! pointer or a number.
#![allow(unsafe_code, reason = "a C interface")]

mod buffer;
mod client;
mod executable;
mod status;

use std::ffi::c_void;
use std::sync::OnceLock;

use opentrn_runtime::{Error, Fault, catching_panics, in_default_float_mode};

use crate::{FRONTEND, Frontend};

const VERSION: [i32; 2] = [0, 104];
const SLOTS: usize = 135;

/// Gives null, or an error that the caller owns.
type Function = unsafe extern "C" fn(*mut Header) -> *mut Error;

/// The start of every structure.
#[repr(C)]
struct Header {
    size: usize,
    extensions: usize,
}

#[repr(C)]
struct Table {
    header: Header,
    version_header: Header,
    version: [i32; 2],
    functions: [Function; SLOTS],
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
        // SAFETY: the caller's promise.
        if self.length == 0 {
            &[]
        } else {
            unsafe { std::slice::from_raw_parts(self.start, self.length) }
        }
    }
}

fn owned<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

fn unsupported(what: &str) -> Error {
    Error::new(Fault::Unsupported, format!("not supported: {what}"))
}

/// # Safety
/// `header` starts an `A`, or a shorter structure that says so.
unsafe fn enter<A>(header: *mut Header, body: fn(&mut A) -> Result<(), Error>) -> *mut Error {
    // SAFETY: the caller's promise. A size leaves out the padding after the last field.
    if unsafe { (*header).size }.next_multiple_of(align_of::<A>()) < size_of::<A>() {
        return owned(unsupported("a jaxlib this old; upgrade jax"));
    }
    // SAFETY: it is long enough.
    let arguments = unsafe { &mut *header.cast::<A>() };
    let outcome = catching_panics(|| in_default_float_mode(|| body(arguments)));
    outcome.map_or_else(owned, |()| std::ptr::null_mut())
}

/// Declares functions as `slots Name(arguments: { fields }) { body }`. A body may use `?`.
macro_rules! functions {
    ($($($slot:literal)|+ $name:ident($arguments:ident: { $($field:ident: $type:ty),* $(,)? }) $body:block)*) => {
        pub(super) const FUNCTIONS: &[(&[usize], super::Function)] = &[$((&[$($slot),+], {
            #[repr(C)]
            struct Arguments { header: super::Header, $($field: $type),* }

            #[allow(non_snake_case, reason = "PJRT's name")]
            unsafe extern "C" fn $name(header: *mut super::Header) -> *mut opentrn_runtime::Error {
                fn body($arguments: &mut Arguments) -> Result<(), opentrn_runtime::Error> {
                    $body
                    Ok(())
                }
                // SAFETY: PJRT passes this structure to the function in this slot.
                unsafe { super::enter(header, body) }
            }
            $name
        })),*];
    };
}
use functions;

extern "C" fn missing(_: *mut Header) -> *mut Error {
    owned(unsupported("this part of PJRT"))
}

/// The `PJRT_Api`. Only the first front end counts.
pub fn table(frontend: impl Frontend + 'static) -> *const c_void {
    static TABLE: OnceLock<Table> = OnceLock::new();
    FRONTEND.get_or_init(|| Box::new(frontend));
    let table = TABLE.get_or_init(|| {
        let mut functions = [missing as Function; SLOTS];
        for (slots, function) in [
            status::FUNCTIONS,
            client::FUNCTIONS,
            buffer::FUNCTIONS,
            executable::FUNCTIONS,
        ]
        .concat()
        {
            slots.iter().for_each(|&slot| functions[slot] = function);
        }
        let header = |size| Header {
            size,
            extensions: 0,
        };
        let version_header = header(size_of::<Header>() + size_of_val(&VERSION));
        Table {
            header: header(size_of::<Table>()),
            version_header,
            version: VERSION,
            functions,
        }
    });
    std::ptr::from_ref(table).cast()
}
