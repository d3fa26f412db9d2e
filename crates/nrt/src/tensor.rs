//! Tensors, and sets of them by name.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::handles::{Handle, Object};
use crate::lock;
use crate::status::{Result, Status, ensure};
use crate::storage::Span;

pub struct Tensor {
    pub id: u64,
    pub name: String,
    /// `None` until a buffer is attached to a tensor that was made empty.
    span: Mutex<Option<Span>>,
    /// How many executions have finished writing it.
    completions: Mutex<u64>,
    completed: Condvar,
}

impl Object for Tensor {
    const KIND: &str = "tensor";
}

impl Tensor {
    pub fn new(name: Option<&str>, span: Option<Span>) -> Tensor {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Tensor {
            id: NEXT.fetch_add(1, Relaxed),
            name: name.unwrap_or_default().to_owned(),
            span: Mutex::new(span),
            completions: Mutex::new(0),
            completed: Condvar::new(),
        }
    }

    pub fn attach(&self, span: Span) {
        *lock(&self.span) = Some(span);
    }

    pub fn storage(&self) -> Option<Span> {
        lock(&self.span).clone()
    }

    pub fn whole(&self) -> Result<Span> {
        let empty = || {
            Status::Invalid.because(format_args!(
                "tensor {:?} has no buffer attached",
                self.name
            ))
        };
        self.storage().ok_or_else(empty)
    }

    pub fn part(&self, offset: usize, length: usize) -> Result<Span> {
        let whole = self.whole()?;
        let name = &self.name;
        whole.part(offset, length).ok_or_else(|| {
            let size = whole.len();
            Status::Invalid.because(format_args!(
                "{length} bytes at {offset} lie outside the {size} of tensor {name:?}"
            ))
        })
    }

    pub fn complete(&self) {
        *lock(&self.completions) += 1;
        self.completed.notify_all();
    }

    pub fn reset_completions(&self) {
        *lock(&self.completions) = 0;
    }

    /// Returns whether the count was reached in time.
    pub fn await_completions(&self, count: u64, patience: Duration) -> bool {
        let waited = self
            .completed
            .wait_timeout_while(lock(&self.completions), patience, |done| *done < count);
        *waited.unwrap_or_else(PoisonError::into_inner).0 >= count
    }
}

/// A copy whose bounds have been checked.
pub struct Transfer {
    pub to: Span,
    pub from: Span,
}

impl Transfer {
    pub fn between(from: Span, to: Span) -> Result<Transfer> {
        if let (Some(source), Some(target)) = (from.core, to.core) {
            ensure!(
                source == target,
                Invalid,
                "the tensors are on cores {source} and {target}; they must share one"
            );
        }
        Ok(Transfer { to, from })
    }

    /// The core that makes the copy.
    pub fn core(&self) -> usize {
        self.to.core.or(self.from.core).unwrap_or(0)
    }

    pub fn run(&self) {
        self.to.copy_from(&self.from);
    }
}

/// It does not keep its tensors alive.
#[derive(Default)]
pub struct TensorSet(pub Mutex<HashMap<String, Handle<Tensor>>>);

impl Object for TensorSet {
    const KIND: &str = "tensor set";
}
