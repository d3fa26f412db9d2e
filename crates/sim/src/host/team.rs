//! Threads that share the parts of one instruction, in the reference's loop.
//!
//! An instruction takes microseconds, far less than waking a sleeping thread, so helpers spin
//! between jobs. The leader does any part that its helper has not yet claimed, so a busy host costs
//! time but never stalls the run.

#![allow(unsafe_code, reason = "it hands mapped memory to other threads")]

use std::sync::RwLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::thread::{self, Thread};

use super::pool::{Hire, SPINS_BEFORE_SLEEPING, pause};
use super::shares::{Share, Shares};
use crate::execute::{Job, Scratch};
use crate::memory::Sent;

/// An instruction has at most 128 partitions to share out. The number is a guess.
pub(crate) const MAX_THREADS: usize = 16;
/// Helpers start once this many parts could have been shared, so that a short run starts none. The
/// number is a guess.
const PARTS_BEFORE_HIRING: usize = 512;
/// Who ends first tells of the threads' speeds only if each part is this many times the least worth
/// sharing. The number is a guess.
const TELLING_SIZE: usize = 4;

const IDLE: u8 = 0;
const OFFERED: u8 = 1;
const CLAIMED: u8 = 2;
const DISMISSED: u8 = 3;

/// One helper's state, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    state: AtomicU8,
    asleep: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Board<'run> {
    /// The job, and into how many parts it is split, and how.
    job: RwLock<Option<(Sent<Job<'run>>, usize, Shares)>>,
    seats: [Seat; MAX_THREADS - 1],
}

pub(crate) struct Team<'run, 'scope> {
    board: &'scope Board<'run>,
    hire: Hire<'scope>,
    helpers: Vec<Thread>,
    threads: usize,
    shareable_parts: usize,
    shares: Shares,
}

impl Board<'_> {
    /// What a helper does, until it is dismissed.
    pub fn help(&self, number: usize, scratch: &mut Scratch) {
        /// Frees the seat even on a panic, which the pool then passes on.
        struct Claim<'a>(&'a Seat);
        impl Drop for Claim<'_> {
            fn drop(&mut self) {
                self.0.state.store(IDLE, Release);
            }
        }

        let seat = &self.seats[number];
        let mut spins = 0;
        loop {
            match seat.state.load(Relaxed) {
                DISMISSED => return,
                OFFERED
                    if seat
                        .state
                        .compare_exchange(OFFERED, CLAIMED, Acquire, Relaxed)
                        .is_ok() =>
                {
                    let _claim = Claim(seat);
                    if let Ok(posted) = self.job.read()
                        && let Some((job, parts, shares)) = &*posted
                    {
                        job.open().run(shares.share(number + 1, *parts), scratch);
                    }
                    spins = 0;
                }
                _ if spins < SPINS_BEFORE_SLEEPING => pause(&mut spins),
                _ => {
                    seat.asleep.store(true, SeqCst);
                    if seat.state.load(SeqCst) == IDLE {
                        thread::park();
                    }
                    seat.asleep.store(false, Relaxed);
                    spins = 0;
                }
            }
        }
    }
}

impl<'run, 'scope> Team<'run, 'scope> {
    pub fn new(board: &'scope Board<'run>, hire: Hire<'scope>, threads: usize) -> Self {
        Team {
            board,
            hire,
            helpers: Vec::new(),
            threads: threads.clamp(1, MAX_THREADS),
            shareable_parts: 0,
            shares: Shares::EVEN,
        }
    }

    /// How many threads have been started, the leader included.
    pub fn size(&self) -> usize {
        1 + self.helpers.len()
    }

    pub fn run(&mut self, job: Job<'run>, scratch: &mut Scratch) {
        let wanted = match job.parts() {
            parts @ 2.. if self.threads > 1 && job.has_separate_shares() => parts,
            _ => 1,
        };
        if wanted > 1 && self.size() < self.threads {
            self.shareable_parts += wanted;
            if self.shareable_parts >= PARTS_BEFORE_HIRING {
                self.helpers
                    .extend((0..self.threads - 1).map_while(|_| (self.hire)()));
                self.threads = self.size();
            }
        }
        let parts = wanted.clamp(1, self.size());
        if parts == 1 {
            return job.run(Share::ALL, scratch);
        }
        let shares = self.shares;
        if let Ok(mut posted) = self.board.job.write() {
            // SAFETY: the shares were just found to be separate, and each is run by the one thread
            // that claims its seat. This thread touches nothing else until `_joined` has waited.
            *posted = Some((unsafe { Sent::new(job) }, parts, shares));
        }
        let seats = &self.board.seats[..parts - 1];
        let _joined = Joined(seats);
        for (seat, helper) in seats.iter().zip(&self.helpers) {
            seat.state.store(OFFERED, SeqCst);
            if seat.asleep.load(SeqCst) {
                helper.unpark();
            }
        }
        job.run(shares.share(0, parts), scratch);
        if wanted >= TELLING_SIZE * parts {
            (1..)
                .zip(seats)
                .for_each(|(part, seat)| self.shares.note(part, seat.state.load(Relaxed) == IDLE));
        }
        for (number, seat) in seats.iter().enumerate() {
            if seat
                .state
                .compare_exchange(OFFERED, IDLE, Relaxed, Relaxed)
                .is_ok()
            {
                job.run(shares.share(number + 1, parts), scratch);
            }
        }
    }
}

/// Takes back what is still on offer and waits for the rest, even if the leader panics.
struct Joined<'a>(&'a [Seat]);

impl Drop for Joined<'_> {
    fn drop(&mut self) {
        for seat in self.0 {
            if thread::panicking() {
                let _ = seat.state.compare_exchange(OFFERED, IDLE, Relaxed, Relaxed);
            }
            seat.wait_until_free();
        }
    }
}

impl Seat {
    fn wait_until_free(&self) {
        let mut spins = 0;
        while self.state.load(Acquire) == CLAIMED {
            pause(&mut spins);
        }
    }
}

impl Drop for Team<'_, '_> {
    fn drop(&mut self) {
        for (seat, helper) in self.board.seats.iter().zip(&self.helpers) {
            while seat
                .state
                .fetch_update(SeqCst, SeqCst, |state| {
                    (state != CLAIMED).then_some(DISMISSED)
                })
                .is_err()
            {
                seat.wait_until_free();
            }
            helper.unpark();
        }
    }
}
