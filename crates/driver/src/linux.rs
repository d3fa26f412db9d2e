//! What only Linux says about a process, and where it keeps shared memory.
#![allow(unsafe_code, reason = "a system call")]

/// Files here are in memory. A container may lack the folder.
pub(crate) const SHARED_MEMORY: &str = "/dev/shm";

/// This process's arguments, each ended by a zero byte. Empty if `/proc` is not mounted.
pub(crate) fn command_line() -> Vec<u8> {
    std::fs::read("/proc/self/cmdline").unwrap_or_default()
}

/// The number under which `top` and `perf` show this thread.
pub fn thread_id() -> u32 {
    // SAFETY: it takes nothing, and cannot fail. glibc has a function for it only since 2.30.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

/// Only there does Python run the handlers of signals.
pub fn is_main_thread() -> bool {
    thread_id() == std::process::id()
}
