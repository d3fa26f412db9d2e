//! The leader's side of the graph: it runs a piece of work at once, or makes a task of it.
//!
//! This is where [`Sent`]'s promise is kept. Work touches only the footprints that come with it,
//! and neither it nor the leader starts before every earlier task that conflicts with those has
//! finished. A recording knows those earlier tasks as far back as the window reaches.

#![allow(unsafe_code, reason = "it hands mapped memory to other threads")]

use super::footprint::Touch;
use super::graph::{Closing, Errand, Graph, LEADER, MAX_THREADS, Ticket};
use super::hazards::{Earlier, Hazards};
use super::replay::Recorder;
use super::work::{Part, Site, Work};
use crate::execute::Scratch;
use crate::host::Hire;
use crate::memory::{Region, Sent};
use crate::variables::REGIONS_PER_CORE;

/// A task costs about a third of this many cycles to plan and to hand to another thread.
pub(super) const LEAST_TASK_CYCLES: usize = 4_000;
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

/// What a task asks of the host.
#[derive(Clone, Copy)]
pub(super) struct Demand {
    pub cycles: usize,
    /// The core of the chip whose thread should take it.
    pub core: usize,
}

impl Demand {
    pub fn of(work: &Work, touches: &[Touch], site: &Site) -> Demand {
        let mut regions = touches.iter().map(|touch| touch.0.region);
        let on_chip = regions.rfind(|&region| site.space(region).is_some());
        Demand {
            cycles: work.cycles(),
            core: on_chip.map_or(0, |region| region / REGIONS_PER_CORE),
        }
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
    pub recorder: Option<Box<Recorder>>,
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
            recorder: None,
        }
    }

    pub fn site(&self) -> &'scope Site<'run> {
        self.graph.0.site()
    }

    pub fn is_shuffled(&self) -> bool {
        self.graph.0.shuffle.is_some()
    }

    #[inline]
    pub fn recorder(&mut self) -> Option<&mut Recorder> {
        self.recorder.take_if(|recorder| recorder.is_spent());
        self.recorder.as_deref_mut()
    }

    fn is_alone(&self) -> bool {
        self.max_threads <= 1 && !self.is_shuffled()
    }

    /// `varies` says that a replay works it out anew.
    pub fn dispatch(&mut self, work: Work, touches: &[Touch], varies: bool) {
        let site = self.site();
        let is_done = |recorder: &mut Recorder| recorder.work(&work, touches, varies, site);
        if self.recorder().is_some_and(is_done) {
            return;
        }
        if self.is_alone() {
            return work.run(site, Part::WHOLE, self.scratch);
        }
        let demand = Demand::of(&work, touches, site);
        let is_own = self.is_own(demand.cycles);
        let earlier = self.unfinished_before(touches);
        if is_own && earlier.is_empty() {
            return work.run(site, Part::WHOLE, self.scratch);
        }
        let ticket = self.take_ticket();
        let hazards = self.hazards.get_or_insert_with(Hazards::new);
        hazards.add(touches, self.oldest, ticket, site);
        let errand = Errand::Planned(Box::new(work));
        self.graph.0.add(ticket, errand, demand.core, &earlier);
    }

    /// Each task of a recording takes a ticket, even if the leader does it at once.
    pub fn replay(&mut self, errand: Errand<'run>, demand: Demand, earlier: &[Ticket]) {
        let site = self.site();
        if self.is_alone() {
            return errand.run(site, Part::WHOLE, self.scratch);
        }
        let is_own = self.is_own(demand.cycles);
        self.pass_over_finished();
        let ticket = self.take_ticket();
        let earlier = self.unfinished_among(earlier);
        if !is_own || !earlier.is_empty() {
            return self.graph.0.add(ticket, errand, demand.core, &earlier);
        }
        errand.run(site, Part::WHOLE, self.scratch);
        if self.oldest == ticket {
            self.oldest = self.next;
        } else {
            self.graph.0.pass(ticket);
        }
    }

    /// Counts a piece of work, and says whether the leader should do it itself if it can start.
    fn is_own(&mut self, cycles: usize) -> bool {
        self.cycles = self.cycles.saturating_add(cycles);
        self.hire_for_the_work();
        self.usual_cycles += cycles / AVERAGED;
        self.usual_cycles -= self.usual_cycles / AVERAGED;
        let is_small = cycles.min(self.usual_cycles) < LEAST_TASK_CYCLES;
        (self.threads == 1 || is_small || self.cycles < self.alone_until) && !self.is_shuffled()
    }

    fn take_ticket(&mut self) -> Ticket {
        let window = self.graph.0.window as u64;
        if self.next.0 - self.oldest.0 == window {
            // Several at once, so that the leader's cache is not all theirs after each.
            self.finish_before(Ticket(self.oldest.0 + window / 8));
        }
        let ticket = self.next;
        self.next.0 += 1;
        ticket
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

    fn pass_over_finished(&mut self) {
        while self.oldest < self.next && self.graph.0.has_finished(self.oldest) {
            self.oldest.0 += 1;
        }
    }

    fn unfinished_among(&self, tasks: &[Ticket]) -> Earlier {
        let is_unfinished = |&ticket: &Ticket| {
            (self.oldest..self.next).contains(&ticket) && !self.graph.0.has_finished(ticket)
        };
        tasks.iter().copied().filter(is_unfinished).collect()
    }

    fn unfinished_before(&mut self, touches: &[Touch]) -> Earlier {
        self.pass_over_finished();
        match self.hazards.as_ref().filter(|_| self.oldest < self.next) {
            Some(hazards) => {
                self.unfinished_among(&hazards.before(touches, self.oldest, self.site()))
            }
            None => Earlier::new(),
        }
    }

    /// Then the leader may use these bytes as they say, until it dispatches more.
    pub fn wait_for(&mut self, touches: &[Touch]) {
        let earlier = self.unfinished_before(touches);
        self.wait_for_tasks(&earlier);
    }

    pub fn wait_for_tasks(&mut self, tasks: &[Ticket]) {
        let earlier = self.unfinished_among(tasks);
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
