//! Facts about this process that the standard library does not give.
#![allow(unsafe_code, reason = "calls into libc")]

use std::ffi::{CStr, OsStr};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The file that this code was loaded from.
pub fn this_library() -> Option<PathBuf> {
    let mut about = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success `dladdr` fills the structure, with a name that the loader keeps.
    unsafe {
        (libc::dladdr(this_library as *const _, about.as_mut_ptr()) != 0).then(|| {
            let name = CStr::from_ptr(about.assume_init().dli_fname);
            OsStr::from_bytes(name.to_bytes()).into()
        })
    }
}

pub fn user() -> u32 {
    // SAFETY: it takes nothing, and cannot fail.
    unsafe { libc::geteuid() }
}
