//! Objects that C holds. A handle is a number that is never given twice, so a stale or forged one
//! is always noticed.

use std::any::Any;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::pointers::Out;
use crate::status::{Failure, Result, Status, ensure};
use crate::{lock, session};

pub trait Object: Any + Send + Sync {
    const KIND: &str;
    /// Whether it exists only between `nrt_init` and `nrt_close`.
    const IN_SESSION: bool = true;
}

struct Entry {
    object: Arc<dyn Any + Send + Sync>,
    in_session: bool,
}

static TABLE: Mutex<BTreeMap<usize, Entry>> = Mutex::new(BTreeMap::new());

/// Handles lie above every address, and so never clash with the keys of [`lend`].
const FIRST: usize = 1 << (usize::BITS - 2);
/// Callers may keep flags in the low bits of what they take for a pointer.
const SPACING: usize = 16;

#[repr(transparent)]
pub struct Handle<T>(usize, PhantomData<fn() -> T>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T: Object> Handle<T> {
    pub const NULL: Self = Handle(0, PhantomData);

    pub fn create(object: T, out: Out<Handle<T>>) -> Result {
        static NEXT: AtomicUsize = AtomicUsize::new(FIRST);
        out.check()?;
        let key = NEXT.fetch_add(SPACING, Relaxed);
        insert(key, object)?;
        out.set(Handle(key, PhantomData))
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn get(self) -> Result<Arc<T>> {
        self.admit()?;
        let found = lock(&TABLE).get(&self.0).map(|entry| entry.object.clone());
        found
            .and_then(|object| object.downcast().ok())
            .ok_or_else(|| self.stale())
    }

    /// Work in flight keeps the object alive until it ends.
    pub fn remove(self) -> Result<Arc<T>> {
        let object = self.get()?;
        let removed = lock(&TABLE).remove(&self.0);
        removed.map(|_| object).ok_or_else(|| self.stale())
    }

    /// Like `free`, it lets null pass. The caller's variable becomes null.
    pub fn remove_at(place: Out<Handle<T>>) -> Result<Option<Arc<T>>> {
        if place.is_null() || place.get()?.is_null() {
            return Ok(None);
        }
        let handle = place.get()?;
        place
            .set(Handle::NULL)
            .and_then(|()| handle.remove())
            .map(Some)
    }

    fn admit(self) -> Result {
        if T::IN_SESSION {
            session::check()?;
        }
        ensure!(!self.is_null(), Invalid, "the {} is null", T::KIND);
        Ok(())
    }

    fn stale(self) -> Failure {
        Status::InvalidHandle.because(format_args!(
            "{:#x} is no {}, or one that has been freed",
            self.0,
            T::KIND
        ))
    }
}

fn insert<T: Object>(key: usize, object: T) -> Result {
    let entry = Entry {
        object: Arc::new(object),
        in_session: T::IN_SESSION,
    };
    let mut table = lock(&TABLE);
    // Under the lock, so that `nrt_close` cannot miss it.
    if T::IN_SESSION {
        session::check()?;
    }
    table.insert(key, entry);
    Ok(())
}

/// Keeps `owner` until C hands back the address of the memory that it owns, as a `Handle<T>`.
pub fn lend<T: Object, M>(memory: *const M, owner: T, out: Out<*const M>) -> Result {
    out.check()?;
    insert(memory.addr(), owner)?;
    out.set(memory)
}

pub fn end_session() {
    let ended: Vec<_> = lock(&TABLE)
        .extract_if(.., |_, entry| entry.in_session)
        .collect();
    drop(ended);
}
