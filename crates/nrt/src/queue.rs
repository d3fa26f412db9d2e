//! The queues of the asynchronous interface. Each runs its requests in order, on a thread that
//! starts with the first.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use opentrn_runtime::settings::values;
use opentrn_runtime::settings::values::setting;

use crate::export::guarded;
use crate::linux::Event;
use crate::lock;
use crate::log::log;
use crate::pointers::StatusPlace;
use crate::status::{Result, Status, ensure};

/// A request's id has its queue's id above this many bits, and below them its place in the queue,
/// from 1.
const NUMBER_BITS: u32 = 48;
const COMPUTE_DEPTH: &str = "NEURON_RT_XU_COMPUTE_MAX_QUEUED_REQUESTS";
// The depths are those of the vendor's manual. It gives none for collectives, which get that of
// tensor operations.
const USUAL_COMPUTE_DEPTH: u64 = 8;
const MOST_COMPUTE_DEPTH: u64 = 63;
const MOST_PENDING: u64 = 1 << 16;

/// `nrta_xu_t`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    TensorOp,
    Compute,
    Collectives,
}

impl Unit {
    const ALL: [Unit; 3] = [Unit::TensorOp, Unit::Compute, Unit::Collectives];
    const MOST_QUEUES: usize = 2;

    pub fn numbered(number: u32) -> Result<Unit> {
        let unit = Unit::ALL.get(number as usize).copied();
        unit.ok_or_else(|| {
            Status::Invalid.because(format_args!("{number} is no kind of execution unit"))
        })
    }

    fn queues(self) -> i32 {
        if self == Unit::TensorOp { 2 } else { 1 }
    }
}

pub struct Job {
    /// The function that asked for it, for the log.
    pub name: &'static str,
    pub outcome: StatusPlace,
    pub work: Box<dyn FnOnce() -> Result + Send>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    submitted: u64,
    completed: u64,
    /// By the place of the request whose end each awaits.
    watchers: BTreeMap<u64, Event>,
    /// Is told of every request's end.
    listener: Option<Event>,
    worker: Option<JoinHandle<()>>,
    /// An execution has failed in a way that leaves a chip's unit unusable.
    degraded: bool,
    closed: bool,
}

pub struct Queue {
    id: u64,
    unit: Unit,
    /// The most requests that may be incomplete, the running one among them.
    depth: u64,
    state: Mutex<State>,
    changed: Condvar,
}

pub struct Queues {
    compute_depth: u64,
    /// By id. `None` once they are closed.
    open: Mutex<Option<BTreeMap<u64, Arc<Queue>>>>,
}

impl Queues {
    pub fn from_environment() -> Result<Queues> {
        let wanted = setting(&[COMPUTE_DEPTH], values::count)?
            .map_or(USUAL_COMPUTE_DEPTH, |depth| depth.get().into());
        if wanted > MOST_COMPUTE_DEPTH {
            log!(
                Warning,
                "{COMPUTE_DEPTH} is {wanted}, and counts as the most that it can be, \
                 {MOST_COMPUTE_DEPTH}"
            );
        }
        Ok(Queues {
            compute_depth: wanted.min(MOST_COMPUTE_DEPTH),
            open: Mutex::new(Some(BTreeMap::new())),
        })
    }

    pub fn get(&self, core: usize, unit: Unit, index: i32) -> Result<Arc<Queue>> {
        let count = unit.queues();
        ensure!(
            (0..count).contains(&index),
            Invalid,
            "there is no queue {index}: the {unit:?} unit has {count}"
        );
        let id = (1 + (core * Unit::ALL.len() + unit as usize) * Unit::MOST_QUEUES + index as usize)
            as u64;
        let depth = if unit == Unit::Compute {
            self.compute_depth
        } else {
            MOST_PENDING
        };
        let mut open = lock(&self.open);
        let queues = open
            .as_mut()
            .ok_or_else(|| Status::Closed.because("nrt_close has been called"))?;
        let new = || {
            Arc::new(Queue {
                id,
                unit,
                depth,
                state: Mutex::default(),
                changed: Condvar::new(),
            })
        };
        Ok(queues.entry(id).or_insert_with(new).clone())
    }

    /// The queue of a request, and its place there.
    pub fn find(&self, request: u64) -> Result<(Arc<Queue>, u64)> {
        let number = request % (1 << NUMBER_BITS);
        let queue = lock(&self.open)
            .as_ref()
            .and_then(|queues| queues.get(&(request >> NUMBER_BITS)).cloned());
        let queue = queue.filter(|queue| number <= lock(&queue.state).submitted);
        Ok((
            queue.ok_or_else(|| {
                Status::Invalid.because(format_args!("{request:#x} is no request's id"))
            })?,
            number,
        ))
    }

    /// Finishes every request, and ends the threads.
    pub fn close(&self) {
        let queues = lock(&self.open).take().unwrap_or_default();
        let workers = queues.values().filter_map(|queue| {
            let mut state = lock(&queue.state);
            state.closed = true;
            queue.changed.notify_all();
            state.worker.take()
        });
        workers
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|worker| drop(worker.join()));
    }
}

fn refuse_if(degraded: bool) -> Result {
    ensure!(
        !degraded,
        Unrecoverable,
        "an earlier execution on this core was stuck; call nrt_close and nrt_init"
    );
    Ok(())
}

impl Queue {
    /// Returns the request's id.
    pub fn submit(self: &Arc<Self>, job: Job) -> Result<u64> {
        let mut state = lock(&self.state);
        ensure!(!state.closed, Closed, "nrt_close has been called");
        refuse_if(state.degraded)?;
        if state.submitted - state.completed >= self.depth {
            return Err(
                Status::QueueFull.routinely(format_args!("{} requests are pending", self.depth))
            );
        }
        if state.worker.is_none() {
            let queue = self.clone();
            let worker = thread::Builder::new()
                .name("opentrn-queue".into())
                .spawn(move || queue.serve());
            state.worker =
                Some(worker.map_err(|cause| {
                    Status::Resource.because(format_args!("no thread: {cause}"))
                })?);
        }
        state.waiting.push_back(job);
        state.submitted += 1;
        self.changed.notify_all();
        Ok(self.id << NUMBER_BITS | state.submitted)
    }

    fn serve(&self) {
        loop {
            let idle = |state: &mut State| state.waiting.is_empty() && !state.closed;
            let mut state = self
                .changed
                .wait_while(lock(&self.state), idle)
                .unwrap_or_else(PoisonError::into_inner);
            let Some(Job {
                name,
                outcome,
                work,
            }) = state.waiting.pop_front()
            else {
                return;
            };
            let degraded = state.degraded;
            drop(state);
            let status = Status::of(&guarded(name, || refuse_if(degraded).and_then(|()| work())));

            // The status is in place before the request is complete, and that before any event is
            // signalled.
            outcome.fill(status);
            let state = &mut *lock(&self.state);
            state.degraded |= self.unit == Unit::Compute
                && matches!(status, Status::Timeout | Status::CollectiveStuck);
            state.completed += 1;
            state
                .watchers
                .remove(&state.completed)
                .iter()
                .chain(&state.listener)
                .for_each(Event::signal);
            self.changed.notify_all();
        }
    }

    pub fn is_complete(&self, number: u64) -> bool {
        number <= lock(&self.state).completed
    }

    /// Its place is 0 if none has completed.
    pub fn last_completed(&self) -> u64 {
        self.id << NUMBER_BITS | lock(&self.state).completed
    }

    /// Replaces the event that a request's end signals. If it has ended, signals it now.
    pub fn watch(&self, number: u64, event: Option<Event>) {
        let mut state = lock(&self.state);
        match event {
            Some(event) if number <= state.completed => event.signal(),
            Some(event) => _ = state.watchers.insert(number, event),
            None => _ = state.watchers.remove(&number),
        }
    }

    /// Replaces the event that every request's end signals.
    pub fn listen(&self, event: Option<Event>) {
        lock(&self.state).listener = event;
    }

    /// Waits for the requests made so far.
    pub fn drain(&self) {
        let state = lock(&self.state);
        let last = state.submitted;
        drop(
            self.changed
                .wait_while(state, |state| state.completed < last),
        );
    }
}
