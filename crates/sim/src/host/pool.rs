//! The helper threads of a process, which sleep between runs.
//!
//! Waking a thread takes a tenth of the time of starting one, and it still has its working memory.
//! A run hires helpers as it finds work for them, and has them all back before it returns, so they
//! may borrow from it. Runs that go on at once each hire their own.

#![allow(unsafe_code, reason = "it lends a run's memory to other threads")]

use std::any::Any;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};

use crate::execute::Scratch;

/// A helper waits this many rounds before it lets other threads have its processor, and then this
/// many more before it sleeps: about 25 and 200 microseconds on Zen 3, where one large matmul takes
/// 250.
const SPINS_BEFORE_YIELDING: u32 = 1 << 10;
pub(crate) const SPINS_BEFORE_SLEEPING: u32 = SPINS_BEFORE_YIELDING + (1 << 9);

/// What each helper does, given its number, from 0.
type Help<'a> = dyn Fn(usize, &mut Scratch) + Sync + 'a;

/// With the id of their process, since a forked child has none of them.
static FREE: Mutex<(u32, Vec<Helper>)> = Mutex::new((0, Vec::new()));

enum Duty {
    Free,
    Offered(&'static Help<'static>, usize),
    Taken,
    Panicked(Box<dyn Any + Send>),
}

struct Desk {
    duty: Mutex<Duty>,
    changed: Condvar,
}

struct Helper {
    desk: Arc<Desk>,
    thread: Thread,
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One round of waiting for another thread.
pub(crate) fn pause(spins: &mut u32) {
    *spins = spins.saturating_add(1);
    if *spins < SPINS_BEFORE_YIELDING {
        std::hint::spin_loop()
    } else {
        thread::yield_now()
    }
}

impl Desk {
    fn when(&self, is_due: impl Fn(&Duty) -> bool) -> MutexGuard<'_, Duty> {
        self.changed
            .wait_while(locked(&self.duty), |duty| !is_due(duty))
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, duty: Duty) {
        *locked(&self.duty) = duty;
        self.changed.notify_all();
    }

    fn serve(&self) {
        let mut scratch = Scratch::default();
        loop {
            let mut duty = self.when(|duty| matches!(duty, Duty::Offered(..)));
            let Duty::Offered(help, number) = std::mem::replace(&mut *duty, Duty::Taken) else {
                unreachable!("it waited for an offer")
            };
            drop(duty);
            let outcome = catch_unwind(AssertUnwindSafe(|| help(number, &mut scratch)));
            self.set(outcome.map_or_else(Duty::Panicked, |()| Duty::Free));
        }
    }

    /// Withdraws the offer, or waits until the helper has returned from it.
    fn take_back(&self) -> Duty {
        let is_back = |duty: &Duty| !matches!(duty, Duty::Taken);
        let mut spins = 0;
        while spins < SPINS_BEFORE_YIELDING && !is_back(&locked(&self.duty)) {
            pause(&mut spins);
        }
        std::mem::replace(&mut *self.when(is_back), Duty::Free)
    }
}

impl Helper {
    /// `None` if the host refuses another thread.
    fn find() -> Option<Helper> {
        let mut free = locked(&FREE);
        if free.0 != std::process::id() {
            *free = (std::process::id(), Vec::new());
        }
        let found = free.1.pop();
        drop(free);
        found.or_else(|| {
            let desk = Arc::new(Desk {
                duty: Mutex::new(Duty::Free),
                changed: Condvar::new(),
            });
            let own = desk.clone();
            let builder = thread::Builder::new().name("opentrn".into());
            let thread = builder.spawn(move || own.serve()).ok()?.thread().clone();
            Some(Helper { desk, thread })
        })
    }
}

struct Hired(RefCell<Vec<Helper>>);

impl Drop for Hired {
    fn drop(&mut self) {
        let hired = self.0.get_mut();
        let mut panic = None;
        for helper in hired.iter() {
            if let Duty::Panicked(cause) = helper.desk.take_back() {
                panic = Some(cause);
            }
        }
        if !hired.is_empty() {
            // The next run then finds each helper under the number that it had.
            locked(&FREE).1.extend(hired.drain(..).rev());
        }
        if let Some(cause) = panic.filter(|_| !thread::panicking()) {
            resume_unwind(cause);
        }
    }
}

/// Hires one more helper. `None` if the host refuses another thread.
pub(crate) type Hire<'a> = &'a dyn Fn() -> Option<Thread>;

/// Runs `lead`, which must see to it that every call of `help` returns. A helper's panic is passed
/// on.
pub(crate) fn with_helpers<R>(help: &Help, lead: impl FnOnce(Hire) -> R) -> R {
    // SAFETY: only the desks of `hired` get this reference. Dropping that, which happens here on
    // every path, takes it back from each and waits until its helper no longer uses it.
    let help = unsafe { std::mem::transmute::<&Help, &'static Help<'static>>(help) };
    let hired = Hired(RefCell::default());
    lead(&|| {
        let helper = Helper::find()?;
        let mut hired = hired.0.borrow_mut();
        let number = hired.len();
        hired.push(helper);
        hired[number].desk.set(Duty::Offered(help, number));
        Some(hired[number].thread.clone())
    })
}
