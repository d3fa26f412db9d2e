//! Pointers from C. Only a caller can make one, and it promises that each is null or valid for what
//! the header says.
#![allow(unsafe_code, reason = "the caller's memory")]

use std::borrow::Cow;
use std::ffi::{CStr, c_char};

use crate::status::{Result, Status, ensure};

const NULL: &str = "a pointer is null";

/// Values to read.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    /// `count` is the length that the caller gave with the pointer.
    pub fn slice(&self, count: usize) -> Result<&[T]> {
        if count == 0 {
            return Ok(&[]);
        }
        ensure!(!self.0.is_null(), Invalid, "{NULL}");
        ensure!(self.0.is_aligned(), Invalid, "an array is not aligned");
        ensure!(
            count <= isize::MAX as usize / size_of::<T>(),
            Invalid,
            "{count} elements cannot be in memory"
        );
        // SAFETY: the caller's promise.
        Ok(unsafe { std::slice::from_raw_parts(self.0, count) })
    }
}

/// A place for a result.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// For a call to make before it has any effect.
    pub fn check(self) -> Result<Self> {
        ensure!(!self.is_null(), Invalid, "{NULL}");
        Ok(self)
    }

    /// For an argument that goes both ways.
    pub fn get(self) -> Result<T> {
        // SAFETY: the caller's promise.
        self.check().map(|_| unsafe { self.0.read_unaligned() })
    }

    pub fn set(self, value: T) -> Result {
        self.set_all(&[value])
    }

    /// The caller gave room for at least so many.
    pub fn set_all(self, values: &[T]) -> Result {
        self.set_bytes(values, size_of_val(values))
    }

    /// For a structure that has grown between releases: writes what fits in `room` bytes, and
    /// returns how many.
    pub fn set_within(self, value: T, room: usize) -> Result<usize> {
        let bytes = room.min(size_of::<T>());
        self.set_bytes(&[value], bytes).map(|()| bytes)
    }

    fn set_bytes(self, values: &[T], bytes: usize) -> Result {
        // SAFETY: the caller's promise, and `values` is that long.
        self.check()
            .map(|_| unsafe { self.0.cast::<u8>().copy_from(values.as_ptr().cast(), bytes) })
    }

    /// For a result that the caller may decline with null.
    pub fn offer(self, value: T) {
        let _ = self.set(value);
    }
}

/// Where a queued request's status goes, unless it is null. The caller keeps it until the request
/// is complete.
#[repr(transparent)]
pub struct StatusPlace(Out<Status>);

// SAFETY: the caller's promise, and it reads the status only after it has seen the request
// complete.
unsafe impl Send for StatusPlace {}

impl StatusPlace {
    pub fn fill(self, status: Status) {
        self.0.offer(status);
    }
}

/// A C string.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn optional(&self) -> Option<Cow<'_, str>> {
        // SAFETY: the caller's promise.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }

    pub fn get(&self) -> Result<Cow<'_, str>> {
        self.optional()
            .ok_or_else(|| Status::Invalid.because("a name is null"))
    }

    pub fn path(&self) -> Result<&std::path::Path> {
        use std::os::unix::ffi::OsStrExt;
        self.get().map(|_| {
            // SAFETY: the caller's promise, and `get` has refused null.
            std::ffi::OsStr::from_bytes(unsafe { CStr::from_ptr(self.0) }.to_bytes()).as_ref()
        })
    }
}

/// Text for a field of fixed size, cut short if need be.
pub fn fixed<const N: usize>(text: &str) -> [u8; N] {
    let mut field = [0; N];
    let length = text.floor_char_boundary(N - 1);
    field[..length].copy_from_slice(&text.as_bytes()[..length]);
    field
}

/// An array of strings, all from `malloc`, since the headers let the caller `free` them.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Names(*mut *mut c_char);

impl Names {
    pub fn give(names: &[&str], list: Out<Names>, count: Out<usize>) -> Result {
        list.check()?;
        count.check()?;
        // SAFETY: any size may be asked for.
        let array =
            Names(unsafe { libc::calloc(names.len() + 1, size_of::<*mut c_char>()) }.cast());
        ensure!(!array.0.is_null(), Resource, "the host is out of memory");
        for (n, name) in names.iter().enumerate() {
            // SAFETY: `strndup` reads no more than the name, and the array has room for each.
            unsafe {
                array
                    .0
                    .add(n)
                    .write(libc::strndup(name.as_ptr().cast(), name.len()))
            };
        }
        list.set(array).and(count.set(names.len()))
    }

    pub fn free(self, count: usize) {
        if !self.0.is_null() {
            // SAFETY: the caller's promise that these came from `give`.
            unsafe {
                (0..count).for_each(|n| libc::free(self.0.add(n).read().cast()));
                libc::free(self.0.cast());
            }
        }
    }
}
