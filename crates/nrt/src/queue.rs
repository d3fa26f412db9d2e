//! The queues of the asynchronous interface. Each runs its requests in order, on a thread that starts with the first.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io::Write;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use crate::export::guarded;
use crate::handles::Object;
use crate::lock;
use crate::status::{Result, Status, ensure};

const MAX_PENDING: u64 = 1024;
/// A request's id has its queue's id above this many bits, and below them its place in the queue, from 1.
const NUMBER_BITS: u32 = 48;

/// `nrta_xu_t`.
#[derive(Clone, Copy, Debug)]
pub enum Unit {
    Read,
    Write,
    Copy,
    Compute,
    Collectives,
}

impl Unit {
    pub const ALL: [Unit; 5] = [Unit::Read, Unit::Write, Unit::Copy, Unit::Compute, Unit::Collectives];
    const MOST_QUEUES: usize = 3;

    fn queues(self) -> i32 {
        match self {
            Unit::Read | Unit::Write | Unit::Copy => 2,
            Unit::Compute => 1,
            Unit::Collectives => 3,
        }
    }
}

/// `nrta_error_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Fault {
    request: u64,
    status: u64,
}

pub struct Tracker {
    pub core: usize,
    faults: Mutex<Vec<Fault>>,
    /// What the caller was last shown, which must stay in place while requests go on failing.
    shown: Mutex<Vec<Fault>>,
}

impl Object for Tracker {
    const KIND: &str = "error tracker";
}

impl Tracker {
    pub fn new(core: usize) -> Tracker {
        Tracker { core, faults: Mutex::default(), shown: Mutex::default() }
    }

    pub fn show(&self) -> (*const Fault, usize) {
        let mut shown = lock(&self.shown);
        let known = shown.len();
        shown.extend_from_slice(&lock(&self.faults)[known..]);
        (if shown.is_empty() { std::ptr::null() } else { shown.as_ptr() }, shown.len())
    }
}

pub struct Job {
    /// The function that asked for it, for the log.
    pub name: &'static str,
    pub tracker: Option<Arc<Tracker>>,
    pub work: Box<dyn FnOnce() -> Result + Send>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    submitted: u64,
    completed: u64,
    /// Event descriptors to signal, each once that many requests are complete.
    watchers: Vec<(u64, File)>,
    worker: Option<JoinHandle<()>>,
    closed: bool,
}

pub struct Queue {
    id: u64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub struct Queues(Mutex<(BTreeMap<u64, Arc<Queue>>, bool)>);

impl Queues {
    pub fn get(&self, core: usize, unit: Unit, index: i32) -> Result<Arc<Queue>> {
        let count = unit.queues();
        ensure!((0..count).contains(&index), Invalid, "there is no queue {index}: the {unit:?} unit has {count}");
        let id = (1 + (core * Unit::ALL.len() + unit as usize) * Unit::MOST_QUEUES + index as usize) as u64;
        let (queues, closed) = &mut *lock(&self.0);
        ensure!(!*closed, Closed, "nrt_close has been called");
        let new = || Arc::new(Queue { id, state: Mutex::default(), changed: Condvar::new() });
        Ok(queues.entry(id).or_insert_with(new).clone())
    }

    /// The queue of a request, and its place there.
    pub fn find(&self, request: u64) -> Result<(Arc<Queue>, u64)> {
        let (queue, number) = (lock(&self.0).0.get(&(request >> NUMBER_BITS)).cloned(), request % (1 << NUMBER_BITS));
        let queue = queue.filter(|queue| number <= lock(&queue.state).submitted);
        Ok((queue.ok_or_else(|| Status::Invalid.because(format_args!("{request:#x} is no request's id")))?, number))
    }

    /// Finishes every request, and ends the threads.
    pub fn close(&self) {
        let (queues, _) = std::mem::replace(&mut *lock(&self.0), (BTreeMap::new(), true));
        let workers = queues.values().filter_map(|queue| {
            let mut state = lock(&queue.state);
            state.closed = true;
            queue.changed.notify_all();
            state.worker.take()
        });
        workers.collect::<Vec<_>>().into_iter().for_each(|worker| drop(worker.join()));
    }
}

impl Queue {
    /// Returns the request's id.
    pub fn submit(self: &Arc<Self>, job: Job) -> Result<u64> {
        let mut state = lock(&self.state);
        ensure!(!state.closed, Closed, "nrt_close has been called");
        if state.submitted - state.completed >= MAX_PENDING {
            return Err(Status::QueueFull.routinely(format_args!("{MAX_PENDING} requests are pending")));
        }
        if state.worker.is_none() {
            let queue = self.clone();
            let worker = thread::Builder::new().name("opentrn-queue".into()).spawn(move || queue.serve());
            state.worker = Some(worker.map_err(|cause| Status::Resource.because(format_args!("no thread: {cause}")))?);
        }
        state.waiting.push_back(job);
        state.submitted += 1;
        self.changed.notify_all();
        Ok(self.id << NUMBER_BITS | state.submitted)
    }

    fn serve(&self) {
        loop {
            let idle = |state: &mut State| state.waiting.is_empty() && !state.closed;
            let mut state = self.changed.wait_while(lock(&self.state), idle).unwrap_or_else(PoisonError::into_inner);
            let Some(Job { name, tracker, work }) = state.waiting.pop_front() else { return };
            let number = state.completed + 1;
            drop(state);
            if let (Err(failure), Some(tracker)) = (guarded(name, work), tracker) {
                let request = self.id << NUMBER_BITS | number;
                lock(&tracker.faults).push(Fault { request, status: failure.status as u64 });
            }
            let mut state = lock(&self.state);
            state.completed = number;
            signal(&mut state);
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

    pub fn watch(&self, number: u64, event: File) {
        let mut state = lock(&self.state);
        state.watchers.push((number, event));
        signal(&mut state);
    }

    /// Waits for the requests made so far.
    pub fn drain(&self) {
        let state = lock(&self.state);
        let last = state.submitted;
        drop(self.changed.wait_while(state, |state| state.completed < last));
    }
}

fn signal(State { watchers, completed, .. }: &mut State) {
    for (_, mut event) in watchers.extract_if(.., |(number, _)| number <= completed) {
        let _ = event.write_all(&1u64.to_ne_bytes());
    }
}
