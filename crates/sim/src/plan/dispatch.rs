//! The leader's side of the graph: it runs a piece of work at once, or makes a task of it.
//!
//! This is where [`Sent`]'s promise is kept. Work touches only the footprints that come with it,
//! and neither it nor the leader starts before every earlier task that conflicts with those has
//! finished.

#![allow(unsafe_code, reason = "it hands mapped memory to other threads")]

use super::footprint::Touch;
use super::graph::{Closing, Graph, LEADER, MAX_THREADS, Ticket};
use super::hazards::{Earlier, Hazards};
use super::work::{Part, Site, Work};
use crate::execute::Scratch;
use crate::host::Hire;
use crate::memory::{Region, Sent};
use crate::variables::REGIONS_PER_CORE;

/// A task costs about a third of this many cycles to plan and to hand to another thread.
const LEAST_TASK_CYCLES: usize = 4_000;
/// All that follows a task becomes one too, so the average of about so many pieces of work must be
/// worth it. A round of a recurrence has a dozen, with one small matmul.
const AVERAGED: usize = 8;
/// About the time in which a sleeping thread wakes. Each so many cycles of work earn one more
/// helper. And after it has had to wait for data, the leader does this much itself, since the next
/// wait may be as near.
const WAKING_CYCLES: usize = 100_000;
/// The reference runs one engine until it blocks, so independent work lies a few hundred
/// instructions apart. The upper bound keeps the tasks within 3 MB.
const WINDOW_PER_THREAD: usize = 256;
const MAX_WINDOW: usize = 4096;
/// Small, so that a short program fills it.
const SHUFFLED_WINDOW: usize = 64;

impl<'run> Graph<'run> {
    pub(super) fn on(site: Site<'run>, threads: usize, shuffle: Option<u64>) -> Graph<'run> {
        let window = match shuffle {
            Some(_) => SHUFFLED_WINDOW,
            None => (threads.min(MAX_THREADS) * WINDOW_PER_THREAD).clamp(1, MAX_WINDOW),
        };
        // SAFETY: other threads reach the site only to run tasks. Those come from a `Dispatcher`,
        // which orders any two users of a byte if one writes it, and which changes the table of
        // regions only while there is no task.
        let site = unsafe { Sent::new(site) };
        Graph::new(site, window.next_power_of_two(), shuffle)
    }
}

pub(super) struct Dispatcher<'run, 'scope> {
    graph: Closing<'scope, 'run>,
    hire: Hire<'scope>,
    /// The most that may take part, and those that do. Both count the leader.
    max_threads: usize,
    pub threads: usize,
    /// The leader's.
    scratch: &'scope mut Scratch,
    /// Made with the first task.
    hazards: Option<Hazards>,
    /// All before it have finished.
    oldest: Ticket,
    next: Ticket,
    /// Of all work so far.
    cycles: usize,
    /// Of recent work, on average.
    usual_cycles: usize,
    /// Until `cycles` reaches this, the leader does all that it can itself.
    alone_until: usize,
}

impl<'run, 'scope> Dispatcher<'run, 'scope> {
    pub fn new(
        graph: &'scope Graph<'run>,
        hire: Hire<'scope>,
        threads: usize,
        scratch: &'scope mut Scratch,
    ) -> Self {
        Dispatcher {
            graph: Closing(graph),
            hire,
            max_threads: threads.min(MAX_THREADS),
            threads: 1,
            scratch,
            hazards: None,
            oldest: Ticket(0),
            next: Ticket(0),
            cycles: 0,
            usual_cycles: 0,
            alone_until: 0,
        }
    }

    pub fn site(&self) -> &'scope Site<'run> {
        self.graph.0.site()
    }

    pub fn is_shuffled(&self) -> bool {
        self.graph.0.shuffle.is_some()
    }

    pub fn dispatch(&mut self, work: Work<'run>, touches: &[Touch]) {
        if self.max_threads <= 1 && !self.is_shuffled() {
            return work.run(self.site(), Part::WHOLE, self.scratch);
        }
        let cycles = work.cycles();
        self.cycles = self.cycles.saturating_add(cycles);
        self.hire_for_the_work();
        let earlier = self.unfinished_before(touches);
        self.usual_cycles += cycles / AVERAGED;
        self.usual_cycles -= self.usual_cycles / AVERAGED;
        let is_own = self.threads == 1 || cycles.min(self.usual_cycles) < LEAST_TASK_CYCLES;
        if (is_own || self.cycles < self.alone_until) && earlier.is_empty() && !self.is_shuffled() {
            return work.run(self.site(), Part::WHOLE, self.scratch);
        }
        let window = self.graph.0.window as u64;
        if self.next.0 - self.oldest.0 == window {
            // Several at once, so that the leader's cache is not all theirs after each.
            self.finish_before(Ticket(self.oldest.0 + window / 8));
        }
        let ticket = self.next;
        self.next.0 += 1;
        let site = self.site();
        let hazards = self.hazards.get_or_insert_with(Hazards::new);
        let mut core = 0;
        for touch in touches.iter().filter(|touch| site.may_change(&touch.0)) {
            let region = touch.0.region;
            hazards.add(touch, site.stretch_shift(region), self.oldest, ticket);
            if site.space(region).is_some() {
                core = region / REGIONS_PER_CORE;
            }
        }
        self.graph.0.add(ticket, work, core, &earlier);
    }

    fn hire_for_the_work(&mut self) {
        while self.threads < self.max_threads
            && (self.cycles >= self.threads * WAKING_CYCLES || self.is_shuffled())
        {
            match (self.hire)() {
                Some(_) => self.threads += 1,
                None => self.max_threads = self.threads,
            }
        }
    }

    fn unfinished_before(&mut self, touches: &[Touch]) -> Earlier {
        let graph = self.graph.0;
        while self.oldest < self.next && graph.has_finished(self.oldest) {
            self.oldest.0 += 1;
        }
        let mut earlier = Earlier::new();
        if let Some(hazards) = self.hazards.as_ref().filter(|_| self.oldest < self.next) {
            let site = graph.site();
            for touch in touches.iter().filter(|touch| site.may_change(&touch.0)) {
                let shift = site.stretch_shift(touch.0.region);
                hazards.find(touch, shift, self.oldest, &mut earlier);
            }
            earlier.sort_unstable();
            earlier.dedup();
            earlier.retain(|ticket| !graph.has_finished(*ticket));
        }
        earlier
    }

    /// Then the leader may use these bytes as they say, until it dispatches more.
    pub fn wait_for(&mut self, touches: &[Touch]) {
        let earlier = self.unfinished_before(touches);
        if !earlier.is_empty() {
            let graph = self.graph.0;
            self.work_until(|| earlier.iter().all(|&ticket| graph.has_finished(ticket)));
            self.alone_until = self.cycles.saturating_add(WAKING_CYCLES);
        }
    }

    pub fn wait_for_all(&mut self) {
        self.finish_before(self.next);
    }

    fn finish_before(&mut self, end: Ticket) {
        let graph = self.graph.0;
        let mut oldest = self.oldest;
        self.work_until(|| {
            while oldest < end && graph.has_finished(oldest) {
                oldest.0 += 1;
            }
            oldest == end
        });
        self.oldest = end;
    }

    fn work_until(&mut self, is_over: impl FnMut() -> bool) {
        let is_over = self.graph.0.work_until(LEADER, self.scratch, is_over);
        assert!(is_over, "a helper thread panicked");
    }

    pub fn set_regions(&mut self, regions: &[Region<'run>]) {
        self.wait_for_all();
        let cells = self.site().regions.iter();
        cells
            .zip(regions)
            .for_each(|(cell, &region)| cell.set(region));
    }
}
