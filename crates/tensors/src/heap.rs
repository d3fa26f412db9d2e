//! What happens when the heap runs out. Rust would abort, and an allocator may not unwind.
//!
//! | The allocation is made | It then |
//! |---|---|
//! | in [`try_reserve`] | fails, as that says |
//! | in [`halting_when_exhausted`] | never returns, and another thread reports it |
//! | elsewhere | ends the process with a message |
#![allow(unsafe_code, reason = "an allocator")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::TryReserveError;
use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

/// That of any other input which is too large for this machine.
const EXIT_STATUS: i32 = 2;

#[derive(Clone, Copy)]
enum Policy {
    Exit,
    Fail,
    /// With the place for the size that was asked for.
    Halt(*const AtomicUsize),
}

thread_local! {
    static POLICY: Cell<Policy> = const { Cell::new(Policy::Exit) };
}

/// The message for an allocation of so many bytes.
pub struct Exhausted(pub usize);

impl fmt::Display for Exhausted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "out of memory: this machine has no room for {} more bytes; ",
            self.0
        )?;
        f.write_str("free some, raise the limit (`ulimit -v`), or use a smaller program")
    }
}

/// The system's allocator. Each of our binaries and libraries makes it the global one.
pub struct Allocator;

// SAFETY: every call is passed on to the system's allocator, and none unwinds.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.realloc(old, layout, size) }, size)
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(old, layout) }
    }
}

#[inline]
fn checked(memory: *mut u8, size: usize) -> *mut u8 {
    if memory.is_null() {
        exhausted(size);
    }
    memory
}

/// Allocates nothing.
#[cold]
fn exhausted(size: usize) {
    match POLICY.get() {
        Policy::Fail => {}
        Policy::Halt(wanted) => {
            // SAFETY: `halting_when_exhausted` is below us on this thread's stack, and borrows it.
            unsafe { &*wanted }.store(size, Ordering::Release);
            loop {
                std::thread::sleep(Duration::MAX);
            }
        }
        Policy::Exit => {
            let _ = writeln!(std::io::stderr(), "error: opentrn is {}", Exhausted(size));
            // SAFETY: it only ends the process. `exit` would run the host's handlers, which may
            // allocate.
            unsafe { libc::_exit(EXIT_STATUS) }
        }
    }
}

fn under<R>(policy: Policy, work: impl FnOnce() -> R) -> R {
    struct Restore(Policy);
    impl Drop for Restore {
        fn drop(&mut self) {
            POLICY.set(self.0);
        }
    }
    let _restore = Restore(POLICY.replace(policy));
    work()
}

/// Does `work` for each item at once, each on a thread of its own but the first. They run out of
/// memory as this thread would, and a panic of theirs goes on here.
pub fn side_by_side<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    let wanted = match POLICY.get() {
        // SAFETY: `halting_when_exhausted` is below us on this thread's stack, and borrows it.
        Policy::Halt(wanted) => Some(unsafe { &*wanted }),
        Policy::Exit | Policy::Fail => None,
    };
    let helper = |item| match wanted {
        Some(wanted) => halting_when_exhausted(wanted, || work(item)),
        None => work(item),
    };
    std::thread::scope(|scope| {
        let mut items = items.into_iter();
        let first = items.next();
        let threads = Vec::from_iter(items.map(|item| scope.spawn(|| helper(item))));
        let others = threads
            .into_iter()
            .map(|thread| (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        first.map(&work).into_iter().chain(others).collect()
    })
}

/// In place of `Vec::try_reserve_exact`, whose failure the allocator cannot tell from any other.
pub fn try_reserve<T>(list: &mut Vec<T>, more: usize) -> Result<(), TryReserveError> {
    under(Policy::Fail, || list.try_reserve_exact(more))
}

/// If `work` runs out of memory, `wanted` gets the size that it asked for, and this thread sleeps
/// for ever with all that it holds. So `work` must hold no lock that other threads need.
pub fn halting_when_exhausted<R>(wanted: &AtomicUsize, work: impl FnOnce() -> R) -> R {
    under(Policy::Halt(wanted), work)
}
