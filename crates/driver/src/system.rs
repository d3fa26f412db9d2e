//! The system calls that the standard library lacks.
#![allow(
    unsafe_code,
    reason = "record locks, and memory that other processes read"
)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapMut, MmapRaw};

pub fn user() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

fn lock_call(file: &File, command: i32) -> io::Result<libc::flock> {
    // SAFETY: the structure is plain integers, and zeros mean the whole file.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    // SAFETY: the descriptor is open, and both commands take this structure.
    let failed = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } != 0;
    if failed {
        Err(io::Error::last_os_error())
    } else {
        Ok(lock)
    }
}

/// A record lock, because unlike `flock` it is not inherited by a forked child that may outlive us.
pub fn hold(file: &File) -> io::Result<()> {
    lock_call(file, libc::F_SETLK).map(drop)
}

pub fn is_held_by_another(file: &File) -> io::Result<bool> {
    lock_call(file, libc::F_GETLK).map(|lock| i32::from(lock.l_type) != libc::F_UNLCK)
}

/// Mapped memory, seen as atomic words.
pub struct Words(MmapRaw);

impl Words {
    pub fn of_file(file: &File) -> io::Result<Words> {
        MmapRaw::map_raw(file).map(Words)
    }

    pub fn private(bytes: usize) -> io::Result<Words> {
        MmapMut::map_anon(bytes).map(|map| Words(map.into()))
    }

    pub fn get(&self) -> &[AtomicU64] {
        // SAFETY: a mapping is aligned to a page, and this process reaches it only through these
        // atomics.
        unsafe {
            std::slice::from_raw_parts(self.0.as_mut_ptr().cast(), self.0.len() / size_of::<u64>())
        }
    }
}
