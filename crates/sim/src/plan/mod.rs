//! The fast path: the same work as the reference's, less of it, in any order that gives its bits.
//!
//! The reference's loop still moves the engines, on the calling thread, so every wait, branch,
//! error and deadlock is its own. But where it would touch memory, it adds a piece of [`Work`]
//! here. That is plain data, and cannot fail. It passes four stages.
//!
//! 1. Consecutive element-wise work is joined into one piece (`chain`).
//! 2. A copy from HBM is deferred, and so are copies and transposes of it (`forward`, `deferred`).
//!    A matmul or a store then reads HBM itself (`products`). Any other reader has the copy carried
//!    out first, and one that is overwritten before that costs nothing.
//! 3. What an earlier run left in memory is poisoned if it is about to be read (`known`).
//! 4. The work becomes a task that follows those with which it shares a byte that either writes
//!    (`dispatch`, `hazards`, `graph`). Semaphores play no part, so a program with races gets the
//!    reference's bits too.
//!
//! The loop reads memory itself only for a register, an index, a check or a collective, and
//! [`Plan::settle`]s those bytes first. Nothing is planned further ahead than a window of tasks, so
//! loops, calls and addresses in registers need no case of their own, and memory stays small.
//!
//! A program that runs again and again is planned only until one run has been recorded (`replay`).

mod chain;
mod deferred;
mod dispatch;
mod footprint;
mod forward;
mod graph;
mod hazards;
mod indirect;
mod known;
mod matrix;
mod products;
mod replay;
#[cfg(test)]
mod tests;
mod work;

use std::cell::Cell;
use std::ops::Range;

use self::chain::Window;
use self::deferred::DeferredCopies;
use self::dispatch::Dispatcher;
pub(crate) use self::footprint::Use;
use self::footprint::{Footprint, RowSet, Touch};
pub(crate) use self::graph::Graph;
use self::known::Known;
use self::products::Sum;
pub(crate) use self::replay::{Conditions, Course, History, Origin, Progress, Recorder};
pub(crate) use self::work::{Computing, Work};
use self::work::{Site, Touches};
use crate::emulator::Emulator;
use crate::error::Result;
use crate::execute::{Answer, Question, Scratch};
use crate::host::Hire;
use crate::machine::Machine;
use crate::memory::{Narrowing, Region};
use crate::variables::{REGIONS_PER_CORE, Span};
use crate::{Options, Program, Route};

impl<'run> Graph<'run> {
    pub fn of(
        program: &'run Program,
        machine: &Machine<'run>,
        narrowing: Narrowing,
        options: &Options,
    ) -> Graph<'run> {
        let site = Site {
            program,
            regions: machine.regions.iter().copied().map(Cell::new).collect(),
            cores: machine.cores.len(),
            narrowing,
        };
        let shuffle = match options.route {
            Route::Shuffled(seed) => Some(seed),
            _ => None,
        };
        Graph::on(site, options.threads, shuffle)
    }

    /// `stale` is by region.
    pub fn conditions(&self, stale: &[bool]) -> Conditions {
        Conditions {
            stale: stale[self.site().cores * REGIONS_PER_CORE..].to_vec(),
            is_shuffled: self.shuffle.is_some(),
            window: self.window,
        }
    }
}

impl<'run, 'scope> Emulator<'run, 'scope> {
    /// Adds a transfer to the plan. With an `origin`, its addresses in HBM may differ when the run
    /// is replayed.
    pub fn plan_transfer(&mut self, work: Work, origin: Option<Origin>) -> Result {
        let site = self.planned().site;
        let widened = origin.map(|origin| {
            let touches = origin.touches(&work, site);
            self.record(|recorder| recorder.work_out(origin, touches.clone()));
            touches
        });
        work.written().try_for_each(|to| self.prepare_write(&to))?;
        match &widened {
            Some(touches) => self.planned().add_varying(work, touches),
            None => self.planned().add(work),
        }
        Ok(())
    }

    fn planned(&mut self) -> &mut Plan<'run, 'scope> {
        self.plan.as_mut().expect("the run is on the fast path")
    }
}

pub(crate) struct Plan<'run, 'scope> {
    site: &'scope Site<'run>,
    window: Window,
    dispatcher: Dispatcher<'run, 'scope>,
    /// By region, for those of the cores.
    deferred: Vec<DeferredCopies>,
    /// By region: no deferred copy has a source outside these bytes.
    source_hulls: Vec<Range<usize>>,
    /// By region, for those that start stale.
    known: Vec<Option<Known>>,
    /// Matmuls that wait for the next of their sum. No two sums share a byte of PSUM, and no other
    /// work has been dispatched since.
    open_sums: Vec<Sum>,
}

impl<'run, 'scope> Plan<'run, 'scope> {
    /// `stale` says of each region whether it holds an earlier run's bytes in place of poison.
    pub fn new(
        graph: &'scope Graph<'run>,
        hire: Hire<'scope>,
        threads: usize,
        stale: &[bool],
        scratch: &'scope mut Scratch,
    ) -> Self {
        let dispatcher = Dispatcher::new(graph, hire, threads, scratch);
        let site = dispatcher.site();
        let on_chip = 0..site.cores * REGIONS_PER_CORE;
        let known = |region: usize| stale[region].then(|| Known::new(site.stretch_shift(region)));
        Plan {
            site,
            window: Window::new(site.cores),
            dispatcher,
            deferred: on_chip.map(|_| DeferredCopies::default()).collect(),
            source_hulls: vec![0..0; stale.len()],
            known: (0..stale.len()).map(known).collect(),
            open_sums: Vec::new(),
        }
    }

    /// Work comes in the reference's order.
    pub fn add(&mut self, work: Work) {
        self.add_to_window(work);
    }

    fn add_varying(&mut self, work: Work, touches: &[Touch]) {
        self.empty_window();
        self.prepare(touches);
        self.close_sums();
        self.dispatcher.dispatch(work, touches, true);
    }

    /// Comes before any work is added. `ahead` is what a replay has done of this run.
    pub fn start_recording(&mut self, conditions: Conditions, ahead: Progress) {
        let recorder = Recorder::new(conditions, ahead, self.site.cores);
        self.dispatcher.recorder = Some(Box::new(recorder));
    }

    #[inline]
    pub fn recorder(&mut self) -> Option<&mut Recorder> {
        self.dispatcher.recorder()
    }

    /// The loop is about to do what no replay could.
    fn stop_recording(&mut self) {
        let recorder = self.dispatcher.recorder.take();
        let is_catching_up = recorder.is_some_and(|recorder| recorder.is_catching_up());
        assert!(!is_catching_up, "the recorded run did not come here");
    }

    fn place(&mut self, work: Work) {
        let is_done = match &work {
            Work::Compute(computing) => self.forward_result(computing) || self.multiply(computing),
            Work::Transfer(transfer) => self.forward_transfer(transfer),
            _ => false,
        };
        if !is_done {
            let touches = work.touches(self.site);
            self.prepare(&touches);
            self.dispatch(work, &touches);
        }
    }

    /// Then the host's memory is right for these, once earlier work is done.
    fn prepare(&mut self, touches: &[Touch]) {
        touches.iter().for_each(|touch| self.make_real(touch));
        touches.iter().for_each(|touch| self.make_known(touch));
    }

    fn dispatch(&mut self, work: Work, touches: &[Touch]) {
        self.close_sums();
        self.dispatcher.dispatch(work, touches, false);
    }

    #[inline]
    fn make_known(&mut self, (footprint, usage): &Touch) {
        let Footprint { region, rows, .. } = *footprint;
        let is_known = |known: &Known| known.has(rows, footprint.start..footprint.end);
        if self.known[region].as_ref().is_none_or(is_known) {
            return;
        }
        let (pieces, is_exact) = footprint.pieces();
        for bytes in pieces {
            self.learn(region, rows, bytes, is_exact && *usage == Use::Overwrite);
        }
        if self.known[region]
            .as_ref()
            .is_some_and(|known| known.is_crowded)
        {
            // The operand's own bytes are not written yet, but nothing reads them before they are.
            self.poison_the_rest(region);
        }
    }

    fn learn(&mut self, region: usize, rows: RowSet, bytes: Range<usize>, overwrites: bool) {
        let Some(known) = &mut self.known[region] else {
            return;
        };
        let mut unknown = Vec::new();
        known.learn(rows, bytes, (!overwrites).then_some(&mut unknown));
        for (rows, bytes) in unknown {
            let work = Work::Poison {
                region,
                rows,
                bytes,
            };
            let touches = work.touches(self.site);
            self.dispatch(work, &touches);
        }
    }

    fn poison_the_rest(&mut self, region: usize) {
        let (rows, len) = match self.site.space(region) {
            Some(space) => (RowSet::MAX, space.stride()),
            None => (1, self.site.region(region).len()),
        };
        self.learn(region, rows, 0..len, false);
        self.known[region] = None;
    }

    /// Then the caller may use these bytes as they say, until it adds more work.
    fn settle(&mut self, touches: &[Touch]) {
        self.empty_window();
        self.prepare(touches);
        self.close_sums();
        self.dispatcher.wait_for(touches);
    }

    pub fn settle_span(&mut self, span: &Span, usage: Use) {
        self.stop_recording();
        if span.stream.run > 0 {
            self.settle(&[(self.site.footprint(span), usage)]);
        }
    }

    /// Settles what a question reads. Returns its answer, if a replay has got that already.
    pub fn settle_question(&mut self, question: &Question) -> Option<Answer> {
        let site = self.site;
        let of_view = |core, view, rows| (Footprint::of_view(core, view, rows), Use::Read);
        let mut touches = Touches::new();
        match *question {
            Question::Bytes(span) if span.stream.run == 0 => {}
            Question::Bytes(span) => touches.push((site.footprint(&span), Use::Read)),
            Question::IsIdentity {
                core,
                ref moving,
                depth,
            } => touches.push(of_view(core, moving, depth)),
            Question::InRange { core, ref check } => {
                touches.extend((check.views()).map(|view| of_view(core, view, check.partitions)))
            }
        }
        self.settle(&touches);
        self.recorder()?.look(question, &touches, site)
    }

    /// Then the caller may use any byte that is not stale, until it adds more work.
    pub fn settle_all(&mut self) {
        self.stop_recording();
        self.empty_window();
        self.carry_out_copies_from(None);
        self.close_sums();
        self.dispatcher.wait_for_all();
    }

    /// A region that has been replaced holds the same bytes as before.
    pub fn set_regions(&mut self, regions: &[Region<'run>]) {
        self.stop_recording();
        self.empty_window();
        self.close_sums();
        self.dispatcher.set_regions(regions);
    }

    /// Finishes all work that the regions of `outputs` can show. Returns the run's recorder, if it
    /// still has one.
    pub fn finish(&mut self, outputs: impl Iterator<Item = usize>) -> Option<Box<Recorder>> {
        self.window.end();
        self.empty_window();
        outputs.for_each(|region| self.poison_the_rest(region));
        self.close_sums();
        self.dispatcher.wait_for_all();
        self.dispatcher.recorder.take()
    }

    /// How many have taken part.
    pub fn threads(&self) -> usize {
        self.dispatcher.threads
    }
}
