//! Letting Ctrl-C, or any signal whose handler raises, end work that asks whether to give up.
//!
//! Python runs handlers only when asked. So the thread that it called us on asks now and then, and
//! the work's other threads see the answer.

use std::sync::{Mutex, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

/// Looking for a signal takes Python's lock, so it is done no more often than this.
pub(super) const BETWEEN_POLLS: Duration = Duration::from_millis(100);

/// The signals of one call. `E` is what a handler raises.
pub struct Signals<E> {
    run_handlers: fn() -> Result<(), E>,
    caller: ThreadId,
    polled: Mutex<Instant>,
    raised: OnceLock<E>,
}

impl<E> Signals<E> {
    /// Only this thread will call `run_handlers`.
    pub fn new(run_handlers: fn() -> Result<(), E>) -> Signals<E> {
        Signals {
            run_handlers,
            caller: thread::current().id(),
            polled: Mutex::new(Instant::now()),
            raised: OnceLock::new(),
        }
    }

    /// Whether a handler has raised. Any thread may ask.
    pub fn poll(&self) -> bool {
        self.poll_after(BETWEEN_POLLS)
    }

    /// For a call that has failed: the handler may have raised inside one of its callbacks.
    pub fn poll_now(&self) -> bool {
        self.poll_after(Duration::ZERO)
    }

    /// What the polls so far have found.
    pub fn has_raised(&self) -> bool {
        self.raised.get().is_some()
    }

    /// What a handler raised, or else the outcome of the work.
    pub fn raised_or<T>(self, outcome: Result<T, E>) -> Result<T, E> {
        self.raised.into_inner().map_or(outcome, Err)
    }

    fn poll_after(&self, pause: Duration) -> bool {
        if !self.has_raised()
            && thread::current().id() == self.caller
            && let Ok(mut polled) = self.polled.lock()
            && polled.elapsed() >= pause
        {
            if let Err(raised) = (self.run_handlers)() {
                self.raised.get_or_init(|| raised);
            }
            *polled = Instant::now();
        }
        self.has_raised()
    }
}
