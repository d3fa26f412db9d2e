//! What every exported function goes through.

use opentrn_runtime::{catching_panics, in_default_float_mode};

use crate::log::{self, Level};
use crate::session;
use crate::status::{self, Failure, Result, Status};

/// Declares C functions. Each body gives a `Result`, which [`Returned`] turns into the declared
/// type. It is called with parentheses, inside which rustfmt does its work.
macro_rules! export {
    ($(
        $(#[$meta:meta])*
        fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $(-> $returned:ty)? $body:block
    )*) => {$(
        $(#[$meta])*
        #[allow(unsafe_code, reason = "a symbol of the C ABI")]
        #[cfg_attr(not(versioned), unsafe(no_mangle))]
        extern "C" fn $name($($argument: $kind),*) $(-> $returned)? {
            let result = $crate::export::guarded(stringify!($name), move || $body);
            $crate::export::Returned::from_result(result)
        }

        // rustc would export a `no_mangle` function with no version. This entry is left to
        // `symbols.map`.
        #[cfg(versioned)]
        #[allow(unsafe_code, reason = "a symbol of the C ABI")]
        mod $name {
            std::arch::global_asm!(
                concat!(".pushsection .text.", stringify!($name), ",\"ax\""),
                ".p2align 4",
                concat!(".globl ", stringify!($name)),
                concat!(".type ", stringify!($name), ",%function"),
                concat!(stringify!($name), ":"),
                $crate::export::jump!(),
                concat!(".size ", stringify!($name), ",.-", stringify!($name)),
                ".popsection",
                sym super::$name
            );
        }
    )*};
}
pub(crate) use export;

#[cfg(all(versioned, target_arch = "x86_64"))]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}
#[cfg(all(versioned, target_arch = "aarch64"))]
macro_rules! jump {
    () => {
        "b {}"
    };
}
#[cfg(versioned)]
pub(crate) use jump;

/// Runs `work` in our floating-point mode, turns a panic into a failure, and logs any failure under
/// `name`.
pub fn guarded<T>(name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // These two touch no state, and a forked child needs the first to report its error.
    let stateless = matches!(name, "nrt_get_status_as_str" | "nrt_get_version");
    let admitted = || {
        if stateless {
            work()
        } else {
            session::refuse_forked_child().and_then(|()| work())
        }
    };
    let caught = in_default_float_mode(|| catching_panics(|| Ok(admitted())));
    caught
        .unwrap_or_else(|panic| Err(panic.into()))
        .inspect_err(|failure| report(name, failure))
}

pub fn report(
    name: &str,
    Failure {
        status,
        message,
        routine,
    }: &Failure,
) {
    let status = status::name(*status as u32).to_string_lossy();
    log::write(
        if *routine { Level::Debug } else { Level::Error },
        format_args!("{name}: {status}: {message}"),
    );
}

/// How a C return type shows a failure.
pub trait Returned {
    type Value;
    fn from_result(result: Result<Self::Value>) -> Self;
}

impl Returned for Status {
    type Value = ();
    fn from_result(result: Result) -> Status {
        Status::of(&result)
    }
}

impl Returned for () {
    type Value = ();
    fn from_result(_: Result) {}
}

impl Returned for usize {
    type Value = usize;
    fn from_result(result: Result<usize>) -> usize {
        result.unwrap_or(0)
    }
}

impl<T> Returned for *const T {
    type Value = *const T;
    fn from_result(result: Result<*const T>) -> *const T {
        result.unwrap_or(std::ptr::null())
    }
}
