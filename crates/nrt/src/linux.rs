//! The caller's eventfds, which only Linux has. We signal them and never close them.
#![allow(unsafe_code, reason = "calls into the C library")]

use crate::status::{Result, ensure};

pub struct Event(i32);

impl Event {
    /// A negative descriptor stands for no event.
    pub fn of(descriptor: i32) -> Result<Option<Event>> {
        if descriptor < 0 {
            return Ok(None);
        }
        // SAFETY: it takes only numbers, and changes nothing.
        let is_open = unsafe { libc::fcntl(descriptor, libc::F_GETFD) } >= 0;
        ensure!(
            is_open,
            Invalid,
            "{descriptor} is not an open file descriptor"
        );
        Ok(Some(Event(descriptor)))
    }

    /// As with the vendor's library, a signal that the descriptor cannot take is lost.
    pub fn signal(&self) {
        // SAFETY: it takes only numbers, and the caller keeps the descriptor open while it is
        // registered.
        unsafe { libc::eventfd_write(self.0, 1) };
    }
}
