//! The tasks that have been planned and are not finished, and the threads that run them.
//!
//! A task is ready once all that it follows have finished. The thread that finishes the last of
//! those goes on with it, since its cache holds an operand. Other ready tasks wait in a queue for
//! each core of the chip, oldest first, and each thread prefers one queue. A task runs whole, which
//! is its fastest, unless it is a long chain or threads are idle as it starts: then they share its
//! rows. So threads meet only where the program leaves them nothing else to do.
//!
//! One thread, the leader, adds tasks. It runs them too whenever it has to wait.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};
use std::thread::{self, Thread};

use smallvec::SmallVec;

use super::work::{Part, Site, Work};
use crate::execute::Scratch;
use crate::host::{SPINS_BEFORE_SLEEPING, locked, pause};
use crate::memory::Sent;

/// One for each bit of a word.
pub(super) const MAX_THREADS: usize = 64;
/// The leader's seat.
pub(super) const LEADER: usize = 0;
/// A matmul's parts then still have 16 rows.
const MAX_PARTS: usize = 8;
/// One for each core of a logical core.
const QUEUES: usize = 2;

/// A task's position in the reference's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(pub u64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    /// The lowest is taken first.
    rank: u64,
    ticket: Ticket,
    queue: u8,
    /// The task has started, and has parts for others.
    is_share: bool,
}

/// What a task does.
pub(super) enum Errand<'run> {
    Planned(Box<Work>),
    /// One after another.
    Recorded(&'run [Work]),
}

impl Errand<'_> {
    fn works(&self) -> &[Work] {
        match self {
            Errand::Planned(work) => std::slice::from_ref(work),
            Errand::Recorded(works) => works,
        }
    }

    /// Only one piece of work has parts.
    pub fn run(&self, site: &Site, part: Part, scratch: &mut Scratch) {
        for work in self.works() {
            work.run(site, part, scratch);
        }
    }
}

/// Holds one task after another, each a window of tickets after the last.
#[derive(Default)]
#[repr(align(64))]
struct Slot<'run> {
    task: RwLock<Option<(Ticket, Errand<'run>)>>,
    /// One past the last ticket that has finished here. It changes while `followers` is locked.
    finished: AtomicU64,
    followers: Mutex<SmallVec<[Offer; 2]>>,
    /// How many tasks it still has to wait for.
    awaited: AtomicUsize,
    parts: AtomicUsize,
    /// A bit for each part that no thread has taken.
    unclaimed: AtomicU64,
    unfinished_parts: AtomicUsize,
}

/// On cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Queue {
    offers: Mutex<BinaryHeap<Reverse<Offer>>>,
    len: AtomicUsize,
}

#[derive(Default)]
#[repr(align(128))]
struct Idle {
    count: AtomicUsize,
    /// A bit for each of those that sleeps.
    asleep: AtomicU64,
}

pub(crate) struct Graph<'run> {
    site: Sent<Site<'run>>,
    /// So many tasks may be unfinished, counted from the oldest. A power of two.
    pub(super) window: usize,
    /// See [`crate::Route::Shuffled`].
    pub(super) shuffle: Option<u64>,
    slots: OnceLock<Box<[Slot<'run>]>>,
    queues: [Queue; QUEUES],
    idle: Idle,
    threads: [OnceLock<Thread>; MAX_THREADS],
    /// The run is over, or a thread has panicked.
    is_closed: AtomicBool,
}

impl<'run> Graph<'run> {
    pub(super) fn new(site: Sent<Site<'run>>, window: usize, shuffle: Option<u64>) -> Graph<'run> {
        Graph {
            site,
            window,
            shuffle,
            slots: OnceLock::new(),
            queues: Default::default(),
            idle: Idle::default(),
            threads: [const { OnceLock::new() }; MAX_THREADS],
            is_closed: AtomicBool::new(false),
        }
    }

    pub(super) fn site(&self) -> &Site<'run> {
        self.site.open()
    }

    fn slot(&self, ticket: Ticket) -> &Slot<'run> {
        let empty = || (0..self.window).map(|_| Slot::default()).collect();
        &self.slots.get_or_init(empty)[ticket.0 as usize & (self.window - 1)]
    }

    /// Then all that the task wrote can be seen.
    pub(super) fn has_finished(&self, ticket: Ticket) -> bool {
        self.slot(ticket).finished.load(SeqCst) > ticket.0
    }

    /// For a task that the leader has done in place of adding it. That of a window earlier has
    /// finished.
    pub(super) fn pass(&self, ticket: Ticket) {
        self.slot(ticket).finished.store(ticket.0 + 1, Release);
    }

    /// The task of a window earlier has finished.
    pub(super) fn add(
        &self,
        ticket: Ticket,
        errand: Errand<'run>,
        core: usize,
        earlier: &[Ticket],
    ) {
        let slot = self.slot(ticket);
        let task = Some((ticket, errand));
        *slot.task.write().unwrap_or_else(PoisonError::into_inner) = task;
        let offer = Offer {
            rank: self.drawn(ticket).unwrap_or(ticket.0),
            ticket,
            queue: (core % QUEUES) as u8,
            is_share: false,
        };
        // One more, so that it cannot start while it is being added.
        slot.awaited.store(earlier.len() + 1, Relaxed);
        let mut met = 1;
        for &other in earlier {
            let mut followers = locked(&self.slot(other).followers);
            if self.has_finished(other) {
                met += 1;
            } else {
                followers.push(offer);
            }
        }
        if slot.awaited.fetch_sub(met, AcqRel) == met {
            self.offer(offer);
        }
    }

    /// A random number for a task, if the run is shuffled.
    fn drawn(&self, ticket: Ticket) -> Option<u64> {
        let draw = |seed: u64| fastrand::Rng::with_seed(seed.rotate_left(32) ^ ticket.0).u64(..);
        self.shuffle.map(draw)
    }

    fn offered(&self) -> usize {
        self.queues.iter().map(|queue| queue.len.load(SeqCst)).sum()
    }

    fn offer(&self, offer: Offer) {
        let queue = &self.queues[usize::from(offer.queue)];
        let mut offers = locked(&queue.offers);
        offers.push(Reverse(offer));
        queue.len.store(offers.len(), SeqCst);
        drop(offers);
        let asleep = self.idle.asleep.load(SeqCst);
        if asleep != 0
            && self.idle.count.load(SeqCst) < self.offered() + asleep.count_ones() as usize
        {
            self.wake(asleep.ilog2() as usize);
        }
    }

    fn wake(&self, seat: usize) {
        if self.idle.asleep.fetch_and(!(1 << seat), SeqCst) >> seat & 1 == 1 {
            self.threads[seat].get().inspect(|thread| thread.unpark());
        }
    }

    fn take(&self, seat: usize) -> Option<Offer> {
        let queues = (0..QUEUES).map(|n| &self.queues[(seat + n) % QUEUES]);
        let mut queues = queues.filter(|queue| queue.len.load(Relaxed) > 0);
        queues.find_map(|queue| {
            let mut offers = locked(&queue.offers);
            let offer = offers.pop()?;
            queue.len.store(offers.len(), SeqCst);
            Some(offer.0)
        })
    }

    /// What a helper does, until the graph is closed.
    pub fn help(&self, number: usize, scratch: &mut Scratch) {
        let _closing = Closing(self);
        self.work_until(LEADER + 1 + number, scratch, || false);
    }

    /// Runs tasks until `is_over`, which only a task's end makes true. Returns whether it is, and
    /// not that the graph is closed.
    pub(super) fn work_until(
        &self,
        seat: usize,
        scratch: &mut Scratch,
        mut is_over: impl FnMut() -> bool,
    ) -> bool {
        let mut next = None;
        while !is_over() {
            if self.is_closed.load(Relaxed) {
                return false;
            }
            match next.take().or_else(|| self.take(seat)) {
                Some(offer) => next = self.run(offer, seat, scratch),
                None => self.rest(seat, &mut is_over),
            }
        }
        next.into_iter().for_each(|offer| self.offer(offer));
        true
    }

    /// Returns once there may be something to do.
    fn rest(&self, seat: usize, is_over: &mut impl FnMut() -> bool) {
        let mut is_needed = || self.offered() > 0 || self.is_closed.load(SeqCst) || is_over();
        self.idle.count.fetch_add(1, SeqCst);
        let mut spins = 0;
        while !is_needed() {
            if spins < SPINS_BEFORE_SLEEPING {
                pause(&mut spins);
                continue;
            }
            self.threads[seat].get_or_init(thread::current);
            self.idle.asleep.fetch_or(1 << seat, SeqCst);
            if !is_needed() {
                thread::park();
            }
            self.idle.asleep.fetch_and(!(1 << seat), SeqCst);
            break;
        }
        self.idle.count.fetch_sub(1, SeqCst);
    }

    /// Returns the task to go on with.
    fn run(&self, offer: Offer, seat: usize, scratch: &mut Scratch) -> Option<Offer> {
        let slot = self.slot(offer.ticket);
        if !offer.is_share {
            let spare = match (self.drawn(offer.ticket), self.idle.count.load(Relaxed)) {
                (Some(number), _) => number as usize % MAX_PARTS,
                (None, 0) => 0,
                (None, idle) => idle.saturating_sub(self.offered()),
            };
            let (_, parts) = slot.with_errand(|errand| match errand.works() {
                [work] => match (1 + spare).max(work.least_parts()).min(MAX_PARTS) {
                    1 => 1,
                    most => work.parts(self.site(), most, self.shuffle.is_some()),
                },
                _ => 1,
            });
            if parts == 1 {
                slot.with_errand(|errand| errand.run(self.site(), Part::WHOLE, scratch));
                return self.finish(offer.ticket);
            }
            slot.parts.store(parts, Relaxed);
            slot.unfinished_parts.store(parts, Relaxed);
            slot.unclaimed.store((1 << parts) - 1, Release);
            let share = Offer {
                rank: 0,
                is_share: true,
                ..offer
            };
            (1..parts).for_each(|_| self.offer(share));
        }
        // An offer that comes late finds no part, or one of the slot's next task, which is as good.
        while let Some(part) = slot.claim(seat) {
            let (ticket, ()) = slot.with_errand(|errand| errand.run(self.site(), part, scratch));
            if slot.unfinished_parts.fetch_sub(1, AcqRel) == 1 {
                return self.finish(ticket);
            }
        }
        None
    }

    /// Returns a task that has become ready, and offers the others.
    fn finish(&self, ticket: Ticket) -> Option<Offer> {
        let slot = self.slot(ticket);
        let mut listed = locked(&slot.followers);
        let followers = std::mem::take(&mut *listed);
        slot.finished.store(ticket.0 + 1, SeqCst);
        drop(listed);
        let mut kept = None;
        for follower in followers {
            if self.slot(follower.ticket).awaited.fetch_sub(1, AcqRel) > 1 {
                continue;
            }
            if kept.is_none() && self.shuffle.is_none() {
                kept = Some(follower);
            } else {
                self.offer(follower);
            }
        }
        if self.idle.asleep.load(SeqCst) >> LEADER & 1 == 1 {
            self.wake(LEADER);
        }
        kept
    }
}

impl<'run> Slot<'run> {
    fn with_errand<R>(&self, user: impl FnOnce(&Errand<'run>) -> R) -> (Ticket, R) {
        let task = self.task.read().unwrap_or_else(PoisonError::into_inner);
        let (ticket, errand) = task.as_ref().expect("it was added before it was offered");
        (*ticket, user(errand))
    }

    /// A thread takes the same part of each task if it can, so that rows stay in its cache.
    fn claim(&self, seat: usize) -> Option<Part> {
        let mut index = 0;
        let take = |unclaimed: u64| {
            let own = seat % self.parts.load(Relaxed).max(1);
            index = match unclaimed >> own & 1 {
                1 => own,
                _ => unclaimed.checked_ilog2()? as usize,
            };
            Some(unclaimed & !(1 << index))
        };
        self.unclaimed.fetch_update(AcqRel, Acquire, take).ok()?;
        let count = self.parts.load(Relaxed);
        Some(Part { index, count })
    }
}

/// Sends every thread home as it is dropped: at the end of the run, or in a panic.
pub(super) struct Closing<'a, 'run>(pub &'a Graph<'run>);

impl Drop for Closing<'_, '_> {
    fn drop(&mut self) {
        self.0.is_closed.store(true, SeqCst);
        let asleep = self.0.idle.asleep.load(SeqCst);
        let seats = (0..MAX_THREADS).filter(|seat| asleep >> seat & 1 == 1);
        seats.for_each(|seat| self.0.wake(seat));
    }
}
